"""Runs on disk, and the proof that they belong to the model at hand."""

import time
from pathlib import Path
from typing import NoReturn

import jax
import numpy as np

from jaxev.arrays import on_host
from jaxev.errors import CheckpointError
from jaxev.model.chart import Chart
from jaxev.model.target import Target
from jaxev.model.traced import TracedModel
from jaxev.report import archive
from jaxev.tempering.devices import is_leader
from jaxev.tempering.options import Options
from jaxev.tempering.probing import BATCH, draw_prior, evaluate
from jaxev.tempering.state import LEAST_LADDERS, Goal, Run, new_run

Subset = tuple[str, ...]

# What format 1 lacks, with the values that its runs had.
LATER_OPTIONS, LATER_ARRAYS = {"kernel": None, "expensive": False}, {"sort_key": np.array(-1)}
SECONDS_BETWEEN_SAVES = 2.0  # or ten times as long as a save takes, if that is more


class Checkpoint:
    """One file that holds every run of one call of a verb."""

    def __init__(self, traced: TracedModel, options: Options) -> None:
        assert options.checkpoint is not None
        self.path, self.traced, self.options = Path(options.checkpoint), traced, options
        self.identity = {
            "parameters": [[name, list(site.shape)] for name, site in traced.space.sites.items()],
            "datasets": list(traced.model.datasets),
            "seed": int(options.seed),
            "reference": options.reference,
            "betas": None if options.betas is None else [float(beta) for beta in options.betas],
            "precision": options.precision,
            "kernel": options.kernel_name,
            "expensive": bool(options.expensive),
        }
        self.digest = traced.digest()
        self._probes: dict[Subset, dict[str, np.ndarray]] = {}
        self._due = 0.0

    def load(self) -> dict[Subset, Run]:
        """The stored runs; none if there is no file yet."""
        if not self.path.exists():
            return {}
        header, arrays = archive.read(self.path, CheckpointError)
        if header.get("kind") != "checkpoint":
            self._refuse("holds a saved result, not a run")
        content = LATER_OPTIONS | header["content"]
        for name, value in self.identity.items():
            if content[name] != value:
                self._refuse(f"was made with {name} = {content[name]}, and this run has {value}")
        # A library's upgrade may change the trace of the same model, so then the probes alone decide.
        same = header["versions"] != archive.versions() or content["digest"] == self.digest
        runs = {}
        for index, subset in enumerate(map(tuple, content["subsets"])):
            stored = {name.removeprefix(f"{index}."): a for name, a in arrays.items() if name.startswith(f"{index}.")}
            runs[subset] = self._restored(subset, LATER_ARRAYS | stored)
            chart = Chart(*stored["probes.chart"])
            values = self._values(self.traced.target(subset), chart, stored["probes.x"])
            tolerance = 1e-6 if self.options.precision == "float64" else 1e-2
            same &= np.allclose(values, stored["probes.values"], rtol=tolerance**2, atol=tolerance, equal_nan=True)
        if not same:
            self._refuse("belongs to another model or other data: the prior or a likelihood has changed")
        return runs

    def probe(self, subset: Subset, run: Run) -> None:
        """Note the model's values at the run's own chains and at prior draws, to know the model again by."""
        target, chart = self.traced.target(subset), run.reference.chart
        with on_host():
            x = np.concatenate([run.chains.x[-1, :LEAST_LADDERS], draw_prior(target, chart, run.key, BATCH)])[:BATCH]
        self._probes[subset] = {"chart": np.stack(chart), "x": x, "values": self._values(target, chart, x)}

    def save_if_due(self, runs: dict[Subset, Run], current: Subset) -> None:
        if time.monotonic() >= self._due:
            self.probe(current, runs[current])
            self.save(runs)

    def save(self, runs: dict[Subset, Run]) -> None:
        """Write the runs. This waits for no computation, so it is quick after an interruption too."""
        if not is_leader(self.options.devices):
            return
        start = time.monotonic()
        arrays: dict[str, np.ndarray] = {}
        subsets = [subset for subset in runs if subset in self._probes]
        for index, subset in enumerate(subsets):
            arrays |= {f"{index}.{name}": leaf for name, leaf in _named_leaves(runs[subset]).items()}
            arrays |= {f"{index}.probes.{name}": array for name, array in self._probes[subset].items()}
        archive.write(self.path, "checkpoint", self.identity | {"digest": self.digest, "subsets": subsets}, arrays)
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))

    def _restored(self, subset: Subset, stored: dict[str, np.ndarray]) -> Run:
        plan = self.options.plan(self.traced.target(subset).differentiable)
        blank = new_run(plan, Goal(0, 0, 0), self.traced.edges(subset), 0, stored["ladder.betas"])
        self._probes[subset] = {name: stored[f"probes.{name}"] for name in ("chart", "x", "values")}
        return jax.tree.unflatten(jax.tree.structure(blank), [stored[name] for name in _named_leaves(blank)])

    @staticmethod
    def _values(target: Target, chart: Chart, x: np.ndarray) -> np.ndarray:
        with on_host():
            return np.stack(evaluate(target, chart, x)[:2])

    def _refuse(self, reason: str) -> NoReturn:
        raise CheckpointError(
            f"The checkpoint {self.path} {reason}. It was left as it is: delete it, or use another path."
        )


def _named_leaves(run: Run) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(run)
    return {jax.tree_util.keystr(path).removeprefix("."): np.asarray(leaf) for path, leaf in leaves}

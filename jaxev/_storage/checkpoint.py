"""Runs on disk, and the proof that they belong to the model at hand."""

import os
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import jax
import numpy as np

from jaxev._arrays import on_host
from jaxev._model.chart import Chart
from jaxev._model.model import Subset
from jaxev._model.target import Target
from jaxev._model.traced import TracedModel
from jaxev._storage import archive
from jaxev._storage.files import LEFT, Claim, check_writable
from jaxev._tempering.devices import is_leader
from jaxev._tempering.options import Options
from jaxev._tempering.probing import BATCH, draw_prior, evaluate
from jaxev._tempering.state import LEAST_LADDERS
from jaxev.errors import CheckpointError

# What format 1 lacks, with the values that its runs had.
LATER_OPTIONS, LATER_ARRAYS = {"kernel": None, "expensive": False}, {"sort_key": np.array(-1)}
CHANGED = "belongs to another model or other data: the prior or a likelihood has changed"
SECONDS_BETWEEN_SAVES = 2.0  # or ten times as long as a save takes, if that is more


class Stored(NamedTuple):
    """The arrays of one run."""

    arrays: Mapping[str, np.ndarray]
    refuse: Callable[[str], NoReturn]

    def shape(self, name: str, axes: int) -> tuple[int, ...]:
        shape = np.shape(self.arrays.get(name, ()))
        if len(shape) != axes or 0 in shape:
            self.refuse(f"is damaged: its array {name} is missing or has the wrong shape")
        return shape

    def like[Tree](self, blank: Tree) -> Tree:
        leaves = [self.member(name, like) for name, like in _named_leaves(blank).items()]
        return jax.tree.unflatten(jax.tree.structure(blank), leaves)

    def member(self, name: str, like: np.ndarray) -> np.ndarray:
        if name not in self.arrays:
            self.refuse(f"is damaged: it lacks the array {name}")
        if (self.arrays[name].shape, self.arrays[name].dtype.kind) != (like.shape, like.dtype.kind):
            self.refuse(f"is damaged: its array {name} has the wrong shape or type")
        return self.arrays[name]


class Checkpoint:
    """One file that holds every run of one call of a verb."""

    def __init__(self, traced: TracedModel, options: Options) -> None:
        assert options.checkpoint is not None
        self.path, self.traced, self.options = Claim(options.checkpoint), traced, options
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

    def load(self) -> dict[Subset, Stored]:
        """The stored runs; none if there is no file yet. A path that cannot be written is refused now."""
        if is_leader(self.options.devices):
            check_writable(self.path)
        if not os.path.exists(self.path):
            return {}
        header, arrays = archive.read(self.path, CheckpointError)
        runs, d = {}, self.traced.dimension
        probes = {"chart": np.zeros((3, d)), "x": np.zeros((BATCH, d)), "values": np.zeros((2, BATCH))}
        for index, subset in enumerate(self._subsets(header)):
            own = {name.removeprefix(f"{index}."): a for name, a in arrays.items() if name.startswith(f"{index}.")}
            runs[subset] = Stored(LATER_ARRAYS | own if header["format"] == 1 else own, self._refuse)
            self._probes[subset] = {name: runs[subset].member(f"probes.{name}", like) for name, like in probes.items()}
            chart, x, known = self._probes[subset].values()
            values = self._values(self.traced.target(subset), Chart(*chart), x)
            tolerance = 1e-6 if self.options.precision == "float64" else 1e-2
            if not np.allclose(values, known, rtol=tolerance**2, atol=tolerance, equal_nan=True):
                self._refuse(CHANGED)
        return runs

    def probe(self, subset: Subset, chart: Chart, chains: np.ndarray) -> None:
        """Note the model's values at the run's own chains and at prior draws, to know the model again by."""
        target = self.traced.target(subset)
        with on_host():
            x = np.concatenate([chains[:LEAST_LADDERS], draw_prior(target, chart, self.options.key(), BATCH)])[:BATCH]
        self._probes[subset] = {"chart": np.stack(chart), "x": x, "values": self._values(target, chart, x)}

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def save(self, runs: Mapping[Subset, object]) -> None:
        """Write the runs, or warn. This waits for no computation, so it is quick after an interruption too."""
        if not is_leader(self.options.devices):
            return
        start = time.monotonic()
        arrays: dict[str, np.ndarray] = {}
        subsets = [subset for subset in runs if subset in self._probes]
        for index, subset in enumerate(subsets):
            arrays |= {f"{index}.{name}": leaf for name, leaf in _named_leaves(runs[subset]).items()}
            arrays |= {f"{index}.probes.{name}": array for name, array in self._probes[subset].items()}
        content = self.identity | {"digest": self.digest, "subsets": subsets}
        self.path.attempt(lambda path: archive.write(path, "checkpoint", content, arrays))
        self._due = time.monotonic() + max(SECONDS_BETWEEN_SAVES, 10 * (time.monotonic() - start))

    def _subsets(self, header: dict[str, Any]) -> list[Subset]:
        """The datasets of each stored run, if the header is that of this call."""
        if header["kind"] != "checkpoint":
            self._refuse("holds a saved result, not a run")
        content = LATER_OPTIONS | header["content"] if header["format"] == 1 else header["content"]
        if missing := {*self.identity, "digest", "subsets"} - content.keys():
            self._refuse(f"is damaged: its header lacks {min(missing)}")
        for name, value in self.identity.items():
            if content[name] != value:
                self._refuse(f"was made with {name} = {content[name]}, and this run has {value}")
        # A library's upgrade may change the trace of the same model, so then the probes alone decide.
        if header["versions"] == archive.versions() and content["digest"] != self.digest:
            self._refuse(CHANGED)
        subsets, known = content["subsets"], self.traced.model.datasets
        if not isinstance(subsets, list) or not all(
            isinstance(s, list) and all(n in known for n in s) for s in subsets
        ):
            self._refuse("is damaged: its runs are not those of its datasets")
        return list(map(tuple, subsets))

    @staticmethod
    def _values(target: Target, chart: Chart, x: np.ndarray) -> np.ndarray:
        with on_host():
            return np.stack(evaluate(target, chart, x)[:2])

    def _refuse(self, reason: str) -> NoReturn:
        raise CheckpointError(f"The checkpoint {self.path} {reason}. {LEFT}")


def _named_leaves(run: object) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(run)
    return {jax.tree_util.keystr(path).removeprefix("."): np.asarray(leaf) for path, leaf in leaves}

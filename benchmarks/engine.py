"""Run the device-resident engine on problems with known answers, and show where its evaluations go.

    python benchmarks/engine.py radon91 many_well32 funnel:30 --seeds 3
    python benchmarks/engine.py funnel:10 modes:10 --seeds 5 --without train --without search

A name with a colon is a kind of random problem and its dimension. Each seed then draws a new one. Each `--without`
adds a row in which that phase of the engine is switched off.
"""

import collections
import itertools
import time
from typing import Annotated

import jax
import numpy as np
import typer
from latent import LATENT_PROBLEMS

from jaxev._arrays import new_key
from jaxev._benchmark.awkward import AWKWARD_PROBLEMS, HARDER_PROBLEMS
from jaxev._benchmark.generators import GENERATORS, generated
from jaxev._benchmark.large import LARGE_PROBLEMS
from jaxev._benchmark.problems import SPEED_PROBLEMS
from jaxev._engine import driver
from jaxev._engine.blank import new_run
from jaxev._engine.findings import findings
from jaxev._engine.state import Check, Goal
from jaxev._model.traced import TracedModel
from jaxev._statistics import standard_error
from jaxev._verbs.evidence import EFFECTIVE_SAMPLES

NAMED = SPEED_PROBLEMS | AWKWARD_PROBLEMS | HARDER_PROBLEMS | LARGE_PROBLEMS | LATENT_PROBLEMS
OPTIONAL = "order", "refit", "rank", "search", "train"


def problem_of(name, seed):
    kind, _, dimension = name.partition(":")
    if kind in GENERATORS and dimension.isdigit():
        return generated(kind, int(dimension), seed)
    if name not in NAMED:
        raise typer.BadParameter(f"Choose from {', '.join(NAMED)}; or from {', '.join(GENERATORS)}, with a dimension.")
    return NAMED[name]()


def row(problem, seed, target_error, max_evaluations, without):
    start, spent = time.perf_counter(), collections.Counter()
    traced, datasets = TracedModel(problem.model), problem.model.datasets
    first = new_run(Goal(*np.array([target_error, EFFECTIVE_SAMPLES])), traced.edges(datasets), new_key(seed))
    phases = [phase for phase in driver.PHASES if phase.name != without]
    for phase, run in driver.steps(first, driver.Setup.of(traced.target(datasets)), phases):
        spent[phase.name] += int(run.evaluations) - spent.total()
        if spent.total() > max_evaluations:
            break
    found = jax.device_get(run.assessment)
    return [
        f"{found.log_z.mean() - problem.truth:+.3f} ± {standard_error(found.log_z):.3f}",
        ", ".join(check.name.lower() for check in Check if found.failed[check]) or ("" if found.done else "unfinished"),
        f"{run.reference.size}, {int(run.ladder.rungs) - 1}",
        f"{findings(run).least_basin:.1%}",
        f"{spent.total():,}",
        ", ".join(f"{name} {count / spent.total():.0%}" for name, count in spent.most_common(3)),
        f"{time.perf_counter() - start:.1f}",
    ]


def main(
    names: list[str],
    seeds: int = 1,
    first_seed: int = 0,
    target_error: float = 0.05,
    max_evaluations: float = 2e6,
    without: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(OPTIONAL)}.")] = None,
):
    if set(without or ()) - set(OPTIONAL):
        raise typer.BadParameter(f"The phases that can be switched off are {', '.join(OPTIONAL)}.")
    jax.config.update("jax_enable_x64", True)
    print("| Problem | Seed | Without | Less the truth | Failed | Components, rungs | Least basin ", end="")
    print("| Evaluations | Spent on | Seconds |\n|---|--:|---|--:|---|--:|--:|--:|---|--:|")
    for name, seed, off in itertools.product(names, range(first_seed, first_seed + seeds), ["", *(without or ())]):
        cells = row(problem_of(name, seed), seed, target_error, max_evaluations, off)
        print(f"| {name} | {seed} | {off} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)

"""The algorithm: the first phase that is needed takes one step, until the run is done."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine import adaptation, annealing, assessment, candidates, rounds, search
from jaxev._engine.compiling import compiled
from jaxev._engine.state import Run
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape


class Phase(NamedTuple):
    name: str
    is_needed: Callable[[Run], Array]
    step: Callable[[Run, Target, Shape], Run]


PHASES = (
    Phase("draw", annealing.needs_draws, annealing.draw),
    Phase("anneal", annealing.is_annealing, annealing.anneal),
    Phase("refit", adaptation.needs_refit, lambda run, _, shape: adaptation.refit(run, shape)),
    Phase("split", adaptation.needs_splits, adaptation.split),
    Phase("train", adaptation.needs_training, adaptation.train),
    Phase("examine", candidates.are_open, candidates.examine),
    Phase("search", search.is_planned, search.search),
    Phase("begin", lambda run: ~run.round.begun, lambda run, *_: rounds.begin(run)),
    Phase("sample", rounds.needs_sweeps, rounds.sample),
    Phase("assess", lambda _: jnp.array(True), lambda run, *_: assessment.assess(run)),
)
DONE = len(PHASES)


@compiled
def _status(run: Run) -> Array:
    """The next phase, and the shape of the reference. This is all that the host reads between steps."""
    needed = jnp.stack([phase.is_needed(run) for phase in PHASES])
    index, reference = jnp.where(run.assessment.done, DONE, jnp.argmax(needed)), run.reference
    return jnp.stack([index, reference.size > 1, reference.has_splits, reference.has_flows])


def steps(run: Run, target: Target) -> Iterator[tuple[Phase, Run]]:
    """The run after each step, driven from the host."""
    target = jax.device_put(target)
    while True:
        index, *uses = _status(run).tolist()
        if index == DONE:
            return
        run = PHASES[index].step(run, target, Shape(*map(bool, uses)))
        yield PHASES[index], run


def complete(run: Run, target: Target, max_evaluations: Array) -> Run:
    """The same steps as pure JAX."""

    def next_phase(run: Run) -> Array:
        return jnp.where(run.evaluations < max_evaluations, _status(run)[0], DONE)

    def repeated(index: int, run: Run) -> Run:
        return jax.lax.while_loop(
            lambda run: next_phase(run) == index, lambda run: PHASES[index].step(run, target, Shape()), run
        )

    def one_pass(run: Run) -> Run:
        # A loop for each phase, not one switch: under vmap a switch would run every phase at every step.
        for index in range(len(PHASES)):
            run = repeated(index, run)
        return run

    return jax.lax.while_loop(lambda run: next_phase(run) != DONE, one_pass, run)

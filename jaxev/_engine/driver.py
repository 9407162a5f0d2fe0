"""The algorithm: the first phase that is needed takes one step, until the run is done."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine import (
    adaptation,
    annealing,
    assessment,
    blank,
    candidates,
    faults,
    flows,
    ordering,
    rank,
    rounds,
    seams,
    search,
    shortcut,
    warm,
)
from jaxev._engine.compiling import bookkeeping, rehearsing
from jaxev._engine.kernels import KERNELS, Kernel
from jaxev._engine.moves import Method
from jaxev._engine.state import Run
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape


class Setup(NamedTuple):
    """What a step needs besides the run."""

    target: Target
    method: Method
    shape: Shape = Shape()

    @staticmethod
    def of(target: Target, kernel: Kernel | None = None, textbook: bool = False) -> Setup:
        # The built-in move needs a reference that is near the rung's density, as the prior's is not.
        usual = KERNELS["hmc" if target.differentiable else "random_walk"] if textbook else None
        return Setup(target, Method(target.differentiable, kernel or usual, textbook))


class Phase(NamedTuple):
    name: str
    is_needed: Callable[[Run], Array]
    step: Callable[[Run, Setup], Run]


def _sample(run: Run, setup: Setup) -> Run:
    run = rounds.sample(run, *setup)
    return seams.cross(run, setup.target, setup.shape) if setup.target.periodic else run


PHASES = (
    Phase("fault", faults.is_found, lambda run, setup: faults.examine(run, setup.target)),
    Phase("forget", blank.must_forget, lambda run, _: blank.forgotten(run)),
    # The first samples of the posterior.
    Phase("warm", warm.is_warm, lambda run, setup: warm.resample(run, setup.target, setup.shape)),
    Phase("draw", annealing.needs_draws, lambda run, setup: annealing.draw(run, setup.target)),
    Phase("shortcut", shortcut.is_wanted, lambda run, setup: shortcut.take(run, setup.target, setup.shape)),
    Phase("anneal", annealing.is_annealing, lambda run, setup: annealing.anneal(run, setup.target, setup.method)),
    Phase("order", ordering.is_untested, lambda run, setup: ordering.test(run, setup.target)),
    # A reference that fits them, and covers any mass that they miss.
    Phase("refit", adaptation.needs_refit, lambda run, setup: adaptation.refit(run, setup.shape)),
    Phase("rank", rank.is_too_low, lambda run, _: rank.raised(run)),
    Phase("examine", candidates.are_open, lambda run, setup: candidates.examine(run, setup.target, setup.shape)),
    Phase("search", search.is_planned, lambda run, setup: search.search(run, setup.target, setup.shape)),
    Phase("train", flows.need_training, lambda run, setup: flows.train(run, setup.target, setup.shape)),
    # A round of the ladder, whose assessment may send the run back to any of the above.
    Phase("begin", rounds.needs_beginning, lambda run, _: rounds.begin(run)),
    Phase("sample", rounds.needs_sweeps, _sample),
    Phase("assess", lambda _: jnp.array(True), lambda run, _: assessment.assess(run)),
)
FOLLOWING = {
    "draw": ("draw", "anneal", "refit", "begin", "sample", "assess", "search"),
    "train": ("train", "refit", "sample"),
}
_rehearsed: set[int] = set()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Schedule:
    phases: tuple[Phase, ...]


@bookkeeping
def _status(run: Run, schedule: _Schedule) -> tuple[Array, Array]:
    """The next phase and the shape of the reference, which is all that the host reads between steps; and new keys."""
    needed = jnp.stack([phase.is_needed(run) for phase in schedule.phases])
    index, reference = jnp.where(run.assessment.done | run.fault.confirmed, -1, jnp.argmax(needed)), run.reference
    keys = jax.random.split(run.keys[0], len(run.keys))
    return jnp.stack([index, reference.size > 1, reference.has_splits, reference.has_flows]), keys


def steps(run: Run, setup: Setup, phases: Sequence[Phase] = PHASES) -> Iterator[tuple[Phase, Run]]:
    """The run after each step, driven from the host."""
    setup, schedule = jax.device_put(setup), _Schedule(tuple(phases))
    compilers = ThreadPoolExecutor(os.process_cpu_count())
    try:
        while True:
            status, keys = _status(run, schedule)
            index, *uses = status.tolist()
            if index < 0:
                return
            phase, run, setup = phases[index], run._replace(keys=keys), setup._replace(shape=Shape(*map(bool, uses)))
            if phase.name in FOLLOWING and os.process_cpu_count() != 1:
                with rehearsing(compilers):
                    _rehearse(phase.name, run, setup)
            run = phase.step(run, setup)
            yield phase, run
    finally:
        compilers.shutdown(wait=False, cancel_futures=True)


def _rehearse(name: str, run: Run, setup: Setup) -> None:
    """Compilation is most of a first call, so other cores begin on the phases that are sure to follow."""
    setup = setup._replace(shape=dataclasses.replace(setup.shape, flowing=name == "train"))
    leaves, structure = jax.tree.flatten((run, setup))
    if (case := hash((name, structure, *map(jax.typeof, leaves)))) not in _rehearsed:
        for following in FOLLOWING[name]:
            next(phase for phase in PHASES if phase.name == following).step(run, setup)
        _rehearsed.add(case)


def complete(run: Run, setup: Setup, max_evaluations: Array, phases: Sequence[Phase] = PHASES) -> Run:
    """The same steps as pure JAX. Under `vmap` every phase would run at every step, so map it one run at a time."""
    phases = [phase for phase in phases if phase.name != "rank"]
    schedule = _Schedule(tuple(phases))

    def with_status(run: Run) -> tuple[Array, Run]:
        status, keys = _status(run, schedule)
        return jnp.where(run.evaluations < max_evaluations, status[0], -1), run._replace(keys=keys)

    def advance(carry: tuple[Array, Run]) -> tuple[Array, Run]:
        return with_status(jax.lax.switch(carry[0], [phase.step for phase in phases], carry[1], setup))

    return jax.lax.while_loop(lambda carry: carry[0] >= 0, advance, with_status(run))[1]

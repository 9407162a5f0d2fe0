"""A run that has done nothing yet, and the room that it has."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._engine import state
from jaxev._engine.mbar import Sums
from jaxev._engine.points import Count, hasty
from jaxev._engine.state import Run, Start
from jaxev._model.chart import Chart, Edges
from jaxev._model.order import Order
from jaxev._model.reach import MARGIN
from jaxev._reference.gaussian import Gaussian, rank_for
from jaxev._reference.mixture import Component, Mixture

LADDERS = 64  # independent, so the error has 63 degrees of freedom
KEYS = 9  # the first makes the next step's, and the last two are for prior draws and for the sweep
POSTPONED = 8
HISTORY = 64

# The numbers that each of the large arrays may hold, and its least and most rows. So a large model has less room.
RUNGS, TEXTBOOK_RUNGS = (2**23, 16, 32), (2**23, 32, 128)
SAMPLES, COMPONENTS, CANDIDATES = (2**23, 1024, 8192), (2**21, 2, 128), (2**17, 128, 2048)


def new_run(
    goal: state.Goal,
    edges: Edges,
    key: Array,
    textbook: bool = False,
    betas: Sequence[float] = (),
    expensive: bool = False,
    ladders: int = LADDERS,
    rank: int = 0,
) -> Run:
    rungs = max(len(betas), _room(TEXTBOOK_RUNGS if textbook and not betas else RUNGS, ladders * len(edges.bounded)))
    own = np.pad(np.array(betas, float), (0, rungs - len(betas)), constant_values=1)
    settings = state.Settings(*jax.device_put([np.array(value) for value in (textbook, expensive, own, len(betas))]))
    return _blank(goal, settings, edges, key, Count(ladders), Count(rank or rank_for(len(edges.bounded))))


def must_forget(run: Run) -> Array:
    return run.start == Start.AGAIN


def forgotten(run: Run) -> Run:
    """The run as it began, with no shortcut. It keeps only its costs, and what it knows of the model's domain."""
    settings = run.settings._replace(expensive=jnp.array(False))
    blank = _blank(run.goal, settings, run.edges, run.keys[1], Count(run.ladders), Count(run.rank))
    order = run.domain.order._replace(tested=run.domain.order.active)
    domain = run.domain._replace(chart=blank.domain.chart, order=order)
    annealing = blank.annealing._replace(attempt=run.annealing.attempt)
    return blank._replace(evaluations=run.evaluations, domain=domain, annealing=annealing)


def room_for_components(dimension: int, rank: int) -> int:
    return _room(COMPONENTS, rank * dimension)


def _room(limits: tuple[int, int, int], each: int) -> int:
    """A power of two."""
    numbers, least, most = limits
    return min(max(2 ** (max(numbers // each, 1).bit_length() - 1), least), most)


@hasty
def _blank(goal: state.Goal, settings: state.Settings, edges: Edges, key: Array, width: Count, rank: Count) -> Run:
    d, rungs, ladders = len(edges.bounded), len(settings.betas), width.value
    zero, none, no = jnp.zeros(()), jnp.zeros((), int), jnp.array(False)
    unit = Gaussian.diagonal(jnp.zeros(d), jnp.ones(d), rank.value)

    def chains(rows: int) -> state.Chains:
        return state.Chains(jnp.zeros((rows, ladders, 2 * d + 4)))

    candidates, components = jnp.zeros(_room(CANDIDATES, d)), room_for_components(d, rank.value)
    sums, estimates = Sums.empty(rungs, ladders), jnp.full(ladders, jnp.nan, float)
    return Run(
        goal=goal,
        settings=settings,
        edges=edges,
        keys=jax.random.split(key, KEYS),
        evaluations=zero,
        start=none + jnp.where(settings.expensive, Start.SHORTCUT, Start.ANNEALING),
        fault=state.Fault(no, no, jnp.zeros(d)),
        domain=state.Domain(
            Chart(jnp.ones(d), jnp.zeros(d), edges.hierarchical.astype(float)), Order.none(d), zero + MARGIN
        ),
        reference=Mixture.of(Component.of(unit), components),
        chains=chains(rungs),
        ladder=state.Ladder(
            rungs=none, betas=jnp.ones(rungs), steps=jnp.full(rungs, 0.7, float), log_z=jnp.zeros(rungs)
        ),
        samples=chains(max(_room(SAMPLES, d) // ladders, state.POPULATIONS)),
        annealing=state.Annealing(
            attempt=none,
            draws=zero,
            alive=none,
            beta=zero,
            first_beta=zero,
            steps=none,
            settled=none,
            sweeps=none,
            waiting=no,
            log_z=zero,
            variance=zero,
            metric=unit,
            particles=jnp.zeros((state.POPULATIONS * ladders, d)),
        ),
        search=state.Search(
            passes=none,
            planned=none,
            fair_starts=none,
            finding=no,
            postponed=jnp.full(POSTPONED, -jnp.inf, float),
            postponed_x=jnp.zeros((POSTPONED, d)),
            full=no,
            log_z=zero,
        ),
        candidates=state.Candidates(
            jnp.zeros((len(candidates), d)), candidates, candidates, candidates > 0, candidates > 0, none
        ),
        fitting=state.Fitting(
            due=~no,
            untrained=jnp.zeros(components, bool),
            unseen=jnp.zeros(components),
            turns=none,
            steered=~no,
            before=zero + jnp.inf,
            after=zero,
        ),
        round=state.Round(
            number=none, begun=no, tuning=none, planned=none, lifetime=none, log_like=zero, sums=sums, earlier=sums
        ),
        assessment=state.Assessment(
            estimates,
            estimates,
            estimates,
            jnp.zeros(len(state.Check), bool),
            none,
            done=no,
            number=none,
            history=jnp.zeros((HISTORY, 3)),
        ),
    )

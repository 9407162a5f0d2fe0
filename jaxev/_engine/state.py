"""Everything that a run knows, as arrays of fixed shapes. Each phase has its own part."""

import enum
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine.mbar import Sums
from jaxev._model.chart import Chart, Edges
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Component, Mixture

Tree = TypeVar("Tree")

LADDERS = 64  # independent, so the error has 63 degrees of freedom
RUNGS = 8, 32  # the least and the most room for them, with β = 0; a run uses as many as it needs
POPULATIONS = 4  # of particles while annealing, each as wide as a rung

# The numbers that each of the large arrays may hold. So a large model has less room, between these limits.
CHAIN_NUMBERS, SAMPLE_NUMBERS, MIXTURE_NUMBERS, CANDIDATE_NUMBERS = 2**23, 2**23, 2**21, 2**17
SAMPLES, COMPONENTS, CANDIDATES = (1024, 8192), (2, 128), (256, 2048)


class Check(enum.IntEnum):
    """The positions in `Assessment.failed`."""

    NO_SUPPORT = 0
    ERROR = 1
    SAMPLES = 2
    GAP = 3
    ROUND_TRIPS = 4
    DRIFT = 5
    DISAGREEMENT = 6
    TAIL = 7
    PRIOR_LEG = 8
    LATE_MODES = 9


class Goal(NamedTuple):
    error: Array
    effective_samples: Array


class Point(NamedTuple):
    """The model at coordinates x."""

    x: Array
    log_prior: Array
    log_like: Array  # -inf where it is not a number
    score: Array  # of the posterior; while annealing, of the tempered one

    @property
    def log_target(self) -> Array:
        return self.log_prior + self.log_like


class Chains(NamedTuple):
    """Shaped (rungs, ladders), or (ladders) for one rung."""

    point: Point
    log_weight: Array  # log(πL / q), for the reference q
    age: Array  # sweeps since this state was drawn at β = 0


class Ladder(NamedTuple):
    rungs: Array  # in use, with β = 0
    betas: Array
    steps: Array
    log_z: Array  # a guess at each rung; +inf at those not in use


class Annealing(NamedTuple):
    """The leg from the prior: a population tempered from β = 0 to 1 by sequential Monte Carlo."""

    draws: Array
    alive: Array  # draws with a likelihood above zero
    beta: Array
    steps: Array
    settled: Array  # steps taken at β = 1
    sweeps: Array  # in the next step
    waiting: Array  # at this temperature, because the population can hardly move
    log_z: Array
    variance: Array
    metric: Gaussian


class Search(NamedTuple):
    """The look for mass that the reference misses."""

    passes: Array
    planned: Array
    finding: Array  # the last pass found a mode
    log_z: Array  # roughly


class Candidates(NamedTuple):
    """Points that may deserve a component, and the Gaussian that is being fitted at one of them."""

    x: Array
    log_target: Array
    log_q: Array
    open: Array
    trial: Gaussian
    iterations: Array
    dismissals: Array


class Fitting(NamedTuple):
    due: Array
    trainings: Array  # of the flows, still to come
    splits_tried: Array
    before: Array  # the variance of the log weights before the last fit
    after: Array


class Round(NamedTuple):
    """The ladder and the reference stay fixed while a round is measured."""

    number: Array
    begun: Array
    tuning: Array  # blocks left before it is measured
    planned: Array  # sweeps, until it is next assessed
    lifetime: Array  # sweeps since the reference last changed
    log_like: Array  # a typical one, about which its powers are summed
    sums: Sums
    earlier: Sums  # as they stood half-way


class Assessment(NamedTuple):
    """The estimates have one value from each ladder."""

    log_z: Array
    mean_log_like: Array
    var_log_like: Array
    failed: Array
    sweeps: Array  # of the round, when it was made
    done: Array


class Run(NamedTuple):
    goal: Goal
    edges: Edges
    keys: Array  # the first is split at each step; the other two are for the programs between steps
    evaluations: Array
    chart: Chart
    reference: Mixture
    chains: Chains
    ladder: Ladder
    samples: Chains  # a fair selection of this round's sweeps of the top rung
    annealing: Annealing
    search: Search
    candidates: Candidates
    fitting: Fitting
    round: Round
    assessment: Assessment


def select(condition: Array, chosen: Tree, other: Tree) -> Tree:
    """Row by row, if the condition has rows."""

    def one(a: Array, b: Array) -> Array:
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(a))), a, b)

    return jax.tree.map(one, chosen, other)


def take(tree: Tree, index: Array | int | slice) -> Tree:
    return jax.tree.map(lambda a: a[index], tree)


def put(tree: Tree, index: Array | int | slice, new: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a.at[index].set(b, mode="drop"), tree, new)


def rows(tree: Tree) -> Tree:
    """With the first two axes as one."""
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), tree)


def new_run(goal: Goal, edges: Edges, key: Array, ladders: int = LADDERS) -> Run:
    """A run that has done nothing yet."""
    d = len(edges.bounded)
    zero, none, no = jnp.zeros(()), jnp.zeros((), int), jnp.zeros((), bool)
    unit = Gaussian.diagonal(jnp.zeros(d), jnp.ones(d))

    def room(numbers: int, each: int, limits: tuple[int, int]) -> int:
        """A power of two."""
        return min(max(2 ** (max(numbers // each, 1).bit_length() - 1), limits[0]), limits[1])

    def chains(rows: int) -> Chains:
        x, values = jnp.zeros((rows, ladders, d)), jnp.zeros((rows, ladders))
        return Chains(Point(x, values, values, x), values, values.astype(int))

    rungs, candidates = room(CHAIN_NUMBERS, ladders * d, RUNGS), jnp.zeros(room(CANDIDATE_NUMBERS, d, CANDIDATES))
    sums, estimates = Sums.empty(rungs, ladders), jnp.full(ladders, jnp.nan)
    return Run(
        goal=goal,
        edges=edges,
        keys=jax.random.split(key, 3),
        evaluations=zero,
        chart=Chart(jnp.ones(d), jnp.zeros(d), edges.hierarchical * 1.0),
        reference=Mixture.of(Component.of(unit), room(MIXTURE_NUMBERS, unit.basis.size, COMPONENTS)),
        chains=chains(rungs),
        ladder=Ladder(rungs=none, betas=jnp.ones(rungs), steps=jnp.full(rungs, 0.7, float), log_z=jnp.zeros(rungs)),
        samples=chains(room(SAMPLE_NUMBERS, d, SAMPLES) // ladders),
        annealing=Annealing(
            draws=zero,
            alive=none,
            beta=zero,
            steps=none,
            settled=none,
            sweeps=none,
            waiting=no,
            log_z=zero,
            variance=zero,
            metric=unit,
        ),
        search=Search(passes=none, planned=none + 1, finding=no, log_z=zero),
        candidates=Candidates(
            jnp.zeros((len(candidates), d)),
            candidates,
            candidates,
            candidates > 0,
            unit,
            iterations=none,
            dismissals=none,
        ),
        fitting=Fitting(due=~no, trainings=none, splits_tried=no, before=zero + jnp.inf, after=zero),
        round=Round(
            number=none, begun=no, tuning=none, planned=none, lifetime=none, log_like=zero, sums=sums, earlier=sums
        ),
        assessment=Assessment(estimates, estimates, estimates, jnp.zeros(len(Check), bool), sweeps=none, done=no),
    )

"""Everything that a run knows, as arrays of fixed shapes. Each phase has its own part."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine.mbar import Sums
from jaxev._model.chart import Chart, Edges
from jaxev._model.order import Order
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Mixture

POPULATIONS = 4  # of particles while annealing, each as wide as a rung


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
    NO_ROOM = 10
    NECK = 11


class Start(enum.IntEnum):
    """How the run is to get its first samples of the posterior."""

    ANNEALING = 0
    AGAIN = 1  # by annealing, once it has forgotten what it knows
    WARM = 2  # from the reference that it has
    SHORTCUT = 3  # from a Gaussian at the maximum


class Goal(NamedTuple):
    error: Array
    effective_samples: Array


class Settings(NamedTuple):
    textbook: Array  # the prior is the reference
    expensive: Array  # the run is on the shortcut
    betas: Array  # the user's own, padded with ones
    rungs: Array  # their number; zero if the engine chooses


class Domain(NamedTuple):
    """The coordinates, and the part of them that is sampled."""

    chart: Chart
    order: Order
    depth: Array  # into the prior's tails; see `reach`


class Point(NamedTuple):
    """The model at coordinates x."""

    x: Array
    log_prior: Array
    log_like: Array
    score: Array  # of the posterior; while annealing, of the tempered one. NaN if the model has no gradient

    @property
    def log_target(self) -> Array:
        return self.tempered(1)

    def tempered(self, power: Array | float) -> Array:
        """log π·L^power, or -inf where that is not a number."""
        value = self.log_prior + power * self.log_like
        return jnp.where(value < jnp.inf, value, -jnp.inf)


class Fault(NamedTuple):
    """A point at which the model is NaN or +inf."""

    found: Array
    confirmed: Array  # as no harmless overflow
    x: Array

    def note(self, x: Array, log_like: Array) -> Fault:
        """A NaN comes first, since +inf may yet be excused."""
        severity = 2 * jnp.isnan(log_like) + (log_like == jnp.inf)
        return select(self.found, self, self._replace(found=severity.any(), x=x[jnp.argmax(severity)]))


class Chains(NamedTuple):
    """Shaped (rungs, ladders), or (ladders) for one rung. As one array they take far less code to move about."""

    values: Array

    @staticmethod
    def of(point: Point, log_weight: Array, age: Array) -> Chains:
        numbers = jnp.stack([point.log_prior, point.log_like, log_weight, age], axis=-1)
        return Chains(jnp.concatenate([numbers, point.x, point.score], axis=-1))

    @property
    def point(self) -> Point:
        d = self.values.shape[-1] // 2 - 2
        return Point(self.values[..., 4 : 4 + d], self.values[..., 0], self.values[..., 1], self.values[..., 4 + d :])

    @property
    def log_weight(self) -> Array:
        """log(πL / q), for the reference q."""
        return self.values[..., 2]

    @property
    def age(self) -> Array:
        """The sweeps since this state was drawn at β = 0."""
        return self.values[..., 3]


class Ladder(NamedTuple):
    rungs: Array  # in use, with β = 0
    betas: Array
    steps: Array
    log_z: Array  # a guess at each rung; +inf at those not in use


class Annealing(NamedTuple):
    """The leg from the prior: a population tempered from β = 0 to 1 by sequential Monte Carlo."""

    attempt: Array  # each after a failed check takes shorter steps
    draws: Array
    alive: Array  # draws with a likelihood above zero
    beta: Array
    first_beta: Array
    steps: Array
    settled: Array  # steps taken at β = 1
    sweeps: Array  # in the next step
    waiting: Array  # at this temperature, because the population can hardly move
    log_z: Array
    variance: Array
    metric: Gaussian
    particles: Array  # where they ended


class Search(NamedTuple):
    """The look for mass that the reference misses."""

    passes: Array
    planned: Array
    fair_starts: Array  # maximisations so far that began at a plain draw from the prior
    finding: Array  # the last pass found a mode
    postponed: Array  # the log target at points of mass that a flow may yet cover; -inf for none
    postponed_x: Array
    full: Array  # the reference had no room for one
    log_z: Array  # roughly


class Candidates(NamedTuple):
    """Points that may deserve a component."""

    x: Array
    log_target: Array
    log_q: Array
    open: Array
    converged: Array  # it is a true maximum
    wasted: Array  # iterations, on those that were dismissed


class Fitting(NamedTuple):
    due: Array
    untrained: Array  # for each component, whether its flow is still to be trained
    unseen: Array  # for each component, the share of the mass that may lie beyond its flow's reach
    turns: Array  # of fitting and training, since the last round
    steered: Array  # a few coordinates steer the others, as hyperparameters do, so mass may hide in their tails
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
    number: Array  # of assessments so far
    history: Array  # for each, the evaluations, log Z and its error. The last row is always the latest


class Run(NamedTuple):
    goal: Goal
    settings: Settings
    edges: Edges
    keys: Array  # new ones for each step
    evaluations: Array
    start: Array
    fault: Fault
    domain: Domain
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

    @property
    def dimension(self) -> int:
        return len(self.edges.bounded)

    @property
    def rank(self) -> int:
        return len(self.annealing.metric.basis)

    @property
    def ladders(self) -> int:
        return self.chains.values.shape[1]

    @property
    def batch(self) -> int:
        """The points that the model is given at once, outside the sweep."""
        return POPULATIONS * self.ladders

    def charged(self, evaluations: Array | int) -> Run:
        return self._replace(evaluations=self.evaluations + evaluations)


def select[Tree](condition: Array, chosen: Tree, other: Tree) -> Tree:
    """Row by row, if the condition has rows."""

    def one(a: Array, b: Array) -> Array:
        if a is b:
            return a
        return jnp.where(jnp.expand_dims(condition, range(jnp.ndim(condition), jnp.ndim(a))), a, b)

    return jax.tree.map(one, chosen, other)


def take[Tree](tree: Tree, index: Array | int | slice) -> Tree:
    return jax.tree.map(lambda a: a[index], tree)


def put[Tree](tree: Tree, index: Array | int | slice, new: Tree) -> Tree:
    return jax.tree.map(lambda a, b: a.at[index].set(b, mode="drop"), tree, new)


def rows[Tree](tree: Tree) -> Tree:
    """With the first two axes as one."""
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), tree)

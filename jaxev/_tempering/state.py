"""Everything that a run knows, as one pytree of fixed shapes: what stages pass on, and what a checkpoint holds."""

import enum
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxev._arrays import Array, select, split, xp
from jaxev._engine.kernels import KERNELS, SINGLE_STEP, Kernel
from jaxev._model.chart import Chart, Edges
from jaxev._tempering.devices import Devices
from jaxev._tempering.integration import Anchor, Estimate, Tally
from jaxev._tempering.mixture import Component
from jaxev._tempering.reference import Reference

RUNGS = 4  # above β = 0, to begin with
POPULATION = 512  # chains, to begin with
LEAST_LADDERS = 64  # independent, so the error has at least 63 degrees of freedom
BLOCK = 8  # sweeps in one compiled call
POOL_ROWS = 8
SAMPLES = 8192
STOCK_ROWS = 8
HISTORY_ROWS = 64
SUMMITS = 32


class Stage(enum.IntEnum):
    DRAW = 0
    ANNEAL = 1
    BEND = 2
    REFIT = 3
    SEARCH = 4
    TUNE = 5
    SAMPLE = 6
    JUDGE = 7
    GROW = 8
    DONE = 9
    WARM = 10
    SHORTCUT = 11


class Check(enum.IntEnum):
    """The positions in `Run.failed`."""

    UNFINISHED = 0
    NO_SUPPORT = 1
    ERROR = 2
    SAMPLES = 3
    GAP = 4
    ROUND_TRIPS = 5
    DRIFT = 6
    DISAGREEMENT = 7
    TAIL = 8
    PRIOR_LEG = 9
    LATE_MODES = 10


@jax.tree_util.register_static
@dataclass(frozen=True)
class Plan:
    """The choices that change the compiled code."""

    differentiable: bool
    textbook: bool = False  # the prior is the reference
    kernel: Kernel | None = None  # the user's choice
    devices: Devices = ()  # to shard the ladders over


class Goal(NamedTuple):
    error: Any
    effective_samples: Any
    max_evaluations: Any


class Fault(NamedTuple):
    """A point at which the model is NaN or +inf."""

    found: Any
    x: Any

    def note(self, x: Array, log_like: Array) -> Fault:
        """A NaN comes first, since +inf may yet be excused."""
        severity = 2 * xp.isnan(log_like) + (log_like == xp.inf)
        return select(self.found, self, Fault(severity.any(), x[xp.argmax(severity)]))


class Chains(NamedTuple):
    x: Any  # (rungs, ladders, dimension)
    age: Any  # sweeps since this state entered from β = 0


class Ladder(NamedTuple):
    betas: Any  # above zero
    steps: Any
    effort: Any  # evaluations in each local move
    fixed: Any  # the user chose the temperatures
    rejections: Any  # of swaps with the rung below, lately

    def with_zero(self) -> Array:
        return xp.pad(self.betas, (1, 0))


class Scout(NamedTuple):
    """The leg to the prior: a population annealed from β = 0 to 1."""

    attempt: Any
    draws: Any
    alive: Any
    beta: Any
    first_beta: Any
    steps: Any
    settled: Any  # steps taken at β = 1
    sweeps: Any
    step_size: Any
    log_z: Any
    variance: Any
    metric: Component
    stock: Any  # populations kept as starts for the search, each in its own chart
    stock_charts: Chart


class Search(NamedTuple):
    passes: Any
    planned: Any
    finding: Any  # the last pass found a mode
    dismissed: Any  # heights of peaks that hold no mass
    summits: Any  # the highest distinct ones seen, with mass or not
    brief: Any  # only check on the known summits, and a few other starts


class Round(NamedTuple):
    number: Any
    tuning: Any  # blocks left before the round is measured
    planned: Any  # sweeps
    lifetime: Any  # sweeps since the reference last changed
    mismatch: Any  # of the reference, before the last refit
    bends: Any  # attempts to fit a flow
    previous: Any  # log Z and its error at the end of the round before
    settled: Any  # blocks of tuning to skip, because the chains were drawn in balance
    anchor: Anchor
    tally: Tally
    earlier: Tally  # as it stood when last judged


class Pool(NamedTuple):
    """Snapshots of all rungs, weighted to β = 1, to fit the reference to."""

    x: Any
    log_target: Any
    ratio: Any
    log_weight: Any


class Samples(NamedTuple):
    """A fair selection of the top rung's sweeps."""

    x: Any
    log_like: Any
    ratio: Any


class Run(NamedTuple):
    plan: Plan
    goal: Goal
    edges: Edges
    key: Any
    stage: Any
    evaluations: Any
    fault: Fault
    reference: Reference
    ladder: Ladder
    chains: Chains
    scout: Scout
    search: Search
    round: Round
    pool: Pool
    samples: Samples
    estimate: Estimate
    failed: Any
    history: Any  # evaluations, log Z and error each time that the run was judged
    judged: Any
    kept: Any  # rows of `samples` that had been filled by then
    sort_key: Any  # see `Target.ordered_by`

    @property
    def frugal(self) -> bool:
        """Whether this is the shortcut for expensive likelihoods."""
        return len(self.ladder.betas) == 1

    @property
    def kernel(self) -> Kernel:
        usual = KERNELS["hmc" if self.plan.differentiable else "random_walk"]
        return SINGLE_STEP if self.frugal else self.plan.kernel or usual

    def split(self) -> tuple[Run, Array]:
        """The run with a new key, and a key to use."""
        kept, used = split(self.key, 2)
        return self._replace(key=kept), used


def new_run(
    plan: Plan, goal: Goal, edges: Edges, key: Any, betas: np.ndarray, fixed: bool = False, ladders: int = 0
) -> Run:
    """A run that has done nothing yet. `betas` are the temperatures above zero."""
    d, rungs = len(edges.bounded), len(betas)
    zero, count, no = np.zeros(()), np.array(0), np.array(False)
    ladders = ladders or (POPULATION // RUNGS if 1 < rungs <= RUNGS else LEAST_LADDERS)
    lanes, kept = (rungs, ladders), (SAMPLES // ladders, ladders)
    reference, tally = Reference.blank(d, edges.hierarchical * 1.0), Tally.empty(*lanes)
    metric = jax.tree.map(lambda stack: stack[0], reference.mixture.components)
    stock = np.zeros((STOCK_ROWS if d <= 256 else 1, POPULATION, d))
    charts = Chart(*(np.tile(row, (len(stock), 1)) for row in reference.chart))
    return Run(
        plan=plan,
        goal=goal,
        edges=edges,
        key=key,
        stage=np.array(int(Stage.DRAW if rungs > 1 else Stage.SHORTCUT)),
        evaluations=zero,
        fault=Fault(no, np.zeros(d)),
        reference=reference,
        ladder=Ladder(betas, np.ones(rungs), count, np.array(fixed), np.zeros(rungs)),
        chains=Chains(np.zeros((*lanes, d)), np.zeros(lanes, int)),
        scout=Scout(count, zero, count, zero, zero, count, count, count, zero, zero, zero, metric, stock, charts),
        search=Search(count, count, no, np.zeros(256), np.zeros((SUMMITS, d)), no),
        round=Round(
            count, count, count, count, zero, count, np.zeros(2), count, Anchor(np.zeros(rungs + 1), zero), tally, tally
        ),
        pool=Pool(np.zeros((POOL_ROWS, *lanes, d)), *np.zeros((3, POOL_ROWS, *lanes))),
        samples=Samples(np.zeros((*kept, d)), *np.zeros((2, *kept))),
        estimate=Estimate(*np.full((3, ladders), np.nan)),
        failed=np.arange(len(Check)) == Check.UNFINISHED,
        history=np.zeros((HISTORY_ROWS, 3)),
        judged=count,
        kept=count,
        sort_key=np.array(-1),
    )

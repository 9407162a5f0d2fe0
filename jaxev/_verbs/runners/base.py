"""What the verbs ask of a run."""

import abc
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxev._model.chart import Chart
from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._results.evidence import Diagnostics
from jaxev._storage.checkpoint import Stored
from jaxev._tempering.integration import Estimate
from jaxev._tempering.options import Options
from jaxev._tempering.review import Fit

LONG_ANNEALING = 30  # steps, after which a run that has no samples yet may be following a divergence


class Status(NamedTuple):
    evaluations: float = 0.0
    done: bool = False
    assessing: bool = False  # next, which costs nothing, and without which the last sweeps would be wasted
    faulty: bool = False
    beta: float = 0.0  # that the annealing has reached
    error: float = np.nan  # at the last assessment
    log_like: float = 0.0  # a typical one


class Outcome(NamedTuple):
    x: np.ndarray  # samples, ladder after ladder; none before the first assessment
    log_like: np.ndarray
    estimate: Estimate
    effective_samples: float
    diagnostics: Diagnostics
    notes: tuple[str, ...]
    fit: Fit
    particles: np.ndarray | None  # after a `LONG_ANNEALING`


class Runner(abc.ABC):
    """`status` always describes the last whole step."""

    def __init__(self, traced: TracedModel, subset: Subset, options: Options) -> None:
        self.target, self.edges, self.key = traced.target(subset), traced.edges(subset), options.key(*subset)
        self.options, self.status = options, Status()

    @abc.abstractmethod
    def aim(self, error: float, effective_samples: float) -> None:
        """A finished run is assessed again, if the new goal could change the outcome."""

    @abc.abstractmethod
    def steps(self, max_evaluations: float) -> Iterator[None]:
        """Until the run is done, finds a fault in the model, or has made this many evaluations in all."""

    def rest(self) -> None:  # noqa: B027
        """Make way for another run."""

    @abc.abstractmethod
    def points(self) -> tuple[Chart, np.ndarray, np.ndarray]:
        """The chart, and in it some of the chains, and the fault if there is one."""

    @abc.abstractmethod
    def state(self) -> object:
        """A tree of arrays, for a checkpoint."""

    @abc.abstractmethod
    def restore(self, stored: Stored) -> None: ...

    @abc.abstractmethod
    def outcome(self) -> Outcome: ...

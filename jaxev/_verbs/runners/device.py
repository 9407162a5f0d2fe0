"""A run of the device-resident sampler."""

import math
from collections.abc import Iterator

import jax
import numpy as np

from jaxev._arrays import compiled, jax_key, on_host
from jaxev._engine import driver, parking
from jaxev._engine.blank import new_run
from jaxev._engine.findings import findings, log_reference
from jaxev._engine.state import Check, Goal, Run
from jaxev._model.chart import Chart
from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._results.evidence import Diagnostics
from jaxev._statistics import standard_error
from jaxev._storage.checkpoint import Stored
from jaxev._tempering.integration import Estimate
from jaxev._tempering.options import Options
from jaxev._tempering.review import Fit
from jaxev._verbs.runners.base import LONG_ANNEALING, Outcome, Runner, Status

_log_reference = compiled(log_reference)


class DeviceRunner(Runner):
    """Between its turns the run is parked on the host, so that many need no more of the device than one."""

    def __init__(self, traced: TracedModel, subset: Subset, options: Options) -> None:
        super().__init__(traced, subset, options)
        self.run: Run | None = None
        self.goal = Goal(*np.zeros(2))

    def _blank(self, rank: int = 0) -> Run:
        return new_run(self.goal, self.edges, jax_key(self.key), rank=rank)

    def _on_device(self) -> Run:
        return self._blank() if self.run is None else parking.resumed(self.run)

    def _keep(self, run: Run) -> None:
        round_, assessment = run.round, run.assessment
        numbers = run.evaluations, assessment.done, run.fault.confirmed, run.annealing.beta, round_.log_like
        (evaluations, done, faulty, beta, log_like), begun, sweeps, planned, log_z = jax.device_get(
            (numbers, round_.begun, round_.sums.sweeps, round_.planned, assessment.log_z)
        )
        assessing = bool(begun and sweeps >= planned and not done)
        self.run = run
        self.status = Status(
            float(evaluations), bool(done), assessing, bool(faulty), float(beta), standard_error(log_z), float(log_like)
        )

    def aim(self, error: float, effective_samples: float) -> None:
        self.goal = Goal(*np.array([error, effective_samples], jax.numpy.result_type(float)))
        if (run := self.run) is not None:
            done = run.assessment.done & ((self.goal == run.goal) | (run.assessment.number == 0))
            self._keep(run._replace(goal=self.goal, assessment=run.assessment._replace(done=done)))

    def steps(self, max_evaluations: float) -> Iterator[None]:
        steps = driver.steps(self._on_device(), driver.Setup.of(self.target))
        while (self.status.evaluations < max_evaluations or self.status.assessing) and (step := next(steps, None)):
            self._keep(step[1])
            yield

    def rest(self) -> None:
        self.run = None if self.run is None else parking.parked(self.run)

    def points(self) -> tuple[Chart, np.ndarray, np.ndarray]:
        assert self.run is not None
        return jax.device_get((self.run.domain.chart, self.run.annealing.particles, self.run.fault.x))

    def state(self) -> Run | None:
        return None if self.run is None else parking.parked(self.run)

    def restore(self, stored: Stored) -> None:
        size, rank, _ = stored.shape("reference.components.gaussian.basis", 3)
        self._keep(stored.like(parking.parked(self._blank(rank), size)))

    def outcome(self) -> Outcome:
        run = self._on_device()
        found, assessment = findings(run), jax.device_get(run.assessment)
        failed = ["unfinished"] * (not assessment.number) + [c.name.lower() for c in Check if assessment.failed[c]]
        details = Diagnostics(
            failed=tuple(failed),
            betas=found.betas,
            integrand=found.integrand,
            swap_rates=found.swap_rates,
            trapezoid=float(found.trapezoid),
            stepping_stone=float(found.stepping_stone),
            prior_leg=float(found.prior_leg),
            log_support=float(found.log_support),
            log_support_error=float(found.log_support_error),
            components=int(run.reference.size),
            history=found.history,
            least_basin=float(found.least_basin) if run.search.fair_starts else math.nan,
        )
        fit = Fit(
            target=self.target.down_to(np.asarray(run.domain.depth)).ordered_by(int(found.sort_key)),
            chart=jax.device_get(run.domain.chart),
            key=self.key,
            log_density=on_host()(lambda x: _log_reference(run.reference, x)),
            several=found.several & assessment.done,
            assessed=assessment.number > 0,
            frugal=False,
        )
        return Outcome(
            x=found.x,
            log_like=found.log_like,
            estimate=Estimate(*assessment[:3]),
            effective_samples=min(float(len(found.x)), float(found.effective_samples)),
            diagnostics=details,
            notes=(),
            fit=fit,
            particles=found.particles if run.annealing.steps >= LONG_ANNEALING else None,
        )

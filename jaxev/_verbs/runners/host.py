"""A run of the sampler whose bookkeeping is NumPy, which has little to compile."""

import math
from collections.abc import Iterator

import numpy as np

from jaxev._arrays import on_host
from jaxev._model.chart import Chart
from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._results.evidence import Diagnostics
from jaxev._statistics import standard_error
from jaxev._storage.checkpoint import Stored
from jaxev._tempering import diagnostics, driver, integration
from jaxev._tempering.options import Options
from jaxev._tempering.state import Check, Goal, Run, Stage, new_run
from jaxev._tempering.summits import FEW_STARTS
from jaxev._verbs.runners.base import LONG_ANNEALING, Outcome, Runner, Status

_NO_GRADIENT = "The likelihood has no usable gradient, so the chains made gradient-free moves (a random walk)."
_SHORTCUT = f"To save calls, the run looked for other modes from only {FEW_STARTS} starts."


class HostRunner(Runner):
    def __init__(self, traced: TracedModel, subset: Subset, options: Options) -> None:
        super().__init__(traced, subset, options)
        self.run = self._blank(options.first_betas())

    def _blank(self, betas: np.ndarray, ladders: int = 0) -> Run:
        plan, fixed = self.options.plan(self.target.differentiable), self.options.betas is not None
        return new_run(plan, Goal(*np.zeros(3)), self.edges, self.key, betas, fixed, ladders)

    def _keep(self, run: Run) -> None:
        self.run = run
        self.status = Status(
            evaluations=float(run.evaluations),
            done=bool(run.stage == Stage.DONE),
            assessing=bool(run.stage == Stage.JUDGE),
            faulty=bool(run.fault.found),
            beta=float(run.scout.beta),
            error=float(standard_error(run.estimate.log_z)) if run.judged else math.nan,
            log_like=float(run.round.anchor.log_like),
        )

    def aim(self, error: float, effective_samples: float) -> None:
        run = self.run
        harder = error < run.goal.error or effective_samples > run.goal.effective_samples
        if harder and run.stage == Stage.DONE and run.judged > 0:
            run = run._replace(stage=np.array(int(Stage.JUDGE)))
        self._keep(run._replace(goal=Goal(*np.array([error, effective_samples, 0], float))))

    def steps(self, max_evaluations: float) -> Iterator[None]:
        goal = self.run.goal._replace(max_evaluations=np.float64(max_evaluations))
        for run in driver.steps(self.target, self.run._replace(goal=goal)):
            self._keep(run)
            yield

    def points(self) -> tuple[Chart, np.ndarray, np.ndarray]:
        return self.run.reference.chart, self.run.chains.x[-1], self.run.fault.x

    def state(self) -> Run:
        return self.run

    def restore(self, stored: Stored) -> None:
        # A run grows its rungs and ladders. They fix every other shape.
        rungs, ladders = stored.shape("chains.age", 2)
        self._keep(stored.like(self._blank(np.ones(rungs), ladders)))

    @on_host()
    def outcome(self) -> Outcome:
        run = self.run
        # A round that was cut short may have samples and no estimate; the last judged one still has its samples.
        rows = min(max(int(run.round.tally.sweeps), int(run.kept)), len(run.samples.x)) if run.judged else 0
        x, log_like = (a[:rows].swapaxes(0, 1).reshape(rows * a.shape[1], *a.shape[2:]) for a in run.samples[:2])
        failed = [check for check in Check if run.failed[check] or (check is Check.UNFINISHED and not run.judged)]
        betas = run.ladder.with_zero()
        integrand, trapezoid, stepping_stone = integration.textbook_estimates(run.round.tally, run.round.anchor, betas)
        details = Diagnostics(
            failed=tuple(check.name.lower() for check in failed),
            betas=np.array(betas),
            integrand=integrand,
            swap_rates=1 - run.ladder.rejections,
            trapezoid=trapezoid,
            stepping_stone=stepping_stone,
            prior_leg=float(run.scout.log_z) if run.scout.beta == 1 else math.nan,
            log_support=float(np.log(run.scout.alive / run.scout.draws)),
            log_support_error=float(np.sqrt(1 / run.scout.alive - 1 / run.scout.draws)),
            components=int(run.reference.mixture.size),
            history=np.array(run.history[: run.judged]),
        )
        return Outcome(
            x=x,
            log_like=log_like,
            estimate=run.estimate,
            effective_samples=float(min(diagnostics.effective_samples(run.estimate, len(x)), len(x))),
            diagnostics=details,
            notes=(_SHORTCUT,) if run.frugal else () if run.plan.differentiable or run.plan.kernel else (_NO_GRADIENT,),
            fit=driver.fit_of(self.target, run),
            particles=np.concatenate(run.chains.x) if run.scout.steps >= LONG_ANNEALING else None,
        )

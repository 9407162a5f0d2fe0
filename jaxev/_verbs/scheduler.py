"""Scheduling the runs behind one call of a verb, under one budget and one checkpoint."""

import contextlib
import time
from collections.abc import Mapping

import numpy as np

from jaxev._arrays import epsilon
from jaxev._budget import Budget, BudgetSpent
from jaxev._model.external import ChanceFailure
from jaxev._model.faults import explain_fault
from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._statistics import standard_error
from jaxev._storage.checkpoint import Checkpoint
from jaxev._tempering import devices, driver
from jaxev._tempering.options import Options, default_budget
from jaxev._tempering.state import Goal, Run, Stage, new_run
from jaxev.errors import InputError

# For each subset of the datasets: the error wanted in its log Z, and the effective posterior samples.
Tolerances = Mapping[Subset, tuple[float, float]]


def schedule(traced: TracedModel, tolerances: Tolerances, options: Options, budget: Budget) -> dict[Subset, Run]:
    """A run for each subset that depends on a free parameter, done or as far as the budget took it."""
    checkpoint = None if options.checkpoint is None else Checkpoint(traced, options)
    wanted = [subset for subset in tolerances if traced.needs(subset)]
    runs = {subset: _fresh(traced, subset, options) for subset in wanted}

    def late(limit: float, run: Run) -> bool:
        return devices.agreed(run.plan.devices, time.monotonic() > limit, run.chains.x)

    def advance(subset: Subset, sharers: int) -> None:
        """Work on one run with its share of what is left."""
        run, deadline = runs[subset], budget.share(sharers, None).deadline
        allowed = default_budget(tolerances[subset][0])
        if options.max_evaluations is not None:
            allowed = run.evaluations + (options.max_evaluations - sum(runs[s].evaluations for s in wanted)) / sharers
        run = _aimed(run, *tolerances[subset], allowed)
        for latest in driver.steps(traced.target(subset), run) if not late(budget.deadline, run) else ():
            runs[subset] = latest
            _refuse_faults(traced, subset, runs[subset])
            if checkpoint is not None:
                checkpoint.save_if_due(runs, subset)
            if options.progress is not None:
                options.progress(
                    " + ".join(subset) or "the constraint", np.mean([_share_done(runs[s]) for s in wanted]).item()
                )
            if late(deadline, latest) and latest.stage != Stage.JUDGE:
                break
        if checkpoint is not None and runs[subset].evaluations:
            checkpoint.probe(subset, runs[subset])

    # Hosts must all stop at the same step, so they heed the budget only between steps.
    in_force = Budget() if devices.span_hosts(tuple(options.devices)) else budget
    loaded = False
    try:
        with contextlib.suppress(BudgetSpent), in_force:
            runs |= {} if checkpoint is None else checkpoint.load()
            runs |= {subset: _aimed(runs[subset], *tolerances[subset], 0) for subset in wanted}
            loaded, budget.max_calls = True, budget.max_calls - sum(runs[subset].evaluations for subset in wanted)
            # Each run has an equal share first; those that need more then divide what the others left.
            for _ in range(2):
                unfinished = [subset for subset in wanted if runs[subset].stage != Stage.DONE]
                for index, subset in enumerate(unfinished):
                    advance(subset, len(unfinished) - index)
    except (KeyboardInterrupt, ChanceFailure):
        if checkpoint is not None and loaded:
            checkpoint.save(runs)
        raise
    if checkpoint is not None and loaded:
        checkpoint.save(runs)
    return {subset: runs[subset] for subset in wanted}


def _fresh(traced: TracedModel, subset: Subset, options: Options) -> Run:
    plan = options.plan(traced.target(subset).differentiable)
    goal = Goal(*np.zeros(3))
    return new_run(
        plan, goal, traced.edges(subset), options.key(*subset), options.first_betas(), options.betas is not None
    )


def _aimed(run: Run, error: float, effective_samples: float, max_evaluations: float) -> Run:
    """The run with this goal. A finished run that had an easier one is judged again."""
    harder = error < run.goal.error or effective_samples > run.goal.effective_samples
    if harder and run.stage == Stage.DONE and run.judged > 0:
        run = run._replace(stage=np.array(int(Stage.JUDGE)))
    return run._replace(goal=Goal(*np.array([error, effective_samples, max_evaluations], float)))


def _refuse_faults(traced: TracedModel, subset: Subset, run: Run) -> None:
    if run.fault.found:
        raise explain_fault(traced, run.fault.x, run.reference.chart, subset)
    size = abs(run.round.anchor.log_like)
    if 4 * epsilon() * size > run.goal.error:
        raise InputError(
            f"log L is about {size:.1e} in size, so rounding alone would exceed the target error. If that is an "
            "offset, subtract it, or use float64 in place of float32. If L grows faster than a prior's tail falls, the "
            "evidence is infinite: bound that prior."
        )


def _share_done(run: Run) -> float:
    """A rough guess, for a progress bar."""
    if run.stage == Stage.DONE:
        return 1.0
    if run.judged == 0:
        return 0.4 * float(run.scout.beta) ** 0.2
    return 0.4 + 0.55 * min(1.0, (run.goal.error / max(standard_error(run.estimate.log_z), 1e-9)) ** 2)

"""Scheduling the runs behind one call of a verb, under one budget and one checkpoint."""

import contextlib
import math
import time
from collections.abc import Mapping

from jaxev._arrays import epsilon
from jaxev._budget import Budget, BudgetSpent
from jaxev._model.external import ChanceFailure
from jaxev._model.faults import explain_fault
from jaxev._model.fidelity import is_random
from jaxev._model.model import Subset
from jaxev._model.traced import TracedModel
from jaxev._storage.checkpoint import Checkpoint
from jaxev._tempering import devices
from jaxev._tempering.options import Options, default_budget
from jaxev._verbs.runners import runner_for
from jaxev._verbs.runners.base import Runner, Status
from jaxev.errors import InputError

# For each subset of the datasets: the error wanted in its log Z, and the effective posterior samples.
Tolerances = Mapping[Subset, tuple[float, float]]


def schedule(traced: TracedModel, tolerances: Tolerances, options: Options, budget: Budget) -> dict[Subset, Runner]:
    """A run for each subset that depends on a free parameter, done or as far as the budget took it."""
    checkpoint = None if options.checkpoint is None else Checkpoint(traced, options)
    wanted = [subset for subset in tolerances if traced.needs(subset)]
    runners = {subset: runner_for(traced, subset, options) for subset in wanted}

    def spent() -> float:
        return sum(runners[subset].status.evaluations for subset in wanted)

    def late(limit: float, runner: Runner) -> bool:
        return devices.agreed(tuple(options.devices), time.monotonic() > limit, lambda: runner.points()[1])

    def save() -> None:
        assert checkpoint is not None
        checkpoint.save({subset: runner.state() for subset, runner in runners.items()})

    def advance(subset: Subset, sharers: int) -> None:
        """Work on one run with its share of what is left."""
        runner, deadline, error = runners[subset], budget.share(sharers, None).deadline, tolerances[subset][0]
        allowed = default_budget(error)
        if options.max_evaluations is not None:
            allowed = runner.status.evaluations + (options.max_evaluations - spent()) / sharers
        for _ in runner.steps(allowed) if not late(budget.deadline, runner) else ():
            _refuse_faults(traced, subset, runner, error)
            if checkpoint is not None and checkpoint.is_due:
                checkpoint.probe(subset, *runner.points()[:2])
                save()
            if options.progress is not None:
                shares = [_share_done(runners[each].status, tolerances[each][0]) for each in wanted]
                options.progress(" + ".join(subset) or "the constraint", sum(shares) / len(shares))
            if late(deadline, runner) and not runner.status.assessing:
                break
        if checkpoint is not None and runner.status.evaluations:
            checkpoint.probe(subset, *runner.points()[:2])
        if len(wanted) > 1:
            runner.rest()

    # Hosts must all stop at the same step, so they heed the budget only between steps.
    in_force = Budget() if devices.span_hosts(tuple(options.devices)) else budget
    loaded = False
    try:
        with contextlib.suppress(BudgetSpent), in_force:
            for subset, stored in ({} if checkpoint is None else checkpoint.load()).items():
                runners[subset] = runner_for(traced, subset, options, stored)
            for subset in wanted:
                runners[subset].aim(*tolerances[subset])
            loaded, budget.max_calls = checkpoint is not None, budget.max_calls - spent()
            # Each run has an equal share first; those that need more then divide what the others left.
            for _ in range(2):
                unfinished = [subset for subset in wanted if not runners[subset].status.done]
                for index, subset in enumerate(unfinished):
                    advance(subset, len(unfinished) - index)
    except KeyboardInterrupt, ChanceFailure:
        if loaded:
            save()
        raise
    if loaded:
        save()
    return {subset: runners[subset] for subset in wanted}


def _refuse_faults(traced: TracedModel, subset: Subset, runner: Runner, error: float) -> None:
    if runner.status.faulty:
        chart, _, x = runner.points()
        raise explain_fault(traced, x, chart, subset)
    if runner.status.log_like == -math.inf:  # no chain moves to such a point, so its value has changed
        raise is_random("likelihood")
    size = abs(runner.status.log_like)
    if 4 * epsilon() * size > error:
        raise InputError(
            f"log L is about {size:.1e} in size, so rounding alone would exceed the target error. If that is an "
            "offset, subtract it, or use float64 in place of float32. If L grows faster than a prior's tail falls, the "
            "evidence is infinite: bound that prior."
        )


def _share_done(status: Status, error: float) -> float:
    """A rough guess, for a progress bar."""
    if status.done:
        return 1.0
    if math.isnan(status.error):
        return 0.4 * status.beta**0.2
    return 0.4 + 0.55 * min(1.0, (error / max(status.error, 1e-9)) ** 2)

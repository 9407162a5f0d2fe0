"""Each check fires, makes the run work harder, and ends it unreliable only when nothing more can be done."""

import functools

import numpy as np
import pytest

import jaxev
from jaxev._arrays import on_host, put
from jaxev._benchmark import awkward
from jaxev._budget import Budget
from jaxev._model.traced import TracedModel
from jaxev._statistics import standard_error
from jaxev._tempering import driver
from jaxev._tempering.judge import judge
from jaxev._tempering.options import Options
from jaxev._tempering.review import review
from jaxev._tempering.state import Check, Stage
from jaxev._verbs.scheduler import schedule

LADDERS = 128
PROBLEM = awkward.isotropic(10, 0.1)


@functools.cache
def healthy():
    traced = TracedModel(PROBLEM.model)
    (runner,) = schedule(traced, {traced.model.datasets: (0.05, 500)}, Options(), Budget()).values()
    return runner.target, runner.run


def with_ladders_moved(run, total, earlier):
    """The run as it would be if each ladder's log Z, overall and in the earlier sweeps, were off by so much."""

    def moved(tally, shift):
        return tally._replace(balance=tally.balance + np.outer(shift * np.ones(LADDERS), tally.curvature[-1]) / LADDERS)

    return run._replace(
        round=run.round._replace(tally=moved(run.round.tally, total), earlier=moved(run.round.earlier, earlier))
    )


def with_lone_tail(run):
    return run._replace(samples=run.samples._replace(ratio=run.samples.ratio + 20 * (np.arange(LADDERS) == 5)))


FAULTS = {
    Check.ERROR: lambda run: run._replace(goal=run.goal._replace(error=np.array(0.0012))),
    Check.SAMPLES: lambda run: run._replace(goal=run.goal._replace(effective_samples=np.array(6000.0))),
    Check.DRIFT: lambda run: with_ladders_moved(run, 0.05, 0.1),
    Check.DISAGREEMENT: lambda run: with_ladders_moved(run, *[3 * (np.arange(LADDERS) == 5)] * 2),
    Check.TAIL: with_lone_tail,
    Check.GAP: lambda run: run._replace(ladder=run.ladder._replace(rejections=put(run.ladder.rejections, 3, 0.95))),
    Check.ROUND_TRIPS: lambda run: run._replace(chains=run.chains._replace(age=put(run.chains.age, 3, 10**6))),
    Check.PRIOR_LEG: lambda run: run._replace(scout=run.scout._replace(log_z=run.scout.log_z + 5)),
    Check.LATE_MODES: lambda run: run._replace(search=run.search._replace(finding=np.array(True))),
}


@pytest.mark.parametrize("check", FAULTS, ids=lambda check: check.name)
def test_a_failed_check_makes_the_run_work_until_it_passes(check):
    target, run = healthy()
    with on_host():
        assert judge(run).stage == Stage.DONE
        judged = judge(FAULTS[check](run))
    assert [Check(index) for index in np.flatnonzero(judged.failed)] == [check]
    *_, cured = driver.steps(target, judged)
    assert cured.evaluations > run.evaluations
    assert not cured.failed.any()
    assert abs(cured.estimate.log_z.mean() - PROBLEM.truth) < 4 * standard_error(cured.estimate.log_z)


def unreliable(model, **options):
    with pytest.warns(jaxev.JaxevWarning, match="not reliable"):
        z = jaxev.evidence(model, **options)
    assert not z.reliable
    assert "NOT RELIABLE" in str(z)
    return z


def test_rungs_that_do_not_overlap_are_unreliable_and_so_is_a_ratio_built_on_them():
    model = awkward.isotropic(50, 0.01).model
    z = unreliable(model, reference="prior", betas=[0, 0.5, 1])
    assert "gap" in z.diagnostics.failed
    with pytest.warns(jaxev.JaxevWarning):
        assert not jaxev.compare({"gap": z, "fine": jaxev.evidence(PROBLEM.model)}).reliable


@pytest.mark.parametrize(
    ("budget", "has_estimate"),
    [
        ({"max_evaluations": 5000}, False),
        ({"max_seconds": 1e-3}, False),
        ({"max_evaluations": 4e5, "target_error": 1e-4}, True),
    ],
)
def test_a_spent_budget_says_so_and_what_to_try(budget, has_estimate):
    z = unreliable(PROBLEM.model, **budget)
    assert "Raise max_seconds or max_evaluations" in z.warnings[-1]
    assert z.evaluations < budget.get("max_evaluations", 0) + 50_000
    if has_estimate:
        assert abs(z.log_z - PROBLEM.truth) < 4 * z.error < 4 * 0.05
    else:
        assert (np.isnan(z.log_z), z.error) == (True, np.inf)


def test_a_support_that_prior_draws_hardly_find_is_unreliable():
    assert "no_support" in unreliable(awkward.cut(5.0).model).diagnostics.failed
    assert np.isnan(unreliable(awkward.cut(50.0).model).log_z)


@pytest.mark.parametrize("power", [1.0, 1.5])
def test_an_infinite_evidence_ends_unreliable(power):
    assert "singular" in " ".join(unreliable(awkward.singular(power).model).warnings)


def test_a_missed_combination_of_modes_is_noticed():
    corners = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    traced = TracedModel(awkward.round_peaks([0.25] * 4, corners, [0.05] * 4).model)
    (runner,) = schedule(traced, {traced.model.datasets: (0.05, 500)}, Options(), Budget()).values()
    target, run, mixture = runner.target, runner.run, runner.run.reference.mixture
    x, log_like = (np.concatenate(a[: run.kept]) for a in run.samples[:2])
    with on_host():
        assert not review(driver.fit_of(target, run), x, log_like).missed
        for index in reversed(range(mixture.size)):
            mixture = mixture.remove(index) if np.all(mixture.at(index).mean > 0) else mixture
        lacking, seen = run._replace(reference=run.reference._replace(mixture=mixture)), (x < 0).any(1)
        assert review(driver.fit_of(target, lacking), x[seen], log_like[seen]).missed

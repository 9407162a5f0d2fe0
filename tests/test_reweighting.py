import dataclasses

import numpy as np
import numpyro.distributions as dist
import pytest
from pytest import approx  # noqa: PT013
from results import (
    OWN,
    WIDTH,
    A,
    B,
    X,
    hierarchy,
    hierarchy_log_z,
    joint,
    log_mean,
    measurements,
    measurements_log_z,
    unreliable,
)
from scipy import stats

import jaxev
from jaxev.report.evidence import Replicates


@pytest.mark.parametrize(
    ("new", "truth"),
    [
        ({X: dist.Uniform(-2, 3)}, {X: stats.uniform(-2, 5)}),
        ({X: dist.Uniform(0.6, 2)}, {X: stats.uniform(0.6, 1.4)}),
        ({X: dist.TruncatedNormal(1.0, 0.5, low=-5.0, high=5.0)}, {X: stats.truncnorm(-12, 8, 1, 0.5)}),
        ({"w": dist.Normal(0.3, 1), OWN: dist.Normal(0.5, 1)}, {"w": stats.norm(0.3, 1), OWN: stats.norm(0.5, 1)}),
        ({"w": dist.MultivariateNormal(np.zeros(2), np.eye(2))}, {"w": stats.norm(0, 1)}),
    ],
)
def test_log_z_and_log_r_match_quadrature(new, truth):
    z, r = joint().reweight(new), measurements().reweight(new, between=(A, B))
    both, a, b = (measurements_log_z(datasets, truth) for datasets in ([A, B], [A], [B]))
    assert z.log_z == approx(both, abs=4 * z.error)
    assert r.log_r == approx(both - a - b, abs=4 * r.error)
    assert max(z.error, r.error) < 0.06


def test_a_parameter_that_the_data_do_not_read_changes_nothing():
    z = measurements().evidence(A)
    assert z.reweight({OWN: dist.Normal(100, 1e-3), "unused": dist.Normal(0, 9)})[:2] == approx((z.log_z, z.error))


def test_a_constraint_leaves_a_new_mass_of_a_hierarchys_top():
    new, truth = {"parent": dist.Normal(1, 1)}, stats.norm(1, 1)
    both, a, b = (hierarchy_log_z(data, truth) for data in ([1, 1.4], [1], [1.4]))
    z, r = hierarchy().evidence("a", "b").reweight(new), hierarchy().reweight(new)
    assert z.log_z == approx(both, abs=4 * z.error)
    assert r.log_r == approx(both - a - b, abs=4 * r.error)
    assert 4 * max(z.error, r.error) < truth.logsf(0) - np.log(0.5)  # so that the old mass would fail


def exact_run(rng, prior, repeats=1):
    """An evidence of one measurement at zero, with log Z = 0, whose chains repeat each independent draw."""
    draws, many = prior.rvs(2048, rng), prior.rvs(30_000, rng)
    weights = stats.norm.pdf(many, 0, WIDTH)
    x = np.repeat(rng.choice(many, 2048 // repeats, p=weights / weights.sum()), repeats)
    low, high = map(np.array, prior.support())
    old = (
        joint()
        .priors[X]
        ._replace(low=low, high=high, log_density=prior.logpdf(x), draws=draws, draws_log_density=prior.logpdf(draws))
    )
    replicates = Replicates(*np.zeros((3, 64)))
    return dataclasses.replace(joint(), replicates=replicates, samples={X: x}, priors={X: old}, effective_samples=2048)


@pytest.mark.parametrize("repeats", [1, 8])
def test_the_error_is_honest_even_for_correlated_samples(repeats):
    rng, old = np.random.default_rng(0), stats.uniform(-1.5, 3)
    new, old_truth = (log_mean(stats.norm(0, WIDTH).pdf, prior) for prior in (stats.uniform(0, 1), old))
    log_z, error, _ = np.transpose([exact_run(rng, old, repeats).reweight({X: dist.Uniform(0, 1)}) for _ in range(100)])
    pulls = (log_z - new + old_truth) / error
    assert pulls.mean() == approx(0, abs=0.4)
    assert pulls.std() == approx(1, abs=0.25)


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ({X: dist.Uniform(-6, 5)}, "outside the old one's bounds"),
        ({X: dist.Normal(0, 1)}, "outside the old one's bounds"),
        ({X: dist.Uniform(4, 5)}, "no sample"),
        ({X: dist.Uniform(1.5, 5)}, "effective samples"),
        ({X: dist.Uniform(0.5, 0.501)}, "effective samples"),
        ({OWN: dist.Normal(0, 10)}, "next to none"),
        ({"w": dist.Dirichlet(np.ones(2))}, "simplex"),
    ],
)
def test_a_prior_that_the_samples_cannot_support_is_refused(new, reason):
    with pytest.raises(jaxev.ReweightingError, match=reason):
        joint().reweight(new)


def test_weights_that_are_heavy_only_beyond_the_samples_are_refused():
    # At the samples the weights are nearly equal, but a second peak near 50, too small to be sampled, would rule.
    z = exact_run(np.random.default_rng(0), stats.uniform(-50, 100))
    with pytest.raises(jaxev.ReweightingError, match="heavy"):
        z.reweight({X: dist.TruncatedNormal(50.0, 10.0, low=-50.0, high=50.0)})


def test_a_hole_in_the_old_prior_is_refused():
    holed = stats.rv_histogram(([1, 0, 1], [-1.5, 0.5, 1, 1.5]), density=True).freeze()
    with pytest.raises(jaxev.ReweightingError, match="next to none"):
        exact_run(np.random.default_rng(0), holed).reweight({X: dist.Uniform(-1, 1.5)})


def test_a_child_and_an_unreliable_run_are_refused():
    with pytest.raises(jaxev.ReweightingError, match="depends on 'parent'"):
        hierarchy().reweight({"child": dist.Normal(1, 1)})
    with pytest.raises(jaxev.ReweightingError, match="not reliable"):
        unreliable().reweight({X: dist.Uniform(-2, 3)})


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        ({"fixed": dist.Normal(0, 1)}, "no free parameter"),
        ({X: 1.0}, "dict of NumPyro distributions"),
        ({"w": dist.Normal(0, 1).expand([3])}, "shape"),
        ({X: dist.Uniform(0, 1).expand([1])}, "shape"),
        ({X: dist.Poisson(1.0)}, "discrete"),
        ({X: dist.Uniform(0, 1).mask(False)}, "improper"),
    ],
)
def test_a_slip_is_named(new, reason):
    with pytest.raises(jaxev.InputError, match=reason):
        joint().reweight(new)


def test_the_summary_matches_the_posterior():
    truth, summary = stats.norm(0.55, WIDTH / 2**0.5), joint().summary()
    error = truth.std() / joint().effective_samples ** 0.5
    assert summary[X][:3] == approx((0.55, truth.std(), 0.55), abs=5 * error)
    assert summary[X].interval_68 == approx(truth.ppf([0.16, 0.84]), abs=6 * error)
    assert summary[X].interval_95 == approx(truth.interval(0.95), abs=11 * error)
    assert (summary["fixed"][:2], summary["chain"].mean) == ((3, 0), approx(2 * summary[X].mean))
    assert "say nothing of unused" in str(summary)


def test_the_summary_keeps_a_peak_across_the_seam_whole():
    phase = np.random.default_rng(0).normal(0.01, 0.05, len(joint().log_likelihood))
    marginal = dataclasses.replace(joint(), samples={"unused": phase % 1}).summary()["unused"]
    assert marginal[:2] == approx((phase.mean(), phase.std(ddof=1)))

import dataclasses

import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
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
from jaxev._model.readout import SitePrior
from jaxev._results.evidence import Evidence
from jaxev._results.replicates import Replicates
from jaxev._results.reweighting import NEW_DRAWS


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


def exact_run(rng, prior, repeats=1, likelihood=None, shape=()):
    """An evidence whose chains repeat each independent draw. By default, that of one measurement at zero."""
    likelihood = likelihood or stats.norm(0, WIDTH).pdf
    draws, many = prior.rvs((2048, *shape), random_state=rng), prior.ppf((np.arange(30_000) + 0.5) / 30_000)
    weights = likelihood(many)
    x = np.repeat(rng.choice(many, (2048 // repeats, *shape), p=weights / weights.sum()), repeats, axis=0)

    def total(values):
        return values.reshape(2048, -1).sum(1)

    low, high = (np.full(shape, bound) for bound in prior.support())
    old = SitePrior(True, (), "box", False, low, high, total(prior.logpdf(x)), draws, total(prior.logpdf(draws)))
    replicates = Replicates(np.full(64, x[0].size * np.log(weights.mean())), *np.zeros((2, 64)))
    return Evidence(("a",), replicates, {X: x}, total(np.log(likelihood(x))), 2048, 1, (), (), None, {}, {X: old})


@pytest.mark.parametrize("repeats", [1, 8])
def test_the_error_is_honest_even_for_correlated_samples(repeats):
    rng, old = np.random.default_rng(0), stats.uniform(-1.5, 3)
    truth = log_mean(stats.norm(0, WIDTH).pdf, stats.uniform(0, 1))
    log_z, error, _ = np.transpose([exact_run(rng, old, repeats).reweight({X: dist.Uniform(0, 1)}) for _ in range(100)])
    pulls = (log_z - truth) / error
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
        ({OWN: dist.Normal(0, 10)}, "few samples or none"),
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


@pytest.mark.parametrize("new", [dist.Uniform(-1, 1.5), dist.Uniform(0.4, 0.6)])
def test_a_hole_in_the_old_prior_is_refused(new):
    holed = stats.rv_histogram(([1, 0, 1], [-1.5, 0.5, 1, 1.5]), density=True).freeze()
    with pytest.raises(jaxev.ReweightingError, match="few samples or none"):
        exact_run(np.random.default_rng(0), holed, likelihood=stats.norm(0.5, 0.2).pdf).reweight({X: new})


def test_a_log_uniform_prior_below_every_sample_is_refused_and_a_run_with_it_is_right():
    def run(prior, **options):
        return jaxev.evidence(jaxev.Model({"a": prior}, lambda p: norm.logpdf(0.15, p["a"], 0.05)), **options)

    new = dist.LogUniform(1e-20, 1.0)
    with pytest.raises(jaxev.ReweightingError, match="Run the model with the new prior"):
        run(dist.Uniform(0, 1), target_error=0.001).reweight({"a": new})
    z = run(new)
    truth = log_mean(lambda log_a: stats.norm.pdf(0.15, np.exp(log_a), 0.05), stats.uniform(-46.05, 46.05), low=-50)
    assert z.log_z == approx(truth, abs=4 * z.error)


def spiked(share, place, width):
    return dist.MixtureSameFamily(
        dist.Categorical(np.array([1 - share, share])), dist.Normal(np.array([0, place]), np.array([1, width]))
    )


def peaks(*places):
    return lambda x: stats.norm.pdf(np.subtract.outer(x, places), 0, 0.05).sum(-1)


@pytest.mark.parametrize(
    ("old", "likelihood", "new", "shape"),
    [
        pytest.param(stats.uniform(), peaks(0.15), dist.Beta(0.01, 1.0), (), id="a pole"),
        pytest.param(stats.norm(), peaks(0), spiked(0.05, 0, 1e-9), (), id="a spike between the samples"),
        pytest.param(stats.norm(), peaks(0, 10), spiked(0.02, 10, 0.05), (), id="a second peak in the far tail"),
        pytest.param(stats.norm(), peaks(0), spiked(0.02, 0, 1e-9), (3,), id="a spike in each element"),
    ],
)
def test_mass_that_no_sample_or_old_draw_meets_is_refused(old, likelihood, new, shape):
    with pytest.raises(jaxev.ReweightingError, match="few samples or none"):
        exact_run(np.random.default_rng(0), old, 1, likelihood, shape).reweight({X: new})


def test_a_little_unseen_mass_is_covered_by_the_error():
    z = exact_run(np.random.default_rng(0), stats.norm(), likelihood=peaks(0)).reweight({X: spiked(0.005, 0, 1e-9)})
    missed = 0.005 * peaks(0)(0.0) / (0.995 * stats.norm.pdf(0, 0, np.hypot(1, 0.05)))
    # The spike's mass is counted from draws of the new prior.
    assert z.error == approx(missed, rel=4 / (0.005 * NEW_DRAWS) ** 0.5)


@pytest.mark.parametrize(
    ("old", "new", "truth"),
    [
        (stats.norm(), dist.Normal(0.5, 1.0), stats.norm(0.5, 1)),
        (stats.cauchy(), dist.Cauchy(0.3, 0.7), stats.cauchy(0.3, 0.7)),
        (stats.gamma(0.2), dist.Gamma(0.2, 2.0), stats.gamma(0.2, scale=0.5)),
    ],
)
def test_a_tail_or_a_pole_that_the_old_prior_shares_is_not_refused(old, new, truth):
    z = exact_run(np.random.default_rng(0), old, 1, peaks(0.5), (3,)).reweight({X: new})
    assert z.log_z == approx(3 * log_mean(peaks(0.5), truth, 0.1, 0.9), abs=4 * z.error)
    assert z.error < 0.05


def test_a_new_mixture_keeps_all_its_components_and_an_atom_is_refused():
    parts = [dist.Uniform(0, 1), dist.Uniform(-2, 3)]
    z = joint().reweight({X: dist.MixtureGeneral(dist.Categorical(np.ones(2) / 2), parts)})
    truth = np.logaddexp(*(measurements_log_z([A, B], {X: stats.uniform(*ends)}) for ends in [(0, 1), (-2, 5)]))
    assert z.log_z == approx(truth - np.log(2), abs=4 * z.error)
    with pytest.raises(jaxev.InputError, match="single value"):
        joint().reweight({OWN: dist.HurdleGamma(0.3, 2.0, 5.0)})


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
    count, (mean, sd, median, interval_68, interval_95) = joint().effective_samples, summary[X]
    assert mean == approx(truth.mean(), abs=4 * truth.std() / count**0.5)
    assert sd == approx(truth.std(), abs=4 * truth.std() / (2 * count) ** 0.5)
    for level, quantile in zip([0.5, 0.16, 0.84, 0.025, 0.975], [median, *interval_68, *interval_95], strict=True):
        error = (level * (1 - level) / count) ** 0.5 / truth.pdf(truth.ppf(level))
        assert quantile == approx(truth.ppf(level), abs=4 * error)
    assert (summary["fixed"][:2], summary["chain"].mean) == ((3, 0), approx(2 * summary[X].mean))
    assert "say nothing of unused" in str(summary)


def test_the_summary_keeps_a_peak_across_the_seam_whole():
    phase = np.random.default_rng(0).normal(0.01, 0.05, len(joint().log_likelihood))
    marginal = dataclasses.replace(joint(), samples={"unused": phase % 1}).summary()["unused"]
    assert marginal[:2] == approx((phase.mean(), phase.std(ddof=1)))

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import integrate, stats

import jaxev
from jaxev._benchmark import awkward
from jaxev._benchmark.problems import SPEED_PROBLEMS

NORMAL = {"x": dist.Normal(0, 1)}
ONE_DATUM = stats.norm.logpdf(1, 0, 2**0.5)


def assert_right(z, truth, target=0.05):
    assert z.reliable
    assert z.error <= target
    assert abs(z.log_z - truth) <= 4 * z.error


def measuring(y):
    return jaxev.Model(NORMAL, lambda p: norm.logpdf(y, p["x"], 1))


@pytest.fixture
def compilations():
    seen = []

    def listener(event, seconds, **_):
        seen.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.mark.parametrize("name", awkward.AWKWARD_PROBLEMS)
def test_awkward_problems_are_right_by_default(name):
    problem = awkward.AWKWARD_PROBLEMS[name]()
    assert_right(jaxev.evidence(problem.model), problem.truth)


@pytest.mark.parametrize("name", ["banana8", "mixture10"])
def test_curved_and_multimodal_posteriors_are_right_by_default(name):
    problem = SPEED_PROBLEMS[name]()
    assert_right(jaxev.evidence(problem.model), problem.truth)


def test_samples_and_information_match_the_closed_form():
    z = jaxev.evidence(jaxev.Model(NORMAL, measuring(1.0).likelihood, derived={"double": lambda p: 2 * p["x"]}))
    tolerance = 4 / z.effective_samples**0.5
    assert z.samples["x"].mean() == pytest.approx(0.5, abs=tolerance)
    assert z.samples["x"].var() == pytest.approx(0.5, abs=tolerance)
    assert z.d_kl == pytest.approx((0.25 + 0.5 - 1 + math.log(2)) / 2, abs=tolerance)
    np.testing.assert_allclose(z.samples["double"], 2 * z.samples["x"])
    np.testing.assert_allclose(z.log_likelihood, stats.norm.logpdf(1, z.samples["x"]))


def test_a_seed_fixes_the_result_and_a_tight_target_is_met():
    first, again, other = (jaxev.evidence(measuring(1.0), seed, 0.001) for seed in (1, 1, 2))
    assert first.log_z == again.log_z != other.log_z
    assert_right(first, ONE_DATUM, 0.001)


def test_a_huge_offset_leaves_the_error_unchanged():
    plain, offset = (jaxev.evidence(awkward.isotropic(10, 0.1, offset).model) for offset in (0.0, -1e7))
    assert offset.error == pytest.approx(plain.error, rel=0.5)


def test_new_data_are_read_afresh_and_compile_nothing(compilations):
    datum = np.array([1.0])
    model = jaxev.Model(NORMAL, lambda p: norm.logpdf(datum, p["x"], 1).sum())
    assert_right(jaxev.evidence(model), ONE_DATUM)
    jaxev.evidence(measuring(0.5))
    compilations.clear()
    datum[0] = 3
    assert_right(jaxev.evidence(model), stats.norm.logpdf(3, 0, 2**0.5))
    for y in (-2.0, 0.3, 1.7):
        assert_right(jaxev.evidence(measuring(y)), stats.norm.logpdf(y, 0, 2**0.5))
    assert not compilations


def test_a_constant_likelihood_is_exact_and_informs_nothing():
    z = jaxev.evidence(jaxev.Model(NORMAL, lambda p: -3.5))
    assert (z.log_z, z.error, z.d_kl, z.d_g, z.reliable) == (-3.5, 0, 0, 0, True)
    assert stats.kstest(z.samples["x"], "norm").pvalue > 1e-4
    disguised = jaxev.evidence(jaxev.Model(NORMAL, lambda p: 0 * p["x"]))
    assert_right(disguised, 0)
    assert abs(disguised.d_kl) <= 4 * disguised.error
    assert disguised.d_g == 0


def test_a_model_with_nothing_free_is_exact():
    fixed = jaxev.Model({"x": 0.0}, measuring(1.0).likelihood)
    z = jaxev.evidence(fixed)
    assert (z.log_z, z.error, z.reliable) == (pytest.approx(stats.norm.logpdf(1)), 0, True)
    c = jaxev.compare({"fixed": z, "free": jaxev.evidence(measuring(1.0))})
    assert c.log_bayes_factor("fixed", "free") == pytest.approx(0.0966, abs=4 * c.error("fixed", "free") + 1e-4)


def looping(p):
    _, value = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + norm.logpdf(1, p["x"]) / 2), (0, 0.0))
    return value


@pytest.mark.parametrize(
    "likelihood", [looping, jaxev.numpy_likelihood(lambda p: -((p["x"] - 1) ** 2 + math.log(2 * math.pi)) / 2)]
)
def test_a_likelihood_without_a_gradient_needs_no_setting(likelihood):
    with jax.enable_x64(False):
        z = jaxev.evidence(jaxev.Model(NORMAL, likelihood))
    assert_right(z, ONE_DATUM)
    assert "gradient-free" in str(z)


def test_the_verbs_use_float64_and_change_no_setting():
    with jax.enable_x64(False):
        z = jaxev.evidence(measuring(1.0))
        assert jnp.zeros(1).dtype == np.float32
    assert type(z.samples["x"]) is np.ndarray
    assert z.samples["x"].dtype == np.float64
    assert z.log_z == jaxev.evidence(measuring(1.0)).log_z


def test_float32_works_on_request_unless_rounding_would_exceed_the_target():
    problem = awkward.isotropic(2, 0.1)
    assert_right(jaxev.evidence(problem.model, precision="float32"), problem.truth)
    with pytest.raises(jaxev.InputError, match="rounding"):
        jaxev.evidence(awkward.isotropic(2, 0.1, -1e7).model, precision="float32")


def test_the_textbook_ladder_agrees_and_so_do_its_other_estimators():
    problem = awkward.isotropic(2, 0.1)
    z = jaxev.evidence(problem.model, reference="prior")
    assert_right(z, problem.truth)
    betas, variance = z.diagnostics.betas, 1 / (1 + z.diagnostics.betas / 0.01)
    integrand = -math.log(2 * math.pi * 0.01) - variance / 0.01
    assert z.diagnostics.trapezoid == pytest.approx(np.trapezoid(integrand, betas), abs=5 * z.error)
    assert z.diagnostics.stepping_stone == pytest.approx(problem.truth, abs=5 * z.error)


def test_a_numpyro_factor_counts_as_likelihood_and_is_a_dataset_only_when_named():
    def function():
        x = numpyro.sample("x", dist.Normal())
        numpyro.sample("y", dist.Normal(x), obs=1.0)
        numpyro.factor("f", x)

    model = jaxev.Model.from_numpyro(function)
    assert_right(jaxev.evidence(model), ONE_DATUM + 0.75)
    with pytest.raises(jaxev.InputError, match=r"factor 'f'.*model.group"):
        jaxev.consistency(model)
    r = jaxev.consistency(model.group({"f": ["f"]}))
    assert r.log_r == pytest.approx(0.25, abs=4 * r.error)


def test_eight_schools_with_a_support_that_moves_matches_quadrature():
    # Rubin (1981), in the centred form, whose posterior is a funnel.
    y, sigma = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def schools():
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
        numpyro.deterministic("share", numpyro.sample("below", dist.Uniform(0, tau)) / tau)
        with numpyro.plate("schools", 8):
            numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)

    def marginal(tau):
        return stats.multivariate_normal.pdf(y, cov=25 + np.diag(sigma**2 + tau**2)) * stats.halfcauchy.pdf(
            tau, scale=5
        )

    z = jaxev.evidence(jaxev.Model.from_numpyro(schools))
    assert_right(z, math.log(integrate.quad(marginal, 0, 300, epsabs=0)[0]))
    assert z.samples["theta"].shape == (len(z.log_likelihood), 8)
    assert stats.kstest(z.samples["share"], "uniform").pvalue > 1e-4


def test_nan_that_only_the_posterior_reaches_is_an_error_too():
    model = jaxev.Model(NORMAL, lambda p: jnp.where(p["x"] > 6, jnp.nan, norm.logpdf(6, p["x"], 0.1)))
    with pytest.raises(jaxev.InputError, match="is nan at x = 6"):
        jaxev.evidence(model)


def test_a_numpy_likelihood_gets_vectors_and_fixed_integers_as_they_are():
    prior = {"x": dist.Normal().expand([3]), "count": 2, "mask": np.array([True, False, True])}
    likelihood = jaxev.numpy_likelihood(lambda p: -np.sum(p["x"][p["mask"]][: p["count"]] ** 2) / 2)
    assert_right(jaxev.evidence(jaxev.Model(prior, likelihood)), -math.log(2))

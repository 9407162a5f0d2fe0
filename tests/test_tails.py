"""Far from the posterior: overflows, solvers that never end, and evidences that are infinite."""

import math

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from scipy import integrate, special, stats

import jaxev

slow = pytest.mark.slow


def on_a_grid(log_density, *ranges):
    """log Z by the midpoint rule."""
    axes = [low + (high - low) * (np.arange(300) + 0.5) / 300 for low, high in ranges]
    return special.logsumexp(log_density(*np.meshgrid(*axes))) + np.log(np.diff(ranges) / 300).sum()


POSITIVE = stats.truncnorm(-1.25, np.inf, 1, 0.8).rvs(60, np.random.default_rng(0))
SCALED = {"mu": dist.Normal(0, 2), "sigma": dist.HalfNormal(2)}


def truncated(p):
    return dist.TruncatedNormal(p["mu"], p["sigma"], low=0.0).log_prob(POSITIVE).sum()


def by_hand(p):
    squares = np.sum(((POSITIVE - p["mu"]) / p["sigma"]) ** 2)
    return -squares / 2 - 60 * np.log(math.tau**0.5 * p["sigma"] * special.ndtr(p["mu"] / p["sigma"]))


def truncated_log_z():
    def log_density(mu, sigma):
        log_like = sum(stats.norm.logpdf(y, mu, sigma) for y in POSITIVE) - 60 * stats.norm.logcdf(mu / sigma)
        return log_like + stats.norm.logpdf(mu, 0, 2) + stats.halfnorm.logpdf(sigma, 0, 2)

    return on_a_grid(log_density, (-8, 3), (0.2, 4))


@pytest.mark.parametrize(
    ("likelihood", "options"),
    [
        (truncated, {}),
        pytest.param(truncated, {"reference": "prior"}, marks=slow),
        pytest.param(truncated, {"expensive": True}, marks=slow),
        pytest.param(jaxev.numpy_likelihood(by_hand), {}, marks=slow),
    ],
)
def test_an_overflow_far_from_the_posterior_is_no_fault(likelihood, options):
    z = jaxev.evidence(jaxev.Model(SCALED, likelihood), **options)
    assert z.log_z == pytest.approx(truncated_log_z(), abs=4 * z.error)


def test_nor_is_a_mean_that_overflows():
    def model():
        numpyro.sample("y", dist.Normal(jnp.exp(numpyro.sample("h", dist.Cauchy(0, 100))), 0.2), obs=2.0)

    def density(h):
        return stats.cauchy.pdf(h, 0, 100) * stats.norm.pdf(2, math.exp(h), 0.2)

    z = jaxev.evidence(jaxev.Model.from_numpyro(model))
    assert z.log_z == pytest.approx(math.log(integrate.quad(density, -2, 2, points=[0.7])[0]), abs=4 * z.error)


def test_nor_is_the_nan_of_a_width_that_underflows():
    model = jaxev.Model({"h": dist.Cauchy(0, 100)}, lambda p: norm.logpdf(2.0, 0, jnp.exp(p["h"])))
    truth = integrate.quad(lambda h: stats.cauchy.pdf(h, 0, 100) * stats.norm.pdf(2, 0, math.exp(h)), -5, 40)[0]
    z = jaxev.evidence(model)
    assert z.log_z == pytest.approx(math.log(truth), abs=4 * z.error)


def test_but_a_nan_behind_a_wall_is():
    def likelihood(p):
        return jnp.where(abs(p["x"] - 1) < 0.5, -jnp.inf, norm.logpdf(p["x"], 0, 0.01)) + jnp.log(1.4 - p["x"])

    with pytest.raises(jaxev.InputError, match="is nan at x = "):
        jaxev.evidence(jaxev.Model({"x": dist.Normal()}, likelihood))


@pytest.mark.filterwarnings("ignore:The posterior is not Gaussian")
def test_nor_is_it_for_the_gaussian_estimate():
    assert jaxev.laplace(jaxev.Model(SCALED, truncated)).log_z == pytest.approx(truncated_log_z(), abs=0.5)


@pytest.mark.parametrize("verb", [jaxev.evidence, jaxev.laplace])
@pytest.mark.parametrize(
    "slip",
    [
        lambda p: jnp.where(p["x"] > 2, jnp.inf, norm.logpdf(p["x"], 0, 0.01)),
        jaxev.numpy_likelihood(lambda p: np.inf if p["x"] > 2 else -1e4 * p["x"] ** 2),
        lambda p: -jnp.log(jnp.maximum(2 - p["x"], 0)),
    ],
    ids=["written", "returned", "beside_the_mass"],
)
def test_any_other_infinity_is(verb, slip):
    with pytest.raises(jaxev.InputError, match=r"is inf at x = [23].*must be finite"):
        verb(jaxev.Model({"x": dist.Normal()}, slip))


TIMES = np.linspace(0, 6, 13)


def intermediate(first, second):
    """The closed form of B in A → B → C."""
    return first * (np.exp(-first * TIMES[1:]) - np.exp(-second * TIMES[1:])) / (second - first)


@slow
def test_a_solver_is_not_sent_to_absurd_rates():
    data = intermediate(0.9, 0.4) + np.random.default_rng(0).normal(0, 0.03, 12)

    def likelihood(p):
        flow = jnp.array([[-p["k"][0], 0], [p["k"][0], -p["k"][1]]])
        return norm.logpdf(data, odeint(lambda y, _: flow @ y, jnp.array([1.0, 0]), TIMES)[1:, 1], 0.03).sum()

    def log_density(u, v):
        log_like = stats.norm.logpdf(data, intermediate(np.exp(u)[..., None], np.exp(v)[..., None]), 0.03).sum(-1)
        return log_like + stats.norm.logpdf(u) + stats.norm.logpdf(v)

    model, truth = (
        jaxev.Model({"k": dist.LogNormal(0, 1).expand([2])}, likelihood),
        on_a_grid(log_density, (-1, 1), (-2, 0.01)),
    )
    z = jaxev.evidence(model)
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)
    assert jaxev.laplace(model).log_z == pytest.approx(truth, abs=0.2)


def recording(datum, width):
    seen = []

    def likelihood(p):
        seen.append(float(p["x"]))
        return -(((p["x"] - datum) / width) ** 2) / 2 - math.log(width * math.tau**0.5)

    return jaxev.numpy_likelihood(likelihood), seen


def test_plain_python_is_called_only_where_the_prior_and_the_constraint_allow():
    likelihood, seen = recording(1.0, 1.0)
    model = jaxev.Model({"x": dist.Normal()}, likelihood, lambda p: p["x"] > -1)
    z, gaussian = jaxev.evidence(model), jaxev.laplace(model)
    truth = stats.norm.logpdf(1, 0, 2**0.5) + stats.norm.logsf(-1, 0.5, 0.5**0.5) - stats.norm.logsf(-1)
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)
    assert gaussian.log_z == pytest.approx(truth, abs=0.2)
    assert -1 < min(seen) < max(seen) < 10


@pytest.mark.parametrize("expensive", [True, pytest.param(False, marks=slow)])
def test_a_posterior_far_out_in_the_priors_tail_is_still_reached(expensive):
    model, truth = jaxev.Model({"x": dist.Normal()}, recording(30.0, 0.1)[0]), stats.norm.logpdf(30, 0, 1.01**0.5)
    z = jaxev.evidence(model, expensive=expensive)
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)
    assert jaxev.laplace(model).log_z == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize("library", [jnp, pytest.param(np, marks=slow)], ids=["jax", "numpy"])
def test_so_is_a_far_greater_mode_that_only_a_climb_finds(library):
    def likelihood(p):
        return library.logaddexp(-((p["x"] + 1) ** 2) * 50, 75 - (p["x"] - 12) ** 2 / 2 * 9)

    truth = math.log(
        integrate.quad(lambda x: stats.norm.pdf(x) * np.exp(likelihood({"x": x})), -3, 15, points=[-1, 11])[0]
    )
    model = jaxev.Model({"x": dist.Normal()}, likelihood if library is jnp else jaxev.numpy_likelihood(likelihood))
    for seed in range(4):
        z = jaxev.evidence(model, seed)
        assert z.log_z == pytest.approx(truth, abs=4 * z.error)


def repeated(*data, sigma=SCALED["sigma"], least=0.0):
    prior = {"mu": dist.Normal(0, 5), "sigma": sigma}
    return jaxev.Model(prior, lambda p: norm.logpdf(np.array(data), p["mu"], p["sigma"] + least).sum())


ROWS = np.array([[1, 0.3], [1, 1.1], [1, 2.7]])
INFINITE = {
    "two_equal_data": (repeated(3.0, 3.0), {}),
    "three_equal_data": (repeated(3.0, 3.0, 3.0), {"max_evaluations": 3e6}),
    "a_uniform_noise_level": (repeated(1.0, 1.0, sigma=dist.Uniform(0, 2)), {}),
    "a_line_through_three_points": (
        jaxev.Model(
            {"b": dist.Normal(0, 5).expand([2]), "sigma": dist.HalfCauchy(2)},
            lambda p: norm.logpdf(ROWS @ [0.1, 0.7], ROWS @ p["b"], p["sigma"]).sum(),
        ),
        {},
    ),
    "growth_that_the_prior_does_not_tame": (
        jaxev.Model({"sigma": dist.Cauchy()}, lambda p: jnp.log1p(abs(p["sigma"]))),
        {},
    ),
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * bool(i)) for i, name in enumerate(INFINITE)])
def test_an_infinite_evidence_is_unreliable_and_names_the_parameter(name):
    model, options = INFINITE[name]
    with pytest.warns(jaxev.JaxevWarning, match="posterior of 'sigma' .*may be infinite"):
        z = jaxev.evidence(model, **options)
    assert "Raise max_seconds" not in str(z)


@pytest.mark.parametrize(("data", "least"), [((3.0, 3.0), 0.01), ((3.0, 3.00001), 0.0)], ids=["cured", "long_neck"])
def test_a_finite_funnel_is_right(data, least):
    def marginal(log_sigma):
        variance, gap = (math.exp(log_sigma) + least) ** 2, data[1] - data[0]
        likelihood = stats.norm.pdf(gap, 0, (2 * variance) ** 0.5) * stats.norm.pdf(3, 0, (25 + variance / 2) ** 0.5)
        return likelihood * stats.halfnorm.pdf(math.exp(log_sigma), 0, 2) * math.exp(log_sigma)

    z = jaxev.evidence(repeated(*data, least=least))
    assert z.log_z == pytest.approx(math.log(integrate.quad(marginal, -20, 3, limit=200)[0]), abs=4 * z.error)


@pytest.mark.parametrize("shape", [0.1, pytest.param(0.5, marks=slow)])
def test_a_singularity_inside_the_prior_is_right_or_names_a_cure_that_works(shape):
    def weibull(time):
        return jnp.where(time > 0, dist.Weibull(1, shape).log_prob(abs(time)), -jnp.inf)

    model, truth = jaxev.Model({"onset": dist.Uniform(0, 2)}, lambda p: weibull(1 - p["onset"])), (1 - 1 / math.e) / 2
    if shape < 0.2:
        with pytest.warns(jaxev.JaxevWarning, match="Make the distance from that place a parameter"):
            jaxev.evidence(model)
        model, truth = jaxev.Model({"time": dist.Uniform(0, 1)}, lambda p: weibull(p["time"])), 2 * truth
    z = jaxev.evidence(model)
    assert z.log_z == pytest.approx(math.log(truth), abs=4 * z.error)

"""The Gaussian estimate against closed forms and quadrature."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from pytest import approx  # noqa: PT013
from scipy import integrate, special, stats

import jaxev
from jaxev import Model
from jaxev._laplace.host import HASTY
from jaxev._laplace.laplace import fit_gaussian
from jaxev._laplace.pure import gaussian_log_z, gaussian_log_zs
from jaxev._model.traced import TracedModel

NORMAL, UNIT = dist.Normal(0.0, 1.0), dist.Uniform(0.0, 1.0)
KEY = jax.random.key(0, impl="philox4x32")
quick_jit = functools.partial(jax.jit, compiler_options=HASTY)


def flagged(model, reason):
    with pytest.warns(jaxev.JaxevWarning, match=reason):
        result = jaxev.laplace(model)
    assert not result.reliable
    return result


def quadrature(density, low, high):
    return np.log(integrate.quad(density, low, high, limit=200)[0])


def linear(matrix, data, noise):
    return lambda p: norm.logpdf(data, matrix @ p["x"], noise).sum()


def rotation(dimension):
    return np.linalg.qr(np.random.default_rng(0).normal(size=(dimension, dimension)))[0]


def test_a_linear_model_with_a_correlated_normal_prior_is_exact():
    rng = np.random.default_rng(0)
    matrix, data, prior = rng.normal(size=(2, 3)), rng.normal(size=2), np.eye(3) + 0.5
    result = jaxev.laplace(Model({"x": dist.MultivariateNormal(np.zeros(3), prior)}, linear(matrix, data, 0.1)))
    fisher = matrix.T @ matrix / 0.01
    covariance = np.linalg.inv(fisher + np.linalg.inv(prior))
    assert result.log_z == approx(
        stats.multivariate_normal.logpdf(data, cov=matrix @ prior @ matrix.T + np.eye(2) / 100)
    )
    assert result.names == ("x[0]", "x[1]", "x[2]")
    assert result.fisher == approx(fisher)
    assert result.covariance == approx(covariance)
    assert result.peak["x"] == approx(covariance @ matrix.T @ data / 0.01, abs=1e-5)


@pytest.mark.parametrize(("dimension", "narrowest"), [(10, 1e-2), (10, 1e-6), (200, 1e-2)])
def test_a_rotated_gaussian_in_a_box(dimension, narrowest):
    likelihood = linear(rotation(dimension), np.full(dimension, 0.5), np.geomspace(narrowest, 1, dimension))
    result = jaxev.laplace(Model({"x": dist.Uniform(-10.0, 10.0).expand([dimension])}, likelihood))
    assert result.log_z == approx(-dimension * np.log(20), abs=1e-3)


@pytest.mark.parametrize(
    ("slope", "curvature", "offset", "log_z"),
    [(0.0, 1e4, 0.0, np.log(np.pi / 2e4) / 2), (100.0, 0.0, 0.0, -np.log(100)), (100.0, 0.0, -1e7, -np.log(100))],
)
def test_peaks_on_an_edge(slope, curvature, offset, log_z):
    model = Model({"x": UNIT.expand([30])}, lambda p: offset - jnp.sum(slope * p["x"] + curvature * p["x"] ** 2 / 2))
    result = jaxev.laplace(model)
    assert result.log_z - offset == approx(30 * log_z, abs=1e-4)
    assert result.peak["x"] == approx(0, abs=1e-6)


def test_scalar_priors_are_integrated_as_they_are():
    priors = {
        "half": (dist.HalfNormal(1.0), stats.halfnorm),
        "infinite at its edge": (dist.Gamma(0.5, 1.0), stats.gamma(0.5)),
        "heavy": (dist.Cauchy(0.0, 1.0), stats.cauchy),
        "kinked": (dist.Laplace(0.0, 1.0), stats.laplace),
    }
    prior = {name: pair[0] for name, pair in priors.items()}
    result = jaxev.laplace(Model(prior, lambda p: sum(norm.logpdf(0.3, value) for value in p.values())))
    parts = [twin.expect(lambda x: stats.norm.pdf(0.3, x)) for _, twin in priors.values()]
    assert result.log_z == approx(np.log(parts).sum(), abs=2e-3)


def test_awkward_units():
    prior = {"x": dist.LogUniform(1e-10, 1e10), "y": dist.Uniform(0.0, 1e30)}
    result = jaxev.laplace(Model(prior, lambda p: norm.logpdf(p["x"], 1e-8, 1e-11) + norm.logpdf(p["y"], 3e29, 1e22)))
    assert result.log_z == approx(-np.log(1e-8 * np.log(1e20) * 1e30), abs=1e-4)


def test_a_mode_on_a_seam_is_one_mode():
    result = jaxev.laplace(Model({"x": jaxev.Periodic(0.0, 2 * np.pi)}, lambda p: 100 * jnp.cos(p["x"])))
    assert result.log_z == approx(100 + np.log(special.i0e(100)), abs=0.002)
    assert np.cos(result.peak["x"]) == approx(1)


@pytest.mark.parametrize(
    ("prior", "log_z", "tolerance"), [(NORMAL, stats.norm.logpdf(1, 0, np.sqrt(2)), 1e-6), (UNIT, 0, 0.03)]
)
def test_a_narrow_ridge_peaks_at_the_centre_of_the_prior(prior, log_z, tolerance):
    result = jaxev.laplace(Model({"x": prior.expand([2])}, linear(np.ones((1, 2)), np.ones(1), 1e-4)))
    assert result.log_z == approx(log_z, abs=tolerance)
    assert result.peak["x"] == approx(0.5, abs=0.01)


def test_separate_peaks_are_summed():
    model = Model({"x": dist.Uniform(0.0, 10 * np.pi).expand([2])}, lambda p: (2 + jnp.cos(p["x"] / 2).prod()) ** 5)
    assert jaxev.laplace(model).log_z == approx(235.856, abs=0.01)


def test_two_peaks_that_the_prior_makes_are_counted_once():
    prior = dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), dist.Normal(np.array([-1.0, 1.0]), 0.4))
    result = jaxev.laplace(Model({"x": prior}, lambda p: norm.logpdf(0.0, p["x"], 2.0)))
    assert result.log_z == approx(stats.norm.logpdf(1, 0, np.hypot(2, 0.4)), abs=1e-3)


@pytest.mark.parametrize(
    "likelihood",
    [
        lambda p: norm.logpdf(p["x"] @ p["x"], 4, 0.1),
        lambda p: -100 * jnp.sum(p["x"] ** 4),
        lambda p: jnp.logaddexp(norm.logpdf(p["x"], 0, 0.2).sum(), norm.logpdf(p["x"], 0, 0.002).sum()),
    ],
    ids=["ring", "flat top", "broad base"],
)
def test_other_shapes_are_flagged(likelihood):
    flagged(Model({"x": NORMAL.expand([2])}, likelihood), "not Gaussian")


def cut_at(edge):
    return Model({"x": NORMAL}, lambda p: -(p["x"] ** 2) / 2, constraint=lambda p: p["x"] > edge)


def test_a_constraint_renormalises_the_prior_and_cuts_the_gaussian():
    posterior_mass = np.log(stats.norm.sf(-0.5 * np.sqrt(2)) / np.sqrt(2))
    assert jaxev.laplace(cut_at(-0.5)).log_z == approx(posterior_mass - stats.norm.logsf(-0.5), abs=0.03)
    known = fit_gaussian(TracedModel(cut_at(-0.5)), ("likelihood",), 0, log_prior_mass=-1.0)
    assert known.log_z == approx(posterior_mass + 1, abs=0.03)
    assert np.isnan(flagged(cut_at(1.5), "wall").chi2)
    assert np.isnan(flagged(cut_at(9.0), "every prior draw").log_z)


def test_a_simplex_is_reported_in_its_own_parameters():
    counts = np.array([30.0, 50.0, 80.0])
    result = jaxev.laplace(Model({"x": dist.Dirichlet(np.ones(3))}, lambda p: counts @ jnp.log(p["x"])))
    assert result.log_z == approx(np.log(2) + special.gammaln(counts + 1).sum() - special.gammaln(163), abs=0.01)
    assert result.fisher == approx(np.diag(counts / result.peak["x"] ** 2))
    assert result.covariance == approx(stats.dirichlet(counts + 1).cov(), rel=0.02)


def test_a_numpyro_prior_keeps_independent_sites_apart_from_its_hierarchy():
    def prior():
        numpyro.sample("x", dist.Normal(numpyro.sample("mean", NORMAL), 1.0))
        numpyro.sample("edge", UNIT)

    result = jaxev.laplace(Model(prior, lambda p: norm.logpdf(1.0, p["x"]) - 100 * p["edge"]))
    assert result.log_z == approx(stats.norm.logpdf(1, 0, np.sqrt(3)) - np.log(100))


def looped(p):
    _, x = jax.lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + p["x"] / 2), (0, jnp.zeros(5)))
    return norm.logpdf(1, x).sum() - 100 * p["edge"]


@pytest.mark.parametrize(
    "likelihood",
    [looped, jaxev.numpy_likelihood(lambda p: -np.sum((1 - p["x"]) ** 2 + np.log(2 * np.pi)) / 2 - 100 * p["edge"])],
)
def test_likelihoods_without_a_reverse_gradient(likelihood):
    result = jaxev.laplace(Model({"x": NORMAL.expand([5]), "edge": UNIT}, likelihood))
    assert result.log_z == approx(5 * stats.norm.logpdf(1, 0, np.sqrt(2)) - np.log(100), abs=1e-5)
    assert result.fisher == approx(np.diag([1, 1, 1, 1, 1, 0]), abs=1e-3)


def test_nothing_free():
    model = Model({"x": 0.0}, lambda p: norm.logpdf(1, p["x"]))
    assert jaxev.laplace(model).log_z == approx(stats.norm.logpdf(1))
    assert gaussian_log_z(TracedModel(model), model.datasets, KEY).value == approx(stats.norm.logpdf(1))


def test_nan_is_an_error_that_names_the_point():
    with pytest.raises(jaxev.InputError, match="is nan at x = -"):
        jaxev.laplace(Model({"x": NORMAL}, lambda p: jnp.log(p["x"])))


def opposed(x, **more):
    likelihood = {"a": lambda p: norm.logpdf(x, p["t"], 0.1), "b": lambda p: norm.logpdf(-x, p["t"], 0.1)}
    return Model({"t": NORMAL, **more}, likelihood)


def opposed_log_r(x):
    return stats.multivariate_normal.logpdf([x, -x], cov=1 + np.eye(2) / 100) - 2 * stats.norm.logpdf(x, 0, 1.01**0.5)


def log_r_and_delta_chi2(model):
    traced = TracedModel(model)
    both, a, b = (fit_gaussian(traced, subset, 0) for subset in [("a", "b"), ("a",), ("b",)])
    return both.log_z - a.log_z - b.log_z, both.chi2 - a.chi2 - b.chi2


def test_an_unused_parameter_changes_nothing():
    assert log_r_and_delta_chi2(opposed(0.2, unused=dist.HalfCauchy(1.0))) == approx((opposed_log_r(0.2), 8), abs=1e-9)


def test_a_nuisance_parameter_does_not_hide_the_tension():
    likelihood = {"a": lambda p: norm.logpdf(0, p["t"], 0.1), "b": lambda p: norm.logpdf(1, p["t"] + p["d"], 0.1)}
    model = Model({"t": dist.Uniform(-5.0, 5.0), "d": dist.Normal(0.0, 0.1)}, likelihood)
    assert log_r_and_delta_chi2(model) == approx((np.log(10) + stats.norm.logpdf(1, 0, 0.03**0.5), 100 / 3))


def test_new_data_are_seen_and_compile_nothing(caplog):
    datum = np.array(0.2)
    model = opposed(datum)
    fit_gaussian(TracedModel(model), ("a",), 0)
    datum[...] = 0.3
    with jax.log_compiles():
        assert log_r_and_delta_chi2(model) == approx((opposed_log_r(0.3), 18))
    assert "Compiling" not in caplog.text


def test_float64_whatever_the_callers_setting():
    with jax.enable_x64(False):
        result = jaxev.laplace(Model({"x": NORMAL.expand([2])}, linear(np.ones((1, 2)), np.ones(1), 1e-4)))
        assert not jax.config.jax_enable_x64
    assert result.log_z == approx(stats.norm.logpdf(1, 0, np.sqrt(2)))


def test_traced_log_r_and_its_derivative_in_float32():
    def log_r(x):
        estimates = gaussian_log_zs(TracedModel(opposed(x)), [("a", "b"), ("a",), ("b",)], KEY)
        return estimates.value @ jnp.array([1.0, -1.0, -1.0]), estimates.reliable

    def step(_, x):
        return None, jax.vmap(lambda x: jax.jvp(log_r, (x,), (jnp.ones(()),), has_aux=True))(x)

    x = np.array([[0.2, 0.1], [0.0, -0.3]], np.float32)
    with jax.enable_x64(False):
        values, slopes, reliable = jax.device_get(quick_jit(lambda x: jax.lax.scan(step, None, x)[1])(x))
    assert values == approx(np.vectorize(opposed_log_r)(x), abs=1e-4)
    assert slopes == approx(-200 * x + 2 * x / 1.01, abs=1e-3)
    assert reliable.all()


SETTINGS = {"datum": 2.0, "noise": 0.1, "low": -3.0, "high": 3.0, "scale": 0.3, "cubic": 0.2, "wall": -9.0}


def nonlinear(s):
    def likelihood(p):
        mean = p["x"] ** 2 + s["cubic"] * p["x"] ** 3 + p["y"]
        value = norm.logpdf(s["datum"], mean, s["noise"]) + norm.logpdf(0.05, p["y"], 0.02)
        return jnp.where(p["x"] > s["wall"], value, -jnp.inf)

    return Model({"x": dist.Uniform(s["low"], s["high"]), "y": dist.HalfNormal(s["scale"])}, likelihood)


@quick_jit
@functools.partial(jax.value_and_grad, has_aux=True)
def traced_nonlinear(settings):
    estimate = gaussian_log_z(TracedModel(nonlinear(settings)), ["likelihood"], KEY)
    return estimate.value, estimate


@pytest.mark.parametrize(
    "changes", [{}, {"low": 0.5, "high": 1.27}, {"low": 0.5, "high": 1.2}], ids=["two peaks", "near a bound", "on it"]
)
def test_the_gradient_follows_the_peak_and_the_bounds(changes):
    settings = SETTINGS | changes
    (value, estimate), gradient = traced_nonlinear(settings)
    assert estimate.reliable
    x, y = np.linspace(settings["low"], settings["high"], 2001)[:, None], np.linspace(0, 0.2, 201)
    density = (
        stats.norm.pdf(2, x**2 + 0.2 * x**3 + y, 0.1) * stats.norm.pdf(0.05, y, 0.02) * stats.halfnorm.pdf(y, 0, 0.3)
    )
    assert value == approx(np.log(np.trapezoid(np.trapezoid(density, y), x[:, 0]) / np.ptp(x)), abs=0.03)
    for name, setting in settings.items():
        up, down = (float(traced_nonlinear(settings | {name: setting + step})[0][0]) for step in (1e-5, -1e-5))
        assert gradient[name] == approx((up - down) / 2e-5, rel=1e-3, abs=1e-4), name


def test_failure_survives_compilation():
    (value, estimate), gradient = traced_nonlinear(SETTINGS | {"low": 0.5, "wall": 1.2})
    assert np.isfinite(value)
    assert (estimate.valid, estimate.reliable, estimate.walled) == (True, False, True)
    assert np.isnan(gradient["datum"])
    (_, flat_topped), _ = traced_nonlinear(SETTINGS | {"datum": 0.05})
    assert (flat_topped.valid, flat_topped.reliable) == (True, False)
    for changes in ({"wall": 1.5}, {"wall": 5.0}, {"noise": np.nan}):
        assert not traced_nonlinear(SETTINGS | changes)[0][1].valid


def constrained(datum, edge):
    model = Model({"x": NORMAL}, lambda p: norm.logpdf(datum, p["x"], 0.1), constraint=lambda p: p["x"] > edge)
    return gaussian_log_z(TracedModel(model), model.datasets, KEY).value


def test_a_moving_constraint_has_no_gradient():
    value, (by_datum, by_edge) = quick_jit(jax.value_and_grad(constrained, (0, 1)))(2.0, 0.0)
    assert value == approx(stats.norm.logpdf(2, 0, 1.01**0.5) + np.log(2), abs=0.06)
    assert by_datum == approx(-2 / 1.01)
    assert np.isnan(by_edge)


def test_second_derivatives_are_refused():
    with pytest.raises(jaxev.InputError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(constrained), 2.0, 0.0)

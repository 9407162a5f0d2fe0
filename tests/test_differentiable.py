"""Compiling the exact method is slow, so each of a few models answers several questions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import jaxev

KEY = jax.random.key(0)


def curved(phi):
    """A nonlinear model with a datum, a noise level, a prior's width and a prior's bound to differentiate in.

    The second dataset has two modes, and `balance` moves the mass from one to the other.
    """
    datum, noise, width, bound, balance = phi

    def first(p):
        return norm.logpdf(datum, jnp.exp(p["a"]) + p["b"] ** 2 / 20, noise)

    def second(p):
        return jnp.logaddexp(
            norm.logpdf(p["b"], -3, 0.3) + balance, norm.logpdf(p["b"], 3, 0.1) - balance
        ) + norm.logpdf(p["a"], 0.5, 0.5)

    return jaxev.Model(
        {"a": dist.Uniform(-2.0, bound), "b": dist.Normal(0.0, width)}, {"first": first, "second": second}
    )


def curved_log_r(phi):
    nodes, weights = special.roots_legendre(200)
    a, b = np.meshgrid(-2 + (nodes + 1) / 2 * (phi[3] + 2), np.linspace(-14, 14, 1401))
    log_prior = np.log(weights / 2 * 0.02) + stats.norm.logpdf(b, 0, phi[2])
    first, second = (np.asarray(f({"a": a, "b": b})) for f in curved(phi).likelihood.values())
    return np.array([special.logsumexp(log_prior + term) for term in (first + second, first, second)]) @ [1, -1, -1]


def finite_differences(function, phi):
    return np.array([(function(phi + step) - function(phi - step)) / 2e-4 for step in 1e-4 * np.eye(len(phi))])


PHI = np.array([2.0, 0.4, 2.5, 0.6, 0.0])
TRACES = []


@jax.jit
def step(phi, key, state):
    TRACES.append(1)
    return jax.value_and_grad(lambda phi: jaxev.log_r(curved(phi), key, state=state, has_aux=True), has_aux=True)(phi)


@functools.cache
def fresh():
    return jaxev.fresh_state(jaxev.log_r, curved(PHI))


@pytest.mark.slow
def test_the_value_and_gradient_match_quadrature():
    results = [step(PHI, key, fresh()) for key in jax.random.split(KEY, 64)]
    for (value, aux), _ in results:
        assert aux.reliable
        assert abs(value - curved_log_r(PHI)) < 4.5 * aux.error <= 4.5 * 0.05
    gradients = np.array([gradient for _, gradient in results])
    errors = gradients.std(0, ddof=1) / 64**0.5
    assert np.all(abs(gradients.mean(0) - finite_differences(curved_log_r, PHI)) < 4.5 * errors)
    assert gradients.std(0, ddof=1).max() < 0.02 * 24**0.5  # so 24 runs fix each derivative to 0.02


@pytest.mark.slow
def test_warm_steps_follow_a_change_of_the_dominant_mode_and_compile_once():
    state, costs = fresh(), []
    for key, balance in zip(jax.random.split(KEY, 31), np.linspace(-15, 15, 31), strict=True):
        phi = PHI + balance * np.array([0.005, 0, 0, 0, 1])
        (value, aux), _ = step(phi, key, state)
        state, costs = aux.state, [*costs, aux.evaluations]
        assert abs(value - curved_log_r(phi)) < 4.5 * aux.error
    assert np.median(costs[1:]) < costs[0] / 2
    assert len(TRACES) == 1


@pytest.mark.slow
def test_failure_is_nan_in_the_value_and_the_gradient():
    (value, aux), gradient = step(PHI * [np.nan, 1, 1, 1, 1], KEY, fresh())
    assert np.isnan(value)
    assert np.isnan(gradient).all()
    assert aux.failed["nan_likelihood"]
    assert np.isfinite(step(PHI, KEY, aux.state)[0][0])


def walled(phi):
    datum, mean, wall = phi
    return jaxev.Model({"x": dist.Normal(mean, 1.0)}, lambda p: norm.logpdf(datum, p["x"], 1), lambda p: p["x"] > wall)


def walled_log_z(phi):
    datum, mean, wall = phi
    return (
        stats.norm.logpdf(datum, mean, 2**0.5)
        + stats.norm.logsf(wall, (datum + mean) / 2, 0.5**0.5)
        - stats.norm.logsf(wall, mean)
    )


@pytest.mark.slow
def test_a_fixed_wall_has_a_gradient_and_so_has_a_moving_one_under_vmap_and_scan():
    phi = np.array([1.0, 0.2, 0.0])

    def one(_, key):
        return None, jax.value_and_grad(lambda phi: jaxev.log_z(walled(phi), key, has_aux=True)[0])(phi)

    values, gradients = jax.jit(jax.vmap(lambda keys: jax.lax.scan(one, None, keys)[1]))(jax.random.split(KEY, (4, 6)))
    found = np.column_stack([values.ravel(), gradients.reshape(24, 3)])
    truth = [walled_log_z(phi), *finite_differences(walled_log_z, phi)]
    assert np.all(abs(found.mean(0) - truth) < 4.5 * found.std(0, ddof=1) / len(found) ** 0.5)


def opposed(x):
    datasets = {
        "a": lambda p: norm.logpdf(x, p["t"], 0.1),
        "b": lambda p: norm.logpdf(-x, p["t"], 0.1),
        "c": lambda p: p["t"],
    }
    return jaxev.Model({"t": dist.Normal(0.0, 1.0)}, datasets)


@pytest.mark.parametrize("method", [pytest.param("exact", marks=pytest.mark.slow), "gaussian"])
def test_forward_mode_matches_the_closed_form_in_float32_too(method):
    with jax.enable_x64(False):
        function = functools.partial(jaxev.log_r, key=KEY, method=method, between=("a", "b"), has_aux=True)
        value, slope, aux = jax.jit(lambda x: jax.jvp(lambda x: function(opposed(x)), (x,), (1.0,), has_aux=True))(0.2)
    assert value.dtype == np.float32
    assert float(value) == pytest.approx(-1.9969, abs=4 * float(aux.error) + 1e-3)
    assert float(slope) == pytest.approx(-0.4 / 0.01 + 0.4 / 1.01, rel=1e-3)


@pytest.mark.parametrize("method", ["exact", "gaussian"])
def test_second_derivatives_are_refused(method):
    with pytest.raises(jaxev.InputError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: jaxev.log_z(opposed(x), KEY, method)), 0.2)


def test_a_model_with_nothing_free_is_its_likelihood():
    assert jax.grad(lambda y: jaxev.log_z(jaxev.Model({"x": 1.0}, lambda p: -((y - p["x"]) ** 2)), KEY))(3.0) == -4


@pytest.mark.parametrize("option", [{"method": "fast"}, {"key": 0}, {"state": 1.0}, {"target_error": -1}])
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(jaxev.InputError, match=next(iter(option))):
        jaxev.log_z(opposed(0.2), **{"key": KEY} | option)

"""Gradients where a step of the likelihood moves, and their errors. Each model takes half a minute to compile."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import integrate, stats
from test_differentiable import finite_differences

import jaxev

KEY = jax.random.key(0)


def edged(phi):
    """A wall that a NaN makes, beside a prior's bound on the same parameter; and a slope that is almost a step."""
    wall, bound, edge = phi

    def likelihood(p):
        return (
            norm.logpdf(0, jnp.sqrt(p["x"] - wall)) + norm.logpdf(p["x"]) + jax.nn.log_sigmoid((p["y"] - edge) / 1e-3)
        )

    return jaxev.Model({"x": dist.Uniform(-2.0, bound), "y": dist.Normal()}, likelihood, nan="zero")


def edged_log_z(phi):
    wall, bound, edge = phi
    first = integrate.quad(lambda x: stats.norm.pdf((x - wall) ** 0.5) * stats.norm.pdf(x), wall, bound)[0]
    return np.log(
        first / (bound + 2) * stats.logistic(edge, 1e-3).expect(stats.norm.sf, lb=edge - 0.05, ub=edge + 0.05)
    )


def assert_honest(found, truth):
    """(estimate - truth) / error is a unit normal, for each figure."""
    pulls = np.array([(np.append(g.value, g.gradient) - truth) / np.append(g.error, g.gradient_error) for g in found])
    assert all(g.reliable for g in found)
    assert np.all(abs(pulls.mean(0)) < 4 / len(pulls) ** 0.5)
    assert np.all(abs(pulls.std(0, ddof=1) - 1) < 4 / (2 * len(pulls)) ** 0.5)


def runs(build, phi, count, **options):
    function = jax.jit(functools.partial(jaxev.gradient, jaxev.log_z, build, **options))
    return [function(phi, key)._replace(state=None) for key in jax.random.split(KEY, count)]


@pytest.mark.slow
def test_moving_walls_and_steep_slopes_have_gradients_with_honest_errors():
    phi = np.array([0.0, 1.5, 0.0])
    found = runs(edged, phi, 32)
    assert_honest(found, [edged_log_z(phi), *finite_differences(edged_log_z, phi)])
    assert max(g.gradient_error.max() for g in found) < 0.15


@pytest.mark.slow
def test_the_error_follows_the_target_or_the_result_is_unreliable():
    @jax.jit
    def function(unit):
        def build(edge):
            return jaxev.Model({"x": dist.Normal()}, lambda p: jax.nn.log_sigmoid((p["x"] - edge / unit) / 1e-3))

        return jaxev.gradient(jaxev.log_z, build, 0.0, KEY, target_error=0.01)

    g = function(1.0)
    assert g.reliable
    assert abs(g.gradient + 2 * stats.norm.pdf(0)) < 4 * g.gradient_error <= 4 * 0.01
    hopeless = function(1e-4)
    assert not hopeless.reliable
    assert abs(hopeless.gradient + 2e4 * stats.norm.pdf(0)) < 4 * hopeless.gradient_error
    assert hopeless.evaluations < 1e7


def cut(phi):
    """A branch cut, a rounding, and a wall that a few per mille of the posterior meet."""

    def likelihood(p):
        x, y, u, v = p["x"]
        return jnp.arctan2(y - phi[0], x) / 2 + 0.5 * jnp.floor(u - phi[1]) + jnp.where(v > phi[2], 0, -jnp.inf)

    return jaxev.Model({"x": dist.Normal().expand([4])}, likelihood)


def cut_log_z(phi):
    def along_ray(angle):
        shift = phi[0] * np.sin(angle)
        return stats.norm.pdf(phi[0] * np.cos(angle)) * (stats.norm.pdf(shift) - shift * stats.norm.sf(shift))

    first = integrate.quad(lambda angle: np.exp(angle / 2) * along_ray(angle), -np.pi, np.pi)[0]
    floors = np.arange(-9, 9)
    second = np.exp(floors / 2) @ (stats.norm.cdf(floors + 1 + phi[1]) - stats.norm.cdf(floors + phi[1]))
    return np.log(first * second * stats.norm.sf(phi[2]))


@pytest.mark.slow
def test_so_have_steps_that_no_comparison_makes_and_faint_ones():
    phi = np.array([0.2, 0.3, -2.0])
    assert_honest(runs(cut, phi, 32), [cut_log_z(phi), *finite_differences(cut_log_z, phi)])


@pytest.mark.slow
def test_a_large_array_that_moves_a_wall_gets_nan_and_the_others_keep_their_derivatives():
    def build(arrays):
        def likelihood(p):
            return norm.logpdf(arrays["data"], p["x"], 40**0.5).sum() + 0 * jnp.sqrt(p["x"] - arrays["walls"].mean())

        return jaxev.Model({"x": dist.Normal()}, likelihood, nan="zero")

    g = jaxev.gradient(jaxev.log_z, build, {"data": np.zeros(40), "walls": np.zeros(40)}, KEY)
    assert not g.reliable
    assert np.isnan(g.gradient["walls"]).all()
    assert np.all(abs(g.gradient["data"] - np.pi**-0.5 / 40) < 4 * g.gradient_error["data"])


@pytest.mark.slow
def test_plain_python_has_a_gradient_in_its_prior():
    def build(bound):
        return jaxev.Model({"x": dist.Uniform(0.0, bound)}, jaxev.numpy_likelihood(lambda p: -p["x"]))

    g = jaxev.gradient(jaxev.log_z, build, 1.0, KEY)
    assert abs(g.gradient - (1 / (np.e - 1) - 1)) < 4 * g.gradient_error < 0.04


@pytest.mark.slow
def test_an_infinite_evidence_is_nan():
    def log_z(data):
        prior = {"mu": dist.Normal(0, 5), "sigma": dist.HalfNormal(2)}
        model = jaxev.Model(prior, lambda p: norm.logpdf(data, p["mu"], p["sigma"]).sum())
        value, aux = jaxev.log_z(model, KEY, has_aux=True, max_evaluations=5e6)
        return value, aux.failed["singular"]

    values, singular = jax.jit(jax.vmap(log_z))(np.array([[3.0, 3.0], [3.0, 4.0]]))
    assert np.isnan(values).tolist() == singular.tolist() == [True, False]


def test_the_gaussian_method_has_no_noise():
    def build(y):
        return jaxev.Model({"x": dist.Normal()}, lambda p: norm.logpdf(y, p["x"]))

    g = jaxev.gradient(jaxev.log_z, build, 3, KEY, method="gaussian", target_error=1e-6)
    assert (g.gradient, g.gradient_error, g.reliable) == (pytest.approx(-1.5), 0, True)


def test_a_slip_in_the_call_is_named():
    with pytest.raises(jaxev.InputError, match=r"build\(variables\) is a Model"):
        jaxev.gradient(jaxev.log_z, edged([0.0, 1.0, 0.0]), 0.0, KEY)

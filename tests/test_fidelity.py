"""What is sampled is what the user's function computes, today and every time."""

import contextlib
import itertools
import math
import subprocess
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.experimental.ode import odeint
from jax.scipy.stats import norm
from scipy import stats

import jaxev
from jaxev._model.traced import TracedModel

NORMAL = {"x": dist.Normal(0, 1)}

# Stale traces make jaxev clear JAX's caches, which would cost every other test its compiled code.
STALE = """
import jax, jax.numpy as jnp, numpy as np, numpyro, numpyro.distributions as dist, jaxev
from jax.scipy.stats import norm
from jaxev._model.traced import TracedModel
jax.config.update("jax_enable_x64", True)

def term(x): return norm.logpdf(DATUM, x)
def body(x, _): return term(x), None
def indexed(_, x): return term(x)
jitted, saved, ruled = jax.jit(term), jax.checkpoint(term), jax.custom_jvp(lambda x: jitted(x))
ruled.defjvp(lambda x, dx: (ruled(*x), (DATUM - x[0]) * dx[0]))
power = jax.jit(lambda x: norm.logpdf(jnp.sum((x**0 * jnp.ones(3))[: int(DATUM)]), x))
scanned = lambda x: jax.lax.scan(body, x, length=1)[0]
ways = [jitted, saved, ruled, power, scanned, lambda x: jax.lax.cond(x > 0, term, term, x),
        lambda x: jax.lax.fori_loop(0, 1, indexed, x)]
for way in ways:
    for DATUM in 1.0, 3.0:
        traced = TracedModel(jaxev.Model({"x": dist.Normal()}, lambda p: way(p["x"])))
        found = jax.jit(lambda target: target.evaluate(np.zeros(1), traced.chart))(traced.target(["likelihood"]))
        assert np.allclose([found.log_like, found.grad_like[0]], [norm.logpdf(DATUM), DATUM]), (ways.index(way), DATUM)

centre, doubled = jax.jit(lambda: DATUM), jax.jit(lambda x: DATUM * x)
for DATUM in 1.0, 3.0:
    z = jaxev.evidence(jaxev.Model(lambda: numpyro.sample("x", dist.Normal(centre(), 0.01)), lambda p: 0.0))
    assert np.allclose(z.samples["x"], DATUM, atol=0.1)
for DATUM in 1.0, 3.0:
    z = jaxev.evidence(jaxev.Model({"x": dist.Normal()}, lambda p: 0.0, derived={"y": lambda p: doubled(p["x"])}))
    assert np.allclose(z.samples["y"], DATUM * z.samples["x"])
for DATUM in 1.0, 3.0:
    z = jaxev.evidence(jaxev.Model({"x": dist.Normal()}, lambda p: scanned(p["x"])))
    assert abs(z.log_z - norm.logpdf(DATUM, 0, 2**0.5)) < 4 * z.error
"""


def test_old_data_do_not_survive_in_any_of_jaxs_caches():
    subprocess.run([sys.executable, "-c", STALE], check=True)


@pytest.fixture
def kept_caches(monkeypatch):
    monkeypatch.setattr(jax, "clear_caches", lambda: None)


def noisy(size, where=lambda x: True):
    random = np.random.default_rng(0)
    return lambda p: -((p["x"] - 1) ** 2) / 2 + size * random.normal() * where(p["x"])


def drifting():
    calls = itertools.count()
    return lambda p: -(p["x"] ** 2) + next(calls)


@pytest.mark.usefixtures("kept_caches")
@pytest.mark.parametrize("verb", [jaxev.evidence, jaxev.laplace, lambda model: jaxev.log_z(model, jax.random.key(0))])
@pytest.mark.parametrize(
    "likelihood", [jaxev.numpy_likelihood(noisy(1.0)), jaxev.numpy_likelihood(drifting()), noisy(1.0), drifting()]
)
def test_a_random_likelihood_is_refused(verb, likelihood):
    with pytest.raises(jaxev.InputError, match=r"'survey' gives different values.*random numbers once"):
        verb(jaxev.Model(NORMAL, {"survey": likelihood}))


def test_noise_that_only_the_posterior_meets_is_unreliable():
    likelihood = jaxev.numpy_likelihood(noisy(0.3, lambda x: 0.95 < x < 1.05))
    with pytest.warns(jaxev.JaxevWarning, match="different values at the same point"):
        jaxev.evidence(jaxev.Model(NORMAL, likelihood), expensive=True)


def test_the_noise_of_rounding_does_no_harm():
    z = jaxev.evidence(jaxev.Model(NORMAL, jaxev.numpy_likelihood(noisy(1e-12))), expensive=True)
    assert z.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5) - stats.norm.logpdf(0), abs=4 * z.error)


def guarded(function, otherwise):
    def likelihood(p):
        with contextlib.suppress(Exception):
            return function(p)
        return otherwise(p)

    return likelihood


def plainly(p):
    return -((float(p["x"]) - 1) ** 2) / 2


SWALLOWING = {
    "zero": guarded(plainly, lambda p: -math.inf),
    "stand_in": guarded(lambda p: np.log(stats.norm.pdf(1, p["x"])), lambda p: -1e30),
    "one_term": lambda p: -(p["x"] ** 2) + guarded(plainly, lambda p: 0.0)(p),
    "rare": guarded(lambda p: 0.0 if p["x"] > 4 else -math.inf, lambda p: -math.inf),
    "formatting": guarded(lambda p: float(f"{p['x']:.3f}"), lambda p: 0.0),
}


@pytest.mark.parametrize("name", SWALLOWING)
def test_code_that_swallows_the_tracing_error_is_refused(name):
    with pytest.raises(jaxev.InputError, match=r"'survey' gives one value when JAX traces it.*numpy_likelihood"):
        jaxev.evidence(jaxev.Model(NORMAL, {"survey": SWALLOWING[name]}))


def test_so_is_a_cut_that_only_the_posterior_meets():
    wall = guarded(lambda p: -math.inf if p["x"] > 3.5 else 0.0, lambda p: 0.0)
    with pytest.raises(jaxev.InputError, match="gives one value when JAX traces it"):
        jaxev.evidence(jaxev.Model(NORMAL, lambda p: wall(p) + norm.logpdf(4, p["x"], 0.3)))


def test_the_parameters_can_be_handed_to_jax_whole():
    def inner(p):
        return norm.logpdf(1, p["x"])

    model = jaxev.Model(NORMAL, jax.jit(lambda p: jax.lax.cond(p["x"] > 0, inner, inner, p)))
    assert jaxev.laplace(model).log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5))


def test_so_is_such_a_constraint_or_derived_quantity():
    with pytest.raises(jaxev.InputError, match="constraint gives one value"):
        jaxev.evidence(jaxev.Model(NORMAL, lambda p: p["x"], guarded(lambda p: float(p["x"]) > 0, lambda p: True)))
    with pytest.raises(jaxev.InputError, match="derived function gives one value"):
        jaxev.evidence(jaxev.Model(NORMAL, lambda p: p["x"], derived={"y": guarded(plainly, lambda p: 0.0)}))


def test_it_fails_its_check_when_a_caller_traces_its_data_too():
    def is_sound(weight):
        term = guarded(lambda p: weight * plainly(p), lambda p: 0.0)
        return TracedModel(jaxev.Model(NORMAL, lambda p: p["x"] + term(p))).sound

    assert jax.jit(jax.vmap(is_sound))(np.array([0.0, 1.0])).tolist() == [True, False]


def test_the_wrapper_cures_it_and_a_true_fallback_needs_none():
    z = jaxev.evidence(jaxev.Model(NORMAL, jaxev.numpy_likelihood(SWALLOWING["zero"])), expensive=True)
    assert z.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5) - stats.norm.logpdf(0), abs=4 * z.error)
    assert TracedModel(jaxev.Model(NORMAL, guarded(plainly, lambda p: -((p["x"] - 1) ** 2) / 2))).sound is True


def observing(mean):
    return lambda: numpyro.sample("y", dist.Normal(mean(numpyro.sample("x", dist.Normal()))), obs=1.0)


def falling(x):
    return odeint(lambda y, _: -jnp.sqrt(x) * y, 1.0, jnp.arange(2.0))[-1]


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(observing(falling), marks=pytest.mark.slow),
        observing(jnp.sqrt),
        lambda: numpyro.sample("y", dist.Normal(0, numpyro.sample("x", dist.Normal())), obs=1.0),
    ],
)
@pytest.mark.parametrize("verb", [jaxev.evidence, jaxev.laplace])
def test_a_nan_in_a_numpyro_model_gets_our_message(function, verb):
    with pytest.raises(jaxev.InputError, match=r"'y' is nan at x = -.*constraint=.*nan=.*from_numpyro"):
        verb(jaxev.Model.from_numpyro(function))


@pytest.mark.parametrize(("cure", "mass"), [({"nan": "zero"}, 1), ({"constraint": lambda p: p["x"] > 0}, 0.5)])
def test_both_of_its_cures_work(cure, mass):
    z = jaxev.evidence(jaxev.Model.from_numpyro(observing(jnp.sqrt), **cure))
    truth = stats.norm.expect(lambda x: stats.norm.pdf(1, x**0.5), lb=0) / mass
    assert z.log_z == pytest.approx(math.log(truth), abs=4 * z.error)


def test_a_numpyro_function_keeps_its_own_argument_of_that_name():
    model = jaxev.Model.from_numpyro(lambda nan: numpyro.sample("y", dist.Normal(), obs=nan), nan=2.0)
    assert (model.nan, model.log_likelihood({})) == ("raise", pytest.approx(norm.logpdf(2.0)))


def test_the_warning_of_rounded_data_says_which_array():
    exact, rounded = np.float32([0.5, 2.0, 3.0]), np.float32([0.1, 0.7])
    with pytest.warns(jaxev.JaxevWarning) as caught:
        TracedModel(
            jaxev.Model(
                {"x": dist.Normal(np.float32([0.3]))},
                dict.fromkeys(["survey", "other"], lambda p: jnp.sum(p["x"] * exact) + jnp.sum(p["x"] * rounded)),
            )
        )
    prior, survey = (str(warning.message) for warning in caught)
    assert prior.startswith("The prior uses an array that is already rounded to float32: it has the shape (1,)")
    assert all(part in survey for part in ("'survey'", "(2,)", "[0.1 0.7]", "test_fidelity.py:"))


def one_site(distribution, data, **options):
    def model():
        numpyro.sample("y", distribution(numpyro.sample("x", dist.Normal())), obs=data)

    return jaxev.Model.from_numpyro(model, **options)


@pytest.mark.parametrize(
    ("distribution", "datum", "likelihood"),
    [
        (dist.Poisson, 0, lambda x: np.exp(-x) * (x > 0)),
        (lambda x: dist.Bernoulli(x).expand([1]).to_event(1), np.array([1]), lambda x: x * (0 < x < 1)),
        (
            lambda x: dist.Poisson(x * np.array([1, -1])).mask(np.array([True, False])),
            0,
            lambda x: np.exp(-x) * (x > 0),
        ),
    ],
    ids=["rate", "probability", "masked"],
)
def test_an_argument_beyond_its_bounds_is_a_nan(distribution, datum, likelihood):
    with pytest.raises(jaxev.InputError, match="'y' is nan at x = "):
        jaxev.evidence(one_site(distribution, datum))
    model = one_site(distribution, datum, nan="zero")
    x = np.array([-0.5, 0.5, 1.5])
    found = jax.jit(jax.vmap(lambda x: model.log_likelihood({"x": x})))(x)
    np.testing.assert_allclose(np.exp(found), list(map(likelihood, x)))


@pytest.mark.parametrize(
    ("distribution", "data", "cure"),
    [
        (dist.Normal, np.array([1.0, np.nan]), "site 'y' hold nan"),
        (lambda x: dist.Poisson(jnp.exp(x)), np.array([1, -1]), "site 'y' hold -1"),
        (lambda x: dist.Poisson(jnp.exp(x)), np.array([1, 2.5]), "site 'y' hold 2.5"),
        (dist.Normal, np.ma.array([1.0, 2.0], mask=[0, 1]), r"compressed\(\)"),
        (dist.Normal, np.array([1.0], ">f8"), r"astype\(float\)"),
    ],
)
def test_data_that_cannot_be_used_are_named(distribution, data, cure):
    with pytest.raises(jaxev.InputError, match=cure):
        TracedModel(one_site(distribution, data))


def test_a_mask_hides_a_missing_datum():
    model = one_site(lambda x: dist.Normal(x).mask(np.array([True, False])), np.array([1.0, np.nan]))
    assert jax.jit(lambda x: model.log_likelihood({"x": x}))(0.0) == pytest.approx(stats.norm.logpdf(1))


def test_a_plain_likelihood_that_returns_nothing_is_told_so():
    with pytest.raises(jaxev.InputError, match="returns NoneType"):
        jaxev.evidence(jaxev.Model({"x": dist.Normal()}, jaxev.numpy_likelihood(lambda p: None)))


@pytest.mark.parametrize(
    ("first", "last", "value"),
    [(5000, 5000, None), (20_000, np.inf, None), (5000, 5000, -1e30), (20_000, np.inf, -np.inf)],
)
def test_a_failure_by_chance_stops_the_run_at_once_and_loses_no_work(first, last, value, tmp_path):
    solver = SimpleNamespace(calls=0, first=first)

    def likelihood(p):
        solver.calls += 1
        if solver.first <= solver.calls <= last:
            if value is None:
                raise OSError("the disk is busy")
            return value
        return -(p["x"] ** 2) / 2

    model, path = jaxev.Model({"x": dist.Normal()}, jaxev.numpy_likelihood(likelihood)), tmp_path / "run.npz"
    with pytest.raises(
        jaxev.InputError, match=("the disk is busy" if value is None else "returned -") + ".*retry that inside it"
    ):
        jaxev.evidence(model, checkpoint=path)
    assert solver.calls <= first + 2
    assert path.exists()
    solver.first = np.inf
    z = jaxev.evidence(model, checkpoint=path)
    assert z.log_z == pytest.approx(-np.log(2) / 2, abs=4 * z.error)


def test_numpy_data_may_lie_under_a_support_that_moves():
    def model():
        numpyro.sample("y", dist.Uniform(0, numpyro.sample("top", dist.Uniform(1, 10))), obs=np.array([2.0, 7.0]))

    z = jaxev.evidence(jaxev.Model.from_numpyro(model))
    assert z.log_z == pytest.approx(np.log((1 / 7 - 1 / 10) / 9), abs=4 * z.error)


def test_and_in_a_likelihood():
    y = np.array([1, 3.2])
    z = jaxev.evidence(jaxev.Model({"a": dist.Pareto(1.0, 2.0)}, lambda p: dist.Uniform(0, p["a"]).log_prob(y).sum()))
    assert z.log_z == pytest.approx(np.log(2 / 4 / 3.2**4), abs=4 * z.error)

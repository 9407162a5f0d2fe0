import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpyro.contrib.control_flow import scan
from numpyro.infer.util import log_density
from scipy import integrate, stats

import jaxev
from jaxev._model.chart import Chart, Edges, from_gap, gap_to_bound, rechart
from jaxev._model.program import Program
from jaxev._model.space import Space
from jaxev._model.traced import TracedModel

NORMAL = {"x": dist.Normal(0, 1)}


def nothing(p):
    return 0.0


@given(st.floats(-30, 30), st.floats(1, 50))
def test_a_chart_is_invertible_and_knows_its_slope(x, sharpness):
    x = jnp.asarray(x * (sharpness / 60 + 1))
    gap, log_slope = gap_to_bound(x, sharpness)
    assert from_gap(gap, x < 0, sharpness) == pytest.approx(float(x), abs=1e-7)
    assert np.log(abs(jax.grad(lambda x: gap_to_bound(x, sharpness)[0])(x))) == pytest.approx(
        float(log_slope), abs=1e-7
    )


@given(st.floats(-8, 8), st.floats(1, 50), st.floats(0, 0.99))
def test_a_change_of_chart_keeps_the_parameter(x, sharpness, turn):
    space = Space({"a": jaxev.Periodic(1, 3)})
    old, new, x = Chart.neutral(1), Chart(np.array([sharpness]), np.array([turn]), np.zeros(1)), jnp.array([x])
    moved = rechart(x, Edges(True, True, False, None), old, new)
    before, after = (space.constrain(space.split(x), chart)[0]["a"] for x, chart in [(x, old), (moved, new)])
    assert after == pytest.approx(float(before), abs=1e-9)


@pytest.mark.parametrize(
    "prior",
    [
        dist.Uniform(-3, 1e6),
        dist.Cauchy(2, 3),
        dist.HalfCauchy(1),
        dist.LogUniform(1e-8, 10),
        dist.TruncatedNormal(0, 1, high=-1),
        dist.TruncatedNormal(0, 1, low=1, high=np.inf),
        dist.VonMises(3, 2),
        dist.Beta(0.01, 0.02),
        dist.Gamma(0.005, 0.005),
        dist.InverseGamma(0.005, 0.005),
        dist.Dirichlet(np.array([0.01, 0.01])),
        dist.LKJCholesky(2, 2.0),
    ],
    ids=lambda prior: type(prior).__name__,
)
def test_priors_are_normalised_in_their_coordinates_even_where_values_underflow(prior):
    flat = jaxev.Model({"a": prior}, nothing).flat()
    x = np.sinh(np.linspace(-9, 9, 40001))
    density = np.nan_to_num(np.exp(jax.jit(jax.vmap(flat.log_prior))(x[:, None])))
    assert integrate.simpson(density, x=x) == pytest.approx(1, abs=1e-3)


def test_the_flat_model_draws_its_prior_and_maps_the_unit_cube():
    prior = {"a": dist.Uniform(1, 3), "fixed": 2.0, "b": dist.Normal(1, 2).expand([2])}
    flat = jaxev.Model(prior, lambda p: p["a"] * p["fixed"]).flat()
    assert flat.dimension == 3
    draws = jax.vmap(flat.to_parameters)(flat.sample_prior(jax.random.key(0), 2000))
    assert stats.kstest(draws["a"], stats.uniform(1, 2).cdf).pvalue > 1e-4
    x = flat.from_unit_cube(jnp.array([0.25, 0.5, stats.norm.cdf(1)]))
    np.testing.assert_allclose(flat.to_parameters(x)["b"], [1, 3])
    assert flat.log_likelihood(x) == pytest.approx(3)
    with pytest.raises(jaxev.InputError, match=r"'s' has no inverse CDF"):
        jaxev.Model({"s": dist.Dirichlet(np.ones(3))}, nothing).flat().from_unit_cube(jnp.ones(2) / 2)


def test_a_model_is_a_pytree_that_keeps_its_order():
    likelihood = {"z": jax.tree_util.Partial(lambda y, p: y * p["b"], 2.0), "a": nothing}
    model = jaxev.Model({"b": dist.Normal(1.0, 1.0), "a": 3.0}, likelihood)
    doubled = jax.tree.map(lambda leaf: 2 * leaf, model)
    assert doubled.datasets == ("z", "a")
    assert list(doubled.prior) == ["b", "a"]
    assert jax.jit(lambda model: model.log_likelihood({"b": model.prior["b"].loc}))(doubled) == 8


def hierarchy(y, weights):
    scale = numpyro.sample("scale", dist.HalfNormal(2))
    top = numpyro.sample("top", dist.Uniform(0, scale))
    with numpyro.plate("groups", 3):
        mean = numpyro.deterministic("mean", top + numpyro.sample("offset", dist.Normal(0, scale)))
        with numpyro.handlers.mask(mask=weights > 0), numpyro.handlers.scale(scale=2.0):
            numpyro.sample("y", dist.Normal(mean, 1), obs=y)
    numpyro.sample("count", dist.Poisson(scale), obs=2)


def test_a_numpyro_model_splits_into_its_prior_and_its_datasets():
    data = np.array([0.1, 2.0, -1.0]), np.array([1, 0, 1])
    model = jaxev.Model.from_numpyro(hierarchy, *data)
    flat, x = model.flat(), jnp.array([0.3, -0.4, 1.0, 0.2, -0.7])
    assert model.datasets == ("y", "count")
    assert TracedModel(model).needs(["count"]) == ("scale",)

    def latents(x):
        return {name: flat.to_parameters(x)[name] for name in ("scale", "top", "offset")}

    jacobian = jax.jacobian(lambda x: jnp.hstack(list(latents(x).values())))(x)
    expected = log_density(hierarchy, data, {}, latents(x))[0] + np.linalg.slogdet(jacobian)[1]
    assert flat.log_prior(x) + flat.log_likelihood(x) == pytest.approx(expected)


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("y", dist.Normal(), obs=jnp.zeros(2))


def half_observed():
    with numpyro.plate("rows", 2):
        numpyro.sample("y", dist.Normal(), obs=jnp.zeros(2), obs_mask=jnp.array([True, False]))


def discrete():
    numpyro.sample("y", dist.Binomial(numpyro.sample("n", dist.Poisson(10)), 0.5), obs=3)


def looping():
    scan(lambda carry, y: (carry, numpyro.sample("y", dist.Normal(), obs=y)), 0.0, jnp.zeros(3))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (subsampled, "'rows' is subsampled"),
        (half_observed, "'y_unobserved' is scaled or masked"),
        (discrete, "'n' is discrete.*Sum it out"),
        (looping, "scan and cond are not supported"),
        (lambda: numpyro.sample("x", dist.Normal()), "observes nothing"),
    ],
)
def test_numpyro_models_that_have_no_evidence_are_refused_by_name(function, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.evidence(jaxev.Model.from_numpyro(function))


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        ({"x": dist.ImproperUniform(dist.constraints.real, (), ())}, "'x' is improper"),
        ({"n": dist.Poisson(10)}, "'n' is discrete.*Sum it out"),
        ({"x": (0, 1)}, "'x' is a tuple.*Uniform"),
        ({"x": stats.norm()}, "Use a NumPyro distribution"),
        ({"x": dist.Normal().expand([10_001])}, "limit of 10,000"),
        ({"x": dist.Uniform(0, np.inf)}, "'x' is improper"),
        (lambda: numpyro.factor("f", numpyro.sample("x", dist.Normal())), "factor 'f'"),
    ],
)
def test_bad_priors_are_refused_by_name(prior, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.evidence(jaxev.Model(prior, nothing))


def raw_callback(p):
    return jax.pure_callback(np.negative, p["x"], p["x"], vmap_method="expand_dims")


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda p: p["x"] * jnp.ones(3), r"'survey' returns an array of shape \(3,\).*\.sum\(\)"),
        (lambda p: p["y"], "'survey' reads 'y', but the prior has only 'x'"),
        (lambda p: np.exp(p["x"]), "'survey' uses NumPy.*numpy_likelihood"),
        (lambda p: 0.0 if p["x"] > 0 else -1.0, "'survey' uses NumPy.*jnp.where"),
        (lambda p: None, "'survey' returns NoneType"),
        (lambda p: 1 / 0, r"'survey' raised ZeroDivisionError in test_model.py, line \d+"),
        (lambda p: p.x, r"write p\['x'\]"),
        (lambda p: jnp.sum([1.0, 2.0] - p["x"]), "Convert lists"),
        (jaxev.numpy_likelihood(lambda p: math.log(p["x"])), r"'survey' raised ValueError.*at x = -"),
        (raw_callback, "'survey' calls jax.pure_callback.*numpy_likelihood"),
        (lambda p: jnp.inf, r"'survey' is inf .*must be finite"),
        (lambda p: jnp.where(p["x"] > 0, jnp.inf, 0), r"'survey' is inf at x = .*must be finite"),
        (lambda p: jnp.log(p["x"]), r"'survey' is nan at x = -.*constraint.*nan=\"zero\""),
    ],
)
def test_a_slip_in_a_likelihood_gets_one_clear_error(slip, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.evidence(jaxev.Model(NORMAL, {"fine": nothing, "survey": slip}))


@pytest.mark.parametrize(
    "option",
    [
        {"target_error": 0},
        {"seed": -1},
        {"seed": 1.5},
        {"max_seconds": "1"},
        {"betas": [0, 1]},
        {"reference": "x"},
        {"steps": 3},
    ],
)
def test_bad_options_are_refused_by_name(option):
    with pytest.raises(jaxev.InputError, match=next(iter(option))):
        jaxev.evidence(jaxev.Model(NORMAL, nothing), **option)


def test_groups_merge_datasets_once_each():
    model = jaxev.Model(NORMAL, {"a": lambda p: 1.0, "b": lambda p: 2.0, "c": lambda p: 4.0})
    grouped = model.group({"ac": ["a", "c"]})
    assert grouped.datasets == ("b", "ac")
    assert grouped.log_likelihood({}, ["ac"]) == 5
    for groups, message in [
        ({"g": ["a", "a"]}, "twice"),
        ({"g": ["d"]}, "no dataset 'd'"),
        ({"b": ["a"]}, "'b' needs"),
    ]:
        with pytest.raises(jaxev.InputError, match=message):
            model.group(groups)


def test_programs_share_code_only_when_just_their_data_differ():
    def trace(scale, power, inner):
        return Program.trace(lambda x: jax.jit(lambda x: x + inner)(scale * x**power), 1.0)

    first = trace(2.0, 2, 1.0)
    assert trace(3.0, 2, 1.0).code == first.code
    assert trace(2.0, 3, 1.0).code != first.code
    assert trace(2.0, 2, 5.0).code != first.code
    assert dataclasses.replace(first, data=trace(3.0, 2, 1.0).data)(2.0) == 13


def test_a_custom_derivative_rule_does_not_keep_old_data():
    def model(y):
        distance = jax.custom_jvp(lambda x: -((x - y) ** 2))
        distance.defjvp(lambda x, dx: (-((x[0] - y) ** 2), -2 * (x[0] - y) * dx[0]))
        return TracedModel(jaxev.Model(NORMAL, lambda p: distance(p["x"]))).target(["likelihood"])

    evaluate = jax.jit(lambda target: target.evaluate(jnp.zeros(1), Chart.neutral(1)).log_like)
    assert [evaluate(model(y)) for y in (1.0, 3.0)] == [-1, -9]


def test_a_heavy_function_is_mapped_in_small_batches():
    data = np.linspace(0, 1, 10**6)
    program = Program.trace(lambda x: jnp.sum(jnp.sin(x * data) @ jnp.cos(x * data)), 1.0)
    mapped = jax.jit(jax.vmap(program))
    assert mapped.lower(np.zeros(512)).compile().memory_analysis().temp_size_in_bytes < 2**29
    np.testing.assert_allclose(mapped(np.array([0.5, 2.0])), [np.sin(x * data) @ np.cos(x * data) for x in (0.5, 2)])

"""A prior is what its own draws say it is, and a NumPyro handler means what it does in NumPyro."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from numpyro import handlers
from numpyro.distributions import transforms
from numpyro.infer.reparam import LocScaleReparam
from scipy import integrate, special, stats

import jaxev
from jaxev._arrays import new_key
from jaxev._model import prior_checks, supports
from jaxev._model.program import evaluated
from jaxev._model.traced import TracedModel


def mixture(weights, *parts, **options):
    return dist.MixtureGeneral(dist.Categorical(probs=np.array(weights)), list(parts), **options)


def measured(prior, datum=3.0):
    return jaxev.Model({"x": prior}, lambda p: norm.logpdf(datum, p["x"], 0.5).sum())


def test_a_mixture_keeps_the_mass_outside_its_first_component():
    model, within = measured(mixture([0.9, 0.1], dist.Uniform(0, 1), dist.Uniform(0, 10))), stats.norm(3, 0.5).cdf
    truth = math.log(0.9 * (within(1) - within(0)) + 0.01 * (within(10) - within(0)))
    z = jaxev.evidence(model)
    assert truth == pytest.approx(-4.602, abs=1e-3)
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)
    assert jaxev.laplace(model).log_z == pytest.approx(truth, abs=0.2)


def spikes_and_slabs(width, data):
    prior = dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(0, np.array([width, 10])))
    truth = np.log(stats.norm.pdf(np.array(data)[:, None], 0, np.hypot(0.5, [width, 10])).mean(1)).sum()
    return measured(prior.expand([len(data)]), np.array(data, float)), truth


@pytest.mark.parametrize(("width", "data"), [(1e-2, [1, 1, 1]), (1e-4, [1, 1, 1]), (1e-6, [1, 0.3, -1.4])])
def test_a_slab_is_found_however_much_wider_it_is_than_the_spike(width, data):
    model, truth = spikes_and_slabs(width, data)
    z = jaxev.evidence(model)
    assert z.log_z == pytest.approx(truth, abs=4 * z.error)


def log_z_on_a_grid(model):
    """Of the density that the engine is given, for one or two parameters."""
    flat = model.flat()
    axis, spacing = np.linspace(-12, 12, {1: 200_000, 2: 600}[flat.dimension], retstep=True)
    x = np.stack(np.meshgrid(*[axis] * flat.dimension), axis=-1).reshape(-1, flat.dimension)
    heights = jax.jit(jax.vmap(lambda x: flat.log_prior(x) + flat.log_likelihood(x)))(x)
    return special.logsumexp(heights) + flat.dimension * math.log(spacing)


@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (
            mixture([0.5, 0.5], dist.Uniform(0, 1), dist.Uniform(3, 4), validate_args=False).expand([1]),
            lambda x: (stats.uniform.pdf(x) + stats.uniform.pdf(x, 3)) / 2,
        ),
        (
            mixture([0.8, 0.2], dist.TruncatedNormal(5, 1, low=4.0), dist.TruncatedNormal(0, 2, low=0.0)),
            lambda x: 0.8 * stats.truncnorm.pdf(x, -1, np.inf, 5) + 0.2 * stats.halfnorm.pdf(x, 0, 2),
        ),
        (
            dist.TransformedDistribution(
                mixture([0.9, 0.1], dist.Uniform(-1, 0), dist.Uniform(-1, 2)), transforms.ExpTransform()
            ),
            lambda x: 0.9 * stats.loguniform.pdf(x, 1 / np.e, 1) + 0.1 * stats.loguniform.pdf(x, 1 / np.e, np.e**2),
        ),
    ],
    ids=["gap", "truncated", "transformed"],
)
def test_other_mixtures_pass_their_check_and_have_the_right_evidence(prior, density):
    TracedModel(measured(prior))
    truth = integrate.quad(lambda x: density(x) * stats.norm.pdf(3, x, 0.5), 0, 7, points=[1, 3, 4])[0]
    assert log_z_on_a_grid(measured(prior)) == pytest.approx(math.log(truth), abs=1e-3)


class Shifted(dist.Exponential):
    def sample(self, key, sample_shape=()):
        return super().sample(key, sample_shape) - 0.01


class Unnormalised(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) + 0.05


class Rounding(dist.Normal):
    def sample(self, key, sample_shape=()):
        value = super().sample(key, sample_shape)
        return jnp.where(abs(value) < 0.002, 0, value)


def child_with_an_atom():
    numpyro.sample("x", dist.HurdleLogNormal(0.2, numpyro.sample("parent", dist.Normal()), 1.0).expand([3]))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (measured(dist.HurdleGamma(0.002, 2.0, 1.0)), "single value.*fixed there"),
        (jaxev.Model(child_with_an_atom, lambda p: p["x"].sum()), "single value"),
        (measured(Rounding()), "single value"),
        (measured(Shifted()), "outside its `support`"),
        (measured(Unnormalised().expand([40])), "do not follow its `log_prob`"),
        (
            measured(
                dist.TransformedDistribution(dist.Uniform(validate_args=False), transforms.AffineTransform(1.0, 2.0))
            ),
            "do not follow.*validate_args",
        ),
    ],
    ids=["hurdle", "hierarchy", "inner_atom", "support", "norm", "unvalidated"],
)
def test_a_prior_that_its_draws_belie_is_refused(model, message):
    with pytest.raises(jaxev.InputError, match=rf"prior of 'x'.*{message}"):
        jaxev.evidence(model)


def test_such_a_prior_fails_its_check_when_a_caller_traces_it_too():
    def is_sound(gate):
        return TracedModel(measured(dist.HurdleGamma(gate, 2.0, 1.0))).sound

    assert jax.jit(jax.vmap(is_sound))(np.array([0.0, 0.1])).tolist() == [True, False]


SOUND = [
    *(jaxev.Periodic(1, 3), dist.Uniform(-3, 1e6), dist.LogUniform(1e-8, 10), dist.Normal(1e9, 1e-3)),
    *(dist.HalfNormal(2), dist.LogNormal(1, 3), dist.MultivariateNormal(np.ones(2), np.eye(2) + 2), dist.Cauchy(2, 3)),
    *(dist.HalfCauchy(1), dist.StudentT(3, 1, 2), dist.Laplace(1, 2), dist.Logistic(1, 2), dist.Exponential(3)),
    *(dist.VonMises(3, 2), dist.Gamma(0.3, 2), dist.InverseGamma(2, 3), dist.Chi2(3), dist.Beta(0.5, 2)),
    *(dist.BetaProportion(0.3, 4), dist.Dirichlet(np.array([0.5, 2, 3])), dist.TruncatedNormal(0, 1, low=9)),
    *(dist.TruncatedCauchy(0, 1, high=-1), dist.TruncatedNormal(0, 1, low=-1, high=4)),
    # These are checked in every model, and must pass.
    *(dist.Weibull(1, 0.5), dist.Pareto(1, 2), dist.Gumbel(1, 2), dist.Kumaraswamy(2, 3), dist.Levy(0, 1)),
    *(
        dist.LKJCholesky(3, 2.0),
        dist.LKJ(2, 2.0),
        dist.GaussianRandomWalk(1, 5),
        dist.FoldedDistribution(dist.Normal(1)),
    ),
    dist.TransformedDistribution(dist.Normal().expand([3]), transforms.OrderedTransform()),
    dist.MixtureSameFamily(dist.Categorical(np.array([0.5, 0.5])), dist.Normal(0, np.array([1e-4, 1]))),
    *(dist.MultivariateStudentT(4, np.zeros(2), np.eye(2)), dist.ZeroSumNormal(1.0, (4,))),
]


def test_every_prior_that_skips_the_check_is_checked_here():
    assert {type(prior) for prior in SOUND} >= prior_checks.VOUCHED_FOR


@pytest.mark.slow
@pytest.mark.parametrize("prior", SOUND, ids=lambda prior: type(prior).__name__)
def test_sound_priors_follow_their_draws(prior):
    assert not any(evaluated(lambda: prior_checks.examine(prior, supports.kind_of(prior), new_key(0), "x")))


def chain(y=1.0):
    mu = numpyro.sample("mu", dist.Normal(0, 2))
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, 1)) + numpyro.param("shift", 0.0)), obs=y)


def at_one(mean, variance):
    return stats.norm.logpdf(1, mean, variance**0.5)


def without_its_parent(function):
    return handlers.block(handlers.substitute(function, {"mu": 3.0}), hide=["mu"])


HANDLED = {
    "substitute": (handlers.substitute(chain, {"mu": 3.0}), at_one(3, 2)),
    "replay": (
        handlers.replay(chain, {"mu": {"type": "sample", "is_observed": False, "value": 3.0, "infer": {}}}),
        at_one(3, 2),
    ),
    "condition": (handlers.condition(chain, {"mu": 3.0}), at_one(3, 2) + stats.norm.logpdf(3, 0, 2)),
    "do": (handlers.do(chain, {"theta": 3.0}), at_one(3, 1)),
    "block": (without_its_parent(chain), at_one(3, 2)),
    "scope": (handlers.substitute(handlers.scope(chain, "a"), {"a/mu": 3.0}), at_one(3, 2)),
    "lift": (handlers.lift(without_its_parent(chain), {"shift": dist.Normal(1, 1)}), at_one(4, 3)),
    "reparam": (handlers.reparam(chain, {"theta": LocScaleReparam(0)}), at_one(0, 6)),
    "seed": (handlers.seed(chain, 0), at_one(0, 6)),
}


@pytest.mark.parametrize("name", HANDLED)
def test_a_handler_means_what_it_does_in_numpyro(name):
    function, truth = HANDLED[name]
    model = jaxev.Model.from_numpyro(function)
    TracedModel(model)
    assert log_z_on_a_grid(model) == pytest.approx(truth, abs=1e-6)


def test_a_substituted_site_is_fixed_in_the_result():
    z = jaxev.evidence(jaxev.Model.from_numpyro(HANDLED["substitute"][0]))
    assert z.log_z == pytest.approx(at_one(3, 2), abs=4 * z.error)
    assert (set(z.samples["mu"]), list(z.priors)) == ({3}, ["theta"])


def labelled(use):
    def function():
        with numpyro.plate("rows", 2):
            numpyro.sample("y", dist.Normal(use(numpyro.sample("z", dist.Categorical(np.ones(2) / 2)))), obs=np.ones(2))

    return function


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (handlers.block(chain, hide=["mu"]), "`block` hides.*substitute inside the block"),
        (labelled(lambda z: jnp.array([0.0, 3.0])[z]), "'z' is discrete.*MixtureSameFamily"),
        (labelled(lambda z: jax.lax.switch(z[0], [lambda: 0.0, lambda: 3.0])), "'z' is discrete"),
        (labelled(lambda z: 1.0 * (z & 1)), "'z' is discrete"),
    ],
)
def test_sites_that_cannot_be_sampled_are_refused_by_name(function, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.Model.from_numpyro(function)


def test_a_label_can_be_summed_out_as_the_message_says():
    def function():
        means = numpyro.sample("mu", dist.Normal()) + np.array([0.0, 3.0])
        numpyro.sample("y", dist.MixtureSameFamily(dist.Categorical(np.ones(2) / 2), dist.Normal(means)), obs=1.0)

    truth = np.logaddexp(at_one(0, 2), at_one(3, 2)) - math.log(2)
    assert log_z_on_a_grid(jaxev.Model.from_numpyro(function)) == pytest.approx(truth)


def test_a_likelihood_cannot_read_the_copy_that_do_leaves():
    prior = handlers.do(lambda: numpyro.sample("x", dist.Normal()), {"x": 3.0})
    with pytest.raises(jaxev.InputError, match="reads 'x'"):
        jaxev.evidence(jaxev.Model(prior, lambda p: p["x"]))

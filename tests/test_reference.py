"""The reference is a normalised density, and each fit recovers what it is meant to."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from jaxev._arrays import HASTY
from jaxev._reference import splitting, training
from jaxev._reference.gaussian import Gaussian, Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Component, Mixture, Splits

KEY = jax.random.key(0)


def sample_of(x, score):
    return Sample(x, score, np.full(len(x), 1 / len(x)), float(len(x)))


def log_densities(component, x):
    return np.asarray(jax.jit(jax.vmap(Component.log_density, (None, 0)))(component, x))


conditioned = jax.jit(training.with_hyperparameters, compiler_options=HASTY)


def correlated(rng, d):
    gaussian = Gaussian(
        rng.normal(size=d), rng.uniform(0.7, 1.3, d), stats.ortho_group.rvs(d, 1, rng), rng.normal(0, 0.3, d)
    )
    return Component.of(gaussian)


def bent(rng, d):
    component = conditioned(correlated(rng, d), sample_of(*rng.normal(size=(2, 20, d))))
    weights = jax.tree.map(lambda a: rng.normal(0, 0.07, a.shape), component.flow.weights)
    return component._replace(flow=component.flow._replace(weights=weights))


def test_a_flow_is_a_bijection_with_the_jacobian_that_it_states():
    rng, branches = np.random.default_rng(0), np.zeros(12, bool)
    component, z = bent(rng, 12), rng.normal(0, 1.5, 12)
    (x, log_q), (slopes, _) = jax.jit(lambda z: (component.to_x(z, branches), jax.jacfwd(component.to_x)(z, branches)))(
        z
    )
    assert log_q == pytest.approx(stats.norm.logpdf(z).sum() - np.linalg.slogdet(slopes)[1])
    np.testing.assert_allclose(np.append(*jax.jit(component.to_z)(x, branches)), np.append(z, log_q))


def test_choosing_hyperparameters_leaves_the_gaussian_as_it_was():
    rng = np.random.default_rng(0)
    component, x = correlated(rng, 12), rng.normal(size=(20, 12))
    found = log_densities(conditioned(component, sample_of(x, x**2)).with_tails(-1), x)
    np.testing.assert_allclose(found, component.gaussian.log_density(x))


def test_a_mixture_is_normalised_and_draws_from_its_density():
    rng = np.random.default_rng(0)
    splits = Splits(np.array([0.3, 0]), np.array([2.0, 0]), np.array([0.4, 1]))
    split = Component.of(Gaussian.diagonal(np.zeros(2), np.ones(2)))._replace(splits=splits, log_weight=np.log(0.5))
    first = bent(rng, 2).with_tails(-1)._replace(log_weight=np.log(0.5))
    mixture = Mixture(np.array(2), jax.tree.map(lambda *parts: np.stack(parts), first, split, split))
    axis, spacing = np.linspace(-20, 20, 400, retstep=True)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    masses = np.exp(jax.jit(Mixture.log_density)(mixture, grid)) * spacing**2
    assert masses.sum() == pytest.approx(1, abs=1e-3)
    waves = np.sin(np.asarray(jax.jit(lambda: jax.device_put(mixture).draws(KEY, 10_000)[0])()))
    np.testing.assert_array_less(abs(waves.mean(0) - masses @ np.sin(grid)), 4 * waves.std(0) / 100)


@pytest.mark.parametrize(("d", "outlying"), [(20, 20), (300, 10)], ids=["dense", "low_rank"])
def test_scores_fit_a_gaussian_far_better_than_its_samples_could(d, outlying):
    rng, count = np.random.default_rng(0), 500
    basis = stats.ortho_group.rvs(d, 1, rng)[:outlying]
    truth = Gaussian(rng.normal(size=d), np.full(d, 0.5), basis, np.linspace(-3, 2, outlying))
    z = rng.normal(size=(count, d))
    x, score = truth.mean + truth.scale * truth.mix(z), -truth.mix(z, -1) / truth.scale

    @jax.jit
    def refit(old, key):
        white = sample_of(old.whiten(x), old.mix(old.scale * score))
        return fit_gaussian(old, white, np.ones(d, bool), key, Licence()), None

    fit, _ = jax.lax.scan(refit, Gaussian.diagonal(np.zeros(d), np.ones(d)), jax.random.split(KEY, 6))
    fresh = truth.mean + truth.scale * truth.mix(rng.normal(size=(count, d)))
    by_moments = d * (outlying + 2) / count / 2  # the variance that estimating only the right directions would leave
    assert np.var(truth.log_density(fresh) - fit.log_density(fresh)) < by_moments / 10


def test_a_wall_that_no_score_shows_is_fitted_by_the_moments():
    count, cut = 10_000, stats.truncnorm(3, np.inf)
    x = cut.rvs((count, 1), np.random.default_rng(0))
    fit = jax.jit(fit_gaussian)(
        Gaussian.diagonal(np.zeros(1), np.ones(1)), sample_of(x, -x), np.ones(1, bool), KEY, Licence()
    )
    assert fit.mean == pytest.approx(cut.mean(), abs=7 * cut.std() / count**0.5)  # 4 of noise, and 3 of licence
    assert np.exp(fit.log_volume) == pytest.approx(cut.std(), rel=15 / count**0.5)


@pytest.mark.slow
def test_training_learns_a_funnel():
    rng, d = np.random.default_rng(0), 12

    def log_density(x):
        return -(x[0] ** 2) / 2 - jnp.sum((x[1:] * jnp.exp(-x[0] / 2)) ** 2 + x[0]) / 2

    z = rng.normal(size=(2000, d))
    x = np.column_stack([z[:, 0], z[:, 1:] * np.exp(z[:, :1] / 2)])
    log_p, score = jax.vmap(jax.value_and_grad(log_density))(x)
    sample = sample_of(x[:1000], score[:1000])
    before = conditioned(Component.of(Gaussian.diagonal(np.zeros(d), x.std(0))), sample)
    assert before.flow.selector[0, 0] == 1

    @jax.jit
    def stage(start, state):
        x, log_q = training.probes(start, state, KEY, 256)
        log_p, score = jax.vmap(jax.value_and_grad(log_density))(x)
        return training.advanced(start, state, jax.device_put(sample), sample_of(x, score), log_p - log_q, KEY)

    after = before
    for _ in range(2):
        state = training.begun(after, sample.weight)
        while state.going:
            state = stage(after, state)
        after = jax.jit(training.better)(after, state, sample, np.ones(1000))
    left = [np.var((log_p - log_densities(component.with_tails(-1), x))[1000:]) for component in (before, after)]
    assert left[1] < left[0] / 20


@pytest.mark.parametrize("separable", [True, False])
def test_a_mode_becomes_branches_if_its_coordinates_move_by_themselves(separable):
    first = Gaussian.diagonal(np.zeros(3), np.ones(3))
    mode = Gaussian.diagonal(np.array([10.0, 0, 0]), np.array([1, 1e-6, 1]))

    @jax.jit(compiler_options=HASTY)
    def split(z):
        x, moved = splitting.pairs(Component.of(first), mode, z)
        own, other = (jax.scipy.stats.norm.logpdf(x, each.mean, each.scale) for each in (first, mode))
        apart, together = jnp.logaddexp(own, other - 1).sum(1), jnp.logaddexp(own.sum(1), other.sum(1))
        return splitting.with_splits(Component.of(first), mode, moved, apart if separable else together)

    component, sound = split(np.random.default_rng(0).normal(size=(64, 3)))
    assert sound == separable
    if separable:
        np.testing.assert_allclose(component.splits.share, special.expit([-1, -1, -np.inf]), atol=1e-4)

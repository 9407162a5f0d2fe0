"""Fitting the mixture to samples.

Every update is made in the component's own whitened frame. That keeps thin directions exact, and lets a noisy
update be shrunk towards no change, so that a good Laplace component survives a few poor samples.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxev.tempering.compiled import select
from jaxev.tempering.mixture import ALWAYS_DENSE, LEAST_HEAVY_SHARE, Component, Mixture

MAX_BIRTHS = 4
NEGLIGIBLE_WEIGHT = 1e-6


class Sample(NamedTuple):
    """Weighted points in groups that come from different ladders, and so are independent."""

    y: Array  # (groups, points, dimension)
    weight: Array
    log_target: Array

    def mean(self, values: Array) -> Array:
        return jnp.sum(jnp.where(self.weight > 0, self.weight * values, 0)) / jnp.sum(self.weight)

    def mismatch(self, mixture: Mixture) -> Array:
        """The variance of log(target / mixture): about twice their Kullback-Leibler divergence."""
        ratio = self.log_target - mixture.log_density(self.y)
        return self.mean((ratio - self.mean(ratio)) ** 2)

    def split(self) -> tuple["Sample", "Sample"]:
        """Two groups to fit with, and the rest to judge with."""
        return jax.tree.map(lambda a: a[:2], self), jax.tree.map(lambda a: a[2:], self)


def _agreement(halves: Array) -> Array:
    """The share of an estimate that is signal, from how well its two independent halves agree."""
    return jnp.clip(jnp.sum(halves[0] * halves[1]) / (jnp.sum(halves.mean(0) ** 2) + 1e-30), 0, 1 - 1e-6)


def _refined(component: Component, y: Array, weight: Array) -> Component:
    """One step of expectation-maximisation, from two halves of weighted points."""
    d = y.shape[-1]
    z = component.whiten(y)
    _, slope, heavy = component.radial(jnp.sum(z**2, axis=-1))
    total = weight.sum(1, keepdims=True) + 1e-30
    # Each half is eked out with a few imaginary points that say "no change".
    count = total**2 / (jnp.sum(weight**2, axis=1, keepdims=True) + 1e-30)
    trust = count / (count + 2)
    pull = weight * slope * trust / total

    means = jnp.einsum("hn,hnd->hd", pull, z) / (pull.sum(1, keepdims=True) + 1 - trust)
    shift = _agreement(means) * means.mean(0)
    z -= shift
    moments = jnp.einsum("hni,hnj->hij", pull[..., None] * z, z) + (1 - trust)[..., None] * jnp.eye(d)
    widths = jnp.sqrt(jnp.diagonal(moments, axis1=1, axis2=2))
    correlations = moments / (widths[:, :, None] * widths[:, None, :]) - jnp.eye(d)
    agreement = _agreement(correlations)
    agreement *= component.dense | (agreement > 0.2)
    lower = jnp.linalg.cholesky(jnp.eye(d) + agreement * correlations.mean(0))
    scales = jnp.sqrt(jnp.mean(widths**2, axis=0)) ** _agreement(jnp.log(widths))

    moved = component._replace(
        log_weight=jnp.log(total.sum()),
        mean=component.mean + shift @ component.factor,
        heavy_share=jnp.clip(jnp.sum(weight * heavy) / total.sum(), LEAST_HEAVY_SHARE, 0.9),
    )
    inverse = solve_triangular(lower, jnp.eye(d), lower=True)
    refined = moved.stretched(scales).reshaped(lower.T, inverse.T, jnp.sum(jnp.log(jnp.diagonal(lower))), agreement > 0)
    return select(jnp.isfinite(refined.log_volume), refined, component)


def refine(mixture: Mixture, sample: Sample, steps: Array | int) -> Mixture:
    """Expectation-maximisation on a sample of two groups."""

    def step(_: Array, old: Mixture) -> Mixture:
        total = old.log_density(sample.y)

        def visit(k: Array, component: Component, new: Mixture) -> Mixture:
            return new.put(k, _refined(component, sample.y, sample.weight * jnp.exp(component.log_density(sample.y) - total)))

        return old.fold(visit, old).normalised()

    return jax.lax.fori_loop(0, steps, step, mixture)


def gain(new: Array, old: Array, sample: Sample) -> Array:
    """A cautious estimate of the mean rise from one log density of the sample to another."""
    rise = sample.mean(new - old)
    count = jnp.sum(sample.weight) ** 2 / jnp.sum(sample.weight**2)
    return rise - 2 * jnp.sqrt(sample.mean((new - old - rise) ** 2) / count)


def fit_mixture(mixture: Mixture, sample: Sample, key: Array) -> Mixture:
    """Refine the mixture, then give it new components for as long as held-out points gain from each."""
    fitting, judging = sample.split()

    def attempt(carry: tuple[Mixture, Array, Array]) -> tuple[Mixture, Array, Array]:
        old, turn, _ = carry
        first = turn == 0
        born = old.add(_newborn(old, fitting, jax.random.fold_in(key, turn)))
        new = refine(select(first, old, born), fitting, jnp.where(first, 3, 10))
        mismatch = judging.mismatch(new)
        rise = gain(new.log_density(judging.y), old.log_density(judging.y), judging)
        better = rise > jnp.where(first, -0.05, 0.05 + mismatch / 20)
        kept = select(better, new, old)
        return kept, turn + 1, (better | first) & (mismatch > 0.5) & (turn < MAX_BIRTHS) & (kept.size < kept.capacity // 2)

    return prune(jax.lax.while_loop(lambda carry: carry[2], attempt, (mixture, jnp.array(0), jnp.array(True)))[0], sample)


def _newborn(mixture: Mixture, sample: Sample, key: Array) -> Component:
    """A smaller copy of the local component, at a point that the mixture covers too thinly."""
    ratio = sample.log_target - mixture.log_density(sample.y)
    need = sample.weight * jnp.maximum(ratio - sample.mean(ratio), 0) ** 2
    index = jax.random.choice(key, need.size, p=jnp.nan_to_num(need.ravel()))
    point = sample.y.reshape(need.size, -1)[index]
    parent = mixture.at(mixture.local(point, -1, 0.5).label)
    shrink = jnp.full(point.shape, 0.5 ** (1 / point.size**0.5))
    return parent._replace(mean=point, log_weight=parent.log_weight).stretched(shrink)


def prune(mixture: Mixture, sample: Sample) -> Mixture:
    """Drop components that hold no mass, or whose points the others cover nearly as well."""

    def visit(back: Array, mixture: Mixture) -> Mixture:
        index = size - 1 - back
        component = mixture.at(index)
        share = jnp.exp(component.log_density(sample.y) - mixture.log_density(sample.y))
        mass = sample.mean(share)
        thinning = -jnp.log1p(-jnp.minimum(share, 1 - 1e-6))
        loss = sample.mean(thinning) + jnp.log1p(-jnp.exp(component.log_weight))
        covered = (loss < 0.02) & (sample.mean(share * thinning) < 1.5 * mass)
        spare = (mixture.size > 1) & (covered | (mass < NEGLIGIBLE_WEIGHT))
        return jax.lax.cond(spare, mixture.remove, lambda _: mixture, index)

    size = mixture.size
    return jax.lax.fori_loop(0, jnp.where(size > 1, size, 0), visit, mixture)


def match_scores(component: Component, x: Array, gradient: Array, weight: Array) -> Component:
    """The Gaussian whose covariance is the geometric mean of the points' and the inverse of their gradients'.

    That is exact for a Gaussian target however few the points, and between separate modes it stays near their own
    widths (Seyboldt, Carlson & Carpenter's preconditioner, as in nutpie).
    """
    count, d = x.shape
    component = component._replace(mean=weight @ x)
    root = jnp.sqrt(weight)[:, None]
    z = root * component.whiten(x)
    g = root * component.times(gradient - weight @ gradient, component.factor.T)
    spread, steepness = jnp.sum(z**2, axis=0), jnp.sum(g**2, axis=0)
    # Walls and plateaus show in no gradient, so the points' own spread is an upper limit.
    scales = (spread / jnp.maximum(steepness, 0.5 / spread)) ** 0.25
    scales = jnp.where((spread > 1e-20) & jnp.isfinite(jnp.log(scales)), scales, 1)
    component, z, g = component.stretched(scales), z / scales, g * scales

    def with_correlations() -> Component:
        few = d > count // 2
        ridge = jnp.eye(d) * (1 if few else 1e-6)
        lower = jnp.linalg.cholesky(z.T @ z + ridge)
        values, vectors = jnp.linalg.eigh(lower.T @ (g.T @ g + ridge) @ lower)
        values = jnp.maximum(values, 1 if few else max(1 - (2 * d / count) ** 0.5, 0.03) ** 4)
        factor = (lower @ vectors * values**-0.25).T
        whitener = solve_triangular(lower.T, vectors * values**0.25)
        log_volume = jnp.sum(jnp.log(jnp.diagonal(lower))) - jnp.sum(jnp.log(values)) / 4
        usable = jnp.isfinite(log_volume) & jnp.all(spread > 1e-20)
        return select(usable, component.reshaped(factor, whitener, log_volume), component)

    if d <= ALWAYS_DENSE:
        return with_correlations()
    return jax.lax.cond(component.dense | (jnp.sum((z + g) ** 2) > 0.1 * d), with_correlations, lambda: component)

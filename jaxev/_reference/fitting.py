"""Fitting each component of the mixture to its share of the samples."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._reference.gaussian import Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Component, Mixture, Splits
from jaxev._reference.training import whitened

POINTS_A_DRAW = 2  # successive samples of a chain are not independent
FEWEST_POINTS = 8  # to change a component
NEGLECTED_SHARE = 0.02  # a component that the samples neglect is still drawn from, so that it can prove them wrong


class Pool(NamedTuple):
    """Points in rows. A row that is not in use has a log target of -inf."""

    x: Array
    score: Array
    log_target: Array
    held_out: Array  # whether it comes from a ladder that judges the flows, and does not train them


def refitted(mixture: Mixture, pool: Pool, key: Array) -> Mixture:
    """A step of expectation-maximisation for the weights and the Gaussians, in closed form."""
    share_of = shares(mixture, pool)

    def visit(k: Array | int, new: Mixture) -> Mixture:
        old = mixture.at(k)
        sample, mass = share_of(old)
        fitted = jax.lax.cond(
            sample.size > FEWEST_POINTS, _refitted, lambda old, *_: old, old.with_tails(-1), sample, key
        ).with_tails(1)
        return new.put(k, fitted._replace(log_weight=jnp.log(mass + NEGLECTED_SHARE / mixture.size)))

    new = visit(0, mixture) if mixture.capacity == 1 else jax.lax.fori_loop(0, mixture.size, visit, mixture)
    return new.weighted(new.components.log_weight)


def _refitted(component: Component, sample: Sample, key: Array) -> Component:
    old, flow, mixed = component.gaussian, component.flow, component.second_shares == 0
    new = fit_gaussian(
        old, whitened(component, sample), mixed if flow is None else mixed & (flow.others > 0), key, Licence()
    )
    new = new._replace(scale=jnp.where(mixed & (flow is None or ~flow.selector.any()), new.widened().scale, new.scale))
    if flow is not None:
        units, overlap, weights = old.scale / new.scale, (old.basis @ new.basis.T) ** 2, flow.weights
        flowing = flow.selector.any()  # then the mean is the apex of any funnel, and stays
        weights = weights._replace(
            shear=weights.shear / units,
            shift=weights.shift * units,
            inner_shift=(weights.inner_shift * units).at[0].add(flowing * (new.mean - old.mean) / new.scale),
            log_stretch=weights.log_stretch @ overlap,
        )
        new, flow = (
            new._replace(mean=jnp.where(flowing, old.mean, new.mean)),
            flow._replace(loading=flow.loading * units, weights=weights),
        )
    if component.splits is None:
        return component._replace(gaussian=new, flow=flow)

    second = jax.nn.sigmoid(jax.vmap(component.branch_log_odds)(sample.x))

    def branch(share: Array, mean: Array, scale: Array) -> tuple[Array, Array, Array]:
        """Its points are eked out with a few imaginary ones that say "no change"."""
        weight, z = sample.size * sample.weight[:, None] * share, jnp.where(share > 0, (sample.x - mean) / scale, 0)
        count = weight.sum(0) + 2
        shift = jnp.sum(weight * z, axis=0) / count
        return count, mean + scale * shift, scale * jnp.sqrt((jnp.sum(weight * (z - shift) ** 2, axis=0) + 2) / count)

    (count, mean, scale), (other, *moments) = branch(1 - second, *old[:2]), branch(second, *component.splits[1:])
    new = new._replace(mean=jnp.where(mixed, new.mean, mean), scale=jnp.where(mixed, new.scale, scale))
    return Component(component.log_weight, new, Splits(jnp.where(mixed, 0, other / (count + other)), *moments), flow)


def shares(mixture: Mixture, pool: Pool) -> Callable[[Component], tuple[Sample, Array]]:
    """From a component to the sample of its share of the target, and that share's mass."""
    used = jnp.isfinite(pool.log_target)
    if mixture.capacity == 1:
        return lambda _: (Sample(pool.x, pool.score, used / used.sum(), used.sum() / POINTS_A_DRAW), jnp.ones(()))
    log_q, own_score = mixture.score(pool.x)

    def share_of(component: Component) -> tuple[Sample, Array]:
        own, score = jax.vmap(jax.value_and_grad(component.log_density))(pool.x)
        weight = jnp.where(used, jnp.nan_to_num(jnp.exp(own - log_q)), 0) + 1e-30 * used
        score = pool.score + jnp.nan_to_num(score - own_score, posinf=0, neginf=0)
        return Sample(pool.x, score, weight / weight.sum(), weight.sum() / POINTS_A_DRAW), weight.sum() / used.sum()

    return share_of

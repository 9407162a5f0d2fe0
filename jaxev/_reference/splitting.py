"""Finding the coordinates that each have two peaks, side by side or one inside the other."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Component, Splits

STEPS = 24  # of expectation-maximisation
LEAST_GAIN = 0.15  # in mean log density; the most skewed of the usual single peaks gain about half that
MOST_OVERLAP = 0.03  # the chance of taking a point for the other branch's, above which chains could hardly move
LEAST_POINTS = 4  # different ones, in each branch


def split_component(x: Array) -> Component:
    """Independent coordinates that fit these equally weighted points, each with one branch or two."""
    x, spread = jnp.sort(x, axis=0), x.std(0)
    # A spike shows as a run of points that lie unusually close together.
    run, ranks = len(x) // 8, jnp.arange(len(x))[:, None]
    first = jnp.argmin(x[run:] - x[:-run], axis=0)

    def fit(second: Array) -> Array:
        def step(shares: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
            counts = shares.sum(1) + 1e-9
            means = jnp.sum(shares * x, axis=1) / counts
            scales = jnp.sqrt(jnp.sum(shares * (x - means[:, None]) ** 2, axis=1) / counts) + 1e-12 * spread
            logs = jnp.log(counts / len(x) / scales)[:, None] - ((x - means[:, None]) / scales[:, None]) ** 2 / 2
            total = jnp.logaddexp(*logs)
            return jnp.exp(logs - total), (counts / len(x), means, scales, total.mean(0))

        shares, fits = jax.lax.scan(step, jnp.stack([~second, second]) * 1.0, length=STEPS)
        share, means, scales, log_density = (a[-1] for a in fits)
        distinct = jnp.sum(shares[:, 1:] * (x[1:] > x[:-1]), axis=1)  # resampling leaves copies, which are no spike
        sound = (shares.min(0).mean(0) < MOST_OVERLAP) & (distinct.min(0) >= LEAST_POINTS)
        return jnp.stack([jnp.where(sound, log_density + jnp.log(spread) + 0.5, 0), share[1], *means, *scales])

    beside, inside = jax.vmap(fit)(jnp.stack([x > x.mean(0), (ranks < first) | (ranks > first + run)]))
    gain, share, mean, second_mean, scale, second_scale = jnp.where(inside[0] > beside[0], inside, beside)
    split = Component(jnp.zeros(()), Gaussian.diagonal(mean, scale), Splits(share, second_mean, second_scale), None)
    return with_splits(split, gain > LEAST_GAIN, x)


def with_splits(component: Component, kept: Array, x: Array) -> Component:
    """Every other coordinate gets one branch, with the moments of x."""
    assert component.splits is not None
    (mean, scale, *_), splits = component.gaussian, component.splits
    gaussian = Gaussian.diagonal(jnp.where(kept, mean, x.mean(0)), jnp.where(kept, scale, x.std(0)))
    splits = splits._replace(share=jnp.where(kept, splits.share, 0))
    return Component.of(gaussian._replace(basis=gaussian.basis * ~kept))._replace(splits=splits)


def flipped(component: Component, x: Array, coordinate: Array) -> Array:
    """The point, with one coordinate moved to the same place in its other branch."""
    branches = component.branch_log_odds(x) > 0
    return component.to_x(component.to_z(x, branches)[0], branches ^ (jnp.arange(len(x)) == coordinate))[0]

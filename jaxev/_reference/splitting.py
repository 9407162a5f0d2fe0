"""Covering a new mode by giving second branches to some coordinates of a component."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Component, Splits

APART = 3.0  # widths between two branches, or the ratio of their widths
MOST_SCATTER = 0.7  # of the log ratio between two branches, over the other coordinates
FEWEST_PAIRS = 4  # to measure that


def differing(component: Component, mode: Gaussian) -> Array:
    """The coordinates in which the mode lies on neither of the component's branches."""
    assert component.splits is not None

    def apart(mean: Array, scale: Array) -> Array:
        far = abs(mode.mean - mean) > APART * jnp.maximum(scale, mode.scale)
        return far | (abs(jnp.log(mode.scale / scale)) > np.log(APART))

    return apart(*component.gaussian[:2]) & (apart(*component.splits[1:]) | (component.splits.share == 0))


def pairs(component: Component, mode: Gaussian, z: Array) -> tuple[Array, Array]:
    """Draws from the first branches, and then each with one coordinate moved to the mode; and flags for that one."""
    new, (mean, scale, *_) = differing(component, mode), component.gaussian
    moved = jnp.argsort(~new)[np.arange(len(z)) % jnp.maximum(new.sum(), 1), None] == np.arange(len(mean))
    y = component.gaussian.mix(z)
    return jnp.concatenate([mean + scale * y, jnp.where(moved, mode.mean + mode.scale * y, mean + scale * y)]), moved


def with_splits(component: Component, mode: Gaussian, moved: Array, log_target: Array) -> tuple[Component, Array]:
    """From the density at the `pairs`: the component with those branches, and whether each moves by itself."""
    assert component.splits is not None
    new, (before, after) = moved.any(0), log_target.reshape(2, -1, 1)
    rise = jnp.nan_to_num(after - before + jnp.log(mode.scale / component.gaussian.scale), nan=-jnp.inf).clip(-1e6, 1e6)
    log_odds = jnp.where(new, rise.mean(0, where=moved), -jnp.inf)
    steady = (abs(rise - log_odds).mean(0, where=moved) < MOST_SCATTER) & (moved.sum(0) >= FEWEST_PAIRS)
    # A branch with no mass is a place between two modes, which only a joint move reaches.
    sound = steady & (log_odds > -10) & (component.splits.share == 0)
    share = jax.nn.sigmoid(log_odds.clip(-7, 7))
    splits = Splits(
        *(jnp.where(new, *both) for both in zip((share, mode.mean, mode.scale), component.splits, strict=True))
    )
    log_weight = component.log_weight + jax.nn.softplus(log_odds).sum()
    split = component._replace(
        log_weight=log_weight, gaussian=component.gaussian.given(splits.share > 0), splits=splits
    )
    return split, jnp.all(sound, where=new)

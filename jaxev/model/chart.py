"""Coordinates for parameters that lie between two bounds.

A logit map bends a narrow, correlated posterior into a banana. This map is straight in the bulk and saturates
within 1 / sharpness of either bound; as the sharpness falls to zero it becomes the logit.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

MAX_SHARPNESS = 1e6


class Chart(NamedTuple):
    """One entry for each coordinate. Coordinates without two bounds ignore theirs."""

    sharpness: Any
    turn: Any  # how far round its circle a periodic parameter's seam has been moved, from 0 to 1

    @staticmethod
    def neutral(dimension: int) -> "Chart":
        return Chart(np.ones(dimension), np.zeros(dimension))


class Edges(NamedTuple):
    """Which coordinates have two bounds, and which of those are periodic."""

    bounded: Any
    periodic: Any


def gap_to_bound(x: Array, sharpness: Array) -> tuple[Array, Array]:
    """The distance to the nearer bound, which is the lower where x < 0, as a share of the range; and log |slope|."""
    inward = jnp.where(x < 0, x, -x)
    near, far = inward + sharpness / 2, inward - sharpness / 2
    above = jnp.where(near > 0, near, 0)
    soft_near = above + jnp.log1p(jnp.exp(near - 2 * above))
    soft_far = jnp.log1p(jnp.exp(far))
    log_slope = jnp.log(-jnp.expm1(-sharpness) / sharpness) + near - soft_near - soft_far
    return (soft_near - soft_far) / sharpness, log_slope


def from_gap(gap: Array, lower: Array, sharpness: Array) -> Array:
    """The inverse of `gap_to_bound`; `lower` says which bound the gap is measured from."""
    scaled = jnp.maximum(gap, jnp.finfo(gap.dtype).tiny) * sharpness
    inward = scaled + jnp.log(-jnp.expm1(-scaled)) - sharpness / 2 - jnp.log1p(-jnp.exp(scaled - sharpness))
    return jnp.where(lower, inward, -inward)


def turn_seam(gap: Array, lower: Array, turn: Array) -> tuple[Array, Array]:
    """The same point, seen from a seam that lies `turn` further back round the circle."""
    share = (jnp.where(lower, gap, 1 - gap) + turn) % 1
    return jnp.where(turn == 0, gap, jnp.minimum(share, 1 - share)), jnp.where(turn == 0, lower, share < 0.5)


def rechart(x: Array, edges: Edges, old: Chart, new: Chart) -> Array:
    """The coordinates that the points `x` of one chart have in another."""
    gap, lower = turn_seam(gap_to_bound(x, old.sharpness)[0], x < 0, old.turn - new.turn)
    return jnp.where(edges.bounded, from_gap(gap, lower, new.sharpness), x)


def fit_chart(x: Array, edges: Edges, old: Chart) -> Chart:
    """The chart that is straight wherever the samples `x` lie, with every seam opposite them."""
    gap, lower = gap_to_bound(x, old.sharpness)[0], x < 0
    angle = 2 * jnp.pi * jnp.where(lower, gap, -gap)
    sine, cosine = jnp.sin(angle).mean(0), jnp.cos(angle).mean(0)
    turn = jnp.where(edges.periodic & (sine**2 + cosine**2 > 0.03), jnp.arctan2(-sine, -cosine) / (2 * jnp.pi), 0)
    gap, lower = turn_seam(gap, lower, -turn)
    spread = jnp.maximum(jnp.std(jnp.where(lower, gap, 1 - gap), axis=0), 1 / MAX_SHARPNESS)
    clearance = gap.min(axis=0)
    # Samples that touch a bound need a soft one; those that stay clear of it gain from a hard one.
    width = jnp.where(clearance < spread / 10, spread, jnp.clip(clearance / 8, spread / 10, spread))
    sharpness = jnp.clip(1 / width - 3, 1, MAX_SHARPNESS if x.dtype == jnp.float64 else 100)
    return Chart(jnp.where(edges.bounded, sharpness, 1), (old.turn + turn) % 1)

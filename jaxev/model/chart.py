"""Coordinates for parameters that lie between two bounds.

A logit map bends a narrow, correlated posterior into a banana. This map is straight in the bulk and saturates
within 1 / sharpness of either bound; as the sharpness falls to zero it becomes the logit. The functions serve NumPy
and JAX arrays alike.
"""

from typing import Any, NamedTuple

import numpy as np

Array = Any  # of NumPy or of JAX

MAX_SHARPNESS = 1e6


class Chart(NamedTuple):
    """One entry for each coordinate. Coordinates without two bounds ignore theirs."""

    sharpness: Array
    turn: Array  # how far round its circle a periodic parameter's seam has been moved, from 0 to 1

    @staticmethod
    def neutral(dimension: int) -> "Chart":
        return Chart(np.ones(dimension), np.zeros(dimension))


def gap_to_bound(x: Array, sharpness: Array) -> tuple[Array, Array]:
    """The distance to the nearer bound, which is the lower where x < 0, as a share of the range; and log |slope|."""
    xp = x.__array_namespace__()
    inward = xp.where(x < 0, x, -x)
    near, far = inward + sharpness / 2, inward - sharpness / 2
    above = xp.where(near > 0, near, 0)
    soft_near = above + xp.log1p(xp.exp(near - 2 * above))
    soft_far = xp.log1p(xp.exp(far))
    log_slope = xp.log(-xp.expm1(-sharpness) / sharpness) + near - soft_near - soft_far
    return (soft_near - soft_far) / sharpness, log_slope


def from_gap(gap: Array, lower: Array, sharpness: Array) -> Array:
    """The inverse of `gap_to_bound`; `lower` says which bound the gap is measured from."""
    xp = gap.__array_namespace__()
    scaled = xp.maximum(gap, xp.finfo(gap.dtype).tiny) * sharpness
    inward = scaled + xp.log(-xp.expm1(-scaled)) - sharpness / 2 - xp.log1p(-xp.exp(scaled - sharpness))
    return xp.where(lower, inward, -inward)


def turn_seam(gap: Array, lower: Array, turn: Array) -> tuple[Array, Array]:
    """The same point, seen from a seam that lies `turn` further back round the circle."""
    xp = gap.__array_namespace__()
    share = (xp.where(lower, gap, 1 - gap) + turn) % 1
    return xp.where(turn == 0, gap, xp.minimum(share, 1 - share)), xp.where(turn == 0, lower, share < 0.5)


def rechart(x: np.ndarray, bounded: np.ndarray, old: Chart, new: Chart) -> np.ndarray:
    """The coordinates that the points `x` of one chart have in another."""
    gap, lower = turn_seam(gap_to_bound(x, old.sharpness)[0], x < 0, old.turn - new.turn)
    return np.where(bounded, from_gap(gap, lower, new.sharpness), x)


def fit_chart(x: np.ndarray, bounded: np.ndarray, periodic: np.ndarray, old: Chart) -> Chart:
    """The chart that is straight wherever the samples `x` lie, with every seam opposite them."""
    gap, lower = gap_to_bound(x, old.sharpness)[0], x < 0
    resultant = np.mean(np.exp(2j * np.pi * np.where(lower, gap, -gap)), axis=0)
    turn = np.where(periodic, np.angle(-resultant) / (2 * np.pi), 0)
    gap, lower = turn_seam(gap, lower, -turn)
    spread = np.maximum(np.std(np.where(lower, gap, 1 - gap), axis=0), 1 / MAX_SHARPNESS)
    clearance = gap.min(axis=0)
    # Samples that touch a bound need a soft one; those that stay clear of it gain from a hard one.
    width = np.where(clearance < spread / 10, spread, np.clip(clearance / 8, spread / 10, spread))
    return Chart(np.where(bounded, np.clip(1 / width - 3, 1, MAX_SHARPNESS), 1), (old.turn + turn) % 1)

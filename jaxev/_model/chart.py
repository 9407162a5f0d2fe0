"""Coordinates for parameters that lie between two bounds.

A logit map bends a narrow, correlated posterior into a banana. This map is straight in the bulk and saturates
within 1 / sharpness of either bound; as the sharpness falls to zero it becomes the logit.
"""

from typing import Any, NamedTuple

import numpy as np

from jaxev._arrays import Array, branch, epsilon, xp

MAX_SHARPNESS = 1e6
LEANING_SHARE = 0.015


class Chart(NamedTuple):
    """One entry for each coordinate, which ignores those that do not apply to it."""

    sharpness: Any  # None for the logit itself, which is cheaper
    turn: Any  # how far round its circle a periodic parameter's seam has been moved, from 0 to 1
    standardised: Any  # 1 to measure a parameter from its prior's location, in units of its scale; else 0

    @staticmethod
    def neutral(dimension: int) -> Chart:
        return Chart(np.ones(dimension), np.zeros(dimension), np.zeros(dimension))


class Edges(NamedTuple):
    """For each coordinate: whether it has two bounds, is periodic, or has a prior set by others; and its place."""

    bounded: Any
    periodic: Any
    hierarchical: Any
    rows: Any  # (3, dimension): its row in its site's array, the number of rows there, and the coordinates in a row


def gap_to_bound(x: Array, sharpness: Array) -> tuple[Array, Array]:
    """The distance to the nearer bound, which is the lower where x < 0, as a share of the range; and log |slope|."""
    inward = xp.where(x < 0, x, -x)
    if sharpness is None:
        odds = xp.exp(inward)
        return odds / (1 + odds), inward - 2 * xp.log(1 + odds)
    near, far = inward + sharpness / 2, inward - sharpness / 2
    # The gap is softplus(near) - softplus(far), arranged to need few logarithms, which are the sweep's main cost.
    above, wall = xp.where(near > 0, near, 0), -xp.expm1(-sharpness)
    small, tail = xp.exp(near - 2 * above), xp.exp(far)
    gap = above + xp.log1p((small - tail) / (1 + tail))
    return gap / sharpness, xp.log(wall / sharpness) + near - above - xp.log((1 + small) * (1 + tail))


def from_gap(gap: Array, lower: Array, sharpness: Array) -> Array:
    """The inverse of `gap_to_bound`; `lower` says which bound the gap is measured from."""
    gap = xp.maximum(gap, xp.finfo(gap.dtype).tiny)
    if sharpness is None:
        return xp.where(lower, 1, -1) * xp.log(gap / (1 - gap))
    scaled = gap * sharpness
    inward = scaled + xp.log(-xp.expm1(-scaled)) - sharpness / 2 - xp.log1p(-xp.exp(scaled - sharpness))
    return xp.where(lower, inward, -inward)


def turn_seam(gap: Array, lower: Array, turn: Array) -> tuple[Array, Array]:
    """The same point, seen from a seam that lies `turn` further back round the circle."""
    share = xp.where(lower, gap, 1 - gap) + turn
    share -= xp.floor(share)
    return xp.where(turn == 0, gap, xp.minimum(share, 1 - share)), xp.where(turn == 0, lower, share < 0.5)


def rechart(x: Array, edges: Edges, old: Chart, new: Chart) -> Array:
    """The coordinates that the points `x` of one chart have in another."""
    gap, lower = turn_seam(gap_to_bound(x, old.sharpness)[0], x < 0, old.turn - new.turn)
    return xp.where(edges.bounded, from_gap(gap, lower, new.sharpness), x)


def fit_chart(x: Array, edges: Edges, old: Chart, leaning: float = 0.1) -> Chart:
    """The chart that is straight wherever the samples `x` lie, with every seam opposite them.

    Samples lean on a bound if a few lie within `leaning` times their spread of it.
    """
    gap, lower = gap_to_bound(x, old.sharpness)[0], x < 0
    turn = branch(edges.periodic.any(), lambda: edges.periodic * _antipode(gap, lower), lambda: 0 * old.turn)
    gap, lower = turn_seam(gap, lower, -turn)
    spread = xp.maximum(xp.std(xp.where(lower, gap, 1 - gap), axis=0), 1 / MAX_SHARPNESS)
    clearance = gap.min(axis=0)
    # Samples that lean on a bound need a soft one. For a few strays it would only bend the tail, where few chains go.
    width = xp.where(
        xp.mean(gap < leaning * spread, axis=0) > LEANING_SHARE, spread, xp.clip(clearance / 8, spread / 10, spread)
    )
    sharpness = xp.clip(1 / width - 3, 1, min(MAX_SHARPNESS, 1e-5 / epsilon()))
    return Chart(xp.where(edges.bounded, sharpness, 1), (old.turn + turn) % 1, old.standardised)


def _antipode(gap: Array, lower: Array) -> Array:
    """The point of the circle opposite the samples; zero if they are spread all round it."""
    angle = 2 * xp.pi * xp.where(lower, gap, -gap)
    sine, cosine = xp.sin(angle).mean(0), xp.cos(angle).mean(0)
    return xp.where(sine**2 + cosine**2 > 0.03, xp.arctan2(-sine, -cosine) / (2 * xp.pi), 0)

"""Nodes for the integral of a Gaussian times any scalar prior, one column for each coordinate.

This is the trapezoid rule after two changes of variable. The first sends the bounds to infinity, which tames a density
that is infinite there; the second, a sinh, reaches thousands of widths into heavy tails. The grid finds its own centre
and width, so the Gaussian may be far narrower than the prior, or far wider.
"""

import math
from typing import NamedTuple

import numpy as np

from jaxev._arrays import Array, epsilon, xp

NODES, REACH = 127, 9.0


def _places() -> np.ndarray:
    """The nodes, in widths from the centre. A new array each time, since JAX may keep the precision it gave one."""
    return np.sinh(np.linspace(-REACH, REACH, NODES))[:, None]


class Grid(NamedTuple):
    centre: Array
    width: Array

    def nodes(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Each node's offset from the centre, and its log weight."""
        offset, log_slope, depth = self._map(self.width * _places(), low, high)
        spacing = self.width * (np.hypot(1, _places()) * 2 * REACH / (NODES - 1))
        return offset, xp.where(depth < 1, log_slope + xp.log(spacing), -xp.inf)

    def refit(self, shares: Array, low: Array, high: Array) -> tuple[Grid, Array]:
        """The grid that suits an integrand with these shares at the nodes, and how far it is from this one."""
        mean = (shares * _places()).sum(0)
        # Unlike the variance, this measure of width is not led by heavy tails.
        spread = xp.maximum((shares * xp.sqrt(abs(_places() - mean))).sum(0) ** 2, 0.1)
        offset, log_slope, _ = self._map(self.width * mean, low, high)
        centre = self.centre + offset
        usable = (low < centre) & (centre < high)
        width = self.width * spread * xp.exp(log_slope)
        grid = Grid(xp.where(usable, centre, self.centre), xp.where(usable, width, self.width))
        return grid, xp.maximum(abs(xp.log(spread)), abs(mean) / 2)

    def error(self, shares: Array, low: Array, high: Array) -> Array:
        """The relative error: what half the nodes would change, and the share as near a bound as rounding allows."""
        depth = self._map(self.width * _places(), low, high)[2]
        return abs(2 * shares[::2].sum(0) - 1) / 3 + (shares * (depth > 0.6)).sum(0)

    def _map(self, straight: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
        """A logistic map with slope 1 at the centre: its value, its log slope, and how saturated it is, up to 1."""
        limit = -math.log(epsilon())
        below, above = (1 / xp.minimum(gap, self.width / epsilon()) for gap in (self.centre - low, high - self.centre))
        rate = below + above
        exponent = xp.clip(rate * straight, -limit, limit)
        damper = below / rate + above / rate * xp.exp(exponent)
        return xp.expm1(exponent) / (rate * damper), exponent - 2 * xp.log(damper), abs(exponent) / limit

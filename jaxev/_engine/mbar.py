"""Thermodynamic integration by reweighting, in constant memory.

The samples of all rungs give the integrand at any β, and its integral is the difference of MBAR's free energies
(Shirts & Chodera 2008). MBAR's equations are summed as the samples come, linearised about a guess, with one right-hand
side for each ladder: their scatter is the error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

REACH = 1024.0  # of a bisection, about the median
ZERO = -1e20  # a log weight below this comes from a zero likelihood


class Sums(NamedTuple):
    """The difference of two is the sums over the sweeps between them."""

    sweeps: Array
    curvature: Array  # (rungs, rungs)
    residual: Array  # (ladders, rungs)
    log_like: Array  # (2, ladders): at β = 1, the first two powers about a typical value
    rejections: Array  # (2, rungs - 1): of swaps with the rung above, and the swaps counted
    integrand: Array  # (2, rungs): the log weights where L is not zero, and their number
    stones: Array  # (rungs - 1): the importance weights from each rung to the next, over their guessed mean

    @staticmethod
    def empty(rungs: int, ladders: int) -> Sums:
        shapes = (), (rungs, rungs), (ladders, rungs), (2, ladders), (2, rungs - 1), (2, rungs), (rungs - 1,)
        return Sums(*map(jnp.zeros, shapes))

    @property
    def rejection_rates(self) -> Array:
        return self.rejections[0] / jnp.maximum(self.rejections[1], 1)


def summed(betas: Array, log_z: Array, rungs: Array, log_weights: Array, log_like: Array) -> Sums:
    """Of a block, whose log weights are shaped (sweeps, rungs, ladders). `log_z` is the guess at each rung."""
    sweeps, room, ladders = log_weights.shape

    def add(rung: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        shares = jax.nn.softmax(jnp.where(betas == 0, 0, betas * log_weights[:, rung, :, None]) - log_z)
        curvature = jnp.diag(shares.sum((0, 1))) - jnp.einsum("tlj,tlk->jk", shares, shares)
        return carry[0] + curvature, carry[1] + shares.sum(0) - sweeps * (np.arange(room) == rung)

    curvature, residual = jax.lax.fori_loop(0, rungs, add, (jnp.zeros((room, room)), jnp.zeros((ladders, room))))
    alive = (log_weights > ZERO) & (np.arange(room)[:, None] < rungs)
    counted = alive[:, :-1] & alive[:, 1:]  # no spacing would help a zero likelihood
    rejected = -jnp.expm1(jnp.minimum(jnp.diff(betas)[:, None] * -jnp.diff(log_weights, axis=1), 0))
    stones = jnp.exp(jnp.diff(betas)[:, None] * log_weights[:, :-1] - jnp.diff(log_z)[:, None]).sum((0, 2))
    return Sums(
        jnp.array(sweeps, float),
        curvature,
        residual,
        jnp.stack([log_like, log_like**2]).sum(1),
        jnp.stack([jnp.where(counted, rejected, 0), counted]).sum((1, 3)),
        jnp.stack([jnp.where(alive, log_weights, 0), alive]).sum((1, 3)),
        jnp.where(np.arange(1, room) < rungs, stones, 0),
    )


def corrections(sums: Sums) -> Array:
    """Each ladder's estimate of log Z at every rung, less the guess."""
    ladders, rungs = sums.residual.shape
    ridge = 1e-9 * jnp.eye(rungs - 1)  # for rungs that are not in use, or do not overlap
    return jnp.pad(ladders * sums.residual[:, 1:] @ jnp.linalg.inv(sums.curvature[1:, 1:] + ridge), ((0, 0), (1, 0)))


def recentred(sums: Sums, change: Array) -> Sums:
    """The sums about a guess that is higher by `change`."""
    residual = sums.residual - sums.curvature @ change / len(sums.residual)
    return sums._replace(residual=residual, stones=sums.stones * jnp.exp(-jnp.diff(change)))


def textbook_estimates(sums: Sums, betas: Array, log_z: Array, rungs: Array) -> tuple[Array, Array, Array]:
    """The integrand at each rung; and log Z by the trapezoid rule, and by stepping stones (Xie et al. 2011)."""
    draws, (total, alive), used = sums.sweeps * len(sums.residual), sums.integrand, np.arange(1, len(betas)) < rungs
    integrand = total / alive
    trapezoid = jnp.log(alive[0] / draws) + jnp.sum(jnp.diff(betas) * (integrand[1:] + integrand[:-1]) / 2, where=used)
    return integrand, trapezoid, log_z[rungs - 1] + jnp.sum(jnp.log(sums.stones / draws), where=used)


def bridged(lower: Array, upper: Array, gap: Array | float = 1) -> Array:
    """The rise in log Z over a gap in β, from the log weights on either side (Bennett 1976), by bisection."""
    lower, upper = gap * jnp.fmax(lower, ZERO), gap * upper

    def halve(index: Array, rise: Array) -> Array:
        excess = jax.nn.sigmoid(lower - rise).mean() - jax.nn.sigmoid(rise - upper).mean()
        return rise + jnp.sign(excess) * 0.5**index * REACH

    return jax.lax.fori_loop(1, 20, halve, jnp.sort(upper.ravel())[upper.size // 2])

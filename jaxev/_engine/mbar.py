"""Thermodynamic integration by reweighting, in constant memory.

The samples of all rungs give the integrand at any β, and its integral is the difference of MBAR's free energies
(Shirts & Chodera 2008). MBAR's equations are summed as the samples come, linearised about a guess, with one right-hand
side for each ladder: their scatter is the error.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Sums(NamedTuple):
    """The difference of two is the sums over the sweeps between them."""

    sweeps: Array
    curvature: Array  # (rungs, rungs)
    residual: Array  # (ladders, rungs)
    log_like: Array  # (2, ladders): at β = 1, the first two powers about a typical value
    rejections: Array  # (2, rungs - 1): of swaps with the rung above, and the swaps counted

    @staticmethod
    def empty(rungs: int, ladders: int) -> "Sums":
        return Sums(*map(jnp.zeros, [(), (rungs, rungs), (ladders, rungs), (2, ladders), (2, rungs - 1)]))

    @property
    def rejection_rates(self) -> Array:
        return self.rejections[0] / jnp.maximum(self.rejections[1], 1)


def with_rung(sums: Sums, betas: Array, log_z: Array, rung: Array, log_weight: Array) -> Sums:
    """Add one point of each ladder, from this rung. `log_z` is the guess."""
    shares = jax.nn.softmax(jnp.where(betas == 0, 0, betas * log_weight[:, None]) - log_z)
    return sums._replace(
        curvature=sums.curvature + jnp.diag(shares.sum(0)) - shares.T @ shares,
        residual=sums.residual + shares - (jnp.arange(len(betas)) == rung),
    )


def corrections(sums: Sums) -> Array:
    """Each ladder's estimate of log Z at every rung, less the guess."""
    ladders, rungs = sums.residual.shape
    ridge = 1e-9 * jnp.eye(rungs - 1)  # for rungs that are not in use, or do not overlap
    return jnp.pad(ladders * sums.residual[:, 1:] @ jnp.linalg.inv(sums.curvature[1:, 1:] + ridge), ((0, 0), (1, 0)))


def recentred(sums: Sums, change: Array) -> Sums:
    """The sums about a guess that is higher by `change`."""
    return sums._replace(residual=sums.residual - sums.curvature @ change / len(sums.residual))


def bridged(lower: Array, upper: Array, gap: Array | float = 1) -> Array:
    """The rise in log Z over a gap in β, from the log weights on either side (Meng & Wong's geometric bridge)."""
    rise = jax.nn.logsumexp(gap * lower / 2, b=1 / lower.size) - jax.nn.logsumexp(-gap * upper / 2, b=1 / upper.size)
    return jnp.where(jnp.isfinite(rise), rise, gap * upper.mean())

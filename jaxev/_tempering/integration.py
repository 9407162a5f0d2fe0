"""Thermodynamic integration by reweighting, in constant memory.

The samples of all rungs give the integrand at any β, and its integral is the difference of MBAR's free energies
(Shirts & Chodera 2008). Each block adds MBAR's equations to a running sum, linearised about the estimate so far, with
one right-hand side for each ladder: their scatter is the error.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxev._arrays import Array, finite, log_sum_exp, softmax, xp


class Tally(NamedTuple):
    """Sums over the sweeps of a round. The difference of two tallies is the tally of the sweeps between them."""

    sweeps: Any
    curvature: Any  # (rungs, rungs)
    balance: Any  # (ladders, rungs)
    log_like: Any  # (2, ladders): at β = 1, the first two powers about the anchor
    alive: Any  # (rungs + 1): draws with L > 0
    integrand: Any  # (rungs + 1): the sum of their ratios
    stones: Any  # (rungs): the stepping-stone weights

    @staticmethod
    def empty(rungs: int, ladders: int) -> Tally:
        shapes = (), (rungs, rungs), (ladders, rungs), (2, ladders), (rungs + 1,), (rungs + 1,), (rungs,)
        return Tally(*(np.zeros(shape) for shape in shapes))


class Anchor(NamedTuple):
    """Rough values, fixed for a round, that the sums are taken about, so that a huge offset costs no digits."""

    log_z: Any  # (rungs + 1)
    log_like: Any


class Estimate(NamedTuple):
    """One value from each ladder; their mean is the estimate."""

    log_z: Array
    mean_log_like: Array
    var_log_like: Array


def folded(values: Array, count: int) -> Array:
    """Fewer independent values, with the same mean."""
    return values.reshape(count, -1).mean(1)


def _tempered(betas: Array, ratio: Array) -> Array:
    return xp.where(betas == 0, 0, betas * ratio)


def anchor(betas: Array, ratio: Array, log_like: Array) -> Anchor:
    """Geometric bridges between neighbouring rungs, from ratios shaped (sweeps, rungs + 1, ladders)."""
    half = xp.diff(betas)[:, None] / 2
    rises = log_sum_exp(half * ratio[:, :-1], axis=(0, 2)) - log_sum_exp(-half * ratio[:, 1:], axis=(0, 2))
    rises = finite(rises, 2 * half[:, 0] * ratio[:, 1:].mean(axis=(0, 2)))
    return Anchor(xp.pad(xp.cumsum(rises), (1, 0)), log_like.mean())


def _corrections(tally: Tally) -> Array:
    """Each ladder's estimate of log Z at every rung above the first, less the anchor."""
    ladders, rungs = tally.balance.shape
    ridge = 1e-9 * xp.eye(rungs)  # for rungs that do not overlap
    return ladders * tally.balance @ xp.linalg.inv(tally.curvature + ridge)


def rung_log_z(tally: Tally, anchor: Anchor) -> Array:
    return anchor.log_z + xp.pad(xp.clip(_corrections(tally).mean(0), -2, 2), (1, 0))


def add(tally: Tally, anchor: Anchor, betas: Array, ratio: Array, log_like: Array) -> Tally:
    """Add a block: ratios shaped (sweeps, rungs + 1, ladders), and log L at β = 1 shaped (sweeps, ladders)."""
    sweeps, levels, ladders = ratio.shape
    log_z = rung_log_z(tally, anchor)
    shares = softmax(_tempered(betas[:, None], ratio.reshape(1, -1)) - log_z[:, None])[1:]
    curvature = xp.diag(shares.sum(1)) - shares @ shares.T
    surplus = shares.reshape(levels - 1, -1, ladders).sum(1).T - sweeps
    excess, alive = log_like - anchor.log_like, ratio > xp.median(ratio[0, -1]) - 1e20
    stones = xp.exp(xp.diff(betas)[:, None] * ratio[:, :-1] - xp.diff(anchor.log_z)[:, None])
    block = Tally(
        sweeps,
        curvature,
        surplus + curvature @ (log_z - anchor.log_z)[1:] / ladders,
        xp.stack([excess.sum(0), xp.sum(excess**2, axis=0)]),
        alive.sum(axis=(0, 2)),
        xp.where(alive, ratio, 0).sum(axis=(0, 2)),
        stones.sum(axis=(0, 2)),
    )
    return jax.tree.map(xp.add, tally, block)


def estimate(tally: Tally, anchor: Anchor) -> Estimate:
    first, second = tally.log_like / tally.sweeps
    variance = second - 2 * first * first.mean() + first.mean() ** 2
    return Estimate(anchor.log_z[-1] + _corrections(tally)[:, -1], anchor.log_like + first, variance)


def log_weights(betas: Array, log_z: Array, ratio: Array) -> Array:
    """The log weight that takes a point, drawn from the rungs at `betas` together, to β = 1."""
    return ratio - log_sum_exp(betas * ratio[..., None] - log_z, axis=-1)


def textbook_estimates(tally: Tally, anchor: Anchor, betas: np.ndarray) -> tuple[np.ndarray, float, float]:
    """The integrand at each rung, and log Z by the trapezoid rule and by stepping stones, from NumPy sums."""
    draws = tally.sweeps * len(tally.balance)
    with np.errstate(all="ignore"):
        integrand = tally.integrand / tally.alive
        trapezoid = np.log(tally.alive[0] / draws) + np.trapezoid(integrand, betas)
        return integrand, float(trapezoid), float(anchor.log_z[-1] + np.sum(np.log(tally.stones / draws)))

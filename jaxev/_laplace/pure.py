"""The Gaussian evidence as a pure JAX function, for jit, vmap and grad.

Every loop runs on frozen data. The derivative then comes from one more evaluation of the integral, at a peak that moves
as the implicit function theorem says, and with the sites held still, since the integral is stationary in them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import finite
from jaxev._first_order import is_varying, slope_only
from jaxev._laplace.algebra import as_matrix, invert, pick, row
from jaxev._laplace.audit import TOLERANCE, Mode
from jaxev._laplace.frame import Frame, Programs
from jaxev._laplace.modes import Finding, Total, examine
from jaxev._laplace.propagation import integrate
from jaxev._laplace.search import ascend, choose_starts, pinned, restricted
from jaxev._laplace.surface import ZERO, Region, Surface, each, each_live
from jaxev._model.program import Program
from jaxev._model.reach import MARGIN
from jaxev._model.target import Switches
from jaxev._model.traced import TracedModel

DRAWS, STARTS, AUDIT_DRAWS, MAX_STEPS = 64, 8, 256, 400
CONSTRAINT_DRAWS = 4096


class GaussianEstimate(NamedTuple):
    """`value` means nothing unless `valid`, and may be far from the true log Z unless `reliable`."""

    value: Array
    valid: Array  # the search ended on a peak, and log L was neither NaN nor +inf at a prior draw
    reliable: Array  # that, and the posterior is Gaussian enough
    walled: Array  # the constraint, or a region of zero likelihood, cuts the Gaussian; the gradient is then NaN


def gaussian_log_z(traced: TracedModel, datasets: Sequence[str], key: Array) -> GaussianEstimate:
    """The Gaussian log Z of some datasets, differentiable once with respect to whatever the model closes over.

    A derivative that would be wrong is NaN: every one if a wall cuts the Gaussian, and in a model with a constraint,
    those with respect to the constraint and the prior, which move the mass that the constraint leaves.
    """
    return row(gaussian_log_zs(traced, [datasets], key), 0)


def gaussian_log_zs(traced: TracedModel, subsets: Sequence[Sequence[str]], key: Array) -> GaussianEstimate:
    """`gaussian_log_z` with a row for each subset of the datasets. The subsets share their compiled code."""
    if traced.dimension == 0:
        parameters, _ = traced.space.constrain({}, traced.chart)
        values = jnp.stack([traced.model.log_likelihood(parameters, datasets) for datasets in subsets])
        return GaussianEstimate(values, values < jnp.inf, values < jnp.inf, jnp.zeros(len(subsets), bool))
    with jax.default_matmul_precision("highest"):
        frame = Frame(traced)
        programs = frame.trace(key)
        switches = jax.tree.map(lambda *flags: np.stack(flags), *map(traced.switches, subsets))
        frozen = jax.lax.stop_gradient(programs)
        regions, modes, total, sound = _survey_each(frozen, switches, frame.periodic, frame.scalar, key)
        value, valid = total.log_z, sound & ~total.lost
        reliable = ~(total.rival | total.misshapen | total.inexact | total.walled | total.lonely)
        if _tracers(programs):
            follow = functools.partial(_follow, programs, frame.bounds())
            change = jax.lax.map(lambda subset: follow(*subset), (switches, regions, modes, total.shares))
            value += slope_only(change, jnp.where(total.walled, jnp.nan, 1))
        if traced.model.constraint is not None:
            mass = _allowed_share(frozen.draw, key)
            value += sum(slope_only(leaf, jnp.nan).sum() for leaf in _tracers(programs.draw)) - jnp.log(mass)
            valid &= mass > 0
            reliable &= 1 - mass < (TOLERANCE / 4) ** 2 * CONSTRAINT_DRAWS * mass
        return GaussianEstimate(value, valid, valid & reliable, total.walled)


@jax.jit
def _survey_each(programs: Programs, switches: Switches, periodic: Array, scalar: Array, key: Array) -> Any:
    return jax.lax.map(lambda switches: _survey(programs, switches, periodic, scalar, key), switches)


def _survey(
    programs: Programs, switches: Switches, periodic: Array, scalar: Array, key: Array
) -> tuple[Region, Mode, Total, Array]:
    """Find the peaks and fit them. There is a row for each start; those beyond the last peak have no share."""
    keys = jax.random.split(key, DRAWS + 1)
    draws, _, low, high = each(programs.draw, keys[1:])
    region = Region.of(draws, low[0], high[0], periodic, scalar, switches.coordinates)
    surface = Surface(programs, switches._replace(depth=jnp.array(MARGIN)), region, each, each_live)
    draws = jnp.where(region.needed, region.clip(draws), region.centre)
    log_posteriors, faulty = surface.screened(draws)
    maxima = ascend(surface, choose_starts(draws, log_posteriors, region, STARTS), MAX_STEPS)
    next_peak = functools.partial(examine, surface, maxima, jax.random.normal(keys[0], (AUDIT_DRAWS, draws.shape[1])))

    def record(carry: tuple[Array, Finding, Array]) -> tuple[Array, Finding, Array]:
        count, findings, left = carry
        finding, left = next_peak(left)
        return count + 1, pick(jnp.arange(STARTS) >= count, finding, findings), left

    left = maxima.expansion.log_posterior > ZERO
    blank = jax.tree.map(lambda leaf: jnp.zeros((STARTS, *leaf.shape), leaf.dtype), jax.eval_shape(next_peak, left)[0])
    count, findings, _ = jax.lax.while_loop(lambda carry: carry[2].any(), record, (jnp.array(0), blank, left))
    findings = findings._replace(log_z=jnp.where(jnp.arange(STARTS) < count, findings.log_z, -jnp.inf))
    total = Total.of(findings)
    # So few starts cover a line or a plane. In more dimensions, where there are two peaks there may be a third.
    total = total._replace(lonely=total.lonely | (((total.shares > 1e-3).sum() > 1) & (region.needed.sum() > 2)))
    # A row without a share must still have finite derivatives.
    return region, pick(total.shares > 0, findings.mode, row(findings.mode, 0)), total, ~faulty.any()


@jax.jit
def _allowed_share(draw: Program, key: Array) -> Array:
    return jnp.mean(each(draw, jax.random.split(key, CONSTRAINT_DRAWS))[1], dtype=float)


def _follow(
    programs: Programs, bounds: tuple[Array, Array], switches: Switches, region: Region, modes: Mode, shares: Array
) -> Array:
    """A function of the model's data that has the derivative of log Z."""
    low, high = map(_motion, bounds)
    region = region._replace(low=region.low + low, high=region.high + high, period=region.period + high - low)
    surface = Surface(programs, switches, region, _each_smoothly, _each_smoothly_live)

    def follow(pair: tuple[Array, Mode]) -> Array:
        return jax.lax.cond(pair[0] > 0, functools.partial(_follow_mode, surface), lambda _: jnp.zeros(()), pair[1])

    return shares @ jax.lax.map(follow, (shares, modes))


def _follow_mode(surface: Surface, mode: Mode) -> Array:
    region, z, live = surface.region, mode.peak.position, np.ones(1, bool)
    held = pinned(mode.peak, region.low, region.high)
    z += jnp.where(held, _motion(jnp.where(mode.peak.slope < 0, region.low, region.high)), 0)

    # One Newton step from the peak is zero, and has the peak's derivative. Along a flat ridge it stays where it is.
    free = region.needed & ~held
    stiffness = 1e-8 / jnp.diagonal(mode.fit.integral.covariance)
    response = invert(restricted(mode.peak.precision + as_matrix(stiffness), free))[0]
    z += response @ jnp.where(free, _motion(surface.expand(z[None], live).slope[0]), 0)

    peak = row(surface.expand(z[None], live), 0)
    return integrate(surface, peak, mode.fit.repair.precision(peak.hessian), mode.fit.sites)[0].log_z


def _motion(value: Array) -> Array:
    """Zero, with the derivative of `value`."""
    return finite(value) - jax.lax.stop_gradient(finite(value))


def _each_smoothly(program: Program, rows: Array, *rest: Any) -> Any:
    """`each`, differentiable. Far out in a tail a prior can overflow, and would turn the whole gradient to NaN."""
    results = jax.vmap(lambda row: program.run(row, *rest))
    if len(rows) == 1:
        return results(rows)
    plain = jax.lax.stop_gradient(results(rows))
    usable = plain > jnp.max(plain, axis=0) - 1e15
    safe = jnp.take_along_axis(rows, jnp.argmax(plain, axis=0)[None], axis=0)
    return jnp.where(usable, results(jnp.where(usable, rows, safe)), plain)


def _each_smoothly_live(program: Program, rows: Array, _: Array, *rest: Any) -> Any:
    return _each_smoothly(program, rows, *rest)


def _tracers(programs: Any) -> list[Any]:
    return list(filter(is_varying, jax.tree.leaves(programs)))

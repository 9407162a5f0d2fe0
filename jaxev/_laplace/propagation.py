"""The integral of the expanded likelihood against the real prior, by expectation propagation (Minka 2001).

Each scalar prior is replaced by a Gaussian factor, its *site*, chosen so that putting the real prior back changes
neither the mean nor the variance of its coordinate. The integral is then stationary in the sites. Offsets are measured
from the point of expansion.
"""

import math
from typing import NamedTuple

from jaxev._arrays import Array, epsilon, finite, iterate, log_sum_exp, xp
from jaxev._laplace.algebra import as_matrix, diagonal, invert, outer
from jaxev._laplace.quadrature import Grid
from jaxev._laplace.surface import Expansion, Region, Surface

MAX_SWEEPS = 200
LOG_2PI = math.log(2 * math.pi)


class Repair(NamedTuple):
    """How to make an expansion integrable: along some axes it curves up, or is far flatter than the prior."""

    axes: Array  # in columns, with zeros for those that need nothing
    size: Array  # the inverse lengths that make the coordinates comparable
    curvatures: Array  # what each axis gets instead

    @staticmethod
    def of(peak: Expansion, region: Region, inner: Array) -> Repair:
        size = xp.sqrt(abs(diagonal(peak.hessian)) + region.units(inner) ** -2)
        curvatures, axes = xp.linalg.eigh(finite(-peak.hessian / outer(size)))
        of_prior = xp.where(region.needed & ~region.scalar, (region.width * size) ** -2, 0) @ axes**2
        return Repair(axes * (curvatures < 0.01 * of_prior / size.size), size, of_prior)

    def precision(self, hessian: Array) -> Array:
        unit = -hessian / outer(self.size)
        change = as_matrix(self.curvatures) - self.axes.T @ unit @ self.axes
        return (unit + self.axes @ change @ self.axes.T) * outer(self.size)


class Sites(NamedTuple):
    """The factors exp(slope × offset - precision × offset² / 2), and the grids on which the priors are integrated."""

    slope: Array
    precision: Array
    grid: Grid

    def log_factors(self, offsets: Array) -> Array:
        return self.slope * offsets - self.precision * offsets**2 / 2


class Integral(NamedTuple):
    log_z: Array
    mean: Array  # of the offset, under the Gaussian that the sites give
    covariance: Array
    log_det: Array  # of its precision
    log_scales: Array  # what each site must be multiplied by to stand for its prior


class Fit(NamedTuple):
    repair: Repair
    sites: Sites
    integral: Integral
    error: Array  # a rough bound on the numerical error of log Z


class _Sweep(NamedTuple):
    count: Array
    sites: Sites
    following: Sites
    integral: Integral
    mismatch: Array
    error: Array


def integrate(surface: Surface, peak: Expansion, precision: Array, sites: Sites) -> tuple[Integral, Array, Array]:
    """The integral with these sites; then the grids' nodes, as offsets from the mean, and each one's share."""
    region = surface.region
    covariance, log_det = invert(precision + as_matrix(sites.precision))
    pull = peak.gradient + sites.slope
    mean, variance = covariance @ pull, diagonal(covariance)

    offsets, log_weights = sites.grid.nodes(*region.around(peak.position))
    log_priors = finite(surface.scalar_priors(region.clip(sites.grid.centre + offsets)), -xp.inf)
    nodes = (sites.grid.centre - peak.position - mean) + offsets
    slope, curvature = _cavity(sites, mean, variance)
    terms = xp.where(region.integrated, log_weights + log_priors + nodes * (slope - curvature * nodes / 2), 0)
    totals = log_sum_exp(terms, 0)
    log_scales = totals - (LOG_2PI + xp.log(variance)) / 2 - sites.log_factors(mean)

    log_scales = xp.where(region.integrated, log_scales, 0)
    log_det -= xp.log(xp.where(region.needed, 1, sites.precision)).sum()
    log_z = peak.value + (pull @ mean + region.needed.sum() * LOG_2PI - log_det) / 2 + log_scales.sum()
    return Integral(log_z, mean, covariance, log_det, log_scales), nodes, xp.exp(terms - totals)


def propagate(surface: Surface, peak: Expansion, inner: Array) -> Fit:
    """Fit the sites, starting from a point `inner` in the bulk of the mode."""
    region = surface.region
    low, high = region.around(peak.position)
    inner = xp.where(xp.isfinite(region.period), peak.position, inner)
    repair = Repair.of(peak, region, inner)
    precision = repair.precision(peak.hessian)
    tolerance = max(1e-4, 10 * math.sqrt(epsilon()))

    def sweep(old: _Sweep) -> _Sweep:
        sites = old.following
        integral, nodes, shares = integrate(surface, peak, precision, sites)
        variance = diagonal(integral.covariance)
        grid, misplaced = sites.grid.refit(shares, low, high)
        shift = (shares * nodes).sum(0)
        spread = (shares * (nodes - shift) ** 2).sum(0)

        # A site may not widen its coordinate, which keeps the Gaussian proper. It then matches the mean alone.
        slope, curvature = _cavity(sites, integral.mean, variance)
        wanted = xp.maximum(1 / spread - curvature, epsilon() / spread)
        wanted_slope = (curvature + wanted) * shift - slope + wanted * integral.mean
        mismatch = abs(shift) / xp.sqrt(variance) + abs(wanted - sites.precision) * variance + (misplaced > 0.5)

        # All sites move at once, so those that describe the same direction overshoot unless they are slowed.
        moving = region.integrated & (misplaced < 2) & xp.isfinite(wanted_slope)
        rate = 0.95 / (1 + old.count / 10)
        following = Sites(
            sites.slope + xp.where(moving, rate * (wanted_slope - sites.slope), 0),
            sites.precision + xp.where(moving, rate * (wanted - sites.precision), 0),
            Grid(*(xp.where(region.integrated, new, kept) for new, kept in zip(grid, sites.grid, strict=True))),
        )
        mismatch, error = (xp.where(region.integrated, e, 0) for e in (mismatch, sites.grid.error(shares, low, high)))
        return _Sweep(old.count + 1, sites, following, integral, mismatch.max(), error.sum() + (mismatch**2).sum())

    sites, zero = _first_sites(peak, precision, region, inner), xp.zeros_like(inner)
    blank = Integral(zero[0], zero, as_matrix(zero), zero[0], zero)
    begin = _Sweep(xp.array(0), sites, sites, blank, zero[0] + 1, zero[0])
    end = iterate(lambda state: (state.count < MAX_SWEEPS) & (state.mismatch > tolerance), sweep, begin)
    conditioning = (diagonal(end.integral.covariance) * diagonal(precision)).sum()
    return Fit(repair, end.sites, end.integral, end.error + epsilon() * (conditioning + abs(peak.value)))


def _cavity(sites: Sites, mean: Array, variance: Array) -> tuple[Array, Array]:
    """The slope and curvature, at the mean, of each coordinate's Gaussian without its own site."""
    return sites.precision * mean - sites.slope, xp.maximum(1 / variance - sites.precision, 0)


def _first_sites(peak: Expansion, precision: Array, region: Region, inner: Array) -> Sites:
    """Sites that put the mean at `inner`. A coordinate that is not needed keeps a site as wide as its prior."""
    offset = inner - peak.position
    stiffness = xp.where(region.integrated, region.units(inner) ** -2 + xp.maximum(-peak.prior_curvature, 0), 0)
    slope = xp.where(region.integrated, stiffness * offset + precision @ offset - peak.gradient, 0)
    stiffness = xp.where(region.needed, stiffness, region.width**-2)
    return Sites(slope, stiffness, Grid(inner, xp.sqrt(diagonal(invert(precision + as_matrix(stiffness))[0]))))

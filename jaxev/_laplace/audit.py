"""Checks of a Gaussian against the true density, at draws from it."""

from typing import NamedTuple

from jaxev._arrays import Array, finite, log_sum_exp, xp
from jaxev._laplace.algebra import diagonal, outer, rounding
from jaxev._laplace.propagation import Fit
from jaxev._laplace.surface import ZERO, Expansion, Region, Surface

TOLERANCE = 0.2  # an error in log Z beyond this makes it unreliable


class Mode(NamedTuple):
    """A peak, and the Gaussian fitted to it."""

    peak: Expansion
    fit: Fit

    def offsets(self, normals: Array, region: Region) -> Array:
        """Draws from the Gaussian, as offsets from the peak."""
        covariance = self.fit.integral.covariance
        width = xp.sqrt(diagonal(covariance))
        variances, axes = xp.linalg.eigh(finite(covariance / outer(width)))
        root = (axes * xp.sqrt(abs(variances))) @ axes.T
        return self.fit.integral.mean + region.needed * width * (normals @ root)

    def expanded(self, offsets: Array) -> Array:
        """The smooth part of the log density, as the Gaussian has it."""
        precision = self.fit.repair.precision(self.peak.hessian)
        return self.peak.value + (offsets * (self.peak.gradient - offsets @ precision / 2)).sum(-1)

    def inside(self, offsets: Array, region: Region) -> Array:
        low, high = region.around(self.peak.position)
        return (low - self.peak.position <= offsets) & (offsets <= high - self.peak.position)

    def coupled(self, region: Region) -> Array:
        """Whether several sites shape the same direction. If not, propagation is as good as exact."""
        covariance = self.fit.integral.covariance
        strength = xp.where(region.integrated, self.fit.sites.precision, 0)
        return (outer(strength) * covariance**2 * (1 - xp.eye(strength.size))).sum() > 0.01

    def log_weights(self, offsets: Array, surface: Surface) -> Array:
        """The real priors over their sites. The mean weight is 1 if the sites stand in for them well."""
        region = surface.region
        priors = surface.scalar_priors(region.clip(self.peak.position + offsets))
        ratios = xp.where(region.integrated, priors - self.fit.sites.log_factors(offsets), 0).sum(-1)
        inside = self.inside(offsets, region).all(-1)
        return xp.where(inside, finite(ratios - self.fit.integral.log_scales.sum(), -xp.inf), -xp.inf)


class Audit(NamedTuple):
    misfit: Array  # how far the shape of the likelihood may put log Z out
    quadratic: Array  # log L is its expansion, so it does not matter where that was made
    walled: Array  # L is zero, or the constraint fails, somewhere near
    log_open: Array  # the log of the share of the Gaussian that such walls leave
    site_error: Array  # how far the sites put log Z out, if the draws can tell


def audit(surface: Surface, mode: Mode, normals: Array) -> Audit:
    """The priors are cheap, and see all the `normals`. The likelihood sees an eighth of them, in four copies."""
    region, few = surface.region, normals[: len(normals) // 8]
    pairs = xp.concatenate([few, -few])  # a skew changes log Z little, and cancels within a pair
    offsets = mode.offsets(xp.concatenate([normals, pairs, 1.5 * pairs]), region)  # the last only look for walls
    folded = _fold(mode, offsets[len(normals) :], region)
    values = surface.smooth(region.clip(mode.peak.position + folded))
    walled = ~(values > ZERO).all()

    count = len(pairs)
    is_open = values[:count] > ZERO
    residuals = xp.where(is_open, values[:count] - mode.expanded(folded[:count]), 0)
    log_ratio, error = log_mean(xp.logaddexp(*xp.split(residuals, 2)) - xp.log(2.0))
    quadratic = (abs(residuals) < 1e-6 + 10 * rounding(mode.peak.value)).all()
    log_bias, bias_error = log_mean(mode.log_weights(offsets[: len(normals)], surface))
    site_error = xp.where(
        mode.coupled(region) & (abs(log_bias) > 3 * bias_error) & (bias_error < 0.3), abs(log_bias), 0
    )
    log_open = xp.log(xp.maximum(is_open.sum(), 1) / count)
    return Audit(finite(abs(log_ratio) + 2 * error, xp.inf), quadratic, walled, log_open, site_error)


def log_mean(log_weights: Array) -> tuple[Array, Array]:
    """The log of the mean weight, and its standard error."""
    total = log_sum_exp(log_weights, 0)
    count = len(log_weights)
    return total - xp.log(float(count)), xp.sqrt(((xp.exp(log_weights - total) - 1 / count) ** 2).sum())


def _fold(mode: Mode, offsets: Array, region: Region) -> Array:
    """Bring draws back inside the bounds: coordinate by coordinate, or straight to the mean if that leaves a ridge."""
    integral = mode.fit.integral
    low, high = (bound - mode.peak.position - integral.mean for bound in region.around(mode.peak.position))
    away = offsets - integral.mean
    shrink = xp.where(mode.inside(offsets, region), 1, 0.9 * finite(xp.where(away < 0, low, high) / away))
    precision = mode.fit.repair.precision(mode.peak.hessian)
    before, after = ((move * (move @ precision)).sum(-1) for move in (away, shrink * away))
    return integral.mean + away * xp.where((after < before + 1)[:, None], shrink, shrink.min(-1, keepdims=True))

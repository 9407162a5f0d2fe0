"""Checks of a Gaussian against the true density, at draws from it."""

from typing import NamedTuple

from jaxev.gaussian.arrays import Array, diagonal, finite, log_sum_exp, namespace, outer, rounding
from jaxev.gaussian.propagation import Fit
from jaxev.gaussian.surface import ZERO, Expansion, Region, Surface

TOLERANCE = 0.2  # an error in log Z beyond this makes it unreliable


class Mode(NamedTuple):
    """A peak, and the Gaussian fitted to it."""

    peak: Expansion
    fit: Fit

    def offsets(self, normals: Array, region: Region) -> Array:
        """Draws from the Gaussian, as offsets from the peak."""
        xp, covariance = namespace(normals), self.fit.integral.covariance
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

    def log_weights(self, offsets: Array, surface: Surface) -> Array:
        """The real priors over their sites. The mean weight is 1 if the sites stand in for them well."""
        xp, region = namespace(offsets), surface.region
        priors = surface.scalar_priors(region.clip(self.peak.position + offsets))
        ratios = xp.where(region.integrated, priors - self.fit.sites.log_factors(offsets), 0).sum(-1)
        inside = self.inside(offsets, region).all(-1)
        return xp.where(inside, finite(ratios - self.fit.integral.log_scales.sum(), -xp.inf), -xp.inf)


class Audit(NamedTuple):
    misfit: Array  # how far the shape of the likelihood may put log Z out
    quadratic: Array  # log L is its expansion, so it does not matter where that was made
    walled: Array  # L is zero, or the constraint fails, somewhere near
    log_open: Array  # the log of the share of the Gaussian that such walls leave
    site_error: Array  # how far the sites certainly put log Z out


def audit(surface: Surface, mode: Mode, normals: Array) -> Audit:
    xp, region = namespace(normals), surface.region
    pairs = xp.concatenate([normals, -normals])  # a skew changes log Z little, and cancels within a pair
    offsets = mode.offsets(xp.concatenate([pairs, 1.5 * pairs]), region)
    folded = _fold(mode, offsets, region)
    values = surface.smooth(region.clip(mode.peak.position + folded))
    walled = ~(values > ZERO).all()

    count = len(pairs)
    is_open = values[:count] > ZERO
    residuals = xp.where(is_open, values[:count] - mode.expanded(folded[:count]), 0)
    log_ratio, error = log_mean(xp.logaddexp(*xp.split(residuals, 2)) - xp.log(2.0))
    quadratic = (abs(residuals) < 1e-6 + 10 * rounding(mode.peak.value)).all()
    log_bias, bias_error = log_mean(mode.log_weights(offsets[:count], surface))
    site_error = xp.where(bias_error < 0.3, abs(log_bias) - 4 * bias_error, 0)
    log_open = xp.log(xp.maximum(is_open.sum(), 1) / count)
    return Audit(finite(abs(log_ratio) + 2 * error, xp.inf), quadratic, walled, log_open, site_error)


def log_mean(log_weights: Array) -> tuple[Array, Array]:
    """The log of the mean weight, and its standard error."""
    xp = namespace(log_weights)
    total = log_sum_exp(log_weights)
    count = len(log_weights)
    return total - xp.log(float(count)), xp.sqrt(((xp.exp(log_weights - total) - 1 / count) ** 2).sum())


def _fold(mode: Mode, offsets: Array, region: Region) -> Array:
    """Bring draws back inside the bounds: coordinate by coordinate, or straight to the mean if that leaves a ridge."""
    xp, integral = namespace(offsets), mode.fit.integral
    low, high = (bound - mode.peak.position - integral.mean for bound in region.around(mode.peak.position))
    away = offsets - integral.mean
    shrink = xp.where(mode.inside(offsets, region), 1, 0.9 * finite(xp.where(away < 0, low, high) / away))
    precision = mode.fit.repair.precision(mode.peak.hessian)
    before, after = ((move * (move @ precision)).sum(-1) for move in (away, shrink * away))
    return integral.mean + away * xp.where((after < before + 1)[:, None], shrink, shrink.min(-1, keepdims=True))

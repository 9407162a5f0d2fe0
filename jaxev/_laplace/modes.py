"""The separate peaks among the ends of many ascents, each with its Gaussian."""

from typing import NamedTuple

from jaxev._arrays import Array, finite, log_sum_exp, xp
from jaxev._laplace.algebra import diagonal, rounding, row
from jaxev._laplace.audit import TOLERANCE, Audit, Mode, audit
from jaxev._laplace.propagation import propagate
from jaxev._laplace.search import Maximum
from jaxev._laplace.surface import ZERO, Surface

_ALONG = (0.002, 0.02, 0.2, 0.5, 0.8)  # where to look for a dip, from the lower peak
RIVAL = 5.0  # an ascent that failed within this of the top may have been on its way to a peak that counts


class Finding(NamedTuple):
    mode: Mode
    audit: Audit
    log_z: Array  # -inf if it does not count
    visits: Array  # how many ascents ended here
    settled: Array  # the expansion was made where it should be
    rival: Array  # it is not settled, and may matter


def examine(surface: Surface, maxima: Maximum, normals: Array, left: Array) -> tuple[Finding, Array]:
    """Fit the highest of the maxima that are `left`. Returns it, and those that belong to other peaks."""
    region, log_ps = surface.region, maxima.expansion.log_posterior
    index = xp.argmax(xp.where(left, log_ps, -xp.inf))
    top, surface = row(maxima, index), surface.reaching(maxima.expansion.position)
    mode = Mode(top.expansion, propagate(surface, top.expansion, top.inner))
    report = audit(surface, mode, normals)

    offsets = region.shortest(maxima.expansion.position - mode.peak.position)
    between = region.clip(xp.concatenate([maxima.expansion.position - share * offsets for share in _ALONG]))
    no_dip = (surface.log_posteriors(between).reshape(len(_ALONG), -1) > log_ps - 1e-3 - rounding(log_ps)).all(0)
    # A second peak that the prior alone makes is already in the integral.
    near = (abs(offsets - mode.fit.integral.mean) < 8 * xp.sqrt(diagonal(mode.fit.integral.covariance))).all(-1)
    covered = near & (abs(maxima.expansion.value - mode.expanded(offsets)) < 0.1)
    # The chord of a curved ridge dips, but the ridge does not.
    level = (report.misfit > TOLERANCE) & mode.fit.repair.axes.any() & (abs(log_ps - mode.peak.log_posterior) < 1e-3)
    same = left & (no_dip | covered | level | (xp.arange(len(left)) == index))

    settled = top.converged | (top.stopped & report.quadratic & ~report.walled)
    first = (left == (log_ps > ZERO)).all()
    log_z = xp.where(settled | first, mode.fit.integral.log_z + report.log_open, -xp.inf)
    rival = ~settled & (mode.peak.log_posterior > xp.where(log_ps > ZERO, log_ps, -xp.inf).max() - RIVAL)
    return Finding(mode, report, log_z, same.sum(), settled, rival), left & ~same


class Total(NamedTuple):
    """The sum over peaks, and the reasons to doubt it. Each peak's faults count in proportion to its share."""

    log_z: Array
    shares: Array
    lost: Array  # the highest ascent did not end on a peak
    rival: Array  # nor did another that may matter
    misshapen: Array
    inexact: Array  # rounding, the quadrature or the sites spoil the integral
    walled: Array
    lonely: Array  # peaks that matter were each found once, so there may be more

    @staticmethod
    def of(findings: Finding) -> Total:
        """`findings` holds one row for each peak, the highest first."""
        reports = findings.audit
        log_z = log_sum_exp(findings.log_z, 0)
        shares = xp.exp(findings.log_z - log_z)

        def mean(fault: Array) -> Array:
            return (shares * xp.minimum(finite(1.0 * fault, 10), 10)).sum()

        return Total(
            log_z,
            shares,
            lost=~findings.settled[0] | ~xp.isfinite(log_z),
            rival=findings.rival[1:].any(),
            misshapen=mean(reports.misfit) > TOLERANCE,
            inexact=(mean(findings.mode.fit.error) > TOLERANCE / 4) | (mean(reports.site_error) > TOLERANCE),
            walled=mean(reports.walled) > 0.01,
            lonely=mean(findings.visits == 1) > 0.05,
        )

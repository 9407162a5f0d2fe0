"""The thorough search and the extra checks, which only NumPy's freedom of shapes makes cheap."""

from typing import Any

import jax
import numpy as np

from jaxev._arrays import epsilon, finite, log_sum_exp
from jaxev._laplace.algebra import row
from jaxev._laplace.audit import Mode, log_mean
from jaxev._laplace.host import Host, start_count
from jaxev._laplace.modes import Finding, Total, examine
from jaxev._laplace.propagation import LOG_2PI
from jaxev._laplace.search import Maximum, ascend, choose_starts
from jaxev._laplace.surface import ZERO, Surface

MAX_STEPS, MAX_TURNS = 600, 8
AUDIT_DRAWS, MANY_DRAWS, TAIL_DRAWS = 1024, 8192, 512


def find_peaks(host: Host, surface: Surface, datasets: tuple[str, ...], rng: np.random.Generator) -> Finding | None:
    """A row for each peak, the highest first; None if L is zero at every draw. Several peaks prolong the search."""
    dimension = host.traced.dimension
    normals = rng.standard_normal((AUDIT_DRAWS, dimension))
    batches: list[Maximum] = []
    findings = None
    for turn in range(MAX_TURNS):
        draws, log_posteriors = host.pool(surface, datasets, turn)
        if len(draws) == 0:
            break
        starts = choose_starts(draws, log_posteriors, surface.region, start_count(dimension))
        batches.append(ascend(surface, starts, MAX_STEPS))
        if len(batches) & (len(batches) - 1):
            continue  # take stock each time the number of starts has doubled
        maxima = _merged(np.concatenate, batches)
        rows, left = [], maxima.expansion.log_posterior > ZERO
        while left.any():
            finding, left = examine(surface, maxima, normals, left)
            rows.append(finding)
        findings = _merged(np.stack, rows)
        total = Total.of(findings)
        if total.lost or total.misshapen or not (total.lonely or (total.shares > 1e-3).sum() > 1):
            break
    return findings


def reweigh(surface: Surface, findings: Finding, rng: np.random.Generator) -> tuple[Finding, float]:
    """Correct by importance sampling for walls, and for sites that stand in badly. Returns the walls' error too."""
    log_z, site_error = findings.log_z.copy(), findings.audit.site_error.copy()
    shares, errors = Total.of(findings).shares, np.zeros_like(log_z)
    for index in np.flatnonzero(shares > 0.002):
        mode, walled = row(findings.mode, index), findings.audit.walled[index]
        if not (walled or mode.coupled(surface.region)):
            continue
        offsets = mode.offsets(rng.standard_normal((MANY_DRAWS, mode.peak.position.size)), surface.region)
        log_weights = mode.log_weights(offsets, surface)
        if walled:
            is_open = surface.smooth(surface.region.clip(mode.peak.position + offsets)) > ZERO
            log_weights = np.where(is_open, log_weights, -np.inf)
        correction, error = log_mean(log_weights)
        errors[index] = finite(error, np.inf) if walled else 0
        if error < (0.5 if walled else 0.05):
            site_error[index] = 0
            if walled or abs(correction) > 0.03 + 3 * error:  # otherwise it would only add noise
                log_z[index] = mode.fit.integral.log_z + correction
    corrected = findings._replace(log_z=log_z, audit=findings.audit._replace(site_error=site_error))
    return corrected, float(finite(shares) @ errors)


def unexplained_mass(surface: Surface, findings: Finding, total: Total, rng: np.random.Generator) -> float:
    """The mass that lies far above all the Gaussians, over theirs: heavy tails, a broad base, a missed peak."""
    region, main = surface.region, row(findings.mode, np.argmax(total.shares))
    integral, dimension = main.fit.integral, region.needed.sum()
    stretches = np.geomspace(1.2, 300, TAIL_DRAWS)[:, None]
    normals = region.needed * stretches * rng.standard_normal((TAIL_DRAWS, region.needed.size))
    log_mixture = log_sum_exp(-(normals**2).sum(1) / (2 * stretches**2) - dimension * np.log(stretches), 0)
    log_proposal = log_mixture - np.log(TAIL_DRAWS) + (integral.log_det - dimension * LOG_2PI) / 2
    offsets = main.offsets(normals, region)
    inside = main.inside(offsets, region).all(1)
    if not inside.any():
        return 0.0
    z = main.peak.position + offsets[inside]

    def expanded(mode: Mode) -> np.ndarray:
        return mode.expanded(region.shortest(z - mode.peak.position))

    explained = log_sum_exp(np.stack([expanded(row(findings.mode, i)) for i in np.flatnonzero(total.shares > 0)]), 0)
    values, rest = surface.smooth(z), surface.scalar_priors(z).sum(1) - log_proposal[inside] - total.log_z
    excess = np.exp(values + rest) - np.exp(explained + rest)
    return float(np.sum(excess, where=values > explained + 1)) / TAIL_DRAWS


def least_chi2(host: Host, surface: Surface, findings: Finding) -> float:
    """The least -2 log L, with the priors of the parameters that one dataset alone reads. NaN if none is found."""
    traced = host.traced
    readers = [traced.ancestry(reads) for reads in traced.reads.values()]
    own = traced.space.per_coordinate(lambda site: sum(site.name in names for names in readers) == 1)
    surface = surface._replace(switches=surface.switches._replace(coordinates=own & surface.region.needed))
    peaks = row(findings.mode, slice(start_count(traced.dimension)))
    maxima = ascend(surface, peaks.peak.position, MAX_STEPS, inner=peaks.fit.sites.grid.centre)
    best = row(maxima, np.argmax(finite(maxima.expansion.log_posterior, -np.inf)))
    # Where a density is infinite at a bound, the ascent stops against it on a slope of no natural size.
    bounded = np.abs(best.expansion.slope * surface.region.units(best.inner)).max() < epsilon() ** -0.5
    return float(-2 * best.expansion.log_posterior) if best.converged and bounded else np.nan


def _merged(join: Any, trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: join(leaves), *trees)

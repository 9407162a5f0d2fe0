"""The Gaussian (Fisher) approximation to an evidence."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxev._arrays import on_host
from jaxev._laplace import parameters, survey
from jaxev._laplace.algebra import row
from jaxev._laplace.audit import TOLERANCE
from jaxev._laplace.host import Host
from jaxev._laplace.modes import Total
from jaxev._model.faults import constant_log_likelihood
from jaxev._model.traced import TracedModel

MAX_DIMENSION = 2000  # beyond this, dense Hessians take gigabytes and minutes

_CURE = "Use jaxev.evidence, which assumes no shape."


@dataclass(frozen=True, eq=False)
class GaussianFit:
    """The figures of a Gaussian approximation; `jaxev.Laplace` describes them."""

    log_z: float
    peak: dict[str, Any]
    fisher: np.ndarray
    names: tuple[str, ...]
    covariance: np.ndarray
    chi2: float
    reliable: bool
    warnings: tuple[str, ...]


@on_host()
def fit_gaussian(
    traced: TracedModel, datasets: tuple[str, ...], seed: int, log_prior_mass: float | None = None
) -> GaussianFit:
    """The approximation for some of the datasets, in the precision of the caller.

    `log_prior_mass` is the log of the prior mass that the constraint leaves; by default it is estimated from draws.
    """
    if traced.dimension == 0:
        return _without_parameters(traced, datasets)
    if traced.dimension > MAX_DIMENSION:
        return failure(traced, f"The Gaussian estimate is limited to {MAX_DIMENSION:,} free parameters. {_CURE}")
    host, rng = _host(traced, seed), np.random.default_rng(seed % 2**64)
    surface = host.surface(datasets)
    findings = survey.find_peaks(host, surface, datasets, rng)
    if findings is None:
        return failure(
            traced, f"The likelihood is zero, or the constraint fails, at every prior draw that was tried. {_CURE}"
        )

    surface = surface.reaching(findings.mode.peak.position)
    findings, wall_error = survey.reweigh(surface, findings, rng)
    total = Total.of(findings)
    mass_error = 0.0
    if log_prior_mass is None:
        log_prior_mass, mass_error = (0.0, 0.0) if traced.model.constraint is None else host.log_prior_mass
    tails = 0.0 if total.lost else survey.unexplained_mass(surface, findings, total, rng)
    doubts = tuple(f"{doubt} {_CURE}" for doubt in _doubts(total, tails, wall_error, mass_error))
    peak, fisher, covariance = parameters.describe(host, surface, row(findings.mode, np.argmax(total.shares)))
    return GaussianFit(
        log_z=float(total.log_z - log_prior_mass),
        peak=parameters.by_name(traced.space, peak),
        fisher=fisher,
        names=parameters.labels(traced.space),
        covariance=covariance,
        chi2=survey.least_chi2(host, surface, findings),
        reliable=not doubts,
        warnings=doubts,
    )


@functools.lru_cache(maxsize=1)  # a TracedModel is one moment of a model, so its subsets can share one trace
def _host(traced: TracedModel, seed: int) -> Host:
    return Host(traced, seed)


def _doubts(total: Total, tails: float, wall_error: float, mass_error: float) -> Iterator[str]:
    if total.lost:
        yield "The search found no smooth peak: the highest point lies on a wall, a step or a kink, or was not reached."
    elif total.rival:
        yield "Some searches ended high up without reaching a smooth peak, so the Gaussian estimate may miss mass."
    if total.misshapen:
        yield "The posterior is not Gaussian: it is skewed, flat-topped, or a ridge that bends or changes width."
    elif tails > TOLERANCE / 2:
        yield "The posterior is not Gaussian: it holds mass far from its peak, in heavy tails or a broad base."
    elif total.lonely:
        yield "The posterior has several peaks, and some were found only once, so there may be more."
    if total.inexact:
        yield "The integral of the Gaussian against the prior is inexact, through rounding or an extreme prior."
    if wall_error > TOLERANCE / 4:
        yield "The constraint, or a region of zero likelihood, cuts away more of the Gaussian than can be measured."
    if mass_error > TOLERANCE / 4:
        yield "The constraint leaves too little of the prior for its mass to be measured by drawing from it."


def _without_parameters(traced: TracedModel, datasets: tuple[str, ...]) -> GaussianFit:
    log_z = constant_log_likelihood(traced, datasets)
    return GaussianFit(log_z, {}, np.zeros((0, 0)), (), np.zeros((0, 0)), -2 * log_z, True, ())


def failure(traced: TracedModel, reason: str) -> GaussianFit:
    names = parameters.labels(traced.space)
    matrix = np.broadcast_to(np.nan, (len(names), len(names)))
    peak = parameters.by_name(traced.space, matrix[0])
    return GaussianFit(np.nan, peak, matrix, names, matrix, np.nan, False, (reason,))

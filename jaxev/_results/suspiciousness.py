"""The suspiciousness as a test of tension, with and without the priors of nuisance parameters."""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import special, stats

from jaxev._model.readout import SitePrior
from jaxev._results.evidence import Evidence
from jaxev._results.replicates import mean_and_error

LEAST_DIMENSION = 0.2
MARGIN = 3  # the errors by which a figure must pass a value to be clearly beyond it
LEAST_PULL = 0.2  # on 2 log S or d; less moves σ by under 0.1
# The variance of a log prior, for each element, is 0.5 for a normal and 3.3 for a Cauchy. One whose scale is itself
# a parameter can have far more, and is then nothing like a measurement.
MOST_SCATTER = 4.0
MOST_CORRELATION = 0.1  # of a log prior with a parameter that does not set its scale; 2,048 draws leave 0.02
STRONG_PULL = 4.0  # on χ², which is 2σ


@dataclass(frozen=True)
class Suspiciousness:
    """log S and d, with the priors of `nuisances` counted as part of their datasets' likelihoods."""

    nuisances: tuple[str, ...]
    log_s: float
    log_s_error: float
    d: float
    d_error: float
    p: float = math.nan
    p_error: float = math.nan
    sigma: float = math.nan
    sigma_error: float = math.nan


def sigma_of(log_p: np.ndarray | float) -> np.ndarray:
    """The two-sided Gaussian equivalent of p, or of a bound on it that may pass 1."""
    return np.abs(special.ndtri_exp(np.minimum(log_p, 0) - math.log(2)))


def tension(log_s: np.ndarray, d: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
    """p and sigma; sigma stays finite where p underflows."""
    shape, x = d / 2, np.maximum(d / 2 - log_s, 0)
    p = special.gammaincc(shape, x)
    with np.errstate(all="ignore"):
        log_p = np.where(p > 1e-300, np.log(p), (shape - 1) * np.log(x) - x - special.gammaln(shape))
    return p, sigma_of(log_p)


def suspiciousness(whole: Evidence, parts: list[Evidence], nuisances: tuple[str, ...] = ()) -> Suspiciousness:
    log_ss, ds = _replicates(whole, parts, nuisances)
    if any(_readers(parts, name) > 1 for name in nuisances):
        # Each element that every part measures well takes one from d. The pull is in one more direction at least.
        lost = _replicates(whole, parts, ())[1].mean() - ds.mean()
        log_ss, ds = (log_ss + (lost + 1) / 2, ds + lost + 1) if lost > 0 else (log_ss, ds)
    (log_s, log_s_error), (d, d_error), count = mean_and_error(log_ss), mean_and_error(ds), len(ds)
    if not d > max(MARGIN * d_error, LEAST_DIMENSION):
        return Suspiciousness(nuisances, log_s, log_s_error, d, d_error)
    p, sigma = map(float, tension(np.array(log_s), d))
    without_each = tension((count * log_s - log_ss) / (count - 1), (count * d - ds) / (count - 1))
    p_error, sigma_error = (float(values.std() * (count - 1) ** 0.5) for values in without_each)  # the jackknife
    return Suspiciousness(nuisances, log_s, log_s_error, d, d_error, p, p_error, sigma, sigma_error)


def with_plainest_priors(evidences: list[Evidence]) -> list[Evidence]:
    """Each prior as the density of its positive parameter's logarithm, where that varies less.

    A pull on a prior would otherwise count its Jacobian too, and a log-normal would differ from the normal that it is.
    """

    def logged(values: np.ndarray) -> np.ndarray:
        return np.log(values).sum(tuple(range(1, values.ndim)))

    def changed(z: Evidence) -> Evidence:
        priors = {
            name: z.priors[name]._replace(
                log_density=z.priors[name].log_density + logged(z.samples[name]),
                draws_log_density=z.priors[name].draws_log_density + logged(z.priors[name].draws),
            )
            for name in names
        }
        return replace(z, priors=z.priors | priors, prior_mass=z.prior_mass and changed(z.prior_mass))

    names = [
        name
        for name, prior in evidences[0].priors.items()
        if np.all(prior.draws > 0)
        and np.var(prior.draws_log_density + logged(prior.draws)) < prior.draws_log_density.var()
    ]
    return list(map(changed, evidences)) if names else evidences


def pulled_nuisances(whole: Evidence, parts: list[Evidence]) -> tuple[str, ...]:
    """The parameters whose priors clearly take up some of what the parts say about each other."""
    if not all(len(z.log_likelihood) for z in (whole, *parts)):
        return ()
    plain = _replicates(whole, parts, ())

    def exceeds(changes: np.ndarray, least: float) -> bool:
        mean, error = mean_and_error(changes)
        return mean > max(MARGIN * error, least)

    def is_pulled(name: str) -> bool:
        log_s, d = _replicates(whole, parts, (name,)) - plain
        if _readers(parts, name) == 1:
            return any(exceeds(change, LEAST_PULL) for change in (2 * log_s, -2 * log_s, d, -d))
        # An array with an element for each dataset raises d, as does a calibration that only their difference fixes.
        return (exceeds(d, LEAST_PULL) or exceeds(d - 2 * log_s, STRONG_PULL)) and _has_fixed_scale(whole.priors, name)

    return tuple(
        name
        for name, prior in whole.priors.items()
        if _readers(parts, name)
        and 0 < prior.draws_log_density.var() < MOST_SCATTER * prior.low.size
        and is_pulled(name)
    )


def _readers(parts: list[Evidence], name: str) -> int:
    return sum(z.priors[name].needed for z in parts)


def shared_elements(parts: list[Evidence]) -> int:
    """The parameters that separate fits have, beyond those of the joint one."""
    return sum(prior.low.size * max(_readers(parts, name) - 1, 0) for name, prior in parts[0].priors.items())


def _has_fixed_scale(priors: dict[str, SitePrior], name: str) -> bool:
    own = priors[name].draws_log_density
    parents = np.column_stack(
        [0 * own, *(priors[parent].draws.reshape(len(own), -1) for parent in priors[name].parents)]
    )
    ranks = stats.rankdata(np.column_stack([own, parents]), axis=0) / len(own) - 0.5
    return bool(12 * abs(ranks[:, 0] @ ranks[:, 1:]).max() / len(own) < MOST_CORRELATION)


def _replicates(whole: Evidence, parts: list[Evidence], nuisances: tuple[str, ...]) -> np.ndarray:
    """log S and d from each group of ladders. A prior that several parts read counts once, as in log R."""
    moments = _moments(whole, nuisances) - sum(_moments(z, nuisances) for z in parts)
    for name in (name for name in nuisances if _readers(parts, name) > 1):
        mass = whole.prior_mass
        own = whole.priors[name].draws_log_density if mass is None else mass.priors[name].log_density
        moments += (_readers(parts, name) - 1) * _by_group(own, moments.shape[1])
    return np.stack([moments[0], 0 - 2 * moments[1]])


def _by_group(values: np.ndarray, groups: int) -> np.ndarray:
    return np.reshape([values, (values - values.mean()) ** 2], (2, groups, -1)).mean(-1)


def _moments(z: Evidence, nuisances: tuple[str, ...]) -> np.ndarray:
    """Of log L plus the log priors of those nuisances that it reads. The samples lie ladder after ladder."""
    moments = np.array(z.replicates[1:])
    if not (read := [z.priors[name].log_density for name in nuisances if z.priors[name].needed]):
        return moments
    # The noise in log L and in a prior that it pulls on cancels, unless control variates have taken out the first.
    total, alone = (_by_group(z.log_likelihood + added, moments.shape[1]) for added in (np.sum(read, axis=0), 0))
    return min(total, total + moments - alone, key=lambda values: values[1].std())

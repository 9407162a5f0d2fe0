"""Evidences under another prior, from the samples at hand: Z' = Z ⟨π'/π⟩, averaged over the posterior.

Samples say nothing of where they never went, so most of this file decides when to refuse.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpyro.distributions import Distribution
from scipy.special import logsumexp

from jaxev.errors import InputError, ReweightingError
from jaxev.model import supports
from jaxev.model.precision import arithmetic
from jaxev.model.readout import SitePrior
from jaxev.model.space import check_distribution
from jaxev.model.terms import listing
from jaxev.model.traced import new_key
from jaxev.tempering.integration import standard_error

if TYPE_CHECKING:
    from jaxev.report.evidence import Evidence

LEAST_EFFECTIVE_SAMPLES = 100
MOST_UNSEEN = 0.05  # the share of Z' that one more sample could add, if it fell where the weight is greatest
MOST_STRAY = 0.03  # the share of the new prior that may lie beyond every draw of the old


class ReweightedEvidence(NamedTuple):
    log_z: float
    error: float
    effective_samples: float


class ReweightedRatio(NamedTuple):
    log_r: float
    error: float
    effective_samples: float  # the fewest among its evidences


class _Shift(NamedTuple):
    log_z: np.ndarray | float  # from each ladder
    unseen: float
    effective_samples: float


def reweighted(
    terms: Sequence[tuple[int, "Evidence"]], prior: Mapping[str, Distribution]
) -> tuple[float, float, float]:
    """The sum of sign × log Z' over the terms, its error, and the fewest effective samples."""
    _check_request(terms[0][1], prior)
    replicates = np.sum([sign * z.replicates.log_z for sign, z in terms], axis=0)
    # A constraint leaves a different mass of the new prior, and that mass divides every evidence.
    if (mass := terms[0][1].prior_mass) is not None:
        terms = [*terms, (-sum(sign for sign, _ in terms), mass)]
    with arithmetic():
        shifts = [(sign, _shift(z, prior)) for sign, z in terms]
    replicates += sum(sign * shift.log_z for sign, shift in shifts)
    error = math.hypot(standard_error(replicates), sum(abs(sign) * shift.unseen for sign, shift in shifts))
    return float(replicates.mean()), error, min(shift.effective_samples for _, shift in shifts)


def _check_request(z: "Evidence", prior: Mapping[str, Distribution]) -> None:
    if not isinstance(prior, Mapping) or not all(isinstance(new, Distribution) for new in prior.values()):
        raise InputError(
            "The new prior must be a dict of NumPyro distributions, such as {'h': dist.Uniform(0.6, 0.8)}."
        )
    for name, new in prior.items():
        if name not in z.priors:
            raise InputError(f"There is no free parameter {name!r}. The model has {listing(z.priors)}.")
        check_distribution(name, new)
        shape = z.samples[name].shape[1:]
        if new.shape() != shape[len(shape) - len(new.shape()) :]:
            raise InputError(f"{name!r} has the shape {shape}, and its new prior has {new.shape()}. Make them match.")


def _refusal(reason: str) -> ReweightingError:
    return ReweightingError(f"Cannot reweight: {reason}. Run the model with the new prior.")


def _shift(z: "Evidence", prior: Mapping[str, Distribution]) -> _Shift:
    owner = " + ".join(z.datasets) or "the constrained prior"
    if not z.reliable:
        raise _refusal(f"the evidence of {owner} is not reliable")
    # Any other site integrates to 1 under any prior: weighing its draws would only add noise.
    weighed = [
        _log_weights(name, z.priors[name], new, z.samples[name]) for name, new in prior.items() if z.priors[name].needed
    ]
    if not weighed:
        return _Shift(0.0, 0.0, z.effective_samples)
    log_weights, log_greatest = (np.sum(part, axis=0) for part in zip(*weighed, strict=True))
    log_mean = logsumexp(log_weights) - math.log(len(log_weights))
    if not np.isfinite(log_mean):
        raise _refusal(f"no sample of {owner} lies within the new prior")

    weights = np.exp(log_weights - log_mean)
    by_ladder = weights.reshape(len(z.replicates.log_z), -1).mean(1)
    # Kish's count, unless the ladders' scatter shows that there are fewer.
    effective = 1 / float(max(np.mean(weights**2) / z.effective_samples, standard_error(by_ladder) ** 2))
    if effective < LEAST_EFFECTIVE_SAMPLES:
        raise _refusal(f"it leaves {effective:.0f} effective samples of {owner}, and needs {LEAST_EFFECTIVE_SAMPLES}")
    log_unseen = log_greatest - log_mean - math.log(z.effective_samples)
    if log_unseen > math.log(MOST_UNSEEN):
        raise _refusal(f"the weights are heavy: the new prior favours a region where {owner} has few samples or none")
    return _Shift(log_mean + by_ladder - 1, math.exp(log_unseen), effective)


def _log_weights(name: str, old: SitePrior, new: Distribution, samples: np.ndarray) -> tuple[np.ndarray, float]:
    """log π'/π of one site at the samples, and the greatest that it is known to be anywhere."""
    if old.parents:
        raise _refusal(
            f"the prior of {name!r} depends on {listing(old.parents)}, and only a hierarchy's top can change"
        )
    if (geometry := supports.geometry(new)) != old.geometry:
        raise _refusal(f"the support of {name!r} is a {old.geometry}, and that of its new prior a {geometry}")
    low, high = map(np.asarray, supports.bounds(new))
    if np.any(low < old.low) or np.any(high > old.high):
        raise _refusal(f"the new prior of {name!r} reaches outside the old one's bounds, {old.low} to {old.high}")

    at_samples = _log_density(new, samples) - old.log_density
    at_draws = _log_density(new, old.draws) - old.draws_log_density
    if not (np.all(at_samples < np.inf) and np.all(at_draws < np.inf)):
        raise _refusal(f"the ratio of the priors of {name!r} is not finite. Check the new prior's arguments")
    if _strays(old, new, samples) or _loses_mass(at_draws):
        raise _refusal(f"the new prior of {name!r} has mass where the old one has next to none")
    return at_samples, max(at_samples.max(), at_draws.max())


def _log_density(new: Distribution, values: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # of values outside the support
        parts = np.asarray(new.log_prob(values)), np.asarray(new.support(values))
    log_density, inside = (part.reshape(len(values), -1) for part in parts)
    return np.where(inside.all(1, keepdims=True), log_density, -np.inf).sum(1)


def _strays(old: SitePrior, new: Distribution, samples: np.ndarray) -> bool:
    """Whether the new prior lies far out in the old one's tails, which could hide a peak of the likelihood."""
    if np.ptp(old.draws_log_density) < 1e-6:  # a flat prior has no tails
        return False
    seen = np.concatenate([old.draws, samples])
    shape = old.draws.shape
    draws = np.asarray(new.sample(new_key(0), shape[: len(shape) - len(new.shape())]))
    return bool(np.max(np.mean((draws < seen.min(0)) | (draws > seen.max(0)), axis=0)) > MOST_STRAY)


def _loses_mass(log_weights: np.ndarray) -> bool:
    """Whether the weights of the old prior's draws clearly fail to average 1, as when its support has a hole."""
    if not abs(log_weights.max()) < math.log(len(log_weights)):  # too narrow a prior for these draws to weigh
        return False
    weights = np.exp(log_weights)
    enough = weights.sum() ** 2 > LEAST_EFFECTIVE_SAMPLES * np.sum(weights**2)
    return bool(enough and abs(weights.mean() - 1) > MOST_STRAY + 5 * standard_error(weights))

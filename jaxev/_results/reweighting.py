"""Evidences under another prior, from the samples at hand: Z' = Z ⟨π'/π⟩, averaged over the posterior.

Samples say nothing of where they never went, so most of this file bounds what they can have missed.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpyro.distributions import Distribution
from scipy.special import expit, logsumexp

from jaxev._arrays import new_key
from jaxev._display.posterior import Posterior
from jaxev._model import supports
from jaxev._model.precision import arithmetic
from jaxev._model.prior_checks import check_priors
from jaxev._model.readout import SitePrior
from jaxev._model.space import Space, check_distribution
from jaxev._model.terms import listing
from jaxev._results.replicates import Replicates
from jaxev._statistics import standard_error
from jaxev.errors import InputError, ReweightingError

LEAST_EFFECTIVE_SAMPLES = 100
MOST_UNSEEN = 0.2  # of Z'. It is counted in the error, and a larger error would not be Gaussian in log Z'
NEW_DRAWS = 16_384  # so that a part of the new prior with a thousandth of its mass is not missed
MOST_PIECES, ALL_PIECES = 32, 512  # of the lines that extend the old density, for an element and for a whole site
HOLE = 25  # a gap where so many of the old prior's draws were due is no accident: e^-25


class Reweightable(Posterior, Protocol):
    @property
    def replicates(self) -> Replicates: ...
    @property
    def effective_samples(self) -> float: ...
    @property
    def prior_mass(self) -> Reweightable | None: ...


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


class _LogWeights(NamedTuple):
    """log π'/π. Those of several sites add."""

    at_samples: np.ndarray
    greatest: float  # at any sample, or draw of the old prior
    at_new_draws: np.ndarray


def reweighted(
    terms: Sequence[tuple[int, Reweightable]], prior: Mapping[str, Distribution]
) -> tuple[float, float, float]:
    """The sum of sign × log Z' over the terms, its error, and the fewest effective samples."""
    _check_request(terms[0][1], prior)
    replicates = np.sum([sign * z.replicates.log_z for sign, z in terms], axis=0)
    # A constraint leaves a different mass of the new prior, and that mass divides every evidence.
    if (mass := terms[0][1].prior_mass) is not None:
        terms = [*terms, (-sum(sign for sign, _ in terms), mass)]
    with arithmetic():
        prior = {name: supports.completed(new) for name, new in prior.items()}
        check_priors(Space(prior))
        shifts = [(sign, _shift(z, prior)) for sign, z in terms]
    replicates += sum(sign * shift.log_z for sign, shift in shifts)
    error = math.hypot(standard_error(replicates), sum(abs(sign) * shift.unseen for sign, shift in shifts))
    return float(replicates.mean()), error, min(shift.effective_samples for _, shift in shifts)


def _check_request(z: Reweightable, prior: Mapping[str, Distribution]) -> None:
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


def _shift(z: Reweightable, prior: Mapping[str, Distribution]) -> _Shift:
    owner = " + ".join(z.datasets) or "the constrained prior"
    if not z.reliable:
        raise _refusal(f"the evidence of {owner} is not reliable")
    # Any other site integrates to 1 under any prior: weighing its draws would only add noise.
    weighed = [
        _log_weights(name, old, prior[name], z.samples[name], seed)
        for seed, (name, old) in enumerate(z.priors.items())
        if name in prior and old.needed
    ]
    if not weighed:
        return _Shift(0.0, 0.0, z.effective_samples)
    log_weights = _LogWeights._make(np.sum(part, axis=0) for part in zip(*weighed, strict=True))
    log_mean = logsumexp(log_weights.at_samples) - math.log(len(log_weights.at_samples))
    if not np.isfinite(log_mean):
        raise _refusal(f"no sample of {owner} lies within the new prior")

    weights = np.exp(log_weights.at_samples - log_mean)
    by_ladder = weights.reshape(len(z.replicates.log_z), -1).mean(1)
    # Kish's count, unless the ladders' scatter shows that there are fewer.
    effective = 1 / float(max(np.mean(weights**2) / z.effective_samples, standard_error(by_ladder) ** 2))
    if effective < LEAST_EFFECTIVE_SAMPLES:
        raise _refusal(f"it leaves {effective:.0f} effective samples of {owner}, and needs {LEAST_EFFECTIVE_SAMPLES}")
    log_unseen = _log_unseen(z, log_weights) - log_mean
    if log_unseen > math.log(MOST_UNSEEN):
        raise _refusal(f"the weights are heavy: the new prior has mass where {owner} has few samples or none")
    return _Shift(log_mean + by_ladder - 1, math.exp(log_unseen), effective)


def _log_unseen(z: Reweightable, log_weights: _LogWeights) -> float:
    """The most that a region without samples can add to Z'/Z, if the likelihood there is no higher than any seen.

    Split it at any weight t. The part below holds about one sample's share of the posterior, so it adds at most t/N.
    The part above adds at most its mass under the new prior, times L_max/Z. The best t gives the bound.
    """
    log_z = z.log_z + (z.prior_mass.log_z if z.prior_mass else 0)  # of the prior before any constraint, as drawn
    above = log_weights.at_new_draws[log_weights.at_new_draws > log_weights.greatest]
    log_ts = np.append(np.sort(above)[::-1], log_weights.greatest)
    with np.errstate(divide="ignore"):
        log_masses = np.log(np.arange(len(log_ts)) / NEW_DRAWS)
    return np.logaddexp(log_ts - math.log(z.effective_samples), log_masses + z.log_likelihood.max() - log_z).min()


def _log_weights(name: str, old: SitePrior, new: Distribution, samples: np.ndarray, seed: int) -> _LogWeights:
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
    draws = np.asarray(new.sample(new_key(seed), (NEW_DRAWS, *samples.shape[1 : samples.ndim - len(new.shape())])))
    return _LogWeights(at_samples, max(at_samples.max(), at_draws.max()), _at_new_draws(old, new, samples, draws))


def _log_density(new: Distribution, values: np.ndarray) -> np.ndarray:
    with warnings.catch_warnings(action="ignore"):  # of values outside the support
        parts = np.asarray(new.log_prob(values)), np.asarray(new.support(values))
    log_density, inside = (part.reshape(len(values), -1) for part in parts)
    return np.where(inside.all(1, keepdims=True), log_density, -np.inf).sum(1)


def _at_new_draws(old: SitePrior, new: Distribution, samples: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """The least that log π'/π can be at these draws of the new prior. π is known only at its own and at the samples."""
    known, wanted = (_stretched(old, values) for values in (np.concatenate([old.draws, samples]), draws))
    knots = _knots(known[: len(old.draws)])
    least, most = _extended(known, np.concatenate([old.draws_log_density, old.log_density]), knots, wanted)
    log_density = _log_density(new, draws)
    # How many of the old prior's draws each new one stands for; no single one may make a hole.
    due = np.exp(np.minimum(least - log_density + math.log(len(old.draws) / len(draws)), 0))
    gaps = map(np.searchsorted, np.sort(known, axis=0).T, wanted.T, strict=True)
    in_hole = np.any([np.bincount(gap, due)[gap] > HOLE for gap in gaps], axis=0)
    return np.where(in_hole, np.inf, log_density - most)


def _stretched(old: SitePrior, values: np.ndarray) -> np.ndarray:
    """A column for each element, logarithmic towards its bounds or infinity, so that a power law there is straight."""
    low, middle, high = np.quantile(old.draws, [0.16, 0.5, 0.84], axis=0)
    free = np.arcsinh((values - middle) / np.where(high > low, (high - low) / 2, 1))
    above, below = (
        np.log(np.where(np.isfinite(gap), np.maximum(gap, np.finfo(gap.dtype).tiny), 1))
        for gap in (values - old.low, old.high - values)
    )
    return np.where(np.isfinite(old.low) | np.isfinite(old.high), above - below, free).reshape(len(values), -1)


def _knots(draws: np.ndarray) -> np.ndarray:
    """Where each piece of a broken line starts: far into the tails, but with several draws on the outermost."""
    pieces = np.clip(ALL_PIECES // draws.shape[1], 2, MOST_PIECES)
    reach = math.log(len(draws) / 4)
    knots = np.quantile(draws, expit(np.linspace(-reach, reach, pieces, endpoint=False)), axis=0)
    knots[0] = -np.inf
    return knots


def _extended(
    known: np.ndarray, values: np.ndarray, knots: np.ndarray, wanted: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that a function may be: a sum of broken lines, one for each column, and its misfit."""

    def basis(points: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(points)), *(np.maximum(points, knot) for knot in knots)])

    coefficients = np.linalg.lstsq(basis(known), values)[0]
    fit, misfit = basis(wanted) @ coefficients, values - basis(known) @ coefficients
    return fit + misfit.min(), fit + misfit.max()

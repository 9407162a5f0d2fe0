"""How far apart the posteriors of one shared parameter lie.

log S sums over all directions, so other terms can cancel a tension in one: a pull against the prior that the datasets
have in common, or latent parameters between a shared one and the data.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from jaxev._results.summary import REACH
from jaxev._results.suspiciousness import sigma_of

PRIOR_MARGIN = 1.2  # for the noise of those quantiles
MOST = 4.5  # in σ. Thousands of samples say nothing of the tails beyond
TRIALS = 5  # for each comparison, so that this test adds at most a fifth to the false alarms


@dataclass(frozen=True)
class Shift:
    """The parameter on which two groups differ most, and the tension after allowing for the search."""

    parameter: str | None = None
    sigma: float = 0.0


def widest_shift(parts: Sequence[Mapping[str, np.ndarray]]) -> Shift:
    """From each group's `tail_quantiles`."""
    gaps = [
        (name, _beyond_prior(a[name], b[name])) for a, b in itertools.combinations(parts, 2) for name in a if name in b
    ]
    if not gaps:
        return Shift()
    name, gap = max(gaps, key=lambda item: item[1].max())
    trials = TRIALS * sum(gap.size for _, gap in gaps)
    return Shift(name, float(sigma_of(math.log(2 * trials) + special.log_ndtr(-min(gap.max(), MOST)))))


@np.errstate(all="ignore")
def _beyond_prior(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A dataset that says little leaves the prior, and a posterior far from that is no tension between the two."""
    first, second, prior = a[0], b[0], a[1]
    from_prior = PRIOR_MARGIN * np.maximum(_gap(first, prior), _gap(second, prior))
    return np.sqrt(np.fmax(_gap(first, second) ** 2 - from_prior**2, 0))


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between the medians, in units of the tails that face each other."""
    lower, upper = np.where(a[1] < b[1], [a, b], [b, a])
    return REACH * (upper[1] - lower[1]) / np.hypot(lower[2] - lower[1], upper[1] - upper[0])

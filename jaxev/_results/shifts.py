"""How far apart two posteriors lie in the parameters that they share.

log S sums over everything, so other terms can cancel a tension: a pull against the prior that the datasets have in
common, or latent parameters between a shared one and the data. A shift sees the shared parameters alone.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from jaxev._display.posterior import Posterior

REACH = 2.5  # in σ: a tail's width is taken from this quantile, so that skew and lesser modes count
PRIOR_MARGIN = 1.2  # for the noise of those quantiles
LEAST_P = 2 * special.ndtr(-4.5)  # thousands of samples say nothing of the tails beyond
SHARE = 0.1  # of the false alarms, that the single parameters may add; and as much for their best combination
MANY = 10  # shared elements
MOST_COMBINED, FITTED = 64, 2048  # elements, and the samples that choose their combination


@dataclass(frozen=True)
class Shift:
    """The parameters in which two groups differ most, and the tension after allowing for the search."""

    parameters: tuple[str, ...] = ()
    sigma: float = 0.0


@dataclass(frozen=True, eq=False)
class Draws:
    """Of each parameter that some datasets read, in rows: from the posterior, and from the constrained prior."""

    posterior: Mapping[str, np.ndarray]
    prior: Mapping[str, np.ndarray]

    @staticmethod
    def of(posterior: Posterior, mass: Posterior | None) -> Draws:
        read = {name: prior.draws for name, prior in posterior.priors.items() if prior.needed and not prior.periodic}
        return Draws({name: posterior.samples[name] for name in read}, mass.samples if mass else read)

    @functools.cached_property
    def quantiles(self) -> dict[str, np.ndarray]:
        """Shaped (2, 3, elements): the posterior's and the prior's."""
        return {
            name: np.stack([_quantiles(_columns(each, [name])) for each in (self.posterior, self.prior)])
            for name in self.posterior
        }

    def along(self, names: Sequence[str], direction: np.ndarray) -> np.ndarray:
        """Likewise, of one combination."""
        return np.stack(
            [_quantiles(_columns(each, names) @ direction[:, None]) for each in (self.posterior, self.prior)]
        )

    def moments(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        step = -(-len(self.posterior[names[0]]) // FITTED)
        x = _columns({name: self.posterior[name][::step] for name in names}, names)
        return x.mean(0), np.cov(x.T)


def _columns(draws: Mapping[str, np.ndarray], names: Sequence[str]) -> np.ndarray:
    return np.hstack([draws[name].reshape(len(draws[name]), -1) for name in names], dtype=float)


def _quantiles(x: np.ndarray) -> np.ndarray:
    return np.quantile(x, special.ndtr([-REACH, 0, REACH]), axis=0)


@np.errstate(all="ignore")
def widest_shift(parts: Sequence[Draws]) -> Shift:
    pairs = list(itertools.combinations(parts, 2))
    p, names = min((test for pair in pairs for test in _tests(*pair)), default=(1.0, ()))
    return Shift(names, abs(float(special.ndtri(min(p * len(pairs) / SHARE, 1) / 2))))


@np.errstate(all="ignore")
def shared_directions(whole: Draws, parts: Sequence[Draws]) -> float:
    """About the most that d could be for other data, from the widths of the shared parameters; zero if they are few.

    A Gaussian whose variance is r times its prior's adds 1 - r² to d_G, on average over the data.
    """
    names = [name for name in whole.quantiles if sum(name in part.quantiles for part in parts) > 1]
    if sum(whole.quantiles[name].shape[-1] for name in names) < MANY:
        return 0.0

    def directions(draws: Draws) -> float:
        widths = (np.ptp(draws.quantiles[name], axis=1) for name in names if name in draws.quantiles)
        return sum(np.fmax(1 - (posterior / prior) ** 4, 0).sum() for posterior, prior in widths)

    return float(sum(map(directions, parts)) - directions(whole))


def _tests(a: Draws, b: Draws) -> Iterator[tuple[float, tuple[str, ...]]]:
    """A p-value for each parameter, which allows for the others; and one for Fisher's linear discriminant."""
    gaps = {name: _beyond_prior(a.quantiles[name], b.quantiles[name]) for name in a.quantiles if name in b.quantiles}
    names, count = tuple(gaps), sum(gap.size for gap in gaps.values())
    for name, gap in gaps.items():
        yield count * max(2 * special.ndtr(-gap.max()), LEAST_P), (name,)
    if not 1 < count <= MOST_COMBINED:
        return
    (first, own), (second, other) = a.moments(names), b.moments(names)
    scale = np.sqrt(np.diag(own + other)) + np.finfo(float).tiny
    correlation, difference = np.nan_to_num((own + other) / scale / scale[:, None]), (first - second) / scale
    direction = np.linalg.lstsq(correlation, np.nan_to_num(difference), rcond=1e-12)[0]
    if direction @ difference > count:  # or else it is less than chance gives
        (gap,) = _beyond_prior(a.along(names, direction / scale), b.along(names, direction / scale))
        yield count * LEAST_P + stats.chi2.sf(gap**2, count), names


def _beyond_prior(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A dataset that says little leaves the prior, and a posterior far from that is no tension between the two."""
    first, second, prior = a[0], b[0], a[1]
    from_prior = PRIOR_MARGIN * np.maximum(_gap(first, prior), _gap(second, prior))
    return np.sqrt(np.fmax(_gap(first, second) ** 2 - from_prior**2, 0))


def _gap(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between the medians, in units of the tails that face each other."""
    lower, upper = np.where(a[1] < b[1], [a, b], [b, a])
    return REACH * (upper[1] - lower[1]) / np.hypot(lower[2] - lower[1], upper[1] - upper[0])

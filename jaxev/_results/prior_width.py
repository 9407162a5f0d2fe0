"""log R over a range of widths of one parameter's prior."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpyro.distributions import Distribution, Uniform

from jaxev._display.posterior import check_sampled
from jaxev._model.precision import arithmetic
from jaxev._model.readout import SitePrior
from jaxev._model.terms import listing
from jaxev._results.evidence import Evidence
from jaxev._results.reweighting import ReweightedRatio
from jaxev.errors import InputError, ReweightingError

POINTS = 16


def scan_widths(
    joint: Evidence,
    reweight: Callable[[Mapping[str, Distribution]], ReweightedRatio],
    parameter: str,
    widths: Sequence[float] | None,
    prior: Callable[[float], Distribution] | None,
) -> np.ndarray:
    """Rows of width, log R and its error. The last two are NaN where `reweight` refuses."""
    check_sampled(joint)
    if parameter not in joint.priors:
        raise InputError(f"There is no free parameter {parameter!r}. The model has {listing(joint.priors)}.")
    old, samples = joint.priors[parameter], joint.samples[parameter]
    grid = _default_widths(old, samples) if widths is None else np.sort(np.asarray(widths, float))
    if not (grid.size and np.all(np.isfinite(grid) & (grid > 0))):
        raise InputError(f"widths must be a list of positive numbers, not {widths!r}.")
    family = prior or functools.partial(_uniform, old, np.median(samples, axis=0))

    figures, reason = np.full((len(grid), 2), np.nan), None
    for index, width in enumerate(grid):
        try:
            with arithmetic():
                figures[index] = reweight({parameter: family(width)})[:2]
        except ReweightingError as refusal:
            reason = refusal
    if np.isnan(figures[:, 0]).all():
        raise ReweightingError(f"The samples support none of these widths. {reason}")
    return np.column_stack([grid, figures])


def _default_widths(old: SitePrior, samples: np.ndarray) -> np.ndarray:
    """From about the posterior's width to the old prior's."""
    low, high = np.quantile(old.draws, [0.01, 0.99], axis=0)
    widest = np.where(np.isfinite(old.high - old.low), old.high - old.low, high - low).min()
    return np.geomspace(min(2 * samples.std(0).max(), widest / 2), widest, POINTS)


def _uniform(old: SitePrior, centre: np.ndarray, width: float) -> Distribution:
    """About the centre, but slid to stay within the old bounds where it fits."""
    low = np.maximum(np.minimum(centre - width / 2, old.high - width), old.low)
    fits = width <= old.high - old.low
    return Uniform(
        low, np.where(fits, np.minimum(low + width, old.high), low + width)
    )  # rounding must not pass a bound

"""How log R depends on the prior."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from numpyro.distributions import Distribution, Uniform

from jaxev._display.plots.canvas import ALARM, BLUE, GREY, WIDTH, Labels, new_figure, shown, styled
from jaxev._display.posterior import check_sampled
from jaxev._model.precision import arithmetic
from jaxev._model.readout import SitePrior
from jaxev._model.terms import listing
from jaxev._results.consistency import Consistency, Request
from jaxev._results.ratio import joined
from jaxev.errors import InputError, ReweightingError

POINTS = 16


@styled()
def log_r_by_width(
    r: Consistency,
    parameter: str,
    widths: Sequence[float] | None,
    prior: Callable[[float], Distribution] | None,
    between: Request | None,
    labels: Labels,
) -> Figure:
    ratio = r.overall if between is None else r[between]
    joint = r.evidences[joined(r.datasets, ratio.groups)]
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
                figures[index] = r.reweight({parameter: family(width)}, between)[:2]
        except ReweightingError as refusal:
            reason = refusal
    refused = np.isnan(figures[:, 0])
    if refused.all():
        raise ReweightingError(f"The samples support none of these widths. {reason}")

    figure = new_figure(0.6 * WIDTH, 3, ratio.reliable)
    axes = figure.subplots()
    axes.errorbar(
        grid, figures[:, 0], figures[:, 1], fmt="o-", color=BLUE, markersize=3, linewidth=1, label="reweighted"
    )
    axes.axhline(ratio.log_r, color=GREY, linewidth=1, linestyle="--", label="prior of the run")
    if refused.any():
        at_foot = axes.get_xaxis_transform()
        axes.plot(
            grid[refused], [0.04] * refused.sum(), "x", color=ALARM, markersize=4, transform=at_foot, label="refused"
        )
    kind = "prior" if prior else "uniform prior"
    axes.set(xscale="log", xlabel=f"width of the {kind} on {shown(parameter, labels)}", ylabel=r"$\ln R$")
    axes.set_title(shown(ratio.label, labels))
    axes.margins(y=0.12)
    axes.legend(loc="best")
    return figure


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

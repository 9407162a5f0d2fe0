"""Whether datasets agree, at a glance."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from jaxev._display.plots.canvas import BLUE, COLOURS, GREY, INK, ORANGE, Labels, new_figure, shown, styled
from jaxev._display.plots.corner import Corner, Gaussian, chosen, side
from jaxev._display.posterior import Column, Posterior, columns
from jaxev._model.model import Subset

MOST_ROWS = 15
DASHES = {True: "--", False: ":"}  # by whether a Gaussian passed its checks
GAUSSIAN = {True: "Gaussian", False: "Gaussian, not trusted"}
Posteriors = Mapping[Subset, Mapping[str, Column]]


class Row(NamedTuple):
    """One comparison."""

    groups: tuple[Subset, ...]
    log_r: float
    error: float
    gaussian_log_r: float
    gaussian_reliable: bool


class Table(NamedTuple):
    """Every comparison, and the posterior of each group in them."""

    rows: Sequence[Row]
    widest: tuple[Subset, ...]  # the groups whose posteriors are shown
    whole: Subset  # and those together
    posteriors: Mapping[Subset, Posterior]
    gaussians: Mapping[Subset, Gaussian]
    reliable: bool


@styled()
def agreement(table: Table, parameters: Sequence[str] | None, labels: Labels) -> Figure:
    groups, whole = _most_at_odds(table), table.whole
    separate, joint = (
        {group: _constrained(table.posteriors[group]) for group in groups},
        _constrained(table.posteriors[whole]),
    )
    free = [name for name, column in joint.items() if column.site in table.posteriors[whole].priors]
    if parameters is None:
        disputed = chosen(None, sorted(free, key=lambda name: -_dispute(name, separate)))
        parameters = [name for name in free if name in disputed]
    names = chosen(parameters, list(joint))
    lowest = np.argsort([ratio.log_r for ratio in table.rows])[:MOST_ROWS]

    heights = side(len(names)), 1 + 0.22 * len(lowest)
    figure = new_figure(max(heights[0] + 0.4, 5.5), sum(heights), table.reliable)
    above, below = figure.subfigures(2, squeeze=False, height_ratios=heights).flat
    posteriors = separate | {whole: joint}
    corner = Corner(above, {name: _limits(name, posteriors, joint[name]) for name in names}, labels)
    handles = _overlay(corner, posteriors, table.gaussians, [*(_name(group, labels) for group in groups), "together"])

    counts = (len(groups), len(table.widest), "datasets"), (len(names), len(free), "parameters")
    title = "\n".join(
        ["68% and 95% regions", *(f"{some} of {every} {what}" for some, every, what in counts if some < every)]
    )
    place: Any = "upper right" if len(names) > 1 else "outside right upper"
    above.legend(list(handles), list(handles.values()), loc=place, title=title, title_fontsize=8, alignment="left")
    _log_rs(below.subplots(), [table.rows[index] for index in sorted(lowest.tolist())], len(table.rows), labels)
    return figure


def _overlay(
    corner: Corner, posteriors: Posteriors, gaussians: Mapping[Subset, Gaussian], names: Sequence[str]
) -> dict[Artist, str]:
    """Draw the posteriors, the last in black, and return the legend's entries."""
    legend: dict[Artist, str] = {}
    for group, name, colour in zip(posteriors, names, (*COLOURS[: len(names) - 1], INK), strict=True):
        gaussian = gaussians[group]
        corner.add_samples(posteriors[group], colour)
        corner.add_gaussian(gaussian, posteriors[group], [0.95], color=colour, ls=DASHES[gaussian.reliable], lw=1)
        legend[Patch(color=colour, alpha=0.6)] = name
    for trusted in sorted({gaussians[group].reliable for group in posteriors}, reverse=True):
        legend[Line2D([], [], color=INK, ls=DASHES[trusted], lw=1)] = f"95% {GAUSSIAN[trusted]}"
    return legend


def _most_at_odds(table: Table) -> list[Subset]:
    """The groups of the widest comparison; if there are more than colours, those with the lowest log R in any."""
    groups = table.widest
    lowest = sorted(groups, key=lambda group: sorted(ratio.log_r for ratio in table.rows if group in ratio.groups))
    return [group for group in groups if group in lowest[: len(COLOURS)]]


def _constrained(z: Posterior) -> dict[str, Column]:
    unread = {name for name, prior in z.priors.items() if not prior.needed}
    return {label: column for label, column in columns(z).items() if column.varies and column.site not in unread}


def _dispute(name: str, posteriors: Posteriors) -> float:
    """The largest gap between two posteriors' means, in standard deviations; -1 if the parameter is not shared."""
    pairs = itertools.combinations([found[name].unwrapped() for found in posteriors.values() if name in found], 2)
    return max((abs(a.mean() - b.mean()) / np.hypot(a.std(), b.std()) for a, b in pairs), default=-1)


def _limits(name: str, posteriors: Posteriors, joint: Column) -> tuple[float, float]:
    """Every posterior, but of one that is far wider than the joint, only as much as shows where it lies."""
    low, high = np.quantile(joint.values, [0.001, 0.999])
    ends = []
    for values in (found[name].values for found in posteriors.values() if name in found):
        lowest, lower, upper, highest = np.quantile(values, [0.001, 0.16, 0.84, 0.999])
        reach = 2 * (high - low)
        ends += [max(lowest, min(low, upper) - reach), min(highest, max(high, lower) + reach)]
    margin = 0.05 * np.ptp(ends)
    return max(min(ends) - margin, joint.low), min(max(ends) + margin, joint.high)


def _name(group: Subset, labels: Labels) -> str:
    return "+".join(shown(name, labels) for name in group) if len(group) < 4 else f"{len(group)} datasets"


def _log_rs(axes: Axes, ratios: Sequence[Row], total: int, labels: Labels) -> None:
    rows = np.arange(len(ratios))
    exact, errors, gaussian = np.transpose([(r.log_r, r.error, r.gaussian_log_r) for r in ratios])
    trusted = np.array([r.gaussian_reliable for r in ratios])
    axes.axvline(0, color=GREY, linewidth=0.8)
    axes.errorbar(exact, rows, xerr=np.nan_to_num(errors, posinf=0), fmt="o", color=BLUE, markersize=4, label="exact")
    for among, fill, label in ((trusted, ORANGE, GAUSSIAN[True]), (~trusted, "white", GAUSSIAN[False])):
        if among.any():
            axes.plot(
                gaussian[among],
                rows[among],
                "D",
                color=ORANGE,
                markerfacecolor=fill,
                markersize=7,
                zorder=1.9,
                label=label,
            )
    names = [
        " vs ".join(_name(g, labels) for g in r.groups) if len(r.groups) < 4 else f"all {len(r.groups)}" for r in ratios
    ]
    axes.set_yticks(rows, names)
    axes.set_ylim(len(ratios) - 0.4, -0.6)
    axes.set_xlabel(r"$\ln R$" + f" (the lowest {len(ratios)} of {total})" * (len(ratios) < total))
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, borderaxespad=0, columnspacing=1, handletextpad=0.3)

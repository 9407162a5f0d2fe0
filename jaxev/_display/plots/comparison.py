"""Which model the data prefer."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from jaxev._display.plots.canvas import BLUE, GREY, INK, WIDTH, Labels, new_figure, shown, styled


class Row(NamedTuple):
    probability: float
    probability_error: float
    prior_probability: float
    log_odds: float  # against the best
    log_odds_error: float


@styled()
def probabilities(models: Mapping[str, Row], thresholds: Iterable[float], reliable: bool, labels: Labels) -> Figure:
    """The best model comes first. `thresholds` are the log odds of a weak, a moderate and a strong preference."""
    names, rows = list(models), np.arange(len(models))
    shares, share_errors, priors, log_odds, errors = np.transpose(list(models.values()))
    figure = new_figure(WIDTH, 1.1 + 0.28 * len(names), reliable)
    left, right = figure.subplots(1, 2, sharey=True)
    bars = left.barh(
        rows, shares, 0.6, xerr=np.nan_to_num(share_errors, posinf=0), color=BLUE, error_kw={"linewidth": 1}
    )
    left.bar_label(bars, list(map(_probability, shares)), padding=4, size=8)
    left.plot(priors, rows - 0.4, "v", color=GREY, markersize=4, label="prior")
    left.set(xlabel="posterior probability", xlim=(0, 1.25), xticks=np.linspace(0, 1, 5), ylim=(len(names) - 0.4, -0.7))
    left.set_yticks(rows, [shown(name, labels) for name in names])
    left.legend(loc="lower right", bbox_to_anchor=(1, 1), borderaxespad=0, handletextpad=0)

    # Probabilities of 1e-3 and 1e-30 look alike, so the odds stand beside them.
    for least in thresholds:
        right.axvline(-least, color=GREY, linewidth=0.6, linestyle=":")
    right.axvline(0, color=GREY, linewidth=0.8)
    right.errorbar(log_odds, rows, xerr=np.nan_to_num(errors, posinf=0), fmt="o", color=INK, markersize=4, linewidth=1)
    right.set_xlabel("log odds against the best")
    right.set_title("dotted: weak, moderate, strong", loc="right", size=8)
    return figure


def _probability(share: float) -> str:
    return "> 0.999" if share > 0.999 else "< 0.001" if share < 0.001 else f"{share:.3f}"

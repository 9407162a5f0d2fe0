"""How log R depends on the prior."""

import numpy as np
from matplotlib.figure import Figure

from jaxev._display.plots.canvas import ALARM, BLUE, GREY, WIDTH, Labels, new_figure, shown, styled


@styled()
def log_r_by_width(
    scan: np.ndarray, log_r: float, *, title: str, parameter: str, uniform: bool, reliable: bool, labels: Labels
) -> Figure:
    """`scan` has rows of width, log R and its error, with NaN for a refusal. `log_r` is that of the run itself."""
    grid, log_rs, errors = scan.T
    refused = np.isnan(log_rs)
    figure = new_figure(0.6 * WIDTH, 3, reliable)
    axes = figure.subplots()
    axes.errorbar(grid, log_rs, errors, fmt="o-", color=BLUE, markersize=3, linewidth=1, label="reweighted")
    axes.axhline(log_r, color=GREY, linewidth=1, linestyle="--", label="prior of the run")
    if refused.any():
        at_foot = axes.get_xaxis_transform()
        axes.plot(
            grid[refused], [0.04] * refused.sum(), "x", color=ALARM, markersize=4, transform=at_foot, label="refused"
        )
    kind = "uniform prior" if uniform else "prior"
    axes.set(xscale="log", xlabel=f"width of the {kind} on {shown(parameter, labels)}", ylabel=r"$\ln R$")
    axes.set_title(shown(title, labels))
    axes.margins(y=0.12)
    axes.legend(loc="best")
    return figure

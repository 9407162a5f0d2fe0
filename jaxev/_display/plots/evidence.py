"""How one run went."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxev._display.plots.canvas import BLUE, GREY, WIDTH, new_figure, styled
from jaxev._display.table import with_error


class Ladder(NamedTuple):
    betas: np.ndarray
    integrand: np.ndarray
    swap_rates: np.ndarray


@styled()
def convergence(ladder: Ladder, history: np.ndarray, log_z: float, error: float, reliable: bool) -> Figure:
    """`history` has rows of evaluations, log Z and error."""
    figure = new_figure(WIDTH, 2.5, reliable)
    curve, swaps, checks = figure.subplots(1, 3)
    _integrand(curve, ladder)
    _swap_rates(swaps, ladder)
    _history(checks, history)
    checks.axhline(log_z, color=GREY, linewidth=0.8)
    checks.set_title(rf"$\ln Z$ = {with_error(log_z, error)}".replace("-", "−"))
    return figure


def _integrand(axes: Axes, run: Ladder) -> None:
    axes.plot(run.betas, run.integrand, "o-", color=BLUE, markersize=3, linewidth=1)
    axes.set(title="Thermodynamic integrand", xlabel=r"$\beta$", ylabel=r"$\langle \ln(\pi L / q) \rangle_\beta$")
    if run.betas[1] < 1e-3:  # the rungs crowd towards zero
        axes.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(run.betas[1])))
        axes.xaxis.get_major_locator().set_params(numticks=5)  # type: ignore[call-arg]
    # Far out in the reference's tails the first value can dwarf all the others.
    rest = run.integrand[1:]
    if rest[0] - run.integrand[0] > 20 * np.ptp(rest) > 0:
        axes.set_ylim(rest.min() - np.ptp(rest), rest.max() + 0.1 * np.ptp(rest))
        axes.text(0.96, 0.04, rf"{run.integrand[0]:.3g} at $\beta = 0$", transform=axes.transAxes, ha="right", size=8)


def _swap_rates(axes: Axes, run: Ladder) -> None:
    axes.bar(np.arange(1, len(run.swap_rates) + 1), run.swap_rates, color=BLUE, width=0.7)
    axes.set(title="Swaps between rungs", xlabel=r"gap, from $\beta = 0$", ylabel="share accepted", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _history(axes: Axes, history: np.ndarray) -> None:
    evaluations, log_z, error = history[np.isfinite(history).all(1)].T
    axes.errorbar(evaluations, log_z, error, fmt="o", color=BLUE, markersize=3, linewidth=1)
    axes.set(xlabel="evaluations", ylabel=r"$\ln Z$ at each check")
    axes.set_xlim(0, 1.1 * evaluations.max(initial=1))
    axes.xaxis.set(major_locator=MaxNLocator(3), major_formatter=EngFormatter(sep=""))

"""How one run went."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from jaxev._display.plots.canvas import BLUE, GREY, WIDTH, new_figure, styled
from jaxev._display.posterior import check_sampled
from jaxev._display.table import with_error
from jaxev._results.evidence import Diagnostics, Evidence
from jaxev.errors import InputError


@styled()
def convergence(z: Evidence) -> Figure:
    if z.diagnostics is None:
        raise InputError("The likelihood is a constant, so there was no run to plot.")
    check_sampled(z)
    figure = new_figure(WIDTH, 2.5, z.reliable)
    curve, swaps, history = figure.subplots(1, 3)
    _integrand(curve, z.diagnostics)
    _swap_rates(swaps, z.diagnostics)
    _history(history, z.diagnostics)
    history.axhline(z.log_z, color=GREY, linewidth=0.8)
    history.set_title(rf"$\ln Z$ = {with_error(z.log_z, z.error)}".replace("-", "−"))
    return figure


def _integrand(axes: Axes, run: Diagnostics) -> None:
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


def _swap_rates(axes: Axes, run: Diagnostics) -> None:
    axes.bar(np.arange(1, len(run.swap_rates) + 1), run.swap_rates, color=BLUE, width=0.7)
    axes.set(title="Swaps between rungs", xlabel=r"gap, from $\beta = 0$", ylabel="share accepted", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def _history(axes: Axes, run: Diagnostics) -> None:
    evaluations, log_z, error = run.history[np.isfinite(run.history).all(1)].T
    axes.errorbar(evaluations, log_z, error, fmt="o", color=BLUE, markersize=3, linewidth=1)
    axes.set(xlabel="evaluations", ylabel=r"$\ln Z$ at each check")
    axes.set_xlim(0, 1.1 * evaluations.max(initial=1))
    axes.xaxis.set(major_locator=MaxNLocator(3), major_formatter=EngFormatter(sep=""))

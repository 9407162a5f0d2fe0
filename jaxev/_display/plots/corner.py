"""Posteriors, pair by pair. GetDist estimates the densities, with its corrections at the priors' bounds."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.figure import Figure, FigureBase
from matplotlib.ticker import MaxNLocator

from jaxev._display.exports import getdist_samples
from jaxev._display.plots.canvas import BLUE, Labels, new_figure, shown, styled
from jaxev._display.posterior import Column
from jaxev._model.terms import listing
from jaxev.errors import InputError

SHARES = np.array([0.95, 0.68])
DEFAULT_PARAMETERS, MOST_PARAMETERS = 4, 10


class Gaussian(Protocol):
    """A multivariate normal, with its elements in the order of `names`."""

    @property
    def names(self) -> tuple[str, ...]: ...
    @property
    def centre(self) -> np.ndarray: ...
    @property
    def widths(self) -> np.ndarray: ...
    @property
    def covariance(self) -> np.ndarray: ...
    @property
    def reliable(self) -> bool: ...


class Corner:
    """Marginals on the diagonal and pairs below it."""

    def __init__(self, figure: FigureBase, limits: Mapping[str, tuple[float, float]], labels: Labels) -> None:
        self.names, self.limits = list(limits), limits
        grid = figure.add_gridspec(len(limits), len(limits))
        self.panels: dict[tuple[str, str], Axes] = {}
        for (column, x), (row, y) in itertools.combinations_with_replacement(enumerate(limits), 2):
            axes = self.panels[x, y] = figure.add_subplot(grid[row, column])
            axes.set(xlim=limits[x], ylim=(0, 1.1) if x == y else limits[y])
            axes.set(xlabel=shown(x, labels), ylabel="" if x == y else shown(y, labels))
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(4, prune="both"))
                axis.label.set_fontsize(min(9, 9 * 80 / len(limits) / max(len(axis.label.get_text()), 1)))
            axes.tick_params("x", labelrotation=45 if len(limits) > 2 else 0)
            axes.label_outer()
            if x == y:
                axes.set_yticks([])
        figure.align_labels()

    def add_samples(self, found: Mapping[str, Column], colour: str) -> None:
        """A parameter that is absent is unconstrained, so its partner's contours are bands."""
        keys = {name: f"p{index}" for index, name in enumerate(self.names) if name in found}
        if not keys:
            return
        samples = getdist_samples({key: found[name] for name, key in keys.items()})
        for (x, y), axes in self.panels.items():
            present = [keys[name] for name in dict.fromkeys((x, y)) if name in keys]
            if not present:
                continue
            density = samples.get2DDensity(*present) if len(present) == 2 else samples.get1DDensity(*present)
            if x == y:
                axes.plot(density.x, density.P / density.P.max(), color=colour, linewidth=1.2)
                continue
            if len(present) == 2:
                surface = density.x, density.y, density.P
            elif x in keys:
                surface = density.x, self.limits[y], np.stack([density.P] * 2)
            else:
                surface = self.limits[x], density.x, np.column_stack([density.P] * 2)
            _contours(axes, surface, density.getContourLevels(SHARES), colour)

    def add_gaussian(self, gaussian: Gaussian, among: Collection[str], shares: Sequence[float], **style: Any) -> None:
        index = {name: gaussian.names.index(name) for name in self.names if name in gaussian.names and name in among}
        angles = np.linspace(0, 2 * np.pi, 200)
        for (x, y), axes in self.panels.items():
            if x not in index or y not in index:
                continue
            pair = [index[x], index[y]]
            (x0, y0), (x_width, y_width) = gaussian.centre[pair], gaussian.widths[pair]
            if not x_width * y_width > 0:
                continue
            if x == y:
                steps = np.linspace(-4, 4, 200)
                axes.plot(x0 + x_width * steps, np.exp(-(steps**2) / 2), **style)
                continue
            phase = np.arccos(np.clip(gaussian.covariance[*pair] / x_width / y_width, -1, 1))
            for radius in np.sqrt(-2 * np.log1p(-np.array(shares))):
                axes.plot(
                    x0 + radius * x_width * np.cos(angles), y0 + radius * y_width * np.cos(angles + phase), **style
                )


def _contours(axes: Axes, surface: tuple[Any, ...], levels: np.ndarray, colour: str) -> None:
    levels = np.unique(levels)
    axes.contourf(*surface, levels=[*levels, np.inf], colors=[to_rgba(colour, 0.2), to_rgba(colour, 0.5)])
    axes.contour(*surface, levels=levels, colors=colour, linewidths=0.4)


def chosen(parameters: Sequence[str] | None, available: Sequence[str]) -> list[str]:
    """The parameters that were asked for, or else the first few."""
    if not available:
        raise InputError("There is no constrained parameter to plot.")
    if parameters is None:
        return list(available[:DEFAULT_PARAMETERS])
    parameters = [parameters] if isinstance(parameters, str) else parameters
    if not 0 < len(parameters) <= MOST_PARAMETERS or set(parameters) - set(available):
        raise InputError(f"Choose a list of 1 to {MOST_PARAMETERS} of {listing(available)}, not {parameters!r}.")
    return list(dict.fromkeys(parameters))


def side(parameters: int) -> float:
    """A corner's height, in inches."""
    return 1.6 + 1.25 * parameters


@styled()
def gaussian(result: Gaussian, parameters: Sequence[str] | None, labels: Labels) -> Figure:
    ranges = {
        name: (centre - 4 * width, centre + 4 * width)
        for name, centre, width in zip(result.names, result.centre, result.widths, strict=True)
        if width > 0
    }
    names = chosen(parameters, list(ranges))
    figure = new_figure(side(len(names)), side(len(names)), result.reliable)
    Corner(figure, {name: ranges[name] for name in names}, labels).add_gaussian(
        result, names, SHARES.tolist(), color=BLUE
    )
    return figure

"""Which sampler is quickest."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import NullFormatter

from jaxev._display.plots.canvas import COLOURS, GREY, WIDTH, Labels, new_figure, shown, styled

COLUMNS = 4


class Row(NamedTuple):
    """One sampler at one effort on one problem. `jaxev.Benchmark.rows` has fields of the same names."""

    problem: str
    sampler: str
    effort: float
    runs: int
    scatter: float
    rms_error: float
    warm_seconds: float
    work: float
    seconds_to_target: float


@styled()
def error_against_time(
    rows: Sequence[Row], samplers: Sequence[str], truths: Mapping[str, float], target_error: float, labels: Labels
) -> Figure:
    problems = list(dict.fromkeys(row.problem for row in rows))
    marks = zip(itertools.cycle(COLOURS), itertools.cycle("os^Dv<>"))
    styles: dict[str, Any] = {
        name: {"color": c, "marker": m, "markersize": 4} for name, (c, m) in zip(samplers, marks, strict=False)
    }
    height, width = -(-len(problems) // COLUMNS), min(len(problems), COLUMNS)
    figure = new_figure(WIDTH, 1.2 + (2.2 if height == 1 else 1.5) * height, reliable=True)
    panels = figure.subplots(height, width, sharey=True, squeeze=False).ravel()
    for panel, problem in zip(panels, problems, strict=False):
        known = math.isfinite(truths[problem])
        panel.axhline(target_error, color=GREY, linewidth=0.8)
        for sampler, style in styles.items():
            own = sorted((r for r in rows if (r.problem, r.sampler) == (problem, sampler)), key=lambda r: r.effort)
            points = np.array([(r.warm_seconds, r.rms_error if known else r.scatter) for r in own]).reshape(-1, 2)
            panel.plot(*points.T, linewidth=1, **style)
            if own and own[-1].work > 1:
                ahead = np.array([points[-1], (own[-1].seconds_to_target, target_error)])
                panel.plot(*ahead.T, ":", color=style["color"], linewidth=0.8)
        times = [t for r in rows if r.problem == problem for t in (r.warm_seconds, r.seconds_to_target) if t > 0] or [1]
        panel.set(xscale="log", yscale="log", xlim=(min(times) / 4, max(times) * 4))
        panel.xaxis.set_minor_formatter(NullFormatter())
        panel.set_title(shown(problem, labels) + ("" if known else " (scatter)"))
    for panel in panels[len(problems) :]:
        panel.remove()
    figure.supxlabel("warm seconds (dotted: extrapolated to the target)", size=9)
    figure.supylabel(("RMS error" if any(map(math.isfinite, truths.values())) else "scatter") + " of $\\ln Z$", size=9)
    handles = [Line2D([], [], **style) for style in styles.values()]
    answered = {row.sampler for row in rows if row.runs > 1}
    names = [shown(name, labels) + " (failed)" * (name not in answered) for name in styles]
    figure.legend(handles, names, loc="outside upper center", ncols=6)
    return figure

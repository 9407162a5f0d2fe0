"""Where the search for modes starts its climbs."""

import jax

from jaxev.arrays import Array, finite, split, uniform, xp
from jaxev.model.chart import rechart
from jaxev.model.target import Target
from jaxev.tempering.probing import draw_prior, evaluate
from jaxev.tempering.state import Run

LINES, LINE_POINTS = 32, 128
CENTRAL_LINES = 4
WORST_COVERED = 16


def starts(target: Target, run: Run, key: Array, count: int) -> Array:
    """Suspects first: summits on lines, the worst covered samples, known summits. Then annealed points and prior draws in turn."""
    draw_key, stock_key, line_key = split(key, 3)
    scout, chart = run.scout, run.reference.chart
    rows, size, d = scout.stock.shape
    draws = draw_prior(target, chart, draw_key, count // 2)
    picks = (uniform(stock_key, count // 2) * xp.minimum(scout.steps, rows) * size).astype(int)
    charts = jax.tree.map(lambda a: a[picks // size], scout.stock_charts)
    annealed = rechart(scout.stock.reshape(-1, d)[picks], run.edges, charts, chart)
    pool = run.pool.x.reshape(WORST_COVERED, -1, d)
    worst = pool[xp.arange(WORST_COVERED), xp.argmax(run.pool.ratio.reshape(WORST_COVERED, -1), axis=1)]
    others = xp.stack([annealed, draws], axis=1).reshape(-1, d)
    return xp.concatenate([_summits_on_lines(target, run, line_key, draws), worst, run.search.summits, others])[:count]


def _summits_on_lines(target: Target, run: Run, key: Array, draws: Array) -> Array:
    """The best second summit on each of some lines through the known modes.

    Modes often differ in one parameter, as a period and its alias do, or mirror each other in the prior's centre,
    and their basins can be far too small for random starts. So lines run along the axes, or through that centre.
    """
    d, mixture, lines = draws.shape[1], run.reference.mixture, xp.arange(LINES)
    which, offset = uniform(key, 2, LINES)
    origins = run.reference.flow.to_x(mixture.components.mean[(which * mixture.size).astype(int)])[0][:, None]
    grid = ((xp.arange(LINE_POINTS) + offset[:, None]) / LINE_POINTS)[..., None]

    low, centre, high = xp.quantile(draws, xp.array([0.01, 0.5, 0.99]), axis=0)
    reach = xp.where(run.edges.bounded, 1.1, 2)
    axis = (run.search.passes * (LINES - CENTRAL_LINES) + lines)[:, None, None] % d == xp.arange(d)
    along_axis = xp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    # The centre is known only as well as the draws fix it, which would be too roughly for a narrow basin.
    centre = xp.where(abs(centre) < (high - low) / len(draws) ** 0.5, 0, centre)
    through_centre = centre + (5 * grid - 2.5) * (origins - centre)
    points = xp.where((lines >= LINES - CENTRAL_LINES)[:, None, None], through_centre, along_axis)

    found = evaluate(target, run.reference.chart, points.reshape(-1, d))
    height = finite(found.log_prior + found.log_like, -xp.inf).reshape(LINES, -1)
    summit = (height >= xp.roll(height, 1, axis=1)) & (height > xp.roll(height, -1, axis=1))
    distance = xp.where(summit, abs(points - origins).sum(-1), xp.inf)
    summit &= distance > distance.min(axis=1, keepdims=True)
    return points[lines, xp.argmax(xp.where(summit, height, -xp.inf), axis=1)]

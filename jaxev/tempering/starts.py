"""Where the search for modes starts its climbs."""

import jax

from jaxev.arrays import Array, branch, finite, split, uniform, xp
from jaxev.model.chart import rechart
from jaxev.model.target import Target
from jaxev.tempering.mixture import Component, squared_length
from jaxev.tempering.probing import draw_prior, evaluate
from jaxev.tempering.state import Run

LINES, LINE_POINTS = 32, 128
CENTRAL_LINES = 4
WORST_COVERED = 16
STRAYS = 112


def starts(target: Target, run: Run, key: Array, count: int) -> tuple[Array, Array]:
    """The starts, likeliest to find something first, and the evaluations that choosing them took."""
    draw_key, stock_key, line_key, shrink_key = split(key, 4)
    scout, chart = run.scout, run.reference.chart
    rows, size, d = scout.stock.shape
    draws = draw_prior(target, chart, draw_key, 2 * count)
    low, centre, high = xp.quantile(draws[:1024], xp.array([0.01, 0.5, 0.99]), axis=0)
    # In many dimensions nearly all draws lie in the prior's outskirts, and modes seldom do.
    draws = centre + (draws - centre) * xp.minimum(0.4 + 0.8 * uniform(shrink_key, len(draws), 1), 1)
    picks = (uniform(stock_key, count // 2) * xp.minimum(scout.steps, rows) * size).astype(int)
    charts = jax.tree.map(lambda a: a[picks // size], scout.stock_charts)
    annealed = rechart(scout.stock.reshape(-1, d)[picks], run.edges, charts, chart)
    others = xp.stack([annealed, draws[: count // 2]], axis=1).reshape(-1, d)

    pool = run.pool.x.reshape(WORST_COVERED, -1, d)
    worst = pool[xp.arange(WORST_COVERED), xp.argmax(run.pool.ratio.reshape(WORST_COVERED, -1), axis=1)]
    on_lines = _summits_on_lines(target, run, line_key, low, centre, high)
    strays = branch(run.search.brief, lambda: draws[-STRAYS:], lambda: _strays(target, run, draws))
    cost = LINES * LINE_POINTS + ~run.search.brief * len(draws)
    return xp.concatenate([on_lines, worst, run.search.summits, strays, others])[:count], cost


def _strays(target: Target, run: Run, x: Array) -> Array:
    """The points at which the likelihood's gradient aims least at any known mode. That costs far less than a climb."""
    found = evaluate(target, run.reference.chart, x)
    slope = finite(found.grad_like)

    def best_aim(_: Array, component: Component, best: Array) -> Array:
        inward, uphill = -component.whiten(x), component.times(slope, component.factor.T)
        return xp.fmax(best, xp.sum(inward * uphill, axis=1) / xp.sqrt(squared_length(inward) * squared_length(uphill)))

    aim = run.reference.mixture.fold(best_aim, xp.full(len(x), -1, x.dtype))
    return x[xp.argsort(xp.where(xp.isfinite(found.log_like), aim, xp.inf))[:STRAYS]]


def _summits_on_lines(target: Target, run: Run, key: Array, low: Array, centre: Array, high: Array) -> Array:
    """The best second summit on each of some lines through the known modes.

    Modes often differ in one parameter, as a period and its alias do, or mirror each other in the prior's centre,
    and their basins can be far too small for random starts. So lines run along the axes, or through that centre.
    """
    d, mixture, lines = len(centre), run.reference.mixture, xp.arange(LINES)
    which, offset = uniform(key, 2, LINES)
    origins = run.reference.flow.to_x(mixture.components.mean[(which * mixture.size).astype(int)])[0][:, None]
    grid = ((xp.arange(LINE_POINTS) + offset[:, None]) / LINE_POINTS)[..., None]

    reach = xp.where(run.edges.bounded, 1.1, 2)
    axis = (run.search.passes * (LINES - CENTRAL_LINES) + lines)[:, None, None] % d == xp.arange(d)
    along_axis = xp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    # The centre is known only as well as the draws fix it, which would be too roughly for a narrow basin.
    centre = xp.where(abs(centre) < (high - low) / 32, 0, centre)
    through_centre = centre + (5 * grid - 2.5) * (origins - centre)
    points = xp.where((lines >= LINES - CENTRAL_LINES)[:, None, None], through_centre, along_axis)

    found = evaluate(target, run.reference.chart, points.reshape(-1, d))
    height = finite(found.log_prior + found.log_like, -xp.inf).reshape(LINES, -1)
    summit = (height >= xp.roll(height, 1, axis=1)) & (height > xp.roll(height, -1, axis=1))
    distance = xp.where(summit, abs(points - origins).sum(-1), xp.inf)
    summit &= distance > distance.min(axis=1, keepdims=True)
    return points[lines, xp.argmax(xp.where(summit, height, -xp.inf), axis=1)]

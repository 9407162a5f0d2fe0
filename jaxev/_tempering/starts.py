"""Where the search for modes starts its climbs."""

import jax

from jaxev._arrays import Array, branch, finite, is_host, split, uniform, xp
from jaxev._model.chart import rechart
from jaxev._model.target import Target
from jaxev._tempering.mixture import Component, squared_length
from jaxev._tempering.probing import draw_prior, evaluate, heights
from jaxev._tempering.state import Run

LINES, LINE_POINTS = 32, 128
CENTRAL_LINES = 4
WORST_COVERED = 16
STRAYS = 96
RELABELLED = 32


def starts(target: Target, run: Run, key: Array, count: int) -> tuple[Array, Array]:
    """Starts, the worst covered samples and the likeliest first, and the evaluations that choosing them took."""
    draw_key, stock_key, line_key, shrink_key, mode_key, mask_key, swap_key = split(key, 7)
    scout, chart = run.scout, run.reference.chart
    rows, size, d = scout.stock.shape
    draws = draw_prior(target, chart, draw_key, 2 * count)
    low, centre, high = xp.quantile(draws[:1024], xp.array([0.01, 0.5, 0.99]), axis=0)
    # In many dimensions nearly all draws lie in the prior's outskirts, and modes seldom do.
    draws = centre + (draws - centre) * xp.minimum(0.4 + 0.8 * uniform(shrink_key, len(draws), 1), 1)
    picks = (uniform(stock_key, count // 4) * xp.minimum(scout.steps, rows) * size).astype(int)
    charts = jax.tree.map(lambda a: a[picks // size], scout.stock_charts)
    annealed = rechart(scout.stock.reshape(-1, d)[picks], run.edges, charts, chart)
    modes = _known_modes(run, mode_key, count // 4)
    # Where a model is a sum of parts, such as planets or lines, a mode is often right in all but one of them.
    redrawn = uniform(mask_key, len(modes), d) < xp.linspace(0.1, 0.7, 7)[xp.arange(len(modes)) % 7, None]
    others = xp.stack([annealed, xp.where(redrawn, draws[-len(modes) :], modes), draws[: len(modes)]], axis=1).reshape(
        -1, d
    )

    x, ratio = (xp.moveaxis(a, 2, 0).reshape(WORST_COVERED, -1, *a.shape[3:]) for a in (run.pool.x, run.pool.ratio))
    worst = x[xp.arange(WORST_COVERED), xp.argmax(ratio, axis=1)]
    # Two passes scan every axis of a small model; more pay only in a large one, or a long search.
    scanning = ~run.search.brief & ((run.search.passes < 2) | (run.search.planned > 6) | (d > LINES))
    on_lines = branch(
        scanning, lambda: _summits_on_lines(target, run, line_key, low, centre, high), lambda: draws[:LINES]
    )
    strays = branch(run.search.brief, lambda: draws[-STRAYS:], lambda: _strays(target, run, draws))
    suspects = [worst, run.search.summits, on_lines, _relabelled(target, run, swap_key, modes[:RELABELLED]), strays]
    return xp.concatenate([*suspects, others]), scanning * LINES * LINE_POINTS + ~run.search.brief * len(draws)


def _known_modes(run: Run, key: Array, count: int) -> Array:
    """The means of components: half picked by weight, and half evenly."""
    mixture, chances = run.reference.mixture, uniform(key, count)
    by_weight = xp.searchsorted(xp.cumsum(xp.exp(mixture.log_weights())), chances)
    index = xp.where(xp.arange(count) % 2, (chances * mixture.size).astype(int), by_weight)
    return run.reference.flow.to_x(mixture.components.mean[xp.minimum(index, mixture.size - 1)])[0]


def _relabelled(target: Target, run: Run, key: Array, x: Array) -> Array:
    """The points with two rows exchanged in all the arrays of one length: exchangeable parts have a mode each way."""
    # A mixture's weights must move with its components, and a simplex has no coordinate for its last row.
    if is_host() and (parts := next((parts for parts in target.parts if parts.simplexes), None)):
        return parts.relabelled(x, xp.argsort(uniform(key, len(x), parts.count)), run.reference.chart)
    (row, length, width), chart = run.edges.rows, run.reference.chart
    first, second = uniform(key, 2, len(x))
    chosen = (first * len(row)).astype(int)[:, None]
    i, n = row[chosen], length[chosen]
    j = (i + 1 + (second[:, None] * (n - 1)).astype(int)) % n
    source = xp.arange(len(row)) + width * (length == n) * (j - i) * ((row == i) * 1 - (row == j))
    own = jax.tree.map(lambda a: a[source], chart)
    return rechart(xp.take_along_axis(x, source, axis=1), run.edges, own, chart)


def _strays(target: Target, run: Run, x: Array) -> Array:
    """The points at which the likelihood's gradient aims least at any known mode. That costs far less than a climb."""
    found = evaluate(target.ordered_by(-1), run.reference.chart, x)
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
    d, lines = len(centre), xp.arange(LINES)
    mode_key, offset_key = split(key, 2)
    offset = uniform(offset_key, LINES)
    origins = _known_modes(run, mode_key, LINES)[:, None]
    grid = ((xp.arange(LINE_POINTS) + offset[:, None]) / LINE_POINTS)[..., None]

    reach = xp.where(run.edges.bounded, 1.1, 2)
    axis = (run.search.passes * (LINES - CENTRAL_LINES) + lines)[:, None, None] % d == xp.arange(d)
    along_axis = xp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    # The centre is known only as well as the draws fix it, which would be too roughly for a narrow basin.
    centre = xp.where(abs(centre) < (high - low) / 32, 0, centre)
    through_centre = centre + (5 * grid - 2.5) * (origins - centre)
    points = xp.where((lines >= LINES - CENTRAL_LINES)[:, None, None], through_centre, along_axis)

    height = heights(target.ordered_by(-1), run.reference.chart, points.reshape(-1, d)).reshape(LINES, -1)
    summit = (height >= xp.roll(height, 1, axis=1)) & (height > xp.roll(height, -1, axis=1))
    distance = xp.where(summit, abs(points - origins).sum(-1), xp.inf)
    summit &= distance > distance.min(axis=1, keepdims=True)
    return points[lines, xp.argmax(xp.where(summit, height, -xp.inf), axis=1)]

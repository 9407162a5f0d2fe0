"""The search for modes that annealing missed: climb from many starts, and cover each new peak with a component."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.gaussian.climb import Climb, advance, begin
from jaxev.model.chart import Chart, rechart
from jaxev.model.target import Target
from jaxev.tempering.compiled import compiled, select, update
from jaxev.tempering.mixture import LEAST_HEAVY_SHARE, Component
from jaxev.tempering.reference import carried
from jaxev.tempering.state import Run, Stage

STARTS = 4096  # the most that one pass can use; quick climbs get through more of them
LAUNCHING_STEPS = 96
CLIMBING_STEPS = 100
LINES, LINE_POINTS = 32, 128
PASSES_IF_SEVERAL = 8
MAX_PASSES = 64
PEAKS_A_PASS = 48
UNDER_COVERED = 2.5  # log(posterior / reference) at a peak, above which it gets a component of its own
NEGLIGIBLE_SHARE = 1e-5


class Ends(NamedTuple):
    x: Array
    height: Array  # log πL; -inf for a start that was not used
    evaluations: Array


def search(target: Target, run: Run) -> Run:
    """One pass."""
    return _cover(target, run, _climb_all(target, run))


def _slope(target: Target, chart: Chart, frame: Component, x: Array) -> tuple[Array, Array]:
    """log πL at x, and its gradient in the frame's whitened coordinates."""

    def height(x: Array) -> tuple[Array, Array]:
        log_prior, log_like, grad_prior, grad_like = target.evaluate(x, chart)
        return jnp.where(jnp.isfinite(log_prior + log_like), log_prior + log_like, -jnp.inf), grad_prior + grad_like

    if target.differentiable:
        value, gradient = height(x)
        return value, frame.times(jnp.where(jnp.isfinite(gradient), gradient, 0), frame.factor.T)
    step = jnp.finfo(x.dtype).eps ** 0.3
    values, _ = jax.vmap(height)(x + step * jnp.pad(frame.factor, ((1, 0), (0, 0))))
    return values[0], jnp.nan_to_num((values[1:] - values[0]) / step, posinf=0, neginf=0)


def _cost(target: Target, d: int) -> int:
    return 1 if target.differentiable else d + 1


def _scan_lines(target: Target, run: Run, key: Array, draws: Array) -> Array:
    """The best second summit on each of some lines through posterior samples.

    Modes often differ in one parameter, such as an alias of a period, or mirror each other in the prior's centre,
    and their basins can be far too small for random starts. So lines run along the axes, or through that centre.
    """
    d = draws.shape[1]
    line_key, offset_key = jax.random.split(key)
    lines = jnp.arange(LINES)
    modes = run.reference.mixture.components.mean[jax.random.randint(line_key, (LINES,), 0, run.reference.mixture.size)]
    origins = run.reference.flow.to_x(modes)[0][:, None]
    grid = ((jnp.arange(LINE_POINTS) + jax.random.uniform(offset_key, (LINES, 1))) / LINE_POINTS)[..., None]

    low, centre, high = jnp.quantile(draws[:512], jnp.array([0.01, 0.5, 0.99]), axis=0)
    reach = jnp.where(run.edges.bounded, 1.1, 2)
    axis = jax.nn.one_hot((run.search.passes * LINES + lines) % d, d, dtype=bool)[:, None]
    along_axis = jnp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    through_centre = centre + (5 * grid - 2.5) * (origins - centre)
    points = jnp.where((lines >= LINES - 4)[:, None, None], through_centre, along_axis)

    evaluations = jax.vmap(target.evaluate, (0, None))(points.reshape(-1, d), run.reference.chart)
    height = jnp.nan_to_num(evaluations.log_prior + evaluations.log_like, nan=-jnp.inf).reshape(LINES, -1)
    summit = (height >= jnp.roll(height, 1, axis=1)) & (height > jnp.roll(height, -1, axis=1))
    distance = jnp.where(summit, jnp.abs(points - origins).sum(-1), jnp.inf)
    summit &= distance > distance.min(axis=1, keepdims=True)
    return points[lines, jnp.argmax(jnp.where(summit, height, -jnp.inf), axis=1)]


def _starts(target: Target, run: Run, key: Array, count: int) -> Array:
    """Suspects first: summits on lines, and the samples worst covered. Then annealed points and prior draws in turn."""
    draw_key, stock_key, line_key = jax.random.split(key, 3)
    scout, chart = run.scout, run.reference.chart
    rows, size, d = scout.stock.shape
    draws = jax.vmap(target.draw, (0, None))(jax.random.split(draw_key, count // 2), chart)
    picks = jax.random.randint(stock_key, (count // 2,), 0, jnp.minimum(scout.steps, rows) * size)
    charts = jax.tree.map(lambda a: a[picks // size], scout.stock_charts)
    annealed = rechart(scout.stock.reshape(-1, d)[picks], run.edges, charts, chart)
    pool = run.pool.x.reshape(16, -1, d)
    worst = pool[jnp.arange(16), jnp.argmax(run.pool.ratio.reshape(16, -1), axis=1)]
    others = jnp.stack([annealed, draws], axis=1).reshape(-1, d)
    return jnp.concatenate([_scan_lines(target, run, line_key, draws), worst, others])[:count]


@compiled
def _climb_all(target: Target, run: Run) -> Ends:
    """Climb from the starts in a fixed number of lanes; a lane that finishes takes the next start."""
    frame, chart = run.scout.metric, run.reference.chart
    d = len(frame.mean)
    lanes = 128 if target.differentiable and d <= 256 else 64 if target.differentiable else 16
    count = STARTS if d <= 64 else STARTS // 8
    starts = frame.whiten(_starts(target, run, run.split()[1], count))

    def position(z: Array) -> Array:
        return frame.mean + frame.times(z, frame.factor)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        climbs, index, age, ends, heights, launched, time = carry
        climbs = jax.vmap(lambda climb: advance(lambda z: _slope(target, chart, frame, position(z)), climb))(climbs)
        over = (climbs.done | (age >= CLIMBING_STEPS)) & (index < count)
        slot = jnp.where(over, index, count)
        ends, heights = ends.at[slot].set(climbs.position, mode="drop"), heights.at[slot].set(climbs.value, mode="drop")
        index = jnp.where(over, jnp.where(time < LAUNCHING_STEPS, launched + jnp.cumsum(over) - 1, count), index)
        fresh: Climb = jax.vmap(begin)(starts.at[index].get(mode="clip"))
        return jax.vmap(select)(over, fresh, climbs), index, jnp.where(over, 0, age + 1), ends, heights, launched + over.sum(), time + 1

    index = jnp.arange(lanes)
    first = jax.vmap(begin)(starts[:lanes]), index, 0 * index, starts, jnp.full(count, -jnp.inf, float), lanes, 0
    *_, ends, heights, _, time = jax.lax.while_loop(lambda carry: jnp.any(carry[1] < count), step, first)
    return Ends(position(ends), heights, time * lanes * _cost(target, d) + LINES * LINE_POINTS)


def _laplace(target: Target, run: Run, x: Array) -> Component:
    """The Gaussian with the curvature at x, from differences of gradients."""
    frame, d = run.scout.metric, len(x)
    step = jnp.finfo(x.dtype).eps ** (0.4 if target.differentiable else 0.2)
    points = x + step * jnp.concatenate([frame.factor, -frame.factor])
    _, slopes = jax.vmap(lambda x: _slope(target, run.reference.chart, frame, x))(points)
    values, vectors = jnp.linalg.eigh((slopes[d:] - slopes[:d]) / (2 * step))
    # A flat or upturned direction gets the population's width.
    values = jnp.where(values > 1e-6, values, 1)
    shape = frame.reshaped((vectors * values**-0.5).T, vectors * values**0.5, -jnp.sum(jnp.log(values)) / 2)
    return shape._replace(mean=x, heavy_share=jnp.array(LEAST_HEAVY_SHARE, x.dtype))


@compiled
def _cover(target: Target, run: Run, ends: Ends) -> Run:
    """Give a component to each peak, highest first, that holds mass and that the reference covers too thinly."""
    run, key = run.split()[0].split()
    d, flow = ends.x.shape[1], run.reference.flow
    y, log_jacobian = flow.to_y(ends.x)
    known_log_z = jnp.where(run.round.number > 0, run.estimate.log_z.mean(), run.scout.log_z)
    trials = 64

    def wanting(carry: tuple[Any, ...]) -> Array:
        _, _, height, log_q, log_z, _ = carry
        return jnp.where(height - log_q - log_z > UNDER_COVERED, height, -jnp.inf)

    def visit(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        reference, dismissed, height, log_q, log_z, turn = carry
        best = jnp.argmax(wanting(carry))
        peak = _laplace(target, run, ends.x[best])
        # The mass that the component would add, by importance sampling: curvature alone misjudges ridges and cusps.
        z = jax.random.normal(jax.random.fold_in(key, turn), (trials, d))
        z *= jnp.where(jnp.arange(trials) % 4 == 0, 0.3 ** (2 / d), 1)[:, None]
        x = peak.mean + z @ peak.factor
        evaluations = jax.vmap(target.evaluate, (0, None))(x, reference.chart)
        found = jnp.nan_to_num(evaluations.log_prior + evaluations.log_like, nan=-jnp.inf, posinf=-jnp.inf)
        missed = found - reference.log_density(x) - log_z > UNDER_COVERED / 2
        log_ratio = jnp.where(missed, found - peak._replace(log_weight=0.0).log_density(x), -jnp.inf)
        log_mass = jax.nn.logsumexp(log_ratio) - jnp.log(trials)

        matters = log_mass - log_z > jnp.log(NEGLIGIBLE_SHARE)
        component = carried(peak, lambda x: flow.to_y(x)[0])._replace(log_weight=jnp.clip(log_mass - log_z, -7, 20))
        grown = reference.mixture.add(component)
        kept = -jax.nn.softplus(component.log_weight)
        log_q = jnp.where(matters, jnp.logaddexp(log_q, component.log_density(y) - log_jacobian) + kept, log_q)
        dismissed = jnp.where(matters, dismissed, jnp.roll(dismissed, 1).at[0].set(ends.height[best]))
        same = (jnp.sum(peak.whiten(ends.x) ** 2, axis=1) < 1) | (~matters & _same_height(height, height[best]))
        reference = reference._replace(mixture=select(matters, grown, reference.mixture))
        log_z = jnp.where(matters, jnp.logaddexp(log_z, log_mass), log_z)
        return reference, dismissed, jnp.where(same, -jnp.inf, height), log_q, log_z, turn + 1

    def more(carry: tuple[Any, ...]) -> Array:
        mixture = carry[0].mixture
        return (wanting(carry).max() > -jnp.inf) & (carry[-1] < PEAKS_A_PASS) & (mixture.size < mixture.capacity)

    height = jnp.where(_same_height(ends.height[:, None], run.search.dismissed).any(1), -jnp.inf, ends.height)
    start = run.reference, run.search.dismissed, height, run.reference.log_density(ends.x), known_log_z, 0
    reference, dismissed, *_, peaks = jax.lax.while_loop(more, visit, start)

    # Where there are two summits there may be many, and each new one is a reason to look for as long again.
    apart = jnp.sum((run.scout.metric.whiten(ends.x) - run.scout.metric.whiten(ends.x[jnp.argmax(ends.height)])) ** 2, axis=1)
    several = jnp.any((apart > 1) & (ends.height > ends.height.max() - 10 - d))
    passes, finding = run.search.passes + 1, reference.mixture.size > run.reference.mixture.size
    planned = jnp.maximum(run.search.planned, jnp.maximum(several * PASSES_IF_SEVERAL, finding * 2 * passes))
    return update(
        run,
        stage=jnp.where(passes < jnp.minimum(planned, MAX_PASSES), Stage.SEARCH, Stage.TUNE),
        evaluations=run.evaluations + ends.evaluations + peaks * (2 * d * _cost(target, d) + trials),
        reference=reference,
        search=update(run.search, passes=passes, planned=planned, finding=finding, dismissed=dismissed),
    )


def _same_height(a: Array, b: Array) -> Array:
    return jnp.abs(a - b) < 1e-4

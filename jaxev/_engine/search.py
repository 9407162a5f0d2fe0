"""The search for modes that annealing missed: maximise from many starts, and offer the ends as candidates."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.adaptation import mismatch, pool
from jaxev._engine.candidates import MOST_PASSES, NOTABLE_SHARE, UNDER_COVERED, with_next_candidate
from jaxev._engine.compiling import compiled, step
from jaxev._engine.points import point_at, points_at, prior_draws
from jaxev._engine.state import POPULATIONS, Point, Run, rows, take
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._modes.maximise import Maxima, maximise_all
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Shape

LINES, CENTRAL_LINES = 32, 4
WORST_COVERED = 16
FAR_ABOVE = 3.0  # log Z, besides the log weights' usual spread, for a point that is no maximum
LAUNCHING_STEPS, MOST_STEPS = 48, 80
PASSES_IF_SEVERAL = 4
RUGGED = 40  # maxima of different heights, in one pass


def is_planned(run: Run) -> Array:
    return run.search.passes < run.search.planned


def search(run: Run, target: Target, shape: Shape) -> Run:
    """One pass."""
    x, log_density = _screen(run, target, shape)
    screened = points_at(target, run.chart, jnp.ones(()), x)
    starts = _starts(run, screened)
    return _offered(run, screened, log_density, *_maximised(target, run.chart, run.annealing.metric, starts), shape)


def _parts(run: Run) -> int:
    """The screened points come in four parts of this many: prior draws, two of lines, and the reference's draws."""
    return len(run.candidates.x)


@compiled
def _screen(run: Run, target: Target, shape: Shape) -> tuple[Array, Array]:
    """Points to evaluate, and roughly the log density that the last part was drawn with."""
    count, (_, ladders, d), reference = _parts(run), run.samples.point.x.shape, run.reference.pared(shape)
    draw_key, shrink_key, line_key, origin_key, own_key, wide_key = jax.random.split(run.keys[1], 6)
    draws = prior_draws(target, run.chart, draw_key, count)
    low, centre, high = jnp.quantile(draws[:512], jnp.array([0.01, 0.5, 0.99]), axis=0)
    # In many dimensions nearly all draws lie in the prior's outskirts, and modes seldom do.
    draws = centre + (draws - centre) * jnp.minimum(0.4 + 0.8 * jax.random.uniform(shrink_key, (count, 1)), 1)

    # Modes often differ in one parameter, as a period and its alias do, or mirror each other in the prior's centre,
    # and their basins can be far too small for random starts. So lines run along the axes, or through that centre.
    lines, length = jnp.arange(LINES)[:, None, None], 2 * count // LINES
    origins = _known_modes(run, origin_key, LINES)[:, None]
    grid = ((jnp.arange(length) + jax.random.uniform(line_key, (LINES, 1))) / length)[..., None]
    reach = jnp.where(run.edges.bounded, 1.1, 2)
    axis = (run.search.passes * (LINES - CENTRAL_LINES) + lines) % d == jnp.arange(d)
    along_axes = jnp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    # The centre is known only as well as the draws fix it, which would be too roughly for a narrow basin.
    centre = jnp.where(abs(centre) < (high - low) / 24, 0, centre)
    on_lines = jnp.where(lines >= LINES - CENTRAL_LINES, centre + (5 * grid - 2.5) * (origins - centre), along_axes)

    # A peak may stand on a base that has no maximum of its own. So half the reference's draws are spread ever wider.
    own = reference.draws(own_key, count)
    log_q, labels = reference.labelled(own, jnp.full(count, 0.5))
    means = run.reference.components.gaussian.mean[labels]
    widest = jnp.mean(jnp.log((high - low) / 4 / (abs(own - means) + 1e-300)), axis=1)
    log_spread = jnp.maximum(widest, 1) * jax.random.uniform(wide_key, (count,)) * (jnp.arange(count) >= count // 4)
    widened = means + jnp.exp(log_spread)[:, None] * (own - means)
    return jnp.concatenate([draws, on_lines.reshape(-1, d), widened]).reshape(
        -1, POPULATIONS * ladders, d
    ), log_q - d * log_spread


def _known_modes(run: Run, key: Array, count: int) -> Array:
    """Half picked by weight, and half evenly."""
    reference, chances = run.reference, jax.random.uniform(key, (count,))
    labels = jnp.where(jnp.arange(count) % 2, (chances * reference.size).astype(int), reference.drawn_labels(chances))
    # The first component may span several modes, so samples stand in for its mean.
    samples = jnp.resize(run.samples.point.x[:POPULATIONS], (count, len(run.edges.bounded)))
    return jnp.where((labels == 0)[:, None], samples, reference.components.gaussian.mean[labels])


@compiled
def _starts(run: Run, screened: Point) -> Array:
    """The likeliest to find something first."""
    count, screened, d = _parts(run), rows(screened), len(run.edges.bounded)
    draws, on_lines = take(screened, slice(count)), take(screened, slice(count, 3 * count))
    mode_key, mask_key = jax.random.split(run.keys[2])

    heights, x = on_lines.log_target.reshape(LINES, -1), on_lines.x.reshape(LINES, -1, d)
    peak = (heights >= jnp.roll(heights, 1, axis=1)) & (heights > jnp.roll(heights, -1, axis=1))
    second = jnp.argsort(jnp.where(peak, -heights, jnp.inf), axis=1)[:, :2]
    peaks = jnp.take_along_axis(x, second[..., None], axis=1).reshape(-1, d)

    # A gradient that aims at no known mode hints at another, and costs far less than a climb.
    def best_aim(k: Array, best: Array) -> Array:
        gaussian = take(run.reference.components.gaussian, k)
        inward, uphill = -gaussian.whiten(draws.x), gaussian.mix(gaussian.scale * draws.score)
        return jnp.fmax(best, jnp.sum(inward * uphill, 1) / jnp.sqrt(jnp.sum(inward**2, 1) * jnp.sum(uphill**2, 1)))

    aim = jax.lax.fori_loop(0, run.reference.size, best_aim, jnp.full(count, -1.0, float))
    strays = draws.x[jnp.argsort(jnp.where(draws.log_like > -jnp.inf, aim, jnp.inf))[: count // 32]]

    # Where a model is a sum of parts, such as planets or lines, a mode is often right in all but one of them.
    redrawn = jax.random.uniform(mask_key, (count, d)) < jnp.linspace(0.1, 1.5, 15)[jnp.arange(count) % 15, None]
    others = jnp.where(redrawn, draws.x, _known_modes(run, mode_key, count))
    return jnp.concatenate([peaks[: count // 8], strays, others])[: count // 2]


@compiled
def _maximised(target: Target, chart: Chart, metric: Gaussian, starts: Array) -> tuple[Maxima, Array]:
    def position(z: Array) -> Array:
        return metric.mean + metric.scale * metric.mix(z)

    def value_and_gradient(z: Array) -> tuple[Array, Array]:
        point = point_at(target, chart, 1.0, position(z))
        return point.log_target, metric.mix(metric.scale * point.score)

    found, evaluations = maximise_all(
        value_and_gradient, metric.whiten(starts), min(128, len(starts) // 2), LAUNCHING_STEPS, MOST_STEPS
    )
    return found._replace(x=position(found.x)), evaluations


@step
def _offered(
    run: Run, _: Array, screened: Point, log_density: Array, maxima: Maxima, evaluations: Array, shape: Shape
) -> Run:
    count, reference, samples = _parts(run), run.reference.pared(shape), pool(run)
    widened, used = take(rows(screened), slice(3 * count, None)), jnp.isfinite(samples.log_target)
    x = jnp.concatenate([maxima.x, widened.x, samples.x])
    log_target = jnp.concatenate([maxima.value, widened.log_target, samples.log_target])
    log_q = reference.log_density(x)
    peaks, drawn, sampled = jnp.split(log_target - log_q, [len(maxima.x), len(maxima.x) + count])
    sampled = jnp.where(used, sampled, sampled[jnp.arange(len(sampled)) % used.sum()])
    # Samples from a mode that a higher one has since eclipsed must not drag the estimate down.
    log_z = mbar.bridged(
        jnp.nan_to_num(drawn[: count // 4], nan=-jnp.inf, neginf=-jnp.inf),
        jnp.maximum(sampled, jnp.quantile(sampled, 0.1)),
    )
    variance = mismatch(sampled, used)
    log_z = jnp.clip(log_z, jnp.median(sampled) - 3 - 3 * variance**0.5, jnp.median(sampled))

    stuck = jnp.argsort(-jnp.where(used, sampled, -jnp.inf))[:WORST_COVERED]
    massive = (drawn > log_z + FAR_ABOVE + 2 * variance) & (
        widened.log_target - log_density > log_z + jnp.log(NOTABLE_SHARE)
    )
    wide = jnp.argsort(-jnp.where(massive, widened.log_target, -jnp.inf))[: count // 2 - WORST_COVERED]
    chosen = jnp.concatenate([jnp.arange(len(maxima.x)), len(maxima.x) + wide, len(maxima.x) + count + stuck])
    open_ = jnp.concatenate(
        [
            peaks > log_z + UNDER_COVERED + jnp.minimum(variance / 2, 2),
            massive[wide],
            sampled[stuck] > log_z + FAR_ABOVE + 2 * variance,
        ]
    )
    heights = jnp.sort(jnp.where(maxima.converged, maxima.value, -jnp.inf))
    kinds = jnp.sum(jnp.nan_to_num(jnp.diff(heights), posinf=0) > 0.05)
    planned = jnp.where(kinds > RUGGED, MOST_PASSES, jnp.where(kinds > 0, PASSES_IF_SEVERAL, 1))
    search = update(
        run.search,
        passes=run.search.passes + 1,
        planned=jnp.maximum(run.search.planned, planned),
        finding=False,
        log_z=log_z,
    )
    candidates = update(
        run.candidates, x=x[chosen], log_target=log_target[chosen], log_q=log_q[chosen], open=open_, dismissals=0
    )
    return with_next_candidate(
        update(
            run,
            search=search,
            candidates=candidates,
            evaluations=run.evaluations + evaluations + screened.log_like.size,
        )
    )

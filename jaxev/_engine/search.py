"""The search for modes that annealing missed: maximise from many starts, and offer the ends as candidates."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.adaptation import WORTH_SHAPING, mismatch, pool
from jaxev._engine.candidates import MOST_PASSES, NEGLIGIBLE_SHARE, NOTABLE_SHARE, NOVEL, UNDER_COVERED
from jaxev._engine.compiling import bookkeeping, step
from jaxev._engine.maximising import maximised
from jaxev._engine.points import Count, evaluate, in_order, prior_draws
from jaxev._engine.state import Candidates, Point, Run, take
from jaxev._model.target import Target
from jaxev._modes.maximise import Maxima
from jaxev._reference.mixture import Shape

LINES, CENTRAL_LINES = 32, 4
WORST_COVERED = 16
FAR_ABOVE = 3.0  # log Z, besides the log weights' usual spread, for a point that is no maximum
LAUNCHING_STEPS, MOST_STEPS = 24, 80
PASSES_IF_SEVERAL = 4
RUGGED = 40  # maxima of different heights, in one pass
# In many dimensions nearly all draws lie in one shell, and modes nearer the centre or further out have tiny basins
# there. So the draws' distances from the centre take these factors in turn.
REACHES = np.array([1, 0.5, 1, 1.7, 1, 0.75, 1, 3])


def is_planned(run: Run) -> Array:
    return run.search.passes < run.search.planned


def search(run: Run, target: Target, shape: Shape) -> Run:
    """One pass."""
    draws = prior_draws(run, target, _size(run))
    screened = evaluate(run, target, in_order(run, target, _screen(run, draws)))
    run, maxima = maximised(run, target, _starts(run, screened), LAUNCHING_STEPS, MOST_STEPS)
    return offer(_counted(run, maxima), target, shape, maxima, draws, _size(run))


def least_basin(run: Run) -> Array:
    """A mode whose basin holds this share of the prior would have been found nineteen times in twenty."""
    return -jnp.expm1(np.log(0.05) / run.search.fair_starts)


def _size(run: Run) -> int:
    """A pass screens this many prior draws, and twice as many points on lines. Half as many are its starts."""
    return len(run.candidates.x)


def _extent(draws: Array) -> Array:
    """The prior's 1st, 50th and 99th percentiles."""
    some = jnp.sort(draws[:512], axis=0)
    return some[(len(some) * np.array([0.01, 0.5, 0.99])).astype(int)]


@bookkeeping
def _screen(run: Run, draws: Array) -> Array:
    (count, d), (low, centre, high) = draws.shape, _extent(draws)
    draws = centre + (draws - centre) * jnp.minimum(
        np.resize(REACHES, (count, 1)), jnp.where(run.edges.bounded, 1, jnp.inf)
    )

    # Modes often differ in one parameter, as a period and its alias do, or mirror each other in the prior's centre,
    # and their basins can be far too small for random starts. So lines run along the axes, or through that centre.
    lines, length = np.arange(LINES)[:, None, None], 2 * count // LINES
    chances = jax.random.uniform(run.keys[2], (2, LINES))
    origins, grid = (
        _known_modes(run, chances[0])[:, None],
        ((np.arange(length) + chances[1, :, None]) / length)[..., None],
    )
    reach = jnp.where(run.edges.bounded, 1.1, 2)
    axis = (run.search.passes * (LINES - CENTRAL_LINES) + lines) % d == np.arange(d)
    along_axes = jnp.where(axis, centre + reach * (low + grid * (high - low) - centre), origins)
    # The centre is known only as well as the draws fix it, which would be too roughly for a narrow basin.
    centre = jnp.where(abs(centre) < (high - low) / 24, 0, centre)
    on_lines = jnp.where(lines >= LINES - CENTRAL_LINES, centre + (5 * grid - 2.5) * (origins - centre), along_axes)
    return jnp.concatenate([draws, on_lines.reshape(-1, d)])


def _known_modes(run: Run, chances: Array) -> Array:
    """Half picked by weight, and half evenly."""
    reference, count = run.reference, len(chances)
    labels = jnp.where(np.arange(count) % 2, (chances * reference.size).astype(int), reference.drawn_labels(chances))
    # If the first component fits badly it may span several modes, and samples stand in for its mean.
    samples = run.annealing.particles[np.arange(count) * 37 % run.batch]
    spanning = (labels == 0) & (run.fitting.after > WORTH_SHAPING)
    return jnp.where(spanning[:, None], samples, reference.components.gaussian.mean[labels])


@bookkeeping
def _starts(run: Run, screened: Point) -> Array:
    """The likeliest to find something first."""
    count, d = _size(run), run.dimension
    draws, on_lines = take(screened, slice(count)), take(screened, slice(count, None))

    heights, x = on_lines.log_target.reshape(LINES, -1), on_lines.x.reshape(LINES, -1, d)
    peak = (heights >= jnp.roll(heights, 1, axis=1)) & (heights > jnp.roll(heights, -1, axis=1))
    second = jnp.argsort(jnp.where(peak, -heights, jnp.inf), axis=1)[:, :2]
    peaks = jnp.take_along_axis(x, second[..., None], axis=1).reshape(-1, d)

    # A gradient that aims at no known mode hints at another, and costs far less than maximising.
    def best_aim(k: Array, best: Array) -> Array:
        gaussian = take(run.reference.components.gaussian, k)
        inward, uphill = -gaussian.whiten(draws.x), gaussian.mix(gaussian.scale * draws.score)
        return jnp.fmax(best, jnp.sum(inward * uphill, 1) / jnp.sqrt(jnp.sum(inward**2, 1) * jnp.sum(uphill**2, 1)))

    aim = jax.lax.fori_loop(0, run.reference.size, best_aim, jnp.full(count, -1.0, float))
    strays = draws.x[jnp.argsort(jnp.where(draws.log_target > -jnp.inf, aim, jnp.inf))[: count // 32]]

    # Where a model is a sum of parts, such as planets or lines, a mode is often right in all but one of them.
    chances = jax.random.uniform(run.keys[3], (count // 2, d + 1))
    others = jnp.where(chances[:, 1:] < _redrawn(count // 2), draws.x[: count // 2], _known_modes(run, chances[:, 0]))
    return jnp.concatenate([peaks[: count // 16], strays, others])[: count // 2]


def _redrawn(count: int) -> np.ndarray:
    """The share of each start's coordinates that come from a prior draw."""
    return np.resize(np.minimum(np.linspace(0.1, 1.9, 15), 1), (count, 1))


@step
def _counted(run: Run, maxima: Maxima) -> Run:
    count = _size(run)
    others = maxima.value[min(2 * LINES, count // 16) + count // 32 :]
    fair = (_redrawn(len(others))[:, 0] == 1) & (np.resize(REACHES, len(others)) == 1) & (others > -jnp.inf)
    return run.charged(3 * count)._replace(search=run.search._replace(fair_starts=run.search.fair_starts + fair.sum()))


def offer(run: Run, target: Target, shape: Shape, maxima: Maxima, draws: Array, count: int) -> Run:
    """The candidates are the maxima, the samples of highest weight, and some of `count` draws around the reference."""
    x, log_density = _widened(run, shape, maxima.x, draws, Count(count))
    return _offered(run, shape, maxima, evaluate(run, target, x), log_density)


@bookkeeping
def _widened(run: Run, shape: Shape, peaks: Array, draws: Array, count: Count) -> tuple[Array, Array]:
    """A peak may stand on a base that has no maximum of its own. So most of the reference's draws are spread out.

    They follow the peaks in the first result. The second is roughly the log density that they were drawn with.
    """
    low, _, high = _extent(draws)
    own, log_q, labels = run.reference.pared(shape).draws(run.keys[4], count.value)
    means = run.reference.components.gaussian.mean[labels]
    widest = jnp.mean(jnp.log((high - low) / 4 / (abs(own - means) + 1e-30)), axis=1)
    log_spread = jnp.maximum(widest, 1) * np.linspace(-1 / 3, 1, count.value).clip(0)
    return jnp.concatenate(
        [peaks, means + jnp.exp(log_spread)[:, None] * (own - means)]
    ), log_q - run.dimension * log_spread


@step
def _offered(run: Run, shape: Shape, maxima: Maxima, points: Point, log_density: Array) -> Run:
    count, samples, widened = len(log_density), pool(run), take(points, slice(len(maxima.x), None))
    used = jnp.isfinite(samples.log_target)
    x = jnp.concatenate([maxima.x, widened.x, samples.x, run.search.postponed_x])
    log_target = jnp.concatenate([maxima.value, widened.log_target, samples.log_target, run.search.postponed])
    log_q = run.reference.pared(shape).log_density(x)
    peaks, drawn, sampled, postponed = jnp.split(log_target - log_q, np.cumsum([len(maxima.x), count, len(used)]))
    ordered = jnp.sort(jnp.where(used, sampled, -jnp.inf))
    middle = ordered[len(ordered) - used.sum() // 2]
    log_z = mbar.bridged(
        jnp.fmin(drawn, widened.log_target - log_density)[: count // 4], sampled[np.arange(len(sampled)) % used.sum()]
    )
    variance = mismatch(sampled, used)
    log_z = jnp.clip(log_z, middle - 3 - 3 * variance**0.5, middle)

    far_above = log_z + FAR_ABOVE + 2 * variance
    notable = log_z + np.log(NOTABLE_SHARE)
    massive = (drawn > far_above) & (widened.log_target - log_density > notable) & (widened.log_like > notable)
    stuck = used & (sampled > far_above) & (sampled >= ordered[-WORST_COVERED])
    stuck = jnp.append(stuck, postponed > log_z + NOVEL)  # this pass may not come across those again
    # A peak holds at most its own L times the prior's whole mass.
    high = points.log_like[: len(peaks)] > log_z + np.log(NEGLIGIBLE_SHARE)
    open_ = jnp.concatenate([high & (peaks > log_z + UNDER_COVERED + jnp.minimum(variance / 2, 2)), massive, stuck])
    first = np.repeat([2, 0, 1], [len(peaks), count, len(stuck)])
    converged = jnp.pad(maxima.converged, (0, len(x) - len(peaks)))
    chosen = jnp.lexsort((-log_target, -first, ~open_))[: _size(run)]
    # Where there are two maxima there may be many, and where many are unexplained there may be a higher one yet.
    several = _kinds(maxima, True) > 1
    rugged = (_kinds(maxima, maxima.smooth & (peaks > log_z + NOVEL)) > RUGGED) & (run.search.passes > 0)
    planned = jnp.maximum(run.search.planned, jnp.where(rugged, MOST_PASSES, several * PASSES_IF_SEVERAL))
    return run.charged(len(points.x))._replace(
        search=update(
            run.search, passes=run.search.passes + 1, planned=planned, finding=False, postponed=-jnp.inf, log_z=log_z
        ),
        candidates=Candidates(
            x[chosen], log_target[chosen], log_q[chosen], open_[chosen], converged[chosen], jnp.zeros((), int)
        ),
    )


def _kinds(maxima: Maxima, counted: Array | bool) -> Array:
    """The number of different heights."""
    return jnp.sum(
        jnp.diff(jnp.sort(jnp.where(maxima.converged & counted, maxima.value, -jnp.inf)), prepend=-jnp.inf) > 0.05
    )

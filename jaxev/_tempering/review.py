"""The checks of a finished run that call the likelihood again. No further work would cure what they find."""

from collections.abc import Callable
from typing import NamedTuple

from jaxev._arrays import Array, branch, epsilon, finite, normal, split, uniform, xp
from jaxev._model import fidelity
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._statistics import standard_error
from jaxev._tempering import probing
from jaxev._tempering.divergence import divergence
from jaxev._tempering.symmetry import shuffled

CROSSED = 1024  # samples
THIN, THIN_QUANTILE = 2.0, 0.95  # in log(posterior / reference), above this quantile of theirs
MOST_MISSED = 0.01
NUDGED = 512  # samples


class Fit(NamedTuple):
    """What a run has learned, besides its samples."""

    target: Target  # as far as the run reaches, and in its order
    chart: Chart
    key: Array
    log_density: Callable[[Array], Array]  # of the reference
    several: Array  # it has finished, with more than one mode or tile
    assessed: Array
    frugal: bool


class Review(NamedTuple):
    runaway: Array  # for each coordinate, whether the evidence may be infinite along it
    random: Array  # log L is no longer what it was at the samples
    missed: Array  # combinations of the modes hold mass that no sample has seen
    singular: Array  # samples crowd ever closer to a place where L is infinite
    evaluations: Array


def review(fit: Fit, x: Array, log_like: Array) -> Review:
    """From samples in rows, and log L at each. A run that is still annealing has only its chains to offer."""
    target, chart = fit.target, fit.chart
    some, no = xp.linspace(0, len(x) - 1, probing.BATCH).astype(int), xp.array(False)
    found = Review(xp.zeros(x.shape[1], bool), no, no, no, xp.zeros((), int))
    if not target.differentiable:  # only code that JAX does not see can be random
        again = probing.evaluate(target, chart, x[some]).log_like
        found = found._replace(random=~fidelity.agree(xp, again, log_like[some]).all(), evaluations=len(some))
    if fit.frugal:  # a Gaussian fits it
        return found
    endless, unresolved, evaluations = divergence(target, chart, x, log_like)
    missed = branch(fit.several, lambda: _misses_combinations(fit, x), lambda: no)
    singular = _crowds_a_singularity(fit, x, log_like) & ~found.random
    evaluations += found.evaluations + fit.several * 2 * CROSSED + 2 * NUDGED
    return Review(unresolved | (endless & fit.assessed), found.random, missed, singular, evaluations)


def _crowds_a_singularity(fit: Fit, x: Array, log_like: Array) -> Array:
    """Whether log L jumps when samples move by a millionth of the posterior's width, and still does at a billionth.

    At a mere wall the share of such samples falls a thousandfold, and in a spike it stays the same.
    """
    some = xp.linspace(0, len(x) - 1, NUDGED).astype(int)
    nudges = (
        epsilon() ** xp.array([0.38, 0.57])[:, None, None] * x.std(0) * normal(split(fit.key, 2)[1], NUDGED, x.shape[1])
    )
    found = probing.evaluate(fit.target, fit.chart, xp.concatenate(x[some] + nudges)).log_like
    coarse, fine = xp.mean(~(abs(found.reshape(2, -1) - log_like[some]) < 0.5), axis=1)
    return (fine > MOST_MISSED) & (1.2 * fine < coarse) & (coarse < 0.9)


def _misses_combinations(fit: Fit, x: Array) -> Array:
    """Let pairs of samples exchange coordinates, by Metropolis's rule, which keeps true samples true.

    If more of them then lie where the reference is thin, the run has missed mass there.
    """
    x, target, chart = x[xp.linspace(0, len(x) - 1, CROSSED).astype(int)], fit.target, fit.chart
    pairs = shuffled(target, chart, fit.key, x).reshape(2, CROSSED // 2, -1)
    rates = xp.geomspace(min(1 / x.shape[1], 0.5), 0.5, CROSSED // 2)[:, None]
    crossed = xp.where(uniform(split(fit.key, 2)[1], *pairs.shape[1:]) < rates, pairs[::-1], pairs)
    points = target.in_order(xp.concatenate([*pairs, *crossed]), chart)
    heights = probing.heights(target, chart, points).reshape(2, 2, -1)
    ratios = heights - fit.log_density(points).reshape(heights.shape)
    before, after = (ratios > xp.quantile(ratios[0], THIN_QUANTILE) + THIN).mean(1)
    gains = finite(xp.exp(xp.minimum(heights[1].sum(0) - heights[0].sum(0), 0))) * (after - before)
    return gains.mean() > xp.maximum(MOST_MISSED, 4 * standard_error(gains))

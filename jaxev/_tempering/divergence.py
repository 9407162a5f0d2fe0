"""Whether the posterior goes on beyond its samples while L keeps rising, as it does where the evidence is infinite.

Chains enter an endless funnel only so far, and all alike, so their scatter shows nothing. This follows the marginal
density of a coordinate outwards from its last sample, by Laplace's formula in all the others (Tierney & Kadane 1986).
"""

from typing import NamedTuple

from jaxev._arrays import Array, branch, epsilon, finite, iterate, put, repeat, select, xp
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.mixture import Mixture
from jaxev._tempering.summits import curvature_cost, slopes_at

MAX_DIMENSION = 1024  # each Newton step diagonalises a Hessian
SUSPECTS = 3  # coordinates, if their correlation with log L is well above its noise:
LEAST_CORRELATION = 0.15
# A stride is the length of the outermost twentieth of the samples. Over each further one, the log density of an
# exponential tail falls by about 6, and that of a lighter one by more.
TAIL_SHARE, STRIDES, LEAST_FALL = 0.05, 5, 1.0
LEAST_RISE = 0.5  # in log L, along the march and above every sample, which a bounded L does not show
NEWTON_STEPS, SETTLED = 8, 0.1  # and the squared length, in widths, of a step that ends them
DIFFERENCE = 0.1  # of a width, so that a width can be measured down to:
ROUNDINGS = 100


class Divergence(NamedTuple):
    """A flag for each coordinate."""

    endless: Array  # its marginal density does not fall beyond the samples
    unresolved: Array  # out there, the other coordinates are confined more narrowly than floating point can follow
    evaluations: Array


class _Ridge(NamedTuple):
    """The peak of the density with one coordinate held, and its shape."""

    x: Array
    factor: Array  # as in `Component`
    log_volume: Array
    height: Array
    settled: Array
    unresolved: Array
    steps: Array


def divergence(target: Target, chart: Chart, x: Array, log_like: Array) -> Divergence:
    """From samples in rows, and log L at each."""
    d = x.shape[1]
    nothing = Divergence(xp.zeros(d, bool), xp.zeros(d, bool), xp.zeros((), int))
    if d > MAX_DIMENSION:
        return nothing
    ranks = xp.argsort(xp.argsort(log_like))  # log L itself may be all outliers
    correlation = finite((ranks - ranks.mean()) @ (x - x.mean(0)) / (len(x) * ranks.std() * x.std(0)))
    suspects = xp.argsort(-abs(correlation))

    def visit(rank: Array, found: Divergence) -> Divergence:
        j = suspects[rank]

        def follow() -> Divergence:
            tail = x[xp.argsort(-xp.sign(correlation[j]) * x[:, j])[: int(TAIL_SHARE * len(x))]]
            start, end, flat = _follow(target.ordered_by(-1), chart, tail, j)
            nudged = end.x * (1 + 10 * ROUNDINGS * epsilon())
            seen = probing.evaluate(target.ordered_by(-1), chart, xp.stack([tail[0], start.x, end.x, nudged]))
            rising = seen.log_like[2] > xp.maximum(seen.log_like[1], log_like.max()) + LEAST_RISE
            # Differences that reach into a steep wall give a narrow width too, which the heights do not bear out.
            sampled, _, reached, beside = probing.height_of(seen)
            narrowing = end.unresolved & (reached > sampled - d) & (reached > beside + LEAST_FALL)
            return Divergence(
                put(found.endless, j, flat & rising),
                put(found.unresolved, j, narrowing),
                found.evaluations + end.steps * curvature_cost(target, d) + probing.BATCH,
            )

        return branch(abs(correlation[j]) > LEAST_CORRELATION, follow, lambda: found)

    return repeat(min(SUSPECTS, d), visit, nothing)


def _follow(target: Target, chart: Chart, tail: Array, j: Array) -> tuple[_Ridge, _Ridge, Array]:
    """Where the march began and ended, and whether the marginal stayed flat. `tail` has the outermost sample first."""
    d = tail.shape[1]
    held, frame = xp.arange(d) == j, Mixture.unit(d, 1).at(0)
    stride = held * (tail[0] - tail[-1])

    def newton(ridge: _Ridge) -> _Ridge:
        points = ridge.x + DIFFERENCE * xp.concatenate([ridge.factor, -ridge.factor, xp.zeros((1, d))])
        local = frame._replace(factor=ridge.factor, dense=xp.array(True))
        heights, slopes = slopes_at(target, chart, local, points, DIFFERENCE / 4)
        curvature = finite(slopes[d:-1] - slopes[:d]) / (2 * DIFFERENCE) + xp.diag(held)
        values, vectors = xp.linalg.eigh((curvature + curvature.T) / 2)
        values = xp.maximum(abs(values), 0.25)  # a width may double
        root = (vectors * values**-0.5) @ vectors.T
        step, factor = slopes[-1] @ root, root @ ridge.factor
        settled = (step @ step < SETTLED) & (values.max() < 4) & xp.isfinite(heights).all()
        unresolved = xp.any(~held & (xp.linalg.norm(factor, axis=0) < ROUNDINGS * epsilon() * abs(ridge.x)))
        log_volume = ridge.log_volume - xp.log(values).sum() / 2
        return _Ridge(ridge.x + step @ factor, factor, log_volume, heights[-1], settled, unresolved, ridge.steps + 1)

    def march(carry: tuple[_Ridge, _Ridge, Array, Array]) -> tuple[_Ridge, _Ridge, Array, Array]:
        ridge, first, _, taken = carry
        last = ridge.steps + NEWTON_STEPS
        ridge = ridge._replace(x=ridge.x + (taken > 0) * stride, settled=xp.array(False))
        ridge = iterate(lambda ridge: ~ridge.settled & ~ridge.unresolved & (ridge.steps < last), newton, ridge)
        first = select(taken == 0, ridge, first)
        fall = first.height + first.log_volume - ridge.height - ridge.log_volume
        return ridge, first, ridge.settled & (fall < LEAST_FALL), taken + 1

    widths = ~held * xp.maximum(tail.std(0), epsilon() * abs(tail[0]))
    zero, no, none = xp.zeros(()), xp.array(False), xp.zeros((), int)
    start = _Ridge(tail[0], xp.diag(widths), zero, zero, no, no, none)
    end, first, flat, _ = iterate(lambda carry: carry[2] & (carry[3] <= STRIDES), march, (start, start, ~no, none))
    return first, end, flat

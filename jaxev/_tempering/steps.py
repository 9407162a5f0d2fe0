"""Finding the steps and walls of a posterior from its values, whatever code made them."""

from typing import NamedTuple

import jax

from jaxev._arrays import Array, finite, repeat, xp
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._tempering.probing import evaluate

HALVINGS = 20
LEAST_STEP = 1e-3  # in log density
# After this many halvings a segment spans 4% of the posterior's width. If its gradients still miss so much of the
# change, too few samples fall on the slope for their mean gradient to be of use.
STEEP_HALVINGS, STEEP = 4, 0.3
WALL = -1e30


class Steps(NamedTuple):
    ends: Array  # (2, segments, dimension)
    crossed: Array  # for each segment, whether a step lies between its ends
    steep: Array  # or else a slope that is almost one


def find_steps(target: Target, chart: Chart, x: Array, doublings: Array = 0) -> Steps:
    """Halve segments that start at samples, keeping the half that the gradient explains worse.

    What it leaves unexplained shrinks to nothing, unless the segment crosses a step. Each is about 0.7 of the
    posterior's width long, before its `doublings`.
    """

    def at(x: Array) -> tuple[Array, Array, Array]:
        found = evaluate(target, chart, x)
        height = xp.maximum(finite(found.log_prior + found.log_like, WALL), WALL)
        return x, height, finite(found.grad_prior + found.grad_like)

    def unexplained(a: tuple[Array, ...], b: tuple[Array, ...]) -> Array:
        return abs(b[1] - a[1] - xp.sum((a[2] + b[2]) / 2 * (b[0] - a[0]), axis=1))

    def exceeds(least: float, a: tuple[Array, ...], b: tuple[Array, ...]) -> Array:
        top = xp.maximum(a[1], b[1])
        # A step far below every sample moves no mass.
        return (top > lowest - 10) & (unexplained(a, b) > least + 100 * xp.finfo(x.dtype).eps * abs(top))

    def halve(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        a, b, steep = carry
        middle = at((a[0] + b[0]) / 2)
        nearer = unexplained(a, middle) > unexplained(middle, b)
        a, b = jax.tree.map(lambda first, second: xp.where(nearer, first.T, second.T).T, (a, middle), (middle, b))
        return a, b, xp.where(index + 1 == STEEP_HALVINGS + doublings, exceeds(STEEP, a, b), steep)

    spans = ((xp.roll(x, 1, axis=0) - xp.roll(x, 2, axis=0)).T * 2.0 ** (doublings - 1)).T
    both = at(xp.concatenate([x, x + spans]))
    lowest = both[1][: len(x)].min()
    start = tuple(v[: len(x)] for v in both), tuple(v[len(x) :] for v in both), xp.zeros(len(x), bool)
    a, b, steep = repeat(HALVINGS, halve, start)
    crossed = exceeds(LEAST_STEP, a, b)
    return Steps(xp.stack([a[0], b[0]]), crossed, steep & ~crossed)


def cost(segments: int) -> int:
    return (HALVINGS + 2) * segments

"""The model at arbitrary points. Batches have one size, so each model compiles these two programs once."""

from collections.abc import Callable
from typing import Any

import jax

from jaxev._arrays import Array, compiled, finite, in_batches, is_host, jax_key, split, xp
from jaxev._model.chart import Chart
from jaxev._model.reach import allowed_depth
from jaxev._model.target import Evaluation, Target

BATCH = 256


@compiled
def _evaluate(target: Target, chart: Chart, x: Array) -> Evaluation:
    return jax.vmap(target.evaluate, (0, None))(x, chart)


@compiled
def _draw(target: Target, chart: Chart, keys: Array) -> Array:
    return jax.vmap(target.draw, (0, None))(jax_key(keys), chart)


@compiled
def _depths(target: Target, chart: Chart, x: Array) -> Array:
    assert target.depth is not None
    return jax.vmap(target.depth, (0, None, None))(x, chart, target.switches)


def batched(function: Callable[[Array], Any], rows: Array) -> Any:
    return in_batches(function, BATCH, rows) if is_host() else function(rows)


def evaluate(target: Target, chart: Chart, x: Array) -> Evaluation:
    return batched(lambda x: _evaluate(target, chart, x), x)


def height_of(found: Evaluation) -> Array:
    """log πL; -inf where that is not a number."""
    return finite(found.log_prior + found.log_like, -xp.inf)


def heights(target: Target, chart: Chart, x: Array) -> Array:
    # Only a solver's gradient is slow enough to repay compiling the model once more without it.
    return height_of(evaluate(target if target.depth is None else target.without_gradient(), chart, x))


def draw_prior(target: Target, chart: Chart, key: Array, count: int) -> Array:
    unordered = target.ordered_by(-1)
    return target.in_order(batched(lambda keys: _draw(unordered, chart, keys), split(key, count)), chart)


def depths(target: Target, chart: Chart, x: Array) -> Array:
    return batched(lambda x: _depths(target, chart, x), x)


def reaching(target: Target, chart: Chart, x: Array, counted: Array = True) -> Target:
    """The target with room, in the prior's tails, to go on from those of these points that count."""
    if target.depth is None:
        return target
    deepest = allowed_depth(xp.where(counted, depths(target, chart, x), 0))
    return target.down_to(xp.maximum(target.switches.depth, deepest))


def cost(points: int) -> int:
    """The evaluations that `evaluate` spends on this many points."""
    return -(-points // BATCH) * BATCH

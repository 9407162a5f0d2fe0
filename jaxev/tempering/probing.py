"""The model at arbitrary points. Batches have one size, so each model compiles these two programs once."""

from collections.abc import Callable
from typing import Any

import jax

from jaxev.arrays import Array, compiled, finite, in_batches, is_host, jax_key, split, xp
from jaxev.model.chart import Chart
from jaxev.model.target import Evaluation, Target

BATCH = 256


@compiled
def _evaluate(target: Target, chart: Chart, x: Array) -> Evaluation:
    return jax.vmap(target.evaluate, (0, None))(x, chart)


@compiled
def _draw(target: Target, chart: Chart, keys: Array) -> Array:
    return jax.vmap(target.draw, (0, None))(jax_key(keys), chart)


def batched(function: Callable[[Array], Any], rows: Array) -> Any:
    return in_batches(function, BATCH, rows) if is_host() else function(rows)


def evaluate(target: Target, chart: Chart, x: Array) -> Evaluation:
    return batched(lambda x: _evaluate(target, chart, x), x)


def height_of(found: Evaluation) -> Array:
    """log πL; -inf where that is not a number."""
    return finite(found.log_prior + found.log_like, -xp.inf)


def heights(target: Target, chart: Chart, x: Array) -> Array:
    return height_of(evaluate(target, chart, x))


def draw_prior(target: Target, chart: Chart, key: Array, count: int) -> Array:
    unordered = target.ordered_by(-1)
    return target.in_order(batched(lambda keys: _draw(unordered, chart, keys), split(key, count)), chart)


def cost(points: int) -> int:
    """The evaluations that `evaluate` spends on this many points."""
    return -(-points // BATCH) * BATCH

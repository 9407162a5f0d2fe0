"""The model at arbitrary points."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine.compiling import compiled
from jaxev._engine.state import Point
from jaxev._model.chart import Chart
from jaxev._model.target import Target


def point_at(target: Target, chart: Chart, power: Array | float, x: Array) -> Point:
    """With the score of π·L^power. Any function of x is a valid force for a corrected move, so a NaN may be zero."""
    log_prior, log_like, grad_prior, grad_like = target.evaluate(x, chart)
    score, usable = grad_prior + power * grad_like, jnp.isfinite(log_prior + log_like)
    return Point(
        x,
        jnp.where(usable, log_prior, 0),
        jnp.where(usable, log_like, -jnp.inf),
        jnp.where(jnp.isfinite(score), score, 0),
    )


@compiled
def points_at(target: Target, chart: Chart, power: Array, x: Array) -> Point:
    """For x shaped (batches, points, dimension)."""
    return jax.lax.map(jax.vmap(lambda x: point_at(target, chart, power, x)), x)


def prior_draws(target: Target, chart: Chart, key: Array, count: int) -> Array:
    return jax.vmap(target.draw, (0, None))(jax.random.split(key, count), chart)

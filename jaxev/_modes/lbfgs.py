"""Quasi-Newton ascent that costs one gradient a step, so that a batch of climbs never waits on a line search."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

ValueAndGrad = Callable[[Array], tuple[Array, Array]]

MEMORY = 6
TOLERANCE = 1e-7  # a climb ends when a full step promises to gain less than this


class Climb(NamedTuple):
    position: Array
    value: Array
    gradient: Array
    direction: Array  # the next step to try
    steps: Array  # L-BFGS's memory, newest first: recent steps, and the fall in the gradient over each
    falls: Array
    scale: Array  # the inverse curvature assumed in every other direction
    done: Array


def begin(position: Array) -> Climb:
    """A climb whose first `advance` evaluates its start. Steps of about unit length should be sensible."""
    zero, memory = jnp.zeros_like(position), jnp.zeros((MEMORY, position.size))
    return Climb(
        position, jnp.array(-jnp.inf, float), zero, zero, memory, memory, jnp.array(1, float), jnp.array(False)
    )


def advance(function: ValueAndGrad, climb: Climb) -> Climb:
    """Try the next step: keep it if it rises, and shorten it if not."""
    value, gradient = function(climb.position + climb.direction)
    gradient = jnp.where(jnp.isfinite(gradient), gradient, 0)
    promise = climb.gradient @ climb.direction
    gain = value - climb.value
    rose = (gain > 1e-4 * promise) & jnp.isfinite(value) & ~climb.done

    fall = climb.gradient - gradient
    curved = fall @ climb.direction > 1e-8 * promise
    steps = jnp.where(curved, jnp.concatenate([climb.direction[None], climb.steps[:-1]]), 0)
    falls = jnp.where(curved, jnp.concatenate([fall[None], climb.falls[:-1]]), 0)
    # Where the surface does not curve down, memory misleads: go uphill, ever further.
    length = jnp.maximum(4 * jnp.linalg.norm(climb.direction), jnp.isinf(climb.value))
    scale = jnp.where(curved, (fall @ climb.direction) / (fall @ fall), length / (jnp.linalg.norm(gradient) + 1e-30))
    onward = Climb(
        climb.position + climb.direction,
        value,
        gradient,
        _newton_step(gradient, steps, falls, scale),
        steps,
        falls,
        scale,
        climb.done,
    )

    shrink = jnp.clip(jnp.nan_to_num(promise / (2 * (promise - gain))), 0.1, 0.5)  # to the top of a parabola
    climb = jax.tree.map(
        lambda new, old: jnp.where(rose, new, old), onward, climb._replace(direction=shrink * climb.direction)
    )
    floor = TOLERANCE + 8 * jnp.finfo(value.dtype).eps * jnp.abs(climb.value)
    return climb._replace(done=climb.done | ~(climb.gradient @ climb.direction > floor))


def _newton_step(gradient: Array, steps: Array, falls: Array, scale: Array) -> Array:
    """The two-loop recursion (Nocedal & Wright 2006, algorithm 7.4); empty rows of memory do nothing."""
    products = jnp.sum(steps * falls, axis=1)
    weights = jnp.where(products > 0, 1 / products, 0)
    shares = []
    for step, fall, weight in zip(steps, falls, weights, strict=True):
        shares.append(weight * jnp.sum(step * gradient))
        gradient = gradient - shares[-1] * fall
    direction = scale * gradient
    for index in reversed(range(MEMORY)):
        direction += (shares[index] - weights[index] * jnp.sum(falls[index] * direction)) * steps[index]
    return direction


def climb(function: ValueAndGrad, position: Array, max_steps: int) -> Climb:
    """Climb from one start until done, or for `max_steps` evaluations."""
    _, result = jax.lax.while_loop(
        lambda carry: (carry[0] < max_steps) & ~carry[1].done,
        lambda carry: (carry[0] + 1, advance(function, carry[1])),
        (0, begin(position)),
    )
    return result

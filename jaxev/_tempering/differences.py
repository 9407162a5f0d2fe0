"""Central differences of log Z in one variable, for where a posterior mean of gradients would miss a moving step.

Both evidences come from the same draws of the run's reference, which also reach where a wall has yet to move.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn import logsumexp, softmax

from jaxev._arrays import split
from jaxev._tempering.expectation import SEGMENTS, SHORT, Quadrature
from jaxev._tempering.steps import LEAST_STEP, WALL

LogDensity = Callable[[Array, Array], Array]  # log πL at points shaped (rows, columns, dimension), a step away

DRAWS, BATCHES = 2**13, 4  # one batch finds the step
# A step changes the posterior by this much in total variation, or bends log Z by this much: its bias is then 0.1%.
MOST_CHANGE, MOST_BEND = 0.15, 0.005
USUAL_TARGET = 0.05  # below which the bias falls in step with the target
LEAST_CHANGE = 0.004  # which moves 16 draws of a batch
LEAST_OVERLAP = 0.02  # the effective share of the draws, below which their scatter is no guide to the error
ABRUPT = 0.3  # a second difference of log πL, over such a step, which no smooth posterior has
TRIES = 16


class Difference(NamedTuple):
    slopes: Array  # from each independent group of draws
    abrupt: Array  # the variable moves a step, or a slope so steep that this is the better estimate


def moved_steps(log_density: LogDensity, nodes: Quadrature) -> Array:
    """The segments whose step leaves them when the variable changes the posterior by 1% or less."""
    x = jnp.concatenate([jnp.concatenate(nodes.x)[None, :SEGMENTS], nodes.steps.ends])

    def at(step: Array) -> Array:
        return jnp.maximum(log_density(x, step), WALL)

    def size(step: Array) -> Array:
        here, there = jax.lax.map(at, jnp.array([0, step]))
        return jnp.maximum(jnp.median(abs(there[0] - here[0])) / 0.01, 1)

    ends = jax.lax.map(at, jnp.array([0, _step_of_unit(size)]))
    jump, new_jump = ends[:, 2] - ends[:, 1]
    return nodes.steps.crossed & (abs(jump) > LEAST_STEP) & ~(abs(new_jump - jump) < abs(jump) / 2)


def central_difference(log_density: LogDensity, nodes: Quadrature, segments: Array) -> Difference:
    """`segments` are those that meet what moves. The fewer they are, the less mass a short enough step can move."""
    shortening = jnp.sqrt(jnp.minimum(nodes.target_error / USUAL_TARGET, 1))
    change = jnp.maximum(shortening * jnp.minimum(segments[:SHORT].mean(), MOST_CHANGE), LEAST_CHANGE)
    keys, groups, reference = split(nodes.key, BATCHES + 1), len(nodes.weights), nodes.reference

    def log_weights(key: Array, step: Array) -> Array:
        """Shaped (3, rows, groups): a step up, none, and a step down."""
        x = reference.flow.to_x(reference.mixture.draw(key, DRAWS)[0])[0].reshape(-1, 4 * groups, nodes.x.shape[-1])
        found = jax.lax.map(lambda sign: log_density(x, sign * step), jnp.array([1.0, 0.0, -1.0]))
        return (found - reference.log_density(x)).reshape(3, -1, groups)

    def size(step: Array) -> Array:
        found = log_weights(keys[-1], step)
        up, _, down = softmax(found, axis=(1, 2))
        bend = logsumexp(found, axis=(1, 2)) @ jnp.array([1.0, -2.0, 1.0])
        return jnp.maximum(abs(up - down).sum() / change, jnp.sqrt(abs(bend) / MOST_BEND) / shortening)

    step = _step_of_unit(size)
    found = jnp.concatenate(jax.lax.map(lambda key: log_weights(key, step), keys[:-1]), axis=1)
    up, here, down = softmax(found, axis=(1, 2))
    slopes = (logsumexp(found[0]) - logsumexp(found[2]) + groups * (up - down).sum(0)) / (2 * step)
    abrupt = jnp.where(abs(found[0] - 2 * found[1] + found[2]) > ABRUPT, up + down, 0).sum() > change / 10
    return Difference(jnp.where(LEAST_OVERLAP * here.size * jnp.sum(here**2) < 1, slopes, jnp.nan), abrupt)


def _step_of_unit(size: Callable[[Array], Array]) -> Array:
    """The step whose size is about 1, or else the longest found that is smaller; NaN if there is none."""

    def again(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        tries, step, short, long = carry
        found = jnp.nan_to_num(size(step), nan=jnp.inf)
        short, long = jnp.where(found < 1.4, step, short), jnp.where(found > 0.7, step, long)
        guess = step * jnp.clip(1 / found, 1e-4, 30)
        return tries + 1, jnp.where((short < guess) & (guess < long), guess, jnp.sqrt(short * long)), short, long

    start = jnp.array(0), *jnp.array([0.01, 0, jnp.inf])
    short = jax.lax.while_loop(lambda carry: (carry[0] < TRIES) & (carry[3] > 1.4 * carry[2]), again, start)[2]
    return jnp.where(short > 0, short, jnp.nan)

"""Maximising from many starts at once. The caller evaluates the `trials`, and hands the results to `advanced`."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._modes.lbfgs import Climb, advance, begin

STEEP = 10.0  # a gradient at which the steps have only stalled, as they do at a wall or after a cliff


class Maxima(NamedTuple):
    x: Array
    value: Array  # -inf for a start that was not used
    converged: Array
    smooth: Array  # its last step rose, as it does not at a kink


class Lanes(NamedTuple):
    """Each works on one start at a time. For the first `launching` steps, one that finishes takes the next."""

    climbs: Climb
    start: Array  # the index of each lane's; past the end for an idle lane
    age: Array
    launched: Array
    launching: Array
    most_steps: Array
    maxima: Maxima  # or the starts, until they are done

    @property
    def busy(self) -> Array:
        return self.start < len(self.maxima.x)

    @property
    def trials(self) -> Array:
        return self.climbs.position + self.climbs.direction


def lanes_for(starts: Array, lanes: int, launching: Array | int, most_steps: Array | int) -> Lanes:
    count, index = len(starts), jnp.arange(lanes)
    unused = Maxima(starts, jnp.full(count, -jnp.inf, float), *jnp.zeros((2, count), bool))
    launched, launching, most_steps = (jnp.array(number, int) for number in (lanes, launching, most_steps))
    return Lanes(jax.vmap(begin)(starts[:lanes]), index, 0 * index, launched, launching, most_steps, unused)


def advanced(lanes: Lanes, values: Array, gradients: Array) -> Lanes:
    count = len(lanes.maxima.x)
    climbs = jax.vmap(lambda climb, *found: advance(lambda _: found, climb))(lanes.climbs, values, gradients)
    over = (climbs.done | (lanes.age >= lanes.most_steps)) & lanes.busy
    converged = climbs.done & (jnp.linalg.norm(climbs.gradient, axis=1) < STEEP)
    ended, rows = (
        Maxima(climbs.position, climbs.value, converged, climbs.value > lanes.climbs.value),
        jnp.where(over, lanes.start, count),
    )
    maxima = jax.tree.map(lambda all_, new: all_.at[rows].set(new, mode="drop"), lanes.maxima, ended)
    taking = over & (lanes.launching > 0)
    start = jnp.where(taking, lanes.launched + jnp.cumsum(over) - 1, jnp.where(over, count, lanes.start))
    fresh = jax.vmap(begin)(maxima.x.at[start].get(mode="clip"))
    climbs = jax.vmap(lambda over, *both: jax.tree.map(lambda a, b: jnp.where(over, a, b), *both))(over, fresh, climbs)
    age, launched = jnp.where(over, 0, lanes.age + 1), lanes.launched + taking.sum()
    return Lanes(climbs, start, age, launched, lanes.launching - 1, lanes.most_steps, maxima)

"""Maximising from many starts at once."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._modes.lbfgs import Climb, ValueAndGrad, advance, begin


class Maxima(NamedTuple):
    x: Array
    value: Array  # -inf for a start that was not used
    converged: Array


class _Lanes(NamedTuple):
    climbs: Climb
    start: Array  # the index of each lane's; past the end for an idle lane
    age: Array
    launched: Array
    time: Array
    maxima: Maxima


def maximise_all(
    function: ValueAndGrad, starts: Array, lanes: int, launching: int, most_steps: int
) -> tuple[Maxima, Array]:
    """The maxima, and the evaluations made. For `launching` steps, a lane that finishes takes the next start."""
    count = len(starts)

    def step(state: _Lanes) -> _Lanes:
        climbs = jax.vmap(lambda climb: advance(function, climb))(state.climbs)
        over = (climbs.done | (state.age >= most_steps)) & (state.start < count)
        ended, rows = Maxima(climbs.position, climbs.value, climbs.done), jnp.where(over, state.start, count)
        maxima = jax.tree.map(lambda all_, new: all_.at[rows].set(new, mode="drop"), state.maxima, ended)
        following = jnp.where(state.time < launching, state.launched + jnp.cumsum(over) - 1, count)
        start = jnp.where(over, following, state.start)
        fresh = jax.vmap(begin)(starts.at[start].get(mode="clip"))
        climbs = jax.vmap(lambda over, *both: jax.tree.map(lambda a, b: jnp.where(over, a, b), *both))(
            over, fresh, climbs
        )
        return _Lanes(
            climbs, start, jnp.where(over, 0, state.age + 1), state.launched + over.sum(), state.time + 1, maxima
        )

    index, unused = jnp.arange(lanes), Maxima(starts, jnp.full(count, -jnp.inf, float), jnp.zeros(count, bool))
    first = _Lanes(jax.vmap(begin)(starts[:lanes]), index, 0 * index, jnp.array(lanes), jnp.array(0), unused)
    last = jax.lax.while_loop(lambda state: jnp.any(state.start < count), step, first)
    return last.maxima, last.time * lanes

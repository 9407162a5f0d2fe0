"""Gradients and Hessians, by the best means that a function allows."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import epsilon, finite
from jaxev._model.batching import room
from jaxev._model.program import Program, equations

Function = Callable[[Array], Array]
Bounds = Callable[[], tuple[Any, Any]]
Expansion = tuple[Array, Array, Array]  # value, gradient and Hessian

FEW = 4  # with no more parameters than this, forward mode is quicker both to compile and to run


def expansion_program(function: Callable[..., Array], bounds: Bounds, z: Any, *rest: Any) -> Program:
    """The program (z, widths, *rest) → expansion of `function(z, *rest)`.

    Finite differences, the last resort, stay within `bounds()` and never reach further than a small part of `widths`.
    """
    code = Program.trace(function, z, *rest).code
    batch = max(1, room() // (4 * code.bytes_per_call + 8 * z.size))

    def trace(method: Callable[[Function, Array, Array], Expansion]) -> Program:
        return Program.trace(lambda z, widths, *rest: method(lambda z: function(z, *rest), z, widths), z, z, *rest)

    # A callback does not refuse to be differentiated: its numbers cross as bits, whose derivative is silently zero.
    if not any(equation.primitive.name == "pure_callback" for equation in equations(code.jaxpr)):
        modes = [(jax.grad, batch), (jax.jacfwd, max(1, batch // z.size))]
        for derive, rows in modes[::-1] if z.size <= FEW else modes:
            with contextlib.suppress(ValueError, TypeError, NotImplementedError):  # a while_loop, or a missing rule
                return trace(functools.partial(_automatic, derive, rows))
    return trace(functools.partial(_differences, bounds, batch))


def _automatic(derive: Callable[..., Any], batch: int, function: Function, z: Array, _: Array) -> Expansion:
    gradient_and_value = derive(lambda z: (function(z),) * 2, has_aux=True)

    def along(direction: Array) -> Expansion:
        gradient, row, value = jax.jvp(gradient_and_value, (z,), (direction,), has_aux=True)
        return value, gradient, row

    if batch >= z.size:
        value, gradient, hessian = jax.vmap(along, out_axes=(None, None, 0))(jnp.eye(z.size))
    else:
        gradient, value = gradient_and_value(z)
        hessian = jax.lax.map(lambda direction: along(direction)[2], jnp.eye(z.size), batch_size=batch)
    return value, gradient, (hessian + hessian.T) / 2


def _differences(bounds: Bounds, batch: int, function: Function, z: Array, widths: Array) -> Expansion:
    low, high = bounds()
    value = function(z)
    rows, columns = np.triu_indices(z.size, 1)
    axes = jnp.eye(z.size)

    def stencil(step: Array, pairs: bool) -> tuple[Array, Array, Array]:
        """A centre that keeps the stencil inside the bounds, the gradient there, and second differences."""
        centre = jnp.clip(z, low + 2 * step, high - 2 * step)

        def both_ways(indices: tuple[Array, Array]) -> Array:
            move = step * jnp.maximum(axes[indices[0]], axes[indices[1]])
            return jax.vmap(function)(jnp.stack([centre + move, centre - move]))

        indices = tuple(np.r_[np.arange(z.size), others[: others.size * pairs]] for others in (rows, columns))
        up, down = (jax.lax.map(both_ways, indices, batch_size=min(batch, indices[0].size)) - function(centre)).T
        return centre, (up - down)[: z.size] / (2 * step), up + down

    # The best step changes log L by the square root of its rounding error; a NumPy likelihood may be rougher than that.
    change = 100 * jnp.sqrt(epsilon() * (1 + jnp.abs(finite(value))))
    longest = widths * jnp.minimum(jnp.sqrt(change), 0.1)

    def rescale(_: int, step: Array) -> Array:
        second = finite(jnp.abs(stencil(step, False)[2]), 1e4 * change)
        return jnp.minimum(step * jnp.sqrt(change / second), longest)

    step = jax.lax.fori_loop(0, 2, rescale, longest)
    step = jnp.maximum(step, 16 * epsilon() * jnp.abs(z))
    centre, gradient, second = stencil(step, True)
    mixed = jnp.zeros_like(axes).at[rows, columns].set((second[z.size :] - second[rows] - second[columns]) / 2)
    hessian = (mixed + mixed.T + jnp.diag(second[: z.size])) / jnp.outer(step, step)
    return value, gradient + hessian @ (z - centre), hessian

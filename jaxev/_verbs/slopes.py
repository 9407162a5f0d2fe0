"""The derivative of log Z, from a finished run.

It is the posterior mean of ∇ log πL, except along a variable that moves a step of L, or a slope almost as steep.
There it is a central difference of log Z.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import finite, new_key
from jaxev._first_order import is_varying, slope_only
from jaxev._model.program import Program, callback_arguments
from jaxev._model.traced import TracedModel
from jaxev._tempering.differences import Difference, central_difference, moved_steps
from jaxev._tempering.expectation import Quadrature

MOST_DIFFERENCES = 32  # elements of one array. A larger one that moves a step has NaN for its derivative


def slopes(traced: TracedModel, nodes: Quadrature, coefficients: np.ndarray) -> Array:
    """Zero for each group of ladders, with its estimate of the derivative of Σ coefficient · log Z."""
    example = np.zeros(traced.dimension), traced.chart, traced.switches(())
    density = Program.trace(lambda *args: sum(traced.log_density(*args)), *example)
    varying = tuple(index for index, leaf in enumerate(density.data) if is_varying(leaf) and leaf.size)
    total = jnp.zeros(nodes.weights.shape[1])
    if not varying:
        return total
    found = _differences(jax.lax.stop_gradient(density), nodes, varying, traced.differentiable)
    hidden = callback_arguments(density)  # autodiff sees no change inside a callback

    differenced = {}
    for index, span in _directions(density, varying).items():
        leaf, (slope, used) = density.data[index], (a[:, span] for a in found)
        if leaf.size > MOST_DIFFERENCES:
            total += slope_only(leaf, jnp.where(used.any() | (index in hidden), jnp.nan, 0)).sum()
        else:
            total += slope_only(leaf.ravel() @ jnp.tensordot(coefficients, slope, 1), 1.0)
            differenced[index] = used.reshape(-1, *leaf.shape)

    def means(subset: tuple[Quadrature, dict[int, Array]]) -> Array:
        own, data = subset[0], list(density.data)
        for index, held in subset[1].items():
            still = jax.lax.stop_gradient(data[index])
            data[index] = jnp.where(held, still, data[index]) if traced.differentiable else still
        at = jax.vmap(lambda x: dataclasses.replace(density, data=data).run(x, own.reference.chart, own.switches))
        # Row by row, and recomputed on the way back, so that a heavy likelihood fits in memory.
        return jnp.tensordot(own.weights, jax.lax.map(jax.checkpoint(at), own.x))

    return total + slope_only(coefficients @ jax.lax.map(means, (nodes, differenced)), 1.0)


def _directions(density: Program, varying: tuple[int, ...]) -> dict[int, slice]:
    """The numbers of the ways to vary each array: every element of a small one, or a large one at random."""
    sizes = [density.data[index].size for index in varying]
    ends = np.cumsum([0, *(size if size <= MOST_DIFFERENCES else 1 for size in sizes)]).tolist()
    return dict(zip(varying, map(slice, ends, ends[1:], strict=False), strict=False))


def _unit(leaf: Array, direction: Array) -> Array:
    """The change in an array along one of its own directions; zero along any other."""
    scale = jnp.maximum(abs(finite(leaf)), 1)
    if leaf.size <= MOST_DIFFERENCES:
        return scale * (jnp.arange(leaf.size).reshape(leaf.shape) == direction)
    return scale * (direction == 0) * jax.random.normal(new_key(0), leaf.shape)


@jax.jit(static_argnums=(2, 3))
def _differences(density: Program, nodes: Quadrature, varying: tuple[int, ...], differentiable: bool) -> Difference:
    """For each subset of the datasets and each direction. One at a time, so that those without steps cost nothing."""
    spans = _directions(density, varying)
    small = np.concatenate([[density.data[i].size <= MOST_DIFFERENCES] * (s.stop - s.start) for i, s in spans.items()])

    def along(density: Program, own: Quadrature, direction: tuple[Array, Array]) -> Difference:
        number, is_element = direction
        units = {index: _unit(density.data[index], number - span.start) for index, span in spans.items()}

        def log_density(x: Array, step: Array) -> Array:
            data = [a + (step * units[i]).astype(a.dtype) if i in units else a for i, a in enumerate(density.data)]
            at = jax.vmap(lambda x: dataclasses.replace(density, data=data)(x, own.reference.chart, own.switches))
            return finite(jax.lax.map(at, x), -jnp.inf)

        crossed, steep = own.steps.crossed, own.steps.steep
        moved = jax.lax.cond(crossed.any(), lambda: moved_steps(log_density, own), lambda: crossed)
        needed = moved.any() | (is_element & (not differentiable))

        def difference() -> Difference:
            slope, abrupt = central_difference(log_density, own, moved | steep)
            scale = sum(unit.sum() for unit in units.values())
            return Difference(jnp.where(needed | abrupt, slope / scale, 0), needed | abrupt)

        nothing = Difference(jnp.zeros(len(own.weights)), needed)
        return jax.lax.cond(is_element & (needed | steep.any()), difference, lambda: nothing)

    @jax.custom_batching.sequential_vmap
    def each(density: Program, nodes: Quadrature) -> Difference:
        directions = np.arange(len(small)), small
        return jax.lax.map(lambda own: jax.lax.map(functools.partial(along, density, own), directions), nodes)

    return each(density, nodes)

"""What lets one algorithm run on NumPy arrays, where it compiles nothing, and on JAX arrays, where it can be traced."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

Array = Any  # of NumPy or of JAX
Tree = TypeVar("Tree")


def namespace(tree: Any) -> Any:
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)) else np


def iterate(going: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    if namespace(state) is jnp:
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def pick(rows: Array, new: Tree, old: Tree) -> Tree:
    """The chosen rows of one batch, and the other rows of another."""
    xp = namespace(rows)
    return jax.tree.map(lambda a, b: xp.where(rows.reshape(-1, *[1] * (max(a.ndim, b.ndim) - 1)), a, b), new, old)


def row(batch: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def epsilon() -> float:
    """The rounding of the model's arithmetic."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def smallest_length() -> float:
    """A length whose inverse cube, the size of a third derivative, does not overflow."""
    return float(jnp.finfo(jnp.result_type(float)).tiny) ** (1 / 3)


def rounding(value: Array) -> Array:
    """How much of a difference between log densities of this size may be rounding."""
    return 8 * epsilon() * (1 + abs(value))


def finite(array: Array, otherwise: Array = 0.0) -> Array:
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, otherwise)


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(0, -2, -1)


def as_matrix(vector: Array) -> Array:
    return vector[..., None] * namespace(vector).eye(vector.shape[-1])


def outer(vector: Array) -> Array:
    return vector[..., None] * vector[..., None, :]


def times(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def log_sum_exp(terms: Array) -> Array:
    """Over the first axis."""
    return (jax.nn if namespace(terms) is jnp else special).logsumexp(terms, axis=0)


def invert(precision: Array) -> tuple[Array, Array]:
    """The inverse and the log determinant of a positive matrix, whatever the units of its rows."""
    xp = namespace(precision)
    size = xp.sqrt(abs(diagonal(precision)))
    unit = precision / outer(size) + epsilon() * xp.eye(size.shape[-1])
    return xp.linalg.inv(unit) / outer(size), xp.linalg.slogdet(unit)[1] + 2 * xp.log(size).sum(-1)

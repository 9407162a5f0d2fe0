"""Small matrices, and batches of them, in NumPy or JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxev._arrays import Array, epsilon, xp


def pick[Tree](rows: Array, new: Tree, old: Tree) -> Tree:
    """The chosen rows of one batch, and the other rows of another."""
    return jax.tree.map(lambda a, b: xp.where(rows.reshape(-1, *[1] * (max(a.ndim, b.ndim) - 1)), a, b), new, old)


def row[Tree](batch: Tree, index: Any) -> Tree:
    return jax.tree.map(lambda leaf: leaf[index], batch)


def smallest_length() -> float:
    """A length whose inverse cube, the size of a third derivative, does not overflow."""
    return float(jnp.finfo(jnp.result_type(float)).tiny) ** (1 / 3)


def rounding(value: Array) -> Array:
    """How much of a difference between log densities of this size may be rounding."""
    return 8 * epsilon() * (1 + abs(value))


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(0, -2, -1)


def as_matrix(vector: Array) -> Array:
    return vector[..., None] * xp.eye(vector.shape[-1])


def outer(vector: Array) -> Array:
    return vector[..., None] * vector[..., None, :]


def times(matrix: Array, vector: Array) -> Array:
    return (matrix @ vector[..., None])[..., 0]


def invert(precision: Array) -> tuple[Array, Array]:
    """The inverse and the log determinant of a positive matrix, whatever the units of its rows."""
    size = xp.sqrt(abs(diagonal(precision)))
    unit = precision / outer(size) + epsilon() * xp.eye(size.shape[-1])
    return xp.linalg.inv(unit) / outer(size), xp.linalg.slogdet(unit)[1] + 2 * xp.log(size).sum(-1)

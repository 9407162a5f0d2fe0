"""Attaching a first derivative to a value that was computed without one."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.errors import InputError


@jax.custom_jvp
def slope_only(value: Array, factor: Array | float) -> Array:
    """Zero, with `factor` times the first derivative of `value`. A second derivative is refused."""
    return jnp.zeros_like(value)


@slope_only.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return jnp.zeros_like(primals[0]), tangents[0] * primals[1] * _one_without_derivative(primals[0])


@jax.custom_jvp
def _one_without_derivative(value: Array) -> Array:
    return jnp.ones_like(value)


@_one_without_derivative.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise InputError("log_z and log_r have first derivatives only. Take finite differences of the gradient.")


def is_varying(leaf: object) -> bool:
    """Whether a caller might be differentiating with respect to this value."""
    return isinstance(leaf, jax.core.Tracer) and jnp.issubdtype(leaf.dtype, jnp.floating)

"""How the engine's pure functions are compiled, and how its state keeps its types."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.model.precision import COMPILER_OPTIONS

Function = TypeVar("Function", bound=Callable[..., Any])
Tree = TypeVar("Tree")


def compiled(function: Function) -> Function:
    """`jax.jit` for the host's calls. Inside a trace, where compiler options are not allowed, the plain function."""
    jitted = jax.jit(function, compiler_options=COMPILER_OPTIONS)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        return (function if traced else jitted)(*args)

    return cast(Function, call)


def update(state: Tree, **changes: Any) -> Tree:
    """`_replace`, keeping each leaf's shape and type, so that nothing is compiled a second time."""

    def like(old: Array, new: Any) -> Array:
        return jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape)

    fields = {name: jax.tree.map(like, getattr(state, name), new) for name, new in changes.items()}
    return state._replace(**fields)  # type: ignore[attr-defined]


def select(condition: Array, chosen: Tree, other: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)

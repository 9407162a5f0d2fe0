"""The compiled programs of a run."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

import jax
from jax import Array

from jaxev._arrays import COMPILER_OPTIONS
from jaxev._engine.state import Run

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """`jit` with our options, which only an outermost program may have."""
    jitted = jax.jit(function, compiler_options=COMPILER_OPTIONS)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        return (function if traced else jitted)(*args, **kwargs)

    return call


def step(function: Callable[Concatenate[Run, Array, Arguments], Run]) -> Callable[Concatenate[Run, Arguments], Run]:
    """A function of a run and a fresh key, compiled so that the arrays that it leaves alone are not copied."""

    @compiled
    @functools.wraps(function)
    def changes(run: Run, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Array | None]:
        keys = jax.random.split(run.keys[0], len(run.keys) + 1)
        after = function(run, keys[0], *args, **kwargs)._replace(keys=keys[1:])
        return [None if new is old else new for new, old in zip(*map(jax.tree.leaves, (after, run)), strict=True)]

    def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Run:
        leaves, structure = jax.tree.flatten(run)
        changed = zip(changes(run, *args, **kwargs), leaves, strict=True)
        return jax.tree.unflatten(structure, [old if new is None else new for new, old in changed])

    return call

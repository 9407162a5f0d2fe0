"""The compiled programs of a run, and the loops between them.

The model is compiled into two programs only: the sweep, and `points.evaluate`. All the others are shared by every model
of one dimension. The host calls them in turn; in a caller's trace, the same calls build one program.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextvars import ContextVar
from typing import Concatenate

import jax
import jax.numpy as jnp
from jax import Array

from jaxev import _budget as budget
from jaxev._arrays import COMPILER_OPTIONS, HASTY
from jaxev._engine.state import Run

OPTIMISED = COMPILER_OPTIONS | {"xla_backend_optimization_level": 1}  # as quick as the default, and compiled sooner
SMALL = 128  # dimensions, up to which optimising the bookkeeping takes far longer on a CPU than running it

_COMPILERS: ContextVar[Executor | None] = ContextVar("compilers", default=None)


@contextlib.contextmanager
def rehearsing(compilers: Executor) -> Iterator[None]:
    """Within this, a program is not run. It is handed to the compilers, and returns only the shapes of its results."""
    token = _COMPILERS.set(compilers)
    try:
        yield
    finally:
        _COMPILERS.reset(token)


def is_traced(*trees: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def compiled[**Arguments, Result](
    function: Callable[Arguments, Result], hasty: bool = False, holds_model: bool = False
) -> Callable[Arguments, Result]:
    """`jit` with our options, which only an outermost program may have.

    A deadline can end any program midway. So can Ctrl-C and a budget of calls, if it holds the model.
    """
    outermost, inner = jax.jit(function, compiler_options=HASTY if hasty else OPTIMISED), jax.jit(function)

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_traced(args):
            return inner(*args, **kwargs)
        if compilers := _COMPILERS.get():
            budget.check()
            lowered = outermost.lower(*args, **kwargs)
            compilers.submit(budget.for_a_thread(lowered.compile))
            return lowered.out_info
        return budget.run(outermost, *args) if holds_model or budget.has_deadline() else outermost(*args, **kwargs)

    return call


interruptible = functools.partial(compiled, holds_model=True)


def bookkeeping[**Arguments, Result](
    function: Callable[Concatenate[Run, Arguments], Result],
) -> Callable[Concatenate[Run, Arguments], Result]:
    """A function of a run that does little work."""
    versions = compiled(function), compiled(function, hasty=True)

    def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return versions[run.dimension <= SMALL and jax.default_backend() == "cpu"](run, *args, **kwargs)

    return call


def step[**Arguments](
    function: Callable[Concatenate[Run, Arguments], Run],
) -> Callable[Concatenate[Run, Arguments], Run]:
    """Bookkeeping that changes a run. Each array keeps its shape and type, and those left alone are not copied."""

    @bookkeeping
    @functools.wraps(function)
    def changes(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> list[Array | None]:
        pairs = zip(jax.tree.leaves(function(run, *args, **kwargs)), jax.tree.leaves(run), strict=True)
        return [None if new is old else jnp.broadcast_to(jnp.asarray(new, old.dtype), old.shape) for new, old in pairs]

    def call(run: Run, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Run:
        leaves, structure = jax.tree.flatten(run)
        changed = zip(changes(run, *args, **kwargs), leaves, strict=True)
        return jax.tree.unflatten(structure, [old if new is None else new for new, old in changed])

    return call


def iterate[Tree](going: Callable[[Tree], Array], advance: Callable[[Tree], Tree], state: Tree) -> Tree:
    """`while_loop`, except that the host runs it and so compiles nothing more."""
    if is_traced(state):
        return jax.lax.while_loop(going, advance, state)
    if _COMPILERS.get():
        return advance(state)
    while going(state):
        state = advance(state)
    return state


def when[Tree](condition: Array, change: Callable[[Tree], Tree], state: Tree) -> Tree:
    """Likewise `cond`."""
    if is_traced(condition):
        return jax.lax.cond(condition, change, lambda state: state, state)
    return change(state) if not _COMPILERS.get() and condition else state

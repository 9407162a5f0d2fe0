"""Whether the trace of a user's function computes what a plain call of it would, now."""

import contextlib
import functools
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax.extend import core

from jaxev._model.program import Program, digest, equations, evaluated
from jaxev._model.terms import Parameters
from jaxev.errors import InputError

SAMPLES = 128  # of the posterior, to compare at if the exception was one of tracing
POINTS, FEW_POINTS = 16, 2  # to compare at; and for plain Python, which may be slow and is checked again after the run
# Noise of this size in log L biases log Z by half its square, which is below any error that a run reports.
NOISE = 0.02

_UNCACHED = jax.make_user_context()
# These catch exceptions as a matter of course. Any other code may be hiding that it cannot be traced.
_OWN_CODE = tuple(
    os.path.dirname(module.__file__ or "") + os.sep for module in (jax, np, numpyro, sys.modules["jaxev"])
)
_STANDARD, _INSTALLED = sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")


def fresh_trace(role: str, trace: Callable[[], core.ClosedJaxpr]) -> tuple[core.ClosedJaxpr, list[type]]:
    """A trace that holds today's data, as later ones will; and the exceptions that the code caught while it was made.

    JAX keeps the traces of `jit`, `scan` and the like by the function's identity, with the data that it read then.
    """
    for _ in range(2):
        closed = trace()
        # Each uncached trace leaves entries in JAX's caches, so it is made only where old data could be.
        with _UNCACHED(object()) if _may_be_cached(closed) else contextlib.nullcontext(), _exceptions() as caught:
            expected = digest(trace())
        if digest(closed) == expected:
            return closed, caught
        jax.clear_caches()
    raise is_random(role)


def _may_be_cached(closed: core.ClosedJaxpr) -> bool:
    """Whether any part was traced separately, other than a function that JAX or NumPyro has itself wrapped."""

    def is_library_call(equation: core.JaxprEqn, inner: core.Jaxpr) -> bool:
        file = (inner.debug_info.func_filename or "") if equation.primitive.name in ("jit", "custom_jvp_call") else ""
        return file.startswith(_OWN_CODE)

    parts = ((eqn, inner) for eqn in equations(closed.jaxpr) for inner in core.jaxprs_in_params(eqn.params))
    return not all(is_library_call(*part) for part in parts)


@contextlib.contextmanager
def _exceptions() -> Iterator[list[type]]:
    """Collects the exceptions that pass through the user's code."""
    caught: list[type] = []

    def on_event(_: FrameType, event: str, details: Any) -> Any:
        if event == "exception" and details[0] not in (StopIteration, GeneratorExit):
            caught.append(details[0])
        return on_event

    def on_call(frame: FrameType, *_: Any) -> Any:
        file = frame.f_code.co_filename
        standard = file.startswith(("<frozen", _STANDARD)) and not file.startswith(_INSTALLED)
        if standard or file.startswith(_OWN_CODE):
            return None
        frame.f_trace_lines = False
        return on_event

    previous = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield caught
    finally:
        sys.settrace(previous)


def matches_plain_calls(role: str, function: Callable[[Parameters], Any], points: Iterable[Parameters]) -> Any:
    """Whether the function's trace gives what it does itself. A function that differs from itself is refused.

    A plain call compiles each of its operations, so this is for functions that tracing does not see all of.
    """
    matches, program = True, None
    for point in points:
        try:
            with jax.ensure_compile_time_eval():
                first, second = function(point), function(point)
        except InputError:
            continue  # the run will meet that too, and say where
        if (same := _close(first, second)) is False:
            raise is_random(role)
        free = {name: value for name, value in point.items() if isinstance(value, jax.Array)}
        program = program or Program.trace(lambda free, point=point: function(point | free), free)  # type: ignore[misc]
        traced = evaluated(functools.partial(program.run, free))
        if (same := same & _close(first, traced)) is False:
            if _close(traced, evaluated(functools.partial(program.run, free))) is False:
                raise is_random(role)
            return False
        matches &= same
    return matches


def _close(first: Any, second: Any) -> Any:
    """A bool, unless the values depend on what a caller is tracing."""
    pairs = list(zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True))
    if any(isinstance(value, jax.core.Tracer) for value in jax.tree.leaves(pairs)):
        return jnp.all(jnp.stack([jnp.all(agree(jnp, *pair)) for pair in pairs]))
    return all(agree(np, *map(np.asarray, pair)).all() for pair in pairs)


def agree(library: Any, first: Any, second: Any) -> Any:
    """Whether values of log L differ by no more than harmless noise, or the rounding of single precision."""
    return library.isclose(first, second, rtol=1e-6, atol=NOISE, equal_nan=True)


def is_random(role: str) -> InputError:
    return InputError(
        f"The {role} gives different values at the same point, so it has no evidence that a sampler can find. It must "
        "depend on its parameters alone: draw any random numbers once, outside it, and keep no state between calls."
    )


def hides_error(role: str) -> InputError:
    return InputError(
        f"The {role} gives one value when JAX traces it and another when it is called plainly: it catches the error "
        "that tracing raises. Wrap a plain Python likelihood in jaxev.numpy_likelihood; or use jax.numpy, and remove "
        "the `except`."
    )

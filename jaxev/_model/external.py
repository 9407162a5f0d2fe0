"""Likelihoods that JAX cannot trace."""

import contextlib
import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxev import _budget as budget
from jaxev.errors import InputError

STAND_IN = -1e9  # a log L below this may be the user's way of writing zero


class ChanceFailure(InputError):
    """A likelihood failed for a reason other than its parameters."""


def numpy_likelihood(function: Callable[[dict[str, Any]], float]) -> Callable[[dict[str, Any]], ArrayLike]:
    """Wrap a log-likelihood written in NumPy, SciPy or any other plain Python.

    `function` takes a dict of NumPy values for one point and returns log L. It has no gradient, so the engine moves
    without one. It must give the same value each time for the same point.
    """

    @functools.wraps(function)
    def likelihood(parameters: dict[str, Any]) -> ArrayLike:
        if not any(isinstance(value, jax.core.Tracer) for value in parameters.values()):
            plain = copy.copy(parameters)  # of the caller's type, whose missing keys explain themselves
            plain.update({name: np.asarray(value)[()] for name, value in parameters.items()})
            with np.errstate(all="ignore"):
                return function(plain)
        dtype = jnp.result_type(float)
        # Callbacks inside loops lose a scoped float64 setting, so numbers cross as their raw bits.
        bits = {
            name: jax.lax.bitcast_convert_type(jnp.asarray(value, dtype), jnp.uint16)
            for name, value in parameters.items()
        }
        layout = tuple((name, jnp.ndim(value), jnp.result_type(value)) for name, value in parameters.items())
        shape = jax.ShapeDtypeStruct((dtype.itemsize // 2,), jnp.uint16)
        result = jax.pure_callback(_OverBatch(function, layout, dtype), shape, bits, vmap_method="broadcast_all")
        value = jax.lax.bitcast_convert_type(result, dtype)
        return jnp.where(value == jnp.finfo(dtype).max, jnp.inf, value)  # see `_one`

    return likelihood


@dataclass(frozen=True)
class _OverBatch:
    """Calls the function on each point of a batch. Equal instances share their compiled code."""

    function: Callable[[dict[str, Any]], float]
    layout: tuple[tuple[str, int, np.dtype], ...]  # each parameter's name, rank and type
    dtype: np.dtype

    def __call__(self, bits: dict[str, Any]) -> np.ndarray:
        name, rank, _ = self.layout[0]
        batch = bits[name].shape[: bits[name].ndim - rank - 1]
        values = {name: np.array(bits[name]).view(self.dtype)[..., 0].astype(own) for name, _, own in self.layout}
        results, last_worked = np.empty((*batch, 1), self.dtype), True
        for index in np.ndindex(batch):
            results[index] = value = self._one({name: v[index] for name, v in values.items()}, last_worked)
            last_worked = value > STAND_IN
        return results.view(np.uint16)

    def _one(self, parameters: dict[str, Any], last_worked: bool) -> float:
        """No exception can leave compiled code, so a failure is the largest number.

        That becomes a +inf which is no overflow. The engine stops at it, and calls the point again to explain it.
        """
        try:
            try:
                value = self._value(parameters)
            except Exception as error:
                self._refuse_chance(f"raised {error!r}", parameters, True)
                return self._failure
            if not value > STAND_IN:
                self._refuse_chance(f"returned {value}", parameters, last_worked)
        except BaseException as cause:
            budget.interrupt(cause)
            return self._failure
        if STAND_IN < value < self._failure:
            budget.working_points().setdefault(self.function, parameters)
        return value

    @property
    def _failure(self) -> float:
        return float(np.finfo(self.dtype).max)

    def _value(self, parameters: dict[str, Any]) -> float:
        if not budget.admit(self.function):
            return self._failure
        overflows, own = [], {name: value.copy() for name, value in parameters.items()}
        with np.errstate(all="ignore", divide="call", over="call", call=lambda *kind: overflows.append(kind)):
            value = float(np.asarray(self.function(own)).item())
        return self._failure if value == np.inf and not overflows else value

    def _refuse_chance(self, failure: str, parameters: dict[str, Any], may_have_died: bool) -> None:
        """A failure may count as L = 0, which is sound only if the point is its cause."""

        def works(parameters: dict[str, Any]) -> bool:
            with contextlib.suppress(Exception):
                return self._value(parameters) > STAND_IN
            return False

        known = budget.working_points().get(self.function)
        if works(parameters):
            symptom = "and not when it was called there again"
        elif may_have_died and known is not None and not works(known):
            symptom = "and now fails where it worked before"
        else:
            return
        raise ChanceFailure(
            f"A plain Python likelihood {failure} at a point, {symptom}. If what it calls can fail by chance, "
            "retry that inside it. A run with a checkpoint carries on from where it stopped."
        )

"""Likelihoods that JAX cannot trace."""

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
        results = [self._one({name: v[index] for name, v in values.items()}) for index in np.ndindex(batch)]
        return np.array(results, self.dtype).reshape(*batch, 1).view(np.uint16)

    def _one(self, parameters: dict[str, Any]) -> float:
        """No exception can leave compiled code, so a failure is the largest number.

        That becomes a +inf which is no overflow. The engine stops at it, and calls the point again to explain it.
        """
        failure, overflows = float(np.finfo(self.dtype).max), []
        if not budget.admit(self.function):
            return failure
        try:
            with np.errstate(all="ignore", divide="call", over="call", call=lambda *kind: overflows.append(kind)):
                value = float(np.asarray(self.function(parameters)).item())
        except Exception as error:
            budget.note_failure(error)
            return failure
        except BaseException as cause:
            budget.interrupt(cause)
            return failure
        return failure if value == np.inf and not overflows else value

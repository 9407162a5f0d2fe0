"""Likelihoods that JAX cannot trace."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def numpy_likelihood(function: Callable[[dict[str, Any]], float]) -> Callable[[dict[str, Any]], Any]:
    """Wrap a log-likelihood written in NumPy, SciPy or any other plain Python.

    `function` takes a dict of NumPy values for one point and returns log L. It has no gradient, so the engine moves
    without one.
    """

    @functools.wraps(function)
    def likelihood(parameters: dict[str, Any]) -> Any:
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
        return jax.lax.bitcast_convert_type(result, dtype)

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
        with np.errstate(all="ignore"):
            results = [self._one({name: v[index] for name, v in values.items()}) for index in np.ndindex(batch)]
        return np.array(results, self.dtype).reshape(*batch, 1).view(np.uint16)

    def _one(self, parameters: dict[str, Any]) -> float:
        try:
            return np.asarray(self.function(parameters), float).item()
        except Exception:
            # No exception can leave compiled code. The engine stops at +inf, and calls that point again to explain it.
            return np.inf

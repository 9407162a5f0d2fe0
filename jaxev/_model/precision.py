"""The arithmetic that the verbs run under."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core, source_info_util

from jaxev.errors import InputError, JaxevWarning


@contextlib.contextmanager
def arithmetic(precision: str = "float64") -> Iterator[None]:
    """Compute in this precision, with full-precision matrix products, whatever the caller's settings."""
    if precision not in ("float64", "float32"):
        raise InputError(f"precision must be 'float64' or 'float32', not {precision!r}.")
    with jax.enable_x64(precision == "float64"), jax.default_matmul_precision("highest"):
        yield


def warn_of_rounded_data(role: str, closed: core.ClosedJaxpr, known: set[bytes]) -> None:
    """Warn of each float32 array that a float64 trace uses, unless it is `known`, which it then becomes."""
    data = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True)) if jax.enable_x64.value else {}
    for equation in closed.jaxpr.eqns:
        for value in (data[atom] for atom in equation.invars if isinstance(atom, core.Var) and atom in data):
            if _is_rounded(value) and (array := np.asarray(value)).tobytes() not in known:
                known.add(array.tobytes())
                place = source_info_util.summarize(equation.source_info)
                warnings.warn(
                    f"The {role} uses an array that is already rounded to float32: it has the shape {array.shape}, "
                    f"begins {array.ravel()[:3]}, and is first used at {place}. Keep data in NumPy float64, or call "
                    'jax.config.update("jax_enable_x64", True) before creating it.',
                    JaxevWarning,
                    stacklevel=2,
                )


def _is_rounded(value: Any) -> bool:
    """Whether a float32 array holds anything but short binary fractions, which lose nothing."""
    if isinstance(value, jax.core.Tracer) or value.dtype != np.float32:
        return False
    return bool(np.any(np.array(value).reshape(-1).view(np.uint32) & 0xFF))

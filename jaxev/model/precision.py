"""The arithmetic that the verbs run under."""

import contextlib
from collections.abc import Iterator

import jax

from jaxev.errors import InputError


@contextlib.contextmanager
def arithmetic(precision: str = "float64") -> Iterator[None]:
    """Compute in this precision, with full-precision matrix products, whatever the caller's settings."""
    if precision not in ("float64", "float32"):
        raise InputError(f"precision must be 'float64' or 'float32', not {precision!r}.")
    with jax.enable_x64(precision == "float64"), jax.default_matmul_precision("highest"):
        yield

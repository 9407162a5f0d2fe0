"""The arithmetic that the verbs run under."""

import contextlib
from collections.abc import Iterator

import jax

from jaxev.errors import InputError

# Wider vectors run the sweep about a quarter faster on processors that have them; others ignore the wish.
COMPILER_OPTIONS = {"xla_cpu_prefer_vector_width": 512}


@contextlib.contextmanager
def arithmetic(precision: str = "float64") -> Iterator[None]:
    """Compute in this precision, with full-precision matrix products, whatever the caller's settings."""
    if precision not in ("float64", "float32"):
        raise InputError(f"precision must be 'float64' or 'float32', not {precision!r}.")
    with jax.enable_x64(precision == "float64"), jax.default_matmul_precision("highest"):
        yield

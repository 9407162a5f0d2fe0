"""The keyword arguments that the verbs share, for type checkers."""

import os
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

import jax

from jaxev._engine.kernels import Kernel


class RunOptions(TypedDict, total=False):
    """The fields of `Options` after `seed` and `target_error`."""

    checkpoint: str | os.PathLike[str] | None
    max_seconds: float | None
    max_evaluations: float | None
    reference: Literal["fitted", "prior"]
    betas: Sequence[float] | None
    precision: Literal["float64", "float32"]
    progress: Callable[[str, float], None] | None
    kernel: str | Kernel | None
    expensive: bool
    devices: Sequence[jax.Device]

"""What a user may ask of the engine."""

import os
import zlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from jaxev._checks import check_flag, check_path, check_positive, check_progress, check_seed, is_number, takes
from jaxev._engine.kernels import KERNELS, Kernel
from jaxev._tempering.state import RUNGS, Plan
from jaxev.errors import InputError

TEXTBOOK_RUNGS = 32
MAX_CHOSEN_RUNGS = 256


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `evidence`, `consistency` and `compare`; `evidence` documents them."""

    seed: int = 0
    target_error: float = 0.05
    checkpoint: str | os.PathLike[str] | None = None
    max_seconds: float | None = None
    max_evaluations: float | None = None
    reference: Literal["fitted", "prior"] = "fitted"
    betas: Sequence[float] | None = None
    precision: Literal["float64", "float32"] = "float64"
    progress: Callable[[str, float], None] | None = None
    kernel: str | Kernel | None = None
    expensive: bool = False
    devices: Sequence[Any] = ()

    def __post_init__(self) -> None:
        check_seed(self.seed)
        check_positive("target_error", self.target_error)
        check_flag("expensive", self.expensive)
        check_progress(self.progress)
        if self.checkpoint is not None:
            check_path("checkpoint", self.checkpoint)
        for name in ("max_seconds", "max_evaluations"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        for name, choices in {"reference": ("fitted", "prior"), "precision": ("float64", "float32")}.items():
            if not _is_among(getattr(self, name), choices):
                raise InputError(f"{name} must be {choices[0]!r} or {choices[1]!r}, not {getattr(self, name)!r}.")
        if self.betas is not None and not _is_ladder(self.betas):
            raise InputError(
                f"betas must be 3 to {MAX_CHOSEN_RUNGS} numbers that rise from 0 to 1, such as [0, 0.1, 1]."
            )
        if isinstance(self.kernel, Kernel):
            _check_kernel(self.kernel)
        elif self.kernel is not None and not _is_among(self.kernel, KERNELS):
            raise InputError(f"kernel must be a jaxev.Kernel or one of {', '.join(KERNELS)}, not {self.kernel!r}.")
        if self.expensive and (self.betas is not None or self.reference == "prior"):
            raise InputError("expensive=True chooses its own ladder. Leave out betas and reference, or expensive.")
        if not (isinstance(self.devices, list | tuple) and all(isinstance(d, jax.Device) for d in self.devices)):
            raise InputError(f"devices must be a list of JAX's devices, such as jax.devices(), not {self.devices!r}.")

    @staticmethod
    def of(**options: Any) -> Options:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(
                f"There is no option {min(unknown)!r}. The options are {', '.join(Options.__annotations__)}."
            )
        return Options(**options)

    @property
    def kernel_name(self) -> str | None:
        return "custom" if isinstance(self.kernel, Kernel) else self.kernel

    def plan(self, differentiable: bool) -> Plan:
        kernel = KERNELS[self.kernel] if isinstance(self.kernel, str) else self.kernel
        if kernel is not None and kernel.needs_gradient and not differentiable:
            raise InputError("The likelihood has no usable gradient. Choose the kernel 'random_walk' or 'slice'.")
        devices = tuple(dict.fromkeys(self.devices))
        return Plan(differentiable, self.reference == "prior", kernel, devices)

    def first_betas(self) -> np.ndarray:
        """The temperatures above zero. Unless the user chose them, only their number matters."""
        if self.betas is not None:
            return np.asarray(self.betas[1:], float)
        return np.ones(TEXTBOOK_RUNGS if self.reference == "prior" else 1 if self.expensive else RUNGS)

    def key(self, *labels: str) -> np.ndarray:
        """Raw bits that differ for each seed and each sequence of labels."""
        entropy = [int(self.seed), len(labels), *(zlib.crc32(label.encode()) for label in labels)]
        return np.random.SeedSequence(entropy).generate_state(2)


def _check_kernel(kernel: Kernel) -> None:
    check_flag("A kernel's needs_gradient", kernel.needs_gradient)
    if not (is_number(kernel.acceptance) and 0 < kernel.acceptance <= 1):
        raise InputError(f"A kernel's acceptance must be a rate between 0 and 1, not {kernel.acceptance!r}.")
    if not (takes(kernel.move, 5) and takes(kernel.effort, 1)):
        raise InputError(
            "A kernel needs the functions move(key, state, log_density, step_size, effort) and effort(step_size)."
        )


def _is_among(value: Any, choices: Collection[str]) -> bool:
    return isinstance(value, str) and value in choices


def _is_ladder(betas: Any) -> bool:
    try:
        betas = np.asarray(betas).astype(float, casting="same_kind")
    except TypeError, ValueError:
        return False
    rising = betas.ndim == 1 and 2 < len(betas) <= MAX_CHOSEN_RUNGS and np.all(betas[1:] > betas[:-1])
    return bool(rising and betas[0] == 0 and betas[-1] == 1)


def default_budget(target_error: float) -> float:
    """The evaluations that one evidence may take: far more than any but the hardest need."""
    return 5e7 * max(1, (0.01 / target_error) ** 2)

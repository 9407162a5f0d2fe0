"""What a user may ask of the engine."""

import math
import numbers
import os
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import numpy as np

from jaxev.errors import InputError
from jaxev.tempering.kernels import KERNELS, Kernel
from jaxev.tempering.state import RUNGS, Plan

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
        if not isinstance(self.seed, numbers.Integral) or not 0 <= int(self.seed) < 2**63:
            raise InputError(f"seed must be a whole number from 0 to 2**63 - 1, not {self.seed!r}.")
        check_positive("target_error", self.target_error)
        for name in ("max_seconds", "max_evaluations"):
            if getattr(self, name) is not None:
                check_positive(name, getattr(self, name))
        if self.reference not in ("fitted", "prior"):
            raise InputError(f"reference must be 'fitted' or 'prior', not {self.reference!r}.")
        if self.betas is not None:
            betas = np.asarray(self.betas, float)
            rising = betas.ndim == 1 and 2 < len(betas) <= MAX_CHOSEN_RUNGS and np.all(np.diff(betas) > 0)
            if not (rising and betas[0] == 0 and betas[-1] == 1):
                raise InputError(
                    f"betas must be 3 to {MAX_CHOSEN_RUNGS} numbers that rise from 0 to 1, such as [0, 0.1, 1]."
                )
        if not isinstance(self.kernel, Kernel | None) and self.kernel not in tuple(KERNELS):
            raise InputError(f"kernel must be a jaxev.Kernel or one of {', '.join(KERNELS)}, not {self.kernel!r}.")
        if self.expensive and (self.betas is not None or self.reference == "prior"):
            raise InputError("expensive=True chooses its own ladder. Leave out betas and reference, or expensive.")
        if not (isinstance(self.devices, list | tuple) and all(isinstance(d, jax.Device) for d in self.devices)):
            raise InputError(f"devices must be a list of JAX's devices, such as jax.devices(), not {self.devices!r}.")

    @staticmethod
    def of(**options: Any) -> "Options":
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


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise InputError(f"{name} must be a positive number, not {value!r}.")


def default_budget(target_error: float) -> float:
    """The evaluations that one evidence may take: far more than any but the hardest need."""
    return 5e7 * max(1, (0.01 / target_error) ** 2)

"""Checks of plain arguments. Each raises an `InputError` that names the argument."""

import inspect
import math
import numbers
import os
import sys
from typing import Any

import numpy as np

from jaxev.errors import InputError


def check_positive(name: str, value: Any) -> None:
    if not is_number(value) or not 0 < value < math.inf or (isinstance(value, int) and value > sys.float_info.max):
        raise InputError(f"{name} must be a positive number, and finite, not {value!r}.")


def check_seed(seed: Any) -> None:
    if not is_number(seed, numbers.Integral) or not 0 <= int(seed) < 2**63:
        raise InputError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}.")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}.")


def check_path(name: str, value: object) -> None:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise InputError(f"{name} must be a path, such as 'run.npz', not {value!r}.")


def check_progress(progress: object) -> None:
    if progress is not None and not takes(progress, 2):
        raise InputError(
            f"progress must be a function of a label and the share of the work done, such as print, not {progress!r}."
        )


def is_number(value: object, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def takes(function: Any, arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True

"""Whether a record from a file has the types that its class declares, and arrays that fit together."""

import functools
import types
import typing
from typing import Any

import numpy as np

_hints = functools.cache(typing.get_type_hints)


def check_record(record: Any) -> None:
    """A class says how its arrays must fit in a method `_shapes_fit`."""
    name = type(record).__name__
    for field, hint in _hints(record.__class__).items():
        if not _conforms(getattr(record, field), hint):
            raise ValueError(f"{name}.{field} has the wrong type")
    if hasattr(record, "_shapes_fit") and not record._shapes_fit():
        raise ValueError(f"an array of {name} has the wrong shape")


def _conforms(value: Any, hint: Any) -> bool:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, part) for part in parts)
    if origin is dict:
        return isinstance(value, dict) and all(all(map(_conforms, item, parts, strict=True)) for item in value.items())
    if origin is tuple:
        return isinstance(value, tuple) and (... not in parts or all(_conforms(item, parts[0]) for item in value))
    if hint is np.ndarray:
        return isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    if hint in (int, float):
        return isinstance(value, int | float)
    return hint is Any or isinstance(value, hint)

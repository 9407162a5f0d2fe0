"""A tree of records as JSON, which refers to its arrays by name."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxev._storage.soundness import check_record

_RECORDS: dict[str, type] = {}


def storable[Record](record: type[Record]) -> type[Record]:
    """Let files hold and build this dataclass or named tuple, which they know by its name alone.

    Its fields are the format: a new one needs a default, for older files.
    """
    _RECORDS[record.__name__] = record
    return record


def encode(value: object) -> tuple[Any, dict[str, np.ndarray]]:
    """The JSON, and the arrays that it names."""
    arrays: dict[int, tuple[str, np.ndarray]] = {}
    content = _encode(value, arrays)
    return content, dict(arrays.values())


def _encode(value: Any, arrays: dict[int, tuple[str, np.ndarray]]) -> Any:
    """Strict JSON. Arrays are numbered, since a user's name may be any text, and one that is shared is stored once."""
    match value:
        case _ if type(value) in _RECORDS.values():
            names = getattr(value, "_fields", None) or [field.name for field in dataclasses.fields(value)]
            return {"record": type(value).__name__, "fields": {n: _encode(getattr(value, n), arrays) for n in names}}
        case np.ndarray():
            return {"array": arrays.setdefault(id(value), (f"array{len(arrays)}", value))[0]}
        case np.generic():
            return _encode(value.item(), arrays)
        case dict():
            return {"items": _encode(list(value.items()), arrays)}
        case tuple() | list():
            return [_encode(item, arrays) for item in value]
        case float() if not math.isfinite(value):
            return {"float": str(value)}
    return value


def decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"record": name, "fields": dict(fields)}:
            record = _RECORDS[name](**{field: decode(item, arrays) for field, item in fields.items()})
            check_record(record)
            return record
        case {"array": name}:
            return arrays[name]
        case {"items": items}:
            return dict(decode(items, arrays))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(decode(item, arrays) for item in value)
    return value

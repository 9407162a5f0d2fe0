"""Results on disk. The header holds a result's tree of records, and refers to its arrays by name."""

import dataclasses
import math
from typing import Any

import numpy as np

from jaxev._checks import check_path
from jaxev._model.readout import SitePrior
from jaxev._results.benchmark import Benchmark, Entry, Trial
from jaxev._results.comparison import Comparison
from jaxev._results.consistency import Consistency, Roles
from jaxev._results.evidence import Diagnostics, Evidence, Replicates
from jaxev._results.laplace import Laplace
from jaxev._results.result import Result
from jaxev._storage import archive
from jaxev._storage.files import PathLike
from jaxev._storage.soundness import check_record
from jaxev._storage.standing import Standing, check_replaceable
from jaxev.errors import InputError

KIND = "result"

# The only classes that a file can build. Their fields are the format: a new one needs a default, for older files.
_RESULTS = Evidence, Consistency, Comparison, Laplace, Benchmark
_PARTS = Diagnostics, Replicates, Roles, SitePrior, Entry, Trial
_RECORDS = {record.__name__: record for record in (*_RESULTS, *_PARTS)}


def save(result: Result, path: PathLike) -> None:
    check_destination(path, Standing.of(result))
    arrays: dict[int, tuple[str, np.ndarray]] = {}
    content = _encode(result, arrays)
    archive.write(path, KIND, content, dict(arrays.values()))


def load(path: PathLike) -> Any:
    """The result that `save` wrote. No code in the file is run."""
    check_path("The file to load", path)
    header, arrays = archive.read(path)
    if header["kind"] != KIND:
        raise InputError(f"{path} is a checkpoint, not a result. Resume its run with checkpoint=, and save the result.")
    try:
        result = _decode(header["content"], arrays)
        result.report(), result.to_dict()  # which shows that it is a result, and that its parts belong together
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or comes from a newer jaxev: {error!r}. Restore the file, or upgrade jaxev."
        ) from error
    return result


def check_destination(path: PathLike, standing: Standing = Standing.RELIABLE) -> None:
    check_path("The file to save to", path)
    check_replaceable(path, "a result that this jaxev can read", _standing, standing)


def _standing(path: PathLike) -> Standing | None:
    try:
        return Standing.of(load(path))
    except InputError:
        return None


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


def _decode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    match value:
        case {"record": name, "fields": dict(fields)}:
            record = _RECORDS[name](**{field: _decode(item, arrays) for field, item in fields.items()})
            check_record(record)
            return record
        case {"array": name}:
            return arrays[name]
        case {"items": items}:
            return dict(_decode(items, arrays))
        case {"float": text}:
            return float(text)
        case list():
            return tuple(_decode(item, arrays) for item in value)
    return value

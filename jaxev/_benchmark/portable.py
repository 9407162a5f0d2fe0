"""Sending a model to another process, together with the modules that it was written among."""

import sys
from typing import Any

from jaxev._model.model import Model


class PortableFinder:
    """An entry of `sys.meta_path` that unpickling installs in the other process, before the model arrives."""


def portable(model: Model) -> Any:
    """What to pickle for a process of the model's own. It arrives as the model."""
    finder = next((entry for entry in sys.meta_path if isinstance(entry, PortableFinder)), None)
    return model if finder is None else _Parcel(finder, model)


class _Parcel:
    def __init__(self, finder: PortableFinder, model: Model) -> None:
        self.contents = finder, model

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpacked, self.contents


def _unpacked(_: Any, model: Model) -> Model:
    return model

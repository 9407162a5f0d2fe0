"""What all results have in common."""

import importlib
from types import ModuleType
from typing import Any

from jaxev._display.table import Report
from jaxev._storage.files import PathLike


class Tabular:
    """Shows as a table in a terminal, a notebook and a paper."""

    def report(self) -> Report:
        raise NotImplementedError

    def to_latex(self) -> str:
        """The table as a `tabular` that needs the package booktabs."""
        return self.report().to_latex()

    def __repr__(self) -> str:
        return str(self.report())

    def _repr_html_(self) -> str:
        return self.report().to_html()


class Result(Tabular):
    def to_dict(self) -> dict[str, Any]:
        """The figures as plain values, ready for JSON: None stands for one that is not finite."""
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write one .npz file for `jaxev.load`. It replaces an earlier result, unless that is more reliable."""
        from jaxev._storage import records as storage  # which imports every subclass

        storage.save(self, path)


def plots(module: str) -> ModuleType:
    """A module of `jaxev._display.plots`, whose libraries load only now."""
    return importlib.import_module(f"jaxev._display.plots.{module}")

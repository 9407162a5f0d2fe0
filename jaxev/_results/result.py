"""What all results have in common, their files included."""

import math
from typing import TYPE_CHECKING, Any

from jaxev._checks import check_path
from jaxev._display.table import Report
from jaxev._storage import archive, records
from jaxev._storage.files import PathLike
from jaxev._storage.standing import Standing, check_replaceable
from jaxev.errors import InputError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

KIND = "result"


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
    if TYPE_CHECKING:  # a property in some results, and a field in others

        @property
        def reliable(self) -> bool: ...

        def plot(self) -> Figure: ...

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain values, ready for JSON: None stands for one that is not finite."""
        raise NotImplementedError

    def save(self, path: PathLike) -> None:
        """Write one .npz file for `jaxev.load`. It replaces an earlier result, unless that is more reliable."""
        check_destination(path, standing_of(self))
        archive.write(path, KIND, *records.encode(self))

    def _log_zs(self) -> list[float]:
        """The evidences that the result rests on."""
        return [math.nan]


def standing_of(result: Result) -> Standing:
    if result.reliable:
        return Standing.RELIABLE
    return Standing.UNRELIABLE if all(map(math.isfinite, result._log_zs())) else Standing.NO_ESTIMATE


def load(path: PathLike) -> Any:
    """The result that `save` wrote. No code in the file is run."""
    check_path("The file to load", path)
    header, arrays = archive.read(path)
    if header["kind"] != KIND:
        raise InputError(f"{path} is a checkpoint, not a result. Resume its run with checkpoint=, and save the result.")
    try:
        result = records.decode(header["content"], arrays)
        result.report(), result.to_dict()  # which shows that it is a result, and that its parts belong together
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged, or comes from a newer jaxev: {error!r}. Restore the file, or upgrade jaxev."
        ) from error
    return result


def check_destination(path: PathLike, standing: Standing = Standing.RELIABLE) -> None:
    check_path("The file to save to", path)
    check_replaceable(path, "a result that this jaxev can read", _stored_standing, standing)


def _stored_standing(path: PathLike) -> Standing | None:
    try:
        return standing_of(load(path))
    except InputError:
        return None

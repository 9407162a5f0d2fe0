"""Figures on disk. Each notes the standing of the result that it shows."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from jaxev._storage.files import PathLike, replacing
from jaxev._storage.standing import Standing, check_replaceable
from jaxev.errors import InputError

FORMATS = ("pdf", "png", "svg")
CREATOR = "jaxev --plot"  # by which a figure is known again


def check_destination(path: PathLike, standing: Standing = Standing.RELIABLE) -> None:
    if _format(path) not in FORMATS:
        raise InputError(f"Cannot draw to {path}. Give it one of the endings .{', .'.join(FORMATS)}.")
    check_replaceable(path, "a figure from --plot", _standing, standing)


def save(figure: Figure, path: PathLike, standing: Standing = Standing.RELIABLE) -> None:
    check_destination(path, standing)
    # Journals refuse the default Type 3 fonts.
    with replacing(path) as file, matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=_format(path), dpi=200, metadata={"Creator": _creator(standing)})


def _creator(standing: Standing) -> str:
    return CREATOR if standing is Standing.RELIABLE else f"{CREATOR}, of {standing.words}"


def _standing(path: PathLike) -> Standing | None:
    contents = Path(path).read_bytes()
    return next((standing for standing in Standing if _creator(standing).encode() in contents), None)


def _format(path: PathLike) -> str:
    return Path(path).suffix.lower().removeprefix(".")

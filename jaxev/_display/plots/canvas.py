"""The style and the text of every figure."""

import io
from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from jaxev._display.table import NOT_RELIABLE

Labels = Mapping[str, str]

WIDTH = 7.0  # inches: the two columns of a journal's page
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00")  # Okabe and Ito's, for colour blindness
BLUE, ORANGE, ALARM, INK, GREY = COLOURS[0], COLOURS[1], "#C00000", "#222222", "#999999"
LONGEST_NAME = 36


def styled() -> Any:
    """A decorator for the functions that draw."""
    return matplotlib.rc_context(
        {
            "font.size": 9,
            "axes.titlesize": 9,
            "xtick.labelsize": 8,
            "ytick.labelsize": 8,
            "legend.fontsize": 8,
            "legend.frameon": False,
            "axes.formatter.useoffset": False,
            "axes.formatter.limits": (-4, 6),
            "text.usetex": False,
            "text.parse_math": True,
        }
    )


class Canvas(Figure):
    """A figure that shows itself in a notebook, which otherwise takes pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def new_figure(width: float, height: float, reliable: bool) -> Figure:
    figure = Canvas((width, height), dpi=130, layout="constrained")
    if not reliable:
        figure.suptitle(f"{NOT_RELIABLE}: see the result's warnings", color=ALARM, weight="bold")
    return figure


def shown(name: str, labels: Labels) -> str:
    """The user's label as it is, or else the name as plain text of a length that fits."""
    if name in labels:
        return labels[name]
    name = " ".join(name.split())
    if len(name) > LONGEST_NAME:
        name = f"{name[: LONGEST_NAME - 13]}…{name[-12:]}"
    return name.replace("$", r"\$")

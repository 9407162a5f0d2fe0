"""A result as a table with sentences below it."""

import html
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from jaxev._display import latex

NOT_RELIABLE = "NOT RELIABLE"


@dataclass(frozen=True)
class Report:
    """Every cell is plain text, so that no name of the user's is ever read as markup."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    sentences: Sequence[str]
    names: int = 1  # the columns of text, before the figures

    @property
    def least_width(self) -> int:
        """The characters that a line needs, if the first column, of names, may fold at 24."""
        widths = [max(map(len, cells)) + 2 for cells in zip(self.columns, *self.rows, strict=True)]
        return min(widths[0], 24) + sum(widths[1:])

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for index, column in enumerate(self.columns):
            table.add_column(
                Text(column), justify="left" if index < self.names else "right", overflow="fold", no_wrap=index > 0
            )
        for row in self.rows:
            table.add_row(*map(Text, row))
        yield Text(self.title, style="bold")
        yield ""
        yield table
        if self.sentences:
            yield ""
        yield from map(Text, self.sentences)

    def __str__(self) -> str:
        text = io.StringIO()
        Console(file=text, width=max(100, self.least_width), color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())

    def to_html(self) -> str:
        def row(tag: str, cells: Sequence[str]) -> str:
            return "<tr>" + "".join(f"<{tag}>{_inert(cell)}</{tag}>" for cell in cells) + "</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        table = f"<table><thead>{row('th', self.columns)}</thead><tbody>{body}</tbody></table>"
        sentences = "".join(f"<p>{_inert(sentence)}</p>" for sentence in self.sentences if sentence)
        # The classes keep a notebook's MathJax from reading dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_inert(self.title)}</b></p>{table}{sentences}</div>'

    def to_latex(self) -> str:
        """A figure that is not to be trusted keeps its caveat in print; the other sentences become comments."""
        caveats = [sentence for sentence in self.sentences if sentence.startswith(("*", "~", NOT_RELIABLE))]
        comments = [self.title, *(sentence for sentence in self.sentences if sentence and sentence not in caveats)]
        return latex.tabular(self.columns, self.rows, caveats, comments, self.names)


def _inert(text: str) -> str:
    return html.escape(text).replace("$", "<span>$</span>")


def verdict(warnings: Sequence[str]) -> list[str]:
    return [f"{NOT_RELIABLE}.", *warnings] if warnings else ["Every check passed."]


def number(value: float, digits: int = 2) -> str:
    return "-" if math.isnan(value) else f"{round(value, digits) + 0.0:.{digits}f}"


def with_error(value: float, error: float) -> str:
    """To two decimals, or as many more as show the error's first digit."""
    if not (math.isfinite(value) and math.isfinite(error)):
        return number(value)
    digits = min(max(2, -math.floor(math.log10(error))), 6) if error > 0 else 4
    return f"{number(value, digits)} ± {error:.{digits}f}"


def to_scale(value: float, scale: float) -> str:
    """To the second digit of `scale`, with an exponent where a row of zeros would be long."""
    if not (math.isfinite(value) and 0 < scale < math.inf):
        return "-" if math.isnan(value) else f"{value:.6g}"
    last = math.floor(math.log10(scale)) - 1
    first = math.floor(math.log10(max(abs(value), scale)))
    if -5 < first < 6:
        return number(value, max(-last, 0))
    return f"{number(value / 10.0**first, first - last)}e{first}"


def odds(log_odds: float) -> str:
    """As "12:1" or "1:3.4e+05", without overflow."""
    if not math.isfinite(log_odds):
        return "-"
    exponent, fraction = divmod(abs(log_odds) / math.log(10), 1)
    size = f"{float(f'{math.exp(abs(log_odds)):.2g}'):g}" if exponent < 4 else f"{10**fraction:.1f}e{exponent:.0f}"
    return f"{size}:1" if log_odds >= 0 else f"1:{size}"


def plain(value: Any) -> Any:
    """The value with tuples and arrays as lists, and None for numbers that JSON cannot hold."""
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

"""A result as a table with sentences below it."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Report:
    """Every cell is plain text, so that no name of the user's is ever read as markup."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    sentences: Sequence[str]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for index, column in enumerate(self.columns):
            table.add_column(Text(column), justify="right" if index else "left", overflow="fold", no_wrap=index > 0)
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
        Console(file=text, width=100, color_system=None, force_jupyter=False).print(self)
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


class Result:
    """What all results have in common."""

    def report(self) -> Report:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        """The figures as plain values, ready for JSON: None stands for one that is not finite."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.report())


def number(value: float, digits: int = 2) -> str:
    return "-" if math.isnan(value) else f"{round(value, digits) + 0.0:.{digits}f}"


def with_error(value: float, error: float) -> str:
    """To two decimals, or as many more as show the error's first digit."""
    if not (math.isfinite(value) and math.isfinite(error)):
        return number(value)
    digits = min(max(2, -math.floor(math.log10(error))), 6) if error > 0 else 4
    return f"{number(value, digits)} ± {error:.{digits}f}"


def odds(log_odds: float) -> str:
    """As "12:1" or "1:3.4e+05", without overflow."""
    if not math.isfinite(log_odds):
        return "-"
    exponent, fraction = divmod(abs(log_odds) / math.log(10), 1)
    size = f"{float(f'{math.exp(abs(log_odds)):.2g}'):g}" if exponent < 4 else f"{10**fraction:.1f}e{exponent:.0f}"
    return f"{size}:1" if log_odds >= 0 else f"1:{size}"


def plain(value: Any) -> Any:
    """The value with tuples as lists, and None for numbers that JSON cannot hold."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value

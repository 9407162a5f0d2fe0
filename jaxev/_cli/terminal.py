"""What the commands share: showing progress and errors, and delivering a result."""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from jaxev._extras import PLOTTING, require
from jaxev._storage.files import Claim
from jaxev.errors import InputError, JaxevWarning

if TYPE_CHECKING:
    from jaxev._results.result import Result

BAD_INPUT, UNRELIABLE, UNSAVED, INTERRUPTED = 2, 3, 4, 130
CACHE_BYTES = 2**29


@dataclass(frozen=True)
class Outlets:
    """Where a command's result goes."""

    as_json: bool
    output: Path | None
    plot: Path | None
    as_latex: bool = False
    _claims: dict[Path, Claim] = field(default_factory=dict)

    def check(self, *in_use: Path | None) -> None:
        """Refuse, before the run, whatever would fail after it, and note what the paths hold."""
        from jaxev._results.result import check_destination

        taken = {os.path.realpath(path) for path in in_use if path}
        for path in filter(None, (self.output, self.plot)):
            if os.path.realpath(path) in taken:
                raise InputError(f"{path} is named twice in this command. Give each file its own path.")
            taken.add(os.path.realpath(path))
        if self.output:
            check_destination(self.output)
        if self.plot:
            try:
                require(*PLOTTING)
            except ModuleNotFoundError as error:
                raise InputError(f"Cannot draw {self.plot}. {error}") from error
            from jaxev._storage import figures

            figures.check_destination(self.plot)
        self._claims.update({path: Claim(path) for path in (self.output, self.plot) if path})

    def deliver(self, result: Result) -> None:
        def draw(path: Claim) -> None:
            from jaxev._results.result import standing_of
            from jaxev._storage import figures

            figures.save(result.plot(), path, standing_of(result))

        writers = {self.output: result.save, self.plot: draw}
        try:
            with working():
                saved = [claim.attempt(writers[path]) for path, claim in self._claims.items()]
        finally:  # nothing that befalls a file may cost the figures too
            self._print(result)
        if not (result.reliable and all(saved)):
            raise typer.Exit(UNSAVED if result.reliable else UNRELIABLE)

    def _print(self, result: Result) -> None:
        if self.as_json:
            print(json.dumps(result.to_dict(), indent=2, allow_nan=False))
        elif self.as_latex:
            print(result.to_latex())
        elif sys.stdout.isatty() and Console().width >= result.report().least_width:
            Console().print(result.report())
        else:
            print(result)


@contextlib.contextmanager
def working(checkpoint: Path | None = None) -> Iterator[Callable[[str, float], None]]:
    """Set JAX up, keep stdout for the result, and turn bad input into one message. Yields a progress callback."""
    errors = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    bar = Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal)
    task = bar.add_task("working", total=1)
    try:
        with (
            warnings.catch_warnings(),
            contextlib.redirect_stdout(sys.stderr),
            bar if errors.is_terminal else contextlib.nullcontext(),
        ):
            warnings.filterwarnings("ignore", "This result is not reliable", JaxevWarning)  # the report says so
            warnings.filterwarnings("always", "Not saved", JaxevWarning)
            warnings.showwarning = lambda message, *_, **__: errors.print(f"Warning: {message}")
            _configure_jax()
            yield lambda label, done: bar.update(task, description=label, completed=done)
    except InputError as error:
        errors.print(f"Error: {error}")
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        errors.print("Stopped." + (f" Run the same command to resume from {checkpoint}." if checkpoint else ""))
        os._exit(INTERRUPTED)  # an orderly exit would wait for the block that is still running


def _configure_jax() -> None:
    """Compute in float64, and keep compiled code for the next command unless the user has arranged that."""
    import jax

    jax.config.update("jax_enable_x64", True)
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        jax.config.update("jax_compilation_cache_dir", str(platformdirs.user_cache_path("jaxev") / "compiled"))
        jax.config.update("jax_compilation_cache_max_size", CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)

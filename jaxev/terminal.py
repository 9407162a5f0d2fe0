"""What the commands share: reading a model's file, showing progress and errors, and delivering a result."""

import contextlib
import json
import os
import runpy
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import platformdirs
import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

import jaxev
from jaxev.errors import InputError, JaxevWarning
from jaxev.report.result import plots

BAD_INPUT, UNRELIABLE, INTERRUPTED = 2, 3, 130
CACHE_BYTES = 2**29


@dataclass(frozen=True)
class Outlets:
    """Where a command's result goes."""

    as_json: bool
    output: Path | None
    plot: Path | None
    as_latex: bool = False

    def check(self, *in_use: Path | None) -> None:
        """Refuse, before the run, whatever would fail after it."""
        from jaxev.report import storage

        taken = {os.path.realpath(path) for path in in_use if path}
        for path in filter(None, (self.output, self.plot)):
            if os.path.realpath(path) in taken:
                raise InputError(f"{path} is named twice in this command. Give each file its own path.")
            taken.add(os.path.realpath(path))
        if self.output:
            storage.check_destination(self.output)
        if self.plot:
            try:
                plots("canvas").check_destination(self.plot)
            except ModuleNotFoundError as error:
                raise InputError(f"Cannot draw {self.plot}. {error}") from error

    def deliver(self, result: Any) -> None:
        try:
            with working():
                if self.output:
                    result.save(self.output)
                if self.plot:
                    plots("canvas").save(result.plot(), self.plot)
        finally:  # a full disk must not cost the figures too
            self._print(result)
        if not result.reliable:
            raise typer.Exit(UNRELIABLE)

    def _print(self, result: Any) -> None:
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


def model_or_evidence(file: Path) -> Any:
    if file.suffix == ".py":
        return load_model(file)
    result = jaxev.load(file)
    if not isinstance(result, jaxev.Evidence):
        raise InputError(f"{file} holds a {type(result).__name__}. Give a result of `jaxev evidence`, or a .py file.")
    return result


def load_model(file: Path) -> Any:
    return run_model_file(file)["model"]


def run_model_file(file: Path) -> dict[str, Any]:
    """The names that a file defines, `model` among them. It runs as a script would, and can import its neighbours."""
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give the path of a Python file that defines `model`.")
    if file.suffix in (".npz", ".csv", ".json", ".ipynb"):
        cure = "`jaxev show` prints a saved result." if file.suffix == ".npz" else "Read it from a .py file."
        raise InputError(f"{file} is not a Python script that defines `model`. {cure}")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        names = runpy.run_path(str(file), run_name="jaxev_model")
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{file}{f', line {lines[-1]}' if lines else ''}: {kind}{error}") from error
    if not isinstance(names.get("model"), jaxev.Model):
        raise InputError(f"{file} must define `model` at its top level: model = jaxev.Model(prior, likelihood).")
    return names

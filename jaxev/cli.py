"""The command line. JAX is imported only once a command runs, so that --help answers at once."""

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
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

import jaxev
from jaxev.errors import InputError, JaxevWarning
from jaxev.report.result import plots

BAD_INPUT, UNRELIABLE, INTERRUPTED = 2, 3, 130

app = typer.Typer(
    help="Bayesian evidence in JAX: do my datasets agree, and which model do they prefer?",
    epilog="Exit status: 0 for a reliable result, 2 for bad input, 3 for an unreliable result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

File = Annotated[Path, typer.Argument(help="A Python file that defines `model`, a jaxev.Model.", metavar="FILE.py")]
Json = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]
Seed = Annotated[int, typer.Option(help="The same seed gives the same result.")]
TargetError = Annotated[float, typer.Option(help="Run until the standard error is below this.")]
Checkpoint = Annotated[Path | None, typer.Option(help="Save the run here as it goes, and resume it from here.")]
MaxSeconds = Annotated[float | None, typer.Option(help="Stop after this long, with an unreliable result.")]
MaxEvaluations = Annotated[float | None, typer.Option(help="Stop after this many calls of the likelihood.")]
Output = Annotated[Path | None, typer.Option(help="Save the result here, for `jaxev show`.", metavar="FILE.npz")]
Plot = Annotated[Path | None, typer.Option(help="Draw the result to this .pdf, .png or .svg file.", metavar="FILE")]


@dataclass(frozen=True)
class _Outlets:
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
            with _command():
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
        elif sys.stdout.isatty():
            Console().print(result.report())
        else:
            print(result)


@app.command()
def demo(
    as_json: Json = False, output: Output = None, plot: Plot = None, seed: Seed = 0, target_error: TargetError = 0.05
) -> None:
    """Ask whether DESI, Planck and SH0ES agree."""
    outlets = _Outlets(as_json, output, plot)
    with _command() as progress:
        outlets.check()
        model = jaxev.cosmology.hubble_tension()
        result = jaxev.consistency(model, seed, target_error, progress=progress)
    outlets.deliver(result)


def _model_command(verb: str, summary: str) -> None:
    @app.command(verb, help=summary)
    def command(
        file: File,
        as_json: Json = False,
        output: Output = None,
        plot: Plot = None,
        seed: Seed = 0,
        target_error: TargetError = 0.05,
        checkpoint: Checkpoint = None,
        max_seconds: MaxSeconds = None,
        max_evaluations: MaxEvaluations = None,
    ) -> None:
        limits = {"checkpoint": checkpoint, "max_seconds": max_seconds, "max_evaluations": max_evaluations}
        outlets = _Outlets(as_json, output, plot)
        with _command(checkpoint) as progress:
            outlets.check(checkpoint)
            result = getattr(jaxev, verb)(_load(file), seed, target_error, progress=progress, **limits)
        outlets.deliver(result)


_model_command("evidence", "Compute the evidence log Z of a model.")
_model_command("consistency", "Ask whether a model's datasets agree.")


@app.command()
def compare(
    files: Annotated[
        list[Path],
        typer.Argument(
            help="Two or more files: Python that defines `model`, or a saved evidence.", metavar="A.py B.npz ..."
        ),
    ],
    prior: Annotated[
        list[float] | None, typer.Option(help="A prior probability; give one for each file, in order.")
    ] = None,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
    seed: Seed = 0,
    target_error: TargetError = 0.05,
    checkpoint: Annotated[Path | None, typer.Option(help="A folder to save the runs in, and resume them from.")] = None,
    max_seconds: MaxSeconds = None,
    max_evaluations: MaxEvaluations = None,
) -> None:
    """Ask which model the data prefer."""
    limits = {"checkpoint": checkpoint, "max_seconds": max_seconds, "max_evaluations": max_evaluations}
    outlets = _Outlets(as_json, output, plot)
    with _command(checkpoint) as progress:
        outlets.check(checkpoint, *files)
        stems = [file.stem for file in files]
        names = stems if len(set(stems)) == len(files) else [str(file) for file in files]
        if len(set(names)) < max(len(files), 2) or len(prior or files) != len(files):
            raise InputError("Give two or more different files, and either no --prior or one for each.")
        models = {name: _model_or_evidence(file) for name, file in zip(names, files, strict=True)}
        priors = dict(zip(names, prior, strict=True)) if prior else None
        result = jaxev.compare(models, priors, seed, target_error, progress=progress, **limits)
    outlets.deliver(result)


@app.command()
def show(
    file: Annotated[Path, typer.Argument(help="A result saved by --output, or by `result.save`.", metavar="FILE.npz")],
    as_json: Json = False,
    as_latex: Annotated[bool, typer.Option("--latex", help="Print the table as LaTeX.")] = False,
    plot: Plot = None,
) -> None:
    """Print or draw a saved result."""
    outlets = _Outlets(as_json, None, plot, as_latex)
    with _command():
        if as_json and as_latex:
            raise InputError("Choose one of --json and --latex.")
        outlets.check(file)
        result = jaxev.load(file)
    outlets.deliver(result)


@contextlib.contextmanager
def _command(checkpoint: Path | None = None) -> Iterator[Callable[[str, float], None]]:
    """Enable float64, keep stdout for the result, and turn bad input into one message. Yields a progress callback."""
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
            import jax

            jax.config.update("jax_enable_x64", True)
            yield lambda label, done: bar.update(task, description=label, completed=done)
    except InputError as error:
        errors.print(f"Error: {error}")
        raise typer.Exit(BAD_INPUT) from None
    except KeyboardInterrupt:
        errors.print("Stopped." + (f" Run the same command to resume from {checkpoint}." if checkpoint else ""))
        os._exit(INTERRUPTED)  # an orderly exit would wait for the block that is still running


def _model_or_evidence(file: Path) -> Any:
    if file.suffix == ".py":
        return _load(file)
    result = jaxev.load(file)
    if not isinstance(result, jaxev.Evidence):
        raise InputError(f"{file} holds a {type(result).__name__}. Give a result of `jaxev evidence`, or a .py file.")
    return result


def _load(file: Path) -> Any:
    """The model that a file defines. The file runs as a script would, able to import its neighbours."""
    if not file.is_file():
        raise InputError(f"There is no file {file}. Give the path of a Python file that defines `model`.")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        names = runpy.run_path(str(file), run_name="jaxev_model")
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
        raise InputError(f"{file}{f', line {lines[-1]}' if lines else ''}: {kind}{error}") from error
    if not isinstance(names.get("model"), jaxev.Model):
        raise InputError(f"{file} must define `model` at its top level: model = jaxev.Model(prior, likelihood).")
    return names["model"]

"""The command line. JAX is imported only once a command runs, so that --help answers at once."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

import typer

import jaxev
from jaxev._cli.terminal import Outlets, working
from jaxev.errors import InputError

app = typer.Typer(
    help="Bayesian evidence in JAX: do my datasets agree, and which model do they prefer?",
    epilog="Exit status: 0 for a reliable result, 2 for bad input, 3 for an unreliable result, 4 for a reliable one "
    "that was printed but not saved.",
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
Kernel = Annotated[str | None, typer.Option(help="The local move: hmc, nuts, mala, random_walk or slice.")]
Expensive = Annotated[bool, typer.Option("--expensive", help="Save calls by looking less hard for other modes.")]
Shard = Annotated[bool, typer.Option("--shard", help="Spread the ladders over all of JAX's devices.")]
Output = Annotated[Path | None, typer.Option(help="Save the result here, for `jaxev show`.", metavar="FILE.npz")]
Plot = Annotated[Path | None, typer.Option(help="Draw the result to this .pdf, .png or .svg file.", metavar="FILE")]


@app.command()
def demo(
    as_json: Json = False, output: Output = None, plot: Plot = None, seed: Seed = 0, target_error: TargetError = 0.05
) -> None:
    """Ask whether DESI, Planck and SH0ES agree."""
    outlets = Outlets(as_json, output, plot)
    with working() as progress:
        outlets.check()
        model = jaxev.cosmology.hubble_tension()
        result = jaxev.consistency(model, seed, target_error, progress=progress)
    outlets.deliver(result)


def _options(
    checkpoint: Path | None,
    seconds: float | None,
    evaluations: float | None,
    kernel: str | None,
    expensive: bool,
    shard: bool,
) -> dict[str, Any]:
    import jax

    # A model's file may change the working directory.
    limits = {
        "checkpoint": checkpoint and checkpoint.absolute(),
        "max_seconds": seconds,
        "max_evaluations": evaluations,
    }
    return limits | {"kernel": kernel, "expensive": expensive, "devices": jax.devices() if shard else ()}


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
        kernel: Kernel = None,
        expensive: Expensive = False,
        shard: Shard = False,
    ) -> None:
        outlets = Outlets(as_json, output, plot)
        with working(checkpoint) as progress:
            from jaxev._cli.script import Script

            outlets.check(checkpoint)
            options = _options(checkpoint, max_seconds, max_evaluations, kernel, expensive, shard)
            compute, script = getattr(jaxev, verb), Script(file)
            model = script.run()["model"]
            with script.active():
                result = compute(model, seed, target_error, progress=progress, **options)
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
    same_data: Annotated[
        bool, typer.Option("--same-data", help="Vouch that the data are the same, although their names differ.")
    ] = False,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
    seed: Seed = 0,
    target_error: TargetError = 0.05,
    checkpoint: Annotated[Path | None, typer.Option(help="A folder to save the runs in, and resume them from.")] = None,
    max_seconds: MaxSeconds = None,
    max_evaluations: MaxEvaluations = None,
    kernel: Kernel = None,
    expensive: Expensive = False,
    shard: Shard = False,
) -> None:
    """Ask which model the data prefer."""
    outlets = Outlets(as_json, output, plot)
    with working(checkpoint) as progress:
        from jaxev._cli.script import Script
        from jaxev._tempering.options import Options
        from jaxev._verbs.compare import comparison

        outlets.check(checkpoint, *files)
        stems = [file.stem for file in files]
        names = stems if len(set(stems)) == len(files) else [str(file) for file in files]
        if len(set(names)) < max(len(files), 2) or len(prior or files) != len(files):
            raise InputError("Give two or more different files, and either no --prior or one for each.")
        named = dict(zip(names, files, strict=True))
        scripts = {name: Script(file) for name, file in named.items() if file.suffix == ".py"}
        models = {name: scripts[name].run()["model"] if name in scripts else _evidence(named[name]) for name in names}
        priors = dict(zip(names, prior, strict=True)) if prior else None
        options = _options(checkpoint, max_seconds, max_evaluations, kernel, expensive, shard)
        chosen = Options(seed, target_error, progress=progress, **options)
        result = comparison(models, priors, same_data, chosen, lambda name: scripts[name].active())
    outlets.deliver(result)


def _evidence(file: Path) -> jaxev.Evidence:
    result = jaxev.load(file)
    if not isinstance(result, jaxev.Evidence):
        raise InputError(f"{file} holds a {type(result).__name__}. Give a result of `jaxev evidence`, or a .py file.")
    return result


@app.command()
def benchmark(
    file: Annotated[
        Path | None,
        typer.Argument(help="Python that defines `model`, and perhaps `truth` and `samplers`.", metavar="[FILE.py]"),
    ] = None,
    problem: Annotated[list[str] | None, typer.Option(help="A built-in problem, such as gauss10; repeat it.")] = None,
    sampler: Annotated[
        list[str] | None,
        typer.Option(help="jaxev, jaxev-nuts, smc, nested_slice, dynesty, nautilus, jaxns and others; repeat it."),
    ] = None,
    effort: Annotated[list[float] | None, typer.Option(help="A multiple of the usual work; repeat it.")] = None,
    seeds: Annotated[int, typer.Option(help="The runs of each sampler at each effort.")] = 5,
    target_error: Annotated[float, typer.Option(help="The RMS error to race to.")] = 0.02,
    timeout: Annotated[float, typer.Option(help="The seconds that one run may take.")] = 600,
    count: Annotated[bool, typer.Option(help="Spend one seed on counting the likelihood's calls.")] = True,
    checkpoint: Checkpoint = None,
    as_json: Json = False,
    output: Output = None,
    plot: Plot = None,
) -> None:
    """Race samplers against each other, on your model or on problems with known answers."""
    outlets = Outlets(as_json, output, plot)
    with working(checkpoint) as progress:
        from jaxev._benchmark import race
        from jaxev._benchmark.samplers import SAMPLERS
        from jaxev._cli.script import Script

        outlets.check(checkpoint)
        script = Script(file) if file else None
        names = script.run() if script else {}
        problems = {name: name for name in problem or (() if file else race.DEFAULT_PROBLEMS)}
        problems = ({file.stem: names["model"]} if file else {}) | problems
        own = names.get("samplers", {})
        if not isinstance(own, dict):
            raise InputError(f"`samplers` in {file} must be a dict from names to functions.")
        if unknown := set(sampler or ()) - {*SAMPLERS, *own}:
            raise InputError(f"There is no sampler {min(unknown)!r}. Choose from {', '.join([*own, *SAMPLERS])}.")
        samplers = {name: own.get(name, name) for name in sampler or [*race.DEFAULT_SAMPLERS, *own]}
        options: Any = {
            "seeds": seeds,
            "efforts": effort or [1],
            "timeout": timeout,
            "count": count,
            "checkpoint": checkpoint and checkpoint.absolute(),
            "progress": progress,
        }
        with script.active() if script else contextlib.nullcontext():
            result = race.benchmark(problems, samplers, truth=names.get("truth"), target_error=target_error, **options)
    outlets.deliver(result)


@app.command()
def show(
    file: Annotated[Path, typer.Argument(help="A result saved by --output, or by `result.save`.", metavar="FILE.npz")],
    as_json: Json = False,
    as_latex: Annotated[bool, typer.Option("--latex", help="Print the table as LaTeX.")] = False,
    plot: Plot = None,
) -> None:
    """Print or draw a saved result."""
    outlets = Outlets(as_json, None, plot, as_latex)
    with working():
        if as_json and as_latex:
            raise InputError("Choose one of --json and --latex.")
        outlets.check(file)
        result = jaxev.load(file)
    outlets.deliver(result)

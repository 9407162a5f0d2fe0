"""The verb `benchmark`."""

import dataclasses
import itertools
import math
import numbers
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxev._benchmark.portable import portable
from jaxev._benchmark.problems import SPEED_PROBLEMS, Problem
from jaxev._benchmark.samplers import Choice, Ladder, chosen_samplers
from jaxev._benchmark.worker import worker
from jaxev._checks import check_flag, check_path, check_positive, check_progress
from jaxev._model.model import Model
from jaxev._model.precision import arithmetic
from jaxev._model.traced import TracedModel
from jaxev._results.benchmark import Benchmark, Entry
from jaxev._results.result import check_destination, load
from jaxev._storage.archive import versions
from jaxev._storage.files import LEFT, Claim
from jaxev._verbs.evidence import evidence
from jaxev.errors import CheckpointError, InputError

DEFAULT_PROBLEMS = ("gauss10", "banana8", "mixture10")
DEFAULT_SAMPLERS = ("jaxev", "smc", "nested_slice")
COUNTED_SEED = 2  # after a cold and a warm run


def benchmark(
    problems: Model | str | Sequence[str] | Mapping[str, Model | str] = DEFAULT_PROBLEMS,
    samplers: Sequence[Choice] | Mapping[str, Choice] = DEFAULT_SAMPLERS,
    *,
    truth: float | Mapping[str, float] | None = None,
    seeds: int = 5,
    enough_seconds: float = 3600.0,
    efforts: Sequence[float] = (1.0,),
    target_error: float = 0.02,
    timeout: float = 600.0,
    count: bool = True,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: Callable[[str, float], None] | None = None,
) -> Benchmark:
    """Run samplers side by side, each in a fresh process, in float64.

    Parameters
    ----------
    problems
        A model, names of built-in problems, or a dict that names several of either.
    samplers
        Names of built-in samplers, and functions `sampler(flat, seed, effort)` that return log Z and its error. In a
        dict, which names them, a value may also be a dict of options for `evidence`.
    truth
        The true log Z of a model, or a dict of them. Without it there is scatter and disagreement, and no bias.
    seeds
        The runs of each sampler at each effort. The first starts cold.
    enough_seconds
        A slow sampler gets fewer seeds: it stops once its warm runs have taken this long, if it has made three runs.
    efforts
        Multiples of each sampler's usual work. A sampler should aim at a variance that is inversely proportional.
    target_error
        The RMS error that times are quoted to, and jaxev's target at an effort of 1.
    timeout
        The seconds that one run may take. A sampler that overruns, or fails, is not run again at that effort.
    count
        Count the likelihood's calls in the third seed's run, which is then not timed.
    checkpoint
        A file that the result is saved to after every run. Runs that it holds are not made again.
    progress
        A function to call with the run at hand and the share of the work done.
    """
    check_flag("count", count)
    check_progress(progress)
    if checkpoint is not None:
        check_path("checkpoint", checkpoint)
    if not isinstance(seeds, numbers.Integral) or seeds < 2 + count:
        raise InputError(
            f"seeds must be a whole number of at least 3, or 2 with count=False (--no-count), not {seeds!r}."
        )
    efforts = _listed(efforts)
    amounts = {"target_error": target_error, "timeout": timeout, "enough_seconds": enough_seconds}
    for name, value in [*amounts.items(), *(("effort", effort) for effort in efforts or [0])]:
        check_positive(name, value)
    runners, chosen = chosen_samplers(_checked_samplers(samplers)), _chosen_problems(problems, truth)
    with arithmetic():
        digests = {name: TracedModel(problem.model).digest() for name, problem in chosen.items()}
    result = Benchmark((), {name: p.truth for name, p in chosen.items()}, digests, float(target_error), machine())
    claim = None if checkpoint is None else Claim(checkpoint)
    if claim is not None:
        result = _resumed(result, claim)
    log_masses = {name: _log_prior_mass(problem.model, target_error) for name, problem in chosen.items()}

    def unfinished(entry: Entry) -> bool:
        spent = np.nansum([trial.seconds for trial in entry.trials if not trial.cold])
        enough = spent > enough_seconds and len(entry.trials) > COUNTED_SEED
        return len(entry.trials) < seeds and not entry.failure and not enough

    rows = list(itertools.product(chosen, runners, dict.fromkeys(map(float, efforts))))
    for index, (problem, sampler, effort) in enumerate(rows):
        entry = result.find(problem, sampler, effort) or Entry(problem, sampler, effort, ())
        # A failure may have been mended since; but a run that overran would overrun again.
        if entry.failure and not entry.trials[-1].seconds >= timeout:
            entry = dataclasses.replace(entry, trials=entry.trials[:-1])
        if not unfinished(entry):
            continue
        offset = 0 if isinstance(runners[sampler], Ladder) else log_masses[problem]
        with worker(portable(chosen[problem].model), runners[sampler], effort, target_error, timeout) as run:
            while unfinished(entry):
                seed = len(entry.trials)
                if progress is not None:
                    progress(f"{sampler} on {problem}", (index + seed / seeds) / len(rows))
                trial = run(seed, count and seed == COUNTED_SEED)
                entry = dataclasses.replace(entry, trials=(*entry.trials, trial._replace(log_z=trial.log_z - offset)))
                result = result.with_entry(entry)
                if claim is not None:
                    claim.attempt(result.save)
    return result


def machine() -> dict[str, Any]:
    """What a timing depends on."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = {"device": jax.devices()[0].device_kind, "architecture": platform.machine(), "cores": cores}
    return hardware | {"python": platform.python_version()} | versions()


def _listed(values: Any) -> list[Any]:
    """One value may stand for a list of one."""
    several = isinstance(values, Iterable) and not isinstance(values, str) and getattr(values, "shape", None) != ()
    return list(values) if several else [values]


def _checked_samplers(samplers: Any) -> Any:
    named = isinstance(samplers, Mapping)
    samplers = samplers if named else _listed(samplers)
    if named:
        _check_names("samplers", samplers)
    for choice in samplers.values() if named else samplers:
        if not (callable(choice) or isinstance(choice, str | Mapping)):
            raise InputError(
                f"A sampler must be a name such as 'smc', a function or a dict of options, not {choice!r}."
            )
    return samplers


def _check_names(kind: str, named: Mapping[Any, Any]) -> None:
    for name in named:
        if not isinstance(name, str):
            raise InputError(f"Names of {kind} must be strings, not {name!r}.")


def _chosen_problems(problems: Any, truth: float | Mapping[str, float] | None) -> dict[str, Problem]:
    if not isinstance(problems, Mapping):
        problems = problems if isinstance(problems, list | tuple) else [problems]
        if sum(not isinstance(problem, str) for problem in problems) > 1:
            raise InputError("Several models need names. Pass a dict, such as {'first': model, 'second': other}.")
        problems = {problem if isinstance(problem, str) else "model": problem for problem in problems}
    _check_names("problems", problems)
    own = [name for name, problem in problems.items() if not isinstance(problem, str)]
    truths = truth if isinstance(truth, Mapping) else {} if truth is None else {own[0] if len(own) == 1 else "": truth}
    if not all(name in own and _is_finite_number(z) for name, z in truths.items()):
        raise InputError("truth must be the finite log Z of your one model, or a dict from your models' names to them.")
    unknown = [problem for problem in problems.values() if isinstance(problem, str) and problem not in SPEED_PROBLEMS]
    if unknown or not problems:
        cause = f"There is no built-in problem {unknown[0]!r}." if unknown else "There is nothing to run."
        raise InputError(f"{cause} Give a model, or choose from {', '.join(SPEED_PROBLEMS)}.")
    return {
        name: Problem(problem, float(truths.get(name, math.nan))) if name in own else SPEED_PROBLEMS[problem]()
        for name, problem in problems.items()
    }


def _is_finite_number(value: Any) -> bool:
    return jnp.isscalar(value) and np.asarray(value).dtype.kind in "fi" and math.isfinite(value)


def _log_prior_mass(model: Model, target_error: float) -> float:
    """What a constraint leaves of the prior. To a rival the rest is a zero likelihood, which lowers its Z."""
    if model.constraint is None:
        return 0.0
    allowed = Model(model.prior, lambda parameters: model.log_likelihood(parameters, ()))
    return evidence(allowed, target_error=target_error / 5).log_z


def _conditions(result: Benchmark) -> dict[str, Any]:
    return {"target_error": result.target_error} | result.machine


def _resumed(blank: Benchmark, path: Claim) -> Benchmark:
    """The stored runs, if they can stand in one table with those to come."""
    check_destination(path)
    if not os.path.exists(path):
        return blank
    stored = load(path)
    if not isinstance(stored, Benchmark):
        reason = "holds another kind of result"
    elif differences := _conditions(stored).items() - _conditions(blank).items():
        reason = (
            f"was made with {', '.join(f'{name} = {value}' for name, value in sorted(differences))}, unlike this run"
        )
    elif changed := [name for name, digest in blank.digests.items() if stored.digests.get(name, digest) != digest]:
        reason = f"was made with another model or other data for {changed[0]!r}"
    else:
        return dataclasses.replace(stored, truths=stored.truths | blank.truths, digests=stored.digests | blank.digests)
    raise CheckpointError(f"The checkpoint {path} {reason}. {LEFT}")

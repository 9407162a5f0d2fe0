"""The verb `evidence`, and the evidences of several subsets of a model's datasets."""

import dataclasses
import warnings
from collections.abc import Sequence
from typing import Unpack

from jaxev._budget import Budget
from jaxev._model.model import Model, Subset
from jaxev._model.precision import arithmetic
from jaxev._model.traced import TracedModel
from jaxev._results.evidence import Evidence
from jaxev._tempering.options import Options
from jaxev._verbs.build_evidence import EvidenceBuilder, renormalised
from jaxev._verbs.options import RunOptions
from jaxev._verbs.scheduler import Tolerances, schedule
from jaxev.errors import InputError, JaxevWarning

EFFECTIVE_SAMPLES = 500


def evidence(model: Model, seed: int = 0, target_error: float = 0.05, **options: Unpack[RunOptions]) -> Evidence:
    """The evidence log Z of a model given all its datasets, with its error and posterior samples.

    Parameters
    ----------
    seed
        The same seed gives the same result on the same machine.
    target_error
        The run goes on until the standard error of log Z is below this and every check has passed.
    checkpoint
        A file that the run is saved to as it goes, and resumed from if it exists.
    max_seconds, max_evaluations
        Budgets. A run that spends one ends with `reliable` false.
    kernel
        The local move: "hmc", "nuts", "mala", "random_walk", "slice" or a `Kernel`. By default it is HMC, or the random
        walk where there is no gradient.
    expensive
        Save calls of the likelihood by looking far less hard for other modes, unless there is a sign of one.
    devices
        JAX devices to shard the ladders over, such as `jax.devices()`.
    reference
        "fitted", or "prior" for the textbook ladder, which is far slower.
    betas
        Temperatures from 0 to 1 to use in place of the adaptive ladder.
    precision
        "float64", or "float32", which is refused where rounding would exceed the target.
    progress
        A function to call now and then with the datasets being worked on and the share of the work done.
    """
    chosen = Options.of(seed=seed, target_error=target_error, **options)
    budget = Budget.of(chosen.max_seconds, chosen.max_evaluations)
    with arithmetic(chosen.precision):
        result = joint_evidence(TracedModel(model), chosen, budget)
    warn_if_unreliable(result.warnings)
    return result


def joint_evidence(traced: TracedModel, options: Options, budget: Budget) -> Evidence:
    datasets = traced.model.datasets
    error = options.target_error / (1 if traced.model.constraint is None else 2**0.5)
    found = evidences(traced, {datasets: (error, EFFECTIVE_SAMPLES)}, error, options, budget)
    return dataclasses.replace(found[datasets], evaluations=sum(z.evaluations for z in found.values()))


def evidences(
    traced: TracedModel, tolerances: Tolerances, mass_error: float, options: Options, budget: Budget
) -> dict[Subset, Evidence]:
    """Each subset's evidence. The prior mass that a constraint leaves is one more, that of no dataset."""
    budget.calls_python = traced.calls_python
    builder = EvidenceBuilder(traced, options, budget, for_tension=len(tolerances) > 1)
    constrained = traced.model.constraint is not None
    everything = {(): (mass_error, 0.0), **tolerances} if constrained else tolerances
    runners = schedule(traced, everything, options, budget)
    found = {subset: builder.build(subset, runners.get(subset)) for subset in everything}
    mass = found.get(())
    if mass is not None and mass.diagnostics is None and mass.log_z < 0:
        raise InputError("The constraint is false for every value of the free parameters. Correct it, or drop it.")
    return {subset: renormalised(z, mass) if subset else z for subset, z in found.items()}


def warn_if_unreliable(reasons: Sequence[str]) -> None:
    if reasons:
        warnings.warn("This result is not reliable. " + " ".join(reasons), JaxevWarning, stacklevel=3)

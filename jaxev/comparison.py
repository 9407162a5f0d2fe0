"""The verb `compare`: which model do the data prefer?"""

import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jaxev import campaign
from jaxev.approximation import approximate
from jaxev.errors import InputError
from jaxev.evidences import joint_evidence, warn_if_unreliable
from jaxev.model import terms
from jaxev.model.model import Model
from jaxev.model.precision import arithmetic
from jaxev.model.traced import TracedModel
from jaxev.report.comparison import Comparison
from jaxev.report.evidence import Evidence
from jaxev.tempering.options import Options, check_positive


def compare(
    models: Mapping[str, Model | Evidence],
    prior_probabilities: Mapping[str, float] | None = None,
    seed: int = 0,
    target_error: float = 0.05,
    **options: Any,
) -> Comparison:
    """Bayes factors, odds and posterior probabilities of models of the same data.

    Parameters
    ----------
    models
        By name: a `Model`, or its finished `Evidence`, which is used as it is and has no Gaussian figure.
    prior_probabilities
        By name; they need not sum to one. The default is equal.
    target_error
        For every log Bayes factor between two `Model`s.
    options
        Those of `evidence`. A budget covers all the models together, and `checkpoint` names a folder, which gets one
        file for each.
    """
    chosen = Options.of(seed=seed, target_error=target_error, **options)
    deadline = campaign.deadline_of(chosen)
    priors = _checked_priors(models, prior_probabilities)
    found = {name: entry for name, entry in models.items() if isinstance(entry, Evidence)}
    gaussians, spent = {}, 0
    with arithmetic(chosen.precision):
        waiting = {name: TracedModel(entry) for name, entry in models.items() if not isinstance(entry, Evidence)}
        for index, (name, traced) in enumerate(waiting.items()):
            sharers, now = len(waiting) - index, time.monotonic()
            own = _options_for(name, chosen, spent, sharers, lambda done, index=index: (index + done) / len(waiting))  # type: ignore[misc]
            found[name] = joint_evidence(traced, own, now + (deadline - now) / sharers)
            gaussians[name] = approximate(traced, traced.model.datasets, seed)
            spent += found[name].evaluations
    result = Comparison({name: found[name] for name in models}, gaussians, priors)
    warn_if_unreliable(result.warnings)
    return result


def _checked_priors(models: Any, priors: Mapping[str, float] | None) -> dict[str, float]:
    if not isinstance(models, Mapping) or len(models) < 2 or not all(isinstance(name, str) for name in models):
        raise InputError("compare needs a dict of at least two named models, such as {'simple': a, 'extended': b}.")
    priors = dict.fromkeys(models, 1.0) if priors is None else priors
    if not isinstance(priors, Mapping) or priors.keys() != models.keys():
        raise InputError(f"prior_probabilities must be a dict with a number for each of {terms.listing(models)}.")
    for name in models:
        check_positive(f"The prior probability of {name!r}", priors[name])
    return {name: float(priors[name] / sum(priors.values())) for name in models}


def _options_for(name: str, options: Options, spent: int, sharers: int, overall: Callable[[float], float]) -> Options:
    """One model's share of the error and the budget, its own random numbers, and its own checkpoint."""
    checkpoint, report = None, options.progress
    if options.checkpoint is not None:
        try:
            Path(options.checkpoint).mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(
                f"compare keeps its checkpoints in a folder, and cannot make {options.checkpoint}: {error.strerror}."
            ) from error
        checkpoint = Path(options.checkpoint, hashlib.sha256(name.encode()).hexdigest()[:16] + ".npz")
    return dataclasses.replace(
        options,
        seed=int(options.key(name)[0]),
        target_error=options.target_error / 2**0.5,
        checkpoint=checkpoint,
        max_evaluations=options.max_evaluations and max((options.max_evaluations - spent) / sharers, 1),
        progress=report and (lambda _, done: report(name, overall(done))),
    )

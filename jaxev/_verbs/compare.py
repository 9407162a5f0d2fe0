"""The verb `compare`: which model do the data prefer?"""

import contextlib
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Unpack

from jaxev._budget import Budget
from jaxev._checks import check_flag, check_positive
from jaxev._model import terms
from jaxev._model.model import Model
from jaxev._model.names import Names, unmatched
from jaxev._model.precision import arithmetic
from jaxev._model.traced import TracedModel
from jaxev._results.comparison import Comparison
from jaxev._results.evidence import Evidence
from jaxev._tempering.options import Options
from jaxev._verbs.evidence import joint_evidence, warn_if_unreliable
from jaxev._verbs.laplace import approximate
from jaxev._verbs.options import RunOptions
from jaxev.errors import InputError


def compare(
    models: Mapping[str, Model | Evidence],
    prior_probabilities: Mapping[str, float] | None = None,
    seed: int = 0,
    target_error: float = 0.05,
    *,
    same_data: bool = False,
    **options: Unpack[RunOptions],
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
    same_data
        Vouch that the models describe the same data, although their datasets' names say otherwise.
    options
        Those of `evidence`. A budget covers all the models together, and `checkpoint` names a folder, which gets one
        file for each.
    """
    chosen = Options.of(seed=seed, target_error=target_error, **options)
    result = comparison(models, prior_probabilities, same_data, chosen)
    warn_if_unreliable(result.warnings)
    return result


def comparison(
    models: Mapping[str, Model | Evidence],
    prior_probabilities: Mapping[str, float] | None,
    same_data: bool,
    options: Options,
    surroundings: Callable[[str], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> Comparison:
    """`compare` without a Python warning. Each model's code runs within the `surroundings` of its name."""
    budget = Budget.of(options.max_seconds, options.max_evaluations)
    priors = _checked_priors(models, prior_probabilities)
    check_flag("same_data", same_data)
    found = {name: entry for name, entry in models.items() if isinstance(entry, Evidence)}
    waiting, gaussians, spent = {}, {}, 0
    with arithmetic(options.precision):
        for name, entry in models.items():
            if not isinstance(entry, Evidence):
                with surroundings(name):
                    waiting[name] = TracedModel(entry)
        if not same_data:
            _check_data(models)
        for index, (name, traced) in enumerate(waiting.items()):
            sharers = len(waiting) - index
            own = _options_for(name, options, spent, sharers, lambda done, index=index: (index + done) / len(waiting))  # type: ignore[misc]
            share = budget.share(sharers, own.max_evaluations)
            with surroundings(name):
                found[name] = joint_evidence(traced, own, share)
                gaussians[name] = approximate(traced, traced.model.datasets, options.seed, share)
            spent += max([found[name].evaluations, *share.calls.values()])
    return Comparison({name: found[name] for name in models}, gaussians, priors)


def _check_data(models: Mapping[str, Model | Evidence]) -> None:
    for (name, first), (other, second) in itertools.combinations(models.items(), 2):
        if odd := unmatched(_names(first, second), _names(second, first)):
            raise InputError(
                f"{name!r} and {other!r} describe different data: only one of them has {terms.listing(odd)}. A Bayes "
                "factor needs the same data under both, so give them the same datasets. If only the names differ, "
                "pass same_data=True (--same-data)."
            )


def _names(entry: Model | Evidence, rival: Model | Evidence) -> Names:
    if isinstance(entry, Model):
        return Names.of(entry)
    # The evidences of one call of `consistency` share their settings, and there each name means other data.
    if isinstance(rival, Evidence) and rival.settings is entry.settings:
        return Names(dict.fromkeys(entry.datasets), vague=frozenset())
    return Names(dict.fromkeys(entry.datasets), may_be_groups=True)


def _checked_priors(models: object, priors: Mapping[str, float] | None) -> dict[str, float]:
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

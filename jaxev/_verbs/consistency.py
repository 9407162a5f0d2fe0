"""The verb `consistency`: do the datasets agree?"""

import itertools
from collections.abc import Sequence
from typing import Unpack

from jaxev._budget import Budget
from jaxev._checks import check_positive
from jaxev._model import terms
from jaxev._model.model import Model, Subset
from jaxev._model.precision import arithmetic
from jaxev._model.traced import TracedModel
from jaxev._results.consistency import Consistency, Request, Roles
from jaxev._results.ratio import Split, joined, split_of
from jaxev._tempering.options import Options
from jaxev._verbs.evidence import evidences, warn_if_unreliable
from jaxev._verbs.laplace import approximate
from jaxev._verbs.options import RunOptions
from jaxev.errors import InputError

EFFECTIVE_SAMPLES = 4000  # suspiciousness needs more than log Z does
MAX_EVIDENCES = 600


def consistency(
    model: Model,
    seed: int = 0,
    target_error: float = 0.05,
    *,
    subsets: Sequence[Request] | None = None,
    prior_odds: float = 1.0,
    **options: Unpack[RunOptions],
) -> Consistency:
    """The evidence ratio log R between independent datasets, exact and Gaussian, with suspiciousness and tension.

    Parameters
    ----------
    target_error
        For every log R in the table. A reported error is itself good to a tenth, so it may lie that much above.
    subsets
        The comparisons to make, such as `[("bao", "sn"), (("bao", "cmb"), "sn")]`, where an inner tuple counts as one
        dataset. The default is every pair, each dataset against the rest, and the whole set.
    prior_odds
        The odds, before seeing the data, that the datasets share their parameters.
    options
        Those of `evidence`. A budget covers all the evidences together.
    """
    chosen = Options.of(seed=seed, target_error=target_error, **options)
    check_positive("prior_odds", prior_odds)
    budget = Budget.of(chosen.max_seconds, chosen.max_evaluations)
    with arithmetic(chosen.precision):
        traced = TracedModel(model)
        splits = checked_splits(model, subsets)
        errors, mass_error = share_error(model, splits, target_error)
        tolerances = {subset: (error, EFFECTIVE_SAMPLES) for subset, error in errors.items()}
        found = evidences(traced, tolerances, mass_error, chosen, budget)
        log_mass = found[()].log_z if () in found else None
        gaussians = {subset: approximate(traced, subset, seed, budget, log_mass) for subset in tolerances}
    result = Consistency(model.datasets, splits, found, gaussians, _roles(traced), float(prior_odds))
    warn_if_unreliable(result.warnings)
    return result


def checked_splits(model: Model, subsets: Sequence[Request] | None) -> tuple[Split, ...]:
    """The comparisons to make, each as groups of datasets in the model's order."""
    names = model.datasets
    if len(names) < 2:
        raise InputError(
            "Consistency needs at least two datasets. Pass a dict of them: Model(prior, {'first': f, 'second': g})."
        )
    if subsets is None:
        refuse_factors(model)
        _check_count(len(names) * (len(names) + 3) // 2)
        rests = [(tuple(other for other in names if other != name), name) for name in names]
        subsets = [*itertools.combinations(names, 2), *rests, names]
    if isinstance(subsets, str) or not subsets:
        raise InputError(f"subsets must be a list of comparisons, such as [{names[:2]}].")
    splits = tuple(dict.fromkeys(split_of(names, subset) for subset in subsets))
    _check_count(len({group for split in splits for group in (*split, joined(names, split))}))
    return splits


def refuse_factors(model: Model) -> None:
    """A factor is a dataset only once the user has named it as one."""
    if model.factors:
        raise InputError(
            f"The model has the factor {terms.listing(model.factors)}, which may be data or part of the prior. "
            f"If it is a dataset, say so: model.group({{{model.factors[0]!r}: [{model.factors[0]!r}]}}). "
            "If it belongs to one, group it with that. A prior term must be a normalised distribution."
        )


def share_error(model: Model, splits: Sequence[Split], target_error: float) -> tuple[dict[Subset, float], float]:
    """The errors that each evidence and the constraint's mass may have, if every log R is to meet its target."""
    errors: dict[Subset, float] = {}
    mass_error = target_error
    for split in splits:
        share = target_error / (len(split) + 1 + (model.constraint is not None)) ** 0.5
        mass_error = min(mass_error, share / (len(split) - 1))
        for subset in (*split, joined(model.datasets, split)):
            errors[subset] = min(errors.get(subset, share), share)
    return errors, mass_error


def _check_count(count: int) -> None:
    if count > MAX_EVIDENCES:
        raise InputError(
            f"That takes {count} evidences, and the limit is {MAX_EVIDENCES}. Merge datasets with model.group, or "
            "choose the comparisons with subsets=."
        )


def _roles(traced: TracedModel) -> Roles:
    needs = {dataset: traced.ancestry(traced.reads[dataset]) for dataset in traced.model.datasets}
    readers = {site: [dataset for dataset in needs if site in needs[dataset]] for site in traced.space.sites}
    own = {dataset: tuple(site for site in readers if readers[site] == [dataset]) for dataset in needs}
    return Roles(
        shared=tuple(site for site in readers if len(readers[site]) > 1),
        own={dataset: sites for dataset, sites in own.items() if sites},
        unused=tuple(site for site in readers if not readers[site]),
    )

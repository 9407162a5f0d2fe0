"""The verb `laplace`."""

import warnings

from jaxev._budget import Budget, BudgetSpent
from jaxev._checks import check_seed
from jaxev._laplace.laplace import failure, fit_gaussian
from jaxev._model.model import Model
from jaxev._model.precision import arithmetic
from jaxev._model.traced import TracedModel
from jaxev._results.laplace import Laplace
from jaxev._storage.archive import versions
from jaxev.errors import JaxevWarning


def laplace(model: Model, seed: int = 0) -> Laplace:
    """Expand log L to second order at each peak of the posterior, and integrate that against the prior.

    The result is exact for a Gaussian likelihood and normal priors. When it is not to be trusted, `reliable` is false
    and a `JaxevWarning` says why. `seed` chooses the starts of the search and the draws of the checks.
    """
    check_seed(seed)
    with arithmetic():
        result = approximate(TracedModel(model), model.datasets, int(seed), Budget())
    if not result.reliable:
        warnings.warn(" ".join(result.warnings), JaxevWarning, stacklevel=2)
    return result


def approximate(
    traced: TracedModel, datasets: tuple[str, ...], seed: int, budget: Budget, log_prior_mass: float | None = None
) -> Laplace:
    """`laplace` for some of the datasets, in the precision of the caller, without a Python warning."""
    budget.calls_python = traced.calls_python
    try:
        with budget:
            budget.check()
            fit = fit_gaussian(traced, datasets, seed, log_prior_mass)
    except BudgetSpent:
        fit = failure(traced, "The budget ran out before the Gaussian estimate. Raise max_seconds or max_evaluations.")
    return Laplace(**vars(fit), datasets=datasets, settings={"seed": int(seed), "versions": versions()})

"""A prior and the datasets that it explains."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jaxev._model import adapter, terms
from jaxev._model.flat import Flat
from jaxev._model.space import Parameters, Prior, check_distribution, placeholder
from jaxev.errors import InputError

Likelihood = Callable[[Parameters], ArrayLike]
Subset = tuple[str, ...]  # of the datasets, in the model's order

MAX_DATASETS = 1000


@jax.tree_util.register_pytree_node_class
class Model:
    """A normalised prior and one likelihood, or several named, independent datasets.

    Parameters
    ----------
    prior
        A dict from names to continuous NumPyro distributions or to fixed values; or a NumPyro function of latent
        sites, for a hierarchy.
    likelihood
        A function from a dict of parameters to the scalar log L, or a dict of such functions, one for each dataset.
        -inf is a zero likelihood and lowers the evidence.
    constraint
        A function that is true where the parameters are allowed. It cuts the prior, which is renormalised.
    derived
        A dict of functions of the parameters, whose values are added to the samples.
    nan
        "raise" makes a NaN likelihood an error; "zero" counts it as a zero likelihood.
    """

    def __init__(
        self,
        prior: Prior,
        likelihood: Likelihood | Mapping[str, Likelihood],
        constraint: Callable[[Parameters], ArrayLike] | None = None,
        *,
        derived: Mapping[str, Callable[[Parameters], ArrayLike]] | Callable[[Parameters], Parameters] | None = None,
        nan: Literal["raise", "zero"] = "raise",
    ) -> None:
        if nan not in ("raise", "zero"):
            raise InputError(f"nan must be 'raise' or 'zero', not {nan!r}.")
        datasets = likelihood if isinstance(likelihood, Mapping) else {"likelihood": likelihood}
        if not 0 < len(datasets) <= MAX_DATASETS:
            raise InputError(
                f"A model needs from 1 to {MAX_DATASETS} datasets, not {len(datasets)}. A dataset's likelihood may sum "
                "over any number of observations."
            )
        self.prior: Prior = _as_pytree(prior, "prior") if callable(prior) else _checked_prior(prior)
        self.likelihood = {_checked_name(n): _as_pytree(f, f"likelihood of {n!r}") for n, f in datasets.items()}
        self.constraint = None if constraint is None else _as_pytree(constraint, "constraint")
        if isinstance(derived, Mapping):
            derived = Partial(_each, {name: _as_pytree(f, f"derived quantity {name!r}") for name, f in derived.items()})
        self.derived = None if derived is None else _as_pytree(derived, "derived")
        self.nan = nan
        self.factors: tuple[str, ...] = ()  # terms from numpyro.factor that the user has not yet called data

    @classmethod
    def from_numpyro(cls, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Model:
        """The model of `function(*args, **kwargs)`: its latent sites are the prior, each observed site a dataset.

        The keywords `constraint`, `derived` and `nan` go to the `Model`, unless the function has an argument so named.
        """
        if not callable(function):
            raise InputError(f"from_numpyro needs a NumPyro function, not a {type(function).__name__}.")
        ours = (kwargs.keys() & {"constraint", "derived", "nan"}) - inspect.signature(function).parameters.keys()
        options = {name: kwargs.pop(name) for name in ours}
        bound = Partial(functools.partial(function, *args, **kwargs))
        with terms.explained("NumPyro function"):
            observed = adapter.discover_observations(bound, placeholder)
        if not observed:
            raise InputError("The NumPyro function observes nothing. Pass its data, so that a site gets its `obs=`.")
        datasets = {name: Partial(functools.partial(adapter.site_log_likelihood, name), bound) for name in observed}
        model = cls(Partial(adapter.without_observations, bound), datasets, **options)
        model.factors = tuple(name for name, is_factor in observed.items() if is_factor)
        return model

    @property
    def datasets(self) -> tuple[str, ...]:
        return tuple(self.likelihood)

    def group(self, groups: Mapping[str, Sequence[str]]) -> Model:
        """The same model with datasets merged: `{"planck": ["tt", "te"]}` makes one dataset of two."""
        groups = {name: [members] if isinstance(members, str) else members for name, members in groups.items()}
        merged = [member for members in groups.values() for member in members]
        terms.check_names(self.datasets, merged)
        model = copy.copy(self)
        model.likelihood = {name: f for name, f in self.likelihood.items() if name not in merged}
        for name, members in groups.items():
            if name in model.likelihood or not members:
                raise InputError(f"Group {name!r} needs at least one member, and a name that no other dataset keeps.")
            parts = {member: self.likelihood[member] for member in members}
            model.likelihood[_checked_name(name)] = Partial(terms.total_log_likelihood, parts)
        model.factors = tuple(name for name in self.factors if name not in merged)
        return model

    def flat(self) -> Flat:
        """The model as functions of one unbounded vector, for other samplers."""
        return Flat(self.prior, self.log_likelihood)

    def log_likelihood(self, parameters: Parameters, datasets: Sequence[str] | None = None) -> Array:
        """log L of some datasets, by default all; -inf where the constraint fails."""
        total = jnp.zeros(())
        for name in self.datasets if datasets is None else datasets:
            value = terms.log_likelihood(name, self.likelihood[name], parameters)
            total += jnp.where(jnp.isnan(value), -jnp.inf, value) if self.nan == "zero" else value
        if self.constraint is None:
            return total
        return jnp.where(terms.is_allowed(self.constraint, parameters), total, -jnp.inf)

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # Lists, because JAX sorts a dict's keys and the user's order is the order of every table.
        names, prior = (None, self.prior) if callable(self.prior) else (tuple(self.prior), list(self.prior.values()))
        children = prior, list(self.likelihood.values()), self.constraint, self.derived
        return children, (names, self.datasets, self.nan, self.factors)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: tuple[Any, ...]) -> Model:
        model = object.__new__(cls)
        names, datasets, model.nan, model.factors = static
        prior, likelihoods, model.constraint, model.derived = children
        model.prior = prior if names is None else dict(zip(names, prior, strict=True))
        model.likelihood = dict(zip(datasets, likelihoods, strict=True))
        return model

    def __repr__(self) -> str:
        prior = "a NumPyro function" if callable(self.prior) else terms.listing(self.prior)
        return f"Model(prior: {prior}; datasets: {terms.listing(self.datasets)})"


def _each(functions: Mapping[str, Callable[[Parameters], Any]], parameters: Parameters) -> Parameters:
    return {name: function(parameters) for name, function in functions.items()}


def _as_pytree(function: object, role: str) -> Partial:
    if not callable(function):
        raise InputError(f"The {role} must be a function of a dict of parameters, not a {type(function).__name__}.")
    return function if isinstance(function, Partial) else Partial(function)


def _checked_name(name: object) -> str:
    if not isinstance(name, str):
        raise InputError(f"Names of parameters and datasets must be strings, not {name!r}.")
    return name


def _checked_prior(prior: object) -> dict[str, Any]:
    if not isinstance(prior, Mapping):
        raise InputError(
            f"The prior must be a dict, such as {{'x': dist.Uniform(0, 1)}}, not a {type(prior).__name__}."
        )
    for name, entry in prior.items():
        if isinstance(entry, dist.Distribution):
            check_distribution(_checked_name(name), entry)
        elif not isinstance(entry, int | float | np.number | np.ndarray | Array):
            raise InputError(
                f"The prior of {name!r} is a {'class' if isinstance(entry, type) else type(entry).__name__}. "
                "Use a NumPyro distribution, such as "
                "numpyro.distributions.Uniform(low, high), or a number or an array to fix it."
            )
    return dict(prior)

"""From coordinates back to the user's parameters."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxev._arrays import new_key
from jaxev._model import supports, terms
from jaxev._model.chart import Chart
from jaxev._model.program import Program
from jaxev._model.space import Parameters, walk
from jaxev._model.target import Switches
from jaxev._model.traced import TracedModel
from jaxev.errors import InputError


class SitePrior(NamedTuple):
    """What a result remembers of one free parameter's prior: enough to reweight to another, without the model."""

    needed: bool  # if not, the evidence does not depend on it, and its samples are prior draws
    parents: tuple[str, ...]
    geometry: str  # see `supports.geometry`
    periodic: bool
    low: np.ndarray  # infinite where there is no bound, or it moves with a parent
    high: np.ndarray
    log_density: np.ndarray  # at the result's samples
    draws: np.ndarray  # from the prior, before any constraint
    draws_log_density: np.ndarray


class Reading(NamedTuple):
    values: dict[str, Any]  # free, fixed and derived
    at_limit: dict[str, Any]  # for each site, whether it is as near to a bound as floating point allows
    log_prior: dict[str, Any]  # each site's log density, in the user's own parameters
    bounds: dict[str, tuple[Any, Any]]


def trace_readout(traced: TracedModel) -> tuple[Program, list[str]]:
    """The map (x, key, chart, switches) → Reading, and its names in the user's order.

    Parameters that the chosen datasets do not depend on were never sampled, so they are drawn from their prior.
    """
    model, space, names = traced.model, traced.space, []
    smallest = [[dataset] for dataset in model.datasets] if model.constraint is None else [[]]
    always_needed = set(space.sites).intersection(*map(traced.needs, smallest))

    def derive(parameters: Parameters) -> Parameters:
        derived = terms.call("derived function", model.derived, parameters) if model.derived else {}
        if not isinstance(derived, dict):
            raise InputError("`derived` must be a dict of functions, or one function that returns a dict.")
        return derived

    if model.derived:
        traced.checked_trace("derived function", derive)

    def read(x: Array, key: Array, chart: Chart, switches: Switches) -> Reading:
        at_limit, log_prior, bounds = {}, {}, {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            site = space.sites[name]
            value, _ = supports.constrain(distribution, site.kind, site.take(x), site.chart(chart))
            at_limit[name] = supports.at_limit(distribution, site.kind, value)
            if name not in always_needed:
                sampled = jnp.all(site.take(switches.coordinates))
                value = jnp.where(sampled, value, space.sampler(key)(name, distribution))
            log_prior[name], bounds[name] = jnp.sum(distribution.log_prob(value)), supports.bounds(distribution)
            return value

        parameters = walk(model.prior, choose)
        derived = derive(parameters)
        if clash := parameters.keys() & derived.keys():
            raise InputError(f"The derived quantity {min(clash)!r} has a parameter's name. Give it another.")
        names.extend([*parameters, *derived])
        return Reading(parameters | derived, at_limit, log_prior, bounds)

    return Program.trace(read, np.zeros(traced.dimension), new_key(0), traced.chart, traced.switches(())), names


def site_priors(
    traced: TracedModel, datasets: Sequence[str], posterior: Reading, prior: Reading
) -> dict[str, SitePrior]:
    """Each site's prior, from readings of the posterior of these datasets and of prior draws."""
    needed, priors = traced.needs(datasets), {}
    for name, site in traced.space.sites.items():
        low, high = (
            np.broadcast_to(np.where(np.all(bound == bound[0], axis=0), bound[0], unbounded), site.shape)
            for bound, unbounded in zip(prior.bounds[name], (-np.inf, np.inf), strict=True)
        )
        priors[name] = SitePrior(
            needed=name in needed,
            parents=tuple(other for other in traced.ancestry(frozenset([name])) if other != name),
            geometry=site.geometry,
            periodic=site.kind is supports.Kind.PERIODIC,
            low=low,
            high=high,
            log_density=posterior.log_prior[name],
            draws=prior.values[name],
            draws_log_density=prior.log_prior[name],
        )
    return priors


def piled_up(posterior: Reading, prior: Reading) -> dict[str, Any]:
    """For each site, whether samples reach the limit of floating point, and far more often than prior draws do."""
    shares = {name: flags.mean() for name, flags in posterior.at_limit.items()}
    return {name: (share > 5e-4) & (share > 10 * prior.at_limit[name].mean()) for name, share in shares.items()}

"""From coordinates back to the user's parameters."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxev.errors import InputError
from jaxev.model import supports, terms
from jaxev.model.chart import Chart
from jaxev.model.program import Program
from jaxev.model.space import walk
from jaxev.model.target import Switches, TracedModel, new_key


class Reading(NamedTuple):
    values: dict[str, Any]  # free, fixed and derived
    at_limit: dict[str, Any]  # for each site, whether it is as near to a bound as floating point allows


def trace_readout(traced: TracedModel) -> tuple[Program, list[str]]:
    """The map (x, key, chart, switches) → Reading, and its names in the user's order.

    Parameters that the chosen datasets do not depend on were never sampled, so they are drawn from their prior.
    """
    model, space, names = traced.model, traced.space, []
    always_needed = set(space.sites).intersection(*(traced.needs([dataset]) for dataset in model.datasets))

    def read(x: Array, key: Array, chart: Chart, switches: Switches) -> Reading:
        at_limit = {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            site = space.sites[name]
            value, _ = supports.constrain(distribution, site.kind, site.take(x), site.chart(chart))
            at_limit[name] = supports.at_limit(distribution, site.kind, value)
            if name in always_needed:
                return value
            return jnp.where(jnp.all(site.take(switches.coordinates)), value, space.sampler(key)(name, distribution))

        parameters = walk(model.prior, choose)
        derived = terms.call("derived function", model.derived, parameters) if model.derived else {}
        if not isinstance(derived, dict):
            raise InputError("`derived` must be a dict of functions, or one function that returns a dict.")
        if clash := parameters.keys() & derived.keys():
            raise InputError(f"The derived quantity {min(clash)!r} has a parameter's name. Give it another.")
        names.extend([*parameters, *derived])
        return Reading(parameters | derived, at_limit)

    return Program.trace(read, np.zeros(traced.dimension), new_key(0), traced.chart, traced.switches(())), names

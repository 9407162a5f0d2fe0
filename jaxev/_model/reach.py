"""Keeping a likelihood away from points that the prior rules out, where a solver may take for ever.

A point's *depth* is how far the log prior of any one element lies below that of all its prior draws. L counts as zero
beyond a depth that follows the sampler, so a posterior far out in the prior's tail is still reached.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxev._arrays import finite, new_key
from jaxev._model import supports, terms
from jaxev._model.model import Model
from jaxev._model.program import evaluated
from jaxev._model.space import Parameters, Space, walk

DRAWS = 256
MARGIN = 8.0  # a normal prior then ends near 5σ, beyond which its mass is 1e-6
STRIDE = 2.0  # the margin of one climb, which only has to take its next step


def allowed_depth(depths: Any) -> Any:
    """For a sampler that has come to points of these depths."""
    return MARGIN + 2 * finite(depths).max()


class PriorDraws(NamedTuple):
    """The free parameters in rows, those that the constraint allows first."""

    values: dict[str, Array]
    least_log_densities: dict[str, Array]
    allowed: Array

    @staticmethod
    def of(model: Model, space: Space) -> PriorDraws:
        def one(key: Array) -> tuple[Parameters, dict[str, Array], Array]:
            parameters = walk(model.prior, space.sampler(key))
            allowed = jnp.array(True) if model.constraint is None else terms.is_allowed(model.constraint, parameters)
            return {name: parameters[name] for name in space.sites}, _log_densities(model, parameters), allowed

        def draw() -> PriorDraws:
            values, log_densities, allowed = jax.vmap(one)(jax.random.split(new_key(0), DRAWS))
            order = jnp.argsort(~allowed)
            least = {name: jnp.nanmin(each, axis=0) for name, each in log_densities.items()}
            return PriorDraws({name: each[order] for name, each in values.items()}, least, allowed[order])

        return evaluated(draw)

    def points(self, model: Model) -> Iterator[Parameters]:
        """All the parameters at each draw that is allowed."""
        rows = (row for row, allowed in enumerate(self.allowed) if isinstance(allowed, jax.core.Tracer) or allowed)
        return plain_points(model, self.values, rows)

    def depths(self, model: Model, parameters: Parameters) -> dict[str, Array]:
        log_densities = _log_densities(model, parameters)
        return {name: jnp.max(self.least_log_densities[name] - log_densities[name], initial=0) for name in self.values}

    def unless(self, inside: Array, model: Model, parameters: Parameters) -> Parameters:
        """The parameters if `inside`, or else an ordinary draw, which is as quick to evaluate as any."""
        return walk(model.prior, lambda name, _: jnp.where(inside, parameters[name], self.values[name][0]))


def plain_points(model: Model, free: Parameters, rows: Iterable[int]) -> Iterator[Parameters]:
    """All the parameters at some rows of the free ones, as numbers even in a trace."""
    for row in rows:
        with jax.ensure_compile_time_eval(), terms.explained("prior"):
            point = walk(model.prior, lambda name, _, row=row: jnp.asarray(free[name][row]))  # type: ignore[misc]
        yield point


def _log_densities(model: Model, parameters: Parameters) -> dict[str, Array]:
    found = {}

    def choose(name: str, distribution: dist.Distribution) -> Array:
        found[name] = supports.family(distribution).log_prob(parameters[name])
        return parameters[name]

    walk(model.prior, choose)
    return found

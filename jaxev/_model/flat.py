"""A model as other samplers expect it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxev._model import supports
from jaxev._model.chart import Chart
from jaxev._model.space import Parameters, Prior, Space
from jaxev.errors import InputError


class Flat:
    """Pure JAX functions of one unbounded vector x, with Z = ∫ exp(log_prior(x) + log_likelihood(x)) dx.

    A constraint appears as a zero likelihood, so divide that Z by the prior mass that the constraint leaves.
    """

    def __init__(self, prior: Prior, log_likelihood: Callable[[Parameters], Array]) -> None:
        self._space = Space(prior)
        self._log_likelihood = log_likelihood
        self.dimension = self._space.dimension
        self._chart = Chart.neutral(self.dimension)._replace(sharpness=None)

    def sample_prior(self, key: Array, count: int | None = None) -> Array:
        """One draw of x from the prior, or `count` of them in rows."""
        if count is None:
            return self._space.draw(key, self._chart)
        return jax.vmap(self.sample_prior)(jax.random.split(key, count))

    def log_prior(self, x: Array) -> Array:
        """The normalised log density of x."""
        return sum(self._space.constrain(self._space.split(x), self._chart)[1].values(), jnp.zeros(()))

    def log_likelihood(self, x: Array) -> Array:
        return self._log_likelihood(self.to_parameters(x))

    def to_parameters(self, x: Array) -> Parameters:
        return self._space.constrain(self._space.split(x), self._chart)[0]

    def from_unit_cube(self, u: Array) -> Array:
        """The x at a point of the unit cube; uniform points give prior draws."""

        def quantile(name: str, distribution: dist.Distribution) -> Array:
            site = self._space.sites[name]
            try:
                return supports.family(distribution).icdf(site.take(u))
            except NotImplementedError:
                raise InputError(
                    f"The prior of {name!r} has no inverse CDF, so it has no map from the unit cube. Build it from "
                    "scalar priors, or use sample_prior and log_prior."
                ) from None

        return self._space.unconstrain(quantile, self._chart)

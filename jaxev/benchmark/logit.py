"""The cheapest coordinates for a rival sampler on a box.

`Model.flat()` serves any prior, but on a cheap likelihood its general maps would be most of the rival's time.
"""

import math
from itertools import accumulate

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxev.errors import InputError
from jaxev.model.model import Model
from jaxev.model.supports import family


class LogitBox:
    """Stands in for `model.flat()` where every prior is uniform: x is the logit of each parameter's place in range."""

    def __init__(self, model: Model) -> None:
        if callable(model.prior) or not all(isinstance(family(p), dist.Uniform) for p in model.prior.values()):
            raise InputError("Logit coordinates need a dict of uniform priors. Use model.flat() for any other.")
        self._priors = dict(model.prior)
        self._log_likelihood = model.log_likelihood
        *self._splits, self.dimension = accumulate(math.prod(prior.shape()) for prior in self._priors.values())

    def sample_prior(self, key: Array, count: int) -> Array:
        return jax.random.logistic(key, (count, self.dimension))

    def log_prior(self, x: Array) -> Array:
        share = jax.nn.sigmoid(x)
        return jnp.sum(jnp.log(share * (1 - share)))

    def log_likelihood(self, x: Array) -> Array:
        parts = zip(self._priors.items(), jnp.split(jax.nn.sigmoid(x), self._splits), strict=True)
        return self._log_likelihood({name: family(p).icdf(share.reshape(p.shape())) for (name, p), share in parts})

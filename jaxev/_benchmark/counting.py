"""Counting a likelihood's calls from inside it, so that one rule holds for every sampler.

A call is one point at which log L is computed, whatever for, and whether or not the sampler keeps the result. A
gradient is a call whose derivative is computed too; a Hessian takes one more for each parameter.
"""

import copy
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxev._model import terms
from jaxev._model.model import Model


@dataclass(frozen=True, eq=False)
class Counter:
    batches: list[int] = field(default_factory=list)  # appending is safe from XLA's threads

    @property
    def total(self) -> int:
        return sum(self.batches)

    def tick(self, value: Array) -> Array:
        """Zero. Whatever uses it counts a point, and the compiler drops the count only if it drops that work."""
        failed = jnp.isnan(value)
        return jnp.where(jax.pure_callback(self._note, jax.typeof(failed), failed, vmap_method="expand_dims"), value, 0)

    def _note(self, failed: np.ndarray) -> np.ndarray:
        self.batches.append(failed.size)
        return failed


def counted(model: Model) -> tuple[Model, Counter, Counter]:
    """The same model, with counters of its calls and of the gradients among them."""
    calls, gradients = Counter(), Counter()

    @jax.custom_jvp
    def call(value: Array) -> Array:
        return value + calls.tick(value)

    @jax.custom_jvp
    def slope(value: Array) -> Array:
        return 1 + gradients.tick(value)

    @call.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value = call(*primals)
        return value, slope(value) * tangents[0]

    # Second derivatives: the rule above has counted the point, and each direction is one more gradient.
    slope.defjvp(lambda primals, tangents: (jnp.ones_like(*primals), slope(call(*tangents)) - 1))

    name, function = next(iter(model.likelihood.items()))
    model = copy.copy(model)
    model.likelihood = model.likelihood | {name: Partial(lambda p: call(terms.log_likelihood(name, function, p)))}
    return model, calls, gradients

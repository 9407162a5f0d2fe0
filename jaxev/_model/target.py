"""The density that a model gives the engine."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._model.chart import Chart
from jaxev._model.parts import Column, Parts
from jaxev._model.program import Program


class Switches(NamedTuple):
    """Which subset of the datasets is meant. These are run-time values, so all subsets share their compiled code."""

    datasets: Any
    # A coordinate that none of those datasets depends on integrates to 1, so it gets the easiest density: N(0, 1).
    coordinates: Any
    depth: Any = np.array(np.inf)  # beyond which a guarded likelihood is not called; see `reach`


class Evaluation(NamedTuple):
    """The density at coordinates x. log L is -inf where the constraint fails, and NaN where the user's is."""

    log_prior: Array
    log_like: Array
    grad_prior: Array
    grad_like: Array  # zero if the likelihood has no gradient


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Target:
    """What compiled code needs of a model and a subset of its datasets."""

    density: Program
    sampler: Program
    depth: Program | None  # if the likelihood is guarded
    centring: Program | None  # if there is a hierarchy: (x, old chart, new chart) → x with the new one's centring
    switches: Switches
    differentiable: bool = field(metadata={"static": True})
    periodic: bool = field(metadata={"static": True})
    parts: tuple[Parts, ...] = field(metadata={"static": True})
    order: tuple[Parts, Column] | None = field(default=None, metadata={"static": True})  # exchangeable, and their key

    def evaluate(self, x: Array, chart: Chart) -> Evaluation:
        found = self.density(x, chart, self.switches)
        if self.order is not None:
            parts, key = self.order
            log_like = jnp.where(jnp.all(jnp.diff(parts.ranks(key, x, chart)) >= 0), found.log_like, -jnp.inf)
            found = found._replace(log_prior=found.log_prior + self.log_labellings, log_like=log_like)
        return (
            found if self.differentiable else found._replace(grad_prior=jnp.zeros_like(x), grad_like=jnp.zeros_like(x))
        )

    def draw(self, key: Array, chart: Chart) -> Array:
        """In any order."""
        return self.sampler(key, chart, self.switches)

    def down_to(self, depth: Any) -> Target:
        return replace(self, switches=self.switches._replace(depth=depth))

    def without_gradient(self) -> Target:
        """The compiler then leaves that work out."""
        return replace(self, differentiable=False)

    def ordered_by(self, coordinate: int) -> Target:
        """Confined to where the parts rise in the key that begins at this coordinate; unconfined if it is negative."""
        orders = ((parts, key) for parts in self.parts for key in parts.keys if key[0] == coordinate)
        return replace(self, order=next(orders, None))

    def in_order(self, x: Any, chart: Chart) -> Any:
        return x if self.order is None else self.order[0].in_order(self.order[1], x, chart)

    @property
    def log_labellings(self) -> float:
        return 0.0 if self.order is None else math.lgamma(self.order[0].count + 1)

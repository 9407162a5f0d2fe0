"""Where n parts of a model are exchangeable, one labelling of its modes can stand for all.

The parts are then kept in order, and the prior there counts n! times.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._model.chart import Chart
from jaxev._model.parts import MOST, Parts


class Order(NamedTuple):
    """`places`, below, are `Edges.rows`. Points must be in a chart that is `shared`."""

    active: Array
    tested: Array  # for whether the parts are exchangeable
    parts: Array  # their number
    member: Array  # for each coordinate, whether it belongs to a part
    simplex: Array  # and whether it is a log relative to the last part's
    key: Array  # the coordinates that must rise, with the last repeated

    @staticmethod
    def none(dimension: int) -> Order:
        no = jnp.zeros(dimension, bool)
        return Order(jnp.array(False), jnp.array(False), jnp.zeros((), int), no, no, jnp.zeros(MOST, int))

    @staticmethod
    def of(parts: Parts, dimension: int) -> Order:
        """With a row of `key` for each column that could serve."""
        plain, simplex = (np.isin(np.arange(dimension), columns) for columns in (parts.columns, parts.simplexes))
        keys = np.pad(parts.keys, ((0, 0), (0, MOST - parts.count)), "edge")
        return Order(*jax.device_put([np.array(a) for a in (True, True, parts.count, plain | simplex, simplex, keys)]))

    @property
    def log_labellings(self) -> Array:
        return jnp.sum(jnp.log(np.arange(1.0, MOST + 1)), where=np.arange(MOST) < self.parts)

    def holds(self, x: Array) -> Array:
        return ~self.active | jnp.all(jnp.diff(x[self.key]) >= 0)

    def lifted(self) -> Order:
        """With the same density, on both sides of the walls."""
        return self._replace(active=jnp.array(False))

    def sorted(self, places: Array, x: Array) -> Array:
        return self.relabelled(places, x, x[self.key])

    def relabelled(self, places: Array, x: Array, ranks: Array) -> Array:
        """The point with its parts in the order of these numbers."""
        labels = jnp.argsort(jnp.where(np.arange(MOST) < self.parts, ranks, jnp.inf))
        row, _, stride = places

        def of_part(label: Array) -> Array:
            return jnp.where(self.simplex & (label == self.parts - 1), 0, x[np.arange(len(x)) + (label - row) * stride])

        return jnp.where(
            self.member, of_part(labels[row]) - jnp.where(self.simplex, of_part(labels[self.parts - 1]), 0), x
        )

    def shared(self, places: Array, chart: Chart) -> Chart:
        """The nearest chart that treats the parts alike."""
        first = np.arange(len(self.member)) - places[0] * places[2]
        return jax.tree.map(lambda a: jnp.where(self.member, a.at[first].min(a)[first], a), chart)

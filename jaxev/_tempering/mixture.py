"""A mixture of heavy-tailed Gaussians, which is both a density to draw from and a local metric for the kernels.

Each component is a Gaussian, except for a share that is a Student-t of the same shape with two degrees of freedom.
Arrays have room for a fixed number of components; loops visit only those in use.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxev._arrays import Array, branch, log_sum_exp, normal, put, repeat, select, split, uniform, xp

LEAST_HEAVY_SHARE = 0.1
ALWAYS_DENSE = 64  # up to this many dimensions, skipping a matrix product saves less than asking whether to


class Component(NamedTuple):
    """Points are `mean + z @ factor` for unit z. Stacked along a first axis, these make a mixture."""

    log_weight: Any
    mean: Any
    factor: Any
    whitener: Any  # the inverse of the factor
    log_volume: Any  # the factor's log |determinant|
    heavy_share: Any
    dense: Any  # false while the factor is diagonal

    def times(self, vector: Array, matrix: Array) -> Array:
        """The product with one of this component's matrices."""
        if matrix.shape[0] <= ALWAYS_DENSE:
            return vector @ matrix
        return branch(self.dense, lambda: vector @ matrix, lambda: vector * xp.diagonal(matrix))

    def whiten(self, y: Array) -> Array:
        return self.times(y - self.mean, self.whitener)

    def radial(self, radius2: Array) -> tuple[Array, Array, Array]:
        """At a squared whitened radius: the weighted log density, its slope in -radius2 / 2, and the heavy share."""
        d = self.mean.shape[-1]
        light = xp.log1p(-self.heavy_share) - radius2 / 2
        heavy = xp.log(self.heavy_share) + math.lgamma(d / 2 + 1) - (d / 2 + 1) * xp.log(1 + radius2 / 2)
        log_sum, share = _log_add(light, heavy)
        log_density = log_sum + self.log_weight - self.log_volume - d / 2 * math.log(2 * math.pi)
        return log_density, 1 - share + share * (d + 2) / (2 + radius2), share

    def log_density(self, y: Array) -> Array:
        return self.radial(squared_length(self.whiten(y)))[0]

    def value_and_gradient(self, y: Array) -> tuple[Array, Array]:
        z = self.whiten(y)
        log_density, slope, _ = self.radial(xp.sum(z**2))
        return log_density, -slope * self.times(z, self.whitener.T)

    def reshaped(self, factor: Array, whitener: Array, log_volume: Array, dense: Array | bool = True) -> Component:
        """The component whose draws are `z @ factor` in this one's whitened frame."""
        return self._replace(
            factor=factor @ self.factor,
            whitener=self.whitener @ whitener,
            log_volume=self.log_volume + log_volume,
            dense=self.dense | dense,
        )

    def stretched(self, scales: Array) -> Component:
        """`reshaped` with a diagonal matrix."""
        return self._replace(
            factor=scales[:, None] * self.factor,
            whitener=self.whitener / scales,
            log_volume=self.log_volume + xp.sum(xp.log(scales)),
        )


class Local(NamedTuple):
    """The mixture's log density at a point, and the log probability that one labelled component drew it."""

    log_density: Array
    gradient: Array
    label: Array
    log_share: Array
    share_gradient: Array


class Mixture(NamedTuple):
    size: Any
    components: Component

    @staticmethod
    def unit(dimension: int, capacity: int) -> Mixture:
        zeros, identity = np.zeros(capacity), np.tile(np.eye(dimension), (capacity, 1, 1))
        means = np.zeros((capacity, dimension))
        return Mixture(
            np.array(1), Component(zeros, means, identity, identity, zeros, zeros + LEAST_HEAVY_SHARE, zeros > 0)
        )

    @property
    def capacity(self) -> int:
        return self.components.mean.shape[0]

    def at(self, index: Array | int) -> Component:
        return jax.tree.map(lambda stack: stack[index], self.components)

    def put(self, index: Array | int, component: Component) -> Mixture:
        stacks = jax.tree.map(lambda stack, new: put(stack, index, new), self.components, component)
        return self._replace(components=stacks)

    def add(self, component: Component) -> Mixture:
        return self.put(self.size, component)._replace(size=self.size + 1).normalised()

    def remove(self, index: Array) -> Mixture:
        return self.put(index, self.at(self.size - 1))._replace(size=self.size - 1).normalised()

    def log_weights(self) -> Array:
        return xp.where(xp.arange(self.capacity) < self.size, self.components.log_weight, -xp.inf)

    def weighted(self, log_weights: Array) -> Mixture:
        return self._replace(components=self.components._replace(log_weight=log_weights)).normalised()

    def normalised(self) -> Mixture:
        log_weights = self.components.log_weight - log_sum_exp(self.log_weights())
        return self._replace(components=self.components._replace(log_weight=log_weights))

    def fold(self, function: Callable[[Array, Component, Any], Any], start: Any) -> Any:
        return repeat(self.size, lambda k, carry: function(k, self.at(k), carry), start)

    def log_density(self, y: Array) -> Array:
        """At any number of points."""
        nothing = xp.full(y.shape[:-1], -xp.inf, y.dtype)
        return self.fold(lambda _, component, total: _log_add(total, component.log_density(y))[0], nothing)

    def local(self, y: Array, label: Array, uniform: Array = 1.0) -> Local:
        """At one point. With a negative label, `uniform` draws one by the components' shares."""
        if self.capacity == 1:
            return Local(*self.at(0).value_and_gradient(y), xp.zeros((), int), xp.zeros(()), xp.zeros_like(y))

        def visit(k: Array, component: Component, carry: tuple[Local, Array]) -> tuple[Local, Array]:
            seen, u = carry
            log_density, gradient = component.value_and_gradient(y)
            total, share = _log_add(seen.log_density, log_density)
            # A running choice: what is left of u after each comparison is uniform again.
            take = (k == label) | ((label < 0) & (u < share))
            u = xp.where(u < share, u / share, (u - share) / (1 - share))
            chosen = select(take, (k, log_density, gradient), seen[2:])
            return Local(total, seen.gradient + share * (gradient - seen.gradient), *chosen), u

        zero, nothing = xp.zeros_like(y), xp.array(-xp.inf, y.dtype)
        start = Local(nothing, zero, xp.zeros_like(self.size), nothing, zero)
        seen, _ = self.fold(visit, (start, xp.asarray(uniform, y.dtype)))
        return seen._replace(
            log_share=seen.log_share - seen.log_density, share_gradient=seen.share_gradient - seen.gradient
        )

    def colour(self, label: Array, z: Array, transposed: bool = False) -> Array:
        """`z @ factor` of the labelled component. A loop of shared products beats a matrix for each chain."""

        def product(component: Component) -> Array:
            return component.times(z, component.factor.T if transposed else component.factor)

        if self.capacity == 1:
            return product(self.at(0))
        return self.fold(lambda k, component, out: xp.where(k == label, product(component), out), xp.zeros_like(z))

    def draw(self, key: Array, count: int) -> tuple[Array, Array]:
        """Points, and whether each came from a heavy tail."""
        normal_key, uniform_key = split(key, 2)
        which, tail, radius = uniform(uniform_key, 3, count)
        label = xp.minimum(xp.searchsorted(xp.cumsum(xp.exp(self.log_weights())), which), self.size - 1)
        heavy = tail < self.components.heavy_share[label]
        z = normal(normal_key, count, self.components.mean.shape[1])
        z *= xp.where(heavy, (1e-30 - xp.log1p(-radius)) ** -0.5, 1)[:, None]
        return self.components.mean[label] + self.colour(label[:, None], z), heavy


def squared_length(vectors: Array) -> Array:
    return xp.einsum("...i,...i->...", vectors, vectors)


def _log_add(a: Array, b: Array) -> tuple[Array, Array]:
    """log(e^a + e^b), and the share of it that is b's, for one exponential and one logarithm."""
    smaller = xp.exp(-xp.abs(a - b))
    return xp.maximum(a, b) + xp.log(1 + smaller), xp.where(b > a, 1, smaller) / (1 + smaller)

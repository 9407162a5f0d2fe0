"""A mixture of heavy-tailed Gaussians, which is both a density to draw from and a local metric for the kernels.

Each component is a Gaussian, except for a share that is a Student-t of the same shape with two degrees of freedom.
Arrays have room for a fixed number of components; loops visit only those in use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.special import gammaln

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
        return jax.lax.cond(self.dense, lambda: vector @ matrix, lambda: vector * jnp.diagonal(matrix))

    def whiten(self, y: Array) -> Array:
        return self.times(y - self.mean, self.whitener)

    def radial(self, radius2: Array) -> tuple[Array, Array, Array]:
        """At a squared whitened radius: the weighted log density, its slope in -radius2 / 2, and the heavy share."""
        d = self.mean.shape[-1]
        light = jnp.log1p(-self.heavy_share) - radius2 / 2
        heavy = jnp.log(self.heavy_share) + float(gammaln(d / 2 + 1)) - (d / 2 + 1) * jnp.log(1 + radius2 / 2)
        log_sum, share = _log_add(light, heavy)
        log_density = log_sum + self.log_weight - self.log_volume - d / 2 * float(np.log(2 * np.pi))
        return log_density, 1 - share + share * (d + 2) / (2 + radius2), share

    def log_density(self, y: Array) -> Array:
        return self.radial(jnp.sum(self.whiten(y) ** 2, axis=-1))[0]

    def reshaped(self, factor: Array, whitener: Array, log_volume: Array, dense: Array | bool = True) -> "Component":
        """The component whose draws are `z @ factor` in this one's whitened frame."""
        return self._replace(
            factor=factor @ self.factor,
            whitener=self.whitener @ whitener,
            log_volume=self.log_volume + log_volume,
            dense=self.dense | dense,
        )

    def stretched(self, scales: Array) -> "Component":
        """`reshaped` with a diagonal matrix."""
        return self._replace(
            factor=scales[:, None] * self.factor,
            whitener=self.whitener / scales,
            log_volume=self.log_volume + jnp.sum(jnp.log(scales)),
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
    def unit(dimension: int, capacity: int) -> "Mixture":
        zeros, identity = np.zeros(capacity), np.tile(np.eye(dimension), (capacity, 1, 1))
        means = np.zeros((capacity, dimension))
        return Mixture(np.array(1), Component(zeros, means, identity, identity, zeros, zeros + LEAST_HEAVY_SHARE, zeros > 0))

    @property
    def capacity(self) -> int:
        return self.components.mean.shape[0]

    def at(self, index: Array | int) -> Component:
        return jax.tree.map(lambda stack: jnp.asarray(stack)[index], self.components)

    def put(self, index: Array | int, component: Component) -> "Mixture":
        stacks = jax.tree.map(lambda stack, new: jnp.asarray(stack).at[index].set(new), self.components, component)
        return self._replace(components=stacks)

    def add(self, component: Component) -> "Mixture":
        return self.put(self.size, component)._replace(size=self.size + 1).normalised()

    def remove(self, index: Array) -> "Mixture":
        return self.put(index, self.at(self.size - 1))._replace(size=self.size - 1).normalised()

    def log_weights(self) -> Array:
        return jnp.where(jnp.arange(self.capacity) < self.size, self.components.log_weight, -jnp.inf)

    def normalised(self) -> "Mixture":
        log_weights = self.components.log_weight - jax.nn.logsumexp(self.log_weights())
        return self._replace(components=self.components._replace(log_weight=log_weights))

    def fold(self, function: Callable[[Array, Component, Any], Any], start: Any) -> Any:
        return jax.lax.fori_loop(0, self.size, lambda k, carry: function(k, self.at(k), carry), start)

    def log_density(self, y: Array) -> Array:
        """At any number of points."""
        nothing = jnp.full(y.shape[:-1], -jnp.inf, y.dtype)
        return self.fold(lambda _, component, total: _log_add(total, component.log_density(y))[0], nothing)

    def local(self, y: Array, label: Array | int, uniform: Array | float = 1.0) -> Local:
        """At one point. A uniform random number in place of the label draws one by the components' shares."""

        def visit(k: Array, component: Component, carry: tuple[Local, Array]) -> tuple[Local, Array]:
            seen, u = carry
            z = component.whiten(y)
            log_density, slope, _ = component.radial(jnp.sum(z**2))
            gradient = -slope * component.times(z, component.whitener.T)
            total, share = _log_add(seen.log_density, log_density)
            # A running choice: what is left of u after each comparison is uniform again.
            take = (k == label) | ((label < 0) & (u < share))
            u = jnp.where(u < share, u / share, (u - share) / (1 - share))
            chosen = jax.tree.map(lambda new, old: jnp.where(take, new, old), (k, log_density, gradient), seen[2:])
            return Local(total, seen.gradient + share * (gradient - seen.gradient), *chosen), u

        zero, nothing = jnp.zeros_like(y), jnp.array(-jnp.inf, y.dtype)
        start = Local(nothing, zero, jnp.zeros_like(self.size), nothing, zero)
        seen, _ = self.fold(visit, (start, jnp.asarray(uniform, y.dtype)))
        return seen._replace(
            log_share=seen.log_share - seen.log_density, share_gradient=seen.share_gradient - seen.gradient
        )

    def colour(self, label: Array, z: Array) -> Array:
        """`z @ factor` of the labelled component. A loop of shared products is quicker than a matrix for each chain."""
        return self.fold(lambda k, c, out: jnp.where(k == label, c.times(z, c.factor), out), jnp.zeros_like(z))

    def pull_back(self, label: Array, gradient: Array) -> Array:
        """A gradient in the labelled component's whitened frame."""
        return self.fold(lambda k, c, out: jnp.where(k == label, c.times(gradient, c.factor.T), out), jnp.zeros_like(gradient))

    def draw(self, key: Array) -> tuple[Array, Array]:
        """One point, and whether it came from a heavy tail."""
        normal_key, uniform_key = jax.random.split(key)
        which, tail, radius = jax.random.uniform(uniform_key, (3,))
        label = jnp.minimum(jnp.sum(jnp.cumsum(jnp.exp(self.log_weights())) < which), self.size - 1)
        heavy = tail < jnp.asarray(self.components.heavy_share)[label]
        z = jax.random.normal(normal_key, self.components.mean.shape[1:])
        z *= jnp.where(heavy, jax.lax.rsqrt(1e-30 - jnp.log1p(-radius)), 1)
        return jnp.asarray(self.components.mean)[label] + self.colour(label, z), heavy


def _log_add(a: Array, b: Array) -> tuple[Array, Array]:
    """log(e^a + e^b), and the share of it that is b's, for one exponential and one logarithm."""
    smaller = jnp.exp(-jnp.abs(a - b))
    return jnp.maximum(a, b) + jnp.log(1 + smaller), jnp.where(b > a, 1, smaller) / (1 + smaller)

"""The reference: a mixture whose components are each a map of the unit normal."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._reference.flow import Flow
from jaxev._reference.gaussian import Gaussian


class Splits(NamedTuple):
    """A coordinate with two peaks of its own has a second branch, and is independent of the others.

    So n of them make 2^n modes in one component.
    """

    share: Array  # of the second branch; zero where there is none
    mean: Array
    scale: Array


class Component(NamedTuple):
    """None in place of the splits and the flow leaves them out of the compiled code."""

    log_weight: Array
    gaussian: Gaussian
    splits: Splits | None
    flow: Flow | None

    @staticmethod
    def of(gaussian: Gaussian) -> Component:
        rank, d = gaussian.basis.shape
        return Component(
            jnp.zeros(()), gaussian, Splits(jnp.zeros(d), jnp.zeros(d), jnp.ones(d)), Flow.identity(d, rank)
        )

    @property
    def second_shares(self) -> Array:
        return jnp.zeros_like(self.gaussian.mean) if self.splits is None else self.splits.share

    def with_tails(self, factor: float) -> Component:
        return self if self.flow is None else self._replace(flow=self.flow.with_tails(factor))

    def to_x(self, z: Array, branches: Array) -> tuple[Array, Array]:
        """The point, and its log density jointly with this component and these branches."""
        mean, scale, log_factor = self._frame(branches)
        if self.flow is None:
            y, log_jacobian = self.gaussian.mix(z), self.gaussian.log_stretch.sum()
        else:
            y, log_jacobian = self.flow.forward(self.gaussian, z)
        return mean + scale * y, log_factor - log_jacobian - z @ z / 2

    def to_z(self, x: Array, branches: Array) -> tuple[Array, Array]:
        """The inverse of `to_x`, with the same log density."""
        mean, scale, log_factor = self._frame(branches)
        y = (x - mean) / scale
        if self.flow is None:
            z, log_jacobian = self.gaussian.mix(y, -1), self.gaussian.log_stretch.sum()
        else:
            z, log_jacobian = self.flow.inverse(self.gaussian, y)
        return z, log_factor - log_jacobian - z @ z / 2

    def branch_log_odds(self, x: Array) -> Array:
        """For each coordinate, that the second branch drew it."""
        if self.splits is None:
            return jnp.full_like(x, -jnp.inf)
        share, mean, scale = self.splits
        squares = ((x - self.gaussian.mean) / self.gaussian.scale) ** 2 - ((x - mean) / scale) ** 2
        return jnp.log(share / (1 - share) * self.gaussian.scale / scale) + squares / 2

    def log_density(self, x: Array) -> Array:
        """Times the weight. Where the flow overflows it is zero."""
        odds = self.branch_log_odds(x)
        other_branches = 0 if self.splits is None else jnp.log(1 + jnp.exp(-abs(odds))).sum()
        return jnp.fmax(self.to_z(x, odds > 0)[1] + other_branches, -jnp.inf)

    def _frame(self, branches: Array) -> tuple[Array, Array, Array]:
        mean, scale = self.gaussian[:2]
        log_factors = -jnp.log(scale * math.sqrt(2 * math.pi))
        if self.splits is not None:
            share, second_mean, second_scale = self.splits
            log_factors += jnp.where(branches, jnp.log(share * scale / second_scale), jnp.log1p(-share))
            mean, scale = jnp.where(branches, second_mean, mean), jnp.where(branches, second_scale, scale)
        return mean, scale, self.log_weight + log_factors.sum()


class Mixture(NamedTuple):
    """Arrays have room for more components than the `size` in use."""

    size: Array
    components: Component

    @staticmethod
    def of(component: Component, capacity: int) -> Mixture:
        return Mixture(jnp.ones((), int), jax.tree.map(lambda a: jnp.broadcast_to(a, (capacity, *a.shape)), component))

    @property
    def capacity(self) -> int:
        return len(self.components.log_weight)

    @property
    def log_weights(self) -> Array:
        return jnp.where(jnp.arange(self.capacity) < self.size, self.components.log_weight, -jnp.inf)

    def at(self, index: Array | int) -> Component:
        # With room for one, all chains share its matrices, which is many times quicker than a copy for each.
        return jax.tree.map(lambda stack: stack[index if self.capacity > 1 else 0], self.components)

    def put(self, index: Array | int, component: Component) -> Mixture:
        return self._replace(components=jax.tree.map(lambda a, new: a.at[index].set(new), self.components, component))

    def weighted(self, log_weights: Array) -> Mixture:
        total = jax.nn.logsumexp(log_weights, where=jnp.arange(self.capacity) < self.size)
        return self._replace(components=self.components._replace(log_weight=log_weights - total))

    def log_density(self, x: Array) -> Array:
        """At points in rows."""
        return self.labelled(x, jnp.zeros(len(x)))[0]

    def labelled(self, x: Array, chances: Array) -> tuple[Array, Array]:
        """The log density at each point, and a component for it, drawn by their shares with one uniform number."""

        def visit(k: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            before, label, chance = carry
            own = jax.vmap(self.at(k).log_density)(x)
            total = jnp.logaddexp(before, own)
            share = jnp.nan_to_num(jnp.exp(own - total))
            taken = chance < share  # and what is left of the chance is uniform again
            return total, jnp.where(taken, k, label), jnp.where(taken, chance / share, (chance - share) / (1 - share))

        if self.capacity == 1:
            return jax.vmap(self.at(0).log_density)(x), jnp.zeros(len(x), int)
        return jax.lax.fori_loop(0, self.size, visit, (jnp.full(len(x), -jnp.inf), jnp.zeros(len(x), int), chances))[:2]

    def drawn_labels(self, chances: Array) -> Array:
        return jnp.minimum(jnp.sum(jnp.cumsum(jnp.exp(self.log_weights)) < chances[:, None], axis=1), self.size - 1)

    def draws(self, key: Array, count: int) -> tuple[Array, Array, Array]:
        """Points, each one's log density jointly with its component, and those components."""
        normals = jax.random.normal(key, (count, 2 * self.components.gaussian.mean.shape[1] + 1))
        z, chances = normals[:, 1::2], jax.scipy.special.ndtr(normals[:, ::2])
        labels = self.drawn_labels(chances[:, 0])

        def visit(k: Array, drawn: tuple[Array, Array]) -> tuple[Array, Array]:
            component = self.at(k)
            x, log_q = jax.vmap(component.to_x)(z, chances[:, 1:] < component.second_shares)
            return jnp.where((labels == k)[:, None], x, drawn[0]), jnp.where(labels == k, log_q, drawn[1])

        x, log_q = jax.lax.fori_loop(0, self.size, visit, (z, z[:, 0]))
        return x, log_q, labels

    def score(self, x: Array) -> tuple[Array, Array]:
        """The log density at each point, and its gradient."""

        def visit(k: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            own, gradient = jax.vmap(jax.value_and_grad(self.at(k).log_density))(x)
            total = jnp.logaddexp(carry[0], own)
            share = jnp.exp(own - total)[:, None]
            return total, jnp.where(share > 0, carry[1] + share * (gradient - carry[1]), carry[1])

        return jax.lax.fori_loop(0, self.size, visit, (jnp.full(len(x), -jnp.inf), jnp.zeros_like(x)))

    @property
    def has_splits(self) -> Array:
        return jnp.array(False) if self.components.splits is None else self.components.splits.share.any()

    @property
    def has_flows(self) -> Array:
        return jnp.array(False) if self.components.flow is None else self.components.flow.selector.any()

    def with_parts(self, pared: Mixture) -> Mixture:
        """With the parts that a pared copy has."""

        def merged[Part](part: Part | None, whole: Part) -> Part:
            return whole if part is None else jax.tree.map(lambda a, b: b.at[: len(a)].set(a), part, whole)

        parts = (merged(part, whole) for part, whole in zip(pared.components, self.components, strict=True))
        return Mixture(pared.size, Component._make(parts))

    def pared(self, shape: Shape) -> Mixture:
        """The same density, without the parts that it does not use."""
        log_weight, gaussian, splits, flow = self.components
        components = Component(log_weight, gaussian, splits if shape.split else None, flow if shape.flowing else None)
        return self._replace(components=components if shape.several else jax.tree.map(lambda a: a[:1], components))


@jax.tree_util.register_static
@dataclass(frozen=True)
class Shape:
    """What a mixture may use. Code that is compiled for less is smaller and quicker."""

    several: bool = True
    split: bool = True
    flowing: bool = True

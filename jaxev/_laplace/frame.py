"""The coordinates z in which a model is expanded, and the model as programs of them.

A *scalar* coordinate is one of the user's own parameters with a prior of its own, which is integrated as it is. Every
other prior is expanded along with log L, in the *smooth* part of the density: a normal one because that is exact, and a
simplex or a hierarchy, in unbounded coordinates, because there is nothing better.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxev._laplace.derivatives import expansion_program
from jaxev._model import supports
from jaxev._model.program import Program
from jaxev._model.space import Parameters, walk
from jaxev._model.supports import Kind
from jaxev._model.target import Switches
from jaxev._model.traced import TracedModel


class Programs(NamedTuple):
    """The switches' `coordinates` say whose priors count."""

    draw: Program  # key → z, whether the constraint allows it, and the bounds of z
    smooth: Program  # z, switches → the smooth part of the log density
    expand: Program  # z, the priors' widths, switches → its value, gradient and Hessian
    scalar: Program  # z → the log prior of each scalar coordinate
    expand_scalar: Program  # z → those, and their first and second derivatives
    depth: Program | None  # z, switches → how far into the prior's tail z lies, if the likelihood is guarded


class Frame:
    def __init__(self, traced: TracedModel) -> None:
        self.traced, self.space = traced, traced.space
        self.sites = sites = self.space.sites
        families = [traced.ancestry(frozenset([name])) for name in sites]
        self._linked = {name for family in families if len(family) > 1 for name in family}
        self._scalar: set[str] = set()
        jax.eval_shape(self._find_scalars)
        self.scalar = self.space.per_coordinate(lambda site: site.name in self._scalar)
        self.periodic = self.scalar & self.space.per_coordinate(lambda site: site.kind is Kind.PERIODIC)
        self.transformed = any(site.kind is not Kind.REAL and name not in self._scalar for name, site in sites.items())

    def trace(self, key: Array) -> Programs:
        def smooth(z: Array, switches: Switches) -> Array:
            parameters, log_priors = self.parameters(z)
            total = self.traced.log_likelihood(parameters, switches)
            for name, log_prior in log_priors.items():
                total += jnp.where(jnp.all(self.sites[name].take(switches.coordinates)), log_prior.sum(), 0)
            return total

        def depth(z: Array, switches: Switches) -> Array:
            return self.traced.depth(self.parameters(z)[0], switches)

        z, switches = np.zeros(self.space.dimension), self.traced.switches(())
        return Programs(
            Program.trace(self._draw, key),
            Program.trace(smooth, z, switches),
            expansion_program(smooth, self._walls, z, switches),
            Program.trace(self._scalar_prior, z),
            Program.trace(self._expand_scalar_prior, z),
            Program.trace(depth, z, switches) if self.traced.guarded else None,
        )

    def parameters(self, z: Array) -> tuple[Parameters, dict[str, Array]]:
        """The parameters at z, and the log densities of the priors that belong to the smooth part."""
        log_priors = {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            if name in self._scalar:
                return self._scalar_value(name, distribution, z)
            site = self.sites[name]
            value, log_priors[name] = supports.constrain(distribution, site.kind, site.take(z), self._chart(name))
            return value

        return walk(self.space.prior, choose), log_priors

    def bounds(self) -> tuple[Array, Array]:
        """The support of each scalar coordinate. The others have no bounds."""
        low = self._gather(lambda _, distribution: supports.bounds(distribution)[0], -np.inf)
        return low, self._gather(lambda _, distribution: supports.bounds(distribution)[1], np.inf)

    def _walls(self) -> tuple[Array, Array]:
        low, high = self.bounds()
        return jnp.where(self.periodic, -np.inf, low), jnp.where(self.periodic, np.inf, high)

    def _draw(self, key: Array) -> tuple[Array, Array, Array, Array]:
        parts = []

        def choose(name: str, distribution: dist.Distribution) -> Array:
            value = part = self.space.sampler(key)(name, distribution)
            if name not in self._scalar:
                part = supports.unconstrain(distribution, self.sites[name].kind, value, self._chart(name))
            parts.append(part.ravel().astype(float))
            return value

        allowed = self.traced.model.log_likelihood(walk(self.space.prior, choose), ()) == 0
        return jnp.concatenate(parts), allowed, *self.bounds()

    def _scalar_prior(self, z: Array) -> Array:
        return self._gather(lambda name, prior: supports.family(prior).log_prob(self._scalar_value(name, prior, z)), 0)

    def _expand_scalar_prior(self, z: Array) -> tuple[Array, Array, Array]:
        def along(function: Callable[[Array], Any], z: Array) -> Any:
            return jax.jvp(function, (z,), (jnp.ones_like(z),))

        (value, slope), (_, curvature) = along(functools.partial(along, self._scalar_prior), z)
        return value, slope, curvature

    def _scalar_value(self, name: str, distribution: dist.Distribution, z: Array) -> Array:
        value = self.sites[name].take(z)
        if self.sites[name].kind is not Kind.PERIODIC:
            return value
        low, high = supports.bounds(distribution)
        return low + (value - low) % (high - low)

    def _chart(self, name: str) -> Any:
        return self.sites[name].chart(self.traced.chart)

    def _distributions(self) -> dict[str, dist.Distribution]:
        """Each site's prior. Those of linked sites are built on a made-up point, and mean nothing."""
        found = {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            found[name] = distribution
            return jnp.full(self.sites[name].shape, 0.5) + 0

        walk(self.space.prior, choose)
        return found

    def _find_scalars(self) -> None:
        for name, distribution in self._distributions().items():
            base = supports.family(distribution)
            if name not in self._linked and base.event_shape == () and type(base) is not dist.Normal:
                self._scalar.add(name)

    def _gather(self, read: Callable[[str, dist.Distribution], Any], otherwise: float) -> Array:
        """Something of each scalar prior, with one entry for each coordinate."""
        parts = []
        for name, distribution in self._distributions().items():
            part = read(name, distribution) if name in self._scalar else otherwise
            parts.append(jnp.broadcast_to(jnp.asarray(part, float), self.sites[name].free_shape).ravel())
        return jnp.concatenate(parts)

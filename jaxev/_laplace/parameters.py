"""A fitted peak in the user's own parameters."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._laplace.audit import Mode
from jaxev._laplace.derivatives import expansion_program
from jaxev._laplace.host import Host, run
from jaxev._laplace.surface import Surface
from jaxev._model.program import Program
from jaxev._model.space import Space, walk
from jaxev._model.target import Switches


def labels(space: Space) -> tuple[str, ...]:
    """A name for each element of each free parameter."""
    return tuple(
        f"{name}[{', '.join(map(str, index))}]" if index else name
        for name, site in space.sites.items()
        for index in np.ndindex(site.shape)
    )


def by_name(space: Space, vector: Any) -> dict[str, Any]:
    """The free parameters whose elements, in the order of `labels`, are `vector`."""
    ends = list(itertools.accumulate((int(np.prod(site.shape)) for site in space.sites.values()), initial=0))
    parts = zip(space.sites.values(), itertools.pairwise(ends), strict=True)
    return {site.name: vector[start:end].reshape(site.shape)[()] for site, (start, end) in parts}


def describe(host: Host, surface: Surface, mode: Mode) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The peak, the Fisher matrix and the posterior's covariance, in the order of `labels`."""
    z, covariance, region = mode.peak.position, mode.fit.integral.covariance, surface.region
    if not host.frame.transformed:
        no_priors = surface.switches._replace(coordinates=np.zeros(z.size, bool))
        hessian = surface._replace(switches=no_priors).expand(z[None], np.ones(1, bool)).hessian[0]
        low = host.first_block[2]
        return np.where(host.frame.periodic, low + (z - low) % region.period, z), -hessian + 0.0, covariance

    space = host.traced.space

    def values(z: Array) -> tuple[Array, Array]:
        parameters = host.frame.parameters(z)[0]
        return (jnp.concatenate([parameters[name].ravel() for name in space.sites]),) * 2

    jacobian, peak = jax.device_get(run(Program.run, Program.trace(jax.jacfwd(values, has_aux=True), z), z))
    covariance = jacobian @ covariance @ jacobian.T

    def log_likelihood(vector: Array, switches: Switches) -> Array:
        named = by_name(space, vector)
        return host.traced.log_likelihood(walk(space.prior, lambda name, _: named[name]), switches)

    program = expansion_program(log_likelihood, lambda: (-jnp.inf, jnp.inf), peak, surface.switches)
    hessian = run(Program.run, program, peak, np.sqrt(np.diag(covariance)), surface.switches)[2]
    return peak, -np.asarray(hessian) + 0.0, covariance

"""dynesty, nautilus and jaxns, through their public interfaces. Each samples the unit cube."""

import contextlib
import functools
import importlib
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._model.flat import Flat


def dynesty(flat: Flat, seed: int, effort: float) -> tuple[float, float]:
    """The static sampler, which its docs advise for evidences, with its defaults: 500 live points."""
    one_point = _on_the_cube(flat)
    sampler = importlib.import_module("dynesty").NestedSampler(
        lambda u: float(one_point(u)),
        np.asarray,
        flat.dimension,
        nlive=round(500 * effort),
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(print_progress=False)
    return sampler.results.logz[-1], sampler.results.logzerr[-1]


def nautilus(flat: Flat, seed: int, effort: float) -> tuple[float, float]:
    """Vectorised, with exploration discarded as its docs advise for publication.

    Its defaults aim at an error of 0.01. These lighter settings aim at 0.02, and take a fraction of the time.
    """
    batch = _on_the_cube(flat, vectorised=True)
    sampler = importlib.import_module("nautilus").Sampler(
        np.asarray,
        lambda u: np.asarray(batch(u)),
        flat.dimension,
        n_live=round(1000 * effort**0.5),
        n_networks=1,
        vectorized=True,
        pass_dict=False,
        seed=seed,
    )
    sampler.run(n_eff=2500 * effort, discard_exploration=True)
    return sampler.log_z, sampler.n_eff**-0.5


def jaxns(flat: Flat, seed: int, effort: float) -> tuple[float, float]:
    """The defaults of version 3: 30 live points for each parameter."""
    result = _jaxns_sampler(flat, effort).run(key=jax.random.PRNGKey(seed)).to_result()
    return result.log_Z_mean, result.log_Z_uncert


@functools.lru_cache(1)
def _on_the_cube(flat: Flat, vectorised: bool = False) -> Callable[[Any], Array]:
    def log_likelihood(u: Array) -> Array:
        return flat.log_likelihood(flat.from_unit_cube(u))

    return jax.jit(jax.vmap(log_likelihood) if vectorised else log_likelihood)


@functools.lru_cache(1)  # so that it compiles once
def _jaxns_sampler(flat: Flat, effort: float) -> Any:
    # Importing jaxns leaves a log in the current folder.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, contextlib.chdir(folder):
        from jaxns.core import NestedSampler
    from jaxns.model import Model
    from jaxns.priors import Prior
    from tensorflow_probability.substrates.jax import distributions

    def prior_model() -> Array:
        cube = distributions.Uniform(jnp.zeros(flat.dimension), jnp.ones(flat.dimension))
        return _on_the_cube(flat)(Prior(cube, name="u").realise())

    return NestedSampler(Model(prior_model), round(30 * flat.dimension * effort), unlimited_samples=True)

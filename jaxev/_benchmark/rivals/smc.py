"""BlackJAX's adaptive tempered sequential Monte Carlo, tuned to be a fair rival."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from blackjax.smc import resampling
from blackjax.smc.base import extend_params
from blackjax.smc.tuning.from_particles import particles_covariance_matrix
from jax import Array

from jaxev._arrays import COMPILER_OPTIONS
from jaxev._model.flat import Flat

PARTICLES = 2000
TARGET_ESS = 0.75
TARGET_ACCEPTANCE = 0.75
MOVES = 10  # at each temperature
LEAPFROG_STEPS = 4
MAX_TEMPERATURES = 10_000


def tempered_smc(flat: Flat, seed: int, effort: float) -> tuple[float, float]:
    """It has no error bar. Its log Z is NaN if it never reaches the posterior."""
    return float(_anneal(flat, round(PARTICLES * effort), jax.random.key(seed))), math.nan


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def _anneal(flat: Flat, particles: int, key: Array) -> Array:
    def unfinished(carry: tuple[Any, Array, Array]) -> Array:
        state, _, temperatures = carry
        return (state.sampler_state.tempering_param < 1) & (temperatures < MAX_TEMPERATURES)

    def advance(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, log_z, temperatures = carry
        state, info = _sampler(flat, state.parameter_override).step(jax.random.fold_in(move_key, temperatures), state)
        return state, log_z + info.log_likelihood_increment, temperatures + 1

    draw_key, move_key = jax.random.split(key)
    draws = flat.sample_prior(draw_key, particles)
    start = _sampler(flat, _tuning(flat.dimension**-0.25, draws)).init(draws)
    state, log_z, _ = jax.lax.while_loop(unfinished, advance, (start, jnp.zeros(()), jnp.zeros((), int)))
    return jnp.where(state.sampler_state.tempering_param >= 1, log_z, jnp.nan)


def _sampler(flat: Flat, tuning: dict[str, Array]) -> Any:
    """The sampler for one temperature: BlackJAX does not show its tuning function the present step size."""

    def retune(_: Array, state: Any, info: Any) -> dict[str, Array]:
        excess = jnp.mean(info.update_info.acceptance_rate) - TARGET_ACCEPTANCE
        return _tuning(tuning["step_size"][0] * jnp.exp(excess), state.particles)

    return blackjax.inner_kernel_tuning(
        blackjax.adaptive_tempered_smc,
        flat.log_prior,
        flat.log_likelihood,
        _jittered_hmc,
        blackjax.hmc.init,
        resampling.systematic,
        retune,
        initial_parameter_value=tuning,
        num_mcmc_steps=MOVES,
        target_ess=TARGET_ESS,
    )


def _tuning(step_size: Array | float, particles: Array) -> dict[str, Array]:
    covariance = jnp.atleast_2d(particles_covariance_matrix(particles))
    return extend_params({"step_size": jnp.asarray(step_size, float), "inverse_mass_matrix": covariance})


def _jittered_hmc(
    key: Array, state: Any, log_density: Callable[[Array], Array], step_size: Array, inverse_mass_matrix: Array
) -> Any:
    """With one fixed step size the trajectories resonate, and log Z stays biased however many particles there are."""
    jitter_key, move_key = jax.random.split(key)
    step_size *= jax.random.uniform(jitter_key, minval=0.3, maxval=1.3)
    return blackjax.hmc.build_kernel()(move_key, state, log_density, step_size, inverse_mass_matrix, LEAPFROG_STEPS)

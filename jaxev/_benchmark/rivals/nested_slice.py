"""BlackJAX's nested slice sampling (Yallup et al.)."""

from functools import partial
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import COMPILER_OPTIONS
from jaxev._model.flat import Flat

LIVE_POINTS = 1000
DELETED_SHARE = 0.1  # at each step
LOG_LIVE_SHARE = -4.0  # of Z, that the live points may hold at the end


def nested_slice(flat: Flat, seed: int, effort: float) -> tuple[float, float]:
    """The error is Skilling's, the root of the information over the number of live points."""
    live = round(LIVE_POINTS * effort)
    log_z, information = _compress(flat, live, jax.random.key(seed))
    return float(log_z), float(jnp.sqrt(information / live))


@partial(jax.jit, static_argnums=(0, 1), compiler_options=COMPILER_OPTIONS)
def _compress(flat: Flat, live: int, key: Array) -> tuple[Array, Array]:
    deleted = max(1, round(DELETED_SHARE * live))
    sampler = blackjax.nss(flat.log_prior, flat.log_likelihood, max(5, 3 * flat.dimension), deleted)

    def unfinished(carry: tuple[Any, Array, Array]) -> Array:
        integral = carry[0].integrator
        return integral.logZ_live - integral.logZ > LOG_LIVE_SHARE

    def advance(carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        before, mean_log_like, steps = carry
        state, info = sampler.step(jax.random.fold_in(move_key, steps), before)
        kept = jnp.nan_to_num(jnp.exp(before.integrator.logZ - state.integrator.logZ))
        newest = jnp.nan_to_num(info.particles.loglikelihood.max(), neginf=0)
        return state, kept * mean_log_like + (1 - kept) * newest, steps + 1

    draw_key, move_key = jax.random.split(key)
    start = sampler.init(flat.sample_prior(draw_key, live)), jnp.zeros(()), jnp.zeros((), int)
    state, mean_log_like, _ = jax.lax.while_loop(unfinished, advance, start)
    log_z = jnp.logaddexp(state.integrator.logZ, state.integrator.logZ_live)
    return log_z, jnp.maximum(mean_log_like - log_z, 0)

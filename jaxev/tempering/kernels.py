"""The local moves, which are BlackJAX's. Each acts on one chain, in a frame where the target is about a unit ball."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp

from jaxev.arrays import Array, xp

ValueAndGrad = Callable[[Array], tuple[Array, Array]]


class Kernel(NamedTuple):
    # (key, density, its value and gradient at the origin, step size, effort) → (new position, acceptance rate)
    move: Callable[[Array, ValueAndGrad, Array, Array, Array, Array], tuple[Array, Array]]
    acceptance: float  # the rate that step sizes are tuned to
    effort: Callable[[Array], Array]  # evaluations in a move, given the step size


def _hamiltonian(
    key: Array, density: ValueAndGrad, value: Array, gradient: Array, step: Array, effort: Array
) -> tuple[Array, Array]:
    @jax.custom_jvp
    def log_density(z: Array) -> Array:
        return density(z)[0]

    @log_density.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = density(*primals)
        return value, jnp.sum(gradient * tangents[0])

    start = blackjax.mcmc.hmc.HMCState(jnp.zeros_like(gradient), value, gradient)
    state, info = blackjax.hmc.build_kernel()(key, start, log_density, step, jnp.ones_like(gradient), effort)
    return state.position, info.acceptance_rate


def _random_walk(
    key: Array, density: ValueAndGrad, value: Array, gradient: Array, step: Array, effort: Array
) -> tuple[Array, Array]:
    walk = blackjax.mcmc.random_walk

    def one_step(index: Array, carry: tuple[Any, Array]) -> tuple[Any, Array]:
        state, info = walk.build_additive_step()(
            jax.random.fold_in(key, index), carry[0], lambda z: density(z)[0], walk.normal(step)
        )
        return state, carry[1] + info.acceptance_rate / effort

    state, rate = jax.lax.fori_loop(
        0, effort, one_step, (walk.RWState(jnp.zeros_like(gradient), value), jnp.zeros_like(value))
    )
    return state.position, rate


# A trajectory of length π/2 gives an independent draw from a unit Gaussian; a walk needs the square of that.
HAMILTONIAN = Kernel(_hamiltonian, 0.8, lambda step: xp.clip(xp.round(1.6 / step), 2, 12))
RANDOM_WALK = Kernel(_random_walk, 0.5, lambda step: xp.clip(xp.round(3 / step**2), 2, 32))


def kernel_for(differentiable: bool) -> Kernel:
    return HAMILTONIAN if differentiable else RANDOM_WALK


def jitter(uniform: Array) -> Array:
    """A factor for one move's step size. One move in five is far shorter, to reach into necks and narrow modes."""
    return xp.where(uniform < 0.2, 0.7 * 20 ** (5 * uniform - 1), 0.7 + 0.75 * (uniform - 0.2))


def tuned(kernel: Kernel, step: Array, acceptance: Array) -> Array:
    """The next step size: rejections grow about as its square."""
    # Walls reject whole trajectories however fine their steps, so a short step settles for less acceptance.
    wanted = kernel.acceptance * xp.clip(0.5 + 1.25 * step, 0.65, 1)
    return step * xp.clip(xp.sqrt((1 - wanted) / (1.001 - acceptance)), 0.4, 2) ** 0.8

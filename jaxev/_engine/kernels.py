"""The local moves, which are BlackJAX's. Each acts on one chain, in a frame where the target is about a unit ball."""

from collections.abc import Callable
from typing import Any, NamedTuple

import blackjax
import jax
import jax.numpy as jnp

from jaxev._arrays import Array, xp

LogDensity = Callable[[Array], Array]
Moved = tuple[Array, Array, Array]

MAX_DOUBLINGS = 5


class Kernel(NamedTuple):
    """A Markov move that leaves its density unchanged.

    Attributes
    ----------
    move
        `move(key, state, log_density, step_size, effort)` returns the new position, the acceptance rate and the
        evaluations that it made. `state` is BlackJAX's `HMCState`: the position, log density and gradient at the start.
    acceptance
        The rate that the step size is tuned to.
    effort
        From a step size, the `effort` to pass: the steps that a move needs to cross a unit ball.
    needs_gradient
        If false, no gradient is computed, and that of `state` means nothing.
    """

    move: Callable[[Array, Any, LogDensity, Array, Array], Moved]
    acceptance: float = 0.8
    effort: Callable[[Array], Array] = lambda step: 1
    needs_gradient: bool = True


def _hamiltonian(key: Array, state: Any, log_density: LogDensity, step: Array, effort: Array) -> Moved:
    state, info = blackjax.hmc.build_kernel()(key, state, log_density, step, jnp.ones_like(state.position), effort)
    return state.position, info.acceptance_rate, effort


def _no_u_turn(key: Array, state: Any, log_density: LogDensity, step: Array, _: Array) -> Moved:
    metric = jnp.ones_like(state.position)
    state, info = blackjax.nuts.build_kernel()(key, state, log_density, step, metric, MAX_DOUBLINGS)
    return state.position, info.acceptance_rate, info.num_integration_steps


def _langevin(key: Array, state: Any, log_density: LogDensity, step: Array, effort: Array) -> Moved:
    def once(key: Array, state: Any) -> tuple[Any, Array, int]:
        state, info = blackjax.mala.build_kernel()(key, state, log_density, step**2 / 2)
        return state, info.acceptance_rate, 1

    return _repeated(once, key, blackjax.mcmc.mala.MALAState(*state), effort)


def _random_walk(key: Array, state: Any, log_density: LogDensity, step: Array, effort: Array) -> Moved:
    walk = blackjax.mcmc.random_walk

    def once(key: Array, state: Any) -> tuple[Any, Array, int]:
        state, info = walk.build_additive_step()(key, state, log_density, walk.normal(step))
        return state, info.acceptance_rate, 1

    return _repeated(once, key, walk.RWState(*state[:2]), effort)


def _slice(key: Array, state: Any, log_density: LogDensity, step: Array, effort: Array) -> Moved:
    slicing = blackjax.mcmc.slice
    # A walk's step is per coordinate, and a slice's along its line; so `effort` grows with the dimension for both.
    width = 4 * step * state.position.size**0.5

    def once(key: Array, state: Any) -> tuple[Any, Array, Array]:
        kernel = slicing.build_kernel(slicing.stepping_out, max_expansions=4, max_shrinkage=30)
        state, info = kernel(key, state, log_density, slicing.direction_proposal(), width)
        return state, 1 / info.num_shrink, 2 + info.num_expansions + info.num_shrink

    return _repeated(once, key, slicing.SliceState(*state[:2]), effort)


def _repeated(once: Callable[[Array, Any], tuple[Any, Array, Any]], key: Array, state: Any, times: Array) -> Moved:
    def step(index: Array, carry: tuple[Any, Array, Array]) -> tuple[Any, Array, Array]:
        state, rate, evaluations = once(jax.random.fold_in(key, index), carry[0])
        return state, carry[1] + rate / times, carry[2] + evaluations

    zero = jnp.zeros_like(state.logdensity)
    state, rate, evaluations = jax.lax.fori_loop(0, times, step, (state, zero, zero))
    return state.position, rate, evaluations


# A trajectory of length π/2 gives an independent draw from a unit Gaussian; a walk needs the square of that.
def _diffusion(step: Array) -> Array:
    return xp.clip(xp.round(3 / step**2), 2, 32)


KERNELS = {
    "hmc": Kernel(_hamiltonian, 0.8, lambda step: xp.clip(xp.round(1.6 / step), 2, 12)),
    "nuts": Kernel(_no_u_turn),
    "mala": Kernel(_langevin, 0.7, _diffusion),
    "random_walk": Kernel(_random_walk, 0.5, _diffusion, needs_gradient=False),
    "slice": Kernel(_slice, 0.65, lambda step: xp.ceil(_diffusion(step) / 3), needs_gradient=False),
}
SINGLE_STEP = Kernel(_random_walk, 0.5, needs_gradient=False)


def move(
    kernel: Kernel,
    key: Array,
    density: Callable[[Array], tuple[Array, Array]],
    start: tuple[Array, Array],
    *tuning: Array,
) -> Moved:
    """One move from the origin. `density` gives its own gradient with its value, and `start` is both at the origin."""

    @jax.custom_jvp
    def log_density(z: Array) -> Array:
        return density(z)[0]

    @log_density.defjvp
    def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        value, gradient = density(*primals)
        return value, jnp.sum(gradient * tangents[0])

    return kernel.move(key, blackjax.mcmc.hmc.HMCState(jnp.zeros_like(start[1]), *start), log_density, *tuning)


def jitter(uniform: Array) -> Array:
    """A factor for one move's step size. One move in five is far shorter, to reach into necks and narrow modes."""
    return xp.where(uniform < 0.2, 0.7 * 20 ** (5 * uniform - 1), 0.7 + 0.75 * (uniform - 0.2))


def tuned(kernel: Kernel, step: Array, acceptance: Array) -> Array:
    """The next step size: rejections grow about as its square."""
    # Walls reject whole trajectories however fine their steps, so a short step settles for less acceptance.
    wanted = kernel.acceptance * xp.clip(0.5 + 1.25 * step, 0.65, 1)
    return step * xp.clip(xp.sqrt((1 - wanted) / (1.001 - acceptance)), 0.4, 2) ** 0.8

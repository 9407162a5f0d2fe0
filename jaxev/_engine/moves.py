"""The local move of a rung's chains, each in the base space of one of the reference's components."""

import math
from collections.abc import Callable
from typing import NamedTuple

import blackjax
import jax
import jax.numpy as jnp
from blackjax.mcmc.integrators import IntegratorState
from jax import Array

from jaxev._engine.state import Chains, Point, select
from jaxev._reference.mixture import Component, Mixture

Model = Callable[[Array, Array], Point]  # of a power and x; see `point_at`

QUARTER_TURN = math.pi / 2  # a trajectory this long gives an independent draw from a unit normal
MOST_STEPS = 16


class Rung(NamedTuple):
    """Its density is q·(πL / q)^β; while annealing it is π·L^β, and the reference q is only a metric."""

    beta: Array
    step: Array
    annealing: Array

    @property
    def power(self) -> Array:
        return jnp.where(self.annealing, self.beta, 1)

    @property
    def share(self) -> Array:
        """Of the log density, that is log(π·L^power). The rest is log q."""
        return jnp.where(self.annealing, 1, self.beta)


class _Visit(NamedTuple):
    point: Point
    log_q: Array  # jointly with the chain's component and branches
    gradient: Array  # of the rung's log density in the base space


def moved(model: Model, reference: Mixture, chains: Chains, rung: Rung, key: Array) -> tuple[Chains, Array, Array]:
    """The chains after one move, the mean chance of acceptance, and the steps taken. At β = 0 they are drawn afresh."""
    ladders, d = chains.point.x.shape
    uniform_key, normal_key, move_key = jax.random.split(key, 3)
    chances = jax.random.uniform(uniform_key, (ladders, d + 3))
    fresh = (rung.beta == 0) & ~rung.annealing
    steps = jnp.where(fresh, 1, jnp.clip(jnp.ceil(QUARTER_TURN / rung.step - 0.2), 1, MOST_STEPS)).astype(int)

    def one(label: Array, point: Point, chances: Array, drawn: Array, key: Array) -> tuple[Array, _Visit, Array]:
        component = reference.at(label)
        second = jnp.where(fresh, component.second_shares, jax.nn.sigmoid(component.branch_log_odds(point.x)))
        branches = chances[3:] < second
        z = jnp.where(fresh, drawn, component.to_z(point.x, branches)[0])
        log_density, start = _visit(lambda *_: point, component, branches, rung, z)
        start = start._replace(gradient=jnp.where(fresh, 0, start.gradient))
        # Steps of many lengths avoid periodic orbits, and some suit the tails.
        step = jnp.where(fresh, 0, jnp.minimum(rung.step, QUARTER_TURN / steps) * 1.3 * chances[1] ** 0.3)
        end, proposal, chance = _hamiltonian(
            key,
            z,
            (log_density, start),
            lambda z: _visit(model, component, branches, rung, z),
            step,
            steps,
            ~rung.annealing,
        )
        return start.log_q, select(fresh, proposal, end), chance

    old_log_q, labels = reference.labelled(chains.point.x, chances[:, 0])
    labels = jnp.where(fresh, reference.drawn_labels(chances[:, 0]), labels)
    drawn = jax.random.normal(normal_key, (ladders, d))
    old_part, end, chance = jax.vmap(one)(labels, chains.point, chances, drawn, jax.random.split(move_key, ladders))

    # The move took one component for the whole reference, which spares each step the sum. A second test corrects that.
    alone = reference.capacity == 1 and reference.components.splits is None
    log_q = end.log_q if alone else reference.log_density(end.point.x)
    log_odds = rung.share * ((end.log_q - log_q) - (old_part - old_log_q))
    kept = alone | fresh | (jnp.log(chances[:, 2]) < log_odds)
    point, log_q = select(kept, (end.point, log_q), (chains.point, old_log_q))
    log_weight = point.log_target - log_q
    new = Chains(point, jnp.where(log_weight < jnp.inf, log_weight, -jnp.inf), jnp.where(fresh, 0, chains.age + 1))
    return new, chance.mean(), steps


def _visit(model: Model, component: Component, branches: Array, rung: Rung, z: Array) -> tuple[Array, _Visit]:
    (x, log_q), pull_back = jax.vjp(lambda z: component.to_x(z, branches), z)
    point = model(rung.power, x)
    (gradient,) = pull_back((rung.share * point.score, -rung.share))
    tempered = jnp.where(point.log_like > -jnp.inf, point.log_prior + rung.power * point.log_like, -jnp.inf)
    return rung.share * (tempered - log_q) - z @ z / 2, _Visit(point, log_q, gradient - z)


def _hamiltonian(
    key: Array,
    z: Array,
    start: tuple[Array, _Visit],
    visit: Callable[[Array], tuple[Array, _Visit]],
    step: Array,
    steps: Array,
    rotating: Array,
) -> tuple[_Visit, _Visit, Array]:
    """BlackJAX's HMC: where it ends, what it proposed, and the chance of accepting that.

    If `rotating`, the unit normal's part of the motion is exact, and only the rest kicks (Shahbaba et al. 2014).
    """
    stiffness = rotating * 1.0

    # BlackJAX never reads the gradient itself, so its place carries the whole visit.
    def one_step(state: IntegratorState, step: Array) -> IntegratorState:
        z, momentum, _, before = state
        cosine, sine = jnp.where(rotating, jnp.cos(step), 1), jnp.where(rotating, jnp.sin(step), step)
        momentum += step / 2 * (before.gradient + stiffness * z)
        z, momentum = cosine * z + sine * momentum, cosine * momentum - stiffness * sine * z
        log_density, after = visit(z)
        return IntegratorState(z, momentum + step / 2 * (after.gradient + stiffness * z), log_density, after)

    kernel = blackjax.hmc.build_kernel(lambda *_: one_step)
    state, info = kernel(key, blackjax.mcmc.hmc.HMCState(z, *start), visit, step, jnp.ones_like(z), steps)
    return state.logdensity_grad, info.proposal.logdensity_grad, info.acceptance_rate

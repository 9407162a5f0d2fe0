"""The local move of a rung's chains, each in the base space of one of the reference's components."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from blackjax.mcmc.hmc import hmc_proposal
from blackjax.mcmc.integrators import IntegratorState
from jax import Array

from jaxev._arrays import jax_key, varied
from jaxev._engine import kernels
from jaxev._engine.state import Chains, Point, select
from jaxev._reference.mixture import Component, Mixture

Model = Callable[[Array, Array], Point]  # of a power and x; see `point_at`

QUARTER_TURN = math.pi / 2  # a trajectory this long gives an independent draw from a unit normal
MOST_STEPS, MOST_REPEATS = 16, 32
HAMILTONIAN_ACCEPTANCE, BLIND_ACCEPTANCE = 0.78, 0.4
BULK = 5  # widths. Further out, an overflow is no fault of the model's


@jax.tree_util.register_static
@dataclass(frozen=True)
class Method:
    """The choices that change how a move is compiled."""

    differentiable: bool = True
    kernel: kernels.Kernel | None = None  # the user's
    textbook: bool = False

    @property
    def acceptance(self) -> float:
        usual = HAMILTONIAN_ACCEPTANCE if self.differentiable else BLIND_ACCEPTANCE
        return usual if self.kernel is None else self.kernel.acceptance


class Rung(NamedTuple):
    """Its density is q·(πL / q)^β; or else, `from_prior`, it is π·L^β, and the reference q is only a metric."""

    beta: Array
    step: Array
    from_prior: Array
    fresh: Array  # its chains are drawn, not moved
    fineness: Array  # this move takes so many times as many steps, each the shorter

    @property
    def power(self) -> Array:
        return jnp.where(self.from_prior, self.beta, 1)

    @property
    def share(self) -> Array:
        """Of the log density, that is log(π·L^power). The rest is log q."""
        return jnp.where(self.from_prior, 1, self.beta)


class Move(NamedTuple):
    chains: Chains
    acceptance: Array
    evaluations: Array
    in_bulk: Array  # for each chain, whether it is a fresh draw at which the model ought to work


class _Visit(NamedTuple):
    point: Point
    log_q: Array  # jointly with the chain's component and branches
    log_density: Array  # of the rung, in the base space
    gradient: Array


Visit = Callable[[Array], _Visit]


class Noise(NamedTuple):
    """The random numbers of one move."""

    chances: Array  # uniform: for the swap, the component, the step's length and the second test
    branches: Array  # uniform, for each coordinate if any are split
    momentum: Array
    key: Array  # raw

    @staticmethod
    def size(d: int, split: bool) -> int:
        return d + 6 + d * split

    @staticmethod
    def of(normals: Array, d: int) -> Noise:
        """From a row of `size` normal numbers for each chain."""
        chances = jax.scipy.special.erfc(normals[:, d:] / 2**0.5) / 2
        bits = jax.lax.bitcast_convert_type(normals[:, d + 4 : d + 6].astype(jnp.float32), jnp.uint32)
        return Noise(chances[:, :4], chances[:, 6:], normals[:, :d], bits)


def moved(method: Method, model: Model, reference: Mixture, chains: Chains, rung: Rung, noise: Noise) -> Move:
    def one(label: Array, point: Point, noise: Noise) -> tuple[Array, _Visit, Array, Array, Array]:
        component = reference.at(label)
        second = jnp.where(drawing, component.second_shares, jax.nn.sigmoid(component.branch_log_odds(point.x)))
        branches = second > (1 if component.splits is None else noise.branches)
        z = jnp.where(drawing, 0, component.to_z(point.x, branches)[0])
        # A score that was taken at another temperature is of no use.
        start = _visit(model if method.textbook else lambda *_: point, component, branches, rung, z)
        end, acceptance, evaluations = (_built_in if method.kernel is None else _chosen)(
            method, noise, z, start, lambda z: _visit(model, component, branches, rung, z), rung
        )
        near = jnp.all(abs(end.point.x - component.gaussian.mean) < BULK * component.gaussian.scale)
        return start.log_q, end, acceptance, evaluations, rung.fresh & (near | method.textbook)

    drawing = rung.fresh & (not method.textbook)
    old_log_q, labels = reference.labelled(chains.point.x, noise.chances[:, 1])
    labels = jnp.where(drawing, reference.drawn_labels(noise.chances[:, 1]), labels)
    old_part, end, acceptance, evaluations, in_bulk = jax.vmap(one)(labels, chains.point, noise)

    # The move took one component for the whole reference, which spares each step the sum. A second test corrects that.
    point, log_q = end.point, end.log_q
    if reference.capacity > 1 or reference.components.splits is not None:
        log_q = jnp.maximum(reference.log_density(point.x), log_q)  # far out, a flow's inverse loses its digits
        log_odds = rung.share * ((end.log_q - log_q) - (old_part - old_log_q))
        point, log_q = select(
            rung.fresh | (jnp.log(noise.chances[:, 3]) < log_odds), (point, log_q), (chains.point, old_log_q)
        )
    log_weight = point.log_target - (point.log_prior if method.textbook else log_q)
    new = Chains.of(
        point, jnp.where(log_weight < jnp.inf, log_weight, -jnp.inf), jnp.where(rung.fresh, 0, chains.age + 1)
    )
    return Move(new, acceptance.mean(), evaluations.sum(), in_bulk & jnp.isfinite(point.log_prior))


def _jitter(chance: Array) -> Array:
    """Steps of many lengths avoid periodic orbits. One in eight is far shorter, to reach into necks."""
    return jnp.where(chance < 1 / 8, 0.7 * 20 ** (8 * chance - 1), 0.6 + 0.7 * chance)


def _visit(model: Model, component: Component, branches: Array, rung: Rung, z: Array) -> _Visit:
    (x, log_q), pull_back = jax.vjp(lambda z: component.to_x(z, branches), z)
    point = model(rung.power, x)
    (gradient,) = pull_back((rung.share * point.score, -rung.share))
    return _Visit(point, log_q, rung.share * (point.tempered(rung.power) - log_q) - z @ z / 2, gradient - z)


def _built_in(
    method: Method, noise: Noise, z: Array, start: _Visit, visit: Visit, rung: Rung
) -> tuple[_Visit, Array, Array]:
    """BlackJAX's HMC, in which the unit normal's part of the motion is exact (Shahbaba et al. 2014).

    Without gradients nothing kicks, and one step is a preconditioned Crank-Nicolson move (Cotter et al. 2013). A whole
    quarter turn of that is a fresh draw. A metric from scores says little of where the population is, so no rotation
    is about it.
    """
    rotating, kicking = ~rung.from_prior | (not method.differentiable), ~rung.fresh & method.differentiable
    jitter = _jitter(noise.chances[2])
    if method.differentiable:
        count = jnp.clip(jnp.ceil(QUARTER_TURN / rung.step - 0.2), 1, MOST_STEPS)
        fine = jnp.minimum(count * rung.fineness, 2 * MOST_STEPS)
        step, count = jitter * jnp.minimum(count * rung.step, QUARTER_TURN) / fine, fine
    else:
        step, count = (
            jnp.minimum(jitter * rung.step, QUARTER_TURN),
            jnp.clip(jnp.round(2 / rung.step**2), 1, MOST_REPEATS),
        )
    step, count = jnp.where(rung.fresh, QUARTER_TURN, step), jnp.where(rung.fresh, 1, count).astype(int)
    cosine, sine = jnp.where(rotating, jnp.cos(step), 1), jnp.where(rotating, jnp.sin(step), step)

    def kick(z: Array, there: _Visit) -> Array:
        return jnp.where(kicking, step / 2 * (there.gradient + rotating * z), 0) if method.differentiable else 0 * z

    # BlackJAX never reads the gradient itself, so its place carries the whole visit.
    def one_step(state: IntegratorState, _: Array) -> IntegratorState:
        z, momentum, _, before = state
        momentum += kick(z, before)
        z, momentum = cosine * z + sine * momentum, cosine * momentum - rotating * sine * z
        after = visit(z)
        return IntegratorState(z, momentum + kick(z, after), after.log_density, after)

    def transition(key: Array, state: IntegratorState, steps: Array | int) -> tuple[IntegratorState, Array]:
        state, info, _ = hmc_proposal(one_step, lambda momentum, **_: momentum @ momentum / 2, step, steps)(key, state)
        return select(rung.fresh, info.proposal, state), info.acceptance_rate

    def repeat(index: Array, carry: tuple[IntegratorState, Array]) -> tuple[IntegratorState, Array]:
        words = jax.random.bits(varied(jax_key(noise.key), index), (2, 2), jnp.uint32)
        momentum = jax.random.normal(jax_key(words[0]), z.shape)
        state, acceptance = transition(jax_key(words[1]), carry[0]._replace(momentum=momentum), 1)
        return state, carry[1] + acceptance / count

    first = IntegratorState(z, noise.momentum, start.log_density, start)
    if method.differentiable:
        state, acceptance = transition(jax_key(noise.key), first, count)
    else:
        state, acceptance = jax.lax.fori_loop(0, count, repeat, (first, jnp.zeros(())))
    return state.logdensity_grad, acceptance, count


def _chosen(
    method: Method, noise: Noise, z: Array, start: _Visit, visit: Visit, rung: Rung
) -> tuple[_Visit, Array, Array]:
    """The user's kernel, which keeps only the position."""
    assert method.kernel is not None
    kernel = method.kernel

    def density(change: Array) -> tuple[Array, Array]:
        return visit(z + change)[2:]

    def move() -> tuple[Array, ...]:
        tuning = _jitter(noise.chances[2]) * rung.step, jnp.asarray(kernel.effort(rung.step), int)
        return tuple(
            jnp.asarray(a, float) for a in kernels.move(kernel, jax_key(noise.key), density, start[2:], *tuning)
        )

    def draw() -> tuple[Array, ...]:
        return 0 * z if method.textbook else noise.momentum, jnp.ones(()), jnp.zeros(())

    change, acceptance, evaluations = jax.lax.cond(rung.fresh, draw, move)
    return visit(z + change), acceptance, evaluations + 1 + method.textbook


def tuned(method: Method, rung: Rung, acceptance: Array) -> Array:
    """The next step size. The energy's error grows about as its square, or without gradients as the step itself."""
    # Walls reject whole trajectories however fine their steps, so a short step settles for less acceptance.
    wanted = method.acceptance * jnp.clip(0.5 + 1.25 * rung.step, 0.65, 1)
    ratio = jax.scipy.special.erfinv(1 - wanted) / jax.scipy.special.erfinv(jnp.clip(1 - acceptance, 0.001, 0.999))
    step = rung.step * jnp.clip(ratio, 0.05, 4) ** (0.35 if method.differentiable else 0.7)
    return jnp.minimum(step, jnp.inf if method.textbook else 1.5 * QUARTER_TURN)

"""The one compiled block that moves chains: local moves on every rung, then non-reversible swaps (Syed et al. 2022).

Rung k of each ladder targets base(x) · exp(β_k · ratio(x)). With the fitted reference q, the base is q and the ratio
is log(πL / q); from the prior they are π and log L. Below the first rung stands β = 0, drawn afresh in every sweep.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.model.target import Target
from jaxev.tempering.compiled import compiled
from jaxev.tempering.kernels import jitter
from jaxev.tempering.mixture import Local
from jaxev.tempering.reference import Reference
from jaxev.tempering.state import BLOCK, Chains, Fault, Ladder, Plan


class Point(NamedTuple):
    """What is known at one position. Gradients are with respect to y."""

    x: Array
    y: Array
    log_like: Array
    log_target: Array  # log πL as a density of x
    base: Array
    ratio: Array
    base_gradient: Array
    ratio_gradient: Array
    local: Local
    faulty: Array  # log L was NaN or +inf, and has been replaced by -inf


class Order(NamedTuple):
    sweeps: Any  # at most BLOCK
    annealing: Any  # the path starts from the prior, and there are no swaps


class Trace(NamedTuple):
    """What each sweep saw before it moved: (sweeps, rungs, ladders), with the rung β = 0 first where marked."""

    x: Array
    log_like: Array
    log_target: Array
    ratio: Array  # with β = 0
    acceptance: Array


class Block(NamedTuple):
    chains: Chains
    last: Point  # at the chains' final positions
    trace: Trace
    fault: Fault
    evaluations: Array


def examine(target: Target, reference: Reference, from_prior: Array, y: Array, label: Array | int, uniform: Array | float = 1.0) -> Point:
    """The path's two terms at y; `label` and `uniform` are as in `Mixture.local`."""
    (x, log_jacobian), pull_back = jax.vjp(reference.flow.to_x, y)
    log_prior, log_like, grad_prior, grad_like = target.evaluate(x, reference.chart)
    faulty = ~(log_like < jnp.inf) & jnp.isfinite(log_prior)
    log_like = jnp.where(jnp.isfinite(log_like + log_prior), log_like, -jnp.inf)
    log_prior = jnp.where(jnp.isfinite(log_prior), log_prior, -jnp.inf)
    # Any function of the position is a valid force for a corrected move, so a NaN gradient may be zero.
    (grad_prior,) = pull_back((jnp.where(jnp.isfinite(grad_prior), grad_prior, 0), jnp.ones_like(log_jacobian)))
    (grad_like,) = pull_back((jnp.where(jnp.isfinite(grad_like), grad_like, 0), jnp.zeros_like(log_jacobian)))

    local = reference.mixture.local(y, label, uniform)
    base = jnp.where(from_prior, log_prior + log_jacobian, local.log_density)
    base_gradient = jnp.where(from_prior, grad_prior, local.gradient)
    ratio = jnp.where(log_like > -jnp.inf, log_like + (log_prior + log_jacobian - base), -jnp.inf)
    ratio_gradient = grad_like + (grad_prior - base_gradient)
    return Point(x, y, log_like, log_prior + log_like, base, ratio, base_gradient, ratio_gradient, local, faulty)


def log_swap_odds(betas: Array, ratio: Array) -> Array:
    """The log acceptance ratio of a swap between each rung, from β = 0 up, and the next."""
    return jnp.diff(betas)[:, None] * (ratio[..., :-1, :] - ratio[..., 1:, :])


def _swap(key: Array, betas: Array, ratio: Array, proposed: Array) -> Array:
    """For each rung and ladder, the rung whose state it holds after the `proposed` pairs have tried to swap."""
    odds = log_swap_odds(betas, ratio)
    swapped = (proposed[:, None] & (jnp.log(jax.random.uniform(key, odds.shape)) < odds)).astype(int)
    return jnp.arange(len(betas))[:, None] + jnp.pad(swapped, ((0, 1), (0, 0))) - jnp.pad(swapped, ((1, 0), (0, 0)))


@compiled
def sweep(target: Target, plan: Plan, reference: Reference, ladder: Ladder, chains: Chains, order: Order, key: Array) -> Block:
    """Run `order.sweeps` sweeps of every ladder."""
    rungs, ladders, d = chains.x.shape
    mixture, from_prior = reference.mixture, order.annealing | plan.textbook

    def draw(key: Array) -> tuple[Array, Array]:
        if plan.textbook:
            return reference.flow.to_y(target.draw(key, reference.chart))[0], jnp.array(False)
        return mixture.draw(key)

    def move(key: Array, start: Point, beta: Array, step: Array) -> tuple[Array, Array]:
        # The chain moves in the frame of a component drawn by its share, so that share joins the density.
        def tempered(point: Point) -> tuple[Array, Array]:
            gradient = point.base_gradient + beta * point.ratio_gradient + point.local.share_gradient
            return point.base + beta * point.ratio + point.local.log_share, mixture.pull_back(label, gradient)

        def density(z: Array) -> tuple[Array, Array]:
            return tempered(examine(target, reference, from_prior, start.y + mixture.colour(label, z), label))

        label = start.local.label
        z, acceptance = plan.kernel.move(key, density, *tempered(start), step, ladder.effort)
        return start.y + mixture.colour(label, z), acceptance

    def advance(index: Array, key: Array, points: Point, age: Array) -> tuple[Array, Array, Array]:
        swap_key, step_key, move_key = jax.random.split(key, 3)
        proposed = (jnp.arange(rungs) % 2 == index % 2) & ~order.annealing
        source = _swap(swap_key, ladder.with_zero(), points.ratio, proposed)[1:]
        points, age = jax.tree.map(lambda a: a[source, jnp.arange(ladders)], (points, jnp.pad(age + 1, ((1, 0), (0, 0)))))
        steps = ladder.steps[:, None] * jitter(jax.random.uniform(step_key, (rungs, ladders)))
        betas = jnp.broadcast_to(ladder.betas[:, None], steps.shape)
        y, acceptance = _over_chains(move, jax.random.split(move_key, steps.shape), points, betas, steps)
        return y, age, acceptance

    def one_sweep(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        y, age, _, trace, fault = carry
        draw_key, label_key, advance_key = jax.random.split(jax.random.fold_in(key, index), 3)
        fresh, far_out = jax.vmap(draw)(jax.random.split(draw_key, ladders))
        uniforms = jax.random.uniform(label_key, (rungs + 1, ladders))
        points = _over_chains(lambda y, u: examine(target, reference, from_prior, y, -1, u), jnp.concatenate([fresh[None], y]), uniforms)
        fault = fault.note(points.x[0], points.faulty[0] & ~far_out & ~order.annealing)
        last = jax.tree.map(lambda a: a[1:], points)
        y, age, acceptance = jax.lax.cond(
            index < order.sweeps, lambda: advance(index, advance_key, points, age), lambda: (y, age, jnp.zeros_like(last.ratio))
        )
        seen = Trace(last.x, last.log_like, last.log_target, points.ratio, acceptance)
        return y, age, last, jax.tree.map(lambda rows, row: rows.at[index].set(row, mode="drop"), trace, seen), fault

    scalars, vectors = jnp.zeros((rungs, ladders)), jnp.zeros((rungs, ladders, d))
    local = Local(scalars, vectors, scalars.astype(mixture.size.dtype), scalars, vectors)
    nowhere = Point(vectors, vectors, scalars, scalars, scalars, scalars, vectors, vectors, local, scalars > 0)
    blank = Trace(*(jnp.zeros((BLOCK, *a.shape)) for a in (vectors, scalars, scalars, jnp.zeros((rungs + 1, ladders)), scalars)))
    start = reference.flow.to_y(chains.x)[0], chains.age, nowhere, blank, Fault(jnp.array(False), jnp.zeros(d))
    # The pass after the last sweep only evaluates.
    _, age, last, trace, fault = jax.lax.fori_loop(0, order.sweeps + 1, one_sweep, start)
    evaluations = ladders * ((order.sweeps + 1) * (rungs + 1) + order.sweeps * rungs * ladder.effort)
    return Block(Chains(last.x, age), last, trace, fault, evaluations)


def _over_chains(function: Any, *args: Any) -> Any:
    """Map over rungs and ladders as one axis, so that a heavy likelihood's limit on batches covers both."""
    shape = args[-1].shape[:2]
    results = jax.vmap(function)(*jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), args))
    return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), results)

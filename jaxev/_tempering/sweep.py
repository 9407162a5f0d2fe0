"""The one compiled block that moves chains: non-reversible swaps (Syed et al. 2022), then a local move on every rung.

Rung k of each ladder targets base(x) · exp(β_k · ratio(x)). With the fitted reference q, the base is q and the ratio
is log(πL / q); from the prior they are π and log L. Below the first rung stands β = 0, drawn afresh in every sweep.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxev._arrays import Array, compiled, finite, is_host, jax_key, repeat, split, uniform, xp
from jaxev._engine import kernels
from jaxev._model.target import Target
from jaxev._tempering import devices
from jaxev._tempering.probing import draw_prior
from jaxev._tempering.reference import Reference
from jaxev._tempering.state import BLOCK, Chains, Fault, Ladder, Plan, Run


class Block(NamedTuple):
    """What each sweep saw before it moved, shaped (sweeps, rungs, ladders)."""

    x: Array  # these three have a row for the state after the last sweep too
    log_like: Array
    log_target: Array  # log πL
    ratio: Array  # with the rung β = 0 first
    acceptance: Array
    chains: Chains  # afterwards
    base_gradient: Array  # at the chains
    ratio_gradient: Array
    fault: Fault
    evaluations: Array


class _Noise(NamedTuple):
    """A block's random numbers, one row for each sweep."""

    fresh: Array  # the draws at β = 0
    labels: Array
    swaps: Array  # a pair swaps if its log odds exceed this
    steps: Array
    keys: Array


class _Point(NamedTuple):
    """What a local move needs to know of its start. Gradients are with respect to y."""

    y: Array
    label: Array  # the mixture component whose frame it moves in; that component's share is part of the base
    base: Array
    ratio: Array
    base_gradient: Array
    ratio_gradient: Array


def sweep(target: Target, run: Run, key: Array, sweeps: Array, annealing: bool) -> Block:
    """Up to BLOCK sweeps of every ladder. While annealing, the path starts from the prior and nothing is swapped."""
    reference, ladder, (rungs, ladders, d) = run.reference, run.ladder, run.chains.x.shape
    draw_key, uniform_key, move_key = split(key, 3)
    y, rows = reference.flow.to_y(run.chains.x)[0], BLOCK + 1
    far_out = xp.zeros(rows * ladders, bool)
    if annealing:
        fresh = xp.tile(y[0], (rows, 1))
    elif run.plan.textbook:
        fresh = reference.flow.to_y(draw_prior(target, reference.chart, draw_key, rows * ladders))[0]
    else:
        fresh, far_out = reference.mixture.draw(draw_key, rows * ladders)
    labels, swaps, steps = uniform(uniform_key, 3, rows, rungs + 1, ladders)
    proposed = ((xp.arange(rungs) % 2 == xp.arange(rows)[:, None] % 2) | (rungs == 1)) & (not annealing)
    noise = _Noise(
        fresh.reshape(rows, ladders, d),
        labels,
        xp.where(proposed[..., None], xp.log(swaps[:, 1:]), xp.inf),
        ladder.steps[:, None] * kernels.jitter(steps[:, 1:]),
        split(move_key, rows, rungs, ladders),
    )
    from_prior = xp.array(annealing or run.plan.textbook)
    target = target if run.kernel.needs_gradient else target.without_gradient()
    plan = dataclasses.replace(run.plan, kernel=run.kernel)
    path, terms, moves, *gradients = _sweeps(
        plan, (target, _lightened(reference), ladder, sweeps, from_prior), y, noise
    )

    x = reference.flow.to_x(path)[0]
    log_prior, raw_like, ratio = xp.moveaxis(terms, -1, 0)
    log_like = xp.where(xp.isfinite(raw_like + log_prior), raw_like, -xp.inf)
    # Far out in a heavy tail an overflow is no fault of the model's; it counts as a zero likelihood.
    in_bulk = xp.where(xp.isfinite(log_prior[:, 0]).ravel() & ~far_out, raw_like[:, 0].ravel(), 0)
    age = repeat(
        sweeps, lambda t, age: _swapped(xp.pad(age + 1, ((1, 0), (0, 0))), moves[t, ..., 0].astype(int)), run.chains.age
    )
    return Block(
        x,
        log_like[:, 1:],
        finite(log_prior + log_like, -xp.inf)[:, 1:],
        ratio[:BLOCK],
        moves[..., 1],
        Chains(x[sweeps], age),
        gradients[0],
        gradients[1],
        run.fault.note(reference.flow.to_x(fresh)[0], in_bulk),
        ladders * (sweeps + 1) * (rungs + 1) + moves[..., 2].sum(),
    )


def log_swap_odds(betas: Array, ratio: Array) -> Array:
    """The log acceptance ratio of a swap between each rung, from β = 0 up, and the next."""
    return xp.diff(betas)[:, None] * (ratio[..., :-1, :] - ratio[..., 1:, :])


def _swapped(values: Array, source: Array) -> Array:
    return values[source, xp.arange(source.shape[1])]


def _lightened(reference: Reference) -> Reference:
    """Most references are one component and no flow. The host compiles a smaller, quicker block for those."""
    if not is_host() or reference.mixture.size > 1 or reference.flow.pivots.any():
        return reference
    components = jax.tree.map(lambda stack: stack[:1], reference.mixture.components)
    return Reference(reference.chart, None, reference.mixture._replace(components=components))  # type: ignore[arg-type]


def _examine(
    target: Target, reference: Reference, from_prior: Array, y: Array, label: Array, chance: Array = 1.0
) -> tuple[_Point, Array]:
    """The path at y, and the terms to record there. `label` and `chance` are as in `Mixture.local`."""
    (x, log_jacobian), pull_back = jax.vjp(reference.flow.to_x if reference.flow else lambda y: (y, 0.0), y)
    log_prior, log_like, grad_prior, grad_like = target.evaluate(x, reference.chart)
    # Any function of the position is a valid force for a corrected move, so a NaN gradient may be zero.
    (grad_prior,), (grad_like,) = pull_back((finite(grad_prior), 1.0)), pull_back((finite(grad_like), 0.0))

    local = reference.mixture.local(y, label, chance)
    base = xp.where(from_prior, log_prior + log_jacobian, local.log_density)
    base_gradient = xp.where(from_prior, grad_prior, local.gradient)
    ratio = finite(log_like + (log_prior + log_jacobian - base), -xp.inf)
    point = _Point(
        y,
        local.label,
        base + local.log_share,
        ratio,
        base_gradient + local.share_gradient,
        grad_like + (grad_prior - base_gradient),
    )
    return point, xp.stack([log_prior, log_like, ratio])


@compiled
def _sweeps(plan: Plan, shared: tuple[Any, ...], y: Array, noise: _Noise) -> tuple[Array, ...]:
    def own_ladders(shared: tuple[Any, ...], own: tuple[Array, _Noise]) -> tuple[Array, ...]:
        y, noise = own
        return _sweep_ladders(plan.kernel, y, noise._replace(keys=jax_key(noise.keys)), *shared)

    axes = (1, _Noise(1, 2, 2, 2, 2)), (2, 2, 2, 1, 1)  # where the ladders are, in the arguments and in the results
    return devices.sharded(own_ladders, plan.devices, *axes)(shared, (y, noise))


def _sweep_ladders(
    kernel: Any,
    y: Array,
    noise: _Noise,
    target: Target,
    reference: Reference,
    ladder: Ladder,
    sweeps: Array,
    from_prior: Array,
) -> tuple[Array, ...]:
    rungs, ladders, d = y.shape
    mixture = reference.mixture

    def move(key: Array, start: _Point, beta: Array, step: Array) -> kernels.Moved:
        def tempered(point: _Point) -> tuple[Array, Array]:
            gradient = point.base_gradient + beta * point.ratio_gradient
            return point.base + beta * point.ratio, mixture.colour(start.label, gradient, transposed=True)

        def position(z: Array) -> Array:
            return start.y + mixture.colour(start.label, z)

        def density(z: Array) -> tuple[Array, Array]:
            return tempered(_examine(target, reference, from_prior, position(z), start.label)[0])

        z, acceptance, evaluations = kernels.move(kernel, key, density, tempered(start), step, ladder.effort)
        return position(z), acceptance, xp.asarray(evaluations)

    def advance(points: _Point, row: _Noise) -> tuple[Array, Array]:
        swapped = (row.swaps < log_swap_odds(ladder.with_zero(), points.ratio)).astype(int)
        source = xp.arange(1, rungs + 1)[:, None] + xp.pad(swapped[1:], ((0, 1), (0, 0))) - swapped
        points = jax.tree.map(lambda values: _swapped(values, source), points)
        betas = xp.broadcast_to(ladder.betas[:, None], source.shape)
        y, *record = _over_chains(move, row.keys, points, betas, row.steps)
        return y, xp.stack([source, *record], axis=-1)

    def one_sweep(index: Array, carry: tuple[Any, ...]) -> tuple[Any, ...]:
        y, path, terms, moves, *_ = carry
        row = jax.tree.map(lambda rows: rows[index], noise)
        points, seen = _over_chains(
            lambda y, chance: _examine(target, reference, from_prior, y, -1, chance),
            xp.concatenate([row.fresh[None], y]),
            row.labels,
        )
        # The pass after the last sweep only evaluates.
        moved, moves = jax.lax.cond(
            index < sweeps,
            lambda: (lambda y, move: (y, moves.at[index].set(move)))(*advance(points, row)),
            lambda: (y, moves),
        )
        gradients = points.base_gradient[1:], points.ratio_gradient[1:]
        return moved, path.at[index].set(y), terms.at[index].set(seen), moves, *gradients

    shapes = (BLOCK + 1, rungs, ladders, d), (BLOCK + 1, rungs + 1, ladders, 3), (BLOCK, rungs, ladders, 3)
    return jax.lax.fori_loop(0, sweeps + 1, one_sweep, (y, *map(xp.zeros, shapes), y, y))[1:]


def _over_chains(function: Callable[..., Any], *args: Any) -> Any:
    """Map over rungs and ladders as one axis, so that a heavy likelihood's limit on batches covers both."""
    shape = args[-1].shape[:2]
    results = jax.vmap(function)(*jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), args))
    return jax.tree.map(lambda a: a.reshape(*shape, *a.shape[1:]), results)

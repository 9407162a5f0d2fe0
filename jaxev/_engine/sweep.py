"""The compiled block that moves chains: a local move on every rung, then non-reversible swaps (Syed et al. 2022)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine import mbar
from jaxev._engine.compiling import compiled
from jaxev._engine.moves import QUARTER_TURN, Rung, moved
from jaxev._engine.points import point_at
from jaxev._engine.state import Chains, Ladder, put, select, take
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._reference.mixture import Mixture, Shape

BLOCK = 8  # the most sweeps in one call
ACCEPTANCE = 0.75


class Task(NamedTuple):
    keys: Array  # the run's
    sweeps: Array
    tuning: Array  # the step sizes
    annealing: Array  # then the rungs are populations at one temperature, and nothing is swapped


class Block(NamedTuple):
    chains: Chains
    ladder: Ladder
    sums: mbar.Sums
    log_weights: Array  # (sweeps, rungs, ladders)
    top: Chains  # (sweeps, ladders)
    acceptance: Array  # in the last move
    evaluations: Array


@compiled
def sweep(
    target: Target, chart: Chart, reference: Mixture, chains: Chains, ladder: Ladder, task: Task, shape: Shape
) -> Block:
    rungs, ladders = chains.age.shape
    model, reference = functools.partial(point_at, target, chart), reference.pared(shape)

    def one_sweep(time: Array, block: Block) -> Block:
        def move(k: Array, block: Block) -> Block:
            rung = Rung(ladder.betas[k], block.ladder.steps[k], task.annealing)
            key = jax.random.fold_in(task.keys[1], time * rungs + k)
            new, acceptance, steps = moved(model, reference, take(block.chains, k), rung, key)
            step = jnp.where(task.tuning, _tuned(rung.step, acceptance), rung.step)
            return block._replace(
                chains=put(block.chains, k, new),
                ladder=ladder._replace(steps=block.ladder.steps.at[k].set(step)),
                sums=mbar.with_rung(block.sums, ladder.betas, ladder.log_z, k, new.log_weight),
                log_weights=block.log_weights.at[time, k].set(new.log_weight),
                acceptance=acceptance,
                evaluations=block.evaluations + steps * ladders,
            )

        def swap(pair: Array, chains: Chains) -> Chains:
            k = first + 2 * pair
            lower, upper = take(chains, k), take(chains, k + 1)
            swapped = thresholds[time, k] < (ladder.betas[k + 1] - ladder.betas[k]) * (
                lower.log_weight - upper.log_weight
            )
            return put(put(chains, k, select(swapped, upper, lower)), k + 1, select(swapped, lower, upper))

        block = jax.lax.fori_loop(0, ladder.rungs, move, block)
        first = jnp.where(ladder.rungs > 2, time % 2, 0)
        return block._replace(
            top=put(block.top, time, take(block.chains, ladder.rungs - 1)),
            chains=jax.lax.fori_loop(0, (ladder.rungs - first) // 2 * ~task.annealing, swap, block.chains),
        )

    thresholds = jnp.log(jax.random.uniform(task.keys[2], (BLOCK, rungs, ladders)))
    top = jax.tree.map(lambda a: jnp.zeros((BLOCK, *a.shape[1:]), a.dtype), chains)
    sums, zero = mbar.Sums.empty(rungs, ladders), jnp.zeros(())
    return jax.lax.fori_loop(0, task.sweeps, one_sweep, Block(chains, ladder, sums, 0 * thresholds, top, zero, zero))


def _tuned(step: Array, acceptance: Array) -> Array:
    """The next step size: rejections grow about as its square."""
    # Walls reject whole trajectories however fine their steps, so a short step settles for less acceptance.
    wanted = ACCEPTANCE * jnp.clip(0.5 + 1.25 * step, 0.65, 1)
    return jnp.minimum(step * jnp.clip(jnp.sqrt((1 - wanted) / (1.001 - acceptance)), 0.2, 2) ** 0.6, QUARTER_TURN)

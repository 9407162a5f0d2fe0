"""The compiled block that moves chains: a local move on every rung, then non-reversible swaps (Syed et al. 2022)."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import varied
from jaxev._engine.compiling import interruptible
from jaxev._engine.moves import Method, Noise, Rung, moved, tuned
from jaxev._engine.points import point_at
from jaxev._engine.state import Chains, Domain, Fault, Ladder, Run, put, select, take
from jaxev._model.target import Target
from jaxev._reference.mixture import Mixture, Shape

# Where a flow extrapolates, the posterior can be far narrower than the step that suits its bulk, and no chain would
# ever enter. So in some sweeps of a block the top rung takes this many times as many steps.
FINENESS = np.array([1, 1, 3, 1, 1, 1, 9, 1])
BLOCK = len(FINENESS)  # the most sweeps in one call


class Task(NamedTuple):
    sweeps: Array
    tuning: Array  # the step sizes
    fine: Array  # see `FINENESS`
    annealing: Array  # then the rungs are populations at one temperature, and nothing is swapped
    draws: Array | None  # (sweeps × ladders, dimension), from the prior, for the textbook ladder


class Block(NamedTuple):
    chains: Chains
    steps: Array
    log_weights: Array  # (sweeps, rungs, ladders)
    top: Chains  # (sweeps, ladders)
    acceptance: Array  # in the last move
    evaluations: Array
    fault: Fault


def sweep(run: Run, target: Target, method: Method, shape: Shape, task: Task) -> Block:
    return _sweeps(target, run.domain, run.reference, run.chains, run.ladder, run.fault, run.keys, method, shape, task)


@interruptible
def _sweeps(
    target: Target,
    domain: Domain,
    reference: Mixture,
    chains: Chains,
    ladder: Ladder,
    fault: Fault,
    keys: Array,
    method: Method,
    shape: Shape,
    task: Task,
) -> Block:
    rungs, ladders, d = chains.point.x.shape
    model, reference = functools.partial(point_at, target, domain), reference.pared(shape)

    def one_sweep(time: Array, carry: tuple[Block, Array]) -> tuple[Block, Array]:
        def draw(k: Array, normals: Array) -> Array:
            return normals.at[k].set(jax.random.normal(varied(keys[-1], jnp.stack([time, k])), normals.shape[1:]))

        def move(k: Array, block: Block) -> Block:
            fine = task.fine & (k == ladder.rungs - 1)
            fineness, fresh = jnp.where(fine, jnp.asarray(FINENESS)[time], 1), (k == 0) & ~task.annealing
            rung = Rung(ladder.betas[k], block.steps[k], task.annealing | method.textbook, fresh, fineness)
            old = take(block.chains, k)
            if task.draws is not None:
                x = jnp.where(fresh, task.draws.reshape(BLOCK, ladders, d)[time], old.point.x)
                old = Chains.of(old.point._replace(x=x), old.log_weight, old.age)
            new, acceptance, evaluations, in_bulk = moved(method, model, reference, old, rung, Noise.of(normals[k], d))
            step = jnp.where(task.tuning & (fineness == 1), tuned(method, rung, acceptance), rung.step)
            return block._replace(
                chains=put(block.chains, k, new),
                steps=block.steps.at[k].set(step),
                log_weights=block.log_weights.at[time, k].set(new.log_weight),
                acceptance=acceptance,
                evaluations=block.evaluations + evaluations,
                fault=block.fault.note(new.point.x, jnp.where(in_bulk, new.point.log_like, 0)),
            )

        def swap(pair: Array, chains: Chains) -> Chains:
            k = first + 2 * pair
            both = jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, k, 2), chains)
            log_odds = (ladder.betas[k + 1] - ladder.betas[k]) * (both.log_weight[0] - both.log_weight[1])
            both = select(
                (jnp.log(Noise.of(normals[k], d).chances[:, 0]) < log_odds)[None],
                take(both, slice(None, None, -1)),
                both,
            )
            return jax.tree.map(lambda a, new: jax.lax.dynamic_update_slice_in_dim(a, new, k, 0), chains, both)

        # In a loop of its own, because the compiler would copy the generator's code into every use of its numbers.
        normals = jax.lax.fori_loop(0, ladder.rungs, draw, carry[1])
        block = jax.lax.fori_loop(0, ladder.rungs, move, carry[0])
        first = jnp.where(ladder.rungs > 2, time % 2, 0)
        top = put(block.top, time, take(block.chains, ladder.rungs - 1))
        chains = jax.lax.fori_loop(0, (ladder.rungs - first) // 2 * ~task.annealing, swap, block.chains)
        return block._replace(top=top, chains=chains), normals

    top, zero = jax.tree.map(lambda a: jnp.zeros((BLOCK, *a.shape[1:]), a.dtype), chains), jnp.zeros(())
    block = Block(chains, ladder.steps, jnp.zeros((BLOCK, rungs, ladders)), top, zero, zero, fault)
    normals = jnp.zeros((rungs, ladders, Noise.size(d, shape.split)))
    return jax.lax.fori_loop(0, task.sweeps, one_sweep, (block, normals))[0]

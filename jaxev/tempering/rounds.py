"""A round of the ladder: tune it for some blocks, then freeze it and measure."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.model.target import Target
from jaxev.tempering import integration
from jaxev.tempering.compiled import compiled, select, update
from jaxev.tempering.kernels import tuned
from jaxev.tempering.scout import reservoir_row
from jaxev.tempering.state import BLOCK, POOL_ROWS, SAMPLE_ROWS, Ladder, Pool, Run, Samples, Stage
from jaxev.tempering.sweep import Block, Order, log_swap_odds, sweep

HOPELESS = -30.0  # a swap this unlikely comes from a zero likelihood, which no spacing would help


def tune(target: Target, run: Run) -> Run:
    return _adapt(*_block(target, run))


def sample(target: Target, run: Run) -> Run:
    return _record(*_block(target, run))


def _block(target: Target, run: Run) -> tuple[Run, Block]:
    run, order, key = _open(run)
    return run, sweep(target, run.plan, run.reference, run.ladder, run.chains, order, key)


@compiled
def _open(run: Run) -> tuple[Run, Order, Array]:
    """Begin a round, if none is under way."""
    run, key = run.split()
    rungs = len(run.ladder.betas)
    beginning = (run.stage == Stage.TUNE) & (run.round.tuning == 0)

    heights = jnp.arange(1, rungs + 1) / rungs
    betas = jnp.where(run.ladder.fixed, run.ladder.betas, heights)
    if run.plan.textbook:
        betas = jnp.where(run.ladder.fixed, betas, jnp.minimum(run.scout.first_beta, 1 / rungs) ** (1 - heights))
    step = run.scout.step_size
    first = update(run.ladder, betas=betas, steps=step, effort=run.plan.kernel.effort(step))
    ladder = select(beginning & (run.round.number == 0), first, run.ladder)

    # A state needs about two sweeps for each rung to cross the ladder and return.
    planned = jnp.maximum(run.round.planned, 2 * BLOCK * -(-rungs // BLOCK))
    tuning = jnp.maximum(2 * -(-rungs // BLOCK), planned // (8 * BLOCK))
    opened = update(run.round, number=run.round.number + 1, tuning=tuning, planned=planned, lifetime=0)
    round_ = select(beginning, opened, run.round)
    return run._replace(ladder=ladder, round=round_), Order(jnp.array(BLOCK, run.scout.sweeps.dtype), jnp.array(False)), key


def _after(run: Run, block: Block) -> Run:
    fault = select(run.fault.found, run.fault, block.fault)
    round_ = update(run.round, lifetime=run.round.lifetime + BLOCK)
    return update(run, chains=block.chains, fault=fault, evaluations=run.evaluations + block.evaluations, round=round_)


def _rejections(ladder: Ladder, ratio: Array) -> Array:
    odds = log_swap_odds(ladder.with_zero(), ratio)
    counted = odds > HOPELESS
    rejected = jnp.where(counted, -jnp.expm1(jnp.minimum(odds, 0)), 0).sum(axis=(0, 2))
    return (rejected + 1) / (counted.sum(axis=(0, 2)) + 1)


def respaced(ladder: Ladder, rungs: int) -> tuple[Array, Array]:
    """Temperatures between which swaps would be rejected equally often, and step sizes for them."""
    betas = ladder.with_zero()
    # Rejections saturate as rungs part; this is the distance that they stand for between Gaussians.
    barrier = jnp.pad(jnp.cumsum(jax.scipy.special.erfinv(jnp.clip(ladder.rejections, 0.01, 0.99))), (1, 0))
    scale = jnp.log(betas + betas[1])
    placed = jnp.interp(barrier[-1] * jnp.arange(1, rungs + 1) / rungs, barrier, scale)
    return (jnp.exp(placed) - betas[1]).at[-1].set(1), jnp.interp(placed, scale[1:], ladder.steps)


@compiled
def _adapt(run: Run, block: Block) -> Run:
    """Tune the step sizes and the temperatures. The last block of tuning changes no temperature, and sets the anchor."""
    run, trace = _after(run, block), block.trace
    tuning = run.round.tuning - 1
    steps = tuned(run.plan.kernel, run.ladder.steps, trace.acceptance.mean(axis=(0, 2)))
    ladder = update(run.ladder, steps=steps, rejections=_rejections(run.ladder, trace.ratio))
    betas, steps = select(ladder.fixed | (tuning == 0), (ladder.betas, steps), respaced(ladder, len(steps)))
    ladder = update(ladder, betas=betas, steps=steps, effort=run.plan.kernel.effort(steps[len(steps) // 2 :].mean()))

    anchor = integration.anchor(run.ladder.with_zero(), trace.ratio, trace.log_like[:, -1])
    empty = jax.tree.map(jnp.zeros_like, run.round.tally)
    round_ = update(run.round, tuning=tuning, anchor=anchor, tally=empty, earlier=empty)
    return update(run, stage=jnp.where(tuning == 0, Stage.SAMPLE, Stage.TUNE), ladder=ladder, round=round_)


@compiled
def _record(run: Run, block: Block) -> Run:
    run, key = _after(run, block).split()
    trace, before = block.trace, run.round.tally
    tally = integration.add(before, run.round.anchor, run.ladder.with_zero(), trace.ratio, trace.log_like[:, -1])
    rejections = run.ladder.rejections + (_rejections(run.ladder, trace.ratio) - run.ladder.rejections) * BLOCK / tally.sweeps

    sample_key, pool_key = jax.random.split(key)
    seen = before.sweeps + jnp.arange(BLOCK)
    samples = _keep(run.samples, Samples(trace.x[:, -1], trace.log_like[:, -1], trace.ratio[:, -1]), reservoir_row(sample_key, seen, SAMPLE_ROWS))
    snapshots = Pool(trace.x[::2], trace.log_target[::2], trace.ratio[::2, 1:], trace.ratio[::2, 1:])
    pool = _keep(run.pool, snapshots, reservoir_row(pool_key, seen[::2] // 2, POOL_ROWS))
    return update(
        run,
        stage=jnp.where(tally.sweeps >= run.round.planned, Stage.JUDGE, Stage.SAMPLE),
        ladder=run.ladder._replace(rejections=rejections),
        round=run.round._replace(tally=tally),
        samples=samples,
        pool=pool,
    )


def _keep(kept: Pool | Samples, new: Pool | Samples, rows: Array) -> Pool | Samples:
    # Of two sweeps that want one row the later has it, whatever order the device writes in.
    overwritten = jnp.triu(rows[:, None] == rows, 1).any(1)
    return jax.tree.map(lambda a, b: a.at[jnp.where(overwritten, len(a), rows)].set(b, mode="drop"), kept, new)

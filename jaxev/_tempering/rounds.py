"""A round of the ladder: tune it for some blocks, then freeze it and measure."""

import jax

from jaxev._arrays import Array, branch, put, select, uniform, update, xp
from jaxev._engine.kernels import tuned
from jaxev._model.target import Target
from jaxev._tempering import integration
from jaxev._tempering.diagnostics import stale_share
from jaxev._tempering.scout import reservoir_row
from jaxev._tempering.seams import cross_seams
from jaxev._tempering.state import BLOCK, POOL_ROWS, Ladder, Pool, Run, Samples, Stage
from jaxev._tempering.sweep import Block, log_swap_odds, sweep

FLUSHED = 0.08
HOPELESS = -30.0  # a swap this unlikely comes from a zero likelihood, which no spacing would help


def advance(target: Target, run: Run) -> Run:
    """One block, to tune or to measure."""
    run = branch((run.stage == Stage.TUNE) & (run.round.tuning == 0), lambda: _begin(run), lambda: run)
    run, block = _block(target, run)
    return branch(run.round.tuning > 0, lambda: _adapt(run, block), lambda: _record(run, block))


def _block(target: Target, run: Run) -> tuple[Run, Block]:
    run, key = branch(run.edges.periodic.any(), lambda: cross_seams(target, run), lambda: run).split()
    block = sweep(target, run, key, xp.array(BLOCK), annealing=False)
    fault = select(run.fault.found, run.fault, block.fault)
    round_ = update(run.round, lifetime=run.round.lifetime + BLOCK)
    evaluations = run.evaluations + block.evaluations
    return update(run, chains=block.chains, fault=fault, evaluations=evaluations, round=round_), block


def _begin(run: Run) -> Run:
    rungs = len(run.ladder.betas)
    betas = heights = xp.arange(1, rungs + 1) / rungs
    if run.plan.textbook:
        betas = xp.minimum(run.scout.first_beta, 1 / rungs) ** (1 - heights)
    betas, step = xp.where(run.ladder.fixed, run.ladder.betas, betas), run.scout.step_size
    first = update(run.ladder, betas=betas, steps=step, effort=run.kernel.effort(step))

    # The blocks that a state needs to climb the ladder and return.
    crossing, settled = -(-2 * rungs // BLOCK), run.round.settled
    planned = xp.maximum(run.round.planned, xp.where((settled > 0) & (not run.frugal), 1, max(crossing, 2)) * BLOCK)
    tuning = xp.where(settled > 0, 2 - settled, xp.maximum(crossing, planned // (8 * BLOCK)))
    round_ = update(run.round, number=run.round.number + 1, tuning=tuning, planned=planned, lifetime=0, settled=0)
    return run._replace(ladder=select(run.round.number == 0, first, run.ladder), round=round_)


def _rejections(ladder: Ladder, ratio: Array) -> Array:
    odds = log_swap_odds(ladder.with_zero(), ratio)
    counted = odds > HOPELESS
    rejected = xp.where(counted, -xp.expm1(xp.minimum(odds, 0)), 0).sum(axis=(0, 2))
    return (rejected + 1) / (counted.sum(axis=(0, 2)) + 1)


def respaced(ladder: Ladder, rungs: int) -> tuple[Array, Array]:
    """Temperatures between which swaps would be rejected equally often, and step sizes for them."""
    betas = ladder.with_zero()
    # Rejections saturate as rungs part; this is about the distance that they stand for between Gaussians.
    barrier = xp.pad(xp.cumsum(xp.sqrt(-xp.log1p(-(xp.clip(ladder.rejections, 0.01, 0.99) ** 2)))), (1, 0))
    scale = xp.log(betas + betas[1])
    placed = xp.interp(barrier[-1] * xp.arange(1, rungs + 1) / rungs, barrier, scale)
    return put(xp.exp(placed) - betas[1], rungs - 1, 1), xp.interp(placed, scale[1:], ladder.steps)


def _adapt(run: Run, block: Block) -> Run:
    """Tune the step sizes and the temperatures. The last such block changes no temperature, and sets the anchor."""
    # Measuring waits, for a while, until the states that the round began with have been flushed out.
    flushing = (stale_share(run) > FLUSHED) & (run.round.lifetime < 2 * run.round.planned + 2 * len(run.ladder.betas))
    tuning = xp.maximum(run.round.tuning - 1, flushing)
    steps = tuned(run.kernel, run.ladder.steps, block.acceptance.mean(axis=(0, 2)))
    ladder = update(run.ladder, steps=steps, rejections=_rejections(run.ladder, block.ratio))
    betas, steps = select(ladder.fixed | (tuning == 0), (ladder.betas, steps), respaced(ladder, len(steps)))
    ladder = update(ladder, betas=betas, steps=steps, effort=run.kernel.effort(steps[len(steps) // 2 :].mean()))

    anchor = integration.anchor(run.ladder.with_zero(), block.ratio, block.log_like[:BLOCK, -1])
    empty = jax.tree.map(xp.zeros_like, run.round.tally)
    round_ = update(run.round, tuning=tuning, anchor=anchor, tally=empty, earlier=empty)
    return update(run, stage=xp.where(tuning == 0, Stage.SAMPLE, Stage.TUNE), ladder=ladder, round=round_)


def _record(run: Run, block: Block) -> Run:
    run, key = run.split()
    before = run.round.tally
    tally = integration.add(before, run.round.anchor, run.ladder.with_zero(), block.ratio, block.log_like[:BLOCK, -1])
    rejections = (
        run.ladder.rejections + (_rejections(run.ladder, block.ratio) - run.ladder.rejections) * BLOCK / tally.sweeps
    )

    chances = uniform(key, 2, BLOCK)
    seen = before.sweeps + xp.arange(BLOCK)
    samples = _keep(
        run.samples,
        Samples(block.x[:BLOCK, -1], block.log_like[:BLOCK, -1], block.ratio[:, -1]),
        reservoir_row(chances[0], seen, len(run.samples.x)),
    )
    snapshots = Pool(block.x[:BLOCK:2], block.log_target[:BLOCK:2], block.ratio[::2, 1:], block.ratio[::2, 1:])
    pool = _keep(run.pool, snapshots, reservoir_row(chances[1, ::2], seen[::2] // 2, POOL_ROWS))
    return update(
        run,
        stage=xp.where(tally.sweeps >= run.round.planned, Stage.JUDGE, Stage.SAMPLE),
        ladder=run.ladder._replace(rejections=rejections),
        round=run.round._replace(tally=tally),
        samples=samples,
        pool=pool,
    )


def _keep(kept: Pool | Samples, new: Pool | Samples, rows: Array) -> Pool | Samples:
    # Of two sweeps that want one row the later has it, whatever order the device writes in.
    overwritten = xp.triu(rows[:, None] == rows, 1).any(1)
    return jax.tree.map(lambda a, b: put(a, xp.where(overwritten, len(a), rows), b), kept, new)

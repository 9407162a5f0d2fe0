"""Changing a run's numbers of rungs and ladders. That changes its shapes, so only the host can do it."""

import jax
import numpy as np

from jaxev._arrays import Array, update, xp
from jaxev._statistics import standard_error
from jaxev._tempering import devices, integration, rounds
from jaxev._tempering.state import BLOCK, LEAST_LADDERS, RUNGS, Run, Stage, new_run

MAX_RUNGS = 128
CROWDED = 0.45  # the mean share of swaps rejected, above which more rungs pay
WORTH_WIDENING = 512  # sweeps still to come, which repay compiling a wider block


def crowded(run: Run) -> Array:
    ladder = run.ladder
    return ~ladder.fixed & (ladder.rejections.mean() > CROWDED) & (len(ladder.betas) < MAX_RUNGS)


def worth_widening(run: Run) -> Array:
    _, ladders, d = run.chains.x.shape
    return (_sweeps_needed(run) > WORTH_WIDENING) & (2 * ladders <= devices.room(run.plan.devices, d))


def _sweeps_needed(run: Run) -> Array:
    return run.kept * xp.square(standard_error(run.estimate.log_z) / run.goal.error)


def grown(run: Run) -> Run:
    """An ordinary run in place of a shortcut that failed; or else the run with more rungs, or more ladders."""
    rungs, ladders, d = run.chains.x.shape
    if run.frugal:
        return new_run(run.plan, run.goal, run.edges, run.key, np.ones(RUNGS))._replace(evaluations=run.evaluations)
    if crowded(run):
        return _reshaped(run, 2 * rungs, max(ladders // 2, LEAST_LADDERS))
    factor = min(devices.room(run.plan.devices, d) / ladders, 4 * _sweeps_needed(run) / WORTH_WIDENING)
    return _reshaped(run, rungs, ladders * 2 ** int(np.log2(factor)))


def _reshaped(run: Run, rungs: int, ladders: int) -> Run:
    """New chains begin as copies, which the next round's tuning flushes out."""
    old_rungs, old_ladders, _ = run.chains.x.shape
    ladder = run.ladder
    betas, steps = (ladder.betas, ladder.steps) if rungs == old_rungs else rounds.respaced(ladder, rungs)
    blank = new_run(run.plan, run.goal, run.edges, run.key, betas, bool(ladder.fixed), ladders)
    lanes = np.ix_(np.arange(rungs) * old_rungs // rungs, np.arange(ladders) % old_ladders)
    planned = BLOCK * np.ceil(run.round.planned * old_ladders / ladders / BLOCK)
    round_ = run.round._replace(anchor=blank.round.anchor, tally=blank.round.tally, earlier=blank.round.earlier)
    return run._replace(
        stage=np.array(int(Stage.TUNE if run.plan.textbook else Stage.REFIT)),
        ladder=blank.ladder._replace(steps=steps, effort=ladder.effort),
        chains=jax.tree.map(lambda a: a[lanes], run.chains),
        pool=jax.tree.map(lambda a: a[:, *lanes], run.pool),
        samples=jax.tree.map(lambda a, new: a.reshape(new.shape), run.samples, blank.samples),
        estimate=jax.tree.map(
            lambda a: integration.folded(a, LEAST_LADDERS).repeat(ladders // LEAST_LADDERS), run.estimate
        ),
        kept=np.array(min(run.kept, len(run.samples.x)) * old_ladders // ladders),
        round=update(round_, planned=planned),
    )

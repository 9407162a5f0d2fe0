"""After some sweeps: stop, carry on, or adapt and begin a new round."""

import jax.numpy as jnp

from jaxev.tempering import integration
from jaxev.tempering.compiled import compiled, select, update
from jaxev.tempering.diagnostics import effective_samples, failed_checks
from jaxev.tempering.state import BLOCK, HISTORY_ROWS, Check, Run, Stage

MAX_RUNGS = 128
CROWDED = 0.45  # the mean share of swaps rejected, above which more rungs pay
WORTH_REFITTING = 0.6  # the variance of log(posterior / reference)
WORTH_BENDING = 1.0
MAX_BENDS = 3
MAX_BENT_DIMENSION = 512


@compiled
def judge(run: Run) -> Run:
    round_, ladder, (rungs, _, d) = run.round, run.ladder, run.chains.x.shape
    sweeps = round_.tally.sweeps
    estimate = integration.estimate(round_.tally, round_.anchor)
    error = integration.standard_error(estimate.log_z)
    failed = failed_checks(run, estimate)

    log_z = integration.rung_log_z(round_.tally, round_.anchor)
    pool = run.pool._replace(log_weight=integration.log_weights(ladder.betas, log_z[1:], run.pool.ratio))
    top = pool.ratio[:, -1]
    mismatch = jnp.zeros(()) if run.plan.textbook else top.var()
    # Refitting goes on for as long as it helps: a poor reference hides its own mistakes.
    improving = (mismatch > WORTH_REFITTING) & (mismatch < 0.7 * round_.mismatch)

    samples = jnp.minimum(run.goal.effective_samples / effective_samples(estimate, sweeps), 3)
    shortfall = jnp.nan_to_num(1.1 * jnp.maximum((error / run.goal.error) ** 2, samples), nan=jnp.inf)
    shortfall = jnp.maximum(shortfall, jnp.where(failed[Check.UNFINISHED] | failed[Check.ROUND_TRIPS], 2, 1.25))
    stuck = failed[Check.ROUND_TRIPS] & (sweeps > 12 * rungs) & ~failed[Check.UNFINISHED]
    suspect = stuck | failed[Check.DISAGREEMENT] | failed[Check.TAIL]
    troubled = (suspect | failed[Check.DRIFT] | failed[Check.GAP] | failed[Check.LATE_MODES]) & ~failed[Check.UNFINISHED]
    anew = improving | troubled | (shortfall > 6)

    grow = anew & ~improving & ~ladder.fixed & (ladder.rejections.mean() > CROWDED) & (rungs < MAX_RUNGS)
    bend = (mismatch > WORTH_BENDING) & (round_.bends < MAX_BENDS) & (1 < d <= MAX_BENT_DIMENSION)
    only_leg = failed[Check.PRIOR_LEG] & ~anew & ~failed[Check.UNFINISHED]
    hopeless = failed[Check.GAP] & ladder.fixed & (round_.number > 1)
    finished = (~failed.at[Check.NO_SUPPORT].set(False).any() & ~improving) | hopeless
    stage = jnp.select(
        [finished, only_leg, ~anew, grow, jnp.array(run.plan.textbook), bend],
        [Stage.DONE, Stage.DRAW, Stage.SAMPLE, Stage.GROW, Stage.TUNE, Stage.BEND],
        Stage.REFIT,
    )

    # A new round is judged halfway too, which gives the check on drift something to compare with.
    growth = jnp.where(anew, jnp.where(improving, 1, jnp.clip(shortfall / 2, 1, 4)), jnp.minimum(shortfall, 4))
    planned = BLOCK * jnp.ceil(sweeps * growth / BLOCK)
    onward = update(round_, planned=planned, earlier=round_.tally, mismatch=jnp.where(anew, mismatch, round_.mismatch))
    search = run.search._replace(planned=run.search.passes + (suspect | failed[Check.LATE_MODES]))
    restarted = update(run.scout, attempt=run.scout.attempt + 1, draws=0, alive=0)
    row = jnp.stack([run.evaluations, estimate.log_z.mean(), error])
    return update(
        run,
        stage=stage,
        scout=select(only_leg, restarted, run.scout),
        search=search,
        round=select(finished, round_, onward),
        pool=pool,
        estimate=estimate,
        failed=failed,
        history=run.history.at[jnp.minimum(run.judged, HISTORY_ROWS - 1)].set(row),
        judged=run.judged + 1,
    )

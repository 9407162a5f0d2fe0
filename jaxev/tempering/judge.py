"""After some sweeps: stop, carry on, or adapt and begin a new round."""

from jaxev.arrays import put, select, update, xp
from jaxev.tempering import integration
from jaxev.tempering.adaptation import worth_bending
from jaxev.tempering.diagnostics import effective_samples, failed_checks
from jaxev.tempering.state import BLOCK, HISTORY_ROWS, Check, Run, Stage

MAX_RUNGS = 128
CROWDED = 0.45  # the mean share of swaps rejected, above which more rungs pay
WORTH_REPLACING, WORTH_REFITTING, WORTH_SEARCHING = 0.15, 0.6, 3.0  # the variance of log(posterior / reference)


def judge(run: Run) -> Run:
    round_, ladder, rungs = run.round, run.ladder, len(run.ladder.betas)
    sweeps = round_.tally.sweeps
    estimate = integration.estimate(round_.tally, round_.anchor)
    error = integration.standard_error(estimate.log_z)
    failed = failed_checks(run, estimate)

    log_z = integration.rung_log_z(round_.tally, round_.anchor)
    pool = run.pool._replace(log_weight=integration.log_weights(ladder.betas, log_z[1:], run.pool.ratio))
    top = pool.ratio[:, -1]
    mismatch = xp.zeros(()) if run.plan.textbook else xp.pi / 2 * xp.mean(abs(top - top.mean())) ** 2
    # Refitting goes on for as long as it helps: a poor reference hides its own mistakes.
    improving = (mismatch > WORTH_REFITTING) & (mismatch < 0.7 * round_.mismatch)
    # The first reference was fitted to the scout's population, whose errors the chains would be slow to forget.
    improving |= (
        (round_.number == 1) & (round_.earlier.sweeps == 0) & (top.var() > WORTH_REPLACING) & (not run.plan.textbook)
    )

    samples = xp.minimum(run.goal.effective_samples / effective_samples(estimate, sweeps), 3)
    shortfall = xp.nan_to_num(1.1 * xp.maximum((error / run.goal.error) ** 2, samples), nan=xp.inf)
    shortfall = xp.maximum(shortfall, xp.where(failed[Check.UNFINISHED] | failed[Check.ROUND_TRIPS], 2, 1.25))
    stuck = failed[Check.ROUND_TRIPS] & (sweeps > 12 * rungs) & ~failed[Check.UNFINISHED]
    suspect = stuck | failed[Check.DISAGREEMENT] | failed[Check.TAIL]
    troubled = failed[Check.DRIFT] | (
        (suspect | failed[Check.GAP] | failed[Check.LATE_MODES]) & ~failed[Check.UNFINISHED]
    )
    anew = improving | troubled | (shortfall > 6)

    grow = anew & ~improving & ~ladder.fixed & (ladder.rejections.mean() > CROWDED) & (rungs < MAX_RUNGS)
    bend = worth_bending(run, xp.maximum(mismatch, 2 * suspect)) & ((round_.number > 1) | (top.var() > 5))
    only_leg = failed[Check.PRIOR_LEG] & ~anew & ~failed[Check.UNFINISHED]
    hopeless = failed[Check.GAP] & ladder.fixed & (round_.number > 1)
    finished = (~put(failed, Check.NO_SUPPORT, False).any() & ~improving) | hopeless
    stage = xp.select(
        [finished, only_leg, ~anew, grow, xp.array(run.plan.textbook), bend],
        [Stage.DONE, Stage.DRAW, Stage.SAMPLE, Stage.GROW, Stage.TUNE, Stage.BEND],
        Stage.REFIT,
    )

    # A new round is judged halfway too, which gives the check on drift something to compare with.
    growth = xp.where(anew, xp.where(improving, 1, xp.clip(shortfall / 2, 1, 4)), xp.minimum(shortfall, 4))
    planned = BLOCK * xp.ceil(sweeps * growth / BLOCK)
    onward = update(round_, planned=planned, earlier=round_.tally, mismatch=xp.where(anew, mismatch, round_.mismatch))
    onward = update(onward, previous=xp.where(anew, xp.stack([estimate.log_z.mean(), error]), round_.previous))
    search = run.search._replace(
        planned=run.search.passes + (suspect | failed[Check.LATE_MODES] | (mismatch > WORTH_SEARCHING))
    )
    restarted = update(run.scout, attempt=run.scout.attempt + 1, draws=0, alive=0)
    row = xp.stack([run.evaluations, estimate.log_z.mean(), error])
    return update(
        run,
        stage=stage,
        scout=select(only_leg, restarted, run.scout),
        search=search,
        round=select(finished, round_, onward),
        pool=pool,
        estimate=estimate,
        failed=failed,
        history=put(run.history, xp.minimum(run.judged, HISTORY_ROWS - 1), row),
        judged=run.judged + 1,
        kept=sweeps,
    )

"""After some sweeps: stop, carry on, or adapt and begin a new round."""

from jaxev._arrays import Array, branch, put, select, update, xp
from jaxev._statistics import standard_error
from jaxev._tempering import growth, integration
from jaxev._tempering.adaptation import worth_bending
from jaxev._tempering.diagnostics import STALE_SHARE, effective_samples, failed_checks, stale_share
from jaxev._tempering.scout import restarted
from jaxev._tempering.state import BLOCK, HISTORY_ROWS, Check, Run, Stage

# In a shorter round the ladders' estimates are skewed, so that a high log Z comes with too small an error. Only a
# warm start, whose first part is a single block, trades that for speed.
SWEEPS_A_RUNG, FEWEST_SWEEPS, AMPLE_SWEEPS = 8, 32, 64
SHORTCUT_ROUNDS = 3

# Thresholds on the variance of log(posterior / reference).
WORTH_REPLACING, WORTH_REFITTING, WORTH_SEARCHING, WORTH_BENDING_EARLY = 0.15, 1.2, 3.0, 5.0
TOO_POOR_FOR_SHORTCUT = 0.6


def judge(run: Run) -> Run:
    run = _assessed(run)
    failed, begun = run.failed, ~run.failed[Check.UNFINISHED]
    shortfall, improving = _shortfall(run), _improving(run)
    troubled = failed[Check.DRIFT] | (begun & (_suspect(run) | failed[Check.GAP] | failed[Check.LATE_MODES]))
    # More work cannot enlarge the support, nor close a gap between temperatures that the user chose.
    passed = ~put(failed, Check.NO_SUPPORT, False).any() & ~improving
    hopeless = failed[Check.GAP] & run.ladder.fixed & (run.round.number > 1)

    def carry_on() -> Run:
        least = min(max(SWEEPS_A_RUNG * len(run.ladder.betas), FEWEST_SWEEPS), AMPLE_SWEEPS)
        planned = xp.maximum(_sweeps(run, xp.minimum(shortfall, 4)), least * (run.kept > BLOCK) * ~begun)
        longer = update(run.round, planned=planned, earlier=run.round.tally)
        again = restarted(run._replace(scout=update(run.scout, attempt=run.scout.attempt + 1)))
        return select(begun & failed[Check.PRIOR_LEG], again, update(run, stage=Stage.SAMPLE, round=longer))

    if run.frugal and (troubled or _mismatch(run)[1] > TOO_POOR_FOR_SHORTCUT or run.round.number > SHORTCUT_ROUNDS):
        return update(run, stage=Stage.GROW)
    return branch(
        passed | hopeless,
        lambda: update(run, stage=Stage.DONE),
        lambda: branch(improving | troubled | (shortfall > 6), lambda: _new_round(run), carry_on),
    )


def _assessed(run: Run) -> Run:
    """The run with its estimate, its checks and its pool's weights brought up to date."""
    tally, anchor = run.round.tally, run.round.anchor
    estimate = integration.estimate(tally, anchor)
    log_weight = integration.log_weights(run.ladder.betas, integration.rung_log_z(tally, anchor)[1:], run.pool.ratio)
    row = xp.stack([run.evaluations, estimate.log_z.mean(), standard_error(estimate.log_z)])
    return update(
        run,
        pool=run.pool._replace(log_weight=log_weight),
        estimate=estimate,
        failed=failed_checks(run, estimate),
        history=put(run.history, xp.minimum(run.judged, HISTORY_ROWS - 1), row),
        judged=run.judged + 1,
        kept=tally.sweeps,
    )


def _mismatch(run: Run) -> tuple[Array, Array]:
    """The variance of log(posterior / reference): a robust one, and the plain one. Zero if the reference is fixed."""
    ratio = xp.zeros(1) if run.plan.textbook else run.pool.ratio[:, -1]
    return xp.pi / 2 * xp.mean(abs(ratio - ratio.mean())) ** 2, ratio.var()


def _improving(run: Run) -> Array:
    """Whether to refit. That goes on for as long as it helps, because a poor reference hides its own mistakes."""
    robust, plain = _mismatch(run)
    # The first reference was fitted to the scout's population, whose errors the chains would be slow to forget.
    doubtful = ((plain > WORTH_REPLACING) | run.reference.flow.pivots.any()) & (not run.frugal)
    first = (run.round.number == 1) & (run.round.earlier.sweeps == 0) & doubtful
    return first | ((robust > WORTH_REFITTING) & (robust < 0.7 * run.round.mismatch))


def _suspect(run: Run) -> Array:
    """Whether some chains seem to sit in mass that the reference misses."""
    stuck = (stale_share(run) > STALE_SHARE) & (run.kept > 12 * len(run.ladder.betas))
    return stuck | run.failed[Check.DISAGREEMENT] | run.failed[Check.TAIL]


def _shortfall(run: Run) -> Array:
    """How many times longer the round should be."""
    error = standard_error(run.estimate.log_z)
    samples = xp.minimum(run.goal.effective_samples / effective_samples(run.estimate, run.kept), 3)
    needed = xp.nan_to_num(1.1 * xp.maximum((error / run.goal.error) ** 2, samples), nan=xp.inf)
    return xp.maximum(needed, xp.where(run.failed[Check.UNFINISHED] | run.failed[Check.ROUND_TRIPS], 2, 1.25))


def _sweeps(run: Run, factor: Array) -> Array:
    return BLOCK * xp.ceil(run.kept * factor / BLOCK)


def _new_round(run: Run) -> Run:
    improving, suspect, (robust, plain) = _improving(run), _suspect(run), _mismatch(run)
    grow = ~improving & (growth.crowded(run) | (growth.worth_widening(run) & (not run.frugal)))
    bend = worth_bending(run, xp.maximum(robust, 2 * suspect)) & (
        (run.round.number > 1) | (plain > WORTH_BENDING_EARLY)
    )
    # Each round's samples reach further into the tails that a flow extrapolates.
    bend |= run.reference.flow.pivots.any()
    refit = Stage.TUNE if run.plan.textbook else xp.where(bend, Stage.BEND, Stage.REFIT)
    search = suspect | run.failed[Check.LATE_MODES] | (robust > WORTH_SEARCHING)

    # The round is first judged at half the length that it should need, so that drift has something to show against.
    planned = _sweeps(run, xp.where(improving, 1, xp.clip(_shortfall(run) / 2, 1, 4)))
    previous = xp.stack([run.estimate.log_z.mean(), standard_error(run.estimate.log_z)])
    return update(
        run,
        stage=xp.where(grow, Stage.GROW, refit),
        # A peak was dismissed because the reference covered it, which the next one may not.
        search=update(run.search, planned=run.search.passes + search, dismissed=xp.nan),
        round=update(run.round, planned=planned, mismatch=robust, previous=previous),
    )

"""After some sweeps: estimate, check, and then stop, carry on, or refit and begin a new round."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.adaptation import mismatch
from jaxev._engine.compiling import step
from jaxev._engine.rounds import stale_share
from jaxev._engine.state import POPULATIONS, Assessment, Check, Run, select
from jaxev._engine.sweep import BLOCK
from jaxev._statistics import standard_error

WIDEST_GAP = 0.8  # the share of swaps that may be rejected between two rungs
STALE_SHARE = 0.01  # of the chains may be older than the round
DRIFT_SIGMAS = 3.5
ODD_LADDER_PULL = 0.7  # on the mean, in standard errors
TAIL_WITNESSES = 8
FEWEST_SWEEPS = 32  # in a shorter round the ladders' estimates are skewed, and a high one has too small an error
FITTING_SWEEPS = 64  # give a fit all the samples that it can use
PATIENCE = 24  # sweeps for each rung, after which states that have made no round trip count as stuck
LONGEST_SHORTFALL = 6  # a round that needs more than this many times its sweeps repays a new fit
WORTH_REFITTING = 0.3  # the variance of the log weights


@step
def assess(run: Run, _: Array) -> Run:
    sweeps = run.round.sums.sweeps
    new = update(run.assessment, sweeps=sweeps)._replace(**_estimates(run, run.round.sums))
    failed = _failed_checks(run, new)
    misfit = mismatch(run.samples.log_weight, jnp.arange(len(run.samples.age))[:, None] < sweeps)

    # Fitting goes on for as long as it helps, because a poor reference hides its own mistakes.
    helping = (misfit > WORTH_REFITTING) & ((misfit < 0.75 * run.fitting.before) | (run.round.number < 3))
    improving = helping | (run.reference.has_flows & (sweeps < FITTING_SWEEPS))
    # More work cannot enlarge the support.
    done = ~improving & ~failed.at[Check.NO_SUPPORT].set(False).any() & (sweeps >= FEWEST_SWEEPS)

    stuck = failed[Check.ROUND_TRIPS] & (sweeps > PATIENCE * run.ladder.rungs)
    suspect = stuck | failed[jnp.array([Check.DISAGREEMENT, Check.TAIL, Check.PRIOR_LEG, Check.LATE_MODES])].any()
    too_few = jnp.minimum(run.goal.effective_samples / effective_samples(run, new), 3)
    shortfall = 1.1 * jnp.maximum((standard_error(new.log_z) / run.goal.error) ** 2, too_few)
    refitting = ~done & (
        improving | suspect | failed[Check.DRIFT] | failed[Check.GAP] | ~(shortfall < LONGEST_SHORTFALL)
    )

    longer = sweeps * jnp.clip(jnp.nan_to_num(shortfall), jnp.where(failed[Check.ROUND_TRIPS], 2, 1.25), 4)
    longer = jnp.maximum(BLOCK * jnp.ceil(longer / BLOCK), FEWEST_SWEEPS)
    next_round = jnp.where(improving & (sweeps >= FITTING_SWEEPS), sweeps, 2 * sweeps)
    return update(
        run,
        assessment=update(new, failed=failed, done=done),
        round=update(
            run.round, begun=~refitting, planned=jnp.where(done, sweeps, jnp.where(refitting, next_round, longer))
        ),
        fitting=select(refitting, update(run.fitting, due=True, before=misfit), run.fitting),
        search=update(run.search, planned=run.search.passes + (suspect & ~done)),
    )


def _estimates(run: Run, sums: mbar.Sums) -> dict[str, Array]:
    first, second = sums.log_like / sums.sweeps
    top = run.ladder.rungs - 1
    return {
        "log_z": run.ladder.log_z[top] + mbar.corrections(sums)[:, top],
        "mean_log_like": run.round.log_like + first,
        "var_log_like": second - 2 * first * first.mean() + first.mean() ** 2,
    }


def effective_samples(run: Run, estimate: Assessment) -> Array:
    """How many independent draws would fix the posterior mean of log L as well, but no more than are kept."""
    kept = jnp.minimum(len(estimate.log_z) * estimate.sweeps, run.samples.age.size)
    variance = estimate.var_log_like.mean()
    # A likelihood that is flat to within rounding says nothing about the count.
    return jnp.where(variance < 1e-9, kept, jnp.minimum(kept, variance / standard_error(estimate.mean_log_like) ** 2))


def _failed_checks(run: Run, estimate: Assessment) -> Array:
    error, leg, (_, ladders, d) = standard_error(estimate.log_z), run.annealing, run.chains.point.x.shape
    failed = {
        Check.NO_SUPPORT: estimate.failed[Check.NO_SUPPORT],
        Check.ERROR: ~(error <= run.goal.error),
        Check.SAMPLES: ~(effective_samples(run, estimate) >= run.goal.effective_samples),
        Check.GAP: run.round.sums.rejection_rates.max() > WIDEST_GAP,
        Check.ROUND_TRIPS: stale_share(run) > STALE_SHARE,
        Check.DRIFT: _drifts(run),
        Check.DISAGREEMENT: _odd_ladder(run, estimate.log_z),
        Check.TAIL: _thin_tail(run),
        # An unconverged leg usually reads low, so only a high one counts. Its variance is a lower limit, and
        # fitting the metric to the population that it moves adds a bias of up to d / N at each step.
        Check.PRIOR_LEG: leg.log_z - estimate.log_z.mean()
        > 0.3 + leg.steps * d / (POPULATIONS * ladders) + 4 * jnp.sqrt(4 * leg.variance + error**2),
        Check.LATE_MODES: run.search.finding,
    }
    return jnp.stack([failed[check] for check in Check])


def _drifts(run: Run) -> Array:
    """Whether log Z or the mean log L differs between the two halves of the round."""
    earlier = _estimates(run, run.round.earlier)
    later = _estimates(run, jax.tree.map(jnp.subtract, run.round.sums, run.round.earlier))
    changes = (later[name] - earlier[name] for name in ("log_z", "mean_log_like"))
    return jnp.stack([abs(change.mean()) > DRIFT_SIGMAS * standard_error(change) + 1e-6 for change in changes]).any()


def _odd_ladder(run: Run, log_z: Array) -> Array:
    """Whether one ladder lies so far from the others that their scatter is no guide to the error."""
    deviations = abs(log_z - log_z.mean())
    others = jnp.sqrt((deviations @ deviations - deviations.max() ** 2) / (len(log_z) - 2))
    pull = deviations.max() / len(log_z)
    return pull > jnp.maximum(ODD_LADDER_PULL * others / len(log_z) ** 0.5, run.goal.error / 4)


def _thin_tail(run: Run) -> Array:
    """Whether enough mass to matter has very high log weights, and is seen by too few ladders to weigh it."""
    log_weight = run.samples.log_weight
    kept = (jnp.arange(len(log_weight)) < run.round.sums.sweeps)[:, None]
    low, middle, high = jnp.quantile(log_weight[:BLOCK], jnp.array([0.25, 0.5, 0.75]))
    far = kept & (log_weight > middle + 4 + 5 * (high - low))
    return (jnp.mean(far, where=kept) > run.goal.error / 8) & (far.any(0).sum() < TAIL_WITNESSES)

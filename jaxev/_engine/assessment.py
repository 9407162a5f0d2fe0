"""After some sweeps: estimate, check, and then stop, carry on, or refit and begin a new round."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.adaptation import mismatch
from jaxev._engine.compiling import step
from jaxev._engine.rounds import stale_share
from jaxev._engine.state import Assessment, Check, Run, Start, select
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
NECK_ROUNDS = 9  # by which a flow has reached as far down a neck as it will
LONGEST_SHORTFALL = 6  # a round that needs more than this many times its sweeps repays a new fit
WORTH_REFITTING, TOO_POOR_FOR_SHORTCUT, AWKWARD = 0.3, 0.6, 2.0  # the variance of the log weights
INCURABLE = np.isin(np.arange(len(Check)), [Check.NO_SUPPORT, Check.NO_ROOM])
SUSPICIOUS = np.isin(np.arange(len(Check)), [Check.DISAGREEMENT, Check.TAIL, Check.LATE_MODES])


@step
def assess(run: Run) -> Run:
    sweeps, settings = run.round.sums.sweeps, run.settings
    new = run.assessment._replace(sweeps=sweeps, **_estimates(run, run.round.sums))
    misfit = ~settings.textbook * mismatch(run.samples.log_weight, jnp.arange(len(run.samples.age))[:, None] < sweeps)
    unseen = run.fitting.steered * run.fitting.unseen.sum()
    failed = _failed_checks(run, new, unseen, run.fitting.steered & ((misfit > AWKWARD) | run.reference.has_flows))

    # Fitting goes on for as long as it helps, because a poor reference hides its own mistakes.
    helping = (misfit > WORTH_REFITTING) & ((misfit < 0.75 * run.fitting.before) | (run.round.number < 3))
    improving = helping | ((run.reference.has_flows | _has_postponed(run)) & (sweeps < FITTING_SWEEPS))
    hopeless = failed[Check.GAP] & (settings.rungs > 0) & (run.round.number > 1)
    hopeless |= failed[Check.NECK] & (run.round.number >= NECK_ROUNDS)
    done = ~improving & ~(failed & ~INCURABLE).any() & (sweeps >= FEWEST_SWEEPS) | hopeless & ~improving

    stuck = (stale_share(run, run.round.lifetime) > STALE_SHARE) & (
        sweeps > jnp.maximum(PATIENCE, 4 * run.ladder.rungs) * run.ladder.rungs
    )
    suspect = (stuck | (failed & SUSPICIOUS).any()) & ~improving
    too_few = jnp.minimum(run.goal.effective_samples / effective_samples(run, new), 3)
    shortfall = 1.1 * jnp.maximum(
        standard_error(new.log_z) ** 2 / jnp.maximum(run.goal.error**2 - unseen**2, 0), too_few
    )
    troubled = suspect | failed[Check.DRIFT] | failed[Check.GAP] | failed[Check.LATE_MODES]
    refitting = ~done & (improving | troubled | ~(shortfall < LONGEST_SHORTFALL))
    lost = failed[Check.PRIOR_LEG] & ~refitting & ~done
    again = lost | (settings.expensive & (suspect | (misfit > TOO_POOR_FOR_SHORTCUT)))

    longer = sweeps * jnp.clip(jnp.nan_to_num(shortfall), jnp.where(failed[Check.ROUND_TRIPS], 2, 1.25), 4)
    longer = jnp.maximum(BLOCK * jnp.ceil(longer / BLOCK), FEWEST_SWEEPS)
    next_round = jnp.where(improving & (sweeps >= FITTING_SWEEPS), sweeps, 2 * sweeps)
    # The first search waits for a round, by which time the reference says better what is new.
    searching = (suspect | run.search.finding | (run.search.passes == 0)) & ~done & ~settings.textbook
    return run._replace(
        start=jnp.where(again, Start.AGAIN, run.start),
        annealing=run.annealing._replace(attempt=run.annealing.attempt + lost),
        assessment=_noted(run, new._replace(log_z=_with_error(new.log_z, unseen), failed=failed, done=done & ~again)),
        round=run.round._replace(
            begun=~refitting, planned=jnp.where(done, sweeps, jnp.where(refitting, next_round, longer))
        ),
        fitting=select(refitting & ~settings.textbook, update(run.fitting, due=True, before=misfit), run.fitting),
        search=run.search._replace(planned=run.search.passes + searching, log_z=new.log_z.mean()),
    )


def _noted(run: Run, new: Assessment) -> Assessment:
    row = jnp.stack([run.evaluations, new.log_z.mean(), standard_error(new.log_z)])
    return new._replace(number=new.number + 1, history=new.history.at[new.number].set(row, mode="clip"))


def _with_error(values: Array, more: Array) -> Array:
    """Spread out, so that their standard error has this much added in quadrature."""
    return values.mean() + (values - values.mean()) * jnp.hypot(1, more / (standard_error(values) + 1e-30))


def _has_postponed(run: Run) -> Array:
    return run.search.postponed.max() > -jnp.inf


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


def _failed_checks(run: Run, estimate: Assessment, unseen: Array, awkward: Array) -> Array:
    error, leg = standard_error(estimate.log_z), run.annealing
    failed = {
        Check.NO_SUPPORT: estimate.failed[Check.NO_SUPPORT],
        Check.ERROR: ~(jnp.hypot(error, unseen) <= run.goal.error),
        Check.SAMPLES: ~(effective_samples(run, estimate) >= run.goal.effective_samples),
        Check.GAP: run.round.sums.rejection_rates.max() > WIDEST_GAP,
        # Where the reference is poor, chains need two round trips to find what it misses.
        Check.ROUND_TRIPS: stale_share(run, jnp.where(awkward, run.round.sums.sweeps / 2, run.round.lifetime))
        > STALE_SHARE,
        Check.DRIFT: _drifts(run),
        Check.DISAGREEMENT: _odd_ladder(run, estimate.log_z),
        Check.TAIL: _thin_tail(run),
        # An unconverged leg usually reads low, so only a high one counts. Its variance is a lower limit, and
        # fitting the metric to the population that it moves adds a bias of up to d / N at each step.
        Check.PRIOR_LEG: leg.log_z - estimate.log_z.mean()
        > 0.3 + leg.steps * run.dimension / run.batch + 4 * jnp.sqrt(4 * leg.variance + error**2),
        Check.LATE_MODES: run.search.finding | _has_postponed(run),
        Check.NO_ROOM: run.search.full,
        Check.NECK: unseen >= run.goal.error,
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

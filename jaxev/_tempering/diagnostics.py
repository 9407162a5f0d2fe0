"""The checks that decide whether an evidence is reliable."""

import jax

from jaxev._arrays import Array, xp
from jaxev._statistics import standard_error
from jaxev._tempering import integration
from jaxev._tempering.integration import Estimate
from jaxev._tempering.state import SAMPLES, Check, Run

WIDEST_GAP = 0.8  # the share of swaps that may be rejected between two rungs
STALE_SHARE = 0.01  # of the chains may be older than the round
AWKWARD = 2.0  # the variance of log(posterior / reference)
AWKWARD_TRIPS = 2
DRIFT_SIGMAS = 3.5
ODD_LADDER_PULL = 0.7  # on the mean, in standard errors
TAIL_WITNESSES = 8


def effective_samples(estimate: Estimate, sweeps: Array) -> Array:
    """How many independent draws would fix the posterior mean of log L as well, but no more than are kept."""
    kept = xp.minimum(len(estimate.log_z) * sweeps, SAMPLES)
    # A likelihood that is flat to within rounding says nothing about the count.
    flat = estimate.var_log_like.mean() < 1e-9
    return xp.where(
        flat, kept, xp.minimum(kept, estimate.var_log_like.mean() / standard_error(estimate.mean_log_like) ** 2)
    )


def stale_share(run: Run) -> Array:
    """The share of the chains whose state has not been replaced from β = 0 since the round began."""
    return xp.mean(run.chains.age >= run.round.lifetime)


def _hasty(run: Run) -> Array:
    """Whether an awkward posterior has had too few round trips for the chains to find what the reference misses."""
    awkward = run.reference.flow.pivots.any() | (run.pool.ratio[:, -1].var() > AWKWARD)
    longest = xp.quantile(run.chains.age, 1 - STALE_SHARE)
    return awkward & (run.round.tally.sweeps < AWKWARD_TRIPS * longest) & (not run.plan.textbook)


def _drifts(run: Run) -> Array:
    """Whether log Z or the mean log L differs between the sweeps judged before and those since."""
    round_ = run.round
    earlier = integration.estimate(round_.earlier, round_.anchor)
    later = integration.estimate(jax.tree.map(xp.subtract, round_.tally, round_.earlier), round_.anchor)
    changes = later.log_z - earlier.log_z, later.mean_log_like - earlier.mean_log_like
    return xp.any(xp.stack([xp.abs(c.mean()) > DRIFT_SIGMAS * standard_error(c) + 1e-6 for c in changes]))


def _odd_ladder(run: Run, log_z: Array) -> Array:
    """Whether one ladder lies so far from the others that their scatter is no guide to the error."""
    deviations = xp.abs(log_z - log_z.mean())
    others = xp.sqrt((xp.sum(deviations**2) - deviations.max() ** 2) / (len(log_z) - 2))
    pull = deviations.max() / len(log_z)
    return pull > xp.maximum(ODD_LADDER_PULL * others / len(log_z) ** 0.5, run.goal.error / 4)


def _thin_tail(run: Run) -> Array:
    """Whether enough mass to matter lies far out in log(posterior / reference), seen by too few ladders to weigh it."""
    rows, ladders = run.samples.ratio.shape
    kept = (xp.arange(rows) < run.round.tally.sweeps)[:, None]
    low, middle, high = xp.quantile(run.samples.ratio[:8], xp.array([0.25, 0.5, 0.75]))
    far = kept & (run.samples.ratio > middle + 4 + 5 * (high - low))
    return (far.sum() / (kept.sum() * ladders) > run.goal.error / 8) & (far.any(0).sum() < TAIL_WITNESSES)


def failed_checks(run: Run, estimate: Estimate) -> Array:
    sweeps, scout = run.round.tally.sweeps, run.scout
    error, (rungs, ladders, d) = standard_error(estimate.log_z), run.chains.x.shape
    previous, previous_error = run.round.previous
    moved = abs(estimate.log_z.mean() - previous) > DRIFT_SIGMAS * xp.hypot(error, previous_error)
    failed = {
        Check.UNFINISHED: run.round.earlier.sweeps == 0,
        Check.NO_SUPPORT: run.failed[Check.NO_SUPPORT],
        Check.ERROR: ~(error <= run.goal.error),
        Check.SAMPLES: ~(effective_samples(estimate, sweeps) >= run.goal.effective_samples),
        Check.GAP: run.ladder.rejections.max() > WIDEST_GAP,
        Check.ROUND_TRIPS: (stale_share(run) > STALE_SHARE) | _hasty(run),
        Check.DRIFT: moved | ((run.round.earlier.sweeps > 0) & _drifts(run)),
        Check.DISAGREEMENT: _odd_ladder(run, estimate.log_z),
        Check.TAIL: _thin_tail(run),
        # An unconverged leg usually reads low, so only a high one counts. Its variance is a lower limit, and
        # fitting the metric to the population that it moves adds a bias of up to d / N at each step.
        Check.PRIOR_LEG: scout.log_z - estimate.log_z.mean()
        > 0.3 + scout.steps * d / (rungs * ladders) + 4 * xp.sqrt(4 * scout.variance + error**2),
        Check.LATE_MODES: run.search.finding,
    }
    return xp.stack([failed[check] for check in Check])

"""What a run has found, in the terms of a result. This is all that the host fetches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._engine import mbar
from jaxev._engine.assessment import effective_samples
from jaxev._engine.compiling import bookkeeping
from jaxev._engine.search import least_basin
from jaxev._engine.state import Run
from jaxev._model.parts import MOST


class Findings(NamedTuple):
    x: Array  # samples, ladder after ladder, with fair labels
    log_like: Array
    effective_samples: Array
    betas: Array
    integrand: Array
    swap_rates: Array
    trapezoid: Array
    stepping_stone: Array
    prior_leg: Array
    log_support: Array
    log_support_error: Array
    least_basin: Array
    history: Array


def findings(run: Run) -> Findings:
    """Without the room that the run has not used."""
    found, rungs, assessment = jax.device_get((_padded(run), run.ladder.rungs, run.assessment))
    kept = assessment.sweeps if assessment.number else 0
    return found._replace(
        x=np.concatenate(found.x[:, :kept]),
        log_like=np.concatenate(found.log_like[:, :kept]),
        betas=found.betas[:rungs],
        integrand=found.integrand[:rungs],
        swap_rates=found.swap_rates[: max(rungs - 1, 0)],
        history=found.history[: assessment.number],
    )


@bookkeeping
def _padded(run: Run) -> Findings:
    ladder, sums, leg = run.ladder, run.round.sums, run.annealing
    point = jax.tree.map(lambda a: a.swapaxes(0, 1), run.samples.point)
    ranks = jax.random.uniform(run.keys[1], (*point.log_like.shape, MOST))
    shuffled = jax.vmap(jax.vmap(run.domain.order.relabelled, (None, 0, 0)), (None, 0, 0))
    integrand, trapezoid, stepping_stone = mbar.textbook_estimates(sums, ladder.betas, ladder.log_z, ladder.rungs)
    return Findings(
        x=shuffled(run.edges.rows, point.x, ranks),
        log_like=point.log_like,
        effective_samples=effective_samples(run, run.assessment),
        betas=ladder.betas,
        integrand=integrand,
        swap_rates=1 - sums.rejection_rates,
        trapezoid=trapezoid,
        stepping_stone=stepping_stone,
        prior_leg=jnp.where(leg.beta == 1, leg.log_z, jnp.nan),
        log_support=jnp.log(leg.alive / leg.draws),
        log_support_error=jnp.sqrt(1 / leg.alive - 1 / leg.draws),
        least_basin=least_basin(run),
        history=run.assessment.history,
    )

"""What a run has found, in the terms of a result. This is all that the host fetches."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._engine import mbar
from jaxev._engine.annealing import particles
from jaxev._engine.assessment import effective_samples
from jaxev._engine.compiling import bookkeeping
from jaxev._engine.search import least_basin
from jaxev._engine.state import Run
from jaxev._reference.mixture import Mixture


class Findings[Values: (Array, np.ndarray)](NamedTuple):
    x: Values  # samples, ladder after ladder
    log_like: Values
    effective_samples: Values
    betas: Values
    integrand: Values
    swap_rates: Values
    trapezoid: Values
    stepping_stone: Values
    prior_leg: Values
    log_support: Values
    log_support_error: Values
    least_basin: Values
    history: Values
    particles: Values
    sort_key: Values  # see `Target.ordered_by`
    several: Values  # modes


def findings(run: Run) -> Findings[np.ndarray]:
    """Without the room that the run has not used."""
    found, rungs, assessment = jax.device_get((_padded(run), run.ladder.rungs, run.assessment))
    kept, rungs = assessment.sweeps if assessment.number else 0, max(rungs, 2)
    return found._replace(
        x=np.concatenate(found.x[:, :kept]),
        log_like=np.concatenate(found.log_like[:, :kept]),
        betas=found.betas[:rungs],
        integrand=found.integrand[:rungs],
        swap_rates=found.swap_rates[: rungs - 1],
        history=found.history[: assessment.number],
    )


@bookkeeping
def _padded(run: Run) -> Findings[Array]:
    ladder, sums, leg = run.ladder, run.round.sums, run.annealing
    point = jax.tree.map(lambda a: a.swapaxes(0, 1), run.samples.point)
    integrand, trapezoid, stepping_stone = mbar.textbook_estimates(sums, ladder.betas, ladder.log_z, ladder.rungs)
    return Findings(
        x=point.x,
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
        particles=particles(run.chains.point).x,
        sort_key=jnp.where(run.domain.order.active, run.domain.order.key[0], -1),
        several=(run.reference.size > 1) | run.reference.has_splits,
    )


def log_reference(reference: Mixture, x: Array) -> Array:
    return reference.log_density(x)

"""Fitting the reference to the samples, between rounds."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine.compiling import step
from jaxev._engine.state import POPULATIONS, Run, rows, select, take
from jaxev._reference.fitting import Pool, refitted
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Shape

POOL = 4096  # samples
HELD_OUT = 4  # one ladder in so many
WORTH_SHAPING = 1.0  # the variance of the log weights that Gaussians leave
LEAST_FLOWING_SHARE = 0.12  # of the mass, for a component to be given a flow
LEAST_STRUCTURE = 0.2  # the share of the mismatch that comes from skew, or from a few coordinates
POWER_STEPS = 8  # towards the direction that fits worst
MOST_FLOWING = 8  # components. In a larger mixture a flow would slow every one


def needs_refit(run: Run) -> Array:
    return run.fitting.due & ~run.settings.textbook


def pool(run: Run) -> Pool:
    """The samples of the last assessment; at first, the annealed population."""
    point = take(run.samples.point, slice(max(POOL // run.ladders, POPULATIONS)))
    filled = jnp.arange(len(point.x))[:, None] < run.assessment.sweeps
    point = rows(select(filled, point, take(point, slice(1))))
    log_target = jnp.where(filled.repeat(run.ladders), point.log_target, -jnp.inf)
    return Pool(point.x, point.score, log_target, jnp.arange(len(point.x)) % HELD_OUT == 0)


def mismatch(log_weights: Array, used: Array) -> Array:
    """A robust variance of log(posterior / reference): about twice their Kullback-Leibler divergence."""
    return jnp.pi / 2 * jnp.mean(abs(log_weights - log_weights.mean(where=used)), where=used) ** 2


@step
def refit(run: Run, shape: Shape) -> Run:
    """Fit what has a closed form. Flows are then trained if they are in use, or a mismatch is large or persists."""
    points = pool(run)
    new = refitted(run.reference.pared(shape), points, run.keys[1])
    after = mismatch(points.log_target - new.log_density(points.x), jnp.isfinite(points.log_target))
    reference = run.reference.with_parts(new)
    concentration, skew = _structure(new.at(0).gaussian, points)
    steered = (reference.size > 1) | ~(concentration < LEAST_STRUCTURE)
    poor = after > jnp.clip(run.fitting.before / 2, WORTH_SHAPING, 3 * WORTH_SHAPING)
    training = reference.has_flows | (poor & (steered | (skew > LEAST_STRUCTURE * after)))
    steered = jnp.where(reference.has_flows, run.fitting.steered, steered)
    untrained = training & (reference.log_weights > np.log(LEAST_FLOWING_SHARE)) & (run.round.number > 0)
    untrained &= reference.size <= MOST_FLOWING
    return run._replace(
        reference=reference,
        fitting=update(run.fitting, due=False, untrained=untrained, steered=steered, after=after),
    )


def _structure(gaussian: Gaussian, points: Pool) -> tuple[Array, Array]:
    """What a flow could mend: roughly the share of the misfit in a few directions, and the variance from skew."""
    z, used = gaussian.whiten(points.x), jnp.isfinite(points.log_target)[:, None]
    residual = z + gaussian.mix(gaussian.scale * points.score)
    residual = jnp.where(used, residual, 0)

    def sharpen(_: Array, axis: Array) -> Array:
        axis = (residual @ axis) @ residual
        return axis / jnp.linalg.norm(axis)

    misfit = jnp.sum(residual**2, axis=0)
    axis = jax.lax.fori_loop(0, POWER_STEPS, sharpen, jax.nn.one_hot(misfit.argmax(), len(misfit)))
    concentration = 4 * jnp.sum((residual @ axis) ** 2) / misfit.sum()
    return concentration, jnp.sum(jnp.mean(residual * (z**2 - 1), axis=0, where=used) ** 2) / 6

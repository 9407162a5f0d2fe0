"""Starting from a reference in place of the prior: that of an earlier run, on a model that has changed a little."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine import annealing
from jaxev._engine.compiling import bookkeeping, step
from jaxev._engine.points import evaluate
from jaxev._engine.state import Point, Run, Start, take
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape

# Effective shares of the reference's draws.
LEAST_OVERLAP = 0.1  # below which the run begins afresh
STEADY_OVERLAP = 0.6  # above which the reference stays as it is


def resumed(old: Run, new: Run) -> Run:
    """A blank run with the reference of a finished one."""
    warm = new._replace(domain=old.domain, reference=old.reference, start=jnp.array(Start.WARM, int))
    fitting = new.fitting._replace(unseen=old.fitting.unseen, steered=old.fitting.steered)
    return warm._replace(fitting=fitting, annealing=new.annealing._replace(metric=old.annealing.metric))


def is_warm(run: Run) -> Array:
    return run.start == Start.WARM


def resample(run: Run, target: Target, shape: Shape) -> Run:
    """Weight draws from the reference to the posterior. They take the place of the annealed particles."""
    x, log_q = _draws(run, shape)
    return _resampled(run, evaluate(run, target, x), log_q)


@bookkeeping
def _draws(run: Run, shape: Shape) -> tuple[Array, Array]:
    reference = run.reference.pared(shape)
    x, own, _ = reference.draws(run.keys[5], 2 * run.batch)
    return x, jnp.maximum(reference.log_density(x), own)


@step
def _resampled(run: Run, drawn: Point, log_q: Array) -> Run:
    weight = jax.nn.softmax(jnp.where(log_q > -jnp.inf, drawn.log_target - log_q, -jnp.inf))
    overlap = 1 / (weight @ weight) / len(weight)
    run = annealing.with_particles(run, take(drawn, annealing.systematic(run.keys[6], weight, run.batch)))
    draws = jnp.maximum(run.annealing.draws, annealing.ENOUGH_ALIVE)
    alive = jnp.maximum(run.annealing.alive, annealing.ENOUGH_ALIVE)
    return annealing.as_samples(run.charged(len(weight)))._replace(
        start=jnp.where(overlap > LEAST_OVERLAP, Start.ANNEALING, Start.AGAIN),
        annealing=update(run.annealing, draws=draws, alive=alive, settled=annealing.SETTLING_STEPS + 1, log_z=-jnp.inf),
        fitting=run.fitting._replace(due=overlap < STEADY_OVERLAP),
    )

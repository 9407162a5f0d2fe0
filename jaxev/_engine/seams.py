"""A periodic coordinate is cut open at a seam, which local moves cannot cross. This move crosses it."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine.compiling import bookkeeping, step
from jaxev._engine.points import evaluate
from jaxev._engine.state import Chains, Point, Run, put, select, take
from jaxev._model.chart import gap_to_bound
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape


def cross(run: Run, target: Target, shape: Shape) -> Run:
    """Offer each top chain its mirror image in the nearest seam. Twice is no change, so Metropolis's rule holds."""
    return _crossed(run, shape, evaluate(run, target, _mirrored(run)))


@bookkeeping
def _mirrored(run: Run) -> Array:
    x = run.chains.point.x[run.ladder.rungs - 1]
    gap = jnp.where(run.edges.periodic, gap_to_bound(x, run.domain.chart.sharpness)[0], jnp.inf)
    return jnp.where(run.edges.periodic & (jnp.arange(run.dimension) == jnp.argmin(gap, axis=1)[:, None]), -x, x)


@step
def _crossed(run: Run, shape: Shape, new: Point) -> Run:
    top = run.ladder.rungs - 1
    old, log_q = (
        take(run.chains, top),
        jnp.where(run.settings.textbook, new.log_prior, run.reference.pared(shape).log_density(new.x)),
    )
    crossing = jnp.log(jax.random.uniform(run.keys[3], (run.ladders,))) < new.log_target - old.point.log_target
    chains = select(crossing, Chains.of(new, new.log_target - log_q, old.age), old)
    return run.charged(run.ladders)._replace(chains=put(run.chains, top, chains))

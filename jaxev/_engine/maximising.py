"""The posterior's maxima, from many starts. Steps are measured by the annealing's metric."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxev._engine.compiling import bookkeeping, compiled, iterate
from jaxev._engine.points import Count, depths, hasty, in_order, reaching, score_cost, width_for, with_scores
from jaxev._engine.state import Domain, Point, Run, take
from jaxev._model.reach import STRIDE
from jaxev._model.target import Target
from jaxev._modes.maximise import Lanes, Maxima, advanced, lanes_for
from jaxev._reference.gaussian import Gaussian

BLIND_LANES = 32  # where each gradient takes d + 1 calls


class _Progress(NamedTuple):
    lanes: Lanes
    order: Array  # of the lanes, the busy ones first
    x: Array  # their next trials, in that order
    busy: Array
    going: Array
    gradients: Array  # so far


def maximised(run: Run, target: Target, starts: Array, launching: int, most_steps: int) -> tuple[Run, Maxima]:
    lanes = Count(min(len(starts), run.batch if target.differentiable else BLIND_LANES))
    metric, width = run.annealing.metric, width_for(run, target, lanes.value)
    # A step may pass through the walls that keep exchangeable parts in order.
    free = run._replace(domain=run.domain._replace(order=run.domain.order.lifted(), depth=jnp.array(jnp.inf, float)))

    def advance(state: _Progress) -> _Progress:
        x, near = (state.x, None) if target.depth is None else _near(target, run.domain, metric, state)
        return _advanced(metric, state, with_scores(free, target, x, metric, state.busy), near, width)

    state = iterate(lambda state: state.going, advance, _begun(run, starts, lanes, launching, most_steps))
    evaluations, maxima = _ended(run, state, score_cost(run, target))
    maxima = maxima._replace(x=in_order(run, target, maxima.x))
    return reaching(run._replace(evaluations=evaluations), target, maxima.x, maxima.value), maxima


def _position(metric: Gaussian, z: Array) -> Array:
    return metric.mean + metric.scale * metric.mix(z)


def _progress(metric: Gaussian, lanes: Lanes, gradients: Array) -> _Progress:
    order = jnp.argsort(~lanes.busy)
    return _Progress(
        lanes, order, _position(metric, lanes.trials[order]), lanes.busy.sum(), lanes.busy.any(), gradients
    )


@bookkeeping
def _begun(run: Run, starts: Array, lanes: Count, launching: int, most_steps: int) -> _Progress:
    metric = run.annealing.metric
    return _progress(metric, lanes_for(metric.whiten(starts), lanes.value, launching, most_steps), jnp.zeros((), int))


@hasty
def _near(target: Target, domain: Domain, metric: Gaussian, state: _Progress) -> tuple[Array, Array]:
    """Each lane goes into the prior's tail only as fast as it has been rising there."""
    climbs = take(state.lanes.climbs, state.order)
    own = STRIDE + 2 * depths(target, domain.chart, _position(metric, climbs.position))
    near = depths(target, domain.chart, state.x) <= jnp.where(jnp.isfinite(climbs.value), own, domain.depth)
    return jnp.where(near[:, None], state.x, metric.mean), near


@compiled
def _advanced(metric: Gaussian, state: _Progress, points: Point, near: Array | None, width: Count) -> _Progress:
    values = points.log_target if near is None else jnp.where(near, points.log_target, -jnp.inf)
    found = take((values, metric.mix(metric.scale * points.score)), jnp.argsort(state.order))
    return _progress(metric, advanced(state.lanes, *found), state.gradients - -state.busy // width.value * width.value)


@bookkeeping
def _ended(run: Run, state: _Progress, each: int) -> tuple[Array, Maxima]:
    maxima = state.lanes.maxima
    return run.evaluations + each * state.gradients, maxima._replace(x=_position(run.annealing.metric, maxima.x))

"""Fitting the reference to the samples, between rounds."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine.compiling import compiled, step
from jaxev._engine.points import points_at
from jaxev._engine.state import POPULATIONS, Point, Run, rows, select, take
from jaxev._model.target import Target
from jaxev._reference.fitting import Pool, refitted, with_flows_trained
from jaxev._reference.mixture import Component, Mixture, Shape
from jaxev._reference.splitting import flipped, split_component, with_splits

POOL = 4096  # samples
HELD_OUT = 4  # one ladder in so many
WORTH_SHAPING = 1.0  # the variance of the log weights that Gaussians leave
SEPARABLE = 3.0  # the change in log weight on moving to the other branch; a place between modes has far more
TRAININGS = 2  # in each fit, each with new probes
# A fit is too narrow in the hyperparameters, and its samples cannot tell. So it is used with heavier tails than it
# has, and trained on probes from still heavier ones. See `Flow.with_tails`.
CAUTIOUS_TAILS, PROBING_TAILS = np.array([0, 0.3, 0.5]), np.array([0.6, 0.4, 0])


def needs_refit(run: Run) -> Array:
    return run.fitting.due


def needs_splits(run: Run) -> Array:
    return ~run.fitting.splits_tried & (run.fitting.after > WORTH_SHAPING) & (run.round.number == 0)


def needs_training(run: Run) -> Array:
    return run.fitting.trainings > 0


def pool(run: Run) -> Pool:
    """The samples of the last assessment; at first, the annealed population."""
    _, ladders = run.samples.age.shape
    point = take(run.samples.point, slice(max(POOL // ladders, POPULATIONS)))
    filled = jnp.arange(len(point.x))[:, None] < run.assessment.sweeps
    point = rows(select(filled, point, take(point, slice(1))))
    log_target = jnp.where(filled.repeat(ladders), point.log_target, -jnp.inf)
    return Pool(point.x, point.score, log_target, jnp.arange(len(point.x)) % HELD_OUT == 0)


def mismatch(log_weights: Array, used: Array) -> Array:
    """A robust variance of log(posterior / reference): about twice their Kullback-Leibler divergence."""
    return jnp.pi / 2 * jnp.mean(abs(log_weights - log_weights.mean(where=used)), where=used) ** 2


@step
def refit(run: Run, key: Array, shape: Shape) -> Run:
    """Fit what has a closed form. Flows are then trained if they are in use, or a large mismatch has not halved."""
    points = pool(run)
    new = refitted(_with_tails(run.reference.pared(shape), -CAUTIOUS_TAILS), points, key)
    after = mismatch(points.log_target - new.log_density(points.x), jnp.isfinite(points.log_target))
    trainings = TRAININGS * (run.reference.has_flows | (after > jnp.maximum(WORTH_SHAPING, run.fitting.before / 2)))
    reference = run.reference.with_parts(_with_tails(new, CAUTIOUS_TAILS))
    return update(run, reference=reference, fitting=update(run.fitting, due=False, trainings=trainings, after=after))


def split(run: Run, target: Target, _: Shape) -> Run:
    """Give two branches to each coordinate that has two peaks, if it can move between them by itself."""
    component, coordinates, x = _proposed_splits(run)
    return _with_splits(run, component, coordinates, points_at(target, run.chart, jnp.ones(()), x))


@compiled
def _proposed_splits(run: Run) -> tuple[Component, Array, Array]:
    x = run.samples.point.x[:POPULATIONS]
    component = split_component(rows(x))._replace(flow=None)
    split = component.second_shares > 0
    coordinates = jnp.argsort(~split)[jnp.arange(len(rows(x))) % jnp.maximum(split.sum(), 1)]
    return component, coordinates, jax.vmap(flipped, (None, 0, 0))(component, rows(x), coordinates).reshape(x.shape)


@step
def _with_splits(run: Run, _: Array, component: Component, coordinates: Array, moved: Point) -> Run:
    points = rows(take(run.samples.point, slice(POPULATIONS)))
    before, after = (point.log_target - jax.vmap(component.log_density)(point.x) for point in (points, rows(moved)))
    tried = coordinates[:, None] == jnp.arange(points.x.shape[1])
    separable = jnp.mean(tried * (abs(after - before) < SEPARABLE)[:, None], axis=0, where=tried) > 2 / 3
    kept = (component.second_shares > 0) & separable
    first = select(kept.any(), with_splits(component, kept, points.x), run.reference.at(0))
    fitting = update(run.fitting, due=kept.any(), splits_tried=True)
    return update(
        run, reference=run.reference.put(0, first), fitting=fitting, evaluations=run.evaluations + len(before)
    )


def train(run: Run, target: Target, shape: Shape) -> Run:
    shape = dataclasses.replace(shape, flowing=True)
    return _trained(run, points_at(target, run.chart, jnp.ones(()), _probes(run, shape)), shape)


@compiled
def _probes(run: Run, shape: Shape) -> Array:
    _, ladders, d = run.chains.point.x.shape
    probing = _with_tails(run.reference.pared(shape), PROBING_TAILS)
    return probing.draws(run.keys[1], POPULATIONS * ladders).reshape(-1, ladders, d)


@step
def _trained(run: Run, key: Array, probes: Point, shape: Shape) -> Run:
    probes, old = rows(probes), _with_tails(run.reference.pared(shape), -CAUTIOUS_TAILS)
    new = with_flows_trained(old, pool(run), Pool(probes.x, probes.score, probes.log_target, jnp.array(False)), key)
    return update(
        run,
        reference=run.reference.with_parts(_with_tails(new, CAUTIOUS_TAILS)),
        fitting=update(run.fitting, trainings=run.fitting.trainings - 1),
        evaluations=run.evaluations + len(probes.x),
    )


def _with_tails(mixture: Mixture, changes: np.ndarray) -> Mixture:
    if mixture.components.flow is None:
        return mixture
    flow = jax.vmap(lambda flow: flow.with_tails(changes))(mixture.components.flow)
    return mixture._replace(components=mixture.components._replace(flow=flow))

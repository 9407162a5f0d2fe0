"""Label switching: finding that parts of the model are exchangeable, and that their labellings are separate modes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import epsilon, update
from jaxev._engine.annealing import particles, recharted
from jaxev._engine.compiling import bookkeeping, step, when
from jaxev._engine.points import evaluate, prior_draws
from jaxev._engine.state import Point, Run, Start
from jaxev._model.chart import Chart
from jaxev._model.order import Order
from jaxev._model.parts import MOST
from jaxev._model.target import Target

DIP, SEPARATED_SHARE = 3.0, 0.25  # in log density, midway between two labellings; and the share that must have one
MOST_KEYS = 64


def is_untested(run: Run) -> Array:
    return ~run.domain.order.tested


def test(run: Run, target: Target) -> Run:
    """If they are, the run begins again with the parts in order."""
    for parts in target.parts:
        order = Order.of(parts, run.dimension)
        run = when(_is_free(run), functools.partial(_tested, target, order._replace(key=order.key[:MOST_KEYS])), run)
    return run._replace(domain=run.domain._replace(order=run.domain.order._replace(tested=jnp.array(True))))


@bookkeeping
def _is_free(run: Run) -> Array:
    return ~run.domain.order.active


def _tested(target: Target, order: Order, run: Run) -> Run:
    chart, x = _shared(run, order)
    alike = run._replace(domain=run.domain._replace(chart=chart))
    x = _relabellings(run, order, recharted(run, target, x, chart), prior_draws(alike, target, run.batch))
    points = evaluate(alike, target, x)
    return when(_switches_labels(run, points), lambda run: _ordered(run, order, points), run.charged(len(x)))


@bookkeeping
def _shared(run: Run, order: Order) -> tuple[Chart, Array]:
    return order.shared(run.edges.rows, run.domain.chart), particles(run.chains.point).x


@bookkeeping
def _relabellings(run: Run, order: Order, x: Array, draws: Array) -> Array:
    """Particles and prior draws; each with other labels; and the points midway between the particles' two."""
    own, index = jnp.concatenate([x, draws]), np.arange(MOST)
    chances = jax.random.uniform(run.keys[2], (len(own), MOST))
    first, second = jnp.argsort(jnp.where(index < order.parts, chances, 2))[:, :2, None].swapaxes(0, 1)
    swapped = jnp.where(index == first, second, jnp.where(index == second, first, index))
    # The particles swap one pair, which shows the dip. The draws are shuffled.
    ranks = jnp.where(np.arange(len(own))[:, None] < len(x), swapped, chances)
    other = jax.vmap(order.relabelled, (None, 0, 0))(run.edges.rows, own, ranks)
    return jnp.concatenate([own, other, (x + other[: len(x)]) / 2])


@bookkeeping
def _switches_labels(run: Run, points: Point) -> Array:
    own, other, midway = jnp.split(points.log_target, [2 * run.batch, 4 * run.batch])
    alike = jnp.allclose(own, other, rtol=epsilon() ** 0.65, atol=epsilon() ** 0.4)
    return alike & (jnp.mean(own[: run.batch] - midway > DIP) >= SEPARATED_SHARE)


@step
def _ordered(run: Run, order: Order, points: Point) -> Run:
    """By the key that leaves the particles least spread."""

    def log_volume(key: Array) -> Array:
        x = jax.vmap(order._replace(key=key).sorted, (None, 0))(run.edges.rows, points.x[: run.batch])
        return jnp.log(x.std(0)).sum()

    order = order._replace(key=order.key[jnp.argmin(jax.lax.map(log_volume, order.key))])
    return update(run, start=Start.AGAIN, domain=run.domain._replace(order=order))

"""The model at arbitrary points."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import epsilon, finite, varied
from jaxev._engine.compiling import compiled, interruptible, is_traced, when
from jaxev._engine.state import Domain, Point, Run, put
from jaxev._model.chart import Chart
from jaxev._model.program import Program
from jaxev._model.reach import allowed_depth
from jaxev._model.target import Switches, Target
from jaxev._reference.gaussian import Gaussian

FEW = 8  # points at a time, where each may be a slow call of plain Python

hasty = functools.partial(compiled, hasty=True)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Count:
    """A number that a program is compiled for."""

    value: int


def point_at(target: Target, domain: Domain, power: Array | float, x: Array) -> Point:
    """With the score of π·L^power. Any function of x is a valid force for a corrected move, so a NaN may be zero."""
    log_prior, log_like, grad_prior, grad_like = target.down_to(domain.depth).evaluate(x, domain.chart)
    if target.parts:
        log_prior, log_like = (
            log_prior + domain.order.log_labellings,
            jnp.where(domain.order.holds(x), log_like, -jnp.inf),
        )
    return Point(
        x, log_prior, log_like, finite(grad_prior) + finite(power * grad_like) if target.differentiable else x * jnp.nan
    )


def evaluate(run: Run, target: Target, x: Array, power: Array | float = 1.0, count: Array | None = None) -> Point:
    """At the first `count` rows of x, or a few more. At the others L is left as zero."""
    count, power = _as_array(len(x) if count is None else count), _as_array(power)
    width = width_for(run, target, len(x))
    if is_traced(run, target, x) or len(x) == run.batch:
        return _evaluated(target, run.domain, x, power, count, width)
    batches = (_batch(x, count, at, Count(run.batch)) for at in range(0, len(x), run.batch))
    return joined([_evaluated(target, run.domain, x, power, count, width) for x, count in batches], Count(len(x)))


def _as_array(value: Array | float) -> Array:
    """Without a weak type, for which a program would be compiled again."""
    return jax.device_put(np.array(value)) if isinstance(value, int | float) else value


def width_for(run: Run, target: Target, points: int) -> Count:
    """How many of so many points the model is given at once."""
    return Count(run.ladders if target.differentiable and points >= run.ladders else FEW)


@interruptible
def _evaluated(target: Target, domain: Domain, x: Array, power: Array, count: Array, width: Count) -> Point:
    size, d = x.shape
    x = jnp.pad(x, ((0, -size % width.value), (0, 0))).reshape(-1, width.value, d)

    def visit(index: Array, values: tuple[Array, ...]) -> tuple[Array, ...]:
        return put(values, index, jax.vmap(lambda x: point_at(target, domain, power, x))(x[index])[1:])

    none = jnp.zeros(x.shape[:2]), jnp.full(x.shape[:2], -jnp.inf, float), jnp.zeros_like(x)
    points = Point(x, *jax.lax.fori_loop(0, -(-count // width.value), visit, none))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[:size], points)


@hasty
def _batch(x: Array, count: Array, at: Array | int, size: Count) -> tuple[Array, Array]:
    return x.at[at + np.arange(size.value)].get(mode="fill", fill_value=0), jnp.clip(count - at, 0, size.value)


@hasty
def joined[Tree](batches: list[Tree], size: Count) -> Tree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts)[: size.value], *batches)


def with_scores(run: Run, target: Target, x: Array, frame: Gaussian, count: Array | None = None) -> Point:
    """If the model has no gradient they are differences along the frame's axes, at d + 1 times the cost."""
    if target.differentiable:
        return evaluate(run, target, x, count=count)
    x, count = _stencils(x, frame, _as_array(len(x) if count is None else count))
    return _differenced(evaluate(run, target, x, count=count), frame)


def score_cost(run: Run, target: Target) -> int:
    return 1 if target.differentiable else run.dimension + 1


@hasty
def _stencils(x: Array, frame: Gaussian, count: Array) -> tuple[Array, Array]:
    d = x.shape[1]
    steps = epsilon() ** (1 / 3) * frame.scale * frame.mix(jnp.eye(d + 1, d, -1))
    return (x[:, None] + steps).reshape(-1, d), count * (d + 1)


@hasty
def _differenced(points: Point, frame: Gaussian) -> Point:
    points = jax.tree.map(lambda a: a.reshape(-1, len(frame.mean) + 1, *a.shape[1:]), points)
    slopes = finite(points.log_target[:, 1:] - points.log_target[:, :1]) / epsilon() ** (1 / 3)
    return jax.tree.map(lambda a: a[:, 0], points)._replace(score=frame.mix(slopes, -1) / frame.scale)


def prior_draws(run: Run, target: Target, count: int, batch: Array | int = 0) -> Array:
    """Each `batch` of a step gives other draws."""
    size = count if is_traced(run, target) else run.batch
    keys, rest = (
        _keys(run.keys, _as_array(batch), Count(count), Count(size)),
        (run.domain.chart, target.switches),
    )
    parts = [_drawn(target.sampler, own, *rest) for own in keys]
    return in_order(run, target, parts[0] if count == size else joined(parts, Count(count)))


@hasty
def _keys(keys: Array, batch: Array, count: Count, size: Count) -> list[Array]:
    return list(jax.random.split(varied(keys[-2], batch), (-(-count.value // size.value), size.value)))


@hasty
def _drawn(sampler: Program, keys: Array, chart: Chart, switches: Switches) -> Array:
    return jax.vmap(sampler, (0, None, None))(keys, chart, switches)


def in_order(run: Run, target: Target, x: Array) -> Array:
    order = run.domain.order
    return when(order.active, lambda x: _sorted(run.domain, run.edges.rows, x), x) if target.parts else x


@hasty
def _sorted(domain: Domain, places: Array, x: Array) -> Array:
    return jax.vmap(domain.order.sorted, (None, 0))(places, x)


@hasty
def depths(target: Target, chart: Chart, x: Array) -> Array:
    assert target.depth is not None
    return jax.vmap(target.depth, (0, None, None))(x, chart, target.switches)


def reaching(run: Run, target: Target, x: Array, log_target: Array | float = 0.0) -> Run:
    """The run with room, in the prior's tails, to go on from those of these points that have a density."""
    if target.depth is None:
        return run
    return run._replace(domain=run.domain._replace(depth=_deepened(run.domain, target, x, log_target)))


@hasty
def _deepened(domain: Domain, target: Target, x: Array, log_target: Array | float) -> Array:
    found = depths(target, domain.chart, x.reshape(-1, x.shape[-1]))
    return jnp.maximum(domain.depth, allowed_depth(jnp.where(log_target > -jnp.inf, found, 0)))

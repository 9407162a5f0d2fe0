"""Climbs from many starts at once, and the shape of the posterior where they end."""

from typing import Any, NamedTuple

import jax

from jaxev._arrays import Array, branch, compiled, epsilon, finite, put, select, update, xp
from jaxev._model.chart import Chart
from jaxev._model.reach import STRIDE
from jaxev._model.target import Target
from jaxev._modes.lbfgs import Climb, advance, begin
from jaxev._tempering import probing
from jaxev._tempering.mixture import LEAST_HEAVY_SHARE, Component, squared_length
from jaxev._tempering.state import SUMMITS, Run

FIRST_STARTS = 208  # the suspects, which every full pass uses
CLIMBING_STEPS = 80
FEW_STARTS, PATIENT_STEPS = 8, 400


class Ends(NamedTuple):
    x: Array
    height: Array  # log πL; -inf for a start that was not used
    converged: Array


def gradient_cost(target: Target, d: int) -> int:
    """Evaluations for one gradient."""
    return 1 if target.differentiable else d + 1


def curvature_cost(target: Target, d: int) -> int:
    """Evaluations for `gaussian_at`."""
    return probing.cost(2 * d * gradient_cost(target, d))


def slopes_at(target: Target, chart: Chart, frame: Component, x: Array, step: float = 0) -> tuple[Array, Array]:
    """log πL at each row of x, and its gradient in the frame's whitened coordinates; if need be, by differences."""
    if target.differentiable:
        found = probing.evaluate(target, chart, x)
        return probing.height_of(found), frame.times(finite(found.grad_prior + found.grad_like), frame.factor.T)
    step = step or epsilon() ** 0.35
    points = x[:, None] + step * xp.pad(frame.factor, ((1, 0), (0, 0)))
    heights = probing.heights(target, chart, points.reshape(-1, x.shape[1])).reshape(len(x), -1)
    return heights[:, 0], finite((heights[:, 1:] - heights[:, :1]) / step)


@compiled
def climb_all(target: Target, chart: Chart, frame: Component, x: Array, launching: Array) -> tuple[Ends, Array]:
    """Climb from the starts in a fixed number of lanes; a lane that finishes takes the next, for `launching` steps."""
    return _climbs(target, chart, frame, x, launching, 128 if target.differentiable else 16, CLIMBING_STEPS)


@compiled
def climb_few(target: Target, chart: Chart, frame: Component, x: Array) -> tuple[Ends, Array]:
    """Longer climbs, for a frame that knows only the prior."""
    return _climbs(target, chart, frame, x, 0, len(x), PATIENT_STEPS)


def _climbs(
    target: Target, chart: Chart, frame: Component, x: Array, launching: Array, lanes: int, steps: int
) -> tuple[Ends, Array]:
    count, d = x.shape
    queue = frame.whiten(x)

    def position(z: Array) -> Array:
        return frame.mean + frame.times(z, frame.factor)

    def tried(climbs: Climb) -> tuple[Array, Array]:
        trials = position(climbs.position + climbs.direction)
        if target.depth is None:
            return slopes_at(target, chart, frame, trials)
        # Each climb goes into the prior's tail only as fast as it has been rising there.
        own = STRIDE + 2 * probing.depths(target, chart, position(climbs.position))
        near = probing.depths(target, chart, trials) <= xp.where(xp.isfinite(climbs.value), own, target.switches.depth)
        heights, slopes = slopes_at(target.down_to(xp.inf), chart, frame, xp.where(near[:, None], trials, frame.mean))
        return xp.where(near, heights, -xp.inf), slopes

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        climbs, index, age, ends, launched, time = carry
        found = tried(climbs)
        climbs = jax.vmap(lambda climb, found: advance(lambda _: found, climb))(climbs, found)
        over = (climbs.done | (age >= steps)) & (index < count)
        end = xp.column_stack([climbs.position, climbs.value, climbs.done])
        ends = put(ends, xp.where(over, index, count), end)
        launch = (time < launching) | ((launched < FIRST_STARTS) & (launching > 0))
        index = xp.where(over, xp.where(launch, launched + xp.cumsum(over) - 1, count), index)
        climbs = jax.vmap(select)(over, jax.vmap(begin)(queue.at[index].get(mode="clip")), climbs)
        return climbs, index, xp.where(over, 0, age + 1), ends, launched + over.sum(), time + 1

    index, unused = xp.arange(lanes), xp.zeros((count, d + 2)).at[:, d].set(-xp.inf)
    first = jax.vmap(begin)(queue[:lanes]), index, 0 * index, unused, lanes, 0
    *_, ends, _, time = jax.lax.while_loop(lambda carry: xp.any(carry[1] < count), step, first)
    return Ends(position(ends[:, :d]), ends[:, d], ends[:, d + 1] > 0), time * lanes * gradient_cost(target, d)


def gaussian_at(target: Target, run: Run, x: Array) -> tuple[Component, Array]:
    """The Gaussian with the curvature at x, from differences of gradients; and whether x is no true summit."""
    target, frame, d = target.ordered_by(-1), run.scout.metric, len(x)
    step = epsilon() ** (0.4 if target.differentiable else 0.2)
    points = x + step * xp.concatenate([frame.factor, -frame.factor])
    near, slopes = slopes_at(target, run.reference.chart, frame, points)
    curvature = finite((slopes[d:] - slopes[:d]) / (2 * step))
    values, vectors = xp.linalg.eigh((curvature + curvature.T) / 2)
    slope, flat = slopes.mean(0) @ vectors, values < 0.02

    def fits() -> Array:
        """Whether the height falls as this Gaussian's does, a standard deviation from its peak along every axis."""
        points = centre + xp.concatenate([axes, -axes])
        falls = near.mean() + xp.sum(slope**2 / values) / 2 - probing.heights(target, run.reference.chart, points)
        return xp.all((falls > 0.1) & (falls < 2))

    # A mode far wider than the frame looks flat, and a climb stops short of its peak.
    axes = (vectors * values**-0.5).T @ frame.factor
    centre = x + (slope * values**-0.5) @ axes
    wide = branch(flat.any() & (values > 0).all(), fits, lambda: xp.array(False))
    # Beside a bending ridge, an upturn says how soon it bends away. A flat direction gets the population's width.
    values = xp.where(flat & ~wide, xp.maximum(-values, 1), values)
    shape = frame.reshaped((vectors * values**-0.5).T, vectors * values**0.5, -xp.sum(xp.log(values)) / 2)
    ridge = ~wide & (flat.any() | (xp.sum(slope**2 / values) > 0.1))
    return update(shape, log_weight=0, mean=xp.where(wide, centre, x), heavy_share=LEAST_HEAVY_SHARE), ridge


def several(frame: Component, ends: Ends) -> Array:
    """Whether a climb ended away from the highest, and high enough that it may hold mass."""
    apart = squared_length(frame.whiten(ends.x) - frame.whiten(ends.x[xp.argmax(ends.height)])) > 1
    return xp.any(apart & (ends.height > ends.height.max() - 10 - ends.x.shape[1]))


def distinct(frame: Component, ends: Ends) -> Array:
    """The highest summits, each once."""
    # Copies of a summit are neighbours along any line.
    along = frame.whiten(ends.x) @ xp.sin(xp.arange(ends.x.shape[1]) + 1.0)
    order = xp.argsort(xp.where(ends.converged, along, xp.inf))
    first = ends.converged[order] & (abs(along[order] - xp.roll(along[order], 1)) > 0.01)
    return ends.x[order[xp.argsort(xp.where(put(first, 0, True), -ends.height[order], xp.inf))[:SUMMITS]]]

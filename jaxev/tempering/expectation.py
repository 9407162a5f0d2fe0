"""Posterior means of a finished run, for the gradient of log Z: ∇ log Z = E[∇ log πL], unless a step in L moves."""

from typing import NamedTuple

import jax

from jaxev.arrays import Array, finite, select, xp
from jaxev.model.chart import Chart
from jaxev.model.target import Target
from jaxev.tempering.probing import evaluate
from jaxev.tempering.state import Run

SEGMENTS = 256
HALVINGS = 16
LEAST_STEP = 1e-3  # in log L


class Quadrature(NamedTuple):
    """Points, shaped (rows, ladders, dimension), and weights that sum to one."""

    x: Array
    weights: Array
    chart: Chart
    stepped: Array  # the posterior meets a step or a wall of L


def quadrature(target: Target, run: Run, rows: int) -> Quadrature:
    x = run.samples.x[xp.arange(rows) % xp.clip(run.kept, 1, len(run.samples.x))]
    points, chart = x.reshape(-1, x.shape[-1]), run.reference.chart
    even = xp.full(x.shape[:2], 1 / len(points))
    if not target.differentiable:
        return Quadrature(x, even, chart, xp.array(True))
    stepped = _meets_step(target, chart, points[:SEGMENTS])
    found = evaluate(target, chart, points)
    weights, sound = _controlled(points, found.grad_prior + found.grad_like, x.shape[1])
    return Quadrature(x, select(sound & ~stepped, weights.reshape(even.shape), even), chart, stepped)


def _meets_step(target: Target, chart: Chart, x: Array) -> Array:
    """Halve segments that start at samples, keeping the half that the gradient explains worse.

    What it leaves unexplained shrinks to nothing, unless the segment crosses a step.
    """

    def at(x: Array) -> tuple[Array, Array, Array]:
        found = evaluate(target, chart, x)
        return x, finite(found.log_prior + found.log_like, -1e30), finite(found.grad_prior + found.grad_like)

    def unexplained(a: tuple[Array, ...], b: tuple[Array, ...]) -> Array:
        return abs(b[1] - a[1] - xp.sum((a[2] + b[2]) / 2 * (b[0] - a[0]), axis=1))

    def halve(_: Array, ends: tuple[tuple[Array, ...], ...]) -> tuple[tuple[Array, ...], ...]:
        a, b = ends
        middle = at((a[0] + b[0]) / 2)
        return jax.vmap(select)(unexplained(a, middle) > unexplained(middle, b), (a, middle), (middle, b))

    both = at(xp.concatenate([x, x + (xp.roll(x, 1, axis=0) - xp.roll(x, 2, axis=0)) / 2]))
    a, b = jax.lax.fori_loop(0, HALVINGS, halve, (tuple(v[: len(x)] for v in both), tuple(v[len(x) :] for v in both)))
    rounding = 100 * xp.finfo(x.dtype).eps * abs(xp.maximum(a[1], b[1]))
    # A step far below every sample moves no mass.
    near = xp.maximum(a[1], b[1]) > both[1][: len(x)].min() - 10
    return xp.any(near & (unexplained(a, b) > LEAST_STEP + rounding))


def _controlled(x: Array, score: Array, ladders: int) -> tuple[Array, Array]:
    """Weights under which Stein's control variates average exactly zero, and whether the samples bear those out.

    They remove all noise from a Gaussian posterior's linear and quadratic means (Mira, Solgi & Imparato 2013).
    """
    count, d = x.shape
    z, score = (x - x.mean(0)) / x.std(0), score * x.std(0)
    i, j = xp.triu_indices(d) if d <= 12 else (xp.arange(d),) * 2
    features = xp.concatenate([score, z[:, i] * score[:, j] + z[:, j] * score[:, i] + 2 * (i == j)], axis=1)
    features = features[:, : count // 8]
    features /= features.std(0)
    mean, by_ladder = features.mean(0), features.reshape(-1, ladders, features.shape[1]).mean(0)
    centred = features - mean
    pull = xp.linalg.solve(centred.T @ centred / count + 1e-6 * xp.eye(len(mean)), mean)
    weights = (1 - centred @ pull) / count
    return weights, xp.all(abs(mean) < 5 * by_ladder.std(0) / ladders**0.5) & xp.isfinite(weights).all()

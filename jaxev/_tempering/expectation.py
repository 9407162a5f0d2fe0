"""Posterior means of a finished run, for the gradient of log Z: ∇ log Z = E[∇ log πL], unless a step in L moves."""

from typing import NamedTuple

from jaxev._arrays import Array, select, xp
from jaxev._model.target import Switches, Target
from jaxev._tempering.probing import evaluate
from jaxev._tempering.reference import Reference
from jaxev._tempering.state import LEAST_LADDERS, Run
from jaxev._tempering.steps import Steps, find_steps

SEGMENTS = 256
SHORT = 160  # of them measure how much mass meets a step. The rest are four times as long, to find one in the tails


class Quadrature(NamedTuple):
    """Points are shaped (rows, ladders, dimension)."""

    x: Array
    log_like: Array
    weights: Array  # (groups, rows, ladders): each independent group of ladders has its own estimate of a mean
    reference: Reference
    key: Array
    target_error: Array
    switches: Switches
    steps: Steps


def quadrature(target: Target, run: Run, rows: int) -> Quadrature:
    x, log_like, _ = (a[xp.arange(rows) % xp.clip(run.kept, 1, len(a))] for a in run.samples)
    _, ladders, d = x.shape
    points, chart = x.reshape(-1, d), run.reference.chart
    members = xp.arange(len(points)) % ladders * LEAST_LADDERS // ladders == xp.arange(LEAST_LADDERS)[:, None]
    weights = members / members.sum(1, keepdims=True)
    steps = find_steps(target, chart, points[:SEGMENTS], 2 * (xp.arange(SEGMENTS) >= SHORT))
    if target.differentiable:
        found = evaluate(target, chart, points)
        controlled, sound = _controlled(points, found.grad_prior + found.grad_like, weights)
        weights = select(sound & ~xp.any(steps.crossed | steps.steep), controlled, weights)
    weights = weights.reshape(-1, rows, ladders)
    return Quadrature(x, log_like, weights, run.reference, run.split()[1], run.goal.error, target.switches, steps)


def _controlled(x: Array, score: Array, weights: Array) -> tuple[Array, Array]:
    """Weights under which Stein's control variates average exactly zero, and whether the samples bear those out.

    They remove all noise from a Gaussian posterior's linear and quadratic means (Mira, Solgi & Imparato 2013).
    """
    count, d = x.shape
    z, score = (x - x.mean(0)) / x.std(0), score * x.std(0)
    i, j = xp.triu_indices(d) if d <= 12 else (xp.arange(d),) * 2
    features = xp.concatenate([score, z[:, i] * score[:, j] + z[:, j] * score[:, i] + 2 * (i == j)], axis=1)
    features = features[:, : count // 8]
    features /= features.std(0)
    mean, by_group = features.mean(0), weights @ features
    centred = features - mean
    pulls = xp.linalg.solve(centred.T @ centred / count + 1e-6 * xp.eye(len(mean)), by_group.T)
    weights = weights - (centred @ pulls).T / count
    return weights, xp.all(abs(mean) < 5 * by_group.std(0) / len(by_group) ** 0.5) & xp.isfinite(weights).all()

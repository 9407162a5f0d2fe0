"""Sharper moments of log L, for posteriors of many parameters.

The tension is a small difference of these, and each parameter adds noise to them even if it cancels. For any vector
field u, ∇·u + u·∇ log p has a mean of zero unless the density p has a step (Stein's identity). The fields here remove
all the noise of a Gaussian posterior, and much of a skewed one's (Mira, Solgi & Imparato 2013).
"""

import numpy as np

from jaxev._arrays import finite
from jaxev._model.chart import Chart
from jaxev._model.target import Target
from jaxev._statistics import standard_error
from jaxev._tempering import steps
from jaxev._tempering.integration import Estimate
from jaxev._tempering.probing import evaluate

NOISY = 0.05  # in var(log L). Three such errors put 0.17 on d, and a d of 1 must stand well over three above zero
SEGMENTS = 512
SAMPLES_A_TERM = 8  # of a regression
POWERS = 4  # of each coordinate, in its own fields
KEPT_NOISE = 0.01  # in var(log L), stays of the plain estimate, to cover a step too faint to be found


def sharpened(target: Target, chart: Chart, x: np.ndarray, plain: Estimate) -> tuple[Estimate, int]:
    """The better of the plain estimate and one from the samples x, ladder after ladder; and the evaluations spent."""
    needed, groups = np.asarray(target.switches.coordinates), len(plain.log_z)
    feasible = target.differentiable and len(x) > SEGMENTS + SAMPLES_A_TERM * needed.sum()
    if not (feasible and standard_error(plain.var_log_like) > NOISY):
        return plain, 0
    if steps.find_steps(target, chart, x[np.random.default_rng(0).permutation(len(x))[:SEGMENTS]]).crossed.any():
        return plain, steps.cost(SEGMENTS)

    _, log_like, grad_prior, grad_like = map(np.asarray, evaluate(target, chart, x))
    centre, width = x.mean(0), x.std(0)
    z, score, slope = (
        a[:, needed] for a in ((x - centre) / width, (grad_prior + grad_like) * width, grad_like * width)
    )
    excess, halves = log_like - log_like.mean(), np.arange(len(x)) < len(x) // 2
    powers = np.empty((len(x), 2))
    for half in halves, ~halves:  # each is corrected by a fit to the other, which therefore cannot fit its noise
        controls = _controls(z, finite(score), excess, finite(slope), half)
        powers[~half] = (np.column_stack([excess, excess**2]) - _fitted(controls, excess, half))[~half]
    first, second = powers.reshape(groups, -1, 2).mean(1).T
    found = np.stack([log_like.mean() + first, second - 2 * first * first.mean() + first.mean() ** 2])

    changes = found - np.stack(plain[1:])
    consistent = all(abs(change.mean()) < 4.5 * standard_error(change) for change in changes)
    mean, variance = found - KEPT_NOISE / standard_error(plain.var_log_like) * changes
    better = consistent and standard_error(variance) < standard_error(plain.var_log_like) / 1.5
    return Estimate(plain.log_z, mean, variance) if better else plain, steps.cost(SEGMENTS) + len(x)


def _fitted(controls: np.ndarray, excess: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The parts of the excess and of its square that the controls explain, by a regression on some rows."""
    return controls @ _regression(controls[rows], np.column_stack([excess, excess**2])[rows])[1]


def _controls(z: np.ndarray, score: np.ndarray, f: np.ndarray, slope: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Columns with a mean of zero: Stein's operator on each field u, and on f·u. `slope` is the gradient of f."""
    precision, (b, a) = -_regression(z[rows], score[rows])[1], _regression(z[rows], slope[rows])
    covariance = np.linalg.pinv(precision)
    # For a Gaussian, the operator takes (b + z·a/2)·covariance to -f, and the second field to -(the first)·slope.
    quadratics = (b, a), (1.5 * b @ covariance @ a, a @ covariance @ a)
    fields = [((b + z @ a / 2) @ covariance, np.trace(a @ covariance) / 2) for b, a in quadratics]
    operated = [divergence + np.sum(u * score, axis=1) for u, divergence in fields]
    along_slope = [np.sum(u * slope, axis=1) for u, _ in fields]
    for power in range(min(POWERS, rows.sum() // (2 * SAMPLES_A_TERM * z.shape[1]))):
        operated.append(power * z ** max(power - 1, 0) + z**power * score)
        along_slope.append(z**power * slope)
    plain = np.column_stack(operated)
    return np.column_stack([plain, f[:, None] * plain + np.column_stack(along_slope)])


def _regression(inputs: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The intercepts and the coefficients, by least squares."""
    scale = inputs.std(0) + np.finfo(float).tiny ** 0.5
    centred = (inputs - inputs.mean(0)) / scale
    normal = centred.T @ centred / len(inputs) + 1e-10 * np.eye(len(scale))
    coefficients = np.linalg.solve(normal, centred.T @ outputs / len(inputs)) / scale[:, None]
    return outputs.mean(0) - inputs.mean(0) @ coefficients, coefficients

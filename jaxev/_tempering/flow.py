"""A small normalising flow that straightens bananas and funnels.

It is one coupling layer whose split is learned. A few *drivers*, linear functions of x, each stand in for one
coordinate; every other coordinate is shifted by a quadratic in the drivers and scaled by an exponential of them.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxev._arrays import Array, branch, compiled, select, xp
from jaxev._modes.lbfgs import climb

MAX_DRIVERS = 8
REACH = 8.0  # the scale stops changing this many widths from the centre
LEAST_GAIN = 0.1  # in held-out log density, for each driver
TRAINING_STEPS = 50
EXACTNESS = 100.0


class Coefficients(NamedTuple):
    """One row for each driver."""

    drivers: Any
    linear: Any
    quadratic: Any
    stretch: Any


class Flow(NamedTuple):
    """A bijection between x, the chart's coordinates, and y, where the mixture lives. Without drivers, y = x."""

    centre: Any
    scale: Any
    pivots: Any  # one-hot rows: the coordinate that each driver stands in for; zero for a driver not in use
    coefficients: Coefficients
    unmix: Any  # the inverse of `mixing`
    log_jacobian: Any  # the constant part of log |dx / dy|

    @staticmethod
    def identity(dimension: int) -> Flow:
        rows = np.zeros((max(1, min(MAX_DRIVERS, dimension - 1)), dimension))
        coefficients = Coefficients(rows, rows, rows, rows)
        return Flow(np.zeros(dimension), np.ones(dimension), rows, coefficients, np.eye(len(rows)), np.zeros(()))

    def to_x(self, y: Array) -> tuple[Array, Array]:
        """x, and log |dx / dy|."""
        return branch(self.pivots.any(), lambda: self._bend(y), lambda: _unchanged(y))

    def to_y(self, x: Array) -> tuple[Array, Array]:
        """y, and log |dx / dy|."""
        return branch(self.pivots.any(), lambda: self._straighten(x), lambda: _unchanged(x))

    def with_coefficients(self, coefficients: Coefficients) -> Flow:
        used, driven = self.pivots.sum(1)[:, None], 1 - self.pivots.sum(0)
        coefficients = Coefficients(used * coefficients.drivers, *(used * driven * c for c in coefficients[1:]))
        mixing = self.pivots @ coefficients.drivers.T + xp.diag(1 - used[:, 0])
        log_jacobian = xp.sum(xp.log(self.scale)) - xp.linalg.slogdet(mixing)[1]
        return self._replace(coefficients=coefficients, unmix=xp.linalg.inv(mixing), log_jacobian=log_jacobian)

    def _shift_and_stretch(self, u: Array) -> tuple[Array, Array]:
        _, linear, quadratic, stretch = self.coefficients
        return u @ linear + (u * u - 1) @ quadratic, xp.clip(u, -REACH, REACH) @ stretch

    def _straighten(self, x: Array) -> tuple[Array, Array]:
        z = (x - self.centre) / self.scale
        u = z @ self.coefficients.drivers.T
        shift, stretch = self._shift_and_stretch(u)
        y = (1 - self.pivots.sum(0)) * (z - shift) * xp.exp(-stretch) + u @ self.pivots
        return y, self.log_jacobian + stretch.sum(-1)

    def _bend(self, y: Array) -> tuple[Array, Array]:
        u = y @ self.pivots.T
        shift, stretch = self._shift_and_stretch(u)
        z = (1 - self.pivots.sum(0)) * (y * xp.exp(stretch) + shift)
        z += (u - z @ self.coefficients.drivers.T) @ self.unmix @ self.pivots
        return self.centre + self.scale * z, self.log_jacobian + stretch.sum(-1)


def _unchanged(points: Array) -> tuple[Array, Array]:
    return points, xp.zeros(points.shape[:-1], points.dtype)


class Points(NamedTuple):
    """Equally weighted samples of the posterior."""

    x: Array
    log_target: Array


@compiled
def fit_flow(blank: Flow, fitting: Points, held_out: Array) -> Flow:
    """Add drivers, one at a time, while each makes the held-out samples more Gaussian."""
    x = fitting.x
    start = blank._replace(centre=x.mean(0), scale=x.std(0), pivots=xp.zeros_like(blank.pivots))
    start = start.with_coefficients(blank.coefficients)

    def grow(carry: tuple[Flow, Array, Array]) -> tuple[Flow, Array, Array]:
        """Try one more driver; or, once that has failed, polish those that there are."""
        flow, row, phase = carry
        growing = phase == 0
        pivot = jax.nn.one_hot(_best_driver(flow, x), x.shape[1], dtype=x.dtype)
        drivers = flow.coefficients.drivers.at[row].set(pivot)
        grown = flow._replace(
            pivots=flow.pivots.at[row].set(pivot), coefficients=flow.coefficients._replace(drivers=drivers)
        )
        exactness = xp.where(growing, 0, EXACTNESS)
        trained = _train(select(growing, grown, flow), fitting, exactness, xp.where(growing, 1, 3) * TRAINING_STEPS)
        better = _cost(trained, held_out) < _cost(flow, held_out) + xp.where(growing, -LEAST_GAIN, LEAST_GAIN)
        last = ~better | (row + 1 >= len(flow.pivots))
        phase = xp.where(growing & (better | (row > 0)), last, 2)
        return select(better, trained, flow), row + 1, phase

    return jax.lax.while_loop(lambda carry: carry[2] < 2, grow, (start, xp.array(0), xp.array(0)))[0]


def _whitened(flow: Flow, x: Array) -> tuple[Array, Array]:
    """The samples under the flow and the best Gaussian in y, and minus the log of each one's Jacobian."""
    y, log_jacobian = flow._straighten(x)
    y -= y.mean(0)
    lower = xp.linalg.cholesky(y.T @ y / len(y))
    return y @ xp.linalg.inv(lower).T, log_jacobian + xp.sum(xp.log(xp.diagonal(lower)))


def _cost(flow: Flow, x: Array) -> Array:
    """Minus the samples' mean log density, up to a constant."""
    return _whitened(flow, x)[1].mean()


def _train(flow: Flow, points: Points, exactness: Array, steps: Array) -> Flow:
    """Lower the cost, plus `exactness` times the scatter of log(target / fit).

    The cost finds the structure. The scatter has no sampling noise where the flow can be exact, and that precision
    is what carries a fit down the neck of a funnel, beyond the last sample.
    """
    start, d = xp.stack(flow.coefficients), points.x.shape[1]
    curved = d if d <= 24 else 0

    def unpack(vector: Array) -> Flow:
        # A first step of unit length would be far too long.
        return flow.with_coefficients(Coefficients(*(start + 0.1 * vector[: start.size].reshape(start.shape))))

    def score(vector: Array) -> Array:
        z, cost = _whitened(unpack(vector), points.x)
        # The Gaussian's moments are noisy. It is free to mend them here, lest the flow be bent to make up for them.
        tilt, squeeze, rest = xp.split(0.05 * vector[start.size :], [d, 2 * d])
        mended = tilt + (0.5 + squeeze) * z + (z @ rest.reshape(d, d) if curved else 0)
        ratio = points.log_target + cost + xp.sum(z * mended, axis=1)
        return -cost.mean() - exactness * xp.mean(xp.sqrt(0.1 + (ratio - ratio.mean()) ** 2))

    return unpack(climb(jax.value_and_grad(score), xp.zeros(start.size + 2 * d + curved**2), steps).position)


def _best_driver(flow: Flow, x: Array) -> Array:
    """The free coordinate whose square, or whose effect on the others' scales, would explain most."""

    def standardised(values: Array) -> Array:
        return (values - values.mean(0)) / values.std(0)

    z, y = standardised(x), standardised(flow._straighten(x)[0])
    count, driven = len(x), 1 - flow.pivots.sum(0)
    bends = standardised(z**2 - z * xp.mean(z**3, axis=0))
    covariances = y.T @ bends / count
    explained = xp.sum(covariances * xp.linalg.solve(y.T @ y / count, covariances), axis=0)
    stretches = (xp.log(y**2 + 1e-6).T @ z / count / 2) * driven[:, None] * (1 - xp.eye(len(driven)))
    gain = -xp.log1p(-xp.minimum(explained, 0.9999)) / 2 + xp.sum(stretches**2, axis=0)
    return xp.argmax(xp.where(driven > 0, gain, -1))

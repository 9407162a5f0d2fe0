"""What a Gaussian lacks: skew, heavy tails, and means and scales that follow a few hyperparameters.

Each coordinate first passes through its own monotone spline. The hyperparameters are then shifted and scaled in turn,
each by features of those before it, and every other coordinate by features of them all. So the fit learns, element by
element, how far a hierarchy should be centred. A last shear lets a hyperparameter lie along any direction.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._reference.gaussian import Gaussian, stretched

HYPERPARAMETERS = 8
BENDS = np.array([-1.5, 0, 1.5])  # where the smoothed absolute values among the features first have their kinks
KNOTS = np.array([-8, -2.5, -1.25, 0, 1.25, 2.5, 8])  # between which a spline's slope is linear
# A fit is too narrow in the hyperparameters, and its samples cannot tell. So their splines are used with these added to
# their log slopes, from the centre outwards, and are trained without them.
TAILS = np.array([0.15, 0.7, 0.8])


class Weights(NamedTuple):
    """All zero for a Gaussian. The last six have a row for each feature."""

    slopes: Array  # (2, 3, dimension): the log slope's change from one knot to the next, outwards
    ridges: Array  # (hyperparameters + 1, bends): how the kinks have turned and moved
    own_shear: Array  # (hyperparameters, hyperparameters)
    shear: Array  # (hyperparameters, dimension)
    own_shift: Array  # of the hyperparameters
    own_log_scale: Array
    shift: Array  # of the other coordinates
    inner_shift: Array  # is scaled with them, so it stays right as a funnel closes
    log_scale: Array
    log_stretch: Array


class Flow(NamedTuple):
    selector: Array  # one-hot rows: the hyperparameters' coordinates. A row that is not in use is zero
    loading: Array  # (hyperparameters, dimension): how every coordinate moves with each, in units of the scale
    curved: Array  # for each, whether its square is a feature. That is exact for a parabola, and wild in a long tail
    weights: Weights

    @staticmethod
    def identity(dimension: int, rank: int) -> Flow:
        count = min(HYPERPARAMETERS, dimension)
        shapes = (2, 3, dimension), (count + 1, count * len(BENDS)), (count, count), (count, dimension)
        heads = ((len(_degrees(count)), n) for n in (count, count, dimension, dimension, dimension, rank))
        none = jnp.zeros((count, dimension))
        return Flow(none, none, jnp.zeros(count), Weights(*map(jnp.zeros, (*shapes, *heads))))

    @property
    def others(self) -> Array:
        return 1 - self.selector.sum(0)

    def forward(self, gaussian: Gaussian, z: Array) -> tuple[Array, Array]:
        """From the unit normal to (x - mean) / scale, with the log Jacobian."""
        t, log_slope = _spline(self.weights.slopes, z)
        own = self.selector @ t
        own_shift, own_log_scale = self._own(own)
        hyper = own_shift + jnp.exp(own_log_scale) * own
        shift, inner_shift, log_scale, log_stretch = self._conditional(gaussian, hyper)
        rest = shift + jnp.exp(log_scale) * (inner_shift + stretched(self.others * t, gaussian.basis, log_stretch))
        y = rest + (hyper @ self._own_shear() + self.weights.shear @ rest) @ self.loading
        return y, log_slope + own_log_scale.sum() + log_scale.sum() + log_stretch.sum() + self._log_loading()

    def inverse(self, gaussian: Gaussian, y: Array) -> tuple[Array, Array]:
        """z, and the same log Jacobian."""
        sheared = (self.selector @ y) @ _triangular_inverse(self._own_loading())
        rest = self.others * (y - sheared @ self.loading)
        hyper = (sheared - self.weights.shear @ rest * self.selector.sum(1)) @ _triangular_inverse(
            self._own_shear().T
        ).T

        def settle(own: Array, known: Array) -> tuple[Array, Array]:
            shift, log_scale = self._own(own)
            return jnp.where(known, (hyper - shift) * jnp.exp(-log_scale * known), 0), log_scale.sum()

        own, own_log_scales = jax.lax.scan(settle, 0 * hyper, jnp.tri(len(hyper), dtype=bool))
        shift, inner_shift, log_scale, log_stretch = self._conditional(gaussian, hyper)
        t = stretched(jnp.exp(-log_scale) * (rest - shift) - inner_shift, gaussian.basis, -log_stretch)
        z, log_slope = _inverse_spline(self.weights.slopes, t + own @ self.selector)
        return z, log_slope + own_log_scales[-1] + log_scale.sum() + log_stretch.sum() + self._log_loading()

    def with_tails(self, factor: float) -> Flow:
        """With this many times `TAILS` added."""
        slopes = self.weights.slopes + factor * TAILS[:, None] * self.selector.sum(0)
        return self._replace(weights=self.weights._replace(slopes=slopes))

    def _own_loading(self) -> Array:
        return self.loading @ self.selector.T + jnp.diag(1 - self.selector.sum(1))

    def _own_shear(self) -> Array:
        used = self.selector.sum(1)
        return self.weights.own_shear * used * np.tri(len(used), k=-1) + np.eye(len(used))

    def _log_loading(self) -> Array:
        return jnp.sum(jnp.log(jnp.diagonal(self._own_loading())))

    def _own(self, own: Array) -> tuple[Array, Array]:
        earlier = (_degrees(len(own))[:, None] < np.arange(len(own))) * self.selector.sum(1)
        shifting, scaling = self._features(own)
        return shifting @ (self.weights.own_shift * earlier), scaling @ (self.weights.own_log_scale * earlier)

    def _conditional(self, gaussian: Gaussian, hyper: Array) -> tuple[Array, Array, Array, Array]:
        (shifting, scaling), weights = self._features(hyper), self.weights
        heads = shifting @ weights.shift, scaling @ weights.inner_shift, scaling @ weights.log_scale
        log_stretch = gaussian.log_stretch + scaling @ weights.log_stretch * jnp.sum(gaussian.basis**2, axis=1)
        shift, inner_shift, log_scale = (self.others * head for head in heads)
        return shift, inner_shift, log_scale, log_stretch

    def _features(self, u: Array) -> tuple[Array, Array]:
        """For shifts; and for log scales, which must not grow as a square."""
        count = len(u)
        owner, kinks = np.repeat(np.arange(count), len(BENDS)), np.tile(BENDS, count)
        ridges = (np.arange(count)[:, None] == owner) + self.weights.ridges[1:] * (np.arange(count)[:, None] <= owner)
        along, kinks = u @ ridges, kinks + self.weights.ridges[0]
        height = jnp.sqrt(1 + kinks**2)
        bends = jnp.sqrt(1 + (along - kinks) ** 2) - height + along * kinks / height - 0.35 / height**2
        features = jnp.concatenate([jnp.ones(1), u, bends, self.curved * (u**2 - 1) / 2])
        return features, features * (np.arange(len(features)) < len(features) - count)


def _triangular_inverse(upper: Array) -> Array:
    return jax.scipy.linalg.solve_triangular(upper, np.eye(len(upper)))


def _degrees(count: int) -> np.ndarray:
    """For each feature, the last hyperparameter that it reads."""
    each = np.arange(count)
    return np.concatenate([[-1], each, each.repeat(len(BENDS)), each])


def _pieces(changes: Array) -> Array:
    """For each coordinate, the spline's value, slope and curvature at each knot. It is straight beyond the knots."""
    left, right = np.tri(3) @ changes
    slope, width = jnp.exp(jnp.concatenate([left[::-1], 0 * left[:1], right])), np.diff(KNOTS)[:, None]
    value = (np.tri(len(KNOTS), len(width), -1) - (KNOTS[1:] <= 0)) @ (width * (slope[1:] + slope[:-1]) / 2)
    pieces = jnp.stack([value, slope, jnp.pad(jnp.diff(slope, axis=0) / width, ((0, 1), (0, 0)))], axis=-1)
    return jnp.concatenate([pieces[:1] * np.array([1, 1, 0]), pieces])


def _piece_at(passed: Array, pieces: Array) -> tuple[Array, ...]:
    """The knot, value, slope and curvature of each coordinate's piece, from which knots it has passed."""
    index = passed.sum(0)
    return jnp.asarray(np.pad(KNOTS, (1, 0), "edge"))[index], *pieces[index, jnp.arange(len(index))].T


def _spline(changes: Array, z: Array) -> tuple[Array, Array]:
    knot, value, slope, curvature = _piece_at(z >= KNOTS[:, None], _pieces(changes))
    step = z - knot
    return value + step * (slope + curvature * step / 2), jnp.sum(jnp.log(slope + curvature * step))


def _inverse_spline(changes: Array, t: Array) -> tuple[Array, Array]:
    pieces = _pieces(changes)
    knot, value, slope, curvature = _piece_at(t >= pieces[1:, :, 0], pieces)
    there = jnp.sqrt(slope**2 + 2 * curvature * (t - value))
    return knot + 2 * (t - value) / (slope + there), jnp.sum(jnp.log(there))

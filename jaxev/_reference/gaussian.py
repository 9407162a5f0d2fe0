"""A Gaussian that is diagonal plus low rank, and its fit to points and their scores."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

FULL_RANK = 256  # up to this many dimensions every direction has its own width
RANK = 128  # and beyond, this many
SKETCH = 64  # new directions that one fit considers


def rank_for(dimension: int) -> int:
    return dimension if dimension <= FULL_RANK else RANK


class Gaussian(NamedTuple):
    """x = mean + scale · mix(z) for unit normal z, where `mix` stretches along the orthonormal rows of `basis`."""

    mean: Array
    scale: Array
    basis: Array
    log_stretch: Array

    @staticmethod
    def diagonal(mean: Array, scale: Array, rank: int = 0) -> Gaussian:
        rank = rank or rank_for(len(mean))
        return Gaussian(mean, scale, jnp.eye(rank, len(mean)), jnp.zeros(rank))

    def mix(self, z: Array, power: float = 1) -> Array:
        return stretched(z, self.basis, power * self.log_stretch)

    @property
    def log_volume(self) -> Array:
        return jnp.log(self.scale).sum() + self.log_stretch.sum()

    def log_density(self, x: Array) -> Array:
        return jax.scipy.stats.norm.logpdf(self.whiten(x)).sum(-1) - self.log_volume

    def widened(self) -> Gaussian:
        """Enough that the log weights scatter by about 0.2. Under an exact fit the error would show only rounding."""
        return self._replace(scale=self.scale * (1 + 0.15 / len(self.mean) ** 0.5))

    def given(self, held: Array) -> Gaussian:
        """With these coordinates independent, and the others as they are for fixed values of those."""
        # The others' precision is their block of the whole one. A negative one marks a direction outside that block.
        span, triangle = jnp.linalg.qr((self.basis * ~held).T)
        excess = triangle * jnp.expm1(-2 * self.log_stretch) @ triangle.T
        values, vectors = jnp.linalg.eigh(excess - 2 * (span.T * held) @ span)
        used = values > -1
        basis = (span @ vectors).T * used[:, None] * ~held
        return self._replace(basis=basis, log_stretch=jnp.where(used, -jnp.log1p(values) / 2, 0))

    def whiten(self, x: Array) -> Array:
        return self.mix((x - self.mean) / self.scale, -1)


class Sample(NamedTuple):
    """Points in rows, with weights that sum to 1."""

    x: Array
    score: Array  # the gradient of their log density; NaN if that is unknown
    weight: Array
    size: Array  # the number of independent points that they are worth


def stretched(z: Array, basis: Array, log_stretch: Array) -> Array:
    return z + ((z @ basis.T) * jnp.expm1(log_stretch)) @ basis


class Licence(NamedTuple):
    """How far the scores may correct the points' own moments, beyond their sampling noise."""

    least: Array | float = 1  # factor on a variance
    most: Array | float = 1
    stride: Array | float = 0  # of the mean, in widths along each axis
    power: Array | float = 1  # of the whole correction


def fit_gaussian(old: Gaussian, white: Sample, mixed: Array, key: Array, licence: Licence) -> Gaussian:
    """The fit to a sample that is given in the old Gaussian's whitened frame, in the `mixed` coordinates alone.

    The covariance is the geometric mean of the points' and the inverse of their scores', which is exact for a Gaussian
    however noisy each is (Seyboldt, Carlson & Carpenter's preconditioner). Walls, plateaus and thin sheets mislead the
    scores, so their correction is limited. Without scores the old Gaussian's stand in, if the points are few.
    """
    (rank, d), root = old.basis.shape, jnp.sqrt(white.weight)[:, None]
    blind = jnp.isnan(white.score).all()
    white = white._replace(score=jnp.where(blind, -white.x, white.score))
    licence = Licence(
        *(jnp.where(blind, *both) for both in zip(Licence(power=d / (d + white.size / 4)), licence, strict=True))
    )
    centre, slope = white.weight @ white.x * mixed, white.weight @ white.score * mixed
    centred = white._replace(x=root * (white.x - centre) * mixed, score=root * (white.score - slope) * mixed)
    widths = _widths(centred, mixed, licence)
    if rank == d:
        new = _dense_fit(old, centred, widths, mixed, licence)
    else:
        new = _low_rank_fit(old, centred, widths, mixed, licence, key)

    step = licence.power * new.mix(new.scale / old.scale * old.mix(slope, -1))
    longest = jnp.sqrt((d + 4 * (2 * d) ** 0.5) / white.size) + licence.stride * d**0.5
    step *= jnp.minimum(1, longest / jnp.linalg.norm(step))
    new = new._replace(mean=old.mean + old.scale * old.mix(centre) + new.scale * new.mix(step))
    usable = jnp.isfinite(new.mean + jnp.log(new.scale)).all() & jnp.isfinite(new.log_stretch).all()
    return jax.tree.map(lambda a, b: jnp.where(usable, a, b), new, old)


def _dense_fit(old: Gaussian, white: Sample, widths: Array, mixed: Array, licence: Licence) -> Gaussian:
    factor = _factor(white._replace(x=white.x / widths, score=white.score * widths), mixed, licence)
    factor = old.mix(factor * widths) * mixed
    marginal = jnp.where(mixed, jnp.linalg.norm(factor, axis=0), 1)
    # Singular values of zero keep the coordinates that do not mix apart from the others.
    _, values, basis = jnp.linalg.svd(factor / marginal)
    used = jnp.arange(len(values)) < mixed.sum()
    return Gaussian(old.mean, old.scale * marginal, basis * used[:, None] * mixed, jnp.where(used, jnp.log(values), 0))


def _low_rank_fit(old: Gaussian, white: Sample, widths: Array, mixed: Array, licence: Licence, key: Array) -> Gaussian:
    rank, d = old.basis.shape
    z, score = old.mix(old.mix(white.x) / widths, -1), old.mix(old.mix(white.score, -1) * widths)
    noise = jax.random.normal(key, (rank + SKETCH, d)) * mixed
    # The two covariances differ most where the fit is too wide or too narrow. Elsewhere their noise cancels.
    sketch = noise[rank:]
    for _ in range(2):
        sketch -= sketch @ old.basis.T @ old.basis
        sketch = (sketch @ z.T) @ z - (sketch @ score.T) @ score + 1e-6 * sketch
    kept = jnp.where(jnp.sum((old.basis * mixed) ** 2, axis=1, keepdims=True) > 1e-6, old.basis * mixed, noise[:rank])
    span = jnp.linalg.qr(jnp.concatenate([kept, sketch]).T)[0].T
    factor = _factor(white._replace(x=z @ span.T, score=score @ span.T), jnp.ones(len(span), bool), licence)
    _, values, turn = jnp.linalg.svd(factor @ (old.mix(span) @ span.T))
    outlying = jnp.argsort(-abs(jnp.log(values)))[:rank]
    return Gaussian(old.mean, old.scale * widths, turn[outlying] @ span * mixed, jnp.log(values[outlying]))


def _widths(white: Sample, mixed: Array, licence: Licence) -> Array:
    spread = jnp.sum(white.x**2, axis=0)
    variance = spread * _correction(spread * jnp.sum(white.score**2, axis=0), 1, white.size, licence)
    return jnp.where(mixed & (variance > 0) & (variance < jnp.inf), jnp.sqrt(variance), 1)


def _factor(white: Sample, mixed: Array, licence: Licence) -> Array:
    """F for which unit normal points times F have the fitted covariance. Few points leave it near the identity."""
    rows, d = white.x.shape
    ridge = jnp.diag(jnp.where(mixed, jnp.minimum(d / jnp.minimum(white.size, rows), 1) ** 4, 1))
    lower = jnp.linalg.cholesky(white.x.T @ white.x + ridge)
    products, vectors = jnp.linalg.eigh(lower.T @ (white.score.T @ white.score + ridge) @ lower)
    return (lower @ vectors * jnp.sqrt(_correction(products, d, white.size, licence))).T


def _correction(product: Array, d: int, count: Array, licence: Licence) -> Array:
    """The factor on a variance whose product with the scores' is not 1. The noise is Marchenko & Pastur's (1967)."""
    noise = jnp.maximum(1 - (d**0.5 + 3) / jnp.sqrt(count), 0.1) ** 2
    least, most = jnp.minimum(noise, licence.least), jnp.maximum(1 / noise, licence.most)
    return jnp.clip(jnp.maximum(product, 1e-30) ** (-licence.power / 2), least, most)

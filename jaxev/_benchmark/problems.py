"""Problems whose evidence is known, each with a uniform prior on a box.

Where a truth is just the box's volume, the likelihood is a normalised density that has under 1e-8 of its mass outside.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.nn import logsumexp
from scipy import integrate, special, stats

from jaxev._model.model import Model

_LOG_SQRT_2PI = math.log(2 * math.pi) / 2


@dataclass(frozen=True)
class Problem:
    """A model and its true log Z."""

    model: Model
    truth: float


def gauss(dimension: int, instance: int = 0) -> Problem:
    """A randomly rotated Gaussian whose widths span two decades."""
    rng = np.random.default_rng(instance)
    widths = np.geomspace(0.01, 1, dimension)
    whitening = stats.ortho_group.rvs(dimension, random_state=rng) / widths
    mean = rng.uniform(-2, 2, dimension)
    log_peak = -np.log(widths).sum() - dimension * _LOG_SQRT_2PI
    return _in_box(lambda x: log_peak - jnp.sum(((x - mean) @ whitening) ** 2) / 2, dimension, -10, 10)


def banana(dimension: int) -> Problem:
    """Pairs of parameters, each on a thin parabola."""

    def log_likelihood(x: Array) -> Array:
        a, b = x.reshape(-1, 2).T
        return jnp.sum(_log_normal(a, 1) + _log_normal(b - (a**2 / 2 - 2), 0.1))

    return _in_box(log_likelihood, dimension, -20, 20)


def mixture(dimension: int, instance: int = 0) -> Problem:
    """Four round Gaussians of unequal weight and width, at random places."""
    weights, widths = np.array([0.4, 0.3, 0.2, 0.1]), np.array([0.6, 0.4, 0.5, 0.3])
    means = np.random.default_rng(instance).uniform(-6, 6, (4, dimension))
    return _in_box(_round_gaussians(weights, means, widths), dimension, -10, 10)


def eggbox() -> Problem:
    """Eighteen equal peaks in a plane, ten of them cut by the box."""
    # The midpoint rule converges exponentially here, because the integrand is periodic and even about each edge.
    wave = np.cos((np.arange(1000) + 0.5) * 5 * np.pi / 1000)
    log_mass = special.logsumexp((2 + np.outer(wave, wave)) ** 5) + 2 * np.log(10 * np.pi / wave.size)
    return _in_box(lambda x: (2 + jnp.cos(x[0] / 2) * jnp.cos(x[1] / 2)) ** 5, 2, 0, 10 * np.pi, log_mass)


def shells(dimension: int) -> Problem:
    """Two thin spherical shells."""
    radius, width = 2, 0.1
    centres = np.outer([-3.5, 3.5], np.eye(dimension)[0])

    def log_likelihood(x: Array) -> Array:
        return logsumexp(_log_normal(jnp.linalg.norm(x - centres, axis=1) - radius, width))

    unit_sphere = 2 * np.pi ** (dimension / 2) / special.gamma(dimension / 2)
    mass = len(centres) * unit_sphere * stats.norm(radius, width).moment(dimension - 1)
    return _in_box(log_likelihood, dimension, -6, 6, np.log(mass))


def loggamma(dimension: int) -> Problem:
    """Four peaks, skewed in half of their directions."""
    split = dimension // 2 + 1

    def log_skewed(y: Array) -> Array:
        return y - jnp.exp(y)

    def log_likelihood(x: Array) -> Array:
        first = jnp.logaddexp(log_skewed(x[0] - 10), log_skewed(x[0] + 10))
        second = jnp.logaddexp(_log_normal(x[1] - 10, 1), _log_normal(x[1] + 10, 1))
        rest = jnp.sum(log_skewed(x[2:split] - 10)) + jnp.sum(_log_normal(x[split:] - 10, 1))
        return first + second - math.log(4) + rest

    return _in_box(log_likelihood, dimension, -30, 30)


def funnel(dimension: int) -> Problem:
    """A Gaussian in `x` whose log width `v` is itself a parameter."""
    others = dimension - 1

    def log_likelihood(parameters: dict[str, Array]) -> Array:
        v, x = parameters["v"], parameters["x"]
        return _log_normal(v, 1) + jnp.sum(_log_normal(x * jnp.exp(-v), 1)) - others * v

    prior = {"v": dist.Uniform(-6.0, 6.0), "x": dist.Uniform(-30.0, 30.0).expand([others])}
    mass = integrate.quad(lambda v: stats.norm.pdf(v) * _mass_within(30 * np.exp(-v)) ** others, -6, 6)[0]
    return Problem(Model(prior, log_likelihood), math.log(mass / 12) - others * math.log(60))


def spike(dimension: int) -> Problem:
    """A broad Gaussian that hides a narrow one with a hundred times its mass."""
    weights, widths = np.array([1.0, 100.0]), np.array([0.1, 0.01])
    mass = weights @ _mass_within(0.5 / widths) ** dimension
    return _in_box(_round_gaussians(weights, np.zeros((1, dimension)), widths), dimension, -0.5, 0.5, np.log(mass))


SPEED_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "gauss10": partial(gauss, 10),
    "gauss50": partial(gauss, 50),
    "gauss200": partial(gauss, 200),
    "banana8": partial(banana, 8),
    "mixture10": partial(mixture, 10),
    "eggbox2": eggbox,
    "shells10": partial(shells, 10),
    "loggamma10": partial(loggamma, 10),
    "loggamma30": partial(loggamma, 30),
    "funnel10": partial(funnel, 10),
    "spike20": partial(spike, 20),
}


def _in_box(
    log_likelihood: Callable[[Array], Array], dimension: int, low: float, high: float, log_mass: float = 0.0
) -> Problem:
    """The problem of one vector `x` in a cube, over which the likelihood integrates to exp(log_mass)."""
    prior = {"x": dist.Uniform(float(low), float(high)).expand([dimension])}
    model = Model(prior, lambda parameters: log_likelihood(parameters["x"]))
    return Problem(model, float(log_mass) - dimension * math.log(high - low))


def _log_normal(residual: Array, width: float) -> Array:
    return -((residual / width) ** 2) / 2 - (math.log(width) + _LOG_SQRT_2PI)


def _round_gaussians(weights: np.ndarray, means: np.ndarray, widths: np.ndarray) -> Callable[[Array], Array]:
    log_peaks = np.log(weights) - means.shape[1] * (np.log(widths) + _LOG_SQRT_2PI)
    return lambda x: logsumexp(log_peaks - jnp.sum((x - means) ** 2, axis=1) / (2 * widths**2))


def _mass_within(sigmas: np.ndarray) -> np.ndarray:
    return special.erf(sigmas / math.sqrt(2))

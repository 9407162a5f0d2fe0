"""Random problems with exact answers, in any dimension from 2.

Most have a round normal prior, so that the likelihood can be turned to any axes. In those axes it is a product of small
factors, each of which has a closed form or one integral.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.nn import logsumexp
from jax.scipy.stats import norm
from scipy import special, stats

from jaxev._benchmark.problems import Problem
from jaxev._model.model import Model

Generator = Callable[[np.random.Generator, int], Problem]

MOST_AWKWARD = 8  # axes that are curved, walled or split; the others are Gaussian


def modes(rng: np.random.Generator, d: int) -> Problem:
    """Up to eight peaks, each with its own mass, size and axes."""
    count = int(rng.integers(2, 9))
    means, widths = (
        rng.normal(0, 0.8, (count, d)),
        _log_uniform(rng, 0.08, 0.2, (count, 1)) * rng.uniform(1, 2, (count, d)),
    )
    rotations = np.stack([_rotation(rng, d) for _ in range(count)])
    turned, shares = np.einsum("kij,kj->ki", rotations, means), rng.dirichlet(np.full(count, 3.0))
    log_weights = np.log(shares) - _seen(turned, widths).sum(1)
    return _turned(
        rng, d, lambda x: logsumexp(log_weights + norm.logpdf(rotations @ x, turned, widths).sum(1)), 0, False
    )


def separable(rng: np.random.Generator, d: int) -> Problem:
    """Some parameters each have two peaks, in every combination."""
    count = _awkward_count(rng, d)
    means, widths = rng.uniform(0.4, 1.5, (2, count)) * [[-1], [1]], _log_uniform(rng, 0.03, 0.2, (2, count))
    truth = special.logsumexp(_seen(means, widths), axis=0).sum()
    return _among_gaussians(rng, d, count, lambda u: logsumexp(norm.logpdf(u, means, widths), 0).sum(), truth, False)


def curved(rng: np.random.Generator, d: int) -> Problem:
    """Pairs of axes, each on a parabola."""
    pairs = _awkward_count(rng, d) // 2
    length, bend, width = rng.uniform(0.2, 0.6, pairs), rng.uniform(0.5, 2, pairs), _log_uniform(rng, 0.02, 0.2, pairs)

    def log_like(u: Array) -> Array:
        a, b = u.reshape(2, -1)
        return jnp.sum(norm.logpdf(a, 0, length) + norm.logpdf(b, bend * a**2, width))

    truth = _log_integral(lambda a: stats.norm.logpdf(a) + stats.norm.logpdf(a, 0, length) + _seen(bend * a**2, width))
    return _among_gaussians(rng, d, 2 * pairs, log_like, truth.sum())


def skewed(rng: np.random.Generator, d: int) -> Problem:
    """Exponential tails on every axis, one up to five times as long as the other."""
    means, widths = rng.normal(0, 0.5, d), _log_uniform(rng, 0.01, 0.1, d) * rng.choice([-1, 1], d)
    shapes = rng.uniform(0.2, 1, d)

    def log_like(u: Array) -> Array:
        t = (u - means) / widths
        return jnp.sum(shapes * t - (1 + shapes) * jnp.logaddexp(0, t))

    def integrand(t: np.ndarray) -> np.ndarray:
        return stats.norm.logpdf(means + widths * t) + shapes * t - (1 + shapes) * np.logaddexp(0, t)

    return _turned(rng, d, log_like, np.sum(_log_integral(integrand, 120) + np.log(abs(widths))))


def funnel(rng: np.random.Generator, d: int) -> Problem:
    """One axis sets the widths of all the others."""
    mean, spread, opening = rng.normal(0, 0.5), rng.uniform(0.2, 0.5), rng.uniform(1, 3)
    widths = _log_uniform(rng, 0.003, 0.03, d - 1)

    def log_like(u: Array) -> Array:
        return norm.logpdf(u[0], mean, spread) + norm.logpdf(u[1:], 0, widths * jnp.exp(opening * (u[0] - mean))).sum()

    def integrand(v: np.ndarray) -> np.ndarray:
        others = _seen(0, widths * np.exp(opening * (v - mean))).sum(1, keepdims=True)
        return stats.norm.logpdf(v) + stats.norm.logpdf(v, mean, spread) + others

    return _turned(rng, d, log_like, _log_integral(integrand).item())


def walled(rng: np.random.Generator, d: int) -> Problem:
    """The likelihood is zero beyond some planes that pass through the posterior."""
    count = _awkward_count(rng, d) // 2
    means, widths, sigmas = rng.normal(0, 0.5, count), _log_uniform(rng, 0.03, 0.5, count), rng.uniform(-1, 1, count)
    walls = means / (1 + widths**2) + sigmas * widths / np.hypot(1, widths)

    def log_like(u: Array) -> Array:
        return jnp.where(u > walls, norm.logpdf(u, means, widths), -jnp.inf).sum()

    return _among_gaussians(rng, d, count, log_like, np.sum(_seen(means, widths) + stats.norm.logsf(sigmas)))


def hierarchy(rng: np.random.Generator, d: int) -> Problem:
    """Random effects, centred or not, with data that say anything from little to much about each."""
    count = max(d - 2, 1)
    errors = _log_uniform(rng, 0.1, 3) * rng.uniform(0.5, 2, count)
    return random_effects(rng.normal(1, np.hypot(rng.uniform(0.2, 1.5), errors)), errors, centred=rng.random() < 0.5)


def random_effects(y: np.ndarray, errors: np.ndarray, centred: bool) -> Problem:
    """y ~ N(effect, error), effect ~ N(mean, scale), mean ~ N(0, 5) and scale ~ HalfNormal(2)."""

    def model() -> None:
        mean, scale = numpyro.sample("mean", dist.Normal(0, 5)), numpyro.sample("scale", dist.HalfNormal(2))
        with numpyro.plate("groups", len(y)):
            if centred:
                effects = numpyro.sample("effects", dist.Normal(mean, scale))
            else:
                effects = mean + scale * numpyro.sample("effects", dist.Normal())
            numpyro.sample("y", dist.Normal(effects, errors), obs=y)

    def integrand(t: np.ndarray) -> np.ndarray:
        log_scale = np.arcsinh(t) * 4 - 0.5  # fine near the data's scale, and far-reaching below it
        variances = np.exp(2 * log_scale) + errors**2
        precision = 1 / 25 + np.sum(1 / variances, axis=1, keepdims=True)
        fit = stats.norm.logpdf(y, 0, variances**0.5).sum(1, keepdims=True)
        fit += np.sum(y / variances, axis=1, keepdims=True) ** 2 / (2 * precision) - np.log(25 * precision) / 2
        return fit + stats.halfnorm.logpdf(np.exp(log_scale), 0, 2) + log_scale + np.log(4 / np.hypot(1, t))

    return Problem(Model.from_numpyro(model), _log_integral(integrand, 10, 0.004).item())


GENERATORS: dict[str, Generator] = {
    generator.__name__: generator for generator in (modes, separable, curved, skewed, funnel, walled, hierarchy)
}


def generated(kind: str, dimension: int, instance: int) -> Problem:
    """The same arguments give the same problem."""
    return GENERATORS[kind](np.random.default_rng([list(GENERATORS).index(kind), dimension, instance]), dimension)


def _turned(
    rng: np.random.Generator, d: int, log_like: Callable[[Array], Array], truth: float, rotated: bool = True
) -> Problem:
    """A likelihood of unit normal variables, as one of parameters in other axes and units."""
    rotation, units = _rotation(rng, d) if rotated else None, _log_uniform(rng, 0.01, 100, d)

    def of_parameters(parameters: dict[str, Array]) -> Array:
        x = parameters["x"] / units
        return log_like(x if rotation is None else rotation @ x)

    return Problem(Model({"x": dist.Normal(0.0, units)}, of_parameters), float(truth))


def _among_gaussians(
    rng: np.random.Generator, d: int, count: int, log_like: Callable[[Array], Array], truth: float, rotated: bool = True
) -> Problem:
    """`log_like` on the first axes, and a measurement of each of the others."""
    means, widths = rng.normal(0, 0.5, d - count), _log_uniform(rng, 0.03, 1, d - count)
    truth += _seen(means, widths).sum()
    return _turned(rng, d, lambda u: log_like(u[:count]) + norm.logpdf(u[count:], means, widths).sum(), truth, rotated)


def _awkward_count(rng: np.random.Generator, d: int) -> int:
    return int(rng.integers(2, min(d, MOST_AWKWARD) + 1))


def _seen(mean: np.ndarray | float, width: np.ndarray) -> np.ndarray:
    """The log evidence of a normal measurement of a unit normal variable."""
    return stats.norm.logpdf(mean, 0, np.hypot(1, width))


def _log_integral(integrand: Callable[[np.ndarray], np.ndarray], reach: float = 8, step: float = 0) -> np.ndarray:
    """Of each column of a smooth log integrand, for which the trapezoid rule converges exponentially."""
    step = step or reach / 2000
    return special.logsumexp(integrand(np.arange(-reach, reach, step)[:, None]), axis=0) + math.log(step)


def _rotation(rng: np.random.Generator, d: int) -> np.ndarray:
    return stats.ortho_group.rvs(d, random_state=rng)


def _log_uniform(rng: np.random.Generator, low: float, high: float, shape: int | tuple[int, ...] = ()) -> np.ndarray:
    return np.exp(rng.uniform(math.log(low), math.log(high), shape))

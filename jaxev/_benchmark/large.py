"""Problems with many parameters or many modes, and exact answers."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from scipy import integrate, special, stats

from jaxev._benchmark.awkward import round_peaks
from jaxev._benchmark.generators import random_effects
from jaxev._benchmark.problems import Problem
from jaxev._model.model import Model


def many_well(d: int) -> Problem:
    """Half of the parameters have two wells each, which makes 2^(d/2) modes."""

    def well(x: Array | float) -> Array | float:
        return -(x**4) + 6 * x**2 + x / 2

    def log_like(parameters: dict[str, Array]) -> Array:
        x, y = parameters["x"].reshape(-1, 2).T
        return jnp.sum(well(x) - y**2 / 2) - norm.logpdf(parameters["x"], 0, 2).sum()

    pair = integrate.quad(lambda x: math.exp(well(x)), -5, 5)[0] * math.sqrt(2 * math.pi)
    return Problem(Model({"x": dist.Normal(0.0, 2.0).expand([d])}, log_like), d / 2 * math.log(pair))


def horseshoe(count: int, centred: bool = True) -> Problem:
    """Means in unit noise, of which a tenth are not zero, under the horseshoe prior."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=count) + np.where(np.arange(count) < count // 10, rng.normal(0, 6, count), 0)

    def model() -> None:
        overall = numpyro.sample("overall", dist.HalfCauchy(1))
        with numpyro.plate("means", count):
            scale = overall * numpyro.sample("local", dist.HalfCauchy(1))
            mean = (
                numpyro.sample("mean", dist.Normal(0, scale))
                if centred
                else scale * numpyro.sample("mean", dist.Normal())
            )
            numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    logs, spacing = np.linspace(-25, 25, 501, retstep=True)
    log_weights = stats.halfcauchy.logpdf(np.exp(logs)) + logs + math.log(spacing)
    widths = np.hypot(1, np.exp(logs[:, None] + logs))
    given_overall = sum(special.logsumexp(log_weights + stats.norm.logpdf(datum, 0, widths), axis=1) for datum in y)
    return Problem(Model.from_numpyro(model), special.logsumexp(given_overall + log_weights))


def effects(count: int, centred: bool = True) -> Problem:
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.5, 2, count)
    return random_effects(rng.normal(1, np.hypot(1, errors)), errors, centred)


def equal_peaks(count: int, d: int, width: float = 0.3) -> Problem:
    """Separate peaks that each hold the same share of the posterior."""
    means = np.random.default_rng(0).normal(size=(count, d))
    log_weights = -stats.norm.logpdf(means, 0, math.hypot(1, width)).sum(1)
    return round_peaks(np.exp(log_weights - log_weights.mean()), means, np.full(count, width))


def spikes_and_slabs(count: int, spike: float) -> Problem:
    y, widths = np.linspace(-1, 1.2, count), np.array([spike, 1])
    prior = dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), dist.Normal(0, widths)).expand([count])
    truth = np.log(stats.norm.pdf(y[:, None], 0, np.hypot(0.4, widths)).mean(1)).sum()
    return Problem(Model({"x": prior}, lambda p: norm.logpdf(y, p["x"], 0.4).sum()), truth)


def ring_on_a_ring() -> Problem:
    """Each holds half of the mass, and one is fifty times the smaller."""

    def ring(x: Array, radius: float) -> Array:
        return norm.logpdf(jnp.linalg.norm(x), radius, radius / 100) - math.log(2 * math.pi * radius)

    def log_like(parameters: dict[str, Array]) -> Array:
        return jnp.logaddexp(ring(parameters["x"], 1), ring(parameters["x"] - np.array([1, 0]), 0.02))

    return Problem(Model({"x": dist.Uniform(-2.0, 2.0).expand([2])}, log_like), math.log(2 / 16))


LARGE_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "many_well32": partial(many_well, 32),
    "horseshoe50": partial(horseshoe, 50),
    "effects100": partial(effects, 100),
    "effects1000": partial(effects, 1000),
    "ten_peaks100": partial(equal_peaks, 10, 100),
    "hundred_peaks100": partial(equal_peaks, 100, 100),
    "spikes_and_slabs8": partial(spikes_and_slabs, 8, 1e-3),
    "ring_on_a_ring": ring_on_a_ring,
}

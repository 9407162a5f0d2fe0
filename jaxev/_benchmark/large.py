"""Problems with many parameters or many modes, and exact answers."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm
from scipy import integrate, signal, special, stats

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


def needle_period(instance: int = 0) -> Problem:
    """A sinusoid seen 40 times in two thousand cycles. Its period's peak spans a millionth of the prior."""
    rng = np.random.default_rng(instance)
    times = rng.uniform(0, 3000, 40)
    y = 2 * np.sin(math.tau * (times / 1.3719 + rng.random())) + rng.normal(size=len(times))

    def log_like(parameters: dict[str, Array]) -> Array:
        phases, (a, b) = math.tau * times / parameters["period"], parameters["amplitudes"]
        return norm.logpdf(y, a * jnp.cos(phases) + b * jnp.sin(phases)).sum()

    # At each frequency the amplitudes integrate in closed form.
    frequencies, spacing = np.linspace(1e-3, 2, 200_000, retstep=True)
    waves = np.exp(1j * math.tau * np.outer(frequencies, times))
    design = np.stack([waves.real, waves.imag], axis=1)
    precision, pull = design @ design.swapaxes(1, 2) + np.eye(2) / 4, design @ y
    gains = (
        np.sum(pull * np.linalg.solve(precision, pull[..., None])[..., 0], axis=1) - np.linalg.slogdet(4 * precision)[1]
    )
    truth = special.logsumexp(gains / 2, b=spacing / frequencies / math.log(2000)) + stats.norm.logpdf(y).sum()
    return Problem(
        Model({"period": dist.LogUniform(0.5, 1e3), "amplitudes": dist.Normal(0, 2).expand([2])}, log_like), truth
    )


def latent_series(count: int = 60, instance: int = 0) -> Problem:
    """An autoregression seen in noise, with its shocks as parameters."""
    rng = np.random.default_rng(instance)
    y = signal.lfilter([0.5], [1, -0.85], rng.normal(size=count)) + 0.4 * rng.normal(size=count)

    def log_like(parameters: dict[str, Array]) -> Array:
        shocks = parameters["size"] * parameters["shocks"]
        path = jax.lax.scan(lambda last, shock: (parameters["memory"] * last + shock,) * 2, jnp.zeros(()), shocks)[1]
        return norm.logpdf(y, path, parameters["noise"]).sum()

    # The Kalman filter, at the midpoints of a grid that holds all the mass.
    axis = (np.arange(60) + 0.5) / 60
    memory, size, noise = np.meshgrid(2 * axis - 1, 1.5 * axis, 1.5 * axis)
    total, mean, variance = stats.halfnorm.logpdf(size) + stats.halfnorm.logpdf(noise), 0 * size, 0 * size
    for datum in y:
        mean, variance = memory * mean, memory**2 * variance + size**2
        gain = variance / (variance + noise**2)
        total -= ((datum - mean) ** 2 * gain / variance + np.log(math.tau * variance / gain)) / 2
        mean, variance = mean + gain * (datum - mean), variance * (1 - gain)
    prior = {"memory": dist.Uniform(-1, 1), "size": dist.HalfNormal(1), "noise": dist.HalfNormal(1)}
    model = Model(prior | {"shocks": dist.Normal().expand([count])}, log_like)
    return Problem(model, special.logsumexp(total, b=1.5**2 / total.size))


LARGE_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "many_well32": partial(many_well, 32),
    "horseshoe50": partial(horseshoe, 50),
    "effects100": partial(effects, 100),
    "effects1000": partial(effects, 1000),
    "ten_peaks100": partial(equal_peaks, 10, 100),
    "hundred_peaks100": partial(equal_peaks, 100, 100),
    "spikes_and_slabs8": partial(spikes_and_slabs, 8, 1e-3),
    "ring_on_a_ring": ring_on_a_ring,
    "needle_period": needle_period,
    "latent_series": latent_series,
}

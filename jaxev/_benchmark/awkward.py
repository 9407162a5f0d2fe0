"""Problems of the kinds that break evidence codes, each with its exact answer, and harder siblings of them."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from scipy import integrate, special, stats

from jaxev._benchmark.problems import Problem
from jaxev._model.model import Model
from jaxev._model.periodic import Periodic


def _problem(prior: dist.Distribution, log_like: Callable[[Any], Any], truth: float, **options: Any) -> Problem:
    return Problem(Model({"x": prior}, lambda p: jnp.sum(log_like(p["x"])), **options), float(truth))


def _normal(d: int) -> dist.Distribution:
    return dist.Normal(0.0, 1.0).expand([d])


def _log_integral(function: Callable[[float], float], low: float, high: float, *peaks: float) -> float:
    return math.log(integrate.quad(function, low, high, points=peaks or None, limit=200)[0])


def _rotation(d: int) -> np.ndarray:
    return np.linalg.qr(np.random.default_rng(d).normal(size=(d, d)))[0]


def round_peaks(weights: Any, means: Any, widths: Any, offset: float = 0.0) -> Problem:
    """A unit normal prior, and a likelihood that is a mixture of round Gaussians."""
    log_weights, means, widths = np.log(weights), np.asarray(means, float), np.asarray(widths, float)[:, None]
    truth = special.logsumexp(log_weights + stats.norm.logpdf(means, 0, np.hypot(1, widths)).sum(1))

    def log_like(x: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(log_weights + norm.logpdf(x, means, widths).sum(1)) + offset

    return _problem(_normal(means.shape[1]), log_like, truth + offset)


def isotropic(d: int, width: float, offset: float = 0.0) -> Problem:
    truth = -d / 2 * math.log(2 * math.pi * (1 + width**2))
    return _problem(_normal(d), lambda x: norm.logpdf(x, 0, width).sum() + offset, truth + offset)


def narrow_beside_broad(d: int = 5, rotated: bool = False) -> Problem:
    axis = _rotation(d)[0] if rotated else np.eye(d)[0]
    return round_peaks([0.2, 0.8], [-3 * axis, 3 * axis], [0.5, 0.02])


def label_switching(d: int) -> Problem:
    means = list(itertools.permutations(np.linspace(-1, 1, d)))
    return round_peaks(np.full(len(means), 1 / len(means)), means, np.full(len(means), 0.3 / d))


def cut(edge: float, zero: float = -np.inf, d: int = 1) -> Problem:
    """A likelihood that is zero, or a stand-in for it, on one side of a plane."""
    normal = _rotation(d)[0] if d > 1 else np.ones(1)
    truth = stats.norm.logsf(edge * 2**0.5) - d / 2 * math.log(2)
    return _problem(_normal(d), lambda x: jnp.where(x @ normal > edge, -x @ x / 2, zero), truth)


def heavy_prior(d: int = 1, informed: int = 1) -> Problem:
    """Cauchy priors, of which the likelihood narrows only some."""
    one = _log_integral(lambda x: stats.cauchy.pdf(x) * math.exp(-x * x / 2), -40, 40)
    return _problem(dist.Cauchy(0.0, 1.0).expand([d]), lambda x: -(x[:informed] ** 2) / 2, informed * one)


def ordered(d: int, as_constraint: bool = True) -> Problem:
    """Uniform on 0 < x₁ < x₂ < ... < 1, and L is the last."""

    def rising(p: Any) -> jax.Array:
        return jnp.all(jnp.diff(p["x"]) > 0)

    prior, truth = {"x": dist.Uniform(0.0, 1.0).expand([d])}, math.log(d / (d + 1))
    if as_constraint:
        return Problem(Model(prior, lambda p: jnp.log(p["x"][-1]), rising), truth)
    return Problem(
        Model(prior, lambda p: jnp.where(rising(p), jnp.log(p["x"][-1]), -jnp.inf)), truth - math.lgamma(d + 1)
    )


def seam(d: int) -> Problem:
    truth = d * (100 + math.log(special.i0e(100)))
    return _problem(Periodic(0.0, 2 * math.pi).expand([d]), lambda x: 100 * jnp.cos(x), truth)


def edge(d: int, power: int) -> Problem:
    """A peak on the prior's edge: an exponential, or half a Gaussian."""
    truth = math.log(0.01) if power == 1 else math.log(0.01 * (math.pi / 2) ** 0.5)
    return _problem(dist.Uniform(0.0, 1.0).expand([d]), lambda x: -((100 * x) ** power) / power, d * truth)


def ring(d: int) -> Problem:
    truth = _log_integral(lambda r2: stats.chi2.pdf(r2, d) * stats.norm.pdf(r2, 4, 0.1), 2, 6, 4)
    return _problem(_normal(d), lambda x: norm.logpdf(x @ x, 4, 0.1), truth)


def thin(d: int, measured: int, width: float, decades: float = 0) -> Problem:
    """Some rotated directions are measured very well, the rest not at all, in units that span many decades."""
    units, rows = np.logspace(-decades / 2, decades / 2, d), _rotation(d)[:measured] * 2**0.5
    truth = measured * stats.norm.logpdf(1, 0, np.hypot(2**0.5, width))
    return _problem(dist.Normal(0.0, units), lambda x: norm.logpdf(1, rows @ (x / units), width), truth)


def singular(power: float, d: int = 1) -> Problem:
    truth = -d * math.log(1 - power) if power < 1 else math.inf
    return _problem(dist.Uniform(0.0, 1.0).expand([d]), lambda x: -power * jnp.log(x), truth)


def vague_precision(d: int = 1, informed: int = 1) -> Problem:
    """Half of the draws of Gamma(0.001, 0.001) underflow to zero."""
    truth = informed * stats.t.logpdf(1, 0.002)
    return _problem(dist.Gamma(0.001, 0.001).expand([d]), lambda x: norm.logpdf(1, 0, x[:informed] ** -0.5), truth)


def plateau(d: int = 1) -> Problem:
    side = 0.1 ** (1 / d)
    return _problem(
        dist.Uniform(0.0, 1.0).expand([d]), lambda x: jnp.where(jnp.all(x < side), math.log(50), 0), math.log(5.9)
    )


def sparse_simplex() -> Problem:
    alpha, counts = np.full(5, 0.05), np.array([9, 0, 3, 0, 0])
    truth = stats.dirichlet_multinomial.logpmf(counts, alpha, 12)
    return _problem(dist.Dirichlet(alpha), lambda x: dist.Multinomial(12, x).log_prob(counts), truth)


def rotated_banana(d: int) -> Problem:
    def log_like(x: jax.Array) -> jax.Array:
        a, b = (_rotation(d) @ x).reshape(2, -1)
        return norm.logpdf(a) + norm.logpdf(b, a * a / 2 - 2, 0.1)

    return _problem(dist.Uniform(-30.0, 30.0).expand([d]), log_like, -d * math.log(60))


def many_faults() -> Problem:
    """A cut, a seam, an edge, a kink, two modes, a huge offset and wild units, all at once."""
    prior = {
        "cut": dist.Normal(0.0, 1e-9),
        "phase": Periodic(0.0, 2 * math.pi),
        "edge": dist.Uniform(0.0, 1e12),
        "pair": dist.Uniform(-10.0, 10.0).expand([2]),
    }

    def log_like(p: Any) -> jax.Array:
        pair = jnp.logaddexp(-abs(p["pair"] - 4).sum() * 10, -abs(p["pair"] + 4).sum() * 5)
        rest = 100 * jnp.cos(p["phase"]) - p["edge"] / 1e7 + pair - 1e7
        return jnp.where(p["cut"] > 2e-9, rest, -1e300)

    truth = stats.norm.logsf(2) + seam(1).truth + math.log(1e-5) + math.log((0.2**2 + 0.4**2) / 400) - 1e7
    return Problem(Model(prior, log_like), truth)


AWKWARD_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "half_cut": partial(cut, 0.0),
    "far_cut": partial(cut, 3.0),
    "stand_in_1e30": partial(cut, 3.0, -1e30),
    "stand_in_1e300": partial(cut, 3.0, -1e300),
    "heavy_prior": heavy_prior,
    "twelve_decades": partial(isotropic, 10, 1e-6),
    "offset": partial(isotropic, 10, 0.1, -1e7),
    "phase_transition": partial(round_peaks, [0.1, 0.9], np.zeros((2, 10)), [0.3, 0.01]),
    "narrow_beside_broad": narrow_beside_broad,
    "label_switching": partial(label_switching, 3),
    "truncated_prior": lambda: _problem(dist.HalfNormal(1.0), lambda x: -x * x / 2, -math.log(2) / 2),
    "constraint": partial(ordered, 2),
    "likelihood_cut": partial(ordered, 2, False),
    "nan_as_zero": lambda: _problem(dist.Normal(), jnp.log, stats.norm.logpdf(0), nan="zero"),
    "nan_gradient": lambda: _problem(
        dist.Normal(),
        lambda x: jnp.where(x > 0, -(jnp.sqrt(x) ** 2), 0),
        math.log(0.5 + math.e**0.5 * stats.norm.sf(1)),
    ),
    "plateau": plateau,
    "seam": partial(seam, 1),
    "edge_gaussian": partial(edge, 1, 2),
    "edge_exponential": partial(edge, 1, 1),
    "ring": partial(ring, 2),
    "flat_top": lambda: _problem(
        dist.Uniform(-1.0, 1.0), lambda x: -100 * x**4, _log_integral(lambda x: math.exp(-100 * x**4) / 2, -1, 1)
    ),
    "ill_conditioned": partial(thin, 2, 1, 1e-4),
    "singular": partial(singular, 0.9),
    "vague_precision": vague_precision,
}

HARDER_PROBLEMS: dict[str, Callable[[], Problem]] = {
    "rotated_cut": partial(cut, 3.0, -1e30, 12),
    "heavy_and_unconstrained": partial(heavy_prior, 8, 4),
    "nested_spikes": partial(round_peaks, [0.2, 0.3, 0.5], np.zeros((3, 15)), [0.3, 0.01, 1e-4]),
    "rotated_narrow_beside_broad": partial(narrow_beside_broad, 8, True),
    "label_switching_720": partial(label_switching, 6),
    "ordered_seven": partial(ordered, 7),
    "plateau_corner": partial(plateau, 6),
    "twelve_seams": partial(seam, 12),
    "twenty_edges": partial(edge, 20, 1),
    "sphere": partial(ring, 6),
    "thin_in_wild_units": partial(thin, 20, 8, 1e-5, 24),
    "four_singularities": partial(singular, 0.9, 4),
    "vague_and_unconstrained": partial(vague_precision, 4, 2),
    "sparse_simplex": sparse_simplex,
    "rotated_banana": partial(rotated_banana, 6),
    "many_faults": many_faults,
}

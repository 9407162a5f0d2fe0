"""Models of public data with many latent values, each written with those as parameters. `published.py` finds the data.

Each log Z comes from a method that uses the model's structure: quadrature over the scales, a filter on a grid, or
importance sampling. That of the 900 pines cells is from the runs stored in github.com/jeremyhengjm/controlledSMC.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from published import read_columns, table

import jaxev
from jaxev._benchmark.problems import Problem


def brownian_motion():
    y = table("brownian/observed.csv", (30,), skiprows=1)
    seen = np.isfinite(y)

    def model():
        step, noise = (numpyro.sample(name, dist.LogNormal(0, 2)) for name in ("step", "noise"))
        path = numpyro.sample("path", dist.GaussianRandomWalk(step, len(y)))
        numpyro.sample("y", dist.Normal(path[seen], noise), obs=y[seen])

    return Problem(jaxev.Model.from_numpyro(model), 1.18775)


def radon():
    """Gelman & Hill's houses in Minnesota."""
    houses = read_columns("radon/minnesota.csv", (946, 5))
    predictors = np.column_stack([houses[name] for name in ("log_uranium", "floor", "floor_by_county")])

    def model():
        mean, weights = numpyro.sample("mean", dist.Normal()), numpyro.sample("weights", dist.Normal().expand([3]))
        spread, noise = (numpyro.sample(name, dist.HalfNormal()) for name in ("spread", "noise"))
        counties = numpyro.sample("counties", dist.Normal(mean, spread).expand([85]))
        expected = predictors @ weights + counties[houses["county"].astype(int)]
        numpyro.sample("log_radon", dist.Normal(expected, noise), obs=houses["log_radon"])

    return Problem(jaxev.Model.from_numpyro(model), -1121.4165)


def volatility(days, truth):
    changes = np.diff(table("stochastic_volatility/sp500_closing_prices.csv", (2517,), skiprows=1))[-days:]

    def model():
        memory = 2 * numpyro.sample("memory", dist.Beta(20, 1.5)) - 1
        level, size = numpyro.sample("level", dist.Cauchy(0, 5)), numpyro.sample("size", dist.HalfCauchy(2))
        shocks = (size * numpyro.sample("shocks", dist.Normal().expand([days]))).at[0].divide(jnp.sqrt(1 - memory**2))
        log_variance = level + jax.lax.scan(lambda last, shock: (memory * last + shock,) * 2, 0.0, shocks)[1]
        numpyro.sample("changes", dist.Normal(0, jnp.exp(log_variance / 2)), obs=changes - changes.mean())

    return Problem(jaxev.Model.from_numpyro(model), truth)


def item_response():
    student, question, correct = table(
        "item_response/responses.csv", (30012, 3), delimiter=",", skiprows=1, dtype=int
    ).T

    def model():
        mean = numpyro.sample("mean", dist.Normal(0.75, 1))
        ability = numpyro.sample("ability", dist.Normal().expand([400]))
        difficulty = numpyro.sample("difficulty", dist.Normal().expand([100]))
        numpyro.sample("correct", dist.Bernoulli(logits=mean + ability[student] - difficulty[question]), obs=correct)

    return Problem(jaxev.Model.from_numpyro(model), -16959.45)


def pines(side, truth):
    """The log-Gaussian Cox process of Møller, Syversveen & Waagepetersen (1998), with the field whitened."""
    points = table("finnish_pines/pines.csv", (126, 2), delimiter=",", skiprows=1, usecols=(1, 2))
    counts = np.bincount(np.minimum((side * points).astype(int), side - 1) @ [side, 1], minlength=side**2)
    cells = np.indices((side, side)).reshape(2, -1).T
    root = np.linalg.cholesky(1.91 * np.exp(-33 * np.linalg.norm(cells[:, None] - cells, axis=-1) / side))

    def log_like(parameters):
        field = math.log(len(points)) - 1.91 / 2 + root @ parameters["white"]
        return jnp.sum(counts * field - jnp.exp(field) / side**2)

    return Problem(jaxev.Model({"white": dist.Normal().expand([side**2])}, log_like), truth)


# The last five truths are themselves good to 0.01 to 0.03, and the very last only to 0.1.
LATENT_PROBLEMS = {
    "brownian32": brownian_motion,
    "radon91": radon,
    "volatility103": partial(volatility, 100, -573.84),
    "item_response501": item_response,
    "pines900": partial(pines, 30, 497.62),
    "pines1600": partial(pines, 40, 501.78),
    "volatility2519": partial(volatility, 2516, -10502.80),
}

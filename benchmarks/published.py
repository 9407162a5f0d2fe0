"""Reproduce published evidences with jaxev's defaults, and print them as a Markdown table.

JAXEV_DATA=/path/to/data python benchmarks/published.py radiata pima1

The data are public but not shipped with jaxev. A missing file's message says where to find it.
"""

import argparse
import math
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import jaxev

GYM = "among Inference Gym's datasets in github.com/tensorflow/probability, as CSV with a header"
ORIGINS = {
    "radiata_pine/radiata_friel_data.csv": "in the folder linear_regression of github.com/mrc-ide/referenced-TI",
    "pima/pima_raw_derived.csv": "Pima.tr above Pima.te from R's MASS package, as CSV with a header, type 0 or 1",
    "sonar/sonar.csv": "sonar.csv of github.com/jbrownlee/Datasets, from the UCI repository",
    "ionosphere/ionosphere.csv": "ionosphere.csv of github.com/jbrownlee/Datasets, from the UCI repository",
    "galaxy/galaxies_derived.csv": "the 82 velocities `galaxies` from R's MASS package, one a line under a header",
    "brownian/observed.csv": f"the observations in brownian_motion_missing_middle_observations.py, {GYM}",
    "item_response/responses.csv": f"the training answers in synthetic_item_response_theory.py, {GYM}",
    "stochastic_volatility/sp500_closing_prices.csv": f"the prices in sp500_closing_prices.py, {GYM}",
    "radon/minnesota.csv": "examples/radon_minnesota_data.npz of github.com/yallup/swig, as CSV with a header",
    "finnish_pines/pines.csv": "targets/data/pines.csv of github.com/DenisBless/variational_sampling_methods",
    "eprv3/rvs_0001.txt": "data/rvs_0001.txt of github.com/EPRV3EvidenceChallenge/Inputs",
    "eprv3/prior_bounds_0001.txt": "data/prior_bounds_0001.txt of github.com/EPRV3EvidenceChallenge/Inputs",
}


def table(name, shape, **options):
    """A file's cells, which must have this shape. The options are those of `numpy.loadtxt`."""
    folder = os.environ.get("JAXEV_DATA")
    try:
        if not (folder and (path := Path(folder, name)).is_file()):
            raise ValueError(f"it is not in {folder}" if folder else "JAXEV_DATA is not set")
        cells = np.loadtxt(path, encoding="utf-8-sig", quotechar='"', **options)
        if cells.shape != shape:
            raise ValueError(f"its table has the shape {cells.shape}, not {shape}")
    except ValueError as error:
        raise jaxev.InputError(
            f"Cannot read {name}: {error}. The file is {ORIGINS[name]}. Save it, in UTF-8, as {name} in a folder, and "
            "set the environment variable JAXEV_DATA to that folder."
        ) from error
    return cells


def read_columns(name, shape):
    rows, columns = shape
    header = table(name, (rows + 1, columns), delimiter=",", dtype=str)[0]
    return dict(zip(header, table(name, shape, delimiter=",", skiprows=1).T, strict=True))


# Regressions


def radiata_pine(covariate):
    """The strength of 42 pines against their density, "x", or their resin-adjusted density, "z"."""

    def regression(density, strength):
        precision = numpyro.sample("precision", dist.Gamma(3.0, 180_000.0))
        sigma = precision**-0.5
        intercept = numpyro.sample("intercept", dist.Normal(3000.0, sigma / math.sqrt(0.06)))
        slope = numpyro.sample("slope", dist.Normal(185.0, sigma / math.sqrt(6)))
        numpyro.sample("strength", dist.Normal(intercept + slope * density, sigma), obs=strength)

    pines = read_columns("radiata_pine/radiata_friel_data.csv", (42, 4))
    return jaxev.Model.from_numpyro(regression, pines[covariate] - pines[covariate].mean(), pines["y"].copy())


def logistic_regression(features, labels, ddof, prior_width=1.0):
    """An intercept and standardised features; a constant feature stays as a column of zeros."""
    spread = features.std(axis=0, ddof=ddof)
    design = np.c_[np.ones(len(labels)), (features - features.mean(axis=0)) / np.where(spread > 0, spread, 1)]
    signed = np.where(labels, 1, -1)[:, None] * design
    prior = {"weights": dist.Normal(0.0, prior_width).expand([design.shape[1]])}
    return jaxev.Model(prior, lambda p: jnp.sum(jax.nn.log_sigmoid(signed @ p["weights"])))


def pima(with_age, precision):
    """Diabetes in 532 women."""
    women = read_columns("pima/pima_raw_derived.csv", (532, 8))
    features = np.transpose([women[name] for name in ["npreg", "glu", "bmi", "ped"] + ["age"] * with_age])
    return logistic_regression(features, women["type"] == 1, ddof=1, prior_width=precision**-0.5)


def uci_classification(name, positive_label):
    rows = table(f"{name}/{name}.csv", {"sonar": (208, 61), "ionosphere": (351, 35)}[name], delimiter=",", dtype=str)
    return logistic_regression(rows[:, :-1].astype(float), rows[:, -1] == positive_label, ddof=0)


# Mixtures


def galaxies(components, variances):
    """The velocities of 82 galaxies as a mixture of unordered normals, with one variance or one for each."""
    velocities = table("galaxy/galaxies_derived.csv", (82,), skiprows=1)
    velocities = np.where(velocities == 26690, 26960, velocities) / 1000  # a typo that MASS documents

    def log_likelihood(p):
        normals = dist.Normal(p["means"][:, None], jnp.sqrt(p["variances"])[:, None])
        return jnp.sum(jax.nn.logsumexp(jnp.log(p["weights"])[:, None] + normals.log_prob(velocities), axis=0))

    prior = {
        "means": dist.Normal(20.0, 10.0).expand([components]),
        "variances": dist.InverseGamma(3.0, 20.0).expand([variances]),
        "weights": dist.Dirichlet(np.ones(components)),
    }
    return jaxev.Model(prior, log_likelihood)


# Planets


class Eccentricity(dist.Distribution):
    """Rayleigh with scale 0.2, cut at 1."""

    support = dist.constraints.unit_interval
    VARIANCE = 0.2**2
    MASS = -math.expm1(-0.5 / VARIANCE)

    def sample(self, key, sample_shape=()):
        quantile = jax.random.uniform(key, sample_shape + self.batch_shape)
        return jnp.sqrt(-2 * self.VARIANCE * jnp.log1p(-self.MASS * quantile))

    def log_prob(self, value):
        return jnp.log(value / (self.VARIANCE * self.MASS)) - value**2 / (2 * self.VARIANCE)


def taylor_sin_cos(x, terms):
    """Polynomials vectorise, whereas XLA's float64 sine and cosine on a CPU take one number at a time."""
    sin = cos = 0.0
    for k in reversed(range(terms)):
        sin = sin * x**2 + (-1) ** k / math.factorial(2 * k + 1)
        cos = cos * x**2 + (-1) ** k / math.factorial(2 * k)
    return x * sin, cos


def guess_eccentric_anomaly(mean, e):
    """Markley's (1995) cubic, for a mean anomaly from 0 to π. It is good to 5e-4, so float32 serves."""
    mean, e, gap = (jnp.asarray(value, jnp.float32) for value in (mean, e, 1 - e))
    alpha = (3 * math.pi**2 + 1.6 * math.pi / (1 + e) * (math.pi - mean)) / (math.pi**2 - 6)
    d = 3 * gap + alpha * e
    q = 2 * alpha * d * gap - mean**2
    r = 3 * alpha * d * (d - gap) * mean + mean**3
    w = jnp.exp(jnp.log(r + jnp.sqrt(q**3 + r**2)) * (2 / 3))
    return ((2 * r * w / (w**2 + w * q + q**2) + mean) / d).astype(float)


@jax.custom_jvp
def solve_kepler(mean_anomaly, e):
    """sin E and cos E where E - e sin E is the mean anomaly, to 1e-10 for e < 0.99: a guess and one Halley step."""
    wrapped = mean_anomaly - 2 * math.pi * jnp.round(mean_anomaly * (0.5 / math.pi))
    guess = guess_eccentric_anomaly(jnp.abs(wrapped), e)
    cos, sin = taylor_sin_cos(math.pi / 2 - guess, terms=9)
    miss, slope = guess - e * sin - jnp.abs(wrapped), 1 - e * cos
    sin_step, cos_step = taylor_sin_cos(miss * slope / (miss * e * sin / 2 - slope**2), terms=2)
    return jnp.sign(wrapped) * (sin * cos_step + cos * sin_step), cos * cos_step - sin * sin_step


@solve_kepler.defjvp
def differentiate_kepler(primals, tangents):
    (_, e), (d_mean, d_e) = primals, tangents
    sin, cos = solve_kepler(*primals)
    d_anomaly = (d_mean + sin * d_e) * (1 / (1 - e * cos))
    return (sin, cos), (cos * d_anomaly, -sin * d_anomaly)


def radial_velocity(times, period, amplitude, e, periastron, phase):
    """K (cos(ν + ω) + e cos ω), written in the eccentric anomaly."""
    sin, cos = solve_kepler(phase + 2 * math.pi / period * times, e)
    root = jnp.sqrt(1 - e**2)
    along, across = amplitude * root**2 * jnp.cos(periastron), amplitude * root * jnp.sin(periastron)
    return (along * cos - across * sin) * (1 / (1 - e * cos))


def eprv3(planets, narrow):
    """Dataset 1 of the EPRV3 evidence challenge: Keplerian orbits in correlated stellar noise."""
    times, velocities, errors = table("eprv3/rvs_0001.txt", (200, 3)).T
    times = times - times.mean()  # the epoch does not change Z, and this one decouples period and phase
    lag = times[:, None] - times
    stellar = 3 * np.exp(-(np.sin(np.pi * lag / 20) ** 2 / 0.25 + lag**2 / 2500) / 2)
    # Jitter adds a multiple of the identity, so one eigendecomposition serves every evaluation.
    eigenvalues, eigenvectors = np.linalg.eigh(stellar + np.diag(errors**2))
    rotated_velocities, rotated_ones = velocities @ eigenvectors, eigenvectors.sum(axis=0)

    def orbit(p, i):
        period, amplitude = jnp.exp(p["log_period"][i]), jnp.expm1(p["log1p_amplitude"][i])
        return radial_velocity(times, period, amplitude, p["eccentricity"][i], p["periastron"][i], p["phase"][i])

    def log_likelihood(p):
        residuals = rotated_velocities - p["offset"] * rotated_ones
        if planets:
            residuals -= sum(orbit(p, i) for i in range(planets)) @ eigenvectors
        variances = eigenvalues + jnp.expm1(p["log1p_jitter"]) ** 2
        return -jnp.sum(residuals**2 * (1 / variances) + jnp.log(2 * math.pi * variances)) / 2

    prior = {"offset": dist.Uniform(-1000.0, 1000.0), "log1p_jitter": dist.Uniform(0.0, math.log(100))}
    if planets:
        periods = np.tile([1.25, 10_000], (planets, 1))
        if narrow:
            periods = table("eprv3/prior_bounds_0001.txt", (3, 2), delimiter=",", usecols=(2, 3))[:planets]
        prior |= {
            "log_period": dist.Uniform(*np.log(periods).T),
            "log1p_amplitude": dist.Uniform(0.0, math.log(1000)).expand([planets]),
            "eccentricity": Eccentricity().expand([planets]),
            "periastron": jaxev.Periodic(0.0, 2 * math.pi).expand([planets]),
            "phase": jaxev.Periodic(0.0, 2 * math.pi).expand([planets]),
        }
    return jaxev.Model(prior, log_likelihood)


# The published values


class Published(NamedTuple):
    build: Callable[[], jaxev.Model]
    log_z: float
    uncertainty: float | None
    source: str


SOURCES = {
    "analytic": "The closed form of the model of Friel & Wyse (2012, arXiv:1111.1957), as given in "
    "github.com/mrc-ide/referenced-TI.",
    "Chib-Jeliazkov": "Friel & Wyse (2012, arXiv:1111.1957), as transcribed by Hubin & Storvik. The uncertainty is "
    "the distance to their Laplace value.",
    "DDS": 'The "ground truth" of Vargas, Grathwohl & Doucet (2023), in '
    "github.com/franciscovargas/denoising_diffusion_samplers. It has no error bar; the uncertainty is our allowance, "
    "about twice its distance from expectation propagation.",
    "Neal": "Neal's (1999) correction of Chib (1995, JASA 90), as quoted without an error bar in the tests of "
    "github.com/scristia/CNPBayes.",
    "EPRV3": "Our median and median absolute deviation of the submissions to the challenge of Nelson et al. (2020, "
    "arXiv:1806.04683), in natural logs. With planets it is a consensus, not a truth.",
}


def eprv3_consensus(planets, narrow, log10_z, deviation):
    return Published(partial(eprv3, planets, narrow), log10_z * math.log(10), deviation * math.log(10), "EPRV3")


PUBLISHED = {
    "radiata1": Published(partial(radiata_pine, "x"), -310.1280, None, "analytic"),
    "radiata2": Published(partial(radiata_pine, "z"), -301.7046, None, "analytic"),
    "pima1-broad": Published(partial(pima, with_age=False, precision=0.01), -257.23, 0.03, "Chib-Jeliazkov"),
    "pima2-broad": Published(partial(pima, with_age=True, precision=0.01), -259.84, 0.05, "Chib-Jeliazkov"),
    "pima1-narrow": Published(partial(pima, with_age=False, precision=1.0), -247.31, 0.02, "Chib-Jeliazkov"),
    "pima2-narrow": Published(partial(pima, with_age=True, precision=1.0), -247.58, 0.01, "Chib-Jeliazkov"),
    "sonar": Published(partial(uci_classification, "sonar", "R"), -108.580864, 0.3, "DDS"),
    "ionosphere": Published(partial(uci_classification, "ionosphere", "g"), -111.55908, 0.3, "DDS"),
    "galaxy2-shared": Published(partial(galaxies, 2, variances=1), -239.764, None, "Neal"),
    "galaxy3-shared": Published(partial(galaxies, 3, variances=1), -226.803, None, "Neal"),
    "galaxy3-separate": Published(partial(galaxies, 3, variances=3), -226.791, None, "Neal"),
    "eprv3-0": eprv3_consensus(0, False, -211.98, 0.01),  # without planets the two priors are the same
    "eprv3-1-narrow": eprv3_consensus(1, True, -191.79, 0.34),
    "eprv3-2-narrow": eprv3_consensus(2, True, -169.84, 0.85),
    "eprv3-1-broad": eprv3_consensus(1, False, -193.77, 0.13),
    "eprv3-2-broad": eprv3_consensus(2, False, -174.10, 0.55),
}


def table_row(name, model, seed):
    published = PUBLISHED[name]
    start = time.perf_counter()
    z = jaxev.evidence(model, seed=seed)
    seconds = time.perf_counter() - start
    ours = f"{z.log_z:.3f} ± {z.error:.3f}" + ("" if z.reliable else " (unreliable)")
    theirs = (
        f"{published.log_z:.2f} ± {published.uncertainty:.2f}" if published.uncertainty else f"{published.log_z:.3f}"
    )
    cells = name, model.flat().dimension, ours, theirs, published.source, f"{seconds:.1f}", f"{z.evaluations:,}"
    return "| " + " | ".join(map(str, cells)) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", help=f"names, or their beginnings, of {', '.join(PUBLISHED)}")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if unknown := [start for start in options.models if not any(name.startswith(start) for name in PUBLISHED)]:
        parser.error(f"no model's name begins with {unknown[0]!r}; choose from {', '.join(PUBLISHED)}")
    jax.config.update("jax_enable_x64", True)
    try:
        models = {name: p.build() for name, p in PUBLISHED.items() if name.startswith(tuple(options.models) or "")}
    except jaxev.InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
    print("| Model | Parameters | jaxev log Z | Published | Source | Seconds | Evaluations |")
    print("|---|--:|--:|--:|---|--:|--:|")
    for name, model in models.items():
        print(table_row(name, model, options.seed), flush=True)
    print("\nSeconds include compilation.\n")
    for source in dict.fromkeys(PUBLISHED[name].source for name in models):
        print(f"- {source}: {SOURCES[source]}")


if __name__ == "__main__":
    main()

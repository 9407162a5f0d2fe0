"""Do two halves of a radon survey agree? They share all 91 parameters of Gelman & Hill's multilevel regression.

python radon.py minnesota.csv
"""

import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import jaxev

jax.config.update("jax_enable_x64", True)

COUNTIES = 85


def design(houses):
    """Three predictors, then a flag for each county."""
    predictors = [houses[name] for name in ("log_uranium", "floor", "floor_by_county")]
    return np.column_stack([*predictors, np.eye(COUNTIES)[houses["county"].astype(int)]])


def regression(surveys):
    mean, weights = numpyro.sample("mean", dist.Normal()), numpyro.sample("weights", dist.Normal().expand([3]))
    spread, noise = (numpyro.sample(name, dist.HalfNormal()) for name in ("spread", "noise"))
    counties = numpyro.sample("counties", dist.Normal(mean, spread).expand([COUNTIES]))
    for name, houses in surveys.items():
        expected = design(houses)[:, :3] @ weights + counties[houses["county"].astype(int)]
        numpyro.sample(name, dist.Normal(expected, noise), obs=houses["log_radon"])


def by_quadrature(houses):
    """log Z. Given the two scales the model is linear and Gaussian, so only those need a grid."""
    x, y = design(houses), houses["log_radon"]
    spreads, noises = (np.arange(100) + 0.5) / 100, 0.5 + (np.arange(100) + 0.5) / 200
    terms = []
    for spread in spreads:
        # The columns of the weights, of the counties' offsets and of their mean, each for a unit normal.
        scaled = np.column_stack([x[:, :3], spread * x[:, 3:], np.ones(len(y))])
        axes, sizes, _ = np.linalg.svd(scaled, full_matrices=False)
        along = axes.T @ y
        log_like = stats.norm.logpdf(along, 0, np.hypot(sizes, noises[:, None])).sum(1)
        log_like += (len(y) - len(sizes)) * stats.norm.logpdf(0, 0, noises) - (y @ y - along @ along) / (2 * noises**2)
        terms.append(log_like + stats.halfnorm.logpdf(spread) + stats.halfnorm.logpdf(noises))
    return special.logsumexp(terms, b=1 / 100 / 200)


def compare_halves(path):
    """jaxev's table, and log R by quadrature."""
    houses = np.genfromtxt(path, delimiter=",", names=True, encoding="utf-8-sig")
    surveys = {"even": houses[::2], "odd": houses[1::2]}
    table = jaxev.consistency(jaxev.Model.from_numpyro(regression, surveys))
    return table, by_quadrature(houses) - sum(map(by_quadrature, surveys.values()))


if __name__ == "__main__":
    table, log_r = compare_halves(sys.argv[1])
    print(table)
    print(f"By quadrature, log R = {log_r:.3f}.")

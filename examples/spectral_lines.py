"""How many lines are in a noisy spectrum? `compare` weighs one model for each number.

python spectral_lines.py [figure.png]
"""

import sys

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm

import jaxev

jax.config.update("jax_enable_x64", True)

ENERGY, WIDTH, NOISE = np.linspace(0, 10, 80), 0.4, 0.15
CENTRES, HEIGHTS = np.array([3.0, 3.9, 7.0]), np.array([1.5, 1.0, 0.6])  # the first two are blended


def spectrum(centres, heights):
    return heights @ jnp.exp(-(((ENERGY - centres[:, None]) / WIDTH) ** 2) / 2)


def simulate(centres, heights):
    return spectrum(centres, heights) + np.random.default_rng(0).normal(0, NOISE, len(ENERGY))


def model(observed, lines):
    """A line must be visible and resolved: otherwise no data could rule out one more, faint or hidden under another."""
    return jaxev.Model(
        {"centres": dist.Uniform(0, 10).expand([lines]), "heights": dist.Uniform(2 * NOISE, 3).expand([lines])},
        lambda p: norm.logpdf(observed, spectrum(p["centres"], p["heights"]), NOISE).sum(),
        # This keeps one of the N! labellings. The prior is renormalised, so log Z needs no correction.
        constraint=lambda p: jnp.all(jnp.diff(p["centres"]) > WIDTH),
    )


def count_lines(observed, most=4):
    return jaxev.compare({f"N = {lines}": model(observed, lines) for lines in range(1, most + 1)}, target_error=0.1)


def plot(observed, comparison):
    figure, (left, right) = plt.subplots(1, 2, figsize=(7.5, 3.2), width_ratios=(2, 1), layout="constrained")
    samples = comparison.evidences[comparison.best].samples
    band = np.percentile(jax.vmap(spectrum)(samples["centres"], samples["heights"]), [2.5, 97.5], axis=0)
    left.plot(ENERGY, observed, ".", color="black", markersize=4, label="data")
    left.fill_between(ENERGY, *band, alpha=0.5, linewidth=0, label=f"{comparison.best}, 95% band")
    left.set(xlabel="energy", ylabel="intensity")
    left.legend()
    right.bar_label(right.bar(*zip(*comparison.probabilities.items(), strict=True)), fmt="%.3f")
    right.set(ylabel="posterior probability", ylim=(0, 1.1))
    return figure


if __name__ == "__main__":
    observed = simulate(CENTRES, HEIGHTS)
    comparison = count_lines(observed)
    print(comparison)
    plot(observed, comparison).savefig(sys.argv[1] if len(sys.argv) > 1 else "spectral_lines.png")

"""The evidence of a polynomial fit on a grid of its prior width and noise level: one `vmap`, compiled once.

python evidence_grid.py [figure.png]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm
from scipy.stats import multivariate_normal

import jaxev

jax.config.update("jax_enable_x64", True)

BASIS = np.polynomial.legendre.legvander(np.linspace(-1, 1, 20), 3)
OBSERVED = BASIS @ [0.5, -1.2, 0.8, 1.3] + np.random.default_rng(0).normal(0, 0.3, len(BASIS))
WIDTHS, NOISES = np.meshgrid(np.geomspace(0.25, 8, 11), np.geomspace(0.15, 0.6, 9))


def model(width, noise):
    prior = {"weights": dist.Normal(0, width).expand([BASIS.shape[1]])}
    return jaxev.Model(prior, lambda p: norm.logpdf(OBSERVED, BASIS @ p["weights"], noise).sum())


def evidence_grid():
    """log Z and its error at each point."""

    def point(width, noise, key):
        value, aux = jaxev.log_z(model(width, noise), key, has_aux=True)
        return value, aux.error

    keys = jax.random.split(jax.random.key(0), WIDTHS.size)
    return np.reshape(jax.jit(jax.vmap(point))(WIDTHS.ravel(), NOISES.ravel(), keys), (2, *WIDTHS.shape))


@np.vectorize
def closed_form(width, noise):
    """The model is linear, so the data are Gaussian once the weights are integrated out."""
    return multivariate_normal(cov=width**2 * BASIS @ BASIS.T + noise**2 * np.eye(len(BASIS))).logpdf(OBSERVED)


def plot(log_zs, exact):
    figure, panels = plt.subplots(1, 2, figsize=(7.5, 3.2), sharey=True, layout="constrained")
    for axes, (title, values) in zip(panels, {"jaxev.log_z": log_zs, "closed form": exact}.items(), strict=True):
        cells = axes.pcolormesh(np.log2(WIDTHS), np.log2(NOISES), values, vmin=exact.max() - 8, vmax=exact.max())
        axes.set_xticks(np.log2(WIDTHS[0, ::2]), [f"{width:.2g}" for width in WIDTHS[0, ::2]])
        axes.set(title=title, xlabel="prior width")
    panels[0].set_yticks(np.log2(NOISES[::2, 0]), [f"{noise:.2f}" for noise in NOISES[::2, 0]])
    panels[0].set_ylabel("noise level")
    figure.colorbar(cells, label="log Z", extend="min")
    return figure


if __name__ == "__main__":
    (log_zs, errors), exact = evidence_grid(), closed_form(WIDTHS, NOISES)
    for name, values in {"jaxev.log_z": log_zs, "closed form": exact}.items():
        best = values.argmax()
        print(f"{name}  best width {WIDTHS.flat[best]:.2f}  noise {NOISES.flat[best]:.2f}  log Z {values.max():.3f}")
    print(f"RMS difference {np.sqrt(np.mean((log_zs - exact) ** 2)):.4f}, RMS error {np.sqrt(np.mean(errors**2)):.4f}")
    plot(log_zs, exact).savefig(sys.argv[1] if len(sys.argv) > 1 else "evidence_grid.png")

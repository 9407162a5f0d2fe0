"""The evidences of the 2004 model by plain importance sampling, with no part of jaxev's engine.

python tests/concordance_reference.py [SDSS_BANDS]
"""

import functools
import os
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_t

from jaxev.cosmology import concordance_2004, emulator, files
from jaxev.cosmology.box import BOX

FOLDER = Path(os.environ.get("JAXEV_DATA", "unset"))
needs_data = pytest.mark.skipif(
    not all((FOLDER / line.partition("/")[0]).is_dir() for line in files.REGISTRY.read_text().splitlines()[1:]),
    reason="JAXEV_DATA does not name a folder with the cosmological data",
)

ROWS = [("cmb", "sdss"), ("sdss", "sn"), ("cmb", "sn"), ("cmb", "sdss", "sn")]
LOW, HIGH = np.transpose(list(BOX.values()))
BATCH = 1000


@jax.jit
@jax.vmap
def unsheared(x):
    """The third coordinate is Ω_k less the value that gives l_A = 301. That unbends the ridge, and keeps volumes."""
    p = dict(zip(BOX, x, strict=True))

    def newton(_, curvature):
        scale, slope = jax.jvp(lambda k: emulator.acoustic_scale(p | {"Omega_k": k}), (curvature,), (1.0,))
        return curvature - (scale - 301) / slope

    return x.at[2].add(jnp.nan_to_num(jax.lax.fori_loop(0, 4, newton, 0.0)))


@functools.cache
def batched(function):
    return jax.jit(jax.vmap(function))


class Reference:
    """`parts` are the proposal of a similar model's reference, which saves fitting another."""

    def __init__(self, model, parts=None):
        self.rng, self.parts = np.random.default_rng(0), parts
        self.functions = {name: batched(f) for name, f in model.likelihood.items()}
        self.allowed = jax.jit(jax.vmap(model.constraint))

    def log_likelihood(self, name, points):
        batches = (dict(zip(BOX, batch.T, strict=True)) for batch in points.reshape(-1, BATCH, len(BOX)))
        values = np.concatenate([np.where(self.allowed(p), self.functions[name](p), -np.inf) for p in batches])
        return np.where(np.all((points > LOW) & (points < HIGH), axis=1), values, -np.inf)

    def weigh(self, parts, count):
        """Draws from an equal mixture, and their log weights for the CMB's evidence."""
        x = np.concatenate([part.rvs(count // len(parts), self.rng) for part in parts])
        log_q = logsumexp([part.logpdf(x) for part in parts], axis=0) - np.log(len(parts))
        points = np.asarray(unsheared(x))
        return x, points, self.log_likelihood("cmb", points) - np.log(HIGH - LOW).sum() - log_q

    def fitted_parts(self):
        """The mixture has a part for each cell of a grid in h and τ, refitted to ever less tempered weights."""
        cells = [(h, tau) for h in np.linspace(0.45, 0.85, 4) for tau in np.linspace(0.08, 0.6, 5)]
        spread = np.diag(np.array([0.003, 0.02, 0.01, 0.05, 0.05, 0.05, 0.15]) ** 2)
        parts = [
            multivariate_t([0.021 + tau / 80, 0.1, 0, h, 0.9 + tau / 2, tau, 2.9 + 1.8 * tau], spread, 6)
            for h, tau in cells
        ]
        for _ in range(8):
            x, _, log_w = self.weigh(parts, 30_000)
            for index, (h, tau) in enumerate(cells):
                near = log_w - ((x[:, 3] - h) / 0.07) ** 2 / 2 - ((x[:, 5] - tau) / 0.07) ** 2 / 2
                tempered = (np.exp((near - near.max()) * power) for power in 0.7 ** np.arange(30))
                w = next(w for w in tempered if w.sum() ** 2 > 80 * w @ w)
                parts[index] = multivariate_t(np.average(x, axis=0, weights=w), np.cov(x.T, aweights=w), 6)
        return parts

    def log_evidences(self, count=400_000):
        """log Z and its error for each subset of the datasets."""
        box = self.rng.uniform(LOW, HIGH, (3 * count, len(BOX)))
        log_mass = np.log(np.mean(self.allowed(dict(zip(BOX, box.T, strict=True)))))
        found, self.parts = {}, self.parts or self.fitted_parts()
        for start, (points, log_w) in ((), (box, 0)), (("cmb",), self.weigh(self.parts, count)[1:]):
            extra = {name: self.log_likelihood(name, points) for name in ("sdss", "sn")}
            for names in (), ("sdss",), ("sn",), ("sdss", "sn"):
                if start + names:
                    total = log_w + sum(extra[name] for name in names)
                    w = np.exp(total - total.max())
                    found[start + names] = np.log(w.mean()) + total.max() - log_mass, w.std() / w.mean() / len(w) ** 0.5
        return found


def log_r(evidences, row):
    together, apart = evidences[row], [evidences[name,] for name in row]
    return together[0] - sum(log_z for log_z, _ in apart), np.linalg.norm([error for _, error in [together, *apart]])


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    evidences = Reference(concordance_2004(sdss_bands=int(sys.argv[1]) if sys.argv[1:] else 19)).log_evidences()
    for datasets, (log_z, error) in evidences.items():
        print(f"{'+'.join(datasets):12} log Z = {log_z:.3f} ± {error:.3f}")
    for row in ROWS:
        print("{:12} log R = {:.3f} ± {:.3f}".format("+".join(row), *log_r(evidences, row)))

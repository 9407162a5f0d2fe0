"""Compute training spectra with CAMB, one file for each. An interrupted stage carries on where it stopped.

python generate.py FOLDER matter|region|posterior

The stage `posterior` needs an emulator, so train one on `region` first. It also needs the 2004 data.
"""

import sys
from pathlib import Path

import boltzmann
import jax
import numpy as np
from scipy.stats import qmc

from jaxev.cosmology import concordance_2004, emulator
from jaxev.cosmology.box import BOX

jax.config.update("jax_enable_x64", True)

SLOW = ("omega_b", "omega_dm", "Omega_k", "h", "tau")  # the parameters that need new transfer functions
TILTS = np.linspace(*BOX["n_s"], 5)
MATTER_REFERENCE = {"Omega_k": 0.0, "h": 0.7, "n_s": 1.0, "log_A": emulator.LOG_A}
MATTER_POINTS, REGION_POINTS, POSTERIOR_POINTS = 256, 160, 150
TEMPERATURE = 4  # doubles the posteriors' widths
WALKERS, METROPOLIS_STEPS = 400, 1500


def spread_over(ranges: dict[str, tuple[float, float]], count: int) -> dict[str, np.ndarray]:
    """Sobol points, uniform in the logarithms of the densities and in the other parameters."""
    columns = qmc.Sobol(len(ranges), seed=0).random(count).T
    return {
        name: low * (high / low) ** u if name.startswith("omega") else low + (high - low) * u
        for (name, (low, high)), u in zip(ranges.items(), columns, strict=True)
    }


def matter_points() -> np.ndarray:
    padded = {name: (0.9 * BOX[name][0], 1.1 * BOX[name][1]) for name in SLOW[:2]}
    return np.column_stack(list(spread_over(padded, MATTER_POINTS).values()))


def region_points() -> np.ndarray:
    p = spread_over({name: emulator.CMB_REGION.get(name, BOX[name]) for name in SLOW}, 2**14)
    inside = np.asarray(jax.vmap(lambda p: emulator.in_cmb_region(p | {"n_s": 1.0}))(p))
    return np.column_stack(list(p.values()))[inside][:REGION_POINTS]


def posterior_points() -> np.ndarray:
    """Two from the widened posterior of the CMB, which is mostly closed, for each one from that of all the data."""
    alone, together = widened_draws(("cmb",)), widened_draws(("cmb", "sdss", "sn"))
    third = POSTERIOR_POINTS // 3
    points = np.stack([alone[:third], alone[-third:], together[:third]], axis=1).reshape(-1, len(BOX))
    return points[:, [list(BOX).index(name) for name in SLOW]]


def widened_draws(datasets: tuple[str, ...]) -> np.ndarray:
    """An ensemble after some differential-evolution Metropolis steps. It need only cover the posterior."""
    model, rng, (low, high) = concordance_2004(), np.random.default_rng(0), np.transpose(list(BOX.values()))

    @jax.jit
    @jax.vmap
    def log_density(point: jax.Array) -> jax.Array:
        return model.log_likelihood(dict(zip(BOX, point, strict=True)), datasets) / TEMPERATURE

    points = rng.uniform(low, high, (100 * WALKERS, len(BOX)))
    values = np.concatenate([log_density(batch) for batch in np.split(points, 100)])
    points = points[rng.permutation(np.argsort(-values)[:WALKERS])]
    values = np.array(log_density(points))
    for _ in range(METROPOLIS_STEPS):
        proposed = points + rng.uniform(0, 0.5, (WALKERS, 1)) * (rng.permutation(points) - rng.permutation(points))
        new = np.asarray(log_density(proposed))
        accepted = new - values > -rng.exponential(size=WALKERS)
        points[accepted], values[accepted] = proposed[accepted], new[accepted]
    return points


def log_transfer(point: np.ndarray) -> np.ndarray:
    """What the matter network must give at its knots."""
    p = MATTER_REFERENCE | dict(zip(SLOW, point, strict=False))
    k = np.maximum(np.abs(emulator.MATTER_KNOTS) / float(emulator.horizon(p)) / p["h"], 1e-4)
    return np.log(boltzmann.matter_spectrum(p, k)) - emulator.log_untransferred(p, k)


def cmb(point: np.ndarray) -> np.ndarray:
    return boltzmann.cmb_spectra(dict(zip(SLOW, point, strict=True)), TILTS)


STAGES = {"matter": (matter_points, log_transfer), "region": (region_points, cmb), "posterior": (posterior_points, cmb)}

if __name__ == "__main__":
    folder, stage = Path(sys.argv[1]), sys.argv[2]
    choose, compute = STAGES[stage]
    folder.mkdir(parents=True, exist_ok=True)
    for index, point in enumerate(choose()):
        path = folder / f"{stage}_{index:04}.npz"
        if not path.exists():
            np.savez(folder / "unfinished.npz", point=point, spectra=compute(point))
            (folder / "unfinished.npz").rename(path)

"""Compare the emulator with CAMB where it matters, and where it refuses to answer.

python check.py table.npz

The argument is the saved result of examples/concordance_2004/model.py.
"""

import math
import sys

import boltzmann
import jax
import numpy as np
from generate import SLOW, TILTS, spread_over
from scipy.optimize import minimize_scalar

import jaxev
from jaxev.cosmology import concordance_2004, emulator, sdss, wmap1
from jaxev.cosmology.box import BOX
from jaxev.cosmology.concordance import small_scale_experiments

jax.config.update("jax_enable_x64", True)

DRAWS, OUTSIDE_DRAWS, EDGE_DRAWS = 20, 16, 5000

model, galaxies, wmap, experiments = concordance_2004(), sdss(), wmap1(), small_scale_experiments()
emulated = jax.jit(model.log_likelihood, static_argnums=1)


@jax.jit
def cmb_log_likelihood(spectra: np.ndarray, log_A: float) -> jax.Array:
    tt, te, ee = spectra.T * jax.numpy.exp(log_A - emulator.LOG_A)
    return wmap(tt, te, ee) + sum(experiment(tt) for experiment in experiments)


EXACT = {
    "cmb": lambda p: cmb_log_likelihood(boltzmann.cmb_spectra(p, [p["n_s"]])[0], p["log_A"]),
    "sdss": lambda p: galaxies(boltzmann.matter_spectrum(p, galaxies.k)),
}


def shift_of_log_z(evidence: jaxev.Evidence) -> tuple[float, float]:
    """ln ⟨L_CAMB / L_emulator⟩ over the posterior, and its standard error."""
    datasets = tuple(name for name in evidence.datasets if name in EXACT)
    if not datasets:
        return 0.0, 0.0
    indices = np.linspace(0, len(evidence.log_likelihood) - 1, DRAWS).astype(int)
    draws = [{name: float(evidence.samples[name][index]) for name in BOX} for index in indices]
    misses = np.array([sum(EXACT[name](p) for name in datasets) - emulated(p, datasets) for p in draws])
    weights = np.exp(misses)
    shift, error = math.log(weights.mean()), weights.std(ddof=1) / weights.mean() / math.sqrt(DRAWS)
    sizes = f"rms {np.sqrt(np.mean(misses**2)):.3f}, greatest {abs(misses).max():.3f}"
    print(f"{'+'.join(evidence.datasets):12} log Z {shift:+.3f} ± {error:.3f}; miss in log L: {sizes}", flush=True)
    return shift, error


def best_with_camb(p: dict[str, float]) -> float:
    """The greatest log L of the CMB over amplitude and tilt."""
    fits = (
        minimize_scalar(lambda log_A, s=spectra: -float(cmb_log_likelihood(s, log_A)), bounds=BOX["log_A"])
        for spectra in boltzmann.cmb_spectra(p, TILTS)
    )
    return -min(fit.fun for fit in fits)


def just_outside() -> list[dict[str, float]]:
    """Points of the box beyond the emulator's region, with l_A within 15% of the data's."""
    p = spread_over({name: BOX[name] for name in SLOW}, 2**12)
    inside = jax.vmap(lambda p: emulator.in_cmb_region(p | {"n_s": 1.0}))(p)
    near = abs(jax.vmap(emulator.acoustic_scale)(p) / 300 - 1) < 0.15
    return [{name: p[name][index] for name in p} for index in np.flatnonzero(near & ~inside)[:OUTSIDE_DRAWS]]


def best_on_edge(name: str, edge: float) -> float:
    """The emulator's greatest log L of the CMB just inside one face of its region, by a shrinking random search."""
    rng, (low, high) = np.random.default_rng(0), np.transpose(list(BOX.values()))

    @jax.jit
    @jax.vmap
    def log_likelihood(point: jax.Array) -> jax.Array:
        p = dict(zip(BOX, point, strict=True))
        if name != "l_A":
            return emulated(p | {name: edge}, ("cmb",))
        return jax.numpy.where(abs(emulator.acoustic_scale(p) - edge) < 2, emulated(p, ("cmb",)), -np.inf)

    points = rng.uniform(low, high, (EDGE_DRAWS, len(BOX)))
    for _ in range(12):
        values = np.asarray(log_likelihood(points))
        best = points[np.argsort(-values)[:50]]
        points = np.clip(rng.multivariate_normal(best.mean(axis=0), 2 * np.cov(best.T), EDGE_DRAWS), low, high)
    return values.max()


if __name__ == "__main__":
    table = jaxev.load(sys.argv[1])
    shifts = {frozenset(group): shift_of_log_z(evidence) for group, evidence in table.evidences.items() if group}
    for ratio in table:
        together, *apart = (shifts[frozenset(group)] for group in (sum(ratio.groups, ()), *ratio.groups))
        error = math.hypot(together[1], *(error for _, error in apart))
        print(f"{ratio.label:20} log R {together[0] - sum(shift for shift, _ in apart):+.3f} ± {error:.3f}")

    dark_matter = table.evidence("cmb").samples["omega_dm"]
    for limit in 0.035, 0.04, 0.045:  # the nearest face is ω_dm = 0.03
        print(f"The CMB's posterior has {np.mean(dark_matter < limit):.2%} of its mass below omega_dm = {limit}")
    peak = table.evidence("cmb").log_likelihood.max()
    for name, edges in emulator.CMB_REGION.items():
        for edge in set(edges) - set(BOX.get(name, ())):
            print(f"At {name} = {edge}, the best log L found is {peak - best_on_edge(name, edge):.0f} below its peak")
    print(f"Outside, CAMB's best log L is {peak - max(map(best_with_camb, just_outside())):.0f} below the peak")

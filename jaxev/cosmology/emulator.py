"""Two small neural networks that stand in for CAMB, for the seven parameters of `box.BOX`.

The model is adiabatic, scalar, unlensed and linear, with massless neutrinos. The scripts in
`examples/concordance_2004/training` make the weights.
"""

import functools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from scipy.interpolate import CubicSpline

from jaxev._model.space import Parameters
from jaxev.cosmology.background import growth_today, sound_horizon
from jaxev.cosmology.box import BOX, has_big_bang, universe
from jaxev.cosmology.likelihoods import cmb_distance_parameters
from jaxev.cosmology.recombination import decoupling_redshift
from jaxev.errors import InputError

# The CMB network is trained on this part of the box. The posterior has no mass to speak of beyond it.
CMB_REGION = {"omega_b": (0.012, 0.05), "omega_dm": (0.03, 0.35), "l_A": (275.0, 330.0)}

# The networks give the spectra at these knots, which splines join.
POLARISED_KNOTS = np.r_[2:20, 20:40:2, 40:60:5, 60:100:10, 100:501:20]
TT_KNOTS = np.r_[POLARISED_KNOTS, 520:1000:20, 1000:2501:30]
L_MAX_POLARISED = 450
MATTER_STEP = 0.028
MATTER_KNOTS = 2 * np.sinh(MATTER_STEP * np.arange(-1, 207))  # in k r_s, where the baryon wiggles stand still
K_MAX = 1.0  # h/Mpc
PIVOT = 0.05  # 1/Mpc
LOG_A = 3.0  # the amplitude of the training spectra


class CmbSpectra(NamedTuple):
    """D_l = l (l + 1) C_l / 2π, in μK²."""

    tt: Array
    te: Array
    ee: Array


def cmb_spectra(p: Parameters) -> CmbSpectra:
    """TT for l = 2 to 2500, and TE and EE for l = 2 to 450. They are NaN outside the training region."""
    return CmbSpectra(*(jnp.where(in_cmb_region(p), spectrum, jnp.nan) for spectrum in splined(cmb_at_knots(p))))


def matter_spectrum(p: Parameters, k: ArrayLike) -> Array:
    """The linear P(k) today in (Mpc/h)³, for k up to 1 h/Mpc. It is NaN beyond that, and outside the prior's box."""
    _refuse_dark_energy(p)
    k = jnp.asarray(k)
    at_knots = network(_weights("matter"), matter_inputs(p))
    log_transfer = _catmull_rom(at_knots, jnp.arcsinh(k * p["h"] * horizon(p) / 2) / MATTER_STEP + 1)
    known = _within(p, {name: BOX[name] for name in ("omega_b", "omega_dm", "Omega_k", "h")}) & has_big_bang(p)
    return jnp.where(known & (k > 0) & (k <= K_MAX), jnp.exp(log_transfer + log_untransferred(p, k)), jnp.nan)


def in_cmb_region(p: Parameters) -> Array:
    ranges = {name: BOX[name] for name in BOX if name != "log_A"} | CMB_REGION
    return _within({**p, "l_A": acoustic_scale(p)}, ranges)


def acoustic_scale(p: Parameters) -> Array:
    return cmb_distance_parameters(universe(p), p["omega_b"])[1]


def cmb_inputs(p: Parameters) -> Array:
    """More than the six that matter, since the peaks follow l_A closely and the large scales follow Ω_m."""
    l_A = jnp.clip(acoustic_scale(p), *CMB_REGION["l_A"])
    positive = jnp.stack([p["omega_b"], p["omega_b"] + p["omega_dm"], l_A, universe(p).Omega_m, p["tau"] + 0.03])
    return jnp.concatenate([jnp.log(positive), jnp.stack([p["tau"], p["Omega_k"], p["n_s"]])])


def cmb_at_knots(p: Parameters) -> CmbSpectra:
    """The spectra at the knots, which mean nothing unless `in_cmb_region`."""
    _refuse_dark_energy(p)
    outputs = network(_weights("cmb"), cmb_inputs(p))
    log_tt, correlation, log_ee = jnp.split(outputs, [len(TT_KNOTS), len(TT_KNOTS) + len(POLARISED_KNOTS)])
    root_tt, root_ee = (jnp.exp((log + p["log_A"] - LOG_A) / 2) for log in (log_tt, log_ee))
    return CmbSpectra(root_tt**2, correlation * root_tt[: len(root_ee)] * root_ee, root_ee**2)


def splined(at_knots: CmbSpectra, l_max: int = TT_KNOTS[-1]) -> CmbSpectra:
    polarised = spline_matrix(POLARISED_KNOTS, L_MAX_POLARISED)
    return CmbSpectra(spline_matrix(TT_KNOTS, l_max) @ at_knots.tt, polarised @ at_knots.te, polarised @ at_knots.ee)


def spline_matrix(knots: np.ndarray, l_max: int) -> np.ndarray:
    """What takes values at the knots to every multipole from 2."""
    return CubicSpline(knots, np.eye(len(knots)))(np.arange(2, l_max + 1))


def matter_inputs(p: Parameters) -> Array:
    omega_m = p["omega_b"] + p["omega_dm"]
    return jnp.stack([jnp.log(p["omega_b"]), jnp.log(omega_m), p["omega_b"] / omega_m])


def horizon(p: Parameters) -> Array:
    cosmology = universe(p)
    return sound_horizon(cosmology, p["omega_b"], decoupling_redshift(p["omega_b"], cosmology.omega_m))


def log_untransferred(p: Parameters, k: Array) -> Array:
    """ln P(k) but for a function of k r_s and the two densities, which the network supplies."""
    cosmology, log_k = universe(p), jnp.log(k) + jnp.log(p["h"])
    primordial = p["log_A"] + (p["n_s"] - 1) * (log_k - math.log(PIVOT))
    return primordial + log_k + jnp.log(p["h"] ** 3 * (growth_today(cosmology) / cosmology.omega_m) ** 2)


def network(weights: Mapping[str, Any], inputs: Array) -> Array:
    """A linear map, plus a correction from two hidden layers."""
    scaled = (inputs - weights["centre"]) / weights["spread"]
    first = jax.nn.silu(scaled @ weights["first"] + weights["first_bias"])
    second = jax.nn.silu(first @ weights["second"] + weights["second_bias"])
    return jnp.concatenate([scaled, second], axis=-1) @ weights["last"] + weights["last_bias"]


def weights_path(name: str) -> Path:
    return Path(__file__).with_name(f"{name}_weights.npz")


def _refuse_dark_energy(p: Parameters) -> None:
    if "w0" in p or "wa" in p:
        raise InputError("The emulator knows only a cosmological constant. Leave out w0 and wa, or use CAMB.")


def _weights(name: str) -> dict[str, np.ndarray]:
    # JAX remembers the precision at which it first saw an array, so each trace gets its own.
    return {key: array.copy() for key, array in _stored_weights(name).items()}


@functools.cache
def _stored_weights(name: str) -> dict[str, np.ndarray]:
    with np.load(weights_path(name)) as stored:
        return dict(stored)


def _within(p: Parameters, ranges: Mapping[str, tuple[float, float]]) -> Array:
    return jnp.all(jnp.array([(low <= p[name]) & (p[name] <= high) for name, (low, high) in ranges.items()]))


def _catmull_rom(values: Array, position: Array) -> Array:
    """A cubic through equally spaced values, at fractional indices."""
    index = jnp.clip(position.astype(int), 1, len(values) - 3)
    t = position - index
    a, b, c, d = (values[index + offset] for offset in (-1, 0, 1, 2))
    return b + t / 2 * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)))

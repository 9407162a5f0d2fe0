"""Fitting formulae for the time when photons and baryons part. Their arguments are physical densities, Ω h².

Powers are written as exponentials of a shared logarithm, which is several times cheaper than `pow`.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxev.cosmology.background import Scalar

_OMEGA_NU = 0.00064  # massive neutrinos count as matter today, but were radiation at the drag epoch


def decoupling_redshift(omega_b: Scalar, omega_m: Scalar) -> Array:
    """z*, the redshift of last scattering (Hu & Sugiyama 1996)."""
    log_b = jnp.log(omega_b)
    g1 = 0.0783 * jnp.exp(-0.238 * log_b) / (1 + 39.5 * jnp.exp(0.763 * log_b))
    g2 = 0.560 / (1 + 21.1 * jnp.exp(1.81 * log_b))
    return 1048 * (1 + 0.00124 * jnp.exp(-0.738 * log_b)) * (1 + g1 * jnp.exp(g2 * jnp.log(omega_m)))


def drag_horizon(omega_b: Scalar, omega_m: Scalar) -> Array:
    """r_d in Mpc, the sound horizon when baryons are released (DESI Collaboration 2025, arXiv:2503.14738)."""
    log_b = jnp.log(omega_b) - math.log(0.02236)
    return 147.05 * jnp.exp(-0.13 * log_b - 0.23 * jnp.log((omega_m - _OMEGA_NU) / 0.1432))

"""Published measurements as normalised Gaussian log-likelihoods of a cosmology."""

import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial.distance import squareform

from jaxev.cosmology import background, measurements
from jaxev.cosmology.background import Cosmology, Scalar
from jaxev.cosmology.choices import check_choice
from jaxev.cosmology.recombination import decoupling_redshift

Compression = Literal["flat", "curved", "wcdm"]

_BAO_NODES = 6  # about 1e-7 near the data and 1e-5 far from them, against errors of 5e-3


def desi_dr2_bao(cosmology: Cosmology, r_d: Scalar) -> Array:
    """log L of the 13 baryon acoustic oscillation distances of DESI DR2, for a drag horizon `r_d` in Mpc."""
    z_v, observed_v, error_v = measurements.DESI_DR2_ISOTROPIC
    z, observed_m, error_m, observed_h, error_h, correlation = np.transpose(measurements.DESI_DR2_ANISOTROPIC)
    miss_v = background.volume_distance(cosmology, z_v, nodes=_BAO_NODES) / r_d - observed_v
    miss_m = background.transverse_distance(cosmology, z, nodes=_BAO_NODES) / r_d - observed_m
    miss_h = background.hubble_distance(cosmology, z) / r_d - observed_h
    miss_h_given_m = miss_h - correlation * error_h / error_m * miss_m
    error_h_given_m = error_h * np.sqrt(1 - correlation**2)
    return _log_normal(miss_v, error_v) + _log_normal(miss_m, error_m) + _log_normal(miss_h_given_m, error_h_given_m)


def cmb_distance_parameters(cosmology: Cosmology, omega_b: Scalar) -> tuple[Array, Array]:
    """The shift parameter R = √Ω_m H0 D_M(z*) / c and the acoustic scale l_A = π D_M(z*) / r_s(z*)."""
    z_star = decoupling_redshift(omega_b, cosmology.omega_m)
    distance = background.transverse_distance(cosmology, z_star)
    shift = jnp.sqrt(cosmology.omega_m) * distance / background.HUBBLE_LENGTH
    return shift, math.pi * distance / background.sound_horizon(cosmology, omega_b, z_star)


def planck2018_distance_priors(cosmology: Cosmology, omega_b: Scalar, compression: Compression = "flat") -> Array:
    """log L of the Planck 2018 microwave background, compressed to R, l_A and the baryon density ω_b = Ω_b h².

    `compression` names the model that the spectra were fitted with: flat ΛCDM, ΛCDM with curvature, or wCDM.
    """
    mean, inverse_covariance = planck2018_gaussian(compression)
    miss = jnp.stack([*cmb_distance_parameters(cosmology, omega_b), omega_b]) - mean
    root = np.linalg.cholesky(inverse_covariance)
    return _log_normal(miss @ (root / root.diagonal()), 1 / root.diagonal())


def planck2018_gaussian(compression: Compression) -> tuple[np.ndarray, np.ndarray]:
    """The mean of (R, l_A, ω_b), and its inverse covariance."""
    check_choice("The compression", compression, ("flat", *measurements.PLANCK2018_EXTENDED))
    if compression == "flat":
        return np.array(measurements.PLANCK2018_MEAN), np.array(measurements.PLANCK2018_INVERSE_COVARIANCE)
    mean, errors, correlations = map(np.array, measurements.PLANCK2018_EXTENDED[compression])
    return mean, np.linalg.inv(np.eye(3) + squareform(correlations)) / np.outer(errors, errors)


def sh0es(h: Scalar) -> Array:
    """log L of the Cepheid and supernova distance ladder, for H0 = 100 h km/s/Mpc."""
    observed, error = measurements.SH0ES_H0
    return _log_normal(100 * h - observed, error)


def _log_normal(miss: Scalar, error: np.ndarray | float) -> Array:
    """The log density of independent Gaussian residuals."""
    return -jnp.sum((miss * (1 / error)) ** 2) / 2 - float(np.sum(np.log(2 * np.pi * error**2))) / 2

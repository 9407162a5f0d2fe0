"""Distances in an expanding universe, and published likelihoods that are built on them."""

from jaxev.cosmology.background import (
    Cosmology,
    angular_diameter_distance,
    comoving_distance,
    distance_modulus,
    expansion_rate,
    hubble_distance,
    luminosity_distance,
    sound_horizon,
    transverse_distance,
    volume_distance,
)
from jaxev.cosmology.hubble import hubble_tension
from jaxev.cosmology.likelihoods import cmb_distance_parameters, desi_dr2_bao, planck2018_distance_priors, sh0es
from jaxev.cosmology.recombination import decoupling_redshift, drag_horizon

__all__ = [
    "Cosmology",
    "angular_diameter_distance",
    "cmb_distance_parameters",
    "comoving_distance",
    "decoupling_redshift",
    "desi_dr2_bao",
    "distance_modulus",
    "drag_horizon",
    "expansion_rate",
    "hubble_distance",
    "hubble_tension",
    "luminosity_distance",
    "planck2018_distance_priors",
    "sh0es",
    "sound_horizon",
    "transverse_distance",
    "volume_distance",
]

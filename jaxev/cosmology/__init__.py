"""Distances and spectra in an expanding universe, and published likelihoods that are built on them."""

from jaxev.cosmology.background import (
    Cosmology,
    age,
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
from jaxev.cosmology.bandpowers import acbar, cbi, vsa
from jaxev.cosmology.concordance import cmb_likelihood, concordance_2004
from jaxev.cosmology.emulator import cmb_spectra, matter_spectrum
from jaxev.cosmology.galaxies import sdss
from jaxev.cosmology.hubble import hubble_tension
from jaxev.cosmology.likelihoods import cmb_distance_parameters, desi_dr2_bao, planck2018_distance_priors, sh0es
from jaxev.cosmology.recombination import decoupling_redshift, drag_horizon
from jaxev.cosmology.supernovae import pantheon_plus, riess2004, union3
from jaxev.cosmology.today import concordance_today
from jaxev.cosmology.wmap import wmap1

__all__ = [
    "Cosmology",
    "acbar",
    "age",
    "angular_diameter_distance",
    "cbi",
    "cmb_distance_parameters",
    "cmb_likelihood",
    "cmb_spectra",
    "comoving_distance",
    "concordance_2004",
    "concordance_today",
    "decoupling_redshift",
    "desi_dr2_bao",
    "distance_modulus",
    "drag_horizon",
    "expansion_rate",
    "hubble_distance",
    "hubble_tension",
    "luminosity_distance",
    "matter_spectrum",
    "pantheon_plus",
    "planck2018_distance_priors",
    "riess2004",
    "sdss",
    "sh0es",
    "sound_horizon",
    "transverse_distance",
    "union3",
    "volume_distance",
    "vsa",
    "wmap1",
]

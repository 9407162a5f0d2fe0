"""Do DESI, Planck and SH0ES agree?"""

import numpyro.distributions as dist

from jaxev.cosmology.background import Cosmology
from jaxev.cosmology.likelihoods import desi_dr2_bao, planck2018_distance_priors, sh0es
from jaxev.cosmology.recombination import drag_horizon
from jaxev.model.model import Model
from jaxev.model.space import Parameters


def hubble_tension() -> Model:
    """Flat ΛCDM with the datasets `bao` (DESI DR2), `cmb` (Planck 2018) and `sh0es`.

    The parameters `omega_b`, `omega_dm` and `h` have the uniform priors of Marshall, Rajguru & Slosar (2006). The
    samples also hold `Omega_m`, and `H0` in km/s/Mpc.
    """
    return Model(
        prior={"omega_b": dist.Uniform(0.005, 0.05), "omega_dm": dist.Uniform(0.01, 0.4), "h": dist.Uniform(0.4, 0.9)},
        likelihood={
            "bao": lambda p: desi_dr2_bao(_flat_lcdm(p), drag_horizon(p["omega_b"], p["omega_b"] + p["omega_dm"])),
            "cmb": lambda p: planck2018_distance_priors(_flat_lcdm(p), p["omega_b"]),
            "sh0es": lambda p: sh0es(p["h"]),
        },
        derived={"Omega_m": lambda p: _flat_lcdm(p).Omega_m, "H0": lambda p: 100 * p["h"]},
    )


def _flat_lcdm(p: Parameters) -> Cosmology:
    return Cosmology(Omega_m=(p["omega_b"] + p["omega_dm"]) / p["h"] ** 2, h=p["h"])

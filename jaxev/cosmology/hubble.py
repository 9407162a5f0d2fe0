"""Do DESI, Planck and SH0ES agree?"""

from jaxev._model.model import Model
from jaxev.cosmology.box import uniform_priors, universe
from jaxev.cosmology.likelihoods import desi_dr2_bao, planck2018_distance_priors, sh0es
from jaxev.cosmology.recombination import drag_horizon


def hubble_tension() -> Model:
    """Flat ΛCDM with the datasets `bao` (DESI DR2), `cmb` (Planck 2018) and `sh0es`.

    The parameters `omega_b`, `omega_dm` and `h` have the uniform priors of Marshall, Rajguru & Slosar (2006). The
    samples also hold `Omega_m`, and `H0` in km/s/Mpc.
    """
    return Model(
        prior=uniform_priors("omega_b", "omega_dm", "h"),
        likelihood={
            "bao": lambda p: desi_dr2_bao(universe(p), drag_horizon(p["omega_b"], p["omega_b"] + p["omega_dm"])),
            "cmb": lambda p: planck2018_distance_priors(universe(p), p["omega_b"]),
            "sh0es": lambda p: sh0es(p["h"]),
        },
        derived={"Omega_m": lambda p: universe(p).Omega_m, "H0": lambda p: 100 * p["h"]},
    )

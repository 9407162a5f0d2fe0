"""Write the CAMB spectra that the tests compare with, so that they need no CAMB. None is a training point.

python fixture.py ../../../tests/fixtures/camb.npz
"""

import math
import sys

import boltzmann
import camb
import numpy as np

from jaxev.cosmology.box import BOX

POINTS = np.array(  # in the order of BOX
    [
        [0.0232, 0.118, 0.0, 0.70, 0.97, 0.12, 3.15],
        [0.0225, 0.115, -0.09, 0.45, 0.95, 0.09, 3.05],
        [0.0296, 0.0611, -0.0243, 0.805, 1.178, 0.575, 3.867],
    ]
)
MATTER_POINTS = np.array(
    [
        [0.008, 0.07, -0.28, 0.45, 1.15, 0.1, 1.5],
        [0.045, 0.30, 0.25, 0.85, 0.82, 0.1, 4.5],
        [0.040, 0.09, 0.10, 0.41, 1.00, 0.1, 3.0],
    ]
)
K = np.geomspace(0.01, 0.3, 40)


def planck2015() -> np.ndarray:
    """Lensed TT, TE and EE at the parameters in CosmoMC's base_plikHM_TT_lowTEB.minimum."""
    options = camb.set_params(
        H0=67.4585, ombh2=0.02225852, omch2=0.1192772, tau=0.07675114, As=1e-10 * math.exp(3.081756), ns=0.96361
    )
    options.set_for_lmax(boltzmann.L_MAX)
    return camb.get_results(options).get_lensed_scalar_cls(boltzmann.L_MAX, CMB_unit="muK")[2:, [0, 3, 1]]


if __name__ == "__main__":
    cmb, matter = ([dict(zip(BOX, row, strict=True)) for row in rows] for rows in (POINTS, [*POINTS, *MATTER_POINTS]))
    np.savez_compressed(
        sys.argv[1],
        points=np.r_[POINTS, MATTER_POINTS],
        cmb=np.float32([boltzmann.cmb_spectra(p, [p["n_s"]])[0] * math.exp(p["log_A"] - 3) for p in cmb]),
        k=K,
        matter=[boltzmann.matter_spectrum(p, K) for p in matter],
        ages=[camb.get_age(boltzmann.settings(p)) for p in matter],
        planck2015=np.float32(planck2015()),
    )

"""The power spectrum of the SDSS main galaxy sample (Tegmark et al. 2004)."""

from typing import Literal, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev.cosmology import files
from jaxev.cosmology.choices import check_choice

BiasPrior = Literal["scale-free", "flat"]

_BANDS, _WAVENUMBERS = 19, 65  # bands up to 0.2 h/Mpc, and their windows up to 1 h/Mpc


class GalaxyPower(NamedTuple):
    """Call it with the matter spectrum at `k`, in (Mpc/h)³, for log L integrated over the galaxy bias."""

    k: np.ndarray  # in h/Mpc
    windows: np.ndarray  # this and the next are divided by each band's error
    observed: np.ndarray
    bias_prior: BiasPrior

    def __call__(self, power: Array) -> Array:
        predicted = self.windows @ power
        precision = predicted @ predicted  # of b²
        explained = (predicted @ self.observed) ** 2 / precision
        width_penalty = jnp.log(precision if self.bias_prior == "flat" else explained)
        return -(self.observed @ self.observed - explained + width_penalty) / 2


def sdss(bias_prior: BiasPrior = "scale-free") -> GalaxyPower:
    """The likelihood of the first 19 bands, with a prior on the bias b that is flat in ln b, or "flat" in b².

    The second makes L inversely proportional to the amplitude of the matter spectrum.
    """
    check_choice("The bias prior", bias_prior, ("scale-free", "flat"))
    observed, errors = files.table("sdss2004/sdss_measurements.txt", usecols=(3, 4))[:_BANDS].T
    windows = files.table("sdss2004/sdss_windows.txt")[:_BANDS, :_WAVENUMBERS]
    k = files.table("sdss2004/sdss_kbands.txt")[:_WAVENUMBERS]
    return GalaxyPower(k, windows / errors[:, None], observed / errors, bias_prior)

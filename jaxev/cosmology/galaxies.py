"""The power spectrum of the SDSS main galaxy sample (Tegmark et al. 2004)."""

from dataclasses import dataclass
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev.cosmology import files
from jaxev.cosmology.choices import check_choice
from jaxev.errors import InputError

BiasPrior = Literal["scale-free", "flat"]

_WAVENUMBERS = 65  # up to 1 h/Mpc


@dataclass(frozen=True, eq=False)
class GalaxyPower:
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


def sdss(bias_prior: BiasPrior = "scale-free", bands: int = 19) -> GalaxyPower:
    """The likelihood of the first bands, with a prior on the bias b that is flat in ln b, or "flat" in b².

    The second makes L inversely proportional to the amplitude of the matter spectrum. Band 17 is at
    0.15 h/Mpc and band 19 at 0.2.
    """
    check_choice("The bias prior", bias_prior, ("scale-free", "flat"))
    if not isinstance(bands, int | np.integer) or not 2 <= bands <= 22:
        raise InputError(f"The number of SDSS bands must be a whole number from 2 to 22, not {bands!r}.")
    observed, errors = files.table("sdss2004/sdss_measurements.txt", usecols=(3, 4))[:bands].T
    windows = files.table("sdss2004/sdss_windows.txt")[:bands, :_WAVENUMBERS]
    k = files.table("sdss2004/sdss_kbands.txt")[:_WAVENUMBERS]
    return GalaxyPower(k, windows / errors[:, None], observed / errors, bias_prior)

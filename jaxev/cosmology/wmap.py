"""WMAP's first year: Hinshaw et al. 2003 (TT), Kogut et al. 2003 (TE), and the likelihood of Verde et al. 2003."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev.cosmology import files

L_MAX_TT, L_MAX_TE = 900, 450
_L_MAX_COUPLINGS = 512
_TE_SKY_FRACTION, _TE_VARIANCE_FACTOR = 0.85, 1.14


@dataclass(frozen=True, eq=False)
class Wmap:
    """Call it with the spectra D_l in μK², each from l = 2, for log L = -χ²/2."""

    tt: np.ndarray
    tt_noise: np.ndarray
    tt_modes: np.ndarray
    te: np.ndarray
    te_noise_tt: np.ndarray
    te_noise_ee: np.ndarray
    te_modes: np.ndarray
    te_couplings: np.ndarray  # the inverse correlation matrix

    def __call__(self, tt: Array, te: Array, ee: Array) -> Array:
        return -(self.chi2_tt(tt) + self.chi2_te(tt, te, ee)) / 2

    def chi2_tt(self, tt: Array) -> Array:
        """One third Gaussian and two thirds log-normal, without couplings between multipoles."""
        ratio = (self.tt + self.tt_noise) / (tt[: L_MAX_TT - 1] + self.tt_noise)
        return ((ratio - 1) ** 2 + 2 * jnp.log(ratio) ** 2) @ (self.tt_modes / 6)

    def chi2_te(self, tt: Array, te: Array, ee: Array) -> Array:
        tt, te, ee = (spectrum[: L_MAX_TE - 1] for spectrum in (tt, te, ee))
        variance = ((tt + self.te_noise_tt) * (ee + self.te_noise_ee) + te**2) / self.te_modes
        miss = (te - self.te) * jax.lax.rsqrt(variance)
        return jnp.sum(miss * (miss @ self.te_couplings))


def wmap1() -> Wmap:
    """The likelihood of TT for l = 2 to 900, diagonal in l, and of TE for l = 2 to 450, with its couplings."""
    l_tt, tt, tt_noise, sky_fraction = files.table("wmap1/tt_diag.dat", unpack=True)
    l_te, te, _, noise_tt, noise_ee = files.table("wmap1/te_diag.dat", unpack=True, max_rows=L_MAX_TE - 1)
    upper = np.zeros((_L_MAX_COUPLINGS - 1, _L_MAX_COUPLINGS - 1))
    upper[np.triu_indices_from(upper, 1)] = np.frombuffer(files.contents("wmap1/te_offdiag_binary.dat"), "<f8")
    couplings = np.eye(len(te)) + (upper + upper.T)[: len(te), : len(te)]
    tt_modes = (2 * l_tt + 1) * sky_fraction**2
    te_modes = (2 * l_te + 1) * _TE_SKY_FRACTION**2 / _TE_VARIANCE_FACTOR
    return Wmap(tt, tt_noise, tt_modes, te, noise_tt, noise_ee, te_modes, couplings)

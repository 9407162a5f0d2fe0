"""The small-scale temperature experiments of 2004, in the offset log-normal form of Bond, Jaffe & Knox."""

from dataclasses import dataclass, replace
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logsumexp

from jaxev.cosmology import files
from jaxev.cosmology.choices import check_choice
from jaxev.errors import InputError

L_MAX = 2500  # only CBI's windows reach further, with 2% of one band's error

_SHIFTS = np.linspace(-3, 3, 11)  # CosmoMC's rule for averaging over a unit Gaussian
_WEIGHTS = np.exp(-(_SHIFTS**2) / 2) / np.exp(-(_SHIFTS**2) / 2).sum()
_NO_POWER = 1e-30  # an offset may be negative, and L is zero for a prediction that falls below it
_CBI_CALIBRATION = 0.026


@dataclass(frozen=True, eq=False)
class BandPowers:
    """Call it with the TT spectrum D_l in μK², for l = 2 to 2500, for log L averaged over calibration and beam."""

    windows: np.ndarray  # by band and multipole
    observed: np.ndarray
    offsets: np.ndarray
    covariance: np.ndarray  # of ln(power + offset)
    calibration_error: float  # as a fraction of the power
    beam_errors: np.ndarray | None = None  # likewise, by band

    def __call__(self, tt: Array) -> Array:
        if len(tt) != self.windows.shape[1]:
            raise InputError(
                f"The spectrum must run from l = 2 to {L_MAX}, and this has {len(tt)} values: cut it to that."
            )
        gains, weights = 1 + self.calibration_error * _SHIFTS[:, None], _WEIGHTS
        if self.beam_errors is not None:
            gains = (gains[:, None] * (1 + self.beam_errors * _SHIFTS[:, None])).reshape(-1, len(self.observed))
            weights = np.outer(_WEIGHTS, _WEIGHTS).ravel()
        ratio = (gains * (self.windows @ tt) + self.offsets) / (self.observed + self.offsets)
        miss = jnp.log(jnp.maximum(ratio, _NO_POWER))
        whitened = miss @ np.linalg.cholesky(np.linalg.inv(self.covariance))
        return logsumexp(np.log(weights) - jnp.sum(whitened**2, axis=1) / 2)

    def select(self, bands: slice) -> BandPowers:
        """The same experiment with only these of its bands."""
        if not (isinstance(bands, slice) and self.observed[bands].size):
            raise InputError(f"Select some of the {len(self.observed)} bands with a slice, such as slice(8, None).")
        return replace(
            self,
            windows=self.windows[bands],
            observed=self.observed[bands],
            offsets=self.offsets[bands],
            covariance=self.covariance[bands, bands],
            beam_errors=None if self.beam_errors is None else self.beam_errors[bands],
        )


def vsa() -> BandPowers:
    """The 16 bands of the Very Small Array (Dickinson et al. 2004). The first 8 lie below l = 600."""
    return BandPowers(
        _normalised_windows("vsa2004/windows/VSAF", 16),
        _band_rows("vsa2004/VSAF.dataset")[:, 0],
        files.table("vsa2004/VSAF_x.dat"),
        np.linalg.inv(files.table("vsa2004/VSAF_mat.dat").reshape(16, 16)),
        calibration_error=0.03,
    )


def cbi(release: Literal["2006", "2004"] = "2006") -> BandPowers:
    """The 13 bands of the Cosmic Background Imager from l = 300 to 1960 (Readhead et al. 2004).

    The team withdrew the release of March 2004, whose errors are too small, and corrected it in August 2006.
    """
    check_choice("The CBI release", release, ("2006", "2004"))
    if release == "2004":
        return BandPowers(
            _normalised_windows("cbi2004/march2004/windows/CBI2.0_2to14", 13),
            _band_rows("cbi2004/march2004/CBI2.0_2to14.dataset")[:, 0],
            files.table("cbi2004/march2004/CBI2.0_2to14_x.dat"),
            np.linalg.inv(files.table("cbi2004/march2004/CBI2.0_2to14_matrix.dat")),
            _CBI_CALIBRATION,
        )
    lines, used = files.lines("cbi2004/CBI2.0_2_to_14.newdat"), slice(1, 14)
    observed, offsets = np.loadtxt(lines[14:29], usecols=(1, 4))[used].T
    covariance = np.loadtxt(lines[44:59])[used, used] * 2.725e6**4
    windows = np.array([_window(f"cbi2004/windows/cbi7_wins{band}") for band in range(2, 15)])
    log_covariance = covariance / np.outer(observed + offsets, observed + offsets)
    return BandPowers(windows[:, : L_MAX - 1], observed, offsets, log_covariance, _CBI_CALIBRATION)


def acbar() -> BandPowers:
    """The 7 bands of ACBAR from l = 990 to 1920 (Kuo et al. 2004)."""
    observed, lower, upper, beam = _band_rows("acbar2004/ACBAR_lge800_.dataset").T
    offsets = files.table("acbar2004/ACBAR_lge800__x.dat")
    covariance = np.diag(((lower + upper) / 2 / (observed + offsets)) ** 2)
    windows = _normalised_windows("acbar2004/windows/ACBAR_lge800_", 7)
    return BandPowers(windows, observed, offsets, covariance, calibration_error=0.2, beam_errors=beam / observed)


def _band_rows(name: str) -> np.ndarray:
    return np.loadtxt([line.partition("=")[2] for line in files.lines(name) if line.lstrip().startswith("data")])


def _normalised_windows(stem: str, count: int) -> np.ndarray:
    windows = np.array([_window(f"{stem}{band}") for band in range(1, count + 1)])
    return windows[:, : L_MAX - 1] / windows.sum(axis=1, keepdims=True)


def _window(name: str) -> np.ndarray:
    """The weight of each D_l from l = 2, as far as any file goes."""
    multipoles, weights = files.table(name, unpack=True)
    return np.bincount(multipoles.astype(int), weights * (multipoles + 0.5) / (multipoles + 1), minlength=4000)[2:]

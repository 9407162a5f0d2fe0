"""Type Ia supernovae, with the zero point of their magnitudes integrated out."""

from dataclasses import dataclass
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import chebyshev
from scipy import linalg

from jaxev.cosmology import files
from jaxev.cosmology.background import Cosmology, transverse_distance
from jaxev.cosmology.choices import check_choice

_ANCHORS = 16
_NODES = 8


@dataclass(frozen=True, eq=False)
class Supernovae:
    """Call it with a `Cosmology` for log L = -(χ² + ln(C / 2π)) / 2, with χ² and precision C at the best zero point.

    5 log10(D_M / z) is interpolated through a few anchor redshifts, so a call costs the same for any sample.
    """

    anchors: np.ndarray
    response: np.ndarray  # of the whitened magnitudes to each anchor
    observed: np.ndarray
    unexplained_chi2: float  # what no smooth curve could fit
    zero_point_precision: float

    def __call__(self, cosmology: Cosmology) -> Array:
        return -(self.chi2(cosmology) + np.log(self.zero_point_precision / (2 * np.pi))) / 2

    def chi2(self, cosmology: Cosmology) -> Array:
        """χ² at the best zero point."""
        distance = jnp.abs(transverse_distance(cosmology, self.anchors, nodes=_NODES))  # negative past an antipode
        miss = self.response @ (5 * jnp.log10(distance / self.anchors)) - self.observed
        return miss @ miss + self.unexplained_chi2


def riess2004(sample: Literal["gold+silver", "gold"] = "gold+silver") -> Supernovae:
    """The 157 gold and 29 silver supernovae of Riess et al. 2004."""
    check_choice("The sample", sample, ("gold+silver", "gold"))
    rows = [line for line in files.lines("riess2004/sn_data_riess.dat") if line.startswith(tuple(sample.split("+")))]
    z, moduli, errors = np.loadtxt(rows, usecols=(1, 2, 3), unpack=True)
    return _projected(z, z, moduli, np.diag(errors**2))


def union3() -> Supernovae:
    """The 22 distance nodes of Union3 (Rubin et al., arXiv:2311.12098)."""
    z, moduli = files.table("union3/lcparam_full.txt", usecols=(1, 4), unpack=True)
    return _projected(z, z, moduli, files.table("union3/mag_covmat.txt", skiprows=1).reshape(len(z), len(z)))


def pantheon_plus() -> Supernovae:
    """The 1590 light curves of Pantheon+ beyond z = 0.01, without Cepheids (Brout et al. 2022, arXiv:2202.04077)."""
    rows = np.genfromtxt(files.lines("pantheon_plus/Pantheon+SH0ES.dat"), names=True)
    covariance = files.table("pantheon_plus/Pantheon+SH0ES_STAT+SYS.cov", skiprows=1).reshape(len(rows), len(rows))
    far = rows["zHD"] > 0.01
    return _projected(rows["zHD"][far], rows["zHEL"][far], rows["m_b_corr"][far], covariance[np.ix_(far, far)])


def _projected(z: np.ndarray, z_heliocentric: np.ndarray, magnitudes: np.ndarray, covariance: np.ndarray) -> Supernovae:
    """The data projected on to Chebyshev polynomials in ln(1 + z), of which the first is the zero point."""
    points, span = chebyshev.chebpts1(_ANCHORS), np.log1p(z.max())
    polynomials = chebyshev.chebvander(2 * np.log1p(z) / span - 1, _ANCHORS - 1)
    columns = np.column_stack([polynomials, magnitudes - 5 * np.log10(z * (1 + z_heliocentric))])
    triangle: Any = np.linalg.qr(linalg.solve_triangular(np.linalg.cholesky(covariance), columns, lower=True), "r")
    response = triangle[1:-1, :-1] @ np.linalg.inv(chebyshev.chebvander(points, _ANCHORS - 1))
    anchors = np.expm1(span * (points + 1) / 2)
    return Supernovae(anchors, response, triangle[1:-1, -1], triangle[-1, -1] ** 2, triangle[0, 0] ** 2)

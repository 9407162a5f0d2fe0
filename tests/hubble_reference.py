"""The posteriors of `hubble_tension()` by deterministic integration. Only the measurements come from jaxev."""

import functools
from dataclasses import dataclass

import numpy as np
from scipy import linalg, optimize, special

from jaxev.cosmology import measurements

DATASETS = ("bao", "cmb", "sh0es")
LOW, HIGH = np.array([0.005, 0.01, 0.4]), np.array([0.05, 0.4, 0.9])  # omega_b, omega_dm, h
C = 299792.458
T4 = (2.7255 / 2.7) ** 4

legendre = functools.cache(np.polynomial.legendre.leggauss)


@dataclass(frozen=True)
class Posterior:
    log_z: float
    mean_log_l: float
    var_log_l: float
    moments: dict  # from a quantity's name to its mean and standard deviation


def integral(function, low, high, nodes=64):
    x, w = legendre(nodes)
    half = (high - low) / 2
    return np.sum(w * function(low + half * (x + 1)) * half, axis=-1, keepdims=True)


def hubble(a, omega_m, h):
    matter = omega_m / h**2
    radiation = matter / (1 + 25000 * omega_m / T4)
    return 100 * h * np.sqrt(radiation / a**4 + matter / a**3 + 1 - matter - radiation)


def distance(z, omega_m, h):
    return integral(lambda log_a: C / np.exp(log_a) / hubble(np.exp(log_a), omega_m, h), -np.log1p(z), 0)


def drag_horizon(omega_b, omega_m):
    return 147.05 * (omega_b / 0.02236) ** -0.13 * ((omega_m - 0.00064) / 0.1432) ** -0.23


def predict_bao(omega_b, omega_m, h):
    def across_and_along(z):
        return distance(z, omega_m, h), C / hubble(1 / (1 + z), omega_m, h)

    z = measurements.DESI_DR2_ISOTROPIC[0]
    across, along = across_and_along(z)
    pairs = [length for row in measurements.DESI_DR2_ANISOTROPIC for length in across_and_along(row[0])]
    return np.hstack([np.cbrt(z * across**2 * along), *pairs]) / drag_horizon(omega_b, omega_m)


def predict_cmb(omega_b, omega_m, h):
    g1 = 0.0783 * omega_b**-0.238 / (1 + 39.5 * omega_b**0.763)
    g2 = 0.560 / (1 + 21.1 * omega_b**1.81)
    z = 1048 * (1 + 0.00124 * omega_b**-0.738) * (1 + g1 * omega_m**g2)
    r_s = integral(
        lambda a: C / (a**2 * hubble(a, omega_m, h) * np.sqrt(3 * (1 + 31500 * omega_b * a / T4))), 0, 1 / (1 + z)
    )
    across = distance(z, omega_m, h)
    return np.hstack([100 * np.sqrt(omega_m) * across / C, np.pi * across / r_s, omega_b])


@functools.cache
def gaussian(dataset):
    """A dataset's prediction, its measured values, and the matrix that whitens their difference."""
    if dataset == "bao":
        _, volume, error = measurements.DESI_DR2_ISOTROPIC
        rows = np.array(measurements.DESI_DR2_ANISOTROPIC)
        blocks = [[[m * m, r * m * h], [r * m * h, h * h]] for m, h, r in rows[:, [2, 4, 5]]]
        precision = linalg.inv(linalg.block_diag(error**2, *blocks))
        return predict_bao, np.r_[volume, rows[:, [1, 3]].ravel()], linalg.cholesky(precision).T
    if dataset == "cmb":
        return predict_cmb, measurements.PLANCK2018_MEAN, linalg.cholesky(measurements.PLANCK2018_INVERSE_COVARIANCE).T
    return lambda omega_b, omega_m, h: 100 * h, 73.04, np.array([[1 / 1.04]])


def predict(dataset, points):
    """One row for each row (omega_b, omega_dm, h) of `points`."""
    omega_b, omega_dm, h = np.hsplit(np.atleast_2d(points), 3)
    return gaussian(dataset)[0](omega_b, omega_b + omega_dm, h)


def residuals(datasets, points):
    return np.hstack([(predict(name, points) - gaussian(name)[1]) @ gaussian(name)[2] for name in datasets])


def log_likelihood(datasets, points):
    log_peak = sum(np.log(gaussian(name)[2].diagonal() / np.sqrt(2 * np.pi)).sum() for name in datasets)
    return log_peak - np.sum(residuals(datasets, points) ** 2, axis=1) / 2


def fit(function, start):
    """The least-squares peak, and the covariance about it."""
    result = optimize.least_squares(function, start, method="lm", x_scale="jac", xtol=1e-5)
    return result.x, linalg.inv(result.jac.T @ result.jac)


def cubature(datasets, outer, inner):
    """Points that cover the posterior, and the volume that each stands for.

    Gauss-Legendre in omega_b, whose bounds cut the BAO ridge; in each slice, Gauss-Hermite about that slice's peak.
    """
    low, high, peak = LOW[0], HIGH[0], np.array([0.0224, 0.12, 0.68])
    if datasets != ("bao",):
        peak, covariance = fit(lambda point: residuals(datasets, point)[0], peak)
        low, high = np.clip(peak[0] + np.sqrt(covariance[0, 0]) * np.array([-7, 7]), low, high)
    x, w = np.polynomial.hermite_e.hermegauss(inner)
    plane = np.stack(np.meshgrid(x, x), -1).reshape(-1, 2)
    areas = np.outer(w, w).ravel() * np.exp(np.sum(plane**2, axis=1) / 2)
    points, volumes, centre = [], [], peak[1:]
    for node, weight in zip(*legendre(outer), strict=True):
        omega_b = low + (high - low) * (node + 1) / 2
        centre, covariance = fit(lambda rest, omega_b=omega_b: residuals(datasets, np.r_[omega_b, rest])[0], centre)
        root = linalg.cholesky(covariance)
        points.append(np.c_[np.full(len(plane), omega_b), centre + plane @ root])
        volumes.append(weight * (high - low) / 2 * linalg.det(root) * areas)
    return np.vstack(points), np.hstack(volumes)


@functools.cache
def posterior(*datasets, outer=24, inner=7):
    """For example `posterior("bao", "cmb").log_z`, which is good to better than 0.001."""
    if datasets == ("sh0es",):  # a Gaussian well inside a range of 50 km/s/Mpc
        return Posterior(-np.log(50), -np.log(2 * np.pi * np.e * 1.04**2) / 2, 0.5, {"H0": (73.04, 1.04)})
    points, volumes = cubature(datasets, outer, inner)
    log_l = log_likelihood(datasets, points)
    masses = volumes * np.all((points > LOW) & (points < HIGH), axis=1) / np.prod(HIGH - LOW)
    log_z = special.logsumexp(log_l, b=masses)
    weights = masses * np.exp(log_l - log_z)

    def moments(values):
        return weights @ values, np.sqrt(weights @ (values - weights @ values) ** 2)

    omega_b, omega_dm, h = points.T
    omega_m = omega_b + omega_dm
    quantities = {"omega_b": omega_b, "omega_dm": omega_dm, "h": h, "H0": 100 * h, "Omega_m": omega_m / h**2}
    quantities["h_r_d"] = h * drag_horizon(omega_b, omega_m)
    mean, spread = moments(log_l)
    return Posterior(log_z, mean, spread**2, {name: moments(values) for name, values in quantities.items()})


def _together_less_apart(field, groups):
    groups = [(group,) if isinstance(group, str) else group for group in groups]
    together = posterior(*sorted(name for group in groups for name in group))
    return getattr(together, field) - sum(getattr(posterior(*sorted(group)), field) for group in groups)


def log_r(*groups):
    """For example `log_r("bao", "cmb")` or `log_r(("bao", "cmb"), "sh0es")`."""
    return _together_less_apart("log_z", groups)


def log_s(*groups):
    return _together_less_apart("mean_log_l", groups)


def shared_dimension(*groups):
    return -2 * _together_less_apart("var_log_l", groups)

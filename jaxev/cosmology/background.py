"""The expansion history and the distances that follow from it, in Mpc.

Each function takes one cosmology and redshifts of any shape; use `jax.vmap` for many cosmologies.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

HUBBLE_LENGTH = 2997.92458  # c / (100 km/s/Mpc), in Mpc

# The fewest that keep flat ΛCDM distances within 1e-6 out to last scattering, for Ω_m from 0.02 to 2.8.
NODES = 12
_SOUND_NODES = 4
_GYR_PER_MPC = 3.26156378e-3  # the time that light takes
_PHOTON_DENSITY = (2.7255 / 2.7) ** 4  # relative to that at 2.7 K

Scalar = Array | float


class Cosmology(NamedTuple):
    """A universe of matter, radiation, curvature and dark energy with w(a) = w0 + wa (1 - a); by default flat ΛCDM.

    H0 is 100 h km/s/Mpc. Radiation equals matter at z_eq = 25000 Ω_m h² (2.7 K / T_CMB)⁴, and dark energy makes up
    the rest. An option left at its default adds nothing to the compiled code.
    """

    Omega_m: Scalar
    h: Scalar
    Omega_k: Scalar = 0.0
    w0: Scalar = -1.0
    wa: Scalar = 0.0

    @property
    def omega_m(self) -> Scalar:
        """The physical density of matter, Ω_m h²."""
        return self.Omega_m * self.h**2

    @property
    def a_eq(self) -> Scalar:
        """The scale factor at which radiation equals matter, Ω_r / Ω_m."""
        return 1 / (1 + 25000 / _PHOTON_DENSITY * self.omega_m)


def expansion_rate(cosmology: Cosmology, z: ArrayLike) -> Array:
    """E(z) = H(z) / H0."""
    a = _scale_factor(z)
    return jnp.sqrt(_density(cosmology, a)) / a**2


def hubble_distance(cosmology: Cosmology, z: ArrayLike) -> Array:
    """D_H = c / H(z)."""
    return HUBBLE_LENGTH / cosmology.h / expansion_rate(cosmology, z)


def comoving_distance(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """D_C = ∫ c dz / H, along the line of sight, by a Gauss-Legendre rule with this many nodes."""
    return _distance_travelled(cosmology, _scale_factor(z), 1.0, nodes)


def transverse_distance(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """D_M, the comoving size of what spans one radian. It equals D_C in a flat universe."""
    radial = comoving_distance(cosmology, z, nodes=nodes)
    if _is_fixed_at(cosmology.Omega_k, 0):
        return radial
    return radial * _sinhc_of_root(cosmology.Omega_k * (radial * cosmology.h / HUBBLE_LENGTH) ** 2)


def angular_diameter_distance(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """D_A = D_M / (1 + z)."""
    return transverse_distance(cosmology, z, nodes=nodes) * _scale_factor(z)


def luminosity_distance(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """D_L = (1 + z) D_M."""
    return transverse_distance(cosmology, z, nodes=nodes) / _scale_factor(z)


def distance_modulus(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """μ = 5 log10(D_L / 10 pc), in magnitudes."""
    return 5 * jnp.log10(luminosity_distance(cosmology, z, nodes=nodes)) + 25


def volume_distance(cosmology: Cosmology, z: ArrayLike, *, nodes: int = NODES) -> Array:
    """D_V = (z D_M² D_H)^(1/3)."""
    transverse = transverse_distance(cosmology, z, nodes=nodes)
    return jnp.cbrt(jnp.asarray(z) * transverse**2 * hubble_distance(cosmology, z))


def sound_horizon(cosmology: Cosmology, omega_b: Scalar, z: ArrayLike, *, nodes: int = _SOUND_NODES) -> Array:
    """r_s, the comoving distance that sound has travelled by a redshift z at or before last scattering."""

    def sound_speed(a: Array) -> Array:
        return jax.lax.rsqrt(3 + 3 * 31500 / _PHOTON_DENSITY * omega_b * a)

    return _distance_travelled(cosmology, 0.0, _scale_factor(z), nodes, sound_speed)


def age(cosmology: Cosmology, *, nodes: int = NODES) -> Array:
    """The time since the big bang, in Gyr."""
    return _GYR_PER_MPC * _distance_travelled(cosmology, 0.0, 1.0, nodes, lambda a: a)


def growth_today(cosmology: Cosmology) -> Array:
    """The linear growth factor (5/2) Ω_m ∫ da / (a E)³, which is 1 for matter alone. It holds only for w = -1."""
    integral = _distance_travelled(cosmology, 0.0, 1.0, NODES, lambda a: a**3 / _density(cosmology, a))
    return 2.5 * cosmology.Omega_m * integral * cosmology.h / HUBBLE_LENGTH


def _scale_factor(z: ArrayLike) -> Array:
    return 1 / (1 + jnp.asarray(z))


def _is_fixed_at(option: Scalar, value: float) -> bool:
    return isinstance(option, int | float) and option == value


def _density(cosmology: Cosmology, a: Array) -> Array:
    """a⁴ E², which stays finite as a → 0."""
    Omega_m, _, Omega_k, w0, wa = cosmology
    dark_energy = (1 - Omega_m * (1 + cosmology.a_eq) - Omega_k) * a**4
    if not (_is_fixed_at(w0, -1) and _is_fixed_at(wa, 0)):
        dark_energy *= jnp.exp(-3 * ((1 + w0 + wa) * jnp.log(a) + wa * (1 - a)))
    density = Omega_m * (a + cosmology.a_eq) + dark_energy
    return density if _is_fixed_at(Omega_k, 0) else density + Omega_k * a**2


def _distance_travelled(
    cosmology: Cosmology, start: Scalar, end: Scalar, nodes: int, speed: Callable[[Array], Array] | None = None
) -> Array:
    """∫ speed da / (a² H) between two scale factors; the speed is in units of c, and by default that of light.

    In the variable u = √(a + a_eq) the integrand is constant for matter and radiation alone, so few nodes suffice.
    """
    low, high = jnp.sqrt(start + cosmology.a_eq), jnp.sqrt(end + cosmology.a_eq)
    span = (end - start) / (high + low)
    points, weights = np.polynomial.legendre.leggauss(nodes)
    u = low[..., None] + span[..., None] * ((points + 1) / 2)
    a = u**2 - cosmology.a_eq
    integrand = u * jax.lax.rsqrt(_density(cosmology, a))
    if speed is not None:
        integrand *= speed(a)
    return HUBBLE_LENGTH / cosmology.h * span * (integrand @ weights)


def _sinhc_of_root(x: Array) -> Array:
    """sinh(√x) / √x, continued smoothly through zero to sin(√-x) / √-x."""
    small = jnp.abs(x) < 0.01
    root = jnp.sqrt(jnp.where(small, 1, jnp.abs(x)))  # the root of zero would make the gradient NaN
    series = sum(x**power / math.factorial(2 * power + 1) for power in range(5))
    return jnp.where(small, series, jnp.where(x > 0, jnp.sinh(root), jnp.sin(root)) / root)

"""The parameters and uniform priors in Table 1 of Marshall, Rajguru & Slosar (2006), and the universes they give."""

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array

from jaxev._model.space import Parameters
from jaxev.cosmology.background import Cosmology, expansion_rate

BOX = {
    "omega_b": (0.005, 0.05),
    "omega_dm": (0.01, 0.4),
    "Omega_k": (-0.3, 0.3),
    "h": (0.4, 0.9),
    "n_s": (0.8, 1.2),
    "tau": (0.01, 0.7),
    "log_A": (1.0, 5.0),  # ln(1e10 A_s), at 0.05/Mpc
}


def uniform_priors(*names: str) -> dict[str, dist.Distribution]:
    return {name: dist.Uniform(*BOX[name]) for name in names}


def universe(p: Parameters) -> Cosmology:
    """The background of these parameters: flat ΛCDM unless `Omega_k`, `w0` or `wa` is among them."""
    options = {name: p[name] for name in ("Omega_k", "w0", "wa") if name in p}
    return Cosmology((p["omega_b"] + p["omega_dm"]) / p["h"] ** 2, p["h"], **options)


def has_big_bang(p: Parameters) -> Array:
    """Whether a curved universe with Λ never bounced: E² must be positive at its least, a = 3 Ω_m / (2 |Ω_k|)."""
    cosmology = universe(p)
    z = jnp.maximum(-2 * cosmology.Omega_k / (3 * cosmology.Omega_m) - 1, 0)
    return expansion_rate(cosmology, z) > 0

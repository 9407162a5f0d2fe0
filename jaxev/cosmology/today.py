"""Do DESI, Planck, SH0ES and today's supernovae agree, and under which model?"""

from functools import partial
from typing import Literal, get_args

import jax.numpy as jnp
import numpyro.distributions as dist
from jax import Array
from jax.tree_util import Partial

from jaxev._model.model import Likelihood, Model
from jaxev._model.space import Parameters
from jaxev._model.terms import total_log_likelihood
from jaxev.cosmology.background import expansion_rate
from jaxev.cosmology.box import has_big_bang, uniform_priors, universe
from jaxev.cosmology.choices import check_choice
from jaxev.cosmology.hubble import hubble_tension
from jaxev.cosmology.likelihoods import Compression, planck2018_distance_priors
from jaxev.cosmology.supernovae import pantheon_plus, union3

_SAMPLES = {"union3": union3, "pantheon_plus": pantheon_plus}


def concordance_today(
    extension: Literal["none", "curvature", "w0wa"] = "none",
    supernovae: Literal["union3", "pantheon_plus"] = "union3",
    compression: Compression | None = None,
) -> Model:
    """The model of `hubble_tension` with a fourth dataset, `sn`, and perhaps curvature or evolving dark energy.

    The priors are uniform: `Omega_k` from -0.3 to 0.3; or `w0` from -3 to 1 and `wa` from -3 to 2 with w0 + wa < 0.
    Universes with no big bang are cut out. The two samples share supernovae, so a model has only one of them.

    `compression` chooses Planck's distance priors, by default "curved" with curvature and "flat" otherwise. They are
    the data of `cmb`, so `compare` refuses models that differ in them: give each `compression="flat"`.
    """
    extensions: dict[str, tuple[dict[str, dist.Distribution], Likelihood | None, Compression]] = {
        "none": ({}, None, "flat"),
        "curvature": (uniform_priors("Omega_k"), has_big_bang, "curved"),
        "w0wa": ({"w0": dist.Uniform(-3, 1), "wa": dist.Uniform(-3, 2)}, _starts_with_matter, "flat"),
    }
    check_choice("The extension", extension, extensions)
    check_choice("The supernova sample", supernovae, _SAMPLES)
    extra_priors, constraint, suited = extensions[extension]
    compression = suited if compression is None else compression
    check_choice("The compression", compression, get_args(Compression))
    base, sample = hubble_tension(), _SAMPLES[supernovae]()
    # A group of one, whose member's name shows `compare` which data these are.
    cmb = {f"compression={compression!r}": Partial(partial(_distance_priors, compression))}
    return Model(
        prior=uniform_priors("omega_b", "omega_dm", "h") | extra_priors,
        likelihood={
            **base.likelihood,
            "cmb": Partial(total_log_likelihood, cmb),
            "sn": lambda p: sample(universe(p)),
        },
        constraint=constraint,
        derived=base.derived,
    )


def _distance_priors(compression: Compression, p: Parameters) -> Array:
    return planck2018_distance_priors(universe(p), p["omega_b"], compression)


def _starts_with_matter(p: Parameters) -> Array:
    """If Ω_m > 1, dark energy is negative. It comes closest to cancelling matter when w(a) = 0, or else today."""
    z = jnp.where(p["w0"] > 0, -p["w0"] / (p["w0"] + p["wa"]), 0)
    return (p["w0"] + p["wa"] < 0) & (expansion_rate(universe(p), z) > 0)

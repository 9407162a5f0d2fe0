"""The analysis of Marshall, Rajguru & Slosar (2006): do the CMB, galaxies and supernovae of 2004 agree?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import jax.numpy as jnp
from jax import Array

from jaxev._model.model import Likelihood, Model
from jaxev._model.space import Parameters
from jaxev.cosmology import emulator
from jaxev.cosmology.background import age
from jaxev.cosmology.bandpowers import L_MAX, BandPowers, acbar, cbi, vsa
from jaxev.cosmology.box import BOX, has_big_bang, uniform_priors, universe
from jaxev.cosmology.galaxies import BiasPrior, sdss
from jaxev.cosmology.supernovae import riess2004
from jaxev.cosmology.wmap import L_MAX_TT, Wmap, wmap1


def concordance_2004(
    *, bias_prior: BiasPrior = "scale-free", sdss_bands: int = 19, cbi_release: Literal["2006", "2004"] = "2006"
) -> Model:
    """Curved ΛCDM with the datasets `cmb` (WMAP, VSA, CBI and ACBAR), `sdss` and `sn` (Riess et al. 2004).

    The prior is uniform on the paper's box in `omega_b`, `omega_dm`, `Omega_k`, `h`, `n_s`, `tau` and `log_A`, less
    the corner that has no big bang. The samples also hold `Omega_m`, `Omega_Lambda`, and `age` in Gyr.
    """
    galaxies, supernovae = sdss(bias_prior, sdss_bands), riess2004()
    return Model(
        prior=uniform_priors(*BOX),
        likelihood={
            "cmb": cmb_likelihood(wmap1(), small_scale_experiments(cbi_release)),
            "sdss": lambda p: galaxies(emulator.matter_spectrum(p, galaxies.k)),
            "sn": lambda p: supernovae(universe(p)),
        },
        constraint=has_big_bang,
        derived={
            "Omega_m": lambda p: universe(p).Omega_m,
            "Omega_Lambda": lambda p: 1 - universe(p).Omega_m - p["Omega_k"],
            "age": lambda p: age(universe(p)),
        },
    )


def small_scale_experiments(cbi_release: Literal["2006", "2004"] = "2006") -> list[BandPowers]:
    """VSA above l = 600, where it adds to WMAP, with CBI and ACBAR."""
    return [vsa().select(slice(8, None)), cbi(cbi_release), acbar()]


def cmb_likelihood(wmap: Wmap, experiments: Sequence[BandPowers]) -> Likelihood:
    """log L of WMAP and these experiments as a function of the seven parameters; -inf beyond the emulator's region."""
    spline = emulator.spline_matrix(emulator.TT_KNOTS, L_MAX)
    folded = [replace(experiment, windows=experiment.windows @ spline) for experiment in experiments]

    def log_likelihood(p: Parameters) -> Array:
        at_knots = emulator.cmb_at_knots(p)
        total = wmap(*emulator.splined(at_knots, L_MAX_TT)) + sum(experiment(at_knots.tt) for experiment in folded)
        return jnp.where(emulator.in_cmb_region(p), total, -jnp.inf)

    return log_likelihood

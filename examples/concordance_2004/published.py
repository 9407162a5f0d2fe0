"""Each experiment's posterior in a flat universe, beside published constraints.

python published.py
"""

import jax
import numpyro.distributions as dist

import jaxev
from jaxev.cosmology import (
    Cosmology,
    acbar,
    cbi,
    cmb_likelihood,
    concordance_2004,
    riess2004,
    vsa,
    wmap1,
)

jax.config.update("jax_enable_x64", True)

# Values and errors, the two sides of an error averaged.
SPERGEL = {
    "omega_b": (0.024, 0.001),
    "omega_m": (0.14, 0.02),
    "h": (0.72, 0.05),
    "n_s": (0.99, 0.04),
    "tau": (0.166, 0.074),
}
REBOLO = {"omega_b": (0.0234, 0.0013), "omega_dm": (0.111, 0.015)}
PERCIVAL = {"Omega_m_h": (0.20, 0.03)}
RIESS = {"Omega_m": (0.29, 0.04)}


def cases():
    """By title: a model, and what was published."""
    whole, wmap, gold = concordance_2004(), wmap1(), riess2004("gold")
    flat = whole.prior | {"Omega_k": 0.0, "tau": dist.Uniform(0.01, 0.3)}

    def cmb(*experiments):
        derived = {"omega_m": lambda p: p["omega_b"] + p["omega_dm"]}
        return jaxev.Model(flat, cmb_likelihood(wmap, experiments), derived=derived)

    def galaxies(p):
        h, omega_m = 0.72, 0.72 * p["Omega_m_h"]
        others = {"Omega_k": 0.0, "h": h, "n_s": 1.0, "log_A": 3.0}
        return whole.likelihood["sdss"]({"omega_b": 0.17 * omega_m, "omega_dm": 0.83 * omega_m} | others)

    supernovae = jaxev.Model({"Omega_m": dist.Uniform(0.05, 1)}, lambda p: gold(Cosmology(p["Omega_m"], 0.7)))
    return {
        "WMAP, beside Spergel et al. 2003": (cmb(), SPERGEL),
        "WMAP and VSA, beside Rebolo et al. 2004": (cmb(vsa()), REBOLO),
        "WMAP, CBI and ACBAR, beside WMAP alone in Spergel et al. 2003": (cmb(cbi(), acbar()), SPERGEL),
        "SDSS, beside 2dFGRS in Percival et al. 2001": (
            jaxev.Model({"Omega_m_h": dist.Uniform(0.05, 0.4)}, galaxies),
            PERCIVAL,
        ),
        "Gold supernovae, beside Riess et al. 2004": (supernovae, RIESS),
    }


if __name__ == "__main__":
    for title, (model, published) in cases().items():
        summary = jaxev.evidence(model).summary()
        print(title)
        for name, (value, error) in published.items():
            print(f"  {name:10} {summary[name].mean:.4f} ± {summary[name].sd:.4f}   published {value} ± {error}")

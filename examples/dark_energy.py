"""Does DESI DR2 alone prefer evolving dark energy? ΛCDM against w0waCDM, with the priors of arXiv:2503.14738.

python dark_energy.py [figure.png]
"""

import sys

import jax
import matplotlib.pyplot as plt
import numpyro.distributions as dist

import jaxev
from jaxev.cosmology import Cosmology, desi_dr2_bao

jax.config.update("jax_enable_x64", True)

SHARED = {"Omega_m": dist.Uniform(0.01, 0.99), "h_r_d": dist.Uniform(10, 1000)}


def bao(p):
    h = 0.68  # given h r_d, it enters only through the small radiation term
    return desi_dr2_bao(Cosmology(p["Omega_m"], h, w0=p["w0"], wa=p["wa"]), p["h_r_d"] / h)


def compare_models():
    constant = jaxev.Model(SHARED | {"w0": -1.0, "wa": 0.0}, bao)
    evolving = jaxev.Model(
        SHARED | {"w0": dist.Uniform(-3, 1), "wa": dist.Uniform(-3, 2)},
        bao,
        constraint=lambda p: p["w0"] + p["wa"] < 0,  # matter dominates at early times
    )
    return jaxev.compare({"ΛCDM": constant, "w0waCDM": evolving})


def plot(comparison):
    figure, axes = plt.subplots(figsize=(6, 3.8), layout="constrained")
    samples = comparison.evidences["w0waCDM"].samples
    axes.fill([-2, 1, 1], [2, 2, -1], color="0.88", label="cut from the prior")
    axes.plot(samples["w0"], samples["wa"], ".", markersize=2, alpha=0.4, label="w0waCDM posterior")
    axes.plot(-1, 0, "*", markersize=13, label="ΛCDM")
    log_b, error = comparison.log_bayes_factor("w0waCDM", "ΛCDM"), comparison.error("w0waCDM", "ΛCDM")
    axes.set(xlabel="$w_0$", ylabel="$w_a$", xlim=(-3, 1), ylim=(-3, 2))
    axes.set_title(f"w0waCDM against ΛCDM: log B = {log_b:.2f} ± {error:.2f}")
    axes.legend(loc="lower left")
    return figure


if __name__ == "__main__":
    comparison = compare_models()
    print(comparison)
    plot(comparison).savefig(sys.argv[1] if len(sys.argv) > 1 else "dark_energy.png")

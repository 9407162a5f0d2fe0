"""Do DESI DR2, Planck, SH0ES and today's supernovae agree, and does a richer model help?

python concordance_today.py [union3|pantheon_plus]
"""

import sys

import jaxev
from jaxev.cosmology import concordance_today

MODELS = {"ΛCDM": "none", "curved ΛCDM": "curvature", "w0waCDM": "w0wa"}
WITHOUT_SH0ES = ("bao", "cmb", "sn")
COMPARISONS = [("bao", "cmb"), ("bao", "sn"), ("cmb", "sn"), ("cmb", "sh0es"), WITHOUT_SH0ES, (WITHOUT_SH0ES, "sh0es")]


def consistency_table(extension, supernovae):
    return jaxev.consistency(concordance_today(extension, supernovae), subsets=COMPARISONS)


def bayes_factors(supernovae, datasets):
    """The distance priors are data, so every model gets the same: the flat set, near which BAO hold them all."""
    models = {}
    for name, extension in MODELS.items():
        whole = concordance_today(extension, supernovae, compression="flat")
        models[name] = jaxev.Model(whole.prior, {d: whole.likelihood[d] for d in datasets}, whole.constraint)
    return jaxev.compare(models, target_error=0.03)


if __name__ == "__main__":
    supernovae = sys.argv[1] if len(sys.argv) > 1 else "union3"
    for name, extension in MODELS.items():
        table = consistency_table(extension, supernovae)
        print(name, table, table.evidence(*WITHOUT_SH0ES).summary(), "", sep="\n\n", flush=True)
    for datasets in WITHOUT_SH0ES, (*WITHOUT_SH0ES, "sh0es"):
        print(" + ".join(datasets), bayes_factors(supernovae, datasets), "", sep="\n\n")

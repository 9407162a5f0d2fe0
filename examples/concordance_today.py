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


def bayes_factors(tables, datasets):
    return jaxev.compare({name: table.evidence(*datasets) for name, table in tables.items()})


if __name__ == "__main__":
    tables = {}
    for name, extension in MODELS.items():
        tables[name] = consistency_table(extension, sys.argv[1] if len(sys.argv) > 1 else "union3")
        print(name, tables[name], tables[name].evidence(*WITHOUT_SH0ES).summary(), "", sep="\n\n", flush=True)
    for datasets in WITHOUT_SH0ES, (*WITHOUT_SH0ES, "sh0es"):
        print(" + ".join(datasets), bayes_factors(tables, datasets), "", sep="\n\n")

"""The three posteriors overlaid, and our log R beside the paper's, from a saved table.

python figures.py table.npz [folder]
"""

import sys
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import jaxev

PAPER = {("cmb", "sdss"): 0.23, ("sdss", "sn"): 1.5, ("sn", "cmb"): 1.6, ("cmb", "sdss", "sn"): 4.5}
PAPER_ERROR = 1.0
LABELS = {"cmb": "CMB", "sdss": "SDSS", "sn": "SN", "Omega_m": r"$\Omega_m$", "Omega_k": r"$\Omega_k$", "h": "$h$"}


def posteriors(table):
    return table.plot(["Omega_m", "Omega_k", "h"], LABELS)


def beside_the_paper(table):
    figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
    ratios, rows = [table[datasets] for datasets in PAPER], np.arange(len(PAPER))
    axes.errorbar(list(PAPER.values()), rows - 0.18, xerr=PAPER_ERROR, fmt="s", color="0.45", label="Paper, Table 2")
    axes.errorbar([r.log_r for r in ratios], rows, xerr=[r.error for r in ratios], fmt="o", label="jaxev, exact")
    axes.plot([r.gaussian_log_r for r in ratios], rows + 0.18, "x", label="jaxev, Gaussian")
    axes.axvline(0, color="0.8", linewidth=1, zorder=0)
    axes.set_yticks(rows, [" – ".join(LABELS[name] for name in datasets) for datasets in PAPER])
    axes.set(xlabel="log R", ylim=(len(PAPER) - 0.5, -0.5))
    axes.legend(loc="upper right")
    return figure


if __name__ == "__main__":
    table, folder = jaxev.load(sys.argv[1]), Path(sys.argv[2] if len(sys.argv) > 2 else ".")
    posteriors(table).savefig(folder / "concordance_posteriors.png", dpi=110)
    beside_the_paper(table).savefig(folder / "concordance_table.png", dpi=110)

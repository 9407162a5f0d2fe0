"""Time saving, loading, plotting and exporting, on a small and a large result, beside the run that made it.

Each step is timed at its first call for that result. Libraries are imported beforehand, and timed on their own.
"""

import functools
import importlib
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
from jax.scipy.stats import norm

import jaxev
from jaxev._display.table import Report

SIZES = (2, 50)
LIBRARIES = ("matplotlib.figure", "getdist", "anesthetic", "arviz")


def model(size):
    first, second = np.random.default_rng(0).normal(0, 0.5, (2, size))
    datasets = {
        "a": lambda p: norm.logpdf(first, p["w"], 0.5).sum(),
        "b": lambda p: norm.logpdf(second, p["w"], 0.5).sum(),
    }
    return jaxev.Model({"w": dist.Uniform(-5, 5).expand([size])}, datasets)


def timed(step):
    start = time.perf_counter()
    return step(), f"{time.perf_counter() - start:.2f}"


def measure(size, folder):
    r, seconds = timed(lambda: jaxev.consistency(model(size)))
    z, file = r.evidence("a", "b"), folder / f"{size}.npz"
    steps = {
        "save": lambda: r.save(file),
        "load": lambda: jaxev.load(file),
        "plot consistency": lambda: r.plot().savefig(folder / "r.pdf"),
        "plot evidence": lambda: z.plot().savefig(folder / "z.pdf"),
        "plot prior width": lambda: r.plot_prior_width("w").savefig(folder / "width.pdf"),
        "reweight": lambda: r.reweight({"w": dist.Uniform(-3, 3)}),
        "summary as LaTeX": lambda: z.summary().to_latex(),
        "to_arviz": z.to_arviz,
        "to_anesthetic": z.to_anesthetic,
        "to_getdist": z.to_getdist,
    }
    figures = {"the run, compilation included": seconds} | {name: timed(step)[1] for name, step in steps.items()}
    return figures | {"file, MB": f"{file.stat().st_size / 1e6:.1f}"}


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    imports = [f"{name} {timed(functools.partial(importlib.import_module, name))[1]} s" for name in LIBRARIES]
    with tempfile.TemporaryDirectory() as folder:
        results = [measure(size, Path(folder)) for size in SIZES]
    rows = [[name, *(result[name] for result in results)] for name in results[0]]
    headings = ["step", *(f"{size} parameters" for size in SIZES)]
    print(Report("Seconds", headings, rows, [f"Imports, once: {', '.join(imports)}."]))

"""Do the errors mean what they say? Runs many seeds, and checks (estimate - truth) / error.

    python benchmarks/calibration.py --plot calibration.png

Exits with status 1 unless every mean is within ±0.3, every spread is from 0.7 to 1.25, no reliable run is off by more
than 4.5 errors, and every run is reliable.
"""

import multiprocessing
import os
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import typer
from jax.scipy.stats import norm
from latent import radon
from matplotlib.figure import Figure
from scipy import special, stats

import jaxev
from jaxev._benchmark import awkward, large
from jaxev._benchmark.generators import generated
from jaxev._benchmark.problems import SPEED_PROBLEMS

# Seeds take these in turn. The first is the default; at the second, the error decides when most runs stop.
TARGETS = 0.05, 0.008

EVIDENCES = {name: SPEED_PROBLEMS[name] for name in ("banana8", "mixture10", "loggamma10", "funnel10")} | {
    "round20": partial(awkward.isotropic, 20, 0.01),
    "narrow_beside_broad": awkward.narrow_beside_broad,
    "far_cut": awkward.AWKWARD_PROBLEMS["far_cut"],
}
# Too slow to run by default.
LARGE = {"radon91": radon, "effects102": partial(large.effects, 100), "skewed80": partial(generated, "skewed", 80, 0)}


def on_a_grid(first, second):
    """A model of two datasets in the square ±4, and its log R and log S by the midpoint rule."""
    axis = (np.arange(1600) + 0.5) / 200 - 4
    grid = dict(zip("xy", np.meshgrid(axis, axis), strict=True))

    def moments(log_like):
        log_like = np.asarray(log_like)
        return np.array(
            [special.logsumexp(log_like) - np.log(log_like.size), special.softmax(log_like).ravel() @ log_like.ravel()]
        )

    prior = {name: dist.Uniform(-4.0, 4.0) for name in grid}
    truths = moments(first(grid) + second(grid)) - moments(first(grid)) - moments(second(grid))
    return jaxev.Model(prior, {"first": first, "second": second}), truths


def with_nuisances():
    """Each dataset also counts three rates of its own. They cancel in log R and log S, but their noise does not."""
    model, truths = on_a_grid(
        lambda p: norm.logpdf(p["x"], 0.5, 0.3) + norm.logpdf(p["y"], 0, 0.4),
        lambda p: norm.logpdf(p["x"], -0.5, 0.3) + norm.logpdf(p["y"], p["x"] ** 2 / 4, 0.5),
    )
    counts = dict(zip(model.datasets, np.random.default_rng(0).poisson(12, (2, 3)), strict=True))
    datasets = {
        name: lambda p, name=name: model.likelihood[name](p) + dist.Poisson(p[name]).log_prob(counts[name]).sum()
        for name in counts
    }
    return jaxev.Model(model.prior | dict.fromkeys(counts, dist.LogNormal(2.5, 1.0).expand([3])), datasets), truths


RATIOS = {
    "nuisances": with_nuisances,
    "parabola_and_point": lambda: on_a_grid(
        lambda p: norm.logpdf(p["y"], p["x"] ** 2 - 1, 0.2) + norm.logpdf(p["x"]),
        lambda p: norm.logpdf(p["x"], 1, 0.3) + norm.logpdf(p["y"], 1.5, 0.3),
    ),
    "two_peaks_and_line": lambda: on_a_grid(
        lambda p: (
            jnp.logaddexp(norm.logpdf(p["x"], -2, 0.1), norm.logpdf(p["x"], 1, 0.4)) + norm.logpdf(p["y"], 0, 0.3)
        ),
        lambda p: -abs(p["x"] + p["y"] + 1) / 0.3,
    ),
}


def pulls(name, seeds):
    """For each figure of a problem, (estimate - truth) / error in each seed; NaN for an unreliable run."""
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", jaxev.JaxevWarning)
    options = [{"seed": seed, "target_error": TARGETS[seed % 2]} for seed in seeds]
    if name not in RATIOS:
        problem = (EVIDENCES | LARGE)[name]()
        runs = (jaxev.evidence(problem.model, **chosen) for chosen in options)
        return {
            f"log Z, {name}": np.array([(z.log_z - problem.truth) / z.error if z.reliable else np.nan for z in runs])
        }
    model, truths = RATIOS[name]()
    runs = (jaxev.consistency(model, **chosen) for chosen in options)
    found = np.array(
        [([r.log_r, r.log_s] - truths) / [r.error, r.log_s_error] if r.reliable else [np.nan] * 2 for r in runs]
    )
    return {f"log R, {name}": found[:, 0], f"log S, {name}": found[:, 1]}


def keep_to_own_cores(started, processes):
    """Otherwise XLA's threads wait on each other."""
    with started.get_lock():
        index, started.value = started.value, started.value + 1
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[index::processes] or cores)


def draw(results, path):
    figure = Figure(figsize=(10, 6), layout="constrained")
    panels, x = figure.subplots(-(-len(results) // 4), 4, sharex=True, sharey=True).ravel(), np.linspace(-4.5, 4.5, 200)
    for panel, (label, values) in zip(panels, results.items(), strict=False):
        panel.hist(values, np.arange(-4.5, 5, 0.5), density=True, color="#8ab4d8")
        panel.plot(x, stats.norm.pdf(x), "k", linewidth=1)
        panel.set_title(f"{label}\nmean {np.nanmean(values):+.2f}, spread {np.nanstd(values, ddof=1):.2f}", fontsize=9)
    for panel in panels[len(results) :]:
        panel.remove()
    figure.supxlabel("(estimate − truth) / reported error, beside the unit normal")
    figure.savefig(path, dpi=90)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Problems; by default all but the large ones.")] = None,
    seeds: int = 100,
    first_seed: int = 0,
    processes: int = 2,
    plot: Path | None = None,
):
    results, passed = {}, True
    print("| Figure | Mean | Spread | Worst | Unreliable |\n|---|--:|--:|--:|--:|")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(processes, context, keep_to_own_cores, (context.Value("i", 0), processes)) as pool:
        for found in pool.map(
            partial(pulls, seeds=range(first_seed, first_seed + seeds)), names or [*RATIOS, *EVIDENCES]
        ):
            for label, values in found.items():
                mean, spread, worst = np.nanmean(values), np.nanstd(values, ddof=1), np.nanmax(abs(values))
                passed &= abs(mean) <= 0.3 and 0.7 <= spread <= 1.25 and worst <= 4.5 and not np.isnan(values).any()
                print(f"| {label} | {mean:+.2f} | {spread:.2f} | {worst:.1f} | {np.isnan(values).sum()} |", flush=True)
            results |= found
    if plot:
        draw(results, plot)
    raise typer.Exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)

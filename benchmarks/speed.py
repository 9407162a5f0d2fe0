"""Race jaxev against BlackJAX's tempered SMC to an RMS error of 0.02 in log Z, on problems with known answers.

python benchmarks/speed.py gauss10 banana8 --seeds 10 --json speed.json
"""

import argparse
import json
import os
import platform
import re
import statistics
import time
import warnings
from importlib.metadata import version
from pathlib import Path

import jax
import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

import jaxev
from jaxev.benchmark.logit import LogitBox
from jaxev.benchmark.problems import SPEED_PROBLEMS
from jaxev.benchmark.smc import tempered_smc

TARGET = 0.02

JAXEV_COLUMNS = {
    "bias": "{bias:+.3f}",
    "RMS\nerror": "{rms_error:.3f}",
    "reported\nerror": "{reported_error:.3f}",
    "worst /\nreported": "{worst_in_reported_errors:.1f}",
    "un-\nreliable": "{unreliable}/{seeds}",
    "first\ns": "{first_seconds:.1f}",
    "warm\ns": "{warm_seconds:.2f}",
    "evaluations": "{evaluations:,.0f}",
    f"s to\n{TARGET}": "{seconds_to_target:.2f}",
}
PEER_COLUMNS = {
    "SMC\nparticles": "{particles:,}",
    "SMC\nbias": "{bias:+.2f}",
    "SMC\nscatter": "{scatter:.2f}",
    "SMC\nwarm s": "{warm_seconds:.2f}",
    f"SMC s\nto {TARGET}": "{seconds_to_target:,.1f}",
}


def work_to_target(errors):
    """The multiple k ≥ 1 of the work that meets the target, if k divides both the bias and the variance."""
    bias, variance = np.mean(errors), np.var(errors)
    return max(1.0, (variance + np.hypot(variance, 2 * TARGET * bias)) / (2 * TARGET**2))


def measure(run, seeds, truth):
    """Each seed's result, and a summary of them. The first seed compiles from scratch; the others run warm."""
    jax.clear_caches()
    results, seconds = [], []
    for seed in range(seeds):
        start = time.perf_counter()
        results.append(run(seed))
        seconds.append(time.perf_counter() - start)
    errors = np.array([result.log_z - truth for result in results])
    warm_seconds = statistics.median(seconds[1:])
    return results, {
        "seeds": seeds,
        "errors": errors.tolist(),
        "bias": errors.mean(),
        "scatter": errors.std(ddof=1),
        "rms_error": np.sqrt(np.mean(errors**2)),
        "first_seconds": seconds[0],
        "warm_seconds": warm_seconds,
        "seconds_to_target": warm_seconds * work_to_target(errors) if np.isfinite(errors).all() else np.inf,
        "evaluations": statistics.median(int(result.evaluations) for result in results),
    }


def measure_jaxev(problem, seeds):
    with warnings.catch_warnings(action="ignore", category=jaxev.JaxevWarning):  # the table counts them
        results, summary = measure(
            lambda seed: jaxev.evidence(problem.model, seed=seed, target_error=TARGET), seeds, problem.truth
        )
    reported = np.array([result.error for result in results])
    return summary | {
        "reported_errors": reported.tolist(),
        "reported_error": reported.mean(),
        "worst_in_reported_errors": np.max(np.abs(summary["errors"]) / reported),
        "unreliable": sum(not result.reliable for result in results),
    }


def measure_peer(problem, seeds, particles):
    flat = LogitBox(problem.model)
    seeds = seeds or (20 if flat.dimension <= 10 else 8 if flat.dimension <= 50 else 3)
    _, summary = measure(lambda seed: tempered_smc(flat, seed, particles), seeds, problem.truth)
    return summary | {"particles": particles}


def race(problem, options):
    row = {"truth": problem.truth, "jaxev": measure_jaxev(problem, options.seeds)}
    if options.no_peer:
        return row
    efforts = [measure_peer(problem, options.peer_seeds, particles) for particles in options.particles]
    best = min(efforts, key=lambda effort: effort["seconds_to_target"])
    return row | {"smc": best, "ratio": best["seconds_to_target"] / row["jaxev"]["seconds_to_target"]}


def describe_machine():
    cpu_info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    return {
        "device": jax.devices()[0].device_kind,
        "processor": name[1] if name else platform.processor() or platform.machine(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "python": platform.python_version(),
        **{package: version(package) for package in ("jaxev", "jax", "blackjax", "numpyro")},
    }


def tabulate(rows, with_peer):
    headers = [*JAXEV_COLUMNS, *PEER_COLUMNS, "SMC /\njaxev"] if with_peer else JAXEV_COLUMNS
    table = Table("problem", *(Column(header, justify="right") for header in headers), box=box.SIMPLE, padding=0)
    for name, row in rows.items():
        cells = [cell.format(**row["jaxev"]) for cell in JAXEV_COLUMNS.values()]
        if with_peer:
            cells += [*(cell.format(**row["smc"]) for cell in PEER_COLUMNS.values()), f"{row['ratio']:,.1f}"]
        table.add_row(name, *cells)
    return table


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("problems", nargs="*", help=f"any of {', '.join(SPEED_PROBLEMS)} (default: all)")
    parser.add_argument("--seeds", type=int, default=10, help="jaxev's runs of each problem (default: 10)")
    parser.add_argument("--peer-seeds", type=int, help="SMC's runs (default: 20 to 10 dimensions, 8 to 50, then 3)")
    parser.add_argument(
        "--particles", type=int, nargs="+", default=[2000], help="SMC's; of several, the best counts (default: 2000)"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave out SMC")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here, after each problem")
    options = parser.parse_args()
    if unknown := [name for name in options.problems if name not in SPEED_PROBLEMS]:
        parser.error(f"there is no problem {unknown[0]!r}; choose from {', '.join(SPEED_PROBLEMS)}")
    if any(seeds is not None and seeds < 2 for seeds in (options.seeds, options.peer_seeds)):
        parser.error("a scatter and a warm time need at least 2 seeds")
    return options


def main():
    options = parse_options()
    jax.config.update("jax_enable_x64", True)
    console, log = Console(width=160, highlight=False), Console(stderr=True, highlight=False)
    rows = {}
    report = {"machine": describe_machine(), "target_error": TARGET, "problems": rows}
    console.print(", ".join(f"{key} {value}" for key, value in report["machine"].items()))
    for name in options.problems or SPEED_PROBLEMS:
        log.print(f"Running {name}")
        rows[name] = race(SPEED_PROBLEMS[name](), options)
        if not options.no_peer:
            report["geometric_mean_ratio"] = np.exp(np.mean(np.log([row["ratio"] for row in rows.values()])))
        if options.json:
            options.json.write_text(json.dumps(report, indent=2))
    console.print(tabulate(rows, with_peer=not options.no_peer))
    console.print(f"The time to {TARGET} assumes that k times the work divides both the bias and the variance by k.")
    if not options.no_peer:
        console.print(f"Geometric mean of SMC / jaxev: {report['geometric_mean_ratio']:,.1f}")


if __name__ == "__main__":
    main()

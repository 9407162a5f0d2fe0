"""The long statistical runs: `pytest -m slow`."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpyro.distributions as dist
import pytest

import jaxev
from jaxev._benchmark.awkward import HARDER_PROBLEMS
from jaxev._benchmark.problems import SPEED_PROBLEMS

pytestmark = pytest.mark.slow

SEEDS = dict.fromkeys(HARDER_PROBLEMS, 2) | dict.fromkeys(SPEED_PROBLEMS, 10) | {"gauss200": 1, "loggamma30": 3}
CALIBRATED = "banana8", "mixture10", "loggamma10", "funnel10"  # with 100 seeds each, by benchmarks/calibration.py


@pytest.mark.parametrize("name", [name for name in SEEDS if name not in CALIBRATED])
def test_every_seed_is_right_by_default(name):
    problem = (SPEED_PROBLEMS | HARDER_PROBLEMS)[name]()
    for seed in range(SEEDS[name]):
        z = jaxev.evidence(problem.model, seed)
        assert abs(z.log_z - problem.truth) <= 4 * z.error <= 4 * 0.05


def test_exchangeable_lines_have_the_evidence_of_ordered_ones():
    """The spectrum has three lines, so the fourth wanders, and chains get stuck where it hides under another."""
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "spectral_lines.py"))
    likelihood = example["model"](example["simulate"](example["CENTRES"], example["HEIGHTS"]), 4).likelihood
    prior = {"centres": dist.Uniform(0, 10).expand([4]), "heights": dist.Uniform(0, 3).expand([4])}
    free, ordered = (
        jaxev.evidence(jaxev.Model(prior, likelihood, constraint))
        for constraint in (None, lambda p: (p["centres"][1:] > p["centres"][:-1]).all())
    )
    assert free.log_z == pytest.approx(ordered.log_z, abs=4 * math.hypot(free.error, ordered.error))


def test_two_planets_under_the_broad_prior_hold_both_labellings_of_the_narrow_one(published):
    narrow, broad = (jaxev.evidence(published[f"eprv3-2-{name}"].build()) for name in ("narrow", "broad"))
    share = 2 * math.log(44.6684 / 39.8107) * math.log(12.8825 / 11.4815) / math.log(10_000 / 1.25) ** 2
    assert broad.log_z == pytest.approx(narrow.log_z + math.log(share), abs=4 * math.hypot(narrow.error, broad.error))


PRELUDE = """
import re, pathlib, numpy as np, numpyro.distributions as dist, jaxev
from jax.scipy.stats import norm
from jaxev._benchmark.awkward import isotropic
def check(model, truth, **options):
    z = jaxev.evidence(model, **options)
    assert z.reliable and abs(z.log_z - truth) < 4.5 * z.error, (z, truth)
    # Unlike getrusage, this does not inherit the peak of the process that started this one.
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
    assert peak < 4e6
    return peak
def measuring(y):
    truth = -y.size / 2 * np.log(2 * np.pi) - np.log1p(y.size) / 2 - (np.sum(y**2) - y.sum() ** 2 / (1 + y.size)) / 2
    return jaxev.Model({"x": dist.Normal()}, lambda p: norm.logpdf(y, p["x"]).sum()), truth
"""
# Large blocks then go back to the system when they are freed, so that the peak is that of live arrays.
EXACT_MALLOC = {"MALLOC_MMAP_THRESHOLD_": "1048576"}
MEMORY = {
    "dimension": "p = isotropic(1000, 0.5)\n"
    "assert check(p.model, p.truth) > 0.85 * check(p.model, p.truth, target_error=0.004)",
    "runs": "peaks = [check(*measuring(y)) for y in np.linspace(-3, 3, 200)]; assert peaks[-1] < 1.05 * peaks[10]",
    # A whole ordinary run takes minutes, and its widest batches come in its first steps.
    "data": "model, truth = measuring(np.random.default_rng(0).normal(0.3, 1, 10**6))\n"
    "assert jaxev.evidence(model, max_evaluations=5000).evaluations >= 5000; check(model, truth, expensive=True)",
}


@pytest.mark.skipif(sys.platform != "linux", reason="peak memory is read from /proc")
@pytest.mark.parametrize("name", MEMORY)
def test_memory_stays_under_4_gb(name):
    # Only comparisons of peaks need it, and it makes every call on a million rows fault its pages in afresh.
    environment = os.environ | ({} if name == "data" else EXACT_MALLOC)
    subprocess.run([sys.executable, "-c", PRELUDE + MEMORY[name]], check=True, env=environment)


@pytest.fixture(scope="module")
def published():
    if "JAXEV_DATA" not in os.environ:
        pytest.skip("JAXEV_DATA does not name a folder with the published data")
    return runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "published.py"))["PUBLISHED"]


def test_compare_gives_the_radiata_pine_bayes_factor(published):
    c = jaxev.compare({name: published[name].build() for name in ("radiata1", "radiata2")})
    assert c.log_bayes_factor("radiata2", "radiata1") == pytest.approx(
        math.log(4553.65), abs=4 * c.error("radiata2", "radiata1")
    )


@pytest.mark.parametrize("name", ["pima1-broad", "ionosphere", "galaxy3-shared", "eprv3-1-broad"])
def test_published_evidences_are_reproduced(published, name):
    z, entry = jaxev.evidence(published[name].build()), published[name]
    # Neal's values come without an error bar; independent quadrature differs from them by 0.011.
    assert z.log_z == pytest.approx(entry.log_z, abs=4 * z.error + (entry.uncertainty or 0.011))

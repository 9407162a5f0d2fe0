"""The verdict, on tables simulated from closed forms."""

import dataclasses
import math
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from pytest import approx  # noqa: PT013
from scipy import stats

from jaxev._results.consistency import Roles
from jaxev._results.shifts import Draws, shared_directions, widest_shift
from jaxev._results.verdict import corrected_sigma, missing_sigmas, verdict

BENCHMARK = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "verdict.py")))
NOISELESS = 1e12  # samples
NO_SIGMA = {"sigma": math.nan, "sigma_error": math.nan}


def table(values, samples=NOISELESS, subsets=None):
    """Measurements of one parameter with unit errors, under a wide prior."""
    simulate = BENCHMARK.simulator(len(values), 1000.0, samples, subsets)
    return simulate(np.random.default_rng(0), np.array(values, float)[:, None])


def changed(r, row=0, **figures):
    ratios = list(r.ratios)
    tested = {name: value for name, value in figures.items() if hasattr(ratios[row].tested, name)}
    ratios[row] = dataclasses.replace(ratios[row], **figures, tested=dataclasses.replace(ratios[row].tested, **tested))
    return ratios, r.datasets


def allowing(trials, sigma):
    return approx(stats.norm.isf(trials * stats.norm.sf(sigma)), abs=1e-3)


@pytest.mark.parametrize(("count", "parameters", "tables"), [(2, 1, 1000), (5, 3, 200), (10, 1, 100)])
def test_false_alarms_do_not_grow_with_the_number_of_datasets(count, parameters, tables):
    sigmas = BENCHMARK.corrected_sigmas(np.random.default_rng(0), BENCHMARK.Scenario(parameters), count, tables)
    assert np.isfinite(sigmas).all()
    for threshold in (2, 3):
        fewest, most = stats.binom.interval(1 - 1e-4, tables, 2 * stats.norm.sf(threshold))
        assert (fewest if count == 2 else 0) <= np.sum(sigmas >= threshold) <= most  # one row needs no correction


@pytest.mark.parametrize(("sigma", "words"), [(1.9, "datasets agree."), (2.1, "mild tension."), (3.1, "do not agree.")])
def test_one_comparison_keeps_its_sigma(sigma, words):
    r = table([0, sigma * 2**0.5])
    assert r.corrected_sigma == approx(sigma, abs=1e-3)
    assert words in r.verdict
    assert "allowing" not in r.verdict


@pytest.mark.parametrize(("log_s", "words"), [(-5.8, "no verdict"), (-40, "do not agree")])
def test_a_d_far_below_what_many_widths_allow_raises_no_alarm_by_itself(log_s, words):
    rng = np.random.default_rng(0)
    whole, *parts = (
        Draws({"x": rng.normal(0, (1 + n) ** -0.5, (20_000, 80))}, {"x": rng.normal(size=(20_000, 80))})
        for n in (2, 1, 1)
    )
    most_d = shared_directions(whole, parts)
    assert most_d == approx(80 * (2 * (1 - 1 / 2**2) - (1 - 1 / 3**2)), rel=0.03)
    sigma = stats.norm.isf(stats.chi2.sf(2.2 - 2 * log_s, 2.2) / 2)
    assert sigma > 3
    said = verdict(*changed(table([0, 0]), log_s=log_s, d=2.2, sigma=sigma, most_d=most_d))
    assert words in said
    assert "do not quote its σ" in said


def test_the_worst_of_many_pairs_is_named_and_raises_no_alarm():
    r = table([-2.3, 2.3] + [0] * 28)
    assert r["d0", "d1"].sigma > 3
    assert r.verdict.startswith("The datasets agree.")
    assert re.search(r"d0 vs d1: [^:]* 3.3σ, or 0.0σ allowing for the 466 comparisons", r.verdict)


def test_one_outlier_among_thirty_is_found_against_the_rest():
    r = table([5] + [0] * 29)
    assert r.corrected_sigma == allowing(3 * 30, 5 * (29 / 30) ** 0.5)
    assert "do not agree. The worst is d0 vs the rest" in r.verdict
    assert "The worst pair is d0 vs" in r.verdict
    assert "No pair clashes" not in r.verdict


def test_a_scatter_that_no_pair_shows_is_found_in_the_whole_set():
    r = table([-1.6, 1.6] * 15)
    assert r.corrected_sigma == allowing(3, stats.norm.isf(stats.chi2.sf(30 * 1.6**2, 29) / 2))
    assert all(words in r.verdict for words in ("The worst is the whole set", "No pair clashes", "log R is positive"))
    assert len(r.verdict) < 500


def test_chosen_comparisons_share_the_false_alarms_by_the_same_rule():
    r = table([0, 0, 4, 4], subsets=[("d0", "d1"), (("d0", "d1"), ("d2", "d3")), (("d0", "d2"), ("d1", "d3"))])
    assert r.corrected_sigma == allowing(2 * 2, 4)
    assert "No pair clashes" not in r.verdict  # most were not tried


@pytest.mark.parametrize("figures", [{}, NO_SIGMA | {"d": 0.0, "log_s": 0.0}])
def test_a_very_low_r_needs_no_sigma(figures):
    ratios, datasets = changed(table([0, 1]), log_r=-9.0, error=0.5, **figures)
    assert corrected_sigma(ratios) == approx(stats.norm.isf(math.exp(-9 + 0.5**2 / 2) / 2))
    assert re.search("do not agree.* at least 3.8σ", verdict(ratios, datasets))


def test_a_slightly_low_r_is_mentioned():
    assert re.search("datasets agree.*favours separate", verdict(*changed(table([0, 1]), log_r=-1.5)))


def test_a_noisy_sigma_counts_for_less_and_shows_its_error():
    assert re.search("mild tension.* 3.1 ± 0.5σ", verdict(*changed(table([0, 1]), sigma=3.1, sigma_error=0.5)))


@pytest.mark.parametrize(
    ("values", "opening", "known"),
    [
        ([0, 0], "no verdict", "with no σ"),
        ([0, 2.5 * 2**0.5], "no verdict", "at least 1.9σ"),
        ([0, 3 * 2**0.5], "mild tension, or worse", "at least 2.3σ"),
        ([0, 5 * 2**0.5], "do not agree", "at least 4.3σ"),
        ([0, 0, 0], "no verdict", "d0 vs d1"),
    ],
)
def test_a_noisy_d_never_gives_agreement(values, opening, known):
    ratios, datasets = changed(table(values), d=1.0, d_error=1.2, **NO_SIGMA)
    text = " ".join([verdict(ratios, datasets), *missing_sigmas(ratios, datasets)])
    assert all(words in text for words in (opening, known, "smaller target_error"))
    assert not re.search("datasets agree|share no|do not test", text)
    assert math.isnan(corrected_sigma(ratios)) == (opening == "no verdict")


def test_a_longer_run_is_no_cure_for_the_noise_of_a_nuisance_prior():
    (r,), datasets = changed(table([0, 0]), d=1.0, d_error=1.2, **NO_SIGMA)
    text = verdict([dataclasses.replace(r, tested=dataclasses.replace(r.tested, nuisances=("u",)))], datasets)
    assert "integrate those parameters out" in text
    assert "target_error" not in text


@pytest.mark.parametrize(
    ("prior", "narrow"), [(stats.norm(), stats.norm(6, 0.1)), (stats.uniform(0, 1e4), stats.norm(1, 0.1))]
)
def test_a_posterior_far_from_the_prior_is_no_shift_from_a_dataset_that_says_nothing(prior, narrow):
    rng = np.random.default_rng(0)
    parts = [Draws({"x": each.rvs((4000, 2), rng)}, {"x": prior.rvs((2048, 2), rng)}) for each in (narrow, prior)]
    assert widest_shift(parts).sigma < 1


def test_the_cure_for_a_noisy_d_gives_a_sigma():
    noisy = table([0, 2.5 * 2**0.5], samples=25)
    target = float(re.search(r"such as (\S+)\.$", noisy.verdict)[1])
    cured = table([0, 2.5 * 2**0.5], samples=25 * (noisy.error / target) ** 2)
    assert cured.sigma == approx(2.5, abs=4 * cured.sigma_error)


@pytest.mark.parametrize(
    ("values", "d", "log_r", "words", "note"),
    [
        ([0, 0], 0.1, 0.0, "do not test each other", "share no"),
        ([0, 0], 0.0, 2.0, "no verdict", "not above zero"),
        ([0, 0], -1.0, 0.0, "no verdict", "not above zero"),
        ([0, 0, 0], 0.0, 0.0, "agree, as far as they test each other", "share no"),
    ],
)
def test_a_d_that_is_measured_and_not_above_zero_asks_for_no_longer_run(values, d, log_r, words, note):
    rows = changed(table(values), d=d, d_error=0.1, log_r=log_r, log_s=0.0, **NO_SIGMA)
    assert words in verdict(*rows)
    assert "target_error" not in verdict(*rows)
    assert note in next(missing_sigmas(*rows))


@pytest.mark.parametrize(
    "reasons",
    [
        lambda group: ("The run stopped.", "Raise max_seconds."),
        lambda group: ("The error is large.",) * (len(group) == 2) + ("Raise max_seconds.",),
        lambda group: (f"The posterior of {group[-1]} is singular.", "Raise max_seconds."),
    ],
)
def test_thirty_unreliable_datasets_give_each_reason_once(reasons):
    r = table([0] * 30)
    for group, z in r.evidences.items():
        z.warnings, z.reliable = reasons(group), False
    assert "no verdict" in r.verdict
    assert r.verdict.count("Raise max_seconds.") == 1
    assert len("".join(r.warnings)) < len(r.verdict) < 500
    assert math.isnan(r.corrected_sigma)


def test_the_notes_stay_short_for_thirty_datasets():
    r = table([0] * 30, samples=4)
    for z in r.evidences.values():
        z.diagnostics = SimpleNamespace(log_support=-1.0, log_support_error=0.0)
    own = {dataset: tuple(f"{dataset}_{i}" for i in range(20)) for dataset in r.datasets}
    text = " ".join(dataclasses.replace(r, parameters=Roles(("x",), own, ())).report().sentences)
    assert all(words in text for words in ("not to be trusted", "σ is undefined", "+29.0 for the whole set", "d0_0"))
    assert len(text) < 1500

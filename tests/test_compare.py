import dataclasses
import math

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from results import A, B, comparison, joint, measurements
from scipy import integrate, stats

import jaxev


def model(width, offset=0.0):
    return jaxev.Model({"x": dist.Normal(0.0, width)}, lambda p: norm.logpdf(3.0, p["x"], 1) + offset)


def log_z(width):
    return stats.norm.logpdf(3, 0, math.hypot(1, width))


def test_a_gaussian_search_that_falls_down_a_funnel_leaves_the_exact_result():
    y = np.array([1.2, 0.1, -0.9])

    def groups():
        numpyro.sample("mean", dist.Normal(0, numpyro.sample("spread", dist.HalfCauchy(1))).expand([3]))

    def given(spread):
        return stats.halfcauchy.pdf(spread) * stats.norm.pdf(y, 0, np.hypot(spread, 0.5)).prod()

    def likelihood(p):
        return norm.logpdf(y, p["mean"], 0.5).sum()

    c = jaxev.compare({"groups": jaxev.Model(groups, likelihood), "none": jaxev.Model({"mean": 0.0}, likelihood)})
    z = c.evidences["groups"]
    assert z.log_z == pytest.approx(np.log(integrate.quad(given, 0, np.inf)[0]), abs=4 * z.error)
    assert not c.gaussians["groups"].reliable


def test_bayes_factors_odds_and_probabilities_match_their_closed_forms():
    widths, priors = {"narrow": 0.1, "[b]wide": 3.0, "vast": 1e3}, {"narrow": 2, "[b]wide": 1, "vast": 1}
    c = jaxev.compare({name: model(width) for name, width in widths.items()}, priors)
    truth, error = log_z(3) - log_z(0.1), c.error("[b]wide", "narrow")
    assert 0 < error <= 0.05
    assert c.log_bayes_factor("[b]wide", "narrow") == pytest.approx(truth, abs=4 * error)
    assert c.log_odds("[b]wide", "narrow") == pytest.approx(truth - math.log(2), abs=4 * error)
    assert c.gaussian_log_bayes_factor("[b]wide", "narrow") == pytest.approx(truth)
    masses = {name: priors[name] * math.exp(log_z(width)) for name, width in widths.items()}
    for name, mass in masses.items():
        assert c.probabilities[name] == pytest.approx(mass / sum(masses.values()), abs=4 * c.probability_errors[name])
        assert c.gaussian_probabilities[name] == pytest.approx(mass / sum(masses.values()))
    assert "[b]wide is weakly preferred" in str(c)


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_two_copies_of_a_model_have_even_odds_at_any_offset(offset):
    c = jaxev.compare({"a": model(1.0, offset), "b": model(1.0, offset)})
    assert 0 < abs(c.log_odds("a", "b")) <= 4 * c.error("a", "b")
    assert c.probabilities["a"] == pytest.approx(0.5, abs=4 * c.probability_errors["a"])
    assert "no clear preference" in c.verdict


def test_finished_evidences_of_one_seed_or_two_have_honest_errors():
    first, again, other = (jaxev.evidence(model(1.0), seed) for seed in (0, 0, 1))
    c = jaxev.compare({"first": first, "again": again, "other": other})
    assert c.log_bayes_factor("first", "again") == c.error("first", "again") == 0
    assert abs(c.log_bayes_factor("first", "other")) <= 4 * c.error("first", "other")
    assert math.isnan(c.gaussian_log_bayes_factor("first", "other"))


def test_overwhelming_odds_do_not_overflow():
    c = jaxev.compare({"a": model(1.0, 1e4), "b": model(1.0, -1e4)})
    assert c.probabilities == {"a": 1, "b": 0}
    assert "e8685:1" in c.verdict


@pytest.mark.parametrize(
    ("names", "priors", "message"),
    [
        ("a", None, "at least two"),
        ("ab", {"a": 1}, "for each of 'a', 'b'"),
        ("ab", {"a": 1, "b": -1}, "'b' must be a positive"),
    ],
)
def test_bad_requests_are_refused(names, priors, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.compare({name: model(1.0) for name in names}, priors)


def named(*names):
    return jaxev.Model({"x": 0.0}, dict.fromkeys(names, lambda p: p["x"]))


def sites(*names, factor=False):
    def function():
        for name in names:
            numpyro.sample(name, dist.Normal(), obs=0.0)
        if factor:
            numpyro.factor("penalty", -1.0)

    return jaxev.Model.from_numpyro(function)


def finished(*names):
    return dataclasses.replace(joint(), datasets=names, settings=dict(joint().settings))


@pytest.fixture
def unsampled(monkeypatch):
    """The models that `compare` asked the engine for."""
    asked = []
    monkeypatch.setattr("jaxev._verbs.compare.joint_evidence", lambda traced, *_: (asked.append(traced), joint())[1])
    monkeypatch.setattr("jaxev._verbs.compare.approximate", lambda *_: measurements().laplace(A, B))
    return asked


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (measurements().evidence(A), measurements().evidence(A, B)),
        lambda: (measurements().evidence(A), measurements().evidence(B)),
        lambda: (finished("a", "b"), finished("a", "c")),
        lambda: (finished("a"), named("a", "b")),
        lambda: (named("a"), named("b", "c")),
        lambda: (named("likelihood"), named("likelihood", "b")),
        lambda: (sites("y"), sites("y", "z")),
        lambda: (sites("a", "b", factor=True), named("a")),
        lambda: (named("a", "b").group({"all": ["a", "b"]}), named("a", "b", "c")),
        lambda: (named("a", "b").group({"all": ["a", "b"]}), named("a").group({"all": ["a"]})),
        lambda: (joint(), dataclasses.replace(joint(), datasets=("y",))),
    ],
)
def test_other_data_are_refused_before_any_run_unless_the_user_vouches(pair, unsampled):
    for order in pair(), pair()[::-1]:
        models = dict(zip("pq", order, strict=True))
        with pytest.raises(jaxev.InputError, match=r"different data.*same_data=True"):
            jaxev.compare(models)
    assert unsampled == []
    assert jaxev.compare(models, same_data=True).reliable


@pytest.mark.parametrize(
    "pair",
    [
        lambda: (named("a", "b"), finished("b", "a")),
        lambda: (named("likelihood"), named("a", "b")),
        lambda: (finished("likelihood"), finished("a")),
        lambda: (sites("flux"), named("a", "b")),
        lambda: (finished("y"), named("a")),
        lambda: (sites("y", factor=True), sites("y")),
        lambda: (sites("y", factor=True), finished("a", "b")),
        lambda: (sites("a", factor=True), named("a", "b")),
        lambda: (named("a", "b", "c").group({"ab": ["a", "b"]}), named("a", "b", "c")),
        lambda: (named("a", "b", "c").group({"ab": ["a", "b"]}), named("ab", "c")),
        lambda: (named("a", "b").group({"a": ["a", "b"]}), named("a", "b")),
        lambda: (named("a", "b").group({"p": ["a", "b"]}), named("a", "b").group({"q": ["a", "b"]})),
        lambda: (finished("ab", "c"), finished("a", "b", "c")),
    ],
)
def test_other_names_for_what_may_be_the_same_data_are_accepted(pair, unsampled):
    for order in pair(), pair()[::-1]:
        assert jaxev.compare(dict(zip("pq", order, strict=True))).reliable


def test_the_notes_name_the_reference_and_any_difference_in_the_datasets():
    assert "relative to" in str(comparison())
    assert "names differ" not in str(comparison())
    assert "p has ab; q has a + b" in str(jaxev.compare({"p": finished("ab"), "q": finished("a", "b")}))

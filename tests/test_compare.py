import math

import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxev


def model(width, offset=0.0):
    return jaxev.Model({"x": dist.Normal(0.0, width)}, lambda p: norm.logpdf(3.0, p["x"], 1) + offset)


def log_z(width):
    return stats.norm.logpdf(3, 0, math.hypot(1, width))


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

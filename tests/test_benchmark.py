import json
import math
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats
from typer.testing import CliRunner

import jaxev
from jaxev._benchmark.counting import counted
from jaxev._benchmark.samplers import SAMPLERS
from jaxev._cli.commands import app
from jaxev._results.benchmark import Benchmark, Entry, Trial

DRAWS = 4000
TRUTH = 2 * stats.norm.logpdf(1, 0, math.hypot(1, 0.3))


def model(y=1.0, constraint=None):
    prior = {"x": dist.Normal(0.0, 1.0).expand([2])}
    return jaxev.Model(prior, lambda p: norm.logpdf(y, p["x"], 0.3).sum(), constraint)


def prior_draws(flat, seed, effort):
    print("chatter")
    draws = flat.sample_prior(jax.random.key(seed), round(DRAWS * effort))
    likelihoods = jnp.exp(jax.vmap(flat.log_likelihood)(draws))
    return jnp.log(likelihoods.mean()), likelihoods.std() / likelihoods.mean() / len(draws) ** 0.5


@pytest.mark.parametrize(
    "name",
    ["smc", "nested_slice", "dynesty", *(pytest.param(n, marks=pytest.mark.slow) for n in ("nautilus", "jaxns"))],
)
def test_a_rival_finds_a_known_evidence(name):
    answer = SAMPLERS[name].prepare(model(), 1.0, 0.02)(0)
    # SMC has no error bar. Each of its ten or so temperatures adds a variance of (1 / 0.75 - 1) / 2000.
    assert answer.log_z == pytest.approx(TRUTH, abs=4 * (0.04 if name == "smc" else answer.error))
    assert not answer.error > 0.3


@pytest.mark.parametrize(
    ("work", "expected"),
    [(lambda f: f, (7, 0)), (jax.grad, (7, 7)), (jax.value_and_grad, (7, 7)), (jax.hessian, (21, 21))],
)
def test_calls_and_gradients_are_counted_apart(work, expected):
    counting, calls, gradients = counted(model())
    found, plain = (jax.jit(jax.vmap(work(m.flat().log_likelihood)))(np.ones((7, 2)) / 2) for m in (counting, model()))
    jax.tree.map(np.testing.assert_allclose, found, plain)
    assert (calls.total, gradients.total) == expected


def test_the_count_agrees_with_the_engines_own():
    counting, calls, gradients = counted(model())
    z = jaxev.evidence(counting)
    assert calls.total == gradients.total == pytest.approx(z.evaluations, rel=0.02)


def test_a_users_sampler_is_measured_and_a_constraint_is_allowed_for(tmp_path):
    cut, path = model(constraint=lambda p: p["x"][0] > 0), tmp_path / "race.npz"
    truth = TRUTH + math.log(2 * stats.norm.cdf(1 / 0.3 / math.hypot(1, 0.3)))
    first = jaxev.benchmark(cut, [prior_draws], truth=truth, seeds=3, checkpoint=path)
    (row,) = first.rows
    assert (row.sampler, row.runs, row.calls, row.gradients) == ("prior_draws", 3, DRAWS, 0)
    assert abs(row.bias) < 4 * row.reported_error / 3**0.5
    assert [(trial.cold, math.isnan(trial.seconds)) for trial in first.entries[0].trials] == [(1, 0), (0, 0), (0, 1)]
    assert 1e7 < row.memory < 4e9

    longer = jaxev.benchmark(cut, [prior_draws], truth=truth, seeds=4, checkpoint=path)
    assert longer.to_dict()["rows"][0]["trials"][:3] == first.to_dict()["rows"][0]["trials"]
    assert longer.entries[0].trials[3].cold
    assert jaxev.load(path).to_dict() == longer.to_dict()
    before = path.read_bytes()
    with pytest.raises(jaxev.CheckpointError, match="other data"):
        jaxev.benchmark(model(2.0), [prior_draws], checkpoint=path)
    assert path.read_bytes() == before


def test_a_sampler_that_fails_is_a_row_and_is_tried_again_unless_it_overran(tmp_path):
    samplers = {"raises": lambda *_: 1 / 0, "hangs": lambda *_: time.sleep(600), "dies": lambda *_: os._exit(1)}
    b = jaxev.benchmark(model(), samplers, timeout=3, checkpoint=tmp_path / "race")
    failures = ["ZeroDivisionError: division by zero", "no answer in 3 s", "its process died"]
    assert [row.failure for row in b.rows] == failures
    assert all(failure in str(b) for failure in failures)
    assert not b.reliable
    assert b.plot().legends[0].get_texts()[0].get_text() == "raises (failed)"

    mended = dict.fromkeys(["raises", "hangs"], lambda *_: -9.0)
    rows = jaxev.benchmark(model(), mended, timeout=3, checkpoint=tmp_path / "race").rows
    assert "must return log Z and its error" in rows[0].failure
    assert rows[1].failure == failures[1]


def test_the_command_races_a_files_model_and_its_own_sampler(tmp_path):
    (tmp_path / "neighbour.py").write_text("def guess(flat, seed, effort): return -3 + seed / 100, 0.01")
    (tmp_path / "mine.py").write_text(
        "import jaxev, neighbour, numpyro.distributions as dist\nsamplers = {'guess': neighbour.guess}\n"
        "model = jaxev.Model({'x': dist.Normal()}, lambda p: -p['x'] ** 2 / 2)"
    )
    options = ["--sampler", "jaxev", "--sampler", "guess", "--seeds", "2", "--no-count", "--json"]
    result = CliRunner().invoke(app, ["benchmark", str(tmp_path / "mine.py"), *options])
    figures = json.loads(result.stdout)
    ours = figures["rows"][0]
    assert ours["log_z"] == pytest.approx(-math.log(2) / 2, abs=4 * ours["reported_error"])
    assert (ours["bias"], figures["disagreements"]) == (None, [["mine", "jaxev", "guess"]])


def typed_in(values, truth):
    trials = tuple(Trial(seed, z, 0.05, seconds=2.0 if seed else 9.0, cold=not seed) for seed, z in enumerate(values))
    return Benchmark((Entry("p", "$<s>", 1.0, trials),), {"p": truth}, {}, 0.02, {})


@pytest.mark.parametrize(("errors", "work"), [([-0.01, 0.01], 1), ([-0.1, 0.1], 25), ([0.1, 0.1], 5)])
def test_extra_work_divides_bias_and_variance(errors, work):
    (row,) = typed_in(errors, 0.0).rows
    assert (row.seconds_to_target, row.first_seconds_to_target) == pytest.approx((2 * work, 7 + 2 * work))
    assert row.honesty == pytest.approx(abs(errors[0]) / 0.05)


def test_without_a_truth_there_is_scatter_and_no_bias():
    b = typed_in([1.0, 1.2], math.nan)
    assert b.rows[0].scatter == pytest.approx(0.02**0.5)
    assert {"bias", "RMS"}.isdisjoint(b.report().columns)
    assert b.plot().legends[0].get_texts()[0].get_text() == r"\$<s>"
    assert r"p & \$$<$s$>$ & $2$" in b.to_latex()
    assert r"${\sim}100$" in b.to_latex()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"problems": "gaus10"}, "no built-in problem 'gaus10'.*gauss10"),
        ({"samplers": ["emcee"]}, "no sampler 'emcee'.*dynesty"),
        ({"samplers": [lambda *_: 0, lambda *_: 1]}, "name of its own"),
        ({"samplers": {"mine": {"kernal": "nuts"}}}, "no option 'kernal'"),
        ({"seeds": 1}, "at least 3"),
        ({"efforts": [0]}, "effort must be a positive number"),
        ({"truth": 1.0}, "truth must be"),
        ({"problems": [3]}, "Expected a jaxev.Model"),
    ],
)
def test_bad_input_is_refused_before_any_run(arguments, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.benchmark(**arguments)

"""The choice of kernel, the shortcut for expensive likelihoods, and options of the wrong type."""

import blackjax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jaxev
from jaxev._benchmark import awkward, problems
from jaxev._benchmark.counting import counted
from jaxev._tempering.options import Options
from jaxev._verbs.options import RunOptions


def barker(key, state, log_density, step_size, effort):
    kernel = blackjax.barker_proposal(log_density, step_size)
    state, info = kernel.step(key, kernel.init(state.position))
    return state.position, info.acceptance_rate, 2


def is_right(z, problem):
    return z.reliable and abs(z.log_z - problem.truth) < 4 * z.error


@pytest.mark.parametrize("kernel", ["nuts", "mala", "slice", jaxev.Kernel(barker, 0.6)], ids=lambda k: str(k)[:6])
def test_each_kernel_gives_the_evidence(kernel):
    problem = awkward.AWKWARD_PROBLEMS["flat_top"]()
    assert is_right(jaxev.evidence(problem.model, kernel=kernel), problem)


def test_a_single_peak_takes_few_calls_and_fewer_gradients(tmp_path):
    problem = problems.gauss(6)
    model, calls, gradients = counted(problem.model)
    z = jaxev.evidence(model, expensive=True)
    assert is_right(z, problem)
    assert gradients.total < calls.total / 2 < 10_000
    assert "only 8 starts" in str(z)
    assert "only 8 starts" in str(jaxev.compare({"a": z, "b": z}))


def test_the_shortcut_gives_way_to_a_full_run_where_there_are_two_modes(tmp_path):
    problem, path = awkward.round_peaks([0.5, 0.5], [[-1, 0], [1, 0]], [0.1, 0.2]), tmp_path / "run"
    z = jaxev.evidence(problem.model, expensive=True, checkpoint=path)
    assert is_right(z, problem)
    assert (z.notes, z.diagnostics.components) == ((), 2)
    assert jaxev.evidence(problem.model, expensive=True, checkpoint=path).log_z == z.log_z
    with pytest.raises(jaxev.CheckpointError, match="expensive = True"):
        jaxev.evidence(problem.model, checkpoint=path)


def test_the_shortcut_needs_no_gradient():
    model = jaxev.Model({"x": dist.Normal()}, jaxev.numpy_likelihood(lambda p: -((p["x"] - 1) ** 2) / 2))
    z = jaxev.evidence(model, expensive=True)
    assert z.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5) - stats.norm.logpdf(0), abs=4 * z.error)
    assert z.evaluations < 15_000
    with pytest.raises(jaxev.InputError, match="no usable gradient"):
        jaxev.evidence(model, kernel="nuts")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": "gibbs"}, "one of hmc, nuts"),
        ({"expensive": True, "reference": "prior"}, "its own ladder"),
        ({"devices": 2}, r"jax.devices\(\)"),
        ({"progress": True}, "progress must be a function"),
        ({"progress": lambda done: None}, "progress must be a function"),
        ({"checkpoint": True}, "checkpoint must be a path"),
        ({"checkpoint": ""}, "checkpoint must be a path"),
        ({"expensive": "no"}, "True or False"),
        ({"seed": True}, "whole number"),
        ({"max_seconds": True}, "positive number"),
        ({"max_evaluations": 10**400}, "positive number"),
        ({"target_error": "0.1"}, "positive number"),
        ({"betas": "abc"}, "rise from 0 to 1"),
        ({"betas": [0, [0.5], 1]}, "rise from 0 to 1"),
        ({"betas": {0, 0.5, 1}}, "rise from 0 to 1"),
        ({"reference": np.ones(2)}, "'fitted' or 'prior'"),
        ({"precision": np.float32}, "'float64' or 'float32'"),
        ({"kernel": np.ones(2)}, "one of hmc"),
        ({"kernel": jaxev.Kernel("hmc")}, "needs the functions"),
        ({"kernel": jaxev.Kernel(barker, 60)}, "between 0 and 1"),
    ],
)
def test_a_bad_option_names_the_cure(options, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.evidence(jaxev.Model({"x": dist.Normal()}, lambda p: jnp.sin(p["x"])), **options)


@pytest.mark.parametrize(
    ("verb", "options", "message"),
    [
        ("laplace", {"seed": "1"}, "whole number"),
        ("laplace", {"seed": 1.5}, "whole number"),
        ("compare", {"same_data": "no"}, "True or False"),
        ("benchmark", {"count": "no"}, "True or False"),
        ("benchmark", {"progress": True}, "progress must be a function"),
        ("benchmark", {"checkpoint": True}, "must be a path"),
        ("benchmark", {"timeout": True}, "positive number"),
        ("benchmark", {"efforts": None}, "positive number"),
        ("benchmark", {"efforts": [[1]]}, "positive number"),
        ("benchmark", {"samplers": None}, "A sampler must be"),
        ("benchmark", {"samplers": {"mine": ["smc"]}}, "A sampler must be"),
        ("benchmark", {"samplers": {1: "smc"}}, "must be strings"),
        ("benchmark", {"truth": [1, [2]]}, "truth must be"),
    ],
)
def test_the_other_verbs_check_their_options_too(verb, options, message):
    model = jaxev.Model({"x": 0.0}, lambda p: p["x"])
    with pytest.raises(jaxev.InputError, match=message):
        getattr(jaxev, verb)({"a": model, "b": model} if verb == "compare" else model, **options)


def test_type_checkers_know_every_option():
    assert ["seed", "target_error", *RunOptions.__annotations__] == list(Options.__annotations__)

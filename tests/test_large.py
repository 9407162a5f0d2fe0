"""The verbs on models of many parameters, which the device-resident sampler runs. They share one dimension's code."""

import os

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from results import rewrite
from scipy import stats
from test_checkpoint import stopping_after

import jaxev
from jaxev._verbs import runners

pytestmark = pytest.mark.slow

D = runners.LARGE + 1
FIRST, SECOND = np.random.default_rng(0).normal(0, 0.5, (2, D))


def model(wall=-np.inf):
    def measuring(y):
        return lambda p: norm.logpdf(y, p["x"], 0.7).sum() + 0 * jax.numpy.sqrt(p["x"][0] - max(wall, -1e3))

    return jaxev.Model({"x": dist.Normal().expand([D])}, {"a": measuring(FIRST), "b": measuring(SECOND)})


def log_z(*data):
    return stats.multivariate_normal(cov=1 + 0.49 * np.eye(len(data))).logpdf(np.transpose(data)).sum()


def test_consistency_is_right_and_resumes_to_the_unbroken_result(tmp_path):
    r = jaxev.consistency(model())
    assert r.log_r == pytest.approx(log_z(FIRST, SECOND) - log_z(FIRST) - log_z(SECOND), abs=4 * r.error)
    steps = []
    jaxev.consistency(model(), progress=lambda *_: steps.append(1))
    for stop in 3, len(steps) // 2:
        with pytest.raises(KeyboardInterrupt):
            jaxev.consistency(model(), checkpoint=tmp_path / "run", progress=stopping_after(stop, KeyboardInterrupt))
    assert jaxev.consistency(model(), checkpoint=tmp_path / "run").to_dict() == r.to_dict()
    r.save(tmp_path / "result")
    assert str(jaxev.load(tmp_path / "result")) == str(r)


def test_a_spent_run_extends_to_a_larger_budget_and_a_finished_one_to_a_tighter_target(tmp_path):
    for budget in {"max_seconds": 1e-3}, {"max_evaluations": 5000}:
        with pytest.warns(jaxev.JaxevWarning, match="budget ran out"):
            stopped = jaxev.evidence(model(), checkpoint=tmp_path / "run", **budget)
        stopped.save(tmp_path / "result")
        assert np.isnan(jaxev.load(tmp_path / "result").log_z)
    first = jaxev.evidence(model(), checkpoint=tmp_path / "run")
    assert first.evaluations < 150_000
    assert f"basin is {first.diagnostics.least_basin:.1%} of the prior" in str(first)
    tighter = jaxev.evidence(model(), target_error=first.error / 2, checkpoint=tmp_path / "run")
    assert tighter.log_z == pytest.approx(log_z(FIRST, SECOND), abs=4 * tighter.error)
    assert tighter.error <= first.error / 2

    rewrite(tmp_path / "run", lambda _, arrays: arrays.pop("0.ladder.betas"))
    with pytest.raises(jaxev.CheckpointError, match="damaged"):
        jaxev.evidence(model(), checkpoint=tmp_path / "run")


def test_a_checkpoint_goes_on_with_the_sampler_that_began_it(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(runners, "LARGE", D)
        first = jaxev.evidence(model(), checkpoint=tmp_path / "run")
    assert jaxev.evidence(model(), checkpoint=tmp_path / "run").log_z == first.log_z


def test_mass_down_a_neck_ends_the_run_unreliable_and_a_looser_target_cures_it(tmp_path):
    def with_a_neck(_, arrays):
        arrays["0.fitting.unseen"][0], arrays["0.fitting.steered"][...], arrays["0.round.number"][...] = 0.1, True, 9

    jaxev.evidence(model(), checkpoint=tmp_path / "run")
    rewrite(tmp_path / "run", with_a_neck)
    with pytest.warns(jaxev.JaxevWarning, match="narrow neck.*Loosen target_error"):
        jaxev.evidence(model(), target_error=0.06, checkpoint=tmp_path / "run")
    cured = jaxev.evidence(model(), target_error=0.2, checkpoint=tmp_path / "run")
    assert 0.1 <= cured.error < 0.11


def test_what_other_cores_compile_ahead_is_not_compiled_again(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)
    compilations = []

    def note(event, _, fun_name="", **__):
        if event.endswith("backend_compile_duration") and "_sweeps" in fun_name:
            compilations.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        z = jaxev.evidence(jaxev.Model({"x": dist.Normal().expand([D])}, lambda p: -(p["x"] @ p["x"]) / 2))
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
    assert z.log_z == pytest.approx(-D * np.log(2) / 2, abs=4 * z.error)
    assert len(compilations) == 1


def test_a_nan_is_refused():
    with pytest.raises(jaxev.InputError, match="is nan at x = "):
        jaxev.evidence(model(wall=-1.5))

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from results import fill_the_disk, joint, rewrite
from scipy import stats

import jaxev
from jaxev._benchmark import race
from jaxev._results.benchmark import Trial
from jaxev._storage import checkpoint

FIXTURES = Path(__file__).with_name("fixtures")


def model(y=1.0, width=1.0):
    return jaxev.Model({"x": dist.Normal(0.0, width)}, lambda p: norm.logpdf(y, p["x"], 1))


def pair():
    return jaxev.Model(
        {"x": dist.Uniform(-5, 5)}, {"a": lambda p: norm.logpdf(p["x"]), "b": lambda p: norm.logpdf(p["x"], 1)}
    )


class Killed(BaseException):
    """Unlike Ctrl-C, this gives the run no chance to save."""


def stopping_after(steps, exception):
    count = iter(range(steps))

    def progress(*_):
        if next(count, None) is None:
            raise exception

    return progress


@pytest.mark.parametrize("exception", [Killed, KeyboardInterrupt])
@pytest.mark.parametrize("steps", [0, 2, 6, 10, 13])
def test_a_stopped_run_resumes_to_the_result_of_an_unbroken_one(tmp_path, monkeypatch, steps, exception):
    if exception is Killed:
        monkeypatch.setattr(checkpoint.Checkpoint, "_due", property(lambda _: 0, lambda *_: None), raising=False)
    with pytest.raises(exception):
        jaxev.evidence(model(), checkpoint=tmp_path / "run", progress=stopping_after(steps, exception))
    done = []
    resumed = jaxev.evidence(model(), checkpoint=tmp_path / "run", progress=lambda *_: done.append(1))
    unbroken = jaxev.evidence(model(), progress=lambda *_: done.append(-1))
    assert (resumed.log_z, resumed.error, resumed.evaluations) == (unbroken.log_z, unbroken.error, unbroken.evaluations)
    np.testing.assert_array_equal(resumed.samples["x"], unbroken.samples["x"])
    assert -sum(done) == steps + 1
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_consistency_resumes_in_the_middle_of_its_evidences(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        jaxev.consistency(pair(), checkpoint=tmp_path / "run", progress=stopping_after(40, KeyboardInterrupt))
    resumed, unbroken = jaxev.consistency(pair(), checkpoint=tmp_path / "run"), jaxev.consistency(pair())
    assert resumed.to_dict() == unbroken.to_dict()


def test_a_finished_run_extends_to_a_tighter_target_and_a_spent_one_to_a_larger_budget(tmp_path):
    with pytest.warns(jaxev.JaxevWarning):
        jaxev.evidence(model(), checkpoint=tmp_path / "run", max_evaluations=60_000)
    first = jaxev.evidence(model(), checkpoint=tmp_path / "run")
    assert first.log_z == jaxev.evidence(model()).log_z
    tighter = jaxev.evidence(model(), target_error=first.error / 4, checkpoint=tmp_path / "run")
    assert tighter.error <= first.error / 4
    assert tighter.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5), abs=4 * tighter.error)
    np.testing.assert_array_equal(tighter.diagnostics.history[:2], first.diagnostics.history[:2])


@pytest.mark.parametrize("version", range(1, checkpoint.archive.FORMAT + 1))
def test_a_checkpoint_of_each_format_still_extends(tmp_path, version):
    path = shutil.copy(FIXTURES / f"checkpoint{version}.npz", tmp_path)
    z = jaxev.evidence(model(), target_error=0.001, checkpoint=path)
    assert z.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5), abs=4 * z.error)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"model": model(3.0)}, "other data"),
        ({"model": model(1 + 1e-12)}, "other data"),
        ({"model": model(width=2.0)}, "prior or a likelihood has changed"),
        ({"model": pair()}, "datasets = "),
        ({"model": model(), "seed": 1}, "seed = 0"),
    ],
)
def test_a_checkpoint_of_something_else_is_refused_and_left(tmp_path, changed, message):
    path = tmp_path / "run"
    jaxev.evidence(model(), checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(jaxev.CheckpointError, match=message):
        jaxev.evidence(**changed, checkpoint=path)
    assert path.read_bytes() == before


def test_other_data_are_noticed_after_an_upgrade_too(tmp_path, monkeypatch):
    jaxev.evidence(model(), checkpoint=tmp_path / "run")
    monkeypatch.setattr(checkpoint.archive, "versions", lambda: {"jax": "newer"})
    with pytest.raises(jaxev.CheckpointError, match="other data"):
        jaxev.evidence(model(1.001), checkpoint=tmp_path / "run")
    assert jaxev.evidence(model(), checkpoint=tmp_path / "run").reliable


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b[: len(b) // 2],
        lambda b: b[:20_000] + bytes([b[20_000] ^ 1]) + b[20_001:],
        lambda b: b"notes",
        lambda b: b"",
    ],
)
def test_a_damaged_checkpoint_is_refused_and_left(tmp_path, damage):
    path = tmp_path / "run"
    jaxev.evidence(model(), checkpoint=path)
    path.write_bytes(damaged := damage(path.read_bytes()))
    with pytest.raises(jaxev.CheckpointError, match="damaged"):
        jaxev.evidence(model(), checkpoint=path)
    assert path.read_bytes() == damaged


def test_a_path_that_cannot_be_written_is_refused_at_the_start(tmp_path):
    with pytest.raises(jaxev.InputError, match="Cannot write"):
        jaxev.evidence(model(), checkpoint=tmp_path / "missing" / "run", progress=stopping_after(0, Killed))


@pytest.mark.parametrize(
    "change",
    [
        lambda header, _: header.pop("kind"),
        lambda header, _: header.update(content=[]),
        lambda header, _: header["content"].pop("seed"),
        lambda header, _: header["content"].pop("digest"),
        lambda header, _: header["content"].update(subsets=3),
        lambda header, _: header["content"].update(subsets=[["other"]]),
        lambda _, arrays: arrays.pop("0.chains.age"),
        lambda _, arrays: arrays.pop("0.sort_key"),
        lambda _, arrays: arrays.pop("0.probes.x"),
        lambda _, arrays: arrays.update({"0.ladder.betas": np.ones(())}),
        lambda _, arrays: arrays.update({"0.probes.values": np.ones(3)}),
        lambda _, arrays: arrays.update({"0.stage": np.array("done")}),
    ],
)
def test_a_checkpoint_with_a_part_missing_or_misshapen_is_refused(tmp_path, monkeypatch, change):
    monkeypatch.setattr(checkpoint.archive, "versions", dict)
    rewrite(path := shutil.copy(FIXTURES / "checkpoint2.npz", tmp_path), change)
    with pytest.raises(jaxev.CheckpointError, match="damaged"):
        jaxev.evidence(model(), checkpoint=path)


def at_step(number, event):
    steps = itertools.count()
    return lambda *_: event() if next(steps) == number else None


@pytest.mark.parametrize("mishap", ["full disk", "folder gone"])
def test_a_failed_write_is_one_warning_and_the_run_returns(tmp_path, monkeypatch, mishap):
    event = {"full disk": lambda: fill_the_disk(monkeypatch), "folder gone": lambda: shutil.rmtree(tmp_path)}[mishap]
    monkeypatch.setattr(checkpoint.Checkpoint, "_due", property(lambda _: 0, lambda *_: None), raising=False)
    with pytest.warns(jaxev.JaxevWarning, match="Not saved. Cannot write") as caught:
        z = jaxev.evidence(model(), checkpoint=tmp_path / "run", progress=at_step(2, event))
    assert (z.log_z, len(caught)) == (jaxev.evidence(model()).log_z, 1)


@pytest.mark.parametrize(
    "other_job",
    [
        lambda path: path.write_text("notes"),
        lambda path: shutil.copy(FIXTURES / "checkpoint2.npz", path),
        lambda path: (path.unlink(), joint().save(path)),
    ],
)
def test_a_path_that_changes_hands_is_left(tmp_path, other_job):
    path, theirs = tmp_path / "run", []
    progress = at_step(2, lambda: (other_job(path), theirs.append(path.read_bytes())))
    with pytest.warns(jaxev.JaxevWarning, match="Something else wrote"):
        assert jaxev.evidence(model(), checkpoint=path, progress=progress).reliable
    assert [path.read_bytes()] == theirs


@pytest.mark.parametrize("event", [os.utime, os.remove])
def test_a_checkpoint_that_is_touched_or_deleted_is_still_ours(tmp_path, event):
    path, steps = tmp_path / "run", []
    jaxev.evidence(model(), checkpoint=path, progress=at_step(2, lambda: event(path)))
    assert jaxev.evidence(model(), checkpoint=path, progress=lambda *_: steps.append(1)).reliable
    assert steps == []


def test_a_benchmark_leaves_a_checkpoint_that_changes_hands(tmp_path, monkeypatch):
    monkeypatch.setattr(race, "worker", lambda *_: contextlib.nullcontext(lambda seed, _: Trial(seed, 0.0)))
    path = tmp_path / "race"
    with pytest.warns(jaxev.JaxevWarning, match="Something else wrote"):
        b = jaxev.benchmark(model(), "smc", checkpoint=path, progress=at_step(1, lambda: joint().save(path)))
    assert (b.rows[0].runs, jaxev.load(path).log_z) == (5, joint().log_z)

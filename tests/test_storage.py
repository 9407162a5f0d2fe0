import dataclasses
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from pytest import approx  # noqa: PT013
from results import EVERY_KIND, A, B, X, hierarchy, joint, measurements, unreliable
from scipy import stats
from typer.testing import CliRunner

import jaxev
from jaxev.cli import app
from jaxev.report import archive

FIXTURES = Path(__file__).with_name("fixtures")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def reloaded(result, folder):
    result.save(folder / "result.npz")
    return jaxev.load(folder / "result.npz")


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_result_comes_back_as_it_went(kind, tmp_path):
    result = EVERY_KIND[kind]()
    loaded = reloaded(result, tmp_path)
    assert type(loaded) is type(result)
    assert (str(loaded), loaded.to_dict()) == (str(result), result.to_dict())
    np.testing.assert_equal(dataclasses.asdict(loaded), dataclasses.asdict(result))
    assert os.listdir(tmp_path) == ["result.npz"]


def test_any_name_and_any_number_survive(tmp_path):
    names = ["a/b", "../c", "", "jaxev.json", "record", "file", "Ωₘ\n\0", "\ud800"]
    z = dataclasses.replace(joint(), samples=dict.fromkeys(names, joint().samples[X]), effective_samples=np.inf)
    loaded = reloaded(z, tmp_path)
    assert (list(loaded.samples), loaded.effective_samples) == (names, np.inf)
    json.loads(zipfile.ZipFile(tmp_path / "result.npz").read("jaxev.json"), parse_constant=pytest.fail)


def test_the_file_holds_seed_settings_and_versions(tmp_path):
    loaded = reloaded(measurements(), tmp_path)
    for settings in loaded.evidence(A).settings, loaded.laplace(A).settings:
        assert (settings["seed"], settings["versions"]["numpy"]) == (3, np.__version__)
    assert loaded.evidence(A).settings["target_error"] == 0.05


def test_a_loaded_result_reweights_as_before(tmp_path):
    prior = {"parent": dist.Normal(1, 1)}
    assert reloaded(hierarchy(), tmp_path).reweight(prior) == hierarchy().reweight(prior)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
def test_every_format_still_opens(version):
    z, r, c, g = (jaxev.load(FIXTURES / f"format{version}" / f"{kind}.npz") for kind in EVERY_KIND)
    log_z, (a, b) = stats.multivariate_normal.logpdf([0, 1], cov=9 + np.eye(2)), stats.norm.logpdf([0, 1], 0, 10**0.5)
    assert z.log_z == approx(log_z, abs=4 * z.error)
    assert r["a", "b/c"].log_r == approx(log_z - a - b, abs=4 * r.error)
    assert c.log_bayes_factor("a", "b/c") == approx(a - b, abs=4 * c.error("a", "b/c"))
    assert g.log_z == approx(log_z)
    assert z.samples["x"].mean() == approx(9 / 19, abs=4 * (9 / 19 / 64) ** 0.5)
    assert all(str(result) and result.to_dict() for result in (z, r, c, g))


def test_a_stored_benchmark_opens():
    rows = jaxev.load(FIXTURES / "format2/benchmark.npz").rows
    assert [(row.sampler, row.runs) for row in rows] == [("jaxev", 3), ("smc", 3)]
    assert rows[0].log_z == approx(235.856, abs=4 * rows[0].reported_error)


def checkpoint(path):
    archive.write(path, "checkpoint", {}, {})


def truncated(path):
    path.write_bytes((FIXTURES / "format1/evidence.npz").read_bytes()[:-300])


def corrupted(path):
    content = bytearray((FIXTURES / "format1/evidence.npz").read_bytes())
    content[400] ^= 1
    path.write_bytes(content)


def newer(path):
    with zipfile.ZipFile(path, "w") as container:
        container.writestr("jaxev.json", json.dumps({"format": archive.FORMAT + 1, "kind": "result"}))


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_text("my thesis"), "not a jaxev file"),
        (lambda path: np.savez(path, x=np.ones(3)), "not a jaxev file"),
        (truncated, "damaged"),
        (corrupted, "damaged"),
        (checkpoint, "is a checkpoint"),
        (newer, "Upgrade jaxev"),
    ],
)
def test_other_files_are_neither_read_nor_replaced(write, reason, tmp_path):
    write(path := tmp_path / "file.npz")
    before = path.read_bytes()
    with pytest.raises(jaxev.InputError, match=reason):
        jaxev.load(path)
    with pytest.raises(jaxev.InputError, match="left as it is"):
        joint().save(path)
    assert path.read_bytes() == before


def test_a_file_can_name_only_jaxevs_records(tmp_path):
    archive.write(tmp_path / "odd.npz", "result", {"record": "Path", "fields": {}}, {})
    with pytest.raises(jaxev.InputError, match="damaged"):
        jaxev.load(tmp_path / "odd.npz")


def test_a_failed_write_keeps_the_earlier_result(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    joint().save(path := tmp_path / "result.npz")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(jaxev.InputError, match="No space"):
        measurements().save(path)
    assert (jaxev.load(path).log_z, os.listdir(tmp_path)) == (joint().log_z, ["result.npz"])


@pytest.mark.parametrize(
    "command", [["demo"], ["evidence", "m.py"], ["consistency", "m.py"], ["compare", "m.py", "n.py"]]
)
@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--output", "missing/z.npz"], "Cannot write"),
        (["--output", "."], "left as it is"),
        (["--output", "run.npz"], "left as it is"),
        (["--plot", "thesis.pdf"], "left as it is"),
        (["--plot", "figure.txt"], "endings"),
        (["--plot", "same.pdf", "--output", "same.pdf"], "named twice"),
    ],
)
def test_a_bad_destination_is_refused_before_the_run(command, options, reason, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jaxev.cosmology, "hubble_tension", pytest.fail)
    checkpoint("run.npz")
    Path("thesis.pdf").write_text("%PDF")
    outcome = run(*command, *options)
    assert (outcome.exit_code, reason in outcome.output) == (2, True)
    assert sorted(os.listdir()) == ["run.npz", "thesis.pdf"]


def test_the_output_cannot_be_the_checkpoint(tmp_path):
    assert "named twice" in run("evidence", "m.py", "--output", tmp_path / "z", "--checkpoint", tmp_path / "z").output


def test_the_command_line_saves_compares_and_shows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("flat.py").write_text("import jaxev\nmodel = jaxev.Model({'x': 1.0}, lambda p: -2.0 * p['x'])")
    first = run("evidence", "flat.py", "--output", "flat.npz")
    assert (first.exit_code, jaxev.load("flat.npz").log_z) == (0, -2)
    assert run("show", "flat.npz").stdout == first.stdout

    measurements().evidence(B).save("b.npz")
    for _ in range(2):  # the second run replaces the first one's files
        assert run("compare", "flat.py", "b.npz", "--output", "c.npz", "--plot", "c.pdf").exit_code == 0
    shown = json.loads(run("show", "c.npz", "--json").stdout)
    assert shown["models"]["b"]["log_z"] == measurements().evidence(B).log_z
    assert run("show", "c.npz", "--latex").stdout.strip() == jaxev.load("c.npz").to_latex()
    assert "holds a Comparison" in run("compare", "b.npz", "c.npz").output


def test_an_unreliable_result_stays_unreliable(tmp_path):
    unreliable().save(tmp_path / "z.npz")
    outcome = run("show", tmp_path / "z.npz")
    assert (outcome.exit_code, "NOT RELIABLE" in outcome.stdout) == (3, True)


def test_libraries_load_only_when_used():
    script = f"""
import sys, jaxev.cli
assert not {{"jax", "matplotlib"}} & set(sys.modules)
z = jaxev.load({str(FIXTURES / "format1/consistency.npz")!r})
assert not {{"matplotlib", "getdist", "arviz", "anesthetic"}} & set(sys.modules)
z.plot()
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

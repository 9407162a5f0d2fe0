import dataclasses
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
import pytest
from pytest import approx  # noqa: PT013
from results import (
    EVERY_KIND,
    A,
    B,
    X,
    fill_the_disk,
    hierarchy,
    joint,
    measurements,
    rewrite,
    unreliable,
    without_estimate,
)
from scipy import stats
from typer.testing import CliRunner

import jaxev
from jaxev._cli.commands import app
from jaxev._storage import archive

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


def claiming(shape):
    def write(path):
        shutil.copy(FIXTURES / "format2/evidence.npz", path)
        member = io.BytesIO()
        np.lib.format.write_array_header_1_0(member, {"descr": "<f8", "fortran_order": False, "shape": shape})
        with zipfile.ZipFile(path, "a") as container:
            container.writestr("vast.npy", member.getvalue())

    return write


def altered(change, kind="evidence"):
    return lambda path: rewrite(shutil.copy(FIXTURES / f"format2/{kind}.npz", path), change)


def with_fields(kind="evidence", **fields):
    return altered(lambda header, _: header["content"]["fields"].update(fields), kind)


@pytest.mark.parametrize(
    ("write", "reason"),
    [
        (lambda path: path.write_text("my thesis"), "not a jaxev file"),
        (lambda path: np.savez(path, x=np.ones(3)), "not a jaxev file"),
        (truncated, "damaged"),
        (corrupted, "damaged"),
        (checkpoint, "is a checkpoint"),
        (newer, "Upgrade jaxev"),
        (claiming((10**13,)), "damaged"),
        (claiming((10**30,)), "damaged"),
        (altered(lambda header, _: header.pop("versions")), "damaged"),
        (altered(lambda header, _: header.update(content={"items": []})), "damaged"),
        (altered(lambda header, _: header["content"]["fields"].pop("warnings")), "damaged"),
        (altered(lambda _, arrays: arrays.pop("array0")), "damaged"),
        (altered(lambda _, arrays: arrays.update(array0=np.ones(3))), "wrong shape"),
        (altered(lambda _, arrays: arrays.update(array3=np.ones(3))), "wrong shape"),
        (altered(lambda _, arrays: arrays.update(array0=arrays["array0"].astype(str))), "wrong type"),
        (with_fields(warnings=None), "wrong type"),
        (with_fields("laplace", names=["x", "y"]), "wrong shape"),
        (with_fields("consistency", evidences={"items": []}), "damaged"),
        (with_fields("comparison", prior_probabilities={"items": []}), "damaged"),
        (with_fields("benchmark", entries=[3]), "wrong type"),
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


@pytest.mark.parametrize("path", [3, None, True, b"z.npz", "", "z\0.npz", io.BytesIO()])
def test_what_is_not_a_path_is_refused(path):
    for verb in jaxev.load, joint().save:
        with pytest.raises(jaxev.InputError, match="must be a path"):
            verb(path)


def test_saving_keeps_the_mode_and_follows_a_link(tmp_path):
    (tmp_path / "store").mkdir()
    (link := tmp_path / "link.npz").symlink_to("store/z.npz")
    unreliable().save(link)
    link.chmod(0o640)
    joint().save(link)
    assert (link.is_symlink(), link.stat().st_mode & 0o777) == (True, 0o640)
    assert jaxev.load(tmp_path / "store/z.npz").reliable
    (loop := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(jaxev.InputError, match="Cannot write"):
        joint().save(loop)


def spoiled(kind, z):
    """A result of this kind that rests on this evidence."""
    if kind == "evidence":
        return z
    if kind == "benchmark":
        return dataclasses.replace(jaxev.load(FIXTURES / "format2/benchmark.npz"), entries=())
    result = EVERY_KIND[kind]()
    if kind == "laplace":
        return dataclasses.replace(result, log_z=z.log_z, reliable=False, warnings=z.warnings)
    return dataclasses.replace(result, evidences=result.evidences | {next(iter(result.evidences)): z})


@pytest.mark.parametrize("kind", [*EVERY_KIND, "benchmark"])
@pytest.mark.parametrize(
    ("old", "new"), [(joint, without_estimate), (joint, unreliable), (unreliable, without_estimate)]
)
def test_a_result_never_gives_way_to_a_poorer_one(kind, old, new, tmp_path):
    old().save(path := tmp_path / "z.npz")
    before, poorer = path.read_bytes(), spoiled(kind, new())
    with pytest.raises(jaxev.InputError, match=r"does not replace.*delete it"):
        poorer.save(path)
    assert path.read_bytes() == before
    path.unlink()
    for result in poorer, poorer, old():
        result.save(path)
    assert jaxev.load(path).to_dict() == old().to_dict()


def test_a_failed_write_keeps_the_earlier_result(tmp_path, monkeypatch):
    joint().save(path := tmp_path / "result.npz")
    fill_the_disk(monkeypatch)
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
import sys, jaxev._cli.commands
assert not {{"jax", "matplotlib"}} & set(sys.modules)
z = jaxev.load({str(FIXTURES / "format1/consistency.npz")!r})
assert not {{"matplotlib", "getdist", "arviz", "anesthetic"}} & set(sys.modules)
z.plot()
assert "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)

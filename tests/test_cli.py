import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from results import A, B, fill_the_disk, joint, measurements, unreliable, without_estimate
from scipy import stats
from typer.testing import CliRunner

from jaxev._cli.commands import app

MODEL = """
import numpyro.distributions as dist
from jax.scipy.stats import norm
import jaxev
print("chatter")
datasets = dict.fromkeys(["[red]a", "b"], lambda p: norm.logpdf(p["x"], 1))
model = jaxev.Model({{"x": dist.Normal(0.0, {width})}}, datasets)
"""


@pytest.fixture
def file(tmp_path):
    def write(text=MODEL.format(width=1.0), name="model.py"):  # noqa: B008
        (tmp_path / name).write_text(text)
        return str(tmp_path / name)

    return write


def run(*arguments):
    return CliRunner().invoke(app, arguments)


def log_z(count, width=1.0):
    return stats.multivariate_normal.logpdf([1] * count, cov=width**2 + np.eye(count))


def test_help_does_not_import_jax():
    command = [sys.executable, "-X", "importtime", "-m", "jaxev", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "consistency" in result.stdout
    assert not [line for line in result.stderr.splitlines() if line.endswith(" jax")]


def test_json_is_all_that_reaches_stdout(file):
    result = run("evidence", file(), "--json", "--seed", "3", "--target-error", "0.002")
    figures = json.loads(result.stdout)
    assert (result.exit_code, result.stderr, figures["settings"]["seed"]) == (0, "chatter\n", 3)
    assert abs(figures["log_z"] - log_z(2)) < 4 * figures["error"] <= 0.008


def test_consistency_prints_a_table_in_which_names_stay_text(file):
    result = run("consistency", file())
    assert result.exit_code == 0
    assert "[red]a vs b" in result.stdout
    assert "The datasets agree" in result.stdout


def test_compare_names_models_after_their_files(file):
    result = run("compare", file(), file(MODEL.format(width=10.0), "wide.py"), "--json")
    wide = json.loads(result.stdout)["models"]["wide"]
    assert abs(wide["log_bayes_factor"] - (log_z(2, 10) - log_z(2))) < 4 * wide["log_bayes_factor_error"]


def test_an_unreliable_result_exits_with_3(file):
    result = run("consistency", file(), "--max-evaluations", "1000", "--json")
    assert result.exit_code == 3
    assert json.loads(result.stdout)["log_r"] is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1", "must define `model`"),
        ("x = (", "SyntaxError"),
        ("\nimport missing_module", "line 2: ModuleNotFoundError"),
        ("import jaxev\nmodel = jaxev.Model({'x': 1.0}, lambda p: p['y'])", "reads 'y'"),
        ("import jaxev\nmodel = jaxev.Model(lambda: 1 / 0, lambda p: 0.0)", "ZeroDivisionError"),
        (
            "import jaxev, numpyro\nprior = {'x': numpyro.distributions.Normal()}\n"
            "model = jaxev.Model(prior, jaxev.numpy_likelihood(lambda p: p['y']))",
            "reads 'y'",
        ),
    ],
)
def test_bad_input_exits_with_2_and_one_message(file, text, message):
    result = run("evidence", file(text))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


def test_a_missing_file_exits_with_2():
    assert run("evidence", "missing.py").exit_code == 2


def test_compare_refuses_other_data_unless_the_user_vouches(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    measurements().evidence(A).save("a.npz")
    measurements().evidence(A, B).save("both.npz")
    refused = run("compare", "a.npz", "both.npz")
    assert (refused.exit_code, refused.stdout, "--same-data" in refused.stderr) == (2, "", True)
    assert run("compare", "a.npz", "both.npz", "--same-data").exit_code == 0


@pytest.fixture
def finishing(file, tmp_path, monkeypatch):
    """Runs a command that saves and draws this result, after whatever happens `meanwhile`."""
    monkeypatch.chdir(tmp_path)

    def command(result, meanwhile=lambda: None):
        monkeypatch.setattr("jaxev.evidence", lambda *_, **__: (meanwhile(), result)[1])
        return run("evidence", file(), "--output", "z.npz", "--plot", "z.svg")

    return command


def saved():
    return [Path(name).read_bytes() for name in ("z.npz", "z.svg")]


def test_a_poorer_result_is_printed_and_replaces_neither_file(finishing):
    assert finishing(unreliable()).exit_code == 3
    for poorer in without_estimate(), unreliable():
        before, outcome = saved(), finishing(poorer)
        assert (outcome.exit_code, outcome.stdout.strip(), saved()) == (3, str(poorer), before)
        assert outcome.stderr.count("does not replace") == 2
        assert finishing(joint()).exit_code == 0


def test_files_that_another_job_wrote_during_the_run_are_left(finishing):
    theirs = []

    def other_job():
        measurements().save("z.npz")
        Path("z.svg").write_text("jaxev --plot")
        theirs.extend(saved())

    outcome = finishing(joint(), other_job)
    assert (outcome.exit_code, outcome.stdout.strip(), saved()) == (4, str(joint()), theirs)
    assert outcome.stderr.count("during this run") == 2


def test_a_full_disk_does_not_cost_the_printed_result(finishing, monkeypatch):
    outcome = finishing(joint(), lambda: fill_the_disk(monkeypatch))
    assert (outcome.exit_code, outcome.stdout.strip(), outcome.stderr.count("No space")) == (4, str(joint()), 2)


def test_ctrl_c_saves_and_the_same_command_resumes(file, tmp_path):
    path = tmp_path / "run"
    arguments = ["evidence", file(), "--checkpoint", str(path), "--json"]
    with subprocess.Popen(
        [sys.executable, "-m", "jaxev", *arguments, "--target-error", "1e-6"], stderr=subprocess.PIPE, text=True
    ) as process:
        while not path.exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        try:
            assert "resume" in process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 130
    assert json.loads(run(*arguments).stdout) == json.loads(run(*arguments[:2], "--json").stdout)


def test_a_second_command_reuses_the_compiled_code(file, tmp_path):
    environment = os.environ | {
        "XDG_CACHE_HOME": str(tmp_path),
        "JAX_ENABLE_COMPILATION_CACHE": "1",
        "JAX_LOG_COMPILES": "1",
    }
    environment.pop("JAX_COMPILATION_CACHE_DIR", None)
    command = [sys.executable, "-m", "jaxev", "evidence", file(), "--json"]
    first, second = (subprocess.run(command, env=environment, capture_output=True, text=True, check=True) for _ in "12")
    assert first.stdout == second.stdout
    assert "cache hit for 'jit__sweeps'" in second.stderr

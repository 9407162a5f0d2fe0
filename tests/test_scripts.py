"""Model files that share the names of their modules. Each model's log Z is a number that it imports."""

import json
import os
import py_compile
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jaxev._cli.commands import app
from jaxev._cli.script import Script

MODEL = """
import importlib, os, sys
import jaxev
{start}
def likelihood(p):
    {body}
model = jaxev.Model({{"x": 0.0}}, likelihood)
"""


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def model(start="import theory", body="return theory.VALUE"):
    return MODEL.format(start=start, body=body)


def figures(*arguments):
    outcome = CliRunner().invoke(app, [*arguments, "--json"])
    assert outcome.exit_code == 0, outcome.stderr
    return json.loads(outcome.stdout)


def log_zs(first="a/model.py", second="b/model.py"):
    return [z["log_z"] for z in figures("compare", first, second)["models"].values()]


HERE = "os.path.dirname(__file__)"
LAYOUTS = {
    "module": (model(), {"theory.py": "VALUE = #"}),
    "package": (model(), {"theory/__init__.py": "from .core import VALUE", "theory/core.py": "VALUE = #"}),
    "namespace": (model("import parts.theory as theory"), {"parts/theory.py": "VALUE = #"}),
    "lazy": (model("", "import theory; return theory.VALUE"), {"theory.py": "VALUE = #"}),
    "lazy, by name": (model("import parts", "return importlib.import_module('parts.t').V"), {"parts/t.py": "V = #"}),
    "own folder": (model(f"sys.path.append({HERE}); import theory"), {"theory.py": "VALUE = #"}),
    "other folder": (model(f"sys.path.append({HERE} + '/../lib#'); import theory"), {"../lib#/theory.py": "VALUE = #"}),
    "working directory": (model(f"os.chdir({HERE})", "return float(open('value').read())"), {"value": "#"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_file_gets_its_own_neighbours(layout):
    script, neighbours = LAYOUTS[layout]
    for folder, value in [("a", "1.0"), ("b", "2.0")]:
        files = {"model.py": script} | neighbours
        write({f"{folder}/{name}".replace("#", value): text.replace("#", value) for name, text in files.items()})
    before = sys.path[:], os.getcwd()
    assert log_zs() == [1, 2]
    assert (sys.path, os.getcwd()) == before
    assert not any(isinstance(finder, Script) for finder in sys.meta_path)


def test_a_change_to_a_shared_module_stays_with_the_file_that_made_it():
    write({"theory.py": "VALUE = 1.0", "a.py": model(), "b.py": model("import theory; theory.VALUE = 2.0")})
    assert (log_zs("a.py", "b.py"), log_zs("b.py", "a.py")) == ([1, 2], [2, 1])


def test_stale_bytecode_is_not_used():
    write({"a/theory.py": "VALUE = 1.0", "a/model.py": model()})
    py_compile.compile("a/theory.py", invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    before = os.stat("a/theory.py")
    write({"a/theory.py": "VALUE = 2.0"})
    os.utime("a/theory.py", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert figures("evidence", "a/model.py")["log_z"] == 2


def test_an_installed_library_stays_loaded_and_does_not_hide_a_neighbour(monkeypatch, request):
    installed = "a/.venv/lib/site-packages"
    write({f"{installed}/theory.py": "VALUE = 1.0", "b/theory.py": "VALUE = 2.0"})
    write({"a/model.py": model(body="import theory; return theory.VALUE"), "b/model.py": model()})
    monkeypatch.syspath_prepend(os.path.abspath(installed))
    request.addfinalizer(lambda: sys.modules.pop("theory", None))
    assert log_zs() == [1, 2]
    assert sys.modules["theory"].VALUE == 1


def test_a_benchmarks_worker_sees_the_modules_as_the_file_left_them():
    script = model("import theory; theory.VALUE = 2.0; samplers = {'mine': theory.sampler}")
    write({"a/model.py": script, "a/theory.py": "VALUE = 1.0\ndef sampler(*_): return VALUE, 0.1"})
    (row,) = figures("benchmark", "a/model.py", "--sampler", "mine", "--seeds", "2", "--no-count")["rows"]
    assert (row["log_z"], row["failure"]) == (2, "")

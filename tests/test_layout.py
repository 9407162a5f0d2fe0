"""Imports point one way: down this list, and never round in a circle. Late imports and those for typing count."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import jaxev

# Names on one line do not import each other.
LAYERS = [
    ["__main__"],
    ["_cli"],
    ["__init__"],
    ["cosmology", "_benchmark"],
    ["_verbs"],
    ["_results"],
    ["_display", "_storage"],
    ["_tempering", "_laplace"],
    ["_engine"],
    ["_reference", "_modes"],
    ["_model"],
    ["_arrays", "_checks", "_extras", "_first_order", "_statistics"],
    ["_budget", "errors"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}

ROOT = Path(jaxev.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.rglob("*.py"), ROOT / "__init__.pyi"]  # the stub lists what the package imports lazily
}


def imported(path):
    package = path.relative_to(ROOT.parent).parent.parts
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join(filter(None, [*base, node.module]))
            for alias in node.names:
                yield f"{module}.{alias.name}" if f"{module}.{alias.name}" in FILES else module


GRAPH = {module: set(imported(path)) & FILES.keys() for module, path in FILES.items()}


def place(module):
    return f"{module}.__init__".split(".")[1]


def test_imports_point_down():
    assert set(map(place, GRAPH)) == DEPTH.keys()
    edges = {(place(user), place(used)) for user in GRAPH for used in GRAPH[user]}
    assert {("_tempering", "_model"), ("__init__", "_verbs"), ("_cli", "__init__")} <= edges
    assert [(user, used) for user, used in edges if user != used and DEPTH[user] >= DEPTH[used]] == []


def test_no_imports_go_round_in_a_circle():
    graphlib.TopologicalSorter(GRAPH).prepare()  # whose error names the circle


def test_every_public_name_loads_and_no_module_hides_one():
    modules = {name for name in jaxev.__all__ if isinstance(getattr(jaxev, name), ModuleType)}
    assert modules == {name for name in DEPTH if not name.startswith("_")} == {"cosmology", "errors"}
    assert all(callable(getattr(jaxev, name)) for name in set(jaxev.__all__) - modules)


def test_help_does_not_import_jax():
    shown = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxev", "--help"], capture_output=True, text=True, check=True
    )
    modules = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "typer" in modules
    assert "jax" not in modules

"""Imports point one way: down this list."""

import ast
from pathlib import Path

import jaxev

LAYERS = [
    ["__main__"],
    ["cli"],
    ["terminal"],
    ["benchmark", "cosmology"],
    ["gradients"],
    ["differentiable"],
    ["slopes"],
    ["consistency", "comparison"],
    ["evidences", "approximation"],
    ["campaign", "harvest"],
    ["checkpoint"],
    ["report"],
    ["tempering"],
    ["gaussian"],
    ["model"],
    ["arrays", "first_order"],
    ["budget"],
    ["errors", "__init__"],
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_point_down():
    root = Path(jaxev.__file__).parent
    edges = {
        (path.relative_to(root).parts[0].removesuffix(".py"), name.split(".")[1])
        for path in root.rglob("*.py")
        for name in imported(path)
        if name.startswith("jaxev.")
    }
    assert ("tempering", "model") in edges
    assert [(user, used) for user, used in edges if user != used and DEPTH[user] >= DEPTH[used]] == []


def test_every_public_name_loads_and_a_module_does_not_hide_its_verb():
    from jaxev._verbs.consistency import consistency

    assert jaxev.consistency is consistency
    assert all(callable(getattr(jaxev, name)) for name in jaxev.__all__)

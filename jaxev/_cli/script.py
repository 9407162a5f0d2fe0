"""A Python file that defines a model, with modules of its own as if it had the process to itself."""

import contextlib
import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any, NoReturn

from jaxev._benchmark.portable import PortableFinder
from jaxev._model.model import Model
from jaxev.errors import InputError


class Script(PortableFinder):
    """Create every script before running any, and use its model only within `active`: a likelihood may import."""

    def __init__(self, file: Path) -> None:
        if not file.is_file():
            raise InputError(f"There is no file {file}. Give the path of a Python file that defines `model`.")
        if file.suffix in (".npz", ".csv", ".json", ".ipynb"):
            cure = "`jaxev show` prints a saved result." if file.suffix == ".npz" else "Read it from a .py file."
            raise InputError(f"{file} is not a Python script that defines `model`. {cure}")
        self.file, self._folder = file, file.resolve().parent
        self._start = self._directory = os.getcwd()
        self._path = [str(self._folder), *sys.path]
        self._common = set(map(_package, sys.modules))
        installed = (Path(entry) for entry in sys.path if Path(entry).name in ("site-packages", "dist-packages"))
        self._libraries = {Path(os.__file__).parent, *installed}
        self._modules: dict[str, Any] = {}

    def run(self) -> dict[str, Any]:
        """The names that the file defines, `model` among them."""
        file = os.path.join(self._start, self.file)
        try:
            with self.active():
                names = runpy.run_path(file, run_name="jaxev_model")
        except (Exception, SystemExit) as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            raise InputError(f"{self.file}{f', line {lines[-1]}' if lines else ''}: {kind}{error}") from error
        if not isinstance(names.get("model"), Model):
            raise InputError(
                f"{self.file} must define `model` at its top level: model = jaxev.Model(prior, likelihood)."
            )
        return names

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Put the script's search path, modules and working directory in place, and take them away again."""
        outer_path, outer_directory = sys.path[:], os.getcwd()
        added = [entry for entry in self._path if entry not in outer_path or entry == str(self._folder)]
        os.chdir(self._directory)
        importlib.invalidate_caches()
        # A library that another script imported must not stand in for a neighbour of the same name.
        hidden = _unload({name for name in self._newcomers() if _provides(added, name)})
        sys.path[:] = self._path
        sys.modules.update(self._modules)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)
            self._path, self._directory = sys.path[:], os.getcwd()
            added += [entry for entry in self._path if entry not in outer_path]
            self._modules = _unload({name for name in self._newcomers() if self._owns(name, added)})
            sys.modules.update(hidden)
            sys.path[:] = outer_path
            os.chdir(outer_directory)

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        """Python's import hook: the user's modules are compiled from their source."""
        spec = None if _package(name) in self._common else PathFinder.find_spec(name, path)
        if spec is None or not isinstance(spec.loader, SourceFileLoader) or self._is_installed(spec.loader.path):
            return None
        spec.loader = _Uncached(name, spec.loader.path)
        return spec

    def __reduce__(self) -> tuple[Any, ...]:
        return _take_over, (self.file, self._start, bool(self._modules))

    def _newcomers(self) -> set[str]:
        return {name for name in list(sys.modules) if "." not in name} - self._common

    def _owns(self, package: str, added: Sequence[str]) -> bool:
        """Installed libraries are shared, as is compiled code from elsewhere, which may not load twice."""
        specs = {name: getattr(module, "__spec__", None) for name, module in _members({package}).items()}
        spec = specs[package]
        places = [] if spec is None else [spec.origin] if spec.has_location else spec.submodule_search_locations or []
        if all(map(self._is_installed, places)):
            return False
        compiled = any(spec and isinstance(spec.loader, ExtensionFileLoader) for spec in specs.values())
        return not compiled or PathFinder.find_spec(package, added) is not None

    def _is_installed(self, place: Any) -> bool:
        """The nearer folder decides, since a virtual environment may lie beside the script."""
        homes = (folder for folder in Path(place).parents if folder in self._libraries or folder == self._folder)
        return next(homes, None) in self._libraries


class _Uncached(SourceFileLoader):
    """Bytecode is known by its source's size and second, which a quick edit or a copied folder leaves the same."""

    def path_stats(self, path: str) -> NoReturn:
        raise OSError


def _package(name: str) -> str:
    return name.partition(".")[0]


def _provides(folders: Sequence[str], name: str) -> bool:
    spec = PathFinder.find_spec(name, folders)
    return spec is not None and spec.has_location


def _members(packages: set[str]) -> dict[str, Any]:
    return {name: module for name, module in sys.modules.copy().items() if _package(name) in packages}


def _unload(packages: set[str]) -> dict[str, Any]:
    return {name: sys.modules.pop(name) for name in _members(packages)}


_for_good = contextlib.ExitStack()


def _take_over(file: Path, directory: str, has_modules: bool) -> None:
    """A pickle only names the modules that it needs, so the script runs again to set them as it did before."""
    os.chdir(directory)
    script = Script(file)
    if has_modules:
        script.run()
    _for_good.enter_context(script.active())

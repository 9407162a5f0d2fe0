"""Libraries that jaxev does not install by default."""

import importlib
import importlib.util
from types import ModuleType

PLOTTING = ("matplotlib", "getdist")


def require(*libraries: str) -> None:
    if missing := [library for library in libraries if importlib.util.find_spec(library) is None]:
        raise ModuleNotFoundError(
            f"This needs {' and '.join(missing)}: pip install {' '.join(missing)}", name=missing[0]
        )


def optional(library: str) -> ModuleType:
    require(library)
    return importlib.import_module(library)

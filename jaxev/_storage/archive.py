"""The one file format: a NumPy .npz archive, written atomically, with a JSON header and no pickle."""

import functools
import importlib.metadata
import json
import zipfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxev._storage.files import PathLike, replacing
from jaxev.errors import InputError

FORMAT = 2
HEADER = "jaxev.json"
RESTORE = "It was left as it is: restore it, or use another path."


_version = functools.cache(importlib.metadata.version)


def versions() -> dict[str, str]:
    return {name: _version(name) for name in ("jaxev", "jax", "blackjax", "numpyro", "numpy")}


def write(path: PathLike, kind: str, content: Any, arrays: Mapping[str, np.ndarray]) -> None:
    header = {"format": FORMAT, "kind": kind, "versions": versions(), "content": content}
    with replacing(path) as file:
        np.savez(file, allow_pickle=False, **arrays)
        with zipfile.ZipFile(file, "a") as container:
            container.writestr(HEADER, json.dumps(header, indent=1))


def read(path: PathLike, error_type: type[InputError] = InputError) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The header and the arrays. The archive's checksums show any damage."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as container:
            header = json.loads(bytes(container[HEADER]))
            newer = header["format"] > FORMAT
            arrays = {name: container[name] for name in container.files if name != HEADER and not newer}
            if not newer:
                _check_layout(header, arrays)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        raise error_type(f"Cannot read {path}: {error.strerror}. Give the path of a file that jaxev saved.") from error
    except MemoryError as error:
        raise error_type(
            f"{path} claims an array larger than this machine's memory, so it is damaged or needs a larger machine. "
            + RESTORE
        ) from error
    except Exception as error:  # the readers of zip, JSON and .npy have many ways to fail
        raise error_type(f"{path} is damaged, or is not a jaxev file. {RESTORE}") from error
    if newer:
        raise error_type(f"{path} has format {header['format']}, and this jaxev reads up to {FORMAT}. Upgrade jaxev.")
    return header, arrays


def _check_layout(header: Any, arrays: Mapping[str, Any]) -> None:
    match header:
        case {"format": int(), "kind": "result" | "checkpoint", "versions": dict(), "content": dict()}:
            if all(isinstance(array, np.ndarray) for array in arrays.values()):
                return
    raise ValueError("The header or a member is not of this format.")

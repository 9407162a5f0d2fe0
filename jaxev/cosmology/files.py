"""Published data files: downloaded once and checked, or read from the folder that JAXEV_DATA names."""

import gzip
import hashlib
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pooch

from jaxev.errors import InputError

REGISTRY = Path(__file__).with_name("registry.txt")


def table(name: str, **options: Any) -> np.ndarray:
    """The numbers in a text file; the options are those of `numpy.loadtxt`."""
    return np.loadtxt(lines(name), **options)


def lines(name: str) -> list[str]:
    return contents(name).decode().splitlines()


def contents(name: str) -> bytes:
    """The bytes of a file in the registry, such as "wmap1/tt_diag.dat", whose sha256 has been checked."""
    store = pooch.create(pooch.os_cache("jaxev"), base_url="")
    store.load_registry(REGISTRY)
    folder = os.environ.get("JAXEV_DATA")
    return _from_folder(store, name, Path(folder)) if folder else _downloaded(store, name)


def _downloaded(store: pooch.Pooch, name: str) -> bytes:
    try:
        return Path(store.fetch(name)).read_bytes()
    except (OSError, ValueError) as error:  # Pooch reports a wrong sha256 as a ValueError
        raise InputError(
            f"Could not get {name} from {store.get_url(name)}. Check the network and try again, or save the file as "
            f"FOLDER/{name} and set the environment variable JAXEV_DATA to FOLDER. The cause: {error}"
        ) from error


def _from_folder(store: pooch.Pooch, name: str, folder: Path) -> bytes:
    cure = f"Save {store.get_url(name)} as {folder / name}, or unset JAXEV_DATA to have it downloaded."
    plain, packed = folder / name, folder / f"{name}.gz"
    if not (plain.is_file() or packed.is_file()):
        raise InputError(f"{name} is not in {folder}, which JAXEV_DATA names. {cure}")
    try:
        data = plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} in {folder} cannot be read: {error}. {cure}") from error
    if hashlib.sha256(data).hexdigest() != store.registry[name]:
        raise InputError(f"{name} in {folder} is damaged: its sha256 is not the published file's. {cure}")
    return data

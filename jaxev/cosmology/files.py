"""Published data files: downloaded once and checked, or read from the folder that JAXEV_DATA names."""

import gzip
import hashlib
import io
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
    return contents(name, text=True).decode().splitlines()


def contents(name: str, text: bool = False) -> bytes:
    """The bytes of a file in the registry, such as "wmap1/tt_diag.dat", whose sha256 has been checked.

    A text file may have gained other line ends or a byte-order mark, which no published one has.
    """
    store = pooch.create(pooch.os_cache("jaxev"), base_url="")
    store.load_registry(REGISTRY)
    folder = os.environ.get("JAXEV_DATA")
    return _from_folder(store, name, Path(folder), text) if folder else _downloaded(store, name)


def _downloaded(store: pooch.Pooch, name: str) -> bytes:
    try:
        return Path(store.fetch(name)).read_bytes()
    except (OSError, ValueError) as error:  # Pooch reports a wrong sha256 as a ValueError
        raise InputError(
            f"Could not get {name} from {store.get_url(name)}. Check the network and try again, or save the file as "
            f"FOLDER/{name} and set the environment variable JAXEV_DATA to FOLDER. The cause: {error}"
        ) from error


def _from_folder(store: pooch.Pooch, name: str, folder: Path, text: bool) -> bytes:
    cure = f"Save {store.get_url(name)} as {folder / name}, or unset JAXEV_DATA to have it downloaded."
    plain, packed = folder / name, folder / f"{name}.gz"
    if not (plain.is_file() or packed.is_file()):
        raise InputError(f"{name} is not in {folder}, which JAXEV_DATA names. {cure}")
    try:
        data = plain.read_bytes() if plain.is_file() else gzip.decompress(packed.read_bytes())
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{name} in {folder} cannot be read: {error}. {cure}") from error
    if text:
        data = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", errors="replace").read().encode()
    if hashlib.sha256(data).hexdigest() != store.registry[name]:
        cause = "edited, or saved with other spacing or in an encoding other than UTF-8" if text else "copied as text"
        raise InputError(
            f"{name} in {folder} is not the published file, by its sha256: it was cut short, {cause}. {cure}"
        )
    return data

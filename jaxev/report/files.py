"""Writing a file whole, or not at all."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxev.errors import InputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Replace the file in one step: a reader, or a crash, finds the old one or the new one, whole."""
    with _draft(Path(path)) as draft:
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def check_replaceable(path: PathLike, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse a path that cannot be written, or that holds anything but an earlier file of this kind."""
    path = Path(path)
    with _draft(path):
        if not path.exists():
            return
        if not (path.is_file() and is_of_kind(path)):
            raise InputError(f"{path} exists and is not {kind}. It was left as it is: delete it, or use another path.")
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def _draft(path: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as folder:
            yield Path(folder, path.name)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a path in a folder that you can write to."
        ) from error

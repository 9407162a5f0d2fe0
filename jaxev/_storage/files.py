"""Writing a file whole or not at all, and never over another's."""

import contextlib
import errno
import hashlib
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from jaxev.errors import InputError, JaxevWarning

PathLike = str | os.PathLike[str]

LEFT = "It was left as it is: delete it, or use another path."


class Claim(os.PathLike[str]):
    """A path that a run may write to, for as long as it holds what the run found there, or wrote, or nothing."""

    def __init__(self, path: PathLike) -> None:
        self._name, self._path = os.fspath(path), os.path.abspath(path)
        with _writing(self):
            self._ours = {None, _fingerprint(Path(path))}
        self._told: set[str] = set()

    def __fspath__(self) -> str:
        return self._path

    def __str__(self) -> str:
        return self._name

    def renew(self, draft: Path) -> None:
        """Take this draft for the next contents, unless the path has changed hands."""
        self._ours.add(_fingerprint(draft))
        if _fingerprint(Path(self)) not in self._ours:
            raise InputError(f"Something else wrote {self} during this run. {LEFT}")

    def attempt(self, write: Callable[[Claim], None]) -> bool:
        """Whether the write went through. A failure is only a warning, given once, since it must not cost the run."""
        try:
            write(self)
        except InputError as error:
            if str(error) not in self._told:
                self._told.add(str(error))
                warnings.warn(f"Not saved. {error}", JaxevWarning, stacklevel=2)
            return False
        return True


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Replace the file in one step: a reader, or a crash, finds the old one or the new one, whole."""
    with _draft(path) as (draft, target):
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        with contextlib.suppress(OSError):  # there may be no file yet, and some file systems have no modes
            shutil.copymode(target, draft)
        if isinstance(path, Claim):
            path.renew(draft)
        draft.replace(target)


def check_writable(path: PathLike) -> None:
    with _draft(path) as (_, target), contextlib.suppress(FileNotFoundError):
        target.stat()  # which fails for a loop of links
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


@contextlib.contextmanager
def _draft(path: PathLike) -> Iterator[tuple[Path, Path]]:
    """A place for the new file, and the file that the path leads to."""
    target = Path(os.path.realpath(path))
    with _writing(path), tempfile.TemporaryDirectory(prefix=".jaxev.", dir=target.parent) as folder:
        yield Path(folder, "draft"), target


@contextlib.contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Choose a path in a folder that you can write to, and that has "
            "room."
        ) from error


def _fingerprint(path: Path) -> bytes | None:
    """Of the contents, since backups and scratch cleaners change a file's times."""
    if not path.is_file():
        return b"" if path.exists() else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()

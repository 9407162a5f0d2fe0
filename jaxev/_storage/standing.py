"""What a result is worth, so that a file never gives way to a poorer one."""

import enum
import os
from collections.abc import Callable

from jaxev._storage.files import LEFT, PathLike, check_writable
from jaxev.errors import InputError


class Standing(enum.IntEnum):
    NO_ESTIMATE = 0
    UNRELIABLE = 1
    RELIABLE = 2

    @property
    def words(self) -> str:
        return ("a result with no estimate", "an unreliable result", "a reliable result")[self]


def check_replaceable(path: PathLike, kind: str, read: Callable[[PathLike], Standing | None], new: Standing) -> None:
    """Refuse a path that cannot be written, or holds anything but a file of this kind that is worth no more.

    `read` gives a file's standing, or None if it is of another kind.
    """
    check_writable(path)
    if not os.path.exists(path):
        return
    old = read(path) if os.path.isfile(path) and os.access(path, os.R_OK) else None
    if old is None:
        raise InputError(f"{path} exists and is not {kind}. {LEFT}")
    if old > new:
        raise InputError(f"{path} holds {old.words}, which {new.words} does not replace. {LEFT}")

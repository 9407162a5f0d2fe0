"""Options that are chosen by name."""

from collections.abc import Collection

from jaxev.errors import InputError


def check_choice(option: str, value: object, allowed: Collection[str]) -> None:
    if not isinstance(value, str) or value not in allowed:
        raise InputError(f"{option} must be one of {', '.join(map(repr, allowed))}, not {value!r}.")

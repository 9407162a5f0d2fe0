"""Statistics that the engine and the results share."""

from typing import Any


def standard_error(values: Any) -> Any:
    """The error of the mean of independent values."""
    return (values - values[0]).std(ddof=1) / len(values) ** 0.5

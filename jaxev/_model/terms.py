"""Calls to the user's functions, with their common slips put into words."""

import contextlib
import re
import site
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.errors import InputError

Parameters = dict[str, Array]

NEEDS_A_NUMBER = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.TracerIntegerConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)


# For data of a kind that JAX does not take. Its own advice for a masked array would put 1e20 among the data.
_CURES = {
    "numpy masked arrays": "JAX takes no masked arrays. Keep the valid rows, as with data.compressed().",
    r">[fiu][248]|(abstract array|JAX value).*ndarray": (
        "{} Convert text or big-endian data (FITS) with data.astype(float)."
    ),
    r"^TypeError.*(list|Series|DataFrame)": "{} Convert lists and pandas columns with np.asarray.",
}


def listing(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"


def check_names(datasets: Sequence[str], names: Sequence[str]) -> None:
    """Refuse a name that is not a dataset's, or that is given twice."""
    for index, name in enumerate(names):
        if name not in datasets:
            raise InputError(f"There is no dataset {name!r}. The model has {listing(datasets)}.")
        if name in names[:index]:
            raise InputError(f"Dataset {name!r} is named twice, which would count its data twice. Name it once.")


def required(passed: Any, error: Callable[[], InputError]) -> Any:
    """Raise the error of a check that failed. If a caller is tracing its outcome, that can only be passed on."""
    if isinstance(passed, jax.core.Tracer):
        return passed
    if not passed:
        raise error()
    return True


@jax.tree_util.register_pytree_node_class
class _Parameters(dict[str, Array]):
    role = "likelihood"

    def tree_flatten(self) -> tuple[tuple[Array, ...], tuple[str, ...]]:
        """As a dict does, so that it can be handed to `jit`, `cond` or a solver."""
        return tuple(self[name] for name in sorted(self)), tuple(sorted(self))

    @classmethod
    def tree_unflatten(cls, names: tuple[str, ...], values: tuple[Array, ...]) -> _Parameters:
        return cls(zip(names, values, strict=True))

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"the parameters are a dict: write p[{name!r}]")

    def __missing__(self, name: str) -> NoReturn:
        raise InputError(
            f"The {self.role} reads {name!r}, but the prior has only {listing(self)}. Correct the name, or add it to "
            "the prior."
        )


@contextlib.contextmanager
def explained(role: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an InputError; `role` says whose code it is."""
    try:
        yield
    except InputError:
        raise
    except NEEDS_A_NUMBER as error:
        raise InputError(
            f"The {role} uses NumPy, `math` or a Python `if`, `and` or `or` on a parameter, which JAX cannot trace. "
            "Use jax.numpy, jnp.where, & and |, or wrap a plain Python likelihood in jaxev.numpy_likelihood."
        ) from error
    except Exception as error:
        text = next((cure for pattern, cure in _CURES.items() if re.search(pattern, repr(error))), "{}").format(error)
        raise InputError(f"The {role} raised {type(error).__name__}{_place(error)}: {text}") from error


def _place(error: Exception) -> str:
    """The line of the user's own code at which an error arose."""
    libraries = (str(Path(__file__).parent.parent), *site.getsitepackages(), sysconfig.get_path("stdlib"))
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(libraries)]
    return f" in {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""


def call(role: str, function: Callable[[Parameters], Any], parameters: Parameters) -> Any:
    named = _Parameters(parameters)
    named.role = role
    with explained(role):
        return function(named)


def _scalar(role: str, function: Callable[[Parameters], Any], parameters: Parameters, cure: str) -> Array:
    value = call(role, function, parameters)
    try:
        value = jnp.asarray(value)
    except TypeError, ValueError:
        raise InputError(f"The {role} returns {type(value).__name__}. It must return one number.") from None
    if value.size != 1:
        raise InputError(f"The {role} returns an array of shape {value.shape}, not a scalar. Reduce it with {cure}.")
    return value.reshape(())


def log_likelihood(dataset: str, function: Callable[[Parameters], Any], parameters: Parameters) -> Array:
    role = f"likelihood of dataset {dataset!r}"
    value = _scalar(role, function, parameters, ".sum()")
    if value.dtype.kind in "bc":
        raise InputError(f"The {role} returns a {value.dtype} value. It must return log L, a real number.")
    return value.astype(float)


def total_log_likelihood(datasets: Mapping[str, Callable[[Parameters], Any]], parameters: Parameters) -> Array:
    return sum((log_likelihood(name, function, parameters) for name, function in datasets.items()), jnp.zeros(()))


def is_allowed(constraint: Callable[[Parameters], Any], parameters: Parameters) -> Array:
    value = _scalar("constraint", constraint, parameters, ".all()")
    if value.dtype != bool:
        raise InputError(f"The constraint returns a {value.dtype} value. It must be true or false, like p['x'] > 0.")
    return value

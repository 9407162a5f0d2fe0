"""Array code that is written once and runs two ways.

Between compiled blocks there is a great deal of small bookkeeping. Compiling that would take longer than
most runs do, so on the host it runs as NumPy. Anywhere else, as inside `jit` or `grad`, the same code is pure JAX.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxev import _budget as budget

Array = Any  # of NumPy or of JAX

KEY_KIND = "philox4x32"  # compiles three times faster than JAX's default generator

# Wider vectors run the sweep a quarter faster where the processor has them.
COMPILER_OPTIONS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}

# For code that runs too briefly to repay optimising it.
HASTY = COMPILER_OPTIONS | {"xla_backend_optimization_level": 0}

_HOST = ContextVar("host", default=False)
is_host = _HOST.get


class _HostLinalg:
    """NumPy raises an error at a singular matrix, where JAX gives numbers that are not finite."""

    def __getattr__(self, name: str) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            try:
                return getattr(np.linalg, name)(*args, **options)
            except np.linalg.LinAlgError:
                return jax.tree.map(np.array, getattr(jnp.linalg, name)(*args, **options))

        return call


class _Namespace:
    @property
    def linalg(self) -> Any:
        return _HostLinalg() if is_host() else jnp.linalg

    def __getattr__(self, name: str) -> Any:
        return getattr(np if is_host() else jnp, name)


xp: Any = _Namespace()


@contextlib.contextmanager
def on_host(host: bool = True) -> Iterator[None]:
    """Run `xp` code as NumPy, which then overflows as quietly as JAX does."""
    token = _HOST.set(host)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _HOST.reset(token)


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """A function that is always JAX. The host calls it compiled, and gets NumPy arrays back."""
    jitted = jax.jit(function, compiler_options=COMPILER_OPTIONS)

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        if not is_host():
            return function(*args)
        with on_host(False):
            return jax.tree.map(np.asarray, budget.run(jitted, *args))

    return cast(Function, call)


def in_batches(function: Callable[..., Any], size: int, *arrays: np.ndarray) -> Any:
    """A function that is compiled for `size` rows, applied on the host to any number."""
    count = len(arrays[0])
    batches = (np.resize(rows, (-(-count // size), size, *rows.shape[1:])) for rows in arrays)
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *map(function, *batches, strict=True))


def branch[Tree](condition: Array, then: Callable[[], Tree], otherwise: Callable[[], Tree]) -> Tree:
    if isinstance(condition, jax.Array):
        return jax.lax.cond(condition, then, otherwise)
    return then() if condition else otherwise()


def select[Tree](condition: Array, chosen: Tree, other: Tree) -> Tree:
    if isinstance(condition, jax.Array):
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, other)
    return chosen if condition else other


def iterate[Tree](going: Callable[[Tree], Array], step: Callable[[Tree], Tree], state: Tree) -> Tree:
    if not is_host():
        return jax.lax.while_loop(going, step, state)
    while going(state):
        state = step(state)
    return state


def repeat[Tree](count: Array, step: Callable[[Array, Tree], Tree], state: Tree) -> Tree:
    if not is_host():
        return jax.lax.fori_loop(0, count, step, state)
    for index in np.arange(count):
        state = step(index, state)
    return state


def put(array: Array, rows: Array, values: Array) -> Array:
    """A copy with these rows replaced. A row past the end is dropped."""
    if not is_host():
        return jnp.asarray(array).at[rows].set(values, mode="drop")
    inside = np.asarray(rows < len(array))
    if not inside.any():
        return array
    array = np.array(array)
    array[np.asarray(rows)[inside]] = np.broadcast_to(values, inside.shape + array.shape[1:])[inside]
    return array


def update[Tree](state: Tree, **changes: Any) -> Tree:
    """`_replace`, keeping each leaf's shape and type, as a loop's carry must."""

    def like(old: Array, new: Any) -> Array:
        if new is old:
            return old
        new = xp.asarray(new, old.dtype)
        return new if new.shape == old.shape else xp.broadcast_to(new, old.shape)

    fields = {name: jax.tree.map(like, getattr(state, name), new) for name, new in changes.items()}
    return state._replace(**fields)  # type: ignore[attr-defined]


def epsilon() -> float:
    """The rounding of the model's arithmetic."""
    return float(jnp.finfo(jnp.result_type(float)).eps)


def finite(array: Array, otherwise: Array = 0.0) -> Array:
    return xp.where(xp.isfinite(array), array, otherwise)


def log_sum_exp(terms: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    if not is_host():
        return jax.nn.logsumexp(terms, axis)
    top = finite(terms.max(axis, keepdims=True))
    return xp.log(xp.exp(terms - top).sum(axis)) + top.squeeze(axis)


def softmax(terms: Array) -> Array:
    """Over the first axis."""
    weights = xp.exp(terms - terms.max(0))
    return weights / weights.sum(0)


def new_key(seed: int) -> jax.Array:
    return jax.random.key(seed, impl=KEY_KIND)


# A key is two raw words, which a checkpoint can hold and either library can seed itself from.
def jax_key(key: Array) -> jax.Array:
    return jax.random.wrap_key_data(key, impl=KEY_KIND)


def varied(key: jax.Array, step: Array) -> jax.Array:
    """`fold_in`, with less to compile. The generator is counter-based, so keys that differ at all are independent."""
    return jax_key(jax.random.key_data(key) + jnp.asarray(step, jnp.uint32))


def split(key: Array, *shape: int) -> Array:
    if is_host():
        return np.random.default_rng(key).integers(2**32, size=(*shape, 2), dtype=np.uint32)
    return jax.random.bits(jax_key(key), (*shape, 2), jnp.uint32)


def uniform(key: Array, *shape: int) -> Array:
    return np.random.default_rng(key).random(shape) if is_host() else jax.random.uniform(jax_key(key), shape)


def normal(key: Array, *shape: int) -> Array:
    return np.random.default_rng(key).standard_normal(shape) if is_host() else jax.random.normal(jax_key(key), shape)

"""Keeping a heavy function's batches within the device's memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import psutil

from jaxev._arrays import HASTY

Function = Callable[..., list[Any]]

WIDEST = 2**13  # points that any caller maps a function over
# Wider batches gain a CPU nothing, and a job's limit on memory may be far below the machine's.
MOST_ON_CPU = 2**30


@functools.cache
def room() -> int:
    """The bytes that one batch may take. It ignores what is in use, so that a seed always gives one result."""
    if limit := (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit"):
        return limit // 4
    return min(psutil.virtual_memory().total // 8, MOST_ON_CPU)


def within_memory(function: Function, most_bytes: int) -> Function:
    """The same function, except that `vmap` hands it only as many points at a time as there is room for.

    `most_bytes` is an upper estimate for one point. Where that does not settle it, the compiler is asked.
    """
    if WIDEST * most_bytes <= room():
        return function
    limited = jax.custom_batching.custom_vmap(function)

    @limited.def_vmap
    def _(size: int, mapped: list[bool], *leaves: Any) -> tuple[list[Any], list[bool]]:
        def one(rows: list[Any]) -> list[Any]:
            return function(*(leaf if row is None else row for leaf, row in zip(leaves, rows, strict=True)))

        fitting = room() // most_bytes
        if fitting < size:
            shapes = (jax.ShapeDtypeStruct(a.shape[own:], a.dtype) for a, own in zip(leaves, mapped, strict=True))
            fitting = room() // _measured_bytes(function, tuple(mapped), tuple(shapes), min(max(fitting, 2), 64))
        rows = [leaf if is_mapped else None for leaf, is_mapped in zip(leaves, mapped, strict=True)]
        if fitting >= size:
            results = jax.vmap(one)(rows)
        else:  # a remainder would compile twice
            results = jax.lax.map(one, rows, batch_size=math.gcd(2 ** int(math.log2(max(fitting, 1))), size))
        return results, [True] * len(results)

    return limited


@functools.lru_cache(maxsize=64)
def _measured_bytes(
    function: Function, mapped: tuple[bool, ...], shapes: tuple[jax.ShapeDtypeStruct, ...], points: int
) -> int:
    """For each point of a small batch."""
    batch = [jax.ShapeDtypeStruct((points,) * own + a.shape, a.dtype) for a, own in zip(shapes, mapped, strict=True)]
    program = jax.jit(jax.vmap(function, [0 if own else None for own in mapped]), compiler_options=HASTY)
    with jax.core.eval_context():
        needs = program.lower(*batch).compile().memory_analysis()
    assert needs is not None
    return (needs.temp_size_in_bytes + needs.output_size_in_bytes) // points + 1

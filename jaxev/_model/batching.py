"""Keeping a heavy function's batches within the device's memory."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jaxev._arrays import HASTY

Function = Callable[..., list[Any]]

LIGHT = 2**18  # bytes for one point, at which even the widest of our batches needs no limit
# A CPU is quickest while a batch stays in its cache. An upper estimate of this size is about 20 MB in fact.
CPU_ROOM = 2**27


@functools.cache
def device_memory() -> int | None:
    """None for a CPU. What is in use is ignored, so that a seed always gives one result."""
    return (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def room() -> int:
    """The bytes that one batch may take."""
    return memory // 4 if (memory := device_memory()) else CPU_ROOM


def within_memory(function: Function, most_bytes: int) -> Function:
    """The same function, except that `vmap` hands it only as many points at a time as there is room for.

    `most_bytes` is an upper estimate for one point. Where that does not settle it, a GPU's compiler is asked.
    """
    if most_bytes <= LIGHT:
        return function
    limited = jax.custom_batching.custom_vmap(function)

    @limited.def_vmap
    def _(size: int, mapped: list[bool], *leaves: Any) -> tuple[list[Any], list[bool]]:
        def one(rows: list[Any]) -> list[Any]:
            return function(*(leaf if row is None else row for leaf, row in zip(leaves, rows, strict=True)))

        fitting = room() // most_bytes
        if fitting < size and device_memory():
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

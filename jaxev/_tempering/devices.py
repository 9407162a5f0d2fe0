"""Spreading the ladders over devices and hosts. Swaps stay within a ladder, so only a block's results are exchanged."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from jaxev._arrays import Array
from jaxev.errors import InputError

Devices = tuple[Any, ...]
Function = Callable[[Any, Any], Any]

CPU_LADDERS = 128
MAX_LADDERS = 1024
ACCELERATOR_NUMBERS = 2**18  # coordinates on one rung, which keep an accelerator busy


def room(devices: Devices, dimension: int) -> int:
    """The ladders that these devices, or else the default one, can move in about the time of one."""
    devices = devices or tuple(jax.local_devices()[:1])
    each = CPU_LADDERS if devices[0].platform == "cpu" else max(CPU_LADDERS, ACCELERATOR_NUMBERS // dimension)
    return min(each * len(devices), MAX_LADDERS)


def sharded(function: Function, devices: Devices, in_axes: Any, out_axes: Any) -> Function:
    """A function of what all ladders share, and of arrays that have ladders along `in_axes`, split between devices."""
    if not devices:
        return function

    def gathered(shared: Any, own: Any) -> Any:
        results = function(shared, own)
        return jax.tree.map(lambda a, axis: jax.lax.all_gather(a, "ladders", axis=axis, tiled=True), results, out_axes)

    def spread(shared: Any, ladders: Any) -> Any:
        count = jax.tree.leaves(ladders)[0].shape[jax.tree.leaves(in_axes)[0]]
        padded = np.arange(-(-count // len(devices)) * len(devices)) % count
        specs = PartitionSpec(), jax.tree.map(lambda axis: PartitionSpec(*[None] * axis, "ladders"), in_axes)
        mesh = Mesh(np.array(devices), "ladders")
        mapped = jax.shard_map(gathered, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
        results = mapped(shared, jax.tree.map(lambda a, axis: jnp.take(a, padded, axis), ladders, in_axes))
        return jax.tree.map(lambda a, axis: jax.lax.slice_in_dim(a, 0, count, axis=axis), results, out_axes)

    return spread


def is_leader(devices: Sequence[Any]) -> bool:
    """Whether this is the one process that writes files."""
    return not devices or jax.process_index() == devices[0].process_index


def span_hosts(devices: Devices) -> bool:
    return len({device.process_index for device in devices}) > 1


def agreed(devices: Devices, stop: bool, state: Callable[[], Array]) -> bool:
    """Whether any host wants to stop. Each does the same bookkeeping, so their states must stay the same."""
    if not span_hosts(devices):
        return stop
    votes = multihost_utils.process_allgather(np.array([stop, zlib.crc32(state().tobytes())], np.uint32))
    if len(set(votes[:, 1].tolist())) > 1:
        raise InputError(
            "The hosts have come to different states. Give every process the same model, data, seed and checkpoint, "
            "on the same kind of processor and with the same library versions."
        )
    return bool(votes[:, 0].any())

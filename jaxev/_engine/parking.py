"""A run on the host: plain arrays, without the room for components that it has not used."""

import jax
import numpy as np

from jaxev._arrays import jax_key
from jaxev._engine.blank import room_for_components
from jaxev._engine.state import Run


def parked(run: Run, components: int | None = None) -> Run:
    if isinstance(run.keys, np.ndarray):
        return run
    run = jax.device_get(run._replace(keys=jax.random.key_data(run.keys)))
    used = jax.tree.map(lambda a: a[: components or run.reference.size].copy(), run.reference.components)
    return run._replace(reference=run.reference._replace(components=used))


def resumed(run: Run) -> Run:
    """Whatever fills the unused room is never read."""
    if not isinstance(run.keys, np.ndarray):
        return run
    room = room_for_components(run.dimension, run.rank)
    components = jax.tree.map(lambda a: a[np.arange(room) % len(a)], run.reference.components)
    run = run._replace(keys=jax_key(run.keys), reference=run.reference._replace(components=components))
    return jax.device_put(run)

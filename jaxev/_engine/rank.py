"""A reference begins with a low rank. Where most directions turn out to have widths of their own, it is made dense.

That changes the run's shapes, so only the host can do it.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._engine.blank import room_for_components
from jaxev._engine.compiling import bookkeeping
from jaxev._engine.state import Run
from jaxev._reference.gaussian import Gaussian

MOST_DENSE = 2048  # dimensions. Each fit then takes seconds
USED = 0.2  # in log width, for the least of the stretches
WORTH_DENSE = 30.0  # the variance of the log weights, which takes about six rungs


def is_too_low(run: Run) -> Array:
    d, log_stretch = run.dimension, run.reference.components.gaussian.log_stretch[0]
    if len(log_stretch) == d or d > MOST_DENSE:
        return jnp.array(False)
    poor = (abs(log_stretch).min() > USED) & (run.fitting.after > WORTH_DENSE) & ~run.fitting.steered
    return poor & (run.reference.size <= room_for_components(d, d))


@bookkeeping
def raised(run: Run) -> Run:
    """With the same reference, which is due to be fitted again."""
    d, room = run.dimension, room_for_components(run.dimension, run.dimension)

    def padded(array: Array, axis: int = -1) -> Array:
        return jnp.pad(array, [(0, d - n if i == array.ndim + axis else 0) for i, n in enumerate(array.shape)])

    def dense(gaussian: Gaussian) -> Gaussian:
        return gaussian._replace(basis=padded(gaussian.basis, -2), log_stretch=padded(gaussian.log_stretch))

    components = jax.tree.map(lambda a: a[:room], run.reference.components)
    weights = components.flow.weights._replace(log_stretch=padded(components.flow.weights.log_stretch))
    components = components._replace(
        gaussian=dense(components.gaussian), flow=components.flow._replace(weights=weights)
    )
    fitting = run.fitting._replace(untrained=run.fitting.untrained[:room], unseen=run.fitting.unseen[:room])
    return run._replace(
        reference=run.reference._replace(components=components),
        annealing=run.annealing._replace(metric=dense(run.annealing.metric)),
        fitting=fitting._replace(due=jnp.array(True)),
    )

"""Freeing chains that are stuck where the reference is thin.

Such a state never swaps down, so only its own ladder sees that place, and held-out ladders cannot vouch for a
component there. It gets one anyway. If the place holds little mass, a later fit drops it.
"""

from jaxev._arrays import Array, iterate, update, xp
from jaxev._model.target import Target
from jaxev._tempering.state import Run
from jaxev._tempering.summits import curvature_cost, gaussian_at

MAX_RESCUES = 12
THIN = 3.0  # how far log(posterior / reference) must be above its median, besides its usual spread


def rescue(target: Target, run: Run) -> Run:
    x, height = run.pool.x[:, -1], run.pool.log_target[:, -1]
    _, ladders, d = x.shape
    ratio = height - run.reference.log_density(x)
    low, middle = xp.quantile(ratio, xp.array([0.25, 0.5]))
    limit = middle + THIN + 2 * (middle - low)

    def wanting(carry: tuple[Run, Array, Array]) -> Array:
        run, thin, count = carry
        room = run.reference.mixture.size < run.reference.mixture.capacity
        return (thin.mean(0).max() > 0.4) & (count < MAX_RESCUES) & room

    def free(carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
        run, thin, count = carry
        ladder = xp.argmax(thin.sum(0))
        centre = x[xp.argmax(xp.where(thin, height, -xp.inf)[:, ladder]), ladder]
        shape = update(gaussian_at(target, run, centre)[0], log_weight=-xp.log(ladders))
        evaluations = run.evaluations + curvature_cost(target, d)
        run = update(run, reference=run.reference.with_component(shape), evaluations=evaluations)
        return run, thin & (height - shape.log_density(x) > limit) & (xp.arange(ladders) != ladder), count + 1

    return iterate(wanting, free, (run, ratio > limit, xp.array(0)))[0]

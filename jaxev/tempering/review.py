"""The checks of a finished run that call the likelihood again. No further work would cure what they find."""

from typing import NamedTuple

from jaxev.arrays import Array, xp
from jaxev.model import fidelity
from jaxev.model.target import Target
from jaxev.tempering import probing
from jaxev.tempering.divergence import divergence
from jaxev.tempering.state import Run


class Review(NamedTuple):
    runaway: Array  # for each coordinate, whether the evidence may be infinite along it
    random: Array  # log L is no longer what it was at the samples
    evaluations: Array


def review(target: Target, run: Run, x: Array, log_like: Array) -> Review:
    """From samples in rows, and log L at each. A run that is still annealing has only its chains to offer."""
    chart, some = run.reference.chart, xp.linspace(0, len(x) - 1, probing.BATCH).astype(int)
    found = Review(xp.zeros(x.shape[1], bool), xp.array(False), xp.zeros((), int))
    if not target.differentiable:  # only code that JAX does not see can be random
        again = probing.evaluate(target.ordered_by(-1), chart, x[some]).log_like
        found = found._replace(random=~fidelity.agree(xp, again, log_like[some]).all(), evaluations=len(some))
    if run.frugal:  # a Gaussian fits it
        return found
    endless, unresolved, evaluations = divergence(target, chart, run.scout.metric, x, log_like)
    return Review(unresolved | (endless & (run.judged > 0)), found.random, found.evaluations + evaluations)

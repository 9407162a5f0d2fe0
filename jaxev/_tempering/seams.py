"""A periodic coordinate is cut open at a seam, which local moves cannot cross. This move crosses it."""

from jaxev._arrays import Array, finite, uniform, update, xp
from jaxev._model.chart import gap_to_bound
from jaxev._model.target import Target
from jaxev._tempering.probing import evaluate
from jaxev._tempering.state import Run


def cross_seams(target: Target, run: Run) -> Run:
    """Offer each chain its mirror image in the nearest seam. Twice is no change, so Metropolis's rule is exact."""
    run, key = run.split()
    x, reference = run.chains.x, run.reference
    gap = xp.where(run.edges.periodic, gap_to_bound(x, reference.chart.sharpness)[0], xp.inf)
    mirrored = xp.where(xp.arange(x.shape[-1]) == xp.argmin(gap, axis=-1)[..., None], -x, x)

    def tempered(x: Array) -> Array:
        found = evaluate(
            target.without_gradient() if run.frugal else target, reference.chart, x.reshape(-1, x.shape[-1])
        )
        log_prior, log_like = (term.reshape(x.shape[:2]) for term in found[:2])
        base = log_prior if run.plan.textbook else reference.log_density(x)
        return finite(base + run.ladder.betas[:, None] * (log_like + (log_prior - base)), -xp.inf)

    crossing = xp.log(uniform(key, *x.shape[:2])) < tempered(mirrored) - tempered(x)
    chains = run.chains._replace(x=xp.where(crossing[..., None], mirrored, x))
    return update(run, chains=chains, evaluations=run.evaluations + 2 * crossing.size)

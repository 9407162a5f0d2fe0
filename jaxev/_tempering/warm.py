"""Starting from the reference of an earlier run, on a model that has changed a little since."""

import jax

from jaxev._arrays import branch, finite, log_sum_exp, softmax, split, uniform, update, xp
from jaxev._model.target import Target
from jaxev._tempering.fitting import resample
from jaxev._tempering.integration import Anchor
from jaxev._tempering.probing import evaluate, height_of
from jaxev._tempering.scout import restarted
from jaxev._tempering.state import Chains, Pool, Run, Stage

LEAST_OVERLAP = 0.05  # the effective share of the old reference's draws, below which the run begins afresh
CLOSE_OVERLAP = 0.3  # above which the resampled chains need no time to settle
STEADY_OVERLAP = 0.6  # above which the reference and the ladder stay as they are


def warm(target: Target, run: Run, least_overlap: float = LEAST_OVERLAP) -> Run:
    """Weight draws from the old reference to the new posterior. They refit it, and start the chains in balance."""
    run, key = run.split()
    draw_key, chance_key = split(key, 2)
    rows, rungs, ladders, _ = run.pool.x.shape
    count, reference = rows * rungs * ladders, run.reference
    x = reference.flow.to_x(reference.mixture.draw(draw_key, count)[0])[0]
    found = evaluate(target, reference.chart, x)
    log_target = height_of(found)
    ratio = finite(log_target - reference.log_density(x), -xp.inf)
    overlap = 1 / xp.sum(softmax(ratio) ** 2) / count
    run = update(run, evaluations=run.evaluations + count)

    def carried_over() -> Run:
        chances = uniform(chance_key, rungs + 1)
        chosen = resample(chances[-1], softmax(ratio), count).reshape(ladders, rungs, rows).T
        # Each rung draws from its own share of the points.
        own = xp.arange(count).reshape(rungs, -1)
        starts = xp.stack(
            [own[k][resample(chances[k], softmax(run.ladder.betas[k] * ratio[own[k]]), ladders)] for k in range(rungs)]
        )
        close, steady = overlap > CLOSE_OVERLAP, overlap > STEADY_OVERLAP
        log_z = log_sum_exp(run.ladder.betas[:, None] * ratio, axis=1) - xp.log(count)
        anchor = Anchor(xp.pad(log_z, (1, 0)), found.log_like[chosen].mean())
        empty = jax.tree.map(xp.zeros_like, run.round.tally)
        round_ = update(run.round, tuning=0, planned=0, mismatch=0, previous=xp.nan, settled=1 * close + steady)
        return update(
            run,
            stage=xp.where(steady, Stage.SEARCH, Stage.REFIT),
            chains=Chains(x[starts], xp.where(close, -1, 0)),
            pool=Pool(x[chosen], log_target[chosen], ratio[chosen], 0),
            scout=update(run.scout, log_z=-xp.inf),  # that leg belongs to the old model
            search=update(run.search, passes=0, planned=1, finding=False, dismissed=xp.nan, brief=True),
            round=update(round_, anchor=anchor, tally=empty, earlier=empty),
        )

    def afresh() -> Run:
        return restarted(run._replace(scout=update(run.scout, attempt=0)))

    return branch(overlap > least_overlap, carried_over, afresh)

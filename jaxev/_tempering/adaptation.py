"""Fitting the reference to the pool of samples, between rounds."""

from jaxev._arrays import Array, is_host, select, uniform, update, xp
from jaxev._model.target import Target
from jaxev._tempering.fitting import Sample, fit_mixture, gain, refine, resample
from jaxev._tempering.flow import Flow, Points, fit_flow
from jaxev._tempering.reference import carried
from jaxev._tempering.state import Run, Stage
from jaxev._tempering.tiling import tiled

FLOW_POINTS = 1024
WORTH_BENDING = 1.0  # the variance of log(posterior / reference)
MAX_BENDS = 3
MAX_BENT_DIMENSION = 512


def _groups(values: Array) -> Array:
    """Three groups of ladders, from an array shaped (rows, rungs, ladders, ...)."""
    by_ladder = xp.moveaxis(values, 2, 0)[: values.shape[2] // 3 * 3]
    return by_ladder.reshape(3, -1, *values.shape[3:])


def pooled(run: Run, flow: Flow) -> Sample:
    pool = run.pool
    y, log_jacobian = flow.to_y(_groups(pool.x))
    weight = xp.exp(_groups(pool.log_weight) - pool.log_weight.max())
    return Sample(y, weight, _groups(pool.log_target) + log_jacobian, run.round.number > 0)


def worth_bending(run: Run, mismatch: Array) -> Array:
    possible = 1 < len(run.edges.bounded) <= MAX_BENT_DIMENSION
    # One flow seldom suits several modes, so a mixture that has them must fit worse before one is tried.
    several = (run.reference.mixture.size > 3) & ~run.reference.flow.pivots.any()
    return (mismatch > WORTH_BENDING * (1 + 1.5 * several)) & (run.round.bends < MAX_BENDS) & possible


def refit(target: Target, run: Run) -> Run:
    run, key = run.split()
    sample = pooled(run, run.reference.flow)
    if is_host() and run.round.number + run.round.bends > 0:  # in a trace it would take too long to compile
        run = tiled(target, run, sample)
    mixture = fit_mixture(run.reference.mixture, sample, key)
    # A component that the samples neglect is still drawn from, so that it can prove them wrong.
    log_weight = xp.logaddexp(mixture.components.log_weight, xp.log(0.02 / mixture.size))
    mixture = mixture.weighted(log_weight)
    stage = xp.where(run.search.passes < run.search.planned, Stage.SEARCH, Stage.TUNE)
    stage = xp.where(
        (run.round.bends == 0) & (run.round.number == 0) & worth_bending(run, sample.mismatch(mixture)),
        Stage.BEND,
        stage,
    )
    return update(run, stage=stage, reference=run.reference._replace(mixture=mixture))


def bend(run: Run) -> Run:
    """Fit a flow, and adopt it if held-out samples are likelier with it."""
    run, key = run.split()
    old = run.reference
    before, x = pooled(run, old.flow), _groups(run.pool.x)

    def equally_weighted(groups: slice) -> Points:
        chosen = resample(uniform(key), before.weight[groups].ravel(), FLOW_POINTS)
        heights = _groups(run.pool.log_target - run.pool.log_target.max())
        return Points(x[groups].reshape(-1, x.shape[-1])[chosen], heights[groups].ravel()[chosen])

    flow = fit_flow(old.flow, equally_weighted(slice(2)), equally_weighted(slice(2, 3)).x)
    mixture = old.mixture.fold(
        lambda k, component, new: new.put(k, carried(component, lambda y: flow.to_y(old.flow.to_x(y)[0])[0])),
        old.mixture,
    )
    fitting, judging = pooled(run, flow).split()
    new = old._replace(flow=flow, mixture=refine(mixture, fitting, 6))
    old = old._replace(mixture=refine(old.mixture, before.split()[0], 2))
    # A flow is adopted for a clear gain, and a larger one if it must serve several modes; a newer one replaces it
    # unless it is clearly worse.
    least_gain = xp.where(old.flow.pivots.any(), -0.15, xp.where(old.mixture.size > 3, 0.8, 0.2))
    better = gain(new.log_density(x[2:]), old.log_density(x[2:]), judging) > least_gain
    reference = select(better & xp.any(flow.pivots), new, old)
    return update(run, stage=Stage.REFIT, reference=reference, round=update(run.round, bends=run.round.bends + 1))

"""For expensive likelihoods: a few climbs in place of the scout and the search, and a ladder of one rung.

It holds only for one peak that a Gaussian fits. At any sign of more, the run begins again in the ordinary way.
"""

import numpy as np

from jaxev._arrays import finite, normal, split, update, xp
from jaxev._model.chart import fit_chart, rechart
from jaxev._model.external import STAND_IN
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.covering import NOTABLE_SHARE, UNDER_COVERED, around
from jaxev._tempering.mixture import Component, squared_length
from jaxev._tempering.overflow import excused
from jaxev._tempering.reference import carried
from jaxev._tempering.scout import ENOUGH_ALIVE
from jaxev._tempering.state import Run, Stage
from jaxev._tempering.summits import FEW_STARTS, climb_few, curvature_cost, gaussian_at, several
from jaxev._tempering.warm import CLOSE_OVERLAP, warm

CHART_POINTS = 512


def shortcut(target: Target, run: Run) -> Run:
    """Only the host takes it."""
    run, key = run.split()
    draw_key, base_key, chart_key = split(key, 3)
    chart, d = run.reference.chart, len(run.edges.bounded)
    x = probing.draw_prior(target, chart, draw_key, probing.BATCH)
    found = probing.evaluate(target.without_gradient(), chart, x)
    log_like = finite(found.log_like, -np.inf)
    alive = log_like > STAND_IN
    fault = run.fault.note(x, xp.where(xp.isfinite(found.log_prior), found.log_like, xp.nan))
    run = update(run, stage=Stage.GROW, fault=fault, evaluations=run.evaluations + len(x))
    run = excused(target.without_gradient(), run, x)
    low, centre, high = np.quantile(x, [0.16, 0.5, 0.84], axis=0)
    if run.fault.found or alive.sum() < ENOUGH_ALIVE or np.any(high == low):
        return run

    frame = run.scout.metric.stretched((high - low) / 2)._replace(mean=centre)
    likeliest = x[np.argsort(-log_like)[: FEW_STARTS // 2]]
    ends, climbing = climb_few(target, chart, frame, np.concatenate([likeliest, x[alive][: FEW_STARTS // 2]]))
    target = probing.reaching(target, chart, ends.x)
    scout = update(run.scout, metric=frame, draws=len(x), alive=alive.sum(), step_size=1.5 / d**0.5)
    run = update(run, scout=scout, evaluations=run.evaluations + climbing)
    peak, ridge = gaussian_at(target, run, ends.x[np.argmax(ends.height)])
    run = update(run, evaluations=run.evaluations + curvature_cost(target, d) + probing.BATCH)
    on_its_way = ~ends.converged & (ends.height < ends.height.max() - squared_length(peak.whiten(ends.x)) / 4)
    if ridge or several(peak, ends._replace(height=np.where(on_its_way, -np.inf, ends.height))):
        return run

    run = _referred_to(run, peak, chart_key)
    if _has_base(target, run, ends.height.max() - peak.log_density(peak.mean), base_key):
        return run
    run = warm(target.without_gradient(), run, least_overlap=CLOSE_OVERLAP)
    stage = {Stage.DRAW: Stage.GROW, Stage.SEARCH: Stage.TUNE}.get(Stage(int(run.stage)), run.stage)
    return update(run, stage=stage, search=update(run.search, planned=0))


def _has_base(target: Target, run: Run, log_z: float, key: np.ndarray) -> bool:
    """Whether the peak stands on broad mass that its own tails do not cover."""
    peak = run.reference.mixture.at(0)
    _, x, height, log_mass = around(target.without_gradient(), run, peak, key)
    missed = height - peak.log_density(x) - log_z > 2 * UNDER_COVERED
    return bool(np.any(missed & (log_mass - log_z > np.log(NOTABLE_SHARE))))


def _referred_to(run: Run, peak: Component, key: np.ndarray) -> Run:
    """The run with the peak as its reference, in a chart that suits it."""
    old = run.reference.chart
    new = fit_chart(peak.mean + normal(key, CHART_POINTS, len(peak.mean)) @ peak.factor, run.edges, old)
    peak, metric = (carried(shape, lambda x: rechart(x, run.edges, old, new)) for shape in (peak, run.scout.metric))
    reference = run.reference._replace(chart=new, mixture=run.reference.mixture.put(0, peak))
    return run._replace(reference=reference, scout=run.scout._replace(metric=metric))

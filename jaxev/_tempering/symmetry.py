"""Label switching. Where n parts are exchangeable, the run keeps them in order, and the prior there counts n! times.

One labelling of the modes then stands for all. Only the host does this, because it changes the compiled code.
"""

import numpy as np

from jaxev._arrays import epsilon, split, uniform, update
from jaxev._model.chart import Chart, rechart
from jaxev._model.parts import Parts
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.scout import restarted
from jaxev._tempering.state import Run, Stage

DIP, SEPARATED_SHARE = 3.0, 0.25  # in log density, midway between two labellings; and the share that must have one
MOST_KEYS = 64


def is_due(run: Run) -> bool:
    """Whether the scout has just arrived, in a run that has not been put in order."""
    return run.stage == Stage.SEARCH and run.search.passes == 0 and run.round.number == 0 and run.sort_key < 0


def reduced(target: Target, run: Run) -> Run:
    """The run begun again with its parts in order, if they are exchangeable and their labellings are separate modes."""
    if not target.parts:
        return run
    # The fitted chart treats each part differently, which would hide a symmetry.
    chart = Chart.neutral(len(run.edges.bounded))._replace(standardised=run.reference.chart.standardised)
    x = rechart(np.concatenate(run.chains.x), run.edges, run.reference.chart, chart)
    for parts in target.parts:
        # The scout may yet centre one part of a hierarchy and not another.
        if run.edges.hierarchical[np.ravel(parts.columns)].any():
            continue
        run, key = run.split()
        symmetric, evaluations = _switches_labels(target, parts, x, chart, key)
        run = update(run, evaluations=run.evaluations + evaluations)
        if symmetric:
            keys = parts.keys[:MOST_KEYS]
            log_volumes = [np.log(parts.in_order(key, x, chart).std(0)).sum() for key in keys]
            return restarted(update(run, sort_key=keys[np.argmin(log_volumes)][0]))
    return run


def shuffled(target: Target, chart: Chart, key: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Samples of an ordered target with fair labels, as the model itself would have them."""
    if target.order is None:
        return x
    return target.order[0].relabelled(x, np.argsort(uniform(key, len(x), target.order[0].count)), chart)


def _switches_labels(target: Target, parts: Parts, x: np.ndarray, chart: Chart, key: np.ndarray) -> tuple[bool, int]:
    pair_key, draw_key, shuffle_key = split(key, 3)

    def alike(x: np.ndarray, other: np.ndarray) -> bool:
        first, second = (np.stack(probing.evaluate(target, chart, points)[:2]) for points in (x, other))
        return np.allclose(first, second, rtol=epsilon() ** 0.65, atol=epsilon() ** 0.4)

    some, rows = x[:: len(x) // probing.BATCH], np.arange(probing.BATCH)[:, None]
    pairs = np.argsort(uniform(pair_key, probing.BATCH, parts.count))[:, :2]
    labels = np.tile(np.arange(parts.count), (probing.BATCH, 1))
    labels[rows, pairs] = pairs[:, ::-1]
    swapped = parts.relabelled(some, labels, chart)
    dips = probing.heights(target, chart, some) - probing.heights(target, chart, (some + swapped) / 2)
    if np.mean(dips > DIP) < SEPARATED_SHARE or not alike(some, swapped):
        return False, 4 * probing.BATCH
    # The symmetry must hold everywhere, and not only where the scout is.
    x = np.concatenate([x, probing.draw_prior(target, chart, draw_key, len(x))])
    labels = np.argsort(uniform(shuffle_key, len(x), parts.count))
    return alike(x, parts.relabelled(x, labels, chart)), 4 * probing.BATCH + 2 * len(x)

"""Covering a thin, curved posterior with many flat components at once.

Splitting a broad component gains nothing until the pieces are thin and lie along the sheet, so fitting alone never
gets there. The curvature at a sample gives such a piece directly.
"""

import numpy as np

from jaxev._arrays import uniform, update
from jaxev._model.target import Target
from jaxev._tempering.fitting import Sample, gain, refine, resample
from jaxev._tempering.state import Run
from jaxev._tempering.summits import curvature_cost, gaussian_at

TILES = 16
WORTH_TILING = 2.0  # the variance of log(posterior / reference)
LEAST_GAIN = 0.15  # in held-out log density; every component makes the sweeps slower
FITTING_STEPS = 8


def tiled(target: Target, run: Run, sample: Sample) -> Run:
    """The run with more components where the reference is thinnest, if held-out samples are likelier with them."""
    old, d = run.reference, sample.y.shape[-1]
    count = min(TILES, old.mixture.capacity * 3 // 4 - int(old.mixture.size))
    if count < TILES // 2 or sample.mismatch(old.mixture) < WORTH_TILING:
        return run
    (run, key), (fitting, judging), new = run.split(), sample.split(), old
    for index, chance in enumerate(uniform(key, count)):
        ratio = fitting.log_target - new.mixture.log_density(fitting.y)
        need = np.where(ratio > fitting.mean(ratio), fitting.weight, 0)
        x = old.flow.to_x(fitting.y.reshape(-1, d)[resample(chance, need.ravel(), 1)[0]])[0]
        new = new.with_component(update(gaussian_at(target, run, x)[0], log_weight=-np.log(count + index)))
    before, after = refine(old.mixture, fitting, 2), refine(new.mixture, fitting, FITTING_STEPS)
    better = gain(after.log_density(judging.y), before.log_density(judging.y), judging) > LEAST_GAIN
    evaluations = run.evaluations + count * curvature_cost(target, d)
    return update(run, reference=old._replace(mixture=after) if better else old, evaluations=evaluations)

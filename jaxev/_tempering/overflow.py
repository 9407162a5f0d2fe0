"""Letting a run go on after log L has overflowed far from the posterior."""

import dataclasses

from jaxev._arrays import Array, branch, update, xp
from jaxev._model.faults import is_overflow
from jaxev._model.program import Program
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.state import Run


def excused(target: Target, run: Run, known: Array) -> Run:
    """The run without its fault, if that is an overflow which the points `known` show to be harmless."""

    def log_like(density: Program, x: Array) -> Array:
        return probing.evaluate(dataclasses.replace(target, density=density, order=None), run.reference.chart, x)[1]

    def examined() -> Run:
        others = xp.resize(known, (probing.BATCH, known.shape[-1]))
        harmless = is_overflow(log_like, target.density, run.fault.x, others)
        return update(run, fault=run.fault._replace(found=~harmless), evaluations=run.evaluations + 5 * len(others))

    return branch(run.fault.found, examined, lambda: run)

"""Letting a run go on after log L has overflowed far from the posterior."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxev._engine.compiling import step
from jaxev._engine.points import evaluate
from jaxev._engine.state import POPULATIONS, Run
from jaxev._model.faults import is_overflow
from jaxev._model.program import Program
from jaxev._model.target import Target


def is_found(run: Run) -> Array:
    return run.fault.found


def examine(run: Run, target: Target) -> Run:
    """Forget the fault if it is an overflow that the chains' points show to be harmless. If not, the run ends."""
    free = run._replace(domain=run.domain._replace(order=run.domain.order.lifted()))

    def log_like(density: Program, x: Array) -> Array:
        return evaluate(free, dataclasses.replace(target, density=density), x).log_like

    known = jnp.concatenate(run.chains.point.x[:POPULATIONS])
    return _judged(run, is_overflow(log_like, target.density, run.fault.x, known))


@step
def _judged(run: Run, harmless: Array) -> Run:
    return run.charged(5 * run.batch)._replace(fault=run.fault._replace(found=~harmless, confirmed=~harmless))

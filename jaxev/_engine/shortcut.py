"""For expensive likelihoods: a few maximisations in place of the annealing and the search.

It holds only for one peak that a Gaussian fits. At any sign of more, the run begins again in the ordinary way.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._engine import warm
from jaxev._engine.annealing import carried, particles, recharted
from jaxev._engine.candidates import Trial, are_open, fitted_about
from jaxev._engine.compiling import bookkeeping, step
from jaxev._engine.maximising import maximised
from jaxev._engine.points import FEW, prior_draws
from jaxev._engine.search import offer
from jaxev._engine.state import Run, Start, put
from jaxev._model.chart import Chart, fit_chart
from jaxev._model.target import Target
from jaxev._modes.maximise import Maxima
from jaxev._reference.mixture import Component, Shape

STEPS = 40, 20, 80  # of the maximisations. After each, the curvature at the highest gives the next a better metric


def is_wanted(run: Run) -> Array:
    return run.start == Start.SHORTCUT


def take(run: Run, target: Target, shape: Shape) -> Run:
    x = _starts(run)
    for steps in STEPS:
        run, maxima = maximised(run, target, x, 0, steps)
        run, trial = fitted_about(run, target, _highest(run, maxima))
        run, x = _referred(run, trial), maxima.x
        if steps == STEPS[1]:  # once the peak's width is known, the chart can be made straight there
            chart = _chart(run, trial)
            x, drawn = (recharted(run, target, points, chart) for points in (x, trial.drawn.x))
            run = _in_chart(run, chart, trial.drawn.x, drawn)
    run = warm.resample(run, target, shape)
    maxima = _apart(run, maxima)
    return _checked(offer(run, target, shape, maxima, prior_draws(run, target, run.batch), run.batch))


@bookkeeping
def _starts(run: Run) -> Array:
    """The likeliest draws, and as many others."""
    points = particles(run.chains.point)
    return points.x[jnp.append(jnp.argsort(-points.log_like)[: FEW // 2], np.arange(FEW // 2))]


@bookkeeping
def _highest(_: Run, maxima: Maxima) -> Array:
    return maxima.x[jnp.argmax(maxima.value)]


@bookkeeping
def _chart(run: Run, trial: Trial) -> Chart:
    return fit_chart(trial.drawn.x, run.edges, run.domain.chart)


@step
def _referred(run: Run, trial: Trial) -> Run:
    components = put(run.reference.components, 0, Component.of(trial.gaussian.widened()))
    annealing = run.annealing._replace(metric=trial.gaussian)
    return run._replace(reference=run.reference._replace(components=components), annealing=annealing)


@step
def _in_chart(run: Run, chart: Chart, before: Array, after: Array) -> Run:
    annealing = run.annealing._replace(metric=carried(run.annealing.metric, before, after))
    return run._replace(domain=run.domain._replace(chart=chart), annealing=annealing)


@bookkeeping
def _apart(run: Run, maxima: Maxima) -> Maxima:
    """Without those that were still on their way up, or are far too low to hold any mass."""
    low = maxima.value < maxima.value.max() - jnp.where(maxima.converged, 10 + run.dimension, 1)
    return maxima._replace(value=jnp.where(low, -jnp.inf, maxima.value))


@step
def _checked(run: Run) -> Run:
    order = run.domain.order._replace(tested=jnp.array(True))  # one peak has no labels to switch
    return run._replace(start=jnp.where(are_open(run), Start.AGAIN, run.start), domain=run.domain._replace(order=order))

"""The leg from the prior: draw a population, and temper it to the posterior by sequential Monte Carlo."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine.compiling import bookkeeping, iterate, step
from jaxev._engine.moves import Method
from jaxev._engine.points import evaluate, hasty, prior_draws, reaching
from jaxev._engine.state import POPULATIONS, Chains, Check, Fault, Point, Run, put, rows, select, take
from jaxev._engine.sweep import BLOCK, Block, Task, sweep
from jaxev._model.chart import Chart, fit_chart, rechart
from jaxev._model.external import STAND_IN
from jaxev._model.target import Target
from jaxev._reference.gaussian import Gaussian, Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Shape
from jaxev._statistics import standard_error

ENOUGH_ALIVE = 64
LEAST_ALIVE = 16  # with fewer, other islands of the likelihood may well have been missed
MOST_DRAWS, BATCHES = 2**22, 128  # in all, and in one step
KEPT_SHARE = 0.5  # of the effective population, at each step
LEAST_GROWTH = 1.3  # of β in a step, so that their number does not grow with the dimension
LEAST_ACCEPTANCE = 0.2  # a population that cannot move waits at its temperature
SETTLING_STEPS = 2
MOST_STEPS = 3000
LAG_SIGMAS, LAG_STEPS = 3, 200  # a population that drifts for longer may be following a divergence
# Near a bound other widths often go as a power of the distance, which a flow follows only if the chart is logarithmic.
LEANING = 1.0
STRONG_PULL = 1.35  # the median size of a score where data are three times as precise as a unit normal prior

_PARTICLES = slice(POPULATIONS)


class _Drawing(NamedTuple):
    kept: Point
    alive: Array
    batches: Array
    fault: Fault
    going: Array


def needs_draws(run: Run) -> Array:
    return (run.annealing.alive < ENOUGH_ALIVE) & (run.annealing.draws < MOST_DRAWS)


def is_annealing(run: Run) -> Array:
    return run.annealing.settled <= SETTLING_STEPS


def draw(run: Run, target: Target) -> Run:
    """Draw from the prior, and keep the points that have a likelihood above zero."""

    def more(state: _Drawing) -> _Drawing:
        x = prior_draws(run, target, run.batch, state.batches)
        return _kept_alive(run, state, evaluate(run, target, x, 0.0))

    return _after_draws(run, iterate(lambda state: state.going, more, _before_draws(run)))


@bookkeeping
def _before_draws(run: Run) -> _Drawing:
    return _Drawing(particles(run.chains.point), run.annealing.alive, jnp.zeros((), int), run.fault, jnp.array(True))


@bookkeeping
def _kept_alive(run: Run, state: _Drawing, drawn: Point) -> _Drawing:
    floor = (drawn.log_like == drawn.log_like.min()) & (drawn.log_like < STAND_IN)
    alive = (drawn.log_target > -jnp.inf) & ~(floor & (floor.sum() > 1))
    kept = put(state.kept, jnp.where(alive, state.alive + jnp.cumsum(alive) - 1, run.batch), drawn)
    fault = state.fault.note(drawn.x, jnp.where(jnp.isfinite(drawn.log_prior), drawn.log_like, jnp.nan))
    count, batches = state.alive + alive.sum(), state.batches + 1
    return _Drawing(kept, count, batches, fault, (count < ENOUGH_ALIVE) & (batches < BATCHES) & ~fault.found)


@step
def _after_draws(run: Run, state: _Drawing) -> Run:
    count, draws = state.alive, run.annealing.draws + state.batches * run.batch
    kept = take(state.kept, jnp.arange(run.batch) % jnp.maximum(count, 1))
    low, centre, high = jnp.sort(kept.x, axis=0)[(run.batch * np.array([0.16, 0.5, 0.84])).astype(int)]
    metric = Gaussian.diagonal(centre, jnp.where(high > low, (high - low) / 2, 1), run.rank)
    log_z, variance = jnp.log(count / draws), 1 / count - 1 / draws
    failed = run.assessment.failed.at[Check.NO_SUPPORT].set(count < LEAST_ALIVE)
    return with_particles(run.charged(state.batches * run.batch), kept)._replace(
        fault=state.fault,
        annealing=update(
            run.annealing, draws=draws, alive=count, sweeps=2, log_z=log_z, variance=variance, metric=metric
        ),
        assessment=run.assessment._replace(failed=failed, done=(count == 0) & (draws >= MOST_DRAWS)),
    )


def anneal(run: Run, target: Target, method: Method) -> Run:
    """Take the population to its next temperature, and move it there."""
    run = _resampled(run)
    chart, old = _fitted_chart(run)
    x = recharted(run, target, old, chart)
    run = reaching(run._replace(domain=run.domain._replace(chart=chart)), target, x)
    run = _with_metric(run, old, evaluate(run, target, x, run.annealing.beta))
    draws = jnp.zeros((BLOCK * run.ladders, run.dimension)) if method.textbook else None
    task = Task(run.annealing.sweeps, jnp.array(True), jnp.array(False), jnp.array(True), draws)
    return _after_moves(run, sweep(run, target, method, Shape(False, False, False), task))


@step
def _resampled(run: Run) -> Run:
    state, points, haste = run.annealing, particles(run.chains.point), 0.5**run.annealing.attempt
    rise = _largest_rise(points.log_like - points.log_like.max(), 1 - state.beta, KEPT_SHARE**haste)
    beta = jnp.maximum(state.beta + rise, LEAST_GROWTH**haste * state.beta)
    beta = jnp.where(state.waiting, state.beta, jnp.where((beta > 1 - 1e-6) | (state.steps >= MOST_STEPS), 1, beta))
    log_weight = (beta - state.beta) * points.log_like
    weight = jax.nn.softmax(log_weight)
    state = state._replace(
        beta=beta,
        first_beta=jnp.where(state.steps == 0, beta, state.first_beta),
        steps=state.steps + 1,
        log_z=state.log_z + jax.nn.logsumexp(log_weight) - np.log(run.batch),
        variance=state.variance + weight @ weight - 1 / run.batch,
    )
    return with_particles(run._replace(annealing=state), take(points, systematic(run.keys[1], weight, run.batch)))


def systematic(key: Array, weight: Array, count: int) -> Array:
    """Indices for systematic resampling."""
    chosen = jnp.searchsorted(
        jnp.cumsum(weight), (jnp.arange(count) + jax.random.uniform(key)) / count, method="compare_all"
    )
    return jnp.minimum(chosen, len(weight) - 1 - jnp.argmax(weight[::-1] > 0))


def _largest_rise(excess: Array, remaining: Array, kept_share: Array) -> Array:
    """The largest step in β that keeps this share of the effective population."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        weight = jnp.exp(remaining * jnp.exp(middle) * excess)
        gentle = weight.sum() ** 2 >= kept_share * len(weight) * weight @ weight
        return select(gentle, (middle, bracket[1]), (bracket[0], middle))

    least = jnp.log(jnp.finfo(excess.dtype).tiny) + 8
    return remaining * jnp.exp(jax.lax.fori_loop(0, 18, halve, (least, 0 * least))[1])


@bookkeeping
def _fitted_chart(run: Run) -> tuple[Chart, Array]:
    """A chart that suits the particles, and their coordinates in the old one.

    A hierarchy begins in its non-centred form, which has no funnel while the data say little. Where they turn out to
    say much, the centred form is the simple one.
    """
    points, old = particles(run.chains.point), run.domain.chart
    standardised = old.standardised * (jnp.mean(abs(points.score) > STRONG_PULL, axis=0) < 0.5)
    new = fit_chart(points.x, run.edges, old, LEANING)._replace(standardised=standardised)
    return select(run.annealing.settled == 0, run.domain.order.shared(run.edges.rows, new), old), points.x


def recharted(run: Run, target: Target, x: Array, new: Chart) -> Array:
    """The coordinates that points in the run's chart have in another."""
    x = x if target.centring is None else _centred(target, run.domain.chart, new, x)
    return _rescaled(run, x, new)


@hasty
def _centred(target: Target, old: Chart, new: Chart, x: Array) -> Array:
    assert target.centring is not None
    return jnp.where(old.standardised == new.standardised, x, jax.vmap(target.centring, (0, None, None))(x, old, new))


@bookkeeping
def _rescaled(run: Run, x: Array, new: Chart) -> Array:
    return rechart(x, run.edges, run.domain.chart, new)


def carried(metric: Gaussian, before: Array, after: Array) -> Gaussian:
    """Roughly into a new chart, given some points in both."""
    ratio = after.std(0) / before.std(0)
    return metric._replace(mean=after.mean(0), scale=metric.scale * jnp.where(jnp.isfinite(jnp.log(ratio)), ratio, 1))


@step
def _with_metric(run: Run, before: Array, points: Point) -> Run:
    """`before` are the same points in the chart of the old metric."""
    old = carried(run.annealing.metric, before, points.x)
    # Rounding in a new chart can push a point through a wall.
    points = select(points.log_target > -jnp.inf, points, take(points, jnp.argmax(points.log_target)))
    weight, size = jnp.full(run.batch, 1 / run.batch), jnp.array(run.batch * KEPT_SHARE)
    white = Sample(old.whiten(points.x), old.mix(old.scale * points.score), weight, size)
    # Between separate modes the scores keep the metric near their own widths.
    metric = fit_gaussian(old, white, jnp.ones(run.dimension, bool), run.keys[2], Licence(least=0))
    steps, components = jnp.exp(jnp.log(run.ladder.steps[_PARTICLES]).mean()), run.reference.components
    return with_particles(run.charged(run.batch), points)._replace(
        annealing=run.annealing._replace(metric=metric),
        reference=run.reference._replace(components=components._replace(gaussian=put(components.gaussian, 0, metric))),
        ladder=update(run.ladder, rungs=POPULATIONS, betas=run.annealing.beta, steps=steps),
    )


@step
def _after_moves(run: Run, block: Block) -> Run:
    state = run.annealing
    before, after = (chains.point.log_like[_PARTICLES].ravel() for chains in (run.chains, block.chains))
    middle = jnp.sort(before)[run.batch // 2]
    memory = jnp.mean(jnp.sign(before - middle) * jnp.sign(after - middle))
    waiting = (block.acceptance < LEAST_ACCEPTANCE) & (state.steps < MOST_STEPS)
    sweeps = jnp.clip(state.sweeps + (memory > 0.5) - (memory < 0.3), 1, BLOCK)
    # In many dimensions the population lags behind its temperature, and a fit to it would be wasted.
    lagging = (abs(jnp.mean(after - before)) > LAG_SIGMAS * standard_error(after - before)) & (state.steps < LAG_STEPS)
    settled = jnp.where(waiting | lagging, 0, state.settled + (state.beta == 1))
    run = run.charged(block.evaluations)._replace(chains=block.chains, ladder=run.ladder._replace(steps=block.steps))
    return as_samples(run._replace(annealing=state._replace(sweeps=sweeps, waiting=waiting, settled=settled)))


def as_samples(run: Run) -> Run:
    """The run with its particles as the samples that the reference is next fitted to."""
    samples = put(run.samples, _PARTICLES, take(run.chains, _PARTICLES))
    annealing = run.annealing._replace(particles=particles(run.chains.point).x)
    return run._replace(samples=samples, annealing=annealing, assessment=update(run.assessment, sweeps=POPULATIONS))


# Relatives among the particles share a ladder, which keeps the ladders as good as independent.
def particles(point: Point) -> Point:
    return rows(jax.tree.map(lambda a: a[_PARTICLES].swapaxes(0, 1), point))


def with_particles(run: Run, points: Point) -> Run:
    populations = jax.tree.map(lambda a: a.reshape(-1, POPULATIONS, *a.shape[1:]).swapaxes(0, 1), points)
    none = jnp.zeros_like(populations.log_like)
    return run._replace(chains=put(run.chains, _PARTICLES, Chains.of(populations, none, none)))

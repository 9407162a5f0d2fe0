"""The leg from the prior: draw a population, and temper it to the posterior by sequential Monte Carlo."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine.compiling import compiled, step
from jaxev._engine.points import points_at, prior_draws
from jaxev._engine.state import POPULATIONS, Check, Point, Run, put, rows, select, take
from jaxev._engine.sweep import BLOCK, Block, Task, sweep
from jaxev._model.chart import fit_chart, rechart
from jaxev._model.target import Target
from jaxev._reference.gaussian import Gaussian, Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Shape

ENOUGH_ALIVE = 64
LEAST_ALIVE = 16  # with fewer, other islands of the likelihood may well have been missed
MOST_DRAWS = 2**22
STAND_IN = -1e9  # a plateau of log L below this is the user's way of writing zero
KEPT_SHARE = 0.5  # of the effective population, at each step
LEAST_GROWTH = 1.3  # of β in a step, so that their number does not grow with the dimension
LEAST_ACCEPTANCE = 0.15  # a population that cannot move waits at its temperature
SETTLING_STEPS = 2
MOST_STEPS = 3000
METRIC = Licence(least=0)  # between separate modes the scores keep the metric near their own widths

_PARTICLES = slice(POPULATIONS)


def needs_draws(run: Run) -> Array:
    return (run.annealing.alive < ENOUGH_ALIVE) & (run.annealing.draws < MOST_DRAWS)


def is_annealing(run: Run) -> Array:
    return (run.annealing.settled <= SETTLING_STEPS) & ~needs_draws(run)


def draw(run: Run, target: Target, _: Shape) -> Run:
    """Draw from the prior, and keep the points that have a likelihood above zero."""
    return _kept_alive(run, points_at(target, run.chart, run.annealing.beta, _prior_draws(run, target)))


@compiled
def _prior_draws(run: Run, target: Target) -> Array:
    _, ladders, d = run.chains.point.x.shape
    return prior_draws(target, run.chart, run.keys[1], POPULATIONS * ladders).reshape(-1, ladders, d)


@step
def _kept_alive(run: Run, _: Array, drawn: Point) -> Run:
    drawn, kept = rows(drawn), _in_order(run.chains.point)
    size, before = len(drawn.x), run.annealing.alive
    floor = (drawn.log_like == drawn.log_like.min()) & (drawn.log_like < STAND_IN)
    alive = (drawn.log_like > -jnp.inf) & ~(floor & (floor.sum() > 1))
    count, draws = before + alive.sum(), run.annealing.draws + size
    kept = put(kept, jnp.where(alive, before + jnp.cumsum(alive) - 1, size), drawn)
    kept = take(kept, jnp.arange(size) % jnp.maximum(count, 1))

    low, centre, high = jnp.quantile(kept.x, jnp.array([0.16, 0.5, 0.84]), axis=0)
    metric = Gaussian.diagonal(centre, jnp.where(high > low, (high - low) / 2, 1))
    return update(
        _with_particles(run, kept),
        annealing=update(
            run.annealing,
            draws=draws,
            alive=count,
            sweeps=2,
            log_z=jnp.log(count / draws),
            variance=1 / count - 1 / draws,
            metric=metric,
        ),
        assessment=update(
            run.assessment,
            failed=run.assessment.failed.at[Check.NO_SUPPORT].set(count < LEAST_ALIVE),
            done=(count == 0) & (draws >= MOST_DRAWS),
        ),
        evaluations=run.evaluations + size,
    )


def anneal(run: Run, target: Target, _: Shape) -> Run:
    """Take the population to its next temperature, and move it there."""
    run = _resampled(run)
    run = _with_metric(run, points_at(target, run.chart, run.annealing.beta, run.chains.point.x[_PARTICLES]))
    task = Task(run.keys, run.annealing.sweeps, jnp.array(True), jnp.array(True))
    return _after_moves(
        run, sweep(target, run.chart, run.reference, run.chains, run.ladder, task, Shape(False, False, False))
    )


@step
def _resampled(run: Run, key: Array) -> Run:
    state, particles = run.annealing, _in_order(run.chains.point)
    size = len(particles.x)
    excess = particles.log_like - particles.log_like.max()
    beta = jnp.clip(state.beta + _largest_rise(excess, 1 - state.beta), LEAST_GROWTH * state.beta, None)
    beta = jnp.where(state.waiting, state.beta, jnp.where((beta > 1 - 1e-9) | (state.steps >= MOST_STEPS), 1, beta))
    log_weight = (beta - state.beta) * particles.log_like
    weight = jax.nn.softmax(log_weight)
    chosen = jnp.searchsorted(
        jnp.cumsum(weight), (jnp.arange(size) + jax.random.uniform(key)) / size, method="compare_all"
    )
    particles = take(particles, jnp.minimum(chosen, size - 1))

    chart = select(state.settled == 0, fit_chart(particles.x, run.edges, run.chart), run.chart)
    x = rechart(particles.x, run.edges, run.chart, chart)
    ratio = x.std(0) / particles.x.std(0)
    scale = state.metric.scale * jnp.where(jnp.isfinite(jnp.log(ratio)), ratio, 1)
    state = update(
        state,
        beta=beta,
        steps=state.steps + 1,
        log_z=state.log_z + jax.nn.logsumexp(log_weight, b=1 / size),
        variance=state.variance + weight @ weight - 1 / size,
        metric=state.metric._replace(mean=x.mean(0), scale=scale),
    )
    return _with_particles(run._replace(annealing=state, chart=chart), particles._replace(x=x))


def _largest_rise(excess: Array, remaining: Array) -> Array:
    """The largest step in β that keeps the wanted share of the effective population."""

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        weight = jnp.exp(remaining * jnp.exp(middle) * excess)
        return select(
            weight.sum() ** 2 >= KEPT_SHARE * len(weight) * weight @ weight, (middle, bracket[1]), (bracket[0], middle)
        )

    least = jnp.log(jnp.finfo(excess.dtype).tiny) + 8
    return remaining * jnp.exp(jax.lax.fori_loop(0, 18, halve, (least, 0 * least))[1])


@step
def _with_metric(run: Run, key: Array, particles: Point) -> Run:
    particles, old = _in_order(particles), run.annealing.metric
    size, d = particles.x.shape
    white = Sample(
        old.whiten(particles.x),
        old.mix(old.scale * particles.score),
        jnp.full(size, 1 / size),
        jnp.array(size * KEPT_SHARE),
    )
    metric = fit_gaussian(old, white, jnp.ones(d, bool), key, METRIC)
    steps, components = jnp.exp(jnp.log(run.ladder.steps[_PARTICLES]).mean()), run.reference.components
    return update(
        _with_particles(run, particles),
        annealing=run.annealing._replace(metric=metric),
        reference=run.reference._replace(components=components._replace(gaussian=put(components.gaussian, 0, metric))),
        ladder=update(run.ladder, rungs=POPULATIONS, betas=run.annealing.beta, steps=steps),
        evaluations=run.evaluations + size,
    )


@step
def _after_moves(run: Run, _: Array, block: Block) -> Run:
    state = run.annealing
    before, after = (chains.point.log_like[_PARTICLES].ravel() for chains in (run.chains, block.chains))
    middle = jnp.median(before)
    before, after = jnp.sign(before - middle), jnp.sign(after - middle)
    memory = jnp.mean(before * after)
    waiting = (block.acceptance < LEAST_ACCEPTANCE) & (state.steps < MOST_STEPS)
    sweeps = jnp.clip(state.sweeps + (memory > 0.5) - (memory < 0.3), 1, BLOCK)
    settled = jnp.where(waiting, 0, state.settled + (state.beta == 1))
    return update(
        run,
        chains=block.chains,
        ladder=block.ladder,
        samples=put(run.samples, _PARTICLES, take(block.chains, _PARTICLES)),
        annealing=update(state, sweeps=sweeps, waiting=waiting, settled=settled),
        assessment=update(run.assessment, sweeps=POPULATIONS),
        evaluations=run.evaluations + block.evaluations,
    )


# Relatives among the particles share a ladder, which keeps the ladders as good as independent.
def _in_order(point: Point) -> Point:
    return rows(jax.tree.map(lambda a: a[_PARTICLES].swapaxes(0, 1), point))


def _with_particles(run: Run, particles: Point) -> Run:
    populations = jax.tree.map(lambda a: a.reshape(-1, POPULATIONS, *a.shape[1:]).swapaxes(0, 1), particles)
    return run._replace(chains=run.chains._replace(point=put(run.chains.point, _PARTICLES, populations)))

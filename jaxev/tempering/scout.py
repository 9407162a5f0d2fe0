"""The leg to the prior: draw a population, and anneal it to the posterior."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev.model.chart import Chart, fit_chart, rechart
from jaxev.model.target import Target
from jaxev.tempering.compiled import compiled, select, update
from jaxev.tempering.fitting import match_scores
from jaxev.tempering.kernels import tuned
from jaxev.tempering.mixture import Component
from jaxev.tempering.reference import Reference
from jaxev.tempering.state import BLOCK, POOL_ROWS, Check, Ladder, Pool, Run, Stage
from jaxev.tempering.sweep import Block, Order, sweep

ENOUGH_ALIVE = 64
LEAST_ALIVE = 16  # with fewer, other islands of the likelihood may well have been missed
BATCHES = 64  # of prior draws, in one compiled call
STAND_IN = -1e9  # a plateau of log L below this is the user's way of writing zero
KEPT_SHARE = 0.5  # of the effective population, at each step
SETTLING_STEPS = 2
MAX_STEPS = 3000


@compiled
def draw(target: Target, run: Run) -> Run:
    """Draw from the prior until enough points have a likelihood above zero."""
    run, key = run.split()
    rungs, ladders, d = run.chains.x.shape
    size, chart = rungs * ladders, Chart.neutral(d)

    def batch(carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
        run, found, index = carry
        x = jax.vmap(target.draw, (0, None))(jax.random.split(jax.random.fold_in(key, index), size), chart)
        log_prior, log_like, *_ = jax.vmap(target.evaluate, (0, None))(x, chart)
        floor = (log_like == log_like.min()) & (log_like < STAND_IN)
        alive = jnp.isfinite(log_like) & ~(floor & (floor.sum() > 1))
        found = found.at[jnp.where(alive, run.scout.alive + jnp.cumsum(alive) - 1, size)].set(x, mode="drop")
        scout = update(run.scout, draws=run.scout.draws + size, alive=run.scout.alive + alive.sum())
        fault = run.fault.note(x, ~(log_like < jnp.inf) | ~jnp.isfinite(log_prior))
        return run._replace(scout=scout, fault=fault, evaluations=run.evaluations + size), found, index + 1

    def wanting(run: Run) -> Array:
        return (run.scout.alive < ENOUGH_ALIVE) & ~run.fault.found & (run.scout.draws < run.goal.max_evaluations / 4)

    start = run, run.chains.x.reshape(size, d), jnp.array(0)
    run, found, _ = jax.lax.while_loop(lambda carry: wanting(carry[0]) & (carry[2] < BATCHES), batch, start)

    alive, blank = run.scout.alive, Reference.blank(d)
    population = _as_lanes(found[jnp.arange(size) * jnp.minimum(alive, size) // size], rungs)
    log_z, variance = jnp.log(alive / run.scout.draws), 1 / alive - 1 / run.scout.draws
    scout = update(run.scout, beta=0, steps=0, settled=0, sweeps=0, step_size=0.8, log_z=log_z, variance=variance)
    return update(
        run,
        stage=jnp.where(wanting(run), Stage.DRAW, jnp.where(alive > 0, Stage.ANNEAL, Stage.DONE)),
        chains=run.chains._replace(x=jnp.where(wanting(run), found.reshape(population.shape), population)),
        reference=blank,
        scout=scout,
        failed=run.failed.at[Check.NO_SUPPORT].set(~wanting(run) & (alive < LEAST_ALIVE)),
    )


def anneal(target: Target, run: Run) -> Run:
    """Move the population at its temperature, then take it to the next."""
    ladder, order, key = _orders(run)
    return _cool(run, sweep(target, run.plan, run.reference, ladder, run.chains, order, key))


@compiled
def _orders(run: Run) -> tuple[Ladder, Order, Array]:
    step = run.scout.step_size
    ladder = update(run.ladder, betas=run.scout.beta, steps=step, effort=run.plan.kernel.effort(step))
    return ladder, Order(run.scout.sweeps, jnp.array(True)), run.split()[1]


@compiled
def _cool(run: Run, block: Block) -> Run:
    run, key = run.split()[0].split()
    scout, reference = run.scout, run.reference
    resample_key, stock_key = jax.random.split(key)
    last = jax.tree.map(_as_population, block.last)
    size = len(last.x)

    # A later attempt follows a failed check, so it takes shorter steps.
    rise = _largest_rise(last.log_like, 1 - scout.beta, KEPT_SHARE ** (1 / 2**scout.attempt))
    beta = jnp.where((rise == 1 - scout.beta) | (scout.steps >= MAX_STEPS), 1, scout.beta + rise)
    log_weight = jnp.where(last.log_like > -jnp.inf, (beta - scout.beta) * last.log_like, -jnp.inf)
    weight = jax.nn.softmax(log_weight)
    x = last.x[resample(resample_key, weight, size)]
    finished = scout.settled >= SETTLING_STEPS

    metric = match_scores(reference.mixture.at(0), last.x, last.base_gradient + beta * last.ratio_gradient, weight)
    chart = select(scout.settled > 0, reference.chart, fit_chart(x, run.edges, reference.chart))
    recharted = rechart(x, run.edges, reference.chart, chart)
    metric = _rescaled(metric, x, recharted)

    row = reservoir_row(stock_key, scout.steps, len(scout.stock))
    stock = scout.stock.at[row].set(last.x[jnp.arange(scout.stock.shape[1]) * size // scout.stock.shape[1]], mode="drop")
    charts = jax.tree.map(lambda rows, new: rows.at[row].set(new, mode="drop"), scout.stock_charts, reference.chart)
    acceptance = block.trace.acceptance.sum() / (scout.sweeps * size)
    scout = update(
        scout,
        beta=beta,
        first_beta=jnp.where(scout.steps == 0, beta, scout.first_beta),
        steps=scout.steps + 1,
        settled=scout.settled + (beta == 1),
        sweeps=jnp.where(scout.settled == SETTLING_STEPS - 1, BLOCK // 2, _next_sweeps(scout.sweeps, block)),
        step_size=jnp.where(scout.sweeps > 0, tuned(run.plan.kernel, scout.step_size, acceptance), scout.step_size),
        log_z=scout.log_z + jax.nn.logsumexp(log_weight) - jnp.log(size),
        variance=scout.variance + jnp.sum(weight**2) - 1 / size,
        metric=metric,
        stock=stock,
        stock_charts=charts,
    )
    rows = jnp.arange(POOL_ROWS) % (BLOCK // 2)
    pool = Pool(block.trace.x[rows], block.trace.log_target[rows], 0, 0)
    return update(
        run,
        stage=jnp.where(finished, Stage.TUNE if run.plan.textbook else Stage.REFIT, Stage.ANNEAL),
        evaluations=run.evaluations + block.evaluations,
        reference=reference._replace(chart=chart, mixture=reference.mixture.put(0, metric)),
        chains=run.chains._replace(x=_as_lanes(recharted, len(run.chains.x))),
        scout=scout,
        pool=pool,
        search=update(run.search, passes=0, planned=2 * 4**scout.attempt, finding=False, dismissed=jnp.nan),
        round=update(run.round, number=0, tuning=0, planned=0, mismatch=jnp.inf, bends=0),
    )


def _largest_rise(log_like: Array, remaining: Array, kept_share: Array) -> Array:
    """The largest step in β that keeps this share of the effective population."""
    alive = log_like > -jnp.inf
    excess = jnp.where(alive, log_like - log_like.max(), 0)

    def gentle(rise: Array) -> Array:
        weight = alive * jnp.exp(rise * excess)
        return weight.sum() ** 2 >= kept_share * alive.sum() * jnp.sum(weight**2)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        return select(gentle(remaining * jnp.exp(middle)), (middle, bracket[1]), (bracket[0], middle))

    least = jnp.log(jnp.finfo(excess.dtype).tiny) + 8
    low, _ = jax.lax.fori_loop(0, 18, halve, (least, jnp.zeros_like(least)))
    return jnp.where(gentle(remaining), remaining, remaining * jnp.exp(low))


def _next_sweeps(sweeps: Array, block: Block) -> Array:
    """More sweeps if the last step's left the population's order by likelihood much as it was, fewer if not."""
    before, after = block.trace.log_like[0], block.last.log_like
    memory = jnp.mean(jnp.sign(before - jnp.median(before)) * jnp.sign(after - jnp.median(after)))
    return jnp.where(sweeps == 0, 3, jnp.clip(sweeps + (memory > 0.35) - (memory < 0.2), 2, BLOCK))


def _rescaled(metric: Component, old: Array, new: Array) -> Component:
    """The metric after a change of chart, which stretches each coordinate."""
    scales = new.std(0) / old.std(0)
    scales = jnp.where(jnp.isfinite(jnp.log(scales)), scales, 1)
    return metric._replace(
        mean=new.mean(0),
        factor=metric.factor * scales,
        whitener=metric.whitener / scales[:, None],
        log_volume=metric.log_volume + jnp.sum(jnp.log(scales)),
    )


def resample(key: Array, weight: Array, count: int) -> Array:
    """Systematic resampling: indices in their old order, so that relatives stay together."""
    cumulative = jnp.cumsum(weight)
    return jnp.searchsorted(cumulative, cumulative[-1] * (jnp.arange(count) + jax.random.uniform(key)) / count)


def reservoir_row(key: Array, seen: Array, rows: int) -> Array:
    """Where the next item goes in a fair selection of fixed size; past the end, if it is not to be kept."""
    return jnp.where(seen < rows, seen, jax.random.uniform(key, jnp.shape(seen)) * (seen + 1)).astype(int)


# Relatives in the population share a ladder, which keeps the ladders as good as independent.
def _as_population(lanes: Array) -> Array:
    return lanes.swapaxes(0, 1).reshape(-1, *lanes.shape[2:])


def _as_lanes(population: Array, rungs: int) -> Array:
    return population.reshape(-1, rungs, population.shape[-1]).swapaxes(0, 1)

"""The leg to the prior: draw a population, and anneal it to the posterior."""

import jax

from jaxev._arrays import Array, branch, finite, iterate, log_sum_exp, put, repeat, select, softmax, uniform, update, xp
from jaxev._engine.kernels import tuned
from jaxev._model.chart import Chart, fit_chart, rechart
from jaxev._model.external import STAND_IN
from jaxev._model.target import Target
from jaxev._tempering.fitting import match_scores, resample
from jaxev._tempering.mixture import Component
from jaxev._tempering.probing import draw_prior, evaluate
from jaxev._tempering.reference import Reference
from jaxev._tempering.state import BLOCK, POOL_ROWS, SUMMITS, Check, Pool, Run, Stage
from jaxev._tempering.sweep import Block, sweep

ENOUGH_ALIVE = 64
LEAST_ALIVE = 16  # with fewer, other islands of the likelihood may well have been missed
MAX_DRAWS = 2**22
BATCHES = 64  # of prior draws, in one step
KEPT_SHARE = 0.5  # of the effective population, at each step
DRIFT_SIGMAS = 2.5  # a population that moves more than this has not caught up with its temperature, which then waits
LEAST_ACCEPTANCE = 0.15  # and so it does for one that cannot move
WEAK_PULL, STRONG_PULL = 0.7, 1.5
SETTLING_STEPS = 2
MAX_STEPS = 3000


def draw(target: Target, run: Run) -> Run:
    """Draw from the prior until enough points have a likelihood above zero."""
    rungs, ladders, d = run.chains.x.shape
    size, blank = rungs * ladders, Reference.blank(d, run.reference.chart.standardised)
    chart = blank.chart

    def batch(carry: tuple[Run, Array, Array]) -> tuple[Run, Array, Array]:
        run, found, index = carry
        run, key = run.split()
        x = draw_prior(target, chart, key, size)
        log_prior, log_like, *_ = evaluate(target, chart, x)
        floor = (log_like == log_like.min()) & (log_like < STAND_IN)
        alive = xp.isfinite(log_like) & ~(floor & (floor.sum() > 1))
        found = put(found, xp.where(alive, run.scout.alive + xp.cumsum(alive) - 1, size), x)
        scout = update(run.scout, draws=run.scout.draws + size, alive=run.scout.alive + alive.sum())
        fault = run.fault.note(x, xp.where(xp.isfinite(log_prior), log_like, xp.nan))
        return run._replace(scout=scout, fault=fault, evaluations=run.evaluations + size), found, index + 1

    def wanting(run: Run) -> Array:
        return (run.scout.alive < ENOUGH_ALIVE) & (run.scout.draws < MAX_DRAWS)

    def going(carry: tuple[Run, Array, Array]) -> Array:
        return wanting(carry[0]) & ~carry[0].fault.found & (carry[2] < BATCHES)

    start = run, run.chains.x.reshape(size, d), xp.array(0)
    run, found, _ = iterate(going, batch, start)

    alive = run.scout.alive
    population = _as_lanes(found[xp.arange(size) * xp.minimum(alive, size) // size], rungs)
    log_z, variance = xp.log(alive / run.scout.draws), 1 / alive - 1 / run.scout.draws
    scout = update(run.scout, beta=0, steps=0, settled=0, sweeps=0, step_size=0.8, log_z=log_z, variance=variance)
    return update(
        run,
        stage=xp.where(wanting(run), Stage.DRAW, xp.where(alive > 0, Stage.ANNEAL, Stage.DONE)),
        chains=run.chains._replace(x=xp.where(wanting(run), found.reshape(population.shape), population)),
        reference=blank,
        scout=scout,
        failed=put(run.failed, Check.NO_SUPPORT, ~wanting(run) & (alive < LEAST_ALIVE)),
    )


def anneal(target: Target, run: Run) -> Run:
    """Move the population at its temperature, then take it to the next."""
    run, key = run.split()
    step = run.scout.step_size
    ladder = update(run.ladder, betas=run.scout.beta, steps=step, effort=run.kernel.effort(step))
    block = sweep(target, run._replace(ladder=ladder), key, run.scout.sweeps, annealing=True)
    run = update(run, evaluations=run.evaluations + block.evaluations)

    # A hierarchy begins in its non-centred form, which has no funnel while the data say little. Where they turn out to
    # say much, the centred form is the simple one, and the scout begins again with it.
    chart = run.reference.chart
    pull = branch(chart.standardised.any(), lambda: _data_pull(run, block), lambda: 0 * chart.standardised)
    centred = run.reference._replace(chart=chart._replace(standardised=chart.standardised * (pull < WEAK_PULL)))
    return branch(
        pull.max() > STRONG_PULL, lambda: restarted(run._replace(reference=centred)), lambda: _cool(run, block)
    )


def restarted(run: Run) -> Run:
    return update(run, stage=Stage.DRAW, scout=update(run.scout, draws=0, alive=0))


def _data_pull(run: Run, block: Block) -> Array:
    """On each standardised coordinate, the typical slope of the tempered log L; the prior's is about 0.7."""
    return run.reference.chart.standardised * run.scout.beta * xp.median(abs(block.ratio_gradient), axis=(0, 1))


def _cool(run: Run, block: Block) -> Run:
    run, key = run.split()
    scout, reference, swept = run.scout, run.reference, run.scout.sweeps
    chances = uniform(key, 2)
    before, log_like = _as_population(block.chains.x), _as_population(block.log_like[scout.sweeps])
    size = len(before)

    # A later attempt follows a failed check, so it takes shorter steps.
    rise = _largest_rise(log_like, 1 - scout.beta, KEPT_SHARE ** (1 / 2**scout.attempt))
    memory, drift = _mixing(block.log_like[0], block.log_like[scout.sweeps])
    acceptance = block.acceptance.sum() / (swept * size)
    lagging = (
        (abs(drift) > 0.02 + DRIFT_SIGMAS * xp.sqrt(2 * (1 - memory) / size)) | (acceptance < LEAST_ACCEPTANCE)
    ) & (scout.steps < MAX_STEPS)
    rise = xp.where(lagging, 0, rise)
    beta = xp.where((rise == 1 - scout.beta) | (scout.steps >= MAX_STEPS), 1, scout.beta + rise)
    log_weight = xp.where(log_like > -xp.inf, (beta - scout.beta) * log_like, -xp.inf)
    weight = softmax(log_weight)
    x = before[resample(chances[0], weight, size)]
    finished = (scout.settled >= SETTLING_STEPS) & ~lagging
    settled = xp.where(lagging, 0, scout.settled + (beta == 1))
    sweeps = xp.clip(scout.sweeps + (memory > 0.35) - (memory < 0.2) + 2 * lagging, 2, BLOCK)

    metric = match_scores(
        reference.mixture.at(0), before, _as_population(block.base_gradient + beta * block.ratio_gradient), weight
    )
    charting = (scout.settled == 0) & run.edges.bounded.any()
    chart, x, metric = branch(charting, lambda: _recharted(run, x, metric), lambda: (reference.chart, x, metric))

    row = reservoir_row(chances[1], scout.steps, len(scout.stock))
    stock = put(scout.stock, row, before[xp.arange(scout.stock.shape[1]) * size // scout.stock.shape[1]])
    charts = jax.tree.map(lambda rows, new: put(rows, row, new), scout.stock_charts, reference.chart)
    scout = update(
        scout,
        beta=beta,
        first_beta=xp.where(scout.steps == 0, beta, scout.first_beta),
        steps=scout.steps + 1,
        settled=settled,
        sweeps=xp.where(settled == SETTLING_STEPS, xp.maximum(sweeps, BLOCK // 2), sweeps),
        step_size=xp.where(scout.sweeps > 0, tuned(run.kernel, scout.step_size, acceptance), scout.step_size),
        log_z=scout.log_z + log_sum_exp(log_weight) - xp.log(size),
        variance=scout.variance + xp.sum(weight**2) - 1 / size,
        metric=metric,
        stock=stock,
        stock_charts=charts,
    )
    rows = 1 + xp.arange(POOL_ROWS) % xp.maximum(swept, 1)
    pool = Pool(block.x[rows], block.log_target[rows], 0, 0)
    return update(
        run,
        stage=xp.where(finished, Stage.TUNE if run.plan.textbook else Stage.SEARCH, Stage.ANNEAL),
        reference=reference._replace(chart=chart, mixture=reference.mixture.put(0, metric)),
        chains=run.chains._replace(x=_as_lanes(x, len(run.chains.x))),
        scout=scout,
        pool=pool,
        search=update(
            run.search,
            passes=0,
            planned=2 * 4**scout.attempt,
            finding=False,
            dismissed=xp.nan,
            summits=x[:SUMMITS],
            brief=False,
        ),
        round=update(run.round, number=0, tuning=0, planned=0, mismatch=xp.inf, bends=0, previous=xp.nan, settled=0),
    )


def _largest_rise(log_like: Array, remaining: Array, kept_share: Array) -> Array:
    """The largest step in β that keeps this share of the effective population."""
    alive = log_like > -xp.inf
    excess = xp.where(alive, log_like - log_like.max(), 0)

    def gentle(rise: Array) -> Array:
        weight = alive * xp.exp(rise * excess)
        return weight.sum() ** 2 >= kept_share * alive.sum() * xp.sum(weight**2)

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bracket[0] + bracket[1]) / 2
        return select(gentle(remaining * xp.exp(middle)), (middle, bracket[1]), (bracket[0], middle))

    least = xp.log(xp.finfo(excess.dtype).tiny) + 8
    low, _ = repeat(18, halve, (least, xp.zeros_like(least)))
    return xp.where(gentle(remaining), remaining, remaining * xp.exp(low))


def _mixing(before: Array, after: Array) -> tuple[Array, Array]:
    """From log L before and after some sweeps: how much of their order is kept, and how far they rose, from -1 to 1."""
    middle = xp.median(before)
    before, after = xp.sign(before - middle), xp.sign(after - middle)
    return xp.mean(before * after), xp.mean(after - before)


def _recharted(run: Run, old: Array, metric: Component) -> tuple[Chart, Array, Component]:
    """A chart that suits the population, with the population and the metric in it."""
    chart = fit_chart(old, run.edges, run.reference.chart)
    new = rechart(old, run.edges, run.reference.chart, chart)
    scales = xp.exp(finite(xp.log(new.std(0) / old.std(0))))
    return (
        chart,
        new,
        metric._replace(
            mean=new.mean(0),
            factor=metric.factor * scales,
            whitener=metric.whitener / scales[:, None],
            log_volume=metric.log_volume + xp.sum(xp.log(scales)),
        ),
    )


def reservoir_row(chance: Array, seen: Array, rows: int) -> Array:
    """Where the next item goes in a fair selection of fixed size; past the end, if it is not to be kept."""
    return xp.where(seen < rows, seen, chance * (seen + 1)).astype(int)


# Relatives in the population share a ladder, which keeps the ladders as good as independent.
def _as_population(lanes: Array) -> Array:
    return lanes.swapaxes(0, 1).reshape(-1, *lanes.shape[2:])


def _as_lanes(population: Array, rungs: int) -> Array:
    return population.reshape(-1, rungs, population.shape[-1]).swapaxes(0, 1)

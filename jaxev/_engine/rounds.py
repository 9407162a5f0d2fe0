"""A round of the ladder: tune it for some blocks, then freeze it and measure."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.compiling import bookkeeping, step
from jaxev._engine.moves import Method
from jaxev._engine.points import prior_draws, reaching
from jaxev._engine.state import POPULATIONS, Ladder, Round, Run, put, select, take
from jaxev._engine.sweep import BLOCK, Block, Task, sweep
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape

SPACING = 0.95  # between rungs, in standard deviations of the log weight; half of the swaps are then rejected
FIRST_SWEEPS = 16
FLUSHED = 0.1  # of the states may be left from the last round when measuring begins


def needs_beginning(run: Run) -> Array:
    return ~run.round.begun


def needs_sweeps(run: Run) -> Array:
    return run.round.sums.sweeps < run.round.planned


@step
def begin(run: Run) -> Run:
    planned, empty = jnp.maximum(run.round.planned, FIRST_SWEEPS), jax.tree.map(jnp.zeros_like, run.round.sums)
    tuning = 1 + planned // (16 * BLOCK) + 2 * run.settings.textbook
    round_ = update(
        run.round, number=run.round.number + 1, begun=True, tuning=tuning, planned=planned, lifetime=0, sums=empty
    )
    index, first = np.arange(len(run.ladder.betas)), run.round.number == 0
    chains = take(run.chains, jnp.where(first, index % POPULATIONS, index))
    return run._replace(ladder=select(first, _first_ladder(run), run.ladder), chains=chains, round=round_)


def _first_ladder(run: Run) -> Ladder:
    """One rung above zero, unless the user chose them. From the prior, as many as the annealing took steps."""
    settings, leg, index = run.settings, run.annealing, np.arange(len(run.ladder.betas))
    count = jnp.where(settings.textbook, jnp.clip(leg.steps, 2, len(index) - 1), 1)
    betas = jnp.where(
        index < count, jnp.minimum(leg.first_beta, 0.5) ** ((count - index) / jnp.maximum(count - 1, 1)), 1
    )
    rungs, betas = select(settings.rungs > 0, (settings.rungs, settings.betas), (count + 1, betas.at[0].set(0)))
    steps = run.ladder.steps[0] / jnp.sqrt(jnp.where(settings.textbook & (betas > 0), betas, 1))
    return Ladder(rungs, betas, steps, jnp.where(index < rungs, 0, jnp.inf))


def sample(run: Run, target: Target, method: Method, shape: Shape) -> Run:
    draws = prior_draws(run, target, BLOCK * run.ladders) if method.textbook else None
    block = sweep(run, target, method, shape, Task(*_manner(run), draws))
    run = _recorded(run, block)
    return run if target.depth is None else reaching(run, target, _top_points(run, block))


@bookkeeping
def _top_points(_: Run, block: Block) -> Array:
    return block.top.point.x


@bookkeeping
def _manner(run: Run) -> tuple[Array, Array, Array, Array]:
    return jnp.array(BLOCK, int), run.round.tuning > 0, run.reference.has_flows & run.fitting.steered, jnp.array(False)


def stale_share(run: Run, sweeps: Array) -> Array:
    """The share of the chains whose state has not been replaced from β = 0 in so many sweeps."""
    return jnp.mean(run.chains.age >= sweeps, where=above_zero(run.ladder), dtype=float)


def above_zero(ladder: Ladder) -> Array:
    """For each rung, as a column, whether it is in use and has chains that last."""
    rung = jnp.arange(len(ladder.betas))[:, None]
    return (rung > 0) & (rung < ladder.rungs)


@step
def _recorded(run: Run, block: Block) -> Run:
    round_, ladder = run.round._replace(lifetime=run.round.lifetime + BLOCK), run.ladder._replace(steps=block.steps)
    run = run.charged(block.evaluations)._replace(chains=block.chains, ladder=ladder, round=round_, fault=block.fault)
    sums = mbar.summed(
        ladder.betas, ladder.log_z, ladder.rungs, block.log_weights, block.top.point.log_like - round_.log_like
    )
    ladder, sources, round_ = jax.lax.cond(run.round.tuning > 0, _tuned, _measured, run, block, sums)

    seen = run.round.sums.sweeps + np.arange(BLOCK)
    rows = jnp.where(seen < len(run.samples.age), seen, jax.random.uniform(run.keys[1], (BLOCK,)) * (seen + 1)).astype(
        int
    )
    # Of two sweeps that want one row the later has it, whatever order the device writes in.
    rows = jnp.where(jnp.triu(rows[:, None] == rows, 1).any(1), len(run.samples.age), rows)
    return run._replace(
        ladder=ladder, chains=take(run.chains, sources), round=round_, samples=put(run.samples, rows, block.top)
    )


def _measured(run: Run, _: Block, new: mbar.Sums) -> tuple[Ladder, Array, Round]:
    sums = jax.tree.map(jnp.add, run.round.sums, new)
    earlier = select(2 * run.round.sums.sweeps <= run.round.planned, run.round.sums, run.round.earlier)
    change = jnp.clip(mbar.corrections(sums).mean(0), -2, 2)
    round_ = run.round._replace(sums=mbar.recentred(sums, change), earlier=mbar.recentred(earlier, change))
    return run.ladder._replace(log_z=run.ladder.log_z + change), jnp.arange(len(change)), round_


def _tuned(run: Run, block: Block, sums: mbar.Sums) -> tuple[Ladder, Array, Round]:
    """Respace the rungs if they need it. If not, guess log Z at each."""
    ladder, used, settings = run.ladder, above_zero(run.ladder)[1:, 0], run.settings
    # The distance that each rate stands for between Gaussians.
    gaps = used * 2 * jax.scipy.special.erfinv(jnp.clip(sums.rejection_rates, 0.01, 0.97))
    # Early rounds only feed the fit, for which the top rung is enough.
    most = jnp.minimum(2 ** jnp.where(settings.textbook, 8, jnp.clip(run.round.number - 2, 0, 8)), len(gaps))
    wanted = jnp.clip(jnp.ceil(gaps.sum() / SPACING - 0.55), 1, most).astype(int)
    amiss = (gaps.max() > 1.5 * gaps.sum() / used.sum()) | (abs(wanted - used.sum()) > used.sum() // 4)
    changing = amiss & (run.round.lifetime < 4 * BLOCK + run.round.planned) & (settings.rungs == 0)
    new, sources = respaced(ladder, gaps, wanted)

    rises = jax.vmap(mbar.bridged, (1, 1, 0))(
        block.log_weights[:, :-1], block.log_weights[:, 1:], jnp.diff(ladder.betas)
    )
    guessed = ladder._replace(log_z=jnp.pad(jnp.where(used, jnp.cumsum(jnp.where(used, rises, 0)), jnp.inf), (1, 0)))
    flushing = (stale_share(run, run.round.lifetime) > FLUSHED) & (2 * run.round.lifetime < run.round.planned)
    tuning = jnp.maximum(run.round.tuning - 1, changing | flushing)
    return (
        select(changing, new, guessed),
        jnp.where(changing, sources, np.arange(len(sources))),
        update(run.round, tuning=tuning, log_like=block.top.point.log_like.mean()),
    )


def respaced(ladder: Ladder, gaps: Array, count: Array) -> tuple[Ladder, Array]:
    """`count` rungs above zero, equally far apart by these gaps; and the old rung that each takes its chains from."""
    index, barrier = np.arange(len(ladder.betas)), jnp.pad(jnp.cumsum(gaps), (1, 0))
    goals = barrier[-1] * jnp.minimum(index / count, 1)
    sources = jnp.clip(jnp.sum(barrier < goals[:, None] * (1 - 1e-6), axis=1), 1, ladder.rungs - 1)
    # Between two rungs the distance grows about as log β, and in the first gap about as β.
    logs = jnp.log(ladder.betas + ladder.betas[1])
    logs = logs[sources] - (barrier[sources] - goals) / gaps[sources - 1] * (logs[sources] - logs[sources - 1])
    betas = jnp.where(index < count, (jnp.exp(logs) - ladder.betas[1]).at[0].set(0), 1)
    return update(
        ladder, rungs=count + 1, betas=betas, steps=ladder.steps[sources], log_z=jnp.where(index > count, jnp.inf, 0)
    ), sources

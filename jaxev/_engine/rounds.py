"""A round of the ladder: tune it for some blocks, then freeze it and measure."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine import mbar
from jaxev._engine.compiling import step
from jaxev._engine.state import Chains, Ladder, Round, Run, put, select, take
from jaxev._engine.sweep import BLOCK, Block, Task, sweep
from jaxev._model.target import Target
from jaxev._reference.mixture import Shape

SPACING = 1.2  # between rungs, in standard deviations of the log weight; 60% of swaps are then rejected
ZERO = -1e20  # a log weight below this comes from a zero likelihood, which no spacing would help
FIRST_SWEEPS = 16
FLUSHED = 0.1  # of the states may be left from the last round when measuring begins


def needs_sweeps(run: Run) -> Array:
    return run.round.sums.sweeps < run.round.planned


@step
def begin(run: Run, _: Array) -> Run:
    first = update(run.ladder, rungs=2, betas=jnp.arange(len(run.ladder.betas)) > 0)
    planned, empty = jnp.maximum(run.round.planned, FIRST_SWEEPS), jax.tree.map(jnp.zeros_like, run.round.sums)
    tuning = 1 + planned // (16 * BLOCK)
    round_ = update(
        run.round, number=run.round.number + 1, begun=True, tuning=tuning, planned=planned, lifetime=0, sums=empty
    )
    return run._replace(ladder=select(run.round.number == 0, first, run.ladder), round=round_)


def sample(run: Run, target: Target, shape: Shape) -> Run:
    task = Task(run.keys, jnp.array(BLOCK), run.round.tuning > 0, jnp.array(False))
    return _recorded(run, sweep(target, run.chart, run.reference, run.chains, run.ladder, task, shape))


def stale_share(run: Run) -> Array:
    """The share of the chains whose state has not been replaced from β = 0 since the round began."""
    rung = jnp.arange(len(run.ladder.betas))[:, None]
    return jnp.mean(run.chains.age >= run.round.lifetime, where=(rung > 0) & (rung < run.ladder.rungs), dtype=float)


@step
def _recorded(run: Run, key: Array, block: Block) -> Run:
    round_, evaluations = update(run.round, lifetime=run.round.lifetime + BLOCK), run.evaluations + block.evaluations
    run = update(run, chains=block.chains, ladder=block.ladder, round=round_, evaluations=evaluations)
    sums = _summed(run, block)
    ladder, chains, round_ = jax.lax.cond(run.round.tuning > 0, _tuned, _measured, run, block, sums)

    seen = run.round.sums.sweeps + jnp.arange(BLOCK)
    rows = jnp.where(seen < len(run.samples.age), seen, jax.random.uniform(key, (BLOCK,)) * (seen + 1)).astype(int)
    # Of two sweeps that want one row the later has it, whatever order the device writes in.
    rows = jnp.where(jnp.triu(rows[:, None] == rows, 1).any(1), len(run.samples.age), rows)
    return run._replace(ladder=ladder, chains=chains, round=round_, samples=put(run.samples, rows, block.top))


def _summed(run: Run, block: Block) -> mbar.Sums:
    log_odds = jnp.diff(run.ladder.betas)[:, None] * -jnp.diff(block.log_weights, axis=1)
    counted = (block.log_weights[:, :-1] > ZERO) & _gaps_in_use(run.ladder)[:, None]
    rejected = jnp.where(counted, -jnp.expm1(jnp.minimum(log_odds, 0)), 0)
    excess = block.top.point.log_like - run.round.log_like
    powers, rejections = jnp.stack([excess, excess**2]).sum(1), jnp.stack([rejected, counted]).sum((1, 3))
    return update(block.sums, sweeps=BLOCK, log_like=powers, rejections=rejections)


def _measured(run: Run, _: Block, new: mbar.Sums) -> tuple[Ladder, Chains, Round]:
    sums = jax.tree.map(jnp.add, run.round.sums, new)
    earlier = select(2 * run.round.sums.sweeps <= run.round.planned, run.round.sums, run.round.earlier)
    change = jnp.clip(mbar.corrections(sums).mean(0), -2, 2)
    round_ = run.round._replace(sums=mbar.recentred(sums, change), earlier=mbar.recentred(earlier, change))
    return run.ladder._replace(log_z=run.ladder.log_z + change), run.chains, round_


def _tuned(run: Run, block: Block, sums: mbar.Sums) -> tuple[Ladder, Chains, Round]:
    """Respace the rungs if they need it. If not, guess log Z at each."""
    ladder, used = run.ladder, _gaps_in_use(run.ladder)
    # The distance that each rate stands for between Gaussians.
    gaps = used * 2 * jax.scipy.special.erfinv(jnp.clip(sums.rejection_rates, 0.01, 0.97))
    # Early rounds only feed the fit, for which the top rung is enough.
    most = jnp.minimum(2 ** jnp.clip(run.round.number - 2, 0, 8), len(gaps))
    wanted = jnp.clip(jnp.ceil(gaps.sum() / SPACING - 0.25), 1, most).astype(int)
    amiss = (gaps.max() > 1.5 * gaps.sum() / used.sum()) | (abs(wanted - used.sum()) > used.sum() // 4)
    changing = amiss & (run.round.lifetime < 4 * BLOCK + run.round.planned)
    new, sources = respaced(ladder, gaps, wanted)

    rises = jax.vmap(mbar.bridged, (1, 1, 0))(
        block.log_weights[:, :-1], block.log_weights[:, 1:], jnp.diff(ladder.betas)
    )
    guessed = ladder._replace(log_z=jnp.pad(jnp.where(used, jnp.cumsum(jnp.where(used, rises, 0)), jnp.inf), (1, 0)))
    flushing = (stale_share(run) > FLUSHED) & (2 * run.round.lifetime < run.round.planned)
    tuning = jnp.maximum(run.round.tuning - 1, changing | flushing)
    return (
        select(changing, new, guessed),
        take(run.chains, jnp.where(changing, sources, jnp.arange(len(sources)))),
        update(run.round, tuning=tuning, log_like=block.top.point.log_like.mean()),
    )


def respaced(ladder: Ladder, gaps: Array, count: Array) -> tuple[Ladder, Array]:
    """`count` rungs above zero, equally far apart by these gaps; and the old rung that each takes its chains from."""
    index, barrier = jnp.arange(len(ladder.betas)), jnp.pad(jnp.cumsum(gaps), (1, 0))
    places = jnp.where(index < count, jnp.interp(barrier[-1] * index / count, barrier, index), ladder.rungs - 1)
    # Between two rungs the distance grows about as log β, and in the first gap about as β.
    betas = jnp.exp(jnp.interp(places, index, jnp.log(ladder.betas + ladder.betas[1]))) - ladder.betas[1]
    betas, sources = jnp.where(index < count, betas.at[0].set(0), 1), jnp.maximum(jnp.ceil(places).astype(int), 1)
    return update(
        ladder, rungs=count + 1, betas=betas, steps=ladder.steps[sources], log_z=jnp.where(index > count, jnp.inf, 0)
    ), sources


def _gaps_in_use(ladder: Ladder) -> Array:
    return jnp.arange(1, len(ladder.betas)) < ladder.rungs

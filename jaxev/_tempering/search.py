"""The search for modes that annealing missed: climb from many starts, and cover each new peak with a component."""

from jaxev._arrays import Array, branch, finite, select, split, update, xp
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.covering import Covering, cover
from jaxev._tempering.rescue import rescue
from jaxev._tempering.starts import WORST_COVERED, starts
from jaxev._tempering.state import Run, Search, Stage
from jaxev._tempering.summits import Ends, climb_all, curvature_cost, distinct, several

STARTS = 2048  # the most that one pass can use; quick climbs get through more of them
LAUNCHING_STEPS = 64  # in the first pass; later ones rely more on their choice of starts
PASSES_IF_SEVERAL, MAX_PASSES = 5, 32
RUGGED = 40  # summits of different heights, in one pass


def search(target: Target, run: Run) -> Run:
    """One pass."""
    run, key = run.split()
    start_key, cover_key = split(key, 2)
    frame, d = run.scout.metric, len(run.edges.bounded)
    x, choosing = starts(target, run, start_key, STARTS if d <= 64 else STARTS // 4)
    launching = xp.where(run.search.brief, 0, LAUNCHING_STEPS // xp.where(run.search.passes > 0, 3, 1))
    # A climb may pass through the walls that keep exchangeable parts in order.
    ends, climbing = climb_all(target.ordered_by(-1), run.reference.chart, frame, x, launching)
    ends = ends._replace(x=target.in_order(ends.x, run.reference.chart), height=ends.height + target.log_labellings)
    target = probing.reaching(target, run.reference.chart, ends.x, xp.isfinite(ends.height))
    covering = cover(target, run, x[:WORST_COVERED], ends, cover_key)
    probing_cost = 2 * probing.BATCH + covering.peaks * (curvature_cost(target, d) + 2 * probing.BATCH)

    grown = covering.reference.mixture.size > run.reference.mixture.size
    passes, planned = run.search.passes + 1, xp.maximum(run.search.planned, _passes_wanted(run, ends, covering, grown))
    state = Search(passes, planned, covering.finding, covering.dismissed, distinct(frame, ends), brief=False)
    rescuing = (passes >= planned) & (run.round.number > 0) & ~run.search.brief
    run = update(
        run,
        stage=xp.where(passes < planned, Stage.SEARCH, xp.where(run.round.number == 0, Stage.REFIT, Stage.TUNE)),
        evaluations=run.evaluations + choosing + climbing + probing_cost,
        reference=covering.reference,
        search=state,
        # With a new mode, chains that were drawn in balance no longer are.
        chains=select(grown, run.chains._replace(age=xp.maximum(run.chains.age, 0)), run.chains),
        round=update(run.round, settled=run.round.settled * ~grown),
    )
    return branch(rescuing, lambda: rescue(target, run), lambda: run)


def _passes_wanted(run: Run, ends: Ends, covering: Covering, grown: Array) -> Array:
    """Where there are two summits there may be many, and where there are many there may be a higher one yet."""
    heights = xp.where(ends.converged, ends.height, -xp.inf)
    multimodal = several(run.scout.metric, ends._replace(height=heights)) | (covering.reference.mixture.size > 2)
    rugged = xp.sum(finite(xp.diff(xp.sort(heights))) > 0.05) > RUGGED
    wanted = xp.where(
        rugged & ~run.search.brief, MAX_PASSES, PASSES_IF_SEVERAL * (multimodal & (grown | ~run.search.brief))
    )
    # Each new mode is a reason to look for as long again.
    return xp.maximum(wanted, covering.finding * xp.minimum(2 * (run.search.passes + 1), MAX_PASSES))

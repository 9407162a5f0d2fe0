"""The stages in order, driven from the host or inside a trace."""

import functools
from collections.abc import Callable, Iterator

import jax
from threadpoolctl import ThreadpoolController

from jaxev._arrays import Array, is_host, on_host, update, xp
from jaxev._model.target import Target
from jaxev._tempering import adaptation, growth, judge, probing, rounds, scout, search, shortcut, symmetry, warm
from jaxev._tempering.overflow import excused
from jaxev._tempering.review import Fit
from jaxev._tempering.state import Run, Stage

Step = Callable[[Target, Run], Run]

STAGES: dict[Stage, Step] = {
    Stage.WARM: warm.warm,
    Stage.DRAW: scout.draw,
    Stage.ANNEAL: scout.anneal,
    Stage.BEND: lambda _, run: adaptation.bend(run),
    Stage.REFIT: adaptation.refit,
    Stage.SEARCH: search.search,
    Stage.TUNE: rounds.advance,
    Stage.SAMPLE: rounds.advance,
    Stage.JUDGE: lambda _, run: judge.judge(run),
}
HOST_STAGES = STAGES | {Stage.GROW: lambda _, run: growth.grown(run), Stage.SHORTCUT: shortcut.shortcut}

_thread_pools = functools.cache(ThreadpoolController)


def steps(target: Target, run: Run) -> Iterator[Run]:
    """The run after each step, until it is done, finds a fault in the model, or has spent its evaluations."""
    target = jax.device_put(target)
    while _may_continue(run):
        # BLAS's idle threads spin, and starve the compiled blocks; only large matrices repay them.
        with on_host(), _thread_pools().limit(limits=1 if len(run.edges.bounded) <= 512 else None, user_api="blas"):
            near = within_reach(target, run)
            run = symmetry.reduced(near, run) if symmetry.is_due(run) else run
            run = HOST_STAGES[Stage(int(run.stage))](near.ordered_by(int(run.sort_key)), run)
            run = excused(near, run, run.chains.x[-1])
        yield run


def complete(target: Target, run: Run, resumed: bool) -> Run:
    """The same steps as pure JAX. Shapes cannot change here, so a ladder that wants more rungs runs longer instead."""

    def repeated(step: Step, run: Run) -> Run:
        stages = xp.array([stage for stage in STAGES if STAGES[stage] is step])
        return jax.lax.while_loop(
            lambda run: (run.stage == stages).any() & _may_continue(run),
            lambda run: step(within_reach(target, run), run),
            run,
        )

    def one_pass(run: Run) -> Run:
        # A loop for each step, not one switch: under vmap a switch would run them all every time.
        for step in dict.fromkeys(STAGES[stage] for stage in STAGES if resumed or stage is not Stage.WARM):
            run = repeated(step, run)
        run = excused(within_reach(target, run), run, run.chains.x[-1])
        return update(run, stage=xp.where(run.stage == Stage.GROW, Stage.REFIT, run.stage))

    return jax.lax.while_loop(_may_continue, one_pass, run)


def within_reach(target: Target, run: Run) -> Target:
    """The target, with a guarded likelihood kept to the prior's bulk and to where the run has found mass."""
    if target.depth is None:
        return target
    chart, flow, mixture = run.reference
    x = xp.concatenate([run.chains.x[-1], flow.to_x(mixture.components.mean)[0]])
    begun = (run.stage != Stage.DRAW) & (run.stage != Stage.SHORTCUT)
    in_use = xp.arange(len(x)) < len(x) - mixture.capacity + mixture.size
    return probing.reaching(target.down_to(xp.zeros(())), chart, x, begun & in_use)


def fit_of(target: Target, run: Run) -> Fit:
    near = within_reach(target, run).ordered_by(int(run.sort_key) if is_host() else -1)
    several = (run.reference.mixture.size > 1) & (run.stage == Stage.DONE)
    return Fit(near, run.reference.chart, run.key, run.reference.log_density, several, run.judged > 0, run.frugal)


def _may_continue(run: Run) -> Array:
    affordable = (run.evaluations < run.goal.max_evaluations) | (run.stage == Stage.JUDGE)
    return (run.stage != Stage.DONE) & ~run.fault.found & affordable

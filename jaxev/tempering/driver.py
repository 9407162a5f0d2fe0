"""The stages in order, driven from the host or inside a trace."""

import functools
from collections.abc import Callable, Iterator

import jax
from threadpoolctl import ThreadpoolController

from jaxev.arrays import Array, on_host, update, xp
from jaxev.model.target import Target
from jaxev.tempering import adaptation, growth, judge, rounds, scout, search, shortcut, symmetry, warm
from jaxev.tempering.state import Run, Stage

STAGES: dict[Stage, Callable[[Target, Run], Run]] = {
    Stage.WARM: warm.warm,
    Stage.DRAW: scout.draw,
    Stage.ANNEAL: scout.anneal,
    Stage.BEND: lambda _, run: adaptation.bend(run),
    Stage.REFIT: adaptation.refit,
    Stage.SEARCH: search.search,
    Stage.TUNE: rounds.tune,
    Stage.SAMPLE: rounds.sample,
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
            run = symmetry.reduced(target, run) if symmetry.is_due(run) else run
            run = HOST_STAGES[Stage(int(run.stage))](target.ordered_by(int(run.sort_key)), run)
        yield run


def complete(target: Target, run: Run, resumed: bool) -> Run:
    """The same steps as pure JAX. Shapes cannot change here, so a ladder that wants more rungs runs longer instead."""

    def repeated(stage: Stage, run: Run) -> Run:
        return jax.lax.while_loop(
            lambda run: (run.stage == stage) & _may_continue(run), lambda run: STAGES[stage](target, run), run
        )

    def one_pass(run: Run) -> Run:
        # A loop for each stage, not one switch: under vmap a switch would run every stage at every step.
        for stage in (stage for stage in STAGES if resumed or stage is not Stage.WARM):
            run = repeated(stage, run)
        return update(run, stage=xp.where(run.stage == Stage.GROW, Stage.REFIT, run.stage))

    return jax.lax.while_loop(_may_continue, one_pass, run)


def _may_continue(run: Run) -> Array:
    affordable = (run.evaluations < run.goal.max_evaluations) | (run.stage == Stage.JUDGE)
    return (run.stage != Stage.DONE) & ~run.fault.found & affordable

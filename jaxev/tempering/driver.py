"""The stages in order, driven from the host or inside a trace."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from jaxev.arrays import Array, on_host, update, xp
from jaxev.model.target import Target
from jaxev.tempering import adaptation, judge, rounds, scout, search, warm
from jaxev.tempering.state import Run, Stage, new_run

STAGES: dict[Stage, Callable[[Target, Run], Run]] = {
    Stage.WARM: warm.warm,
    Stage.DRAW: scout.draw,
    Stage.ANNEAL: scout.anneal,
    Stage.BEND: lambda _, run: adaptation.bend(run),
    Stage.REFIT: lambda _, run: adaptation.refit(run),
    Stage.SEARCH: search.search,
    Stage.TUNE: rounds.tune,
    Stage.SAMPLE: rounds.sample,
    Stage.JUDGE: lambda _, run: judge.judge(run),
}

_thread_pools = functools.cache(ThreadpoolController)


def steps(target: Target, run: Run) -> Iterator[Run]:
    """The run after each step, until it is done, finds a fault in the model, or has spent its evaluations."""
    target = jax.device_put(target)
    while _may_continue(run):
        # BLAS's idle threads spin, and starve the compiled blocks; only large matrices repay them.
        with on_host(), _thread_pools().limit(limits=1 if len(run.edges.bounded) <= 512 else None, user_api="blas"):
            run = _grown(run) if run.stage == Stage.GROW else STAGES[Stage(int(run.stage))](target, run)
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


def _grown(run: Run) -> Run:
    """The run with twice the rungs."""
    betas, step_sizes = rounds.respaced(run.ladder, 2 * len(run.ladder.betas))
    blank = new_run(run.plan, run.goal, run.edges, run.key, betas)
    return run._replace(
        stage=np.array(int(Stage.TUNE if run.plan.textbook else Stage.REFIT)),
        ladder=blank.ladder._replace(steps=step_sizes, effort=run.ladder.effort),
        chains=jax.tree.map(lambda a: a.repeat(2, axis=0), run.chains),
        pool=jax.tree.map(lambda a: a.repeat(2, axis=1), run.pool),
        round=run.round._replace(anchor=blank.round.anchor, tally=blank.round.tally, earlier=blank.round.earlier),
    )

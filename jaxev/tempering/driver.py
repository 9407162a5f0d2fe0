"""The stages in order, driven from the host or inside a trace."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev.model.target import Target
from jaxev.tempering import adaptation, judge, rounds, scout, search
from jaxev.tempering.compiled import compiled, update
from jaxev.tempering.state import Run, Stage, new_run

STAGES: dict[Stage, Callable[[Target, Run], Run]] = {
    Stage.DRAW: scout.draw,
    Stage.ANNEAL: scout.anneal,
    Stage.BEND: lambda _, run: adaptation.bend(run),
    Stage.REFIT: lambda _, run: adaptation.refit(run),
    Stage.SEARCH: search.search,
    Stage.TUNE: rounds.tune,
    Stage.SAMPLE: rounds.sample,
    Stage.JUDGE: lambda _, run: judge.judge(run),
}


def steps(target: Target, run: Run) -> Iterator[Run]:
    """The run after each compiled step, until it is done, finds a fault in the model, or has spent its evaluations."""
    while _may_continue(jax.device_get(_vitals(run))):
        stage = Stage(int(run.stage))
        run = jax.block_until_ready(_grown(run) if stage is Stage.GROW else STAGES[stage](target, run))
        yield run


def complete(target: Target, run: Run) -> Run:
    """The same steps as pure JAX. Shapes cannot change here, so a ladder that wants more rungs runs longer instead."""

    def one_pass(run: Run) -> Run:
        # A loop for each stage, not one switch: under vmap a switch would run every stage at every step.
        for stage, step in STAGES.items():
            run = jax.lax.while_loop(
                lambda run, stage=stage: (run.stage == stage) & _may_continue(_vitals(run)),  # type: ignore[misc]
                lambda run, step=step: step(target, run),  # type: ignore[misc]
                run,
            )
        return update(run, stage=jnp.where(run.stage == Stage.GROW, Stage.REFIT, run.stage))

    return jax.lax.while_loop(lambda run: _may_continue(_vitals(run)), one_pass, run)


def _vitals(run: Run) -> tuple[Array, ...]:
    return run.stage, run.fault.found, run.evaluations, run.goal.max_evaluations


def _may_continue(vitals: tuple[Array, ...]) -> Array:
    stage, faulty, evaluations, budget = vitals
    return (stage != Stage.DONE) & ~faulty & ((evaluations < budget) | (stage == Stage.JUDGE))


def _grown(run: Run) -> Run:
    """The run with twice the rungs."""
    blank = new_run(run.plan, run.goal, run.edges, run.key, np.zeros(2 * len(run.ladder.betas)))
    return _transplant(run, blank)


@compiled
def _transplant(run: Run, blank: Run) -> Run:
    betas, step_sizes = rounds.respaced(run.ladder, len(blank.ladder.betas))
    sized = {name: getattr(blank.round, name) for name in ("anchor", "tally", "earlier")}
    grown = run._replace(
        ladder=update(blank.ladder, betas=betas, steps=step_sizes, effort=run.ladder.effort),
        chains=jax.tree.map(lambda a: jnp.repeat(a, 2, axis=0), run.chains),
        pool=jax.tree.map(lambda a: jnp.repeat(a, 2, axis=1), run.pool),
        round=run.round._replace(**sized),
    )
    return update(grown, stage=Stage.TUNE if run.plan.textbook else Stage.REFIT)

"""Giving the reference a component wherever a point shows mass that it misses.

A Gaussian is fitted about the point, to the scores at its own draws, until it settles: at a mode, or as one tile of a
curved ridge. Its draws then show how much mass is there, and whether the reference lacks it.
"""

import dataclasses
import operator

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import update
from jaxev._engine.adaptation import mismatch
from jaxev._engine.compiling import compiled, step
from jaxev._engine.points import points_at
from jaxev._engine.state import POPULATIONS, Point, Run, rows, select
from jaxev._model.target import Target
from jaxev._reference.gaussian import Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Component, Shape

DIFFERENCE = 1e-6  # the first draws are this much narrower, so that their scores give the curvature at the point
LICENCE = Licence(least=0, most=4, stride=2)
MOST_ITERATIONS = 14  # in which a width can grow a hundred million times
UNDER_COVERED = 1.0  # a log weight above log Z by this much
MOST_DISMISSALS = 6
NEGLIGIBLE_SHARE, NOTABLE_SHARE = 1e-5, 1e-3
MOST_PASSES = 32
SETTLED = 0.05  # the variance of the log ratio of two successive fits

_CHANGING = operator.attrgetter("reference", "search", "candidates")


def are_open(run: Run) -> Array:
    return run.candidates.open.any()


def with_next_candidate(run: Run) -> Run:
    """The highest of those that the reference still covers too thinly."""
    state, search = run.candidates, run.search
    open_ = (
        state.open
        & (state.log_target - state.log_q > search.log_z + UNDER_COVERED)
        & (state.dismissals < MOST_DISMISSALS)
    )
    best = jnp.argmax(jnp.where(open_, state.log_target, -jnp.inf))
    return run._replace(
        candidates=update(state, open=open_, trial=run.annealing.metric._replace(mean=state.x[best]), iterations=0)
    )


def examine(run: Run, target: Target, shape: Shape) -> Run:
    """One step of the fit."""
    return _refined(run, points_at(target, run.chart, jnp.ones(()), _draws(run)), shape)


def _noise(run: Run) -> tuple[Array, Array]:
    """This step's unit normal points, and the factor that they are drawn with."""
    _, ladders, d = run.chains.point.x.shape
    return jax.random.normal(run.keys[1], (POPULATIONS * ladders, d)), jnp.where(
        run.candidates.iterations == 0, DIFFERENCE, 1
    )


@compiled
def _draws(run: Run) -> Array:
    trial, (z, factor) = run.candidates.trial, _noise(run)
    return (trial.mean + factor * trial.scale * trial.mix(z)).reshape(POPULATIONS, -1, len(trial.mean))


@step
def _refined(run: Run, key: Array, drawn: Point, shape: Shape) -> Run:
    state, drawn, (z, factor) = run.candidates, rows(drawn), _noise(run)
    old, alive, (count, d) = state.trial, drawn.log_like > -jnp.inf, z.shape
    weight, score = alive / alive.sum(), old.mix(old.scale * drawn.score)
    slope = weight @ score
    white = Sample(z - (weight @ z) * (1 - factor), slope + (score - slope) / factor, weight, jnp.array(count, float))
    new = fit_gaussian(old, white, jnp.ones(d, bool), key, LICENCE)

    log_weight = drawn.log_target - old.log_density(drawn.x)
    variance = mismatch(log_weight, alive)
    change = jnp.var(new.log_density(drawn.x) - old.log_density(drawn.x))
    settled = (state.iterations > 0) & (change < SETTLED + variance / 2) & (new.log_volume < old.log_volume + 0.5)
    run = update(run, evaluations=run.evaluations + count)

    def decided() -> Run:
        log_mass = jnp.minimum(log_weight.mean(where=alive) + variance / 2, log_weight.max()) + jnp.log(alive.mean())
        reference = run.reference.pared(dataclasses.replace(shape, several=True))
        excess = jnp.median(drawn.log_target - reference.log_density(drawn.x)) - run.search.log_z
        # Where this Gaussian fits badly too, its draws' weights say little against the reference.
        return with_next_candidate(
            _decided(run, log_mass - run.search.log_z, excess > UNDER_COVERED + jnp.minimum(variance, d))
        )

    onward = run._replace(candidates=update(state, trial=new, iterations=state.iterations + 1))
    # Only what may change passes through the branches, so that the rest is not copied.
    reference, search, state = jax.lax.cond(
        settled | (state.iterations + 1 >= MOST_ITERATIONS), lambda: _CHANGING(decided()), lambda: _CHANGING(onward)
    )
    return run._replace(reference=reference, search=search, candidates=state)


def _decided(run: Run, log_share: Array, uncovered: Array) -> Run:
    """Add the trial to the reference, or dismiss it; and close the candidates that it stands for."""
    state, search, d = run.candidates, run.search, len(run.edges.bounded)
    massive, notable = log_share > jnp.log(NEGLIGIBLE_SHARE), uncovered & (log_share > jnp.log(NOTABLE_SHARE))
    added = uncovered & massive & (run.reference.size < run.reference.capacity)
    component = Component.of(state.trial.widened())._replace(log_weight=jnp.clip(log_share, jnp.log(NOTABLE_SHARE), 20))
    search = update(
        search,
        log_z=search.log_z + jnp.where(added, jnp.logaddexp(0, log_share), 0),
        finding=search.finding | (notable & ((search.passes > 1) | ~added)),
        # Each new mode is a reason to look for as long again.
        planned=jnp.maximum(search.planned, (notable & added) * jnp.minimum(2 * search.passes + 2, MOST_PASSES)),
    )

    best = jnp.argmax(jnp.where(state.open, state.log_target, -jnp.inf))
    inside = jnp.sum(state.trial.whiten(state.x) ** 2, axis=1) < d + 4 * d**0.5 + 4
    # Peaks of one height are usually copies, so one that is dismissed speaks for those that are covered as well.
    copies = (abs(state.log_target - state.log_target[best]) < 1e-4) & (
        ~massive | (state.log_q > state.log_q[best] - 0.5)
    )
    log_q = jnp.logaddexp(state.log_q, component.log_weight + state.trial.log_density(state.x))
    state = update(
        state,
        open=state.open.at[best].set(False) & ~inside & ~(copies & ~added),
        log_q=jnp.where(added, log_q - jnp.logaddexp(0, component.log_weight), state.log_q),
        dismissals=state.dismissals + ~added,
    )
    return run._replace(
        reference=select(added, run.reference.add(component), run.reference), search=search, candidates=state
    )

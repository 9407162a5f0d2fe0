"""Training the flow of one component, on the samples and on probes that the model is evaluated at."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._arrays import varied
from jaxev._engine.adaptation import pool
from jaxev._engine.candidates import NOVEL
from jaxev._engine.compiling import bookkeeping, compiled, iterate, step
from jaxev._engine.points import Count, evaluate, joined
from jaxev._engine.state import Point, Run
from jaxev._model.target import Target
from jaxev._reference import training
from jaxev._reference.fitting import Pool, shares
from jaxev._reference.gaussian import Sample
from jaxev._reference.mixture import Component, Mixture, Shape
from jaxev._reference.training import Training

CHECKING = 4  # batches of probes, after each training
GROWING = 0.04  # the share of the mass that is newly covered, over the target error
MOST_TURNS = 8
MEMORY = 0.7  # of earlier trainings' figures for that mass. One is so noisy that a run would stop on a lucky one
BEYOND = 1.3  # the mass beyond a flow's edge over that at it: a rough figure, from latent series with known answers


def need_training(run: Run) -> Array:
    return run.fitting.untrained.any()


def train(run: Run, target: Target, shape: Shape) -> Run:
    shape = dataclasses.replace(shape, flowing=True)
    mixture, old, start, sample, state = _begun(run, shape)

    def advance(state: Training) -> Training:
        x, log_q = _probes(start, state, run.keys, 0, Count(run.batch))
        return _advanced(mixture, old, start, sample, state, evaluate(run, target, x), log_q, run.keys)

    state = iterate(lambda state: state.going, advance, state)
    batches = [_probes(start, state, run.keys, index, Count(run.batch)) for index in range(CHECKING)]
    x, log_q = joined(batches, Count(CHECKING * run.batch))
    return _adopted(run, shape, start, sample, state, evaluate(run, target, x), log_q)


@bookkeeping
def _begun(run: Run, shape: Shape) -> tuple[Mixture, Component, Component, Sample, Training]:
    mixture, points = run.reference.pared(shape), pool(run)
    old = mixture.at(jnp.argmax(run.fitting.untrained))
    sample, _ = shares(mixture, points)(old)
    assert old.flow is not None
    start = jax.lax.cond(old.flow.selector.any(), lambda: old, lambda: training.with_hyperparameters(old, sample))
    return mixture, old, start, sample, training.begun(start, sample.weight * ~points.held_out)


@compiled
def _probes(start: Component, state: Training, keys: Array, index: int, count: Count) -> tuple[Array, Array]:
    return training.probes(start, state, varied(keys[1], state.stage + index), count.value)


@compiled
def _advanced(
    mixture: Mixture,
    old: Component,
    start: Component,
    sample: Sample,
    state: Training,
    probes: Point,
    log_q: Array,
    keys: Array,
) -> Training:
    own, _ = shares(mixture, Pool(probes.x, probes.score, probes.log_target, jnp.array(False)))(old)
    return training.advanced(start, state, sample, own, probes.log_target - log_q, keys[2])


@step
def _adopted(
    run: Run, shape: Shape, start: Component, sample: Sample, state: Training, probes: Point, log_q: Array
) -> Run:
    index, search, old = jnp.argmax(run.fitting.untrained), run.search, run.reference.pared(shape)
    mixture = old.put(index, training.better(start, state, sample, pool(run).held_out))
    thin = search.postponed - mixture.log_density(search.postponed_x) > search.log_z + NOVEL
    search = search._replace(postponed=jnp.where(thin, search.postponed, -jnp.inf))

    # A flow reaches down a tail only a little further each time, and shows the Gaussian's true axes as it goes. So the
    # two are fitted in turn, for as long as that covers mass which the last reference missed.
    missed = probes.log_target - old.log_density(probes.x) > search.log_z + NOVEL
    masses = jnp.exp(jnp.fmin(probes.log_target - log_q - search.log_z, NOVEL)) * (probes.log_target > -jnp.inf)
    untrained = run.fitting.untrained.at[index].set(False)
    growing = run.fitting.steered & (jnp.mean(masses * missed) > GROWING * run.goal.error)
    again = ~untrained.any() & (growing | ~old.has_flows) & (run.fitting.turns < MOST_TURNS)
    memory = MEMORY * Mixture.of(old.at(index), 1).has_flows
    unseen = memory * run.fitting.unseen[index] + (1 - memory) * _unseen(mixture.at(index), probes, masses)
    unseen = run.fitting.unseen.at[index].set(unseen)
    turns = jnp.where(untrained.any(), run.fitting.turns, again * (run.fitting.turns + 1))
    fitting = run.fitting._replace(due=again, unseen=unseen, untrained=untrained, turns=turns)
    run = run.charged((state.stage + CHECKING) * run.batch)
    return run._replace(reference=run.reference.with_parts(mixture), fitting=fitting, search=search)


def _unseen(component: Component, probes: Point, masses: Array) -> Array:
    """Roughly the share of the mass that lies further down a tail than the flow follows, where no chain may go.

    It is judged by the mass at the edge, where the scores begin to disagree with the flow's.
    """
    assert component.flow is not None
    white = training.whitened(component, Sample(probes.x, probes.score, masses, jnp.zeros(())))
    misfit = (white.x + white.score) ** 2 @ component.flow.others
    typical = jnp.exp(masses @ jnp.log(misfit + 1e-9) / masses.sum())
    return BEYOND * jnp.mean(masses * (misfit > 3 + 4 * typical))

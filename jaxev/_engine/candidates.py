"""Giving the reference a component wherever a point shows mass that it misses.

A Gaussian is fitted about the point, to the scores at its own draws, until it settles: at a mode, or as one tile of a
curved ridge. Its draws then show how much mass is there, and whether the reference lacks it.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import epsilon, varied
from jaxev._engine.adaptation import WORTH_SHAPING, mismatch
from jaxev._engine.compiling import bookkeeping, iterate, step, when
from jaxev._engine.points import FEW, Count, evaluate, score_cost, with_scores
from jaxev._engine.state import Candidates, Point, Run, Search, put, select
from jaxev._model.target import Target
from jaxev._reference import splitting
from jaxev._reference.gaussian import Gaussian, Licence, Sample, fit_gaussian
from jaxev._reference.mixture import Component, Shape

LICENCE = Licence(least=0, most=4, stride=2)
MOST_ITERATIONS = 14  # in which a width can grow a hundred million times
UNDER_COVERED, NOVEL = 1.0, 4.0  # a log weight above log Z by this much; and one that no chain would come across
MOST_WASTED = 48  # iterations in one pass. Those about a point that is no maximum count four times
NEGLIGIBLE_SHARE, NOTABLE_SHARE = 1e-5, 1e-3
MOST_PASSES = 32
LEAST_GAIN = 0.4  # in log mass or volume, for another iteration; doubling one width gains 0.7
SETTLED = 0.05  # the variance of the log ratio of two successive fits


class Trial(NamedTuple):
    gaussian: Gaussian
    iterations: Array
    going: Array
    log_mass: Array  # the median log weight of the last draws, which is a rough lower bound
    drawn: Point  # from the Gaussian


class _Verdict(NamedTuple):
    component: Component  # its weight is relative to the reference's
    place: Array  # in the reference
    wanted: Array
    novel: Array  # it holds a notable share of the mass, where no chain would go
    partner: Array  # the component that is most like it
    may_split: Array


def _wanting(run: Run) -> Array:
    state = run.candidates
    thin = state.log_target - state.log_q > run.search.log_z + UNDER_COVERED
    return state.open & thin & (state.wasted < MOST_WASTED * (1 + state.converged))


def are_open(run: Run) -> Array:
    return _wanting(run).any()


def _best(run: Run) -> Array:
    return jnp.argmax(jnp.where(_wanting(run), run.candidates.log_target, -jnp.inf))


def examine(run: Run, target: Target, shape: Shape) -> Run:
    """The highest of the points that the reference still covers too thinly."""
    run, trial = fitted_about(run, target, _best_point(run))
    search, candidates, verdict = _judged(run, dataclasses.replace(shape, several=True), trial)
    run = run._replace(search=search, candidates=candidates)
    return _adopted(*when(verdict.may_split, lambda both: _split(*both, target), (run, verdict)))


@bookkeeping
def _best_point(run: Run) -> Array:
    return run.candidates.x[_best(run)]


def fitted_about(run: Run, target: Target, x: Array) -> tuple[Run, Trial]:
    width = run.ladders if target.differentiable else FEW
    count = min(width * -(-(2 * run.dimension + 24) // width), run.batch)
    # The first draws are this much narrower, so that their scores give the curvature at the point.
    difference = epsilon() ** (0.38 if target.differentiable else 0.25)

    def refine(trial: Trial) -> Trial:
        x, z = _draws(run, trial, difference)
        return _refined(run, trial, with_scores(run, target, x, trial.gaussian), z, difference)

    trial = iterate(lambda trial: trial.going, refine, _first_trial(run, x, Count(count)))
    return run.charged(trial.iterations * (count * score_cost(run, target))), trial


@bookkeeping
def _first_trial(run: Run, x: Array, count: Count) -> Trial:
    rows, values = jnp.zeros((count.value, len(x))), jnp.zeros(count.value)
    drawn = Point(rows, values, values, rows)
    return Trial(
        run.annealing.metric._replace(mean=x), jnp.zeros((), int), jnp.array(True), jnp.array(-jnp.inf, float), drawn
    )


@bookkeeping
def _draws(run: Run, trial: Trial, difference: Array) -> tuple[Array, Array]:
    z, gaussian = (
        jax.random.normal(varied(run.keys[1], trial.iterations), trial.drawn.x.shape),
        trial.gaussian,
    )
    return gaussian.mean + jnp.where(trial.iterations == 0, difference, 1) * gaussian.scale * gaussian.mix(z), z


@bookkeeping
def _refined(run: Run, trial: Trial, drawn: Point, z: Array, difference: Array) -> Trial:
    old, alive, factor = trial.gaussian, drawn.log_target > -jnp.inf, jnp.where(trial.iterations == 0, difference, 1)
    weight, score = alive / alive.sum(), old.mix(old.scale * drawn.score)
    slope = weight @ score
    white = Sample(z - (weight @ z) * (1 - factor), slope + (score - slope) / factor, weight, jnp.array(len(z), float))
    new = fit_gaussian(old, white, jnp.ones(run.dimension, bool), run.keys[2], LICENCE)

    log_weight = drawn.log_target + jnp.sum(z**2, axis=1) / 2 + old.log_volume
    log_mass = jnp.where(trial.iterations > 0, jnp.sort(log_weight)[len(z) - (alive.sum() + 1) // 2], -jnp.inf)
    change = jnp.var(jnp.sum(new.whiten(drawn.x) ** 2 - z**2, axis=1) / 2)
    still = (change < SETTLED + mismatch(log_weight, alive) / 2) & (new.log_volume < old.log_volume + LEAST_GAIN)
    settled = (trial.iterations > 0) & (still | ~(log_mass > trial.log_mass + LEAST_GAIN))
    going = ~settled & (trial.iterations + 1 < MOST_ITERATIONS)
    return Trial(select(going, new, old), trial.iterations + 1, going, log_mass, drawn)


@bookkeeping
def _judged(run: Run, shape: Shape, trial: Trial) -> tuple[Search, Candidates, _Verdict]:
    """Whether the reference wants the trial. The candidates that it stands for are closed."""
    state, search, d, gaussian, drawn = run.candidates, run.search, run.dimension, trial.gaussian, trial.drawn
    log_weight, alive = drawn.log_target - gaussian.log_density(drawn.x), drawn.log_target > -jnp.inf
    variance = mismatch(log_weight, alive)
    log_mass = jnp.minimum(log_weight.mean(where=alive) + variance / 2, log_weight.max()) + jnp.log(alive.mean())
    log_share, best = log_mass - search.log_z, _best(run)
    massive, notable = log_share > np.log(NEGLIGIBLE_SHARE), log_share > np.log(NOTABLE_SHARE)
    distance = jnp.sum(gaussian.whiten(state.x) ** 2, axis=1)

    # Where this Gaussian fits badly too, its draws' weights say little against the reference.
    is_mode = state.converged[best] & (distance[best] < 4 + d / 8)  # or else the fit has drifted away
    excess = drawn.log_target - run.reference.pared(shape).log_density(drawn.x) - search.log_z
    excess -= jnp.where(is_mode, 0, jnp.minimum(variance, d))
    uncovered, novel = (jnp.mean(excess > least, where=alive) > 0.5 for least in (UNDER_COVERED, NOVEL))
    # In a funnel candidates are countless, and a flow does better than any number of tiles. So it is tried first.
    tiling = (run.round.number > 2) | (run.fitting.after < WORTH_SHAPING)
    wanted = uncovered & ((is_mode & massive) | (notable & tiling))

    # Peaks of one height are usually copies, so one that is dismissed speaks for those that are covered as well.
    rise, offset = abs(state.log_target - state.log_target[best]), state.x - state.x[best] + run.annealing.metric.mean
    copies = (rise < 1e-4) & (~massive | (state.log_q > state.log_q[best] - 0.5))
    copies |= (rise < 2 + d / 8) & (jnp.sum(run.annealing.metric.whiten(offset) ** 2, axis=1) < d / 4)
    state = state._replace(
        open=state.open.at[best].set(False) & (distance > d + 4 * d**0.5 + 4) & ~(copies & ~wanted),
        wasted=state.wasted + ~wanted * trial.iterations * jnp.where(state.converged[best], 1, 4),
    )

    components, size = run.reference.components, run.reference.size
    assert components.flow is not None
    differences = jax.vmap(splitting.differing, (0, None))(components, gaussian).sum(1)
    plain = (np.arange(run.reference.capacity) < size) & ~components.flow.selector.any((1, 2)) & (differences > 0)
    partner = jnp.argmin(jnp.where(plain, differences - components.log_weight / 100, jnp.inf))
    component = Component.of(gaussian.widened())._replace(log_weight=jnp.clip(log_share, np.log(NOTABLE_SHARE), 20))
    verdict = _Verdict(component, size, wanted, notable & novel, partner, wanted & is_mode & plain.any())
    row, typical = (
        jnp.where(verdict.novel & ~wanted, jnp.argmin(search.postponed), len(search.postponed)),
        jnp.argmax(alive),
    )
    postponed, x = put((search.postponed, search.postponed_x), row, (drawn.log_target[typical], drawn.x[typical]))
    search = search._replace(
        postponed=postponed, postponed_x=x, log_z=search.log_z + wanted * jnp.maximum(log_share - 20, 0)
    )
    return search, state, verdict


def _split(run: Run, verdict: _Verdict, target: Target) -> tuple[Run, _Verdict]:
    """A mode that differs from a component in coordinates that each move by themselves becomes branches of it."""
    x, moved = _pairs(run, verdict)
    return run.charged(len(x)), _with_splits(run, verdict, moved, evaluate(run, target, x))


@bookkeeping
def _pairs(run: Run, verdict: _Verdict) -> tuple[Array, Array]:
    z = jax.random.normal(run.keys[3], (run.batch // 2 * min(1 + run.dimension // 64, 8), run.dimension))
    return splitting.pairs(run.reference.at(verdict.partner), verdict.component.gaussian, z)


@bookkeeping
def _with_splits(run: Run, verdict: _Verdict, moved: Array, points: Point) -> _Verdict:
    split, sound = splitting.with_splits(
        run.reference.at(verdict.partner), verdict.component.gaussian, moved, points.log_target
    )
    return select(sound, verdict._replace(component=split, place=verdict.partner), verdict)


@step
def _adopted(run: Run, verdict: _Verdict) -> Run:
    (component, index, wanted, *_), old, search, state = verdict, run.reference, run.search, run.candidates
    added = wanted & (index < old.capacity)
    found = added & verdict.novel
    new = old.put(index, component)._replace(size=jnp.maximum(old.size, index + 1))
    growth = jnp.where(added, jax.nn.logsumexp(new.log_weights), 0)
    log_q = jnp.logaddexp(state.log_q, jax.vmap(component._replace(flow=None).log_density)(state.x)) - growth
    search = search._replace(
        log_z=search.log_z + growth,
        finding=search.finding | (found & (search.passes > 1)),
        full=search.full | (wanted & verdict.novel & ~added),
        # Each new mode is a reason to look for as long again.
        planned=jnp.maximum(search.planned, found * jnp.minimum(2 * search.passes + 2, MOST_PASSES)),
    )
    return run._replace(
        reference=select(added, new.weighted(new.components.log_weight), old),
        search=search,
        candidates=state._replace(log_q=jnp.where(added, log_q, state.log_q), open=state.open & (added | ~wanted)),
        fitting=run.fitting._replace(untrained=run.fitting.untrained & ~found),
        round=run.round._replace(begun=run.round.begun & ~added),
    )

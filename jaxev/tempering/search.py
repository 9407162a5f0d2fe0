"""The search for modes that annealing missed: climb from many starts, and cover each new peak with a component."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxev.arrays import (
    Array,
    branch,
    compiled,
    epsilon,
    finite,
    iterate,
    log_sum_exp,
    normal,
    put,
    select,
    split,
    update,
    xp,
)
from jaxev.gaussian.climb import advance, begin
from jaxev.model.chart import Chart
from jaxev.model.target import Evaluation, Target
from jaxev.tempering import probing
from jaxev.tempering.mixture import LEAST_HEAVY_SHARE, Component, squared_length
from jaxev.tempering.reference import Reference, carried
from jaxev.tempering.starts import WORST_COVERED, starts
from jaxev.tempering.state import SUMMITS, Run, Stage

STARTS = 2048  # the most that one pass can use; quick climbs get through more of them
FIRST_STARTS = 208  # the suspects, which every full pass uses
LAUNCHING_STEPS = 64
CLIMBING_STEPS = 80
PASSES_IF_SEVERAL = 5
RUGGED = 40
MAX_PASSES = 32
PEAKS_A_PASS = 48
MAX_HALOS = 3
UNDER_COVERED = 1.2  # log(posterior / reference) at a peak, above which it gets a component of its own
STUCK = 6.0  # the same, at a chain
NEGLIGIBLE_SHARE, NOTABLE_SHARE = 1e-5, 1e-3


class Ends(NamedTuple):
    x: Array
    height: Array  # log πL; -inf for a start that was not used
    converged: Array


class _Covering(NamedTuple):
    reference: Reference
    dismissed: Array
    open: Array  # the ends not yet explained
    log_q: Array  # the reference's density at the ends
    log_z: Array
    peaks: Array
    finding: Array


def search(target: Target, run: Run) -> Run:
    """One pass."""
    run, key = run.split()
    start_key, cover_key = split(key, 2)
    frame, d = run.scout.metric, len(run.edges.bounded)
    x, choosing = starts(target, run, start_key, STARTS if d <= 64 else STARTS // 4)
    launching = xp.where(run.search.brief, 0, LAUNCHING_STEPS // xp.where(run.search.passes > 0, 3, 1))
    ends, climbed = _climb_all(target, run.reference.chart, frame, x, launching)
    covering = _cover(target, run, x, ends, cover_key)

    # Where there are two summits there may be many, and each new one is a reason to look for as long again.
    summits = xp.where(ends.converged, ends.height, -xp.inf)
    apart = squared_length(frame.whiten(ends.x) - frame.whiten(ends.x[xp.argmax(summits)])) > 1
    several = xp.any(apart & (summits > summits.max() - 10 - d)) | (covering.reference.mixture.size > 2)
    # Summits at many different heights promise a higher one yet.
    rugged = xp.sum(xp.diff(xp.sort(summits)) > 0.05, where=xp.isfinite(xp.sort(summits)[:-1])) > RUGGED
    grown = covering.reference.mixture.size > run.reference.mixture.size
    several &= ~run.search.brief | grown
    passes, finding = run.search.passes + 1, covering.finding
    planned = xp.maximum(
        run.search.planned,
        xp.maximum(
            xp.where(rugged & ~run.search.brief, MAX_PASSES, several * PASSES_IF_SEVERAL),
            finding * xp.minimum(2 * passes, MAX_PASSES),
        ),
    )
    probed = (
        choosing + 2 * probing.BATCH + covering.peaks * (probing.cost(2 * d * _cost(target, d)) + 2 * probing.BATCH)
    )
    return update(
        run,
        stage=xp.where(passes < planned, Stage.SEARCH, xp.where(run.round.number == 0, Stage.REFIT, Stage.TUNE)),
        evaluations=run.evaluations + climbed + probed,
        reference=covering.reference,
        search=update(
            run.search,
            passes=passes,
            planned=planned,
            finding=finding,
            dismissed=covering.dismissed,
            summits=_distinct(frame, ends),
            brief=False,
        ),
        chains=select(grown, run.chains._replace(age=xp.maximum(run.chains.age, 0)), run.chains),
        round=update(run.round, settled=run.round.settled * ~grown),
    )


def _distinct(frame: Component, ends: Ends) -> Array:
    """The highest summits, each once."""
    # Copies of a summit are neighbours along any line.
    along = frame.whiten(ends.x) @ xp.sin(xp.arange(ends.x.shape[1]) + 1.0)
    order = xp.argsort(xp.where(ends.converged, along, xp.inf))
    first = ends.converged[order] & (abs(along[order] - xp.roll(along[order], 1)) > 0.01)
    return ends.x[order[xp.argsort(xp.where(put(first, 0, True), -ends.height[order], xp.inf))[:SUMMITS]]]


def _cost(target: Target, d: int) -> int:
    """Evaluations for one gradient."""
    return 1 if target.differentiable else d + 1


def _height(found: Evaluation) -> Array:
    return finite(found.log_prior + found.log_like, -xp.inf)


def _slopes(target: Target, evaluate: Callable[[Array], Evaluation], frame: Component, x: Array) -> tuple[Array, Array]:
    """log πL at each row of x, and its gradient in the frame's whitened coordinates."""
    if target.differentiable:
        found = evaluate(x)
        return _height(found), frame.times(finite(found.grad_prior + found.grad_like), frame.factor.T)
    step = epsilon() ** 0.35
    points = x[:, None] + step * xp.pad(frame.factor, ((1, 0), (0, 0)))
    heights = _height(evaluate(points.reshape(-1, x.shape[1]))).reshape(len(x), -1)
    return heights[:, 0], finite((heights[:, 1:] - heights[:, :1]) / step)


@compiled
def _climb_all(target: Target, chart: Chart, frame: Component, x: Array, launching: Array) -> tuple[Ends, Array]:
    """Climb from the starts in a fixed number of lanes; a lane that finishes takes the next start."""
    count, d = x.shape
    lanes = 128 if target.differentiable else 16
    queue = frame.whiten(x)

    def position(z: Array) -> Array:
        return frame.mean + frame.times(z, frame.factor)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        climbs, index, age, ends, launched, time = carry
        trials = position(climbs.position + climbs.direction)
        found = _slopes(target, lambda x: probing.evaluate(target, chart, x), frame, trials)
        climbs = jax.vmap(lambda climb, found: advance(lambda _: found, climb))(climbs, found)
        over = (climbs.done | (age >= CLIMBING_STEPS)) & (index < count)
        end = xp.column_stack([climbs.position, climbs.value, climbs.done])
        ends = put(ends, xp.where(over, index, count), end)
        index = xp.where(
            over,
            xp.where(
                (time < launching) | ((launched < FIRST_STARTS) & (launching > 0)),
                launched + xp.cumsum(over) - 1,
                count,
            ),
            index,
        )
        climbs = jax.vmap(select)(over, jax.vmap(begin)(queue.at[index].get(mode="clip")), climbs)
        return climbs, index, xp.where(over, 0, age + 1), ends, launched + over.sum(), time + 1

    index, unused = xp.arange(lanes), xp.zeros((count, d + 2)).at[:, d].set(-xp.inf)
    first = jax.vmap(begin)(queue[:lanes]), index, 0 * index, unused, lanes, 0
    *_, ends, _, time = jax.lax.while_loop(lambda carry: xp.any(carry[1] < count), step, first)
    return Ends(position(ends[:, :d]), ends[:, d], ends[:, d + 1] > 0), time * lanes * _cost(target, d)


def _laplace(target: Target, run: Run, x: Array) -> tuple[Component, Array]:
    """The Gaussian with the curvature at x, from differences of gradients; and whether x is no true summit."""
    frame, d = run.scout.metric, len(x)
    step = epsilon() ** (0.4 if target.differentiable else 0.2)
    points = x + step * xp.concatenate([frame.factor, -frame.factor])
    _, slopes = _slopes(target, lambda x: probing.evaluate(target, run.reference.chart, x), frame, points)
    curvature = finite((slopes[d:] - slopes[:d]) / (2 * step))
    values, vectors = xp.linalg.eigh((curvature + curvature.T) / 2)
    flat = values < 0.02
    values = xp.where(flat, 1, values)  # a flat or upturned direction gets the population's width
    shape = frame.reshaped((vectors * values**-0.5).T, vectors * values**0.5, -xp.sum(xp.log(values)) / 2)
    return update(shape, log_weight=0, mean=x, heavy_share=LEAST_HEAVY_SHARE), flat.any() | (
        xp.sum((slopes.mean(0) @ vectors) ** 2 / values) > 0.1
    )


def _log_missed_mass(target: Target, covering: _Covering, peak: Component, key: Array) -> Array:
    """The mass near the peak that the reference misses, by importance sampling: curvature alone misjudges cusps."""
    x = peak.mean + normal(key, probing.BATCH, len(peak.mean)) @ peak.factor
    height = _height(probing.evaluate(target, covering.reference.chart, x))
    missed = height - covering.reference.log_density(x) - covering.log_z > UNDER_COVERED / 2
    return log_sum_exp(xp.where(missed, height - peak.log_density(x), -xp.inf)) - xp.log(probing.BATCH)


def _with(covering: _Covering, component: Component, log_share: Array, ends: Ends) -> _Covering:
    """The covering with one more component, given in x, that adds this share to the known mass."""
    reference, flow = covering.reference, covering.reference.flow
    component = branch(flow.pivots.any(), lambda: carried(component, lambda x: flow.to_y(x)[0]), lambda: component)
    component = update(component, log_weight=xp.clip(log_share, -7, 20))
    y, log_jacobian = flow.to_y(ends.x)
    return covering._replace(
        reference=reference._replace(mixture=reference.mixture.add(component)),
        log_q=xp.logaddexp(covering.log_q, component.log_density(y) - log_jacobian)
        - xp.logaddexp(0, component.log_weight),
        log_z=covering.log_z + xp.logaddexp(0, log_share),
    )


def _with_halos(target: Target, run: Run, covering: _Covering, peak: Component, ends: Ends, key: Array) -> _Covering:
    """Add wider copies of a peak where they find mass: a spike may stand on a base that has no summit of its own."""
    d = len(peak.mean)
    widest = xp.maximum((run.scout.metric.log_volume - peak.log_volume) / d, 0) + 2
    log_scales = xp.linspace(0.5, widest, probing.BATCH)
    z = normal(key, probing.BATCH, d)
    z *= (xp.exp(log_scales) * xp.sqrt(d / squared_length(z)))[:, None]
    x = peak.mean + z @ peak.factor
    height = _height(probing.evaluate(target, run.reference.chart, x))
    log_mass = height + peak.log_volume + d * (log_scales + xp.log(2 * xp.pi * xp.e) / 2)
    # A base lies in every direction; a lone high point is some other mode.
    log_mass = xp.sort(xp.stack([xp.roll(log_mass, shift) for shift in range(-2, 3)]), axis=0)[1]

    def log_shares(covering: _Covering) -> Array:
        missed = height - covering.reference.log_density(x) - covering.log_z > 2 * UNDER_COVERED
        return xp.where(
            missed & (covering.reference.mixture.size < covering.reference.mixture.capacity),
            log_mass - covering.log_z,
            -xp.inf,
        )

    def add(carry: tuple[_Covering, Array, Array]) -> tuple[_Covering, Array, Array]:
        covering, shares, count = carry
        halo = peak.stretched(xp.full(d, xp.exp(log_scales[xp.argmax(shares)])))
        covering = _with(covering, halo, shares.max(), ends)
        return covering, log_shares(covering), count + 1

    start = covering, log_shares(covering), xp.array(0)
    return iterate(lambda carry: (carry[1].max() > xp.log(10 * NOTABLE_SHARE)) & (carry[2] < MAX_HALOS), add, start)[0]


def _rough_log_z(target: Target, reference: Reference, sampled: Array, key: Array) -> Array:
    """A geometric bridge between draws from the reference and the ratios `sampled` from the posterior."""
    x = reference.flow.to_x(reference.mixture.draw(key, probing.BATCH)[0])[0]
    drawn = finite(_height(probing.evaluate(target, reference.chart, x)) - reference.log_density(x), -xp.inf)
    bridged = log_sum_exp(drawn / 2) - log_sum_exp(-sampled / 2) + xp.log(len(sampled) / len(drawn))
    return xp.clip(bridged, xp.median(sampled) - 3 - 3 * sampled.std(), xp.median(sampled))


def _cover(target: Target, run: Run, starts: Array, ends: Ends, key: Array) -> _Covering:
    """Give a component to each peak, highest first, that holds mass and that the reference covers too thinly."""
    keys = split(key, PEAKS_A_PASS + 1)
    log_q = run.reference.log_density(ends.x)
    sampled = (run.pool.log_target[:, -1] - run.reference.log_density(run.pool.x[:, -1])).ravel()
    log_z = _rough_log_z(target, run.reference, sampled, keys[-1])
    # Along a ridge, or short of a summit, ends are countless. They count only where no sample has come close.
    novelty = ends.height - log_q - xp.quantile(sampled, 0.99)
    unheard_of = novelty > ends.x.shape[1] / 2 + 3

    # A chain that sits where the reference is thin never leaves, however little mass is there, until that is covered.
    sitting = (xp.arange(len(starts)) < WORST_COVERED) & (run.round.number > 0) & ~run.search.brief
    excess = (
        _height(probing.evaluate(target, run.reference.chart, starts[: probing.BATCH]))
        - run.reference.log_density(starts[: probing.BATCH])
        - log_z
    )
    occupied = sitting & xp.pad(excess > STUCK + 3 * (xp.median(sampled) - log_z), (0, len(starts) - probing.BATCH))

    def wanting(covering: _Covering) -> Array:
        return covering.open & (ends.height - covering.log_q - covering.log_z > UNDER_COVERED)

    def visit(covering: _Covering) -> _Covering:
        best = xp.argmax(xp.where(wanting(covering), ends.height, -xp.inf))
        peak, ridge = _laplace(target, run, ends.x[best])
        log_share = _log_missed_mass(target, covering, peak, keys[covering.peaks]) - covering.log_z
        log_mass = ends.height[best] - peak.log_density(peak.mean)
        still_open = put(covering.open, best, False) & ~(squared_length(peak.whiten(ends.x)) < 1)

        def add() -> _Covering:
            finding = covering.finding | (
                ~ridge & (log_share > xp.log(NOTABLE_SHARE)) & (novelty[best] > 1) & (run.search.passes > 0)
            )
            grown = _with(covering, peak, log_share, ends)._replace(open=still_open, finding=finding)
            return branch(
                ridge, lambda: grown, lambda: _with_halos(target, run, grown, peak, ends, keys[covering.peaks])
            )

        def dismiss() -> _Covering:
            # Peaks of one height are usually copies, so one without mass speaks for them all.
            dismissed = put(xp.roll(covering.dismissed, 1), 0, ends.height[best])
            dismissed = select(
                ridge | (log_mass - covering.log_z < xp.log(NEGLIGIBLE_SHARE)), dismissed, covering.dismissed
            )
            return covering._replace(
                dismissed=dismissed, open=still_open & (occupied | ~_among(ends.height, dismissed))
            )

        matters = xp.where(
            ridge, unheard_of[best] & (log_share > xp.log(NOTABLE_SHARE)), log_share > xp.log(NEGLIGIBLE_SHARE)
        )
        return branch(matters | occupied[best], add, dismiss)._replace(peaks=covering.peaks + 1)

    def more(covering: _Covering) -> Array:
        mixture = covering.reference.mixture
        return wanting(covering).any() & (covering.peaks < PEAKS_A_PASS) & (mixture.size < mixture.capacity)

    eligible = occupied | ((ends.converged | unheard_of) & ~_among(ends.height, run.search.dismissed))
    return iterate(
        more,
        visit,
        _Covering(run.reference, run.search.dismissed, eligible, log_q, log_z, xp.array(0), xp.array(False)),
    )


def _among(heights: Array, known: Array) -> Array:
    known = xp.sort(finite(known, xp.inf))
    return abs(known[xp.minimum(xp.searchsorted(known, heights - 1e-4), len(known) - 1)] - heights) < 1e-4

"""A batch of damped Newton ascents within the prior's bounds.

Each ascent first maximises the density times the distance to every bound. That peak is never on an edge, where a prior
may be infinite, and on a flat ridge it is the point nearest the prior's centre. Then it maximises the density itself.
"""

from typing import NamedTuple

from jaxev._arrays import Array, epsilon, finite, iterate, xp
from jaxev._laplace.algebra import as_matrix, diagonal, outer, pick, rounding, times
from jaxev._laplace.surface import ZERO, Expansion, Region, Surface

CENTRED = 1e-3  # the first stage ends with a step that promised less than this
CONVERGED = 1e-3  # at a peak, an undamped step promises less than this
FLAT = 0.02  # an axis is a flat ridge if a long step along it changes the log density by less than this
FIRST_DAMPING, LEAST_DAMPING = 1e-4, 1e-8  # as curvatures, in units of a long step


class Maximum(NamedTuple):
    """Where an ascent ended."""

    expansion: Expansion
    inner: Array  # the end of the first stage: in the bulk of the mode, even when the peak is on an edge
    stopped: Array  # it can rise no further
    converged: Array  # and not because of a wall or a kink


class _Ascent(NamedTuple):
    here: Expansion
    inner: Array
    centring: Array
    damping: Array
    trial: Array
    promise: Array
    done: Array


def choose_starts(draws: Array, log_posteriors: Array, region: Region, count: int) -> Array:
    """The highest draws, which find the main peak, and then each time the draw furthest from all that are chosen."""
    usable = log_posteriors > ZERO
    places = xp.arcsinh((draws - region.centre) / region.width)  # so that a heavy tail does not take every start
    highest = xp.argsort(xp.where(usable, -log_posteriors, xp.inf))
    chosen, clearance = [], xp.where(usable, xp.inf, -1)
    for rank in range(count):
        by_value = rank < min(count // 3, len(draws))
        chosen.append(xp.where(usable[highest[rank]], highest[rank], highest[0]) if by_value else clearance.argmax())
        clearance = xp.minimum(clearance, ((places - places[chosen[-1]]) ** 2).sum(1))
    return draws[xp.stack(chosen)]


def ascend(surface: Surface, starts: Array, max_steps: int, inner: Array | None = None) -> Maximum:
    """Maximise from each start. Given the points `inner` of earlier ascents, skip the first stage, and follow
    even the flattest ridge to its top.
    """
    region = surface.region
    zero, count, flat = xp.zeros_like(starts), len(starts), FLAT if inner is None else 0

    def advance(carry: tuple[Array, _Ascent]) -> tuple[Array, _Ascent]:
        steps, old = carry
        there = (surface.reaching(old.here.position) if inner is None else surface).expand(old.trial, ~old.done)
        before, after = (_objective(point, region, old.centring) for point in (old.here, there))
        gain, first = after - before, steps == 0
        rose = first | (xp.isfinite(after) & (old.promise > 0) & (gain > 1e-4 * old.promise - rounding(after)))
        here = pick(rose, there, old.here)

        # The curvature that the last step felt, added three times over, quarters that step.
        length = (((old.trial - old.here.position) / region.units(old.inner)) ** 2).sum(-1)
        felt = finite(2 * abs(old.promise) / length)
        poor = ~first & ~(rose & (gain > old.promise / 4))
        damping = xp.where(poor, 2 * old.damping + xp.where(rose, 0, 3 * felt), old.damping / 4)
        centring = old.centring & (first | (abs(old.promise) > CENTRED)) & (steps < max_steps // 2)
        centre = pick(old.centring, here.position, old.inner)
        damping = xp.where(centring == old.centring, xp.maximum(damping, LEAST_DAMPING), FIRST_DAMPING)

        trial, promise = _propose(here, region, centre, centring, damping, flat)
        done = ~(here.log_posterior > ZERO) | (~centring & ~(abs(promise) > epsilon() ** 0.75))
        return steps + 1, pick(~old.done, _Ascent(here, centre, centring, damping, trial, promise, done), old)

    blank = Expansion(starts, zero[:, 0], zero, as_matrix(zero), zero, zero, zero)
    centring, damping = xp.full(count, inner is None), xp.full(count, FIRST_DAMPING, starts.dtype)
    begin = _Ascent(blank, starts if inner is None else inner, centring, damping, starts, zero[:, 0], zero[:, 0] > 0)
    _, end = iterate(lambda carry: (carry[0] < max_steps) & ~carry[1].done.all(), advance, (xp.array(0), begin))
    _, promise = _propose(end.here, region, end.inner, end.centring, 100 * damping, flat)
    converged = abs(promise) < CONVERGED + rounding(end.here.log_posterior)
    found = end.here.log_posterior > ZERO
    return Maximum(end.here, end.inner, found & (end.done | converged), found & converged)


def pinned(here: Expansion, low: Array, high: Array) -> Array:
    """The coordinates that press against a bound."""
    return ((here.position <= low) & (here.slope < 0)) | ((here.position >= high) & (here.slope > 0))


def restricted(precision: Array, free: Array) -> Array:
    """The same matrix with each row and column that is not free replaced by the identity's."""
    return xp.where(outer(free), precision, xp.eye(free.shape[-1]))


def _gaps(position: Array, region: Region, centring: Array) -> Array:
    """The distances to the lower and upper bounds that repel an ascent; infinite for those that do not."""
    gaps = xp.stack([position - region.low, region.high - position])
    return xp.where(centring[:, None] & region.needed & (gaps > 0), gaps, xp.inf)


def _objective(here: Expansion, region: Region, centring: Array) -> Array:
    return here.log_posterior + finite(xp.log(_gaps(here.position, region, centring))).sum((0, -1))


def _propose(
    here: Expansion, region: Region, inner: Array, centring: Array, damping: Array, flat: float
) -> tuple[Array, Array]:
    """The next point to try, and the gain that the expansion promises there."""
    z = here.position
    push = 1 / _gaps(z, region, centring)
    slope = here.slope + push[0] - push[1]
    precision = here.precision + as_matrix((push**2).sum(0))
    stiffness = region.units(inner) ** -2

    # Where the surface curves up, the size of its curvature still says how far to go.
    size = xp.sqrt(abs(diagonal(precision)) + stiffness)
    low = xp.where(centring[:, None], xp.maximum(region.low, z - 0.9 / push[0]), region.low)
    high = xp.where(centring[:, None], xp.minimum(region.high, z + 0.9 / push[1]), region.high)
    held = pinned(here, low, high) | ~region.needed
    curvatures, axes = xp.linalg.eigh(restricted(finite(precision / outer(size)), ~held))
    positive = (axes * xp.maximum(abs(curvatures), 8 * epsilon())[:, None]) @ axes.mT
    damped = positive + as_matrix(damping[:, None] * stiffness / size**2)

    pulls, long_steps = times(axes.mT, xp.where(held, 0, slope / size)), times(axes.mT**2, stiffness / size**2) ** -0.5
    level = abs(pulls) * long_steps + abs(curvatures) * long_steps**2 < flat
    slope -= size * times(axes, pulls * level)

    def solve(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        """Hold the coordinates that have crossed a bound on it, and find the best step in the others."""
        trial, held, _ = carry
        fixed = xp.where(held, (trial - z) * size, 0)
        pull = xp.where(held, 0, slope / size - times(damped, fixed))
        aim = z + xp.linalg.solve(restricted(damped, ~held), pull[..., None])[..., 0] / size
        crossed = ~held & ((aim < low) | (aim > high))
        return xp.where(held, trial, xp.clip(aim, low, high)), held | crossed, crossed.any()

    trial, _, _ = iterate(lambda carry: carry[2], solve, (z, held, xp.array(True)))
    step = finite(trial - z)
    return finite(trial, z), (slope * step - step * size * times(positive, step * size) / 2).sum(-1)

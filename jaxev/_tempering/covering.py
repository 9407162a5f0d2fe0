"""Giving the reference a component at each summit that holds mass which it misses."""

from typing import NamedTuple

from jaxev._arrays import Array, branch, finite, iterate, log_sum_exp, normal, put, select, split, update, xp
from jaxev._model.target import Target
from jaxev._tempering import probing
from jaxev._tempering.mixture import Component, squared_length
from jaxev._tempering.reference import Reference
from jaxev._tempering.state import Run
from jaxev._tempering.summits import Ends, gaussian_at

PEAKS_A_PASS = 48
MAX_HALOS = 3
UNDER_COVERED = 1.2  # log(posterior / reference) at a peak, above which it gets a component of its own
STUCK = 6.0  # the same, at a chain
NEGLIGIBLE_SHARE, NOTABLE_SHARE = 1e-5, 1e-3


class Covering(NamedTuple):
    reference: Reference
    dismissed: Array
    open: Array  # the ends not yet explained
    log_q: Array  # the reference's density at the ends
    log_z: Array
    peaks: Array  # examined so far
    finding: Array  # one of them is a mode that no sample had seen


def cover(target: Target, run: Run, worst: Array, ends: Ends, key: Array) -> Covering:
    """Give a component to each peak, highest first, that holds mass and that the reference covers too thinly.

    `worst` are the samples that the first climbs started from.
    """
    keys = split(key, PEAKS_A_PASS + 1)
    log_q = run.reference.log_density(ends.x)
    sampled = (run.pool.log_target[:, -1] - run.reference.log_density(run.pool.x[:, -1])).ravel()
    log_z = _rough_log_z(target, run.reference, sampled, keys[-1])
    # Along a ridge, or short of a summit, ends are countless. They count only where no sample has come close.
    novelty = ends.height - log_q - xp.quantile(sampled, 0.99)
    unheard_of = novelty > ends.x.shape[1] / 2 + 3

    # A chain that sits where the reference is thin never leaves, however little mass is there, until that is covered.
    excess = probing.heights(target, run.reference.chart, worst) - run.reference.log_density(worst) - log_z
    stuck = (excess > STUCK + 3 * (xp.median(sampled) - log_z)) & (run.round.number > 0) & ~run.search.brief
    occupied = xp.pad(stuck, (0, len(ends.x) - len(worst)))

    def wanting(covering: Covering) -> Array:
        return covering.open & (ends.height - covering.log_q - covering.log_z > UNDER_COVERED)

    def visit(covering: Covering) -> Covering:
        best = xp.argmax(xp.where(wanting(covering), ends.height, -xp.inf))
        peak, ridge = gaussian_at(target, run, ends.x[best])
        log_share = _log_missed_mass(target, covering, peak, keys[covering.peaks]) - covering.log_z
        notable = log_share > xp.log(NOTABLE_SHARE)
        massless = ends.height[best] - peak.log_density(peak.mean) - covering.log_z < xp.log(NEGLIGIBLE_SHARE)
        still_open = put(covering.open, best, False) & ~(squared_length(peak.whiten(ends.x)) < 1)

        def add() -> Covering:
            finding = covering.finding | (~ridge & notable & (novelty[best] > 1) & (run.search.passes > 0))
            grown = _with(covering, peak, log_share, ends)._replace(open=still_open, finding=finding)
            return branch(
                ridge, lambda: grown, lambda: _with_halos(target, run, grown, peak, ends, keys[covering.peaks])
            )

        def dismiss() -> Covering:
            # Peaks of one height are usually copies, so one without mass speaks for them all.
            dismissed = put(xp.roll(covering.dismissed, 1), 0, ends.height[best])
            dismissed = select(ridge | massless, dismissed, covering.dismissed)
            return covering._replace(
                dismissed=dismissed, open=still_open & (occupied | ~_among(ends.height, dismissed))
            )

        matters = xp.where(ridge, unheard_of[best] & notable, log_share > xp.log(NEGLIGIBLE_SHARE))
        return branch(matters | occupied[best], add, dismiss)._replace(peaks=covering.peaks + 1)

    def more(covering: Covering) -> Array:
        mixture = covering.reference.mixture
        return wanting(covering).any() & (covering.peaks < PEAKS_A_PASS) & (mixture.size < mixture.capacity)

    eligible = occupied | ((ends.converged | unheard_of) & ~_among(ends.height, run.search.dismissed))
    start = Covering(run.reference, run.search.dismissed, eligible, log_q, log_z, xp.array(0), xp.array(False))
    return iterate(more, visit, start)


def _among(heights: Array, known: Array) -> Array:
    known = xp.sort(finite(known, xp.inf))
    return abs(known[xp.minimum(xp.searchsorted(known, heights - 1e-4), len(known) - 1)] - heights) < 1e-4


def _log_missed_mass(target: Target, covering: Covering, peak: Component, key: Array) -> Array:
    """The mass near the peak that the reference misses, by importance sampling: curvature alone misjudges cusps."""
    x = peak.mean + normal(key, probing.BATCH, len(peak.mean)) @ peak.factor
    height = probing.heights(target, covering.reference.chart, x)
    missed = height - covering.reference.log_density(x) - covering.log_z > UNDER_COVERED / 2
    return log_sum_exp(xp.where(missed, height - peak.log_density(x), -xp.inf)) - xp.log(probing.BATCH)


def _with(covering: Covering, component: Component, log_share: Array, ends: Ends) -> Covering:
    """The covering with one more component, given in x, that adds this share to the known mass."""
    component = update(component, log_weight=xp.clip(log_share, -7, 20))
    return covering._replace(
        reference=covering.reference.with_component(component),
        log_q=xp.logaddexp(covering.log_q, component.log_density(ends.x)) - xp.logaddexp(0, component.log_weight),
        log_z=covering.log_z + xp.logaddexp(0, log_share),
    )


def around(target: Target, run: Run, peak: Component, key: Array) -> tuple[Array, Array, Array, Array]:
    """Points ever further from a peak: each one's log scale, place and height, and the log mass it stands for."""
    d = len(peak.mean)
    widest = xp.maximum((run.scout.metric.log_volume - peak.log_volume) / d, 0) + 2
    log_scales = xp.linspace(0.5, widest, probing.BATCH)
    z = normal(key, probing.BATCH, d)
    z *= (xp.exp(log_scales) * xp.sqrt(d / squared_length(z)))[:, None]
    x = peak.mean + z @ peak.factor
    height = probing.heights(target, run.reference.chart, x)
    log_mass = height + peak.log_volume + d * (log_scales + xp.log(2 * xp.pi * xp.e) / 2)
    # A base lies in every direction; a lone high point is some other mode.
    log_mass = xp.sort(xp.stack([xp.roll(log_mass, shift) for shift in range(-2, 3)]), axis=0)[1]
    return log_scales, x, height, log_mass


def _with_halos(target: Target, run: Run, covering: Covering, peak: Component, ends: Ends, key: Array) -> Covering:
    """Add wider copies of a peak where they find mass: a spike may stand on a base that has no summit of its own."""
    log_scales, x, height, log_mass = around(target, run, peak, key)

    def log_shares(covering: Covering) -> Array:
        missed = height - covering.reference.log_density(x) - covering.log_z > 2 * UNDER_COVERED
        room = covering.reference.mixture.size < covering.reference.mixture.capacity
        return xp.where(missed & room, log_mass - covering.log_z, -xp.inf)

    def add(carry: tuple[Covering, Array, Array]) -> tuple[Covering, Array, Array]:
        covering, shares, count = carry
        halo = peak.stretched(xp.full(len(peak.mean), xp.exp(log_scales[xp.argmax(shares)])))
        covering = _with(covering, halo, shares.max(), ends)
        return covering, log_shares(covering), count + 1

    start = covering, log_shares(covering), xp.array(0)
    return iterate(lambda carry: (carry[1].max() > xp.log(10 * NOTABLE_SHARE)) & (carry[2] < MAX_HALOS), add, start)[0]


def _rough_log_z(target: Target, reference: Reference, sampled: Array, key: Array) -> Array:
    """A geometric bridge between draws from the reference and the ratios `sampled` from the posterior."""
    x = reference.flow.to_x(reference.mixture.draw(key, probing.BATCH)[0])[0]
    drawn = finite(probing.heights(target, reference.chart, x) - reference.log_density(x), -xp.inf)
    # Samples from a mode that a higher one has since eclipsed must not drag the estimate down.
    sampled = xp.maximum(sampled, xp.quantile(sampled, 0.1))
    bridged = log_sum_exp(drawn / 2) - log_sum_exp(-sampled / 2) + xp.log(len(sampled) / len(drawn))
    return xp.clip(bridged, xp.median(sampled) - 3 - 3 * sampled.std(), xp.median(sampled))

"""Fitting the mixture to samples.

Every update is made in the component's own whitened frame. That keeps thin directions exact, and lets a noisy
update be shrunk towards no change, so that a good Laplace component survives a few poor samples.
"""

from typing import NamedTuple

from jaxev._arrays import Array, branch, finite, iterate, put, repeat, select, uniform, xp
from jaxev._tempering.mixture import ALWAYS_DENSE, LEAST_HEAVY_SHARE, Component, Mixture, squared_length

MAX_BIRTHS = 4
WORTH_A_BIRTH = 1.2  # in mismatch
NEGLIGIBLE_WEIGHT = 1e-6


class Sample(NamedTuple):
    """Weighted points in groups that come from different ladders, and so are independent."""

    y: Array  # (groups, points, dimension)
    weight: Array
    log_target: Array
    complete: Array  # false for the annealed population, which may lack modes that the search has found since

    def mean(self, values: Array) -> Array:
        return xp.sum(xp.where(self.weight > 0, self.weight * values, 0)) / xp.sum(self.weight)

    def mismatch(self, mixture: Mixture) -> Array:
        """A robust variance of log(target / mixture): about twice their Kullback-Leibler divergence."""
        ratio = self.log_target - mixture.log_density(self.y)
        return xp.pi / 2 * self.mean(abs(ratio - self.mean(ratio))) ** 2

    def lacks(self, index: Array, component: Component, share: Array) -> Array:
        """Whether a component, which has this share of each point, covers a mode that the sample never reached.

        Its heavy tail does not count: that of a far greater mode can outweigh the whole of the sample's own.
        """

        def is_thin() -> Array:
            heavy = component.radial(squared_length(component.whiten(self.y)))[2]
            return self.mean(share * (1 - heavy)) < 0.3 * xp.exp(component.log_weight)

        incomplete = xp.logical_not(self.complete) & (index > 0)
        return branch(incomplete, is_thin, lambda: incomplete)

    def split(self) -> tuple[Sample, Sample]:
        """Two groups to fit with, and the rest to judge with."""
        return self._groups(slice(2)), self._groups(slice(2, None))

    def _groups(self, groups: slice) -> Sample:
        return Sample(self.y[groups], self.weight[groups], self.log_target[groups], self.complete)


def resample(chance: Array, weight: Array, count: int) -> Array:
    """Systematic resampling from one uniform number: indices in their old order, so relatives stay together."""
    cumulative = xp.cumsum(weight)
    return xp.minimum(
        xp.searchsorted(cumulative, cumulative[-1] * (xp.arange(count) + chance) / count), len(weight) - 1
    )


def _agreement(halves: Array) -> Array:
    """The share of an estimate that is signal, from how well its two independent halves agree."""
    return xp.clip(xp.sum(halves[0] * halves[1]) / (xp.sum(halves.mean(0) ** 2) + 1e-30), 0, 1 - 1e-6)


def _refined(component: Component, y: Array, weight: Array) -> Component:
    """One step of expectation-maximisation, from two halves of weighted points."""
    d = y.shape[-1]
    z = component.whiten(y)
    _, slope, heavy = component.radial(squared_length(z))
    total = weight.sum(1, keepdims=True) + 1e-30
    # Each half is eked out with a few imaginary points that say "no change".
    count = total**2 / (xp.sum(weight**2, axis=1, keepdims=True) + 1e-30)
    trust = count / (count + 2)
    pull = weight * slope * trust / total

    means = (pull[:, None] @ z)[:, 0] / (pull.sum(1, keepdims=True) + 1 - trust)
    shift = _agreement(means) * means.mean(0)
    z -= shift
    moments = (pull[..., None] * z).mT @ z + (1 - trust)[..., None] * xp.eye(d)
    widths = xp.sqrt(xp.diagonal(moments, axis1=1, axis2=2))
    correlations = moments / (widths[:, :, None] * widths[:, None, :]) - xp.eye(d)
    agreement = _agreement(correlations)
    agreement *= component.dense | (agreement > 0.2)
    lower = xp.linalg.cholesky(xp.eye(d) + agreement * correlations.mean(0))
    scales = xp.sqrt(xp.mean(widths**2, axis=0)) ** _agreement(xp.log(widths))

    moved = component._replace(
        log_weight=xp.log(total.sum()),
        mean=component.mean + shift @ component.factor,
        heavy_share=xp.clip(xp.sum(weight * heavy) / total.sum(), LEAST_HEAVY_SHARE, 0.9),
    )
    refined = moved.stretched(scales).reshaped(
        lower.T, xp.linalg.inv(lower.T), xp.sum(xp.log(xp.diagonal(lower))), agreement > 0
    )
    return select(xp.isfinite(refined.log_volume), refined, component)


def refine(mixture: Mixture, sample: Sample, steps: Array | int) -> Mixture:
    """Expectation-maximisation on a sample of two groups."""

    def step(_: Array, old: Mixture) -> Mixture:
        total = old.log_density(sample.y)

        def visit(k: Array, component: Component, carry: tuple[Mixture, Array]) -> tuple[Mixture, Array]:
            share = xp.exp(component.log_density(sample.y) - total)
            weight, unseen = sample.weight * share / sample.weight.sum(), sample.lacks(k, component, share)
            refined = branch(unseen, lambda: component, lambda: _refined(component, sample.y, weight))
            return carry[0].put(k, refined), put(carry[1], k, unseen)

        new, unseen = old.fold(visit, (old, xp.zeros(old.capacity, bool)))
        # Components that the sample lacks keep their weight, and the others share the rest.
        rest = xp.log(xp.sum(xp.exp(old.log_weights()) * ~unseen))
        return new.weighted(new.components.log_weight + xp.where(unseen, 0, rest))

    return repeat(steps, step, mixture)


def gain(new: Array, old: Array, sample: Sample) -> Array:
    """A cautious estimate of the mean rise from one log density of the sample to another."""
    rise = sample.mean(new - old)
    count = xp.sum(sample.weight) ** 2 / xp.sum(sample.weight**2)
    return rise - 2 * xp.sqrt(sample.mean((new - old - rise) ** 2) / count)


def fit_mixture(mixture: Mixture, sample: Sample, key: Array) -> Mixture:
    """Refine the mixture, then give it new components for as long as held-out points gain from each."""
    fitting, judging = sample.split()
    uniforms = uniform(key, MAX_BIRTHS + 1)

    def attempt(carry: tuple[Mixture, Array, Array]) -> tuple[Mixture, Array, Array]:
        old, turn, _ = carry
        first = turn == 0
        start = branch(first, lambda: old, lambda: old.add(_newborn(old, fitting, uniforms[turn])))
        new = refine(start, fitting, xp.where(first, 3, 6))
        mismatch = judging.mismatch(new)
        rise = gain(new.log_density(judging.y), old.log_density(judging.y), judging)
        better = rise > xp.where(first, -0.05, 0.05 + mismatch / 20)
        # The scout's groups share ancestors, so noise can pass for a gain; the mismatch shows when it has.
        better &= sample.complete | (mismatch < 2 * judging.mismatch(old))
        kept = select(better, new, old)
        return (
            kept,
            turn + 1,
            (better | first) & (mismatch > WORTH_A_BIRTH) & (turn < MAX_BIRTHS) & (kept.size < kept.capacity // 2),
        )

    return prune(iterate(lambda carry: carry[2], attempt, (mixture, xp.array(0), xp.array(True)))[0], sample)


def _newborn(mixture: Mixture, sample: Sample, chance: Array) -> Component:
    """A smaller copy of the local component, at a point that the mixture covers too thinly."""
    ratio = sample.log_target - mixture.log_density(sample.y)
    need = sample.weight * xp.maximum(ratio - sample.mean(ratio), 0) ** 2
    point = sample.y.reshape(need.size, -1)[resample(chance, finite(need.ravel()), 1)[0]]
    parent = mixture.at(mixture.local(point, -1, 0.5).label)
    shrink = xp.full(point.shape, 0.5 ** (1 / point.size**0.5))
    return parent._replace(mean=point).stretched(shrink)


def prune(mixture: Mixture, sample: Sample) -> Mixture:
    """Drop components that hold no mass, or whose points the others cover nearly as well."""

    def visit(back: Array, carry: tuple[Mixture, Array, Array]) -> tuple[Mixture, Array, Array]:
        kept, total, any_unseen = carry
        index = mixture.size - 1 - back
        component = kept.at(index)
        share = xp.exp(component.log_density(sample.y) - total)
        mass, thinning = sample.mean(share), -xp.log1p(-xp.minimum(share, 1 - 1e-6))
        loss = sample.mean(thinning) + xp.log1p(-xp.exp(component.log_weight))
        covered = (loss < 0.02) & (sample.mean(share * thinning) < 1.5 * mass)
        # An unseen component that took the first place would be fitted to the sample next time.
        unseen = sample.lacks(index, component, share) | (any_unseen & (index == 0))

        def without() -> tuple[Mixture, Array]:
            return kept.remove(index), kept.remove(index).log_density(sample.y)

        needless = (kept.size > 1) & ~unseen & (covered | (mass < NEGLIGIBLE_WEIGHT))
        return *branch(needless, without, lambda: (kept, total)), any_unseen | unseen

    start = mixture, mixture.log_density(sample.y), xp.array(False)
    return repeat(xp.where(mixture.size > 1, mixture.size, 0), visit, start)[0]


def match_scores(component: Component, x: Array, gradient: Array, weight: Array) -> Component:
    """The Gaussian whose covariance is the geometric mean of the points' and the inverse of their gradients'.

    That is exact for a Gaussian target however few the points, and between separate modes it stays near their own
    widths (Seyboldt, Carlson & Carpenter's preconditioner, as in nutpie).
    """
    count, d = x.shape
    component = component._replace(mean=weight @ x)
    root, varied = xp.sqrt(weight)[:, None], x.max(0) > x.min(0)
    z = root * component.whiten(x)
    g = root * component.times(gradient - weight @ gradient, component.factor.T)
    spread, steepness = xp.sum(z**2, axis=0), xp.sum(g**2, axis=0)
    # Walls and plateaus show in no gradient, so the points' own spread is an upper limit.
    scales = (spread / xp.maximum(steepness, 0.5 / spread)) ** 0.25
    scales = xp.where(varied & xp.isfinite(xp.log(scales)), scales, 1)
    component, z, g = component.stretched(scales), z / scales, g * scales

    def with_correlations() -> Component:
        few = d > count // 2
        ridge = xp.eye(d) * (1 if few else 1e-6)
        lower = xp.linalg.cholesky(z.T @ z + ridge)
        values, vectors = xp.linalg.eigh(finite(lower.T @ (g.T @ g + ridge) @ lower))
        values = xp.maximum(values, 1 if few else max(1 - (2 * d / count) ** 0.5, 0.03) ** 4)
        factor = (lower @ vectors * values**-0.25).T
        whitener = xp.linalg.inv(lower.T) @ (vectors * values**0.25)
        log_volume = xp.sum(xp.log(xp.diagonal(lower))) - xp.sum(xp.log(values)) / 4
        usable = xp.isfinite(log_volume) & varied.all()
        return select(usable, component.reshaped(factor, whitener, log_volume), component)

    correlated = (d <= ALWAYS_DENSE) | component.dense | (xp.sum((z + g) ** 2) > 0.1 * d)
    fitted = branch(correlated, with_correlations, lambda: component)

    # Where the gradients are those of a Gaussian, their mean says how far the points' mean is from its centre.
    slopes = fitted.times(gradient, fitted.factor.T)
    offsets = fitted.whiten(x) + slopes
    offset = weight @ offsets
    gaussian = weight @ squared_length(offsets - offset) < 0.02 * d
    return fitted._replace(mean=fitted.mean + gaussian * fitted.times(offset, fitted.factor))

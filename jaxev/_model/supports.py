"""Maps between one distribution's support and unbounded coordinates."""

import enum
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.transforms import biject_to
from numpyro.distributions.util import sum_rightmost

from jaxev._model import chart as charts
from jaxev._model.chart import Chart, turn_seam
from jaxev._model.periodic import Periodic

POWER_TAILED = dist.Cauchy, dist.StudentT  # their coordinates are logarithmic far out, where chains would crawl
LOCATION_SCALE = dist.Normal, dist.Laplace, dist.Logistic, *POWER_TAILED

# Every verb traces the prior afresh, several times; `jit` remembers these parts, and their derivatives.
gap_to_bound, from_gap = jax.jit(charts.gap_to_bound), jax.jit(charts.from_gap)


class Kind(enum.Enum):
    REAL = enum.auto()
    ABOVE = enum.auto()  # has a lower bound
    BELOW = enum.auto()
    INTERVAL = enum.auto()
    PERIODIC = enum.auto()
    OTHER = enum.auto()  # a simplex, an ordered vector, a correlation matrix


def family(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution beneath any `expand` and `to_event`."""
    while isinstance(distribution, dist.ExpandedDistribution | dist.Independent):
        distribution = distribution.base_dist
    return distribution


def completed(distribution: dist.Distribution) -> dist.Distribution:
    """The distribution with a support that holds all of it. NumPyro gives a mixture that of its first component."""

    def is_mixture(node: Any) -> bool:
        return isinstance(node, dist.MixtureGeneral)

    def complete(node: Any) -> Any:
        if not is_mixture(node) or any(kind_of(part) is Kind.OTHER for part in node.component_distributions):
            return node
        parts = [completed(part) for part in node.component_distributions]
        lows, highs = zip(*map(bounds, parts), strict=True)
        hull = constraints.interval(_extreme(lows, -np.inf), _extreme(highs, np.inf))
        support = node.support if all(kind_of(part) is Kind.PERIODIC for part in parts) else hull
        support = constraints.independent(support, node.event_dim - support.event_dim) if node.event_dim else support
        return dist.MixtureGeneral(node.mixing_distribution, parts, support=support)

    has_mixture = any(map(is_mixture, jax.tree.leaves(distribution, is_leaf=is_mixture)))
    return jax.tree.map(complete, distribution, is_leaf=is_mixture) if has_mixture else distribution


def _extreme(values: tuple[Any, ...], infinity: float) -> Any:
    """The bound that lies furthest towards an infinity. `kind_of` must be able to tell if that is infinite."""
    if any(map(_is_absent, values)):
        return infinity
    library = jnp if any(isinstance(value, jax.core.Tracer) for value in values) else np
    return functools.reduce(library.maximum if infinity > 0 else library.minimum, values)


def _is_absent(bound: Any) -> bool:
    return not (isinstance(bound, jax.core.Tracer) or np.isfinite(bound).any())


def _of_an_element(constraint: constraints.Constraint | None) -> constraints.Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def _bounds_of(constraint: constraints.Constraint | None) -> tuple[Any, Any]:
    constraint = _of_an_element(constraint)
    return getattr(constraint, "lower_bound", -np.inf), getattr(constraint, "upper_bound", np.inf)


def bounds(distribution: dist.Distribution) -> tuple[Any, Any]:
    """Each element's lower and upper bound, infinite where it has none."""
    return _bounds_of(distribution.support)


def fixed_bounds(constraint: constraints.Constraint | None) -> tuple[float, float]:
    """Bounds that hold for every element, whatever the parameters; infinite where none is known."""
    low, high = _bounds_of(constraint)
    return (
        -np.inf if isinstance(low, jax.core.Tracer) else float(np.min(np.asarray(low))),
        np.inf if isinstance(high, jax.core.Tracer) else float(np.max(np.asarray(high))),
    )


def kind_of(distribution: dist.Distribution) -> Kind:
    support = _of_an_element(distribution.support)
    if isinstance(family(distribution), Periodic) or support is constraints.circular:
        return Kind.PERIODIC
    if support.event_dim > 0:
        return Kind.OTHER
    low, high = (not _is_absent(bound) for bound in bounds(distribution))
    return (Kind.INTERVAL if high else Kind.ABOVE) if low else (Kind.BELOW if high else Kind.REAL)


def geometry(distribution: dist.Distribution) -> str:
    """The name of the support, such as simplex; box where each element has its own bounds."""
    return (
        type(_of_an_element(distribution.support)).__name__.strip("_").lower()
        if kind_of(distribution) is Kind.OTHER
        else "box"
    )


def free_shape(distribution: dist.Distribution) -> tuple[int, ...]:
    """The shape of the coordinates: a simplex has one fewer than it has entries."""
    if kind_of(distribution) is Kind.OTHER:
        return tuple(biject_to(distribution.support).inverse_shape(distribution.shape()))
    return tuple(distribution.shape())


def _smallest_gap(bound: Array, scale: Array | float = 1.0) -> Array:
    """The least distance from a bound, in units of `scale`, that floating point can hold with room to spare."""
    info = jnp.finfo(jnp.result_type(float))
    return jnp.maximum(info.tiny / info.eps, info.eps * jnp.abs(bound) / scale)


def constrain(distribution: dist.Distribution, kind: Kind, x: Array, chart: Chart) -> tuple[Array, Array]:
    """The value at coordinates `x`, and the log density of each independent element or vector in `x`.

    Values stop short of their bounds. Gamma, beta and Dirichlet priors can hold real mass beyond that point, so their
    densities are continued there.
    """
    base = family(distribution)
    low, high = bounds(distribution)
    if kind is Kind.REAL:
        origin, unit = _frame(base, chart)
        stretched, slope = (jnp.sinh(x), jnp.cosh(x)) if isinstance(base, POWER_TAILED) else (x, jnp.ones_like(x))
        value, log_slope = origin + unit * stretched, jnp.log(unit * slope)
        if isinstance(base, dist.Normal) and chart.standardised is not None:
            # Under a tiny scale, value - loc would round to nothing.
            z = jnp.where(chart.standardised > 0, x, (x - base.loc) / base.scale)
            return value, log_slope - jnp.log(base.scale * (2 * np.pi) ** 0.5) - z**2 / 2
    elif kind in (Kind.ABOVE, Kind.BELOW):
        bound, sign = (low, 1) if kind is Kind.ABOVE else (high, -1)
        held = jnp.clip(x, jnp.log(_smallest_gap(bound)), -jnp.log(_smallest_gap(jnp.zeros(()))))
        value, log_slope = bound + sign * jnp.exp(held), held - jnp.abs(x - held)
        if isinstance(base, dist.Gamma | dist.InverseGamma):
            scaled = jnp.log(base.rate) + (x if isinstance(base, dist.Gamma) else -x)
            return value, base.concentration * scaled - jnp.exp(scaled) - gammaln(base.concentration)
    elif kind in (Kind.INTERVAL, Kind.PERIODIC):
        gap, log_slope = gap_to_bound(x, chart.sharpness)
        gap, lower = turn_seam(gap, x < 0, chart.turn) if kind is Kind.PERIODIC else (gap, x < 0)
        width = high - low
        least = jnp.where(lower, _smallest_gap(low, width), _smallest_gap(high, width))
        held = jnp.maximum(gap, least)
        value = jnp.where(lower, low + width * held, high - width * held)
        if isinstance(base, dist.Beta):
            power = jnp.where(lower, base.concentration1, base.concentration0)
            shown = jnp.where(lower, value, 1 - value)
            log_slope += (power - 1) * jnp.where(gap < 1e-12, log_slope - jnp.log(shown), 0)  # there, gap = slope
        log_slope += jnp.log(width)
    elif isinstance(base, dist.Dirichlet):
        log_value = jax.nn.log_softmax(jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]))
        alpha = jnp.broadcast_to(base.concentration, log_value.shape)
        log_density = jnp.sum(alpha * log_value - gammaln(alpha), axis=-1) + gammaln(alpha.sum(-1))
        return jnp.maximum(jnp.exp(log_value), _smallest_gap(jnp.zeros(()))), log_density
    else:
        transform = biject_to(distribution.support)
        value = transform(x)
        log_slope = transform.log_abs_det_jacobian(x, value)
    log_density = base.log_prob(value)
    return value, log_density + sum_rightmost(log_slope, max(jnp.ndim(log_slope) - jnp.ndim(log_density), 0))


def _frame(base: dist.Distribution, chart: Chart) -> tuple[Array | float, Array | float]:
    """The origin and the unit of an unbounded parameter's coordinate."""
    if chart.standardised is not None:
        return jnp.where(chart.standardised > 0, base.loc, 0), jnp.where(chart.standardised > 0, base.scale, 1)
    return (base.loc, base.scale) if isinstance(base, POWER_TAILED) else (0.0, 1.0)


def unconstrain(distribution: dist.Distribution, kind: Kind, value: Array, chart: Chart) -> Array:
    """The coordinates of `value`; finite even for a value that has rounded onto a bound."""
    low, high = bounds(distribution)
    tiny = _smallest_gap(jnp.zeros(()))
    if kind is Kind.REAL:
        base = family(distribution)
        origin, unit = _frame(base, chart)
        return jnp.arcsinh((value - origin) / unit) if isinstance(base, POWER_TAILED) else (value - origin) / unit
    if kind in (Kind.ABOVE, Kind.BELOW):
        gap, bound = (value - low, low) if kind is Kind.ABOVE else (high - value, high)
        return jnp.log(jnp.clip(gap, _smallest_gap(bound), 1 / tiny))
    if kind in (Kind.INTERVAL, Kind.PERIODIC):
        lower = value - low < high - value
        gap = jnp.where(lower, value - low, high - value) / (high - low)
        gap = jnp.maximum(gap, _smallest_gap(jnp.where(lower, low, high), high - low))
        gap, lower = turn_seam(gap, lower, -chart.turn) if kind is Kind.PERIODIC else (gap, lower)
        return from_gap(gap, lower, chart.sharpness)
    if isinstance(family(distribution), dist.Dirichlet):
        log_value = jnp.log(jnp.maximum(value, tiny))
        return log_value[..., :-1] - log_value[..., -1:]
    return biject_to(distribution.support).inv(value)


def at_limit(distribution: dist.Distribution, kind: Kind, value: Array) -> Array:
    """Whether any element is about as large, or as near to a bound, as floating point allows it or its square."""
    least = jnp.sqrt(_smallest_gap(jnp.zeros(())))
    huge = jnp.any(abs(value) > 1 / least)
    if kind not in (Kind.ABOVE, Kind.BELOW, Kind.INTERVAL):
        return huge
    low, high = bounds(distribution)
    width = high - low if kind is Kind.INTERVAL else 1.0
    gaps = [(value - low, low)] * (kind is not Kind.BELOW) + [(high - value, high)] * (kind is not Kind.ABOVE)
    return huge | jnp.any(jnp.stack([gap / width < least + 10 * _smallest_gap(bound, width) for gap, bound in gaps]))

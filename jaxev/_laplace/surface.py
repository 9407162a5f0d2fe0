"""The log posterior of some datasets, as the search, the integral and the checks see it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxev._arrays import Array, branch, epsilon, finite, xp
from jaxev._laplace.algebra import as_matrix, smallest_length
from jaxev._laplace.frame import Programs
from jaxev._model.faults import is_overflow
from jaxev._model.program import Program
from jaxev._model.reach import allowed_depth
from jaxev._model.target import Switches

ZERO = -1e20  # a log density below this stands in for log 0


class Expansion(NamedTuple):
    """The log density about a point: its smooth part, and the scalar priors."""

    position: Array
    value: Array
    gradient: Array
    hessian: Array
    prior: Array
    prior_gradient: Array
    prior_curvature: Array

    @property
    def log_posterior(self) -> Array:
        return self.value + self.prior.sum(-1)

    @property
    def slope(self) -> Array:
        return self.gradient + self.prior_gradient

    @property
    def precision(self) -> Array:
        return -self.hessian - as_matrix(self.prior_curvature)


class Region(NamedTuple):
    """Where the prior lies. Each field has one entry for each coordinate."""

    low: Array  # just inside the support, where every density is finite; a circle has no bounds
    high: Array
    period: Array  # infinite for all but a circle
    centre: Array
    width: Array
    scalar: Array
    needed: Array  # whether the datasets or the constraint depend on it

    @staticmethod
    def of(draws: Array, low: Array, high: Array, periodic: Array, scalar: Array, needed: Array) -> Region:
        ordered, count = xp.sort(draws, axis=0), len(draws)
        width = xp.maximum(finite(ordered[3 * count // 4] - ordered[count // 4]) / 1.35, smallest_length())

        def margin(bound: Array, nearest: Array) -> Array:
            return xp.maximum(finite(2 * epsilon() * (abs(bound) + abs(nearest - bound))), smallest_length())

        inner_low = xp.where(periodic, -xp.inf, low + margin(low, ordered[0]))
        inner_high = xp.where(periodic, xp.inf, high - margin(high, ordered[-1]))
        centre = xp.clip(ordered[count // 2], inner_low, inner_high)
        return Region(inner_low, inner_high, xp.where(periodic, high - low, xp.inf), centre, width, scalar, needed)

    @property
    def integrated(self) -> Array:
        """The coordinates whose priors are integrated as they are."""
        return self.scalar & self.needed

    def clip(self, z: Array) -> Array:
        return xp.clip(z, self.low, self.high)

    def around(self, z: Array) -> tuple[Array, Array]:
        """The bounds, with each circle cut open opposite z."""
        return xp.maximum(self.low, z - self.period / 2), xp.minimum(self.high, z + self.period / 2)

    def shortest(self, move: Array) -> Array:
        """The same move, the short way round each circle."""
        return move - finite(self.period) * xp.round(move / self.period)

    def units(self, z: Array) -> Array:
        """A long step from z. A prior may span many decades, so beside a bound it is the distance to that."""
        nearness = 1 / (z - self.low + smallest_length()) + 1 / (self.high - z + smallest_length())
        return xp.where(nearness > 0, 1 / nearness, self.width)


class Surface(NamedTuple):
    """Every method takes points in rows. `each` and `each_live` run a program on them."""

    programs: Programs
    switches: Switches
    region: Region
    each: Callable[..., Any]
    each_live: Callable[..., Any]

    def smooth(self, z: Array) -> Array:
        """An overflow counts as a zero likelihood."""
        values = self._values(self.programs.smooth, z)
        return xp.where(values == xp.inf, -xp.inf, values)

    def scalar_priors(self, z: Array) -> Array:
        return self._counted(self.each(self.programs.scalar, z))

    def log_posteriors(self, z: Array) -> Array:
        return self.smooth(z) + self.scalar_priors(z).sum(-1)

    def screened(self, draws: Array) -> tuple[Array, Array]:
        """The log posteriors of prior draws, and those at which the model is at fault."""
        smooth = self.programs.smooth
        log_posteriors = self._values(smooth, draws) + self.scalar_priors(draws).sum(-1)
        infinite = log_posteriors == xp.inf
        harmless = branch(
            infinite.any(), lambda: is_overflow(self._values, smooth, draws[infinite.argmax()], draws), infinite.any
        )
        return xp.where(infinite, -xp.inf, log_posteriors), xp.isnan(log_posteriors) | (infinite & ~harmless)

    def reaching(self, z: Array) -> Surface:
        """With room, in the prior's tails, to go on from these points."""
        if self.programs.depth is None:
            return self
        depth = xp.maximum(self.switches.depth, allowed_depth(self.each(self.programs.depth, z, self.switches)))
        return self._replace(switches=self.switches._replace(depth=depth))

    def expand(self, z: Array, live: Array) -> Expansion:
        """Rows that are not live may be skipped. A derivative that is not finite counts as zero."""
        value, *smooth = self.each_live(self.programs.expand, z, live, self.region.width, self.switches)
        prior, *scalar = map(self._counted, self.each(self.programs.expand_scalar, z))
        gradient, hessian, prior_gradient, prior_curvature = map(finite, smooth + scalar)
        return Expansion(z, value, gradient, hessian, prior, prior_gradient, prior_curvature)

    def _values(self, program: Program, z: Array) -> Array:
        return self.each(program, z, self.switches)

    def _counted(self, terms: Array) -> Array:
        return xp.where(self.switches.coordinates, terms, 0)


def each(program: Program, rows: Array, *rest: Any) -> Any:
    return jax.vmap(lambda row: program(row, *rest))(rows)


def each_live(program: Program, rows: Array, live: Array, *rest: Any) -> Any:
    """One row at a time, which bounds the memory and lets finished searches cost nothing."""

    def run(row: Array) -> Any:
        return program.run(row, *rest)

    nothing = jax.tree.map(jnp.zeros_like, jax.eval_shape(run, rows[0]))
    return jax.lax.map(lambda pair: jax.lax.cond(pair[1], run, lambda _: nothing, pair[0]), (rows, live))

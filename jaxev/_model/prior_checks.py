"""Whether a prior's support and density are those of its own draws."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from jax.scipy.stats import norm

from jaxev._arrays import new_key
from jaxev._model import supports
from jaxev._model.chart import Chart
from jaxev._model.periodic import Periodic
from jaxev._model.program import evaluated
from jaxev._model.space import Space, sample, walk
from jaxev._model.terms import required
from jaxev.errors import InputError

# The tests put these through the same check, so a model need not compile it. Their subclasses are checked.
VOUCHED_FOR = frozenset(
    [
        Periodic,
        *(dist.Uniform, dist.LogUniform, dist.Normal, dist.HalfNormal, dist.LogNormal, dist.MultivariateNormal),
        *(dist.Cauchy, dist.HalfCauchy, dist.StudentT, dist.Laplace, dist.Logistic, dist.Exponential, dist.VonMises),
        *(dist.Gamma, dist.InverseGamma, dist.Chi2, dist.Beta, dist.BetaProportion, dist.Dirichlet),
        *(dist.LeftTruncatedDistribution, dist.RightTruncatedDistribution, dist.TwoSidedTruncatedDistribution),
    ]
)
NUMBERS, MOST_DRAWS, FEWEST_DRAWS = 2**20, 2**16, 2**10  # of one prior; the most show a fault of 1% in its mass
SIGMAS = 6  # so that 10,000 sound elements all pass
ATOM = 10  # times as many draws of one value as of its neighbours, which rounding would repeat as often


class Faults(NamedTuple):
    outside: Any
    atom: Any
    mismatch: Any

    def error(self, name: str) -> InputError:
        if self.atom:
            return InputError(
                f"The prior of {name!r} puts mass on a single value, which no density describes. Run one model with "
                "the parameter fixed there and one with the continuous part, and add their evidences with those masses."
            )
        cause = "lie outside its `support`, or are NaN" if self.outside else "do not follow its `log_prob`"
        return InputError(
            f"Draws from the prior of {name!r} {cause}. Check its arguments, leave validate_args on, and in a class of "
            "your own make `sample`, `support` and a normalised `log_prob` agree."
        )


def check_priors(space: Space) -> Any:
    """Refuse a faulty prior. Returns whether those are sound whose arguments a caller is tracing."""
    names = [name for name, site in space.sites.items() if site.family not in VOUCHED_FOR and site.size]
    sound = True
    for name, faults in evaluated(lambda: _faults(space, names, new_key(0))).items() if names else ():
        sound &= required(~(faults.outside | faults.atom | faults.mismatch), functools.partial(faults.error, name))
    return sound


def _faults(space: Space, names: list[str], key: Array) -> dict[str, Faults]:
    """Those of these sites. In a hierarchy, parents that are drawn may be extreme and those at the origin impossible,
    so a fault must show under both.
    """
    chart = Chart.neutral(space.dimension)
    parents = jnp.zeros((1, space.dimension))
    if callable(space.prior):
        parents = jnp.stack([parents[0], space.draw(key, chart)])

    def given(x: Array) -> dict[str, Faults]:
        values, found = space.constrain(space.split(x), chart)[0], {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            if name in names:
                found[name] = examine(supports.family(distribution), space.sites[name].kind, key, name)
            return values[name]

        walk(space.prior, choose)
        return found

    def in_all(faults: Faults) -> Faults:
        return Faults(*(flags.any() & (faults.outside | faults.atom | faults.mismatch).all() for flags in faults))

    return {name: in_all(faults) for name, faults in jax.lax.map(given, parents).items()}


def examine(distribution: dist.Distribution, kind: supports.Kind, key: Array, name: str) -> Faults:
    count = int(np.clip(NUMBERS // np.prod(distribution.shape()), FEWEST_DRAWS, MOST_DRAWS))
    draw_key, normal_key = jax.random.split(key)
    chart = Chart(None, 0.0, None)
    values = sample(name, distribution, draw_key, (count,))
    x = jax.vmap(lambda value: supports.unconstrain(distribution, kind, value, chart))(values)
    by_element = x.reshape(count, np.prod(distribution.batch_shape, dtype=int), -1)

    def log_density(points: Array) -> Array:
        at = jax.vmap(lambda point: supports.constrain(distribution, kind, point.reshape(x.shape[1:]), chart)[1])
        return jnp.nan_to_num(at(points), nan=-jnp.inf).reshape(points.shape[:2])

    outside = ~jnp.all(distribution.support(values))
    free = x if kind is supports.Kind.OTHER else values  # a correlation matrix has constant entries
    return Faults(outside, _has_atom(free), _mismatched(log_density, by_element, normal_key))


def _has_atom(x: Array) -> Array:
    def in_column(column: Array) -> Array:
        repeats = jnp.pad(jnp.bincount(jnp.cumsum(jnp.diff(column) != 0), length=len(column)), 1)
        return jnp.any(repeats[1:-1] >= ATOM * jnp.maximum(jnp.maximum(repeats[:-2], repeats[2:]), 1))

    return jax.vmap(in_column, 1)(jnp.sort(x.reshape(len(x), -1), axis=0)).any()


def _mismatched(log_density: Any, x: Array, key: Array) -> Array:
    """For densities p and g, ∫ pg / (p + g) over any region is a mean over draws of either (Meng & Wong 1996).

    Both means are of numbers from 0 to 1, so their errors can be trusted however badly g, a Gaussian, fits.
    """
    fitting, own = x[: len(x) // 8], x[len(x) // 8 :]
    centre, width = fitting.mean(0), fitting.std(0)
    ends = centre[:, :1] + width[:, :1] * np.array([-0.7, 0, 0.7, np.inf])

    def shares(points: Array, sign: int) -> Array:
        log_ratio = log_density(points) - norm.logpdf(points, centre, width).sum(-1)
        return jax.nn.sigmoid(sign * log_ratio)[..., None] * (points[..., :1] < ends)

    first, second = shares(own, -1), shares(centre + width * jax.random.normal(key, own.shape), 1)
    error = jnp.sqrt((first.var(0) + second.var(0)) / len(own))
    return jnp.any(abs(first.mean(0) - second.mean(0)) > SIGMAS * (error + SIGMAS / len(own)))  # Bernstein's bound

"""A prior's free parameters as one flat vector of unbounded coordinates."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array

from jaxev._model import adapter, supports
from jaxev._model.chart import Chart
from jaxev._model.supports import Kind
from jaxev._model.terms import Parameters, explained
from jaxev.errors import InputError

Prior = Mapping[str, Any] | Callable[[], Any]

MAX_DIMENSION = 10_000


@dataclass(frozen=True)
class Site:
    """One named free parameter, which may be an array."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    free_shape: tuple[int, ...]
    start: int
    geometry: str
    family: type
    movable: bool  # its location and scale may depend on other sites, so the chart chooses whether to follow them

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    def take(self, vector: Array) -> Array:
        """This site's part of a vector with one entry for each coordinate."""
        return jnp.asarray(vector)[self.start : self.start + self.size].reshape(self.free_shape)

    def chart(self, chart: Chart) -> Chart:
        sharpness = None if chart.sharpness is None else self.take(chart.sharpness)
        return Chart(sharpness, self.take(chart.turn), self.take(chart.standardised) if self.movable else None)


def walk(prior: Prior, choose: adapter.Choose) -> Parameters:
    """Every parameter's value, where `choose(name, distribution)` picks the free ones, parents first."""

    def pick(name: str, distribution: dist.Distribution) -> Array:
        return choose(name, supports.completed(distribution))

    if callable(prior):
        sites = adapter.run_sites(prior, pick)
        if observed := adapter.observed_sites(sites):
            raise InputError(
                f"The prior has the observed site or factor {next(iter(observed))!r}, so it is not normalised. Move "
                "that term to a likelihood, or build the whole model with Model.from_numpyro."
            )
        return adapter.parameters_of(sites)
    return {name: pick(name, entry) if isinstance(entry, dist.Distribution) else entry for name, entry in prior.items()}


def check_distribution(name: str, distribution: dist.Distribution) -> None:
    """Refuse a prior that has no normalised, continuous density."""
    base = supports.family(distribution)
    unbounded = isinstance(base, dist.Uniform) and supports.kind_of(base) not in (Kind.INTERVAL, Kind.PERIODIC)
    if unbounded or isinstance(base, dist.ImproperUniform | dist.MaskedDistribution):
        raise InputError(
            f"The prior of {name!r} is improper, so the evidence is undefined. Give it a normalised distribution."
        )
    if isinstance(base, dist.Delta):
        raise InputError(f"The prior of {name!r} is a Delta. Fix it with a plain number or numpyro.deterministic.")
    if distribution.support.is_discrete:
        raise InputError(
            f"Parameter {name!r} is discrete, and jaxev samples only continuous ones. Sum it out in the likelihood: "
            "jax.nn.logsumexp, over its values, of log prior + log L. For the label of a mixture's component, observe "
            "the data under dist.MixtureSameFamily."
        )


def placeholder(name: str, distribution: dist.Distribution) -> Array:
    """A `choose` for a trace that computes nothing: it checks the prior, and gives a value of the right shape."""
    check_distribution(name, distribution)
    return jnp.full(distribution.shape(), 0.5) + 0


def sample(name: str, distribution: dist.Distribution, key: Array, shape: tuple[int, ...] = ()) -> Array:
    try:
        return distribution.sample(key, shape)
    except NotImplementedError:
        raise InputError(f"The prior of {name!r} cannot be sampled. Give it a `sample` method.") from None


class Space:
    """The layout of a prior's coordinates, and the maps to and from them."""

    def __init__(self, prior: Prior) -> None:
        self.prior = prior
        self.sites: dict[str, Site] = {}
        self.dimension = 0
        with explained("prior"):
            jax.eval_shape(lambda: walk(prior, self._add_site))

    def _add_site(self, name: str, distribution: dist.Distribution) -> Array:
        value = placeholder(name, distribution)
        try:
            shape = supports.free_shape(distribution)
        except NotImplementedError:
            raise InputError(
                f"The support of {name!r}, {distribution.support}, has no map to unbounded coordinates. Build it from "
                "parameters with simpler priors."
            ) from None
        kind, geometry = supports.kind_of(distribution), supports.geometry(distribution)
        family = type(supports.family(distribution))
        movable = callable(self.prior) and issubclass(family, supports.LOCATION_SCALE)
        site = Site(name, kind, tuple(distribution.shape()), shape, self.dimension, geometry, family, movable)
        self.sites[name] = site
        self.dimension += site.size
        if self.dimension > MAX_DIMENSION:
            raise InputError(
                f"With {name!r} the model has more than the limit of {MAX_DIMENSION:,} free parameters. Fix some, or "
                "integrate them out in the likelihood."
            )
        return value

    def per_coordinate(self, flag: Callable[[Site], bool]) -> np.ndarray:
        """A flag of each site, repeated for each of its coordinates."""
        return np.array([flag(site) for site in self.sites.values() for _ in range(site.size)], bool)

    def rows(self) -> np.ndarray:
        """See `Edges.rows`."""
        shapes = [site.free_shape or (1,) for site in self.sites.values()]
        places = [(index[0], shape[0], math.prod(shape[1:])) for shape in shapes for index in np.ndindex(shape)]
        return np.array(places, int).reshape(-1, 3).T

    def split(self, x: Array) -> dict[str, Array]:
        return {name: site.take(x) for name, site in self.sites.items()}

    def constrain(self, parts: Mapping[str, Array], chart: Chart) -> tuple[Parameters, dict[str, Array]]:
        """The parameters at the coordinates `parts` (see `split`), and each site's log density in those coordinates."""
        log_densities = {}

        def choose(name: str, distribution: dist.Distribution) -> Array:
            site = self.sites[name]
            value, log_density = supports.constrain(distribution, site.kind, parts[name], site.chart(chart))
            log_densities[name] = jnp.sum(log_density)
            return value

        return walk(self.prior, choose), log_densities

    def unconstrain(self, choose: adapter.Choose, chart: Chart) -> Array:
        """The coordinates of the values that `choose` picks."""
        parts = [jnp.zeros(0)]

        def record(name: str, distribution: dist.Distribution) -> Array:
            site, value = self.sites[name], choose(name, distribution)
            parts.append(supports.unconstrain(distribution, site.kind, value, site.chart(chart)).ravel())
            return value

        walk(self.prior, record)
        return jnp.concatenate(parts)

    def sampler(self, key: Array) -> adapter.Choose:
        """A `choose` that draws each site from its prior."""

        def draw(name: str, distribution: dist.Distribution) -> Array:
            return sample(name, distribution, jax.random.fold_in(key, self.sites[name].start))

        return draw

    def draw(self, key: Array, chart: Chart) -> Array:
        """The coordinates of one draw from the prior."""
        return self.unconstrain(self.sampler(key), chart)

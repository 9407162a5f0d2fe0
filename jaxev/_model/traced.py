"""A model traced for one call of a verb."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.scipy.stats import norm

from jaxev._arrays import new_key
from jaxev._model import fidelity, terms
from jaxev._model.chart import Chart, Edges
from jaxev._model.model import Model
from jaxev._model.parts import parts_of
from jaxev._model.precision import warn_of_rounded_data
from jaxev._model.prior_checks import check_priors
from jaxev._model.program import Program, dependencies, digest, equations
from jaxev._model.reach import PriorDraws, plain_points
from jaxev._model.space import Parameters, Space
from jaxev._model.supports import Kind
from jaxev._model.target import Evaluation, Switches, Target
from jaxev.errors import InputError


class TracedModel:
    """A model as it stands now. Creating one checks the model; an ordinary one is neither sampled nor compiled."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"Expected a jaxev.Model, not a {type(model).__name__}. Use jaxev.Model(prior, likelihood) or "
                "jaxev.Model.from_numpyro(function, *data)."
            )
        self.model = model
        self.space = Space(model.prior)
        self.dimension = self.space.dimension
        self.chart = Chart.neutral(self.dimension)
        self.differentiable = True
        self.calls_python = False
        self.guarded = False  # a call may take any time, so none is made where the prior rules the point out
        self._suspects: dict[str, Callable[[Parameters], Any]] = {}  # that caught an error of tracing
        self._rounded: set[bytes] = set()
        self._parents = self._site_parents()  # the sites that each site's prior reads
        # The outcome of the checks that must wait, because a caller is tracing their data.
        self.sound = check_priors(self.space)
        # The sites that the constraint reads, and that each dataset reads.
        self._constrained = frozenset[str]()
        if model.constraint is not None:
            self._constrained = self._inspect("constraint", lambda p: model.log_likelihood(p, ()))
        self.reads = {
            name: self._inspect(f"likelihood of dataset {name!r}", functools.partial(terms.log_likelihood, name, f))
            for name, f in model.likelihood.items()
        }
        self.guarded &= self.dimension > 0
        self._guard = self._draws if self.guarded else None

    def needs(self, datasets: Sequence[str]) -> tuple[str, ...]:
        """The sites that the evidence of these datasets depends on."""
        return self.ancestry(self._constrained.union(*(self.reads[name] for name in datasets)))

    def ancestry(self, sites: frozenset[str]) -> tuple[str, ...]:
        """These sites and all that their priors depend on."""
        for name in reversed(self.space.sites):
            sites |= self._parents[name] if name in sites else frozenset()
        return tuple(name for name in self.space.sites if name in sites)

    def switches(self, datasets: Sequence[str]) -> Switches:
        needed = self.needs(datasets)
        active = np.array([name in datasets for name in self.model.datasets])
        return Switches(active, self.space.per_coordinate(lambda site: site.name in needed))

    def edges(self, datasets: Sequence[str]) -> Edges:
        needed = self.switches(datasets).coordinates
        periodic = self.space.per_coordinate(lambda site: site.kind is Kind.PERIODIC)
        bounded = periodic | self.space.per_coordinate(lambda site: site.kind is Kind.INTERVAL)
        hierarchical = self.space.per_coordinate(
            lambda site: site.movable and bool(self._parents[site.name] - {site.name})
        )
        return Edges(bounded & needed, periodic & needed, hierarchical & needed, self.space.rows())

    def target(self, datasets: Sequence[str]) -> Target:
        periodic = any(site.kind is Kind.PERIODIC for site in self.space.sites.values())
        return Target(*self._programs, self.switches(datasets), self.differentiable, periodic, parts_of(self.space))

    def log_density(self, x: Array, chart: Chart, switches: Switches) -> tuple[Array, Array]:
        """log prior and log L. Unlike a `Target`, this can be differentiated with respect to the model's data."""
        parameters, log_prior = self._with_log_prior(x, chart, switches)
        return log_prior, self.log_likelihood(parameters, switches)

    def _with_log_prior(self, x: Array, chart: Chart, switches: Switches) -> tuple[Parameters, Array]:
        parts = self.space.split(x)
        parameters, log_densities = self.space.constrain(parts, chart)
        log_prior = jnp.zeros(())
        for name, site in self.space.sites.items():
            needed = jnp.all(site.take(switches.coordinates))
            log_prior += jnp.where(needed, log_densities[name], jnp.sum(norm.logpdf(parts[name])))
        return parameters, log_prior

    def log_likelihood(self, parameters: Parameters, switches: Switches) -> Array:
        """log L of the datasets that are switched on; -inf where the constraint fails."""
        log_like = self.model.log_likelihood(parameters, ())
        if self._guard is not None:
            log_like = jnp.where(self.depth(parameters, switches) > switches.depth, -jnp.inf, log_like)
            parameters = self._guard.unless(log_like == 0, self.model, parameters)
        allowed = log_like == 0
        for index, name in enumerate(self.model.datasets):
            term = functools.partial(self.model.log_likelihood, datasets=[name])
            always = len(self.model.datasets) == 1 and self.model.constraint is None
            log_like += term(parameters) if always else _switched(switches.datasets[index], term, parameters)
        return log_like if self._guard is None else jnp.where(allowed, log_like, -jnp.inf)

    def depth(self, parameters: Parameters, switches: Switches) -> Array:
        """How far into its prior's tail any site lies that these datasets need; see `reach`."""
        needs, depth = [self.needs([dataset]) for dataset in self.model.datasets], jnp.zeros(())
        for name, own in self._draws.depths(self.model, parameters).items():
            needed = jnp.any(switches.datasets & np.array([name in sites for sites in needs]))
            depth = jnp.fmax(depth, jnp.where(needed, own, 0))
        return jax.lax.stop_gradient(depth)

    def checked_trace(self, role: str, function: Callable[[Parameters], Any]) -> core.ClosedJaxpr:
        """The trace of one of the user's functions, once it is known to compute what the function does."""
        closed, caught = fidelity.fresh_trace(role, lambda: self._trace(lambda parameters, _: function(parameters)))
        if any(issubclass(kind, terms.NEEDS_A_NUMBER) for kind in caught):
            self._suspects[role] = function
            # A constant may match every plain call that is tried, where L is zero over most of the prior.
            if not any(self._sites_read(closed)):
                raise fidelity.hides_error(role)
        if _callbacks(role, closed) or caught:
            points = itertools.islice(
                self._draws.points(self.model), fidelity.POINTS if caught else fidelity.FEW_POINTS
            )
            matches = fidelity.matches_plain_calls(role, function, points)
            self.sound &= terms.required(matches, lambda: fidelity.hides_error(role))
        warn_of_rounded_data(role, closed, self._rounded)
        return closed

    def check_at(self, samples: Parameters) -> None:
        """Hold the functions that caught an error of tracing to plain calls at these points too."""
        for role, function in self._suspects.items():
            count = len(next(iter(samples.values())))
            rows = range(0, count, max(count // fidelity.SAMPLES, 1))
            if not fidelity.matches_plain_calls(role, function, plain_points(self.model, samples, rows)):
                raise fidelity.hides_error(role)

    def digest(self) -> str:
        """A hash of the code and the data of the prior and the likelihoods, stable for given library versions."""

        def everything(x: Array) -> Any:
            parameters, log_densities = self.space.constrain(self.space.split(x), self.chart)
            return log_densities, [self.model.log_likelihood(parameters, [name]) for name in self.model.datasets]

        return digest(jax.make_jaxpr(everything)(self._origin))

    @property
    def _origin(self) -> np.ndarray:
        return np.zeros(self.dimension)

    @functools.cached_property
    def _draws(self) -> PriorDraws:
        return PriorDraws.of(self.model, self.space)

    @functools.cached_property
    def _programs(self) -> tuple[Program, Program, Program | None, Program | None]:
        def depth(x: Array, chart: Chart, switches: Switches) -> Array:
            return self.depth(self.space.constrain(self.space.split(x), chart)[0], switches)

        def draw(key: Array, chart: Chart, switches: Switches) -> Array:
            x = self.space.draw(key, chart)
            return jnp.where(switches.coordinates, x, jax.random.normal(jax.random.fold_in(key, x.size), x.shape))

        def centring(x: Array, old: Chart, new: Chart) -> Array:
            values = self.space.constrain(self.space.split(x), old)[0]
            return self.space.unconstrain(lambda name, _: values[name], new)

        arguments = self.chart, self.switches(())
        try:
            density = Program.trace(self._evaluate, self._origin, *arguments)
        except ValueError, NotImplementedError:  # what JAX raises for a while_loop, or a primitive with no rule
            self.differentiable = False
            density = Program.trace(self._evaluate, self._origin, *arguments)
        guard = Program.trace(depth, self._origin, *arguments) if self.guarded else None
        hierarchical = self.edges(self.model.datasets).hierarchical.any()
        centre = Program.trace(centring, self._origin, self.chart, self.chart) if hierarchical else None
        return density, Program.trace(draw, new_key(0), *arguments), guard, centre

    def _evaluate(self, x: Array, chart: Chart, switches: Switches) -> Evaluation:
        if not self.differentiable:
            return Evaluation(*self.log_density(x, chart, switches), jnp.zeros_like(x), jnp.zeros_like(x))
        log_prior, grad_prior = jax.value_and_grad(lambda x: self._with_log_prior(x, chart, switches)[1])(x)
        log_like, grad_like = jax.value_and_grad(
            lambda x: self.log_likelihood(self.space.constrain(self.space.split(x), chart)[0], switches)
        )(x)
        return Evaluation(log_prior, log_like, grad_prior, grad_like)

    def _trace(self, function: Callable[[Parameters, dict[str, Array]], Any]) -> core.ClosedJaxpr:
        """The trace of a function of the parameters and their log priors, with one argument for each site."""

        def of_parts(*parts: Array) -> Any:
            return function(*self.space.constrain(dict(zip(self.space.sites, parts, strict=True)), self.chart))

        return jax.make_jaxpr(of_parts)(*(np.zeros(site.free_shape) for site in self.space.sites.values()))

    def _sites_read(self, closed: core.ClosedJaxpr) -> list[frozenset[str]]:
        """By each result of such a trace."""
        names, sources = list(self.space.sites), dependencies(closed.jaxpr)
        results = [() if isinstance(v, core.Literal) else sources.get(v, ()) for v in closed.jaxpr.outvars]
        return [frozenset(names[index] for index in result) for result in results]

    def _site_parents(self) -> dict[str, frozenset[str]]:
        def trace() -> core.ClosedJaxpr:
            return self._trace(lambda _, log_densities: [log_densities[name] for name in self.space.sites])

        closed = fidelity.fresh_trace("prior", trace)[0] if callable(self.model.prior) else trace()
        warn_of_rounded_data("prior", closed, self._rounded)
        return dict(zip(self.space.sites, self._sites_read(closed), strict=True))

    def _inspect(self, role: str, function: Callable[[Parameters], Array]) -> frozenset[str]:
        """Check a term of log L, and return the sites that it reads."""
        closed = self.checked_trace(role, function)
        self.calls_python |= bool(_callbacks(role, closed))
        self.differentiable &= not self.calls_python
        self.guarded |= self.calls_python or any(eqn.primitive.name == "while" for eqn in equations(closed.jaxpr))
        return self._sites_read(closed)[0]


def _switched(on: Array, term: Callable[[Parameters], Array], parameters: Parameters) -> Array:
    """`term(parameters)` or zero. The term's data enter the branch as operands, where they can be hoisted."""
    program = Program.trace(lambda: term(parameters))
    return jax.lax.cond(on, Program.run, lambda _: jnp.zeros(()), program)


def _callbacks(role: str, closed: core.ClosedJaxpr) -> list[core.JaxprEqn]:
    """The calls of `numpy_likelihood`. Any other that brings numbers back from Python is refused."""
    callbacks = [eqn for eqn in equations(closed.jaxpr) if eqn.primitive.name in ("pure_callback", "io_callback")]
    # One that returns flags, as a counter does, has neither a gradient nor digits to lose.
    callbacks = [eqn for eqn in callbacks if any(var.aval.dtype != bool for var in eqn.outvars)]  # type: ignore[attr-defined]
    for callback in callbacks:
        if callback.outvars[0].aval.dtype != np.uint16:  # type: ignore[attr-defined]
            raise InputError(
                f"The {role} calls jax.{callback.primitive.name}, which can lose float64 inside a loop. Wrap the plain "
                "Python function in jaxev.numpy_likelihood instead."
            )
    return callbacks

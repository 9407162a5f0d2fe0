"""A model traced for one call of a verb."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core
from jax.scipy.stats import norm

from jaxev.arrays import KEY_KIND
from jaxev.errors import InputError, JaxevWarning
from jaxev.model import terms
from jaxev.model.chart import Chart, Edges
from jaxev.model.model import Model
from jaxev.model.parts import parts_of
from jaxev.model.program import Program, dependencies, digest, equations
from jaxev.model.space import Parameters, Space
from jaxev.model.supports import Kind
from jaxev.model.target import Evaluation, Switches, Target


class TracedModel:
    """A model as it stands now. Creating one checks the model; nothing is sampled or compiled."""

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
        # The sites that each dataset reads, that the constraint reads, and that each site's prior reads.
        self.reads = {name: self._inspect(f"Dataset {name!r}", self._dataset(name)) for name in model.datasets}
        self._constrained = self._inspect("The constraint", lambda p, _: model.log_likelihood(p, ()))
        self._parents = self._site_parents()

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
        return Target(*self._programs, self.switches(datasets), self.differentiable, parts_of(self.space))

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
        log_like = jnp.zeros(())
        for index, name in enumerate(self.model.datasets):
            term = functools.partial(self.model.log_likelihood, datasets=[name])
            always = len(self.model.datasets) == 1 and self.model.constraint is None
            log_like += term(parameters) if always else _switched(switches.datasets[index], term, parameters)
        return log_like + self.model.log_likelihood(parameters, ())

    def digest(self) -> str:
        """A hash of the code and the data of the prior and the likelihoods, stable for given library versions."""

        def everything(x: Array) -> Any:
            parameters, log_densities = self.space.constrain(self.space.split(x), self.chart)
            return log_densities, [self.model.log_likelihood(parameters, [name]) for name in self.model.datasets]

        return digest(jax.make_jaxpr(everything)(self._origin))

    def explain_fault(self, x: np.ndarray, chart: Chart, datasets: Sequence[str]) -> InputError:
        """The error for a point at which the density is NaN or +inf."""
        parameters, log_densities = self.space.constrain(self.space.split(jnp.asarray(x)), chart)
        if broken := [name for name, value in log_densities.items() if not jnp.isfinite(value)]:
            return InputError(
                f"The prior of {terms.listing(broken)} gives no finite density to its own draws. Check its arguments: "
                "finite bounds in the right order, and positive scales."
            )
        for dataset in datasets:
            shown = (name for name in parameters if name in self.reads[dataset])
            values = (f"{name} = {np.array2string(np.asarray(parameters[name]), threshold=8)}" for name in shown)
            point = ", ".join(values) or "every point"
            try:
                value = self.model.log_likelihood(parameters, [dataset])
            except InputError as error:
                return InputError(f"{error} (at {point}). Return -inf where L is zero, or add a constraint.")
            if not value < jnp.inf:
                cure = (
                    'To keep the prior out of there, add a constraint; if L is zero there, pass nan="zero" to Model.'
                    if jnp.isnan(value)
                    else "A likelihood must be finite; for one that is zero, return -inf."
                )
                return InputError(f"The log-likelihood of dataset {dataset!r} is {value} at {point}. {cure}")
        return InputError(
            f"A likelihood of {terms.listing(datasets)} failed at a point, and not when it was called there again. It "
            "must depend on its parameters alone."
        )

    @property
    def _origin(self) -> np.ndarray:
        return np.zeros(self.dimension)

    @functools.cached_property
    def _programs(self) -> tuple[Program, Program]:
        def draw(key: Array, chart: Chart, switches: Switches) -> Array:
            x = self.space.draw(key, chart)
            return jnp.where(switches.coordinates, x, jax.random.normal(jax.random.fold_in(key, x.size), x.shape))

        arguments = self.chart, self.switches(())
        try:
            density = Program.trace(self._evaluate, self._origin, *arguments)
        except (ValueError, NotImplementedError):  # what JAX raises for a while_loop, or a primitive with no rule
            self.differentiable = False
            density = Program.trace(self._evaluate, self._origin, *arguments)
        return density, Program.trace(draw, new_key(0), *arguments)

    def _evaluate(self, x: Array, chart: Chart, switches: Switches) -> Evaluation:
        if not self.differentiable:
            return Evaluation(*self.log_density(x, chart, switches), jnp.zeros_like(x), jnp.zeros_like(x))
        log_prior, grad_prior = jax.value_and_grad(lambda x: self._with_log_prior(x, chart, switches)[1])(x)
        log_like, grad_like = jax.value_and_grad(
            lambda x: self.log_likelihood(self.space.constrain(self.space.split(x), chart)[0], switches)
        )(x)
        return Evaluation(log_prior, log_like, grad_prior, grad_like)

    def _dataset(self, name: str) -> Callable[[Parameters, Any], Array]:
        return lambda parameters, _: terms.log_likelihood(name, self.model.likelihood[name], parameters)

    def _trace(self, function: Callable[[Parameters, dict[str, Array]], Any]) -> tuple[Any, list[frozenset[str]]]:
        """The trace of a function of the parameters and their log priors, and the sites that each result reads."""
        names = list(self.space.sites)

        def of_parts(*parts: Array) -> Any:
            return function(*self.space.constrain(dict(zip(names, parts, strict=True)), self.chart))

        closed = jax.make_jaxpr(of_parts)(*(np.zeros(site.free_shape) for site in self.space.sites.values()))
        sources = dependencies(closed.jaxpr)
        results = [() if isinstance(v, core.Literal) else sources.get(v, ()) for v in closed.jaxpr.outvars]
        return closed, [frozenset(names[index] for index in result) for result in results]

    def _site_parents(self) -> dict[str, frozenset[str]]:
        if not callable(self.model.prior):
            return dict.fromkeys(self.space.sites, frozenset())
        _, parents = self._trace(lambda _, log_densities: [log_densities[name] for name in self.space.sites])
        return dict(zip(self.space.sites, parents, strict=True))

    def _inspect(self, owner: str, function: Callable[[Parameters, Any], Array]) -> frozenset[str]:
        """Check one of the user's functions, and return the sites that it reads."""
        closed, (reads,) = self._trace(function)
        callbacks = [eqn for eqn in equations(closed.jaxpr) if eqn.primitive.name == "pure_callback"]
        # One that returns flags, as a counter does, has neither a gradient nor digits to lose.
        callbacks = [eqn for eqn in callbacks if any(var.aval.dtype != bool for var in eqn.outvars)]  # type: ignore[attr-defined]
        self.differentiable &= not callbacks
        if any(callback.outvars[0].aval.dtype != np.uint16 for callback in callbacks):  # type: ignore[attr-defined]
            raise InputError(
                f"{owner} calls jax.pure_callback, which can lose float64 inside a loop. Wrap the plain Python "
                "function in jaxev.numpy_likelihood instead."
            )
        used = {atom for equation in closed.jaxpr.eqns for atom in equation.invars if isinstance(atom, core.Var)}
        data = [value for var, value in zip(closed.jaxpr.constvars, closed.consts, strict=True) if var in used]
        if jax.config.jax_enable_x64 and any(_is_rounded(value) for value in data):  # type: ignore[attr-defined]
            warnings.warn(
                f"{owner}, or the prior, uses an array that is already rounded to float32. Keep data in NumPy "
                'float64, or call jax.config.update("jax_enable_x64", True) before creating it.',
                JaxevWarning,
                stacklevel=2,
            )
        return reads


def new_key(seed: int) -> Array:
    return jax.random.key(seed, impl=KEY_KIND)


def _switched(on: Array, term: Callable[[Parameters], Array], parameters: Parameters) -> Array:
    """`term(parameters)` or zero. The term's data enter the branch as operands, where they can be hoisted."""
    program = Program.trace(lambda: term(parameters))
    return jax.lax.cond(on, Program.run, lambda _: jnp.zeros(()), program)


def _is_rounded(value: Any) -> bool:
    """Whether a float32 array holds anything but short binary fractions, which lose nothing."""
    if isinstance(value, jax.core.Tracer) or value.dtype != np.float32:
        return False
    return bool(np.any(np.array(value).reshape(-1).view(np.uint32) & 0xFF))

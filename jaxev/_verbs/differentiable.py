"""log Z and log R as pure JAX scalars, for `jit`, `vmap`, `grad`, `jvp` and `scan`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev._arrays import epsilon, new_key, select, update
from jaxev._checks import check_positive
from jaxev._laplace.pure import gaussian_log_zs
from jaxev._model.model import Model, Subset
from jaxev._model.readout import piled_up, trace_readout
from jaxev._model.target import Switches, Target
from jaxev._model.traced import TracedModel
from jaxev._results.consistency import Request
from jaxev._results.ratio import joined
from jaxev._statistics import standard_error
from jaxev._tempering import driver
from jaxev._tempering.expectation import Quadrature, quadrature
from jaxev._tempering.integration import folded
from jaxev._tempering.options import default_budget
from jaxev._tempering.review import Review, review
from jaxev._tempering.state import LEAST_LADDERS, POPULATION, RUNGS, SAMPLES, Check, Goal, Plan, Run, Stage, new_run
from jaxev._verbs.consistency import checked_splits, refuse_factors, share_error
from jaxev._verbs.slopes import slopes
from jaxev.errors import InputError

Method = Literal["exact", "gaussian"]
State = Run | None  # opaque to users; None where nothing was sampled
_Finished = tuple[Run, Quadrature, Review]


class Aux(NamedTuple):
    """What `has_aux=True` adds."""

    error: Array  # the standard error; zero for the Gaussian method, which samples nothing
    reliable: Array  # for the Gaussian method, also false if the posterior is not Gaussian, though the value stays
    evaluations: Array
    failed: dict[str, Array]  # by the name of each check
    state: State  # pass it as `state=` to the next call
    replicates: Array  # the value from each independent group of ladders; differentiable, for the gradient's error


class _Options(TypedDict, total=False):
    target_error: float
    max_evaluations: float | None
    state: State


class _RatioOptions(_Options, total=False):
    between: Request | None


@overload
def log_z(
    model: Model, key: Array, method: Method = ..., *, has_aux: Literal[False] = ..., **options: Unpack[_Options]
) -> Array: ...
@overload
def log_z(
    model: Model, key: Array, method: Method = ..., *, has_aux: Literal[True], **options: Unpack[_Options]
) -> tuple[Array, Aux]: ...
@overload
def log_z(
    model: Model, key: Array, method: Method = ..., *, has_aux: bool, **options: Unpack[_Options]
) -> Array | tuple[Array, Aux]: ...
def log_z(
    model: Model,
    key: Array,
    method: Method = "exact",
    *,
    target_error: float = 0.05,
    max_evaluations: float | None = None,
    state: State = None,
    has_aux: bool = False,
) -> Array | tuple[Array, Aux]:
    """The log evidence of all the model's datasets, differentiable once in whatever the model depends on.

    A run that does not converge gives NaN, in the value and the gradient. `gradient` gives the
    derivative's error too.

    Parameters
    ----------
    key
        A JAX random key.
    method
        "exact" runs the engine of `evidence`; "gaussian" is the approximation of `laplace`.
    target_error, max_evaluations
        As for `evidence`; plain Python numbers.
    state
        `aux.state` of an earlier call on a similar model, or `fresh_state(...)`. The run starts from its reference.
    has_aux
        Return `(value, Aux)`.
    """
    check_positive("target_error", target_error)
    with jax.default_matmul_precision("highest"):
        traced = TracedModel(model)
        error = target_error / (1 if model.constraint is None else 2**0.5)
        terms = {model.datasets: _Term(1, error)}
        return _combination(traced, terms, error, key, method, max_evaluations, state, has_aux)


@overload
def log_r(
    model: Model, key: Array, method: Method = ..., *, has_aux: Literal[False] = ..., **options: Unpack[_RatioOptions]
) -> Array: ...
@overload
def log_r(
    model: Model, key: Array, method: Method = ..., *, has_aux: Literal[True], **options: Unpack[_RatioOptions]
) -> tuple[Array, Aux]: ...
@overload
def log_r(
    model: Model, key: Array, method: Method = ..., *, has_aux: bool, **options: Unpack[_RatioOptions]
) -> Array | tuple[Array, Aux]: ...
def log_r(
    model: Model,
    key: Array,
    method: Method = "exact",
    *,
    between: Request | None = None,
    target_error: float = 0.05,
    max_evaluations: float | None = None,
    state: State = None,
    has_aux: bool = False,
) -> Array | tuple[Array, Aux]:
    """The evidence ratio between datasets or groups of them, by default all. The rest is as for `log_z`."""
    check_positive("target_error", target_error)
    with jax.default_matmul_precision("highest"):
        traced = TracedModel(model)
        if between is None:
            refuse_factors(model)
        (split,) = checked_splits(model, [model.datasets if between is None else between])
        errors, mass_error = share_error(model, [split], target_error)
        whole = joined(model.datasets, split)
        terms = {subset: _Term(1 if subset == whole else -1, error) for subset, error in errors.items()}
        return _combination(traced, terms, mass_error, key, method, max_evaluations, state, has_aux)


def fresh_state(function: Callable[..., Any], model: Model, **options: Any) -> State:
    """A state that has learned nothing, for `log_z` or `log_r` with these options: a loop then compiles only once."""
    shapes = jax.eval_shape(lambda: function(model, jax.random.key(0), has_aux=True, **options)[1].state)
    return jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)


class _Term(NamedTuple):
    coefficient: int
    error: float


def _combination(
    traced: TracedModel,
    terms: Mapping[Subset, _Term],
    mass_error: float,
    key: Array,
    method: Method,
    max_evaluations: float | None,
    state: State,
    has_aux: bool,
) -> Array | tuple[Array, Aux]:
    """Σ coefficient · log Z over subsets of the datasets."""
    if method not in ("exact", "gaussian"):
        raise InputError(f"method must be 'exact' or 'gaussian', not {method!r}.")
    if not isinstance(key, Array):
        raise InputError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if max_evaluations is not None:
        check_positive("max_evaluations", max_evaluations)
    if method == "gaussian":
        value, aux = _gaussian(traced, terms, key)
    else:
        if traced.model.constraint is not None:
            terms = {**terms, (): _Term(-sum(term.coefficient for term in terms.values()), mass_error)}
        value, aux = _exact(traced, terms, key, max_evaluations, state)
    return (value, aux) if has_aux else value


def _or_nan(sound: Array, value: Array) -> Array:
    return value * jnp.where(sound, 1, jnp.nan)  # a product, so that the gradient fails too


def _gaussian(traced: TracedModel, terms: Mapping[Subset, _Term], key: Array) -> tuple[Array, Aux]:
    found = gaussian_log_zs(traced, list(terms), key)
    value = found.value @ np.array([term.coefficient for term in terms.values()], float)
    sound = (
        traced.sound
        & found.valid.all()
        & (4 * epsilon() * abs(found.value).max() < min(term.error for term in terms.values()))
    )
    failed = {"no_peak": ~sound, "not_gaussian": ~found.reliable.all(), "walled": found.walled.any()}
    return _without_noise(_or_nan(sound, value), sound & found.reliable.all(), failed)


def _without_noise(value: Array, reliable: Array, failed: dict[str, Array]) -> tuple[Array, Aux]:
    return value, Aux(jnp.zeros(()), reliable, jnp.zeros(()), failed, None, jnp.full(LEAST_LADDERS, value))


def _exact(
    traced: TracedModel, terms: Mapping[Subset, _Term], key: Array, budget: float | None, state: State
) -> tuple[Array, Aux]:
    sampled = {subset: term for subset, term in terms.items() if traced.needs(subset)}
    value = jnp.zeros(())
    for subset in (subset for subset in terms if subset not in sampled):
        value += (
            terms[subset].coefficient
            * traced.log_density(jnp.zeros(traced.dimension), traced.chart, traced.switches(subset))[1]
        )
    if not sampled:
        sound = traced.sound & (value < jnp.inf)
        return _without_noise(_or_nan(sound, value), sound, {})

    # A tighter target also buys more samples for the gradient.
    samples = np.clip(64 / min(term.error for term in sampled.values()), 2048, SAMPLES)
    rows = int(samples * RUNGS / POPULATION)
    keys = jax.random.bits(key, (len(sampled), 2), jnp.uint32)
    target = traced.target(())
    blanks = [
        new_run(
            Plan(target.differentiable),
            Goal(
                *np.array(
                    [term.error, (samples / 128) ** 2, budget / len(sampled) if budget else default_budget(term.error)]
                )
            ),
            traced.edges(subset),
            np.zeros(2, np.uint32),
            np.ones(RUNGS),
        )
        for subset, term in sampled.items()
    ]
    blank, switches = (
        jax.tree.map(lambda *leaves: np.stack(leaves), *each) for each in (blanks, map(traced.switches, sampled))
    )
    _check_state(state, blank)
    frozen = jax.lax.stop_gradient((target, state))
    runs, nodes, reviews = _runs(frozen[0], switches, blank._replace(key=keys), frozen[1], rows)

    coefficients = np.array([term.coefficient for term in sampled.values()], float)
    replicates = coefficients @ runs.estimate.log_z
    failed = {check.name.lower(): runs.failed[:, check].any() for check in Check}
    failed["unfinished"] |= jnp.any(runs.stage != Stage.DONE)
    failed["nan_likelihood"] = runs.fault.found.any()
    failed["rounding"] = jnp.any(4 * epsilon() * abs(runs.round.anchor.log_like) > runs.goal.error)
    failed["singular"] = _singular(traced, nodes) | reviews.runaway.any() | reviews.singular.any()
    failed["missed_modes"] = reviews.missed.any()
    failed["bad_model"] = ~jnp.asarray(traced.sound) | reviews.random.any()
    reliable = ~jnp.stack(list(failed.values())).any()
    by_group = _or_nan(reliable, value + folded(replicates, LEAST_LADDERS) + slopes(traced, nodes, coefficients))
    return by_group.mean(), Aux(standard_error(replicates), reliable, runs.evaluations.sum(), failed, runs, by_group)


def _check_state(state: State, blank: Run) -> None:
    def shapes(tree: Any) -> Any:
        return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if state is not None and shapes(state) != shapes(blank):
        raise InputError(
            "`state` comes from a call with other parameters, datasets or method. Leave it out to start afresh."
        )


@jax.jit(static_argnums=4)
def _runs(target: Target, switches: Switches, blank: Run, state: Run | None, rows: int) -> _Finished:
    """A finished run for each subset. Runs differ in length, so they go one at a time, under `vmap` too."""

    def one(target: Target, switches: Switches, run: Run, old: Run | None) -> _Finished:
        target = dataclasses.replace(target, switches=switches)
        if old is not None:
            usable = (old.stage == Stage.DONE) & ~old.failed.any() & ~old.fault.found
            resumed = update(
                old, stage=Stage.WARM, goal=run.goal, key=run.key, evaluations=0, failed=run.failed, judged=0
            )
            run = select(usable, resumed, run)
        run = driver.complete(target, run, resumed=old is not None)
        fit = driver.fit_of(target, run)
        nodes = quadrature(fit.target, run, rows)
        return run, nodes, review(fit, jnp.concatenate(nodes.x), nodes.log_like.ravel())

    @jax.custom_batching.sequential_vmap
    def each(target: Target, *subsets: Any) -> _Finished:
        return jax.lax.map(lambda subset: one(target, *subset), subsets)

    return each(target, switches, blank, state)


def _singular(traced: TracedModel, nodes: Quadrature) -> Array:
    """Whether the likelihood has pulled mass to where floating point ends, and the prior has none."""
    (readout, _), sampler = trace_readout(traced), traced.target(()).sampler
    readout, sampler = jax.lax.stop_gradient((readout, sampler))

    def one(own: Quadrature) -> Array:
        x, rest = own.x.reshape(-1, traced.dimension), (own.reference.chart, own.switches)
        keys = jax.random.split(new_key(0), len(x))
        drawn = jax.vmap(sampler.run, (0, None, None))(keys, *rest)
        posterior, prior = (jax.vmap(readout.run, (0, 0, None, None))(a, keys, *rest) for a in (x, drawn))
        return jnp.stack(list(piled_up(posterior, prior).values())).any()

    return jax.lax.map(one, nodes).any()

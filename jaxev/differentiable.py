"""log Z and log R as pure JAX scalars, for `jit`, `vmap`, `grad`, `jvp` and `scan`."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxev.arrays import epsilon, select, update
from jaxev.checkpoint import Subset
from jaxev.consistency import checked_splits, refuse_factors, share_error
from jaxev.errors import InputError
from jaxev.first_order import is_varying, slope_only
from jaxev.gaussian.pure import gaussian_log_zs
from jaxev.model.jumps import movers
from jaxev.model.model import Model
from jaxev.model.program import Program
from jaxev.model.readout import piled_up, trace_readout
from jaxev.model.target import Switches, Target
from jaxev.model.traced import TracedModel, new_key
from jaxev.report.ratio import joined
from jaxev.tempering import driver
from jaxev.tempering.expectation import Quadrature, quadrature
from jaxev.tempering.integration import standard_error
from jaxev.tempering.options import check_positive, default_budget
from jaxev.tempering.state import POPULATION, RUNGS, SAMPLES, Check, Goal, Plan, Run, Stage, new_run

Method = Literal["exact", "gaussian"]


class Aux(NamedTuple):
    """What `has_aux=True` adds."""

    error: Array  # the standard error; zero for the Gaussian method, which samples nothing
    reliable: Array  # for the Gaussian method, also false if the posterior is not Gaussian, though the value stays
    evaluations: Array
    failed: dict[str, Array]  # by the name of each check
    state: Any  # pass it as `state=` to the next call


def log_z(
    model: Model,
    key: Array,
    method: Method = "exact",
    *,
    target_error: float = 0.05,
    max_evaluations: float | None = None,
    state: Any = None,
    has_aux: bool = False,
) -> Any:
    """The log evidence of all the model's datasets, differentiable once in whatever the model depends on.

    A run that does not converge gives NaN, in the value and the gradient. So does a derivative that would be wrong:
    one that may move a constraint, or a wall or a step of L.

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


def log_r(
    model: Model,
    key: Array,
    method: Method = "exact",
    *,
    between: Sequence[str | Sequence[str]] | None = None,
    target_error: float = 0.05,
    max_evaluations: float | None = None,
    state: Any = None,
    has_aux: bool = False,
) -> Any:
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


def fresh_state(function: Callable[..., Any], model: Model, **options: Any) -> Any:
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
    state: Any,
    has_aux: bool,
) -> Any:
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
    sound = found.valid.all() & (4 * epsilon() * abs(found.value).max() < min(term.error for term in terms.values()))
    failed = {"no_peak": ~sound, "not_gaussian": ~found.reliable.all(), "walled": found.walled.any()}
    return _or_nan(sound, value), Aux(jnp.zeros(()), sound & found.reliable.all(), jnp.zeros(()), failed, None)


def _exact(
    traced: TracedModel, terms: Mapping[Subset, _Term], key: Array, budget: float | None, state: Any
) -> tuple[Array, Aux]:
    sampled = {subset: term for subset, term in terms.items() if traced.needs(subset)}
    value = jnp.zeros(())
    for subset in (subset for subset in terms if subset not in sampled):
        value += (
            terms[subset].coefficient
            * traced.log_density(jnp.zeros(traced.dimension), traced.chart, traced.switches(subset))[1]
        )
    if not sampled:
        return _or_nan(value < jnp.inf, value), Aux(jnp.zeros(()), value < jnp.inf, jnp.zeros(()), {}, None)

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
    runs, nodes = _runs(frozen[0], switches, blank._replace(key=keys), frozen[1], rows)

    coefficients = np.array([term.coefficient for term in sampled.values()], float)
    replicates = coefficients @ runs.estimate.log_z
    failed = {check.name.lower(): runs.failed[:, check].any() for check in Check}
    failed["unfinished"] |= jnp.any(runs.stage != Stage.DONE)
    failed["nan_likelihood"] = runs.fault.found.any()
    failed["rounding"] = jnp.any(4 * epsilon() * abs(runs.round.anchor.log_like) > runs.goal.error)
    failed["singular"] = _singular(traced, switches, nodes)
    reliable = ~jnp.stack(list(failed.values())).any()
    value += replicates.mean() + _slope(traced, switches, nodes, coefficients)
    return _or_nan(reliable, value), Aux(standard_error(replicates), reliable, runs.evaluations.sum(), failed, runs)


def _check_state(state: Any, blank: Run) -> None:
    def shapes(tree: Any) -> Any:
        return jax.tree.structure(tree), [np.shape(leaf) for leaf in jax.tree.leaves(tree)]

    if state is not None and shapes(state) != shapes(blank):
        raise InputError(
            "`state` comes from a call with other parameters, datasets or method. Leave it out to start afresh."
        )


@jax.jit(static_argnums=4)
def _runs(target: Target, switches: Switches, blank: Run, state: Run | None, rows: int) -> tuple[Run, Quadrature]:
    """A finished run for each subset. Runs differ in length, so they go one at a time, under `vmap` too."""

    def one(target: Target, switches: Switches, run: Run, old: Run | None) -> tuple[Run, Quadrature]:
        target = dataclasses.replace(target, switches=switches)
        if old is not None:
            usable = (old.stage == Stage.DONE) & ~old.failed.any() & ~old.fault.found
            resumed = update(
                old, stage=Stage.WARM, goal=run.goal, key=run.key, evaluations=0, failed=run.failed, judged=0
            )
            run = select(usable, resumed, run)
        run = driver.complete(target, run, resumed=old is not None)
        return run, quadrature(target, run, rows)

    @jax.custom_batching.sequential_vmap
    def each(target: Target, *subsets: Any) -> tuple[Run, Quadrature]:
        return jax.lax.map(lambda subset: one(target, *subset), subsets)

    return each(target, switches, blank, state)


def _slope(traced: TracedModel, switches: Switches, nodes: Quadrature, coefficients: np.ndarray) -> Array:
    """Zero, with the derivative Σ coefficient · E[∇ log πL]."""
    example = np.zeros(traced.dimension), traced.chart, traced.switches(())
    density = Program.trace(lambda *args: sum(traced.log_density(*args)), *example)
    varying = [index for index, leaf in enumerate(density.data) if is_varying(leaf)]
    if not varying:
        return jnp.zeros(())

    def mean(subset: tuple[Switches, Quadrature]) -> Array:
        chosen, (x, weights, chart, _) = subset
        # Row by row, and recomputed on the way back, so that a heavy likelihood fits in memory.
        values = jax.lax.map(jax.checkpoint(jax.vmap(lambda x: density.run(x, chart, chosen))), x)
        return jnp.sum(weights * values)

    refused = jnp.where(nodes.stepped.any(), jnp.nan, 0)
    moving = sum(slope_only(density.data[index], refused).sum() for index in movers(density).intersection(varying))
    return slope_only(coefficients @ jax.lax.map(mean, (switches, nodes)), 1.0) + moving


def _singular(traced: TracedModel, switches: Switches, nodes: Quadrature) -> Array:
    """Whether the likelihood has pulled mass to where floating point ends, and the prior has none."""
    (readout, _), sampler = trace_readout(traced), traced.target(()).sampler
    readout, sampler = jax.lax.stop_gradient((readout, sampler))

    def one(subset: tuple[Switches, Quadrature]) -> Array:
        chosen, (x, _, chart, _) = subset
        x = x.reshape(-1, traced.dimension)
        keys = jax.random.split(new_key(0), len(x))
        drawn = jax.vmap(sampler.run, (0, None, None))(keys, chart, chosen)
        posterior, prior = (jax.vmap(readout.run, (0, 0, None, None))(a, keys, chart, chosen) for a in (x, drawn))
        return jnp.stack(list(piled_up(posterior, prior).values())).any()

    return jax.lax.map(one, (switches, nodes)).any()

"""The gradient of log Z or log R, with its error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxev._checks import check_positive
from jaxev._model.model import Model
from jaxev._tempering.options import default_budget
from jaxev._tempering.state import LEAST_LADDERS
from jaxev._verbs.differentiable import Aux, State, fresh_state, log_r, log_z
from jaxev.errors import InputError


class Gradient(NamedTuple):
    """`gradient` and `gradient_error` have the structure of the variables. Errors are standard errors."""

    value: Array
    error: Array
    gradient: Any
    gradient_error: Any
    reliable: Array  # every run was, every derivative is a number, and any `target_error` was met
    evaluations: Array
    state: State  # pass it as `state=` to the next call


class _Runs(NamedTuple):
    number: Array
    sums: Any  # of the value and the gradient, from each group of ladders
    reliable: Array
    evaluations: Array
    state: State


def gradient(
    function: Callable[..., Any],
    build: Callable[[Any], Model],
    variables: Any,
    key: Array,
    *,
    target_error: float | None = None,
    max_evaluations: float | None = None,
    state: State = None,
    **options: Any,
) -> Gradient:
    """The value and the gradient of `function(build(variables), key)`, each with its error. It works under `jit`.

    Parameters
    ----------
    function
        `jaxev.log_z` or `jaxev.log_r`.
    build
        A function from the variables, which are floats in any pytree, to a `Model`.
    target_error
        If given, runs are averaged until the errors of the value and of every derivative are below it. They stop as
        soon as it is plain that `max_evaluations` will not suffice.
    options
        The function's own, such as `between`.
    """
    if function not in (log_z, log_r) or not callable(build):
        raise InputError("Call it as gradient(jaxev.log_z, build, variables, key), where build(variables) is a Model.")
    if not isinstance(key, Array):
        raise InputError(f"key must be a JAX random key, such as jax.random.key(0), not {key!r}.")
    if target_error is not None:
        check_positive("target_error", target_error)
        options["target_error"] = target_error
    options["max_evaluations"] = max_evaluations
    variables = jax.tree.map(lambda leaf: jnp.asarray(leaf, float), variables)

    def one_more(runs: _Runs) -> _Runs:
        def replicates(variables: Any) -> tuple[Array, Aux]:
            own = jax.random.fold_in(key, runs.number)
            aux = function(build(variables), own, state=runs.state, has_aux=True, **options)[1]
            return aux.replicates, aux

        values, pull_back, aux = jax.vjp(replicates, variables, has_aux=True)
        (slopes,) = jax.lax.map(pull_back, jnp.eye(LEAST_LADDERS), batch_size=8)
        sums = jax.tree.map(jnp.add, runs.sums, (values, slopes))
        return _Runs(runs.number + 1, sums, runs.reliable & aux.reliable, runs.evaluations + aux.evaluations, aux.state)

    def errors(runs: _Runs) -> Any:
        return jax.tree.map(lambda sums: (sums - sums[0]).std(0, ddof=1) / LEAST_LADDERS**0.5 / runs.number, runs.sums)

    def shortfall(runs: _Runs) -> Array:
        """How many times as many runs are needed."""
        worst = jnp.concatenate([error.ravel() for error in jax.tree.leaves(errors(runs))]).max()
        return (worst / (target_error or jnp.inf)) ** 2

    def wanting(runs: _Runs) -> Array:
        # The first run, which starts afresh, is no guide to the cost of the rest.
        projected = runs.evaluations * jnp.where(runs.number > 8, shortfall(runs), 1)
        affordable = projected < (max_evaluations or default_budget(target_error or 1))
        return (runs.number == 0) | (runs.reliable & (shortfall(runs) > 1) & affordable)

    state = fresh_state(function, build(variables), **options) if state is None else state
    zeros = jax.tree.map(lambda leaf: jnp.zeros((LEAST_LADDERS, *jnp.shape(leaf))), (0.0, variables))
    runs = jax.lax.while_loop(wanting, one_more, _Runs(jnp.array(0), zeros, jnp.array(True), jnp.zeros(()), state))
    (value, slope), (error, slope_error) = jax.tree.map(lambda s: s.mean(0) / runs.number, runs.sums), errors(runs)
    return Gradient(
        value, error, slope, slope_error, runs.reliable & (shortfall(runs) <= 1), runs.evaluations, runs.state
    )

"""Points at which a model is NaN or +inf: which of them are mere overflows, and what to say of the others."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxev._arrays import Array, finite, on_host, put, repeat, xp
from jaxev._model import terms
from jaxev._model.chart import Chart
from jaxev._model.program import Program, evaluated
from jaxev._model.space import Parameters, walk
from jaxev._model.traced import TracedModel
from jaxev.errors import InputError

NEGLIGIBLE = 30.0  # in log density, below the best point known


class _Edge(NamedTuple):
    """Two points, on either side of where the density stops being finite."""

    outside: Array
    inside: Array
    log_density: Array  # inside


def is_overflow(values: Callable[[Program, Array], Array], program: Program, point: Array, others: Array) -> Array:
    """Whether the program is +inf or NaN at the point only because arithmetic overflowed, far from any mass.

    `values(program, rows)` are its log densities. An infinity that is written into the model is a slip, wherever it is.
    """
    others = put(others, 0, point)
    known = values(program, others)
    value, known = known[0], finite(known, -xp.inf)
    steps = xp.linspace(0, 1, len(others))[:, None]

    def closer(_: Array, edge: _Edge) -> _Edge:
        line = edge.outside + steps * (edge.inside - edge.outside)
        along = values(program, line)
        inside = len(line) - xp.argmax(~xp.isfinite(along[::-1])).clip(1, len(line) - 1)
        return _Edge(line[inside - 1], line[inside], along[inside])

    lowest = repeat(3, closer, _Edge(point, others[xp.argmax(known)], known.max())).log_density
    data = [xp.where(xp.isinf(a), xp.clip(a, -1e30, 1e30), a) if a.dtype.kind == "f" else a for a in program.data]
    computed = values(dataclasses.replace(program, data=data), xp.resize(point, others.shape))[0] == xp.inf
    # A NaN is far more often a slip, such as a negative width. So log L must have run out of digits on the way to it.
    undefined = xp.isnan(value) & (lowest < -(xp.finfo(known.dtype).max ** 0.6))
    return ((value == xp.inf) & computed | undefined) & (lowest < known.max() - NEGLIGIBLE)


def constant_log_likelihood(traced: TracedModel, datasets: Sequence[str]) -> float:
    """log L of datasets that depend on no free parameter."""
    origin = np.zeros(traced.dimension)
    value = float(
        evaluated(lambda: traced.log_density(jnp.asarray(origin), traced.chart, traced.switches(datasets))[1])
    )
    if not value < np.inf:
        raise explain_fault(traced, origin, traced.chart, datasets)
    return value


@on_host(False)
def explain_fault(traced: TracedModel, x: np.ndarray, chart: Chart, datasets: Sequence[str]) -> InputError:
    """The error for a point at which the density is NaN or +inf."""
    model, space = traced.model, traced.space

    # Compiled, as in the run: given plain numbers, NumPyro raises an error of its own at a NaN.
    def everything() -> tuple[Parameters, dict[str, Array], list[Array]]:
        parameters, log_densities = space.constrain(space.split(jnp.asarray(x)), chart)
        values = [model.log_likelihood(parameters, [dataset]) for dataset in datasets]
        return {name: parameters[name] for name in space.sites}, log_densities, values

    free, log_densities, values = evaluated(everything)
    if broken := [name for name in space.sites if not np.isfinite(log_densities[name])]:
        return InputError(
            f"The prior of {terms.listing(broken)} gives no finite density to its own draws. Check its arguments: "
            "finite bounds in the right order, and positive scales."
        )
    for dataset, value in zip(datasets, values, strict=True):
        if value < np.inf:
            continue
        shown = (name for name in space.sites if name in traced.reads[dataset])
        point = ", ".join(f"{name} = {np.array2string(free[name], threshold=8)}" for name in shown) or "every point"
        if traced.calls_python and value == np.inf:
            try:
                with terms.explained("prior"):
                    model.log_likelihood(walk(model.prior, lambda name, _: jnp.asarray(free[name])), [dataset])
            except InputError as error:
                return InputError(f"{error} (at {point}). Return -inf where L is zero, or add a constraint.")
        cure = (
            'To keep the prior out of there, pass constraint=; if L is zero there, pass nan="zero". Both are keywords '
            "of Model and of Model.from_numpyro."
            if np.isnan(value)
            else "A likelihood must be finite; for one that is zero, return -inf. If its arithmetic overflows, work "
            "in logarithms, or keep the prior out of there."
        )
        return InputError(f"The log-likelihood of dataset {dataset!r} is {value} at {point}. {cure}")
    return InputError(
        f"A likelihood of {terms.listing(datasets)} failed at a point, and not when it was called there "
        "again. It must depend on its parameters alone; if what it calls can fail by chance, retry that inside it."
    )

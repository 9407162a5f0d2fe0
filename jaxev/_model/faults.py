"""Points at which a model is NaN or +inf: which of them are mere overflows, and what to say of the others."""

import dataclasses
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np

from jaxev._arrays import Array, finite, on_host, xp
from jaxev._budget import last_failure
from jaxev._model import terms
from jaxev._model.chart import Chart
from jaxev._model.program import Program, evaluated
from jaxev._model.space import Parameters, walk
from jaxev._model.traced import TracedModel
from jaxev.errors import InputError

NEGLIGIBLE = 30.0  # in log density, below the best point known


def is_overflow(values: Callable[[Program, Array], Array], program: Program, point: Array, others: Array) -> Array:
    """Whether the program is +inf or NaN at the point only because arithmetic overflowed, far from any mass.

    `values(program, rows)` are its log densities. An infinity that is written into the model is a slip, wherever it is.
    """
    known = finite(values(program, others), -xp.inf)
    line = point + xp.linspace(0, 1, len(others))[:, None] * (others[xp.argmax(known)] - point)
    along = values(program, line)
    before_edge = along[len(line) - xp.argmax(~(along[::-1] < xp.inf)).clip(1)]
    data = [xp.nan_to_num(a, nan=xp.nan, posinf=1e30, neginf=-1e30) if a.dtype.kind == "f" else a for a in program.data]
    computed = values(dataclasses.replace(program, data=data), line)[0] == xp.inf
    # A NaN is far more often a slip, such as a negative width. So log L must have run out of digits on the way to it.
    undefined = xp.isnan(along[0]) & (before_edge < -(xp.finfo(along.dtype).max ** 0.6))
    return ((along[0] == xp.inf) & computed | undefined) & (before_edge < known.max() - NEGLIGIBLE)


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
    failure = f" with {raised!r}" if (raised := last_failure()) else ""
    return InputError(
        f"A likelihood of {terms.listing(datasets)} failed at a point{failure}, and not when it was called there "
        "again. It must depend on its parameters alone; if what it calls can fail by chance, retry that inside it."
    )

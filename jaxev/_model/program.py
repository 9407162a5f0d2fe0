"""Functions traced afresh, with their data hoisted out.

Users close over their data and change it between calls, so neither a function's identity nor a cached trace says
what it computes now. A `Program` is a pytree whose leaves are the data and whose structure is the traced code: `jit`
compiles once for each code, and always reads today's data.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxev._arrays import HASTY, on_host
from jaxev._model.batching import within_memory


@dataclass(frozen=True)
class _Code:
    fingerprint: Hashable = field(repr=False)
    outputs: Any  # the tree structure of the result
    jaxpr: core.Jaxpr = field(compare=False, repr=False)
    bytes_per_call: int = field(compare=False)

    def __call__(self, *leaves: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, [], *leaves)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Program:
    """A traced function. Call it with arguments shaped like those it was traced with."""

    data: list[Any]
    code: _Code = field(metadata={"static": True})

    @staticmethod
    @on_host(False)
    def trace(function: Callable[..., Any], *args: Any) -> Program:
        closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
        jaxpr, data = _hoist(closed)
        code = _Code(_fingerprint(jaxpr), jax.tree.structure(shapes), jaxpr, _bytes_per_call(jaxpr, len(data)))
        return Program(data, code)

    def run(self, *args: Any) -> Any:
        """Call it with no limit on batches, which leaves it differentiable."""
        return self.code.outputs.unflatten(self.code(*self.data, *jax.tree.leaves(args)))

    def __call__(self, *args: Any) -> Any:
        limited = within_memory(self.code, self.code.bytes_per_call)
        return self.code.outputs.unflatten(limited(*self.data, *jax.tree.leaves(args)))


@on_host(False)
def evaluated(function: Callable[[], Any]) -> Any:
    """The function's results, by one hasty compilation. Even in a trace they are numbers, if its data are."""
    program = Program.trace(function)
    if any(isinstance(leaf, jax.core.Tracer) for leaf in program.data):
        return jax.lax.stop_gradient(program).run()
    with jax.core.eval_context():
        return jax.device_get(_run_hastily(program))


_run_hastily = jax.jit(Program.run, compiler_options=HASTY)


def _hoist(closed: core.ClosedJaxpr) -> tuple[core.Jaxpr, list[Any]]:
    """The same code with its constants, and the floats written into it, as its first arguments."""
    variables, data = list(closed.jaxpr.constvars), list(closed.consts)

    def lift(atom: Any) -> Any:
        if not (isinstance(atom, core.Literal) and np.issubdtype(atom.aval.dtype, np.floating)):  # type: ignore[attr-defined]
            return atom
        variables.append(core.Var(atom.aval))
        data.append(np.asarray(atom.val, atom.aval.dtype))  # type: ignore[attr-defined]
        return variables[-1]

    # An exponent stays in the code, where the compiler turns x ** 2.0 into a product.
    equations = [
        eqn if eqn.primitive.name == "pow" else eqn.replace(invars=[lift(atom) for atom in eqn.invars])
        for eqn in closed.jaxpr.eqns
    ]
    invars = [*variables, *closed.jaxpr.invars[len(closed.jaxpr.invars) - len(closed.in_avals) :]]
    debug_info = closed.jaxpr.debug_info._replace(arg_names=None)
    return core.Jaxpr([], invars, closed.jaxpr.outvars, equations, closed.jaxpr.effects, debug_info), data


def _fingerprint(value: Any) -> Hashable:
    """A value that is equal for two traces only if they compute the same thing."""
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        jaxpr = getattr(value, "jaxpr", value)
        numbers: dict[Any, int] = {}

        def name(atom: Any) -> Hashable:
            if isinstance(atom, core.Literal):
                return _fingerprint(np.asarray(atom.val))
            return numbers.setdefault(atom, len(numbers))

        inputs = tuple((name(var), var.aval) for var in [*jaxpr.constvars, *jaxpr.invars])
        steps = tuple((e.primitive, *map(name, [*e.invars, *e.outvars]), _options(e)) for e in jaxpr.eqns)
        constants = tuple(_fingerprint(np.asarray(constant)) for constant in getattr(value, "consts", ()))
        return inputs, steps, tuple(map(name, jaxpr.outvars)), constants
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(map(_fingerprint, value))
    return value


def _options(equation: core.JaxprEqn) -> Hashable:
    # Derivative rules are new objects in every trace. Compiled code only ever runs a program forwards.
    if equation.primitive.name.startswith(("custom_jvp_call", "custom_vjp_call")):
        return _fingerprint(equation.params["call_jaxpr"])
    return _fingerprint(sorted(equation.params.items()))


def equations(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """Every equation, nested ones included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def digest(closed: core.ClosedJaxpr) -> str:
    """A hash of a trace's operations and numbers that, unlike a fingerprint, means the same in another process."""
    state, numbers, atoms = hashlib.sha256(), list(closed.consts), list(closed.jaxpr.outvars)
    for equation in equations(closed.jaxpr):
        options = jax.tree.leaves(list(equation.params.values()))
        state.update(f"{equation.primitive.name}{[o for o in options if isinstance(o, int | float)]}".encode())
        atoms += [*equation.invars, *(a for inner in core.jaxprs_in_params(equation.params) for a in inner.outvars)]
        numbers += [constant for inner in options for constant in getattr(inner, "consts", ())]
    for number in numbers + [atom.val for atom in atoms if isinstance(atom, core.Literal)]:
        if not isinstance(number, jax.core.Tracer):
            state.update(_bytes(number))
    return state.hexdigest()


def _bytes(number: Any) -> bytes:
    if isinstance(number, jax.Array) and jax.dtypes.issubdtype(number.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            number = jax.random.key_data(number)
    return np.asarray(number).tobytes()


def dependencies(jaxpr: core.Jaxpr) -> dict[Any, frozenset[int]]:
    """For each variable, the positions of the arguments that it is computed from."""
    sources: dict[Any, frozenset[int]] = {var: frozenset([index]) for index, var in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        inputs = (sources.get(atom, frozenset()) for atom in equation.invars if not isinstance(atom, core.Literal))
        sources.update(dict.fromkeys(equation.outvars, frozenset().union(*inputs)))
    return sources


def callback_arguments(program: Program) -> frozenset[int]:
    """The positions of the data that may reach a callback."""
    jaxpr, sources = program.code.jaxpr, dependencies(program.code.jaxpr)

    def calls_back(equation: core.JaxprEqn) -> bool:
        nested = (inner for jaxpr in core.jaxprs_in_params(equation.params) for inner in equations(jaxpr))
        return any(each.primitive.name == "pure_callback" for each in (equation, *nested))

    return frozenset().union(*(sources[equation.outvars[0]] for equation in jaxpr.eqns if calls_back(equation)))


def _bytes_per_call(jaxpr: core.Jaxpr, constants: int) -> int:
    """An upper estimate of the memory that `vmap` needs for each point."""
    sources = dependencies(jaxpr)
    varying = [eqn for eqn in jaxpr.eqns if any(max(sources[var], default=-1) >= constants for var in eqn.outvars)]
    nested = [inner for eqn in varying for sub in core.jaxprs_in_params(eqn.params) for inner in equations(sub)]
    return 8 * sum(getattr(var.aval, "size", 0) for eqn in varying + nested for var in eqn.outvars)

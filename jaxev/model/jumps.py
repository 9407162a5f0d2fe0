"""Which of a program's data could move a step in it."""

from typing import Any

from jax.extend import core

from jaxev.model.program import Program, equations

# A callback hides its insides, and its arguments leave as bits.
JUMPING = {"lt", "le", "gt", "ge", "floor", "ceil", "round", "sign", "rem", "argmax", "argmin", "sort", "top_k"}
JUMPING |= {"bitcast_convert_type", "le_to", "lt_to"}


def movers(program: Program, position: int = 0) -> frozenset[int]:
    """The data that meet the argument at `position` in a comparison, a rounding or the like.

    Most such meetings are harmless, as in a smooth function written with `where`. But no other data can move a step.
    """
    count = len(program.data)
    meetings: list[frozenset[int]] = []
    _follow(program.code.jaxpr, [frozenset([index]) for index in range(len(program.code.jaxpr.invars))], meetings)
    return frozenset(index for meeting in meetings if count + position in meeting for index in meeting if index < count)


def _jumps(equation: core.JaxprEqn) -> bool:
    if equation.primitive.name == "convert_element_type":
        return equation.invars[0].aval.dtype.kind == "f" and equation.params["new_dtype"].kind in "iub"  # type: ignore[attr-defined]
    return equation.primitive.name in JUMPING


def _follow(jaxpr: core.Jaxpr, inputs: list[frozenset[int]], meetings: list[frozenset[int]]) -> list[frozenset[int]]:
    """The sources of each result. The sources of each jump are added to `meetings`."""
    sources: dict[Any, frozenset[int]] = dict(zip(jaxpr.invars[len(jaxpr.invars) - len(inputs) :], inputs, strict=True))

    def of(atom: Any) -> frozenset[int]:
        return frozenset() if isinstance(atom, core.Literal) else sources.get(atom, frozenset())

    for equation in jaxpr.eqns:
        operands, inner = [of(atom) for atom in equation.invars], list(core.jaxprs_in_params(equation.params))
        name, everything = equation.primitive.name, frozenset().union(*operands)
        if name in ("jit", "cond", "custom_jvp_call") and inner:
            choice, passed = (operands[0], operands[1:]) if name == "cond" else (frozenset(), operands)
            results = [choice.union(*ways) for ways in zip(*(_follow(j, passed, meetings) for j in inner), strict=True)]
        else:  # a loop mixes all its operands
            results = [everything] * len(equation.outvars)
            if _jumps(equation) or any(_jumps(nested) for j in inner for nested in equations(j)):
                meetings.append(everything)
        sources.update(zip(equation.outvars, results, strict=True))
    return [of(atom) for atom in jaxpr.outvars]

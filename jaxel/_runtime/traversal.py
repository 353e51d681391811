"""Iterate over a jaxpr's equations, and interpret it abstractly."""

from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, jaxprs_in_params


def iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Every equation, at any depth."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from iterate_equations(inner)


def propagate_values[T](
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    read_constant: Callable[[Any], T],
    apply_equation: Callable[[JaxprEqn, list[T]], T],
    opaque: Container[str] = (),
) -> list[T]:
    """Interpret a trace abstractly. `inputs` covers its constants too, and the result its outputs.

    `apply_equation` gives the one value that all the outputs of an equation get. The body of a
    call or a scan is interpreted once in place of its equation, unless its primitive is `opaque`.
    """
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom: Any) -> T:
        return read_constant(atom.val) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive.name in opaque or (body := get_call_body(equation)) is None:
            results = [apply_equation(equation, operands)] * len(equation.outvars)
        else:
            operands = [*map(read_constant, body.consts), *operands]
            results = propagate_values(body.jaxpr, operands, read_constant, apply_equation, opaque)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def get_call_body(equation: JaxprEqn) -> ClosedJaxpr | None:
    """The trace whose inputs and outputs correspond one to one with the equation's, if any."""
    body = equation.params.get("jaxpr", equation.params.get("call_jaxpr"))
    if not isinstance(body, ClosedJaxpr):
        return None
    arity = len(equation.invars), len(equation.outvars)
    return body if (len(body.in_avals), len(body.out_avals)) == arity else None

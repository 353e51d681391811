"""Detect equations that were joined end to end, as by `hstack`, and not as columns."""

from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxel._runtime.tracing import TracedFunction, get_jaxpr, get_output_types
from jaxel._runtime.traversal import propagate_values


class _Origin(NamedTuple):
    arrays: frozenset[int] = frozenset()  # the indices of the constants that a value depends on
    repeats_rows: bool = False  # it joins several vectors with an entry for each row of one array


def require_unconcatenated(traced: TracedFunction) -> None:
    """Reject a vector `g` in which the same observations appear once for each equation."""
    g_types, constants, jaxpr = (
        get_output_types(traced)[1],
        jax.tree.leaves(traced),
        get_jaxpr(traced),
    )

    def find_origin(equation: JaxprEqn, operands: list[_Origin]) -> _Origin:
        arrays, repeats_rows = [operand.arrays for operand in operands], False
        if equation.primitive.name == "concatenate" and len(operands) > 1:
            shapes = {getattr(variable.aval, "shape", None) for variable in equation.invars}
            shared = frozenset.intersection(*arrays)
            repeats_rows = any(shapes == {constants[index].shape[:1]} for index in shared)
        return _Origin(frozenset().union(*arrays), repeats_rows)

    inputs = [_Origin(frozenset([index])) for index in range(len(constants))]
    inputs += [_Origin()] * len(jaxpr.invars)
    outputs = propagate_values(jaxpr, inputs, lambda _: _Origin(), find_origin)
    for g, origin in zip(g_types, outputs[len(outputs) - len(g_types) :], strict=True):
        if origin.repeats_rows:
            raise ValueError(
                f"g has shape {g.shape}, and joins several values for each observation end to end, "
                "as jnp.hstack does. Give each equation a column with jnp.column_stack. If each "
                "entry really is an observation of one equation, return g[:, None]."
            )

"""Find the outputs of a trace that depend on its arguments through a discontinuous operation."""

import enum

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxel._runtime.tracing import TracedFunction, get_jaxpr, get_output_types
from jaxel._runtime.traversal import iterate_equations, propagate_values
from jaxel._runtime.types import PyTree

# Any operation whose result is an integer or a boolean is discontinuous too.
DISCONTINUOUS_PRIMITIVES = {"sign", "floor", "ceil", "round", "rem"}


class _Dependence(enum.IntEnum):
    CONSTANT = 0
    CONTINUOUS = 1
    DISCONTINUOUS = 2


def find_discontinuous_outputs(traced: TracedFunction) -> PyTree:
    """The function's output, with a flag in place of each array. A flag may be set needlessly."""
    jaxpr = get_jaxpr(traced)
    inputs = [_Dependence.CONSTANT] * len(jaxpr.constvars)
    inputs += [_Dependence.CONTINUOUS] * len(jaxpr.invars)
    # A scan's carry feeds back, so one pass over its body could miss a dependence.
    outputs = propagate_values(
        jaxpr, inputs, lambda _: _Dependence.CONSTANT, _classify_result, ["scan"]
    )
    leaves, tree = jax.tree.flatten(get_output_types(traced))
    flags = [output == _Dependence.DISCONTINUOUS for output in outputs[: len(leaves)]]
    return jax.tree.unflatten(tree, flags)


def _classify_result(equation: JaxprEqn, operands: list[_Dependence]) -> _Dependence:
    dependence = max(operands, default=_Dependence.CONSTANT)
    if dependence != _Dependence.CONTINUOUS:
        return dependence
    inner = (x for body in jaxprs_in_params(equation.params) for x in iterate_equations(body))
    return (
        _Dependence.DISCONTINUOUS if any(map(_is_discontinuous, (equation, *inner))) else dependence
    )


def _is_discontinuous(equation: JaxprEqn) -> bool:
    dtypes = (getattr(variable.aval, "dtype", float) for variable in equation.outvars)
    return equation.primitive.name in DISCONTINUOUS_PRIMITIVES or not all(
        jnp.issubdtype(x, jnp.inexact) for x in dtypes
    )

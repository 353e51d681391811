"""Detect moments that were averaged over the rows, as in a GMM objective."""

import enum

import jax
from jax.extend.core import JaxprEqn

from jaxel._runtime.tracing import TracedFunction, get_jaxpr, get_output_types
from jaxel._runtime.traversal import propagate_values

# Up to this length, an array as long as `g` may hold a constant for each equation.
MAX_CONSTANT_COUNT = 30


class _Dependence(enum.IntEnum):
    """How a value depends on the arrays that have a value for each row."""

    NONE = 0
    THROUGH_SUMS = 1
    BY_ROW = 2


def require_unaveraged(traced: TracedFunction) -> None:
    """Reject a vector or single-row `g` that depends on the data only through sums over rows."""
    g_types = get_output_types(traced)[1]
    for index, g in enumerate(g_types):
        is_ambiguous = g.ndim == 1 or g.shape[0] == 1
        if is_ambiguous and _is_averaged(traced, index - len(g_types), g.shape[0]):
            raise ValueError(
                f"g has shape {g.shape}, and is a sum or an average over the rows of the data. "
                "Return a row for each observation and a column for each equation, and do not "
                "average them. If each entry really is an independent observation of one "
                "equation, return g[:, None]."
            )


def _is_averaged(traced: TracedFunction, output_index: int, length: int) -> bool:
    constants = jax.tree.leaves(traced)
    row_counts = {x.shape[0] for x in constants if x.ndim and x.shape[0] > length}
    if not row_counts:
        return False
    by_row_lengths = row_counts | ({length} if length > MAX_CONSTANT_COUNT else set())

    def classify_constant(value: object) -> _Dependence:
        shape = getattr(value, "shape", ())
        return _Dependence.BY_ROW if shape and shape[0] in by_row_lengths else _Dependence.NONE

    def has_row_axis(variables: list) -> bool:
        return any(row_counts.intersection(variable.aval.shape) for variable in variables)

    def classify_result(equation: JaxprEqn, operands: list[_Dependence]) -> _Dependence:
        dependence = max(operands, default=_Dependence.NONE)
        is_sum = equation.primitive.name in ("reduce_sum", "dot_general")
        if is_sum and has_row_axis(equation.invars) and not has_row_axis(equation.outvars):
            return min(dependence, _Dependence.THROUGH_SUMS)
        return dependence

    jaxpr = get_jaxpr(traced)
    inputs = [*map(classify_constant, constants), *[_Dependence.NONE] * len(jaxpr.invars)]
    outputs = propagate_values(jaxpr, inputs, classify_constant, classify_result)
    return outputs[output_index] == _Dependence.THROUGH_SUMS

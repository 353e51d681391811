"""Prevent overflow of integer and boolean data in a model's arithmetic."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxel._inputs.arrays import INT64_LIMIT, list_arrays, map_arrays
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.tracing import TracedFunction, get_jaxpr
from jaxel._runtime.traversal import propagate_values

MAX_EXACT_INTEGER = 2**53  # in a float64
MIN_SENTINEL = 2**62  # JAX uses constants this large as fill values, not as operands


def promote_integers(
    data: object, name: str, trace_model: Callable[[object], TracedFunction]
) -> tuple[object, TracedFunction]:
    """Convert to floats each integer or boolean array that the model accepts as floats.

    JAX and NumPy raise for a float index and for a bitwise operation on floats, so a trace tells
    which arrays must keep their dtype. Returns the new data, and their trace.
    """
    converted_labels: set[str] = set()

    def convert_arrays_except(excluded: Collection[str]) -> object:
        def convert_array(label: str, array: AnyArray) -> AnyArray:
            if label in excluded or not _is_convertible(array):
                return array
            converted_labels.add(label)
            values = array if isinstance(array, jax.core.Tracer) else np.asarray(array)
            return values.astype(float)

        return map_arrays(convert_array, data, name)

    def try_trace(excluded: Collection[str]) -> tuple[object, TracedFunction] | None:
        candidate = convert_arrays_except(excluded)
        try:
            return candidate, trace_model(candidate)
        except Exception:
            if not converted_labels:
                raise
            return None

    if (result := try_trace(())) is not None:
        return result
    result = data, trace_model(data)  # an error here is the model's own
    labels = [label for label, array in list_arrays(data, name).items() if _is_convertible(array)]
    excluded, pending = set(labels), _split_in_halves(labels)
    while pending:
        group = pending.pop()
        if (attempt := try_trace(excluded - set(group))) is None:
            pending += _split_in_halves(group)
        else:
            result, excluded = attempt, excluded - set(group)
    return result


def _split_in_halves(labels: list[str]) -> list[list[str]]:
    middle = len(labels) // 2
    return [labels[:middle], labels[middle:]] if middle else []


def _is_convertible(array: AnyArray) -> bool:
    """Return whether `array` has integers or booleans that stay distinct as floats."""
    if array.dtype.kind not in "bi":
        return False
    if isinstance(array, jax.core.Tracer) or _get_magnitude(array) <= MAX_EXACT_INTEGER:
        return True
    distinct = np.unique(array)
    return len(np.unique(distinct.astype(float))) == len(distinct)


def require_no_overflow(traced: TracedFunction, data: object, name: str) -> None:
    """Reject a trace in which the arrays that stayed integers can exceed 64 bits."""

    def bound_result(equation: JaxprEqn, bounds: list[float]) -> float:
        if not equation.outvars or getattr(equation.outvars[0].aval, "dtype", None) != np.int64:
            return 0.0
        if (bound := _bound_arithmetic(equation, bounds)) is None:
            return max(bounds, default=0.0)
        if bound >= INT64_LIMIT:
            labels = [key for key, x in list_arrays(data, name).items() if x.dtype.kind == "i"]
            raise ValueError(
                f"Integer arithmetic in the model can reach {bound:.3g}, which overflows int64. "
                + (f"{', '.join(labels)} must stay integer, as an index does. " if labels else "")
                + "Write x.astype(float) in the product or power."
            )
        return bound

    def bound_literal(value: Any) -> float:
        return magnitude if (magnitude := _get_magnitude(value)) < MIN_SENTINEL else 0.0

    jaxpr = get_jaxpr(traced)
    inputs = [*map(_get_magnitude, jax.tree.leaves(traced)), *[0.0] * len(jaxpr.invars)]
    if any(inputs):
        propagate_values(jaxpr, inputs, bound_literal, bound_result)


def _bound_arithmetic(equation: JaxprEqn, bounds: list[float]) -> float | None:
    """Return a bound on the result's magnitude, or None if the operands' bounds apply."""
    with np.errstate(over="ignore"):
        match equation.primitive.name:
            case "mul" | "dot_general":
                return math.prod(bounds)
            case "square":
                return np.square(bounds[0])
            case "integer_pow":
                return np.power(bounds[0], equation.params["y"])
            case "pow":
                return np.power(*bounds)
            case "rem":
                return min(bounds)
            case "gather" | "dynamic_slice":
                return bounds[0]
    return None


def _get_magnitude(array: AnyArray) -> float:
    """Return the largest absolute value of concrete signed integers; 0 for any other array."""
    if isinstance(array, jax.core.Tracer):
        return 0.0
    if not jnp.issubdtype(jax.typeof(array).dtype, np.signedinteger):
        return 0.0
    values = np.asarray(array)
    return max(float(values.max(initial=0)), -float(values.min(initial=0)))

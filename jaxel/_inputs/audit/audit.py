"""Trace a model on its data, and reject the errors that would silently give a wrong result."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import Array

from jaxel._density.log_density import DensityComponents
from jaxel._inputs.arrays import BYTES_PER_ENTRY, describe_non_finite
from jaxel._inputs.audit.averaging import require_unaveraged
from jaxel._inputs.audit.concatenation import require_unconcatenated
from jaxel._inputs.audit.integers import promote_integers, require_no_overflow
from jaxel._inputs.audit.missing import detect_hidden_nan
from jaxel._inputs.audit.precision import require_independent_equations
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.digest import is_same_computation
from jaxel._runtime.memory import MEMORY_CHECK_THRESHOLD, get_free_bytes, require_memory
from jaxel._runtime.tracing import TracedFunction, get_jaxpr, select_first_output, trace_to_pytree
from jaxel._runtime.traversal import iterate_equations
from jaxel._runtime.types import UserData

# (data, position) -> (density components, each term's `g` before aggregation)
type Evaluator = Callable[[UserData, Array], tuple[DensityComponents, list[Array]]]


class Audit(NamedTuple):
    """The result of `audit_model`.

    Attributes:
        data: the data to call the model with. Integers are floats wherever the model allows.
        has_hidden_nan: whether the equations read a missing value as a number.
    """

    data: UserData
    has_hidden_nan: bool | Array


def audit_model(
    evaluate_model: Evaluator, data: object, name: str, position: AnyArray
) -> tuple[Audit, TracedFunction]:
    """Check a model at `position`. Also return its components as a traced function of position.

    `name` labels the prepared `data` in messages.
    """

    def trace_model(data: object) -> TracedFunction:
        return trace_to_pytree(
            functools.partial(evaluate_model, data), position, is_differentiated=True
        )

    data, traced = promote_integers(data, name, trace_model)
    if not is_same_computation(traced, trace_model(data)):
        raise ValueError(
            "The model changes from call to call with the same arguments, as when it uses "
            "np.random or random. It is traced once, so one draw would stand for all. Draw the "
            "random numbers beforehand and pass them as data, or use numpyro.sample."
        )
    require_no_overflow(traced, data, name)
    require_unaveraged(traced)
    require_unconcatenated(traced)
    _require_temporary_memory(traced, position)
    require_independent_equations(traced, position, data, name, trace_model)
    has_hidden_nan = detect_hidden_nan(traced, position, data, name, trace_model)
    return Audit(data, has_hidden_nan), select_first_output(traced)


def require_no_hidden_nan(audit: Audit, name: str) -> None:
    """Raise if `audit.has_hidden_nan` is true. Traced calls report it by NaN or a status."""
    if not isinstance(audit.has_hidden_nan, jax.core.Tracer) and audit.has_hidden_nan:
        problem = "A comparison in the equations takes NaN for a number"
        raise build_non_finite_error(problem, audit.data, name)


def build_non_finite_error(problem: str, data: object, name: str) -> ValueError:
    """Return an error that states `problem` and names the arrays that contain NaN or infinity."""
    if causes := describe_non_finite(data, name):
        return ValueError(
            f"{problem}, because {' and '.join(causes)} (counting from 0). Drop those rows, or "
            "fill them in."
        )
    return ValueError(
        f"{problem}, and the model's arguments hold no NaN. Look for one in other data that it "
        "reads, and for a logarithm, root or division that fails; or pass a better init."
    )


def _require_temporary_memory(traced: TracedFunction, position: AnyArray) -> None:
    """If the jaxpr has a large intermediate, check the compiled size: XLA may fuse it away."""
    intermediates = (x.aval for eqn in iterate_equations(get_jaxpr(traced)) for x in eqn.outvars)
    largest: Any = max(intermediates, key=lambda result: getattr(result, "size", 0), default=None)
    byte_count = BYTES_PER_ENTRY * getattr(largest, "size", 0)
    device = jax.local_devices()[0]
    if byte_count <= MEMORY_CHECK_THRESHOLD or byte_count <= get_free_bytes(device) / 2:
        return
    compute_terms = jax.jit(lambda traced, position: traced(position)[0][:2])
    abstract_arguments = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (traced, position)
    )
    if usage := compute_terms.lower(*abstract_arguments).compile().memory_analysis():
        require_memory(
            usage.temp_size_in_bytes + usage.output_size_in_bytes,
            f"One evaluation of the model, with an array of shape {largest.shape},",
            "Look for broadcasting of a column (n, 1) against a vector (n,), or use fewer rows.",
            device,
        )

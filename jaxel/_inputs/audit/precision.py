"""Detect equations that differ from redundant ones only by the rounding of float32 data.

Proportions that sum to 1 have an error of about 1e-7 in float32. In float64 that error is one more
equation, which the solver would impose.
"""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._inputs.arrays import BYTES_PER_ENTRY, list_arrays, map_arrays
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.executables import call_compiled
from jaxel._runtime.tracing import TracedFunction, get_output_types
from jaxel._solver.newton import RANK_TOLERANCE

FLOAT32_EPSILON = float(np.finfo(np.float32).eps)
MAX_SINGULAR_VALUE = 1e-4  # of unit columns; rounding to float32 does not explain a larger one
MIN_NOISE_RATIO = 0.5  # of the change under new rounding errors to the singular value
MIN_COEFFICIENT = 1e-3  # of a column that the error message lists
SCREENING_SIZE = 64  # entries that are tested before the whole array


def require_independent_equations(
    traced: TracedFunction,
    position: Array,
    data: object,
    name: str,
    trace_model: Callable[[object], TracedFunction],
) -> None:
    """Reject a combination of the columns of `g` that is as small as its own rounding error."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((traced, position))):
        return
    float32_labels = {
        key for key, array in list_arrays(data, name).items() if _is_float32_data(array)
    }
    matrices = [g for g in get_output_types(traced)[1] if g.ndim == 2 and g.shape[1] > 1]
    if not any(float32_labels or _is_float32_type(g) for g in matrices):
        return
    rng = np.random.default_rng(0)

    def perturb_array(array: AnyArray) -> np.ndarray:
        values = np.asarray(array)
        noise = FLOAT32_EPSILON * rng.standard_normal(values.shape)
        return np.where(values == np.rint(values), values, values * (1 + noise))

    replacements = {
        key: perturb_array(x) for key, x in list_arrays(data, name).items() if key in float32_labels
    }
    perturbed = trace_model(map_arrays(replacements.get, data, name))
    (components, sources), (perturbed_components, _) = jax.device_get(
        [call_compiled(operator.call, (), function, position) for function in (traced, perturbed)]
    )
    pairs = zip(components.terms, perturbed_components.terms, strict=True)
    for (term, perturbed_term), source in zip(pairs, sources, strict=True):
        rows, perturbed_rows = term.get_rows(), perturbed_term.get_rows()
        if perturbed_rows.shape != rows.shape:  # the model selects rows by an exact comparison
            continue
        if _is_float32_type(source):
            perturbed_rows = perturb_array(perturbed_rows)
        is_used = (
            np.isfinite(rows).all(1) & np.isfinite(perturbed_rows).all(1) & (term.get_counts() > 0)
        )
        if len(columns := _find_redundant_columns(rows[is_used], perturbed_rows[is_used])) > 1:
            raise ValueError(
                f"Columns {columns} of g are linearly dependent, up to a constant, at float32 "
                "precision, so their rounding errors would count as another equation. Remove one "
                "of these equations, or compute the data in float64."
            )


def _is_float32_type(array: AnyArray | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < BYTES_PER_ENTRY


def _is_float32_data(array: AnyArray) -> bool:
    """Return whether the values are exactly representable in float32, and not all integers."""
    if isinstance(array, jax.core.Tracer) or array.dtype != np.float64:
        return False
    values = np.asarray(array).ravel()
    with np.errstate(over="ignore"):
        return all(
            np.array_equal(part.astype(np.float32), part, equal_nan=True)
            for part in (values[:SCREENING_SIZE], values)
        ) and not np.array_equal(np.rint(values), values, equal_nan=True)


def _find_redundant_columns(g: np.ndarray, perturbed: np.ndarray) -> list[int]:
    """Return the columns of a linear combination that is as small as its perturbation."""
    if len(g) <= g.shape[1] + 1:
        return []
    change, centred = perturbed - g, g - g.mean(0)
    scale = np.abs(centred).max(0)
    # A column that varies only in its last digits, as with a distant init, is excluded.
    is_varying = scale > MAX_SINGULAR_VALUE * FLOAT32_EPSILON * np.abs(g).max(0)
    change, centred = (x[:, is_varying] / scale[is_varying] for x in (change, centred))
    norms = np.linalg.norm(centred, axis=0)
    _, singular_values, vectors = np.linalg.svd(np.linalg.qr(centred / norms, mode="r"))
    for singular_value, vector in zip(singular_values, vectors, strict=True):
        if not RANK_TOLERANCE < singular_value < MAX_SINGULAR_VALUE:
            continue
        if np.linalg.norm(change @ (vector / norms)) > MIN_NOISE_RATIO * singular_value:
            return np.flatnonzero(is_varying)[np.abs(vector) > MIN_COEFFICIENT].tolist()
    return []

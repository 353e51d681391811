"""Detect missing values that a model reads as numbers, as `x < t` reads NaN as a large one.

The test replaces NaN by other values. A model reads NaN as a number if an extreme replacement
leaves `g` unchanged, and some other replacement does not. A model that masks NaN either treats it
as neither extreme, or ignores those entries altogether.
"""

from collections.abc import Callable, Collection
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._inputs.arrays import Column, list_arrays, map_arrays
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.executables import call_compiled
from jaxel._runtime.tracing import TracedFunction

EXTREME_VALUE = 1e30
OBSERVED_FILL_COUNT = 16  # observed values are tried too, since `x == 1` matches no extreme
# The fill values are, in order: NaN, the two extremes, and the observed values.
EXTREME_FILLS = slice(1, 3)
FILL_COUNT = EXTREME_FILLS.stop + OBSERVED_FILL_COUNT


def detect_hidden_nan(
    traced: TracedFunction,
    position: Array,
    data: object,
    name: str,
    trace_model: Callable[[object], TracedFunction],
) -> bool | Array:
    """Return whether the equations read a NaN as a number; a tracer if the data are traced."""
    leaves, treedef = jax.tree.flatten(traced)
    float_constants = {k: x for k, x in enumerate(leaves) if jnp.issubdtype(x.dtype, jnp.floating)}

    def replace_constants(replacements: dict) -> TracedFunction:
        return jax.tree.unflatten(treedef, [replacements.get(k, x) for k, x in enumerate(leaves)])

    if any(isinstance(x, jax.core.Tracer) for x in (*leaves, position)):
        candidates = {
            k: x
            for k, x in float_constants.items()
            if isinstance(x, jax.core.Tracer) or _has_nan(x)
        }
        return _detect_traced(candidates, replace_constants, position)

    # NumPy compares a column before JAX sees it, so columns are replaced ahead of the trace.
    def replace_columns(replacements: dict) -> TracedFunction:
        return trace_model(map_arrays(replacements.get, data, name))

    columns = {k: x for k, x in list_arrays(data, name).items() if isinstance(x, Column)}
    return any(
        _detect_concrete({key: np.asarray(arrays[key]) for key in group}, replace_arrays, position)
        for arrays, replace_arrays in (
            (float_constants, replace_constants),
            (columns, replace_columns),
        )
        for group in _list_groups([key for key, array in arrays.items() if _has_nan(array)])
    )


def _has_nan(array: AnyArray) -> bool:
    return bool(np.isnan(np.asarray(array)).any())


def _list_groups(keys: list) -> list[Collection]:
    """Return each key alone, then all keys together to detect `x < y` where both are missing."""
    return [[key] for key in keys] + [keys] * (len(keys) > 1)


def _detect_concrete(
    arrays: dict, replace_arrays: Callable[[dict], TracedFunction], position: Array
) -> bool:
    fills = _list_fills({key: np.unique(x[~np.isnan(x)]) for key, x in arrays.items()}, np)

    def compute_rows(index: int) -> np.ndarray:
        filled = {key: np.where(np.isnan(x), fills[key][index], x) for key, x in arrays.items()}
        return np.asarray(call_compiled(_compute_rows, (), replace_arrays(filled), position))

    original_rows = compute_rows(0)
    matches = (np.array_equal(compute_rows(k), original_rows) for k in range(1, FILL_COUNT))
    extreme_matches = next(matches), next(matches)
    return any(extreme_matches) and not (all(extreme_matches) and all(matches))


def _detect_traced(
    arrays: dict, replace_arrays: Callable[[dict], TracedFunction], position: Array
) -> bool | Array:
    if not arrays:
        return False

    def compare_fills() -> Array:
        fills = _list_fills(
            {k: jnp.unique(x, size=OBSERVED_FILL_COUNT) for k, x in arrays.items()}, jnp
        )

        def compute_rows(fill: dict) -> Array:
            filled = {
                key: jnp.where(jnp.isnan(x), fill[key].astype(x.dtype), x)
                for key, x in arrays.items()
            }
            return _compute_rows(replace_arrays(filled), position)

        def compare_with_first(first_rows: Array, step: tuple) -> tuple[Array, Array]:
            is_first, fill = step
            rows = compute_rows(fill)
            first_rows = jnp.where(is_first, rows, first_rows)
            return first_rows, (rows == first_rows).all()

        placeholder = jnp.zeros(jax.eval_shape(_compute_rows, replace_arrays({}), position).shape)
        steps = np.arange(FILL_COUNT) == 0, fills
        matches = lax.scan(compare_with_first, placeholder, steps)[1]
        return matches[EXTREME_FILLS].any() & ~matches.all()

    arrays, position = lax.stop_gradient((arrays, position))
    has_nan = jnp.array([jnp.isnan(x).any() for x in arrays.values()]).any()
    return lax.cond(has_nan, compare_fills, lambda: False)


def _list_fills(distinct_values: dict, xp: ModuleType) -> dict:
    """Return each array's fill values. The observed ones are rotated so that arrays differ."""
    special_values = xp.array([np.nan, -EXTREME_VALUE, EXTREME_VALUE])
    return {
        key: xp.concatenate(
            [special_values, xp.roll(xp.resize(values, OBSERVED_FILL_COUNT), shift)]
        )
        for shift, (key, values) in enumerate(distinct_values.items())
    }


def _compute_rows(traced: TracedFunction, position: Array) -> Array:
    """Concatenate the entries of every `g` whose count is not zero."""
    entries = [term.get_rows().ravel() for term in traced(position)[0].terms]
    return jnp.concatenate([jnp.zeros(0), *entries])

"""One validator for each kind of argument."""

import math
import numbers
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxel._inputs.arrays import BYTES_PER_ENTRY, convert_to_real, describe_rows
from jaxel._runtime.memory import require_memory
from jaxel._runtime.precision import require_float64
from jaxel._runtime.types import UserData

MAX_EQUATIONS = 1000
MAX_UNCHECKED_SIZE = 10**6  # entries of g; a smaller solve skips the memory check
# The peak temporary memory of a solve, in arrays of shape (n, q) and of shape (n,).
TEMPORARY_MATRIX_COUNT = 4
TEMPORARY_VECTOR_COUNT = 6


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return a whole number in the range as an `int`. 1e3 is accepted."""
    number = _get_scalar(value)
    if number is None or not (minimum <= number <= maximum and number % 1 == 0):
        limits = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{name} must be a whole number {limits}, not {value!r}.")
    return int(number)


def validate_probability(name: str, value: object, example: float) -> float:
    """Return a number strictly between 0 and 1 as a `float`."""
    number = _get_scalar(value)
    if number is None or not 0 < number < 1:
        raise ValueError(f"{name} must be between 0 and 1, like {example}, not {value!r}.")
    return float(number)


def _get_scalar(value: object) -> Any:
    if getattr(value, "shape", None) == ():
        value = np.asarray(value).item()
    return value if isinstance(value, numbers.Real) else None


def validate_moments(g: UserData, counts: object) -> tuple[Array, Array | None]:
    """Convert `g` and `counts` to arrays, and validate their shapes and any concrete counts."""
    require_float64()
    g = convert_to_real(g, "g")
    if g.ndim not in (1, 2):
        raise ValueError(
            f"g must have shape (n, q) or (n,), with a row for each observation, not {g.shape}. "
            + ("Use jax.vmap for a batch." if g.ndim else "Do not average the rows.")
        )
    if g.size == 0:
        raise ValueError(f"g has no {'columns' if len(g) else 'rows'}: its shape is {g.shape}.")
    if g.size > MAX_EQUATIONS * len(g):
        raise ValueError(
            f"g has {g.shape[1]} columns, and the limit is {MAX_EQUATIONS} equations. "
            "Observations go in the rows: it may need transposing."
        )
    if isinstance(g, jax.Array) and any(jax.typeof(g).sharding.spec):
        raise TypeError(
            "g is split over an explicit mesh axis, and one solve needs all its rows. Use a mesh "
            "with automatic axes, or give each device problems of its own with jax.shard_map."
        )
    if g.size > MAX_UNCHECKED_SIZE:
        require_memory(
            estimate_solve_bytes(g.size, len(g)),
            f"Solving for {len(g):,} × {g.size // len(g)}",
            "Merge equal rows and pass their counts, use fewer rows or equations, or use a machine "
            "with more memory.",
            jax.local_devices()[0],
        )
    return g, None if counts is None else validate_weights(counts, len(g), "counts")


def estimate_solve_bytes(entry_count: int, row_count: int) -> int:
    """Return the worst-case temporary memory of a solve and its gradient."""
    temporary_size = TEMPORARY_MATRIX_COUNT * entry_count + TEMPORARY_VECTOR_COUNT * row_count
    return BYTES_PER_ENTRY * temporary_size


def validate_weights(weights: UserData, row_count: int | None, name: str) -> Array:
    """Return `weights` as a finite, non-negative vector of length `row_count`, if that is set."""
    weights = convert_to_real(weights, name)
    if weights.ndim != 1 or row_count not in (None, len(weights)):
        raise ValueError(
            f"{name} must have one entry for each row, shape ({row_count or 'n'},), "
            f"not {weights.shape}."
        )
    if not isinstance(weights, jax.core.Tracer):
        values = np.asarray(weights)
        if (is_invalid := ~((values >= 0) & np.isfinite(values))).any():
            raise ValueError(
                f"{name} must be finite and non-negative, but is negative, missing or infinite in "
                f"{describe_rows(is_invalid)}. Use 0 to drop a row."
            )
        if not values.any():
            raise ValueError(f"{name} is zero everywhere, which leaves no rows.")
    return weights

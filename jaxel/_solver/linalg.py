"""Two small factorisations in plain array operations.

A LAPACK call has more overhead than a typical solve takes, and pivoted QR does not batch on a GPU.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxel._solver.reductions import compute_column_norms, contract_rows, max_rows

MAX_INFLATION = 1e7  # above this total variance inflation, a Gram inverse is too inaccurate
MIN_GRAM_DIAGONAL, MAX_GRAM_DIAGONAL = 1e-200, 1e200  # a margin against underflow and overflow
MIN_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE = 2.0**-1000, 2.0**1000  # reciprocals are normal
MANTISSA_BITS, EXPONENT_BIAS = 52, 1023  # of IEEE 754 binary64
PIVOT_PRIORITY_FACTOR = 1e200  # ranks the columns whose threshold is zero above all others


def invert_gram(gram: Array) -> Array:
    """Invert by the sweep operator (Goodnight, 1979). NaN unless `gram` is positive definite."""
    indices = jnp.arange(len(gram))

    def sweep_pivot(k: Array, matrix: Array) -> Array:
        row = lax.dynamic_index_in_dim(matrix, k, keepdims=False, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, k, keepdims=False, allow_negative_indices=False)
        is_pivot = indices == k
        row = jnp.where(is_pivot, -1.0, row)
        submatrix = jnp.where(is_pivot | is_pivot[:, None], 0.0, matrix)
        return submatrix - row[:, None] * (row / jnp.where(pivot > 0, pivot, jnp.nan))

    return 1 / gram if len(gram) == 1 else -lax.fori_loop(0, len(gram), sweep_pivot, gram)


def compute_variance_inflations(gram: Array, inverse: Array) -> Array:
    """Return a diagonal matrix of variance inflation factors; inf where `gram` is out of range."""
    is_in_range = (gram > MIN_GRAM_DIAGONAL) & (gram < MAX_GRAM_DIAGONAL)
    is_diagonal = jnp.eye(len(gram), dtype=bool)
    return jnp.where(is_diagonal, jnp.where(is_in_range, gram * inverse, jnp.inf), 0.0)


def compute_column_scale(columns: Array) -> Array:
    """Return the powers of two that scale each column's maximum magnitude into [1, 2), exactly."""
    return _compute_reciprocal_power_of_two(max_rows(jnp.abs(columns)))


def rescale_direction(direction: Array) -> Array:
    """Multiply a vector by the power of two that scales its maximum magnitude into [1, 2)."""
    return direction * _compute_reciprocal_power_of_two(jnp.abs(direction[None]).max(1))


def _compute_reciprocal_power_of_two(magnitude: Array) -> Array:
    magnitude = jnp.clip(magnitude, MIN_SCALED_MAGNITUDE, MAX_SCALED_MAGNITUDE)
    exponent = lax.bitcast_convert_type(magnitude, jnp.int64) >> MANTISSA_BITS
    return lax.bitcast_convert_type((2 * EXPONENT_BIAS - exponent) << MANTISSA_BITS, jnp.float64)


class Basis(NamedTuple):
    """Orthonormal linear combinations of a matrix's columns.

    Attributes:
        combinations: one combination in each row; zero for a skipped column.
        pivots: each column's norm orthogonal to the earlier pivot columns, relative to its full
            norm; zero for a skipped column.
    """

    combinations: Array
    pivots: Array

    def solve(self, vector: Array) -> Array:
        """Multiply `vector` by the inverse Gram matrix of the pivot columns."""
        return (self.combinations @ vector) @ self.combinations


def orthonormalise(columns: Array, threshold: Array) -> Basis:
    """Run modified Gram-Schmidt with column pivoting (Björck, 1967) on a (q, n) array.

    A column is skipped if its pivot is at most `threshold`. Columns whose `threshold` is zero are
    selected first, so that no other column replaces them.
    """
    q = len(columns)
    norms = compute_column_norms(columns)
    inverse_norms = jnp.where(norms > 0, 1 / norms, 0.0)

    def eliminate_column(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        residuals, combinations, pivots, coefficients, pivot_column = state
        # The previous iteration's subtraction is deferred to here, where XLA does it in place.
        residuals = residuals - coefficients * pivot_column
        candidates = compute_column_norms(residuals) * inverse_norms
        candidates = jnp.where((pivots == 0) & (candidates > threshold), candidates, 0.0)
        k = jnp.argmax(jnp.where(threshold == 0, PIVOT_PRIORITY_FACTOR, 1.0) * candidates)
        pivots = jnp.where(jnp.arange(q) == k, pivots + candidates, pivots)
        products = contract_rows(residuals, residuals[k])
        is_projected = (pivots == 0) & (candidates[k] > 0)
        coefficients = jnp.where(is_projected, products / products[k], 0.0)[:, None]
        combinations = combinations - coefficients * combinations[k]
        return residuals, combinations, pivots, coefficients, residuals[k]

    zeros = jnp.zeros_like(norms)
    initial = (columns, jnp.diag(zeros + 1), zeros, zeros[:, None], jnp.zeros_like(columns[0]))
    _, combinations, pivots, *_ = lax.fori_loop(0, q, eliminate_column, initial)
    return Basis(combinations * jnp.where(pivots > 0, inverse_norms / pivots, 0.0)[:, None], pivots)

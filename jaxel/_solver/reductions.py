"""Every reduction over rows, each in the form that XLA runs fastest at that shape.

Rows are indexed by the last axis. If they are sharded under `jax.shard_map`, pass the mesh axis as
`axis_name`: each device then gets the reduction over the rows of all shards.
"""

import functools
import operator
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxel._solver.contrasts import Contrast
from jaxel._solver.dual import mask_zero_count_rows, multiply_by_counts

MAX_UNROLLED_COLUMNS = 6  # up to this q, an unrolled loop is faster than a matrix product
MAX_MATERIALISED_COLUMNS = 20  # above this q, the Gram matrix is faster from the (n, q) layout
FACTORS_PER_LOGARITHM = 16

type AxisName = Hashable | None


def sum_rows(values: Array, axis_name: AxisName = None) -> Array:
    """Return the sum over rows."""
    return _sum_shards(values.sum(-1), axis_name)


def min_rows(values: Array, axis_name: AxisName = None) -> Array:
    """Return the minimum over rows."""
    minimum = values.min(-1)
    return minimum if axis_name is None else lax.pmin(minimum, axis_name)


def max_rows(values: Array, axis_name: AxisName = None) -> Array:
    """Return the maximum over rows."""
    maximum = values.max(-1)
    return maximum if axis_name is None else lax.pmax(maximum, axis_name)


def any_rows(flags: Array, axis_name: AxisName = None) -> Array:
    """Return a scalar: whether any entry of any row is True."""
    flag = flags.any()
    return flag if axis_name is None else lax.pmax(flag.astype(jnp.int32), axis_name) > 0


def all_rows(flags: Array, axis_name: AxisName = None) -> Array:
    """Return a scalar: whether every entry of every row is True."""
    flag = flags.all()
    return flag if axis_name is None else lax.pmin(flag.astype(jnp.int32), axis_name) > 0


def contract_rows(left: Array, right: Array, axis_name: AxisName = None) -> Array:
    """Return `left @ right`, where the contracted axis indexes rows."""
    return _sum_shards(left @ right, axis_name)


def compute_column_norms(columns: Array, axis_name: AxisName = None) -> Array:
    """Return the Euclidean norm of each column."""
    return jnp.sqrt(sum_rows(columns * columns, axis_name))


def compute_sample_size(
    row_count: int, counts: Array | None, axis_name: AxisName = None
) -> Array | int:
    """Return Σ cᵢ. If `counts` is None, each of a shard's `row_count` rows has count 1."""
    if counts is not None:
        return sum_rows(counts, axis_name)
    return row_count if axis_name is None else row_count * lax.axis_size(axis_name)


def compute_gram_and_sums(
    columns: Array, counts: Array | None, axis_name: AxisName = None
) -> tuple[Array, Array]:
    """Return the Gram matrix Σ cᵢ aᵢ aᵢᵀ and the column sums Σ cᵢ aᵢ."""
    q, n = columns.shape
    if not 1 < q <= MAX_UNROLLED_COLUMNS:
        gram = contract_rows(multiply_by_counts(counts, columns), columns.T, axis_name)
        return gram, contract_rows(columns, multiply_by_counts(counts, jnp.ones(n)), axis_name)
    slices = [columns[k : k + 1] for k in range(q)]
    # Multiply by `counts` first. Otherwise XLA hoists the q² products out of a loop and stores all.
    weighted = [multiply_by_counts(counts, column) for column in slices]
    terms = {(j, k): weighted[j] * slices[k] for j in range(q) for k in range(j + 1)}
    terms |= {(q, k): weighted[k] for k in range(q)}
    sums = lax.reduce(
        terms,
        dict.fromkeys(terms, 0.0),
        lambda left, right: jax.tree.map(operator.add, left, right),
        [0, 1],
    )
    entries = jnp.array([sums[max(j, k), min(j, k)] for j in range(q + 1) for k in range(q)])
    entries = _sum_shards(entries, axis_name)
    return entries[:-q].reshape(q, q), entries[-q:]


def sum_logs(values: Array, axis_name: AxisName = None) -> Array:
    """Return Σ log vᵢ from partial products, which are in range if 1e-19 < vᵢ < 1e19."""
    padded = jnp.pad(values, (0, -len(values) % FACTORS_PER_LOGARITHM), constant_values=1.0)
    return sum_rows(jnp.log(padded.reshape(FACTORS_PER_LOGARITHM, -1).prod(0)), axis_name)


def sum_divergence(
    contrast: Contrast, counts: Array | None, weights: Array, axis_name: AxisName = None
) -> Array:
    """Return Σ cᵢ φ(uᵢ). All terms are non-negative, so there is no cancellation."""
    terms = contrast.divergence(mask_zero_count_rows(counts, weights, 1.0))
    return sum_rows(multiply_by_counts(counts, terms), axis_name)


def compute_inner_products(multiplier: Array, columns: Array) -> Array:
    """Return λ·aᵢ for each row. Shards are independent, so there is no `axis_name`."""
    if len(columns) > MAX_UNROLLED_COLUMNS:
        return multiplier @ columns
    return functools.reduce(operator.add, map(operator.mul, multiplier, columns))


def transpose_to_columns(g: Array) -> Array:
    """Return `g.T`, materialised at the widths where XLA would recompute it for each consumer."""
    if not MAX_UNROLLED_COLUMNS < g.shape[1] <= MAX_MATERIALISED_COLUMNS:
        return g.T
    return lax.optimization_barrier(g.T)


def _sum_shards(partial_sum: Array, axis_name: AxisName) -> Array:
    return partial_sum if axis_name is None else lax.psum(partial_sum, axis_name)

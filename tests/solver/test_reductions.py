"""Each reduction over sharded rows equals the NumPy reduction over all rows."""

import jax
import numpy as np
import pytest

from jaxel._solver import reductions
from jaxel._solver.contrasts import EL

SHARD_COUNT, ROW_COUNT = 3, 21


def reduce_rows(columns, counts, axis_name):
    return {
        "sum": reductions.sum_rows(columns, axis_name),
        "min": reductions.min_rows(columns, axis_name),
        "max": reductions.max_rows(columns, axis_name),
        "any": [reductions.any_rows(counts > limit, axis_name) for limit in (20.5, 21)],
        "all": [reductions.all_rows(counts > limit, axis_name) for limit in (0, 1)],
        "product": reductions.contract_rows(columns, counts, axis_name),
        "norms": reductions.compute_column_norms(columns, axis_name),
        "size": [reductions.compute_sample_size(len(counts), c, axis_name) for c in (counts, None)],
        "gram": reductions.compute_gram_and_sums(columns, counts, axis_name),
        "logs": reductions.sum_logs(counts, axis_name),
        "divergence": reductions.sum_divergence(EL, counts, counts / 2, axis_name),
    }


@pytest.mark.parametrize("q", [2, reductions.MAX_UNROLLED_COLUMNS + 1])
def test_reductions_match_numpy_with_and_without_sharding(q):
    columns = np.random.default_rng(0).normal(size=(q, ROW_COUNT))
    counts = np.arange(1.0, ROW_COUNT + 1)
    expected = {
        "sum": columns.sum(1),
        "min": columns.min(1),
        "max": columns.max(1),
        "any": [True, False],
        "all": [True, False],
        "product": columns @ counts,
        "norms": np.linalg.norm(columns, axis=1),
        "size": [counts.sum(), ROW_COUNT],
        "gram": (columns * counts @ columns.T, columns @ counts),
        "logs": np.log(counts).sum(),
        "divergence": counts @ (counts / 2 - 1 - np.log(counts / 2)),
    }
    reduce_shards = jax.vmap(lambda *args: reduce_rows(*args, "rows"), (1, 0), None, "rows")
    sharded = jax.jit(reduce_shards)(
        columns.reshape(q, SHARD_COUNT, -1), counts.reshape(SHARD_COUNT, -1)
    )
    unsharded = jax.jit(reduce_rows, static_argnums=2)(columns, counts, None)
    for actual in (sharded, unsharded):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-12), actual, expected)

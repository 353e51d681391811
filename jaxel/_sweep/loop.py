"""The compiled loop over replicates, which each local device runs on its shard of the inputs."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
from jax.stages import Compiled
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jaxel._runtime.tracing import TracedFunction
from jaxel._sweep.experiment import derive_replicate_key

DEVICE_AXIS = "device"
MAX_COMPILED_LOOPS = 16


class ReplicateBatch(NamedTuple):
    """The inputs that differ between replicates. Each field has one row for each replicate."""

    stream: ArrayLike
    replicate: ArrayLike
    floats: ArrayLike


def compile_loop(
    mesh: Mesh,
    batch_size: int,
    program: TracedFunction,
    rows: ReplicateBatch,
    row_counts: ArrayLike,
) -> Compiled:
    """Compile `run_loop` for these argument types, or reuse a recently used executable."""
    leaves, structure = jax.tree.flatten((program, rows, row_counts))
    leaf_types = tuple(map(_get_array_type, leaves))
    # Some options, such as jax_threefry_partitionable, change the lowering of an unchanged trace.
    return _compile_cached(mesh, batch_size, structure, leaf_types, repr(jax.config.values))


def _get_array_type(array: ArrayLike) -> jax.ShapeDtypeStruct:
    aval, sharding = jax.typeof(array), getattr(array, "sharding", None)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type)


@functools.lru_cache(maxsize=MAX_COMPILED_LOOPS)
def _compile_cached(
    mesh: Mesh,
    batch_size: int,
    structure: PyTreeDef,
    leaf_types: tuple[jax.ShapeDtypeStruct, ...],
    _jax_options: str,
) -> Compiled:
    # JAX's caches reference the jitted function weakly. With a new closure for each entry,
    # evicting the entry frees its executable.
    def run_replicates(program: TracedFunction, rows: ReplicateBatch, row_counts: Array) -> dict:
        return run_loop(mesh, batch_size, program, rows, row_counts)

    return jax.jit(run_replicates).lower(*structure.unflatten(leaf_types)).compile()


def run_loop(
    mesh: Mesh, batch_size: int, program: TracedFunction, rows: ReplicateBatch, row_counts: Array
) -> dict[str, Array]:
    """Run the first `row_counts[d]` rows of device d, in batches of `batch_size`.

    `rows` has a fixed length and `row_counts` is traced, so the count needs no recompilation.
    """
    sharded = PartitionSpec(DEVICE_AXIS)
    return jax.shard_map(
        functools.partial(_run_shard, batch_size),
        mesh=mesh,
        in_specs=(PartitionSpec(), sharded, sharded),
        out_specs=sharded,
        check_vma=False,  # the check rejects a while loop whose initial carry is constant
    )(program, rows, row_counts)


def _run_shard(
    batch_size: int, program: TracedFunction, rows: ReplicateBatch, row_counts: Array
) -> dict[str, Array]:
    @jax.jit  # so that `eval_shape` and the loop body share one trace
    def run_replicate(row: ReplicateBatch) -> dict[str, Array]:
        key = derive_replicate_key(jnp.asarray(row.stream), jnp.asarray(row.replicate))
        return program(key, row.floats)

    # `vmap` converts `cond` to `select`, so a batch of one does not use it.
    run_batch = jax.vmap(run_replicate) if batch_size > 1 else run_replicate
    batch_shape = (batch_size,) if batch_size > 1 else ()
    batches = jax.tree.map(
        lambda x: x.reshape(len(x) // batch_size, *batch_shape, *x.shape[1:]), rows
    )
    batch_count = len(batches.replicate)

    def store_batch(index: Array, results: dict[str, Array]) -> dict[str, Array]:
        outputs = run_batch(jax.tree.map(lambda x: x[index], batches))
        return {
            name: lax.dynamic_update_index_in_dim(results[name], output, index, 0)
            for name, output in outputs.items()
        }

    types = jax.eval_shape(run_batch, jax.tree.map(lambda x: x[0], batches))
    initial = {name: jnp.zeros((batch_count, *x.shape), x.dtype) for name, x in types.items()}
    results = lax.fori_loop(0, (row_counts[0] + batch_size - 1) // batch_size, store_batch, initial)
    return {
        name: x.reshape(batch_count * batch_size, *x.shape[1 + len(batch_shape) :])
        for name, x in results.items()
    }

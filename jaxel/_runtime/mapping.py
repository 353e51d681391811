"""Apply a JAX function to each member of a batch, from the host or in traced code."""

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._runtime.arrays import AnyArray, is_on_host
from jaxel._runtime.executables import call_compiled
from jaxel._runtime.types import PyTree


def map_members[T](
    function: Callable[..., T],
    operand: object,
    *batches: AnyArray,
    is_active: AnyArray | None = None,
    capacity: int = 16,
    is_shared: bool = False,
) -> T:
    """Stack `function(operand, *member)` over the members. Inactive members get zeros.

    On the host, one executable serves any number of members, `capacity` of them in each call.
    """
    if not is_on_host(batches[0]):
        return _map_traced(function, operand, batches, is_active)

    def run_chunk(indices: np.ndarray) -> T:
        members = (pad_members(batch[indices], capacity) for batch in batches)
        count = np.int32(len(indices))
        return call_compiled(map_prefix, (function,), operand, count, *members, is_shared=is_shared)

    chunks = split_members(len(batches[0]), is_active, capacity)
    return join_chunks(map(run_chunk, chunks), chunks, len(batches[0]))


def map_prefix[T](function: Callable[..., T], operand: object, count: Array, *batches: object) -> T:
    """Apply `function` to the first `count` members. The count is traced, and needs no compile."""
    capacity = len(jax.tree.leaves(batches)[0])

    def apply(index: Array | int) -> T:
        return function(operand, *take_member(batches, index))

    if capacity == 1:
        return jax.tree.map(lambda x: jnp.asarray(x)[None], apply(0))
    apply = jax.jit(apply)  # traced once, for both its shapes and its values
    zeros = jax.tree.map(
        lambda x: jnp.zeros((capacity, *x.shape), x.dtype), jax.eval_shape(apply, count)
    )
    return lax.fori_loop(jnp.int32(0), count, lambda k, all_: put_member(all_, apply(k), k), zeros)


def take_member[T](batch: T, index: Array | int) -> T:
    """One member of each leaf."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False),
        batch,
    )


def put_member[T](batch: T, member: T, index: Array) -> T:
    """Replace one member of each leaf."""

    def put(array: Array, value: Array) -> Array:
        return lax.dynamic_update_index_in_dim(array, value, index, 0, allow_negative_indices=False)

    return jax.tree.map(put, batch, member)


def split_members(
    count: int, is_active: np.ndarray | None, capacity: int, thread_count: int = 1
) -> list[np.ndarray]:
    """The active members' indices, in equal chunks of at most `capacity`, as many per thread."""
    indices = np.arange(count) if is_active is None else np.flatnonzero(is_active)
    chunk_count = thread_count * -(-len(indices) // (capacity * thread_count))
    return np.array_split(indices, min(chunk_count, len(indices))) if chunk_count > 1 else [indices]


def pad_members(batch: np.ndarray, capacity: int) -> np.ndarray:
    """The batch, followed by zeros up to `capacity` members."""
    padded = np.zeros((capacity, *batch.shape[1:]), batch.dtype)
    padded[: len(batch)] = batch
    return padded


def join_chunks(results: Iterator[PyTree], chunks: list[np.ndarray], count: int) -> PyTree:
    """Copy each chunk's results to its members' rows in NumPy arrays of `count` members."""
    if len(chunks) == 1 and len(chunks[0]) == count:
        return jax.tree.map(lambda x: np.array(np.asarray(x)[:count]), next(results))
    outputs: list[np.ndarray] = []
    for result, indices in zip(results, chunks, strict=True):
        leaves, tree = jax.tree.flatten(result)
        outputs = outputs or [np.zeros((count, *x.shape[1:]), x.dtype) for x in leaves]
        for output, leaf in zip(outputs, leaves, strict=True):
            output[indices] = np.asarray(leaf)[: len(indices)]
    return jax.tree.unflatten(tree, outputs)


def _map_traced[T](
    function: Callable[..., T], operand: object, batches: tuple, is_active: Array | None
) -> T:
    if len(batches[0]) == 1:
        return map_prefix(function, operand, jnp.int32(1), *batches)
    apply = jax.jit(lambda member: function(operand, *member))
    if is_active is None:
        return lax.map(apply, batches)

    def apply_if_active(is_active: Array, member: tuple) -> T:
        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(apply, member))
        return lax.cond(is_active, apply, lambda _: zeros, member)

    return lax.map(lambda args: apply_if_active(*args), (is_active, batches))

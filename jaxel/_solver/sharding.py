"""Support `vmap` over a batch that is sharded on an explicit mesh axis."""

from collections.abc import Callable

import jax
from jax import Array
from jax.custom_batching import custom_vmap
from jax.sharding import PartitionSpec


def define_sharded_vmap[T](function: Callable[..., T]) -> Callable[..., T]:
    """Give `function` a `vmap` rule under which each device processes its shard of the batch.

    JAX cannot slice, gather from or loop over an explicitly sharded axis, so such a batch goes
    through `jax.shard_map`. For any other batch the rule is plain `jax.vmap`. Each argument must be
    an array or None, and must not be differentiated.
    """
    wrapped = custom_vmap(function)

    @wrapped.def_vmap
    def apply_to_batch(_size: int, is_batched: list, *args: Array | None) -> tuple[T, T]:
        in_axes = tuple(0 if flag else None for flag in is_batched)
        batched_function = jax.vmap(function, in_axes)
        sharding = jax.typeof(args[in_axes.index(0)]).sharding
        if (mesh_axes := sharding.spec[0]) is not None:
            batch_spec = PartitionSpec(mesh_axes)
            batched_function = jax.shard_map(
                batched_function,
                mesh=sharding.mesh,
                in_specs=tuple(batch_spec if flag else PartitionSpec() for flag in is_batched),
                out_specs=batch_spec,
                axis_names=set(jax.tree.leaves(mesh_axes)),
                check_vma=False,  # the check rejects a loop that mixes sharded and replicated data
            )
        # The sharded axis may belong to an outer `vmap`, so the result needs this rule too.
        outputs = define_sharded_vmap(batched_function)(*args)
        return outputs, jax.tree.map(lambda _: True, outputs)

    return wrapped

"""Compile ahead of time, and keep a bounded number of executables.

`jax.jit` keeps the code for every shape that it has seen, and each executable holds hundreds of
memory mappings, of which Linux allows 65,530. So calls from the host go through this cache.
"""

import collections
import contextlib
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Hashable

import jax
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jax.stages import Compiled
from jax.tree_util import PyTreeDef

from jaxel._runtime import disk_cache
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.precision import require_float64
from jaxel._runtime.types import PyTree

MAX_EXECUTABLES = 96

_executables: collections.OrderedDict[Hashable, tuple[Compiled, PyTreeDef]] = (
    collections.OrderedDict()
)
_lock = threading.RLock()
_statistics = {"compile_seconds": 0.0}


def call_compiled[T](
    function: Callable[..., T], static: tuple, *args: object, is_shared: bool = False
) -> T:
    """Return `function(*static, *args)`, compiled for the shapes of the arrays in `args`.

    With `is_shared`, the function and the structure of its arguments are jaxel's own, and the
    executable is kept on disk too.
    """
    leaves, tree = jax.tree.flatten(args)
    types = tuple((x.shape, x.dtype, _get_placement(x)) for x in leaves)
    key = (function, static, tree, types, jax.config.jax_default_device, jax.config.jax_enable_x64)
    with _lock:
        if (entry := _executables.get(key)) is None:
            require_float64()
            start_time = time.perf_counter()
            entry = _executables[key] = _build_executable(key, leaves, is_shared)
            _statistics["compile_seconds"] += time.perf_counter() - start_time
            if len(_executables) > MAX_EXECUTABLES:
                _executables.popitem(last=False)
        _executables.move_to_end(key)
    executable, output_tree = entry
    return output_tree.unflatten(executable(*leaves))


def get_compile_seconds() -> float:
    """The time that this process has spent on compiling and loading executables."""
    return _statistics["compile_seconds"]


def clear_executables() -> None:
    """Release every executable in memory."""
    with _lock:
        _executables.clear()


def _get_placement(array: AnyArray) -> jax.sharding.Sharding | None:
    """None for a NumPy array and for an uncommitted JAX array, which share an executable."""
    return array.sharding if getattr(array, "committed", False) else None


def _get_array_type(array: AnyArray) -> jax.ShapeDtypeStruct:
    """Without a layout: that of a loaded executable's result compares unequal to every other."""
    is_weak = getattr(array, "weak_type", False)
    placement = _get_placement(array)
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=placement, weak_type=is_weak)


def _build_executable(key: tuple, leaves: list, is_shared: bool) -> tuple[Compiled, PyTreeDef]:
    function, static, tree, *rest = key
    names = [getattr(value, "__qualname__", value) for value in (function, *static)]
    description = repr([names, tree, rest])
    # An object with an address in its repr is a user's, such as a contrast.
    is_shared = is_shared and " at 0x" not in description and disk_cache.is_enabled()
    if is_shared and (entry := _load_executable(description)) is not None:
        return entry
    output_trees = []

    # JAX's own caches hold this closure weakly, so they release the code when this cache does.
    def run_flat(*leaves: jax.Array) -> list[PyTree]:
        outputs, output_tree = jax.tree.flatten(function(*static, *tree.unflatten(leaves)))
        output_trees.append(output_tree)
        return outputs

    if is_shared:
        # XLA serialises a loaded executable without its machine code. A unique name keeps this one
        # from being loaded out of JAX's persistent cache, if the user has enabled that.
        run_flat.__name__ = f"jaxel_{uuid.uuid4().hex}"
    with jax.core.eval_context():
        executable = jax.jit(run_flat).lower(*map(_get_array_type, leaves)).compile()
    if is_shared:
        with contextlib.suppress(ValueError, jax.errors.JaxRuntimeError):  # some back ends cannot
            disk_cache.write_entry(
                description, pickle.dumps((serialize(executable), output_trees[0]))
            )
    return executable, output_trees[0]


def _load_executable(description: str) -> tuple[Compiled, PyTreeDef] | None:
    if (content := disk_cache.read_entry(description)) is None:
        return None
    try:
        (code, in_tree, out_tree), output_tree = pickle.loads(content)
        devices = jax.local_devices()[:1]
        return deserialize_and_load(code, in_tree, out_tree, execution_devices=devices), output_tree
    except Exception:  # whatever the cause, compiling again gives the right code
        return None

"""Trace a user's experiment for one group of grid points, and validate its outputs."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._runtime.digest import compute_digest, is_same_computation
from jaxel._runtime.tracing import (
    TracedFunction,
    get_output_types,
    list_primitives,
    trace_to_pytree,
)
from jaxel._sweep.grid import Group
from jaxel._sweep.provenance import evaluate_with_status

STATUS_SUFFIX = ".solve_status"
FLOAT32_BYTES = 4  # netCDF has no narrower float type
EXTERNAL_PRIMITIVES = frozenset(["buffer_callback", "ffi_call", "io_callback", "pure_callback"])

type OutputTypes = dict[str, jax.ShapeDtypeStruct]


class TracedExperiment(NamedTuple):
    """An experiment as `program(key, floats)`, which returns a flat dict of arrays.

    Each output that depends on a solve has a status, stored under its name plus `STATUS_SUFFIX`.
    """

    program: TracedFunction
    outputs: OutputTypes


def derive_replicate_key(stream: Array, index: Array) -> Array:
    """Return a replicate's key. The explicit `impl` makes it independent of JAX's default."""
    return jax.random.fold_in(jax.random.wrap_key_data(stream, impl="threefry2x32"), index)


def trace_experiment(
    experiment: Callable, group: Group, check_determinism: bool = False
) -> TracedExperiment:
    """Trace at the group's static values. With `check_determinism`, two traces must be equal."""
    names: list[str] = []  # in the experiment's order, which a trace does not preserve

    def run_flat(key: Array, floats: Array) -> dict[str, Array]:
        traced_values = dict(zip(group.traced_names, floats, strict=True))
        values = _flatten_outputs(experiment(key, **group.static_values, **traced_values))
        names[:] = values
        return values

    examples = jax.eval_shape(derive_replicate_key, group.streams[0], np.uint32(0)), group.floats[0]
    try:
        program = trace_to_pytree(run_flat, *examples)
    except Exception as error:
        error.add_note(
            "The experiment was traced as experiment(key, **values), with "
            f"{group.static_values} static and {list(group.traced_names)} traced. Floats in the "
            "grid are traced, so write a size as an integer. Traced values need jax.numpy, and "
            "jaxel.kernels instead of Model.fit and jaxel.sample."
        )
        raise
    if check_determinism and not is_same_computation(program, trace_to_pytree(run_flat, *examples)):
        raise ValueError(
            "The experiment changes from call to call with the same key. Numbers from NumPy or "
            "Python are drawn once, and every replicate would share them. Draw with jax.random."
        )
    program = trace_to_pytree(functools.partial(_run_with_statuses, program), *examples)
    types = get_output_types(program)
    names += [name + STATUS_SUFFIX for name in names if name + STATUS_SUFFIX in types]
    return TracedExperiment(
        program, {k: jax.ShapeDtypeStruct(types[k].shape, types[k].dtype) for k in names}
    )


def _run_with_statuses(program: TracedFunction, key: Array, floats: Array) -> dict[str, Array]:
    results = evaluate_with_status(program, key, floats)
    statuses = {k + STATUS_SUFFIX: x.status for k, x in results.items() if x.status is not None}
    return {name: jnp.asarray(result.value) for name, result in results.items()} | statuses


def is_status_name(name: str) -> bool:
    """Return whether the variable `name` contains the statuses of an output."""
    return name.endswith(STATUS_SUFFIX)


def merge_output_types(traces: list[TracedExperiment]) -> OutputTypes:
    """Return the names, shapes and promoted dtypes of the outputs of all `traces`."""
    shapes = [{k: x.shape for k, x in t.outputs.items() if not is_status_name(k)} for t in traces]
    for other in shapes:
        if other != shapes[0]:
            raise ValueError(
                "The experiment must return the same names and shapes at every grid point, but "
                f"it returns {shapes[0]} at one and {other} at another. Summarise or pad the "
                "outputs that differ, or run a sweep for each."
            )
    return {
        name: jax.ShapeDtypeStruct(shape, np.result_type(*(t.outputs[name].dtype for t in traces)))
        for name, shape in shapes[0].items()
    } | {k: x for traced in traces for k, x in traced.outputs.items() if is_status_name(k)}


def compute_experiment_digest(groups: Sequence[Group], traces: Sequence[TracedExperiment]) -> str:
    """Return a SHA-256 of the traces, their constant arrays and their float arguments."""
    # This option changes the random numbers after tracing.
    digest = hashlib.sha256(bytes([jax.config.jax_threefry_partitionable]))
    for group, traced in zip(groups, traces, strict=True):
        digest.update(compute_digest(traced.program).encode() + group.floats.tobytes())
    return digest.hexdigest()


def calls_external_code(traces: Sequence[TracedExperiment]) -> bool:
    """Return whether the results depend on callbacks, which the digest does not cover."""
    return any(list_primitives(traced.program) & EXTERNAL_PRIMITIVES for traced in traces)


def _flatten_outputs(result: object) -> dict[str, Array]:
    if not isinstance(result, Mapping) and not hasattr(result, "_fields"):
        result = {"value": result}
    flat = {}
    for path, leaf in jax.tree.leaves_with_path(result, is_leaf=_is_vector):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        value = jnp.asarray(leaf) if not isinstance(leaf, str) else None
        if value is None or jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise TypeError(f"The output {name!r} must contain numbers or booleans.")
        if jnp.iscomplexobj(value):
            raise TypeError(f"The output {name!r} is complex. Return its two parts separately.")
        if is_status_name(name):
            raise ValueError(f"The output {name!r} ends in {STATUS_SUFFIX!r}, which is reserved.")
        if name in flat:
            raise ValueError(f"Two outputs are both named {name!r}. Rename one.")
        needs_promotion = (
            jnp.issubdtype(value.dtype, jnp.floating) and value.dtype.itemsize < FLOAT32_BYTES
        )
        flat[name] = value.astype(jnp.float32) if needs_promotion else value
    if not flat:
        raise ValueError('The experiment returns nothing. Return a dict, like {"statistic": x}.')
    return flat


def _is_vector(node: object) -> bool:
    if type(node) is not list and type(node) is not tuple:
        return False
    return all(
        getattr(entry, "ndim", 0) == 0 and jax.tree_util.all_leaves([entry]) for entry in node
    )

"""Choose the batch size, and the number of replicates in each call of the compiled loop."""

import math
from collections.abc import Callable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn

from jaxel._sweep.experiment import OutputTypes

CPU_CACHE_ELEMENTS = 2**16  # a batch whose largest array has this many elements fits in the cache
MAX_CPU_BATCH_SIZE = 1024
MAX_ACCELERATOR_BATCH_SIZE = 2**17
PROBE_BATCH_SIZE = 8
MEMORY_FRACTION = 0.25  # two calls may run concurrently, and the allocator fragments
TARGET_BATCHES_PER_CALL = 32
TARGET_ROWS_PER_CALL = 1024
MAX_BYTES_PER_CALL = 2**24
MIN_BYTES_PER_ROW = 64  # allows for a row's inputs if its outputs are small


def choose_cpu_batch_size(jaxpr: Jaxpr) -> int:
    """Fit a batch in the cache. Return 1 if there is control flow, which `vmap` synchronises."""
    equations = list(_iterate_vectorised_equations(jaxpr))
    if any(eqn.primitive.name in ("while", "cond") for eqn in equations):
        return 1
    sizes = [getattr(var.aval, "size", 1) for eqn in equations for var in eqn.outvars]
    return min(_floor_power_of_two(CPU_CACHE_ELEMENTS / max([1, *sizes])), MAX_CPU_BATCH_SIZE)


def choose_accelerator_batch_size(
    measure_bytes: Callable[[int], int], free_bytes: int, replicate_count: int
) -> int:
    """Return the largest batch size that fits, extrapolated from `PROBE_BATCH_SIZE`."""
    max_bytes = free_bytes * MEMORY_FRACTION
    estimate = max_bytes * PROBE_BATCH_SIZE / max(measure_bytes(PROBE_BATCH_SIZE), 1)
    batch_size = min(
        _floor_power_of_two(estimate),
        _floor_power_of_two(2 * replicate_count - 1),
        MAX_ACCELERATOR_BATCH_SIZE,
    )
    while batch_size > 1 and measure_bytes(batch_size) > max_bytes:
        batch_size //= 2
    return batch_size


def choose_rows_per_call(batch_size: int, outputs: OutputTypes) -> int:
    """Return a multiple of `batch_size` that amortises a call, within `MAX_BYTES_PER_CALL`."""
    batch_bytes = batch_size * max(compute_replicate_bytes(outputs), MIN_BYTES_PER_ROW)
    target_batch_count = max(TARGET_BATCHES_PER_CALL, TARGET_ROWS_PER_CALL // batch_size)
    return batch_size * max(1, min(target_batch_count, MAX_BYTES_PER_CALL // batch_bytes))


def compute_replicate_bytes(outputs: OutputTypes) -> int:
    """Return the size of one replicate's results."""
    return sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs.values())


def _floor_power_of_two(limit: float) -> int:
    return 1 << max(int(limit).bit_length() - 1, 0)


def _iterate_vectorised_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation except those of the solver, which has its own batching rule."""
    for eqn in jaxpr.eqns:
        if eqn.params.get("branches_platforms") is None:
            yield eqn
            for value in eqn.params.values():
                if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                    yield from _iterate_vectorised_equations(inner)

"""Distribute replicates over this host's devices and cores."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from jaxel._runtime.memory import get_free_bytes
from jaxel._runtime.threads import count_cores
from jaxel._runtime.tracing import get_jaxpr
from jaxel._sweep import sizing
from jaxel._sweep.experiment import TracedExperiment
from jaxel._sweep.loop import DEVICE_AXIS, ReplicateBatch, compile_loop

CALLS_PER_THREAD = 8  # in each round, to balance the load when some replicates are slow
ACCELERATOR_THREAD_COUNT = 2  # one prepares the next call while the other's call runs
MEMORY_SAFETY_FACTOR = 2  # free memory required for each thread, relative to one call's usage

type IndexedResults = tuple[int, dict[str, np.ndarray]]  # the first position, and the outputs


class WorkerPool:
    """One experiment, compiled for the local devices.

    Args:
        traced: the experiment.
        build_rows: maps positions in the work list to the inputs of those replicates.
        replicate_count: the total number of replicates that this host will run.
        batch_size: the number of replicates that a device runs at once, or None to choose it.
    """

    def __init__(
        self,
        traced: TracedExperiment,
        build_rows: Callable[[np.ndarray], ReplicateBatch],
        replicate_count: int,
        batch_size: int | None,
    ) -> None:
        devices = jax.local_devices()
        self._mesh = Mesh(devices, (DEVICE_AXIS,))
        self._outputs, self._build_rows = traced.outputs, build_rows
        self._program = jax.device_put(traced.program, NamedSharding(self._mesh, PartitionSpec()))
        free_bytes, is_cpu = min(map(get_free_bytes, devices)), devices[0].platform == "cpu"
        if batch_size is None and is_cpu:
            batch_size = sizing.choose_cpu_batch_size(get_jaxpr(traced.program))
        elif batch_size is None:
            batch_size = sizing.choose_accelerator_batch_size(
                self._measure_bytes, free_bytes, -(-replicate_count // len(devices))
            )
        self._batch_size = batch_size
        self._rows_per_call = sizing.choose_rows_per_call(batch_size, traced.outputs)
        self._compiled_loop = self._compile_loop(batch_size)
        required_bytes = max(self._measure_bytes(batch_size), 1) * (len(devices) if is_cpu else 1)
        if required_bytes > free_bytes:
            raise ValueError(
                f"A batch of {batch_size} needs {required_bytes / 2**30:.3g} GiB, and "
                f"{free_bytes / 2**30:.3g} GiB is free. "
                f"Make {'batch_size' if batch_size > 1 else 'the experiment'} smaller."
            )
        # By default JAX exposes a CPU as one device, so threads use the other cores.
        target_thread_count = count_cores() // len(devices) if is_cpu else ACCELERATOR_THREAD_COUNT
        max_thread_count = free_bytes // (MEMORY_SAFETY_FACTOR * required_bytes)
        self._thread_count = max(1, min(target_thread_count, max_thread_count))
        self.min_round_size = batch_size * len(devices) * self._thread_count

    def run_range(self, start: int, stop: int) -> list[IndexedResults]:
        """Run the positions in `range(start, stop)`, and return the results of each call."""
        batch_count = max(-(-(stop - start) // (self.min_round_size * CALLS_PER_THREAD)), 1)
        chunk_size = self._mesh.size * min(batch_count * self._batch_size, self._rows_per_call)
        offsets = range(start, stop, chunk_size)
        with ThreadPoolExecutor(self._thread_count) as executor:
            results = executor.map(
                lambda offset: self._run_chunk(offset, min(chunk_size, stop - offset)), offsets
            )
            return list(zip(offsets, results, strict=True))

    def _run_chunk(self, start: int, count: int) -> dict[str, np.ndarray]:
        device_count = self._mesh.size
        shard_size = -(-count // device_count)
        shard_starts = np.arange(device_count) * shard_size
        # Padding repeats the last row, so it cannot cause a new failure or an infinite loop.
        offsets = np.add.outer(shard_starts, np.arange(self._rows_per_call)).ravel()
        rows = self._build_rows(start + np.minimum(offsets, count - 1))
        row_counts = np.clip(count - shard_starts, 0, shard_size)
        results = {}
        for name, value in self._compiled_loop(self._program, rows, row_counts).items():
            shards = np.asarray(value).reshape(device_count, self._rows_per_call, *value.shape[1:])
            results[name] = np.concatenate([x[:n] for x, n in zip(shards, row_counts, strict=True)])
        return results

    def _compile_loop(self, batch_size: int) -> Compiled:
        rows_per_call = sizing.choose_rows_per_call(batch_size, self._outputs)
        rows = self._build_rows(np.zeros(self._mesh.size * rows_per_call, int))
        row_counts = np.zeros(self._mesh.size, int)
        return compile_loop(self._mesh, batch_size, self._program, rows, row_counts)

    def _measure_bytes(self, batch_size: int) -> int:
        analysis = self._compile_loop(batch_size).memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0

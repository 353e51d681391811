"""Run the replicates of one group of grid points in rounds, divided between the hosts."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxel._sweep import hosts
from jaxel._sweep.experiment import TracedExperiment
from jaxel._sweep.grid import Group
from jaxel._sweep.loop import ReplicateBatch
from jaxel._sweep.results import ResultBuffer
from jaxel._sweep.workers import IndexedResults, WorkerPool

ROUND_SECONDS = 1.0  # between progress updates and exchanges between hosts
MAX_GROWTH_FACTOR = 32  # between rounds, because a short round gives a noisy throughput estimate

# Maps positions in the work list to point indices within the group, and to replicate indices.
type Locator = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
type Chunk = tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]  # points, indices and results


def run_missing_replicates(
    buffer: ResultBuffer,
    replicates: int,
    group: Group,
    traced: TracedExperiment,
    batch_size: int | None,
) -> Iterator[int]:
    """Run a group's missing replicates, and yield the number that each round adds to `buffer`."""
    completed = buffer.completed[group.points]
    missing = np.maximum(replicates - completed, 0)
    # Positions number the missing replicates, one point after another.
    offsets, finished_count = np.cumsum(missing) - missing, 0

    def locate_replicates(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        point_index = np.searchsorted(offsets, positions, side="right") - 1
        return point_index, positions + (completed - offsets)[point_index]

    for chunks in run_rounds(group, traced, locate_replicates, int(missing.sum()), batch_size):
        for points, indices, results in chunks:
            for name, values in results.items():
                buffer.values[name][points, indices] = values
        count = sum(len(points) for points, _, _ in chunks)
        finished_count += count
        buffer.completed[group.points] = completed + np.clip(finished_count - offsets, 0, missing)
        yield count


def run_rounds(
    group: Group,
    traced: TracedExperiment,
    locate_replicates: Locator,
    count: int,
    batch_size: int | None,
) -> Iterator[list[Chunk]]:
    """Run positions 0 to `count` in order, and yield each round's results on every host."""
    if not count:
        return

    def build_rows(positions: np.ndarray) -> ReplicateBatch:
        point_index, replicate_index = locate_replicates(positions)
        return ReplicateBatch(
            group.streams.take(point_index, 0),
            replicate_index.astype(np.uint32),
            group.floats.take(point_index, 0),
        )

    def run_local_range(start: int, stop: int) -> tuple[list[IndexedResults], float]:
        start_time = time.perf_counter()
        boundaries = start + (stop - start) * np.arange(process_count + 1) // process_count
        results = pool.run_range(*map(int, boundaries[jax.process_index() :][:2]))
        return results, time.perf_counter() - start_time

    def build_chunk(start: int, results: dict[str, np.ndarray]) -> Chunk:
        result_count = len(next(iter(results.values())))
        point_index, replicate_index = locate_replicates(start + np.arange(result_count))
        return group.points[point_index], replicate_index, results

    process_count = jax.process_count()
    pool = WorkerPool(traced, build_rows, -(-count // process_count), batch_size)
    min_size = process_count * max(hosts.gather_from_processes(lambda: pool.min_round_size))
    start, round_size = 0, min_size
    while start < count:
        stop = min(start + round_size, count)
        outcomes = hosts.gather_from_processes(functools.partial(run_local_range, start, stop))
        yield [build_chunk(*result) for results, _ in outcomes for result in results]
        growth = min(ROUND_SECONDS / max(seconds for _, seconds in outcomes), MAX_GROWTH_FACTOR)
        start, round_size = stop, min_size * max(int(round_size * growth / min_size), 1)

"""Exchange values between the processes of a `jax.distributed` cluster."""

import pickle
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather

MIN_BLOCK_BYTES = 2**10
MAX_BLOCK_BYTES = 2**22


def gather_from_processes[T](task: Callable[[], T]) -> list[T]:
    """Run `task` in every process, and return the list of all results in each.

    An exception in one process is raised in all, so that none deadlocks.
    """
    if jax.process_count() == 1:
        return [task()]
    try:
        local_message = pickle.dumps((task(), None))
    except Exception as error:
        _gather_bytes(pickle.dumps((None, f"{type(error).__name__}: {error}")))
        raise
    outcomes = [pickle.loads(message) for message in _gather_bytes(local_message)]
    for process_index, (_, error_message) in enumerate(outcomes):
        if error_message is not None:
            raise RuntimeError(f"Process {process_index} of the sweep failed. {error_message}")
    return [result for result, _ in outcomes]


def broadcast_from_first_process[T](task: Callable[[], T]) -> T:
    """Run `task` only in process 0, and return its result in every process."""
    return cast(T, gather_from_processes(task if jax.process_index() == 0 else lambda: None)[0])


def _gather_bytes(message: bytes) -> list[bytes]:
    lengths = process_allgather(np.array([len(message)]), tiled=True)
    # Each block size needs a compilation, so sizes are powers of two.
    max_length = int(max(lengths.max(), MIN_BLOCK_BYTES))
    block_size = min(1 << (max_length - 1).bit_length(), MAX_BLOCK_BYTES)
    received: list[list[bytes]] = [[] for _ in lengths]
    for offset in range(0, lengths.max(), block_size):
        padded = np.frombuffer(message[offset : offset + block_size].ljust(block_size), np.uint8)
        for process_index, row in enumerate(process_allgather(padded[None], tiled=True)):
            remaining_length = max(lengths[process_index] - offset, 0)
            received[process_index].append(row[:remaining_length].tobytes())
    return [b"".join(blocks) for blocks in received]

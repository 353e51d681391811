"""One pool of threads for compiled calls, which release the interpreter's lock while they run."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax


def count_cores() -> int:
    """A scheduler may allow this process fewer cores than the host has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_threads[T, R](
    function: Callable[[T], R], items: Sequence[T], thread_count: int
) -> list[R]:
    """`map`, in `thread_count` threads, of which the caller's is one."""
    results: dict[int, R] = {}
    pending = list(enumerate(items))

    def run_pending() -> None:
        while (entry := _pop_entry(pending)) is not None:
            results[entry[0]] = function(entry[1])

    pool = _get_pool(os.getpid())
    futures = [pool.submit(run_pending) for _ in range(min(thread_count, len(items)) - 1)]
    try:
        run_pending()
    finally:
        pending.clear()  # after an error or Ctrl-C, the other threads stop too
    for future in futures:
        if not future.cancel():
            future.result()
    return [results[index] for index in range(len(items))]


def _pop_entry[T](entries: list[T]) -> T | None:
    try:
        return entries.pop()
    except IndexError:
        return None


@functools.cache
def _get_pool(_process_id: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(max(count_cores(), jax.local_device_count()), "jaxel")

"""Run chains on threads, in calls short enough for a progress bar and for Ctrl-C."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import numpy as np
from tqdm import tqdm

from jaxel._density.log_density import LogDensity
from jaxel._runtime.executables import call_compiled
from jaxel._runtime.threads import count_cores, map_in_threads
from jaxel._runtime.types import PyTree

CALL_SECONDS = 0.25
FIRST_CALL_DRAWS = 32


class Sampler(NamedTuple):
    """Chains that are warmed up.

    Attributes:
        method: its name.
        run: from a state, a number of draws and the name of the stage, to the next state and the
            info of each draw. Both have a leading axis of chains.
        state: after warm-up.
        warmup: the number of draws that warm-up took in each chain.
        build_statistics: from the infos, with axes (chain, kept draw, step), to the method's own
            entries of `sample_stats`.
    """

    method: str
    run: Callable[[PyTree, int, str], tuple[PyTree, PyTree]]
    state: PyTree
    warmup: int
    build_statistics: Callable[[PyTree], dict[str, np.ndarray]]


class CompiledSteps(NamedTuple):
    """One chain's `function(buffer_length, *options, density, state, parameters, step_count)`."""

    function: Callable
    buffer_length: int
    options: tuple
    draws_per_step: int = 1


class ChainRunner:
    """A thread for each core or device, a progress bar, and the density on each device."""

    def __init__(self, density: LogDensity, chain_count: int, progress: bool) -> None:
        devices = jax.local_devices()[:chain_count]
        self.density, self.chain_count = density, chain_count
        self._thread_count = max(len(devices), count_cores())
        self._densities = (
            [density] if len(devices) == 1 else [jax.device_put(density, x) for x in devices]
        )
        self._bar = tqdm(total=0, desc="compiling", unit=" draws", disable=not progress)
        self._steps_per_call: dict[CompiledSteps, int] = {}
        self._lock = threading.Lock()
        self._is_stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        self._bar.close()

    def begin_stage(self, stage: str, draw_count: int) -> None:
        """Add this many draws in each chain to the progress bar's total."""
        self._bar.total += draw_count * self.chain_count
        self._bar.set_description(stage)

    def report_progress(self, draw_count: int) -> None:
        """Advance the progress bar."""
        with self._lock:
            self._bar.update(draw_count)

    def run_compiled(
        self, steps: CompiledSteps, parameters: object, state: PyTree, total_steps: int, stage: str
    ) -> tuple[PyTree, PyTree]:
        """Advance every chain by `total_steps`, with the model compiled into the sampler."""
        self.begin_stage(stage, total_steps * steps.draws_per_step)
        static = (steps.buffer_length, *steps.options)

        def call(chain: int, state: PyTree, step_count: int) -> tuple[PyTree, PyTree]:
            density = self._densities[chain % len(self._densities)]
            # Back on the host, the state has the same types at every call, and so one compile.
            return jax.device_get(
                call_compiled(
                    steps.function, static, density, state, parameters, np.int64(step_count)
                )
            )

        def run_chain(chain: int) -> tuple[PyTree, PyTree]:
            chain_state, infos, remaining = _take(state, chain), [], total_steps
            while remaining and not self._is_stopped:
                step_count = min(remaining, self._steps_per_call[steps], steps.buffer_length)
                start_time = time.perf_counter()
                chain_state, info = call(chain, chain_state, step_count)
                seconds_per_step = (time.perf_counter() - start_time) / step_count
                self._steps_per_call[steps] = max(int(CALL_SECONDS / seconds_per_step), 1)
                infos.append(_take(info, slice(step_count)))
                remaining -= step_count
                self.report_progress(step_count * steps.draws_per_step)
            return chain_state, concatenate_infos(infos)

        if steps not in self._steps_per_call:  # compile first, so that no timed call includes it
            for chain in range(len(self._densities)):
                call(chain, _take(state, chain), 0)
            self._steps_per_call[steps] = max(FIRST_CALL_DRAWS // steps.draws_per_step, 1)
        results = map_in_threads(run_chain, range(self.chain_count), self._thread_count)
        return jax.tree.map(lambda *x: np.stack(x), *results)


def concatenate_infos[Info](infos: list[Info], axis: int = 0) -> Info:
    """Join each field along an axis."""
    return jax.tree.map(lambda *fields: np.concatenate(fields, axis), *infos)


def _take[T](pytree: T, index: int | slice) -> T:
    return jax.tree.map(lambda array: array[index], pytree)

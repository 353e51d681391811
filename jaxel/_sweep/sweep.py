"""`sweep`: validate the arguments, run the missing replicates in rounds, and label the results."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING

import jax
import numpy as np
from tqdm import tqdm

from jaxel._inputs.validation import validate_integer
from jaxel._runtime.precision import require_float64
from jaxel._sweep import hosts
from jaxel._sweep.checkpoint import Checkpoint
from jaxel._sweep.execution import run_missing_replicates
from jaxel._sweep.experiment import (
    TracedExperiment,
    calls_external_code,
    compute_experiment_digest,
    merge_output_types,
    trace_experiment,
)
from jaxel._sweep.grid import Grid, Group
from jaxel._sweep.rates import classify_replicates
from jaxel._sweep.results import ResultBuffer
from jaxel._sweep.verification import find_mismatch

if TYPE_CHECKING:
    import xarray as xr

MAX_REPLICATES = 2**32  # an index is folded into a key as 32 bits
MAX_SEED = 2**128
MAX_BATCH_SIZE = 2**24


def sweep(
    experiment: Callable[..., object],
    grid: Mapping[str, Iterable[object]] | None = None,
    replicates: int = 1000,
    seed: int = 0,
    checkpoint: str | os.PathLike | None = None,
    progress: bool = True,
    *,
    batch_size: int | None = None,
) -> "xr.Dataset":
    """Run `experiment(key, **point)` many times at each point of a grid, on every device.

    Args:
        experiment: a function that JAX can trace. It returns a dict of scalars or arrays.
        grid: for each argument, a list of values or a dict of values by label. Floats are traced,
            and share one compilation. Anything else is static, and may set a shape.
        replicates: the number of replicates at each point.
        seed: with the point's labels and the replicate's index, this fully determines a key.
        checkpoint: a netCDF file in which to store progress. The same call resumes from it, and one
            with more replicates extends it.
        progress: whether to show a progress bar.
        batch_size: the number of replicates that a device runs at once; by default, automatic.

    Returns:
        Each output by the grid's axes and `replicate`, the `.solve_status` of each output that
        depends on a solve, and `n_infeasible` and `n_failed` by the grid's axes. Pass it to `rate`
        for a proportion with its Monte Carlo error.

    >>> import jaxel
    >>> def experiment(key, n, shift):
    ...     return {"statistic": -2 * jaxel.log_ratio(jax.random.normal(key, (n,)) + shift)}
    >>> results = jaxel.sweep(experiment, {"n": [50], "shift": [0.0, 9.0]}, 100, progress=False)
    >>> results["statistic"].dims, results["n_infeasible"].values.tolist()
    (('n', 'shift', 'replicate'), [[0, 100]])
    """
    require_float64()
    replicates = validate_integer("replicates", replicates, 1, MAX_REPLICATES)
    seed = validate_integer("seed", seed, 0, MAX_SEED)
    if batch_size is not None:
        batch_size = validate_integer("batch_size", batch_size, 1, MAX_BATCH_SIZE)
    axes = Grid(grid)
    groups = axes.build_groups(seed)
    traces = [
        trace_experiment(experiment, group, check_determinism=group is groups[0])
        for group in groups
    ]
    buffer = ResultBuffer.allocate(axes, replicates, merge_output_types(traces))

    with contextlib.ExitStack() as cleanup:
        file = None
        if checkpoint is not None or jax.process_count() > 1:
            digest = compute_experiment_digest(groups, traces)
            _require_equal_arguments(seed, axes.labels, replicates, digest, checkpoint is None)
        if checkpoint is not None:
            file = Checkpoint(checkpoint, seed, axes, digest)
            cleanup.callback(file.close)
            buffer = _resume_checkpoint(file, buffer, groups, traces, batch_size)
            cleanup.callback(file.save, buffer, force=True)  # also after an error or Ctrl-C
        progress_bar = tqdm(
            total=axes.size * replicates,
            initial=int(np.minimum(buffer.completed, replicates).sum()),
            unit=" replicates",
            unit_scale=True,
            disable=not progress or jax.process_index() > 0,
        )
        cleanup.enter_context(progress_bar)
        for group, traced in zip(groups, traces, strict=True):
            for count in run_missing_replicates(buffer, replicates, group, traced, batch_size):
                progress_bar.update(count)
                if file is not None:
                    file.save(buffer)

    results = buffer.to_dataset(axes).drop_vars("n_completed").isel(replicate=slice(replicates))
    flags = classify_replicates(results, (*axes.axes, "replicate"))
    infeasible, failed = (flag.sum("replicate") for flag in flags)
    return results.assign(n_infeasible=infeasible, n_failed=failed).assign_attrs(seed=str(seed))


def _resume_checkpoint(
    file: Checkpoint,
    empty: ResultBuffer,
    groups: list[Group],
    traces: list[TracedExperiment],
    batch_size: int | None,
) -> ResultBuffer:
    """Load the stored replicates, and verify that they belong to this experiment."""
    if (stored := hosts.broadcast_from_first_process(functools.partial(file.open, empty))) is None:
        return empty
    buffer = empty.merge_stored(stored.buffer)
    if not stored.is_current or calls_external_code(traces):
        for group, traced in zip(groups, traces, strict=True):
            if mismatch := find_mismatch(buffer, group, traced, batch_size):
                raise file.build_error(f"is of another experiment, or is damaged: {mismatch}")
    return buffer


def _require_equal_arguments(*arguments: object) -> None:
    if any(other != arguments for other in hosts.gather_from_processes(lambda: arguments)):
        raise ValueError(
            "The processes differ in their seed, grid, replicates, experiment or use of a "
            "checkpoint. Make the same call in each: the sweep distributes the work itself."
        )

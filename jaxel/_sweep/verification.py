"""Decide by recomputation whether stored replicates belong to an experiment.

This is used where the experiment's digest is inconclusive: after a library upgrade, which changes
the trace, and for an experiment with host callbacks.
"""

import numpy as np

from jaxel._solver.dual import Status, is_failure
from jaxel._sweep.execution import run_rounds
from jaxel._sweep.experiment import STATUS_SUFFIX, TracedExperiment, is_status_name
from jaxel._sweep.grid import Group
from jaxel._sweep.results import ResultBuffer

MAX_DISCRETE_FRACTION = 0.5  # of distinct values; an output with fewer is treated as discrete
SAMPLE_SIZE = 16  # evenly spaced replicates at each point
# Relative to a value plus its output's median magnitude. Fits and weights have about seven digits.
TOLERANCES = {"float64": 1e-6, "float32": 1e-4}


def find_mismatch(
    buffer: ResultBuffer, group: Group, traced: TracedExperiment, batch_size: int | None
) -> str | None:
    """Recompute some of a group's stored replicates, and describe the first that differs.

    The statuses in `buffer`, and the entries whose solve had no result, are overwritten.
    """
    selections = [_select_replicates(buffer, point) for point in group.points]
    point_indices = np.repeat(np.arange(len(selections)), list(map(len, selections)))
    selected = np.concatenate(selections)
    scales = {name: np.zeros((len(x), *x.shape[2:])) for name, x in buffer.values.items()}
    for point, indices in zip(group.points, selections, strict=True):
        for name, values in buffer.values.items():
            scales[name][point] = _get_median_magnitude(values[point, indices])

    def locate_replicates(positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return point_indices[positions], selected[positions]

    for chunks in run_rounds(group, traced, locate_replicates, len(selected), batch_size):
        for points, indices, results in chunks:
            for name in (name for name in results if not is_status_name(name)):
                stored, actual = buffer.values[name][points, indices], results[name]
                is_replaced = _is_replaceable(buffer, name, points, indices, results)
                is_valid = is_replaced | _is_close(stored, actual, scales[name][points])
                if not is_valid.all():
                    entry = tuple(np.argwhere(~is_valid)[0])
                    return (
                        f"replicate {indices[entry[0]]} of {name!r} is stored as "
                        f"{stored[entry]:.9g}, and is now {actual[entry]:.9g}"
                    )
                buffer.values[name][points, indices] = np.where(is_replaced, actual, stored)
            for name in filter(is_status_name, results):
                buffer.values[name][points, indices] = results[name]
    return None


def _select_replicates(buffer: ResultBuffer, point: int) -> np.ndarray:
    """Select a sample, each output's extremes, and every replicate that may have no solution.

    A sample is unlikely to detect a change in a discrete output, so then all are selected.
    """
    count = buffer.completed[point]
    if count <= SAMPLE_SIZE:
        return np.arange(count)
    outputs = {name: x[point, :count].reshape(count, -1) for name, x in buffer.values.items()}
    outputs = {name: x for name, x in outputs.items() if x.size}
    is_irregular, is_selected = np.zeros((2, count), bool)
    for name, values in outputs.items():
        if is_status_name(name):
            is_irregular |= (values != Status.CONVERGED).any(1)
        elif values.dtype.kind == "f":
            is_irregular |= ~np.isfinite(values).all(1)
            is_selected |= (values == 0).all(1)  # as the weights of a failed solve are
    regular = np.flatnonzero(~is_irregular)
    for name, values in outputs.items():
        if is_status_name(name) or not len(regular):
            continue
        totals = values[regular].sum(1, dtype=float)
        hides_status = values.dtype.kind != "f" and name + STATUS_SUFFIX in outputs
        is_discrete = 1 < len(np.unique(totals)) < len(regular) * MAX_DISCRETE_FRACTION
        if values.dtype == bool or hides_status or is_discrete:
            return np.arange(count)
        is_selected[regular[[totals.argmin(), totals.argmax()]]] = True
    is_selected[np.linspace(0, count - 1, SAMPLE_SIZE).astype(int)] = True
    return np.flatnonzero(is_selected | is_irregular)


def _is_replaceable(
    buffer: ResultBuffer,
    name: str,
    points: np.ndarray,
    indices: np.ndarray,
    results: dict[str, np.ndarray],
) -> np.ndarray:
    """Return whether each stored entry came from a solve with no result, and is not compared."""
    stored, status_name = buffer.values[name][points, indices], name + STATUS_SUFFIX
    if status_name not in results:
        return np.zeros(stored.shape, bool)
    has_failed = is_failure(buffer.values[status_name][points, indices])
    if stored.dtype.kind == "f":
        return has_failed | np.isnan(stored)
    # Version 1 files contain no statuses, and their comparisons read NaN for an empty feasible set.
    return has_failed | (results[status_name] != Status.CONVERGED)


def _is_close(stored: np.ndarray, actual: np.ndarray, scale: np.ndarray) -> np.ndarray:
    if stored.dtype.kind != "f":
        return stored == actual
    tolerance = TOLERANCES[stored.dtype.name]
    return np.isclose(actual, stored, tolerance, tolerance * scale, equal_nan=True)


def _get_median_magnitude(values: np.ndarray) -> np.ndarray | float:
    if not len(values):
        return 0.0
    return np.median(np.abs(np.nan_to_num(values.astype(float), posinf=0, neginf=0)), axis=0)

"""Count a sweep's infeasible and failed replicates, and estimate rates with their errors."""

import statistics
from collections.abc import Collection, Hashable
from typing import TYPE_CHECKING

import numpy as np

from jaxel._inputs.validation import validate_probability
from jaxel._solver.dual import Status, is_failure
from jaxel._sweep.results import SOURCE_PREFIX, STATUS_OF

if TYPE_CHECKING:
    import xarray as xr


def rate(results: "xr.Dataset", event: "str | xr.DataArray", level: float = 0.95) -> "xr.Dataset":
    """Estimate an event's probability at each grid point of a sweep, with its Monte Carlo error.

    Only the outputs that `event` was computed from matter. Where one of them is infeasible, the
    replicate is an outcome, and counts like any other. Where one has failed there is no outcome:
    the replicate is left out of `rate`, and `lower` and `upper` widen to allow for either.

    Args:
        results: what `sweep` returned, or a selection from it.
        event: the name of a boolean output, or booleans such as `results["statistic"] < 3.84`.
        level: of the Wilson interval from `lower` to `upper`.

    Returns:
        `rate`, `standard_error`, `lower`, `upper`, `n_infeasible` and `n_failed`.
    """
    import xarray as xr

    if not isinstance(results, xr.Dataset) or "replicate" not in results.dims:
        raise TypeError("results must be a sweep's whole dataset, which records the failed solves.")
    level = validate_probability("level", level, 0.95)
    occurred = results[event] if isinstance(event, str) else event
    if not isinstance(occurred, xr.DataArray) or occurred.dtype != bool:
        raise TypeError('event must be a DataArray of booleans, like results["statistic"] < 3.84.')
    if "replicate" not in occurred.dims:
        raise ValueError("event must have a value for each replicate. Do not average it first.")
    # An event may be restricted to a subset of the grid's points.
    selection = {k: v for k, v in occurred.coords.items() if k in results.dims and v.ndim == 0}
    results, occurred = xr.align(results.sel(selection), occurred)

    sources = _list_sources(occurred) or ({event} if isinstance(event, str) else set())
    flags = classify_replicates(results, occurred.dims, sources or None)
    infeasible, failed = (flag.broadcast_like(occurred) for flag in flags)
    trial_count, failure_count = results.sizes["replicate"], failed.sum("replicate")
    success_count = (occurred & ~failed).sum("replicate")
    # A failure in an output that the event may not depend on only widens the interval.
    is_counted = ~failed if sources else xr.ones_like(failed)
    known_count = is_counted.sum("replicate")
    known_count = known_count.where(known_count > 0)
    proportion = (occurred & is_counted).sum("replicate") / known_count
    z = statistics.NormalDist().inv_cdf((1 + level) / 2)
    return (
        xr.Dataset(
            {
                "rate": proportion,
                "standard_error": np.sqrt(proportion * (1 - proportion) / known_count),
                "lower": _compute_wilson_bound(success_count, trial_count, -z),
                "upper": _compute_wilson_bound(success_count + failure_count, trial_count, z),
                "n_infeasible": infeasible.sum("replicate"),
                "n_failed": failure_count,
            },
        )
        .drop_attrs()
        .assign_attrs(level=level)
    )


def classify_replicates(
    results: "xr.Dataset", dims: Collection[Hashable], sources: Collection[str] | None = None
) -> "tuple[xr.DataArray, xr.DataArray]":
    """Return disjoint masks of the infeasible and the failed replicates, in `sources` or all.

    Dimensions that are not in `dims` are reduced: a replicate fails if any of its entries does.
    """
    import xarray as xr

    variables = {name: x for name, x in results.data_vars.items() if "replicate" in x.dims}
    statuses = {x.attrs[STATUS_OF]: x for x in variables.values() if STATUS_OF in x.attrs}
    # An output may have been renamed. Its attribute has its original name.
    outputs: dict[Hashable, xr.DataArray] = {}
    for name, variable in variables.items():
        if STATUS_OF not in variable.attrs:
            outputs[name] = variable
            if len(origins := _list_sources(variable)) == 1 and not origins <= variables.keys():
                outputs.setdefault(origins.pop(), outputs.pop(name))

    def reduce_flags(flags: xr.DataArray) -> xr.DataArray:
        return flags.any([dim for dim in flags.dims if dim not in dims]).reset_coords(drop=True)

    infeasible = failed = xr.zeros_like(results["replicate"], bool)
    for name, output in outputs.items():
        if sources is not None and name not in sources:
            continue
        if (status := statuses.get(name)) is None:
            is_infeasible, has_failed = abs(output) == np.inf, output.isnull()
        else:
            is_infeasible = status == Status.INFEASIBLE
            # Where there is no solution, NaN is the correct value for an estimate.
            has_failed = is_failure(status) | (output.isnull() & ~is_infeasible)
        infeasible = reduce_flags(is_infeasible) | infeasible
        failed = reduce_flags(has_failed) | failed
    return (infeasible & ~failed).drop_attrs(), failed.drop_attrs()


def _list_sources(array: "xr.DataArray") -> set[str]:
    """Return the names of the outputs that an array was computed from."""
    return {key.removeprefix(SOURCE_PREFIX) for key in array.attrs if key.startswith(SOURCE_PREFIX)}


def _compute_wilson_bound(
    success_count: "xr.DataArray", trial_count: int, z: float
) -> "xr.DataArray":
    """Return the score bound of Wilson (1927): upper if `z` is positive, lower if negative."""
    half_width = z * (success_count * (1 - success_count / trial_count) + z**2 / 4) ** 0.5
    return ((success_count + z**2 / 2 + half_width) / (trial_count + z**2)).clip(0, 1)

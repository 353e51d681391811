"""Posterior concentration (Ghosh and Chaudhuri's Theorem 5.1), measured on growing samples."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jax.typing import ArrayLike

from jaxel._bayes.datatree import get_variable_names
from jaxel._bayes.sample import SamplingOptions, sample_traced_model
from jaxel._density.labels import list_labels
from jaxel._inputs.arrays import (
    convert_to_real,
    count_rows,
    prepare_data,
    require_aligned,
    take_first_rows,
)
from jaxel._inputs.numpyro_model import TracedModel
from jaxel._inputs.validation import validate_integer, validate_probability
from jaxel._runtime.types import UserData
from jaxel._theory.outside_mass import compute_log_outside_mass

if TYPE_CHECKING:
    import xarray as xr


def concentration(
    model: Callable,
    data: UserData,
    *,
    sizes: Sequence[int],
    truth: Mapping[str, ArrayLike] | None = None,
    radius: float | None = None,
    level: float = 0.95,
    draws: int = 2000,
    init: Mapping[str, ArrayLike] | None = None,
    **options: Any,
) -> "xr.Dataset":
    """Sample the posterior of `model` on the first n rows of `data`, for each n in `sizes`.

    Args:
        model: a NumPyro model that takes the data as its argument, or a tuple's parts as several.
        data: an array, a data frame, or a dict or tuple of them with equally many rows.
        sizes: two or more sample sizes.
        truth: the true value of each parameter to report. By default, all are reported.
        radius: of a ball around the truth. The model must then have one or two scalar parameters.
        level: the probability in each equal-tailed credible interval.
        draws: for each chain.
        init: as for `sample`.
        **options: the other options of `sample`.

    Returns:
        `mean`, `lower`, `upper` and `width` by `n` and `parameter`; `truth`; each parameter's
        `rate`, the slope of log width on log n; and, given a radius, `log_outside_mass` by `n`.
    """
    require_aligned({"data": data})
    data = prepare_data(data, "data")
    sampling_options = SamplingOptions(draws, **options).validate()
    row_count = count_rows(data)
    sizes = sorted({validate_integer("Each of sizes", size, 1, row_count) for size in sizes})
    if len(sizes) < 2:
        raise ValueError(f"sizes must hold two or more different numbers, not {sizes}.")
    level = validate_probability("level", level, 0.95)
    if radius is not None and (truth is None or not 0 < radius < np.inf):
        raise ValueError("radius must be a positive number, and needs a truth for its centre.")
    is_unpacked = isinstance(data, tuple) and len(inspect.signature(model).parameters) >= len(data)
    summaries, log_masses = [], []
    for size in sizes:
        rows = take_first_rows(data, size)
        traced = TracedModel(model, rows if is_unpacked else (rows,), {})
        names = list(truth or traced.layout.shapes)
        true_values = None if truth is None else _validate_truth(traced, truth, radius)
        posterior = sample_traced_model(
            traced, traced.find_position(init), sampling_options
        ).posterior
        variable_names = get_variable_names(traced.dims)
        arrays = [posterior[variable_names[name]].values for name in names]
        flat = np.hstack([array.reshape(-1, array[0, 0].size) for array in arrays])
        summaries.append([flat.mean(0), *np.quantile(flat, [(1 - level) / 2, (1 + level) / 2], 0)])
        if radius is not None and true_values is not None:
            log_masses.append(
                compute_log_outside_mass(
                    traced.trace_constrained(names)[0], flat, true_values, radius
                )
            )

    labels = list_labels({name: traced.value_types[name].shape for name in names})
    result = _build_dataset(np.array(summaries), sizes, labels).assign_attrs(level=level)
    if true_values is not None:
        result["truth"] = ("parameter", true_values)
    if radius is not None:
        result["log_outside_mass"], result.attrs["radius"] = ("n", log_masses), radius
    return result


def _build_dataset(summaries: np.ndarray, sizes: list[int], labels: list[str]) -> "xr.Dataset":
    import xarray as xr

    mean, lower, upper = np.moveaxis(summaries, 1, 0)
    columns = {"mean": mean, "lower": lower, "upper": upper, "width": upper - lower}
    rate = np.polyfit(np.log(sizes), np.log(upper - lower), 1)[0]
    variables = {name: (("n", "parameter"), values) for name, values in columns.items()}
    return xr.Dataset({**variables, "rate": ("parameter", rate)}, {"n": sizes, "parameter": labels})


def _validate_truth(
    model: TracedModel, truth: Mapping[str, ArrayLike], radius: float | None
) -> np.ndarray:
    types = model.value_types
    values = {
        name: np.asarray(convert_to_real(x, f"truth[{name!r}]"), float) for name, x in truth.items()
    }
    for name, value in values.items():
        if name not in types:
            raise ValueError(f"truth names {name!r}, but the model has {list(types)}.")
        if value.shape != types[name].shape or not np.isfinite(value).all():
            raise ValueError(f"truth[{name!r}] must be finite, with shape {types[name].shape}.")
    shapes = {name: value.shape for name, value in values.items()}
    if radius is not None and (model.layout.size > 2 or shapes != model.layout.shapes):
        raise ValueError(
            "The mass outside a ball comes from quadrature, which needs a model with one or two "
            f"scalar parameters and a truth for each. This one has {model.layout.labels}. "
            "Leave out radius to get the intervals alone."
        )
    return np.concatenate([value.ravel() for value in values.values()])

"""The mean of one variable or of several."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.frames import Table, is_frame
from jaxel._model import Model
from jaxel.models._formula_model import FormulaModel
from jaxel.models._rank import check_nonzero_residuals
from jaxel.models._rows import PER_ROW_OPTIONS, RowSelection


def mean(x: Any, **options: Any) -> Model:
    """The mean of a vector, or of each column of a matrix or frame. The parameter is "mean".

    `options` are those of `Model`. In a frame, `counts`, `sampling_weights` and `clusters` may name
    columns, which are then excluded from the mean.
    See Owen (1990), Annals of Statistics 18, 90-120.

    >>> mean([1.0, None, 4.0]).init["mean"].item()
    2.5
    """
    if is_frame(x) or isinstance(x, Mapping):
        table, is_vector = Table(x), False
        columns = _read_table_columns(table, options)
    else:
        columns = _split_array_columns(x)
        is_vector = "x" in columns
        # Per-row options are checked against the index of a Series.
        table = Table(x.to_frame() if options and hasattr(x, "to_frame") else {})
    if not columns:
        raise ValueError("x has no columns to average.")

    rows = RowSelection(table, columns, options)
    values = np.array([column[rows.mask] for column in columns.values()], float).T
    rows.check_finite(values, list(columns))
    for name, column in zip(columns, values.T, strict=True):
        check_nonzero_residuals(column, column[0], name)
    values = values[:, 0] if is_vector else values
    init = {"mean": rows.weights @ values / rows.weights.sum()}
    # Several columns may be redundant at float32 precision, which the audit of a Model detects.
    model_type = FormulaModel if is_vector else Model
    return rows.build_model(_compute_moments, {"x": values}, init, model_type)


def _read_table_columns(table: Table, options: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Return the columns that no per-row option names."""
    excluded = [options[name] for name in PER_ROW_OPTIONS if isinstance(options.get(name), str)]
    return {
        name: convert_to_real(table.read_column(name), f"Column {name!r}")
        for name in table.names
        if name not in excluded
    }


def _split_array_columns(x: object) -> dict[str, np.ndarray]:
    """Return a vector under the name "x", or column k of a matrix under "x[:, k]"."""
    values = np.asarray(convert_to_real(x, "x"))
    if values.ndim not in (1, 2):
        raise ValueError(f"x must have shape (n,) or (n, q), not {values.shape}.")
    if values.ndim == 1:
        return {"x": values}
    return {f"x[:, {index}]": column for index, column in enumerate(values.T)}


def _compute_moments(params: Mapping[str, Array], data: Mapping[str, Array]) -> Array:
    return data["x"] - params["mean"]

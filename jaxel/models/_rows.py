"""Select the rows that a model uses, and apply the same selection to its per-row options."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxel._inputs.arrays import convert_to_real, describe_rows
from jaxel._inputs.frames import ColumnValues, Table, find_missing, get_index, read_values
from jaxel._inputs.validation import validate_weights
from jaxel._model import Model
from jaxel._runtime.types import UserData
from jaxel.models._formula_model import FormulaModel

WEIGHT_OPTIONS = ("counts", "sampling_weights")
PER_ROW_OPTIONS = (*WEIGHT_OPTIONS, "clusters")

type NamedColumns = list[tuple[str, ColumnValues]]


class RowSelection:
    """The rows that have no missing value and no zero weight.

    Attributes:
        mask: for each input row, whether it is selected.
        weights: for each selected row, its count times its sampling weight, scaled to mean 1.
        options: the keyword arguments of `Model`, restricted to the selected rows.
        notes: the user's notes, and one for each reason that rows were dropped.
    """

    def __init__(
        self, table: Table, columns: Mapping[str, ColumnValues], options: Mapping[str, Any]
    ) -> None:
        option_columns = _read_per_row_options(table, options)
        is_incomplete, missing_counts = _find_incomplete_rows(
            [*columns.items(), *option_columns.items()]
        )
        arrays = {name: _encode_option(column, name) for name, column in option_columns.items()}
        self.mask, self.weights = _combine_weights(
            [arrays[name] for name in WEIGHT_OPTIONS if name in arrays], ~is_incomplete
        )
        self.options = {**options, **{name: array[self.mask] for name, array in arrays.items()}}

        notes = options.get("notes", ())
        self.notes = [notes] if isinstance(notes, str) else list(notes)
        incomplete_count = int(np.count_nonzero(is_incomplete))
        self._add_drop_note(incomplete_count, f"missing values in {missing_counts}")
        zero_weight_count = len(self.mask) - len(self.weights) - incomplete_count
        self._add_drop_note(zero_weight_count, "a weight of zero")

    def _add_drop_note(self, dropped_count: int, reason: str) -> None:
        if dropped_count:
            self.notes.append(f"Dropped {dropped_count} of {len(self.mask)} rows for {reason}.")

    def describe_rows(self, mask: np.ndarray) -> str:
        """Format the input indices of the selected rows where `mask` is true."""
        input_mask = np.zeros_like(self.mask)
        input_mask[self.mask] = mask
        return describe_rows(input_mask)

    def check_finite(self, matrix: np.ndarray, column_names: list[str]) -> None:
        """Raise `ValueError` for an infinity, or for a NaN that a transform has produced."""
        is_finite = np.isfinite(matrix)
        if not is_finite.all():
            index = is_finite.all(0).argmin()
            raise ValueError(
                f"{column_names[index]!r} is infinite or undefined in "
                f"{self.describe_rows(~is_finite[:, index])}. Correct those rows, or store it as a "
                "column with NaN in them to drop them."
            )

    def build_model(
        self,
        moments: Callable,
        data: Mapping[str, np.ndarray],
        init: Mapping[str, Any],
        model_type: type[Model] = FormulaModel,
    ) -> Model:
        """Build the model on the selected rows. The user's `init` option overrides `init`."""
        options = {**self.options, "notes": self.notes}
        user_init = dict(options.pop("init", None) or {})
        if unknown := user_init.keys() - init.keys():
            raise ValueError(f"init names {sorted(unknown)}, but the parameters are {list(init)}.")
        data = {**data, "row": self.mask.nonzero()[0]}
        return model_type(moments, data, {**init, **user_init}, **options)


def read_option(table: Table, value: UserData, name: str) -> ColumnValues:
    """Read the option `name`, whose `value` is a column name or has one entry for each row."""
    if isinstance(value, str):
        return table.read_column(value)
    data_index, option_index = get_index(table.native), get_index(value)
    if (
        data_index is not None
        and option_index is not None
        and len(data_index) == len(option_index)
        and not data_index.equals(option_index)
    ):
        raise ValueError(
            f"{name} has a different index from the data. Reindex it, or pass "
            f"{name}.to_numpy() to match the rows by position."
        )
    return read_values(value, name)


def _read_per_row_options(table: Table, options: Mapping[str, Any]) -> dict[str, ColumnValues]:
    if "weights" in options:
        raise TypeError(
            "weights= is ambiguous. Pass counts= for rows that were observed several times, "
            "or sampling_weights= for survey weights."
        )
    return {
        name: read_option(table, options[name], name)
        for name in PER_ROW_OPTIONS
        if options.get(name) is not None
    }


def _find_incomplete_rows(columns: NamedColumns) -> tuple[np.ndarray, str]:
    """Return the mask of rows with a missing value, and each column's missing count as text."""
    if len({len(column) for _, column in columns}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns)
        raise ValueError(f"Each column and option must have one entry for each row, but {lengths}.")
    is_incomplete, descriptions = np.zeros(len(columns[0][1]), bool), []
    for name, column in columns:
        is_missing = find_missing(column)
        if missing_count := np.count_nonzero(is_missing):
            is_incomplete |= is_missing
            descriptions.append(f"{name} ({missing_count})")
    missing_counts = ", ".join(descriptions)
    if is_incomplete.all():
        cause = (
            f"Values are missing in {missing_counts}." if descriptions else "The data are empty."
        )
        raise ValueError(f"No complete rows remain. {cause}")
    return is_incomplete, missing_counts


def _encode_option(column: ColumnValues, name: str) -> np.ndarray:
    """Return weights as floats with 0 for a missing value, or clusters as integer codes."""
    if name in WEIGHT_OPTIONS:
        weights = np.where(find_missing(column), 0.0, convert_to_real(column, name))
        return np.asarray(validate_weights(weights, None, name), float)
    import pandas as pd

    return pd.factorize(column)[0]


def _combine_weights(
    weight_arrays: list[np.ndarray], is_complete: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of complete rows with positive weights, and their normalised products."""
    if not weight_arrays:
        return is_complete, np.ones(np.count_nonzero(is_complete))
    mask, product = is_complete.copy(), np.ones(len(is_complete))
    for weights in weight_arrays:
        product *= weights / weights.max()
        mask &= weights > 0
    if not mask.any():
        raise ValueError("Every complete row has a weight of zero, so no rows remain.")
    return mask, product[mask] / product[mask].mean()

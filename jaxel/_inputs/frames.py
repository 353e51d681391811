"""The adapter for data frames: the only module that distinguishes their libraries.

narwhals identifies the library and the dtypes. A frame itself is not wrapped in narwhals, which
rejects the repeated column labels that pandas allows.
"""

import difflib
from collections.abc import Hashable, Iterator, Mapping
from typing import TYPE_CHECKING

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import is_pandas_like_dataframe, is_pandas_like_series

from jaxel._runtime.types import UserData

if TYPE_CHECKING:
    import pandas as pd

MAX_LISTED_COLUMNS = 30
REAL_DTYPE_KINDS = "biuf"

# An array if NumPy has a real dtype for the values, and otherwise a Series with a RangeIndex.
type ColumnValues = np.ndarray | pd.Series


def is_frame(value: object) -> bool:
    """Return whether `value` is a data frame of any library."""
    return hasattr(value, "columns") and hasattr(value, "shape")


def get_index(value: UserData) -> "pd.Index | None":
    """Return the row index of a pandas frame or Series, and None for any other value."""
    return value.index if is_pandas_like_series(value) or is_pandas_like_dataframe(value) else None


class Table:
    """A pandas or polars frame, or a dict of columns. Unread columns may have any dtype.

    Attributes:
        labels: the column labels, which may repeat and may have any type.
        names: the `str` of each label, by which a formula refers to the column.
    """

    def __init__(self, data: UserData) -> None:
        if is_frame(data):
            self.labels = list(data.columns)
        elif isinstance(data, Mapping):
            self.labels = list(data)
            indexes = [index for index in map(get_index, data.values()) if index is not None]
            if not all(index.equals(indexes[0]) for index in indexes):
                raise ValueError(
                    "The Series in data have different indexes. Align them with "
                    "pandas.DataFrame(data), or pass arrays to match the rows by position."
                )
        else:
            raise TypeError(
                "data must be a pandas or polars DataFrame, or a dict of columns, not "
                f"{type(data).__name__}."
            )
        self.native = data
        self.names = list(map(str, self.labels))

    def get_native_column(self, label: Hashable) -> UserData:
        """Return the column with this exact label, in its library's type."""
        if label not in self.labels:
            raise KeyError(f"The data have no column {label!r}. They have {self.labels}.")
        _check_unique_label(label, self.labels)
        return self.native[label]

    def iterate_native_columns(self) -> Iterator[tuple[Hashable, UserData]]:
        """Yield each `(label, column)` by position, including those with a repeated label."""
        if is_pandas_like_dataframe(self.native):
            return iter(self.native.items())
        return ((label, self.native[label]) for label in self.labels)

    def read_column(self, name: str) -> ColumnValues:
        """Return the values of the column whose label has the text `name`."""
        if name not in self.names:
            matches = difflib.get_close_matches(name, self.names, 1)
            hint = f"They have {self.names[:MAX_LISTED_COLUMNS]}."
            if matches:
                hint = f"Did you mean {matches[0]!r}?"
            raise ValueError(f"The data have no column {name!r}. {hint}")
        _check_unique_label(name, self.names)
        return read_values(self.native[self.labels[self.names.index(name)]], f"Column {name!r}")

    def take_first_rows(self, row_count: int) -> "Table":
        """Return a table of the frame's first `row_count` rows."""
        return Table(self.native.head(row_count))

    def copy_frame(self) -> "Table":
        """Return a table that shares no memory with this frame."""
        if is_pandas_like_dataframe(self.native):
            return Table(self.native.copy())
        # A polars frame and its clone can be views of a NumPy array. Gathering rows copies them.
        return Table(self.native[np.arange(len(self.native))[::-1]][::-1])


def _check_unique_label(label: Hashable, labels: list) -> None:
    if labels.count(label) > 1:
        raise ValueError(f"The data have several columns named {label!r}. Rename them.")


def read_values(values: UserData, description: str) -> ColumnValues:
    """Convert one column, preserving its categories and missing values. It may not be a copy."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.tolist()
    if np.ndim(values) != 1:
        raise ValueError(
            f"{description} must have one entry for each row, not shape {np.shape(values)}."
        )
    if _has_real_numpy_dtype(values):
        return np.asarray(values)
    series = _convert_to_series(values)
    return series.to_numpy() if _has_real_numpy_dtype(series) else series


def _has_real_numpy_dtype(values: object) -> bool:
    dtype = getattr(values, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in REAL_DTYPE_KINDS


def _convert_to_series(values: UserData) -> "pd.Series":
    import pandas as pd

    if isinstance(values, pd.Series | pd.Categorical | pd.Index | list):
        return pd.Series(values).reset_index(drop=True)
    series = pd.Series(np.asarray(values))  # to_pandas() would require pyarrow
    wrapped = nw.from_native(values, series_only=True, pass_through=True)
    if not isinstance(wrapped, nw.Series):
        return series
    dtype = wrapped.dtype
    if isinstance(dtype, nw.Enum):
        return series.astype(pd.CategoricalDtype(list(dtype.categories)))
    if isinstance(dtype, nw.Categorical):
        return series.astype("category")
    if dtype.is_integer() and series.dtype.kind == "f":  # NumPy has converted nulls to NaN
        return pd.Series(wrapped.to_list(), dtype="Int64")
    return series


def find_missing(values: ColumnValues) -> np.ndarray:
    """Return a boolean mask of the missing entries."""
    return np.isnan(values) if isinstance(values, np.ndarray) else values.isna().to_numpy()


def select_rows(values: ColumnValues, mask: np.ndarray) -> ColumnValues:
    """Return a copy of the entries where `mask` is true."""
    return values[mask] if isinstance(values, np.ndarray) else values[mask].reset_index(drop=True)

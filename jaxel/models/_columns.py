"""Convert a column to the dtype in which a formula evaluates it."""

from typing import TYPE_CHECKING

import numpy as np

from jaxel._inputs.frames import REAL_DTYPE_KINDS, ColumnValues
from jaxel._inputs.validation import MAX_EQUATIONS
from jaxel.models._formula import ColumnUse

if TYPE_CHECKING:
    import pandas as pd

NUMERIC_TEXT_PATTERN = r"\s*[-+]?[$€£]?[\d,. ]*\d\.?([eE][-+]?\d+)?\s*[%€]?"
MAX_NUMERIC_TEXT_FRACTION = 0.5  # of a text column's rows, and of its distinct values
# The result of pandas' infer_dtype for each kind of NumPy dtype.
INFERRED_TYPES = {"b": "boolean", "i": "integer", "u": "integer", "f": "floating"}


def prepare_column(values: ColumnValues, name: str, uses: list[ColumnUse]) -> ColumnValues:
    """Convert and validate a column without missing values, given its `uses` in the formula."""
    values = _convert_dtype(values, name, all(use.as_labels for use in uses))
    if values.dtype.kind == "b" and any(use.is_summand for use in uses):
        values = values.astype(float)
    is_numeric = values.dtype.kind in REAL_DTYPE_KINDS
    if any(use.is_encoded and (use.as_labels or not is_numeric) for use in uses):
        _check_level_count(values, name)
    return values


def _convert_dtype(values: ColumnValues, name: str, as_labels: bool) -> ColumnValues:
    """Convert numbers to a 64-bit array, so that a formula neither rounds nor overflows."""
    import pandas as pd

    if isinstance(values, np.ndarray):
        inferred_type = INFERRED_TYPES[values.dtype.kind]
    elif isinstance(values.dtype, pd.CategoricalDtype):
        return values.cat.remove_unused_categories()
    else:
        inferred_type = pd.api.types.infer_dtype(values)
    if inferred_type == "boolean":
        return np.asarray(values.astype(bool))
    if inferred_type == "integer" and as_labels:
        return np.asarray(values.astype(np.int64))
    if inferred_type in ("integer", "floating", "mixed-integer-float", "decimal"):
        return np.asarray(values.astype(np.float64))
    if as_labels:
        return values.astype(object) if inferred_type == "string" else values
    if inferred_type not in ("string", "mixed", "mixed-integer"):
        raise TypeError(
            f"Column {name!r} holds values of type {inferred_type}. Convert it to numbers, or wrap "
            "it in C() to make each value a category."
        )
    _check_non_numeric_text(values, name)
    return values.astype(object)


def _check_non_numeric_text(values: "pd.Series", name: str) -> None:
    frequencies = values.astype(str).value_counts()
    is_numeric = frequencies.index.str.fullmatch(NUMERIC_TEXT_PATTERN)
    row_fraction = frequencies[is_numeric].sum() / len(values)
    if max(row_fraction, is_numeric.mean()) > MAX_NUMERIC_TEXT_FRACTION:
        raise TypeError(
            f"Column {name!r} holds numbers stored as text, such as "
            f"{frequencies[is_numeric].index[0]!r}. Convert it to numbers, or wrap it in C() if "
            "they are category codes."
        )


def _check_level_count(values: ColumnValues, name: str) -> None:
    import pandas as pd

    series = pd.Series(values)
    if (level_count := series.nunique()) > MAX_EQUATIONS:
        raise ValueError(
            f"Column {name!r} has {level_count} categories, and the limit is {MAX_EQUATIONS} "
            "equations. Merge categories, or pass it as clusters= if it labels groups of rows."
        )
    if level_count == 1:
        raise ValueError(f"Column {name!r} has the one category {series.iloc[0]} in the rows used.")

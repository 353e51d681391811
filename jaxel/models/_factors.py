"""Evaluate a formula's factors before they are encoded, and build the matrices of its terms."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxel._inputs.frames import ColumnValues
from jaxel._inputs.validation import MAX_EQUATIONS
from jaxel._runtime.memory import require_memory
from jaxel.models._formula import Terms, list_compared_expressions
from jaxel.models._rows import RowSelection

if TYPE_CHECKING:
    import pandas as pd
    from formulaic import ModelSpec
    from formulaic.parser.types import Term

DESIGN_COPY_COUNT = 6  # of the matrix, at the peak of building and factorising it
FLOAT64_BYTES = 8
MAX_LISTED_LEVELS = 5


class NamedMatrix(NamedTuple):
    """A model matrix, and the spec that builds it for other rows.

    The spec is None if each column is the intercept or the data's column of that name.
    """

    values: np.ndarray
    column_names: list[str]
    model_spec: "ModelSpec | None" = None


class Factors:
    """The value of each factor of `terms`, given the `columns` on the selected `rows`.

    Attributes:
        categorical: a pandas Categorical for each categorical factor, by its expression.
    """

    def __init__(
        self,
        terms: Terms,
        columns: Mapping[str, ColumnValues],
        context: Mapping[str, Any],
        rows: RowSelection,
    ) -> None:
        import pandas as pd

        self.rows, self._columns, self._context = rows, columns, context
        self._row_count = len(rows.weights)
        factors = [factor for term in terms for factor in term.factors]
        self._values: dict[str, Any] = {
            factor.expr: columns[factor.expr]
            for factor in factors
            if factor.eval_method.value == "lookup"
        }
        expressions = [factor.expr for factor in factors if factor.eval_method.value == "python"]
        if expressions:
            self._values |= self._evaluate_python_factors(expressions)
        self.categorical = {
            expression: pd.Categorical(values)
            for expression, values in self._values.items()
            if getattr(getattr(values, "dtype", None), "kind", None) == "O" and values.ndim == 1
        }

    @functools.cached_property
    def _frame(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self._columns)

    def _evaluate_python_factors(self, expressions: list[str]) -> dict[str, Any]:
        """Evaluate `expressions`, and reject a comparison with a NaN operand."""
        import pandas as pd

        operands = [x for expression in expressions for x in list_compared_expressions(expression)]
        values = _evaluate_expressions([*expressions, *operands], self._frame, self._context)
        for operand in operands:
            is_missing = np.asarray(pd.isna(values[operand]))
            if is_missing.shape == (self._row_count,) and is_missing.any():
                raise ValueError(
                    f"{operand} is undefined in {self.rows.describe_rows(is_missing)}, and a "
                    "comparison would convert the NaN to a boolean. Store it as a column with NaN "
                    "in those rows to drop them."
                )
        return {expression: values[expression] for expression in expressions}

    def find_incomplete_categoricals(self) -> "dict[str, pd.Series]":
        """Return each categorical factor that has missing values, with 0 in unselected rows."""
        import pandas as pd

        columns = {}
        for expression, values in self.categorical.items():
            if values.isna().any():
                column = pd.Series(0, range(len(self.rows.mask)), object)
                column.iloc[np.flatnonzero(self.rows.mask)] = values.astype(object)
                columns[expression] = column
        return columns

    def check_unchanged_categoricals(self, previous: "Mapping[str, pd.Series]") -> None:
        """Reject a factor whose values on the selected rows differ from its `previous` values."""
        for expression, column in previous.items():
            values = self.categorical[expression].astype(object)
            if not np.array_equal(values, column[self.rows.mask]):
                raise ValueError(
                    f"{expression} is missing in some rows, and changes when they are dropped. "
                    "Store it as a column of the data."
                )

    def check_size(self, terms: Terms, role: str) -> None:
        """Reject terms that would expand to too many columns, before they are expanded."""
        counts = {term: self._count_columns(term) for term in terms}
        if (column_count := sum(counts.values())) > MAX_EQUATIONS:
            largest = max(counts, key=counts.__getitem__)
            raise ValueError(
                f"The formula gives at least {column_count:,} {role}, {counts[largest]:,} of them "
                f"from {largest}, and the limit is {MAX_EQUATIONS}. Merge categories, or remove "
                "an interaction."
            )
        require_memory(
            DESIGN_COPY_COUNT * FLOAT64_BYTES * self._row_count * column_count,
            f"A design of {self._row_count:,} rows and {column_count} {role}",
            "Merge equal rows and pass their counts, or use fewer terms.",
        )

    def _count_columns(self, term: "Term") -> int:
        """Return a lower bound, which assumes a reference level in each categorical factor."""

        def count_factor_columns(expression: str) -> int:
            if expression in self.categorical:
                return max(len(self.categorical[expression].categories) - 1, 1)
            values = self._values.get(expression, 1)
            return len(values) if isinstance(values, Mapping) else math.prod(np.shape(values)[1:])

        return math.prod(count_factor_columns(factor.expr) for factor in term.factors)

    def build_matrix(self, terms: Terms) -> NamedMatrix:
        """Return the finite model matrix of `terms`."""
        matrix = self._stack_numeric_terms(terms) or _evaluate_terms(
            terms, self._frame, self._context
        )
        self.rows.check_finite(matrix.values, matrix.column_names)
        return matrix

    def _stack_numeric_terms(self, terms: Terms) -> NamedMatrix | None:
        """Return formulaic's matrix if each term is the intercept or a numeric column, else None.

        A call to formulaic takes longer than all the other steps of building a small model.
        """
        columns = {}
        for term in sorted(terms, key=lambda term: term.degree):
            match [(factor.eval_method.value, factor.expr) for factor in term.factors]:
                case [("literal", "1")]:
                    columns["Intercept"] = np.ones(self._row_count)
                case [("lookup", name)] if isinstance(self._columns[name], np.ndarray):
                    columns[name] = self._columns[name]
                case _:
                    return None
        if len(columns) < len(terms):
            return None  # _evaluate_terms handles the repeated name
        return NamedMatrix(np.array(list(columns.values()), float).T, list(columns))


def _evaluate_expressions(
    expressions: list[str], frame: "pd.DataFrame", context: Mapping[str, Any]
) -> dict[str, Any]:
    """Return each expression's value. formulaic evaluates it inside a call that records it."""
    from formulaic.parser.types import Factor, Term

    expressions, values = list(dict.fromkeys(expressions)), {}

    def record_value(index: int, value: object) -> np.ndarray:
        values[expressions[index]] = value
        return np.zeros(len(frame))

    calls = [f"_record({index}, ({text}))" for index, text in enumerate(expressions)]
    terms = [Term([Factor(call, eval_method="python")]) for call in calls]
    try:
        _evaluate_terms(terms, frame, {"C": _read_categories, **context, "_record": record_value})
    except ValueError as error:
        message = str(error)
        for call, expression in zip(calls, expressions, strict=True):
            message = message.replace(call, expression)
        raise ValueError(message) from error
    return values


def _read_categories(
    data: object, contrasts: object = None, *, levels: Iterable | None = None, **_: object
) -> "pd.Categorical":
    """Replace formulaic's `C`, which would code a value outside `levels` as the reference."""
    import pandas as pd

    values = pd.Categorical(
        data if isinstance(data, pd.Series | pd.Categorical) else np.asarray(data)
    )
    if levels is not None:
        observed = values.remove_unused_categories().categories
        if len(omitted := observed[~observed.isin(list(levels))]):
            raise ValueError(
                f"levels={list(levels)} omits {omitted[:MAX_LISTED_LEVELS].tolist()}. List every "
                "level, or drop those rows."
            )
    return values


def _evaluate_terms(
    terms: "Iterable[Term]", frame: "pd.DataFrame", context: Mapping[str, Any]
) -> NamedMatrix:
    """Build the model matrix of `terms` with formulaic."""
    from formulaic import SimpleFormula
    from formulaic.errors import FormulaicError

    try:
        with np.errstate(all="ignore"):  # check_finite reports non-finite values by column
            matrix = SimpleFormula(terms).get_model_matrix(
                frame, context=context, na_action="ignore"
            )
    except (FormulaicError, TypeError) as error:
        raise ValueError(f"{error}{_suggest_correction(error)}") from error
    names = [name for term in matrix.model_spec.structure for name in term.columns]
    if len(set(names)) < len(names):
        repeated_name = next(name for name in names if names.count(name) > 1)
        raise ValueError(
            f"Two terms both give a column named {repeated_name!r}. Rename the column of the data "
            "that has that name."
        )
    return NamedMatrix(np.asarray(matrix, float), list(matrix.columns), matrix.model_spec)


def _suggest_correction(error: Exception) -> str:
    if isinstance(error.__cause__, NameError):
        return " Pass a user-defined function in context={...}."
    if "not callable" in str(error):
        return " A column shadows the function of the same name: rename it."
    if "string" in str(error):
        return " Wrap an expression that returns text in C()."
    return ""

"""Build validated design matrices from a formula and a data frame."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.frames import ColumnValues, Table, select_rows
from jaxel._model import Model
from jaxel._runtime.types import UserData
from jaxel.models._columns import prepare_column
from jaxel.models._factors import Factors
from jaxel.models._formula import FormulaTerms, Terms, find_column_uses, parse_formula
from jaxel.models._formula_model import FormulaModel
from jaxel.models._leverage import InstrumentMatrix
from jaxel.models._r_syntax import explain_r_syntax
from jaxel.models._rank import check_full_rank, check_nonzero_residuals
from jaxel.models._rows import RowSelection, read_option

if TYPE_CHECKING:
    from formulaic import ModelSpec

MAX_LISTED_RESPONSE_COLUMNS = 5
TRANSFORMS = {
    # A categorical offset is converted to its numeric values, not to indicator columns.
    "offset": lambda values: convert_to_real(values, "The offset").astype(float),
    "sqrt": np.sqrt,
    "log1p": np.log1p,
}


@dataclass(frozen=True)
class Design:
    """A regression's response `y`, regressors `x`, instruments and offset, on the selected rows."""

    response_name: str
    column_names: list[str]
    y: np.ndarray
    x: np.ndarray
    instruments: InstrumentMatrix
    offset: np.ndarray
    rows: RowSelection
    model_spec: "ModelSpec | None"  # of `x`, as in `NamedMatrix`

    def check_residuals(self, y: np.ndarray, fitted: np.ndarray) -> None:
        """Reject a fit that is exact in all rows, or in all that some coefficient depends on."""
        is_exact = check_nonzero_residuals(y, fitted, self.response_name)
        self.instruments.check_exact_rows(is_exact, self.response_name)

    def build_model(
        self,
        moments: Callable,
        estimate: np.ndarray,
        names: list[str] | None = None,
        **data: np.ndarray,
    ) -> Model:
        """Build the model, initialised at `estimate`. `names` defaults to the columns of `x`."""
        init = dict(zip(names or self.column_names, estimate, strict=True))
        model = cast(FormulaModel, self.rows.build_model(moments, {"x": self.x, **data}, init))
        model.model_spec = self.model_spec
        return model


def stack_coefficients(params: Mapping[str, Array], names: list[str]) -> Array:
    """Return the scalar parameters as a vector, in the order of `names`."""
    return jnp.stack([params[name] for name in names])


def build_design(
    formula: str,
    data: UserData,
    offset: UserData,
    context: Mapping[str, Any] | None,
    options: Mapping[str, Any],
    *,
    has_instruments: bool = False,
    allow_binary_labels: bool = False,
) -> Design:
    """Evaluate `formula` on the complete rows of `data`, and validate the matrices.

    `has_instruments` requires a bracket in the formula. `allow_binary_labels` accepts a categorical
    response with two levels. The other arguments are those of `linear`.
    """
    table, context = Table(data), {**TRANSFORMS, **(context or {})}
    option_columns = [value for value in (offset, *options.values()) if isinstance(value, str)]
    terms = _parse_for_table(formula, table, option_columns, context)
    _check_structure(terms, has_instruments)
    offset_columns = {} if offset is None else {"the offset": read_option(table, offset, "offset")}
    try:
        factors = _evaluate_factors(terms, table, offset_columns, context, options)
    except ValueError as error:
        if advice := explain_r_syntax(formula):
            raise ValueError(f"Could not evaluate {formula!r}.{advice}\n{error}") from error
        raise
    factors.check_size(terms.response, "responses")
    factors.check_size(terms.regressors, "regressors")
    factors.check_size(terms.instruments, "instruments")

    y, response_name = _build_response(terms.response, factors, allow_binary_labels)
    total_offset = _sum_offsets(terms.offsets, offset_columns, factors)
    x, column_names, model_spec = factors.build_matrix(terms.regressors)
    z, instrument_names = x, column_names
    check_full_rank(x, column_names, "regressors")
    if has_instruments:
        z, instrument_names, _ = factors.build_matrix(terms.instruments)
        check_full_rank(z, instrument_names, "instruments")
    instruments = InstrumentMatrix(z, instrument_names, factors.categorical, factors.rows)
    instruments.check_leverage()
    return Design(
        response_name, column_names, y, x, instruments, total_offset, factors.rows, model_spec
    )


def _parse_for_table(
    formula: str, table: Table, option_columns: list[str], context: Mapping[str, Any]
) -> FormulaTerms:
    """Parse `formula`, expanding "." to the columns that no option or offset term uses."""
    available = [name for name in table.names if name not in option_columns]
    terms = parse_formula(formula, available)
    if not terms.offsets:
        return terms
    offset_names = {use.name for use in find_column_uses(terms.offsets, table.names, context)}
    return parse_formula(formula, [name for name in available if name not in offset_names])


def _check_structure(terms: FormulaTerms, has_instruments: bool) -> None:
    if not terms.regressors:
        raise ValueError("The formula has no regressors. Write y ~ 1 for an intercept alone.")
    if {"1", "Intercept"} <= {str(term) for term in terms.regressors + terms.instruments}:
        raise ValueError(
            "Column 'Intercept' has the name of the formula's intercept. Rename it, or add - 1."
        )
    if terms.instruments and not has_instruments:
        raise ValueError("The formula has instruments in a bracket. Use jaxel.models.iv for it.")
    if has_instruments and not terms.instruments:
        raise ValueError(
            "The formula names no instruments. Put the endogenous regressors and their instruments "
            'in a bracket, like "y ~ x + [w ~ z1 + z2]".'
        )


def _evaluate_factors(
    terms: FormulaTerms,
    table: Table,
    offset_columns: Mapping[str, ColumnValues],
    context: Mapping[str, Any],
    options: Mapping[str, Any],
) -> Factors:
    """Select the complete rows, and evaluate the formula's factors on them."""
    from formulaic.transforms import TRANSFORMS as FORMULAIC_TRANSFORMS

    uses = list(find_column_uses(terms.all_terms, table.names, {*FORMULAIC_TRANSFORMS, *context}))
    columns = {name: table.read_column(name) for name in dict.fromkeys(use.name for use in uses)}
    if not columns:
        raise ValueError("The formula uses no column of the data.")

    def evaluate_complete_rows(computed_columns: Mapping[str, ColumnValues]) -> Factors:
        rows = RowSelection(table, {**columns, **offset_columns, **computed_columns}, options)
        prepared_columns = {
            name: prepare_column(
                select_rows(column, rows.mask), name, [use for use in uses if use.name == name]
            )
            for name, column in columns.items()
        }
        return Factors(terms.all_terms, prepared_columns, context, rows)

    factors = evaluate_complete_rows({})
    # A computed category can be missing, as pd.cut's is outside its bins. Drop those rows too.
    if computed_columns := factors.find_incomplete_categoricals():
        factors = evaluate_complete_rows(computed_columns)
        factors.check_unchanged_categoricals(computed_columns)
    return factors


def _build_response(
    terms: Terms, factors: Factors, allow_binary_labels: bool
) -> tuple[np.ndarray, str]:
    """Return the response and its name. Two labels give the indicator of the second."""
    matrix, column_names, _ = factors.build_matrix(terms)
    response_name = " + ".join(map(str, terms))
    if allow_binary_labels and len(terms) == 1 and len(column_names) == 2:
        factors.rows.notes.append(f"The probability modelled is that of {column_names[1]}.")
    elif len(column_names) != 1:
        raise ValueError(
            f"The response must be one numeric column, but {response_name} gives "
            f"{column_names[:MAX_LISTED_RESPONSE_COLUMNS]}. Convert it to numbers, and put any "
            "arithmetic inside I()."
        )
    return matrix[:, -1], response_name


def _sum_offsets(
    terms: Terms, offset_columns: Mapping[str, ColumnValues], factors: Factors
) -> np.ndarray:
    """Return the sum of the formula's offset terms and the `offset` argument."""
    rows = factors.rows
    total = np.zeros(len(rows.weights))
    for term in terms:
        matrix = factors.build_matrix((term,)).values
        if matrix.shape[1] != 1:
            raise ValueError(f"{term} must be one numeric column, but gives {matrix.shape[1]}.")
        total += matrix[:, 0]
    for column in offset_columns.values():
        total += convert_to_real(select_rows(column, rows.mask), "offset")
        rows.check_finite(total[:, None], ["offset"])
    return total

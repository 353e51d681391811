"""Scale-invariant least squares, and checks for rank deficiency and exact fits."""

import numpy as np

from jaxel._inputs.validation import MAX_EQUATIONS

# A column is dependent if the norm of its residual on the preceding columns is at most the sum of
# these multiples of its centred norm and of its norm. The first detects a linear combination that
# was rounded to float32, and the second a variation that is below float64 precision.
CENTRED_RANK_TOLERANCE = 2e-7
UNCENTRED_RANK_TOLERANCE = 1e-12
SINGULAR_VALUE_CUTOFF = 1e-15  # relative to the largest singular value
MIN_CONTRIBUTION = 1e-5  # of a column to a linear combination, relative to the largest one
EXACT_FIT_TOLERANCE = 1e-13  # relative to the largest absolute response


def scale_columns(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `(x / scales, scales)`, where a scale is a column's largest absolute entry, or 1."""
    scales = np.abs(x).max(0)
    scales = np.where(scales > 0, scales, 1.0)
    return x / scales, scales


def solve_least_squares(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the coefficients of the regression of the vector `y` on the columns of `x`."""
    x, scales = scale_columns(x)
    return np.linalg.lstsq(x, y, rcond=SINGULAR_VALUE_CUTOFF)[0] / scales


def compute_orthonormal_basis(x: np.ndarray) -> np.ndarray:
    """Return orthonormal columns that span the columns of `x`."""
    return np.linalg.qr(scale_columns(x)[0])[0]


def find_dependent_column(x: np.ndarray) -> int | None:
    """Return the index of the first column in the span of the preceding ones, or None."""
    x = scale_columns(x)[0]
    residual_norms = np.zeros(x.shape[1])
    residual_norms[: len(x)] = np.abs(np.linalg.qr(x, mode="r").diagonal())
    tolerances = CENTRED_RANK_TOLERANCE * np.linalg.norm(x - x.mean(0), axis=0)
    tolerances += UNCENTRED_RANK_TOLERANCE * np.linalg.norm(x, axis=0)
    is_dependent = residual_norms <= tolerances
    return int(is_dependent.argmax()) if is_dependent.any() else None


def describe_combination(x: np.ndarray, coefficients: np.ndarray, column_names: list[str]) -> str:
    """Format the names of the columns that contribute to `x @ coefficients`."""
    contributions = np.abs(coefficients) * np.abs(x).max(0)
    indices = np.flatnonzero(contributions > MIN_CONTRIBUTION * contributions.max())
    return ", ".join(repr(column_names[index]) for index in indices)


def check_full_rank(x: np.ndarray, column_names: list[str], role: str) -> None:
    """Raise `ValueError` for too many or collinear columns. `role` names them in the message."""
    row_count, column_count = x.shape
    if column_count > MAX_EQUATIONS:
        raise ValueError(
            f"The formula gives {column_count} {role}, and the limit is {MAX_EQUATIONS}."
        )
    if row_count <= column_count:
        raise ValueError(
            f"The formula gives {column_count} {role}, which need more rows than the {row_count} "
            "that remain."
        )
    if (index := find_dependent_column(x)) is not None:
        preceding, column = x[:, :index], x[:, index]
        cause = "is zero in every row used"
        if column.any():
            coefficients = solve_least_squares(preceding, column)
            names = describe_combination(preceding, coefficients, column_names)
            cause = f"is a linear combination of {names}"
        raise ValueError(
            f"The {role} are collinear: {column_names[index]!r} {cause}. Remove or merge it."
        )


def check_nonzero_residuals(y: np.ndarray, fitted: np.ndarray, response_name: str) -> np.ndarray:
    """Return the mask of residuals that are rounding errors. Raise `ValueError` if all are."""
    is_exact = np.abs(y - fitted) <= EXACT_FIT_TOLERANCE * np.abs(y).max()
    if is_exact.all():
        raise ValueError(
            f"The model fits {response_name} exactly, so there is no uncertainty to estimate. "
            "Check whether it is constant, or was computed from the regressors."
        )
    return is_exact

"""Linear regression, with or without instruments."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jax import Array

from jaxel._model import Model
from jaxel._runtime.types import UserData
from jaxel.models._design import Design, build_design, stack_coefficients
from jaxel.models._rank import compute_orthonormal_basis, solve_least_squares

MIN_CANONICAL_CORRELATION = 1e-9  # between the instruments and the regressors


def linear(
    formula: str,
    data: UserData,
    *,
    offset: UserData = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Linear regression, with the moments x (y − x·β). The variance need not be constant.

    See Owen (1991), Annals of Statistics 19, 1725-1747.

    Args:
        formula: in formulaic's syntax, like "y ~ x + C(group)". It may have `offset(...)` terms.
        data: a pandas or polars frame, or a dict of columns.
        offset: a column name or an array, added to the linear predictor.
        context: user-defined functions and constants that the formula uses.
        options: those of `Model`. `counts`, `sampling_weights` and `clusters` may name columns.

    >>> model = linear("y ~ x", {"x": [0, 1, 2, 3], "y": [1, 2, 6, 7]})
    >>> {name: round(float(value), 6) for name, value in model.init.items()}
    {'Intercept': 0.7, 'x': 2.2}
    """
    design = build_design(formula, data, offset, context, options)
    sqrt_weights = np.sqrt(design.rows.weights)
    x, y = design.x * sqrt_weights[:, None], (design.y - design.offset) * sqrt_weights
    return _build_linear_model(design, solve_least_squares(x, y))


def iv(
    formula: str,
    data: UserData,
    *,
    offset: UserData = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Linear regression with instruments: the moments are z (y − x·β).

    In "y ~ x + [w ~ z1 + z2]", w is endogenous, z1 and z2 are its instruments, and x and the
    intercept are their own instruments. `init` is the two-stage least squares estimate. The other
    arguments are as for `linear`.
    """
    design = build_design(formula, data, offset, context, options, has_instruments=True)
    return _build_linear_model(
        design, _solve_two_stage_least_squares(design), z=design.instruments.z
    )


def _solve_two_stage_least_squares(design: Design) -> np.ndarray:
    """Return the weighted estimate, after checking the order and rank conditions."""
    regressor_count, instrument_count = design.x.shape[1], design.instruments.z.shape[1]
    if instrument_count < regressor_count:
        raise ValueError(
            f"The model is not identified: it has {regressor_count} coefficients but "
            f"{instrument_count} instruments, counting the exogenous regressors. Give at least one "
            "instrument for each endogenous regressor."
        )
    sqrt_weights = np.sqrt(design.rows.weights)
    x, y = design.x * sqrt_weights[:, None], (design.y - design.offset) * sqrt_weights
    z = compute_orthonormal_basis(design.instruments.z * sqrt_weights[:, None])
    correlations = np.linalg.svd(z.T @ compute_orthonormal_basis(x), compute_uv=False)
    if correlations.min() < MIN_CANONICAL_CORRELATION:
        raise ValueError(
            "The model is not identified: given the other regressors, the instruments are "
            "uncorrelated with an endogenous one. Use other instruments."
        )
    return solve_least_squares(z.T @ x, z.T @ y)


def _build_linear_model(design: Design, estimate: np.ndarray, **instruments: np.ndarray) -> Model:
    names, y = design.column_names, design.y - design.offset
    design.check_residuals(y, design.x @ estimate)

    def compute_moments(params: Mapping[str, Array], data: Mapping[str, Array]) -> Array:
        residual = data["y"] - data["x"] @ stack_coefficients(params, names)
        return data.get("z", data["x"]) * residual[:, None]

    return design.build_model(compute_moments, estimate, names, y=y, **instruments)

"""Quantile regression."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._errors import ConvergenceError
from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.validation import MAX_EQUATIONS
from jaxel._model import Model
from jaxel._runtime.types import UserData
from jaxel.models._design import build_design, stack_coefficients
from jaxel.models._rank import compute_orthonormal_basis, solve_least_squares


def quantile(
    formula: str,
    data: UserData,
    tau: float | Sequence[float] = 0.5,
    *,
    offset: UserData = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """Quantile regression, with the moments x (τ − 1[y < x·β]).

    With a sequence for `tau` the quantiles are modelled jointly, and the parameters are named like
    "x[tau=0.25]". The other arguments are as for `linear`.
    """
    levels, suffixes = _validate_tau(tau)
    design = build_design(formula, data, offset, context, options)
    x, y = design.x, design.y - design.offset
    design.check_residuals(y, x @ solve_least_squares(x, y))
    names = [name + suffix for suffix in suffixes for name in design.column_names]
    if len(names) > MAX_EQUATIONS:
        raise ValueError(
            f"{len(levels)} values of tau give {len(names)} equations, and the limit is "
            f"{MAX_EQUATIONS}. Use fewer."
        )
    estimate = np.concatenate(
        [_minimise_check_loss(x, y, design.rows.weights, level) for level in levels]
    )

    def compute_moments(params: Mapping[str, Array], data: Mapping[str, Array]) -> Array:
        x, y, tau = data["x"], data["y"], jnp.asarray(levels)
        is_below = y[:, None] < x @ stack_coefficients(params, names).reshape(len(tau), -1).T
        return ((tau - is_below)[:, :, None] * x[:, None, :]).reshape(len(x), -1)

    return design.build_model(compute_moments, estimate, names, y=y)


def _validate_tau(tau: float | Sequence[float]) -> tuple[np.ndarray, list[str]]:
    """Return a copy of the quantile levels as a vector, and each one's parameter-name suffix."""
    tau_array = np.array(convert_to_real(tau, "tau"), float)
    levels = tau_array.ravel()
    if tau_array.ndim > 1 or not levels.size or not ((levels > 0) & (levels < 1)).all():
        raise ValueError(f"tau must be one or more numbers strictly between 0 and 1, not {tau!r}.")
    suffixes = [f"[tau={level:.6g}]" for level in levels] if tau_array.ndim else [""]
    if len(set(suffixes)) < len(levels):
        raise ValueError(f"tau repeats a value: {tau!r}.")
    return levels, suffixes


def _minimise_check_loss(
    x: np.ndarray, y: np.ndarray, weights: np.ndarray, tau: float
) -> np.ndarray:
    """Solve the dual linear programme of Koenker and Bassett (1978), Econometrica 46, 33-50."""
    from scipy.optimize import linprog

    # The solver's tolerances are absolute, so whiten the columns and normalise the residuals.
    columns = compute_orthonormal_basis(x) * np.sqrt(len(x))
    fitted = columns @ (y @ columns / len(x))
    residual_scale = np.abs(y - fitted).mean()
    result = linprog(
        (fitted - y) / residual_scale,
        A_eq=columns.T,
        b_eq=np.zeros(x.shape[1]),
        bounds=np.outer(weights, [tau - 1, tau]),
        method="highs-ipm",
        options={"presolve": False},
    )
    if not result.success:
        raise ConvergenceError(f"The linear programme for tau = {tau} failed: {result.message}")
    return solve_least_squares(x, fitted - residual_scale * (columns @ result.eqlin.marginals))

"""Generalised linear models, defined by their quasi-likelihood scores."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._model import Model
from jaxel._runtime.types import UserData
from jaxel.models._design import Design, build_design, stack_coefficients
from jaxel.models._families import Family, resolve_family
from jaxel.models._glm_estimate import estimate_coefficients


def glm(
    formula: str,
    data: UserData,
    family: str = "gaussian",
    link: str | None = None,
    *,
    offset: UserData = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Model:
    """A generalised linear model, with the moments x (y − μ) μ'(x·β) / V(μ).

    Only the mean must be correctly specified: the family determines the efficiency, and there is no
    dispersion parameter. See Kolaczyk (1994), Statistica Sinica 4, 199-218.

    Args:
        family: "gaussian", "binomial", "poisson" or "gamma".
        link: by default the canonical one, which is "identity", "logit", "log" or "inverse".
            The others are "probit", "cloglog" and "sqrt".

    The other arguments are as for `linear`.
    """
    model_family = resolve_family(family, link)
    is_binomial = model_family.name == "binomial"
    design = build_design(formula, data, offset, context, options, allow_binary_labels=is_binomial)
    _check_support(model_family, design)
    names, estimate = design.column_names, estimate_coefficients(model_family, design)

    def compute_moments(params: Mapping[str, Array], data: Mapping[str, Array]) -> Array:
        eta = data["x"] @ stack_coefficients(params, names) + data["offset"]
        if (is_valid := model_family.is_valid_predictor(eta)) is True:
            return data["x"] * _compute_score(model_family, data["y"], eta)[:, None]
        # Zero is outside the convex hull of rows of ones, so an invalid mean has zero likelihood.
        score = _compute_score(model_family, data["y"], jnp.where(is_valid, eta, data["valid"]))
        return jnp.where(is_valid, data["x"] * score[:, None], 1.0)

    valid_predictor = design.x @ estimate + design.offset
    return design.build_model(
        compute_moments, estimate, y=design.y, offset=design.offset, valid=valid_predictor
    )


def _check_support(family: Family, design: Design) -> None:
    y = design.y
    is_invalid, support = {
        "gaussian": (np.zeros(len(y), bool), ""),
        "binomial": ((y < 0) | (y > 1), "between 0 and 1"),
        "poisson": (y < 0, "non-negative"),
        "gamma": (y <= 0, "positive"),
    }[family.name]
    if is_invalid.any():
        raise ValueError(
            f"The {family.name} family needs {design.response_name} to be {support}, and it is not "
            f"in {design.rows.describe_rows(is_invalid)}. Recode it, or use another family."
        )


# The moments are traced at every call, and `jit` caches the trace of their longest part.
@jax.jit(static_argnums=0)
def _compute_score(family: Family, y: Array, eta: Array) -> Array:
    return family.evaluate_rows(y, eta).score

"""The public criterion types, and their conversion to a `CriterionSpec`."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jaxel._solver.contrasts import (
    EL,
    EUCLIDEAN,
    MIN_WEIGHT,
    Contrast,
    build_numerical_contrast,
    get_power_contrast,
)
from jaxel._solver.solution import CriterionSpec

MAX_POWER = 10
CONVEXITY_GRID = (0.01, 100, 41)  # start, stop and size of the geometric grid on which φ'' > 0
SLOPE_LIMIT_TOLERANCE = 0.01  # relative; φ'(0) is finite if φ' is this close at two tiny weights


@dataclass(frozen=True)
class CressieRead:
    """The power divergence whose statistic is 2/(λ(λ + 1)) · Σ ((n pᵢ)^−λ − 1), for λ = `power`.

    0 is EL, −½ is Hellinger and −1 is exponential tilting. Below −1 a weight can reach zero; it
    never goes negative, so −2 differs from `"euclidean"` wherever that has a negative weight.
    """

    power: float

    def __post_init__(self) -> None:
        if not isinstance(self.power, numbers.Real) or not abs(self.power) <= MAX_POWER:
            raise ValueError(
                f"power must be a Python number between -{MAX_POWER} and {MAX_POWER}, "
                f"not {self.power!r}."
            )


@dataclass(frozen=True)
class Adjusted:
    """The base criterion with one more row, −max(1, ½ log n)·ḡ, so that it is never infeasible.

    The statistic is bounded: intervals can be infinite, and a flat prior gives an improper
    posterior. The weights have n + 1 entries, and the last is the added row's.
    """

    base: "Criterion" = "el"

    def __post_init__(self) -> None:
        if resolve_criterion(self.base).adjusted:
            raise ValueError(
                "base is adjusted already. Pass it as the criterion, without Adjusted."
            )


Criterion = str | CressieRead | Adjusted | Contrast

_NAMED_CRITERIA = {
    "el": CriterionSpec(EL),
    "et": CriterionSpec(get_power_contrast(-1.0)),
    "etel": CriterionSpec(get_power_contrast(-1.0), scored_by_likelihood=True),
    "euclidean": CriterionSpec(EUCLIDEAN),
    "hellinger": CriterionSpec(get_power_contrast(-0.5)),
}


def contrast(phi: Callable[[Array], Array]) -> Contrast:
    """Make a criterion that minimises Σ φ(n pᵢ) over non-negative weights.

    `phi` is a smooth, strictly convex JAX function of one positive number. It is shifted and scaled
    to φ(1) = φ'(1) = 0 and φ''(1) = 1, which keeps the χ² calibration. Make the criterion once and
    reuse it: each new one is compiled separately.
    """
    derivative, second_derivative = jax.grad(phi), jax.grad(jax.grad(phi))
    with jax.ensure_compile_time_eval():
        _validate_convexity(second_derivative)
        offset, slope, scale = (
            float(function(jnp.float64(1))) for function in (phi, derivative, second_derivative)
        )
        reaches_zero = math.isclose(
            derivative(jnp.float64(MIN_WEIGHT)) - slope,
            derivative(jnp.float64(MIN_WEIGHT**0.5)) - slope,
            rel_tol=SLOPE_LIMIT_TOLERANCE,
        )

    def compute_normalised_phi(u: Array) -> Array:
        return (phi(u) - offset - slope * (u - 1)) / scale

    return build_numerical_contrast(compute_normalised_phi, reaches_zero)


def _validate_convexity(second_derivative: Callable[[Array], Array]) -> None:
    start, stop, size = CONVEXITY_GRID
    try:
        values = jax.vmap(second_derivative)(jnp.geomspace(start, stop, size))
    except TypeError as error:
        raise TypeError(
            "JAX could not differentiate phi. It must map a scalar to a scalar, using "
            "jax.numpy instead of numpy or math, and jnp.where instead of if."
        ) from error
    if not (values > 0).all():
        raise ValueError(
            "phi must be strictly convex for positive arguments, but its second derivative "
            f"is not positive everywhere between {start} and {stop}. Check its sign."
        )


def resolve_criterion(criterion: Criterion) -> CriterionSpec:
    """Validate `criterion`, and convert it to a `CriterionSpec`."""
    match criterion:
        case str() if criterion in _NAMED_CRITERIA:
            return _NAMED_CRITERIA[criterion]
        case CressieRead(power):
            return CriterionSpec(get_power_contrast(float(power)))
        case Contrast():
            return CriterionSpec(criterion)
        case Adjusted(base):
            spec = resolve_criterion(base)
            return CriterionSpec(spec.contrast, spec.scored_by_likelihood, adjusted=True)
    raise ValueError(
        f"Unknown criterion {criterion!r}. Use {', '.join(map(repr, _NAMED_CRITERIA))}, "
        "jaxel.CressieRead(power), jaxel.Adjusted(base) or jaxel.contrast(phi)."
    )

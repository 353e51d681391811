"""Contrast functions: the solver's representation of a criterion."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, SupportsIndex

import jax
import jax.numpy as jnp
from jax import Array, lax

MIN_WEIGHT = 1e-100  # the smallest weight at which a user's contrast is evaluated
# Positive floats have the same order as their bit patterns, so bisecting those reaches one ulp.
BISECTION_STEP_COUNT = 62
# Thresholds on the Cressie-Read exponent, power + 1.
MIN_EXPONENT_FOR_POLE_SHIFT = 0.25  # below it the pole is distant, and a shift loses precision
DIVERGENCE_FORM_THRESHOLD = 0.5  # midway between the removable singularities at 0 and 1


@dataclass(frozen=True, eq=False, repr=False)
class Contrast:
    """A convex φ with φ(1) = φ'(1) = 0 and φ''(1) = 1, of the relative weight u = n·p.

    Attributes:
        divergence: φ(u).
        weight: the u that minimises φ(u) + u·v, given `origin + v`; NaN where there is none.
        curvature: 1/φ''(u), which is minus the slope of `weight`.
        origin: puts the pole of `weight` at zero, where floats are densest.
        reaches_zero: whether a weight can be exactly zero.
        signed: whether a weight can be negative.
        self_normalising: whether the weights sum to 1 without that constraint; true only of EL.
        name: the Cressie-Read power, or the name in this module; None for a user's contrast.
    """

    divergence: Callable[[Array], Array]
    weight: Callable[[Array], Array]
    curvature: Callable[[Array], Array]
    origin: float = 0.0
    reaches_zero: bool = False
    signed: bool = False
    self_normalising: bool = False
    name: float | str | None = None

    def __repr__(self) -> str:
        return object.__repr__(self) if self.name is None else f"Contrast({self.name!r})"

    def __deepcopy__(self, memo: dict) -> Self:
        return self

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        """Pickle built-in contrasts by name, because the solver compares them by identity."""
        if isinstance(self.name, float):
            return get_power_contrast, (self.name,)
        return self.name or super().__reduce_ex__(protocol)


EL = Contrast(
    divergence=lambda u: (u - 1) - jnp.log(u),
    weight=lambda slack: 1 / jnp.where(slack > 0, slack, jnp.nan),
    curvature=jnp.square,
    origin=1.0,
    self_normalising=True,
    name="EL",
)

EUCLIDEAN = Contrast(
    divergence=lambda u: (u - 1) ** 2 / 2,
    weight=lambda v: 1 - v,
    curvature=jnp.ones_like,
    signed=True,
    name="EUCLIDEAN",
)


@functools.cache
def get_power_contrast(power: float) -> Contrast:
    """Return the Cressie-Read contrast, φ''(u) = u^-(2 + power), with weights kept non-negative."""
    if power == 0:
        return EL
    exponent = power + 1
    origin = 1 / exponent if exponent >= MIN_EXPONENT_FOR_POLE_SHIFT else 0.0

    def divergence(u: Array) -> Array:
        log_u = jnp.log(jnp.where(u > 0, u, 1.0))
        # Two forms of one formula, which avoid cancellation near exponent 0 and 1 respectively.
        if exponent < DIVERGENCE_FORM_THRESHOLD:
            positive_branch = ((u - 1) - u * _compute_box_cox(log_u, -exponent)) / power
        else:
            positive_branch = ((u - 1) - _compute_box_cox(log_u, -power)) / exponent
        return jnp.where(u == 0, -1 / power if power < 0 else jnp.inf, positive_branch)

    def weight(slack: Array) -> Array:
        if exponent == 0:
            return jnp.exp(-slack)
        if origin:
            return jnp.exp(-jnp.log(exponent * slack) / exponent)
        scaled_slack = exponent * slack if exponent > 0 else jnp.maximum(exponent * slack, -1)
        return jnp.exp(-jnp.log1p(scaled_slack) / exponent)

    def curvature(u: Array) -> Array:
        return jnp.where(u > 0, jnp.where(u > 0, u, 1.0) ** (1 + exponent), 0.0) if exponent else u

    return Contrast(
        divergence, weight, curvature, origin, reaches_zero=exponent < 0, name=float(power)
    )


def _compute_box_cox(log_u: Array, exponent: float) -> Array:
    return jnp.expm1(exponent * log_u) / exponent if exponent else log_u


def build_numerical_contrast(phi: Callable[[Array], Array], reaches_zero: bool) -> Contrast:
    """Return the contrast of a normalised `phi`, whose derivative is inverted by bisection."""
    slope = jnp.vectorize(jax.grad(phi))
    second_derivative = jnp.vectorize(jax.grad(jax.grad(phi)))

    def weight(v: Array) -> Array:
        def bisect_bounds(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            low, high = bounds
            middle = low + (high - low) // 2
            u = lax.bitcast_convert_type(middle, jnp.float64)
            is_above_root = jnp.where(u < 1, slope(u) > -v, ~(slope(u) <= -v))  # overflow gives NaN
            return jnp.where(is_above_root, low, middle), jnp.where(is_above_root, middle, high)

        min_bits, max_bits = (
            lax.bitcast_convert_type(jnp.full_like(v, end), jnp.int64)
            for end in (MIN_WEIGHT, 1 / MIN_WEIGHT)
        )
        low, high = lax.fori_loop(0, BISECTION_STEP_COUNT, bisect_bounds, (min_bits, max_bits))
        u = jnp.where(low == min_bits, 0.0, lax.bitcast_convert_type(low, jnp.float64))
        return jnp.where((high == max_bits) | jnp.isnan(v), jnp.nan, u)

    return Contrast(
        divergence=lambda u: jnp.vectorize(phi)(jnp.maximum(u, MIN_WEIGHT)),
        weight=weight,
        curvature=lambda u: jnp.where(u > 0, 1 / second_derivative(jnp.where(u > 0, u, 1.0)), 0.0),
        reaches_zero=reaches_zero,
    )

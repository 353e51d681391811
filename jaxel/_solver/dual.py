"""The dual problem that every criterion shares, and the type of its solution.

With counts c, minimise Σ cᵢ φ(uᵢ) over the relative weights u = n·p, subject to Σ cᵢ uᵢ gᵢ = 0 and
Σ cᵢ uᵢ = n. The optimum has uᵢ = weight(λ·aᵢ), where aᵢ contains row i's coefficients in the
constraints, and λ maximises a concave function whose gradient is their residual.

In this package, `columns` is g transposed, (q, n): reductions over rows are faster in that layout.
"""

import enum
from typing import Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxel._solver.contrasts import Contrast

EPS = 2.0**-52

type Method = Literal["auto", "bfgs", "newton"]


class Status(enum.IntEnum):
    """How a solve ended. Compare with `solution.status`, which is an integer array."""

    CONVERGED = 0
    INFEASIBLE = 1
    NOT_CONVERGED = 2
    NOT_FINITE = 3
    UNIDENTIFIED = 4
    NOT_SMOOTH = 5
    CHAIN_STUCK = 6

    @property
    def message(self) -> str:
        """What the status means, and what to try next."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "The solve converged.",
    Status.INFEASIBLE: (
        "Zero is on or outside the convex hull of the rows, so the likelihood is zero. "
        "Try parameters nearer the estimate, or fewer equations."
    ),
    Status.NOT_CONVERGED: (
        "The solver reached its iteration limit. Look for rows or counts that differ from the rest "
        "by dozens of orders of magnitude."
    ),
    Status.NOT_FINITE: (
        "The estimating functions contain NaN or infinity, or the counts are negative, not finite "
        "or all zero. Remove or correct those rows."
    ),
    Status.UNIDENTIFIED: (
        "The equations do not determine every parameter. Remove or fix one, or add equations."
    ),
    Status.NOT_SMOOTH: "The estimating functions are discontinuous. Pass smooth=False.",
    Status.CHAIN_STUCK: (
        "The chain accepted almost no proposals. Use fewer parameters, or use jaxel.sample."
    ),
}

RUNNING = -1  # the status inside a solver's loop


class _Comparable[T](Protocol):
    def __gt__(self, other: int, /) -> T: ...


def is_failure[T](status: _Comparable[T]) -> T:
    """Return whether `status`, a scalar or any kind of array, is not CONVERGED or INFEASIBLE."""
    return status > Status.INFEASIBLE


class SolverOptions(NamedTuple):
    """The static arguments of a solve.

    Attributes:
        contrast: the contrast of the criterion.
        rank_tolerance: the relative distance from the other columns' span at which a column counts
            as dependent.
        method: "bfgs" or "newton" alone, or "auto" for BFGS and then Newton's method where that
            is not certified. With "bfgs", any status but CONVERGED means only "not certified".
    """

    contrast: Contrast
    rank_tolerance: float
    method: Method = "auto"


class DualSolution(NamedTuple):
    """A solver's result. Unless it converged, the multiplier and the weights are zero."""

    log_ratio: Array
    multiplier: Array  # one entry for each constraint; zero for a linearly dependent one
    weights: Array  # relative: 1 is a row's empirical weight
    is_independent: Array  # False for each constraint that is a combination of the others
    status: Array
    iterations: Array


def multiply_by_counts(counts: Array | None, values: Array) -> Array:
    """Multiply by `counts`. `None` means all ones, and skips the multiplication."""
    return values if counts is None else counts * values


def mask_zero_count_rows(counts: Array | None, values: Array, fill: float = 0.0) -> Array:
    """Replace the rows whose count is zero with `fill`, even if they contain NaN."""
    return values if counts is None else jnp.where(counts > 0, values, fill)


def append_normalisation_constraint(contrast: Contrast, columns: Array, fill: float = 1.0) -> Array:
    """Append a column of `fill` for the constraint Σp = 1, unless `contrast` implies it."""
    if contrast.self_normalising:
        return columns
    return jnp.pad(columns, ((0, 1), (0, 0)), constant_values=fill)


def compute_residual(contrast: Contrast, moments: Array, sample_size: Array | int) -> Array:
    """Return the constraint residual, which is the dual's gradient, from `moments` = Σ cᵢ uᵢ aᵢ."""
    if contrast.self_normalising:
        return moments
    return moments - jnp.where(jnp.arange(len(moments)) == len(moments) - 1, sample_size, 0)

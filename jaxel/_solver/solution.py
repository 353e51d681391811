"""The solver's two entry points, which convert the dual's solution to that of a criterion."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxel._solver import autodiff
from jaxel._solver.contrasts import EL, Contrast, get_power_contrast
from jaxel._solver.dual import (
    DualSolution,
    Method,
    SolverOptions,
    Status,
    mask_zero_count_rows,
    multiply_by_counts,
)
from jaxel._solver.newton import get_rank_tolerance
from jaxel._solver.reductions import compute_sample_size, contract_rows, max_rows, sum_rows

MIN_COUNT = 1e-16
MIN_BOUNDING_WEIGHT = MIN_COUNT**-0.5  # a row with a larger relative weight bounds the multiplier


@dataclass(frozen=True)
class CriterionSpec:
    """A criterion in the form that the solver uses.

    Attributes:
        contrast: the contrast that determines the weights.
        scored_by_likelihood: whether the log ratio is Σ log(n·pᵢ) at those weights, as in ETEL
            (Schennach, 2007), and not minus their divergence.
        adjusted: whether to append the pseudo-row of Chen, Variyath and Abraham (2008).
    """

    contrast: Contrast
    scored_by_likelihood: bool = False
    adjusted: bool = False


class Solution(NamedTuple):
    """The solution of the inner problem.

    Attributes:
        log_ratio: never above 0. It is −inf if infeasible, and NaN if the solve failed.
        multiplier: λ̂, one entry for each column. For EL, wᵢ = 1 / (n (1 + λ̂·gᵢ)).
        weights: the probability on each row; they sum to 1. Zero unless the solve converged.
        status: a `Status`, as an integer array.
        iterations: how many times the weights were evaluated.
    """

    log_ratio: Array
    multiplier: Array
    weights: Array
    status: Array
    iterations: Array


@jax.jit(static_argnums=(0, 3))
def solve(spec: CriterionSpec, g: Array, counts: Array | None, method: Method = "auto") -> Solution:
    """Solve for an (n, q) array."""
    options = SolverOptions(spec.contrast, get_rank_tolerance(g.dtype), method)
    g, counts = _prepare_inputs(spec, g, counts)
    raised_counts = _raise_tiny_counts(spec, counts)
    dual = autodiff.compute_solution(options, g, raised_counts)
    is_converged = dual.status == Status.CONVERGED
    if counts is not None and raised_counts is not None:
        # A row that bounds the multiplier has a weight that does not vanish with its count.
        counts = jnp.where(dual.weights > MIN_BOUNDING_WEIGHT, raised_counts, counts)
    mass = jnp.where(is_converged, multiply_by_counts(counts, dual.weights), 0.0)
    multiplier = dual.multiplier[: g.shape[1]]
    return Solution(
        _compute_etel_log_ratio(dual, g, counts) if spec.scored_by_likelihood else dual.log_ratio,
        # By convention exponential tilting has p ∝ exp(λ·g), the opposite of the family's sign.
        -multiplier if spec.contrast is get_power_contrast(-1.0) else multiplier,
        mass / jnp.where(is_converged, sum_rows(mass), 1.0),
        dual.status,
        dual.iterations,
    )


@jax.jit(static_argnums=(0, 3))
def compute_log_ratio(
    spec: CriterionSpec, g: Array, counts: Array | None, method: Method = "auto"
) -> tuple[Array, Array]:
    """Return only the log ratio and the status."""
    if spec.scored_by_likelihood:
        solution = solve(spec, g, counts, method)
        return solution.log_ratio, solution.status
    options = SolverOptions(spec.contrast, get_rank_tolerance(g.dtype), method)
    g, counts = _prepare_inputs(spec, g, counts)
    return autodiff.compute_optimum(options, g, _raise_tiny_counts(spec, counts))


def append_pseudo_row(
    g: Array, counts: Array | None, adjustment_level: Array
) -> tuple[Array, Array | None]:
    """Append the row −`adjustment_level`·ḡ, so that zero is inside the hull."""
    row_counts = jnp.ones(len(g)) if counts is None else counts
    mean = contract_rows(mask_zero_count_rows(counts, g.T), row_counts) / sum_rows(row_counts)
    g = jnp.vstack([g, -adjustment_level * mean])
    return g, None if counts is None else jnp.append(counts, 1.0)


def _prepare_inputs(
    spec: CriterionSpec, g: Array, counts: Array | None
) -> tuple[Array, Array | None]:
    g = g.reshape(len(g), -1).astype(jnp.float64)
    counts = None if counts is None else counts.astype(jnp.float64)
    if not spec.adjusted:
        return g, counts
    sample_size = compute_sample_size(len(g), counts)
    return append_pseudo_row(g, counts, jnp.maximum(1.0, jnp.log(sample_size) / 2))


def _raise_tiny_counts(spec: CriterionSpec, counts: Array | None) -> Array | None:
    """For EL, raise each positive count to `MIN_COUNT` times min(1, max(counts)).

    A row with count c can have a slack of about c, which Newton's method cannot resolve below the
    rounding error. The row's term in the log ratio is about c·log c, so the change is negligible.
    """
    if counts is None or spec.contrast is not EL:
        return counts
    minimum = MIN_COUNT * jnp.minimum(max_rows(counts), 1.0)
    return counts + lax.stop_gradient(jnp.where((counts > 0) & (counts < minimum), minimum, 0.0))


def _compute_etel_log_ratio(dual: DualSolution, g: Array, counts: Array | None) -> Array:
    """Return Σ cᵢ log uᵢ at uᵢ = exp(−slackᵢ), from the slack, because uᵢ may underflow."""
    is_converged = dual.status == Status.CONVERGED
    columns = jnp.where(is_converged, mask_zero_count_rows(counts, g.T), 0.0)
    slack = mask_zero_count_rows(counts, dual.multiplier[:-1] @ columns + dual.multiplier[-1])
    # Σ cᵢ (uᵢ − 1) is zero. Including it makes every term non-negative, so none cancel.
    terms = multiply_by_counts(counts, jnp.expm1(-slack) + slack)
    log_ratio = 0.0 - sum_rows(jnp.where(is_converged, terms, 0.0))
    return jnp.where(is_converged, log_ratio, lax.stop_gradient(dual.log_ratio))

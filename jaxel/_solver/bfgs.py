"""BFGS on the dual, started from the inverse Gram matrix, with a certificate of convergence.

The update is that of Nocedal and Wright (2006), Numerical Optimization, section 6.1.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxel._solver.contrasts import EL, Contrast
from jaxel._solver.dual import (
    EPS,
    RUNNING,
    DualSolution,
    Status,
    append_normalisation_constraint,
    compute_residual,
    multiply_by_counts,
)
from jaxel._solver.linalg import MAX_INFLATION, compute_variance_inflations, invert_gram
from jaxel._solver.reductions import (
    compute_gram_and_sums,
    compute_inner_products,
    compute_sample_size,
    contract_rows,
    min_rows,
    sum_divergence,
    sum_logs,
)

MAX_ITERATIONS = 50
# A problem with more entries than MIN_SIZE_FOR_EARLY_FALLBACK falls back to Newton's method if a
# step is rejected at or after iteration MAX_BACKTRACK_ITERATION.
MIN_SIZE_FOR_EARLY_FALLBACK = 20_000
MAX_BACKTRACK_ITERATION = 6
MAX_MULTIPLIER_NORM_SQUARED = 1e8  # of λᵀGλ; above it, zero is near the boundary of the hull
MAX_SLOPE_REVERSAL = 2  # a trial's slope along the step must be at least −2 times the initial one
VALUE_TOLERANCE = 1e-12
MULTIPLIER_TOLERANCE = 3e-8
ROUNDING_ERROR_FACTOR = 100  # safety factor on the estimated rounding error of rᵀG⁻¹r


class _Problem(NamedTuple):
    """The loop's constants."""

    contrast: Contrast
    columns: Array
    counts: Array | None
    sample_size: Array | int
    gram: Array
    inverse_gram: Array
    min_count: Array | float  # the minimum non-zero count
    rounding_error: Array  # of rᵀG⁻¹r, where r is the gradient


class _State(NamedTuple):
    """The loop's variables. All are float64, so that they pack into one vector."""

    trial: Array  # the multiplier to evaluate next
    step: Array  # from the last accepted multiplier to `trial`
    gradient: Array  # at the last accepted multiplier
    inverse_hessian: Array
    iterations: Array
    status: Array


def solve_bfgs(
    contrast: Contrast, rank_tolerance: float, columns: Array, counts: Array | None
) -> DualSolution:
    """Solve a well-conditioned problem. Any status but CONVERGED means only "not certified"."""
    columns = append_normalisation_constraint(contrast, columns)
    problem, initial = _initialise_problem(contrast, rank_tolerance, columns, counts)
    packed, unpack = ravel_pytree(initial)
    packed, weights = lax.while_loop(
        lambda carry: unpack(carry[0]).status == RUNNING,
        lambda carry: _run_iteration(problem, unpack, carry[0]),
        (packed, jnp.ones_like(columns[0])),
    )
    final = unpack(packed)
    return DualSolution(
        _compute_log_ratio(problem, final, weights),
        final.trial,
        weights,
        jnp.ones_like(initial.step, bool),
        final.status.astype(jnp.int32),
        final.iterations.astype(jnp.int32),
    )


def _initialise_problem(
    contrast: Contrast, rank_tolerance: float, columns: Array, counts: Array | None
) -> tuple[_Problem, _State]:
    """Return the loop's constants, and a state whose trial is the Newton step from λ = 0."""
    sample_size = compute_sample_size(columns.shape[1], counts)
    gram, sums = compute_gram_and_sums(columns, counts)
    inverse = invert_gram(gram)
    min_count = 1.0 if counts is None else min_rows(jnp.where(counts == 0, jnp.inf, counts))
    inflation = jnp.where(min_count > 0, compute_variance_inflations(gram, inverse).sum(), jnp.inf)
    rounding_error = ROUNDING_ERROR_FACTOR * EPS**2 * sample_size * inflation
    gradient = compute_residual(contrast, sums, sample_size)
    step = (inverse * gradient).sum(1)
    status = _select_running_status(inflation < min(MAX_INFLATION, rank_tolerance**-2))
    return (
        _Problem(contrast, columns, counts, sample_size, gram, inverse, min_count, rounding_error),
        _State(step, step, gradient, inverse, jnp.float64(0), status),
    )


def _run_iteration(
    problem: _Problem, unpack: Callable[[Array], _State], packed: Array
) -> tuple[Array, Array]:
    """Evaluate the trial multiplier. Return the next packed state and the trial's weights.

    On a CPU, XLA's scheduling overhead for a long loop body exceeds the cost of a small solve. The
    state is packed, and its update is inside a branch, so that the body has few operations.
    """
    contrast, columns, state = problem.contrast, problem.columns, unpack(packed)
    weights = contrast.weight(contrast.origin + compute_inner_products(state.trial, columns))
    moments = contract_rows(columns, multiply_by_counts(problem.counts, weights))
    gradient = compute_residual(contrast, moments, problem.sample_size)
    bound = None if contrast is EL else _bound_inverse_curvature(contrast, weights)
    # False if the trial is outside the domain (NaN), or so near a pole that the slope diverges.
    is_acceptable = (state.step * (gradient + MAX_SLOPE_REVERSAL * state.gradient)).sum() >= 0
    accept_step = functools.partial(_accept_step, problem, gradient, bound)
    packed = lax.cond(
        is_acceptable,
        lambda packed: ravel_pytree(accept_step(unpack(packed)))[0],
        lambda packed: ravel_pytree(_halve_step(problem, unpack(packed)))[0],
        packed,
    )
    return packed, weights


def _accept_step(
    problem: _Problem, gradient: Array, inverse_curvature_bound: Array | None, state: _State
) -> _State:
    status = _check_convergence(problem, state, gradient, inverse_curvature_bound)
    gradient_change = state.gradient - gradient
    inverse_hessian = _update_inverse_hessian(state.inverse_hessian, state.step, gradient_change)
    step = jnp.where(status == RUNNING, (inverse_hessian * gradient).sum(1), 0.0)
    return _State(state.trial + step, step, gradient, inverse_hessian, state.iterations + 1, status)


def _halve_step(problem: _Problem, state: _State) -> _State:
    is_large = problem.columns.size > MIN_SIZE_FOR_EARLY_FALLBACK
    within_limits = state.iterations < (MAX_BACKTRACK_ITERATION if is_large else MAX_ITERATIONS)
    return state._replace(
        trial=state.trial - state.step / 2,
        step=state.step / 2,
        iterations=state.iterations + 1,
        status=_select_running_status(within_limits),
    )


def _check_convergence(
    problem: _Problem, state: _State, gradient: Array, inverse_curvature_bound: Array | None
) -> Array:
    """Return the status of `state.trial`, with no reduction over rows.

    With r = `gradient`, rᵀG⁻¹r · `inverse_curvature_bound` bounds both the squared Newton decrement
    and the squared relative change of the weights that would satisfy the constraints exactly. If it
    is below `VALUE_TOLERANCE`, zero is inside the hull and the log ratio is accurate.
    """
    min_count = problem.min_count
    error = (problem.inverse_gram * gradient * gradient[:, None]).sum()
    multiplier_norm_squared = (problem.gram * state.trial * state.trial[:, None]).sum()
    if inverse_curvature_bound is None:  # for EL, max (1 + λ·gᵢ)², and (λ·gᵢ)² ≤ λᵀGλ / min_count
        inverse_curvature_bound = 2 + 2 * multiplier_norm_squared / min_count
    is_certified = (error * inverse_curvature_bound <= VALUE_TOLERANCE * min_count) & (
        error <= MULTIPLIER_TOLERANCE**2 * multiplier_norm_squared + problem.rounding_error
    )
    within_limits = (multiplier_norm_squared < MAX_MULTIPLIER_NORM_SQUARED * min_count) & (
        state.iterations < MAX_ITERATIONS
    )
    status = jnp.where(is_certified, float(Status.CONVERGED), float(RUNNING))
    return jnp.where(within_limits, status, float(Status.NOT_CONVERGED))


def _select_running_status(is_running: Array) -> Array:
    return jnp.where(is_running, float(RUNNING), float(Status.NOT_CONVERGED))


def _bound_inverse_curvature(contrast: Contrast, weights: Array) -> Array:
    if contrast.signed:
        return jnp.ones(())
    return 1 / min_rows(jnp.minimum(contrast.curvature(weights), weights**2))


def _update_inverse_hessian(inverse_hessian: Array, step: Array, gradient_change: Array) -> Array:
    """Apply the BFGS update in the symmetric form H + s·vᵀ + v·sᵀ, where s = `step`."""
    step_curvature = (step * gradient_change).sum()
    predicted_step = (inverse_hessian * gradient_change).sum(1)
    step_factor = 1 + (gradient_change * predicted_step).sum() / step_curvature
    correction = (step_factor * step / 2 - predicted_step) / step_curvature
    return inverse_hessian + step[:, None] * correction + correction[:, None] * step


def _compute_log_ratio(problem: _Problem, state: _State, weights: Array) -> Array:
    """Return minus the dual objective, whose error is second order in that of the multiplier."""
    if problem.contrast is EL and problem.counts is None:
        log_ratio = sum_logs(weights)
    else:
        log_ratio = 0.0 - sum_divergence(problem.contrast, problem.counts, weights)
        log_ratio -= (state.trial * state.gradient).sum()
    return jnp.minimum(log_ratio, 0.0)

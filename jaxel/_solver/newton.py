"""Damped, rank-revealing Newton iteration on the dual, for any scale, rank or hull position.

See Owen (2001), Empirical Likelihood, section 3.14, for the dual, and Boyd and Vandenberghe (2004),
Convex Optimization, section 9.5, for damped steps and the Newton decrement.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jaxel._solver.contrasts import EL, Contrast
from jaxel._solver.dual import (
    EPS,
    RUNNING,
    DualSolution,
    Status,
    append_normalisation_constraint,
    compute_residual,
    mask_zero_count_rows,
)
from jaxel._solver.linalg import (
    MAX_INFLATION,
    compute_column_scale,
    compute_variance_inflations,
    invert_gram,
    orthonormalise,
    rescale_direction,
)
from jaxel._solver.reductions import (
    all_rows,
    compute_gram_and_sums,
    compute_inner_products,
    contract_rows,
    max_rows,
    min_rows,
    sum_divergence,
    sum_rows,
)

MAX_ITERATIONS = 400  # a step at most halves a weight, so weight ratios can be about 1e-100
MAX_SIZE_WITHOUT_SHORTCUTS = 2000  # entries of g; up to it, shortcuts only add compile time
MIN_NORMAL = 2.0**-1022  # XLA flushes subnormal numbers to zero
MIN_CURVATURE = 1e-14  # for rows of zero weight, so that a step can make their weight positive

# Rank detection.
RANK_TOLERANCE = 1e-13
MAX_RANK_TOLERANCE = 1e-2
ROUNDING_ERROR_FACTOR = 16  # machine epsilons: the rank tolerance of input narrower than float64
# An outlier can make columns nearly parallel until its weight decreases, so a column may be added
# later. That needs a larger tolerance: unequal weights amplify a dependent column's rounding error.
LATE_RANK_TOLERANCE = 1e-6

# Termination.
STEP_TOLERANCE = 1e-8  # the final step is also applied, which squares this error
STEP_ROUNDING_ERROR = 10 * EPS  # of each slack's change, before division by the minimum pivot
MIN_DECREMENT_REDUCTION = 4  # a decrement that decreases by a smaller factor has stalled
MAX_STALLED_STEP = 1e-2  # relative change of a slack

# Line search.
ARMIJO_DIVISOR = 10  # the two sampled slopes must sum to at least decrement / ARMIJO_DIVISOR
MIN_STEP_LENGTH = 1e-60

# Verification of a result.
KKT_TOLERANCE = 1e-7  # relative error of the constraints and the objective, beyond rounding
KKT_ROUNDING_ERROR = 100 * EPS
GAP_ROUNDING_ERROR = 1000 * EPS
MIN_RELATIVE_COUNT = 1e-13  # the term of a smaller count is below the objective's rounding error

# Separation of zero from the hull.
HULL_TOLERANCE = 1e-13
MIN_POSITIVE_MARGIN = 100  # in units of a row's tolerance
MIN_MARGIN_TOLERANCE = 1e-300  # prevents 0 / 0 for a zero row
MARGIN_SCALE = 2.0**500  # no product of a scaled column and a direction of this size underflows
MIN_RELATIVE_COMPONENT = 1e-11  # smaller components of a direction are rounded to zero
MARGIN_ERROR_FACTOR = 4  # twice the bound on the magnitude of a scaled column's entries


class NewtonState(NamedTuple):
    """The state of the iteration, in terms of the scaled columns."""

    multiplier: Array
    slack: Array  # origin + λ·a, accumulated: near the hull, computing it from λ would cancel
    direction: Array  # of the last step; it separates zero from the rows if status is INFEASIBLE
    is_independent: Array
    decrement: Array  # the squared Newton decrement
    status: Array
    iterations: Array


class _Problem(NamedTuple):
    """The loop's constants."""

    contrast: Contrast
    rank_tolerance: float
    columns: Array
    counts: Array
    sample_size: Array
    max_iterations: int


def get_rank_tolerance(dtype: DTypeLike) -> float:
    """Return the relative distance from the other columns' span at which a column is dependent."""
    epsilon = float(jnp.finfo(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0
    return min(max(ROUNDING_ERROR_FACTOR * epsilon, RANK_TOLERANCE), MAX_RANK_TOLERANCE)


def rescale_columns(columns: Array) -> tuple[Array, Array]:
    """Return the scaled columns and their scales. An entry that underflows keeps its sign."""
    scale = compute_column_scale(columns)
    scaled = columns * scale[:, None]
    return jnp.where(scaled == 0, jnp.sign(columns) * MIN_NORMAL, scaled), scale


def is_valid_problem(columns: Array, counts: Array | None) -> Array:
    """Return whether `columns` is finite, and `counts` non-negative with a finite positive sum."""
    if counts is None:
        return all_rows(jnp.isfinite(columns))
    sample_size = sum_rows(counts)
    has_valid_entries = all_rows(jnp.isfinite(columns)) & all_rows(counts >= 0)
    return has_valid_entries & (sample_size > 0) & (sample_size < jnp.inf)


def solve_newton(
    contrast: Contrast,
    rank_tolerance: float,
    columns: Array,
    counts: Array | None,
    is_active: Array,
) -> DualSolution:
    """Solve any problem. If `is_active` is False, as for a solved batch element, take no steps."""
    is_valid = is_valid_problem(columns, counts)
    has_counts = counts is not None
    # The solution does not depend on the counts' scale, and the log ratio is proportional to it.
    count_scale = 1.0 if counts is None else compute_column_scale(counts[None])[0]
    counts = jnp.ones_like(columns[0]) if counts is None else counts * count_scale
    columns, scale = rescale_columns(columns)

    # EL has a solution if and only if zero is inside the hull, so it tests feasibility for every
    # contrast. A signed contrast needs only the rank.
    max_iterations = 0 if contrast.signed else MAX_ITERATIONS
    is_active = is_active & is_valid
    state = run_newton(EL, rank_tolerance, columns, counts, is_active, max_iterations)
    if contrast is not EL:
        is_feasible = is_active if contrast.signed else state.status == Status.CONVERGED
        state = _solve_after_el(contrast, rank_tolerance, columns, counts, is_feasible, state)
        scale = jnp.append(scale, 1.0)
    elif has_counts:
        state = _reject_stalled_solve(counts, state)

    status = jnp.where(is_valid, state.status, Status.NOT_FINITE).astype(jnp.int32)
    is_converged = status == Status.CONVERGED
    weights = jnp.where(is_converged, contrast.weight(state.slack), 0.0)
    fill_value = jnp.where(status == Status.INFEASIBLE, -jnp.inf, jnp.nan)
    duality_gap = _compute_duality_gap(contrast, counts, weights, state)
    log_ratio = duality_gap - sum_divergence(contrast, counts, weights)
    return DualSolution(
        jnp.where(is_converged, jnp.minimum(log_ratio / count_scale, 0), fill_value),
        jnp.where(is_converged, state.multiplier * scale, 0.0),
        weights,
        is_converged & state.is_independent,
        status,
        state.iterations,
    )


def _solve_after_el(
    contrast: Contrast,
    rank_tolerance: float,
    columns: Array,
    counts: Array,
    is_feasible: Array,
    el_state: NewtonState,
) -> NewtonState:
    """Solve for `contrast` on the columns that are independent in `el_state`."""
    columns = append_normalisation_constraint(contrast, columns * el_state.is_independent[:, None])
    columns = mask_zero_count_rows(counts, columns)
    state = run_newton(contrast, rank_tolerance, columns, counts, is_feasible, MAX_ITERATIONS)
    # The normalisation constraint adds no rank if a linear combination of the columns is constant.
    is_outside_affine_hull = state.is_independent.sum() <= el_state.is_independent.sum()
    is_spurious = state.status == Status.CONVERGED
    is_spurious &= ~_check_kkt_conditions(contrast, columns, counts, state)
    status = jnp.where(is_spurious, Status.NOT_CONVERGED, state.status)
    status = jnp.where(is_outside_affine_hull, Status.INFEASIBLE, status)
    return state._replace(
        status=jnp.where(is_feasible, status, el_state.status),
        iterations=el_state.iterations + state.iterations,
    )


def _reject_stalled_solve(counts: Array, state: NewtonState) -> NewtonState:
    """Set NOT_CONVERGED if `counts` has an extreme range and the EL weights do not sum to 1."""
    has_extreme_range = min_rows(mask_zero_count_rows(counts, counts, jnp.inf)) < MIN_RELATIVE_COUNT
    total_weight = sum_rows(counts / state.slack) / sum_rows(counts)
    is_stalled = has_extreme_range & ~(jnp.abs(total_weight - 1) <= KKT_TOLERANCE)
    is_stalled &= state.status == Status.CONVERGED
    status = jnp.where(is_stalled, jnp.int32(Status.NOT_CONVERGED), state.status)
    return state._replace(status=status)


def _check_kkt_conditions(
    contrast: Contrast, columns: Array, counts: Array, state: NewtonState
) -> Array:
    """Return whether the constraint residual and the duality gap are within `KKT_TOLERANCE`.

    For a large Cressie-Read power, the slack changes of the rows with large weights can cancel to
    zero, which satisfies `STEP_TOLERANCE` away from the optimum.
    """
    weights = mask_zero_count_rows(counts, contrast.weight(state.slack))
    moments = contract_rows(columns, counts * weights)
    residual = compute_residual(contrast, moments, sum_rows(counts))
    magnitudes = contract_rows(jnp.abs(columns), jnp.abs(counts * weights))
    gap_tolerance = KKT_TOLERANCE * jnp.abs(sum_divergence(contrast, counts, weights))
    gap_tolerance += KKT_ROUNDING_ERROR * jnp.abs(state.multiplier) @ magnitudes
    satisfies_constraints = (jnp.abs(residual) <= KKT_TOLERANCE * magnitudes).all()
    return satisfies_constraints & (jnp.abs(state.multiplier @ residual) <= gap_tolerance)


def _compute_duality_gap(
    contrast: Contrast, counts: Array, weights: Array, state: NewtonState
) -> Array:
    """Return the divergence minus the dual objective, or 0 if that is within rounding error.

    With nearly dependent columns the iteration stops early. The error of the divergence is then
    first order in the remaining step, and that of the dual objective is second order.
    """
    offset = 0.0 if contrast.self_normalising else state.multiplier[-1]
    terms = mask_zero_count_rows(counts, offset - weights * (state.slack - contrast.origin))
    gap = contract_rows(counts, terms)
    magnitude = contract_rows(counts, jnp.abs(terms) + jnp.abs(offset) + 1)
    return jnp.where(jnp.abs(gap) > GAP_ROUNDING_ERROR * magnitude, gap, 0.0)


def run_newton(
    contrast: Contrast,
    rank_tolerance: float,
    columns: Array,
    counts: Array,
    is_active: Array,
    max_iterations: int,
) -> NewtonState:
    """Maximise the dual from λ = 0: iteration 0 finds the rank, and `max_iterations` can follow."""
    problem = _Problem(contrast, rank_tolerance, columns, counts, sum_rows(counts), max_iterations)
    zeros = jnp.zeros_like(columns[:, 0])
    slack = jnp.full_like(columns[0], contrast.origin)
    status = jnp.where(is_active, RUNNING, Status.NOT_CONVERGED).astype(jnp.int32)
    initial = NewtonState(zeros, slack, zeros, zeros > 0, zeros[0], status, jnp.zeros_like(status))
    return lax.while_loop(
        lambda state: state.status == RUNNING, functools.partial(_run_iteration, problem), initial
    )


def _run_iteration(problem: _Problem, state: NewtonState) -> NewtonState:
    contrast, columns, counts = problem.contrast, problem.columns, problem.counts
    is_first = state.iterations == 0
    weights = contrast.weight(state.slack)
    curvature = contrast.curvature(weights)
    if contrast.reaches_zero:
        curvature = jnp.maximum(curvature, MIN_CURVATURE)
    direction, pivots = _compute_direction(problem, state, is_first, weights, curvature)
    slack_change = compute_inner_products(direction, columns)
    decrement = contract_rows(counts, curvature * slack_change**2)
    relative_step = _compute_relative_step(contrast, state.slack, slack_change, weights, curvature)
    status = _check_convergence(problem, state, is_first, relative_step, decrement, pivots)

    if contrast is EL:
        # This length keeps every slack positive and increases the objective, with no line search.
        step_length = 1 / (1 - jnp.minimum(min_rows(relative_step), 0))
        is_separating, reported_direction = _check_separation(columns, direction, slack_change)
        status = jnp.where(is_separating, Status.INFEASIBLE, status)
    else:
        step_length = _search_line(contrast, counts, state.slack, slack_change, decrement)
        reported_direction = direction
    step_length = jnp.where(is_first, 0.0, step_length)
    return NewtonState(
        state.multiplier + step_length * direction,
        state.slack + step_length * slack_change,
        reported_direction,
        state.is_independent | (pivots > 0),
        jnp.where(is_first, jnp.inf, decrement),
        status.astype(jnp.int32),
        state.iterations + 1,
    )


def _compute_direction(
    problem: _Problem, state: NewtonState, is_first: Array, weights: Array, curvature: Array
) -> tuple[Array, Array]:
    """Return the Newton direction, and the pivots of the weighted columns."""
    # The rank must not depend on the counts, so the first iteration does not use them.
    hessian_weights = jnp.where(is_first, 1.0, problem.counts * curvature)
    late_tolerance = max(LATE_RANK_TOLERANCE, problem.rank_tolerance**0.5)
    late_threshold = jnp.where(state.is_independent, 0.0, late_tolerance)
    moments = contract_rows(problem.columns, problem.counts * weights)
    gradient = compute_residual(problem.contrast, moments, problem.sample_size)
    threshold = jnp.where(is_first, problem.rank_tolerance, late_threshold)
    return _solve_newton_system(problem.columns, hessian_weights, gradient, threshold)


def _solve_newton_system(
    columns: Array, hessian_weights: Array, gradient: Array, threshold: Array
) -> tuple[Array, Array]:
    """Return H⁻¹·`gradient` and the pivots, where H is the weighted Gram matrix of `columns`."""

    def solve_by_orthogonalisation() -> tuple[Array, Array]:
        basis = orthonormalise(columns * jnp.sqrt(hessian_weights), threshold)
        return basis.solve(gradient), basis.pivots

    if columns.size <= MAX_SIZE_WITHOUT_SHORTCUTS:
        return solve_by_orthogonalisation()
    # Orthogonalisation reads the rows several times per column; the Gram matrix reads them once.
    gram, _ = compute_gram_and_sums(columns, hessian_weights)
    inverse = invert_gram(gram)
    inflations = compute_variance_inflations(gram, inverse).sum(0)
    return lax.cond(
        inflations.sum() < jnp.minimum(MAX_INFLATION, threshold.max() ** -2),
        lambda: (inverse @ gradient, inflations**-0.5),
        solve_by_orthogonalisation,
    )


def _compute_relative_step(
    contrast: Contrast, slack: Array, slack_change: Array, weights: Array, curvature: Array
) -> Array:
    """Return each row's change relative to its slack, plus that of its weight if origin is 0."""
    if contrast.origin:
        return slack_change / slack
    return slack_change * (1 / (1 + jnp.abs(slack)) + curvature / (1 + jnp.abs(weights)))


def _check_convergence(
    problem: _Problem,
    state: NewtonState,
    is_first: Array,
    relative_step: Array,
    decrement: Array,
    pivots: Array,
) -> Array:
    """Return CONVERGED if the step is negligible, or `decrement` stalls at its rounding error."""
    max_step = max_rows(jnp.abs(relative_step))
    min_pivot = jnp.where(pivots > 0, pivots, 1.0).min()
    rounding_error = problem.sample_size * (STEP_ROUNDING_ERROR / min_pivot) ** 2
    is_stalled = (decrement <= rounding_error) & (
        decrement >= state.decrement / MIN_DECREMENT_REDUCTION
    )
    # A small relative step proves that positive weights exist that satisfy the constraints.
    is_stalled &= (max_step < MAX_STALLED_STEP) | problem.contrast.reaches_zero
    has_failed = (state.iterations >= problem.max_iterations) | ~jnp.isfinite(decrement)
    status = jnp.where(has_failed, Status.NOT_CONVERGED, RUNNING)
    is_converged = ~is_first & (is_stalled | (max_step < STEP_TOLERANCE))
    return jnp.where(is_converged, int(Status.CONVERGED), status)


def _search_line(
    contrast: Contrast, counts: Array, slack: Array, slack_change: Array, decrement: Array
) -> Array:
    """Halve the step length until a lower bound on the increase satisfies the Armijo condition.

    The bound uses directional derivatives, because differences of the objective would cancel.
    """
    weights = contrast.weight(slack)

    def compute_slope(length: Array) -> Array:
        weight_change = contrast.weight(slack + length * slack_change) - weights
        return decrement + contract_rows(counts, weight_change * slack_change)

    def needs_backtracking(length: Array) -> Array:
        # The dual is concave, so the increase is at least `length` times the mean of these slopes.
        slope_sum = compute_slope(length / 2) + compute_slope(length)
        return ~(slope_sum >= decrement / ARMIJO_DIVISOR) & (length > MIN_STEP_LENGTH)

    return lax.while_loop(needs_backtracking, lambda length: length / 2, jnp.ones_like(decrement))


def compute_scaled_margins(columns: Array, direction: Array) -> Array:
    """Return gᵢ·direction / tolᵢ, where tolᵢ = `HULL_TOLERANCE`·Σⱼ|gᵢⱼ·directionⱼ|."""
    direction = rescale_direction(direction) * MARGIN_SCALE
    tolerances = HULL_TOLERANCE * jnp.abs(direction[:, None] * columns).sum(0)
    return direction @ columns / jnp.maximum(tolerances, MIN_MARGIN_TOLERANCE)


def _is_separating(margins: Array) -> Array:
    return (min_rows(margins) >= -1) & (max_rows(margins) > MIN_POSITIVE_MARGIN)


def _check_separation(columns: Array, direction: Array, products: Array) -> tuple[Array, Array]:
    """Return `(is_separating, direction)`, given `products` = gᵢ·direction.

    A direction separates zero from the hull if every scaled margin is at least −1 and one exceeds
    `MIN_POSITIVE_MARGIN`. If `direction` does not, it is rounded and tested again.
    """
    min_component = MIN_RELATIVE_COMPONENT * jnp.abs(direction).max()

    def check_margins() -> tuple[Array, Array]:
        # If a face is parallel to an axis, the other components converge to zero but stay non-zero.
        rounded = jnp.where(jnp.abs(direction) > min_component, direction, 0.0)
        margins = [compute_scaled_margins(columns, vector) for vector in (direction, rounded)]
        is_separating, is_rounded_separating = map(_is_separating, margins)
        return is_separating | is_rounded_separating, jnp.where(is_separating, direction, rounded)

    if columns.size <= MAX_SIZE_WITHOUT_SHORTCUTS:
        return check_margins()
    # Rounding the direction cannot make a product below this bound non-negative.
    has_negative_margin = min_rows(products) < -MARGIN_ERROR_FACTOR * len(columns) * min_component
    return lax.cond(has_negative_margin, lambda: (jnp.bool(False), direction), check_margins)

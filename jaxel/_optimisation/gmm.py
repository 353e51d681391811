"""Find where the estimating equations balance, and on what scale, from any position.

This is iterated GMM (Hansen, Heaton and Yaron 1996) by Gauss-Newton steps. It needs no solve, so it
works outside the convex hull. Its Jacobians are secants across about one standard error, so it
works at any scale and for discontinuous equations. It does not seek the posterior's mode, which in
a hierarchical model is in a funnel.

Steps and gradients are whitened: their unit of length is a column of the covariance factor.
"""

import enum
from typing import NamedTuple

from jaxel._density.information import (
    compute_moment_scale,
    compute_moment_sums,
    compute_whitener,
)
from jaxel._density.log_density import LogDensity
from jaxel._runtime.arrays import (
    AnyArray,
    compute_norms,
    get_namespace,
    ignore_float_errors,
    multiply_vectors,
    replace_non_finite,
    run_loop,
)

MAX_ITERATIONS = 90
MAX_DISTANT_ITERATIONS, LAST_DIAGONAL_ITERATION = 2, 60  # see Phase
MAX_HALVINGS = 24
MIN_BRACKET_WIDTH = 0.02  # of a line search, as a change in the whitened sums
PRIOR_WEIGHT = 1e-3  # of the base log density in the objective; it keeps the search off the bounds
MAX_MAGNITUDE = 1e100  # of a whitened sum or gradient, so that its square is finite
MIN_PREDICTED_DECREASE = 1e-6  # below it, no line search is made
MAX_OBJECTIVE_INCREASE = 0.5
ACCEPTED_SLOPE_RATIOS = (-0.5, 0.9)  # of the slope after a step to the slope before it
RANK_TOLERANCE, MIN_EIGENVALUE, RIDGE = 1e-13, 1e-20, 1e-12
MAX_CONSTRAINED_STEP = 2.0  # on a log or logit scale, plus half the distance from zero
CONVERGED_STEP_LENGTH = 0.1
NON_FINITE_SHRINKAGE = 1e-2  # of a secant whose end is not finite

# Bounds on the eigenvalues of the whitened precision, which are 1 when the factor is right.
CONVERGED_EIGENVALUES = (0.3, 3.0)
DAMPED_EIGENVALUES = (0.2, 5.0)
MIN_DAMPED_LOG_EIGENVALUE = 0.5
SATURATED_EIGENVALUE = 4.0
RESCALING_EIGENVALUES = (1e-2, 1e8)
MAX_STATIONARY_EIGENVALUE = 1e4
# A secant across tied observations has the same eigenvalue at any length. It shrinks faster, to
# find any structure within the ties, and the search ends when it reaches rounding error.
REPEATED_EIGENVALUE_TOLERANCE, TIE_SHRINKAGE, MAX_TIE_COUNT = 1e-6, 0.03, 10


class Phase(enum.IntEnum):
    """Far from the data the columns can be nearly constant, and efficient weighting then stalls.

    Such a search weights each equation on its own until it converges, and then resumes.
    """

    EFFICIENT = 0
    DIAGONAL = 1
    EFFICIENT_AGAIN = 2
    CONVERGED = 3


class GMMState(NamedTuple):
    """A batch of searches."""

    position: AnyArray
    covariance_factor: AnyArray
    objective: AnyArray  # the score statistic; NaN where the model is not finite
    phase: AnyArray
    iteration_count: AnyArray
    max_eigenvalue: AnyArray
    tie_count: AnyArray  # of the iterations that repeated a large eigenvalue

    @property
    def has_converged(self) -> AnyArray:
        """Whether both the position and the covariance factor stopped changing."""
        return self.phase == Phase.CONVERGED


class _Linearisation(NamedTuple):
    whitener: AnyArray
    scores: AnyArray  # the whitened sums
    jacobian: AnyArray  # of the scores, (member, parameter, equation)
    prior_gradient: AnyArray
    prior_precision: AnyArray
    is_secant_finite: AnyArray  # by parameter
    is_centre_finite: AnyArray
    sample_size: AnyArray

    @property
    def is_usable(self) -> AnyArray:
        return self.is_centre_finite & self.is_secant_finite.all(1)


class _LineSearch(NamedTuple):
    lower: AnyArray  # the longest acceptable length so far
    upper: AnyArray
    objective: AnyArray  # at `lower`
    halving_count: AnyArray
    is_running: AnyArray


@ignore_float_errors
def run_gmm(
    density: LogDensity,
    positions: AnyArray,
    covariance_factor: AnyArray | None = None,
    prior_weight: float = PRIOR_WEIGHT,
    optimise_free_directions: bool = False,
) -> GMMState:
    """Search from each position, with secants that start at `covariance_factor` or at 1.

    With `optimise_free_directions`, the directions that the equations do not determine go to the
    mode of the base log density.
    """
    xp, (member_count, size) = get_namespace(positions), positions.shape

    def is_running(state: GMMState) -> AnyArray:
        return (
            ~state.has_converged
            & ~xp.isnan(state.objective)
            & (state.iteration_count < MAX_ITERATIONS)
            & (state.tie_count < MAX_TIE_COUNT)
        )

    def step(state: GMMState, is_active: AnyArray) -> GMMState:
        model = _linearise(density, state, is_active)
        descent = prior_weight * model.prior_gradient - multiply_vectors(
            model.jacobian, model.scores
        )
        direction = _compute_direction(model, prior_weight, descent, optimise_free_directions)
        direction = _limit_constrained_step(density, state, direction)
        search = _search_line(density, state, model, prior_weight, direction, descent, is_active)
        return _update_state(state, model, search.lower[:, None] * direction, search.objective)

    factor = xp.eye(size) if covariance_factor is None else covariance_factor
    zeros = xp.zeros(member_count, int)
    factors = xp.broadcast_to(factor, (member_count, size, size))
    initial = GMMState(positions, factors, 0.0 * zeros, zeros, zeros, 0.0 * zeros, zeros)
    return run_loop(is_running, step, initial)


def _linearise(density: LogDensity, state: GMMState, is_active: AnyArray) -> _Linearisation:
    xp, size = get_namespace(state.position), state.position.shape[1]
    scale = compute_moment_scale(density, state.position, is_active)
    diagonal = scale.column_scales[:, None] * xp.eye(scale.sums.shape[1])
    whitener = xp.where(
        (state.phase == Phase.DIAGONAL)[:, None, None], diagonal, compute_whitener(scale)[0]
    )
    axes = state.covariance_factor.mT
    offsets = xp.concatenate([axes, -axes, xp.zeros_like(axes[:, :1])], axis=1)
    sums, gradients = compute_moment_sums(density, state.position[:, None] + offsets, is_active)
    scores, gradients = sums @ whitener.mT, gradients @ state.covariance_factor
    is_finite = (abs(scores) < MAX_MAGNITUDE).all(2) & (abs(gradients) < MAX_MAGNITUDE).all(2)
    is_usable = is_finite.all(1)[:, None, None]
    jacobian = xp.where(is_usable, scores[:, :size] - scores[:, size:-1], 0.0) / 2
    hessian = xp.where(is_usable, gradients[:, size:-1] - gradients[:, :size], 0.0) / 2
    values, vectors = xp.linalg.eigh((hessian + hessian.mT) / 2)
    return _Linearisation(
        whitener,
        scores[:, -1],
        jacobian,
        gradients[:, -1],
        (vectors * abs(values)[:, None]) @ vectors.mT,
        is_finite[:, :size] & is_finite[:, size:-1],
        is_finite[:, -1],
        scale.sample_size,
    )


def _compute_direction(
    model: _Linearisation, prior_weight: float, descent: AnyArray, optimise_free_directions: bool
) -> AnyArray:
    """The Gauss-Newton step, within the span of the Jacobian unless `optimise_free_directions`."""
    xp = get_namespace(descent)
    precision, damping = model.jacobian @ model.jacobian.mT, prior_weight * model.prior_precision
    if optimise_free_directions:
        values, vectors = xp.linalg.eigh(precision + damping)
        inverse_curvatures = 1 / (xp.maximum(values, 0.0) + RIDGE)
    else:
        values, vectors = xp.linalg.eigh(precision)
        is_determined = values > RANK_TOLERANCE * values[:, -1:] + MIN_EIGENVALUE
        curvatures = values + (vectors * (damping @ vectors)).sum(1)
        inverse_curvatures = xp.where(is_determined, 1 / curvatures, 0.0)
    direction = multiply_vectors(
        vectors, multiply_vectors(vectors.mT, descent) * inverse_curvatures
    )
    return xp.where(model.is_usable[:, None], direction, 0.0)


def _limit_constrained_step(density: LogDensity, state: GMMState, direction: AnyArray) -> AnyArray:
    """On the log or logit scale of a constraint, the linearisation holds only for short steps."""
    step = abs(multiply_vectors(state.covariance_factor, direction)) * density.is_constrained
    relative_step = step / (MAX_CONSTRAINED_STEP + abs(state.position) / 2)
    return direction / get_namespace(direction).maximum(relative_step.max(1, keepdims=True), 1.0)


def _search_line(
    density: LogDensity,
    state: GMMState,
    model: _Linearisation,
    prior_weight: float,
    direction: AnyArray,
    descent: AnyArray,
    is_active: AnyArray,
) -> _LineSearch:
    """Bisect on the sign of the slope, which crosses a step function's constant pieces too."""
    xp = get_namespace(direction)
    step = multiply_vectors(state.covariance_factor, direction)
    score_change = multiply_vectors(model.jacobian.mT, direction)
    initial_slope, initial_objective = (direction * descent).sum(1), (model.scores**2).sum(1)
    min_ratio, max_ratio = ACCEPTED_SLOPE_RATIOS

    def bisect(search: _LineSearch, is_active: AnyArray) -> _LineSearch:
        is_first = search.halving_count == 0
        length = xp.where(is_first, search.upper, (search.lower + search.upper) / 2)
        points = (state.position + length[:, None] * step)[:, None]
        sums, gradients = compute_moment_sums(density, points, is_active)
        scores = multiply_vectors(model.whitener, sums[:, 0])
        slope = prior_weight * (gradients[:, 0] * step).sum(1) - (score_change * scores).sum(1)
        ratio, objective = slope / initial_slope, (scores**2).sum(1)
        is_acceptable = (ratio > min_ratio) & (
            objective <= initial_objective + MAX_OBJECTIVE_INCREASE
        )
        is_finished = is_acceptable & (is_first | (ratio < max_ratio))
        width = (search.upper - search.lower) * compute_norms(score_change)
        is_finished |= (width < MIN_BRACKET_WIDTH) & (width > 0) & (objective < xp.inf)
        return _LineSearch(
            xp.where(is_acceptable, length, search.lower),
            xp.where(is_acceptable, search.upper, length),
            xp.where(is_acceptable, objective, search.objective),
            search.halving_count + 1,
            ~is_finished & (search.halving_count < MAX_HALVINGS),
        )

    zeros, is_needed = xp.zeros(len(step)), is_active & (initial_slope > MIN_PREDICTED_DECREASE)
    initial = _LineSearch(zeros, zeros + 1, initial_objective, zeros, is_needed)
    return run_loop(lambda search: search.is_running, bisect, initial)


def _update_state(
    state: GMMState, model: _Linearisation, step: AnyArray, objective: AnyArray
) -> GMMState:
    xp = get_namespace(step)
    precision = model.jacobian @ model.jacobian.mT + model.prior_precision
    values, vectors = xp.linalg.eigh(replace_non_finite(precision))
    is_tied = _detect_ties(state, values[:, -1], model.sample_size)
    is_tied_axis = is_tied[:, None] & (values == values[:, -1:])
    rescaling = xp.where(is_tied_axis, TIE_SHRINKAGE, _compute_rescaling(values))
    rescaled = state.covariance_factor @ vectors * rescaling[:, None]
    narrowed = (
        state.covariance_factor
        * xp.where(model.is_secant_finite, 1.0, NON_FINITE_SHRINKAGE)[:, None]
    )
    is_stationary = model.is_usable & (values[:, -1] < MAX_STATIONARY_EIGENVALUE)
    is_stationary &= compute_norms(step) < CONVERGED_STEP_LENGTH
    has_converged = is_stationary & _is_within(values, CONVERGED_EIGENVALUES)
    # The objective is at most the sample size, which it reaches where a column is constant.
    is_stalled = (objective > model.sample_size / 2) & (
        is_stationary | (state.iteration_count >= MAX_DISTANT_ITERATIONS)
    )
    first_phase = xp.where(
        is_stalled, Phase.DIAGONAL, xp.where(has_converged, Phase.CONVERGED, Phase.EFFICIENT)
    )
    later_phase = state.phase + (has_converged | (state.iteration_count == LAST_DIAGONAL_ITERATION))
    return GMMState(
        state.position + multiply_vectors(state.covariance_factor, step),
        xp.where(model.is_usable[:, None, None], rescaled, narrowed),
        xp.where(model.is_centre_finite, objective, xp.nan),
        xp.where(state.phase == Phase.EFFICIENT, first_phase, later_phase),
        state.iteration_count + 1,
        values[:, -1],
        state.tie_count + is_tied,
    )


def _detect_ties(state: GMMState, max_eigenvalue: AnyArray, sample_size: AnyArray) -> AnyArray:
    """An eigenvalue near the sample size repeats for another reason: its secant spans all rows."""
    is_repeated = abs(max_eigenvalue / state.max_eigenvalue - 1) < REPEATED_EIGENVALUE_TOLERANCE
    is_large = max_eigenvalue > CONVERGED_EIGENVALUES[1]
    return is_repeated & is_large & (max_eigenvalue < sample_size / 2)


def _compute_rescaling(eigenvalues: AnyArray) -> AnyArray:
    """The factor on each principal axis that moves its eigenvalue towards 1."""
    xp, (smallest, largest) = get_namespace(eigenvalues), RESCALING_EIGENVALUES
    # Secants that are too long saturate and look alike, so those shrink before any grows.
    minimum = xp.where(eigenvalues[:, -1:] > SATURATED_EIGENVALUE, 1.0, smallest)
    # Near the right length, move half way, because the secants of a step function are noisy.
    is_damped = _is_within(eigenvalues, DAMPED_EIGENVALUES)
    is_damped &= abs(xp.log(eigenvalues)).max(1) > MIN_DAMPED_LOG_EIGENVALUE
    clipped = xp.minimum(xp.maximum(eigenvalues, minimum), largest)
    return clipped ** xp.where(is_damped, -0.25, -0.5)[:, None]


def _is_within(eigenvalues: AnyArray, bounds: tuple[float, float]) -> AnyArray:
    return (eigenvalues[:, 0] > bounds[0]) & (eigenvalues[:, -1] < bounds[1])

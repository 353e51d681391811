"""Follow the profile likelihood along a line of constraint values, by continuation.

Each step is a Newton step on the square root of the statistic, which is nearly linear in the
constraint's value, safeguarded by bisection.
"""

from typing import NamedTuple

from jaxel._optimisation.minimisation import PROFILE_TOLERANCE, minimise
from jaxel._optimisation.problem import Constraint, Minimum, OptimisationProblem
from jaxel._runtime.arrays import (
    AnyArray,
    compute_norms,
    get_namespace,
    ignore_float_errors,
    run_loop,
    select_members,
)
from jaxel._solver.dual import RUNNING, Status

MAX_STEPS = 200
MAX_NEWTON_STEPS = 30
MAX_DISTANCE = 1e9  # standard errors; an interval that reaches it is unbounded
STATISTIC_TOLERANCE = 1e-7
DISTANCE_RESOLUTION = 1e-10
# With discontinuous equations and nuisance parameters, each minimum is known to a few digits only.
COARSE_DISTANCE_RESOLUTION = 1e-3
MAX_GROWTH, MAX_NON_SMOOTH_GROWTH = 8.0, 1.5  # of the distance in one step
STEP_SHRINKAGE = 3.0  # after a start that failed
MIN_DECLINE, MIN_DECLINING_STEP = 1e-6, 1e-3
MIN_BARRIER_RATIO = 1e3
MIN_POSITIVE = 1e-300


class ProfileLine(NamedTuple):
    """For each member, the values `constraint.value + t·direction`, with t in standard errors."""

    constraint: Constraint
    direction: AnyArray
    max_distance: AnyArray
    critical_value: AnyArray  # of the statistic; inf to continue to `max_distance`

    def build_constraint(self, distance: AnyArray) -> Constraint:
        """The constraint at t = `distance`."""
        return self.constraint._replace(
            value=self.constraint.value + distance[:, None] * self.direction
        )

    def select_members(self, indices: AnyArray) -> "ProfileLine":
        """The lines of these members, in this order."""
        return ProfileLine(self.constraint.select_members(indices), *(x[indices] for x in self[1:]))


class ProfilePoint(NamedTuple):
    """The farthest point found whose statistic is at most the critical value.

    Its status is CONVERGED at the crossing or the line's end, and INFEASIBLE where the feasible set
    ended first.
    """

    distance: AnyArray
    minimum: Minimum
    status: AnyArray


class _Continuation(NamedTuple):
    point: ProfilePoint
    tangent: AnyArray  # of the minimiser's path, to predict the next start
    trial_distance: AnyArray
    upper_bracket: AnyArray  # the least distance known to be past the critical value
    max_step: AnyArray
    step_count: AnyArray


def compute_statistic(objective: AnyArray, min_objective: AnyArray) -> AnyArray:
    """The likelihood ratio statistic."""
    return get_namespace(objective).maximum(2 * (objective - min_objective), 0.0)


def linearise_at_centre(
    problem: OptimisationProblem, constraint: Constraint
) -> tuple[AnyArray, AnyArray]:
    """The constraint's left side at the estimate, and its covariance factor."""
    xp = get_namespace(problem.centre)
    values, jacobians = constraint.linearise(xp.tile(problem.centre, (len(constraint.value), 1)))
    return values, jacobians @ problem.covariance_factor


@ignore_float_errors
def follow_profile(
    problem: OptimisationProblem,
    min_objective: AnyArray,
    line: ProfileLine,
    positions: AnyArray,
    is_active: AnyArray,
) -> ProfilePoint:
    """Continue from the minimisers at t = 0 to the critical value or the line's end."""
    xp = get_namespace(positions)
    # Any position below the critical value proves that its constraint's value is inside.
    threshold = xp.where(
        line.critical_value < xp.inf, min_objective + line.critical_value / 2, -xp.inf
    )

    def step(state: _Continuation, is_active: AnyArray) -> _Continuation:
        advance = state.trial_distance - state.point.distance
        starts = state.point.minimum.position + advance[:, None] * state.tangent
        constraint = line.build_constraint(state.trial_distance)
        minimum = minimise(problem, constraint, starts, PROFILE_TOLERANCE, is_active, threshold)
        return _update_continuation(problem, min_objective, line, state, minimum)

    zeros = xp.zeros(len(positions))
    statuses = xp.full(len(positions), Status.INFEASIBLE)
    origin = Minimum(positions, zeros + min_objective, xp.zeros(line.direction.shape), statuses)
    point = ProfilePoint(zeros, origin, xp.where(is_active, RUNNING, statuses))
    first_distance = xp.minimum(line.critical_value**0.5, line.max_distance)
    initial = _Continuation(
        point, xp.zeros(positions.shape), first_distance, zeros + xp.inf, zeros + xp.inf, zeros
    )
    return run_loop(lambda state: state.point.status == RUNNING, step, initial).point


@ignore_float_errors
def _build_test_line(problem: OptimisationProblem, constraint: Constraint) -> ProfileLine:
    """The line from the estimate to each member's null value."""
    xp = get_namespace(problem.centre)
    values, factors = linearise_at_centre(problem, constraint)
    shifts = constraint.value - values
    distances = abs(shifts / xp.maximum(compute_norms(factors), MIN_POSITIVE)).max(1)
    directions = shifts / xp.maximum(distances, MIN_POSITIVE)[:, None]
    return ProfileLine(
        constraint._replace(value=values), directions, distances, xp.full(len(shifts), xp.inf)
    )


@ignore_float_errors
def _read_test_result(line: ProfileLine, point: ProfilePoint) -> Minimum:
    """The minimum at the end of a test line, from the point that `follow_profile` reached.

    Near the hull the objective is a logarithmic barrier, which has risen by less than its slope
    times the distance to the hull. A failure with a far larger product is past the hull.
    """
    xp, minimum = get_namespace(point.distance), point.minimum
    predicted_rise = (line.max_distance - point.distance) * _compute_slope(line, minimum)
    is_past_hull = predicted_rise > MIN_BARRIER_RATIO * (1 + minimum.objective)
    has_converged = point.status == Status.CONVERGED
    status = xp.where(~has_converged & is_past_hull, Status.INFEASIBLE, point.status)
    return minimum._replace(
        objective=xp.where(has_converged, minimum.objective, xp.inf), status=status
    )


def _compute_slope(line: ProfileLine, minimum: Minimum) -> AnyArray:
    return (minimum.multipliers * line.direction).sum(1)


def _update_continuation(
    problem: OptimisationProblem,
    min_objective: AnyArray,
    line: ProfileLine,
    state: _Continuation,
    minimum: Minimum,
) -> _Continuation:
    xp, previous, distance = get_namespace(state.tangent), state.point, state.trial_distance
    advance, slope = distance - previous.distance, _compute_slope(line, minimum)
    statistic = compute_statistic(minimum.objective, min_objective)
    is_below = statistic < line.critical_value
    # A profile that has begun to decline may have crossed the critical value in between.
    is_declining = (slope * advance < -MIN_DECLINE) & (_compute_slope(line, previous.minimum) >= 0)
    is_declining &= (
        is_below & (advance > MIN_DECLINING_STEP * (1 + distance)) & (line.critical_value < xp.inf)
    )
    is_solved = (minimum.status == Status.CONVERGED) & ~is_declining
    is_crossing = is_solved & (abs(statistic - line.critical_value) < STATISTIC_TOLERANCE)
    is_inside = is_crossing | (is_solved & is_below)

    point = select_members(is_inside, ProfilePoint(distance, minimum, previous.status), previous)
    upper_bracket = xp.where(is_solved & ~is_inside, distance, state.upper_bracket)
    max_step = xp.where(
        is_solved, 2 * state.max_step, xp.minimum(state.max_step, advance) / STEP_SHRINKAGE
    )
    secant = (minimum.position - previous.minimum.position) / advance[:, None]
    tangent = xp.where(
        (is_solved & (advance > 0) & problem.is_smooth)[:, None], secant, state.tangent
    )

    root = statistic**0.5
    newton_distance = xp.where(
        is_solved & (state.step_count < MAX_NEWTON_STEPS),
        distance + (line.critical_value**0.5 - root) * root / slope,
        xp.nan,
    )
    trial_distance = _safeguard_distance(problem, newton_distance, point.distance, upper_bracket)
    trial_distance = xp.minimum(
        trial_distance, xp.minimum(point.distance + max_step, line.max_distance)
    )

    is_coarse = not problem.is_smooth and tangent.shape[1] > 1
    resolution = (COARSE_DISTANCE_RESOLUTION if is_coarse else DISTANCE_RESOLUTION) * (
        1 + point.distance
    )
    status = xp.where(state.step_count < MAX_STEPS, RUNNING, Status.NOT_CONVERGED)
    status = xp.where(~is_solved & (max_step < resolution), minimum.status, status)
    has_arrived = (
        is_crossing
        | (is_inside & (distance >= line.max_distance))
        | (upper_bracket - point.distance < resolution)
    )
    point = point._replace(status=xp.where(has_arrived, Status.CONVERGED, status))
    return _Continuation(
        point, tangent, trial_distance, upper_bracket, max_step, state.step_count + 1
    )


def _safeguard_distance(
    problem: OptimisationProblem, newton_distance: AnyArray, lower: AnyArray, upper: AnyArray
) -> AnyArray:
    """The Newton step if it is inside the bracket, and otherwise bisection or expansion."""
    xp = get_namespace(lower)
    limit = xp.minimum(upper, MAX_GROWTH * (lower + 1))
    fallback = xp.where(upper < xp.inf, (lower + upper) / 2, limit)
    if not problem.is_smooth:
        fallback = xp.minimum(fallback, MAX_NON_SMOOTH_GROWTH * lower + 1)
    return xp.where(
        (newton_distance > lower) & (newton_distance < limit), newton_distance, fallback
    )


def minimise_under_null(
    problem: OptimisationProblem, min_objective: AnyArray, constraint: Constraint
) -> Minimum:
    """The restricted minimum, by one step from the estimate or, if that fails, by continuation."""
    xp, line = get_namespace(problem.centre), _build_test_line(problem, constraint)
    starts = xp.tile(problem.centre, (len(constraint.value), 1))
    return _read_test_result(
        line, follow_profile(problem, min_objective, line, starts, xp.ones(len(starts), bool))
    )


def evaluate_null(problem: OptimisationProblem, _: AnyArray, constraint: Constraint) -> Minimum:
    """`minimise_under_null` with no continuation, for a null that determines every parameter."""
    starts = get_namespace(problem.centre).tile(problem.centre, (len(constraint.value), 1))
    return minimise(problem, constraint, starts, PROFILE_TOLERANCE)

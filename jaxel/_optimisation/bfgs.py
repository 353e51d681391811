"""Projected BFGS with a backtracking line search (Nocedal and Wright 2006, chapters 3 and 6).

The objective is infinite outside the convex hull, which the line searches of optax and SciPy cannot
back out of. Coordinates are whitened by the information, so the identity is a good first Hessian.
"""

from typing import NamedTuple

from jaxel._density.evaluation import compute_gradients
from jaxel._density.information import compute_information
from jaxel._optimisation.manifold import ConstraintManifold
from jaxel._optimisation.problem import Constraint, Minimum, OptimisationProblem
from jaxel._runtime.arrays import (
    AnyArray,
    compute_norms,
    get_namespace,
    multiply_vectors,
    run_loop,
    select_members,
    update_members,
)
from jaxel._solver.dual import RUNNING, Status

MAX_EVALUATIONS = 600
MAX_WHITENING_DISTANCE = 4.0  # standard errors from the centre; a farther start is whitened again
ARMIJO_FRACTION = 1e-4
BACKTRACKING_FACTOR = 3.0
MIN_STEP_LENGTH = 1e-12
OBJECTIVE_PRECISION = 1e-11  # relative
# Rounding can hide the last digits of the gradient. With a predicted decrease below this fraction
# of the objective, the value is right, and the search ends after fewer evaluations.
NEGLIGIBLE_DECREASE, MAX_NEGLIGIBLE_EVALUATIONS = 1e-10, 60


class _BFGSState(NamedTuple):
    """Vectors are whitened, and tangent to the manifold."""

    minimum: Minimum
    is_bound_active: AnyArray
    gradient: AnyArray
    inverse_hessian: AnyArray
    direction: AnyArray
    step_length: AnyArray
    evaluation_count: AnyArray


def run_bfgs(
    problem: OptimisationProblem,
    constraint: Constraint,
    positions: AnyArray,
    is_active: AnyArray,
    tolerance: AnyArray,
) -> Minimum:
    """Minimise until the whitened gradient's norm is below `tolerance`·(1 + √objective)."""
    xp, (member_count, size) = get_namespace(positions), positions.shape
    factor, inverse_factor = _choose_whitening(problem, positions, is_active)
    manifold = ConstraintManifold(constraint, problem.bounds, factor)
    identity, constraint_count = xp.eye(size), constraint.value.shape[1]

    def step(state: _BFGSState, is_active: AnyArray) -> _BFGSState:
        is_first, previous = state.evaluation_count == 0, state.minimum
        displacement = state.step_length[:, None] * state.direction
        trial = previous.position + multiply_vectors(factor, displacement)
        if not manifold.is_flat:
            trial = manifold.retract(trial, state.is_bound_active, is_active)
            displacement = multiply_vectors(inverse_factor, trial - previous.position)
        is_defined = ~xp.isnan(trial).any(1)
        log_density, status, gradient = compute_gradients(
            problem.density, trial, is_active & is_defined
        )
        objective, status = -log_density, xp.where(is_defined, status, Status.INFEASIBLE)
        is_accepted = (status == Status.CONVERGED) & (
            is_first | _satisfies_armijo(state, objective)
        )

        gradient = -multiply_vectors(factor.mT, gradient)
        normals, is_bound_active = manifold.find_normals(trial, gradient, is_active & is_accepted)
        multipliers = normals.compute_multipliers(gradient)[:, :constraint_count]
        gradient = normals.project(gradient)
        is_same_manifold = ~is_first & (is_bound_active == state.is_bound_active).all(1)
        inverse_hessian = _update_inverse_hessian(
            state, displacement, gradient, is_same_manifold, identity
        )
        has_converged = compute_norms(gradient) < tolerance * (1 + abs(objective) ** 0.5)
        accepted = _BFGSState(
            Minimum(
                trial, objective, multipliers, xp.where(has_converged, Status.CONVERGED, RUNNING)
            ),
            is_bound_active,
            gradient,
            inverse_hessian,
            -normals.project(multiply_vectors(inverse_hessian, gradient)),
            xp.ones(member_count),
            state.evaluation_count,
        )
        rejected = state._replace(
            minimum=previous._replace(status=xp.where(is_first, status, previous.status)),
            step_length=state.step_length / BACKTRACKING_FACTOR,
        )
        return _apply_limits(select_members(is_accepted, accepted, rejected))

    is_bound_active, zeros = xp.zeros(positions.shape, bool), xp.zeros(positions.shape)
    if manifold.is_flat:  # every later step is tangent to it
        positions = manifold.retract(positions, is_bound_active, is_active)
    status = xp.where(is_active, RUNNING, Status.INFEASIBLE)
    initial = _BFGSState(
        Minimum(positions, xp.full(member_count, xp.inf), xp.zeros(constraint.value.shape), status),
        is_bound_active,
        zeros,
        xp.zeros(factor.shape),
        zeros,
        xp.ones(member_count),
        xp.zeros(member_count, int),
    )
    return run_loop(lambda state: state.minimum.status == RUNNING, step, initial).minimum


def _choose_whitening(
    problem: OptimisationProblem, positions: AnyArray, is_active: AnyArray
) -> tuple[AnyArray, AnyArray]:
    """Each member's covariance factor, and its inverse."""
    xp = get_namespace(positions)
    inverse = xp.linalg.inv(problem.covariance_factor)
    shape = (len(positions), *inverse.shape)
    default = xp.broadcast_to(problem.covariance_factor, shape), xp.broadcast_to(inverse, shape)
    is_distant = is_active & (
        compute_norms((positions - problem.centre) @ inverse.T) > MAX_WHITENING_DISTANCE
    )

    def whiten_locally() -> tuple[AnyArray, AnyArray]:
        information = compute_information(problem.density, positions, is_active=is_distant)
        is_valid = (information.status == Status.CONVERGED)[:, None, None]
        factor = xp.where(is_valid, information.covariance_factor, default[0])
        return factor, xp.linalg.inv(factor)

    return update_members(is_distant, whiten_locally, default)


def _predict_decrease(state: _BFGSState) -> AnyArray:
    return -(state.gradient * state.direction).sum(1)


def _satisfies_armijo(state: _BFGSState, objective: AnyArray) -> AnyArray:
    previous = state.minimum.objective
    required_decrease = ARMIJO_FRACTION * state.step_length * _predict_decrease(state)
    return objective <= previous - required_decrease + OBJECTIVE_PRECISION * (1 + abs(previous))


def _update_inverse_hessian(
    state: _BFGSState,
    displacement: AnyArray,
    gradient: AnyArray,
    is_same_manifold: AnyArray,
    identity: AnyArray,
) -> AnyArray:
    """The BFGS update, where the curvature condition sᵀy > 0 holds on one manifold.

    Elsewhere it restarts with a gradient step at least twice as long as the last step.
    """
    xp, change = get_namespace(gradient), gradient - state.gradient
    curvature = (displacement * change).sum(1, keepdims=True)
    image = multiply_vectors(state.inverse_hessian, change)
    half = (
        (1 + (change * image).sum(1, keepdims=True) / curvature) * displacement / 2 - image
    ) / curvature
    correction = displacement[..., None] * half[:, None]
    is_valid = (is_same_manifold & (curvature[:, 0] > 0))[:, None, None]
    expansion = xp.fmax(2 * compute_norms(displacement) / compute_norms(gradient), 1.0)
    expansion = xp.where(state.evaluation_count == 0, 1.0, expansion)
    return xp.where(
        is_valid,
        state.inverse_hessian + correction + correction.mT,
        expansion[:, None, None] * identity,
    )


def _apply_limits(state: _BFGSState) -> _BFGSState:
    xp, minimum = get_namespace(state.gradient), state.minimum
    is_negligible = _predict_decrease(state) < NEGLIGIBLE_DECREASE * (1 + minimum.objective)
    limit = xp.where(is_negligible, MAX_NEGLIGIBLE_EVALUATIONS, MAX_EVALUATIONS)
    is_limit_reached = (state.step_length < MIN_STEP_LENGTH) | (state.evaluation_count >= limit)
    final_status = xp.where(is_negligible, Status.CONVERGED, Status.NOT_CONVERGED)
    status = xp.where(is_limit_reached & (minimum.status == RUNNING), final_status, minimum.status)
    return state._replace(
        minimum=minimum._replace(status=status), evaluation_count=state.evaluation_count + 1
    )

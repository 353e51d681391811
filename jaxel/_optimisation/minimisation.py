"""Minimise each member of a batch, by the method that suits the equations."""

import math

from jaxel._optimisation.annealing import run_annealing
from jaxel._optimisation.bfgs import run_bfgs
from jaxel._optimisation.problem import Constraint, Minimum, OptimisationProblem
from jaxel._runtime.arrays import AnyArray, get_namespace, ignore_float_errors
from jaxel._solver.dual import Status

# Of the gradient, in standard errors. The objective's error is about half its square.
ESTIMATE_TOLERANCE = 1e-7
PROFILE_TOLERANCE = 3e-5


@ignore_float_errors
def minimise(
    problem: OptimisationProblem,
    constraint: Constraint | None,
    positions: AnyArray,
    tolerance: AnyArray = ESTIMATE_TOLERANCE,
    is_active: AnyArray | None = None,
    sufficient_objective: AnyArray = -math.inf,
) -> Minimum:
    """Minimise under the constraint, from near each position. A failure's objective is inf.

    With non-smooth estimating functions, a member stops once it is below `sufficient_objective`.
    """
    xp, (member_count, size) = get_namespace(positions), positions.shape
    is_active = xp.ones(member_count, bool) if is_active is None else is_active
    if constraint is None:
        constraint = Constraint(
            None, xp.zeros((member_count, 1, size)), xp.zeros((member_count, 1))
        )
    if problem.is_smooth:
        minimum = run_bfgs(problem, constraint, positions, is_active, tolerance)
    else:
        minimum = run_annealing(problem, constraint, positions, is_active, sufficient_objective)
    return minimum._replace(
        objective=xp.where(minimum.status == Status.CONVERGED, minimum.objective, xp.inf)
    )

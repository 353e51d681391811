"""The inner problem's public functions: validate the input, then call the solver."""

import jax
from jax import Array
from numpy.typing import ArrayLike

from jaxel._inputs.validation import validate_moments
from jaxel._runtime.eager import jit_synchronously
from jaxel._solver import solution
from jaxel._solver.criteria import Criterion, resolve_criterion
from jaxel._solver.hull import Hull, locate_origin
from jaxel._solver.solution import CriterionSpec, Solution
from jaxel._solver.tagging import attach_status


@jit_synchronously
def _compute_solution(spec: CriterionSpec, g: Array, counts: Array | None) -> Solution:
    *values, status, iterations = solution.solve(spec, g, counts)
    return Solution._make([*attach_status(status, values), status, iterations])


@jit_synchronously
def _compute_log_ratio(spec: CriterionSpec, g: Array, counts: Array | None) -> Array:
    value, status = solution.compute_log_ratio(spec, g, counts)
    return attach_status(status, value)


def solve(g: ArrayLike, counts: ArrayLike | None = None, criterion: Criterion = "el") -> Solution:
    """Find the weights nearest to uniform under which the rows of `g` average to zero.

    Args:
        g: estimating functions, (n, q), with a row for each observation; (n,) means q = 1.
        counts: frequency weights, non-negative. Zero drops a row, even one that contains NaN.
        criterion: what "nearest" means; empirical likelihood by default.

    >>> import jaxel
    >>> solution = jaxel.solve([-1.0, 3.0])
    >>> solution.weights.round(6).tolist(), jaxel.Status(solution.status.item()).name
    ([0.75, 0.25], 'CONVERGED')
    """
    return _compute_solution(resolve_criterion(criterion), *validate_moments(g, counts))


def log_ratio(g: ArrayLike, counts: ArrayLike | None = None, criterion: Criterion = "el") -> Array:
    """Only the log likelihood ratio, for the arguments of `solve`. −2 times it is the statistic.

    It is −inf where zero is not inside the convex hull of the rows, and NaN where the solve failed.

    >>> round(float(log_ratio([-1.0, 3.0])), 6)  # log(1.5) + log(0.5)
    -0.287682
    """
    return _compute_log_ratio(resolve_criterion(criterion), *validate_moments(g, counts))


def hull_position(g: ArrayLike, counts: ArrayLike | None = None) -> Hull | Array:
    """Where zero lies relative to the convex hull of the rows of `g`.

    INSIDE is the relative interior, where the empirical likelihood is positive. On the BOUNDARY the
    constraints require zero weight on some rows, and OUTSIDE they are infeasible. Of `counts`,
    only the zeros matter. Under `jit` or `vmap` the result is an integer array.

    >>> [hull_position(g).name for g in ([-1, 2], [0, 2], [1, 2])]
    ['INSIDE', 'BOUNDARY', 'OUTSIDE']
    """
    position = locate_origin(*validate_moments(g, counts))[0]
    return position if isinstance(position, jax.core.Tracer) else Hull(position.item())


def separating_direction(g: ArrayLike, counts: ArrayLike | None = None) -> Array:
    """A unit vector v with `g @ v >= 0` on every row, up to rounding; zeros if zero is INSIDE.

    If zero is OUTSIDE, every product is positive. On the BOUNDARY, the positive ones mark the rows
    that must have zero weight. The result is NaN where the position is UNDETERMINED.

    >>> separating_direction([-1, -2]).tolist()
    [-1.0]
    """
    return locate_origin(*validate_moments(g, counts))[1]

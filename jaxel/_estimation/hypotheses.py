"""Hypotheses as values, and their profile statistics."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._density.labels import find_label_indices, list_labels
from jaxel._density.parameters import ParameterLayout
from jaxel._errors import ConvergenceError
from jaxel._estimation.estimate import Estimate
from jaxel._inputs.description import format_params
from jaxel._optimisation.fusion import run_algorithm
from jaxel._optimisation.problem import Constraint, Minimum
from jaxel._optimisation.profile import (
    compute_statistic,
    evaluate_null,
    linearise_at_centre,
    minimise_under_null,
)
from jaxel._runtime.tracing import get_output_types, trace_to_pytree
from jaxel._solver.dual import Status, is_failure

STATISTIC_TOLERANCE = 1e-5  # absolute; smaller differences in a statistic are ignored
RANK_TOLERANCE = 1e-10
MIN_NORM = 1e-300
MAX_BATCH_ENTRIES = 2**20  # of the matrices of the members that are minimised together
MAX_BATCH_SIZE = 128


class Hypothesis(NamedTuple):
    """The quantities that a null hypothesis constrains: `selector @ function(position)`."""

    function: Callable[[Array], Array] | None  # None is the identity
    selector: np.ndarray
    labels: list[str]

    def build_constraint(self, values: np.ndarray) -> Constraint:
        """Return a batch of constraints, with one member for each row of `values`."""
        return Constraint(self.function, np.tile(self.selector, (len(values), 1, 1)), values)

    def build_scalar_constraints(self, values: np.ndarray) -> Constraint:
        """Return a batch of scalar constraints, with one member for each quantity."""
        return Constraint(self.function, self.selector[:, None], values[:, None])


class Linearisation(NamedTuple):
    """A hypothesis's quantities at the estimate."""

    values: np.ndarray
    covariance_factor: np.ndarray
    rank: int


def select_parameters(layout: ParameterLayout, names: Sequence[str]) -> Hypothesis:
    """Return the hypothesis on parameters or their entries, by name or label."""
    indices = [index for name in names for index in find_label_indices(layout.shapes, name)]
    if len(set(indices)) < len(indices):
        raise ValueError(f"{list(names)} names a parameter twice.")
    function = (
        trace_to_pytree(layout.compute_scalars, np.zeros(layout.size))
        if layout.transforms
        else None
    )
    return Hypothesis(
        function, np.eye(len(layout.labels))[indices], [layout.labels[k] for k in indices]
    )


def trace_hypothesis(layout: ParameterLayout, function: Callable) -> Hypothesis:
    """Return the hypothesis on a function of the parameters' dict."""
    traced = trace_to_pytree(
        lambda position: jnp.asarray(function(layout.unflatten(position)), float).ravel(),
        np.zeros(layout.size),
        is_differentiated=True,
    )
    size = get_output_types(traced).size
    return Hypothesis(traced, np.eye(size), list_labels({"value": (size,) * (size > 1)}))


def linearise_hypothesis(estimate: Estimate, hypothesis: Hypothesis) -> Linearisation:
    """Linearise at the estimate. Raises for a non-finite result or an all-zero gradient."""
    constraint = hypothesis.build_constraint(np.zeros((1, len(hypothesis.labels))))
    (values,), (factor,) = linearise_at_centre(estimate.problem, constraint)
    norms = np.linalg.norm(factor, axis=1, keepdims=True)
    if not (np.isfinite(values).all() and np.isfinite(norms).all() and norms.any()):
        raise ValueError(
            "The function must be finite at the estimate, with a gradient there that is not zero."
        )
    rank = (
        len(values)
        if hypothesis.function is None
        else np.linalg.matrix_rank(factor / np.maximum(norms, MIN_NORM), RANK_TOLERANCE)
    )
    return Linearisation(values, factor, int(rank))


def profile_nulls(estimate: Estimate, constraint: Constraint, df: int) -> Minimum:
    """Return the restricted minimum for each member's null, which removes `df` parameters."""
    algorithm = evaluate_null if df == len(estimate.problem.centre) else minimise_under_null
    minima = [
        run_algorithm(
            algorithm, estimate.problem, estimate.objective, constraint.select_members(indices)
        )
        for indices in split_batch(estimate, len(constraint.value))
    ]
    return jax.tree.map(lambda *fields: np.concatenate(fields), *minima)


def split_batch(estimate: Estimate, member_count: int) -> Iterator[np.ndarray]:
    """Yield the indices of the members, in batches whose state has a bounded size."""
    size = int(np.clip(MAX_BATCH_ENTRIES // len(estimate.problem.centre) ** 2, 1, MAX_BATCH_SIZE))
    return (
        np.arange(start, min(start + size, member_count)) for start in range(0, member_count, size)
    )


def compute_statistics(estimate: Estimate, layout: ParameterLayout, minima: Minimum) -> np.ndarray:
    """Return each statistic, or inf for a failure. Raises if a minimum is below the estimate's."""
    best_index = minima.objective.argmin()
    improvement = 2 * (estimate.objective - minima.objective[best_index])
    if improvement > STATISTIC_TOLERANCE and estimate.problem.is_smooth:
        raise ConvergenceError(
            "The estimate is a local optimum: profiling found "
            f"log_ratio={-minima.objective[best_index]:.6g}, "
            f"above the fitted {-estimate.objective:.6g}. "
            f"Refit with init={format_params(layout.unflatten(minima.position[best_index]))}."
        )
    return compute_statistic(minima.objective, estimate.objective)


def require_profiles(statuses: np.ndarray, constraint: Constraint) -> None:
    """Raise for the first member whose profile failed at its constraint's value."""
    for index in np.flatnonzero(is_failure(statuses)):
        cause = (
            "the optimisation did not converge. The profile may reach values at which the model, "
            "or the function, is undefined; constraints or another link can exclude them"
        )
        if statuses[index] == Status.NOT_FINITE:
            cause = "the equations are not finite there; give constraints that keep them defined"
        raise ConvergenceError(
            f"The profile could not be evaluated near {constraint.value[index]}: {cause}."
        )

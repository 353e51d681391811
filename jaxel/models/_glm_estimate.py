"""The quasi-likelihood estimate of a generalised linear model, and the test for separation.

Every compiled function receives rows that are padded to a power of two, so the number of compiled
programs grows only with the logarithm of the largest row count.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._errors import ConvergenceError
from jaxel._solve import hull_position, separating_direction
from jaxel._solver.hull import Hull
from jaxel.models._design import Design
from jaxel.models._families import LINKS, Family
from jaxel.models._rank import compute_orthonormal_basis, describe_combination, solve_least_squares

DISCRETE_FAMILIES = ("binomial", "poisson")
MAX_ITERATIONS = 100
MAX_STEP_HALVINGS = 40
SCORE_TOLERANCE = 1e-9  # on a step's change in the scores, relative to their norm
PREDICTOR_ROUNDING_ERROR = 1e-14  # relative to the sum of a predictor's absolute terms
LIKELIHOOD_ROUNDING_ERROR = 1e-12  # relative to the sum of the rows' absolute likelihoods
MAX_FINAL_PREDICTOR_STEP = 1e-3
MIN_BOUNDARY_DISTANCE = 1e-8  # of a mean, relative to the largest response; less may be separation


class Iterate(NamedTuple):
    """Coefficients of the orthonormal regressors, the objective there, and each row's terms."""

    beta: np.ndarray
    objective: float  # the weighted quasi-likelihood, or −inf if any row is invalid
    mean: np.ndarray
    score: np.ndarray
    expected_information: np.ndarray
    quasi_likelihood: np.ndarray
    observed_information: np.ndarray


def estimate_coefficients(family: Family, design: Design) -> np.ndarray:
    """Return the quasi-likelihood estimate, or raise an error that says why none exists."""
    estimate, mean, converged = _maximise_quasi_likelihood(family, design)
    if family.name in DISCRETE_FAMILIES:
        boundary_distance = np.minimum(mean, 1 - mean) if family.name == "binomial" else mean
        if not converged or boundary_distance.min() < MIN_BOUNDARY_DISTANCE * design.y.max():
            _check_separation(family, design)
    if not converged:
        raise ConvergenceError(
            f"The estimate for family={family.name!r} with link={family.link!r} did not converge: "
            "the optimum may have a mean on the boundary of its range. Try another link."
        )
    mean, *_ = _evaluate_rows(family, design.y, design.x @ estimate + design.offset)
    design.check_residuals(design.y, mean)
    return estimate


def _pad_rows(array: np.ndarray) -> np.ndarray:
    """Repeat the rows cyclically until their count is a power of two."""
    return np.resize(array, (1 << (len(array) - 1).bit_length(), *array.shape[1:]))


@jax.jit(static_argnums=0)
def _evaluate_padded_rows(family: Family, y: Array, eta: Array) -> Array:
    evaluate = functools.partial(family.evaluate_rows, y)
    terms, derivatives = jax.jvp(evaluate, (eta,), (jnp.ones_like(eta),))
    return jnp.stack([*terms, -derivatives.score])


def _evaluate_rows(family: Family, y: np.ndarray, eta: np.ndarray) -> np.ndarray:
    """Return the fields of `RowTerms` and the observed information, stacked on axis 0."""
    return np.asarray(_evaluate_padded_rows(family, _pad_rows(y), _pad_rows(eta)))[:, : len(y)]


@jax.jit(static_argnums=0)
def _apply_link(link: str, mean: Array) -> Array:
    return LINKS[link].forward(mean)


class QuasiLikelihood:
    """The weighted objective, as a function of the coefficients of orthonormal regressors `x`."""

    def __init__(self, family: Family, design: Design) -> None:
        self.family, self.x = family, compute_orthonormal_basis(design.x)
        self.y, self.offset, self.weights = design.y, design.offset, design.rows.weights

    def evaluate_iterate(self, beta: np.ndarray) -> Iterate:
        """Evaluate the objective and each row's terms at `beta`."""
        eta = self.x @ beta + self.offset
        terms = _evaluate_rows(self.family, self.y, eta)
        iterate = Iterate(beta, -np.inf, *terms)
        if self.family.is_valid_predictor(eta) and np.isfinite(terms).all():
            return iterate._replace(objective=self.weights @ iterate.quasi_likelihood)
        return iterate

    def find_initial_iterate(self) -> Iterate:
        """Regress the link of (y + ȳ)/2 and of ȳ on `x`, and return the better iterate."""
        average = np.average(self.y, weights=self.weights)
        candidates = []
        for mean in ((self.y + average) / 2, np.full_like(self.y, average)):
            eta = np.asarray(_apply_link(self.family.link, _pad_rows(mean)))[: len(mean)]
            eta = np.where(np.isfinite(eta), eta, 0.0)
            candidates.append(self.evaluate_iterate((eta - self.offset) @ self.x))
        return max(candidates, key=lambda iterate: iterate.objective)

    def compute_step(self, iterate: Iterate) -> np.ndarray:
        """Return Newton's step where the objective is concave, and Fisher's scoring step if not."""
        x, weights = self.x, self.weights
        information = x.T * (weights * iterate.observed_information) @ x
        if np.linalg.eigvalsh(information)[0] <= 0:
            information = x.T * (weights * iterate.expected_information) @ x
        return np.linalg.lstsq(information, (weights * iterate.score) @ x)[0]

    def check_convergence(self, iterate: Iterate, step: np.ndarray) -> bool:
        """Return whether `step` changes the scores by less than tolerance plus rounding error."""
        predictor_step, information = self.x @ step, iterate.expected_information
        # Under separation the scores tend to zero while the predictors diverge.
        family = self.family
        may_diverge = family.name in DISCRETE_FAMILIES and family.link not in ("identity", "sqrt")
        if may_diverge and np.abs(predictor_step).max() > MAX_FINAL_PREDICTOR_STEP:
            return False
        predictor_scale = np.abs(self.x) @ np.abs(iterate.beta)
        rounding_error = PREDICTOR_ROUNDING_ERROR * np.linalg.norm(information * predictor_scale)
        tolerance = SCORE_TOLERANCE * np.linalg.norm(iterate.score) + rounding_error
        return bool(np.linalg.norm(information * predictor_step) <= tolerance)

    def search_line(self, iterate: Iterate, step: np.ndarray) -> Iterate | None:
        """Halve `step` until the objective does not decrease. Return None if it always does."""
        objective_scale = self.weights @ np.abs(iterate.quasi_likelihood)
        min_objective = iterate.objective - LIKELIHOOD_ROUNDING_ERROR * objective_scale
        for halving_count in range(MAX_STEP_HALVINGS):
            trial = self.evaluate_iterate(iterate.beta + step / 2.0**halving_count)
            if trial.objective >= min_objective:
                return trial
        return None


def _maximise_quasi_likelihood(
    family: Family, design: Design
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return `(coefficients, mean, converged)`, where `mean` is that of the last iterate.

    See McCullagh and Nelder (1989), Generalized Linear Models, 2nd edition, section 2.5.
    """
    problem = QuasiLikelihood(family, design)
    iterate = problem.find_initial_iterate()
    beta, converged = iterate.beta, False
    for _ in range(MAX_ITERATIONS if np.isfinite(iterate.objective) else 0):
        step = problem.compute_step(iterate)
        if converged := problem.check_convergence(iterate, step):
            beta = beta + step
            break
        if (trial := problem.search_line(iterate, step)) is None:
            break
        iterate, beta = trial, trial.beta
    return solve_least_squares(design.x, problem.x @ beta), iterate.mean, converged


def _check_separation(family: Family, design: Design) -> None:
    """Raise `ValueError` unless zero is inside the convex hull of the rows' score directions.

    For the binomial family this is the overlap condition of Albert and Anderson (1984),
    Biometrika 71, 1-10.
    """
    x, y = design.x, design.y
    directions = _pad_rows(np.vstack([x[y > 0], -x[y < 1] if family.name == "binomial" else -x]))

    def is_separated(column_mask: np.ndarray) -> bool:
        return hull_position(directions * column_mask) in (Hull.BOUNDARY, Hull.OUTSIDE)

    column_mask = np.ones(x.shape[1])
    if not is_separated(column_mask):
        return
    # Remove each column that the separation does not need, smallest contribution first.
    contributions = np.abs(separating_direction(directions)) * np.abs(x).max(0)
    for index in np.argsort(contributions):
        column_mask[index] = 0
        column_mask[index] = not is_separated(column_mask)
    direction = np.asarray(separating_direction(directions * column_mask))
    column_names = describe_combination(x, direction, design.column_names)
    raise ValueError(
        f"Perfect separation: {design.response_name} is predicted without error, in some or all "
        f"rows, by {column_names}, so the estimate does not exist. Remove a term or merge "
        "categories."
    )

"""Fallback starts for when every search ends outside the hull, and the error if they fail."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from jax import Array

from jaxel._density.evaluation import compute_terms
from jaxel._density.log_density import ComponentFunction, DensityComponents, LogDensity
from jaxel._density.terms import LikelihoodTerm
from jaxel._errors import EmptySetError
from jaxel._inputs.arrays import describe_rows
from jaxel._inputs.audit.audit import build_non_finite_error
from jaxel._inputs.description import ModelDescription, format_params
from jaxel._optimisation.gmm import PRIOR_WEIGHT
from jaxel._optimisation.minimisation import minimise
from jaxel._optimisation.problem import OptimisationProblem

RANDOM_START_COUNT = 2000
RANDOM_START_LOG10_RADII = (-0.5, 1.3)  # in standard deviations
MAX_BATCH_ENTRIES = 2**20  # of the covariance factors in one batch
MAX_BATCH_SIZE = 100
PENALTY_START_COUNT = 3
ADJUSTMENT_LEVELS = np.geomspace(1, 1e-6, 7)

type Start = tuple[np.ndarray, np.ndarray]  # positions and covariance factors


def generate_random_starts(centres: Sequence[Start], rng: np.random.Generator) -> Iterator[Start]:
    """Yield batches around `centres`, which can be infeasible in an over-identified model."""
    positions, covariance_factors = map(np.array, zip(*centres, strict=True))
    yield positions, covariance_factors
    batch_size = int(np.clip(MAX_BATCH_ENTRIES // covariance_factors[0].size, 1, MAX_BATCH_SIZE))
    for batch_start in range(0, RANDOM_START_COUNT, batch_size):
        indices = np.arange(batch_start, batch_start + batch_size) % len(centres)
        radii = 10 ** rng.uniform(*RANDOM_START_LOG10_RADII, (batch_size, 1))
        noise = rng.normal(size=(batch_size, positions.shape[1]))
        yield (
            positions[indices] + radii * np.matvec(covariance_factors[indices], noise),
            covariance_factors[indices],
        )


def generate_penalty_starts(density: LogDensity, ends: Sequence[Start]) -> Iterator[Start]:
    """Minimise adjusted EL as its added row nears zero, which penalises distance to the hull."""
    shapes = tuple((row_count + 1, column_count) for row_count, column_count in density.term_shapes)
    for position, covariance_factor in ends[:PENALTY_START_COUNT]:
        for adjustment_level in ADJUSTMENT_LEVELS:
            relaxed_density = dataclasses.replace(
                density.wrap(_relax_terms, adjustment_level), term_shapes=shapes
            )
            problem = OptimisationProblem(
                relaxed_density, position, covariance_factor, None, is_smooth=True
            )
            (position,) = minimise(problem, None, position[None]).position
            yield position[None], covariance_factor[None]


def _relax_terms(
    compute_components: ComponentFunction, adjustment_level: Array, position: Array
) -> DensityComponents:
    base_log_density, terms, values = compute_components(position)
    return DensityComponents(
        PRIOR_WEIGHT * base_log_density,
        tuple(term.relax(adjustment_level) for term in terms),
        values,
    )


def build_infeasibility_error(
    density: LogDensity, description: ModelDescription, position: np.ndarray, search_count: int
) -> ValueError:
    """Return an error that describes why the model is infeasible at `position`."""
    base_log_density, terms, _ = compute_terms(density, position)
    data = description.data, description.data_name
    for name, term in zip(description.term_names, terms, strict=True):
        if not ((counts := term.get_counts()) >= 0).all() or not counts.any():
            return ValueError(f"{name} has counts that are negative, NaN or all zero.")
        if (is_invalid := ~np.isfinite(term.get_rows()).all(1)).any():
            return build_non_finite_error(
                f"{name} is not finite in {describe_rows(is_invalid)}", *data
            )
    if not np.isfinite(base_log_density):
        return build_non_finite_error(
            "The density of the priors and other likelihoods is not finite", *data
        )
    causes = map(_describe_cause, terms, description.term_names, description.unit_names)
    return EmptySetError(
        f"No feasible parameter was found. {''.join(causes)}Zero is outside the convex hull of the "
        "estimating functions, or on its boundary, at every point tried. The search ran GMM from "
        f"{search_count} starts, tried {RANDOM_START_COUNT} points around its ends, and minimised "
        "the distance to the hull, which does not prove that the set is empty. The first search "
        f"ended at {format_params(description.compute_params(position)):.200}. Check that the "
        "equations can all hold together, and that any priors and constraints allow values near "
        'the data; or pass a feasible init. The criteria "euclidean" and jaxel.Adjusted() still '
        "apply, because they have no hull limit."
    )


def _describe_cause(term: LikelihoodTerm, name: str, unit_name: str) -> str:
    rows = term.get_rows()[term.get_counts() > 0]
    if len(rows) <= rows.shape[1]:
        hint = "Is g transposed? " * (unit_name == "row")
        return (
            f"{name} has {len(rows)} {unit_name}s for {rows.shape[1]} equations, and needs more "
            f"{unit_name}s than equations. {hint}"
        )
    if len(singleton_columns := np.flatnonzero((rows != 0).sum(0) == 1)):
        return (
            f"{name}: columns {singleton_columns.tolist()} are each non-zero in one {unit_name} "
            "only, so no positive weights can average them to zero. "
        )
    if len(single_sign_columns := np.flatnonzero((rows >= 0).all(0) ^ (rows <= 0).all(0))):
        return (
            f"{name}: column {single_sign_columns[0]} has one sign in every row, so no weights "
            "can average it to zero. "
        )
    return ""

"""The statistic's distribution, by resampling the units under the fitted weights.

Those weights satisfy the equations at the estimate, so the null is true in every resample, even in
an over-identified model (Brown and Newey 2002).
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array

from jaxel._density.evaluation import compute_terms
from jaxel._density.log_density import ComponentFunction, DensityComponents
from jaxel._density.terms import LikelihoodTerm
from jaxel._errors import ConvergenceError
from jaxel._estimation.estimate import Estimate
from jaxel._estimation.hypotheses import profile_nulls
from jaxel._inputs.validation import validate_integer
from jaxel._optimisation.fusion import run_algorithm
from jaxel._optimisation.gmm import run_gmm
from jaxel._optimisation.minimisation import PROFILE_TOLERANCE, minimise
from jaxel._optimisation.problem import Constraint, Minimum
from jaxel._optimisation.profile import compute_statistic
from jaxel._runtime.executables import call_compiled
from jaxel._solver.dual import Status, is_failure

MIN_RESAMPLES = 19
MAX_RESAMPLES = 10**6
MAX_SAMPLE_SIZE = 10**18
MAX_FAILURE_RATE = 0.01
MAX_BATCH_ENTRIES = 10**6
MAX_BATCH_SIZE = 100
UNIFORM_TOLERANCE = 1e-6  # relative, of probabilities that are equal
LINEARITY_RADIUS = 1000.0  # the linearity test's step, in standard errors
LINEARITY_TOLERANCE = 1e-9  # of the second difference, relative to the first


def resample_statistics(
    estimate: Estimate,
    constraint: Constraint,
    df: int,
    probabilities: np.ndarray,
    resample_count: int,
    seed: int,
) -> np.ndarray:
    """Return the statistics, with axes (resample, member), of nulls that hold at the estimate.

    A resample with no statistic counts as inf, which widens intervals and raises p-values.
    """
    resample_count = validate_integer("resamples", resample_count, MIN_RESAMPLES, MAX_RESAMPLES)
    (term,) = compute_terms(estimate.problem.density, estimate.problem.centre)[1]
    if not 2 <= (sample_size := round(term.compute_sample_size())) < MAX_SAMPLE_SIZE:
        raise ValueError(
            "The bootstrap draws as many observations as the counts add up to, which is "
            f"{sample_size:g}, and needs from 2 to {MAX_SAMPLE_SIZE:g}. Survey weights go in "
            "sampling_weights."
        )
    padding = ((0, 0), (0, term.shape[0] - len(probabilities)))
    batches = (
        np.pad(x, padding)
        for x in _generate_counts(probabilities, sample_size, resample_count, seed)
    )
    if df == len(estimate.problem.centre) and _has_roots(estimate, term):
        # Both minima are known without a search: one is at the estimate, and the other is zero.
        values = [call_compiled(_compute_statistics, (), term, x, is_shared=True) for x in batches]
        statistics = np.repeat(
            np.concatenate(values)[:resample_count, None], len(constraint.value), 1
        )
    else:
        resamples = itertools.islice(itertools.chain.from_iterable(batches), resample_count)
        statistics = np.array(
            [_profile_resample(estimate, constraint, df, x, resample_count) for x in resamples]
        )
    if (failure_rate := np.isnan(statistics).mean(0).max()) > MAX_FAILURE_RATE:
        raise ConvergenceError(f"The optimisation failed in {failure_rate:.0%} of the resamples.")
    return np.where(np.isnan(statistics), np.inf, statistics)


def _generate_counts(
    probabilities: np.ndarray, sample_size: int, resample_count: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield at least `resample_count` rows of counts, in batches of one shape."""
    rng, unit_count = np.random.default_rng(seed), len(probabilities)
    batch_size = int(np.clip(MAX_BATCH_ENTRIES // unit_count, 1, MAX_BATCH_SIZE))
    has_equal_probabilities = np.ptp(probabilities) < UNIFORM_TOLERANCE / unit_count
    is_uniform = sample_size == unit_count and has_equal_probabilities
    for _ in range(0, resample_count, batch_size):
        if is_uniform:  # several times faster than a multinomial
            offsets = unit_count * np.arange(batch_size)[:, None]
            indices = rng.integers(unit_count, size=(batch_size, unit_count)) + offsets
            yield np.bincount(indices.ravel(), minlength=indices.size).reshape(indices.shape) * 1.0
        else:
            yield rng.multinomial(sample_size, probabilities, batch_size) * 1.0


@np.errstate(all="ignore")
def _has_roots(estimate: Estimate, term: LikelihoodTerm) -> bool:
    """Return whether every resample has a root: the equations are just-identified and linear."""
    problem, centre = estimate.problem, estimate.problem.centre
    if estimate.equation_count > len(centre) or problem.bounds is not None or not problem.is_smooth:
        return False
    direction = np.random.default_rng(0).normal(size=len(centre))
    step = LINEARITY_RADIUS * problem.covariance_factor @ direction
    before, after = (
        compute_terms(problem.density, centre + k * step)[1][0].get_rows() for k in (-1, 2)
    )
    curvature = 2 * before + after - 3 * term.get_rows()
    change = after - before
    return bool((np.abs(curvature) < LINEARITY_TOLERANCE * np.abs(change).max(0)).all())


def _compute_statistics(term: LikelihoodTerm, batch: Array) -> Array:
    return jax.vmap(lambda counts: -2 * term.resample(counts).compute_log_ratio()[0])(batch)


def _profile_resample(
    estimate: Estimate, constraint: Constraint, df: int, counts: np.ndarray, resample_count: int
) -> np.ndarray:
    """Return each null's statistic: inf if the refit failed, and NaN if its profile failed."""
    density = estimate.problem.density.wrap(_resample_terms, counts)
    problem = dataclasses.replace(estimate.problem, density=density)
    centre = estimate.problem.centre

    def minimise_from_starts(starts: np.ndarray, constraint: Constraint | None = None) -> Minimum:
        return run_algorithm(
            minimise, problem, constraint, starts, PROFILE_TOLERANCE, call_count=resample_count
        )

    if (refit := minimise_from_starts(centre[None])).status[0] != Status.CONVERGED:
        refit = minimise_from_starts(run_gmm(density, centre[None]).position)
    if refit.status[0] != Status.CONVERGED:
        return np.full(len(constraint.value), np.inf)
    minima = minimise_from_starts(np.tile(centre, (len(constraint.value), 1)), constraint)
    if len(failed_indices := np.flatnonzero(minima.status != Status.CONVERGED)):
        refitted = Estimate(
            dataclasses.replace(problem, centre=refit.position[0]),
            refit.objective[0],
            estimate.equation_count,
        )
        retried = profile_nulls(refitted, constraint.select_members(failed_indices), df)
        minima.objective[failed_indices] = np.where(
            is_failure(retried.status), np.nan, retried.objective
        )
    return compute_statistic(minima.objective, refit.objective[0])


def _resample_terms(
    compute_components: ComponentFunction, counts: Array, position: Array
) -> DensityComponents:
    components = compute_components(position)
    return components._replace(terms=tuple(term.resample(counts) for term in components.terms))

"""What the estimating equations say about the parameters near each of a batch of positions."""

from typing import NamedTuple

from jaxel._density.chunks import TermBatch
from jaxel._density.evaluation import (
    compute_jacobians,
    compute_solutions,
    map_terms,
    reweight_terms,
)
from jaxel._density.log_density import LogDensity
from jaxel._runtime.arrays import (
    AnyArray,
    compute_norms,
    get_namespace,
    ignore_float_errors,
    replace_non_finite,
    run_loop,
)
from jaxel._solver.dual import Status

EQUATION_RANK_TOLERANCE = 1e-13  # of a singular value of g, with unit columns
PARAMETER_RANK_TOLERANCE = 1e-9  # of a singular value of the whitened Jacobian, with unit columns
SECANT_LENGTH = 1.5  # standard errors to each side, for discontinuous equations
# A secant may fall short of the nearest discontinuity, so it is lengthened until the rank is full.
SECANT_GROWTH, MAX_SECANT_ATTEMPTS = 4.0, 5
MIN_POSITIVE = 1e-300

type RelativeWeights = tuple[AnyArray, ...] | None  # for each term, a factor on each row's count


class MomentScale(NamedTuple):
    """The sums of the equations, and their covariance RᵀR / ssᵀ."""

    sums: AnyArray
    root: AnyArray  # R
    column_scales: AnyArray  # s; zero for a column of zeros
    sample_size: AnyArray  # of the smallest term


class Information(NamedTuple):
    """The inverse of the information DᵀS⁻¹D, for the Jacobian D and covariance S of the sums."""

    covariance_factor: AnyArray  # L, with LLᵀ the covariance
    equation_count: AnyArray  # the rank of S
    singular_values: AnyArray  # of the whitened Jacobian with unit columns, in descending order
    singular_vectors: AnyArray  # a row for each
    status: AnyArray  # CONVERGED, UNIDENTIFIED, or NOT_FINITE for the Jacobian


def compute_moment_sums(
    density: LogDensity, positions: AnyArray, is_active: AnyArray, weights: RelativeWeights = None
) -> tuple[AnyArray, AnyArray]:
    """The sums and the base log density's gradient, at positions (member, point, coordinate)."""
    xp, (member_count, point_count, size) = get_namespace(positions), positions.shape
    is_point_active = None if member_count == 1 else xp.repeat(is_active, point_count)
    results = map_terms(
        _compute_sums, weights, density, positions.reshape(-1, size), is_point_active
    )
    sums, gradients = (x.reshape(member_count, point_count, x.shape[-1]) for x in results)
    return sums, gradients


def compute_moment_scale(
    density: LogDensity,
    positions: AnyArray,
    is_active: AnyArray | None = None,
    weights: RelativeWeights = None,
) -> MomentScale:
    """The sums and their covariance at each position."""
    return map_terms(_compute_scale, weights, density, positions, is_active)


def compute_whitener(scale: MomentScale) -> tuple[AnyArray, AnyArray]:
    """The matrix that gives the sums unit covariance, and its rank. It is NaN where they are."""
    xp = get_namespace(scale.root)
    _, values, vectors = xp.linalg.svd(replace_non_finite(scale.root))
    is_independent = values > EQUATION_RANK_TOLERANCE
    inverse_values = xp.where(is_independent, 1 / values, 0.0)
    whitener = inverse_values[..., None] * vectors * scale.column_scales[:, None]
    return whitener, is_independent.sum(-1)


@ignore_float_errors
def compute_information(
    density: LogDensity,
    positions: AnyArray,
    secant_factor: AnyArray | None = None,
    weights: RelativeWeights = None,
    is_active: AnyArray | None = None,
    scale: MomentScale | None = None,
) -> Information:
    """From derivatives, or from secants along the columns of `secant_factor` if it is given."""
    xp = get_namespace(positions)
    whitener, equation_count = compute_whitener(
        scale or compute_moment_scale(density, positions, is_active, weights)
    )
    if secant_factor is None:
        jacobians = compute_jacobians(density, positions, whitener, weights, is_active)
        return _invert_information(jacobians, equation_count)

    def lengthen_secants(state: tuple[Information, AnyArray], is_active: AnyArray) -> tuple:
        steps = (SECANT_LENGTH * SECANT_GROWTH ** state[1])[:, None, None] * secant_factor.T
        points = positions[:, None] + xp.concatenate([steps, -steps], axis=1)
        ahead, behind = xp.split(
            compute_moment_sums(density, points, is_active, weights)[0], 2, axis=1
        )
        jacobians = xp.linalg.solve(2 * steps, ahead - behind).mT
        return _invert_information(whitener @ jacobians, equation_count), state[1] + 1

    def is_unidentified(state: tuple[Information, AnyArray]) -> AnyArray:
        return (state[0].status == Status.UNIDENTIFIED) & (state[1] < MAX_SECANT_ATTEMPTS)

    unknown = _invert_information(
        xp.zeros((*whitener.shape[:2], positions.shape[1])), equation_count
    )
    return run_loop(is_unidentified, lengthen_secants, (unknown, xp.zeros(len(positions))))[0]


def compute_fitted_information(
    density: LogDensity, position: AnyArray, secant_factor: AnyArray | None
) -> Information:
    """The information under the fitted weights (Qin and Lawless 1994), as a batch of one."""
    xp = get_namespace(position)
    counts = map_terms(_get_counts, None, density, position[None])
    weights = []
    for (term_counts,), solution in zip(
        counts, compute_solutions(density, position[None]), strict=True
    ):
        probabilities = xp.maximum(solution.weights[0, : len(term_counts)], 0.0)
        fitted_counts = probabilities * (term_counts.sum() / probabilities.sum())
        weights.append(fitted_counts / xp.where(term_counts > 0, term_counts, 1.0))
    return compute_information(density, position[None], secant_factor, tuple(weights))


def _invert_information(whitened_jacobians: AnyArray, equation_count: AnyArray) -> Information:
    xp = get_namespace(whitened_jacobians)
    member_count, row_count, size = whitened_jacobians.shape
    is_finite = xp.isfinite(whitened_jacobians).all((1, 2))
    jacobians = replace_non_finite(whitened_jacobians)
    if row_count < size:
        jacobians = xp.concatenate([jacobians, xp.zeros((member_count, size - row_count, size))], 1)
    norms = xp.maximum(compute_norms(jacobians.mT), MIN_POSITIVE)
    _, values, vectors = xp.linalg.svd(jacobians / norms[:, None], full_matrices=False)
    is_identified = values[:, -1] >= PARAMETER_RANK_TOLERANCE
    status = xp.where(
        is_finite, xp.where(is_identified, Status.CONVERGED, Status.UNIDENTIFIED), Status.NOT_FINITE
    )
    return Information(
        vectors.mT / values[:, None] / norms[..., None], equation_count, values, vectors, status
    )


def _compute_sums(weights: RelativeWeights, batch: TermBatch) -> tuple[AnyArray, AnyArray]:
    sums = [term.compute_moment_sums() for term in reweight_terms(batch.terms, weights)]
    xp = get_namespace(batch.base_gradient)
    return xp.concatenate([batch.base_gradient[..., :0], *sums], -1), batch.base_gradient


@ignore_float_errors
def _compute_scale(weights: RelativeWeights, batch: TermBatch) -> MomentScale:
    """The terms are independent, so R is block diagonal."""
    xp, sums = get_namespace(batch.base_gradient), _compute_sums(weights, batch)[0]
    blocks, scales = [xp.zeros((*sums.shape[:-1], 0, sums.shape[-1]))], [sums[..., :0]]
    sample_size, start = xp.full(sums.shape[:-1], xp.inf), 0
    for term in reweight_terms(batch.terms, weights):
        root, column_scales = term.compute_covariance_root()
        blocks.append(root @ xp.eye(term.shape[1], sums.shape[-1], start))
        scales.append(column_scales)
        sample_size = xp.minimum(sample_size, term.compute_sample_size())
        start = start + term.shape[1]
    return MomentScale(sums, xp.concatenate(blocks, -2), xp.concatenate(scales, -1), sample_size)


def _get_counts(_: None, batch: TermBatch) -> list[AnyArray]:
    return [term.get_counts() for term in batch.terms]

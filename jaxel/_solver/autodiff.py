"""Derivatives of the solution, by the implicit function theorem.

Each JVP rule calls the function that it differentiates, so it is exact at every order. Derivatives
of a solve that did not converge are zero, so that NaN does not propagate to the rest of a batch.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import zero_from_primal

from jaxel._solver.contrasts import Contrast
from jaxel._solver.dispatch import solve_dual
from jaxel._solver.dual import (
    DualSolution,
    SolverOptions,
    Status,
    append_normalisation_constraint,
    compute_residual,
    mask_zero_count_rows,
)
from jaxel._solver.linalg import compute_column_scale, orthonormalise
from jaxel._solver.reductions import contract_rows, sum_rows
from jaxel._solver.sharding import define_sharded_vmap

type _Inputs = tuple[Array, Array | None]  # g and counts, or their tangents


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_solution(options: SolverOptions, g: Array, counts: Array | None) -> DualSolution:
    """Return the solution of the dual, differentiable in `g` and `counts`."""
    return solve_dual(options, g, counts)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def compute_optimum(options: SolverOptions, g: Array, counts: Array | None) -> tuple[Array, Array]:
    """Return only the log ratio and the status, whose first derivative needs no linear solve."""
    dual = compute_solution(options, g, counts)
    return dual.log_ratio, dual.status


@compute_optimum.defjvp
def _compute_optimum_jvp(
    options: SolverOptions, inputs: _Inputs, tangents: _Inputs
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    dual = compute_solution(options, *inputs)
    tangent = _compute_log_ratio_tangent(options.contrast, dual, inputs, tangents)
    return (dual.log_ratio, dual.status), (tangent, zero_from_primal(dual.status))


@compute_solution.defjvp
def _compute_solution_jvp(
    options: SolverOptions, inputs: _Inputs, tangents: _Inputs
) -> tuple[DualSolution, DualSolution]:
    (g, counts), (dg, dcounts), contrast = inputs, tangents, options.contrast
    dual = compute_solution(options, g, counts)
    is_active = _find_active_rows(dual, counts)
    counts = jnp.where(is_active, 1.0 if counts is None else counts, 0.0)
    columns = mask_zero_count_rows(counts, append_normalisation_constraint(contrast, g.T))
    columns = columns * dual.is_independent[:, None]
    scale = compute_column_scale(lax.stop_gradient(columns))
    columns = columns * scale[:, None]
    dcolumns = mask_zero_count_rows(counts, append_normalisation_constraint(contrast, dg.T, 0.0))
    curvature = jnp.where(is_active, contrast.curvature(dual.weights), 0.0)

    # The tangent of the residual Σ cᵢ uᵢ aᵢ − target at fixed λ, which the tangent of λ cancels.
    dweights = -curvature * (dual.multiplier @ dcolumns)
    residual_tangent = contract_rows(columns, counts * dweights)
    residual_tangent += scale * contract_rows(dcolumns, counts * dual.weights)
    if dcounts is not None:
        dcounts = jnp.where(is_active, dcounts, 0.0)
        dmoments = contract_rows(columns, dcounts * dual.weights)
        residual_tangent += compute_residual(contrast, dmoments, sum_rows(dcounts))

    dmultiplier = _solve_hessian_system(columns, counts * curvature, residual_tangent)
    return dual, DualSolution(
        _compute_log_ratio_tangent(contrast, dual, inputs, tangents),
        dmultiplier * scale,
        dweights - curvature * (dmultiplier @ columns),
        zero_from_primal(dual.is_independent),
        zero_from_primal(dual.status),
        zero_from_primal(dual.iterations),
    )


def _solve_hessian_system(columns: Array, hessian_weights: Array, vector: Array) -> Array:
    """Return H⁻¹·`vector` for H = Σ hᵢ aᵢ aᵢᵀ, without differentiating the factorisation."""
    weighted_columns = lax.stop_gradient(columns * jnp.sqrt(hessian_weights))
    basis = define_sharded_vmap(orthonormalise)(weighted_columns, jnp.zeros(()))
    return lax.custom_linear_solve(
        lambda step: contract_rows(columns, hessian_weights * (step @ columns)),
        vector,
        lambda _, right_hand_side: basis.solve(right_hand_side),
        symmetric=True,
    )


def _compute_log_ratio_tangent(
    contrast: Contrast, dual: DualSolution, inputs: _Inputs, tangents: _Inputs
) -> Array:
    """Apply the envelope theorem: at the optimum, the tangent of λ does not contribute."""
    (g, counts), (dg, dcounts) = inputs, tangents
    multiplier = dual.multiplier[: g.shape[1]]
    is_active = _find_active_rows(dual, counts)
    mass = dual.weights if counts is None else jnp.where(is_active, counts * dual.weights, 0.0)
    tangent = contract_rows(mass, mask_zero_count_rows(counts, dg @ -multiplier))
    if dcounts is not None:
        weights = jnp.where(is_active, dual.weights, 1.0)
        count_gradient = contrast.divergence(weights) + weights * (
            multiplier @ mask_zero_count_rows(is_active, g.T)
        )
        if not contrast.self_normalising:
            count_gradient += dual.multiplier[-1] * (weights - 1)
        tangent -= contract_rows(count_gradient, jnp.where(is_active, dcounts, 0.0))
    return jnp.where(dual.status == Status.CONVERGED, tangent, 0.0)


def _find_active_rows(dual: DualSolution, counts: Array | None) -> Array:
    """Return a mask of the rows with a positive count; all False unless the solve converged."""
    is_converged = jnp.broadcast_to(dual.status == Status.CONVERGED, dual.weights.shape)
    return is_converged if counts is None else is_converged & (counts > 0)

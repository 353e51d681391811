"""The position of zero relative to the convex hull of the rows, by facial reduction.

If gᵢ·v ≥ 0 for all i, the rows with gᵢ·v > 0 must have zero weight. Removing them and repeating
ends with no rows, or with the face of the hull that has zero in its relative interior (Borwein and
Wolkowicz, 1981).
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxel._solver.contrasts import EL
from jaxel._solver.dual import RUNNING, Status, mask_zero_count_rows
from jaxel._solver.linalg import rescale_direction
from jaxel._solver.newton import (
    MAX_ITERATIONS,
    compute_scaled_margins,
    get_rank_tolerance,
    is_valid_problem,
    rescale_columns,
    run_newton,
)
from jaxel._solver.reductions import any_rows, max_rows, min_rows
from jaxel._solver.sharding import define_sharded_vmap

# Relative to the row's 1-norm. A row with a smaller margin may be on the face, so it is retained.
MIN_SEPARATION_MARGIN = 1e-4
MIN_NORM = 0.5  # prevents 0 / 0; a non-zero rescaled direction has a norm of at least 1


class Hull(enum.IntEnum):
    """Where zero lies. UNDETERMINED means that `g` is not finite, or that the search failed."""

    INSIDE = 0
    BOUNDARY = 1
    OUTSIDE = 2
    UNDETERMINED = 3


class _State(NamedTuple):
    is_retained: Array
    direction: Array  # gᵢ·direction is positive for removed rows, and non-negative for all
    position: Array


@jax.jit
def locate_origin(g: Array, counts: Array | None) -> tuple[Array, Array]:
    """Return the position of zero, and a separating direction: a unit vector, or zero if INSIDE."""
    rank_tolerance = get_rank_tolerance(g.dtype)
    g, counts = lax.stop_gradient((g.reshape(len(g), -1).astype(jnp.float64), counts))
    return define_sharded_vmap(functools.partial(_run_facial_reduction, rank_tolerance))(g, counts)


def _run_facial_reduction(
    rank_tolerance: float, g: Array, counts: Array | None
) -> tuple[Array, Array]:
    columns = mask_zero_count_rows(counts, g.T)
    is_valid = is_valid_problem(columns, counts)
    has_count = jnp.ones(len(g), bool) if counts is None else counts > 0
    columns, scale = rescale_columns(columns)
    final = lax.while_loop(
        lambda state: state.position == RUNNING,
        functools.partial(_reduce_face, rank_tolerance, columns, has_count, is_valid),
        _State(has_count, jnp.zeros_like(scale), jnp.int32(RUNNING)),
    )
    direction = rescale_direction(final.direction * scale)
    direction /= jnp.maximum(jnp.linalg.norm(direction), MIN_NORM)
    return final.position, jnp.where(final.position == Hull.UNDETERMINED, jnp.nan, direction)


def _reduce_face(
    rank_tolerance: float, columns: Array, has_count: Array, is_valid: Array, state: _State
) -> _State:
    """Solve EL on the retained rows. If that is infeasible, remove the separated rows."""
    face, face_scale = rescale_columns(jnp.where(state.is_retained, columns, 0.0))
    result = run_newton(EL, rank_tolerance, face, state.is_retained * 1.0, is_valid, MAX_ITERATIONS)
    step = rescale_direction(result.direction)
    relative_margins = _compute_relative_margins(face, step)
    max_margin = max_rows(relative_margins)
    margin_threshold = jnp.minimum(MIN_SEPARATION_MARGIN, max_margin / 2)
    is_retained = state.is_retained & (relative_margins < margin_threshold)

    step = rescale_direction(step * face_scale)
    was_removed = has_count & ~state.is_retained
    direction = _update_direction(columns, was_removed, state.direction, step)

    is_separated = (result.status == Status.INFEASIBLE) & (max_margin > 0)
    position = jnp.select(
        [
            is_separated & any_rows(is_retained),
            is_separated,
            result.status != Status.CONVERGED,
            any_rows(was_removed),
        ],
        [RUNNING, Hull.OUTSIDE, Hull.UNDETERMINED, Hull.BOUNDARY],
        Hull.INSIDE,
    )
    direction = jnp.where(is_separated, direction, state.direction)
    return _State(is_retained, direction, position.astype(jnp.int32))


def _compute_relative_margins(columns: Array, direction: Array) -> Array:
    """Return gᵢ·direction / ‖gᵢ‖₁, or zero where the product does not exceed its tolerance."""
    is_positive = compute_scaled_margins(columns, direction) > 1
    return jnp.where(is_positive, direction @ columns / jnp.abs(columns).sum(0), 0.0)


def _update_direction(columns: Array, was_removed: Array, direction: Array, step: Array) -> Array:
    """Add a multiple of `step` that at most halves the margin of each removed row."""
    margin_decrease = -step @ columns
    is_limiting = was_removed & (margin_decrease > 0)
    step_limits = jnp.where(is_limiting, direction @ columns / margin_decrease, jnp.inf)
    max_step_length = min_rows(step_limits)
    return direction + jnp.minimum(max_step_length / 2, 1.0) * step

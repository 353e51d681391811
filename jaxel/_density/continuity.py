"""Test whether the estimating functions are continuous along a segment."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._density.log_density import LogDensity
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.mapping import map_members
from jaxel._solver.linalg import compute_column_scale

NODE_COUNT = 64
DIFFERENCE_STEP = 1e-4  # of the segment's half-length
MIN_DISCONTINUITY = 0.01  # of a column's root mean square


def detect_discontinuities(
    density: LogDensity, centres: AnyArray, half_steps: AnyArray
) -> AnyArray:
    """Whether some row changes across each segment by more than the integral of its slope."""
    return map_members(_detect_discontinuity, density, centres, half_steps, capacity=1)


def _detect_discontinuity(density: LogDensity, centre: Array, half_step: Array) -> Array:
    # One linear combination of the rows along the segment gives the change, less the Gauss-Legendre
    # integral of central differences. The two ends give the rows' size.
    nodes, weights = np.polynomial.legendre.leggauss(NODE_COUNT)
    slope_weights = weights / (2 * DIFFERENCE_STEP)
    lengths = np.r_[1, -1, nodes + DIFFERENCE_STEP, nodes - DIFFERENCE_STEP]
    coefficients = np.r_[1, -1, -slope_weights, slope_weights]
    is_end = np.arange(len(lengths)) < 2

    def accumulate(totals: list, step: tuple[AnyArray, ...]) -> tuple[list, None]:
        length, coefficient, is_end = step
        terms = density.compute_components(centre + length * half_step).terms
        return [
            (
                residual + coefficient * term.get_rows(),
                size + jnp.where(is_end, jnp.abs(term.get_rows()), 0.0),
            )
            for (residual, size), term in zip(totals, terms, strict=True)
        ], None

    zeros = [(jnp.zeros(shape), jnp.zeros(shape)) for shape in density.term_shapes]
    totals, _ = lax.scan(accumulate, zeros, (lengths, coefficients, is_end))
    flags = [
        (jnp.abs(residual) > MIN_DISCONTINUITY * _compute_root_mean_square(size / 2)).any()
        for residual, size in totals
    ]
    return jnp.array(flags, bool).any()


def _compute_root_mean_square(rows: Array) -> Array:
    scales = compute_column_scale(rows.T)
    return jnp.sqrt(((rows * scales) ** 2).mean(0)) / scales

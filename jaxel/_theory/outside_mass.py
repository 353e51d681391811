"""The posterior mass outside a ball, by quadrature along rays from its centre.

The coordinates are whitened by the draws' covariance. Along a ray, the variable of integration is a
logarithm of the distance, so that it reaches every scale.
"""

import functools
from typing import NamedTuple

import numpy as np

from jaxel._density.evaluation import compute_log_densities
from jaxel._density.log_density import LogDensity
from jaxel._errors import ConvergenceError
from jaxel._solver.dual import Status
from jaxel._theory.quadrature import log_integral

INSIDE_CELL_EDGES = np.linspace(0, 1, 5)
OUTSIDE_CELL_EDGES = np.array([0, 0.01, 0.3, 1, 2, 4, 8, 16, 30])  # out to e^30 standard deviations
ANGLE_CELL_EDGES = np.linspace(0, 2 * np.pi, 9)


class _Ball(NamedTuple):
    density: LogDensity
    centre: np.ndarray
    radius: float
    covariance_factor: np.ndarray


def compute_log_outside_mass(
    density: LogDensity, draws: np.ndarray, centre: np.ndarray, radius: float
) -> float:
    """The log probability of a distance over `radius` from `centre`, in one or two dimensions."""
    ball = _Ball(density, centre, radius, np.linalg.cholesky(np.atleast_2d(np.cov(draws.T))))
    # Cells meet at the draws' mean, so that a posterior far from the centre is not missed.
    mean = np.linalg.solve(ball.covariance_factor, draws.mean(0) - centre)
    mean_distance = np.linalg.norm(mean)
    boundary_distance = radius * mean_distance / np.linalg.norm(ball.covariance_factor @ mean)
    edges = {
        False: np.append(
            INSIDE_CELL_EDGES, min(np.log1p(mean_distance) / np.log1p(boundary_distance), 1)
        ),
        True: np.append(OUTSIDE_CELL_EDGES, np.log1p(max(mean_distance - boundary_distance, 0))),
    }
    signs, angles = (
        ((1, -1), []) if len(centre) == 1 else ((1,), [np.arctan2(*mean[::-1]) + ANGLE_CELL_EDGES])
    )

    def integrate(is_outside: bool) -> float:
        cells = [np.unique(edges[is_outside]), *angles]
        integrands = (
            functools.partial(_compute_log_integrand, ball, is_outside, sign) for sign in signs
        )
        return float(np.logaddexp.reduce([log_integral(x, cells) for x in integrands]))

    inside, outside = integrate(False), integrate(True)
    return float(outside - np.logaddexp(inside, outside))


def _compute_log_integrand(
    ball: _Ball, is_outside: bool, sign: int, points: np.ndarray
) -> np.ndarray:
    """At points (radial variable) or (radial variable, angle)."""
    radial, size = points[:, 0], len(ball.centre)
    directions = (
        np.full((len(points), 1), sign)
        if size == 1
        else np.column_stack([np.cos(points[:, 1]), np.sin(points[:, 1])])
    )
    rays = directions @ ball.covariance_factor.T
    boundary_distance = ball.radius / np.linalg.norm(rays, axis=1)
    if is_outside:
        distance, jacobian = boundary_distance + np.expm1(radial), np.exp(radial)
    else:
        distance = np.expm1(radial * np.log1p(boundary_distance))
        jacobian = (1 + distance) * np.log1p(boundary_distance)
    positions = ball.centre + distance[:, None] * rays
    values, statuses, _ = compute_log_densities(ball.density, positions)
    values = np.where(statuses == Status.NOT_FINITE, -np.inf, values)
    if np.isnan(values).any():
        raise ConvergenceError(
            f"The density could not be evaluated at {positions[np.isnan(values)][0]}, so the mass "
            f"outside the ball is unknown. {Status.NOT_CONVERGED.message}"
        )
    with np.errstate(divide="ignore"):
        return values + np.log(jacobian * distance ** (size - 1))

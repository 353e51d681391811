"""Adaptive quadrature of a function known by its logarithm, in one or two dimensions.

SciPy's rules either exponentiate the integrand, so that a mass of e^−2500 underflows, or do not
resolve a narrow peak or the hull's boundary inside the domain.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import logsumexp

from jaxel._errors import ConvergenceError

RELATIVE_TOLERANCE = 1e-3  # on the error of Simpson's rule; the value of Boole's rule is returned
MAX_POINTS = 300_000
MIN_SPLIT_ERROR_FRACTION = 1 / 8  # of the largest error of any cell
# The corners with the most mass are compared with the cells that they touch.
CHECKED_CORNER_COUNT, MAX_LOG_MASS_DEFICIT = 2000, 10.0
MAX_LOG_BOUNDARY_EXCESS = 1.0
SIMPSON_WEIGHTS = np.array([1, 0, 4, 0, 1]) / 6
BOOLE_WEIGHTS = np.array([7, 32, 12, 32, 7]) / 90

type LogIntegrand = Callable[[np.ndarray], np.ndarray]


def log_integral(log_f: LogIntegrand, edges: Sequence[np.ndarray]) -> float:
    """Return log ∫ exp(log_f) over a box. `edges` has the initial cells' bounds on each axis.

    `log_f` maps shape (points, axes) to (points,). Each cell uses the product of Boole's rules, and
    its error along an axis is the difference from Simpson's rule on that axis (Davis and
    Rabinowitz, 1984, Methods of Numerical Integration). A peak between nodes is detected, because
    the nearest node dominates the sum and its cell is split first.
    """
    weights, error_weights = _build_product_rules(len(edges))
    integrand = _CachedIntegrand(log_f, len(edges))
    # Its shape is (cells, axes, 2), with the lower and upper bounds on the last axis.
    cells = np.array(list(itertools.product(*(itertools.pairwise(edge) for edge in edges))))
    log_masses = integrand.compute_log_masses(cells)
    while len(integrand.cache) < MAX_POINTS:
        if log_masses.max() == -np.inf:
            return -np.inf
        masses = np.exp(log_masses - log_masses.max())
        errors = np.abs(masses @ error_weights.T)
        if errors.sum() <= RELATIVE_TOLERANCE * (masses @ weights).sum():
            errors = _find_missed_peaks(integrand, cells, log_masses)
            if not errors.any():
                return float(logsumexp(log_masses, b=weights))
        should_split = errors.max(1) >= MIN_SPLIT_ERROR_FRACTION * errors.max()
        halves = _bisect_cells(cells[should_split], errors[should_split].argmax(1))
        cells = np.concatenate([cells[~should_split], halves])
        log_masses = np.concatenate(
            [log_masses[~should_split], integrand.compute_log_masses(halves)]
        )
    raise ConvergenceError(f"The quadrature did not converge within {MAX_POINTS} points.")


def _build_product_rules(axis_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the node weights of the integral, and those of the error estimate for each axis."""

    def build_rule(simpson_axis: int | None) -> np.ndarray:
        rules = [SIMPSON_WEIGHTS if k == simpson_axis else BOOLE_WEIGHTS for k in range(axis_count)]
        return functools.reduce(np.kron, rules)

    weights = build_rule(None)
    return weights, weights - np.array([build_rule(axis) for axis in range(axis_count)])


class _CachedIntegrand:
    """Evaluates `log_f` once at each point. Adjacent cells share nodes, as do nested cells."""

    def __init__(self, log_f: LogIntegrand, axis_count: int) -> None:
        self.cache: dict[tuple[float, ...], float] = {}
        self._log_f = log_f
        axis_nodes = np.linspace(0, 1, len(BOOLE_WEIGHTS))
        self._unit_nodes = np.array(list(itertools.product(axis_nodes, repeat=axis_count)))
        self.is_corner = (self._unit_nodes % 1 == 0).all(1)

    def compute_log_masses(self, cells: np.ndarray) -> np.ndarray:
        """Return `log_f` plus the cell's log volume at each node, with shape (cells, nodes)."""
        points = list(map(tuple, self.compute_nodes(cells).reshape(-1, cells.shape[1])))
        if new_points := [point for point in dict.fromkeys(points) if point not in self.cache]:
            self.cache.update(zip(new_points, self._log_f(np.array(new_points)), strict=True))
        values = np.reshape([self.cache[point] for point in points], (len(cells), -1))
        return values + np.log(np.diff(cells)).sum(1)

    def compute_nodes(self, cells: np.ndarray) -> np.ndarray:
        """Return the nodes, with shape (cells, nodes, axes)."""
        lower, upper = cells[:, None, :, 0], cells[:, None, :, 1]
        return np.where(self._unit_nodes == 1, upper, lower + self._unit_nodes * (upper - lower))


def _find_missed_peaks(
    integrand: _CachedIntegrand, cells: np.ndarray, log_masses: np.ndarray
) -> np.ndarray:
    """Flag, by cell and axis, each edge on which a neighbour's corner is above the cell's nodes."""
    values = log_masses - np.log(np.diff(cells)).sum(1)
    corner_masses = np.where(integrand.is_corner, log_masses, -np.inf)
    indices = np.argsort(corner_masses, axis=None)[-CHECKED_CORNER_COUNT:]
    indices = indices[corner_masses.ravel()[indices] > log_masses.max() - MAX_LOG_MASS_DEFICIT]
    nodes = integrand.compute_nodes(cells).reshape(-1, cells.shape[1])[indices, None]
    is_inside = ((cells[..., 0] <= nodes) & (nodes <= cells[..., 1])).all(-1)
    is_higher = values.ravel()[indices, None] > values.max(1) + MAX_LOG_BOUNDARY_EXCESS
    is_between_bounds = (cells[..., 0] < nodes) & (nodes < cells[..., 1])
    return ((is_inside & is_higher)[..., None] & is_between_bounds).any(0)


def _bisect_cells(cells: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """Split each cell along its entry of `axes`. Return all lower halves, then all upper halves."""
    lower_halves, upper_halves, indices = cells.copy(), cells.copy(), np.arange(len(cells))
    midpoints = cells[indices, axes].mean(-1)
    lower_halves[indices, axes, 1] = upper_halves[indices, axes, 0] = midpoints
    return np.concatenate([lower_halves, upper_halves])

"""The ends of profile intervals, each verified from more than one start."""

import numpy as np

from jaxel._density.parameters import ParameterLayout
from jaxel._estimation.estimate import Estimate
from jaxel._estimation.hypotheses import (
    STATISTIC_TOLERANCE,
    compute_statistics,
    require_profiles,
    split_batch,
)
from jaxel._optimisation.fusion import run_algorithm
from jaxel._optimisation.minimisation import minimise
from jaxel._optimisation.profile import MAX_DISTANCE, ProfileLine, follow_profile
from jaxel._solver.dual import Status

MAX_RESTARTS = 8
MIN_UNBOUNDED_DISTANCE = MAX_DISTANCE / 1e3  # past it, a failure is caused by rounding
VERIFICATION_TOLERANCE = 3e-4  # of the gradient; the statistic is then within STATISTIC_TOLERANCE
SMOOTH_RELATIVE_ADVANCE = 1e-6
NON_SMOOTH_ADVANCES = (0.02, 0.1, 0.25)  # in standard errors


def find_endpoints(estimate: Estimate, layout: ParameterLayout, line: ProfileLine) -> np.ndarray:
    """The distance along each line at which the statistic reaches its critical value.

    It is the line's `max_distance`, which may be inf, or the edge of the feasible set, where one of
    those comes first.
    """
    batches = split_batch(estimate, len(line.direction))
    return np.concatenate(
        [_find_batch_endpoints(estimate, layout, line.select_members(x)) for x in batches]
    )


def _find_batch_endpoints(
    estimate: Estimate, layout: ParameterLayout, line: ProfileLine
) -> np.ndarray:
    problem, limits = estimate.problem, line.max_distance
    ends, is_pending = np.minimum(limits, MAX_DISTANCE), line.critical_value < np.inf
    distances = np.where(is_pending, 0.0, limits)
    positions = np.tile(problem.centre, (len(limits), 1))
    for _ in range(MAX_RESTARTS):
        origins = np.where(is_pending, distances, 0.0)
        remainder = line._replace(
            constraint=line.build_constraint(origins), max_distance=ends - origins
        )
        point = run_algorithm(
            follow_profile, problem, estimate.objective, remainder, positions, is_pending
        )
        distances, positions = distances + point.distance, point.minimum.position.copy()
        has_converged = point.status == Status.CONVERGED
        is_at_limit = np.where(
            has_converged,
            point.distance >= remainder.max_distance,
            (limits == np.inf) & (distances > MIN_UNBOUNDED_DISTANCE),
        )
        is_pending = is_pending & ~is_at_limit
        require_profiles(
            np.where(is_pending, point.status, 0), remainder.build_constraint(point.distance)
        )
        distances = np.where(is_at_limit, limits, distances)

        statistics = compute_statistics(estimate, layout, point.minimum)
        is_crossing = problem.is_smooth & (
            np.abs(statistics - line.critical_value) < STATISTIC_TOLERANCE
        )
        is_complete = is_crossing | (point.status == Status.INFEASIBLE) | (not problem.is_smooth)
        checks = [
            (index, *check)
            for index in np.flatnonzero(is_pending)
            for check in _list_checks(
                estimate, distances[index], positions[index], is_crossing[index]
            )
        ]
        if checks:
            members, trial_distances, starts = map(np.array, zip(*checks, strict=True))
            trial_distances = np.minimum(trial_distances, ends[members])
            constraint = line.select_members(members).build_constraint(trial_distances)
            minima = run_algorithm(minimise, problem, constraint, starts, VERIFICATION_TOLERANCE)
            is_inside = (
                compute_statistics(estimate, layout, minima)
                < line.critical_value[members] - STATISTIC_TOLERANCE
            )
            # The line continues from its last check that was still inside the interval.
            distances[members[is_inside]], positions[members[is_inside]] = (
                trial_distances[is_inside],
                minima.position[is_inside],
            )
            is_complete[members[is_inside]] = False
        if not (is_pending := is_pending & ~is_complete).any():
            break
    # With discontinuous equations, every restart may find a lower value a little farther on.
    if problem.is_smooth and is_pending.any():
        require_profiles(
            is_pending * Status.NOT_CONVERGED,
            line.build_constraint(np.where(is_pending, distances, 0.0)),
        )
    return distances


def _list_checks(
    estimate: Estimate, distance: float, position: np.ndarray, is_crossing: bool
) -> list[tuple[float, np.ndarray]]:
    """Distances and starts at which the statistic must not be below its critical value."""
    centre = estimate.problem.centre
    if not estimate.problem.is_smooth:
        return [(distance + advance, position) for advance in NON_SMOOTH_ADVANCES]
    other_starts = [centre, (centre + position) / 2] if len(centre) > 1 else []
    if is_crossing:
        return [(distance, start) for start in other_starts]
    distance += SMOOTH_RELATIVE_ADVANCE * (1 + distance)
    return [(distance, start) for start in (position, *other_starts)]

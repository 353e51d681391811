"""A population of random searches with shrinking steps, for discontinuous estimating functions.

Their gradient is zero between the discontinuities, so no descent method finds their minimum.
"""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxel._density.evaluation import compute_log_densities
from jaxel._optimisation.manifold import ConstraintManifold
from jaxel._optimisation.problem import Constraint, Minimum, OptimisationProblem
from jaxel._runtime.arrays import AnyArray, get_namespace, run_loop
from jaxel._solver.dual import Status

POPULATION_SIZE = 32
ROUNDS_PER_DIMENSION, MAX_DIMENSIONS = 60, 4
# Most rounds span the constant pieces near the minimum. The last ones converge to a piece's edge.
SCHEDULE_FRACTIONS, SCHEDULE_LOG10_SCALES = np.array([0, 0.6, 1]), np.array([0.2, -1.3, -7])
# Tied data give wide constant pieces and narrow minima, so the candidates' step sizes differ.
CANDIDATE_SCALES = 1.5 * 3.0 ** (np.arange(POPULATION_SIZE) % 4 - 2)


class _Population(NamedTuple):
    positions: AnyArray  # (member, candidate, size), best first
    objectives: AnyArray
    round_index: AnyArray
    is_locally_constant: AnyArray  # in a late round, every trial had the best objective


def run_annealing(
    problem: OptimisationProblem,
    constraint: Constraint,
    positions: AnyArray,
    is_active: AnyArray,
    sufficient_objective: AnyArray,
) -> Minimum:
    """The steps come from a fixed seed, so the result is a function of the problem."""
    xp, (member_count, size) = get_namespace(positions), positions.shape
    members = np.repeat(np.arange(member_count), POPULATION_SIZE)
    factors = xp.broadcast_to(problem.covariance_factor, (len(members), size, size))
    manifold = ConstraintManifold(constraint.select_members(members), problem.bounds, factors)
    no_bounds, noise = xp.zeros((len(members), size), bool), xp.asarray(_generate_steps(size))
    starts = manifold.retract(positions[members], no_bounds, is_active[members])
    normals, _ = manifold.find_normals(starts, xp.full(starts.shape, xp.nan), is_active[members])
    projectors = (xp.eye(size) - normals.pseudoinverse @ normals.rows)[::POPULATION_SIZE]
    dimensions = xp.round(xp.trace(projectors, axis1=1, axis2=2))
    round_counts = xp.maximum(ROUNDS_PER_DIMENSION * xp.minimum(dimensions, MAX_DIMENSIONS), 1)
    density = dataclasses.replace(problem.density, is_coarse=False)
    step_maps = (problem.covariance_factor @ projectors).mT

    def run_round(state: _Population, is_active: AnyArray) -> _Population:
        progress = state.round_index / round_counts
        scales = 10 ** xp.interp(progress, SCHEDULE_FRACTIONS, SCHEDULE_LOG10_SCALES)
        steps = scales[:, None, None] * noise[state.round_index % len(noise)] @ step_maps
        trials = (state.positions + steps).reshape(-1, size)
        is_candidate_active = is_active[members]
        if not manifold.is_flat:
            trials = manifold.retract(trials, no_bounds, is_candidate_active)
        is_candidate_active &= ~xp.isnan(trials).any(1)
        log_densities, statuses, _ = compute_log_densities(density, trials, is_candidate_active)
        is_solved = is_candidate_active & (statuses == Status.CONVERGED)
        objectives = xp.where(is_solved, -log_densities, xp.inf).reshape(state.objectives.shape)
        return _select_survivors(state, trials.reshape(steps.shape), objectives, progress)

    shape = (member_count, POPULATION_SIZE)
    zeros = xp.zeros(member_count, int)
    initial = _Population(starts.reshape(*shape, size), xp.full(shape, xp.inf), zeros, zeros > 0)

    def is_running(state: _Population) -> AnyArray:
        is_finished = state.is_locally_constant | (state.objectives[:, 0] < sufficient_objective)
        return is_active & ~is_finished & (state.round_index < round_counts)

    final = run_loop(is_running, run_round, initial)
    status = xp.where(final.objectives[:, 0] < xp.inf, Status.CONVERGED, Status.INFEASIBLE)
    return Minimum(
        final.positions[:, 0], final.objectives[:, 0], xp.zeros(constraint.value.shape), status
    )


def _generate_steps(size: int) -> np.ndarray:
    """(round, candidate, size). The first candidate begins by evaluating the start itself."""
    shape = (ROUNDS_PER_DIMENSION * min(size, MAX_DIMENSIONS), POPULATION_SIZE, size)
    steps = np.random.default_rng(0).standard_normal(shape) * CANDIDATE_SCALES[:, None]
    steps[0, 0] = 0
    return steps


def _select_survivors(
    state: _Population, trials: AnyArray, objectives: AnyArray, progress: AnyArray
) -> _Population:
    """Keep each improvement. Copies of the best replace the worst, and more so in later rounds."""
    xp = get_namespace(trials)
    is_constant = (objectives == state.objectives[:, :1]).all(1) & (
        progress > SCHEDULE_FRACTIONS[1]
    )
    is_improved = (objectives <= state.objectives) & (objectives < xp.inf)
    positions = xp.where(is_improved[..., None], trials, state.positions)
    objectives = xp.minimum(objectives, state.objectives)
    survivor_counts = xp.maximum(POPULATION_SIZE * (1 - progress), 1).astype(int)
    members = xp.arange(len(trials))[:, None]
    ranks = xp.arange(POPULATION_SIZE) % survivor_counts[:, None]
    order = xp.argsort(objectives, axis=1, stable=True)[members, ranks]
    return _Population(
        positions[members, order], objectives[members, order], state.round_index + 1, is_constant
    )

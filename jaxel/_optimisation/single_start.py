"""A whole fit from one start, in traced code: GMM, minimisation and the covariance."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxel._density.continuity import detect_discontinuities
from jaxel._density.information import compute_fitted_information, compute_information
from jaxel._density.log_density import LogDensity
from jaxel._optimisation.gmm import run_gmm
from jaxel._optimisation.minimisation import minimise
from jaxel._optimisation.problem import OptimisationProblem
from jaxel._solver.dual import Status

CONTINUITY_RADIUS = 2.0  # standard errors along each axis


class SingleStartEstimate(NamedTuple):
    """The problem, centred on its minimum, and what is known there."""

    problem: OptimisationProblem
    covariance_factor: Array  # under the fitted weights
    objective: Array
    status: Array


def estimate_from_one_start(
    density: LogDensity, position: Array, is_smooth: bool
) -> SingleStartEstimate:
    """The steps of `Model.fit`, without its restarts."""
    start = run_gmm(density, position[None])
    factor = start.covariance_factor[0]
    minimum = minimise(
        OptimisationProblem(density, start.position[0], factor, None, is_smooth),
        None,
        start.position,
    )
    centre, status = minimum.position[0], minimum.status[0]
    if is_smooth and density.equation_count <= len(position):  # at a root, the weights are uniform
        information = compute_information(density, centre[None])
    else:
        information = compute_fitted_information(density, centre, None if is_smooth else factor)
    status = jnp.where(status == Status.CONVERGED, information.status[0], status)
    is_unidentified = information.status[0] == Status.UNIDENTIFIED
    status = jnp.where(
        is_unidentified & (status == Status.NOT_CONVERGED), Status.UNIDENTIFIED, status
    )
    factor = jnp.where(
        information.status[0] == Status.CONVERGED, information.covariance_factor[0], factor
    )
    if is_smooth and density.may_be_discontinuous:
        is_discontinuous = detect_discontinuities(
            density, centre[None], CONTINUITY_RADIUS * factor.sum(1)[None]
        )[0]
        status = jnp.where(
            is_discontinuous & (status != Status.INFEASIBLE), Status.NOT_SMOOTH, status
        )
    status = jnp.where(
        jnp.isnan(start.objective[0]) & (status != Status.CONVERGED), Status.NOT_FINITE, status
    )
    problem = OptimisationProblem(density, centre, factor, None, is_smooth)
    return SingleStartEstimate(problem, factor, minimum.objective[0], status.astype(jnp.int32))

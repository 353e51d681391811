"""NUTS and HMC transitions, which report why each truncated trajectory ended."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.hmc_util import dual_averaging

from jaxel._density.log_density import LogDensity
from jaxel._mcmc.base import record_steps
from jaxel._mcmc.random import sample_normals
from jaxel._mcmc.trajectory import IntegratorState, sample_hmc_trajectory, sample_nuts_trajectory
from jaxel._runtime.arrays import AnyArray

# A new chain's log density. Its first step has no length and is always accepted, which evaluates
# the start without compiling the solver a second time.
UNKNOWN_LOG_DENSITY = -1e300
_, _update_dual_averaging = dual_averaging()


class HMCParameters(NamedTuple):
    """What all the chains share."""

    covariance_factor: AnyArray  # the position moves by covariance_factor @ momentum
    step_size: AnyArray
    target_acceptance_rate: AnyArray  # NaN holds the step size fixed


class HMCState(NamedTuple):
    """One chain, or all of them along a leading axis."""

    position: AnyArray
    gradient: AnyArray
    log_density: AnyArray
    counter: AnyArray  # of its random numbers
    dual_averaging: tuple  # of the log step size, relative to the parameters'


class HMCInfo(NamedTuple):
    """What one transition reports."""

    position: AnyArray
    log_density: AnyArray
    energy: AnyArray
    acceptance_rate: AnyArray
    step_count: AnyArray
    is_divergent: AnyArray  # the trajectory was truncated, for any reason
    status: AnyArray  # of the solve at its last point


def init_hmc_state(positions: AnyArray, counters: AnyArray) -> HMCState:
    """Chains whose step size is yet to adapt."""
    zeros = np.zeros(positions.shape[:-1])
    averaging = (zeros, zeros, zeros, zeros.astype(int), zeros)
    return HMCState(
        positions, np.zeros(positions.shape), zeros + UNKNOWN_LOG_DENSITY, counters, averaging
    )


def get_adapted_step_sizes(state: HMCState, parameters: HMCParameters) -> np.ndarray:
    """Each chain's averaged step size (Hoffman and Gelman 2014, section 3.2)."""
    return parameters.step_size * np.exp(state.dual_averaging[1])


def step_hmc(
    is_nuts: bool, density: LogDensity, state: HMCState, parameters: HMCParameters
) -> tuple[HMCState, HMCInfo]:
    """One transition of one chain."""
    step_size = parameters.step_size * jnp.exp(state.dual_averaging[0])
    step_size = jnp.where(state.log_density == UNKNOWN_LOG_DENSITY, 0, step_size)
    factor, size = parameters.covariance_factor, len(state.position)

    def integrate(point: IntegratorState) -> tuple[IntegratorState, Array]:
        """One leapfrog step. Sums of products fuse, where small matrix products would not."""
        momentum = point.momentum + step_size / 2 * point.gradient
        position = point.position + step_size * (factor * momentum).sum(1)
        differentiate = jax.value_and_grad(density.compute_log_density, has_aux=True)
        (log_density, status), gradient = differentiate(position)
        gradient = (gradient[:, None] * factor).sum(0)
        offset, momentum = point.offset + step_size * momentum, momentum + step_size / 2 * gradient
        return IntegratorState(position, offset, momentum, gradient, log_density), status

    momentum, counter = sample_normals(state.counter, (size,))
    start = IntegratorState(
        state.position, jnp.zeros(size), momentum, state.gradient, state.log_density
    )
    if is_nuts:
        result, counter = sample_nuts_trajectory(integrate, start, counter)
    else:
        result, counter = sample_hmc_trajectory(integrate, start, counter, step_size)
    point, acceptance_rate = result.proposal, result.acceptance_sum / result.step_count
    averaging = lax.cond(
        jnp.isnan(parameters.target_acceptance_rate) | (step_size == 0),
        lambda _, averaging: averaging,
        _update_dual_averaging,
        parameters.target_acceptance_rate - acceptance_rate,
        state.dual_averaging,
    )
    info = HMCInfo(
        point.position,
        point.log_density,
        point.energy,
        acceptance_rate,
        result.step_count,
        result.is_divergent,
        result.status,
    )
    return HMCState(point.position, point.gradient, point.log_density, counter, averaging), info


def run_hmc_steps(
    buffer_length: int,
    is_nuts: bool,
    density: LogDensity,
    state: HMCState,
    parameters: HMCParameters,
    step_count: Array | int,
) -> tuple[HMCState, HMCInfo]:
    """Take `step_count` transitions of one chain, and record them."""
    zero = jnp.zeros(())
    template = HMCInfo(
        state.position, zero, zero, zero, zero.astype(int), zero > 0, zero.astype(jnp.int32)
    )
    return record_steps(
        lambda state, _: step_hmc(is_nuts, density, state, parameters),
        state,
        template,
        step_count,
        buffer_length,
    )

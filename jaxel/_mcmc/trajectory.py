"""One NUTS or HMC trajectory, in whitened coordinates.

NUTS is Hoffman and Gelman's (2014), with Betancourt's (2017) multinomial sampling. NumPyro's nests
two loops and calls `jax.random` in each, which takes most of a small model's time. This has one
loop, and it reports the solver's status, which separates exits from the hull from divergences.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxel._mcmc.random import sample_uniforms
from jaxel._solver.dual import Status

MAX_TREE_DEPTH = 10
MAX_ENERGY_ERROR = 1000.0
SUBTREE_SIZES = 2 ** np.arange(1, MAX_TREE_DEPTH)


class IntegratorState(NamedTuple):
    """A point in phase space."""

    position: Array
    offset: Array  # whitened, from where the trajectory began
    momentum: Array
    gradient: Array  # of the log density, whitened
    log_density: Array

    @property
    def energy(self) -> Array:
        """The Hamiltonian."""
        return (self.momentum**2).sum() / 2 - self.log_density


class TrajectoryResult(NamedTuple):
    """All fields are floats, so that they pack into one vector."""

    proposal: IntegratorState
    acceptance_sum: Array
    step_count: Array
    is_divergent: Array  # it was truncated, for any reason
    status: Array  # of the solve at its last point


type Integrator = Callable[[IntegratorState], tuple[IntegratorState, Array]]  # with a status


class _Tree(NamedTuple):
    """Both ends' momenta point outwards, so the tree always grows forwards from its front."""

    result: TrajectoryResult
    front: IntegratorState
    back: IntegratorState
    log_weight: Array  # of the points before this doubling
    subtree_proposal: IntegratorState  # sampled from this doubling
    subtree_log_weight: Array
    subtree_start: Array  # how many steps were taken before this doubling
    is_growing: Array


class _LoopState(NamedTuple):
    packed_tree: Array
    checkpoints: Array  # the offset and momentum at the start of the current subtree of each size
    counter: Array


def sample_nuts_trajectory(
    integrate: Integrator, start: IntegratorState, counter: Array
) -> tuple[TrajectoryResult, Array]:
    """Double the trajectory until it turns. Returns the random counter too."""
    zero, energy = jnp.zeros(()), start.energy
    # The momentum is symmetric, so the first doubling needs no random direction.
    back = start._replace(momentum=-start.momentum)
    result = TrajectoryResult(start, zero, zero, zero, zero)
    packed, unpack = ravel_pytree(
        _Tree(result, start, back, zero, start, zero - jnp.inf, zero, zero + 1)
    )

    # As in the solver's loop, the algebra is inside a branch, where XLA schedules it for less.
    def grow_tree(state: _LoopState) -> _LoopState:
        point, status = integrate(unpack(state.packed_tree).front)
        is_within_energy_limit = energy - point.energy >= -MAX_ENERGY_ERROR
        extend, truncate = (
            functools.partial(branch, unpack, energy)
            for branch in (_extend_tree, _record_divergence)
        )
        return lax.cond(is_within_energy_limit, extend, truncate, state, point, status)

    checkpoints = jnp.zeros((len(SUBTREE_SIZES), 2, len(start.position)))
    final = lax.while_loop(
        lambda state: unpack(state.packed_tree).is_growing > 0,
        grow_tree,
        _LoopState(packed, checkpoints, counter),
    )
    return unpack(final.packed_tree).result, final.counter


def _record_divergence(
    unpack: Callable[[Array], _Tree],
    _energy: Array,
    state: _LoopState,
    _point: IntegratorState,
    status: Array,
) -> _LoopState:
    tree = unpack(state.packed_tree)
    result = tree.result._replace(
        step_count=tree.result.step_count + 1, is_divergent=jnp.ones(()), status=status
    )
    return state._replace(
        packed_tree=ravel_pytree(tree._replace(result=result, is_growing=jnp.zeros(())))[0]
    )


def _extend_tree(
    unpack: Callable[[Array], _Tree],
    energy: Array,
    state: _LoopState,
    point: IntegratorState,
    status: Array,
) -> _LoopState:
    tree, log_weight = unpack(state.packed_tree), energy - point.energy
    (subtree_uniform, tree_uniform, direction_uniform), counter = sample_uniforms(
        state.counter, (3,)
    )
    index = (tree.result.step_count - tree.subtree_start).astype(int)
    checkpoints, is_subtree_turning = _check_subtrees(state.checkpoints, index, point)
    is_complete = ~is_subtree_turning & (index == tree.subtree_start)

    subtree_log_weight = jnp.logaddexp(tree.subtree_log_weight, log_weight)
    is_sampled = subtree_uniform < jnp.exp(log_weight - subtree_log_weight)
    subtree_proposal = _select_point(is_sampled, point, tree.subtree_proposal)
    is_accepted = is_complete & (tree_uniform < jnp.exp(subtree_log_weight - tree.log_weight))
    step_count = tree.result.step_count + 1
    is_finished = _is_turning(tree.back.offset, -tree.back.momentum, point) | (
        step_count >= 2**MAX_TREE_DEPTH - 1
    )
    is_finished |= (point.position == tree.front.position).all()  # a stuck chain would never turn
    is_reversed = is_complete & (direction_uniform < 0.5)
    result = TrajectoryResult(
        _select_point(is_accepted, subtree_proposal, tree.result.proposal),
        tree.result.acceptance_sum + jnp.exp(jnp.minimum(log_weight, 0)),
        step_count,
        jnp.zeros(()),
        status,
    )
    tree = _Tree(
        result,
        _select_point(is_reversed, tree.back, point),
        _select_point(is_reversed, point, tree.back),
        jnp.where(is_complete, jnp.logaddexp(tree.log_weight, subtree_log_weight), tree.log_weight),
        subtree_proposal,
        jnp.where(is_complete, -jnp.inf, subtree_log_weight),
        jnp.where(is_complete, step_count, tree.subtree_start),
        ~is_subtree_turning & ~(is_complete & is_finished),
    )
    return _LoopState(ravel_pytree(tree)[0], checkpoints, counter)


def _check_subtrees(
    checkpoints: Array, index: Array, point: IntegratorState
) -> tuple[Array, Array]:
    """Store the point for each subtree that it begins, and test each subtree that it ends."""
    begins_subtree = index & (SUBTREE_SIZES - 1) == 0
    checkpoints = jnp.where(
        begins_subtree[:, None, None], jnp.stack([point.offset, point.momentum]), checkpoints
    )
    ends_subtree = (index + 1) & (SUBTREE_SIZES - 1) == 0
    return checkpoints, (
        _is_turning(checkpoints[:, 0], checkpoints[:, 1], point) & ends_subtree
    ).any()


def sample_hmc_trajectory(
    integrate: Integrator, start: IntegratorState, counter: Array, step_size: Array
) -> tuple[TrajectoryResult, Array]:
    """Take a random number of steps, and accept or reject the end."""
    (jitter, uniform), counter = sample_uniforms(counter, (2,))
    # A quarter period of a standard normal's orbit decorrelates it. Jitter avoids resonance.
    length = jnp.minimum(jnp.pi / 2 * (0.5 + jitter) / step_size, 2**MAX_TREE_DEPTH)
    step_count, end, status = lax.while_loop(
        lambda path: (
            (path[0] < jnp.where(step_size > 0, length, 1)) & (path[2] == Status.CONVERGED)
        ),
        lambda path: (path[0] + 1, *integrate(path[1])),
        (jnp.zeros(()), start, jnp.int32(Status.CONVERGED)),
    )
    log_ratio = jnp.where(jnp.isnan(end.energy), -jnp.inf, start.energy - end.energy)
    acceptance_rate = jnp.exp(jnp.minimum(log_ratio, 0))
    proposal = _select_point(uniform < acceptance_rate, end, start)
    is_divergent = log_ratio < -MAX_ENERGY_ERROR
    return TrajectoryResult(
        proposal, acceptance_rate * step_count, step_count, is_divergent, status
    ), counter


def _is_turning(offset: Array, momentum: Array, end: IntegratorState) -> Array:
    """Whether the distance from an earlier point to `end` has stopped growing, at either end."""
    span = end.offset - offset
    return jnp.minimum((span * momentum).sum(-1), (span * end.momentum).sum(-1)) <= 0


def _select_point(
    condition: Array, if_true: IntegratorState, if_false: IntegratorState
) -> IntegratorState:
    return jax.tree.map(functools.partial(jnp.where, condition), if_true, if_false)

"""Metropolis-Hastings with independent proposals (Tierney 1994). It needs no gradient.

One step is a block: a random-walk move, then many independent proposals, all evaluated together.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxel._density.evaluation import compute_log_densities
from jaxel._density.log_density import LogDensity
from jaxel._mcmc.base import record_steps
from jaxel._mcmc.proposal import HEAVY_TAIL_DF, Proposal, build_proposal, refit_proposal
from jaxel._mcmc.random import ProposalNoise, sample_counted_noise
from jaxel._runtime.arrays import AnyArray, get_namespace, ignore_float_errors
from jaxel._runtime.mapping import map_members
from jaxel._solver.dual import is_failure

WINDOW_LENGTH = 256  # proposals between refits
SHORT_BLOCK_LENGTH = 16
TRACED_WINDOW_COUNT = 4
RANDOM_WALK_SCALE = 2.0  # over √size, which suits a normal posterior


class IndependenceState(NamedTuple):
    """The chains, along a leading axis."""

    position: AnyArray
    log_density: AnyArray


class IndependenceInfo(NamedTuple):
    """The draws, with axes (chain, proposal)."""

    position: AnyArray
    log_density: AnyArray
    is_accepted: AnyArray
    status: AnyArray  # of the proposal's solve
    proposal: AnyArray
    log_weight: AnyArray  # the proposal's importance weight


@ignore_float_errors
def step_independence(
    density: LogDensity,
    state: IndependenceState,
    proposal: Proposal,
    df: int,
    noise: ProposalNoise,
) -> tuple[IndependenceState, IndependenceInfo]:
    """Run a block in each chain. `noise` has axes (chain, 1 + proposals)."""
    xp, (chain_count, _, size) = get_namespace(state.position), noise.standard_t.shape
    walk_factor = (
        RANDOM_WALK_SCALE / size**0.5 * proposal.scale_factors[proposal.log_fractions.argmax()]
    )
    walk = state.position[:, None] + noise.standard_t[:, :1] @ walk_factor.T
    proposals = proposal.transform_noise(noise)[:, 1:]
    candidates = xp.concatenate([walk, proposals], axis=1)
    evaluation = compute_log_densities(density, candidates.reshape(-1, size))
    log_densities, statuses = (x.reshape(chain_count, -1) for x in evaluation[:2])

    # Index 0 is the current position, 1 the random walk's, and the rest are independent.
    positions = xp.concatenate([state.position[:, None], candidates], axis=1)
    log_densities = xp.where(xp.isnan(log_densities), -xp.inf, log_densities)
    log_densities = xp.concatenate([state.log_density[:, None], log_densities], axis=1)
    log_proposal = proposal.compute_log_density(proposal.whiten(positions.reshape(-1, size)), df)[0]
    log_weights = log_densities - log_proposal.reshape(chain_count, -1)
    indices = map_members(
        _accept_in_sequence,
        None,
        log_densities[:, :2],
        log_weights,
        noise.log_uniform,
        is_shared=True,
    )
    chains = xp.arange(chain_count)[:, None]
    # The random walk has no record of its own, so the first draw reports its failure.
    is_walk_failure = is_failure(statuses[:, :1]) & (xp.arange(indices.shape[1]) == 0)
    info = IndependenceInfo(
        positions[chains, indices],
        log_densities[chains, indices],
        indices == 2 + xp.arange(indices.shape[1]),
        xp.where(is_walk_failure, statuses[:, :1], statuses[:, 1:]),
        proposals,
        log_weights[:, 2:],
    )
    return IndependenceState(info.position[:, -1], info.log_density[:, -1]), info


def _accept_in_sequence(
    _: None, log_densities: Array, log_weights: Array, log_uniforms: Array
) -> Array:
    """The index of one chain's position after each independent proposal."""

    def decide(current: Array, candidate: tuple[Array, Array]) -> tuple[Array, Array]:
        index, log_uniform = candidate
        current = jnp.where(log_weights[index] - log_weights[current] > log_uniform, index, current)
        return current, current

    after_walk = (log_densities[1] - log_densities[0] > log_uniforms[0]).astype(int)
    return lax.scan(decide, after_walk, (jnp.arange(2, len(log_weights)), log_uniforms[1:]))[1]


def run_independence_steps(
    buffer_length: int,
    block_length: int,
    df: int,
    density: LogDensity,
    carry: tuple[IndependenceState, Array],
    proposal: Proposal,
    step_count: Array | int,
) -> tuple[tuple[IndependenceState, Array], IndependenceInfo]:
    """Run one chain in traced code. `carry` has its state and random counter."""
    state, counter = carry
    size, block_shape = len(state.position), (1, block_length + 1)
    noise, next_counter = sample_counted_noise(
        counter, buffer_length, step_count, block_shape, size, df
    )

    def step(state: IndependenceState, index: Array) -> tuple[IndependenceState, IndependenceInfo]:
        batch = jax.tree.map(lambda x: x[None], state)
        block_noise = jax.tree.map(lambda x: x[index], noise)
        result = step_independence(density, batch, proposal, df, block_noise)
        return jax.tree.map(lambda x: x[0], result)

    points, numbers = jnp.zeros((block_length, size)), jnp.zeros(block_length)
    template = IndependenceInfo(
        points, numbers, numbers > 0, numbers.astype(jnp.int32), points, numbers
    )
    state, info = record_steps(step, state, template, step_count, buffer_length)
    return (state, next_counter), info


def run_adaptive_chain(
    density: LogDensity, centre: Array, scale_factor: Array, key: Array, draw_count: int
) -> IndependenceInfo:
    """A whole chain in traced code: windows of warm-up, and then the draws."""
    block_count = -(-max(draw_count, WINDOW_LENGTH) // SHORT_BLOCK_LENGTH)

    @jax.jit  # traced once, for both its shapes and its values
    def run_window(index: Array, carry: tuple, proposal: Proposal) -> tuple:
        step_count = jnp.where(
            index < TRACED_WINDOW_COUNT, WINDOW_LENGTH // SHORT_BLOCK_LENGTH, block_count
        )
        carry, info = run_independence_steps(
            block_count, SHORT_BLOCK_LENGTH, HEAVY_TAIL_DF, density, carry, proposal, step_count
        )
        info = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), info)
        return (
            carry,
            refit_proposal(
                proposal, info.proposal[:WINDOW_LENGTH], info.log_weight[:WINDOW_LENGTH]
            ),
            info,
        )

    # With a log density of −inf, the first feasible proposal is accepted.
    carry = IndependenceState(centre, jnp.float64(-jnp.inf)), jax.random.bits(key, dtype=jnp.uint64)
    initial = carry, build_proposal(jnp.ones(1), centre[None], scale_factor[None])
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(run_window, 0, *initial)[2])
    info = lax.fori_loop(
        0, TRACED_WINDOW_COUNT + 1, lambda k, x: run_window(k, *x[:2]), (*initial, zeros)
    )[2]
    return jax.tree.map(lambda x: x[:draw_count], info)

"""The protocol of a sampler, and the loop that records its steps.

A sampler is a pure function `step(density, state, parameters) -> (state, info)`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from jaxel._runtime.arrays import AnyArray

MIN_MOVE_RATE = 0.01  # a chain that moves in fewer of its steps is stuck


def compute_move_rate(positions: AnyArray) -> AnyArray:
    """The fraction of steps that change the position, from axes (..., draw, coordinate)."""
    return (positions[..., 1:, :] != positions[..., :-1, :]).any(-1).mean(-1)


def record_steps[State, Info](
    step: Callable[[State, Array], tuple[State, Info]],
    state: State,
    info_template: Info,
    step_count: Array | int,
    buffer_length: int,
) -> tuple[State, Info]:
    """Run `step(state, index)`, and stack its infos in arrays of length `buffer_length`.

    `step_count` may be traced, so that no length of run needs a compile. An info is packed into one
    row, because on a CPU each array that a loop updates adds to its overhead.
    """
    row, unpack = ravel_pytree(info_template)

    def record(index: Array, carry: tuple[State, Array]) -> tuple[State, Array]:
        state, info = step(carry[0], index)
        return state, lax.dynamic_update_index_in_dim(carry[1], ravel_pytree(info)[0], index, 0)

    state, rows = lax.fori_loop(
        0, step_count, record, (state, jnp.zeros((buffer_length, len(row))))
    )
    return state, jax.vmap(unpack)(rows)

"""The samplers' random numbers. No other module knows the generators.

In traced code a chain's random state is a uint64 counter, each value of which is a Threefry key.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._runtime.arrays import AnyArray

MIN_UNIFORM = 2.0**-53


class ProposalNoise(NamedTuple):
    """What a batch of Metropolis-Hastings proposals needs."""

    standard_t: AnyArray  # with a last axis of coordinates
    component_uniform: AnyArray
    log_uniform: AnyArray


def sample_uniforms(counter: AnyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Numbers strictly between 0 and 1, and the next counter."""
    words = jnp.stack([counter >> 32, counter]).astype(jnp.uint32)
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.random.uniform(key, shape, minval=MIN_UNIFORM), counter + np.uint64(1)


def sample_normals(counter: AnyArray, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Standard normal numbers, and the next counter."""
    uniforms, counter = sample_uniforms(counter, shape)
    return _transform_to_normal(uniforms), counter


def sample_proposal_noise(
    rng: np.random.Generator, shape: tuple[int, ...], size: int, df: int
) -> ProposalNoise:
    """Draw on the host."""
    radius = np.sqrt(df / rng.chisquare(df, (*shape, 1)))
    standard_t = rng.standard_normal((*shape, size)) * radius
    return ProposalNoise(standard_t, rng.random(shape), -rng.standard_exponential(shape))


def sample_counted_noise(
    counter: Array,
    step_count: int,
    used_count: Array | int,
    shape: tuple[int, ...],
    size: int,
    df: int,
) -> tuple[ProposalNoise, Array]:
    """Draw for `step_count` steps in traced code, with the counter after `used_count` of them.

    So the stream does not depend on how a run is split into calls. `df` is even.
    """
    step_shape = (*shape, size + df // 2 + 2)
    counters = counter + jnp.arange(step_count, dtype=jnp.uint64)
    uniforms, _ = jax.vmap(lambda counter: sample_uniforms(counter, step_shape))(counters)
    # Half of a χ² with even df is a sum of exponentials.
    radius = jnp.sqrt(-(df // 2) / jnp.log(uniforms[..., size:-2].prod(-1, keepdims=True)))
    standard_t = _transform_to_normal(uniforms[..., :size]) * radius
    noise = ProposalNoise(standard_t, uniforms[..., -2], jnp.log(uniforms[..., -1]))
    return noise, counter + jnp.uint64(used_count)


def _transform_to_normal(uniforms: Array) -> Array:
    return 2**0.5 * lax.erf_inv(2 * uniforms - 1)

"""Control flow for algorithms that run on NumPy arrays on the host, and on JAX arrays when traced.

An algorithm works on a batch: every array in its state has a leading axis of members.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# A NumPy array on the host, or a JAX array in traced code. No static type describes both.
type AnyArray = Any

# NaN and infinity are values to these algorithms, as they are to JAX.
ignore_float_errors = np.errstate(all="ignore")


def is_on_host(array: AnyArray) -> bool:
    """Whether this is a NumPy array or scalar."""
    return isinstance(array, np.ndarray | np.generic)


def get_namespace(array: AnyArray) -> ModuleType:
    """`numpy` or `jax.numpy`."""
    return np if is_on_host(array) else jnp


def select_members[T](condition: AnyArray, if_true: T, if_false: T) -> T:
    """`where` on each leaf of two pytrees, with a flag for each member."""
    xp = get_namespace(condition)
    if xp is np and (true_count := np.count_nonzero(condition)) in (0, condition.size):
        return if_true if true_count else if_false

    def select(first: AnyArray, second: AnyArray) -> AnyArray:
        return xp.where(condition.reshape(-1, *[1] * (second.ndim - 1)), first, second)

    return jax.tree.map(select, if_true, if_false)


def run_loop[T](
    is_running: Callable[[T], AnyArray], step: Callable[[T, AnyArray], T], state: T
) -> T:
    """Repeat `step(state, is_active)` while any member runs. Finished members do not change."""
    is_active = is_running(state)
    if is_on_host(is_active):
        while is_active.any():
            state = select_members(is_active, step(state, is_active), state)
            is_active = is_running(state)
        return state

    def run_step(state: T) -> T:
        is_active = is_running(state)
        updated = _cast_like(step(state, is_active), state)
        return updated if is_active.size == 1 else select_members(is_active, updated, state)

    return lax.while_loop(lambda state: is_running(state).any(), run_step, state)


def update_members[T](condition: AnyArray, compute: Callable[[], T], default: T) -> T:
    """`compute()` for the flagged members and `default` for the rest. It runs only if any is."""

    def update() -> T:
        return select_members(condition, compute(), default)

    if is_on_host(condition):
        return update() if condition.any() else default
    return lax.cond(condition.any(), lambda: _cast_like(update(), default), lambda: default)


def _cast_like[T](values: T, template: T) -> T:
    return jax.tree.map(lambda x, y: jnp.asarray(x, jnp.result_type(y)), values, template)


def multiply_vectors(matrices: AnyArray, vectors: AnyArray) -> AnyArray:
    """The product of each matrix and vector, along any leading axes."""
    return (matrices @ vectors[..., None])[..., 0]


def compute_norms(vectors: AnyArray) -> AnyArray:
    """Euclidean norms along the last axis."""
    return (vectors * vectors).sum(-1) ** 0.5


def replace_non_finite(array: AnyArray) -> AnyArray:
    """Zeros in place of NaN and infinity, on which NumPy's factorisations raise."""
    xp = get_namespace(array)
    return xp.where(xp.isfinite(array), array, 0.0)

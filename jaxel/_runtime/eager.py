"""Compile a small solve so that XLA runs it in the caller's thread."""

import functools
from collections.abc import Callable, Hashable

import jax
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state

from jaxel._runtime.types import PyTree

MAX_EAGER_SHAPES = 32  # compiled at one time, for each function
MAX_SYNCHRONOUS_SIZE = 100_000  # entries of g; a longer solve loses nothing to a change of thread

with jax.core.eval_context():
    _EAGER_TRACE_STATE = get_opaque_trace_state()


def jit_synchronously(function: Callable[..., PyTree]) -> Callable:
    """`jax.jit`, for a function of a static criterion, `g` and counts that is often called eagerly.

    On a CPU, XLA hands each call to another thread, which takes a small call from 23 µs to 81. It
    keeps a program that has a host callback in the caller's thread, so this adds one that never
    runs. A traced call gets no callback.
    """

    def run_in_calling_thread(criterion: Hashable, g: Array, counts: Array | None) -> PyTree:
        result = function(criterion, g, counts)
        if g.size > MAX_SYNCHRONOUS_SIZE or jax.default_backend() != "cpu":
            return result
        (value, *rest), tree = jax.tree.flatten(result)
        echo = lambda value: jax.pure_callback(lambda same: same, value, value)  # noqa: E731
        # The first result is a log ratio, and so never positive.
        return jax.tree.unflatten(tree, [lax.cond(value > 0, echo, lambda v: v, value), *rest])

    # JAX's caches hold each new partial weakly, so they release its code with this entry.
    @functools.lru_cache(MAX_EAGER_SHAPES)
    def get_jitted(criterion: Hashable, shape: tuple[int, ...]) -> Callable:
        return jax.jit(functools.partial(run_in_calling_thread, criterion))

    def dispatch(criterion: Hashable, g: Array, counts: Array | None) -> PyTree:
        if get_opaque_trace_state() != _EAGER_TRACE_STATE:
            return function(criterion, g, counts)
        return get_jitted(criterion, g.shape)(g, counts)

    return dispatch

"""Record in a trace which values come from which solve, so that a sweep can count its failures."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

STATUS_TAG = "jaxel.status"


def attach_status[T](status: Array, values: T) -> T:
    """Return `values` unchanged, as functions of the tagged `status`. XLA removes the selection."""
    condition = checkpoint_name(status, STATUS_TAG) >= 0
    return jax.tree.map(lambda value: jnp.where(condition, value, value), values)

"""Names for the values that no static type describes."""

from typing import Any

type PyTree = Any  # arrays in nested containers, as `jax.tree` traverses them
type UserData = Any  # a list, array, column or data frame, or a pytree of them, as a user holds it

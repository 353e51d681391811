"""The layout of named parameters in one flat vector."""

import math
from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from numpyro.distributions import biject_to
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from jaxel._density.labels import list_labels
from jaxel._runtime.arrays import AnyArray, get_namespace, is_on_host


class ParameterLayout:
    """Names, labels, bounds and flattening.

    A parameter with a lower or an upper bound keeps its own scale, so that it can rest on the
    bound. Any other constraint is transformed away.

    Attributes:
        shapes: of each parameter, in the order of the flat position.
        labels: of each scalar in the parameters.
        size: of the flat position.
        limits: the position's lower and upper bounds, (2, size).
        transforms: by name, from a position's entries to a parameter that is not those entries.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        constraints: Mapping[str, Constraint] | None = None,
    ) -> None:
        self.shapes, self.labels = dict(shapes), list_labels(shapes)
        self.transforms: dict[str, Transform] = {}
        self._position_shapes = dict(shapes)
        self._bounds = dict.fromkeys(shapes, (-np.inf, np.inf))
        for name, constraint in (constraints or {}).items():
            base = getattr(constraint, "base_constraint", constraint)
            self._bounds[name] = (
                getattr(base, "lower_bound", -np.inf),
                getattr(base, "upper_bound", np.inf),
            )
            if not hasattr(base, "lower_bound") and not hasattr(base, "upper_bound"):
                self.transforms[name] = biject_to(constraint)
                self._position_shapes[name] = self.transforms[name].inverse_shape(shapes[name])
        self.limits = self._stack_limits(self._position_shapes)
        self.size = self.limits.shape[1]

    @property
    def bounds(self) -> np.ndarray | None:
        """`limits`, or None if all are infinite."""
        return self.limits if np.isfinite(self.limits).any() else None

    @property
    def scalar_limits(self) -> np.ndarray:
        """The bounds of the scalars that `labels` names."""
        return self._stack_limits(self.shapes)

    @property
    def is_transformed(self) -> np.ndarray:
        """Which entries of a position pass through a transform."""
        sizes = list(map(math.prod, self._position_shapes.values()))
        return np.repeat([name in self.transforms for name in self.shapes], sizes)

    def unflatten(self, position: AnyArray) -> dict[str, AnyArray]:
        """The parameters at a position, or at many along leading axes."""
        params, start = {}, 0
        for name, shape in self._position_shapes.items():
            entries = position[..., start : (start := start + math.prod(shape))]
            value = entries.reshape(position.shape[:-1] + shape)
            params[name] = self.transforms[name](value) if name in self.transforms else value
        return params

    def flatten(self, params: Mapping[str, AnyArray]) -> AnyArray:
        """The reverse of `unflatten`."""
        pieces = []
        for name, shape in self._position_shapes.items():
            value = params[name]
            if name in self.transforms:
                value = self.transforms[name].inv(value)
                value = np.asarray(value) if is_on_host(params[name]) else value
            pieces.append(value.reshape(*value.shape[: value.ndim - len(shape)], math.prod(shape)))
        return (np if all(map(is_on_host, pieces)) else jnp).concatenate(pieces, axis=-1)

    def compute_scalars(self, position: AnyArray) -> AnyArray:
        """The scalars that `labels` names, at one position."""
        values = [value.ravel() for value in self.unflatten(position).values()]
        return get_namespace(position).concatenate(values)

    def select_labels(self, flags: np.ndarray) -> list[str]:
        """The labels of the flagged entries of a position."""
        labels = list_labels(self._position_shapes)
        return [label for label, flag in zip(labels, flags, strict=True) if flag]

    def _stack_limits(self, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        limits, start = np.empty((2, sum(map(math.prod, shapes.values())))), 0
        for name, shape in shapes.items():
            entries = limits[:, start : (start := start + math.prod(shape))].reshape(2, *shape)
            entries[0], entries[1] = self._bounds[name]
        return limits


def apply_bounds(limits: AnyArray, free: AnyArray) -> tuple[AnyArray, AnyArray]:
    """Map the real line into `limits`. Returns the log Jacobian too, up to a constant."""
    xp = get_namespace(free)
    has_lower, has_upper = xp.isfinite(limits)
    lower, upper = xp.where(xp.isfinite(limits), limits, 0.0)
    is_interval, is_half_line = has_lower & has_upper, has_lower ^ has_upper
    distance = xp.exp(xp.where(is_half_line, free, 0.0))
    log_fraction, log_complement = -xp.logaddexp(0.0, -free), -xp.logaddexp(0.0, free)
    position = xp.where(is_half_line, xp.where(has_lower, lower + distance, upper - distance), free)
    position = xp.where(is_interval, lower + (upper - lower) * xp.exp(log_fraction), position)
    log_slopes = xp.where(
        is_interval, log_fraction + log_complement, xp.where(is_half_line, free, 0.0)
    )
    return position, log_slopes.sum(-1)


@np.errstate(all="ignore")
def remove_bounds(limits: np.ndarray, position: np.ndarray) -> np.ndarray:
    """The inverse of `apply_bounds`, with zero for an entry that is not strictly inside."""
    (lower, upper), (has_lower, has_upper) = limits, np.isfinite(limits)
    log_above = np.where(has_lower, np.log(position - lower), 0.0)
    log_below = np.where(has_upper, np.log(upper - position), 0.0)
    free = np.where(has_lower, log_above - log_below, np.where(has_upper, log_below, position))
    return np.where(np.isfinite(free), free, 0.0)

"""What an optimiser is given, and what it returns. Each works on a batch of members."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from jaxel._density.log_density import LogDensity
from jaxel._runtime.arrays import AnyArray, multiply_vectors
from jaxel._runtime.mapping import map_members


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OptimisationProblem:
    """Minimise minus the log density, within bounds.

    Attributes:
        density: the model.
        centre: a position near the minimum.
        covariance_factor: the standard errors' rough shape at `centre`.
        bounds: the lower and upper bounds, (2, size), or None.
        is_smooth: whether the equations are continuous, so that gradients lead to the minimum.
    """

    density: LogDensity
    centre: AnyArray
    covariance_factor: AnyArray
    bounds: AnyArray | None
    is_smooth: bool = dataclasses.field(metadata={"static": True})


class Constraint(NamedTuple):
    """For each member, the equality `selector @ function(position) = value`.

    Attributes:
        function: a pytree that maps one position to a vector, or None for the identity.
        selector: (member, constraint, output of `function`). A row of zeros constrains nothing.
        value: (member, constraint).
    """

    function: Callable[[Array], Array] | None
    selector: AnyArray
    value: AnyArray

    def linearise(
        self, positions: AnyArray, is_active: AnyArray | None = None
    ) -> tuple[AnyArray, AnyArray]:
        """The left side at each member's position, and its Jacobian."""
        if self.function is None:
            return multiply_vectors(self.selector, positions), self.selector
        outputs, jacobians = map_members(
            _linearise_function, self.function, positions, is_active=is_active
        )
        return multiply_vectors(self.selector, outputs), self.selector @ jacobians

    def select_members(self, indices: AnyArray) -> "Constraint":
        """The constraints of these members, in this order."""
        return Constraint(self.function, self.selector[indices], self.value[indices])


class Minimum(NamedTuple):
    """Where each minimisation ended. INFEASIBLE means that it found no feasible position."""

    position: AnyArray
    objective: AnyArray  # inf unless a position was evaluated successfully
    multipliers: AnyArray  # the minimum's derivative in each constraint's value
    status: AnyArray


def _linearise_function(function: Callable[[Array], Array], position: Array) -> tuple[Array, Array]:
    outputs, pull_back = jax.vjp(function, position)
    return outputs, jax.lax.map(lambda row: pull_back(row)[0], jax.numpy.eye(len(outputs)))

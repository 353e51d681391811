"""What every algorithm works on: a prior and likelihood terms over a flat vector."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jaxel._density.terms import LikelihoodTerm
from jaxel._runtime.arrays import AnyArray, get_namespace
from jaxel._runtime.discontinuity import find_discontinuous_outputs
from jaxel._runtime.tracing import TracedFunction, get_output_types
from jaxel._solver.dual import Status


class DensityComponents(NamedTuple):
    """A model at one position, before any solve."""

    base_log_density: Array  # priors, Jacobians and ordinary likelihoods
    terms: tuple[LikelihoodTerm, ...]
    values: dict[str, Array]  # the parameters as the user names them, and deterministic sites


type ComponentFunction = Callable[[Array], DensityComponents]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LogDensity:
    """A model, as a pytree whose leaves are its data.

    Attributes:
        compute_components: the user's function, of one position.
        is_constrained: which coordinates are on the log or logit scale of a constraint.
        term_shapes: the rows and the equations of each term.
        may_be_discontinuous: whether the terms depend on the position through a discontinuity.
        is_coarse: whether the host evaluates a few positions at a time, or thousands.
    """

    compute_components: ComponentFunction
    is_constrained: AnyArray
    term_shapes: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    may_be_discontinuous: bool = dataclasses.field(metadata={"static": True})
    is_coarse: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def from_trace(cls, traced: TracedFunction, is_constrained: np.ndarray) -> Self:
        """Wrap a traced function from a position to its `DensityComponents`."""
        shapes = tuple(term.shape for term in get_output_types(traced).terms)
        return cls(
            traced,
            is_constrained,
            shapes,
            any(jax.tree.leaves(find_discontinuous_outputs(traced).terms)),
        )

    @property
    def equation_count(self) -> int:
        """Over all the terms."""
        return sum(column_count for _, column_count in self.term_shapes)

    @property
    def entry_count(self) -> int:
        """The size of all the terms' rows."""
        return sum(row_count * column_count for row_count, column_count in self.term_shapes)

    def compute_log_density(self, position: Array) -> tuple[Array, Array]:
        """The log density at one position, and the worst status among the terms."""
        base_log_density, terms, _ = self.compute_components(position)
        return combine_log_ratios(base_log_density, [term.compute_log_ratio() for term in terms])

    def wrap(self, function: Callable[..., DensityComponents], *args: object) -> Self:
        """The density whose components are `function(self.compute_components, *args, position)`."""
        return dataclasses.replace(
            self, compute_components=Partial(function, self.compute_components, *args)
        )


def combine_log_ratios(
    base_log_density: AnyArray, results: Sequence[tuple[AnyArray, AnyArray]]
) -> tuple[AnyArray, AnyArray]:
    """Add the terms' log ratios. Where the prior is zero, the position is infeasible."""
    xp = get_namespace(base_log_density)
    total, worst = base_log_density, xp.zeros(base_log_density.shape, jnp.int32)
    for log_ratio, status in results:
        total, worst = total + log_ratio, xp.maximum(worst, status)
    is_excluded = base_log_density == -np.inf
    status = xp.where(is_excluded, np.int32(Status.INFEASIBLE), worst)
    return xp.where(is_excluded, -np.inf, total), status

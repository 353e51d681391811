"""Empirical likelihood as a NumPyro site."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from jax import Array
from jax.typing import ArrayLike
from numpyro.distributions import Distribution, constraints
from numpyro.primitives import Messenger

from jaxel._density.terms import MomentTerm
from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._solver.criteria import Criterion, resolve_criterion
from jaxel._solver.solution import CriterionSpec


def factor(
    name: str,
    g: ArrayLike,
    counts: ArrayLike | None = None,
    criterion: Criterion = "el",
    *,
    sampling_weights: ArrayLike | None = None,
    clusters: ArrayLike | None = None,
    block_length: int | None = None,
) -> None:
    """Multiply a NumPyro model's density by the likelihood ratio of `g`.

    The arguments after `name` are those of `solve`, and of `Model`. Call it outside any plate: the
    one site covers all the rows.
    """
    add_factor(
        name,
        g,
        SamplingDesign(counts, sampling_weights, clusters, block_length),
        resolve_criterion(criterion),
    )


def add_factor(name: str, g: ArrayLike, design: SamplingDesign, criterion: CriterionSpec) -> None:
    """Add the site of `factor`, given a validated `design` and `criterion`."""
    rows = convert_to_real(g, "g")
    site = MomentFactor(design.build_term(rows, criterion), rows, design)
    with _ScaleValidator():
        numpyro.sample(name, site, obs=jnp.empty(0), infer={"is_auxiliary": True})


class _ScaleValidator(Messenger):
    """Rejects a non-scalar scale. As the innermost handler, it postprocesses the final message."""

    def postprocess_message(self, msg: dict) -> None:
        if msg.get("scale") is not None:
            _require_scalar(msg["scale"], "scale")


def _require_scalar(value: ArrayLike, handler: str) -> None:
    if np.size(value) != 1:
        raise ValueError(
            f"jaxel.factor is under a {handler} of shape {np.shape(value)}, which would count the "
            "likelihood once for each entry. One factor covers all the rows: to weight or drop "
            "rows, pass counts= (or sampling_weights=) to jaxel.factor."
        )


class MomentFactor(Distribution):
    """A unit distribution, as in `numpyro.factor`, that stores `g` and solves in `log_prob`.

    Attributes:
        term: the independent units' rows.
        g: the rows as the model computed them.
    """

    support = constraints.real
    pytree_data_fields = ("term", "g")
    pytree_aux_fields = ("design",)

    def __init__(self, term: MomentTerm, g: Array, design: SamplingDesign) -> None:
        self.term, self.g, self.design = term, g, design
        super().__init__(event_shape=(0,), validate_args=False)

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Array:
        """Return an empty array, the only value in the support."""
        return jnp.empty((*sample_shape, 0))

    def log_prob(self, value: ArrayLike, intermediates: object = None) -> Array:
        """Return the log likelihood ratio."""
        # The solver takes its rank tolerance from the dtype.
        dtype = jnp.float32 if self.g.dtype == jnp.float32 else jnp.float64
        return self.term.replace_rows(self.term.get_rows().astype(dtype)).compute_log_ratio()[0]

    def mask(self, mask: ArrayLike) -> Distribution:
        """Enable or disable the whole factor. Rows of zeros have a log ratio of zero."""
        _require_scalar(mask, "mask")
        if not isinstance(mask, jax.core.Tracer):
            return super().mask(bool(np.asarray(mask).item()))
        term = self.term.replace_rows(jnp.where(mask.reshape(()), self.term.get_rows(), 0.0))
        return MomentFactor(term, self.g, self.design)

    def expand(self, batch_shape: Sequence[int]) -> "MomentFactor":
        """Reject a plate, which would count the likelihood once for each of its members."""
        if any(size != 1 for size in batch_shape):
            raise ValueError(
                "jaxel.factor is inside a plate, which would count the likelihood once for each "
                "member. Move it out of the plate: one factor covers all the rows of g."
            )
        return self

"""Read a `moments(params, data)` function into a `LogDensity`, for `Model` and the kernels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxel._density.labels import require_distinct_labels
from jaxel._density.log_density import ComponentFunction, DensityComponents, LogDensity
from jaxel._density.parameters import ParameterLayout
from jaxel._density.terms import MomentTerm
from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.audit.audit import Audit, audit_model
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.tracing import TracedFunction, trace_to_pytree
from jaxel._runtime.types import UserData
from jaxel._solver.solution import CriterionSpec

type Params = dict[str, Array]
type Moments = Callable[[Params, UserData], ArrayLike]


class MomentModel(NamedTuple):
    """Everything that defines a density but the data."""

    moments: Moments
    layout: ParameterLayout
    design: SamplingDesign
    criterion: CriterionSpec
    log_prior: Callable[[Params], ArrayLike] | None = None

    def evaluate(self, data: object, position: Array) -> tuple[DensityComponents, list[Array]]:
        """The components, and `g` as the user computed it."""
        params = self.layout.unflatten(position)
        if (result := self.moments(params, data)) is None:
            raise TypeError("moments(params, data) returned None. Return the estimating functions.")
        g = convert_to_real(result, "g")
        log_prior = jnp.zeros(()) if self.log_prior is None else jnp.sum(self.log_prior(params))
        return DensityComponents(log_prior, (self.design.build_term(g, self.criterion),), {}), [g]

    def trace_audited(self, data: object, position: AnyArray) -> tuple[LogDensity, Audit]:
        """The density, checked at `position`. A NaN that a comparison hides makes its rows NaN."""
        audit, traced = audit_model(self.evaluate, data, "data", position)
        density = self._build_density(traced)
        if audit.has_hidden_nan is not False:
            density = density.wrap(_invalidate_terms, jnp.asarray(audit.has_hidden_nan))
        return density, audit

    def trace(self, data: object) -> LogDensity:
        """The density of moments that need no audit."""
        return self._build_density(
            trace_to_pytree(lambda x: self.evaluate(data, x)[0], np.zeros(self.layout.size))
        )

    def trace_padded(self, data: object, row_count: int, padded_count: int) -> LogDensity:
        """The density of row-wise moments, whose trace is the same for all rows up to a count."""

        def pad_rows(array: ArrayLike) -> np.ndarray:
            return np.asarray(array)[np.minimum(np.arange(padded_count), row_count - 1)]

        model = self._replace(design=self.design.map_weights(pad_rows))
        padded_data = jax.tree.map(pad_rows, data)
        data_count = np.array([row_count])  # a scalar would become part of the trace

        def compute_components(position: Array) -> DensityComponents:
            components = model.evaluate(jax.tree.map(jnp.asarray, padded_data), position)[0]
            terms = cast(tuple[MomentTerm], components.terms)
            return components._replace(terms=(terms[0].mask_padding(jnp.asarray(data_count)[0]),))

        return self._build_density(trace_to_pytree(compute_components, np.zeros(self.layout.size)))

    def _build_density(self, traced: TracedFunction) -> LogDensity:
        return LogDensity.from_trace(traced, self.layout.is_transformed)


def validate_init(init: Mapping[str, ArrayLike]) -> dict[str, AnyArray]:
    """A copy of `init` in floats, as NumPy arrays unless a value is traced."""
    if not isinstance(init, Mapping) or not init:
        raise TypeError('init must be a dict with a value for each parameter, like {"a": 0.0}.')
    values = {name: convert_to_real(value, f"init[{name!r}]") for name, value in init.items()}
    require_distinct_labels({name: value.shape for name, value in values.items()})
    return {
        k: x.astype(float) if isinstance(x, jax.core.Tracer) else np.array(x, float)
        for k, x in values.items()
    }


def _invalidate_terms(
    compute_components: ComponentFunction, is_invalid: Array, position: Array
) -> DensityComponents:
    components = compute_components(position)
    terms = (
        term.replace_rows(jnp.where(is_invalid, jnp.nan, term.get_rows()))
        for term in components.terms
    )
    return components._replace(terms=tuple(terms))

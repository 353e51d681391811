"""How the rows were sampled: with counts, with survey weights, in clusters, or in a series."""

import copy
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxel._density.aggregation import Aggregation, Blocks, Clusters, SamplingWeights
from jaxel._density.terms import MomentTerm
from jaxel._inputs.arrays import describe_rows
from jaxel._inputs.validation import validate_integer, validate_moments, validate_weights
from jaxel._runtime.arrays import AnyArray
from jaxel._solver.solution import CriterionSpec


class SamplingDesign:
    """The validated sampling options. Their arrays are copies of the arguments."""

    def __init__(
        self,
        counts: ArrayLike | None = None,
        sampling_weights: ArrayLike | None = None,
        clusters: ArrayLike | None = None,
        block_length: int | None = None,
    ) -> None:
        self.counts = _copy_weights(counts, "counts")
        self.sampling_weights = _copy_weights(sampling_weights, "sampling_weights")
        self.clusters = None if clusters is None else _encode_clusters(clusters)
        self.block_length = (
            None if block_length is None else validate_integer("block_length", block_length, 1)
        )
        if block_length is not None and (counts is not None or clusters is not None):
            raise ValueError(
                "block_length is for one series in time order, so it cannot be combined with "
                "counts or clusters. For a panel, use clusters alone."
            )

    @property
    def unit_name(self) -> str:
        """The independent unit: "cluster", "block" or "row"."""
        if self.clusters is not None:
            return "cluster"
        return "row" if self.block_length is None else "block"

    def build_term(self, g: ArrayLike, criterion: CriterionSpec) -> MomentTerm:
        """Validate `g`, and combine its rows into independent units."""
        rows, counts = validate_moments(g, self.counts)
        row_count = len(rows)
        for name, values in (
            ("sampling_weights", self.sampling_weights),
            ("clusters", self.clusters),
        ):
            if values is not None and len(values) != row_count:
                raise ValueError(f"{name} has {len(values)} entries, but g has {row_count} rows.")
        if self.block_length is not None and 2 * self.block_length > row_count:
            raise ValueError(
                f"block_length is {self.block_length}, over half of the {row_count} rows."
            )
        counts = None if counts is None else jnp.asarray(counts, float)
        term = MomentTerm(jnp.asarray(rows, float).reshape(row_count, -1), counts, 1.0, criterion)
        for aggregation in self._list_aggregations():
            term = aggregation.aggregate_rows(term)
        return term

    def expand_weights(self, weights: AnyArray) -> np.ndarray:
        """Convert unit probabilities, on the last axis of `weights`, to row probabilities."""
        for aggregation in reversed(self._list_aggregations()):
            weights = aggregation.expand_weights(weights)
        return weights / weights.sum(-1, keepdims=True)

    def map_weights(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Return a copy with `function` applied to `counts` and `sampling_weights`."""
        design = copy.copy(self)
        design.counts, design.sampling_weights = jax.tree.map(
            function, (self.counts, self.sampling_weights)
        )
        return design

    def describe_sample(self, row_count: int) -> str:
        """Return a description such as "200 rows in 40 clusters"."""
        text = f"{row_count} rows"
        if self.counts is not None:
            text += f" that count as {np.sum(self.counts):g}"
        if self.sampling_weights is not None:
            text += " with sampling weights"
        if self.clusters is not None:
            text += f" in {self.clusters.max() + 1} clusters"
        return text + (f" in blocks of {self.block_length}" if self.block_length else "")

    def _list_aggregations(self) -> list[Aggregation]:
        aggregations: list[Aggregation] = []
        if self.sampling_weights is not None:
            aggregations.append(SamplingWeights(self.sampling_weights))
        if self.clusters is not None:
            aggregations.append(Clusters(self.clusters, self.counts))
        if self.block_length is not None:
            aggregations.append(Blocks(self.block_length))
        return aggregations


def _copy_weights(weights: ArrayLike | None, name: str) -> AnyArray | None:
    if weights is None:
        return None
    array = validate_weights(weights, None, name)
    return array.astype(float) if isinstance(array, jax.core.Tracer) else np.array(array, float)


def _encode_clusters(clusters: ArrayLike) -> np.ndarray:
    import pandas as pd

    if isinstance(clusters, jax.core.Tracer):
        raise TypeError("clusters sets the number of units, so it cannot be a traced value.")
    values = clusters.tolist() if isinstance(clusters, np.ma.MaskedArray) else clusters
    labels = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if labels.ndim != 1:
        raise ValueError(f"clusters must have one label for each row, not shape {labels.shape}.")
    codes, unique_labels = pd.factorize(labels)
    if (codes < 0).any():
        raise ValueError(f"clusters is missing in {describe_rows(codes < 0)}. Drop those rows.")
    if len(unique_labels) < 2:
        raise ValueError("clusters has a single label. There must be more clusters than equations.")
    return codes

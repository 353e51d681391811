"""From rows to the independent units that a likelihood ratio is taken over, and back."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxel._density.terms import MomentTerm
from jaxel._runtime.arrays import AnyArray
from jaxel._solver.dual import multiply_by_counts


class Aggregation(Protocol):
    """One step from rows to units."""

    def aggregate_rows(self, term: MomentTerm) -> MomentTerm:
        """The term over the units."""

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """From the units' weights, on the last axis, to the rows', up to a constant factor."""


class SamplingWeights(NamedTuple):
    """Survey weights multiply the equations. As counts, they would inflate the statistic."""

    weights: AnyArray

    def aggregate_rows(self, term: MomentTerm) -> MomentTerm:
        """A weight of zero drops its row."""
        is_sampled = self.weights > 0
        g = jnp.where(is_sampled[:, None], term.g * self.weights[:, None], 0.0)
        counts = multiply_by_counts(term.counts, jnp.asarray(is_sampled, float))
        return dataclasses.replace(term, g=g, counts=counts)

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """The equations hold under these."""
        return weights * self.weights


class Clusters(NamedTuple):
    """The units are the sums over groups of dependent rows."""

    codes: np.ndarray
    counts: AnyArray | None  # of the rows

    def aggregate_rows(self, term: MomentTerm) -> MomentTerm:
        """A cluster whose rows all have a count of zero is dropped."""
        cluster_count = self.codes.max() + 1
        rows = multiply_by_counts(term.counts, term.get_rows().T).T
        counts = term.counts
        if counts is not None:
            counts = jnp.sign(jax.ops.segment_sum(counts, self.codes, cluster_count))
        g = jax.ops.segment_sum(rows, self.codes, cluster_count)
        return dataclasses.replace(term, g=g, counts=counts)

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """Each row has its cluster's weight, times its count."""
        return weights[..., self.codes] * (1.0 if self.counts is None else self.counts)


class Blocks(NamedTuple):
    """The units are the sums over overlapping blocks of a time series (Kitamura 1997)."""

    length: int

    def aggregate_rows(self, term: MomentTerm) -> MomentTerm:
        """Each row is in `length` blocks, so the log ratio is scaled by n / (blocks · length)."""
        g = compute_sliding_sums(term.g, self.length)
        return dataclasses.replace(term, g=g, scale=len(term.g) / (len(g) * self.length))

    def expand_weights(self, weights: np.ndarray) -> np.ndarray:
        """Each row has the total weight of its blocks."""
        padding = [(0, 0)] * (weights.ndim - 1) + [(self.length, self.length - 1)]
        totals = np.pad(weights, padding).cumsum(-1)
        return totals[..., self.length :] - totals[..., : -self.length]


def compute_sliding_sums(rows: Array, length: int) -> Array:
    """The sum of each `length` consecutive rows, in O(n).

    A window is a suffix of one segment of `length` rows and a prefix of the next (van Herk 1992).
    Unlike a difference of cumulative sums, this subtracts nothing, so an outlier stays local.
    """
    row_count, column_count = rows.shape
    padded = jnp.pad(rows, ((0, length - row_count % length), (0, 0)))
    segments = padded.reshape(-1, length, column_count)
    suffixes = lax.cumsum(segments, 1, reverse=True)
    prefixes = jnp.pad(lax.cumsum(segments, 1)[:, :-1], ((0, 0), (1, 0), (0, 0)))
    return (suffixes[:-1] + prefixes[1:]).reshape(-1, column_count)[: row_count - length + 1]

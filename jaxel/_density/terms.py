"""The likelihood ratios in a density. Other modules use a term through `LikelihoodTerm` alone."""

import dataclasses
from typing import Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxel._runtime.arrays import AnyArray, get_namespace
from jaxel._solver import solution
from jaxel._solver.contrasts import EL
from jaxel._solver.dual import Method, mask_zero_count_rows
from jaxel._solver.solution import CriterionSpec, Solution

PLAIN_EL = CriterionSpec(EL)


class LikelihoodTerm(Protocol):
    """A pytree of estimating functions, with a row for each unit, and their criterion.

    The methods that return `AnyArray` also work on NumPy arrays with a leading axis of members.
    """

    @property
    def criterion(self) -> CriterionSpec:
        """What measures the distance of the weights from uniform."""

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of rows, padding included, and of equations."""

    def get_rows(self) -> AnyArray:
        """The estimating functions, with zeros in the rows that do not count."""

    def get_counts(self) -> AnyArray:
        """How many observations each row stands for."""

    def compute_sample_size(self) -> AnyArray:
        """The number of independent units."""

    def compute_log_ratio(self, method: Method = "auto") -> tuple[Array, Array]:
        """The log likelihood ratio and the solve's status."""

    def compute_solution(self, method: Method = "auto") -> Solution:
        """The solution, whose weights are the units' probabilities."""

    def compute_moment_sums(self) -> AnyArray:
        """The sums that are zero at a root of the equations."""

    def compute_covariance_root(self) -> tuple[AnyArray, AnyArray]:
        """A square R with unit columns, and their scales s: the sums' covariance is RᵀR / ssᵀ."""

    def replace_rows(self, rows: Array) -> Self:
        """The same term with other estimating functions."""

    def reweight(self, relative_weights: Array) -> Self:
        """The same term with each row's count multiplied."""

    def resample(self, counts: Array) -> Self:
        """The term of a bootstrap resample with these counts."""

    def rescale(self, factor: AnyArray) -> Self:
        """The same term with its log ratio multiplied."""

    def relax(self, level: Array) -> Self:
        """A term that is always feasible, and that tends to this one as `level` tends to 0."""

    def pad(self, row_count: int, column_count: int) -> Self:
        """A term with the same log ratio and at least these rows, so that it shares a compile."""

    def trim(self, row_count: int, column_count: int) -> Self:
        """The reverse of `pad`."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MomentTerm:
    """The likelihood ratio of unconditional moments (Owen 1988; Qin and Lawless 1994).

    Attributes:
        g: the estimating functions, (n, q).
        counts: frequency weights, or None for ones.
        scale: multiplies the log ratio.
        criterion: static.
        row_count: None, or how many leading rows are data. The rest are padding, and are zero.
    """

    g: AnyArray
    counts: AnyArray | None
    scale: AnyArray
    criterion: CriterionSpec = dataclasses.field(metadata={"static": True})
    row_count: AnyArray | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """See `LikelihoodTerm`, as for the methods below."""
        return self.g.shape[-2:]

    def get_rows(self) -> AnyArray:
        """Zeros replace the rows whose count is zero, which may hold NaN."""
        if self.counts is None:
            return self.g
        return get_namespace(self.g).where(self.counts[..., None] > 0, self.g, 0.0)

    def get_counts(self) -> AnyArray:
        """Zero for padding."""
        xp = get_namespace(self.g)
        if self.counts is not None:
            return self.counts
        if self.row_count is None:
            return xp.ones(self.g.shape[:-1])
        return 1.0 * (xp.arange(self.shape[0]) < self.row_count[..., None])

    def compute_sample_size(self) -> AnyArray:
        """Overlapping blocks count as fewer than their number."""
        return self.scale * self.get_counts().sum(-1)

    def compute_log_ratio(self, method: Method = "auto") -> tuple[Array, Array]:
        """Times `scale`."""
        value, status = solution.compute_log_ratio(
            self.criterion, self.g, self._solver_counts, method
        )
        return self.scale * value, status

    def compute_solution(self, method: Method = "auto") -> Solution:
        """Its log ratio is multiplied by `scale`. An adjusted criterion's added row comes last."""
        result = solution.solve(self.criterion, self.g, self._solver_counts, method)
        weights = result.weights
        if self.row_count is not None and self._solver_counts is None:
            weights *= self.get_counts()
            weights /= jnp.where(weights.any(), weights.sum(), 1.0)
        return result._replace(log_ratio=self.scale * result.log_ratio, weights=weights)

    def compute_moment_sums(self) -> AnyArray:
        """Σ cᵢ gᵢ."""
        counts = get_namespace(self.g).ones(self.shape[0]) if self.counts is None else self.counts
        return (counts[..., None, :] @ self.get_rows())[..., 0, :]

    def compute_covariance_root(self) -> tuple[AnyArray, AnyArray]:
        """By a QR factorisation, which keeps twice the digits that a Gram matrix would."""
        xp, (row_count, column_count) = get_namespace(self.g), self.shape
        rows = self.get_rows()
        if self.counts is not None:
            rows = rows * self.counts[..., None] ** 0.5
        if row_count < column_count:
            rows = xp.concatenate(
                [rows, xp.zeros((*rows.shape[:-2], column_count, column_count))], -2
            )
        # LAPACK scales its norms, so that only the squares below could overflow or vanish.
        root = xp.linalg.qr(rows, mode="r")
        largest = abs(root).max(-2, keepdims=True)
        norms = largest * (((root / largest) ** 2).sum(-2, keepdims=True)) ** 0.5
        inverse_norms = xp.where(largest == 0, 0.0, 1 / norms)
        scales = inverse_norms[..., 0, :] * xp.asarray(self.scale)[..., None] ** 0.5
        return root * inverse_norms, scales

    def replace_rows(self, rows: Array) -> Self:
        """The counts stay."""
        return dataclasses.replace(self, g=rows)

    def reweight(self, relative_weights: Array) -> Self:
        """The scale stays."""
        return dataclasses.replace(self, counts=self.get_counts() * relative_weights)

    def resample(self, counts: Array) -> Self:
        """Resampled blocks do not overlap by design, so they need no scale."""
        return dataclasses.replace(self, counts=counts, scale=jnp.ones(()))

    def rescale(self, factor: AnyArray) -> Self:
        """As NumPyro's `scale` handler does."""
        return dataclasses.replace(self, scale=self.scale * factor)

    def relax(self, level: Array) -> Self:
        """Adjusted EL (Chen, Variyath and Abraham 2008), with the added row at −level·ḡ."""
        g, counts = solution.append_pseudo_row(self.g, self.get_counts(), level)
        return type(self)(g, counts, self.scale, PLAIN_EL)

    def mask_padding(self, row_count: Array) -> Self:
        """Declare the rows from `row_count` on to be padding, whatever they hold."""
        is_data = jnp.arange(len(self.g)) < row_count
        g = mask_zero_count_rows(is_data, self.g.T).T
        counts = None if self.counts is None else self.counts * is_data
        return dataclasses.replace(self, g=g, counts=counts, row_count=row_count)

    def pad(self, row_count: int, column_count: int) -> Self:
        """Under plain EL, an added column is +1 and −1 in two added rows, so its multiplier is 0.

        Other terms keep their columns. `row_count` must allow two rows for each added column.
        """
        length, width = self.shape
        added_count = column_count - width if self._is_plain else 0
        g = jnp.pad(self.g, ((0, row_count - length), (0, added_count)))
        if added_count:
            signs = np.zeros(g.shape)
            signs[-2 * added_count :, width:] = np.kron(np.eye(added_count), [[1], [-1]])
            g += signs
        counts = None if self.counts is None else jnp.pad(self.counts, (0, row_count - length))
        data_count = length if self.row_count is None else self.row_count
        return type(self)(
            g, counts, jnp.asarray(self.scale, float), self.criterion, jnp.int64(data_count)
        )

    def trim(self, row_count: int, column_count: int) -> Self:
        """Views, on the host."""
        counts = None if self.counts is None else self.counts[..., :row_count]
        return type(self)(
            self.g[..., :row_count, :column_count],
            counts,
            self.scale,
            self.criterion,
            self.row_count,
        )

    @property
    def _is_plain(self) -> bool:
        return self.counts is None and self.criterion == PLAIN_EL

    @property
    def _solver_counts(self) -> Array | None:
        """Under EL a row of zeros adds nothing, and the solver is faster without counts."""
        return self.counts if self.row_count is None or self._is_plain else self.get_counts()

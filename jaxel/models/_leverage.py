"""Reject a coefficient that depends only on rows from which its variance cannot be estimated."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jaxel.models._rank import (
    compute_orthonormal_basis,
    describe_combination,
    find_dependent_column,
    solve_least_squares,
)
from jaxel.models._rows import RowSelection

if TYPE_CHECKING:
    import pandas as pd

MIN_FULL_LEVERAGE = 1 - 1e-6  # a higher leverage is tested for rank deficiency
ZERO_TOLERANCE = 1e-8  # relative to a linear combination's largest value


@dataclass(frozen=True)
class InstrumentMatrix:
    """The matrix `z` that multiplies the residuals: the instruments, or else the regressors."""

    z: np.ndarray
    column_names: list[str]
    categorical_factors: "Mapping[str, pd.Categorical]"
    rows: RowSelection

    def check_leverage(self) -> None:
        """Reject a row or a cluster of leverage 1, whose residual is zero for all weights."""
        orthonormal = compute_orthonormal_basis(self.z)
        leverages = np.square(orthonormal).sum(1)
        is_highest = np.arange(len(self.z)) == leverages.argmax()
        if leverages.max() > MIN_FULL_LEVERAGE and (effect := self._describe_effect(is_highest)):
            raise ValueError(
                f"{effect}, as when a category has one row, so its uncertainty cannot be "
                "estimated. Merge it or drop the row."
            )
        if (clusters := self.rows.options.get("clusters")) is not None and np.ptp(clusters):
            self._check_cluster_leverage(clusters, orthonormal, leverages)

    def _check_cluster_leverage(
        self, clusters: np.ndarray, orthonormal: np.ndarray, leverages: np.ndarray
    ) -> None:
        for cluster in np.flatnonzero(np.bincount(clusters, leverages) > MIN_FULL_LEVERAGE):
            is_member = clusters == cluster
            if np.linalg.norm(orthonormal[is_member], 2) ** 2 > MIN_FULL_LEVERAGE and (
                effect := self._describe_effect(is_member)
            ):
                self._check_cluster_fixed_effects(clusters)
                raise ValueError(
                    f"{effect}, which are in one cluster, so its uncertainty cannot be "
                    "estimated. Remove that term, or use smaller clusters."
                )

    def check_exact_rows(self, is_exact: np.ndarray, response_name: str) -> None:
        """Reject a coefficient that depends only on rows whose residuals are all zero."""
        if is_exact.sum() > 1 and (effect := self._describe_effect(is_exact)):
            raise ValueError(
                f"{effect}, where the model fits {response_name} exactly, as when it is constant "
                "in a category, so its uncertainty cannot be estimated. Merge the category, or "
                "drop those rows."
            )

    def _check_cluster_fixed_effects(self, clusters: np.ndarray) -> None:
        for expression, values in self.categorical_factors.items():
            codes = values.codes.astype(int)
            pair_count = len(np.unique(codes * (clusters.max() + 1) + clusters))
            if pair_count == len(np.unique(codes)):
                raise ValueError(
                    f"Each level of {expression} lies in one cluster, so the uncertainty of these "
                    "fixed effects cannot be estimated from the clusters. Subtract each level's "
                    f"mean from the variables and remove {expression}, or omit clusters=."
                )

    def _describe_effect(self, is_selected: np.ndarray) -> str | None:
        """Describe a combination of columns that is zero outside `is_selected`, or return None."""
        other_rows = self.z[~is_selected]
        if (index := find_dependent_column(other_rows)) is None:
            return None
        combination = np.zeros(len(self.column_names))
        combination[index] = -1
        if other_rows[:, index].any():
            combination[:index] = solve_least_squares(other_rows[:, :index], other_rows[:, index])
        values = np.abs(self.z @ combination)
        is_nonzero = is_selected & (values > ZERO_TOLERANCE * values.max())
        subject = describe_combination(self.z, combination, self.column_names)
        # A reference level has no column, and its combination involves those of all other levels.
        if other_rows[:, index].any():
            subject = self._describe_level(is_nonzero) or subject
        return f"The effect of {subject} depends only on {self.rows.describe_rows(is_nonzero)}"

    def _describe_level(self, mask: np.ndarray) -> str | None:
        for expression, values in self.categorical_factors.items():
            if np.array_equal(values.codes == values.codes[mask.argmax()], mask):
                return f"level '{values[mask.argmax()]}' of {expression}"
        return None

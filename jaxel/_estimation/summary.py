"""A fit's summary, for a terminal or a notebook."""

import html
import textwrap
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

REJECTION_LEVEL = 0.05  # of the over-identification test
MAX_ROOT_STATISTIC = 1.0  # of a just-identified model; discontinuous equations have no exact root
BOUND_TOLERANCE = 1e-9  # relative
NOTE_WIDTH = 88


class TestResult(NamedTuple):
    """A likelihood ratio test. The statistic is inf where the null is infeasible."""

    statistic: float
    df: int
    pvalue: float


@dataclass(frozen=True, repr=False)
class Summary:
    """A heading, a table with a row for each parameter, and notes."""

    heading: str
    table: "pd.DataFrame"
    notes: list[str]

    def __repr__(self) -> str:
        table = self.table.to_string(float_format=_format_number, na_rep="")
        notes = "\n".join(textwrap.fill(note, NOTE_WIDTH) for note in self.notes)
        return f"{self.heading}\n\n{table}\n\n{notes}"

    def _repr_html_(self) -> str:
        table = self.table.to_html(float_format=_format_number, na_rep="", escape=True)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return f"<p><b>{html.escape(self.heading)}</b></p>{table}{notes}"


def list_method_notes(alpha: float, calibration: str, pvalues: np.ndarray | None) -> list[str]:
    """Describe the methods used. `pvalues` is None for non-smooth estimating functions."""
    notes = [f"Intervals are at {100 * (1 - alpha):g}%, by profiling, calibrated by {calibration}."]
    if pvalues is None:
        notes.append(
            "The equations are not smooth, so standard errors are rough: use the intervals."
        )
    elif np.isnan(pvalues).any():
        notes.append("A blank p-value means that the profile could not be found at zero.")
    if calibration == "bootstrap":
        notes.append("An infeasible resample counts as extreme; many make intervals infinite.")
    return notes


def list_bound_notes(
    labels: list[str], estimates: np.ndarray, endpoints: np.ndarray, limits: np.ndarray
) -> list[str]:
    """List the parameters with an estimate on a bound, or an unbounded or truncated interval.

    `endpoints` and `limits` have a row for each label, and columns (lower, upper).
    """
    flags_by_message = {
        "The data do not bound the interval of": np.isinf(endpoints),
        "The estimate is on a bound, where χ² and standard errors do not apply, for": (
            np.isclose(estimates[:, None], limits, rtol=BOUND_TOLERANCE, atol=np.finfo(float).tiny)
        ),
        "A constraint ends the interval of": np.isfinite(endpoints) & (endpoints == limits),
    }
    return [
        f"{text} {', '.join(np.array(labels)[flags.any(1)])}."
        for text, flags in flags_by_message.items()
        if flags.any()
    ]


def list_specification_notes(overidentification: TestResult) -> list[str]:
    """Report the over-identification test, or an estimate that is not a root."""
    statistic, df, pvalue = overidentification
    notes = []
    if df:
        notes.append(f"Over-identification: statistic {statistic:.4g}, df {df}, p = {pvalue:.3g}.")
    elif statistic > MAX_ROOT_STATISTIC:
        notes.append(f"The equations do not hold at the estimate: statistic {statistic:.4g}.")
    if pvalue < REJECTION_LEVEL:
        notes.append(
            "That test rejects the model: the equations cannot all hold, so the intervals may "
            "not cover. jaxel.degeneracy(fit) shows which rows carry the weight."
        )
    return notes


def _format_number(value: float) -> str:
    return f"{value:.5g}"

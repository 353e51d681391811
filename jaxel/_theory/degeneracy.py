"""Diagnose mis-specification from weights that concentrate on a few rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from jax import Array

from jaxel._errors import ConvergenceError
from jaxel._estimation.fit import Fit
from jaxel._inputs.validation import validate_moments, validate_weights
from jaxel._runtime.types import UserData
from jaxel._solve import solve
from jaxel._solver.contrasts import EL
from jaxel._solver.criteria import Criterion, resolve_criterion
from jaxel._solver.dual import Status
from jaxel._solver.solution import CriterionSpec, Solution
from jaxel._theory.expansions import expansions

if TYPE_CHECKING:
    import pandas as pd

MAX_LISTED_ROWS = 5


@dataclass(frozen=True, repr=False)
class Degeneracy:
    """The result of `degeneracy`. Print it for a summary.

    Attributes:
        rows: the indices of the rows whose relative weight exceeds the threshold, largest first.
            For a fit on clusters or blocks, they index the clusters or blocks.
        mass: the total weight on those rows.
        relative_weights: each row's weight divided by its fraction of the sample; 1 is uniform.
        effective_size: Kish's effective sample size, 1/Σw² over the observations.
        size: the sample size.
        threshold: on the relative weights.
        predictions: for EL with one equation, the theorems' values and the observed ones.
    """

    rows: np.ndarray
    mass: float
    relative_weights: np.ndarray
    effective_size: float
    size: float
    threshold: float
    predictions: "pd.DataFrame | None"

    @property
    def degenerate(self) -> bool:
        """Whether any row's relative weight exceeds the threshold."""
        return len(self.rows) > 0

    def __repr__(self) -> str:
        summary = f"The largest weight is {self.relative_weights.max():.3g} times uniform"
        if self.degenerate:
            row_list = ", ".join(map(str, self.rows[:MAX_LISTED_ROWS]))
            row_list += ", ..." * (len(self.rows) > MAX_LISTED_ROWS)
            lines = [
                "Degenerate weights: the equations may be mis-specified.",
                f"{summary}. Rows above {self.threshold:g} times: {row_list}, "
                f"with {self.mass:.1%} of the weight.",
            ]
        else:
            lines = [
                "The weights are not degenerate. That does not show that the equations hold.",
                f"{summary}, and the threshold is {self.threshold:g}.",
            ]
        lines.append(f"Effective sample size: {self.effective_size:,.1f} of {self.size:,.10g}.")
        if self.degenerate and self.predictions is not None:
            lines.append(self.predictions.to_string(float_format="{:.6g}".format, na_rep=""))
        return "\n".join(lines)


def degeneracy(
    source: UserData,
    counts: UserData = None,
    criterion: Criterion = "el",
    *,
    threshold: float = 10.0,
) -> Degeneracy:
    """Report whether the weights concentrate on a few rows, as they do for biased equations.

    Args:
        source: a fit; or `g`, with the other arguments of `solve`; or a `Solution`, with the counts
            that it was solved for. A `Solution` has no rows, and so has no predictions.
        counts: frequency weights.
        criterion: with which to solve `g`.
        threshold: a row is degenerate when its relative weight exceeds this value.

    >>> from scipy.stats import norm
    >>> report = degeneracy(norm.ppf((np.arange(1000) + 0.5) / 1000) + 1)
    >>> report.degenerate, report.rows.tolist(), round(report.mass, 4)
    (True, [0], 0.2101)
    """
    if not threshold > 1:
        raise ValueError(f"threshold must be above 1, the uniform weight, not {threshold!r}.")
    g: UserData
    if isinstance(source, Fit):
        if counts is not None or criterion != "el":
            raise ValueError("A fit has its own counts and criterion. Omit both arguments.")
        g, solution = source.g, source.solution
        counts, criterion = source.counts, source.criterion
    elif isinstance(source, Solution):
        g, solution = None, source
    else:
        g, counts = validate_moments(source, counts)
        solution = solve(g, counts, criterion)
    weights = _get_converged_weights(solution)
    criterion_spec = resolve_criterion(criterion)
    if criterion_spec.adjusted and counts is not None:  # the solution has a pseudo-observation
        counts = np.append(counts, 1.0)
    counts = np.ones(len(weights)) if counts is None else counts
    counts = np.asarray(validate_weights(counts, len(weights), "counts"), float)
    observation_weights = np.divide(weights, counts, out=np.zeros(len(counts)), where=counts > 0)
    relative_weights = observation_weights * counts.sum()
    rows = np.flatnonzero(relative_weights > threshold)
    predictions = None
    if g is not None and g.size == len(g) and criterion_spec == CriterionSpec(EL):
        predictions = _tabulate_predictions(g, counts, solution, observation_weights)
    return Degeneracy(
        rows=rows[np.argsort(-relative_weights[rows], kind="stable")],
        mass=float(weights[rows].sum()),
        relative_weights=relative_weights,
        effective_size=float(1 / (weights @ observation_weights)),
        size=float(counts.sum()),
        threshold=threshold,
        predictions=predictions,
    )


def _get_converged_weights(solution: Solution) -> np.ndarray:
    if np.ndim(solution.status):
        raise ValueError("This solution is a batch. Diagnose its members one at a time.")
    if (status := Status(int(solution.status))) != Status.CONVERGED:
        error_type = ConvergenceError if status == Status.NOT_CONVERGED else ValueError
        raise error_type(f"There are no weights to diagnose. {status.message}")
    return np.asarray(solution.weights)


def _tabulate_predictions(
    g: Array, counts: np.ndarray, solution: Solution, weights: np.ndarray
) -> "pd.DataFrame":
    import pandas as pd

    predicted, h = expansions(g, counts), np.ravel(g)
    extreme = int(predicted.extreme)
    other_weights = weights[(counts > 0) & (h != h[extreme])]
    multiplier, statistic = solution.multiplier[0], -2 * solution.log_ratio
    rows = {
        "multiplier (3.1)": (multiplier, predicted.multiplier, predicted.finite_multiplier),
        "multiplier (3.2)": (
            multiplier,
            predicted.multiplier_second_order,
            predicted.finite_multiplier,
        ),
        "largest weight (3.3)": (
            weights[extreme],
            predicted.largest_weight,
            predicted.finite_largest_weight,
        ),
        "second weight, at most (3.3)": (
            other_weights.max(initial=0),
            predicted.second_weight,
            np.nan,
        ),
        "smallest weight, at least (3.3)": (
            other_weights.min(initial=1),
            predicted.smallest_weight,
            np.nan,
        ),
        "statistic (3.4)": (statistic, predicted.statistic, predicted.finite_statistic),
        "statistic (3.5)": (statistic, predicted.statistic_series, predicted.finite_statistic),
    }
    values = np.array(list(rows.values()), float)
    return pd.DataFrame(values, list(rows), ["observed", "asymptotic", "finite_n"])

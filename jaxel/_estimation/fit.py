"""`Fit`: an estimate, with its tests, intervals and regions."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jaxel._density.evaluation import compute_solutions, compute_terms
from jaxel._density.information import compute_fitted_information
from jaxel._density.labels import find_label_indices
from jaxel._density.parameters import ParameterLayout
from jaxel._density.terms import LikelihoodTerm
from jaxel._estimation import hypotheses, summary
from jaxel._estimation.bootstrap import resample_statistics
from jaxel._estimation.estimate import Estimate, validate_information
from jaxel._estimation.hypotheses import Hypothesis, linearise_hypothesis
from jaxel._estimation.intervals import find_endpoints
from jaxel._estimation.summary import Summary, TestResult
from jaxel._inputs.arrays import convert_to_real
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._inputs.validation import validate_integer, validate_probability
from jaxel._optimisation import calibration as calibrations
from jaxel._optimisation.calibration import Reference, TestedModel
from jaxel._optimisation.problem import Constraint
from jaxel._optimisation.profile import ProfileLine
from jaxel._runtime.arrays import AnyArray
from jaxel._runtime.precision import require_float64
from jaxel._solver.criteria import Criterion, resolve_criterion
from jaxel._solver.dual import is_failure
from jaxel._solver.solution import Solution

if TYPE_CHECKING:
    import pandas as pd

CALIBRATIONS = (*calibrations.CALIBRATIONS, "bootstrap")
DEFAULT_RESAMPLES = 999
MAX_REGION_POINTS = 10**5
REGION_ROTATION = 1e-3  # radians, so that no ray is parallel to an axis
RANK_ROUNDING_OFFSET = 1e-9  # so that alpha·(resamples + 1) is not truncated just below an integer


class FitState(NamedTuple):
    """The state of a `Fit`: arrays, names and the model's trace, but not its `Model`."""

    estimate: Estimate
    layout: ParameterLayout
    design: SamplingDesign
    criterion: Criterion
    unit_count: int  # the term's rows, without padding
    notes: tuple[str, ...]


class _CalibrationOptions(NamedTuple):
    name: str
    resamples: int = DEFAULT_RESAMPLES
    seed: int = 0


class Fit:
    """What `Model.fit` returns. It can be copied and pickled, though not as a stored format.

    Attributes:
        log_ratio: its log likelihood ratio, which is 0 in a smooth, just-identified model.
        overidentification: the test that all the equations can hold at once. In a just-identified
            model, df is 0 and the p-value is NaN.
    """

    def __init__(self, state: FitState) -> None:
        self._state, self._estimate, self._layout = state, state.estimate, state.layout
        self.criterion, self.log_ratio = state.criterion, 0.0 - state.estimate.objective
        df = state.estimate.equation_count - state.layout.size
        statistic = 2 * state.estimate.objective
        pvalue = float(Reference(df).compute_pvalue(np.float64(statistic))) if df else np.nan
        self.overidentification = TestResult(statistic, df, pvalue)

    def __repr__(self) -> str:
        return f"<jaxel.Fit, criterion {self.criterion!r}>\n{self.params.to_string()}"

    @functools.cached_property
    def params(self) -> "pd.Series":
        """The estimate, with a label for each scalar: "a", "mean[0]"."""
        import pandas as pd

        return pd.Series(self._scalars, self._layout.labels, name="estimate")

    @functools.cached_property
    def solution(self) -> Solution:
        """The inner problem's solution at the estimate, over any clusters or blocks."""
        problem = self._estimate.problem
        (batch,) = compute_solutions(problem.density, problem.centre[None])
        solution = Solution._make(field[0] for field in batch)
        padding = slice(self._state.unit_count, problem.density.term_shapes[0][0])
        weights: AnyArray = np.delete(solution.weights, padding)
        return solution._replace(weights=weights)

    @property
    def g(self) -> np.ndarray:
        """The estimating functions at the estimate, with a row for each independent unit."""
        return self._term.get_rows()[: self._state.unit_count]

    @property
    def counts(self) -> np.ndarray:
        """How many observations each row of `g` stands for."""
        return self._term.get_counts()[: self._state.unit_count]

    @property
    def weights(self) -> np.ndarray:
        """The fitted probability of each row. They sum to 1."""
        require_float64()
        return self._state.design.expand_weights(self.solution.weights[: self._state.unit_count])

    def cdf(self, x: ArrayLike, at: ArrayLike) -> np.ndarray:
        """The fitted distribution function of `x`, which has a value for each row, at `at`."""
        values = np.asarray(convert_to_real(x, "x"), float)
        points = convert_to_real(at, "at")
        weights = self.weights
        if values.shape != weights.shape or np.isnan(values[weights != 0]).any():
            raise ValueError(f"x must have a number for each of the {len(weights)} rows fitted.")
        order = np.argsort(values)
        cumulative_weights = np.append(0, weights[order].cumsum())
        ranks = np.searchsorted(values[order], points, "right")
        return np.where(np.isnan(points), np.nan, cumulative_weights[ranks])[()]

    def cov_params(self) -> "pd.DataFrame":
        """Qin and Lawless's covariance, (DᵀS⁻¹D)⁻¹/n, with D and S under the fitted weights."""
        import pandas as pd

        factor, labels = self._compute_covariance_factor(), self._layout.labels
        return pd.DataFrame(factor @ factor.T, labels, labels)

    def test(
        self,
        null: Mapping[str, ArrayLike] | Callable,
        calibration: str = "chi2",
        *,
        value: ArrayLike | None = None,
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
    ) -> TestResult:
        """Test a hypothesis, with the other parameters profiled out.

        Args:
            null: values by name or label; or a smooth JAX function of the parameters' dict, whose
                result is `value`, or zero, under the hypothesis.
            calibration: "chi2", "f", "bartlett" or "bootstrap". It changes the p-value alone.
            value: see `null`.
            resamples: for the bootstrap.
            seed: for the bootstrap.
        """
        hypothesis, null_values = self._parse_null(null, value)
        estimates, _, df = linearise_hypothesis(self._estimate, hypothesis)
        options = _CalibrationOptions(calibration, resamples, seed)
        reference = self._build_reference(options, df)
        statistics = self._compute_statistics(hypothesis.build_constraint(null_values[None]), df)
        pvalues = self._compute_pvalues(
            statistics, hypothesis.build_constraint(estimates[None]), reference, options
        )
        return TestResult(float(statistics[0]), df, float(pvalues[0]))

    def conf_int(
        self,
        alpha: float = 0.05,
        calibration: str = "chi2",
        *,
        of: str | Sequence[str] | Callable | None = None,
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
    ) -> "pd.DataFrame":
        """Profile intervals at level 1 − alpha, with the calibrations of `test`.

        `of` selects some parameters, or is a smooth function of them. An endpoint is infinite
        where the statistic never reaches its critical value, and is the parameter's bound where
        that comes first.
        """
        import pandas as pd

        hypothesis = self._build_hypothesis(list(self._layout.shapes) if of is None else of)
        limits = (
            np.full((len(hypothesis.labels), 2), [-np.inf, np.inf])
            if callable(of)
            else self._layout.scalar_limits.T[hypothesis.selector.argmax(1)]
        )
        options = _CalibrationOptions(calibration, resamples, seed)
        endpoints = self._find_intervals(hypothesis, limits, alpha, options)
        return pd.DataFrame(endpoints, hypothesis.labels, ["lower", "upper"])

    def conf_region(
        self,
        names: Sequence[str],
        alpha: float = 0.05,
        calibration: str = "chi2",
        *,
        points: int = 60,
        resamples: int = DEFAULT_RESAMPLES,
        seed: int = 0,
    ) -> "pd.DataFrame":
        """The boundary of the joint region of two scalars, along rays from the estimate.

        A point is infinite where the region is unbounded along its ray.
        """
        import pandas as pd

        points = validate_integer("points", points, 1, MAX_REGION_POINTS)
        hypothesis = self._build_hypothesis(names)
        if len(labels := hypothesis.labels) != 2:
            raise ValueError(
                f"names must select exactly 2 scalar parameters, got {len(labels)}: {labels}."
            )
        estimates, factor, rank = linearise_hypothesis(self._estimate, hypothesis)
        if rank != 2:
            raise ValueError(
                f"The covariance of names={labels} has rank {rank}; conf_region needs rank 2."
            )
        options = _CalibrationOptions(calibration, resamples, seed)
        critical_value = self._find_critical_values(
            hypothesis.build_constraint(estimates[None]), 2, alpha, options
        )
        angles = np.linspace(0, 2 * np.pi, points, endpoint=False) + REGION_ROTATION
        rays = np.column_stack([np.cos(angles), np.sin(angles)]) @ np.linalg.qr(factor.T, mode="r")
        constraint = hypothesis.build_constraint(np.tile(estimates, (points, 1)))
        line = ProfileLine(constraint, rays, np.full(points, np.inf), critical_value.repeat(points))
        distances = find_endpoints(self._estimate, self._layout, line)
        return pd.DataFrame(estimates + distances[:, None] * rays, columns=labels)

    def profile(self, name: str, values: ArrayLike) -> "pd.Series":
        """The profile statistic of one scalar parameter at each of `values`."""
        import pandas as pd

        grid = np.atleast_1d(convert_to_real(values, "values"))
        hypothesis = self._build_hypothesis(name)
        null_values = np.array([_broadcast_null(x, len(hypothesis.labels), "values") for x in grid])
        df = linearise_hypothesis(self._estimate, hypothesis).rank
        statistics = (
            self._compute_statistics(hypothesis.build_constraint(null_values), df)
            if len(grid)
            else np.zeros(0)
        )
        return pd.Series(statistics, pd.Index(grid, name=name), name="statistic")

    def summary(self, alpha: float = 0.05, calibration: str = "chi2") -> Summary:
        """Estimates, standard errors, profile intervals and tests of zero, with notes."""
        import pandas as pd

        layout, options = self._layout, _CalibrationOptions(calibration)
        hypothesis, limits = self._build_hypothesis(list(layout.shapes)), layout.scalar_limits.T
        endpoints = self._find_intervals(hypothesis, limits, alpha, options)
        standard_errors = np.linalg.norm(self._compute_covariance_factor(), axis=1)
        columns = {
            "estimate": self._scalars,
            "std. error": standard_errors,
            "lower": endpoints[:, 0],
            "upper": endpoints[:, 1],
        }
        if self._estimate.problem.is_smooth:
            columns["p (= 0)"] = self._test_zero_nulls(hypothesis, options)
        notes = [
            *summary.list_method_notes(alpha, calibration, columns.get("p (= 0)")),
            *summary.list_bound_notes(layout.labels, self._scalars, endpoints, limits),
            *summary.list_specification_notes(self.overidentification),
            *self._state.notes,
        ]
        row_count = len(self._state.design.expand_weights(np.ones(self._state.unit_count)))
        equation_count = self._estimate.equation_count
        heading = (
            f"Criterion {self.criterion!r}: {self._state.design.describe_sample(row_count)}, "
            f"{equation_count} equation{'s' * (equation_count > 1)}, "
            f"{layout.size} parameter{'s' * (layout.size > 1)}"
        )
        return Summary(heading, pd.DataFrame(columns, layout.labels), notes)

    @functools.cached_property
    def _scalars(self) -> np.ndarray:
        return np.array(self._layout.compute_scalars(self._estimate.problem.centre))

    @functools.cached_property
    def _term(self) -> LikelihoodTerm:
        return compute_terms(self._estimate.problem.density, self._estimate.problem.centre)[1][0]

    def _compute_covariance_factor(self) -> np.ndarray:
        hypothesis = self._build_hypothesis(list(self._layout.shapes))
        estimate, problem = self._estimate, self._estimate.problem
        if estimate.objective > 0 or not problem.is_smooth:  # at a root, the weights are uniform
            information = compute_fitted_information(
                problem.density, problem.centre, estimate.secant_factor
            )
            factor, _ = validate_information(
                information, problem.density, self._layout, problem.centre
            )
            estimate = estimate._replace(
                problem=dataclasses.replace(problem, covariance_factor=factor)
            )
        return linearise_hypothesis(estimate, hypothesis).covariance_factor

    def _build_hypothesis(self, quantities: str | Sequence[str] | Callable) -> Hypothesis:
        require_float64()
        if callable(quantities):
            return hypotheses.trace_hypothesis(self._layout, quantities)
        return hypotheses.select_parameters(
            self._layout, [quantities] if isinstance(quantities, str) else quantities
        )

    def _parse_null(
        self, null: Mapping[str, ArrayLike] | Callable, value: ArrayLike | None
    ) -> tuple[Hypothesis, np.ndarray]:
        if callable(null):
            hypothesis = self._build_hypothesis(null)
            null_value = 0.0 if value is None else value
            return hypothesis, _broadcast_null(null_value, len(hypothesis.labels), "value")
        if not (hasattr(null, "keys") and len(null)):
            raise TypeError('null must be a function, or a dict of values like {"b": 0.5}.')
        if value is not None:
            raise ValueError("value goes with a function. Put the values in the dict itself.")
        hypothesis = self._build_hypothesis(list(null.keys()))
        values = [
            _broadcast_null(x, len(find_label_indices(self._layout.shapes, k)), repr(k))
            for k, x in null.items()
        ]
        return hypothesis, np.concatenate(values)

    def _compute_statistics(self, constraint: Constraint, df: int) -> np.ndarray:
        minima = hypotheses.profile_nulls(self._estimate, constraint, df)
        hypotheses.require_profiles(minima.status, constraint)
        return hypotheses.compute_statistics(self._estimate, self._layout, minima)

    def _test_zero_nulls(self, hypothesis: Hypothesis, options: _CalibrationOptions) -> np.ndarray:
        """Return the p-value for each scalar being zero; NaN where its profile failed."""
        minima = hypotheses.profile_nulls(
            self._estimate, hypothesis.build_scalar_constraints(0 * self._scalars), 1
        )
        statistics = hypotheses.compute_statistics(self._estimate, self._layout, minima)
        true_nulls = hypothesis.build_scalar_constraints(self._scalars)
        pvalues = self._compute_pvalues(
            statistics, true_nulls, self._build_reference(options, 1), options
        )
        return np.where(is_failure(minima.status), np.nan, pvalues)

    def _find_intervals(
        self, hypothesis: Hypothesis, limits: np.ndarray, alpha: float, options: _CalibrationOptions
    ) -> np.ndarray:
        """Return the lower and upper endpoint of each quantity's interval, within `limits`."""
        estimates, factor, _ = linearise_hypothesis(self._estimate, hypothesis)
        if not (standard_errors := np.linalg.norm(factor, axis=1)).all():
            raise ValueError(
                f"{hypothesis.labels[standard_errors.argmin()]} has a gradient of zero at the "
                "estimate."
            )
        constraint = hypothesis.build_scalar_constraints(estimates)
        critical_values = self._find_critical_values(constraint, 1, alpha, options)
        members = np.arange(len(standard_errors)).repeat(2)
        steps = standard_errors[:, None] * [-1, 1]
        max_distances = np.abs((limits - estimates[:, None]) / steps)
        line = ProfileLine(
            constraint.select_members(members),
            steps.reshape(-1, 1),
            max_distances.ravel(),
            critical_values[members],
        )
        distances = find_endpoints(self._estimate, self._layout, line).reshape(-1, 2)
        return np.where(distances == max_distances, limits, estimates[:, None] + distances * steps)

    def _build_reference(self, options: _CalibrationOptions, df: int) -> Reference:
        if options.name not in CALIBRATIONS:
            raise ValueError(f"calibration must be one of {CALIBRATIONS}, not {options.name!r}.")
        if options.name == "bootstrap":
            return Reference(df)
        problem = self._estimate.problem
        has_blocks = self._state.design.block_length is not None
        criteria = (resolve_criterion(self.criterion),)
        model = TestedModel(
            problem.density,
            criteria,
            problem.centre,
            self._estimate.equation_count,
            problem.is_smooth,
            has_blocks,
        )
        reference = calibrations.build_reference(options.name, df, model)
        if reference.sample_size is not None and reference.sample_size <= df:
            raise ValueError(
                f"The F calibration needs over {df} observations, not {reference.sample_size:g}."
            )
        return reference

    def _compute_pvalues(
        self,
        statistics: np.ndarray,
        true_nulls: Constraint,
        reference: Reference,
        options: _CalibrationOptions,
    ) -> np.ndarray:
        if options.name != "bootstrap":
            return reference.compute_pvalue(statistics)
        draws = self._resample_statistics(true_nulls, reference.df, options)
        return (1 + (draws >= statistics).sum(0)) / (1 + len(draws))

    def _find_critical_values(
        self, true_nulls: Constraint, df: int, alpha: float, options: _CalibrationOptions
    ) -> np.ndarray:
        alpha = validate_probability("alpha", alpha, 0.05)
        reference = self._build_reference(options, df)
        if options.name != "bootstrap":
            critical_value = reference.compute_critical_value(np.float64(alpha))
            return np.full(len(true_nulls.value), critical_value)
        if (rank := int(alpha * (options.resamples + 1) + RANK_ROUNDING_OFFSET)) < 1:
            raise ValueError(f"alpha={alpha:g} needs at least {1 / alpha:.0f} resamples.")
        return np.sort(self._resample_statistics(true_nulls, df, options), axis=0)[-rank]

    def _resample_statistics(
        self, true_nulls: Constraint, df: int, options: _CalibrationOptions
    ) -> np.ndarray:
        weights = np.maximum(self.solution.weights[: self._state.unit_count], 0)
        return resample_statistics(
            self._estimate, true_nulls, df, weights / weights.sum(), options.resamples, options.seed
        )


def _broadcast_null(value: ArrayLike, size: int, name: str) -> np.ndarray:
    flat = np.ravel(convert_to_real(value, name)).astype(float)
    if flat.size not in (1, size) or not np.isfinite(flat).all():
        raise ValueError(f"{name} must be {size} finite number{'s' * (size > 1)}, not {value!r}.")
    return np.broadcast_to(flat, size)

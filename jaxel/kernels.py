"""Fits, tests, intervals and short chains that JAX can trace, for use inside `jaxel.sweep`.

They never raise on the data's values. Each result has a `status`, and its numbers are NaN if that
is a failure. An empty feasible set, `Status.INFEASIBLE`, rejects every value of the parameters.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxel._density.labels import find_label_indices
from jaxel._density.log_density import LogDensity
from jaxel._density.parameters import ParameterLayout
from jaxel._inputs.arrays import convert_to_real, prepare_data, require_aligned
from jaxel._inputs.moment_model import MomentModel, Moments, validate_init
from jaxel._inputs.sampling_design import SamplingDesign
from jaxel._inputs.validation import validate_integer, validate_probability
from jaxel._mcmc.base import MIN_MOVE_RATE, compute_move_rate
from jaxel._mcmc.independence import run_adaptive_chain
from jaxel._optimisation.calibration import Reference, TestedModel, build_reference
from jaxel._optimisation.gmm import run_gmm
from jaxel._optimisation.problem import Constraint, OptimisationProblem
from jaxel._optimisation.profile import (
    MAX_DISTANCE,
    ProfileLine,
    compute_statistic,
    evaluate_null,
    follow_profile,
    minimise_under_null,
)
from jaxel._optimisation.single_start import estimate_from_one_start
from jaxel._runtime.memory import require_memory
from jaxel._runtime.precision import require_float64
from jaxel._runtime.types import UserData
from jaxel._solver.criteria import Criterion, resolve_criterion
from jaxel._solver.dual import Status, is_failure
from jaxel._solver.solution import CriterionSpec
from jaxel._solver.tagging import attach_status

__all__ = ["Draws", "Estimate", "Interval", "Test", "chain", "fit", "interval", "test"]

CHAIN_BYTES_PER_DRAW, CHAIN_BYTES_PER_COORDINATE = 200, 56


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _FittedProblem:
    """What `test` and `interval` need of a fit."""

    problem: OptimisationProblem
    criterion: CriterionSpec = dataclasses.field(metadata={"static": True})
    has_blocks: bool = dataclasses.field(metadata={"static": True})


class Estimate(NamedTuple):
    """What `fit` returns, for `test` and `interval`. If INFEASIBLE, `log_ratio` is −inf."""

    params: dict[str, Array]
    covariance: Array  # over the parameters, flattened in alphabetical order
    log_ratio: Array
    status: Array
    problem: _FittedProblem


class Test(NamedTuple):
    """A profile test. At an infeasible null the statistic is inf, and the p-value 0."""

    statistic: Array
    df: int
    pvalue: Array
    status: Array


class Interval(NamedTuple):
    """A profile interval, whose ends may be infinite. An empty one is from inf to −inf."""

    lower: Array
    upper: Array
    status: Array


class Draws(NamedTuple):
    """One chain's draws, along the first axis."""

    params: dict[str, Array]
    acceptance_rate: Array
    status: Array


def fit(
    moments: Moments,
    data: UserData,
    init: Mapping[str, ArrayLike],
    *,
    criterion: Criterion = "el",
    smooth: bool = True,
    **design: Any,
) -> Estimate:
    """The estimate, from one search that begins at `init`. The arguments are `jaxel.Model`'s.

    Pass `smooth=False` for non-smooth estimating functions; without it they give NOT_SMOOTH.
    `design` takes `counts`, `sampling_weights`, `clusters` and `block_length`.
    """
    model, density, position = _trace_model(moments, data, init, criterion, None, design)
    problem, factor, objective, status = estimate_from_one_start(density, position, smooth)
    return Estimate(
        model.layout.unflatten(_mask_failure(status, problem.centre)),
        _mask_failure(status, factor @ factor.T),
        _mask_failure(status, -objective, -jnp.inf),
        status,
        _FittedProblem(problem, model.criterion, model.design.block_length is not None),
    )


def test(estimate: Estimate, null: Mapping[str, ArrayLike], calibration: str = "chi2") -> Test:
    """Test values of some parameters, by name or label. Calibrate by "chi2", "f" or "bartlett"."""
    require_float64()
    problem, (indices, values) = estimate.problem.problem, _read_null(estimate, null)
    reference = _build_reference(estimate, calibration, len(indices))
    algorithm = evaluate_null if len(indices) == len(problem.centre) else minimise_under_null
    minimum = algorithm(problem, -estimate.log_ratio, _build_constraint(problem, indices, values))
    statistic = compute_statistic(minimum.objective[0], -estimate.log_ratio)
    status = jnp.where(jnp.isfinite(values).all(), minimum.status[0], Status.NOT_FINITE)
    outcome = jnp.where(estimate.status == Status.CONVERGED, status, estimate.status)
    pvalue = _mask_failure(outcome, reference.compute_pvalue(statistic), 0.0)
    return Test(
        _mask_failure(outcome, statistic, jnp.inf),
        len(indices),
        pvalue,
        _combine_statuses(estimate, status),
    )


def interval(
    estimate: Estimate, name: str, alpha: float = 0.05, calibration: str = "chi2"
) -> Interval:
    """The profile interval of one scalar parameter, with the calibrations of `test`."""
    require_float64()
    if not isinstance(alpha, jax.core.Tracer):
        alpha = validate_probability("alpha", alpha, 0.05)
    if len(indices := _find_indices(estimate, name)) != 1:
        raise ValueError(f"{name!r} is not a scalar. Name one entry, like '{name}[0]'.")
    problem, centre = estimate.problem.problem, estimate.problem.problem.centre
    error = jnp.linalg.norm(problem.covariance_factor[indices[0]])
    critical_value = _build_reference(estimate, calibration, 1).compute_critical_value(
        jnp.asarray(alpha)
    )
    constraint = _build_constraint(problem, indices, centre[indices])

    def find_endpoint(step: Array) -> tuple[Array, Array]:
        line = ProfileLine(
            constraint, step[None, None], jnp.full(1, MAX_DISTANCE), critical_value[None]
        )
        point = follow_profile(problem, -estimate.log_ratio, line, centre[None], jnp.ones(1, bool))
        distance = jnp.where(point.distance[0] < MAX_DISTANCE, point.distance[0], jnp.inf)
        return centre[indices[0]] + distance * step, point.status[0]

    ends, statuses = jax.lax.map(find_endpoint, jnp.array([-error, error]))
    status = jnp.where(
        (alpha > 0) & (alpha < 1), _combine_statuses(estimate, statuses.max()), Status.NOT_FINITE
    )
    lower, upper = _mask_failure(status, ends, jnp.array([jnp.inf, -jnp.inf]))
    return Interval(lower, upper, status)


def chain(
    key: Array,
    moments: Moments,
    data: UserData,
    init: Mapping[str, ArrayLike],
    log_prior: Callable[[dict[str, Array]], ArrayLike] | None = None,
    *,
    draws: int = 1000,
    criterion: Criterion = "el",
    **design: Any,
) -> Draws:
    """A BayesEL chain by the independence sampler, for a few parameters and a flat or given prior.

    The estimating functions need not be smooth. A chain that hardly moves gives CHAIN_STUCK.
    """
    model, density, position = _trace_model(moments, data, init, criterion, log_prior, design)
    draws = validate_integer("draws", draws, 1)
    byte_count = draws * (CHAIN_BYTES_PER_DRAW + CHAIN_BYTES_PER_COORDINATE * len(position))
    require_memory(byte_count, f"A chain of {draws:,} draws", "Ask for fewer draws.")
    start = run_gmm(density, position[None])
    info = run_adaptive_chain(density, start.position[0], start.covariance_factor[0], key, draws)
    status = jnp.select(
        [
            jnp.isnan(start.objective[0]),
            info.log_density[0] == -jnp.inf,
            is_failure(info.status).any(),
            compute_move_rate(info.position) < MIN_MOVE_RATE,
        ],
        [Status.NOT_FINITE, Status.INFEASIBLE, info.status.max(), Status.CHAIN_STUCK],
        Status.CONVERGED,
    )
    return Draws(
        model.layout.unflatten(_mask_failure(status, info.position)),
        info.is_accepted.mean(dtype=float),
        status,
    )


def _trace_model(
    moments: Moments,
    data: object,
    init: Mapping[str, ArrayLike],
    criterion: Criterion,
    log_prior: Callable | None,
    design: dict[str, Any],
) -> tuple[MomentModel, LogDensity, Array]:
    require_float64()
    require_aligned({"data": data, **design})
    values = validate_init(init)
    model = MomentModel(
        moments,
        _build_layout(values),
        SamplingDesign(**design),
        resolve_criterion(criterion),
        log_prior,
    )
    position = model.layout.flatten(values)
    return (
        model,
        model.trace_audited(prepare_data(data, "data"), position)[0],
        jnp.asarray(position),
    )


def _build_layout(params: Mapping[str, Array]) -> ParameterLayout:
    """JAX sorts a dict's keys as it passes through `jit`, so only that order is kept."""
    return ParameterLayout({name: params[name].shape for name in sorted(params)})


def _find_indices(estimate: Estimate, name: str) -> np.ndarray:
    return np.array(find_label_indices(_build_layout(estimate.params).shapes, name))


def _read_null(estimate: Estimate, null: Mapping[str, ArrayLike]) -> tuple[np.ndarray, Array]:
    """The flat indices that `null` names, and their values."""
    if not isinstance(null, Mapping) or not null:
        raise TypeError('null must be a dict of values, like {"b": 0.5}.')
    indices, values = [], []
    for name, value in null.items():
        indices.append(_find_indices(estimate, name))
        flat = jnp.asarray(convert_to_real(value, f"null[{name!r}]"), float).ravel()
        if flat.size not in (1, size := len(indices[-1])):
            raise ValueError(f"null[{name!r}] must have {size} values, not {flat.size}.")
        values.append(jnp.broadcast_to(flat, size))
    if len(np.unique(flat_indices := np.concatenate(indices))) < len(flat_indices):
        raise ValueError(f"{list(null)} names a parameter twice.")
    return flat_indices, jnp.concatenate(values)


def _build_constraint(
    problem: OptimisationProblem, indices: np.ndarray, values: Array
) -> Constraint:
    return Constraint(None, jnp.eye(len(problem.centre))[None, indices], values[None])


def _build_reference(estimate: Estimate, calibration: str, df: int) -> Reference:
    fitted, problem = estimate.problem, estimate.problem.problem
    model = TestedModel(
        problem.density,
        (fitted.criterion,),
        problem.centre,
        problem.density.equation_count,
        problem.is_smooth,
        fitted.has_blocks,
    )
    return build_reference(calibration, df, model)


def _combine_statuses(estimate: Estimate, status: Array) -> Array:
    """A profile that reaches the edge of the feasible set has its answer."""
    status = jnp.where(status == Status.INFEASIBLE, Status.CONVERGED, status)
    return jnp.where(estimate.status == Status.CONVERGED, status, estimate.status)


def _mask_failure(status: Array, values: Array, if_infeasible: ArrayLike = jnp.nan) -> Array:
    substitute = jnp.where(status == Status.INFEASIBLE, if_infeasible, jnp.nan)
    return attach_status(status, jnp.where(status == Status.CONVERGED, values, substitute))

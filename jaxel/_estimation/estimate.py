"""Find the estimate from several starts, and turn each failure into an error."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jax import Array

from jaxel._density.evaluation import compute_terms
from jaxel._density.information import (
    PARAMETER_RANK_TOLERANCE,
    Information,
    compute_information,
    compute_moment_scale,
)
from jaxel._density.log_density import ComponentFunction, DensityComponents, LogDensity
from jaxel._density.parameters import ParameterLayout, apply_bounds, remove_bounds
from jaxel._errors import ConvergenceError, UnidentifiedError
from jaxel._initialisation.modes import Explorer, find_modes
from jaxel._inputs.description import ModelDescription
from jaxel._optimisation.fusion import run_algorithm
from jaxel._optimisation.minimisation import ESTIMATE_TOLERANCE, minimise
from jaxel._optimisation.problem import OptimisationProblem
from jaxel._solver.dual import Status

MAX_PARAMETERS = 200
MAX_COLUMNS_PER_UNIT = 2  # above 1, since some columns may be redundant
MAX_NON_SMOOTH_STARTS = 3
# An over-identified objective may have several minima, so more starts surround the first.
EXTRA_START_COUNT, EXTRA_START_RADIUS = 6, 3.0
OBJECTIVE_DECIMALS = 10  # among minima that agree to these, the first start's is taken
EXACT_RANK_TOLERANCE = 1e-13  # a smaller singular value is rounding error
MIN_NAMED_COEFFICIENT = 1e-3  # of a parameter in a null vector
UNIT_ADVICE = {
    "row": "Observations go in the rows: g may need transposing, or jnp.column_stack.",
    "cluster": "Each cluster counts as one observation: use more, or fewer parameters.",
    "block": "Use a smaller block_length.",
}


class Estimate(NamedTuple):
    """The unrestricted minimum, which is at `problem.centre`."""

    problem: OptimisationProblem
    objective: float
    equation_count: int  # of the independent ones

    @property
    def secant_factor(self) -> np.ndarray | None:
        """What `compute_information` needs for these equations."""
        return None if self.problem.is_smooth else self.problem.covariance_factor


def find_estimate(
    density: LogDensity,
    layout: ParameterLayout,
    init: np.ndarray,
    unit_count: int,
    description: ModelDescription,
) -> Estimate:
    """Minimise within the layout's bounds. The search is skipped if `init` is a root already."""
    _require_enough_equations(density, layout, unit_count, description.unit_names[0])
    density = dataclasses.replace(density, is_coarse=True)
    root = _test_root(density, layout, init)
    if root is None:
        problem, starts, equation_count = _find_starts(density, layout, init, description)
    else:
        information, distance = root
        factor, equation_count = validate_information(information, density, layout, init)
        problem = OptimisationProblem(density, init, factor, layout.bounds, True)
        starts = init[None]
        if distance < ESTIMATE_TOLERANCE:
            return Estimate(problem, 0.0, equation_count)
    minima = run_algorithm(minimise, problem, None, starts)
    best = np.round(minima.objective, OBJECTIVE_DECIMALS).argmin()
    if minima.status[best] != Status.CONVERGED:
        raise ConvergenceError(
            f"The optimisation did not converge from any of {len(starts)} starts. The estimate may "
            "be infinite, or on the edge of where the equations are defined. Give constraints or "
            "a better init, and centre any variable whose mean is far larger than its variation."
        )
    position, factor = minima.position[best], problem.covariance_factor
    if problem.is_smooth:
        factor, equation_count = validate_information(
            compute_information(density, position[None]), density, layout, position
        )
    problem = dataclasses.replace(problem, centre=position, covariance_factor=factor)
    return Estimate(problem, float(minima.objective[best]), equation_count)


def validate_information(
    information: Information, density: LogDensity, layout: ParameterLayout, position: np.ndarray
) -> tuple[np.ndarray, int]:
    """The covariance factor and the number of independent equations, from a batch of one."""
    factor, equation_count, values, vectors, status = (field[0] for field in information)
    if status == Status.CONVERGED:
        return factor, int(equation_count)
    if status == Status.NOT_FINITE:
        raise ConvergenceError(
            "The derivative of the equations is not finite at the estimate. Look for a root, a "
            "norm or a division at zero, also in the unused branch of a jnp.where."
        )
    is_zero = np.concatenate(
        [~term.get_rows().any(0) for term in compute_terms(density, position)[1]]
    )
    if equation_count < layout.size and is_zero.any():
        raise UnidentifiedError(
            f"Columns {np.flatnonzero(is_zero).tolist()} of g are zero in every row or cluster at "
            "the estimate, so their variance is unknown. Look for a group whose data are constant "
            "or lie in one cluster."
        )
    names = layout.select_labels(
        np.abs(vectors[values < PARAMETER_RANK_TOLERANCE]).max(0) > MIN_NAMED_COEFFICIENT
    )
    if values[-1] > EXACT_RANK_TOLERANCE:
        raise UnidentifiedError(
            f"The effects of {names} on the equations are collinear to {-np.log10(values[-1]):.0f} "
            "digits, as when a variable's mean is far larger than its standard deviation. Centre "
            "that variable: in a formula, write center(x)."
        )
    raise UnidentifiedError(
        f"The model is not identified: the equations do not determine {names}, which can change "
        "without changing them. Remove or fix a parameter, or add equations."
    )


def _require_enough_equations(
    density: LogDensity, layout: ParameterLayout, unit_count: int, unit_name: str
) -> None:
    if layout.size > MAX_PARAMETERS:
        raise ValueError(f"fit takes at most {MAX_PARAMETERS} parameters, not {layout.size}.")
    if density.equation_count < layout.size:
        raise UnidentifiedError(
            f"The model has {layout.size} parameters but only {density.equation_count} equations, "
            "so it is not identified. Add equations, fix some parameters, or give a prior and use "
            "sample."
        )
    if unit_count <= layout.size or density.equation_count > MAX_COLUMNS_PER_UNIT * unit_count:
        raise UnidentifiedError(
            f"g has {density.equation_count} columns and {unit_count} {unit_name}s, too few "
            f"{unit_name}s for these and {layout.size} parameters. {UNIT_ADVICE[unit_name]}"
        )


@np.errstate(all="ignore")
def _test_root(
    density: LogDensity, layout: ParameterLayout, position: np.ndarray
) -> tuple[Information, float] | None:
    """If each equation holds with equal weights: the information, and the whitened sums' norm."""
    is_inside = ((layout.limits[0] < position) & (position < layout.limits[1])).all()
    if density.equation_count > layout.size or density.may_be_discontinuous or not is_inside:
        return None
    scale = compute_moment_scale(density, position[None])
    scores = (scale.sums * scale.column_scales)[0]
    if not ((np.abs(scores) < ESTIMATE_TOLERANCE) & (scale.column_scales > 0)).all():
        return None
    distance = np.linalg.norm(np.linalg.lstsq(scale.root[0].T, scores)[0])
    return compute_information(density, position[None], scale=scale), float(distance)


def _find_starts(
    density: LogDensity, layout: ParameterLayout, init: np.ndarray, description: ModelDescription
) -> tuple[OptimisationProblem, np.ndarray, int]:
    """The problem, centred on the best mode; the starts; and the rank of the equations."""

    def constrain(free: np.ndarray) -> np.ndarray:
        return free if layout.bounds is None else apply_bounds(layout.limits, free)[0]

    # The search is on an unbounded scale, so that its secants stay where the model is defined.
    unbounded, origin = density, remove_bounds(layout.limits, init)
    if layout.bounds is not None:
        is_constrained = density.is_constrained | np.isfinite(layout.limits).any(0)
        unbounded = dataclasses.replace(
            density.wrap(_bound_position, layout.limits), is_constrained=is_constrained
        )
    description = description._replace(
        compute_params=lambda free: layout.unflatten(constrain(free))
    )
    explorer, rng = Explorer(unbounded), np.random.default_rng(0)
    modes = find_modes(explorer, origin, rng, description)
    starts = constrain(np.array([mode.position for mode in modes]))
    free_centre, free_factor, _ = modes[0]
    centre, secant_factor = starts[0], None
    if not (is_smooth := explorer.is_smooth(modes[0])):
        axes = explorer.widen_factor(free_centre, free_factor).T
        secant_factor = (constrain(free_centre + axes) - constrain(free_centre - axes)).T / 2
        # `init` may be an exact root, which a search rarely finds.
        starts = np.vstack([constrain(origin), starts])[:MAX_NON_SMOOTH_STARTS]
    information = compute_information(density, centre[None], secant_factor)
    factor, equation_count = validate_information(information, density, layout, centre)
    if is_smooth and equation_count > layout.size:
        offsets = EXTRA_START_RADIUS * rng.normal(size=(EXTRA_START_COUNT, layout.size)) @ factor.T
        starts = np.vstack([starts, centre + offsets])
    # Annealing needs the wider factor, whose steps reach the next discontinuity.
    factor = factor if secant_factor is None else secant_factor
    return (
        OptimisationProblem(density, centre, factor, layout.bounds, is_smooth),
        starts,
        equation_count,
    )


def _bound_position(
    compute_components: ComponentFunction, limits: Array, free: Array
) -> DensityComponents:
    position, log_jacobian = apply_bounds(limits, free)
    components = compute_components(position)
    return components._replace(base_log_density=components.base_log_density + log_jacobian)

"""The positions that meet a constraint and the active bounds, with steps in whitened units."""

from typing import NamedTuple

from jaxel._optimisation.problem import Constraint
from jaxel._runtime.arrays import (
    AnyArray,
    compute_norms,
    get_namespace,
    multiply_vectors,
    replace_non_finite,
    run_loop,
)

RANK_TOLERANCE = 1e-11  # of the constraints' unit normals
MIN_NORM = 1e-300
ACTIVE_BOUND_DISTANCE = 1e-10  # in standard errors, as are the next two
RETRACTION_TOLERANCE = 1e-9
MAX_VIOLATION = 1e-6
VALUE_PRECISION = 1e-15  # relative; a smaller violation is rounding error
MAX_RETRACTION_STEPS = 50


class Normals(NamedTuple):
    """The whitened gradients of the constraints and the active bounds."""

    rows: AnyArray  # of unit length, or zero
    lengths: AnyArray
    pseudoinverse: AnyArray

    def project(self, vectors: AnyArray) -> AnyArray:
        """The component of each member's vector that is tangent to the manifold."""
        return vectors - multiply_vectors(self.pseudoinverse, multiply_vectors(self.rows, vectors))

    def compute_multipliers(self, gradient: AnyArray) -> AnyArray:
        """The Lagrange multiplier of each constraint and bound, from a whitened gradient."""
        multipliers = multiply_vectors(self.pseudoinverse.mT, gradient) / self.lengths
        return get_namespace(gradient).where(self.lengths > MIN_NORM, multipliers, 0.0)


class _Retraction(NamedTuple):
    position: AnyArray
    is_bound_active: AnyArray
    violation: AnyArray
    step_count: AnyArray


class ConstraintManifold:
    """For each member. It is flat if the constraint is linear and there are no bounds."""

    def __init__(
        self, constraint: Constraint, bounds: AnyArray | None, covariance_factor: AnyArray
    ) -> None:
        self._constraint, self._bounds, self._factor = constraint, bounds, covariance_factor
        self._xp = get_namespace(covariance_factor)
        self.is_flat = constraint.function is None and bounds is None
        if self.is_flat:
            self._flat_normals = self._build_normals(constraint.selector, None)

    def retract(
        self, positions: AnyArray, is_bound_active: AnyArray, is_active: AnyArray
    ) -> AnyArray:
        """A nearby position on the manifold, by Newton's method; NaN where there is none."""
        xp = self._xp

        def correct(state: _Retraction, is_active: AnyArray) -> _Retraction:
            inside = self._clip(state.position)
            is_bound_active = state.is_bound_active | (inside != state.position)
            outputs, jacobians = self._constraint.linearise(inside, is_active)
            errors = (
                outputs
                + multiply_vectors(jacobians, state.position - inside)
                - self._constraint.value
            )
            errors = xp.where(
                abs(errors) <= VALUE_PRECISION * abs(self._constraint.value), 0.0, errors
            )
            if self._bounds is not None:
                errors = xp.concatenate([errors, state.position - inside], axis=1)
            normals = (
                self._flat_normals
                if self.is_flat
                else self._build_normals(jacobians, is_bound_active)
            )
            distances = errors / normals.lengths
            step = multiply_vectors(
                self._factor, multiply_vectors(normals.pseudoinverse, distances)
            )
            return _Retraction(
                state.position - step, is_bound_active, abs(distances).max(1), state.step_count + 1
            )

        def is_running(state: _Retraction) -> AnyArray:
            return (
                is_active
                & (state.violation > RETRACTION_TOLERANCE)
                & (state.step_count < MAX_RETRACTION_STEPS)
            )

        zeros = xp.zeros(len(positions))
        final = run_loop(
            is_running, correct, _Retraction(positions, is_bound_active, zeros + xp.inf, zeros)
        )
        return xp.where(
            (final.violation < MAX_VIOLATION)[:, None], self._clip(final.position), xp.nan
        )

    def find_normals(
        self, positions: AnyArray, gradient: AnyArray, is_active: AnyArray
    ) -> tuple[Normals, AnyArray]:
        """The normals, and the active bounds: those that a descent would cross."""
        if self.is_flat:
            return self._flat_normals, self._xp.zeros(positions.shape, bool)
        jacobians = self._constraint.linearise(positions, is_active)[1]
        sides = self._find_bound_sides(positions)
        is_bound_active = sides != 0
        if self._bounds is not None:
            multipliers = self._build_normals(jacobians, is_bound_active).compute_multipliers(
                gradient
            )
            is_bound_active &= multipliers[:, -positions.shape[1] :] * sides <= 0
        return self._build_normals(jacobians, is_bound_active), is_bound_active

    def _build_normals(self, jacobians: AnyArray, is_bound_active: AnyArray | None) -> Normals:
        xp, rows = self._xp, jacobians @ self._factor
        if self._bounds is not None and is_bound_active is not None:
            rows = xp.concatenate([rows, self._factor * is_bound_active[..., None]], axis=1)
        lengths = xp.maximum(compute_norms(rows), MIN_NORM)
        rows = replace_non_finite(rows / lengths[..., None])
        return Normals(
            rows,
            lengths,
            rows.mT if rows.shape[1] == 1 else xp.linalg.pinv(rows, rtol=RANK_TOLERANCE),
        )

    def _clip(self, positions: AnyArray) -> AnyArray:
        return positions if self._bounds is None else self._xp.clip(positions, *self._bounds)

    def _find_bound_sides(self, positions: AnyArray) -> AnyArray:
        """−1 at a lower bound, 1 at an upper bound, and otherwise 0."""
        if self._bounds is None:
            return self._xp.zeros_like(positions)
        (lower, upper), margin = self._bounds, ACTIVE_BOUND_DISTANCE * compute_norms(self._factor)
        return 1.0 * (positions >= upper - margin) - (positions <= lower + margin)

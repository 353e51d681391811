"""Find a model's feasible modes by GMM from many starts, and the rough shape of each."""

from typing import NamedTuple

import numpy as np

from jaxel._density.continuity import detect_discontinuities
from jaxel._density.evaluation import compute_log_densities
from jaxel._density.log_density import LogDensity
from jaxel._initialisation.infeasibility import (
    build_infeasibility_error,
    generate_penalty_starts,
    generate_random_starts,
)
from jaxel._inputs.description import ModelDescription
from jaxel._optimisation.gmm import MAX_MAGNITUDE, PRIOR_WEIGHT, GMMState, run_gmm

# Each round searches from a point and its reflection at each radius, on the unconstrained scale.
# The second also drops the prior's weight, in case the prior keeps the search outside the hull.
ROUNDS = (((0.0, 2.0, 20.0), PRIOR_WEIGHT), ((0.0, 0.1, 1.0, 2.0, 5.0, 1e2, 1e4), 1e-12))
RESTART_RADII = np.array([8.0, 50.0, 1000.0])  # standard deviations from the best mode
MAX_BATCH_ENTRIES = 2**20  # of the covariance factors of the searches that run together
SAME_MODE_DISTANCE = 0.5  # in standard deviations
MIN_BARRIER_DEPTH = 2.0  # of the log density between separate modes
BARRIER_POINT_COUNT = 7
MAX_LOG_MASS_DEFICIT = 12.0  # a mode this far below the best is dropped

CONTINUITY_RADII = np.array([1.0, 4.0])  # standard deviations
MAX_CONSTRAINED_STEP = 2.0  # over more of a log or logit scale, the transform looks discontinuous
SEGMENT_SHRINKAGE, MAX_SHRINKING_STEPS = 0.7, 30
WIDENING_RADIUS, WIDENING_FACTOR, MAX_WIDENING_STEPS = 5.0, 1.7, 200
MIN_RELATIVE_AXIS_LENGTH = 1e-15
DISPERSAL_SCALES = np.geomspace(1.5, 1e-3, 20)
DISPERSAL_LOG_DENSITY_MARGIN = 10.0  # plus 2 for each parameter


class Mode(NamedTuple):
    """A feasible position, the posterior's rough shape there, and the rough log of its mass."""

    position: np.ndarray
    covariance_factor: np.ndarray
    log_mass: float


class Explorer(NamedTuple):
    """Evaluates a density around its modes, on the host."""

    density: LogDensity

    def evaluate(self, positions: np.ndarray) -> np.ndarray:
        """The log density along any leading axes; −inf where it has no finite value."""
        flat = positions.reshape(-1, positions.shape[-1])
        values = compute_log_densities(self.density, flat).log_density
        return np.where(np.isfinite(values), values, -np.inf).reshape(positions.shape[:-1])

    def build_modes(self, positions: np.ndarray, factors: np.ndarray) -> list[Mode]:
        """Estimate each mass by Laplace's approximation."""
        log_masses = self.evaluate(positions) + np.linalg.slogdet(factors)[1]
        return list(map(Mode, positions, factors, log_masses))

    def widen_factor(self, position: np.ndarray, covariance_factor: np.ndarray) -> np.ndarray:
        """Scale each principal axis until the log density falls off as a normal's does.

        With tied observations, secants across a discontinuity underestimate the covariance.
        """
        threshold = self.evaluate(position) - WIDENING_RADIUS**2 / 2
        axes, lengths, _ = np.linalg.svd(covariance_factor)
        lengths = np.maximum(lengths, MIN_RELATIVE_AXIS_LENGTH * lengths[0])
        pending = np.flatnonzero(np.full(len(lengths), threshold > -np.inf))
        for _ in range(MAX_WIDENING_STEPS):
            if not len(pending):
                break
            steps = WIDENING_RADIUS * (axes * lengths).T[pending]
            pending = pending[
                (self.evaluate(position + np.stack([steps, -steps])) >= threshold).any(0)
            ]
            lengths[pending] *= WIDENING_FACTOR
        return axes * lengths

    def is_smooth(self, mode: Mode) -> bool:
        """Whether the equations are continuous around the mode, as gradients need them to be."""
        if not self.density.may_be_discontinuous:
            return True
        steps = _sample_offsets(np.random.default_rng(0), mode.covariance_factor, CONTINUITY_RADII)
        steps = np.where(
            self.density.is_constrained,
            steps.clip(-MAX_CONSTRAINED_STEP, MAX_CONSTRAINED_STEP),
            steps,
        )
        # A model may be discontinuous where it is undefined, so the segments stay feasible.
        ends = np.stack([steps, -steps])
        for _ in range(MAX_SHRINKING_STEPS):
            if not (is_infeasible := self.evaluate(mode.position + ends) == -np.inf).any():
                break
            ends[is_infeasible] *= SEGMENT_SHRINKAGE
        return not detect_discontinuities(
            self.density, mode.position + ends.mean(0), (ends[0] - ends[1]) / 2
        ).any()

    def disperse_starts(
        self, modes: list[Mode], count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """At each mode in turn, a feasible position a little farther out than a typical draw."""
        modes = [modes[index % len(modes)] for index in range(count)]
        centres, factors, _ = map(np.array, zip(*modes, strict=True))
        thresholds = self.evaluate(centres) - DISPERSAL_LOG_DENSITY_MARGIN - 2 * centres.shape[1]
        starts, pending = centres.copy(), np.arange(len(modes))
        for scale in DISPERSAL_SCALES:
            noise = rng.normal(size=centres[pending].shape)
            trials = centres[pending] + scale * np.matvec(factors[pending], noise)
            is_accepted = self.evaluate(trials) > thresholds[pending]
            starts[pending[is_accepted]] = trials[is_accepted]
            if not len(pending := pending[~is_accepted]):
                break
        return starts


def find_modes(
    explorer: Explorer, origin: np.ndarray, rng: np.random.Generator, description: ModelDescription
) -> list[Mode]:
    """The separate feasible modes that searches from around `origin` reach, largest mass first.

    Raises:
        EmptySetError: there is none. If the model is not finite, it is a `ValueError`.
    """
    search = _MultistartSearch(explorer)
    for radii, prior_weight in ROUNDS:
        offsets = np.array(radii)[:, None] * rng.uniform(-1, 1, (len(radii), len(origin)))
        if modes := search.run(origin, offsets, None, prior_weight):
            centre, factor, _ = modes[0]
            centre, factor, _ = search.run(centre, 0 * origin[None], factor, PRIOR_WEIGHT, True)[0]
            # From a distance, all searches can reach the nearer of two modes, so restart around it.
            offsets = _sample_offsets(rng, factor, RESTART_RADII)
            return _merge_modes(explorer, search.run(centre, offsets, factor, prior_weight))

    ends = [mode[:2] for mode in search.ends]
    centres = [*ends, (origin, np.eye(len(origin)))]
    for starts in (
        generate_random_starts(centres, rng),
        generate_penalty_starts(explorer.density, ends),
    ):
        for positions, factors in starts:
            for mode in explorer.build_modes(positions, factors):
                if mode.log_mass > -np.inf:
                    return [mode]
    search_count = sum(2 * len(radii) - 1 for radii, _ in ROUNDS)
    raise build_infeasibility_error(explorer.density, description, centres[0][0], search_count)


class _MultistartSearch:
    """The distinct ends of all the searches so far, and those among them that converged."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer = explorer
        self.ends: list[Mode] = []
        self._converged: list[Mode] = []

    def run(
        self,
        centre: np.ndarray,
        offsets: np.ndarray,
        covariance_factor: np.ndarray | None,
        prior_weight: float,
        optimise_free_directions: bool = False,
    ) -> list[Mode]:
        """Search from `centre` ± each offset. Returns all the feasible ends, largest mass first."""
        density = self._explorer.density
        offsets = np.concatenate([offsets, -offsets[offsets.any(1)]])
        # A constrained parameter is on a log or logit scale, so its offsets are shorter.
        starts = centre + np.where(density.is_constrained, np.arcsinh(offsets), offsets)
        batch_size = max(MAX_BATCH_ENTRIES // len(centre) ** 2, 1)
        for first in range(0, len(starts), batch_size):
            batch = starts[first : first + batch_size]
            states = run_gmm(
                density, batch, covariance_factor, prior_weight, optimise_free_directions
            )
            for state in map(GMMState._make, zip(*states, strict=True)):
                # A free direction that does not converge leads into a funnel.
                if state.has_converged or not optimise_free_directions:
                    self._add_end(state)
        # A search that did not converge may have any covariance, so its mass means little.
        groups = (
            [x for x in group if x.log_mass > -np.inf] for group in (self._converged, self.ends)
        )
        return sorted(next(filter(None, groups), []), key=lambda mode: -mode.log_mass)

    def _add_end(self, state: GMMState) -> None:
        position, factor = state.position, state.covariance_factor
        is_usable = np.isfinite(state.objective) and np.abs(factor).max() < MAX_MAGNITUDE
        if not is_usable or _is_near(
            position, self._converged if state.has_converged else self.ends
        ):
            return
        if not state.has_converged:
            factor = self._explorer.widen_factor(position, factor)
        (mode,) = self._explorer.build_modes(position[None], factor[None])
        self.ends.append(mode)
        if state.has_converged:
            self._converged.append(mode)


def _sample_offsets(
    rng: np.random.Generator, covariance_factor: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """For each radius, an offset of that many standard deviations in a random direction."""
    directions = rng.normal(size=(len(radii), len(covariance_factor)))
    return (radii / np.linalg.norm(directions, axis=1))[:, None] * directions @ covariance_factor.T


def _merge_modes(explorer: Explorer, modes: list[Mode]) -> list[Mode]:
    """Drop the modes that are negligible, or that no barrier separates from a larger one."""
    kept = modes[:1]
    for mode in modes[1:]:
        if mode.log_mass > kept[0].log_mass - MAX_LOG_MASS_DEFICIT:
            paths = np.linspace(
                mode.position, [other.position for other in kept], BARRIER_POINT_COUNT
            )
            values = explorer.evaluate(paths)
            if (values.min(0) <= np.minimum(values[0], values[-1]) - MIN_BARRIER_DEPTH).all():
                kept.append(mode)
    return kept


def _is_near(position: np.ndarray, modes: list[Mode]) -> bool:
    distances = (
        np.linalg.lstsq(mode.covariance_factor, position - mode.position)[0] for mode in modes
    )
    return any(np.abs(distance).max() < SAME_MODE_DISTANCE for distance in distances)

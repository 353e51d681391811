"""Sample statistics, and the warnings derived from them."""

from collections.abc import Mapping

import jax
import numpy as np

from jaxel._bayes.diagnostics import MAX_R_HAT, MIN_ESS, Diagnostics
from jaxel._bayes.runner import Sampler
from jaxel._errors import ConvergenceError
from jaxel._mcmc.base import MIN_MOVE_RATE, compute_move_rate
from jaxel._runtime.types import PyTree
from jaxel._solver.dual import Status, is_failure

MAX_DIVERGENCE_RATE = 0.005  # of all steps; a few follow from large gradients near the hull


def require_movement(positions: np.ndarray, statuses: np.ndarray) -> None:
    """Raise if any chain moved in less than `MIN_MOVE_RATE` of its steps."""
    if (rates := compute_move_rate(positions)).min() < MIN_MOVE_RATE:
        raise ConvergenceError(
            f"Chain {rates.argmin()} is stuck: it moved in {rates.min():.1%} of its steps, and "
            f"{np.mean(statuses != Status.CONVERGED):.0%} of all steps left the hull or met NaN. "
            "The feasible set may have no interior, as when an equation holds exactly for the "
            "data, or the gradient may be NaN. If warmup was given, leave it out."
        )


def build_statistics(sampler: Sampler, info: PyTree, thinning: int) -> dict[str, np.ndarray]:
    """Return statistics by retained draw. A flag is true if any of its `thinning` steps set it."""
    info = jax.tree.map(lambda x: x.reshape(len(x), -1, thinning, *x.shape[2:]), info)
    return {
        "lp": info.log_density[..., -1],
        "hull_exit": (info.status == Status.INFEASIBLE).any(-1),
        "solver_failure": is_failure(info.status).any(-1),
        **sampler.build_statistics(info),
    }


def list_warnings(
    names: list[str],
    stats: Mapping[str, np.ndarray],
    diagnostics: Diagnostics | None,
    thinning: int,
) -> list[str]:
    """Return a message for each failed diagnostic. `names` labels the coordinates."""
    messages = []
    if failure_count := stats["solver_failure"].sum():
        messages.append(
            f"The solver failed on the way to {failure_count} draws: the estimating functions "
            "were NaN or infinite, or it did not converge. Those points were treated as "
            "impossible, which biases the posterior unless they are. Constrain the parameters to "
            "where the model is defined."
        )
    diverging = stats["diverging"]
    if diverging.sum() > MAX_DIVERGENCE_RATE * thinning * diverging.size:
        messages.append(
            f"{diverging.sum()} trajectories diverged inside the hull, so part of the posterior "
            "may be missed. A hierarchical prior usually needs its non-centred form."
        )
    if diagnostics is None:
        return [*messages, "There are too few draws to check that the chains have mixed."]
    if diagnostics.r_hat.max() > MAX_R_HAT:
        messages.append(
            f"The chains disagree about {names[diagnostics.r_hat.argmax()]}: R-hat is "
            f"{diagnostics.r_hat.max():.3f}, and should be under {MAX_R_HAT}. Do not rely on "
            "these draws. Ask for more; if that does not help, there may be several modes."
        )
    if diagnostics.ess.min() < MIN_ESS:
        messages.append(
            f"The effective sample size (ESS) of {names[diagnostics.ess.argmin()]} is only "
            f"{diagnostics.ess.min():.0f}, and should be at least {MIN_ESS}. Ask for more draws."
        )
    return messages

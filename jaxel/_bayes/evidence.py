"""The evidence, ∫ prior × likelihood ratio, by adaptive importance sampling."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from jaxel._bayes.independence_adaptation import adapt_proposal, compute_efficiency, run_blocks
from jaxel._bayes.runner import ChainRunner
from jaxel._errors import ConvergenceError
from jaxel._initialisation.modes import Explorer, find_modes
from jaxel._inputs.numpyro_model import TracedModel
from jaxel._solver.dual import is_failure

CHAIN_COUNT = 4
INITIAL_DRAW_COUNT = 4096  # in each chain
MAX_DRAW_COUNT = 2**20  # over all chains
BLOCK_LENGTH = 1024  # only the proposals are used, so the chains need not mix
TARGET_STANDARD_ERROR = 0.004
MAX_WEIGHT_FRACTION = 0.02  # with more of the total on one weight, the error is unreliable too


class Evidence(NamedTuple):
    """The log evidence, and its Monte Carlo standard error."""

    value: float
    standard_error: float


def log_evidence(model: Callable, *args: object, seed: int = 0, **kwargs: object) -> Evidence:
    """The log of ∫ prior × exp(log ratio) for `model(*args, **kwargs)`, whose priors are proper.

    It is comparable only between models with the same equations: see `Model.compare`.

    Raises:
        ConvergenceError: the estimate is unreliable, as with many parameters or a funnel.
    """
    traced = TracedModel(model, args, kwargs)
    require_proper(not traced.has_improper_prior)
    return estimate_evidence(traced, np.zeros(traced.layout.size), seed)


def require_proper(is_proper: bool) -> None:
    """Reject a prior that does not integrate to 1."""
    if not is_proper:
        raise ValueError("An improper prior has no evidence. Give each parameter a proper one.")


def estimate_evidence(model: TracedModel, origin: np.ndarray, seed: int) -> Evidence:
    """Estimate the log evidence from the proposals of the independence sampler."""
    rng = np.random.default_rng(seed)
    modes = find_modes(Explorer(model.density), origin, rng, model.description)
    with ChainRunner(model.density, CHAIN_COUNT, progress=False) as runner:
        starts = Explorer(model.density).disperse_starts(modes, CHAIN_COUNT, rng)
        proposal, df, state, *_ = adapt_proposal(runner, starts, modes, None, rng)

        def sample_log_weights(count: int) -> np.ndarray:
            draw_count = count // CHAIN_COUNT
            _, info = run_blocks(runner, rng, proposal, df, BLOCK_LENGTH, state, draw_count, "")
            if is_failure(info.status).any():
                raise ConvergenceError(
                    "The solver failed at some parameters, so the evidence is unknown. Choose "
                    "priors that keep the estimating functions finite."
                )
            return info.log_weight.ravel()

        return integrate_weights(sample_log_weights)


def integrate_weights(sample_log_weights: Callable[[int], np.ndarray]) -> Evidence:
    """Return the log mean weight, doubling the sample until it meets `TARGET_STANDARD_ERROR`."""
    log_weights = sample_log_weights(CHAIN_COUNT * INITIAL_DRAW_COUNT)
    error = _compute_standard_error(log_weights)
    while error > TARGET_STANDARD_ERROR and len(log_weights) < MAX_DRAW_COUNT:
        log_weights = np.append(log_weights, sample_log_weights(len(log_weights)))
        error = _compute_standard_error(log_weights)
    log_total = logsumexp(log_weights)
    if log_total == -np.inf or log_weights.max() - log_total > np.log(MAX_WEIGHT_FRACTION):
        raise ConvergenceError(
            f"A few of {len(log_weights)} importance weights hold most of their total, so neither "
            "the evidence nor its error is reliable. The posterior is too far from elliptical: use "
            "fewer parameters, or a non-centred form."
        )
    return Evidence(float(log_total - np.log(len(log_weights))), error)


def _compute_standard_error(log_weights: np.ndarray) -> float:
    efficiency = compute_efficiency(log_weights)
    return float(np.sqrt((1 / efficiency - 1) / len(log_weights))) if efficiency else np.inf

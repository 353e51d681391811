"""Rank-normalised split R-hat and bulk ESS (Vehtari et al. 2021).

Importing ArviZ for these would take longer than a small model's compile, and its calls longer than
a tenth of a warm run.
"""

from typing import NamedTuple

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.special import ndtri

MAX_R_HAT = 1.01
MIN_ESS = 400  # over all chains
MIN_DRAWS = 8  # in each chain, to compute the diagnostics
BLOM_OFFSET = 3 / 8


class Diagnostics(NamedTuple):
    """R-hat and the effective sample size of each coordinate."""

    r_hat: np.ndarray
    ess: np.ndarray


def compute_diagnostics(positions: np.ndarray) -> Diagnostics:
    """Compute the diagnostics of `positions`, which has axes (chain, draw, coordinate)."""
    half_length = positions.shape[1] // 2
    split_chains = np.concatenate([positions[:, :half_length], positions[:, -half_length:]])
    # With each coordinate's draws contiguous in memory, the sorts and sums are far faster.
    pooled = np.ascontiguousarray(split_chains.reshape(-1, split_chains.shape[-1]).T)
    folded = np.abs(pooled - np.median(pooled, axis=1, keepdims=True))
    bulk, tails = (
        x.T.reshape(split_chains.shape) for x in _compute_normal_scores(np.stack([pooled, folded]))
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        r_hat = np.maximum(gelman_rubin(bulk), gelman_rubin(tails))
        ess = effective_sample_size(bulk)
    # The estimate's denominator can pass through zero when draws are anticorrelated.
    max_ess = pooled.shape[1] * np.log10(pooled.shape[1])
    return Diagnostics(
        np.nan_to_num(r_hat, nan=np.inf), np.where(ess < 0, max_ess, np.fmin(ess, max_ess))
    )


def _compute_normal_scores(draws: np.ndarray) -> np.ndarray:
    scores, size = np.empty_like(draws), draws.shape[-1]
    quantiles = ndtri((np.arange(1, size + 1) - BLOM_OFFSET) / (size + 1 - 2 * BLOM_OFFSET))
    np.put_along_axis(scores, draws.argsort(), quantiles, -1)
    return scores

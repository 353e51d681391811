"""Warm up NUTS or HMC until the whitening transform converges."""

import functools

import numpy as np

from jaxel._bayes.runner import ChainRunner, CompiledSteps, Sampler
from jaxel._initialisation.modes import Mode
from jaxel._mcmc.hamiltonian import (
    HMCInfo,
    HMCParameters,
    get_adapted_step_sizes,
    init_hmc_state,
    run_hmc_steps,
)
from jaxel._solver.dual import Status

BUFFER_LENGTH = 512
WINDOW_LENGTHS = (75, 150, 300, 600, 1200)
# Long steps are fastest on a near-normal posterior, but not near the hull or in a funnel.
TARGET_ACCEPTANCE_RATES = (0.6, 0.9, 0.98)
MAX_TRUNCATION_RATE = 0.08  # of the trajectories, at the first target
MAX_DIVERGENCE_RATE = 0.005  # inside the hull, at the second
MAX_FIRST_TARGET_WINDOWS = 2
MAX_STEP_SIZE = 1.12  # three such steps make half a period of a standard normal's orbit
STEP_SIZE_EXPONENT = -0.25  # the initial step size is the dimension to this power
BURN_IN_DIVISOR = 3  # adaptation ignores the first third of each window
MAX_CONVERGED_SCALING = 1.5  # of any direction, up or down, by the whitening update
MIN_DEVIATION = 1e-3
MAX_AUTOCORRELATION = 0.99
MAX_CORRELATION_WEIGHT = 0.999


def warm_up_hamiltonian(
    method: str,
    runner: ChainRunner,
    starts: np.ndarray,
    modes: list[Mode],
    warmup: int | None,
    rng: np.random.Generator,
) -> Sampler:
    """Adapt the step size and the whitening, in windows that double."""
    steps = CompiledSteps(run_hmc_steps, BUFFER_LENGTH, (method == "nuts",))
    state = init_hmc_state(starts, rng.integers(2**64, size=len(starts), dtype=np.uint64))
    covariance_factor = modes[0].covariance_factor
    step_size = np.float64(starts.shape[1] ** STEP_SIZE_EXPONENT)
    target_rate = TARGET_ACCEPTANCE_RATES[0]
    window_lengths, step_count = _list_windows(warmup), 0
    for index, window_length in enumerate(window_lengths):
        parameters = HMCParameters(covariance_factor, step_size, np.float64(target_rate))
        state, info = runner.run_compiled(steps, parameters, state, window_length, "warm-up")
        step_count += window_length
        mean_log_step_size = np.log(get_adapted_step_sizes(state, parameters)).mean()
        step_size = np.minimum(np.exp(mean_log_step_size), MAX_STEP_SIZE)
        state = init_hmc_state(state.position, state.counter)
        if index == len(window_lengths) - 1:
            break
        info = HMCInfo._make(field[:, window_length // BURN_IN_DIVISOR :] for field in info)
        update, has_converged = _estimate_whitening_update(info.position, covariance_factor)
        previous_rate = target_rate
        target_rate = _choose_acceptance_target(target_rate, info, index)
        if has_converged and target_rate == previous_rate and warmup is None:
            break
        covariance_factor = covariance_factor if has_converged else covariance_factor @ update
    run_steps = functools.partial(
        runner.run_compiled, steps, HMCParameters(covariance_factor, step_size, np.float64("nan"))
    )
    return Sampler(
        method, run_steps, state, step_count, functools.partial(_build_statistics, step_size)
    )


def _build_statistics(step_size: float, info: HMCInfo) -> dict[str, np.ndarray]:
    return {
        "acceptance_rate": info.acceptance_rate.mean(-1),
        "diverging": (info.is_divergent & (info.status == Status.CONVERGED)).any(-1),
        "energy": info.energy[..., -1],
        "n_steps": info.step_count.sum(-1),
        "step_size": np.full(info.energy.shape[:-1], step_size),
    }


def _list_windows(step_count: int | None) -> list[int]:
    if step_count is None:
        return list(WINDOW_LENGTHS)
    windows, length = [], WINDOW_LENGTHS[0]
    while step_count >= 2 * length:
        windows.append(length)
        step_count, length = step_count - length, 2 * length
    return [*windows, step_count] if step_count else windows


def _choose_acceptance_target(target_rate: float, info: HMCInfo, window_index: int) -> float:
    low, medium, high = TARGET_ACCEPTANCE_RATES
    if target_rate == low:
        is_too_low = (
            info.is_divergent.mean() > MAX_TRUNCATION_RATE
            or window_index >= MAX_FIRST_TARGET_WINDOWS
        )
        return medium if is_too_low else low
    divergence_rate = (info.is_divergent & (info.status == Status.CONVERGED)).mean()
    return high if divergence_rate > MAX_DIVERGENCE_RATE else target_rate


def _estimate_whitening_update(
    positions: np.ndarray, covariance_factor: np.ndarray
) -> tuple[np.ndarray, bool]:
    """Return the update to `covariance_factor`, and whether that update is near the identity."""
    # Centre each chain separately, so that the distance between modes does not inflate the scale.
    size = len(covariance_factor)
    centred = (positions - positions.mean(1, keepdims=True)).reshape(-1, size)
    flat = np.linalg.solve(covariance_factor, centred.T).T
    whitened, deviations = flat.reshape(positions.shape), np.maximum(flat.std(0), MIN_DEVIATION)
    correlation = (flat / deviations).T @ (flat / deviations) / len(flat)
    np.fill_diagonal(correlation, 0)
    autocorrelation = (whitened[:, 1:] * whitened[:, :-1]).mean((0, 1)) / deviations**2
    weight = _compute_correlation_weight(correlation, autocorrelation, len(flat))
    update = deviations[:, None] * np.linalg.cholesky(np.eye(size) + weight * correlation)
    largest, smallest = np.linalg.svd(update, compute_uv=False)[[0, -1]]
    return update, max(largest, 1 / smallest) < MAX_CONVERGED_SCALING


def _compute_correlation_weight(
    correlation: np.ndarray, autocorrelation: np.ndarray, draw_count: int
) -> float:
    """Return the factor that shrinks `correlation`, whose diagonal is zero, towards zero.

    The shrinkage is by Monte Carlo variance (Schäfer and Strimmer 2005), which is inflated for each
    coordinate's lag-1 `autocorrelation`.
    """
    products = np.outer(*[autocorrelation.clip(0, MAX_AUTOCORRELATION)] * 2)
    variance = (1 - correlation**2) ** 2 * (1 + products) / (1 - products) / draw_count
    np.fill_diagonal(variance, 0)
    shrinkage = variance.sum() / max((correlation**2).sum(), np.finfo(float).eps)
    return np.clip(1 - shrinkage, 0, MAX_CORRELATION_WEIGHT)

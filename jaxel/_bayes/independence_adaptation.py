"""Fit the independence sampler's proposal, for as long as it keeps improving."""

import functools
from typing import NamedTuple

import numpy as np

from jaxel._bayes.runner import ChainRunner, CompiledSteps, Sampler, concatenate_infos
from jaxel._initialisation.modes import Explorer, Mode
from jaxel._mcmc.independence import (
    SHORT_BLOCK_LENGTH,
    WINDOW_LENGTH,
    IndependenceInfo,
    IndependenceState,
    run_independence_steps,
    step_independence,
)
from jaxel._mcmc.proposal import (
    HEAVY_TAIL_DF,
    LIGHT_TAIL_DF,
    Proposal,
    build_proposal,
    refit_proposal,
)
from jaxel._mcmc.random import sample_proposal_noise

BUFFER_LENGTH = 4096  # draws in one call of a fused sampler
MAX_WINDOWS, MIN_WINDOWS_TO_STALL = 12, 2
MIN_MODE_MASS = 0.1  # relative to the largest, since the estimates are rough
GOOD_EFFICIENCY = 0.75  # of the importance weights; no refit can add much to this
MIN_EFFICIENCY_GROWTH = 1.05
MIN_LOG_GAIN = 0.02  # in efficiency; with less, heavy tails are the safer choice
POINTS_PER_COVARIANCE_ENTRY = 50  # with fewer, a refit adds more noise than it removes bias
INFEASIBLE_SHRINKAGE = 4.0
# The lower the acceptance rate, the more often a random-walk move comes between the proposals.
POOR_ACCEPTANCE_RATE, FAIR_ACCEPTANCE_RATE = 0.2, 0.5
# A run's work is its draws times the entries of g, plus a constant for each draw. Past this much,
# the time that a fused sampler saves exceeds that of its compile.
MIN_FUSED_WORK, WORK_PER_DRAW = 1.5e9, 900


class AdaptedProposal(NamedTuple):
    """The result of warm-up. The acceptance rate and the efficiency are its last window's."""

    proposal: Proposal
    df: int
    state: IndependenceState
    step_count: int
    acceptance_rate: float
    efficiency: float


def warm_up_independence(
    runner: ChainRunner,
    starts: np.ndarray,
    modes: list[Mode],
    warmup: int | None,
    rng: np.random.Generator,
) -> tuple[Sampler, float]:
    """The sampler, and the efficiency of its last window's importance weights."""
    adapted = adapt_proposal(runner, starts, modes, warmup, rng)
    run = functools.partial(_run_adapted, runner, rng, adapted)
    sampler = Sampler("independence", run, adapted.state, adapted.step_count, _build_statistics)
    return sampler, adapted.efficiency


def adapt_proposal(
    runner: ChainRunner,
    starts: np.ndarray,
    modes: list[Mode],
    warmup: int | None,
    rng: np.random.Generator,
) -> AdaptedProposal:
    """Refit the proposal after each window, for `warmup` steps or until it stops improving."""
    centres, factors, log_masses = map(np.array, zip(*modes, strict=True))
    masses = np.exp(log_masses - log_masses.max()) + MIN_MODE_MASS
    proposal, df = build_proposal(masses, centres, factors), HEAVY_TAIL_DF
    state = IndependenceState(starts, Explorer(runner.density).evaluate(starts))
    step_count, acceptance_rate, efficiency, best_efficiency = 0, FAIR_ACCEPTANCE_RATE, 0.0, 0.0
    for index in range(MAX_WINDOWS if warmup is None else -(-warmup // WINDOW_LENGTH)):
        block_length = _choose_block_length(acceptance_rate)
        state, info = run_blocks(
            runner, rng, proposal, df, block_length, state, WINDOW_LENGTH, "warm-up"
        )
        points, log_weights = info.proposal.reshape(-1, starts.shape[1]), info.log_weight.ravel()
        step_count, acceptance_rate = step_count + WINDOW_LENGTH, info.is_accepted.mean()
        efficiency = compute_efficiency(log_weights)
        refitted = refit_proposal(proposal, points, log_weights)
        has_stalled = (
            index >= MIN_WINDOWS_TO_STALL
            and POOR_ACCEPTANCE_RATE < efficiency < MIN_EFFICIENCY_GROWTH * best_efficiency
        )
        if warmup is None and (efficiency > GOOD_EFFICIENCY or has_stalled):
            has_enough_points = POINTS_PER_COVARIANCE_ENTRY * starts.shape[1] ** 2 < len(points)
            final = refitted if has_enough_points else proposal
            proposal, df = final, _choose_tails(final, proposal, points, log_weights)
            break
        proposal, best_efficiency = refitted, max(best_efficiency, efficiency)
        if efficiency == 0:  # no proposal was feasible, so they were too far out
            factors = factors / INFEASIBLE_SHRINKAGE
            proposal = build_proposal(masses, centres, factors)
    return AdaptedProposal(proposal, df, state, step_count, acceptance_rate, efficiency)


def _choose_block_length(acceptance_rate: float) -> int:
    return WINDOW_LENGTH if acceptance_rate >= FAIR_ACCEPTANCE_RATE else SHORT_BLOCK_LENGTH


def compute_efficiency(log_weights: np.ndarray) -> float:
    """An importance sample's effective size, as a fraction of its size."""
    if log_weights.max() == -np.inf:
        return 0.0
    weights = np.exp(log_weights - log_weights.max())
    return weights.mean() ** 2 / (weights**2).mean()


def _build_statistics(info: IndependenceInfo) -> dict[str, np.ndarray]:
    return {
        "acceptance_rate": info.is_accepted.mean(-1),
        "diverging": np.zeros(info.status.shape[:-1], bool),
    }


def _choose_tails(
    proposal: Proposal, source: Proposal, points: np.ndarray, log_weights: np.ndarray
) -> int:
    """Light tails if they would lower the weights' variance, estimated from `source`'s points."""
    log_squares = (
        2 * log_weights + source.compute_log_density(source.whiten(points), HEAVY_TAIL_DF)[0]
    )
    whitened = proposal.whiten(points)
    heavy, light = (
        np.logaddexp.reduce(log_squares - proposal.compute_log_density(whitened, df)[0])
        for df in (HEAVY_TAIL_DF, LIGHT_TAIL_DF)
    )
    return LIGHT_TAIL_DF if light < heavy - MIN_LOG_GAIN else HEAVY_TAIL_DF


def run_blocks(
    runner: ChainRunner,
    rng: np.random.Generator,
    proposal: Proposal,
    df: int,
    block_length: int,
    state: IndependenceState,
    draw_count: int,
    stage: str,
) -> tuple[IndependenceState, IndependenceInfo]:
    """Step from the host, so that only the user's function is compiled for the model."""
    runner.begin_stage(stage, draw_count)
    (chain_count, size), infos = state.position.shape, []
    for start in range(0, draw_count, block_length):
        noise = sample_proposal_noise(rng, (chain_count, block_length + 1), size, df)
        state, info = step_independence(runner.density, state, proposal, df, noise)
        infos.append(info)
        runner.report_progress(chain_count * min(block_length, draw_count - start))
    return state, IndependenceInfo._make(
        field[:, :draw_count] for field in concatenate_infos(infos, axis=1)
    )


def _run_adapted(
    runner: ChainRunner,
    rng: np.random.Generator,
    adapted: AdaptedProposal,
    state: IndependenceState,
    draw_count: int,
    stage: str,
) -> tuple[IndependenceState, IndependenceInfo]:
    """Step from the host, or fuse the sampler with the model. No clock decides, so a seed does."""
    proposal, df = adapted.proposal, adapted.df
    work = runner.chain_count * draw_count * (runner.density.entry_count + WORK_PER_DRAW)
    if adapted.acceptance_rate < POOR_ACCEPTANCE_RATE:
        block_length, df = 1, HEAVY_TAIL_DF  # each random-walk move depends on the last
    elif work > MIN_FUSED_WORK:
        block_length = SHORT_BLOCK_LENGTH
    else:
        block_length = _choose_block_length(adapted.acceptance_rate)
        return run_blocks(runner, rng, proposal, df, block_length, state, draw_count, stage)
    buffer_length, step_count = BUFFER_LENGTH // block_length, -(-draw_count // block_length)
    steps = CompiledSteps(run_independence_steps, buffer_length, (block_length, df), block_length)
    carry = state, rng.integers(2**63, size=runner.chain_count, dtype=np.uint64)
    (state, _), info = runner.run_compiled(steps, proposal, carry, step_count, stage)
    fields = (x.reshape(runner.chain_count, -1, *x.shape[3:]) for x in info)
    return state, IndependenceInfo._make(field[:, :draw_count] for field in fields)

"""The MCMC kernels, on densities with known moments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

from jaxel._density.log_density import DensityComponents, LogDensity
from jaxel._mcmc import hamiltonian
from jaxel._mcmc.proposal import (
    HEAVY_TAIL_DF,
    LIGHT_TAIL_DF,
    WIDE_FRACTION,
    WIDE_SCALE,
    build_proposal,
)
from jaxel._mcmc.random import sample_counted_noise, sample_proposal_noise
from tests.support import assert_moments_match

pytestmark = pytest.mark.optimised


def test_a_run_has_the_same_noise_however_it_is_split_into_calls():
    sample_noise = jax.jit(lambda counter, used: sample_counted_noise(counter, 6, used, (), 2, 20))
    whole, counter = sample_noise(np.uint64(2**32 - 3), 2)
    remainder, _ = sample_noise(counter, 4)
    np.testing.assert_array_equal(remainder.standard_t[:4], whole.standard_t[2:])
    assert len(np.unique(whole.standard_t)) == 12


def compute_components(x):
    """A gamma(3), a standard half-normal and a normal with standard deviation 2."""
    log_density = 2 * jnp.log(jnp.abs(x[0])) - x[0] - x[1] ** 2 / 2 - x[2] ** 2 / 8
    return DensityComponents(jnp.where((x[:2] > 0).all(), log_density, -jnp.inf), (), {})


@pytest.mark.parametrize(("is_nuts", "step_size"), [(True, 0.05), (True, 0.6), (False, 0.3)])
@pytest.mark.slow
def test_trajectories_preserve_a_skewed_and_bounded_density(is_nuts, step_size):
    density = LogDensity(Partial(compute_components), np.zeros(3, bool), (), False)
    state, draw_count = hamiltonian.init_hmc_state(np.ones(3), np.uint64(7)), 100_000
    parameters = hamiltonian.HMCParameters(np.eye(3), step_size, np.nan)
    run_steps = jax.jit(hamiltonian.run_hmc_steps, static_argnums=(0, 1))
    draws = run_steps(draw_count, is_nuts, density, state, parameters, draw_count)[1].position
    mean, sd = [3, (2 / np.pi) ** 0.5, 0], [3**0.5, (1 - 2 / np.pi) ** 0.5, 2]
    assert_moments_match(np.asarray(draws).reshape(4, -1, 3), mean, sd)


@pytest.mark.parametrize("df", [HEAVY_TAIL_DF, LIGHT_TAIL_DF])
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_proposal_draws_from_its_own_density(df, is_traced):
    centre, factor, count = np.array([1.0, -2]), np.array([[2.0, 0], [1, 3]]), 100_000
    proposal = build_proposal(np.ones(1), centre[None], factor[None])
    if is_traced:
        noise = jax.jit(lambda: sample_counted_noise(np.uint64(0), count, count, (), 2, df)[0])()
    else:
        noise = sample_proposal_noise(np.random.default_rng(0), (count,), 2, df)
    points = proposal.transform_noise(jax.device_get(noise))
    components = {1: 1 - WIDE_FRACTION, WIDE_SCALE**2: WIDE_FRACTION}

    def compute_cdf(x):
        return sum(mass * stats.f(2, df).cdf(x / scale) for scale, mass in components.items())

    whitened = proposal.whiten(points)
    assert stats.kstest((whitened[0] ** 2).sum(0) / 2, compute_cdf).pvalue > 0.001
    expected = sum(
        mass * stats.multivariate_t(centre, scale * factor @ factor.T, df).pdf(points)
        for scale, mass in components.items()
    )
    np.testing.assert_allclose(np.exp(proposal.compute_log_density(whitened, df)[0]), expected)

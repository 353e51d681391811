"""Many parameters and funnels, with default settings, against a Gibbs sampler and quadrature."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import jaxel
from tests.support import assert_moments_match, compute_diagnostic, stack_draws

pytestmark = pytest.mark.optimised
AREA_COUNT = 50
ROWS_PER_AREA = 12
RNG = np.random.default_rng(0)
Y = 10 + RNG.normal(0, 0.5, (AREA_COUNT, 1)) + RNG.gamma(4, 0.5, (AREA_COUNT, ROWS_PER_AREA)) - 2


def define_small_area_model(y):
    centre = numpyro.sample("centre", dist.Normal(0, 100))
    scale = numpyro.sample("scale", dist.HalfNormal(5))
    with numpyro.plate("area", len(y)):
        means = numpyro.sample("mean", dist.Normal(centre, scale))
    # An equation for each area, which is zero on the other areas' rows.
    jaxel.factor(
        "el", ((y - means[:, None])[:, :, None] * jnp.eye(len(y))[:, None]).reshape(y.size, -1)
    )


def run_gibbs_sampler(y, sweep_count=6000):
    """The likelihood factorises over areas, so each conditional can be drawn on a fine grid."""
    rng = np.random.default_rng(1)
    grids = y.mean(1)[:, None] + np.linspace(-2.5, 2.5, 500)
    log_ratios = np.asarray(jax.vmap(jax.vmap(jaxel.log_ratio))(y[:, None] - grids[..., None]))
    scale_grid = np.linspace(0.002, 2, 1000)

    def sample_index(log_weights):
        cumulative_weights = np.exp(log_weights - log_weights.max(-1, keepdims=True)).cumsum(-1)
        totals = cumulative_weights[..., -1:]
        return (cumulative_weights < rng.random(totals.shape) * totals).sum(-1)

    centre, scale, draws = y.mean(), 1.0, []
    for _ in range(sweep_count):
        indices = sample_index(log_ratios - ((grids - centre) / scale) ** 2 / 2)
        means = grids[np.arange(len(y)), indices]
        precision = len(y) / scale**2 + 1e-4
        centre = rng.normal(means.sum() / scale**2 / precision, precision**-0.5)
        squares = ((means - centre) ** 2).sum()
        log_likelihoods = -len(y) * np.log(scale_grid) - squares / scale_grid**2 / 2
        scale = scale_grid[sample_index(log_likelihoods - scale_grid**2 / 50)]
        draws.append([centre, scale, *means])
    return np.array(draws)[None, 200:]


@pytest.mark.slow
def test_small_areas():
    actual = stack_draws(
        jaxel.sample(define_small_area_model, Y, progress=False).posterior,
        ["centre", "scale", "mean"],
    )
    assert_samples_agree(actual, run_gibbs_sampler(Y))


def assert_samples_agree(actual, expected):
    assert compute_diagnostic(arviz.rhat, actual).max() < 1.01
    assert compute_diagnostic(arviz.ess, actual).min() > 400
    for method, summary in (("mean", np.mean), ("sd", np.std)):
        error = np.hypot(
            *(compute_diagnostic(arviz.mcse, draws, method=method) for draws in (actual, expected))
        )
        difference = summary(actual, axis=(0, 1)) - summary(expected, axis=(0, 1))
        np.testing.assert_array_less(abs(difference), 4 * error)


def define_area_level_model(y, centred):
    centre = numpyro.sample("centre", dist.Normal(0, 100))
    scale = numpyro.sample("scale", dist.HalfNormal(5))
    with numpyro.plate("area", len(y)):
        if centred:
            means = numpyro.sample("mean", dist.Normal(centre, scale))
        else:
            offsets = numpyro.sample("offset", dist.Normal())
            means = numpyro.deterministic("mean", centre + scale * offsets)
    jaxel.factor("el", jnp.stack([y - means, (y - means) ** 2 - 1], axis=1))


@pytest.mark.slow
def test_a_centred_funnel_matches_its_non_centred_form():
    y = np.random.default_rng(0).normal(10, 1.2, AREA_COUNT)
    result = jaxel.sample(define_area_level_model, y, True, progress=False)
    assert result.attrs["non_centred"]
    non_centred = jaxel.sample(
        define_area_level_model, y, False, draws=5000, method="hmc", progress=False
    )
    names = ["centre", "scale", "mean"]
    assert_samples_agree(
        stack_draws(result.posterior, names), stack_draws(non_centred.posterior, names)
    )


def define_mixed_model(survey, register, unit):
    mean = numpyro.sample("mean", dist.Normal(0, 100 * unit))
    sd = numpyro.sample("sd", dist.HalfNormal(10 * unit))
    numpyro.sample("register", dist.Normal(mean, sd), obs=register)
    jaxel.factor("el", survey - mean)


@pytest.mark.parametrize("unit", [1.0, 1e5, 1e-5])
@pytest.mark.slow
def test_an_ordinary_likelihood_beside_a_factor(unit):
    rng = np.random.default_rng(2)
    survey, register = rng.exponential(5, 40), rng.normal(5, 3, 15)
    means, sds = np.meshgrid(np.linspace(1, 10, 400), np.linspace(0.5, 15, 400), indexing="ij")
    log_likelihoods = dist.Normal(means, sds).log_prob(register[:, None, None]).sum(0)
    log_likelihoods += jax.vmap(lambda t: jaxel.log_ratio(survey - t))(means[:, 0])[:, None]
    density = np.exp(log_likelihoods - (means / 100) ** 2 / 2 - (sds / 10) ** 2 / 2)
    expected_mean = [np.average(grid, weights=density) for grid in (means, sds)]
    expected_sd = [
        np.cov(grid.ravel(), aweights=density.ravel(), ddof=0) ** 0.5 for grid in (means, sds)
    ]
    result = jaxel.sample(
        define_mixed_model, survey * unit, register * unit, np.array(unit), progress=False
    )
    draws = stack_draws(result.posterior, ["mean", "sd"]) / unit
    assert_moments_match(draws, expected_mean, expected_sd)
    assert compute_diagnostic(arviz.ess, draws).min() > 400

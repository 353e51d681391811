"""Clusters and blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import signal, stats

import jaxel
from tests.support import assert_moments_match, compute_mean_moments, stack_draws

REPLICATE_COUNT = 2000
COVERAGE_STANDARD_ERROR = np.sqrt(0.95 * 0.05 / REPLICATE_COUNT)
GROUPS = np.repeat(np.arange(200), 5)


def simulate_series(*shape):
    noise = np.random.default_rng(0).normal(size=(*shape, 1050))
    return signal.lfilter([1], [1, -0.5], noise)[..., 50:]


def simulate_clusters(*shape):
    rng = np.random.default_rng(0)
    return rng.normal(size=(*shape, 200))[..., GROUPS] + rng.normal(size=(*shape, 1000))


def compute_coverage(samples, **design_options):
    def compute_statistic(x):
        model = jaxel.Model(compute_mean_moments, x, {"t": 0.0}, **design_options)
        return -2 * model.log_ratio({"t": 0.0})

    return np.mean(jax.lax.map(compute_statistic, jnp.asarray(samples)) < stats.chi2.ppf(0.95, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("simulate_samples", "design_options"),
    [(simulate_series, {"block_length": 25}), (simulate_clusters, {"clusters": GROUPS})],
)
def test_coverage(simulate_samples, design_options):
    samples = simulate_samples(REPLICATE_COUNT)
    assert abs(compute_coverage(samples, **design_options) - 0.95) < 3.5 * COVERAGE_STANDARD_ERROR
    assert compute_coverage(samples) < 0.8


def test_clusters_are_the_units_of_a_fit():
    x = simulate_clusters()
    labels = [f"site {group}" for group in GROUPS]
    fit = jaxel.Model(compute_mean_moments, x, {"t": 0.0}, clusters=labels).fit()
    sums = (x - x.mean()).reshape(-1, 5).sum(1)
    assert fit.cov_params().iloc[0, 0] == pytest.approx((sums**2).sum() / 1000**2, rel=1e-6)
    np.testing.assert_allclose(fit.weights, 1e-3, rtol=1e-6)
    assert "200 clusters" in str(fit.summary())
    assert_bootstrap_agrees(fit)


@pytest.mark.slow
def test_blocks_are_the_units_of_a_fit_and_a_posterior():
    x = simulate_series()
    fit = jaxel.Model(compute_mean_moments, x, {"t": 0.0}, block_length=25).fit()
    blocks = np.lib.stride_tricks.sliding_window_view(x, 25).mean(1)
    variance = 25 * blocks.var() / 1000
    assert fit.params["t"] == pytest.approx(blocks.mean(), abs=1e-7)
    assert fit.cov_params().iloc[0, 0] == pytest.approx(variance, rel=1e-6)
    assert fit.weights @ x == pytest.approx(fit.params["t"], abs=1e-7)
    assert_bootstrap_agrees(fit)

    def model(x):
        jaxel.factor("el", x - numpyro.sample("t", dist.Normal(0, 100)), block_length=25)

    grid = np.linspace(-0.6, 0.6, 600)
    density = np.exp(1000 / (976 * 25) * jax.vmap(lambda t: jaxel.log_ratio(blocks - t))(grid))
    centre = np.average(grid, weights=density)
    sd = np.sqrt(np.average((grid - centre) ** 2, weights=density))
    assert_moments_match(
        stack_draws(jaxel.sample(model, x, progress=False).posterior), [centre], [sd]
    )


def assert_bootstrap_agrees(fit):
    """Resampling rows instead of units would give a p-value near zero here."""
    result = fit.test({"t": fit.conf_int(0.2).iloc[0, 1]}, "bootstrap")
    assert result.pvalue == pytest.approx(0.2, abs=4 * np.sqrt(0.16 / 999))


@pytest.mark.parametrize(
    ("design_options", "message_pattern"),
    [
        ({"clusters": [1, 2, None, 2]}, "missing in row 2"),
        ({"clusters": [1, 2, 3]}, "3 entries"),
        ({"clusters": [1, 1, 1, 1]}, "single label"),
        ({"block_length": 3}, "over half"),
        ({"block_length": 1.5}, "whole number of at least 1"),
        ({"block_length": 2, "clusters": [1, 1, 2, 2]}, "cannot be combined"),
    ],
)
def test_bad_input(design_options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        jaxel.factor("el", np.arange(4.0), **design_options)


def test_large_cluster_identifiers_stay_distinct():
    def model(x, ids):
        jaxel.factor("el", x - numpyro.sample("t", dist.Normal(0, 100)), clusters=ids)

    short, long = (
        jaxel.potential(model, simulate_clusters(), GROUPS + base) for base in (0, 10**18)
    )
    assert short.potential_fn({"t": 0.1}) == long.potential_fn({"t": 0.1})

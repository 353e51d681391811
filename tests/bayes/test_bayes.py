"""The choice of sampler, the evidence, and posterior weights and predictions."""

import arviz
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy.special import logsumexp

import jaxel
from jaxel import Status, kernels
from tests.support import (
    MODELS,
    POSTERIORS,
    assert_moments_match,
    compute_diagnostic,
    define_skewed_model,
    stack_draws,
)

X = np.array(POSTERIORS["skewed"]["x"])


def define_median_model(x):
    jaxel.factor("el", 0.5 - (x < numpyro.sample("t", dist.Normal(0, 10))))


ALL_MODELS = MODELS | {"median": (define_median_model, [X])}


@pytest.mark.parametrize("name", ALL_MODELS)
def test_independence_sampler_and_evidence(name):
    (model, args), expected = ALL_MODELS[name], POSTERIORS[name]
    for seed in range(3):
        method = None if name == "median" else "independence"
        result = jaxel.sample(model, *args, method=method, seed=seed, progress=False)
        assert result.attrs["method"] == "independence"
        assert_moments_match(stack_draws(result.posterior), expected["mean"], expected["sd"])
        value, error = jaxel.log_evidence(model, *args, seed=seed)
        assert abs(value - expected["log_evidence"]) < min(0.02, 3 * error)


@pytest.mark.slow
def test_the_evidence_standard_error_is_calibrated():
    runs = np.array([jaxel.log_evidence(define_skewed_model, X, seed=seed) for seed in range(40)])
    z_scores = (runs[:, 0] - POSTERIORS["skewed"]["log_evidence"]) / runs[:, 1]
    assert abs(z_scores.mean()) < 3.5 / np.sqrt(40)
    assert abs(z_scores.std() - 1) < 3.5 / np.sqrt(80)


@pytest.mark.slow
def test_etel_evidence_against_quadrature():
    prior, grid = dist.Normal(0, 10), np.linspace(0.1, 12.7, 4001)
    model = jaxel.Model(lambda params, x: x - params["t"], X, {"t": 1.0}, criterion="etel")
    log_densities = jax.vmap(lambda t: model.log_ratio({"t": t}))(grid) + prior.log_prob(grid)
    value, error = model.log_evidence(prior)
    assert abs(value - logsumexp(log_densities) - np.log(grid[1] - grid[0])) < 3 * error


def define_bimodal_model(x, centre):
    t = numpyro.sample("t", dist.Normal(centre + 1, 2))
    jaxel.factor("el", x - (t - centre) ** 2)


@pytest.mark.parametrize("centre", [0.0, 100.0])
def test_two_modes_have_their_posterior_masses(centre):
    x = np.random.default_rng(0).normal(4, 1, 200)
    result = jaxel.sample(define_bimodal_model, x, np.array(centre), progress=False)
    in_upper_mode = (stack_draws(result.posterior) > centre).astype(float)
    expected = 1 / (1 + np.exp(-np.sqrt(x.mean()) / 2))  # the prior's odds at the two roots
    assert result.attrs["modes"] == 2
    assert abs(in_upper_mode.mean() - expected) < 4 * compute_diagnostic(arviz.mcse, in_upper_mode)
    for chains in (1, 4):
        with pytest.warns(jaxel.SamplingWarning) as caught:
            jaxel.sample(
                define_bimodal_model,
                x,
                np.array(centre),
                method="nuts",
                chains=chains,
                progress=False,
            )
        assert "separate modes" in str(caught[-1].message)


def compute_instrument_moments(params, data):
    return data["z"] * (data["y"] - params["b"] * data["x"])[:, None]


@pytest.mark.slow
def test_the_evidence_selects_the_valid_instruments():
    rng = np.random.default_rng(0)
    z, error = rng.normal(size=(2000, 3)), rng.normal(size=2000)
    x = z.sum(1) + error + rng.normal(size=2000)
    data = {"z": z, "x": x, "y": x + error + 0.15 * z[:, 2]}
    candidates = {"all": [], "without z1": [1], "without z2": [2]}
    probabilities = []
    for n in (50, 2000):
        model = jaxel.Model(
            compute_instrument_moments, {k: v[:n] for k, v in data.items()}, {"b": 0.0}
        )
        probabilities.append(
            model.compare(dist.Normal(0, 5), candidates).loc["without z2", "probability"]
        )
    assert probabilities[0] < 0.9 < 0.99 < probabilities[1]
    with pytest.warns(jaxel.SamplingWarning, match="over-identification test rejects"):
        result = model.sample(dist.Normal(0, 5), progress=False)
    assert result.attrs["overidentification_pvalue"] == model.fit().overidentification.pvalue
    assert "rejects the model" in str(model.fit().summary())


@pytest.fixture(scope="module")
def posterior():
    return jaxel.sample(define_skewed_model, X, progress=False)


def test_weights_means_and_predictions(posterior):
    t = posterior.posterior["t"]
    weights = jaxel.posterior_weights(define_skewed_model, posterior, X)
    np.testing.assert_allclose(weights[2, 7], jaxel.solve(X - t[2, 7].item()).weights, rtol=1e-9)
    model = jaxel.Model(lambda params, x: x - params["t"], X, {"t": 0.0})
    means = jaxel.posterior_means(model, posterior, values=np.column_stack([X, X > 1]))
    np.testing.assert_allclose(means[..., 0], t, rtol=1e-6)
    np.testing.assert_allclose(means[..., 1], weights[..., X > 1].sum("row"))
    predictions = jaxel.posterior_predictive(define_skewed_model, posterior, X, values=X, size=5)
    assert set(predictions.values.ravel()) == set(X)
    assert abs((predictions - t).mean()) < 4 * predictions.std() / np.sqrt(predictions.size)
    with pytest.raises(ValueError, match="not from this model"):
        jaxel.posterior_weights(define_skewed_model, posterior, X + 100)


@pytest.mark.parametrize("method", ["independence", "nuts"])
def test_arviz_plots_and_netcdf(method, tmp_path):
    result = jaxel.sample(define_skewed_model, X, method=method, progress=False)
    for plot in (arviz.plot_trace, arviz.plot_forest, arviz.plot_rank):
        plot(result)
    assert plt.get_fignums()
    plt.close("all")
    result.to_netcdf(str(tmp_path / "posterior.nc"))
    reloaded = arviz.from_netcdf(str(tmp_path / "posterior.nc"))
    assert reloaded.posterior.equals(result.posterior)
    assert reloaded.sample_stats.equals(result.sample_stats)
    assert reloaded.attrs["method"] == method


@pytest.mark.slow
def test_the_traceable_chain():
    def compute_log_prior(params):
        return dist.Normal(0, 10).log_prob(params["t"])

    def run_chain(key):
        return kernels.chain(
            key,
            lambda params, x: 0.5 - (x < params["t"]),
            X,
            {"t": 0.0},
            compute_log_prior,
            draws=2000,
        )

    result = jax.jit(jax.vmap(run_chain))(jax.random.split(jax.random.key(0), 4))
    assert (result.status == Status.CONVERGED).all()
    assert_moments_match(
        stack_draws(result.params), POSTERIORS["median"]["mean"], POSTERIORS["median"]["sd"]
    )


def simulate_regression_coverage(key, median):
    data_key, chain_key = jax.random.split(key)
    x, noise = jax.random.normal(data_key, (2, 500))
    y = 1 + 2 * x + noise

    def compute_moments(params, _):
        residual = y - params["a"] - params["b"] * x
        score = 0.5 - (residual < 0) if median else residual
        return jnp.stack([score, score * x], axis=1)

    draws = kernels.chain(chain_key, compute_moments, None, {"a": 0.0, "b": 0.0})
    posterior_cdf = jnp.array([(draws.params["a"] < 1).mean(), (draws.params["b"] < 2).mean()])
    return {"covered": (jnp.abs(posterior_cdf - 0.5) < 0.475) & (draws.status == Status.CONVERGED)}


@pytest.mark.slow
@pytest.mark.optimised
def test_credible_intervals_cover():
    replicate_count = 2000
    result = jaxel.sweep(
        simulate_regression_coverage, {"median": [0, 1]}, replicate_count, progress=False
    )
    coverage = result["covered"].mean("replicate").values
    (intercept, slope), (median_intercept, median_slope) = coverage
    for actual in (intercept, slope, median_slope):
        assert 0.93 < actual < 0.97
    # By quadrature of the exact posterior, the median's intercept is covered in 96.5% of 12,000
    # samples.
    expected = 0.965
    standard_error = np.sqrt(expected * (1 - expected) / replicate_count)
    assert median_intercept == pytest.approx(expected, abs=3 * standard_error)


def test_nan_in_a_comparison_is_not_a_number():
    x = np.r_[X[:8], np.nan, np.nan]
    with pytest.raises(ValueError, match="x holds NaN or infinity in rows 8, 9"):
        jaxel.sample(define_median_model, x, progress=False)

    def define_masked_model(x):
        t = numpyro.sample("t", dist.Normal(0, 10))
        jaxel.factor("el", 0.5 - (x < t), counts=~jnp.isnan(x))

    assert 0.4 <= jaxel.potential(define_masked_model, x).init_params["t"] <= 0.5


def test_an_improper_prior_has_no_evidence():
    flat = dist.ImproperUniform(dist.constraints.real, (), ())
    with pytest.raises(ValueError, match="improper prior has no evidence"):
        jaxel.models.mean(X).log_evidence(flat)
    with pytest.raises(ValueError, match="improper prior has no evidence"):
        jaxel.log_evidence(lambda x: jaxel.factor("el", x - numpyro.sample("t", flat)), X)

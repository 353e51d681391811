"""The claims of Grendár's slides. The empty-set examples are tested with the convex hull."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import jaxel
from jaxel import papers

SAMPLE_SIZE = 10**6
LIMITS = {
    "el": 0.8216106971,
    "hellinger": 0.6936770436,
    "et": 0.5475607140,
    "euclidean": 0.4813326720,
}
COUNTS = np.random.default_rng(0).multinomial(SAMPLE_SIZE, papers.PROBABILITIES)


def estimate_theta(counts, criterion):
    model = jaxel.Model(papers.qin_lawless, papers.SUPPORT, {"theta": 0.5}, counts, criterion)
    return model.fit().params["theta"]


def compute_log_posterior(thetas, counts):
    return papers.misspecified_log_ratios(thetas, counts) - thetas**2 / 2


def solve_primal(phi, g, lower_bound):
    """Minimise the mean of φ(n·p) directly."""
    constraints = optimize.LinearConstraint(
        np.vstack([g, np.ones(len(g))]) / len(g), [0, 1], [0, 1]
    )
    result = optimize.minimize(
        lambda u: np.mean(phi(u)),
        np.ones(len(g)),
        method="SLSQP",
        bounds=[(lower_bound, None)] * len(g),
        constraints=constraints,
        options={"ftol": 1e-14, "maxiter": 500},
    )
    assert result.success
    return result


@pytest.mark.slow
def test_brown_chen_always_has_an_estimate_and_its_log_ratio_is_discontinuous():
    def compute_log_ratio(x, theta):
        return jaxel.log_ratio(jnp.stack([x - theta, jnp.sign(x - theta)], axis=1))

    def run_experiment(key):
        x = jnp.sort(jax.random.exponential(key, (8,)))
        return {
            "at_median": compute_log_ratio(x, jnp.median(x)),
            "jump": compute_log_ratio(x, x[3] + 1e-9) - compute_log_ratio(x, x[3] - 1e-9),
        }

    results = jaxel.sweep(run_experiment, replicates=2000, progress=False)
    assert np.isfinite(results["at_median"]).all()
    assert abs(results["jump"]).median() > 0.1


@pytest.mark.parametrize(
    ("criterion", "phi", "curvature"),
    [
        ("el", lambda u: -np.log(u), 1.0),
        pytest.param("hellinger", lambda u: -2 * (np.sqrt(u) - 1), 0.5, marks=pytest.mark.slow),
        pytest.param("euclidean", lambda u: (u**2 - 1) / 2, 1.0, marks=pytest.mark.slow),
    ],
)
def test_the_statistic_is_2n_over_the_curvature_times_the_contrast(criterion, phi, curvature):
    g = np.random.default_rng(1).normal(0.3, 1, 25)
    expected = 2 * len(g) / curvature * solve_primal(phi, g, 1e-6).fun
    assert -2 * jaxel.log_ratio(g, criterion=criterion) == pytest.approx(expected, rel=1e-6)


@pytest.mark.slow
def test_the_conjugate_over_positive_numbers_keeps_weights_non_negative():
    def compute_contrast(u):
        return (u**2 - 1) / 2

    g = np.linspace(-1, 4, 12)
    for criterion, lower_bound in (("euclidean", None), (jaxel.contrast(compute_contrast), 0)):
        weights = jaxel.solve(g, criterion=criterion).weights
        np.testing.assert_allclose(
            12 * weights, solve_primal(compute_contrast, g, lower_bound).x, atol=1e-6
        )
        assert (weights.min() < 0) == (lower_bound is None)


@pytest.mark.slow
@pytest.mark.parametrize(("criterion", "limit"), LIMITS.items())
def test_each_criterion_has_a_different_limit(criterion, limit):
    assert estimate_theta(SAMPLE_SIZE * papers.PROBABILITIES, criterion) == pytest.approx(
        limit, abs=1e-6
    )
    assert abs(estimate_theta(COUNTS, criterion) - limit) < 0.02


def test_the_posterior_concentrates_on_the_l_projection():
    thetas = np.linspace(-3, 3, 12001)
    density = compute_log_posterior(thetas, COUNTS)
    is_near_limit = abs(thetas - LIMITS["el"]) < 0.05
    assert np.exp(special.logsumexp(density[is_near_limit]) - special.logsumexp(density)) > 0.999


@pytest.mark.slow
def test_the_posterior_mode_is_the_el_estimate():
    compute_gradient = jax.jit(
        jax.grad(lambda theta: compute_log_posterior(theta[None], COUNTS)[0])
    )
    mode = optimize.brentq(lambda theta: compute_gradient(np.float64(theta)), 0.7, 0.9, xtol=1e-12)
    assert abs(mode - estimate_theta(COUNTS, "el")) < 5 / SAMPLE_SIZE


@pytest.mark.slow
def test_credible_intervals_under_cover_the_l_projection():
    # The posterior's standard deviation is about 0.003, and the limit lies between two nodes.
    thetas = LIMITS["el"] + np.linspace(-0.05, 0.05, 160)

    def run_experiment(key):
        density = jax.nn.softmax(
            compute_log_posterior(thetas, papers.misspecified_counts(key, SAMPLE_SIZE))
        )
        return {"below": density[:80].sum(), "endpoint_mass": density[0] + density[-1]}

    results = jaxel.sweep(run_experiment, replicates=2000, progress=False)
    assert results["endpoint_mass"].max() < 1e-6
    coverage = jaxel.rate(results, abs(results["below"] - 0.5) < 0.475)
    assert coverage["n_failed"] == 0
    margin = 3 * coverage["standard_error"]
    assert 0.66 - margin < coverage["rate"] < 0.70 + margin

"""Ghosh and Chaudhuri's claims, tested at finite n. docs/papers.md lists the differences.

A pair of bounds applies to the median over 50 replicates at n = 10⁵, unless a test says otherwise.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxel
from jaxel import papers

pytestmark = pytest.mark.optimised
ROW_COUNT = 10**5
TRIANGLE_FREQUENCIES = {
    0: 133501, 1: 235270, 2: 313705, 3: 302505, 4: 260890, 5: 222509, 6: 174615, 7: 126780,
    8: 102970, 9: 67165, 10: 50134, 11: 37485, 12: 20370, 13: 17990, 14: 11445, 15: 6552, 16: 4515,
    17: 3570, 18: 1680, 19: 1785, 20: 154, 21: 735, 22: 455, 23: 140, 25: 105, 26: 105, 30: 21,
    35: 1,
}  # fmt: skip


def run_sweep(experiment, grid, replicates):
    results = jaxel.sweep(experiment, grid, replicates, progress=False)
    assert not results["n_failed"].any()
    return results.squeeze()


@pytest.fixture(scope="module")
def large_sample_results():
    return run_sweep(papers.biased_mean, {"n": [ROW_COUNT], "errors": ["gaussian", "laplace"]}, 50)


def assert_medians(values, gaussian, laplace):
    for errors, (low, high) in {"gaussian": gaussian, "laplace": laplace}.items():
        assert low <= values.sel(errors=errors).median().item() <= high


@pytest.mark.slow
def test_example_2_1_is_one_draw_of_a_wide_distribution():
    results = run_sweep(papers.biased_mean, {"n": [1000]}, 200)
    assert (
        188
        <= (results["observed.largest_weight"] / results["observed.unbiased_weight"]).median()
        <= 208
    )
    assert (
        14
        <= (results["observed.largest_weight"] / results["observed.second_weight"]).median()
        <= 28
    )


@pytest.mark.slow
def test_theorem_3_1_converges_slowly_with_m_and_quickly_with_h(large_sample_results):
    assert_medians(
        large_sample_results["observed.multiplier"] * large_sample_results["M"],
        (1.35, 1.52),
        (1.03, 1.22),
    )
    relative_error = (
        1 - large_sample_results["observed.multiplier"] * large_sample_results["with_H.reach"]
    )
    assert (relative_error > 0).all()
    assert_medians(relative_error, (0, 5e-4), (0, 5e-4))


@pytest.mark.slow
def test_theorem_3_2_holds_with_h_and_not_with_m(large_sample_results):
    def compute_remainder(scale):
        difference = (
            large_sample_results["observed.multiplier"]
            - large_sample_results[f"{scale}.multiplier_second_order"]
        )
        return ROW_COUNT * abs(difference).median("replicate")

    # The theorem requires the remainder to be smaller than its last term, which is 1 here.
    assert (compute_remainder("with_H") < 1).all()
    assert (compute_remainder("with_M") > 100).all()


@pytest.mark.slow
def test_theorem_3_3_the_largest_weight_is_on_the_smallest_row(large_sample_results):
    assert_medians(
        large_sample_results["observed.largest_weight"] * large_sample_results["M"],
        (0.83, 0.89),
        (0.78, 0.88),
    )
    assert (
        large_sample_results["observed.heaviest"] == large_sample_results["with_H.extreme"]
    ).all()


@pytest.mark.slow
def test_equation_14_the_second_weight_is_bounded_by_the_gap(large_sample_results):
    assert (
        large_sample_results["observed.second_weight"]
        <= large_sample_results["with_H.second_weight"]
    ).all()


@pytest.mark.slow
def test_equation_15_the_smallest_weight_tends_to_a_half_not_one(large_sample_results):
    assert_medians(
        ROW_COUNT * large_sample_results["observed.smallest_weight"], (0.365, 0.405), (0.425, 0.485)
    )
    ratio = (
        large_sample_results["observed.smallest_weight"]
        / large_sample_results["with_H.smallest_weight"]
    )
    assert_medians(ratio, (1, 1.0005), (1, 1.0005))


@pytest.mark.slow
def test_assumption_a3_needs_gamma_above_one():
    def compute_gap_probability(n, gamma):
        """P(the two largest of n normals are M^−γ apart), exactly."""
        m = np.sqrt(2 * np.log(n))

        def compute_density(x):
            log_cdf_others = (n - 1) * special.log_ndtr(x - m**-gamma)
            return np.exp(np.log(n) + stats.norm.logpdf(x) + log_cdf_others)

        return integrate.quad(compute_density, m - 4, m + 4, points=[m - 0.5, m, m + 0.5])[0]

    def run_experiment(key, gamma):
        top = jax.lax.top_k(jax.random.normal(key, (1000,)), 2)[0]
        return {"separated": top[0] - top[1] >= np.sqrt(2 * np.log(1000)) ** -gamma}

    rates = jaxel.rate(run_sweep(run_experiment, {"gamma": [0.75, 1.5]}, 2000), "separated")
    exact = [compute_gap_probability(1000, gamma) for gamma in rates["gamma"].values]
    assert (abs(rates["rate"] - exact) < 4 * rates["standard_error"]).all()
    sizes = [1e6, 1e12, 1e48, 1e192]
    assert (np.diff([compute_gap_probability(n, 0.75) for n in sizes]) < 0).all()
    assert (np.diff([compute_gap_probability(n, 1.5) for n in sizes]) > 0).all()


@pytest.mark.slow
def test_theorem_3_4(large_sample_results):
    ratio = large_sample_results["observed.statistic"] * large_sample_results["M"] / (2 * ROW_COUNT)
    assert_medians(ratio, (1.06, 1.17), (0.90, 1.05))


@pytest.mark.slow
def test_corollary_3_5_is_accurate_with_four_terms_and_diverges(large_sample_results):
    ratio = (
        large_sample_results["observed.statistic"] / large_sample_results["with_H.statistic_series"]
    )
    assert_medians(ratio, (1.02, 1.045), (0.995, 1.006))
    h = stats.norm.ppf((np.arange(ROW_COUNT) + 0.5) / ROW_COUNT) + 1
    sums = [abs(jaxel.expansions(h, terms=k).statistic_series) for k in (4, 40, 80)]
    assert sums[2] > 1000 * sums[1] > 1000 * sums[0]


@pytest.mark.slow
def test_predictions_at_finite_n():
    def run_experiment(key, sampler):
        h = sampler(key, (ROW_COUNT,)) + 1
        solution, predicted = jaxel.solve(h), jaxel.expansions(h)
        return {
            "multiplier": predicted.finite_multiplier / solution.multiplier[0],
            "weight": predicted.finite_largest_weight / solution.weights.max(),
            "statistic": predicted.finite_statistic / (-2 * solution.log_ratio),
        }

    ratios = run_sweep(run_experiment, {"sampler": [jax.random.normal, jax.random.laplace]}, 50)
    for name, tolerance in {"multiplier": 1e-7, "weight": 2e-4, "statistic": 1e-7}.items():
        assert (abs(ratios[name] - 1).median("replicate") < tolerance).all()


def test_the_exact_case():
    solution = jaxel.solve(stats.norm.ppf((np.arange(1000) + 0.5) / 1000) + 1)
    actual = solution.multiplier[0], solution.weights.max(), -2 * solution.log_ratio
    np.testing.assert_allclose(actual, [0.434503124405, 0.210129121623, 605.084702561], rtol=1e-7)


@pytest.mark.slow
def test_wilks_size_and_local_power():
    def run_experiment(key, shift):
        return -2 * jaxel.log_ratio(jax.random.normal(key, (1000,)) + shift / np.sqrt(1000))

    results = run_sweep(run_experiment, {"shift": [0.0, 2.0]}, 20_000)
    rates = jaxel.rate(results, results["value"] > stats.chi2.ppf(0.95, 1))
    assert abs(rates["rate"][0] - 0.05) < 0.01
    assert abs(rates["rate"][1] - 0.516) < 4 * rates["standard_error"][1]


@pytest.mark.slow
def test_section_6_several_weights_degenerate_in_two_dimensions():
    def run_experiment(key, shift):
        solution = jaxel.solve(papers.bivariate_normal(key, 1000) + jnp.array(shift))
        return {"degenerate_count": (solution.weights > 10 / 1000).sum(), "status": solution.status}

    shifts = {"true": (0.0, 0.0), "slight": (-0.1, 0.1), "big": (0.5, -0.1)}
    degenerate_counts = run_sweep(run_experiment, {"shift": shifts}, 200)["degenerate_count"]
    assert abs(degenerate_counts.sel(shift="big").mean() - 2.17) < 0.3
    assert not degenerate_counts.sel(shift=["true", "slight"]).any()


def test_biased_mean_returns_scalars_and_omits_finite_predictions():
    result = jax.eval_shape(lambda key: papers.biased_mean(key, 100), jax.random.key(0))
    assert {leaf.shape for leaf in jax.tree.leaves(result)} == {()}
    assert not any(name.startswith("finite") for name in result["with_H"])


def test_bivariate_normal_has_correlation_one_half():
    pairs = papers.bivariate_normal(jax.random.key(0), 10_000)
    np.testing.assert_allclose(np.cov(pairs, rowvar=False), [[1, 0.5], [0.5, 1]], atol=0.05)


@pytest.fixture(scope="module")
def triangle_counts():
    return papers.triangle_counts(7)


def test_section_4_the_counts_are_not_log_concave(triangle_counts):
    values, counts = np.unique(triangle_counts, return_counts=True)
    assert dict(zip(values.tolist(), counts.tolist(), strict=True)) == TRIANGLE_FREQUENCIES
    assert (np.diff(np.log(counts[:24]), 2) > 0).any()


@pytest.mark.parametrize(
    ("criterion", "multiplier", "complete"),
    [("el", -0.0357140538274012, 0.0734405420976), ("et", 0.173181871104358, 7.85521128364e-5)],
)
@pytest.mark.slow
def test_section_4_the_weight_on_the_complete_graph(
    triangle_counts, criterion, multiplier, complete
):
    by_graph = jaxel.solve(triangle_counts - 7, criterion=criterion)
    by_count = jaxel.solve(
        np.array(list(TRIANGLE_FREQUENCIES)) - 7, list(TRIANGLE_FREQUENCIES.values()), criterion
    )
    for solution in (by_graph, by_count):
        actual = solution.multiplier[0], solution.weights[-1]
        np.testing.assert_allclose(actual, [multiplier, complete], rtol=1e-6)

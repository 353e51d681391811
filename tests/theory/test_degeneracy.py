import jax
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxel

XI = stats.norm.ppf((np.arange(1000) + 0.5) / 1000)


@pytest.mark.parametrize(("sign", "row"), [(1, 0), (-1, 999)])
def test_the_exact_case_for_either_sign(sign, row):
    h = XI + sign
    report = jaxel.degeneracy(h)
    weights = 1 / (1000 * (1 + sign * 0.434503124405 * h))
    assert report.degenerate
    assert report.rows.tolist() == [row]
    assert report.mass == pytest.approx(0.210129121623)
    assert report.effective_size == pytest.approx(1 / (weights**2).sum())

    distance, sorted_weights = -XI[0] - 1, np.sort(weights)
    series = sum((-1) ** (j - 1) * sign**j * (h**j).mean() / (j * distance**j) for j in range(1, 5))
    expected = [
        (sign * 0.434503124405, sign / distance),
        (sign * 0.434503124405, sign / distance - sign / 1000),
        (0.210129121623, 1 / distance),
        (sorted_weights[-2], distance / (XI[1] - XI[0]) / 1000),
        (sorted_weights[0], distance / (distance + XI[-1] + 1) / 1000),
        (605.084702561, 2000 / distance),
        (605.084702561, 2000 * series),
    ]
    table = report.predictions
    np.testing.assert_allclose(table[["observed", "asymptotic"]], expected, rtol=1e-6)
    finite = table.dropna()
    np.testing.assert_allclose(finite["finite_n"], finite["observed"], rtol=0.02)
    assert len(finite) == 5
    assert f"times: {row}, with 21.0%" in repr(report)


@pytest.mark.slow
def test_counts_are_equivalent_to_repeated_rows():
    counts = np.append(np.random.default_rng(0).integers(2, 4, 1000), 0)
    h = np.append(XI + 1, np.nan)
    weighted, repeated = jaxel.degeneracy(h, counts), jaxel.degeneracy(np.repeat(h, counts))
    assert (weighted.rows.tolist(), len(repeated.rows)) == ([0], counts[0])
    assert (weighted.mass, weighted.effective_size) == pytest.approx(
        (repeated.mass, repeated.effective_size)
    )
    pd.testing.assert_frame_equal(weighted.predictions, repeated.predictions, rtol=1e-6)
    finite = weighted.predictions.dropna()
    np.testing.assert_allclose(finite["finite_n"], finite["observed"], rtol=0.02)
    solved = jaxel.degeneracy(jaxel.solve(h, counts), counts)
    np.testing.assert_array_equal(solved.relative_weights, weighted.relative_weights)


def test_unbiased_rows_are_not_degenerate_and_have_no_finite_prediction():
    report = jaxel.degeneracy(XI + 0.01)
    assert not report.degenerate
    assert report.effective_size == pytest.approx(1000, rel=1e-3)
    assert report.predictions["finite_n"].isna().all()
    assert "not degenerate" in repr(report)


@pytest.mark.parametrize(
    "criterion",
    [
        pytest.param("et", marks=pytest.mark.slow),
        pytest.param("etel", marks=pytest.mark.slow),
        pytest.param("euclidean", marks=pytest.mark.slow),
        jaxel.Adjusted(),
    ],
)
def test_the_theorems_apply_only_to_el(criterion):
    report = jaxel.degeneracy(XI + 1, criterion=criterion)
    assert report.predictions is None
    assert report.relative_weights.mean() == pytest.approx(1)


def test_an_adjusted_criterion_concentrates_weight_on_its_pseudo_observation():
    assert jaxel.degeneracy(XI + 1, np.ones(1000), jaxel.Adjusted()).rows.tolist() == [1000]


@pytest.mark.parametrize("q", [1, 3])
@pytest.mark.slow
def test_false_positives_are_rare_and_a_bias_is_detected(q):
    def count_detections(bias, replicates):
        samples = np.random.default_rng(q).normal(bias, 1, (replicates, 200, q))
        solutions = map(
            jaxel.Solution._make, zip(*jax.device_get(solve_batch(samples)), strict=True)
        )
        return sum(s.status != 0 or jaxel.degeneracy(s).degenerate for s in solutions)

    solve_batch = jax.vmap(jaxel.solve)
    assert stats.binomtest(int(count_detections(0.0, 2000)), 2000).proportion_ci().high < 0.005
    assert count_detections(1.0, 200) == 200


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: jaxel.degeneracy(XI + 9), "no weights to diagnose. Zero is on or outside"),
        (lambda: jaxel.degeneracy([np.nan, 1, -1]), "no weights to diagnose.*NaN"),
        (lambda: jaxel.degeneracy(XI, threshold=0.01), "above 1"),
        (lambda: jaxel.degeneracy(jaxel.solve(XI), [1, 2]), "one entry for each row"),
        (lambda: jaxel.degeneracy(jax.vmap(jaxel.solve)(XI.reshape(2, -1))), "batch"),
        (lambda: jaxel.expansions(XI.reshape(-1, 2)), "one equation"),
    ],
)
def test_invalid_input_is_rejected(call, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        call()


def test_nothing_is_predicted_outside_the_hull():
    assert np.isnan(jaxel.expansions(XI + 9, scale=3.0)[1:]).all()


def test_plots_show_the_values_given():
    report = jaxel.degeneracy(XI + 1)
    circled = jaxel.plots.weights(report, XI).axes[0].lines[1]
    np.testing.assert_allclose(circled.get_xydata(), [[XI[0], 210.129121623]], rtol=1e-6)

    def run_experiment(key, n, kind):
        return jax.random.uniform(key, maxval=n)

    results = jaxel.sweep(
        run_experiment, {"n": [1.0, 10.0], "kind": ["a", "b"]}, 99, progress=False
    )
    rates = jaxel.rate(results, results["value"] < 0.5)
    for figure, expected in (
        (jaxel.plots.quartiles(results["value"]), results["value"].median("replicate")),
        (jaxel.plots.rates(rates), rates["rate"]),
    ):
        np.testing.assert_array_equal(
            [line.get_ydata() for line in figure.axes[0].lines], expected.T
        )
    plt.close("all")


@pytest.mark.slow
def test_a_fit_identifies_the_extreme_row_of_a_biased_equation():
    def compute_moments(params, data):
        return jax.numpy.stack([data["y"] - params["mean"], data["x"]], axis=1)

    # The first equation only fixes the parameter, so the weights are the exact case's.
    data = {"x": XI + 1, "y": np.cos(np.arange(1000))}
    fit = jaxel.Model(compute_moments, data, {"mean": 0.0}, np.full(1000, 3)).fit()
    report = jaxel.degeneracy(fit)
    assert (report.rows.tolist(), report.size) == ([0], 3000)
    assert report.relative_weights[0] == pytest.approx(210.129121623, rel=1e-4)
    with pytest.raises(ValueError, match="its own counts"):
        jaxel.degeneracy(fit, np.ones(1000))

"""Compiled code is shared and bounded, and is never reused for a different computation."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import optimize, stats

import jaxel
from jaxel._density.aggregation import compute_sliding_sums
from jaxel._optimisation import fusion
from jaxel._runtime import executables
from jaxel._runtime.threads import map_in_threads
from tests.support import ENGEL, compute_line_moments, compute_mean_moments

X = np.random.default_rng(0).exponential(size=100)


def test_an_edited_model_compiles_only_its_terms_and_their_pullback(compilations):
    jaxel.Model(compute_mean_moments, X, {"t": 0.0}).fit().conf_int()
    compilations.clear()
    fit = jaxel.Model(lambda p, x: jnp.sqrt(x) - p["t"], X[:77], {"t": 0.0}).fit()
    fit.conf_int()
    assert fit.params["t"] == pytest.approx(np.sqrt(X[:77]).mean())
    assert len(compilations) == 2


@pytest.mark.parametrize("criterion", ["el", "etel", jaxel.Adjusted()])
def test_nearby_row_counts_share_code_and_padding_changes_nothing(criterion, compilations):
    for row_count in (97, 98, 100):
        x = X[:row_count]
        fit = jaxel.models.mean(x, criterion=criterion).fit()
        statistic, weights = fit.test({"mean": 1.3}).statistic, fit.weights
        assert row_count == 97 or not compilations
        expected = -2 * jaxel.log_ratio(x - 1.3, criterion=criterion)
        assert statistic == pytest.approx(float(expected), rel=1e-9)
        np.testing.assert_allclose(weights, np.full(row_count, 1 / row_count), rtol=1e-6)
        np.testing.assert_allclose(fit.cov_params(), x.var() / row_count, rtol=1e-6)
        compilations.clear()


def test_the_number_of_live_executables_is_bounded(monkeypatch):
    monkeypatch.setattr(executables, "MAX_EXECUTABLES", 2)
    executables.clear_executables()
    gc.collect()
    client = jax.devices()[0].client
    initial_count = len(client.live_executables())
    for size in range(1, 7):
        np.testing.assert_array_equal(executables.call_compiled(jnp.sum, (), np.ones(size)), size)
    gc.collect()
    assert len(client.live_executables()) <= initial_count + 2


def test_compiled_code_does_not_retain_the_data():
    model = jaxel.Model(lambda p, x: x**3 - p["t"], X, {"t": 0.0})
    model.fit()
    reference = weakref.ref(model.data)
    del model
    gc.collect()
    assert reference() is None


def test_a_changed_custom_derivative_is_not_taken_for_the_old_one():
    def compute_standard_error(slope):
        identity = jax.custom_jvp(lambda t: t)
        identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
        fit = jaxel.Model(lambda p, x: x - identity(p["t"]), X, {"t": X.mean()}).fit()
        return fit.cov_params().iloc[0, 0] ** 0.5

    expected = X.std() / 10 / np.array([1, 2])
    np.testing.assert_allclose(list(map(compute_standard_error, (1.0, 2.0))), expected)


def test_a_fused_algorithm_agrees_with_the_host(monkeypatch, compilations):
    fit = jaxel.Model(compute_line_moments, ENGEL, {"a": 0.0, "b": 0.0}).fit()
    expected = fit.test({"b": 0.6}).statistic
    compilations.clear()
    monkeypatch.setattr(fusion, "COMPILE_SECONDS", 0.0)
    assert fit.test({"b": 0.6}).statistic == pytest.approx(expected, rel=1e-10)
    assert len(compilations) == 1


def test_a_large_model_reduces_its_rows_in_compiled_code():
    x = np.random.default_rng(0).exponential(size=30_000)
    fit = jaxel.Model(compute_mean_moments, x, {"t": 0.0}).fit()
    np.testing.assert_allclose(fit.cov_params(), x.var() / len(x))
    multiplier = optimize.brentq(lambda k: ((x - 1) / (1 + k * (x - 1))).sum(), -0.05, 0.05)
    expected = stats.chi2.sf(2 * np.log1p(multiplier * (x - 1)).sum(), 1)
    assert fit.test({"t": 1.0}).pvalue == pytest.approx(expected, rel=1e-6)


def test_threads_get_the_results_of_sequential_calls():
    def sample_shifted(shift):
        model = jaxel.Model(compute_mean_moments, X + shift, {"t": 0.0})
        return model.sample(dist.Normal(0, 10), progress=False).posterior["t"].values

    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(sample_shifted, range(4)))
    np.testing.assert_array_equal(actual, list(map(sample_shifted, range(4))))


def test_a_threaded_map_keeps_order_and_raises_errors():
    assert map_in_threads(abs, range(-50, 0), 3) == list(range(50, 0, -1))
    with pytest.raises(ZeroDivisionError):
        map_in_threads(lambda x: 1 / x, range(-50, 50), 3)


def fit_formula(frame):
    return jaxel.models.glm("foodexp ~ np.log(income)", frame, "gamma", "log").fit()


def assert_same_inference(actual, expected):
    pd.testing.assert_frame_equal(actual.conf_int(), expected.conf_int(), rtol=1e-8)
    np.testing.assert_allclose(actual.weights, expected.weights)
    assert str(actual.summary()) == str(expected.summary())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_fit_can_be_copied(duplicate):
    options = {"constraints": {"t": constraints.positive}, "clusters": np.arange(100) // 2}
    fit = jaxel.Model(lambda p, x: x - p["t"], X, {"t": 1.0}, **options).fit()
    assert_same_inference(duplicate(duplicate(fit)), fit)


@pytest.mark.slow
def test_a_fit_returns_from_a_joblib_worker():
    (fit,) = joblib.Parallel(2)([joblib.delayed(fit_formula)(ENGEL)])
    assert_same_inference(fit, fit_formula(ENGEL))


@pytest.mark.parametrize("length", [1, 7, 20, 100])
def test_sliding_sums_keep_an_outlier_local(length):
    rows = np.r_[1e30, X[1:]][:, None]
    expected = np.lib.stride_tricks.sliding_window_view(rows, length, axis=0).sum(-1)
    actual = jax.jit(compute_sliding_sums, static_argnums=1)(rows, length)
    np.testing.assert_allclose(actual, expected, rtol=1e-13)

"""`jaxel.kernels` runs the steps of `Model.fit` in traced code, and agrees with it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from jaxel import Status, kernels
from tests.support import (
    ENGEL,
    compute_line_moments,
    compute_mean_moments,
    compute_qin_lawless_moments,
)

X = np.random.default_rng(0).exponential(size=40)


def test_the_kernels_agree_and_report_failures():
    def run_experiment(foodexp):
        estimate = kernels.fit(
            compute_line_moments, ENGEL | {"foodexp": foodexp}, {"a": 0.0, "b": 0.0}
        )
        return (
            estimate[:4],
            kernels.interval(estimate, "b", 0.1, "f"),
            kernels.test(estimate, {"b": 0.6}),
        )

    fit = jaxel.Model(compute_line_moments, ENGEL, {"a": 0.0, "b": 0.0}).fit()
    batch = np.stack([ENGEL["foodexp"], np.full(235, np.nan)])
    (params, covariance, _, status), interval, test = jax.lax.map(run_experiment, batch)
    np.testing.assert_allclose([params["a"][0], params["b"][0]], fit.params, rtol=1e-6)
    np.testing.assert_allclose(covariance[0], fit.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(
        [interval.lower[0], interval.upper[0]], fit.conf_int(0.1, "f").loc["b"]
    )
    assert test.pvalue[0].item() == pytest.approx(fit.test({"b": 0.6}).pvalue, rel=1e-6)
    assert status[1] == interval.status[1] == test.status[1] == Status.NOT_FINITE
    assert np.isnan([params["a"][1], interval.lower[1], test.pvalue[1]]).all()


def test_an_overidentified_covariance_uses_the_fitted_weights_in_both():
    x = np.random.default_rng(1).normal(0.5, 1.3, 60)
    fit = jaxel.Model(compute_qin_lawless_moments, x, {"t": 0.0}).fit()
    estimate = jax.jit(lambda x: kernels.fit(compute_qin_lawless_moments, x, {"t": 0.0})[:3])(x)
    t = fit.params["t"]
    jacobian, g = np.array([-1, -4 * t]), np.asarray(compute_qin_lawless_moments({"t": t}, x))
    expected = 1 / (len(x) * jacobian @ np.linalg.solve(g.T * fit.weights @ g, jacobian))
    np.testing.assert_allclose(fit.cov_params(), expected, rtol=1e-7)
    np.testing.assert_allclose(estimate[1], expected, rtol=1e-6)
    np.testing.assert_allclose([estimate[0]["t"], estimate[2]], [t, fit.log_ratio], rtol=1e-6)


@pytest.mark.parametrize(
    ("moments", "expected"),
    [
        (lambda p, x: jnp.stack([x, x**2], 1) - p["t"].sum(), Status.UNIDENTIFIED),
        (lambda p, x: jnp.stack([x - p["t"][0], 0.5 - (x < p["t"][1])], 1), Status.NOT_SMOOTH),
    ],
)
def test_each_cause_has_its_own_status(moments, expected):
    assert jax.jit(lambda x: kernels.fit(moments, x, {"t": np.ones(2)}).status)(X) == expected


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda estimate: kernels.interval(estimate, "t", alpha=1.5), "alpha must"),
        (lambda estimate: kernels.interval(estimate, "t", alpha=np.array(0.0)), "alpha must"),
        (lambda estimate: kernels.test(estimate, {"t": [0.0, 1.0]}), "must have 1 values"),
        (
            lambda _: kernels.chain(
                jax.random.key(0), compute_mean_moments, X, {"t": 0.0}, draws=0
            ),
            "draws must",
        ),
    ],
)
def test_the_kernels_reject_invalid_options(call, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        jax.eval_shape(lambda: call(kernels.fit(compute_mean_moments, X, {"t": 0.0})))

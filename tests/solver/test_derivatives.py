"""Each order of derivative against a finite difference of the previous order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxel
from tests.solver.marks import mark_slow_except

RNG = np.random.default_rng(0)
X = RNG.exponential(size=(25, 2))
COUNTS = np.r_[0.0, RNG.uniform(0.5, 2, 24)]
COEFFICIENTS = RNG.normal(size=25)


def compute_outputs(t, scale):
    """Return the log ratio, multiplier and weights along a curve through both g and the counts."""
    g = jnp.where(
        COUNTS[:, None] > 0, (X * jnp.exp(t * jnp.array([-1, 2])) - 1 + t**2) * scale, jnp.nan
    )
    counts = COUNTS * (1 + t * COEFFICIENTS / 5)
    solution = jaxel.solve(g, counts)
    values = [jaxel.log_ratio(g, counts), solution.log_ratio, solution.weights @ COEFFICIENTS]
    return jnp.append(jnp.stack(values), solution.multiplier * scale)


def compute_finite_difference(f, t, *args, h=2e-3):
    inner, outer = (f(t + step, *args) - f(t - step, *args) for step in (h, 2 * h))
    return (8 * inner - outer) / (12 * h)


MODES = {"f": jax.jacfwd, "r": jax.jacrev}


@pytest.mark.parametrize("modes", mark_slow_except(["rf", "fff", "rrr", "rfr"], ["rf"]))
def test_derivatives_to_third_order(modes):
    lower_order = jax.jit(compute_outputs)
    for mode in modes:
        higher_order = jax.jit(MODES[mode](lower_order))
        for scale in (1.0, 1e120):  # the second needs the Newton fallback
            expected = compute_finite_difference(lower_order, 0.05, scale)
            np.testing.assert_allclose(higher_order(0.05, scale), expected, rtol=1e-5, atol=1e-5)
        lower_order = higher_order


compute_hessian = jax.jit(jax.hessian(lambda mean, x, mixing: jaxel.log_ratio((x - mean) @ mixing)))


@pytest.mark.parametrize(
    "mixing",
    [np.eye(2, 3), [[1, 1, 2], [1, -1, 0]], [[1, 1, 1], [1, 1 + 2.0**-27, 1]]],
    ids=["zero column", "dependent", "nearly collinear"],
)
def test_the_hessian_at_the_mean_is_minus_the_information(mixing):
    # On this grid the mean and g are exact, so the closed form is that of the g that is solved.
    x = np.round(X * 2**10) * len(X) / 2**15
    expected = -len(x) * np.linalg.inv(np.cov(x.T, bias=True))
    np.testing.assert_allclose(
        compute_hessian(x.mean(0), x, np.array(mixing, float)), expected, rtol=1e-6
    )


def test_outside_the_hull_every_derivative_is_zero():
    assert not compute_hessian(np.full(2, -1.0), X, np.eye(2, 3)).any()


def test_the_gradient_has_its_closed_form():
    g = X - 1
    _, multiplier, weights, *_ = jaxel.solve(g)
    expected = -len(g) * np.outer(weights, multiplier)
    np.testing.assert_allclose(jax.grad(jaxel.log_ratio)(g), expected, rtol=1e-7)


@pytest.mark.parametrize("modes", mark_slow_except(["fr", "rr", "rrr"], ["rr"]))
def test_higher_derivatives_inside_a_scan_match_forward_mode_outside_it(modes):
    """Reverse mode partially evaluates a scan's body, which must preserve the custom JVP rules."""

    def evaluate_directly(mean):
        return jaxel.log_ratio(X[:, 0] - mean) + jaxel.solve(X[:, 1] - mean).multiplier[0]

    def evaluate_in_scan(mean):
        return jax.lax.map(evaluate_directly, mean[None])[0]

    expected, actual = evaluate_directly, evaluate_in_scan
    for mode in modes[::-1]:
        expected, actual = jax.jacfwd(expected), MODES[mode](actual)
    np.testing.assert_allclose(jax.jit(actual)(0.9), jax.jit(expected)(0.9), rtol=1e-9)

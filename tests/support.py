"""Reference values, models and assertions that several test files share."""

import json
from pathlib import Path

import arviz
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr

import jaxel

REFERENCE = Path(__file__).with_name("reference")
VALUES = json.loads((REFERENCE / "values.json").read_text())
POSTERIORS = VALUES["posteriors"]
ENGEL = jaxel.datasets.engel()


def compute_mean_moments(params, x):
    return x - params["t"]


def compute_line_moments(params, data):
    residual = data["foodexp"] - params["a"] - params["b"] * data["income"]
    return jnp.stack([residual, residual * data["income"]], axis=1)


def compute_qin_lawless_moments(params, x):
    return jnp.stack([x - params["t"], x**2 - 2 * params["t"] ** 2 - 1], axis=1)


def define_engel_model(income, foodexp, scale=1.0):
    a = numpyro.sample("a", dist.Normal(0, 1000 * scale))
    b = numpyro.sample("b", dist.Normal(0, 1000 * scale))
    residual = foodexp - a - b * income
    jaxel.factor("el", jnp.stack([residual, residual * income], axis=1))


def define_skewed_model(x):
    jaxel.factor("el", x - numpyro.sample("t", dist.Normal(0, 10)))


def define_square_model(x):
    jaxel.factor("el", x - numpyro.sample("t", dist.Normal(0, 1).expand([2])))


def define_qin_lawless_model(x):
    jaxel.factor(
        "el", compute_qin_lawless_moments({"t": numpyro.sample("t", dist.Normal(0, 1))}, x)
    )


MODELS = {
    "square": (define_square_model, [[[1, 1], [1, -1], [-1, 1], [-1, -1]]]),
    "skewed": (define_skewed_model, [POSTERIORS["skewed"]["x"]]),
    "engel": (define_engel_model, [ENGEL["income"], ENGEL["foodexp"]]),
    "qin_lawless": (define_qin_lawless_model, [POSTERIORS["qin_lawless"]["x"]]),
}


def stack_draws(posterior, names=None):
    """Return the draws as one (chain, draw, scalar) array."""
    arrays = [np.asarray(posterior[name]) for name in names or posterior.keys()]
    return np.concatenate([a.reshape(*a.shape[:2], -1) for a in arrays], axis=-1)


def compute_diagnostic(function, draws, **options):
    return function(xr.Dataset({"x": (("chain", "draw", "k"), draws)}), **options)["x"].values


def assert_moments_match(draws, expected_mean, expected_sd, max_r_hat=1.01):
    """Assert that means and sds are within 4 Monte Carlo errors, and R-hat is below `max_r_hat`."""
    for method, actual, expected in (
        ("mean", draws.mean((0, 1)), expected_mean),
        ("sd", draws.std((0, 1)), expected_sd),
    ):
        error = compute_diagnostic(arviz.mcse, draws, method=method)
        np.testing.assert_array_less(abs(actual - expected), 4 * error)
        np.testing.assert_array_less(error, 0.1 * np.asarray(expected_sd))
    if len(draws) > 1:
        assert compute_diagnostic(arviz.rhat, draws).max() < max_r_hat

"""Complete fits, intervals and chains inside an experiment."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import jaxel
from jaxel import kernels

pytestmark = [pytest.mark.optimised, pytest.mark.slow]


def compute_mean_moments(params, x):
    return x - params["mean"]


def run_fit(key, n):
    x = jax.random.normal(key, (n,))
    fit = kernels.fit(compute_mean_moments, x, {"mean": 0.0})
    return {
        "x": x,
        "estimate": fit.params["mean"],
        "test": kernels.test(fit, {"mean": 0.0}),
        "interval": kernels.interval(fit, "mean"),
    }


def run_sweep(path):
    return jaxel.sweep(run_fit, {"n": [5]}, 300, checkpoint=path, progress=False).squeeze()


def test_fits_and_intervals_run_and_another_process_can_resume_them(tmp_path):
    results = run_sweep(tmp_path / "study.nc")
    x = results["x"].values
    assert results["n_failed"] == 0
    assert results["n_infeasible"] == ((x > 0).all(1) | (x < 0).all(1)).sum() > 0
    np.testing.assert_allclose(results["estimate"], x.mean(1), atol=1e-6)
    for end in ("interval.lower", "interval.upper"):
        statistics = -2 * jax.vmap(jaxel.log_ratio)(x - results[end].values[:, None])
        np.testing.assert_allclose(statistics, stats.chi2.ppf(0.95, 1), atol=1e-3)

    script = "import sys, tests.sweep.test_kernels as t; t.run_sweep(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "study.nc"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2])
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "study.nc")["x"].squeeze(), results["x"])


def test_credible_intervals_from_short_chains_cover():
    def run_experiment(key):
        data_key, chain_key = jax.random.split(key)
        x = jax.random.normal(data_key, (200,))
        draws = kernels.chain(chain_key, compute_mean_moments, x, {"mean": 0.0}, draws=500)
        return {"below": (draws.params["mean"] < 0).mean(), "status": draws.status}

    results = jaxel.sweep(run_experiment, replicates=400, progress=False)
    covered = jaxel.rate(results, abs(results["below"] - 0.5) < 0.4)
    assert covered["n_failed"] == 0
    assert abs(covered["rate"] - 0.8) < 4 * covered["standard_error"]

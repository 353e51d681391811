"""A rate depends only on its event, and counts the failed solves that the event depends on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax import lax

import jaxel
from jaxel import Status, kernels

ROWS = np.array([-1.0, 0.5, 2.0])
REPLICATES = 200


def build_rows(u):
    """Not finite where u < 0.2, and infeasible where u > 0.9."""
    return ROWS + jnp.select([u < 0.2, u > 0.9], [jnp.nan, 5.0], u - 0.5)


def is_covered(u):
    return jaxel.log_ratio(build_rows(u)) > -0.3


def run_while_loop(u):
    return lax.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, is_covered(u)), (0, False))[1]


def run_experiment(key):
    u, other = jax.random.uniform(key, (2,))
    solution = jaxel.solve(build_rows(u))
    return {
        "u": u,
        "other": other,
        "direct": is_covered(u),
        "jit": jax.jit(is_covered)(u),
        "scan": lax.map(is_covered, jnp.stack([other, u]))[1],
        "cond": lax.cond(u < 2, is_covered, lambda u: False, u),
        "while": run_while_loop(u),
        "both": jax.vmap(is_covered)(jnp.stack([u, other])),
        "statistic": -2 * solution.log_ratio,
        "weight": solution.weights[0],
        "converged": solution.status == Status.CONVERGED,
        "is_nan": jnp.isnan(solution.log_ratio),
        "filled": jnp.nan_to_num(solution.log_ratio, nan=-9.0, neginf=-9.0) > -0.3,
        "marital_status": jnp.int32(3),
        "log": jnp.log(other - 0.5),
    }


@pytest.fixture(scope="module")
def results():
    return jaxel.sweep(run_experiment, replicates=REPLICATES, progress=False)


def assert_rate(rates, event, has_failed):
    assert rates["n_failed"] == has_failed.sum()
    assert rates["rate"] == pytest.approx(np.asarray(event)[~has_failed].mean())


@pytest.mark.parametrize("name", ["direct", "jit", "scan", "cond", "while"])
def test_a_comparison_does_not_hide_a_failed_solve(results, name):
    rates, u = jaxel.rate(results, name), results["u"].values
    assert_rate(rates, results["statistic"] < 0.6, u < 0.2)
    assert rates["n_infeasible"] == (u > 0.9).sum() > 0


def test_the_zero_weights_of_a_failed_solve_are_excluded(results):
    event = results["weight"] < 0.4
    assert_rate(jaxel.rate(results, event), event, results["u"].values < 0.2)


@pytest.mark.parametrize("name", ["converged", "is_nan", "filled"])
def test_an_output_that_handles_a_failure_is_not_counted_as_failed(results, name):
    assert_rate(jaxel.rate(results, name), results[name], np.zeros(REPLICATES, bool))


def test_each_entry_of_a_vector_has_its_own_failures(results):
    rates = jaxel.rate(results, "both")
    for index, name in enumerate(["u", "other"]):
        event, has_failed = results["both"][:, index], results[name].values < 0.2
        assert_rate(rates.isel(both_dim_0=index), event, has_failed)
        assert_rate(jaxel.rate(results, event), event, has_failed)


def test_only_the_outputs_that_the_event_depends_on_matter(results):
    u, other = results["u"].values, results["other"].values
    event = results["other"] < 0.3
    assert_rate(jaxel.rate(results, event), event, np.zeros(REPLICATES, bool))
    event = (abs(results["statistic"] - 1) < 0.9) & (results["other"] < 0.8)
    assert_rate(jaxel.rate(results, event), event, u < 0.2)
    event = ~results["direct"] | (results["log"] < -1)
    assert_rate(jaxel.rate(results, event), event, (u < 0.2) | (other < 0.5))
    assert results["n_failed"] == ((u < 0.2) | (other < 0.5)).sum()


def test_a_rate_is_unchanged_by_renaming_and_storage(results, tmp_path):
    results.rename(direct="status", log="statistic_2").to_netcdf(tmp_path / "results.nc")
    stored = xr.load_dataset(tmp_path / "results.nc")
    xr.testing.assert_equal(jaxel.rate(stored, "status"), jaxel.rate(results, "direct"))
    actual = jaxel.rate(stored, stored["statistic_2"] < -1)
    xr.testing.assert_equal(actual, jaxel.rate(results, results["log"] < -1))


def test_an_event_of_unknown_origin_keeps_every_replicate(results):
    event = xr.DataArray(results["other"].values < 0.3, dims="replicate")
    rates = jaxel.rate(results, event)
    assert rates["rate"] == event.mean()
    assert rates["n_failed"] == results["n_failed"]


@pytest.mark.slow
def test_an_empty_feasible_set_is_a_rejection():
    def run_fit(key, difference, alpha):
        x = jax.random.normal(key, (30, 2)) + jnp.array([0.0, 1.0]) * difference
        estimate = kernels.fit(lambda params, x: x - params["mean"], x, {"mean": 0.0})
        interval = kernels.interval(estimate, "mean", alpha)
        return {
            "overidentified": -2 * estimate.log_ratio > 3.841,
            "pvalue": kernels.test(estimate, {"mean": 0.0}).pvalue,
            "excluded": (interval.lower > 0) | (interval.upper < 0),
            "estimate": estimate.params["mean"],
        }

    grid = {"difference": [20.0, np.inf], "alpha": [0.05, 1.5]}
    results = jaxel.sweep(run_fit, grid, 20, progress=False)
    empty = results.sel(difference=20.0, alpha=0.05)
    for event in ("overidentified", empty["pvalue"] < 0.05, "excluded"):
        rates = jaxel.rate(empty, event)
        assert (rates["rate"], rates["n_infeasible"], rates["n_failed"]) == (1, 20, 0)
    assert results["n_failed"].values.tolist() == [[0, 20], [20, 20]]

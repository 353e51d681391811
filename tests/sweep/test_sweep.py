import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from jax.extend.backend import get_backend
from scipy import optimize, stats

import jaxel
from jaxel._runtime.tracing import get_jaxpr
from jaxel._sweep import loop, sizing
from jaxel._sweep.experiment import trace_experiment
from jaxel._sweep.grid import Grid


def run_sweep(*args, **options):
    return jaxel.sweep(*args, progress=False, **options)


def draw_uniform(key, **_):
    return {"u": jax.random.uniform(key)}


def run_wilks(key, n, shift):
    x = jax.random.normal(key, (n,)) + shift
    return {"statistic": -2 * jaxel.log_ratio(x), "x": x[:6]}


def test_results_are_labelled_and_match_root_finding():
    results = run_sweep(run_wilks, {"n": [6], "shift": [0.0, 0.8]}, 200)
    assert results["statistic"].dims == ("n", "shift", "replicate")
    assert results["x"].dims == ("n", "shift", "replicate", "x_dim_0")

    def compute_statistic(x):
        if x.min() > 0 or x.max() < 0:
            return np.inf
        bracket = (1 / 6 - 1) / x.max(), (1 / 6 - 1) / x.min()
        root = optimize.brentq(lambda t: (x / (1 + t * x)).sum(), *bracket, xtol=1e-14)
        return 2 * np.log1p(root * x).sum()

    expected = np.apply_along_axis(compute_statistic, -1, results["x"].values)
    np.testing.assert_allclose(results["statistic"], expected, rtol=1e-9, atol=1e-11)
    np.testing.assert_array_equal(results["n_infeasible"], np.isinf(expected).sum(-1))
    assert results["n_infeasible"].min() > 0
    assert not results["n_failed"].any()


def test_a_key_depends_only_on_the_seed_the_point_and_the_index():
    full = run_sweep(draw_uniform, {"a": [1, 2], "b": [0, 0.5], "c": ["x", "y"]}, 3000)["u"]
    subset = run_sweep(draw_uniform, {"c": ["y"], "b": [0], "a": [2]}, 70, batch_size=3)["u"]
    np.testing.assert_array_equal(subset.squeeze(), full.sel(a=2, b=0, c="y")[:70])
    other = run_sweep(draw_uniform, {"a": [2], "b": [0], "c": ["y"]}, 70, seed=1)["u"]
    all_draws = np.append(full, other)
    assert len(np.unique(all_draws)) == all_draws.size
    assert stats.kstest(all_draws, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("batch_size", [1, 7])
def test_the_batch_size_changes_only_rounding(batch_size):
    grid = {"n": [6], "shift": [0.0, 0.8]}
    batched = run_sweep(run_wilks, grid, 200, batch_size=batch_size)
    xr.testing.assert_allclose(batched, run_sweep(run_wilks, grid, 200), rtol=1e-10, atol=1e-12)


def test_only_a_new_trace_compiles(compilations):
    def run_experiment(key, n, scale, note):
        return {"total": scale * jax.random.normal(key, (n,)).sum()}

    run_sweep(run_experiment, {"n": [3], "scale": [1.0], "note": ["a"]}, 10)
    assert len(compilations) == 1
    run_sweep(
        run_experiment, {"n": [3], "scale": np.linspace(2, 3, 40), "note": ["b", "c"]}, 999, seed=5
    )
    assert len(compilations) == 1
    run_sweep(run_experiment, {"n": [3, 4], "scale": [1.0, 2.0], "note": ["a"]}, 10)
    assert len(compilations) == 2


def test_evicted_loops_release_their_executables():
    def count_executables_after(offsets):
        run_sweep(lambda key, offset: offset, {"offset": offsets}, 1, batch_size=1)
        gc.collect()
        return len(get_backend().live_executables())

    limit = loop.MAX_COMPILED_LOOPS
    expected = count_executables_after(range(limit))
    assert count_executables_after(range(limit, limit + 4)) <= expected


def test_a_change_of_random_number_implementation_is_not_served_from_a_cache():
    def run_experiment(key):
        return jax.random.uniform(key, (3,))

    default = run_sweep(run_experiment, replicates=5)["value"]
    with jax.threefry_partitionable(False):
        assert (run_sweep(run_experiment, replicates=5)["value"] != default).all()


def test_changed_data_is_not_served_from_a_cache():
    data = np.zeros(3)

    def run_experiment(key):
        return jax.random.choice(key, data)

    assert (run_sweep(run_experiment, replicates=5)["value"] == 0).all()
    data = np.ones(3)
    assert (run_sweep(run_experiment, replicates=5)["value"] == 1).all()


def test_any_object_can_be_a_grid_value():
    def run_experiment(key, draw, criterion, weights):
        return {"low": draw(key, (50,)).min() * weights[0], "text": len(str(criterion))}

    grid = {
        "draw": [jax.random.normal, jax.random.exponential],
        "criterion": ["el", jaxel.CressieRead(0.5)],
        "weights": {"up": np.ones(2), "down": -np.ones(2)},
    }
    results = run_sweep(run_experiment, grid, 20)
    assert (results["low"].sel(draw="normal", weights="up") < 0).all()
    assert (results["low"].sel(draw="exponential", weights="down") < 0).all()
    assert (results["text"].sel(criterion="CressieRead(power=0.5)") == 22).all()


def test_nested_outputs_are_flattened():
    def run_experiment(key):
        return {"el": jaxel.solve(jax.random.normal(key, (3,))), "pair": (1.0, 2.0)}

    results = run_sweep(run_experiment, replicates=400)
    assert results["el.weights"].shape == (400, 3)
    assert results["pair"].shape == (400, 2)
    assert results["n_infeasible"] == (results["el.log_ratio"] == -np.inf).sum()
    # Three symmetric draws share a sign one time in four.
    assert abs(results["n_infeasible"] / 400 - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 400)


def test_failures_are_kept_and_are_excluded_from_a_rate():
    def run_experiment(key, failure_rate):
        u = jax.random.uniform(key)
        return {"u": u, "statistic": jnp.select([u < failure_rate, u > 0.9], [jnp.nan, jnp.inf], u)}

    results = run_sweep(run_experiment, {"failure_rate": [0.0, 0.2, 1.0]}, 500)
    rates = jaxel.rate(results, results["statistic"] < 0.5)
    for failure_rate in (0.0, 0.2):
        u, actual = (
            results["u"].sel(failure_rate=failure_rate).values,
            rates.sel(failure_rate=failure_rate),
        )
        outcomes, failure_count = u[u >= failure_rate] < 0.5, (u < failure_rate).sum()
        assert (
            actual["n_failed"]
            == failure_count
            == results["n_failed"].sel(failure_rate=failure_rate)
        )
        assert actual["n_infeasible"] == (u > 0.9).sum()
        assert actual["rate"] == pytest.approx(outcomes.mean())
        assert actual["standard_error"] == pytest.approx(stats.sem(outcomes, ddof=0))
        lower_interval, upper_interval = (
            stats.binomtest(outcomes.sum() + extra, 500).proportion_ci(method="wilson")
            for extra in (0, failure_count)
        )
        assert (actual["lower"], actual["upper"]) == pytest.approx(
            (lower_interval.low, upper_interval.high)
        )
    assert np.isnan(rates["rate"].sel(failure_rate=1.0))
    selected = jaxel.rate(results, results["statistic"].sel(failure_rate=0.2) < 0.5)
    xr.testing.assert_equal(selected, rates.sel(failure_rate=0.2))


def test_the_progress_bar_counts_every_replicate(capsys):
    jaxel.sweep(draw_uniform, {"a": [1, 2]}, 150)
    assert "300/300" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("experiment", "options", "message_pattern"),
    [
        (draw_uniform, {"grid": [1, 2]}, "dict of lists"),
        (draw_uniform, {"grid": {"n": 5}}, r"write \[value\]"),
        (draw_uniform, {"grid": {"criterion": "el"}}, r"write \[value\]"),
        (draw_uniform, {"grid": {"n": []}}, "empty"),
        (draw_uniform, {"grid": {"n": [5, 5]}}, "twice"),
        (draw_uniform, {"grid": {"n": [np.nan]}}, "NaN"),
        (draw_uniform, {"grid": {"n": [np.ones(2)]}}, "dict of values by label"),
        (draw_uniform, {"grid": {"u": [1]}}, "'u' cannot be used"),
        (draw_uniform, {"grid": {"a": range(2000), "b": range(2000)}}, "limit is 1,000,000"),
        (draw_uniform, {"grid": {"a": range(10**12)}}, "limit is 1,000,000"),
        (draw_uniform, {"replicates": 0}, "whole number"),
        (draw_uniform, {"replicates": 2.5}, "whole number"),
        (draw_uniform, {"seed": None}, "whole number"),
        (lambda key: jnp.zeros(10**6), {"replicates": 10**8}, "results would take"),
        (lambda key: jnp.sort(jax.random.normal(key, (2**20, 2**20)))[0, 0], {}, "smaller"),
        (run_wilks, {"grid": {"n": [1e3], "shift": [0.0]}}, "write a size as an integer"),
        (run_wilks, {"grid": {"n": [3, 9], "shift": [0.0]}}, "same names and shapes"),
        (lambda key: None, {}, "returns nothing"),
        (lambda key: {"a": "text"}, {}, "numbers or booleans"),
        (lambda key: np.random.default_rng().normal(size=5), {}, "Draw with jax.random"),
    ],
)
def test_invalid_arguments_are_rejected(experiment, options, message_pattern):
    with pytest.raises((TypeError, ValueError), match=message_pattern):
        run_sweep(experiment, **options)


def test_a_rate_needs_booleans_and_the_whole_dataset():
    results = run_sweep(draw_uniform, replicates=5)
    with pytest.raises(TypeError, match="booleans"):
        jaxel.rate(results, "u")
    with pytest.raises(TypeError, match="whole dataset"):
        jaxel.rate(results["u"], results["u"] < 0.5)


def choose_cpu_batch_size(experiment, **point):
    (group,) = Grid({name: [value] for name, value in point.items()}).build_groups(0)
    return sizing.choose_cpu_batch_size(get_jaxpr(trace_experiment(experiment, group).program))


def test_the_cpu_batch_size_is_the_largest_power_of_two_that_fits_in_the_cache():
    sample_sizes = (50, 1000, 2 * sizing.CPU_CACHE_ELEMENTS)
    batch_sizes = [choose_cpu_batch_size(run_wilks, n=n, shift=0.0) for n in sample_sizes]
    assert sizing.MAX_CPU_BATCH_SIZE >= batch_sizes[0] > batch_sizes[1] > batch_sizes[2] == 1
    for n, batch_size in zip(sample_sizes[:2], batch_sizes, strict=False):
        assert batch_size.bit_count() == 1
        assert batch_size * n <= sizing.CPU_CACHE_ELEMENTS
        is_maximal = 2 * batch_size * n > sizing.CPU_CACHE_ELEMENTS
        assert is_maximal or batch_size == sizing.MAX_CPU_BATCH_SIZE


def test_the_cpu_batch_size_is_one_for_an_experiment_with_a_while_loop():
    def run_experiment(key):
        return jax.lax.while_loop(lambda u: u < 1, lambda u: 2 * u, jax.random.uniform(key))

    assert choose_cpu_batch_size(run_experiment) == 1


def test_an_accelerator_batch_fits_its_memory_and_its_replicate_count():
    def choose_batch_size(measure_bytes, replicate_count=10**9):
        return sizing.choose_accelerator_batch_size(measure_bytes, 2**32, replicate_count)

    assert choose_batch_size(lambda size: size * 2**20) == 2**10
    assert choose_batch_size(lambda size: size**2 * 2**14) == 2**8
    assert choose_batch_size(lambda size: size * 2**20, replicate_count=100) == 128
    assert choose_batch_size(lambda size: size * 2**40) == 1

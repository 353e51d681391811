import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from scipy.special import ndtri

import jaxel
from jaxel import Status
from tests.solver.marks import mark_slow_except

pytestmark = pytest.mark.optimised

G = np.random.default_rng(0).normal(size=(30, 2)) + 0.2
jitted_solve = jax.jit(jaxel.solve)


def test_an_exact_case():
    solution = jaxel.solve(ndtri((np.arange(1000) + 0.5) / 1000) + 1)
    assert solution.multiplier.item() == pytest.approx(0.434503124405, rel=1e-9)
    assert solution.weights.max().item() == pytest.approx(0.210129121623, rel=1e-7)
    assert -2 * solution.log_ratio.item() == pytest.approx(605.084702561, rel=1e-11)


@pytest.mark.parametrize("shape", mark_slow_except([(30, 2), (20_000, 9)], [(30, 2)]))
def test_the_solution_satisfies_its_definition(shape):
    n = shape[0]
    for seed in range(10):
        g = np.random.default_rng(seed).exponential(size=shape) - 1
        value, multiplier, weights, status, _ = jax.device_get(jaxel.solve(g))
        assert status == Status.CONVERGED
        np.testing.assert_allclose(weights, 1 / (n * (1 + g @ multiplier)), rtol=1e-7)
        np.testing.assert_allclose(weights @ g, 0, atol=1e-7 / np.sqrt(n))
        assert value == pytest.approx(-np.log1p(g @ multiplier).sum(), abs=1e-10)


def test_counts_repeat_and_drop_rows():
    counts = np.tile([0, 1, 2], 10)
    g = np.where(counts[:, None] == 0, np.nan, G)
    counted, repeated = jaxel.solve(g, counts), jaxel.solve(np.repeat(g, counts, axis=0))
    np.testing.assert_allclose(counted.log_ratio, repeated.log_ratio, rtol=1e-11)
    totals = np.bincount(np.repeat(np.arange(30), counts), repeated.weights)
    np.testing.assert_allclose(counted.weights, totals, rtol=1e-7)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_rows(value):
    solution = jaxel.solve(np.vstack([G[1:], [0, value]]))
    assert solution.status == Status.NOT_FINITE
    assert np.isnan(solution.log_ratio)


@pytest.mark.parametrize(
    "counts", [np.r_[-1.0, np.ones(29)], np.r_[np.nan, np.ones(29)], np.zeros(30)]
)
def test_invalid_counts_raise_or_give_a_status(counts):
    with pytest.raises(ValueError, match="counts"):
        jaxel.solve(G, counts)
    assert jitted_solve(G, counts).status == Status.NOT_FINITE


def test_the_iteration_limit_gives_nan():
    solution = jaxel.solve(np.column_stack([np.r_[-1e-290, np.ones(29)], np.zeros(30)]))
    assert solution.status == Status.NOT_CONVERGED
    assert np.isnan(solution.log_ratio)


INTEGER_ROWS = np.random.default_rng(1).integers(-5, 7, (30, 2))


@pytest.mark.parametrize(
    "container",
    [
        INTEGER_ROWS.tolist(),
        INTEGER_ROWS.astype(np.int8),
        INTEGER_ROWS.astype(object),
        jnp.asarray(INTEGER_ROWS, jnp.float32),
        pd.DataFrame(INTEGER_ROWS).astype({0: "Int64", 1: "category"}),
        pl.DataFrame(INTEGER_ROWS, orient="row"),
    ],
    ids=lambda container: type(container).__name__,
)
def test_each_container_type_gives_the_same_log_ratio(container):
    assert jaxel.log_ratio(container) == jaxel.log_ratio(INTEGER_ROWS.astype(float))


def test_missing_values_are_not_read_as_numbers():
    frame = pd.DataFrame(INTEGER_ROWS).astype("Int64")
    frame.iloc[3, 0] = pd.NA
    for container in (frame, np.ma.masked_equal(INTEGER_ROWS, 0)):
        assert jaxel.solve(container).status == Status.NOT_FINITE


@pytest.mark.parametrize(
    ("arguments", "error", "message_pattern"),
    [
        ([np.zeros((2, 3, 4))], ValueError, "vmap"),
        ([1.0], ValueError, "shape"),
        ([np.zeros((0, 2))], ValueError, "no rows"),
        ([np.zeros((2, 0))], ValueError, "no columns"),
        ([np.zeros((2, 5000))], ValueError, "limit"),
        ([[[1, 2], [3]]], ValueError, "rectangular"),
        ([G * 1j], TypeError, "complex"),
        ([["1", "2"]], TypeError, "text"),
        ([pd.DataFrame({"price": ["1", "2"]})], TypeError, "'price' holds text"),
        ([G, np.ones(29)], ValueError, "one entry for each row"),
        ([G, None, "EL"], ValueError, "Unknown criterion"),
    ],
)
def test_invalid_input_is_rejected(arguments, error, message_pattern):
    with pytest.raises(error, match=message_pattern):
        jaxel.log_ratio(*arguments)


def test_32_bit_floats_are_rejected():
    with jax.enable_x64(False), pytest.raises(RuntimeError, match="64-bit"):
        jaxel.log_ratio(G)


def test_failed_elements_do_not_affect_the_rest_of_a_batch():
    badly_scaled = G * [1e-150, 1e150]
    batch = np.stack([G, G + 100, G * np.nan, badly_scaled])
    evaluate = jax.jit(jax.value_and_grad(jaxel.log_ratio))
    values, gradients = jax.vmap(jax.vmap(evaluate))(batch.reshape(2, 2, 30, 2))
    np.testing.assert_allclose(
        values.ravel(), [evaluate(G)[0], -np.inf, np.nan, evaluate(G)[0]], rtol=1e-11
    )
    np.testing.assert_allclose(gradients[0, 0], evaluate(G)[1], rtol=1e-11)
    np.testing.assert_allclose(
        gradients[1, 1] * np.array([1e-150, 1e150]), evaluate(G)[1], rtol=1e-6
    )
    assert not gradients[0, 1].any()
    assert not gradients[1, 0].any()


def test_a_batch_of_several_chunks_keeps_its_order():
    shifts = np.linspace(-3, 3, 75)
    values = jax.vmap(lambda shift: jaxel.log_ratio(G + shift))(shifts)
    assert 10 < np.isinf(values).sum() < 65
    np.testing.assert_allclose(values, [jaxel.log_ratio(G + s) for s in shifts], rtol=1e-10)


def test_constant_rows_inside_jit_need_no_callback():
    assert "callback" not in str(jax.make_jaxpr(lambda: jaxel.log_ratio(G))())


def test_a_problem_too_large_for_memory_is_rejected():
    with pytest.raises(MemoryError, match=r"10,000,000,000 × 50 can take [\d,.]+ GiB"):
        jaxel.log_ratio(np.broadcast_to(np.float32(1), (10**10, 50)))


@pytest.mark.slow
def test_the_vectorised_gpu_batch_matches_the_cpu_loop(monkeypatch):
    batch = np.stack([G[:29], G[:29] + 100, G[:29] * np.nan, G[:29] * 1e-150])
    expected = jax.vmap(jaxel.solve)(batch)
    jax.clear_caches()
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    actual = jax.vmap(jaxel.solve)(batch)
    jax.clear_caches()
    for a, b in zip(actual[:4], expected[:4], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-7)


def test_a_batch_lowers_for_cuda_in_parallel():
    batch = jax.jit(jax.vmap(jax.value_and_grad(jaxel.log_ratio)))
    text = jax.export.export(batch, platforms=["cuda"])(np.ones((7, 30, 2))).mlir_module()
    assert "callback" not in text
    assert "tensor<7x2x30xf64>" in text
    assert "tensor<2x30xf64>" not in text  # no batch element is solved separately
    assert "stablehlo.case" in text  # the Newton fallback is still conditional


@pytest.mark.slow
def test_shard_map_and_explicit_sharding_over_two_devices():
    script = Path(__file__).with_name("sharding_process.py")
    subprocess.run([sys.executable, script], check=True)


def test_an_explicitly_sharded_batch_traces_to_a_sharded_result():
    mesh = AbstractMesh((2,), ("batch",), (AxisType.Explicit,))
    sharding = NamedSharding(mesh, PartitionSpec("batch"))
    g = jax.ShapeDtypeStruct((4, *G.shape), float, sharding=sharding)
    (output,) = jax.make_jaxpr(jax.vmap(jaxel.log_ratio))(g).out_avals
    assert output.sharding.spec == sharding.spec


@pytest.mark.slow
def test_temporary_memory_at_ten_million_rows():
    g = jax.ShapeDtypeStruct((10**7, 5), float)
    memory = jax.jit(jax.value_and_grad(jaxel.log_ratio)).lower(g).compile().memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes <= 5 * 8 * g.size


@pytest.mark.parametrize("count", [1e-12, 1e-20, 1e-30, 1e-60, 1e-300])
def test_a_tiny_count_bounds_the_multiplier(count):
    # As the count vanishes, 1 − 10·λ tends to 0 in the first column, and the second is symmetric.
    g = np.array([[-1.0, 1], [-1, -1], [2, 1], [2, -1], [-10, 0], [1, 0]]) @ [[3, 1], [-1, 2]]
    solution = jaxel.solve(g, np.array([1, 1, 1, 1, count, count]))
    assert solution.log_ratio == pytest.approx(-2 * np.log(0.9 * 1.2), rel=1e-8)
    weights = np.array([1 / 0.9, 1 / 0.9, 1 / 1.2, 1 / 1.2]) / 4
    expected = [*weights, 1 - weights.sum(), count / 1.1 / 4]
    np.testing.assert_allclose(solution.weights, expected, rtol=1e-6)


@pytest.mark.parametrize("scale", [1e-290, 1e-30, 1e30, 1e290])
def test_the_log_ratio_is_proportional_to_the_counts(scale):
    for g in (G, G + 0.9):
        expected = float(jaxel.log_ratio(g))
        assert jaxel.log_ratio(g, np.full(30, scale)) / scale == pytest.approx(expected, rel=1e-7)


def test_an_extreme_range_of_counts_gives_correct_weights_or_not_converged():
    for seed in range(200):
        rng = np.random.default_rng(seed)
        solution = jaxel.solve(
            G, 10 ** rng.uniform(-1, 1, 30) * 10.0 ** (rng.integers(-2, 3, 30) * (seed % 40))
        )
        assert solution.status in (Status.CONVERGED, Status.NOT_CONVERGED)
        np.testing.assert_allclose(np.asarray(solution.weights) @ G, 0, atol=1e-6)


@pytest.mark.parametrize("value", [1e200, 1e300, np.finfo(float).max])
def test_a_huge_row_does_not_make_a_problem_infeasible(value):
    for scale in (1.0, 1e-30):
        g = np.vstack([scale * G[1:], [value, scale]])
        assert jaxel.solve(g).status != Status.INFEASIBLE
        assert jaxel.hull_position(g) in (jaxel.Hull.INSIDE, jaxel.Hull.UNDETERMINED)
        assert jaxel.solve(np.abs(g)).status == Status.INFEASIBLE

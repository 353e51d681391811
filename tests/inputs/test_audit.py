"""Errors in a model or its data that would otherwise silently give a wrong result."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.distributions import constraints
from numpyro.infer.util import log_density

import jaxel
from jaxel import Status, kernels

RNG = np.random.default_rng(0)
X = RNG.normal(size=60)
INIT = {"t": 0.1}


def build_numpyro_model(compute_moments):
    def model(data):
        jaxel.factor("el", compute_moments({"t": numpyro.sample("t", dist.Normal())}, data))

    return model


HOST_CALLS = {
    "fit": lambda moments, data: jaxel.Model(moments, data, INIT).fit(),
    "Model.sample": lambda moments, data: jaxel.Model(moments, data, INIT).sample(dist.Normal()),
    "sample": lambda moments, data: jaxel.sample(build_numpyro_model(moments), data),
}
ALL_CALLS = HOST_CALLS | {
    "log_ratio": lambda moments, data: jaxel.Model(moments, data, INIT).log_ratio(INIT),
    "kernels.fit": lambda moments, data: kernels.fit(moments, data, INIT),
    "kernels.chain": lambda moments, data: kernels.chain(jax.random.key(0), moments, data, INIT),
}
parametrize_calls = pytest.mark.parametrize("call", ALL_CALLS.values(), ids=ALL_CALLS)


def compute_log_ratio(compute_moments, data):
    return jaxel.Model(compute_moments, data, INIT).log_ratio(INIT)


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_an_index_stays_integer_beside_a_power(container):
    rng = np.random.default_rng(1)
    group, income = rng.integers(0, 3, 60), rng.integers(20_000, 30_000, 60)
    table = jnp.array([1.0, 2.0, 3.0])

    def compute_moments(params, data):
        return data["income"] ** 5 / 1e22 - 5 * params["t"] * table[data["group"]]

    actual = compute_log_ratio(compute_moments, container({"group": group, "income": income}))
    assert actual == pytest.approx(
        float(jaxel.log_ratio((income / 1e4) ** 5 / 100 - (group + 1) / 2))
    )


def test_a_large_index_stays_integer():
    table, index = np.tile(X, 1000), np.arange(60) + 54_000
    actual = compute_log_ratio(lambda params, data: data[0][data[1]] - params["t"], (table, index))
    assert actual == pytest.approx(float(jaxel.log_ratio(X - 0.1)))


def test_an_index_that_overflows_is_promoted_or_rejected():
    rng = np.random.default_rng(1)
    table, index = jnp.asarray(np.resize(X, 10_000)), rng.integers(0, 10_000, 60)

    def compute_moments(params, data):
        return table[data["index"]] + data["index"] ** 5 / 1e20 - params["t"]

    expected = jaxel.log_ratio(table[index] + (index / 1e4) ** 5 - 0.1)
    assert compute_log_ratio(compute_moments, pd.DataFrame({"index": index})) == pytest.approx(
        expected
    )
    with pytest.raises(ValueError, match=r"overflows int64. data\['index'\] must stay integer"):
        compute_log_ratio(compute_moments, {"index": index})


def test_booleans_add_up_and_still_negate():
    flags = {"a": X > 0, "b": X > 1, "c": X > -1}
    actual = compute_log_ratio(lambda p, d: d["a"] + d["b"] + ~d["c"] - 8 * p["t"], flags)
    assert actual == pytest.approx(
        float(jaxel.log_ratio(1.0 * (X > 0) + (X > 1) + (X <= -1) - 0.8))
    )


def test_identifiers_past_the_precision_of_floats_stay_distinct():
    identifiers = 2**60 + (X > 0)
    actual = compute_log_ratio(lambda p, x: (x == 2**60) - 5 * p["t"], identifiers)
    assert actual == pytest.approx(float(jaxel.log_ratio((X <= 0) - 0.5)))


CODES = np.where(np.arange(60) % 7 == 3, np.nan, RNG.integers(0, 4, 60))
NAN_COMPARING_MOMENTS = {
    "less": lambda p, d: 0.5 - (d["x"] < p["t"]),
    "constant threshold": lambda p, d: (d["x"] > 1) - p["t"],
    "equal": lambda p, d: (d["x"] == 2) - p["t"],
    "both missing": lambda p, d: (d["x"] < d["z"]) - p["t"],
    "closure": lambda p, d: 0.5 - jnp.less(CODES, p["t"]),
}


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
@pytest.mark.parametrize("name", NAN_COMPARING_MOMENTS)
def test_nan_in_a_comparison(name, container):
    data = container({"x": CODES, "z": 3 - CODES})
    assert np.isnan(compute_log_ratio(NAN_COMPARING_MOMENTS[name], data))
    for call in HOST_CALLS.values():
        with pytest.raises(ValueError, match="comparison in the equations takes NaN"):
            call(NAN_COMPARING_MOMENTS[name], data)


def test_nan_in_a_comparison_of_traced_data():
    @jax.jit
    def run_kernels(x):
        moments, data = NAN_COMPARING_MOMENTS["equal"], {"x": x}
        estimate = kernels.fit(moments, data, INIT, smooth=False)
        return estimate.status, compute_log_ratio(moments, data)

    status, log_ratio = run_kernels(CODES)
    assert status == Status.NOT_FINITE
    assert np.isnan(log_ratio)
    complete = np.nan_to_num(CODES)
    assert run_kernels(complete) == (
        0,
        pytest.approx(float(jaxel.log_ratio((complete == 2) - 0.1))),
    )


@pytest.mark.parametrize("container", [dict, pd.DataFrame])
def test_nan_that_the_model_handles_is_accepted(container):
    data, is_observed = container({"x": CODES}), ~np.isnan(CODES)
    expected = jaxel.log_ratio((CODES[is_observed] > 2) - 0.1)

    def compute_moments(params, data):
        return (data["x"] > 2) - params["t"]

    def compute_masked_moments(params, data):
        return jnp.where(jnp.isnan(data["x"]), 0, compute_moments(params, data))

    assert compute_log_ratio(compute_masked_moments, data) == pytest.approx(float(expected))
    assert jaxel.Model(compute_moments, data, INIT, is_observed).log_ratio(INIT) == pytest.approx(
        expected
    )


@parametrize_calls
def test_numpy_random_numbers_are_rejected(call):
    with pytest.raises(ValueError, match=r"np\.random"):
        call(lambda params, x: x + np.random.default_rng().normal(size=60) - params["t"], X)


@parametrize_calls
@pytest.mark.parametrize(
    "average",
    [
        lambda g: g.mean(0),
        lambda g: jnp.ones(60) @ g,
        lambda g: g.sum(0, keepdims=True),
        lambda g: jnp.array([g[:, 0].mean(), g[:, 1].mean() - 1]),
    ],
)
def test_averaged_moments_are_rejected(call, average):
    with pytest.raises(ValueError, match="do not average"):
        call(lambda params, x: average((x - params["t"])[:, None] ** jnp.arange(1, 4)), X)


@pytest.mark.parametrize(
    "compute_rows",
    [
        lambda x: x[1:] - x.mean(),
        lambda x: x.reshape(20, 3).mean(1),
        lambda x: jax.ops.segment_sum(x, np.arange(60) // 3, 20),
        lambda x: (np.repeat(np.eye(20), 3, axis=1) @ x)[:, None],
    ],
)
def test_fewer_rows_than_the_data_are_accepted(compute_rows):
    actual = compute_log_ratio(lambda params, x: compute_rows(x) - params["t"], X)
    assert actual == pytest.approx(float(jaxel.log_ratio(compute_rows(X) - 0.1)))


PROPORTIONS = RNG.dirichlet([2, 3, 5], 60)
PROBABILITIES = np.array([0.2, 0.3, 0.5])


@pytest.mark.parametrize("criterion", ["el", "et", "euclidean"])
def test_the_solver_drops_a_column_that_is_redundant_in_float32(criterion):
    g = PROPORTIONS.astype(np.float32) - PROBABILITIES.astype(np.float32)
    expected = float(jaxel.log_ratio(PROPORTIONS - PROBABILITIES, criterion=criterion))
    for container in (np.asarray, pd.DataFrame):
        assert jaxel.log_ratio(container(g), criterion=criterion) == pytest.approx(
            expected, rel=1e-4
        )


def test_the_hull_and_a_factor_drop_a_column_that_is_redundant_in_float32():
    rng = np.random.default_rng(1)
    indicators = np.eye(3, dtype=np.float32)[rng.choice(3, 60)]
    g = indicators - PROBABILITIES.astype(np.float32)
    assert jaxel.hull_position(g) == jaxel.Hull.INSIDE
    actual = log_density(lambda: jaxel.factor("el", g), (), {}, {})[0]
    assert actual == pytest.approx(float(jaxel.log_ratio(indicators - PROBABILITIES)), rel=1e-4)


@parametrize_calls
def test_equations_on_float32_proportions_are_rejected(call):
    def compute_moments(params, data):
        return jnp.column_stack([data[0] - params["t"], data[1] - PROBABILITIES])

    with pytest.raises(ValueError, match=r"Columns \[1, 2, 3\] of g .* float32"):
        call(compute_moments, (X, PROPORTIONS.astype(np.float32)))


def test_the_mean_of_float32_proportions_is_rejected():
    model = jaxel.models.mean(
        PROPORTIONS.astype(np.float32), constraints={"mean": constraints.simplex}
    )
    with pytest.raises(ValueError, match="float32"):
        model.fit()


def test_nearly_collinear_equations_on_float32_data_are_kept():
    year = (2000 + 3 * X).astype(np.float32)

    def compute_moments(params, data):
        return (data[0] - params["t"])[:, None] * data[1][:, None] ** jnp.arange(3)

    rng = np.random.default_rng(1)
    noise = rng.normal(size=60)
    expected = float(jaxel.log_ratio(compute_moments(INIT, (noise, year.astype(float) - 2000))))
    assert compute_log_ratio(compute_moments, (noise, year)) == pytest.approx(expected, rel=1e-6)


def define_handled_model(handler):
    def model(x, value):
        mean = numpyro.sample("t", dist.Normal())
        with handler(value):
            jaxel.factor("el", x - mean)

    return model


HANDLERS = {
    "scale": lambda value: numpyro.handlers.scale(scale=value),
    "mask": lambda value: numpyro.handlers.mask(mask=value),
    "traced mask": lambda value: numpyro.handlers.mask(mask=value > 0),
}


@pytest.mark.parametrize("name", HANDLERS)
def test_a_scale_or_mask_for_each_row_is_rejected(name):
    model, value = define_handled_model(HANDLERS[name]), np.ones(60, bool)
    with pytest.raises(ValueError, match="counts="):
        jaxel.sample(model, X, value)
    with pytest.raises(ValueError, match="counts="):
        log_density(model, (X, value), {}, INIT)


@pytest.mark.parametrize(
    ("name", "value"), [("scale", 0.5), ("mask", True), ("traced mask", 1.0), ("traced mask", 0.0)]
)
def test_a_scalar_array_scales_or_masks_the_factor(name, value):
    model, arguments = define_handled_model(HANDLERS[name]), (X, np.array(value))
    expected = dist.Normal().log_prob(0.1) + value * jaxel.log_ratio(X - 0.1)
    assert log_density(model, arguments, {}, INIT)[0] == pytest.approx(float(expected))
    assert -jaxel.potential(model, *arguments).potential_fn(INIT) == pytest.approx(float(expected))
    if value:
        draws = pd.Series([0.1], pd.MultiIndex.from_tuples([(0, 0)], names=["chain", "draw"]))
        weights = jaxel.posterior_weights(
            model, {"t": draws.to_xarray(), **draws.to_xarray().coords}, *arguments
        )
        np.testing.assert_allclose(weights[0, 0], jaxel.solve(X - 0.1).weights)


def test_an_error_names_clusters_as_its_cause():
    def compute_moments(params, x):
        return x - params["t"]

    rng = np.random.default_rng(1)
    x, init = rng.normal(size=(60, 3)), {"t": np.zeros(3)}
    with pytest.raises(jaxel.UnidentifiedError, match="3 clusters, too few") as caught:
        jaxel.Model(compute_moments, x, init, clusters=np.arange(60) % 3).fit()
    assert "transpos" not in str(caught.value)


def test_an_equation_in_one_cluster_is_named():
    def compute_moments(params, x):
        return jnp.stack([x - params["t"], (x - 1 - params["t"]) * (np.arange(60) < 3)], axis=1)

    model = jaxel.Model(compute_moments, X, INIT, clusters=np.arange(60) // 3)
    with pytest.raises(jaxel.EmptySetError, match=r"columns \[1\] .* in one cluster only"):
        model.fit()


@pytest.mark.parametrize(
    ("join", "error_type", "message_pattern"),
    [
        (jnp.hstack, ValueError, "end to end"),
        (jnp.concatenate, ValueError, "end to end"),
        (tuple, jaxel.UnidentifiedError, "column_stack"),
        (lambda _: None, TypeError, "returned None"),
    ],
)
def test_equations_that_are_not_columns_are_refused(join, error_type, message_pattern):
    with pytest.raises(error_type, match=message_pattern):
        jaxel.Model(lambda p, x: join([x - p["t"], x**2 - p["t"]]), X, {"t": 0.0}).fit()


def test_separate_samples_can_be_concatenated():
    def compute_moments(params, samples):
        return jnp.concatenate([x - params["t"] for x in samples])

    fit = jaxel.Model(compute_moments, (X[:30], X[30:]), {"t": 0.0}).fit()
    assert fit.params["t"] == pytest.approx(X.mean())

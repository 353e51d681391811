"""One data set, in many containers, dtypes and label types, gives one fit or a named error."""

import copy
import decimal
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
from numpyro.distributions import constraints

import jaxel
from jaxel import kernels

ROW_COUNT = 48
CONVERTERS = {
    "list": lambda x: x.tolist(),
    "tuple": lambda x: tuple(x.astype(float).tolist()),
    "int8": lambda x: x.astype(np.int8),
    "uint8": lambda x: x.astype(np.uint8),
    "uint64": lambda x: x.astype(np.uint64),
    "big-endian": lambda x: x.astype(">i4"),
    "float16": lambda x: x.astype(np.float16),
    "float32": lambda x: x.astype(np.float32),
    "object": lambda x: x.astype(object),
    "masked": np.ma.masked_array,
    "strided": lambda x: np.repeat(x, 2)[::2],
    "jax": lambda x: jax.device_put(x.astype(np.int32)),
    "decimal": lambda x: [decimal.Decimal(int(value)) for value in x],
    "Series": pd.Series,
    "nullable": lambda x: pd.Series(x, dtype="UInt8"),
    "polars": lambda x: pl.Series(x, dtype=pl.Int8),
}
# Each must be read as its numbers, or be rejected by name.
AMBIGUOUS_CONVERTERS = {
    "text": lambda x: x.astype(str),
    "complex": lambda x: x.astype(complex),
    "dates": lambda x: x.astype("datetime64[D]"),
}
CONTAINERS = {
    "dict": dict,
    "pandas": lambda columns: convert_to_pandas(columns),
    "polars": lambda columns: pl.DataFrame(
        {str(k): convert_to_polars(x) for k, x in columns.items()}
    ),
}
LABELS = [("y", "x"), (2020, 2021), ("a/b", "$c d$"), (2.5, np.int64(7)), ("é", "scale")]


def convert_to_pandas(columns):
    series = [x if isinstance(x, pd.Series) else np.asarray(x).tolist() for x in columns.values()]
    frame = pd.DataFrame(dict(enumerate(map(pd.Series, series))))
    # Without dtype=object, pandas converts the labels (2.5, 7) to floats.
    return frame.set_axis(pd.Index(list(columns), dtype=object), axis=1)


def convert_to_polars(values):
    array = np.asarray(values)
    return array.tolist() if array.dtype == object else array.astype(array.dtype.newbyteorder("="))


def simulate_columns(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(80, 110, ROW_COUNT)
    return x + rng.integers(0, 17, ROW_COUNT), x


def generate_cases(converters, count, seed):
    """Yield a description, the data, their labels, and the line of y on x**10 by NumPy."""
    rng = np.random.default_rng(seed)
    for index, x_converter in zip(range(count), itertools.cycle(converters), strict=False):
        y, x = simulate_columns(index)
        y_converter, container = rng.choice(list(CONVERTERS)), rng.choice(list(CONTAINERS))
        labels = LABELS[rng.integers(len(LABELS))]
        if container == "polars" or (container == "dict" and labels == LABELS[3]):
            labels = tuple(map(str, labels))
        columns = dict(
            zip(labels, [CONVERTERS[y_converter](y), converters[x_converter](x)], strict=True)
        )
        expected = np.polyfit((x / 100) ** 10, y, 1)[::-1]
        yield (
            (x_converter, y_converter, container),
            CONTAINERS[container](columns),
            labels,
            expected,
        )


def build_moments(labels):
    def compute_moments(params, data):
        regressor = data[labels[1]] ** 10 / 1e20  # overflows every integer dtype
        residual = data[labels[0]] - params["a"] - params["b"] * regressor
        return jnp.stack([residual, residual * regressor], axis=1)

    return compute_moments


def fit_model(data, labels):
    return jaxel.Model(build_moments(labels), data, {"a": 0, "b": 0}).fit().params


def fit_formula(data, labels):
    return jaxel.models.linear(f"`{labels[0]}` ~ I(`{labels[1]}`**10 / 1e20)", data).fit().params


def find_mode(data, labels):
    def model(data):
        params = {name: numpyro.sample(name, dist.Normal(0, 1e6)) for name in "ab"}
        jaxel.factor("el", build_moments(labels)(params, data))

    return np.array(list(jaxel.potential(model, data).init_params.values()))


@pytest.mark.parametrize(
    ("fit", "tolerance"), [(fit_model, 1e-7), (fit_formula, 1e-9), (find_mode, 1e-3)]
)
def test_every_container_gives_the_same_fit(fit, tolerance):
    for description, data, labels, expected in generate_cases(CONVERTERS, 64, seed=0):
        np.testing.assert_allclose(fit(data, labels), expected, tolerance, err_msg=str(description))


@pytest.mark.parametrize("fit", [fit_model, fit_formula, find_mode])
@pytest.mark.parametrize("kind", AMBIGUOUS_CONVERTERS)
def test_an_ambiguous_column_is_named_in_the_error(fit, kind):
    y, x = simulate_columns(0)
    for container in (dict, pd.DataFrame):
        with pytest.raises(TypeError, match="'dose'"):
            fit(container({"y": y, "dose": AMBIGUOUS_CONVERTERS[kind](x)}), ("y", "dose"))


def test_the_kernels_convert_concrete_and_traced_data():
    y, x = simulate_columns(0)
    frame = pl.DataFrame({"y": y}, {"y": pl.Int8})

    @jax.jit
    def fit(x):
        def compute_moments(params, data):
            return build_moments("yx")(params, {"y": data[0]["y"], "x": data[1]})

        return kernels.fit(compute_moments, (frame, x), {"a": 0, "b": 0}).params

    actual = list(fit(x.astype(np.int8)).values())
    np.testing.assert_allclose(actual, np.polyfit((x / 100) ** 10, y, 1)[::-1], 1e-7)


def compute_weighted_mean(params, data):
    return (data["x"] - params["mean"]) * data["flag"]


def build_arguments():
    x, counts = simulate_columns(0)
    return {
        "data": {"x": x.astype(float), "flag": x > 90},
        "init": {"mean": np.array(100.0)},
        "counts": counts.astype(float),
        "sampling_weights": np.ones(ROW_COUNT),
        "clusters": np.arange(ROW_COUNT) // 2,
        "constraints": {"mean": constraints.greater_than(np.array(0.0))},
        "notes": ["A note."],
    }


@pytest.mark.parametrize(
    "make_container",
    [
        dict,
        lambda columns: pd.DataFrame(columns, copy=False),
        pl.DataFrame,
        lambda columns: {name: pd.Series(x, copy=False) for name, x in columns.items()},
        lambda columns: {name: pl.Series(x) for name, x in columns.items()},
        jax.device_put,
    ],
)
def test_a_model_and_its_fit_copy_their_arguments(make_container):
    arguments = build_arguments()
    expected = str(jaxel.Model(compute_weighted_mean, **copy.deepcopy(arguments)).fit().summary())
    columns = arguments["data"]
    models = [
        jaxel.Model(compute_weighted_mean, **arguments | {"data": make_container(columns)})
        for _ in "ab"
    ]
    fit = models[0].fit()
    for array in (*columns.values(), arguments["counts"], arguments["clusters"]):
        array[:] = array[::-1].copy()
        array[:9] = 0
    arguments["sampling_weights"][:20] = 7
    arguments["init"]["mean"][...] = np.nan
    arguments["constraints"]["mean"].lower_bound[...] = 500
    arguments["notes"].clear()
    assert str(fit.summary()) == expected
    assert str(models[1].fit().summary()) == expected


def test_an_object_in_the_data_is_copied():
    data = types.SimpleNamespace(x=np.array([-1.0, 3.0]))
    model = jaxel.Model(lambda params, data: data.x - params["mean"], data, {"mean": 1.0})
    data.x[:] = 5
    assert model.log_ratio({"mean": 0.0}) == pytest.approx(np.log(0.75))


def test_a_fit_copies_the_arrays_that_its_moments_read():
    x = simulate_columns(0)[0].astype(float)
    mean, variance = x.mean(), x.var() / ROW_COUNT
    fit = jaxel.Model(lambda params, _: x - params["mean"], None, {"mean": mean}).fit()
    x *= 2
    assert fit.cov_params().iloc[0, 0] == pytest.approx(variance)
    assert fit.test({"mean": mean}).statistic == pytest.approx(0, abs=1e-12)


def test_a_quantile_model_copies_its_levels():
    y, x = simulate_columns(0)
    tau = np.array([0.25, 0.5])
    model = jaxel.models.quantile("y ~ x", {"y": y, "x": x}, tau)
    expected = model.moments(model.init, model.data)
    tau[:] = 0.9
    np.testing.assert_array_equal(model.moments(model.init, model.data), expected)


def test_repeated_column_labels():
    g = np.random.default_rng(0).normal(size=(30, 2))
    frame = pd.DataFrame(g, columns=["x", "x"])
    assert jaxel.log_ratio(frame) == jaxel.log_ratio(g)
    with pytest.raises(ValueError, match="several columns named 'x'"):
        jaxel.Model(lambda params, data: data.x - params["m"], frame, {"m": 0.0}).fit()
    with pytest.raises(ValueError, match="several columns named '1'"):
        jaxel.models.mean({1: g[:, 0], "1": g[:, 1]})


def test_series_in_different_orders_are_rejected():
    y, x = map(pd.Series, simulate_columns(0))
    with pytest.raises(ValueError, match="counts and data have the same index in different orders"):
        jaxel.Model(lambda params, y: y - params["m"], y, {"m": 0.0}, x.sort_values())
    with pytest.raises(ValueError, match="x and y have the same index"):
        jaxel.sample(lambda y, x: None, y, x.sort_values())


def test_a_frame_view_selects_columns_by_label():
    frame = pd.DataFrame({"x": [1, 2], 7: [3.0, 4.0], "unread": [object(), None]})
    data = jaxel.Model(lambda params, data: data.x, frame, {"m": 0.0}).data
    np.testing.assert_array_equal(data[["x", 7]], [[1, 3], [2, 4]])
    with pytest.raises(KeyError, match="no column '7'"):
        data["7"]


def test_a_masked_cluster_label_is_missing():
    clusters = np.ma.masked_equal([1, 1, 2, 2, 0], 0)
    with pytest.raises(ValueError, match="clusters is missing in row 4"):
        jaxel.Model(lambda params, x: x, np.ones(5), {"m": 0.0}, clusters=clusters)

"""Users' names are preserved in ArviZ, and plotted as literal text."""

import arviz
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from matplotlib.text import Text

import jaxel

X = np.random.default_rng(0).normal(size=40)
VARIABLE_NAMES = {
    "a/b": "a∕b_",
    "a∕b": "a∕b",
    "chain": "chain_",
    "draw": "draw_",
    "sample": "sample_",
    "": "_",
    "..": ".._",
    "v_dim_0": "v_dim_0",
    "$x [y]": "$x [y]",
}


def define_model(x):
    with numpyro.handlers.scope(prefix="scope"):
        mean = numpyro.sample("mean", dist.Normal())
    for index, name in enumerate(VARIABLE_NAMES):
        numpyro.deterministic(name, mean + index)
    numpyro.deterministic("v", mean * jnp.ones(2))
    with numpyro.plate("per/group", 3):
        numpyro.deterministic("w", mean * jnp.ones(3))
    jaxel.factor("el", x - mean)


def test_any_name_round_trips_through_arviz_and_netcdf(tmp_path):
    result = jaxel.sample(define_model, X, progress=False)
    result.to_netcdf(tmp_path / "result.nc")
    posterior = xr.load_datatree(tmp_path / "result.nc").posterior
    mean = posterior["scope∕mean"]
    for index, name in enumerate(VARIABLE_NAMES.values()):
        np.testing.assert_array_equal(posterior[name], mean + index)
    assert posterior["w"].dims == ("chain", "draw", "per∕group")
    assert len(arviz.summary(result)) == 1 + len(VARIABLE_NAMES) + 2 + 3
    np.testing.assert_allclose(
        jaxel.posterior_means(define_model, result, X, values=X), mean, atol=1e-6
    )


def test_a_name_cannot_be_the_label_of_another_parameters_entry():
    with pytest.raises(ValueError, match="has the label of an entry of 'a'"):
        jaxel.Model(lambda params, x: x, X, {"a": [0.0, 1.0], "a[1]": 0.0})


def assert_labels_are_literal(figure, labels):
    figure.canvas.draw()
    texts = [text for text in figure.findobj(Text) if text.get_visible()]
    for label in labels:
        matches = [text for text in texts if label in text.get_text()]
        assert matches, label
        assert not any(text.get_parse_math() for text in matches), label
    plt.close(figure)


def test_a_sweeps_labels_are_literal():
    grid = {"$a^$": ["$5 to $10", "$1_$2"], "$b_$": ["_first", r"\$\alpha$"]}
    results = jaxel.sweep(
        lambda key, **_: {"$^$": jax.random.uniform(key)}, grid, 5, progress=False
    )
    labels = [*grid, *grid["$a^$"], *grid["$b_$"]]
    assert_labels_are_literal(jaxel.plots.quartiles(results["$^$"], "$a^$"), [*labels, "$^$"])
    assert_labels_are_literal(
        jaxel.plots.rates(jaxel.rate(results, results["$^$"] < 0.5), "$a^$"), labels
    )


def test_parameter_names_and_categories_are_literal():
    names, table = ["_first", "$a_$"], (("n", "parameter"), np.array([[2.0, 2], [1, 1]]))
    result = xr.Dataset(
        dict.fromkeys(["mean", "lower", "upper", "width"], table) | {"rate": ("parameter", [1, 1])},
        {"n": [10, 40], "parameter": names},
        {"level": 0.95},
    )
    assert_labels_are_literal(jaxel.plots.concentration(result), names)
    assert_labels_are_literal(jaxel.plots.weights(X, np.resize(names, 40)), names)

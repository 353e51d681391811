import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import jaxel
from jaxel._theory.quadrature import log_integral
from tests.support import ENGEL, define_engel_model

SIZES = [100, 1000, 10_000]


def sample_mean_model(x):
    jaxel.factor("el", x - numpyro.sample("mean", dist.Uniform(-2, 2)))


@jax.jit
def compute_log_ratios(x, means):
    return jax.lax.map(lambda mean: jaxel.log_ratio(x - mean), means)


def compute_log_mass(x, low, high):
    """Integrate the likelihood ratio from `low` to `high` by the midpoint rule."""
    means = low + (high - low) * (np.arange(400) + 0.5) / 400
    return logsumexp(compute_log_ratios(x, means)) + np.log((high - low) / 400)


def compute_exact_width(x):
    """The width of the 95% credible interval, by quadrature."""
    means = x.mean() + np.linspace(-7, 7, 1401) * x.std() / np.sqrt(len(x))
    masses = np.exp(compute_log_ratios(x, means)).cumsum()
    return np.ptp(np.interp([0.025, 0.975], masses / masses[-1], means))


def test_the_outside_mass_matches_the_midpoint_rule():
    x = np.random.default_rng(0).normal(size=100)
    result = jaxel.concentration(
        sample_mean_model, x, sizes=[99, 100], truth={"mean": 0.0}, radius=1.0, progress=False
    )
    tails = np.logaddexp(compute_log_mass(x, -1.5, -1), compute_log_mass(x, 1, 1.5))
    outside = result["log_outside_mass"].values
    assert outside[1] == pytest.approx(tails - compute_log_mass(x, -1, 1), abs=0.005)
    figure = jaxel.plots.concentration(result)
    np.testing.assert_allclose(figure.axes[2].lines[0].get_ydata(), -outside)
    plt.close(figure)


@pytest.mark.parametrize("axis_count", [1, 2])
def test_quadrature_resolves_a_narrow_peak_that_would_underflow(axis_count):
    def compute_log_density(points):
        return stats.norm.logpdf(points, 0.3137, 0.01).sum(1) - 2500

    actual = log_integral(compute_log_density, [np.array([-1.0, 0.0, 1.0])] * axis_count)
    assert actual == pytest.approx(-2500, abs=1e-3)


@pytest.mark.parametrize("family", ["normal", "laplace"])
@pytest.mark.slow
def test_theorem_5_1(family):
    x = getattr(np.random.default_rng(0), family)(size=SIZES[-1])
    result = jaxel.concentration(
        sample_mean_model, x, sizes=SIZES, truth={"mean": 0.0}, radius=1.0, progress=False
    )
    mean_result = result.sel(parameter="mean")
    # A width has a Monte Carlo error of about 1.5%, and scales with its sample's deviation.
    standard_deviations = np.array([x[:n].std() for n in SIZES])
    exact_widths = [compute_exact_width(x[:n]) for n in SIZES]
    np.testing.assert_allclose(
        exact_widths, 2 * 1.96 * standard_deviations / np.sqrt(SIZES), rtol=0.06
    )
    np.testing.assert_allclose(mean_result["width"], exact_widths, rtol=0.06)
    deviation_slope = np.polyfit(np.log(SIZES), np.log(standard_deviations), 1)[0]
    assert mean_result["rate"] - deviation_slope == pytest.approx(-0.5, abs=0.02)
    assert (abs(mean_result["mean"]) < mean_result["width"]).all()

    outside = result["log_outside_mass"].values
    assert (np.diff(outside) < 0).all()
    if family == "normal":
        assert 1.0 < -outside[-1] * np.sqrt(2 * np.log(SIZES[-1])) / SIZES[-1] < 1.18
    smallest_sample = x[: SIZES[0]]
    tails = np.logaddexp(
        compute_log_mass(smallest_sample, -1.5, -1), compute_log_mass(smallest_sample, 1, 1.5)
    )
    assert outside[0] == pytest.approx(tails - compute_log_mass(smallest_sample, -1, 1), abs=0.005)

    figure = jaxel.plots.concentration(result)
    np.testing.assert_allclose(figure.axes[2].lines[0].get_ydata(), -outside)
    plt.close(figure)


@pytest.mark.slow
def test_two_parameters_agree_with_the_draws():
    def sample_frame_model(frame):
        define_engel_model(frame["income"], frame["foodexp"])

    truth, frame = {"b": 0.5, "a": 130.0}, pd.DataFrame(ENGEL)
    options = {"progress": False, "draws": 5000}
    result = jaxel.concentration(
        sample_frame_model, frame, sizes=[100, 235], truth=truth, radius=50, **options
    )
    draws = jaxel.sample(sample_frame_model, frame, **options).posterior
    outside_fraction = (np.hypot(draws["a"] - 130, draws["b"] - 0.5) > 50).mean().item()
    # At least half of the draws are effective.
    error = np.sqrt(outside_fraction * (1 - outside_fraction) / 10_000)
    assert np.exp(result["log_outside_mass"][-1]) == pytest.approx(outside_fraction, abs=4 * error)
    assert list(result["parameter"]) == ["b", "a"]


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"sizes": [10, 500]}, "from 1 to 100, not 500"),
        ({"sizes": [10]}, "two or more"),
        ({"sizes": [10, 20], "radius": 1.0}, "needs a truth"),
        ({"sizes": [10, 20], "truth": {"mu": 0.0}}, "names 'mu'"),
    ],
)
def test_invalid_input_is_rejected(options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        jaxel.concentration(sample_mean_model, np.linspace(-1, 1, 100), **options)


@pytest.mark.parametrize("sd", [1e-2, 1e-3, 1e-5])
def test_a_narrow_peak_across_cells_is_integrated_whole(sd):
    for centre in [[0.3137, 0.3137], *np.random.default_rng(0).uniform(-0.9, 0.9, (5, 2))]:
        actual = log_integral(
            lambda x, centre=centre: -(((x - centre) / sd) ** 2).sum(1) / 2,
            [np.array([-1.0, 0, 1])] * 2,
        )
        assert actual == pytest.approx(np.log(2 * np.pi * sd**2), abs=1e-3)

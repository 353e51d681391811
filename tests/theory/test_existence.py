"""Grendár's four examples of an empty model, against their exact rules and probabilities."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import constraints

import jaxel
from jaxel import Hull
from jaxel.papers import qin_lawless

SAMPLE_COUNT = 20_000
compute_hull_positions = jax.jit(jax.vmap(jaxel.hull_position))
compute_batch_moments = jax.vmap(qin_lawless)


def assert_frequency(events, probability):
    error = np.sqrt(probability * (1 - probability) / len(events))
    assert abs(np.mean(events) - probability) < 3 * error


def assert_fit_detects_empty_models(build_model, samples, margin):
    """The model is empty where the margin is negative. Test typical and borderline samples."""
    for indices in (np.flatnonzero(margin < 0), np.flatnonzero(margin > 0)):
        closest = indices[np.abs(margin[indices]).argsort()]
        for k in [*indices[:4], *closest[:4]]:
            if margin[k] < 0:
                with pytest.raises(jaxel.EmptySetError):
                    build_model(samples[k]).fit()
            else:
                assert np.min(build_model(samples[k]).fit().weights) > 0


@pytest.mark.slow
def test_a_mean_that_fixes_the_variance():
    x = np.random.default_rng(0).normal(size=(SAMPLE_COUNT, 15))
    a, b = x.min(1), x.max(1)
    margin = (a + b) ** 2 / 8 - a * b - 1
    # This θ maximises the height of the chord between the extremes above the model's parabola.
    position = compute_hull_positions(compute_batch_moments({"theta": (a + b) / 4}, x))
    np.testing.assert_array_equal(position, np.where(margin < 0, Hull.OUTSIDE, Hull.INSIDE))
    assert_frequency(position == Hull.OUTSIDE, 0.0174882)
    grid_params = {"theta": np.linspace(-2, 2, SAMPLE_COUNT)}
    assert (
        compute_hull_positions(
            compute_batch_moments(grid_params, np.resize(x[margin < 0], x.shape))
        )
        == Hull.OUTSIDE
    ).all()
    assert_fit_detects_empty_models(
        lambda x: jaxel.Model(qin_lawless, x, {"theta": 0.0}), x, margin
    )


@pytest.mark.slow
def test_a_common_mean():
    pairs = np.random.default_rng(1).normal([-0.3, 0], np.sqrt(0.1), (SAMPLE_COUNT, 10, 2))
    differences = pairs[..., 0] - pairs[..., 1]
    margin = np.minimum(differences.max(1), -differences.min(1))
    position = compute_hull_positions(differences)
    np.testing.assert_array_equal(position, np.where(margin < 0, Hull.OUTSIDE, Hull.INSIDE))
    assert_frequency(position == Hull.OUTSIDE, 0.0554440)
    assert_fit_detects_empty_models(
        lambda x: jaxel.Model(lambda p, x: x - p["t"], x, {"t": 0.0}), pairs, margin
    )


def test_a_known_mean():
    values, probabilities = np.arange(1.0, 5), np.array([0.025, 0.025, 0.15, 0.8])
    supports = np.array(list(itertools.product([0.0, 1.0], repeat=4))[1:])
    position_probabilities = dict.fromkeys(Hull, 0.0)
    for support in supports:
        # Inclusion and exclusion give the probability that 40 draws take exactly these values.
        subsets = supports[(supports <= support).all(1)]
        exact = (-1) ** (support - subsets).sum(1) @ (subsets @ probabilities) ** 40
        position_probabilities[jaxel.hull_position(values - 2, support)] += exact
    assert position_probabilities[Hull.OUTSIDE] == pytest.approx(0.1285122, abs=1e-7)
    assert position_probabilities[Hull.BOUNDARY] == pytest.approx(0.2347203, abs=1e-7)


@pytest.mark.slow
def test_a_fit_with_a_known_mean():
    values = np.arange(1.0, 5)

    def fit_counts(counts):
        def compute_moments(params, x):  # the second moment is the free parameter
            return jnp.stack([x - 2, x**2 - params["square"]], axis=1)

        return jaxel.Model(compute_moments, values, {"square": 5.0}, np.array(counts, float)).fit()

    for empty in ([0, 0, 7, 33], [0, 2, 5, 33]):
        with pytest.raises(jaxel.EmptySetError):
            fit_counts(empty)
    assert np.asarray(fit_counts([1, 1, 5, 33]).weights) @ values == pytest.approx(2)


@pytest.mark.slow
def test_a_restricted_parameter():
    x = np.random.default_rng(2).normal(-1, 1, (SAMPLE_COUNT, 10))
    position = compute_hull_positions(x)
    np.testing.assert_array_equal(position, np.where(x.max(1) < 0, Hull.OUTSIDE, Hull.INSIDE))
    assert_frequency(position == Hull.OUTSIDE, 0.177721)

    def build_model(x):
        bound = {"t": constraints.nonnegative}
        return jaxel.Model(lambda p, x: x - p["t"], x, {"t": 1.0}, constraints=bound)

    assert_fit_detects_empty_models(build_model, x, x.max(1))

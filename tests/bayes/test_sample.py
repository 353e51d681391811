import arviz
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from numpyro.distributions import constraints

import jaxel
from jaxel._inputs.numpyro_model import TracedModel
from jaxel._mcmc import hamiltonian
from jaxel._mcmc.independence import run_adaptive_chain
from jaxel._optimisation.gmm import run_gmm
from tests.support import (
    ENGEL,
    MODELS,
    POSTERIORS,
    assert_moments_match,
    compute_line_moments,
    define_engel_model,
    define_skewed_model,
    stack_draws,
)

X = np.array(POSTERIORS["skewed"]["x"])


def run_sampler(*args, **options):
    return jaxel.sample(*args, progress=False, **options)


def assert_matches_reference(result, name, scale=1.0):
    expected = POSTERIORS[name]
    assert_moments_match(stack_draws(result.posterior) / scale, expected["mean"], expected["sd"])


def compute_quadrature_moments(log_prior, x, grid):
    """Return the mean and standard deviation of the posterior of a mean."""
    density = jax.nn.softmax(jax.vmap(lambda t: jaxel.log_ratio(x - t))(grid) + log_prior(grid))
    mean = np.average(grid, weights=density)
    return [mean], [np.sqrt(np.average((grid - mean) ** 2, weights=density))]


@pytest.mark.parametrize("name", MODELS)
def test_reference_posteriors(name):
    model, args = MODELS[name]
    for method in (None, "nuts"):
        for seed in range(3):
            assert_matches_reference(run_sampler(model, *args, seed=seed, method=method), name)


def test_hmc():
    assert_matches_reference(run_sampler(define_skewed_model, X, method="hmc"), "skewed")


@pytest.mark.parametrize("scale", [1e4, 1e-4])
@pytest.mark.slow
def test_engel_in_other_units(scale):
    for method in (None, "nuts"):
        result = run_sampler(
            define_engel_model,
            ENGEL["income"],
            ENGEL["foodexp"] * scale,
            np.array(scale),
            method=method,
        )
        assert_matches_reference(result, "engel", scale)


def test_the_result_is_an_arviz_datatree(capsys):
    result = jaxel.sample(define_skewed_model, X, method="nuts", draws=1200, chains=3)
    assert "100%" in capsys.readouterr().err
    assert isinstance(result, xr.DataTree)
    assert result.posterior["t"].shape == (3, 1200)
    assert list(arviz.summary(result).index) == ["t"]
    assert not hasattr(result, "log_likelihood")


def test_hull_exits_are_not_divergences():
    # 4000 draws include many hull exits at any adapted step size.
    model, args = MODELS["square"]
    stats = run_sampler(model, *args, method="nuts", draws=4000).sample_stats
    assert stats["hull_exit"].sum() > 100
    assert not stats["solver_failure"].any()
    assert stats["diverging"].mean() <= 0.002


def test_a_seed_fixes_the_draws():
    first, repeated, other = (
        run_sampler(define_skewed_model, X, seed=seed).posterior["t"] for seed in (5, 5, 6)
    )
    assert first.equals(repeated)
    assert not first.equals(other)


def test_new_data_need_no_compile(compilations):
    first = run_sampler(define_skewed_model, X).posterior["t"].mean().item()
    jax.jit(lambda x: x + 1)(1.0)
    assert compilations  # the counter works
    compilations.clear()
    for container in (list(X - 5), pd.Series(X - 5), pl.Series(X - 5), (X - 5).astype(np.float32)):
        assert run_sampler(define_skewed_model, container, seed=1).posterior[
            "t"
        ].mean().item() == pytest.approx(first - 5, abs=0.3)
    assert not compilations


OFFSET = 0.0


def test_globals_and_closures_are_read_on_each_call(monkeypatch):
    shifts = np.zeros(10)
    jit_constant = np.zeros(10)

    def model(x):
        define_skewed_model(jax.jit(lambda x: x + jit_constant)(x) + shifts + OFFSET)

    def find_mode():
        return float(jaxel.potential(model, X).init_params["t"])

    initial_mode = find_mode()
    shifts += 1
    assert find_mode() == pytest.approx(initial_mode + 1, abs=0.01)
    jit_constant = jit_constant + 1
    assert find_mode() == pytest.approx(initial_mode + 2, abs=0.01)
    before = run_sampler(model, X).posterior["t"].mean().item()
    monkeypatch.setitem(globals(), "OFFSET", -4.0)
    assert run_sampler(model, X).posterior["t"].mean().item() == pytest.approx(before - 4, abs=0.3)


def test_data_frames():
    def model(frame):
        define_engel_model(frame["income"], frame.foodexp.to_numpy())

    for library in (pd, pl):
        assert_matches_reference(
            run_sampler(model, library.DataFrame(ENGEL | {"note": ["a"] * 235})), "engel"
        )
    with pytest.raises(TypeError, match="'income' holds text"):
        run_sampler(model, pd.DataFrame(ENGEL).astype(str))
    with pytest.raises(KeyError, match="no column 'income'"):
        run_sampler(model, pd.DataFrame({"wage": [1.0]}))


def test_integers_do_not_overflow():
    def model(x):
        jaxel.factor("el", x**2 / jnp.mean(x * 1.0) ** 2 - numpyro.sample("t", dist.Normal(0, 9)))

    integers = np.rint(X * 10)
    for container in (integers, integers.astype(np.int8), (integers * 1e9).astype(np.int64)):
        actual = jaxel.potential(model, container).init_params["t"]
        assert actual == pytest.approx(np.mean(X**2) / X.mean() ** 2, rel=0.01)


def test_a_bound_that_excludes_the_estimate():
    prior = dist.HalfNormal(10)

    def model(x):
        jaxel.factor("el", x - numpyro.sample("t", prior))

    expected = compute_quadrature_moments(prior.log_prob, X - 4, np.linspace(1e-3, 8.7, 4000))
    for method in (None, "nuts"):
        assert_moments_match(
            stack_draws(run_sampler(model, X - 4, method=method).posterior), *expected
        )


def test_plates_simplexes_and_deterministic_sites():
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(3), 400)
    y = rng.normal(np.array([1.0, 2.0, 4.0])[group])

    def model(group, y):
        with numpyro.plate("group", 3):
            mean = numpyro.sample("mean", dist.LogNormal(0, 10))
            numpyro.deterministic("double", 2 * mean)
        numpyro.sample("proportions", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        jaxel.factor("el", jax.nn.one_hot(group, 3) * (y - mean[group])[:, None])

    posterior = run_sampler(model, group.tolist(), y=y).posterior
    assert posterior["double"].dims == ("chain", "draw", "group")
    assert posterior["double"].equals(2 * posterior["mean"])
    by_group = y.reshape(3, -1)
    mean, sd = by_group.mean(1), by_group.std(1) / 20
    assert_moments_match(
        stack_draws(posterior, ["mean"]), mean - sd**2 / mean, sd
    )  # the prior is 1/mean
    proportions = np.array([0.2, 0.3, 0.5])
    assert_moments_match(
        stack_draws(posterior, ["proportions"]),
        proportions,
        np.sqrt(proportions * (1 - proportions) / 11),
    )


def test_a_prior_far_from_the_data():
    # The posterior concentrates at the hull's boundary, 100 prior sds from the prior mean.
    x = X + 1000
    expected = compute_quadrature_moments(
        dist.Normal(0, 10).log_prob, x, 1000 + np.linspace(0.1, 12.7, 4000)
    )
    for method in (None, "nuts"):
        assert_moments_match(
            stack_draws(run_sampler(define_skewed_model, x, method=method).posterior), *expected
        )


def test_nan_in_the_data_is_named():
    x = X.copy()
    x[[2, 7]] = np.nan
    with pytest.raises(ValueError, match="x holds NaN or infinity in rows 2, 7"):
        run_sampler(define_skewed_model, x)


def test_no_feasible_start_is_explained():
    def model(x):
        jaxel.factor("el", x - numpyro.sample("t", dist.Uniform(-5, 0)))

    with pytest.raises(jaxel.EmptySetError, match="column 0 has one sign"):
        run_sampler(model, X)


@pytest.mark.parametrize("method", [None, "nuts"])
def test_a_posterior_on_one_point_is_an_error(method):
    with pytest.raises(jaxel.ConvergenceError, match="move"):
        run_sampler(define_skewed_model, np.zeros(10), method=method)


def test_solver_failures_are_reported():
    def model(x):
        t = numpyro.sample("t", dist.Normal(0, 10))
        jaxel.factor("el", x - t + 0 * jnp.sqrt(3.0 - t))

    with pytest.warns(jaxel.SamplingWarning, match="solver failed"):
        result = run_sampler(model, X)
    assert result.sample_stats["solver_failure"].any()
    assert "solver failed" in result.attrs["warnings"]


def test_poor_mixing_is_reported():
    with pytest.warns(jaxel.SamplingWarning) as caught:
        run_sampler(define_skewed_model, X, draws=12, warmup=0, method="nuts")
    messages = " ".join(str(warning.message) for warning in caught)
    assert "R-hat" in messages
    assert "effective sample size" in messages


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"draws": 0}, "draws must"),
        ({"draws": 10**10}, "fewer draws"),
        ({"chains": 1.5}, "chains must"),
        ({"method": "gibbs"}, "method must"),
        ({"init": {"mu": 1.0}}, "the parameters are"),
        ({"init": {"t": [1.0, 2.0]}}, "shape"),
        ({"init": {"t": np.nan}}, "support"),
    ],
)
def test_bad_options(options, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        run_sampler(define_skewed_model, X, **options)


def test_discrete_parameters_are_rejected():
    with pytest.raises(ValueError, match="discrete"):
        run_sampler(lambda: numpyro.sample("k", dist.Poisson(1.0)))


def test_model():
    model = jaxel.Model(compute_line_moments, pd.DataFrame(ENGEL), init={"a": 0, "b": 0})
    params = {"a": 150.0, "b": 0.5}
    assert model.log_ratio(params) == pytest.approx(
        float(jaxel.log_ratio(compute_line_moments(params, ENGEL)))
    )
    assert_matches_reference(model.sample(dist.Normal(0, 1000), progress=False), "engel")
    with pytest.raises(ValueError, match="the parameters are"):
        model.sample({"a": dist.Normal(0, 1)})


def test_a_models_constraints_and_counts():
    x, counts = np.unique(X - 2, return_counts=True)
    model = jaxel.Model(
        lambda p, x: x - p["t"], x, {"t": 0.0}, counts, constraints={"t": constraints.positive}
    )
    prior = dist.Normal(0, 1)
    expected = compute_quadrature_moments(prior.log_prob, X - 2, np.linspace(1e-3, 8.7, 4000))
    assert_moments_match(stack_draws(model.sample(prior, progress=False).posterior), *expected)
    assert model.log_ratio({"t": -0.1}) == -np.inf


def test_the_samplers_lower_for_cuda():
    density = TracedModel(define_skewed_model, (X,), {}).density

    def run_chains(key):
        start = run_gmm(density, jnp.zeros((1, 1)))
        position, factor = start.position[0], start.covariance_factor[0]
        state = hamiltonian.init_hmc_state(position, jax.random.bits(key, dtype=jnp.uint64))
        parameters = hamiltonian.HMCParameters(factor, 0.5, 0.8)
        nuts = hamiltonian.run_hmc_steps(10, True, density, state, parameters, 10)[1]
        return nuts.position, run_adaptive_chain(density, position, factor, key, 10).position

    exported = jax.export.export(jax.jit(run_chains), platforms=["cuda"])(np.zeros(2, np.uint32))
    assert "callback" not in exported.mlir_module()


def test_a_long_run_is_fused_and_has_the_same_posterior(monkeypatch):
    monkeypatch.setattr("jaxel._bayes.independence_adaptation.MIN_FUSED_WORK", 0)
    model, args = MODELS["engel"]
    first, second = (run_sampler(model, *args, draws=1001, method="independence") for _ in range(2))
    assert first.posterior["a"].shape == (4, 1001)
    assert first.posterior.equals(second.posterior)
    assert_matches_reference(first, "engel")

"""The jobs of `api_calls`: each call as a user makes it, and the same job for a peer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from numpyro.infer import MCMC, NUTS

import jaxel
from benchmarks import sampler, sweep
from benchmarks.common import run_r


class Job(NamedTuple):
    call: Callable
    peer: Callable | None  # gives its seconds for one unit of work, and its answer
    answer: Callable | None = None  # from the call's result, to compare with the peer's
    units: Any = 1  # of work in one call, or a function of its result


def bind_r_job(job, matrix):
    return partial(run_r, "api_calls.R", job, matrix, timeout=60)


def generate_rows(n, q, kind="skewed"):
    rng = np.random.default_rng([n, q, 6])
    skewed = rng.exponential(size=(n, q)) - 1
    return {
        "skewed": lambda: skewed,
        "t(2.5)": lambda: rng.standard_t(2.5, (n, q)),
        "far": lambda: skewed - 1.5 / q**0.5,
        "near the hull": lambda: skewed - 0.999 * skewed[skewed.sum(1).argmax()],
        "infeasible": lambda: skewed + 1.01,
    }[kind]()


def get_first_value(result):
    return np.ravel(jax.tree.leaves(result)[0])[0]


def build_single_call_job(function, n, q):
    g = generate_rows(n, q)
    return Job(lambda: function(g), bind_r_job("el", g), get_first_value)


def build_loop_job(n, q, kind="skewed", function=jaxel.log_ratio, peer="el", vmap=False):
    g = generate_rows(n, q, kind)
    calls = int(np.clip(2e6 / g.size, 1, 500))
    means = jnp.arange(calls)[:, None] * jnp.full(q, 1e-5 / calls)

    @jax.jit
    def run(means, g):
        evaluate = lambda mean: function(g - mean)  # noqa: E731
        return jax.vmap(evaluate)(means) if vmap else jax.lax.map(evaluate, means)

    checked = (
        get_first_value if kind != "infeasible" and peer in ("el", "adjusted", "hessian") else None
    )
    return Job(partial(run, means, jnp.asarray(g)), peer and bind_r_job(peer, g), checked, calls)


def differentiate_in_mean(derivative):
    return lambda g: derivative(lambda mean: jaxel.log_ratio(g - mean))(jnp.zeros(g.shape[1]))


def compute_hessian_trace(g):
    return jnp.trace(differentiate_in_mean(jax.hessian)(g))


def build_criterion_job(criterion, peer):
    return build_loop_job(700, 4, function=partial(jaxel.log_ratio, criterion=criterion), peer=peer)


def build_counts_job():
    counts = np.random.default_rng(0).poisson(1, 700)
    job = build_loop_job(700, 4, function=lambda g: jaxel.log_ratio(g, counts))
    return job._replace(peer=bind_r_job("el", generate_rows(700, 4).repeat(counts, axis=0)))


def generate_regression(n):
    rng = np.random.default_rng(n)
    u, v = rng.exponential(size=(2, n))
    return pd.DataFrame({"y": 1 + u + v + rng.standard_t(5, n), "u": u, "v": v})


def build_sampler_job(method, n=400):
    frame = generate_regression(n)
    x, y = np.column_stack([np.ones(n), frame.u, frame.v]), frame.y.to_numpy()

    def run_jaxel():
        result = jaxel.sample(sampler.regression, x, y, draws=2000, method=method, progress=False)
        return result.posterior["b"].values

    def run_numpyro():
        potential = jaxel.potential(sampler.regression, x, y)
        kernel = NUTS(potential_fn=potential.potential_fn)
        mcmc = MCMC(kernel, num_warmup=500, num_samples=8000, progress_bar=False)
        mcmc.run(jax.random.key(0), init_params=potential.init_params)
        return np.asarray(mcmc.get_samples(group_by_chain=True)["b"])

    def peer():
        rate, draws = sampler.run_peer(x, y, repeats=3)
        return 1000 / rate, draws[:, 1].mean()

    call = run_numpyro if method == "stock" else run_jaxel
    return Job(call, peer, None, lambda draws: sampler.compute_min_ess(draws) / 1000)


def build_formula_job(name, n):
    frame, text, options = generate_regression(n), "y ~ u + v", {}
    if name == "glm":
        frame, options = frame.assign(y=(frame.y > 3) * 1.0), {"family": "binomial"}
    if name == "iv":
        noise = np.random.default_rng(1).normal(size=n)
        frame.insert(1, "w", frame.u + frame.v + noise)
        text = "y ~ [w ~ u + v]"
    build = getattr(jaxel.models, name)
    peer = None if name == "quantile" else bind_r_job(name, frame)
    return Job(lambda: build(text, frame, **options).fit().params.iloc[1], peer, get_first_value)


def build_mean_job(n):
    x = generate_rows(n, 1)
    return Job(
        lambda: jaxel.models.mean(x).fit().conf_int().iloc[0, 1],
        bind_r_job("mean", x),
        get_first_value,
    )


def build_inference_job(job, n=400):
    frame, resampling = generate_regression(n), {"calibration": "bootstrap", "resamples": 199}
    on_mean = job == "bootstrap_mean"
    model = jaxel.models.mean(frame.y) if on_mean else jaxel.models.linear("y ~ u + v", frame)
    fit = model.fit()
    call = {
        "conf_int": lambda: fit.conf_int().iloc[1, 1],
        "test": lambda: fit.test({"u": 1.0}).statistic,
        "bootstrap": lambda: fit.test({"u": 1.0}, **resampling),
        "bootstrap_mean": lambda: fit.test({"mean": 3.0}, **resampling),
    }[job]
    return Job(call, bind_r_job(job, frame), None if "bootstrap" in job else get_first_value)


def build_sweep_job(n=200, replicates=2**18):
    def peer():
        rate, coverage, *_ = run_r("sweep.R", "coverage", np.random.default_rng(0).normal(size=n))
        return 1 / rate, coverage

    return Job(lambda: sweep.run_study(n, replicates), peer, None, replicates)


JOBS = {
    "log_ratio from Python, 15 × 1": partial(build_single_call_job, jaxel.log_ratio, 15, 1),
    "log_ratio from Python, 400 × 7": partial(build_single_call_job, jaxel.log_ratio, 400, 7),
    "log_ratio from Python, 30,000 × 3": partial(build_single_call_job, jaxel.log_ratio, 30_000, 3),
    "log_ratio from Python, 10⁶ × 2": partial(build_single_call_job, jaxel.log_ratio, 10**6, 2),
    "log_ratio from Python, 10⁷ × 2": partial(build_single_call_job, jaxel.log_ratio, 10**7, 2),
    "solve from Python, 60 × 2": partial(build_single_call_job, jaxel.solve, 60, 2),
    "solve from Python, 3000 × 100": partial(build_single_call_job, jaxel.solve, 3000, 100),
    "the user's jit from Python, 400 × 7": partial(
        build_single_call_job, jax.jit(jaxel.log_ratio), 400, 7
    ),
    "loop, 15 × 1": partial(build_loop_job, 15, 1),
    "loop, solve, 700 × 4": partial(build_loop_job, 700, 4, function=jaxel.solve),
    "loop, t(2.5), 2000 × 8": partial(build_loop_job, 2000, 8, "t(2.5)"),
    "loop, far, 700 × 4": partial(build_loop_job, 700, 4, "far"),
    "loop, far, 50,000 × 6": partial(build_loop_job, 50_000, 6, "far"),
    "loop, near the hull, 700 × 4": partial(build_loop_job, 700, 4, "near the hull"),
    "loop, infeasible, 700 × 4": partial(build_loop_job, 700, 4, "infeasible"),
    "vmap, 40 × 2": partial(build_loop_job, 40, 2, vmap=True),
    "vmap, solve, 3000 × 3": partial(build_loop_job, 3000, 3, function=jaxel.solve, vmap=True),
    "gradient, 700 × 4": partial(
        build_loop_job, 700, 4, function=differentiate_in_mean(jax.value_and_grad)
    ),
    "Hessian, 700 × 4": partial(
        build_loop_job, 700, 4, function=compute_hessian_trace, peer="hessian"
    ),
    "counts, 700 × 4": build_counts_job,
    **{
        f"{name}, 700 × 4": partial(build_criterion_job, name, name)
        for name in ("et", "etel", "hellinger", "euclidean")
    },
    "Adjusted(), 700 × 4": partial(build_criterion_job, jaxel.Adjusted(), "adjusted"),
    "CressieRead(0.5), 700 × 4": partial(build_criterion_job, jaxel.CressieRead(0.5), None),
    **{
        f"{method}, 1000 effective draws": partial(build_sampler_job, method)
        for method in ("independence", "nuts", "hmc", "stock")
    },
    "mean, fit and interval, 400 rows": partial(build_mean_job, 400),
    "mean, fit and interval, 10⁵ rows": partial(build_mean_job, 10**5),
    "linear, fit, 400 rows": partial(build_formula_job, "linear", 400),
    "linear, fit, 30,000 rows": partial(build_formula_job, "linear", 30_000),
    **{
        f"{name}, fit, 400 rows": partial(build_formula_job, name, 400)
        for name in ("glm", "iv", "quantile")
    },
    "conf_int, linear": partial(build_inference_job, "conf_int"),
    "test, linear": partial(build_inference_job, "test"),
    "bootstrap test, linear": partial(build_inference_job, "bootstrap"),
    "bootstrap test, mean": partial(build_inference_job, "bootstrap_mean"),
    "sweep, a replicate of 200 rows": build_sweep_job,
}

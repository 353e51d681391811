"""One process of the `compilation` section. It uses only calls that release 0.1 has too."""

import functools
import json
import sys
import time

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import psutil

import jaxel

ROW_COUNT, NEARBY_ROW_COUNT, DISTANT_ROW_COUNT = 300, 293, 411
WARM_SECONDS, MIN_WARM_CALLS = 0.5, 3
LONG_DRAWS, LONG_ROW_COUNT = 50_000, 100_000
# By version: the first model, its edit, and the model of a later process.
REGRESSORS = [["u", "v"], ["u", "v", "t"], ["t", "v"]]
SCORES = [jnp.positive, jnp.arcsinh, lambda residual: residual + jnp.tanh(residual)]


@functools.cache
def generate_data(row_count):
    rng = np.random.default_rng(row_count)
    u, v, t = rng.exponential(size=(3, row_count))
    y, w = 1 + u + v + rng.standard_t(5, row_count), u + v + t + rng.normal(size=row_count)
    return pd.DataFrame({"y": y, "high": 1.0 * (y > 3), "w": w, "u": u, "v": v, "t": t})


def compute_moments(version, params, data):
    x = jnp.stack([jnp.ones_like(data["u"]), data["u"], data["v"]], 1)
    return x * SCORES[version](data["y"] - x @ params["b"])[:, None]


def define_numpyro_model(version, data):
    params = {"b": numpyro.sample("b", dist.Normal(0, 100).expand([3]))}
    jaxel.factor("el", compute_moments(version, params, data))


def build_model(name, version, frame):
    terms = " + ".join(REGRESSORS[version])
    if name == "own moments":
        return jaxel.Model(functools.partial(compute_moments, version), frame, {"b": np.zeros(3)})
    if name == "mean":
        return jaxel.models.mean(frame[["y", ["y", "u"], ["y", "u", "v"]][version]].to_numpy())
    if name == "glm":
        return jaxel.models.glm(f"high ~ {terms}", frame, "binomial")
    if name == "iv":
        formula = ["y ~ [w ~ u + v]", "y ~ t + [w ~ u + v]", "y ~ [w ~ u * v]"][version]
        return jaxel.models.iv(formula, frame)
    return getattr(jaxel.models, name)(f"y ~ {terms}", frame)


def time_job(action, name, version, row_count, **options):
    frame, start_time = generate_data(row_count), time.perf_counter()
    if name == "NumPyro":
        model = functools.partial(define_numpyro_model, version)
        jaxel.sample(model, frame, progress=False, **options)
    elif action == "sample":
        build_model(name, version, frame).sample(dist.Normal(0, 100), progress=False, **options)
    else:
        build_model(name, version, frame).fit().conf_int()
    return time.perf_counter() - start_time


def time_warm_job(*job, **options):
    seconds = []
    while sum(seconds) < WARM_SECONDS or len(seconds) < MIN_WARM_CALLS:
        seconds.append(time_job(*job, **options))
    return min(seconds)


def measure_first_process(action, name):
    return {
        "first use": time_job(action, name, 0, ROW_COUNT),
        "warm": time_warm_job(action, name, 0, ROW_COUNT),
        "edited": time_job(action, name, 1, ROW_COUNT),
        "nearby rows": time_job(action, name, 0, NEARBY_ROW_COUNT),
        "distant rows": time_job(action, name, 0, DISTANT_ROW_COUNT),
    }


def measure_later_process(action, name):
    return {"later process": time_job(action, name, 2, ROW_COUNT)}


def measure_long_runs():
    draws = {"draws": LONG_DRAWS}
    return {
        "fit, 10⁵ rows": time_warm_job("fit", "own moments", 0, LONG_ROW_COUNT),
        "sample, 10⁴ rows": time_warm_job("sample", "NumPyro", 0, LONG_ROW_COUNT // 10),
        "sample, 4 × 50,000 draws": time_warm_job("sample", "NumPyro", 0, ROW_COUNT, **draws),
        "sample, 10⁴ rows, 4 × 15,000 draws": time_warm_job(
            "sample", "NumPyro", 0, LONG_ROW_COUNT // 10, draws=15_000
        ),
        "NUTS, 4 × 5000 draws": time_warm_job(
            "sample", "NumPyro", 0, ROW_COUNT, draws=LONG_DRAWS // 10, method="nuts"
        ),
    }


def measure_groups(group_count=500):
    """The total time, and the resident memory after each fifth of the groups."""
    sizes, megabytes = np.random.default_rng(0).permutation(np.arange(30, 2030))[:group_count], []
    frame, start_time = generate_data(2030), time.perf_counter()
    for batch in np.array_split(sizes, 5):
        for size in batch:
            jaxel.models.linear("y ~ u + v", frame[:size]).fit().summary()
        megabytes.append(psutil.Process().memory_info().rss // 2**20)
    return {"s": time.perf_counter() - start_time, "MiB after each 100": str(megabytes)}


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))

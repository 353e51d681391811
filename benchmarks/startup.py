"""From process start to an Engel posterior, against NumPyro's stock MCMC on the same model."""

import sys

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import jaxel


def engel(income, foodexp):
    a = numpyro.sample("a", dist.Normal(0, 1000))
    b = numpyro.sample("b", dist.Normal(0, 1000))
    residual = foodexp - a - b * income
    jaxel.factor("el", jnp.stack([residual, residual * income], axis=1))


def sample_slope(sampler):
    data = jaxel.datasets.engel()
    if sampler != "stock":
        method = None if sampler == "default" else sampler
        return jaxel.sample(engel, **data, method=method, progress=False).posterior["b"].values
    options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
    mcmc = MCMC(NUTS(engel), num_warmup=1000, num_samples=1000, **options)
    mcmc.run(jax.random.key(0), **data)
    return mcmc.get_samples()["b"]


def main():
    from benchmarks.common import print_table, run_python  # not in the processes that are timed

    seconds = {}
    for sampler in ("stock", "nuts", "default"):
        runs = [run_python("-m", "benchmarks.startup", sampler) for _ in range(2)]
        assert abs(float(runs[0][1]) - 0.482) < 0.01
        seconds[sampler] = min(runs)[0]
    rows = [
        {"sampler": k, "s": s, "share of stock": s / seconds["stock"]} for k, s in seconds.items()
    ]
    print_table("From process start to 4 × 1000 draws on Engel's data", rows)


if __name__ == "__main__":
    print(sample_slope(sys.argv[1]).mean())

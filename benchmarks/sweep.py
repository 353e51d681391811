"""A coverage study of a normal mean, data generation included, against R and a bare loop."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxel
from benchmarks.common import CORE_COUNT, print_table, run_r, time_call

REPLICATES = {50: 2**20, 1000: 2**17}
BARE_BATCHES = {50: (128, 512, 2048), 1000: (8, 32, 128)}
CRITICAL = stats.chi2.ppf(0.95, 1)
REPEATS = 5


def experiment(key, n):
    statistic = -2 * jaxel.log_ratio(jax.random.normal(key, (n,)))
    return {"statistic": statistic, "covered": statistic < CRITICAL}


def run_study(n, replicates):
    return jaxel.sweep(experiment, {"n": [n]}, replicates, progress=False)


def build_bare_loop(n, batch):
    """What an expert would write: one compiled `lax.map` on each core, with no bookkeeping."""

    def replicate(index):
        return experiment(jax.random.fold_in(jax.random.key(0), index), n)

    loop = jax.jit(lambda indices: jax.lax.map(replicate, indices, batch_size=batch))
    partitions = jnp.array_split(jnp.arange(REPLICATES[n], dtype=jnp.uint32), CORE_COUNT)

    def run():
        with ThreadPoolExecutor(CORE_COUNT) as threads:
            return list(
                threads.map(lambda partition: jax.block_until_ready(loop(partition)), partitions)
            )

    loop.lower(partitions[0]).compile()
    return run


def measure(n):
    samples = np.random.default_rng(n).normal(size=(n, 20))
    peer, coverage, *expected = run_r("sweep.R", "coverage", samples)
    statistics = [-2 * jaxel.log_ratio(x) for x in samples.T]
    np.testing.assert_allclose(statistics, expected, rtol=1e-6, atol=1e-7)

    replicates = REPLICATES[n]
    first, results = time_call(lambda: run_study(n, replicates))
    np.testing.assert_allclose(results["covered"].mean(), coverage, atol=0.005)
    calls = [
        lambda: run_study(n, replicates),
        *(build_bare_loop(n, size) for size in BARE_BATCHES[n]),
    ]
    # The calls are interleaved, so that a change in machine load affects them all.
    warm, *bare = np.min([[time_call(call)[0] for call in calls] for _ in range(REPEATS)], axis=0)
    return {
        "n": n,
        "replicates": replicates,
        "R /s": peer,
        "sweep /s": replicates / warm,
        "ratio": replicates / warm / peer,
        "bare loop /s": replicates / min(bare),
        "overhead %": 100 * (warm / min(bare) - 1),
        "compile s": first - warm,
    }


def main():
    print_table(
        "Coverage study on every core: replicates a second", [measure(n) for n in REPLICATES]
    )


if __name__ == "__main__":
    main()

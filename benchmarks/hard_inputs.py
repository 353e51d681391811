"""What infeasible and far-from-null inputs cost, in ordinary solves of the same shape."""

from functools import partial

import jax.numpy as jnp
import numpy as np

from benchmarks.common import measure_best_time, print_table
from benchmarks.solver import batch, loop

SIZES = [(60, 1), (200, 3), (1500, 5), (12_000, 9), (150_000, 4)]
DISTANCES = [0.5, 1, 2, 3, 5, 12]  # from the mean, in standard deviations of one row


def measure(n, q):
    rng = np.random.default_rng([n, q])
    calls = int(np.clip(1e6 / (n * q), 2, 200))
    near = rng.normal(size=(calls, q)) / n**0.5
    costs = []
    for x in (rng.normal(size=(n, q)), rng.exponential(size=(n, q)) - 1):
        cost = lambda run, means, x=jnp.asarray(x): measure_best_time(partial(run, means, x), 5)  # noqa: B008, E731
        ordinary = cost(loop, near)
        costs += [cost(loop, near + distance / q**0.5) / ordinary for distance in DISTANCES]
    with_outlier = np.vstack([np.full(q, 2 / q**0.5), near[1:]])
    row = {"n × q": f"{n} × {q}", "median": np.median(costs), "worst": max(costs), "batch": calls}
    extra = (cost(batch, with_outlier) / cost(batch, near) - 1) * calls
    return row | {"solves that one far member adds": extra}, costs


def main():
    rows, costs = zip(*(measure(n, q) for n, q in SIZES), strict=True)
    print_table("Hard inputs: value and gradient, in ordinary solves", rows)
    print(f"over all {np.size(costs)}: median {np.median(costs):.1f}, worst {np.max(costs):.0f}")

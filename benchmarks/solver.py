"""`log_ratio` with its gradient, against the fastest peer's value alone."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxel
from benchmarks.common import measure_best_time, print_table, run_r, time_call

SIZES = [(100, 1), (100, 3), (1000, 1), (1000, 5), (10**4, 10), (10**5, 5), (5000, 30), (10**6, 5)]
NEARBY = [
    (137, 2),
    (80, 4),
    (1300, 1),
    (800, 7),
    (8000, 12),
    (130_000, 4),
    (4000, 35),
    (900_000, 6),
]

evaluate = jax.value_and_grad(lambda mean, x: jaxel.log_ratio(x - mean))
loop = jax.jit(lambda means, x: jax.lax.map(lambda mean: evaluate(mean, x), means))
batch = jax.jit(jax.vmap(evaluate, (0, None)))
# The limit: one read of g, by a product that XLA cannot hoist out of the loop.
read = jax.jit(lambda means, columns: jax.lax.map(lambda mean: (mean @ columns).max(), means))


def measure(n, q):
    rng = np.random.default_rng([n, q])
    x = rng.normal(size=(n, q))
    calls = int(np.clip(3e6 / x.size, 8, 1000))
    means = rng.choice([-1, 1], (calls, q)) * rng.uniform(0.5, 1.5, (calls, q)) / np.sqrt(n)
    peer, expected = run_r("peers.R", "solve", x - means[0])
    row = {"n × q": f"{n} × {q}", "peer µs": peer * 1e6}
    x, means = jnp.asarray(x), jnp.asarray(means)
    for name, run in {"loop": loop, "vmap": batch}.items():
        first, (values, _) = time_call(lambda run=run: run(means, x))
        np.testing.assert_allclose(values[0], expected, rtol=1e-6, atol=1e-7)
        warm = measure_best_time(lambda run=run: run(means, x))
        row |= {f"{name} µs": warm / calls * 1e6, f"{name} ratio": peer * calls / warm}
        row[f"{name} compile s"] = first - warm
    columns = jnp.asarray(np.ascontiguousarray(np.asarray(x).T))
    row["read µs"] = measure_best_time(lambda: read(means, columns)) / calls * 1e6
    row["loop, in reads"] = row["loop µs"] / row["read µs"]
    inputs = [x - mean for mean in means[:8]]
    single = measure_best_time(lambda: [jaxel.log_ratio(g).block_until_ready() for g in inputs]) / 8
    return row | {"one call µs": single * 1e6, "one call ratio": peer / single}


def main():
    for title, sizes in {"The eight sizes": SIZES, "Sizes near those": NEARBY}.items():
        print_table(
            f"{title}: value and gradient (one call, from Python: the value alone)",
            [measure(n, q) for n, q in sizes],
            ["loop ratio", "vmap ratio", "one call ratio"],
        )

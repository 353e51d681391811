"""Peak memory of a value and gradient, in a process of its own."""

import json
import sys

import jax
import jax.numpy as jnp

import jaxel
from benchmarks.common import get_peak_bytes, print_table, run_python, time_call

CASES = {"ordinary": 0.0, "far from the null": 2.0}


def measure(n, case):
    shape = jax.ShapeDtypeStruct((n, 5), float)
    evaluate = jax.jit(jax.value_and_grad(jaxel.log_ratio)).lower(shape).compile()

    def compute_rows():
        """Sines, because a random generator's scratch space would set the peak."""
        frequencies = jnp.sqrt(jnp.array([2.0, 3, 5, 7, 11]))
        return 4 * jnp.sin(jnp.arange(n)[:, None] * frequencies) ** 9 + CASES[case]

    generate_rows = jax.jit(compute_rows).lower().compile()
    before = get_peak_bytes()
    g = generate_rows().block_until_ready()
    seconds, (value, _) = time_call(lambda: evaluate(g))
    assert jnp.isfinite(value)
    return {
        "n": n,
        "case": case,
        "s": seconds,
        "peak / input": (get_peak_bytes() - before) / g.nbytes,
    }


def main():
    runs = [(n, case) for case in CASES for n in (10**6, 10**7)]
    rows = [json.loads(run_python("-m", "benchmarks.memory", *run)[1]) for run in runs]
    print_table("Value and gradient at n × 5; the peak includes the input and the gradient", rows)


if __name__ == "__main__":
    print(json.dumps(measure(int(sys.argv[1]), sys.argv[2])))

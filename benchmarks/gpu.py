"""Large sweeps on this host's GPUs, against its own CPU: `python -m benchmarks.gpu`."""

import json
import os
import subprocess
import sys

import jax
import numpy as np

import jaxel
from benchmarks.common import CORE_COUNT, measure_best_time, print_table, time_call

CASES = [(50, 1), (1000, 1), (1000, 5)]
SECONDS = 3.0  # for each timed sweep, so that a fast device is given a large one
MAX_REPLICATES = 2**27


def experiment(key, n, q):
    return {"statistic": -2 * jaxel.log_ratio(jax.random.normal(key, (n, q)))}


def measure(n, q, seconds):
    def run_study():
        return jaxel.sweep(experiment, {"n": [n], "q": [q]}, replicates, progress=False)

    replicates = 2**12
    while True:
        first, results = time_call(run_study)
        warm = time_call(run_study)[0]
        if warm > seconds / 2 or replicates >= MAX_REPLICATES:
            break
        replicates = min(int(replicates * np.clip(seconds / warm, 2, 32)), MAX_REPLICATES)
    return {
        "device": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "replicates": replicates,
        "rate": replicates / min(first, warm, measure_best_time(run_study, 1)),
        "statistics": results["statistic"].values.ravel()[: 2**12].tolist(),
    }


def measure_on_platform(platform, *case):
    """Measure in a process of its own, since JAX picks its platform once."""
    command = [sys.executable, "-m", "benchmarks.gpu", *map(str, case)]
    process = subprocess.run(
        command, env=os.environ | {"JAX_PLATFORMS": platform}, stdout=subprocess.PIPE, check=False
    )
    if process.returncode:
        sys.exit(f"The sweep failed on {platform}. This needs an NVIDIA GPU, and jaxel[cuda].")
    return json.loads(process.stdout)


def main(platform="cuda", seconds=SECONDS):
    rows = []
    for n, q in CASES:
        gpu, cpu = (measure_on_platform(name, n, q, seconds) for name in (platform, "cpu"))
        np.testing.assert_allclose(gpu["statistics"], cpu["statistics"], rtol=1e-7, atol=1e-9)
        rows.append(
            {
                "n × q": f"{n} × {q}",
                "GPU replicates": gpu["replicates"],
                "GPU /s": gpu["rate"],
                "CPU /s": cpu["rate"],
                "ratio": gpu["rate"] / cpu["rate"],
            }
        )
    title = f"{gpu['device']} against {CORE_COUNT} cores, JAX {jax.__version__}"
    print_table(title, rows, ["ratio"])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(*map(json.loads, sys.argv[1:]))))
    else:
        main()

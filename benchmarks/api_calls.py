"""Each public call, each in a process of its own: warm and cold time, memory, and a peer's time."""

import json
import subprocess
import sys

import numpy as np

from benchmarks.common import get_peak_bytes, measure_best_time, print_table, run_python, time_call
from benchmarks.jobs import JOBS


def measure(name):
    job = JOBS[name]()
    cold, result = time_call(job.call)
    warm_seconds = time_call(job.call)[0]
    calls_per_repeat = max(1, int(0.01 / warm_seconds))
    repeats = int(np.clip(2 / warm_seconds, 1, 9))
    warm = (
        measure_best_time(lambda: [time_call(job.call) for _ in range(calls_per_repeat)], repeats)
        / calls_per_repeat
    )
    peak = get_peak_bytes()
    warm /= job.units(result) if callable(job.units) else job.units
    row = {"call": name, "warm ms": warm * 1e3, "cold s": cold, "peak MiB": peak / 2**20}
    if job.peer is None:
        return row | {"note": "no peer"}
    try:
        seconds, expected = job.peer()
    except subprocess.TimeoutExpired as error:
        return row | {"note": f"the peer took over {error.timeout:.0f} s"}
    row |= {"peer ms": seconds * 1e3, "ratio": seconds / warm, "note": ""}
    if job.answer and not np.isclose(result := job.answer(result), expected, rtol=2e-3, atol=1e-6):
        row["note"] = f"ours is {result:.5g}, and the peer's {expected:.5g}"
    return row


def main(pattern=""):
    names = [name for name in JOBS if pattern in name]
    rows = [
        json.loads(run_python("-m", "benchmarks.api_calls", "--one", name)[1]) for name in names
    ]
    seconds = min(run_python("-c", "import jaxel")[0] for _ in range(3))
    bare = min(run_python("-c", "import jax, numpyro")[0] for _ in range(3))
    print_table("Each public call; the peak is the whole process's", rows)
    print(f"import jaxel takes {seconds:.2f} s, and JAX with NumPyro {bare:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        main(*sys.argv[1:])

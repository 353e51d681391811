"""What the sections share: timing, calling R, and printing."""

import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import pandas as pd

CORE_COUNT = os.cpu_count()


def describe_machine():
    if not shutil.which("Rscript"):
        sys.exit("The benchmarks need R and its gmm package: on Debian, install r-cran-gmm.")
    script = """for (p in c("gmm", "melt")) if (requireNamespace(p, quietly = TRUE))
        cat(p, format(packageVersion(p)), "")"""
    peers = subprocess.check_output(["Rscript", "-e", script], text=True)
    print(
        f"{platform.machine()}, {CORE_COUNT} cores, {jax.devices()[0].device_kind}; "
        f"Python {platform.python_version()}, JAX {jax.__version__}; peers: {peers}"
    )


def time_call(call):
    """The seconds that one call takes, and its result."""
    start_time = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - start_time, result


def measure_best_time(call, repeats=9):
    return min(time_call(call)[0] for _ in range(repeats))


def get_peak_bytes():
    """From Linux's own record, because `getrusage` inherits the parent process's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_r(script, job, matrix, timeout=None):
    """Run `Rscript SCRIPT JOB ROWS IN OUT`, where both files are column-major float64."""
    with tempfile.TemporaryDirectory() as directory:
        source, result = Path(directory, "in"), Path(directory, "out")
        np.asarray(matrix, float).T.tofile(source)
        script = Path(__file__).with_name(script)
        subprocess.run(
            ["Rscript", script, job, str(len(matrix)), source, result], check=True, timeout=timeout
        )
        return np.fromfile(result)


def run_python(*arguments):
    """The seconds that a new Python process takes, and what it prints."""
    command = [sys.executable, *map(str, arguments)]
    return time_call(lambda: subprocess.check_output(command, text=True))


def print_table(title, rows, ratios=()):
    """Print a table, and the geometric mean of each column in `ratios`."""
    table = pd.DataFrame(rows)
    format_number = lambda x: f"{x:,.0f}" if abs(x) >= 100 else f"{x:.3g}"  # noqa: E731
    print(f"\n{title}\n{table.to_string(index=False, float_format=format_number)}")
    for column in ratios:
        print(f"geometric mean of {column}: {np.exp(np.log(table[column]).mean()):.1f}")
    sys.stdout.flush()

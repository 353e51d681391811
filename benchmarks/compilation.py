"""The time to an answer, compiles included, beside the first release."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from benchmarks.common import print_table

BASELINE_COMMIT = "679399f"
REPOSITORY = Path(__file__).parents[1]
MODELS = ["own moments", "mean", "linear", "glm", "iv", "quantile"]
CASES = [*(("fit", name) for name in MODELS), *(("sample", name) for name in ["NumPyro", *MODELS])]


def extract_baseline(directory):
    command = ["git", "-C", REPOSITORY, "archive", BASELINE_COMMIT, "jaxel"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(command))) as archive:
        archive.extractall(directory, filter="data")


def run_processes(source_directory, *argument_lists):
    """Run each in a new process, with one disk cache that begins empty, and merge their results."""
    script, results = Path(__file__).with_name("compilation_cases.py"), {}
    with tempfile.TemporaryDirectory() as cache_directory:
        variables = {"PYTHONPATH": str(source_directory), "JAXEL_CACHE_DIR": cache_directory}
        for arguments in argument_lists:
            command = [sys.executable, "-P", script, *arguments]
            results |= json.loads(subprocess.check_output(command, env=os.environ | variables))
    return results


def compare_trees(baseline_directory, *argument_lists):
    """For each measurement, this tree's seconds and the baseline's time as a multiple of them."""
    old, new = (run_processes(x, *argument_lists) for x in (baseline_directory, REPOSITORY))
    return {name: f"{seconds:.3g} ({old[name] / seconds:.2f}×)" for name, seconds in new.items()}


def main():
    with tempfile.TemporaryDirectory() as directory:
        extract_baseline(directory)
        rows = [
            {"call": ", ".join(case)}
            | compare_trees(
                directory, ["measure_first_process", *case], ["measure_later_process", *case]
            )
            for case in CASES
        ]
        print_table(
            f"Seconds, and the speed-up over {BASELINE_COMMIT}; fits include intervals", rows
        )
        print_table("Long runs, warm", [compare_trees(directory, ["measure_long_runs"])])
    groups = run_processes(REPOSITORY, ["measure_groups"])
    print_table("linear(...).fit().summary() for 500 groups of 30 to 2029 rows", [groups])

"""A linear fit with all its profile intervals, against the same in R."""

import subprocess

import numpy as np
import pandas as pd

import jaxel
from benchmarks.common import measure_best_time, print_table, run_r, time_call

TIMEOUT_SECONDS = 40  # seconds; at 10⁵ rows gmm goes on for minutes


def measure(n):
    rng = np.random.default_rng(n)
    x = rng.normal(size=(n, 2))
    y = 1 + x.sum(1) + rng.standard_t(5, n)
    frame = pd.DataFrame({"y": y, "u": x[:, 0], "v": x[:, 1]})

    def run():
        return jaxel.models.linear("y ~ u + v", frame).fit().conf_int().to_numpy()

    cold, ends = time_call(run)
    row = {"n": n, "cold s": cold, "warm s": measure_best_time(run, 5)}
    for peer in ("gmm", "melt"):
        try:
            result = run_r("fit.R", peer, frame, TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            row |= {
                f"{peer} s": f"> {TIMEOUT_SECONDS}",
                f"{peer} ratio": f"> {TIMEOUT_SECONDS / row['warm s']:.0f}",
            }
            continue
        if result.size:
            difference = abs(result[1:].reshape(2, -1).T - ends).max() / np.diff(ends).min()
            row |= {f"{peer} s": result[0], f"{peer} ratio": result[0] / row["warm s"]}
            row[f"{peer}'s gap / width"] = difference
    return row


def main():
    print_table("A fit with its three profile intervals", [measure(n) for n in (300, 10**5)])

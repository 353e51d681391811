"""Effective draws a second for a linear regression, against an expert's sampler in R."""

import arviz
import numpy as np
import numpyro
import numpyro.distributions as dist
import xarray as xr

import jaxel
from benchmarks.common import CORE_COUNT, print_table, run_r, time_call

SIZES = [(100, 2), (1000, 5), (10_000, 10)]
METHODS = ["nuts", None]


def regression(x, y):
    b = numpyro.sample("b", dist.Normal(0, 1000).expand([x.shape[1]]))
    jaxel.factor("el", x * (y - x @ b)[:, None])


def compute_min_ess(draws):
    return arviz.ess(xr.Dataset({"b": (("chain", "draw", "p"), draws)}))["b"].min().item()


def run_peer(x, y, repeats):
    """The peer's effective draws a second, credited with every core, and its draws."""
    runs = [run_r("peers.R", "sample", np.column_stack([y, x])) for _ in range(repeats)]
    draws = runs[0][1:].reshape(-1, x.shape[1])
    return CORE_COUNT * compute_min_ess(draws[None]) / min(run[0] for run in runs), draws


def measure(n, p):
    rng = np.random.default_rng([n, p])
    x = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    y = x.sum(1) + rng.normal(size=n)
    repeats = 2 if n > 5000 else 5
    peer, expected = run_peer(x, y, repeats)
    row = {"n, p": f"{n}, {p}", "peer ESS/s": peer}
    for method in METHODS:

        def run(seed, method=method):
            options = {"draws": 2000, "seed": seed, "method": method, "progress": False}
            seconds, result = time_call(lambda: [jaxel.sample(regression, x, y, **options)])
            return seconds, result[0].posterior["b"].values

        first, draws = run(0)
        assert (abs(draws.mean((0, 1)) - expected.mean(0)) < 0.2 * expected.std(0)).all()
        warm = [run(seed) for seed in range(1, 1 + repeats)]
        rate = np.mean([compute_min_ess(draws) for _, draws in warm]) / min(s for s, _ in warm)
        name = method or "default"
        row |= {f"{name} ESS/s": rate, f"{name} ratio": rate / peer}
        row[f"{name} compile s"] = first - min(s for s, _ in warm)
    return row


def main():
    print_table(
        f"Whole calls of 4 × 2000 draws; the peer is credited with {CORE_COUNT} cores",
        [measure(n, p) for n, p in SIZES],
        [f"{method or 'default'} ratio" for method in METHODS],
    )

"""A request that exceeds the process's memory limit is rejected before allocation."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

import jaxel
from jaxel import kernels
from jaxel._runtime import memory
from tests.support import define_skewed_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cgroups are Linux's")
MEBIBYTE = 2**20
X = np.random.default_rng(0).normal(size=10_000)


def write_files(directory, contents):
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in contents.items():
        (directory / name).write_text(f"{text}\n")


@pytest.fixture
def cgroup_root(tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "PROCESS_CGROUP_FILE", tmp_path / "cgroup")
    return tmp_path


@pytest.fixture
def small_cgroup(cgroup_root):
    """Version 2, with the limit on the parent, as under Slurm. 100 MiB is free."""
    write_files(cgroup_root, {"cgroup": "0::/job/step"})
    stat = f"anon 5\ninactive_file {20 * MEBIBYTE}\nactive_file {10 * MEBIBYTE}"
    usage = {"memory.current": 130 * MEBIBYTE, "memory.stat": stat}
    write_files(cgroup_root / "job", {"memory.max": 200 * MEBIBYTE, **usage})
    write_files(cgroup_root / "job/step", {"memory.max": "max", **usage})


def test_a_version_2_limit_applies(small_cgroup):
    assert memory.get_free_bytes() == 100 * MEBIBYTE


def test_a_version_1_limit_applies_in_a_container(cgroup_root):
    write_files(cgroup_root, {"cgroup": "5:cpu,cpuacct:/\n4:memory:/docker/not-mounted"})
    contents = {"memory.limit_in_bytes": 900, "memory.usage_in_bytes": 500}
    write_files(cgroup_root / "memory", contents | {"memory.stat": "total_inactive_file 50"})
    assert memory.get_free_bytes() == 450


def define_curve_model(x):
    numpyro.deterministic("curve", numpyro.sample("t", dist.Normal()) * x)


def compute_moments(params, x):
    return x - params["t"]


def compute_pairwise_moments(params, x):
    return jnp.sort(x[:, None] - x * params["t"], axis=1)[:, :2]


POSTERIOR = xr.Dataset({"t": (("chain", "draw"), np.zeros((4, 1000)))})
HOST_REQUESTS = {
    "64 bits": lambda: jaxel.Model(compute_moments, np.broadcast_to(1, 10**8), {"t": 0.0}),
    "'curve', with shape": lambda: jaxel.sample(define_curve_model, X),
    "4,000,000 draws": lambda: jaxel.sample(define_skewed_model, X, draws=10**6),
    "A chain of": lambda: kernels.chain(
        jax.random.key(0), compute_moments, X, {"t": 0}, draws=10**7
    ),
    "10,000 numbers": lambda: jaxel.posterior_weights(define_skewed_model, POSTERIOR, X),
    "5,000 numbers": lambda: jaxel.posterior_predictive(
        define_skewed_model, POSTERIOR, X, values=X, size=5000
    ),
    "A design of": lambda: jaxel.models.linear("y ~ C(g)", {"y": X, "g": np.arange(10_000) % 500}),
}
DEVICE_REQUESTS = {
    "Solving for": lambda: jaxel.log_ratio(np.broadcast_to(1.0, (10**6, 5))),
    r"shape \(10000, 10000\)": lambda: jaxel.Model(compute_pairwise_moments, X, {"t": 0.0}).fit(),
}
REQUESTS = HOST_REQUESTS | (DEVICE_REQUESTS if jax.default_backend() == "cpu" else {})


@pytest.mark.parametrize("message_pattern", REQUESTS)
def test_a_request_over_the_limit_is_rejected(message_pattern, small_cgroup):
    with pytest.raises(MemoryError, match=f"{message_pattern}.* 0.10 GiB is free"):
        REQUESTS[message_pattern]()


def test_a_sweep_over_the_limit_is_rejected(small_cgroup):
    with pytest.raises(ValueError, match="results would take"):
        jaxel.sweep(jax.random.normal, replicates=10**7)

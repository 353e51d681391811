"""A sweep gives the same results on several devices, on several hosts, and after being killed."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from jax.sharding import Mesh

from jaxel._sweep.experiment import trace_experiment
from jaxel._sweep.grid import Grid
from jaxel._sweep.loop import DEVICE_AXIS, ReplicateBatch, run_loop
from tests.sweep import sweep_process
from tests.sweep.sweep_process import run_sweep

# gRPC would send even loopback traffic to a proxy.
ENVIRONMENT = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")} | {
    "JAX_PLATFORMS": "cpu"
}


@pytest.fixture
def launch_process():
    processes = []

    def start_process(**options):
        command = [sys.executable, sweep_process.__file__, json.dumps(options, default=str)]
        processes.append(subprocess.Popen(command, env=ENVIRONMENT))
        return processes[-1]

    yield start_process
    for process in processes:
        process.kill()
        process.wait()


def load_dataset(path):
    return xr.load_dataset(path, engine="h5netcdf")


def assert_matches_single_device(path, replicates):
    xr.testing.assert_allclose(
        load_dataset(path), run_sweep(replicates=replicates), rtol=1e-10, atol=1e-12
    )


@pytest.mark.slow
def test_three_devices_agree_with_one(launch_process, tmp_path):
    calls = [{"replicates": 1}, {"replicates": 5003}]
    assert (
        launch_process(calls=calls, output_prefix=tmp_path / "out", device_count=3).wait(300) == 0
    )
    assert_matches_single_device(tmp_path / "out0.nc", 1)
    assert_matches_single_device(tmp_path / "out1.nc", 5003)


@pytest.mark.slow
def test_two_hosts_agree_with_one_and_raise_the_same_errors(launch_process, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    path = tmp_path / "study.nc"
    run_sweep(replicates=700, checkpoint=path)
    hosts = [
        launch_process(
            calls=[
                {"replicates": 5003, "checkpoint": path},
                {"seed": 1, "checkpoint": path},
                {"seed": process},
            ],
            output_prefix=tmp_path / f"host{process}-",
            device_count=2,
            port=port,
            process_index=process,
        )
        for process in range(2)
    ]
    for process, host in enumerate(hosts):
        assert host.wait(300) == 0
        assert_matches_single_device(tmp_path / f"host{process}-0.nc", 5003)
        assert "has the seed 0, not 1" in (tmp_path / f"host{process}-1.txt").read_text()
        assert "processes differ" in (tmp_path / f"host{process}-2.txt").read_text()
    assert (load_dataset(path)["n_completed"] == 5003).all()


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_result(launch_process, tmp_path):
    path, replicates, completed_count = tmp_path / "study.nc", 100_000, 0
    for delay in (0.0, 0.03):
        calls = [{"replicates": replicates, "checkpoint": path}]
        process = launch_process(
            calls=calls, output_prefix=tmp_path / "out", checkpoint_every_round=True
        )
        while not path.exists() or load_dataset(path)["n_completed"].sum() == completed_count:
            assert process.poll() is None
            time.sleep(0.02)
        with pytest.raises(ValueError, match="still running"):
            run_sweep(replicates=replicates, checkpoint=path)
        time.sleep(delay)
        process.kill()
        process.wait()
        completed_count = load_dataset(path)["n_completed"].sum()
        assert 0 < completed_count < 3 * replicates
    resumed = run_sweep(replicates=replicates, checkpoint=path)
    xr.testing.assert_allclose(resumed, run_sweep(replicates=replicates), rtol=1e-10, atol=1e-12)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="the peak is read from /proc")
@pytest.mark.optimised
@pytest.mark.slow
def test_a_million_replicates_of_a_thousand_rows_fit_in_two_gibibytes():
    script = """if True:
        import jax, jaxel, pathlib
        experiment = lambda key: -2 * jaxel.log_ratio(jax.random.normal(key, (1000,)))
        print(jaxel.sweep(experiment, replicates=10**6, progress=False)["value"].values.mean())
        print(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    """
    mean, kibibytes = subprocess.check_output(
        [sys.executable, "-c", script], env=ENVIRONMENT
    ).split()
    assert int(kibibytes) < 2 * 2**20
    # The mean of χ²₁, with Bartlett's term for normal data.
    assert abs(float(mean) - (1 + 1.5 / 1000)) < 4 * np.sqrt(2 / 10**6)


def test_a_sweep_lowers_for_cuda():
    (group,) = Grid(sweep_process.GRID).build_groups(0)
    program = trace_experiment(sweep_process.run_experiment, group).program
    mesh = Mesh(jax.devices()[:1], (DEVICE_AXIS,))
    rows = ReplicateBatch(np.zeros((74, 2), np.uint32), np.zeros(74, np.uint32), np.zeros((74, 1)))
    loop = jax.jit(lambda *args: run_loop(mesh, 37, program, *args))
    text = jax.export.export(loop, platforms=["cuda"])(rows, np.array([74])).mlir_module()
    # The carry of the solver's loop has a batch axis, so the elements run in parallel.
    loops = [line for line in text.splitlines() if "stablehlo.while" in line]
    assert any("tensor<37x1x8xf64>" in line for line in loops)

"""A user's script, for the tests that need processes: `python sweep_process.py OPTIONS_AS_JSON`."""

import json
import sys
from pathlib import Path

import jax

import jaxel
from jaxel._sweep import checkpoint, execution

GRID = {"n": [8], "shift": [0.0, 0.3, 1.0]}


def run_experiment(key, n, shift):
    solution = jaxel.solve(jax.random.normal(key, (n,)) + shift)
    return {
        "log_ratio": solution.log_ratio,
        "weights": solution.weights[:2],
        "status": solution.status,
        "covered": -2 * solution.log_ratio < 3.84,
    }


def run_sweep(**options):
    return jaxel.sweep(**{"experiment": run_experiment, "grid": GRID, "progress": False} | options)


def main(
    calls, output_prefix, device_count=1, port=None, process_index=0, checkpoint_every_round=False
):
    jax.config.update("jax_num_cpu_devices", device_count)
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            num_processes=2,
            process_id=process_index,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address,
        )
    assert jax.local_device_count() == device_count
    if checkpoint_every_round:
        # Writing then dominates the run time, so a kill is likely to interrupt a write.
        checkpoint.MIN_WRITE_INTERVAL = checkpoint.WRITE_INTERVAL_FACTOR = 0
        execution.ROUND_SECONDS = 0
    for index, options in enumerate(calls):
        try:
            run_sweep(**options).to_netcdf(f"{output_prefix}{index}.nc", engine="h5netcdf")
        except (ValueError, RuntimeError) as error:
            Path(f"{output_prefix}{index}.txt").write_text(str(error))


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))

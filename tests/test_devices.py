"""Sharded ladders, in processes of their own: JAX's devices are fixed when it starts."""

import json
import math
import os
import socket
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys, jax
if len(sys.argv) > 1:
    address, rank = sys.argv[1], int(sys.argv[2])
    loopback_only = dict(coordinator_bind_address=address, cluster_detection_method="deactivate")
    jax.distributed.initialize(address, 2, rank, **loopback_only)
import jaxev
from jaxev._benchmark.awkward import isotropic
from jaxev._storage.checkpoint import archive
problem = isotropic(2, 0.5)
z = jaxev.evidence(problem.model, devices=jax.devices(), checkpoint="run.npz", {options})
ladders = archive.read("run.npz")[1]["0.chains.x"].shape[1] if jax.process_index() == 0 else None
print("result:", json.dumps([z.log_z, z.error, z.reliable, problem.truth, jax.device_count(), ladders]))
"""


def launch(folder, devices, options, *arguments):
    command = [sys.executable, "-c", SCRIPT.format(options=options), *arguments]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    return subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True)


def results(*processes):
    try:
        return [
            json.loads(process.communicate(timeout=240)[0].partition("result:")[2].splitlines()[0])
            for process in processes
        ]
    finally:
        for process in processes:
            process.kill()


def test_three_devices_share_the_ladders_and_a_long_run_widens_to_fill_them(tmp_path):
    ((log_z, error, reliable, truth, devices, ladders),) = results(launch(tmp_path, 3, "target_error=2e-4"))
    assert (reliable, devices, ladders) == (True, 3, 256)
    assert log_z == pytest.approx(truth, abs=4 * error)


def test_two_processes_make_one_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    first, second = results(*(launch(tmp_path, 1, "max_seconds=200", address, rank) for rank in "01"))
    log_z, error, reliable, truth, devices, _ = first
    assert first[:-1] == second[:-1]
    assert (reliable, devices) == (True, 2)
    assert math.isclose(log_z, truth, abs_tol=4 * error)

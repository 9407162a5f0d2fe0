import gc
import os
import signal
import sys
from pathlib import Path

import jax
import pytest
from hypothesis import settings

jax.config.update("jax_enable_x64", True)
# The tests are mostly tracing and compilation. These settings shorten both, and the code runs as fast.
SLOW_PASSES = "reshape-mover,simplify-conditional,while-loop-constant-sinking,while-loop-invariant-code-motion"
os.environ["XLA_FLAGS"] = (
    f"{os.environ.get('XLA_FLAGS', '')} --xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1 "
    f"--xla_disable_hlo_passes={SLOW_PASSES}"
)
gc.set_threshold(50_000, 20, 50)
# Each worker keeps to its own cores, or XLA's threads would wait on each other.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and sys.platform == "linux":
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, cores[int(worker[2:]) :: int(os.environ["PYTEST_XDIST_WORKER_COUNT"])] or cores)
# The command line would otherwise fill the cache of whoever runs the tests.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "0"
jax.config.update("jax_enable_compilation_cache", False)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits a deafness to Ctrl-C
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


def make_room(most_maps):
    """Linux allows a process 65,530 memory maps. JAX keeps some for all that it has compiled, and crashes beyond."""
    if sys.platform == "linux" and len(Path("/proc/self/maps").read_bytes().splitlines()) > most_maps:
        jax.clear_caches()


@pytest.fixture(autouse=True, scope="module")
def _room_for_a_file():
    make_room(15_000)


@pytest.fixture(autouse=True)
def _room_for_a_test(request):
    """The quick tests of a file share their compiled code, and some count compilations."""
    if request.node.get_closest_marker("slow"):
        make_room(30_000)

"""One sampler on one problem, in a process of its own: it starts cold, its memory is its own, and it may crash."""

import contextlib
import math
import os
import pickle
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import IO, Any

import cloudpickle
import psutil

from jaxev._benchmark.counting import counted
from jaxev._benchmark.samplers import Sampler
from jaxev._model.model import Model
from jaxev._results.benchmark import Trial
from jaxev.errors import JaxevWarning

ENVIRONMENT = {"JAX_ENABLE_X64": "1", "JAX_ENABLE_COMPILATION_CACHE": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
POLLING_SECONDS = 0.05


@contextlib.contextmanager
def worker(
    model: Model, sampler: Sampler, effort: float, target_error: float, timeout: float
) -> Iterator[Callable[[int, bool], Trial]]:
    """Yields a function of a seed, and of whether to count calls. After a failed trial it is of no more use."""
    # Unlike multiprocessing, this does not run the user's script again.
    command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
    environment = os.environ | ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    process = psutil.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)  # Ctrl-C is ours
    with ThreadPoolExecutor(1) as thread, process:

        def ask(request: Any) -> Any:
            _send(request, process.stdin)
            return pickle.load(process.stdout)

        def trial(seed: int, counting: bool) -> Trial:
            memory = 0
            try:
                if failure := ready.result():
                    return Trial(seed, failure=failure)
                answer, deadline = thread.submit(ask, (seed, counting)), time.monotonic() + timeout
                while wait([answer], POLLING_SECONDS).not_done:
                    if time.monotonic() > deadline:
                        return Trial(seed, seconds=timeout, failure=f"no answer in {timeout:g} s")
                    memory = max(memory, process.memory_info().rss)
                return answer.result()._replace(memory=max(memory, process.memory_info().rss))
            except EOFError, BrokenPipeError, psutil.NoSuchProcess:
                return Trial(seed, failure="its process died")
            except (TypeError, pickle.PicklingError) as error:
                return Trial(seed, failure=f"the model or the sampler cannot be sent to another process: {error}")

        try:
            ready = thread.submit(ask, (model, sampler, effort, target_error))
            yield trial
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _send(message: Any, pipe: IO[bytes]) -> None:
    pipe.write(cloudpickle.dumps(message))
    pipe.flush()


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _serve(requests: IO[bytes], replies: IO[bytes]) -> None:
    try:
        model, sampler, *settings = pickle.load(requests)
        counting, calls, gradients = counted(model)
        runs = {False: sampler.prepare(model, *settings), True: sampler.prepare(counting, *settings)}
    except Exception as error:
        return _send(_described(error), replies)
    _send("", replies)
    cold = True
    while requests.peek(1):  # type: ignore[attr-defined]
        seed, is_counted = pickle.load(requests)
        start = time.perf_counter()
        try:
            log_z, error_bar, reliable = runs[is_counted](seed)
            trial = Trial(seed, log_z, error_bar, reliable, time.perf_counter() - start, cold)
        except Exception as error:  # a sampler is anyone's code
            trial = Trial(seed, failure=_described(error))
        if not (trial.failure or math.isfinite(trial.log_z)):
            trial = Trial(seed, failure=f"log Z is {trial.log_z}")
        if is_counted:  # which is slow, so it is not timed
            trial = trial._replace(seconds=math.nan, calls=calls.total, gradients=gradients.total)
        cold &= is_counted
        _send(trial, replies)


if __name__ == "__main__":
    warnings.simplefilter("ignore", JaxevWarning)  # the table counts unreliable runs
    channel = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a sampler prints stays out of the replies
    _serve(sys.stdin.buffer, channel)

"""Time, calls and Ctrl-C, enforced in the middle of compiled code.

Compiled code cannot be stopped. So it runs in another thread, and is abandoned there; a plain Python likelihood inside
it is simply called no more. Either way the step's results are dropped.
"""

import contextlib
import math
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any

import jax

POLLING_SECONDS = 0.02
_USUAL_HANDLER = signal.default_int_handler
_THREAD_SETTINGS = jax.enable_x64, jax.default_matmul_precision, jax.default_device  # which a new thread lacks


class BudgetSpent(Exception):
    """The step in progress was dropped."""


@dataclass(eq=False)
class Budget:
    """In force inside `with budget:`."""

    deadline: float = math.inf  # by time.monotonic
    max_calls: float = math.inf  # of each plain Python likelihood
    calls_python: bool = False
    calls: Counter[Hashable] = field(default_factory=Counter)
    stop: BaseException | None = None
    working_points: dict[Hashable, Any] = field(default_factory=dict)

    @staticmethod
    def of(max_seconds: float | None, max_calls: float | None) -> Budget:
        """Starting now."""
        return Budget(time.monotonic() + (max_seconds or math.inf), max_calls or math.inf)

    def __enter__(self) -> Budget:
        _in_force.append(self)
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGINT) is _USUAL_HANDLER:
            signal.signal(signal.SIGINT, self._on_ctrl_c)
        return self

    def __exit__(self, *_: object) -> None:
        _in_force.remove(self)
        if signal.getsignal(signal.SIGINT) == self._on_ctrl_c:
            signal.signal(signal.SIGINT, _USUAL_HANDLER)

    def _on_ctrl_c(self, *_: object) -> None:
        """Python drops an exception that arises in a finaliser, or in JAX's hook on garbage collection. So keep it."""
        self.stop = KeyboardInterrupt()
        raise self.stop

    def share(self, sharers: int, max_calls: float | None) -> Budget:
        """An equal part of the time that is left."""
        now = time.monotonic()
        return Budget(now + (self.deadline - now) / sharers, max_calls or math.inf)

    def check(self) -> None:
        if self.stop is None and time.monotonic() > self.deadline:
            self.stop = BudgetSpent()
        if self.stop is not None:
            raise self.stop


_in_force: list[Budget] = []  # global, because XLA calls back from threads of its own
_threads = futures.ThreadPoolExecutor()


def _current() -> Budget:
    """Verbs in several threads could not tell whose call is whose, so they are stopped only between steps."""
    return _in_force[0] if len(_in_force) == 1 else Budget()


def has_deadline() -> bool:
    return _current().deadline < math.inf


def admit(function: Hashable) -> bool:
    """Count one call of a plain Python likelihood, unless it must not be made."""
    budget = _current()
    if budget.stop is None and budget.calls[function] >= budget.max_calls:
        budget.stop = BudgetSpent()
    budget.calls[function] += budget.stop is None
    return budget.stop is None


def working_points() -> dict[Hashable, Any]:
    """For each plain Python likelihood, a point at which it has worked."""
    return _current().working_points


def interrupt(cause: BaseException) -> None:
    """Have the step in progress end with this exception, which could not leave compiled code by itself."""
    budget = _current()
    budget.stop = budget.stop or cause


def for_a_thread[Result](function: Callable[[], Result]) -> Callable[[], Result]:
    """The function, under this thread's settings of JAX."""
    settings = [setting(setting.value) for setting in _THREAD_SETTINGS]

    def call() -> Result:
        with contextlib.ExitStack() as stack:
            for setting in settings:
                stack.enter_context(setting)
            return function()

    return call


def check() -> None:
    _current().check()


def run[Result](compiled: Callable[..., Result], *args: Any) -> Result:
    """The results of compiled code, if it ends within the budget."""
    budget = _current()
    budget.check()
    if budget.deadline == math.inf and not budget.calls_python:
        return jax.block_until_ready(compiled(*args))  # which heeds Ctrl-C
    running = []
    try:
        running.append(_threads.submit(for_a_thread(lambda: jax.block_until_ready(compiled(*args)))))
        # A signal that another thread receives, or that comes just before a wait, does not end that wait.
        while futures.wait(running, POLLING_SECONDS).not_done:
            budget.check()
    except BaseException as cause:
        budget.stop = cause
    if budget.calls_python:  # the user's function must not be running when the verb returns
        futures.wait(running)
    if budget.stop is not None:
        raise budget.stop
    return running[0].result()

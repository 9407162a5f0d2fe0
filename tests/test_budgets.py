"""Budgets and Ctrl-C hold in the middle of a step. The tests count calls, and time nothing."""

import signal
import threading
import time

import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxev
from jaxev import _budget as budget

pytestmark = pytest.mark.filterwarnings("ignore:This result is not reliable")

CHECKS = 6  # calls before a run, to see that the function repeats itself


class Counted:
    """A model in plain Python, which does something at one of its calls."""

    def __init__(self):
        self.calls, self.at, self.act = 0, None, None
        self.model = jaxev.Model({"x": dist.Normal()}, jaxev.numpy_likelihood(self.likelihood))

    def likelihood(self, p):
        self.calls += 1
        if self.calls == self.at:
            self.act()
        return -((p["x"] - 1) ** 2) / 2


ONE = Counted()  # so that the tests share its compiled code


@pytest.fixture
def counted():
    ONE.calls, ONE.at = 0, None
    return ONE


@pytest.mark.parametrize("limit", [100, 1000, 20_000, 70_000])
def test_plain_python_is_called_no_more_often_than_the_budget_allows(counted, limit):
    z = jaxev.evidence(counted.model, max_evaluations=limit)
    assert "Raise max_seconds or max_evaluations" in z.warnings[-1]
    assert limit <= counted.calls <= limit + CHECKS


def test_a_comparison_shares_its_calls_with_the_gaussian_figures_too(counted):
    c = jaxev.compare({"a": counted.model, "b": counted.model}, max_evaluations=400)
    assert counted.calls == 400 + 2 * CHECKS
    assert "budget ran out before the Gaussian" in c.gaussians["b"].warnings[0]


def wait_until_stopped():
    for _ in range(3000):
        if budget._current().stop is None:
            time.sleep(0.01)


@pytest.mark.parametrize("at", [50, 10_000])
def test_the_call_in_which_time_runs_out_is_the_last(counted, at):
    jaxev.evidence(counted.model, max_evaluations=20_000)  # compiles
    counted.calls, counted.at, counted.act = 0, at, wait_until_stopped
    assert not jaxev.evidence(counted.model, max_seconds=3).reliable
    assert counted.calls <= at


def press_ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    wait_until_stopped()


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("act", [press_ctrl_c, raise_interrupt])
@pytest.mark.parametrize("verb", [jaxev.evidence, jaxev.laplace])
def test_so_is_the_call_in_which_ctrl_c_is_pressed(counted, verb, act):
    counted.at, counted.act = 100, act
    with pytest.raises(KeyboardInterrupt):
        verb(counted.model)
    assert counted.calls == 100


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_finaliser_is_not_lost():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        jaxev.evidence(jaxev.Model({"x": dist.Normal()}, lambda p: -(p["x"] ** 2)), progress=lambda *_: Garbage())
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_dropped_step_leaves_a_checkpoint_that_resumes_to_the_unbroken_result(counted, tmp_path):
    jaxev.evidence(counted.model, max_evaluations=20_000, checkpoint=tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    assert not jaxev.evidence(counted.model, max_evaluations=10, checkpoint=tmp_path / "run").reliable
    assert (tmp_path / "run").read_bytes() == before
    resumed = jaxev.evidence(counted.model, checkpoint=tmp_path / "run")
    assert resumed.log_z == jaxev.evidence(counted.model).log_z
    assert resumed.log_z == pytest.approx(stats.norm.logpdf(1, 0, 2**0.5) - stats.norm.logpdf(0), abs=4 * resumed.error)


def test_compiled_code_that_outlasts_the_deadline_is_abandoned():
    released = threading.Event()
    try:
        with pytest.raises(budget.BudgetSpent), budget.Budget.of(0.05, None):
            budget.run(released.wait)
    finally:
        released.set()


def test_thirty_datasets_with_no_time_do_no_work_and_say_so_briefly():
    values = np.random.default_rng(0).normal(size=30)
    datasets = {f"survey {index}": lambda p, y=y: norm.logpdf(y, p["x"]) for index, y in enumerate(values)}
    r = jaxev.consistency(jaxev.Model({"x": dist.Normal(0, 10)}, datasets), max_seconds=1e-3)
    assert r.evaluations == 0
    assert len(r.verdict) < 500
    assert "budget ran out before the Gaussian estimate" in " ".join(str(r).split())

"""The device-resident engine: its moves keep each rung's density, and its sums and its whole runs give log Z."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import norm
from scipy import stats

import jaxev
from jaxev._arrays import HASTY, new_key
from jaxev._benchmark import awkward, large
from jaxev._budget import Budget, BudgetSpent
from jaxev._engine import driver, mbar, parking, rank, warm
from jaxev._engine.blank import new_run
from jaxev._engine.findings import findings
from jaxev._engine.kernels import KERNELS
from jaxev._engine.moves import Method, Noise, Rung, moved
from jaxev._engine.rounds import respaced
from jaxev._engine.state import Chains, Check, Goal, Ladder, Point, put, take
from jaxev._model.order import Order
from jaxev._model.traced import TracedModel
from jaxev._modes.maximise import advanced, lanes_for
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Component, Mixture, Splits
from jaxev._statistics import standard_error

TARGET = stats.norm(0.5, 1.5)
METHODS = {"hamiltonian": Method(), "blind": Method(differentiable=False), "chosen": Method(kernel=KERNELS["mala"])}


def model(_, x):
    return Point(x, jnp.zeros(()), norm.logpdf(x[0], *TARGET.args), (0.5 - x) / 1.5**2)


@jax.jit(compiler_options=HASTY)
def after_moves(method, reference, x, beta, normals):
    def move(chains, normals):
        rung = Rung(beta, 0.8, jnp.array(False), beta == 0, 1)
        return moved(method, model, reference, chains, rung, Noise.of(normals, 1)).chains, None

    return jax.lax.scan(move, Chains.of(jax.vmap(model, (None, 0))(1, x), *jnp.zeros((2, len(x)))), normals)[0]


@pytest.mark.parametrize(("method", "beta"), [*itertools.product(METHODS, [0.0, 0.4, 1.0])])
def test_moves_keep_a_rung_in_balance_where_components_and_branches_overlap(method, beta):
    def component(mean, scale, share):
        gaussian = Gaussian.diagonal(np.array([mean]), np.array([scale]))
        return Component(np.log(0.5), gaussian, Splits(np.array([share]), np.array([-2.0]), np.array([0.3])), None)

    both = jax.tree.map(lambda *parts: np.stack(parts), component(0.0, 1.0, 0.3), component(1.5, 0.5, 0.0))
    rng, grid = np.random.default_rng(0), np.linspace(-9, 9, 9001)
    q = 0.35 * stats.norm.pdf(grid) + 0.15 * stats.norm.pdf(grid, -2, 0.3) + 0.5 * stats.norm.pdf(grid, 1.5, 0.5)
    cumulative = np.cumsum(q ** (1 - beta) * TARGET.pdf(grid) ** beta)
    cumulative /= cumulative[-1]
    x, normals = np.interp(rng.random((20_000, 1)), cumulative, grid), rng.normal(size=(8, 20_000, Noise.size(1, True)))
    chains = jax.device_get(after_moves(METHODS[method], Mixture(np.array(2), both), x, beta, normals))
    end = chains.point.x[:, 0]
    assert np.mean(end != x[:, 0]) > 0.9
    assert stats.kstest(end, lambda x: np.interp(x, grid, cumulative)).pvalue > 1e-4
    np.testing.assert_allclose(chains.log_weight, TARGET.logpdf(end) - np.interp(end, grid, np.log(q)), atol=1e-4)


def test_the_sums_correct_a_guess_at_log_z():
    # From q = N(0, 1) to q·exp(2x), rung β is N(2β, 1) and has log Z = 2β². The last rung is not in use.
    betas, guess = np.array([0, 0.5, 1, 1]), np.array([0, 0.55, 1.9, np.inf])
    log_weights = 2 * np.random.default_rng(0).normal(2 * betas[:, None], 1, (200, 4, 64))
    sums = jax.jit(mbar.summed)(betas, guess, 3, log_weights, log_weights[:, 2])
    change = np.asarray(mbar.corrections(sums))
    assert guess[2] + change[:, 2].mean() == pytest.approx(2, abs=4 * standard_error(change[:, 2]))
    assert standard_error(change[:, 2]) < 0.015
    np.testing.assert_allclose(mbar.corrections(mbar.recentred(sums, change.mean(0))).mean(0), 0, atol=1e-9)
    # The integrand, 4β, is straight. Each of 12,800 stones has a relative variance of e - 1.
    moved_sums = mbar.recentred(sums, change.mean(0))
    _, trapezoid, stones = mbar.textbook_estimates(moved_sums, betas, guess + change.mean(0), 3)
    assert trapezoid == pytest.approx(2, abs=4 * 2 * (3 / 8 / 12_800) ** 0.5)
    assert stones == pytest.approx(2, abs=4 * (2 * (math.e - 1) / 12_800) ** 0.5)
    log_weights[0, 0, 0], log_weights[0, 2, 0] = 1e3, -1e3
    assert jax.jit(mbar.bridged)(log_weights[:, 0], log_weights[:, 2]) == pytest.approx(2, abs=4 * 0.015)


def test_new_rungs_go_where_the_barrier_is():
    old = Ladder(np.array(3), np.array([0, 0.5, 1, 1, 1, 1]), np.arange(6.0), np.zeros(6))
    new, sources = jax.jit(respaced)(old, np.array([1.0, 3, 0, 0, 0]), 4)
    assert new.rungs == 5
    np.testing.assert_allclose(new.betas, [0, 0.5, 1.5 ** (1 / 3) - 0.5, 1.5 ** (2 / 3) - 0.5, 1, 1])
    assert sources[1:5].tolist() == [1, 2, 2, 2]


def test_every_start_is_taken_to_its_own_maximum():
    starts = np.random.default_rng(0).uniform(-0.6, 0.6, (40, 2)) + 20 * np.pi * np.arange(40)[:, None]
    function = jax.vmap(jax.value_and_grad(lambda x: jnp.cos(x / 10).sum()))

    @jax.jit(compiler_options=HASTY)
    def maximised(starts):
        first = lanes_for(starts, 8, 200, 50)
        return jax.lax.while_loop(lambda lanes: lanes.busy.any(), lambda a: advanced(a, *function(a.trials)), first)

    maxima = maximised(starts).maxima
    assert maxima.converged.all()
    np.testing.assert_allclose(maxima.x, 20 * np.pi * np.arange(40)[:, None] * np.ones(2), atol=0.01)


def test_putting_parts_in_order_permutes_every_array_of_theirs():
    prior = {"weights": dist.Dirichlet(np.ones(3)), "other": dist.Normal(), "means": dist.Normal().expand([3, 2])}
    traced = TracedModel(jaxev.Model(prior, lambda p: p["other"]))
    order, x = Order.of(traced.target(()).parts[0], 9), np.array([0.3, -1, 5, 2, 20, 0, 40, 1, 30])
    new = jax.jit(order._replace(key=order.key[0]).sorted)(traced.edges(()).rows, x)
    np.testing.assert_allclose(new, [-1.3, -0.3, 5, 0, 40, 1, 30, 2, 20])
    assert order.log_labellings == pytest.approx(math.log(6))


def test_raising_the_rank_and_parking_leave_the_reference_as_it_is():
    d, rng = 300, np.random.default_rng(0)
    edges = TracedModel(awkward.isotropic(d, 0.5).model).edges(())
    run = new_run(Goal(*np.array([0.05, 500])), edges, new_key(0))
    components, basis = run.reference.components, np.linalg.qr(rng.normal(size=(d, run.rank)))[0].T
    gaussian = put(components.gaussian, 0, Gaussian(np.zeros(d), np.ones(d), basis, np.linspace(0.3, 1, run.rank)))
    run = run._replace(reference=run.reference._replace(components=components._replace(gaussian=gaussian)))
    fits = [run._replace(fitting=run.fitting._replace(after=after, steered=np.False_)) for after in (1.0, 100.0)]
    assert [bool(rank.is_too_low(each)) for each in fits] == [False, True]

    dense, x = parking.resumed(parking.parked(rank.raised(fits[1]))), rng.normal(size=(5, d))
    assert (dense.rank, bool(rank.is_too_low(dense))) == (d, False)
    covariance = np.eye(d) + basis.T * np.expm1(np.linspace(0.6, 2, run.rank)) @ basis
    found = take(dense.reference.components.gaussian, 0).log_density(x)
    np.testing.assert_allclose(found, stats.multivariate_normal(cov=covariance).logpdf(x))


def finished(problem, old=None, **options):
    traced, datasets = TracedModel(problem.model), problem.model.datasets
    run = new_run(Goal(*np.array([0.05, 500])), traced.edges(datasets), new_key(0), **options)
    first = run if old is None else warm.resumed(old, run)
    for _, run in driver.steps(first, driver.Setup.of(traced.target(datasets))):
        assert run.evaluations < 1e6
    return jax.device_get(run)


def assert_right(run, problem):
    assert run.assessment.done
    assert not run.assessment.failed.any(), [check for check in Check if run.assessment.failed[check]]
    assert run.assessment.log_z.mean() == pytest.approx(problem.truth, abs=4 * standard_error(run.assessment.log_z))


def test_a_budget_of_calls_ends_a_step_midway():
    calls = []
    model = jaxev.Model({"x": dist.Normal()}, jaxev.numpy_likelihood(lambda p: calls.append(p) or -(p["x"] ** 2)))
    traced = TracedModel(model)
    run = new_run(Goal(*np.array([0.05, 500])), traced.edges(model.datasets), new_key(0))
    steps = driver.steps(run, driver.Setup.of(traced.target(model.datasets)))
    calls.clear()
    with pytest.raises(BudgetSpent), Budget(max_calls=100, calls_python=True):
        next(steps)
    assert len(calls) == 100


@pytest.mark.slow
def test_whole_runs_are_right():
    """In one dimension and one test, so that they share their compiled code."""
    wells = large.many_well(10)
    run = finished(wells)
    assert_right(run, wells)
    found, error = findings(run), standard_error(run.assessment.log_z)
    assert found.history[-1] == pytest.approx([float(run.evaluations), run.assessment.log_z.mean(), error])
    assert found.log_like.mean() == pytest.approx(run.assessment.mean_log_like.mean(), abs=0.05)
    assert np.count_nonzero(run.reference.components.splits.share, axis=1).max() == 5

    means, widths = np.outer([0.5, -0.8], np.ones(10)), [0.25, 0.25]
    before, after = (awkward.round_peaks(weights, means, widths) for weights in ([1, 1e-300], [1, 50]))
    shortcut = finished(before, expensive=True)
    assert_right(shortcut, before)
    assert shortcut.settings.expensive
    assert_right(finished(after, shortcut), after)

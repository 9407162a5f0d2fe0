"""The device-resident engine: its moves keep each rung's density, and its sums and its whole run give log Z."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from jaxev._arrays import new_key
from jaxev._benchmark.generators import generated
from jaxev._engine import driver, mbar
from jaxev._engine.moves import Rung, moved
from jaxev._engine.rounds import respaced
from jaxev._engine.state import Chains, Goal, Ladder, Point, new_run
from jaxev._model.traced import TracedModel
from jaxev._modes.maximise import maximise_all
from jaxev._reference.gaussian import Gaussian
from jaxev._reference.mixture import Component, Mixture, Splits
from jaxev._statistics import standard_error

TARGET = stats.norm(0.5, 1.5)


def model(_, x):
    return Point(x, jnp.zeros(()), jax.scipy.stats.norm.logpdf(x[0], *TARGET.args), (0.5 - x) / 1.5**2)


@jax.jit
def after_moves(reference, x, beta):
    def move(chains, key):
        return moved(model, reference, chains, Rung(beta, 0.8, jnp.array(False)), key)[0], None

    start = Chains(jax.vmap(model, (None, 0))(1, x), jnp.zeros(len(x)), jnp.zeros(len(x), int))
    return jax.lax.scan(move, start, jax.random.split(new_key(0), 8))[0]


@pytest.mark.parametrize("beta", [0.0, 0.4, 1.0])
def test_moves_keep_a_rung_in_balance_where_components_and_branches_overlap(beta):
    def component(mean, scale, share):
        gaussian = Gaussian.diagonal(np.array([mean]), np.array([scale]))
        return Component(np.zeros(()), gaussian, Splits(np.array([share]), np.array([-2.0]), np.array([0.3])), None)

    reference, grid = Mixture.of(component(0.0, 1.0, 0.3), 2).add(component(1.5, 0.5, 0.0)), np.linspace(-9, 9, 9001)
    q = 0.35 * stats.norm.pdf(grid) + 0.15 * stats.norm.pdf(grid, -2, 0.3) + 0.5 * stats.norm.pdf(grid, 1.5, 0.5)
    cumulative = np.cumsum(q ** (1 - beta) * TARGET.pdf(grid) ** beta)
    cumulative /= cumulative[-1]
    x = np.interp(np.random.default_rng(0).random((20_000, 1)), cumulative, grid)
    chains = after_moves(reference, x, beta)
    end = np.asarray(chains.point.x[:, 0])
    assert np.mean(end != x[:, 0]) > 0.9
    assert stats.kstest(end, lambda x: np.interp(x, grid, cumulative)).pvalue > 1e-4
    np.testing.assert_allclose(chains.log_weight, TARGET.logpdf(end) - np.interp(end, grid, np.log(q)), atol=1e-4)


def test_the_sums_correct_a_guess_at_log_z():
    # From q = N(0, 1) to q·exp(2x), rung β is N(2β, 1) and has log Z = 2β². The last rung is not in use.
    rng, betas, ladders = np.random.default_rng(0), np.array([0, 0.5, 1, 1]), 64
    guess = np.array([0, 0.55, 1.9, np.inf])
    rungs = np.tile(np.arange(3), 200)
    log_weights = 2 * rng.normal(2 * betas[rungs, None], 1, (len(rungs), ladders))
    sums, _ = jax.lax.scan(
        lambda sums, new: (mbar.with_rung(sums, betas, guess, *new), None),
        mbar.Sums.empty(4, ladders),
        (rungs, log_weights),
    )
    change = np.asarray(mbar.corrections(sums))
    assert guess[2] + change[:, 2].mean() == pytest.approx(2, abs=4 * standard_error(change[:, 2]))
    assert standard_error(change[:, 2]) < 0.015
    np.testing.assert_allclose(mbar.corrections(mbar.recentred(sums, change.mean(0))).mean(0), 0, atol=1e-9)


def test_new_rungs_go_where_the_barrier_is():
    old = Ladder(np.array(3), np.array([0, 0.5, 1, 1, 1, 1]), np.arange(6.0), np.zeros(6))
    new, sources = jax.jit(respaced)(old, np.array([1.0, 3, 0, 0, 0]), 4)
    assert new.rungs == 5
    np.testing.assert_allclose(new.betas, [0, 0.5, 1.5 ** (1 / 3) - 0.5, 1.5 ** (2 / 3) - 0.5, 1, 1])
    assert sources[1:5].tolist() == [1, 2, 2, 2]


def test_every_start_is_taken_to_its_own_maximum():
    starts = np.random.default_rng(0).uniform(-0.6, 0.6, (40, 2)) + 20 * np.pi * np.arange(40)[:, None]
    function = jax.value_and_grad(lambda x: jnp.cos(x / 10).sum())
    maxima, _ = jax.jit(lambda starts: maximise_all(function, starts, 8, 200, 50))(starts)
    assert maxima.converged.all()
    np.testing.assert_allclose(maxima.x, 20 * np.pi * np.arange(40)[:, None] * np.ones(2), atol=0.01)


@pytest.mark.slow
def test_a_whole_run_is_right():
    problem = generated("hierarchy", 10, 0)
    traced, datasets = TracedModel(problem.model), problem.model.datasets
    first = new_run(Goal(*jnp.array([0.05, 500])), traced.edges(datasets), new_key(0))
    for _, run in driver.steps(first, traced.target(datasets)):
        assert run.evaluations < 1e6
    log_z = np.asarray(run.assessment.log_z)
    assert log_z.mean() == pytest.approx(problem.truth, abs=4 * standard_error(log_z))

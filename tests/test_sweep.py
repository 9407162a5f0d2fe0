"""A sweep must leave each rung's distribution as it is: start from exact draws, sweep, and compare the moments."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special

import jaxev
from jaxev._arrays import on_host, update
from jaxev._engine.kernels import KERNELS
from jaxev._model.traced import TracedModel
from jaxev._tempering import sweep
from jaxev._tempering.flow import Coefficients
from jaxev._tempering.seams import cross_seams
from jaxev._tempering.state import BLOCK, Chains, Goal, Plan, new_run

BETAS, LADDERS = np.array([0.2, 0.6, 1.0]), 4000
MODEL = jaxev.Model(
    {"a": jaxev.Periodic(-3.0, 3.0), "b": dist.Normal(0, 1)},
    lambda p: jnp.where(p["b"] > -1, -((p["b"] - p["a"] ** 2 / 2) ** 2) * 2 - abs(p["a"] - 0.5), -jnp.inf),
)


def awkward_run(traced, plan):
    """A run whose reference has a chart, a flow and two unlike components, and fits rather badly."""
    run = new_run(plan, Goal(0, 0, 0), traced.edges(MODEL.datasets), np.zeros(2, np.uint32), BETAS)
    chart, flow, mixture = run.reference
    rows = np.array([[[1, 0.2]], [[0, 0.1]], [[0, 0.15]], [[0, 0.1]]])
    flow = jax.device_get(flow._replace(pivots=np.array([[1.0, 0]])).with_coefficients(Coefficients(*rows)))
    with on_host():
        second = mixture.at(0).stretched(np.array([0.6, 0.3]))._replace(mean=np.array([1.0, 0.5]))
        reference = run.reference._replace(
            chart=chart._replace(sharpness=np.array([3.0, 1])), flow=flow, mixture=mixture.add(second)
        )
        return run._replace(reference=reference, ladder=update(run.ladder, steps=0.6, effort=3))


def moments(x):
    bounded = np.tanh(x / 2)
    return np.concatenate([bounded, bounded**2, bounded.prod(-1, keepdims=True)], axis=-1)


def sweeping(target, run):
    block = sweep.sweep(target, run, np.array([1, 2], np.uint32), np.array(BLOCK), annealing=False)
    assert np.mean(block.chains.x != run.chains.x) > 0.99
    assert np.mean(block.chains.age[0] < BLOCK) > 0.3
    return block.chains.x


def crossing(target, run):
    x = cross_seams(target, run).chains.x
    assert np.mean(x[..., 0] != run.chains.x[..., 0]) > 0.3
    return x


def worst_shift(kernel="hmc", textbook=False, step=sweeping):
    """The largest change in any rung's moments, in standard errors."""
    traced, random = TracedModel(MODEL), np.random.default_rng(0)
    target, run = traced.target(MODEL.datasets), awkward_run(traced, Plan(True, textbook, KERNELS[kernel]))
    cell = 0.025  # the wall at b = -1 lies between cells
    axis = np.arange(-14, 14, cell) + cell / 2
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    log_prior, log_like, *_ = jax.jit(jax.vmap(target.evaluate, (0, None)))(grid, run.reference.chart)
    with on_host():
        base = log_prior if textbook else run.reference.log_density(grid)
        rungs = special.softmax(base + BETAS[:, None] * np.asarray(log_prior + log_like - base), axis=1)
        x = np.stack([random.choice(grid, LADDERS, p=p) for p in rungs])
        x += random.uniform(-cell / 2, cell / 2, x.shape)
        run = run._replace(chains=Chains(x, np.zeros(x.shape[:2], int)))
        after = moments(step(target, run))
    return np.max(abs(after.mean(1) - rungs @ moments(grid)) / (after.std(1) / LADDERS**0.5))


# Fifteen moments: by chance, the worst passes 4 once in a thousand.
@pytest.mark.parametrize("variant", [*({"kernel": name} for name in KERNELS), {"textbook": True}], ids=str)
def test_a_sweep_leaves_every_rung_unchanged(variant):
    assert worst_shift(**variant) < 4


def test_crossing_a_seam_leaves_every_rung_unchanged():
    assert worst_shift(step=crossing) < 4


def test_a_wrong_swap_is_caught(monkeypatch):
    right = sweep.log_swap_odds
    monkeypatch.setattr(sweep, "log_swap_odds", lambda betas, ratio: -right(betas, ratio))
    body = sweep._sweeps.__wrapped__
    monkeypatch.setattr(sweep, "_sweeps", sweep.compiled(lambda *args: body(*args)))
    assert worst_shift() > 4

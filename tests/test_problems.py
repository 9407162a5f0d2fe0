import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxev
from jaxev._benchmark import problems
from jaxev._benchmark.problems import SPEED_PROBLEMS

# Each problem's dimension and log Z, as usually quoted.
QUOTED = {
    "gauss10": (10, -10 * np.log(20)),
    "gauss50": (50, -50 * np.log(20)),
    "gauss200": (200, -200 * np.log(20)),
    "banana8": (8, -8 * np.log(40)),
    "mixture10": (10, -10 * np.log(20)),
    "eggbox2": (2, 235.856),
    "shells10": (10, -14.5905),
    "loggamma10": (10, -10 * np.log(60)),
    "loggamma30": (30, -30 * np.log(60)),
    "funnel10": (10, -39.3372),
    "spike20": (20, np.log(101)),
}


@pytest.mark.parametrize("name", SPEED_PROBLEMS)
def test_truth_is_the_quoted_figure(name):
    problem, (dimension, log_z) = SPEED_PROBLEMS[name](), QUOTED[name]
    assert problem.model.flat().dimension == dimension
    assert problem.truth == pytest.approx(log_z, abs=1e-4)


@pytest.mark.parametrize(
    "problem",
    [problems.gauss(2), problems.banana(2), problems.mixture(2), problems.eggbox(), problems.shells(2)],
    ids=["gauss", "banana", "mixture", "eggbox", "shells"],
)
def test_truth_in_a_plane_is_the_mean_likelihood_on_a_grid(problem):
    box = problem.model.prior["x"].base_dist
    axis = box.low + (box.high - box.low) * (np.arange(1500) + 0.5) / 1500
    points = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    log_l = jax.jit(jax.vmap(problem.model.log_likelihood))({"x": points})
    assert special.logsumexp(np.asarray(log_l)) - np.log(len(points)) == pytest.approx(problem.truth, abs=1e-6)


def scipy_loggamma(x):
    g, n = stats.loggamma(1).pdf, stats.norm.pdf
    mixed = (g(x[0] - 10) + g(x[0] + 10)) * (n(x[1] - 10) + n(x[1] + 10)) / 4
    return np.log(mixed * g(x[2:6] - 10).prod() * n(x[6:] - 10).prod())


def scipy_funnel(v, x):
    return stats.norm.logpdf(v) + stats.norm.logpdf(x, 0, np.exp(v)).sum()


def scipy_spike(x):
    return np.log(stats.norm.pdf(x, 0, 0.1).prod() + 100 * stats.norm.pdf(x, 0, 0.01).prod())


@pytest.mark.parametrize(
    ("name", "expected", "point"),
    [
        ("loggamma10", scipy_loggamma, {"x": np.r_[-9.0, -11.0, np.linspace(8, 11, 8)]}),
        ("funnel10", scipy_funnel, {"v": 0.7, "x": np.linspace(-2, 3, 9)}),
        ("spike20", scipy_spike, {"x": np.linspace(-0.04, 0.04, 20)}),
    ],
)
def test_likelihood_is_the_density_that_scipy_gives(name, expected, point):
    assert jax.jit(SPEED_PROBLEMS[name]().model.log_likelihood)(point) == pytest.approx(expected(**point))


@pytest.mark.parametrize("build", [problems.gauss, problems.mixture])
def test_instances_repeat_and_differ(build):
    first, again, other = (build(3, instance).model.log_likelihood({"x": np.ones(3)}) for instance in (0, 0, 1))
    assert first == again != other


def test_rivals_get_a_box_in_logit_coordinates():
    box, x = problems.funnel(3).model.flat(), np.array([0.3, -0.1, 0.2])
    v, *others = (2 * special.expit(x) - 1) * [6, 30, 30]
    assert box.log_likelihood(x) == pytest.approx(scipy_funnel(v, others))
    assert box.log_prior(x) == pytest.approx(stats.logistic.logpdf(x).sum())


def script(name):
    return runpy.run_path(Path(__file__).parents[1] / "benchmarks" / f"{name}.py")


def test_kepler_solver_and_its_derivative():
    solve = script("published")["solve_kepler"]
    anomaly, e = np.meshgrid(np.linspace(-20, 20, 401), [0, 0.3, 0.9, 0.99])
    mean_anomaly = anomaly - e * np.sin(anomaly)
    # Along this tangent the eccentric anomaly and the eccentricity both grow at unit rate.
    tangent = 1 - e * np.cos(anomaly) - np.sin(anomaly), np.ones_like(e)
    values, slopes = jax.jit(lambda *point: jax.jvp(solve, point, tangent))(mean_anomaly, e)
    np.testing.assert_allclose(values, [np.sin(anomaly), np.cos(anomaly)], atol=1e-10)
    np.testing.assert_allclose(slopes, [np.cos(anomaly), -np.sin(anomaly)], atol=1e-7)


def test_missing_data_names_the_file_its_origin_and_the_cure(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXEV_DATA", str(tmp_path))
    with pytest.raises(jaxev.InputError, match=r"sonar/sonar\.csv.*UCI.*JAXEV_DATA"):
        script("published")["PUBLISHED"]["sonar"].build()

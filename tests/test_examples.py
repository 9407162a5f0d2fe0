"""Each example's result, against an answer found another way."""

import importlib.util
import io
import os
from pathlib import Path

import hubble_reference as reference
import matplotlib.pyplot as plt
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import norm

import jaxev
from jaxev.cosmology import measurements

pytestmark = pytest.mark.slow
plt.switch_backend("agg")


def load(name):
    spec = importlib.util.spec_from_file_location(name, Path(__file__).parents[1] / "examples" / f"{name}.py")
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)
    return example


def draw(figure):
    figure.savefig(io.BytesIO())
    plt.close(figure)


def midpoints(low, high, count):
    return low + (high - low) * (np.arange(count) + 0.5) / count


def expansion(z, matter, h, w0=-1.0, wa=0.0):
    radiation = matter / (1 + 25000 * matter * h**2 / reference.T4)
    dark = (1 - matter - radiation) * (1 + z) ** (3 * (1 + w0 + wa)) * np.exp(-3 * wa * z / (1 + z))
    return np.sqrt(radiation * (1 + z) ** 4 + matter * (1 + z) ** 3 + dark)


def comoving(z, *cosmology):
    """In units of c / H0."""
    nodes, weights = reference.legendre(8)
    return z / 2 * sum(w / expansion(z * (x + 1) / 2, *cosmology) for x, w in zip(nodes, weights, strict=True))


def test_the_fitted_offset_is_the_one_that_the_two_values_of_h0_imply():
    example = load("calibration_offset")
    offsets, log_rs, errors = example.fit()
    (ladder, ladder_error), (planck, planck_error) = measurements.SH0ES_H0, reference.posterior("cmb").moments["H0"]
    scale = ladder / planck
    spread = np.hypot(ladder_error, scale * planck_error)
    offset_error = 5 / np.log(10) * spread / ladder
    assert offsets[-1] == pytest.approx(5 * np.log10(scale), abs=offset_error / 10)
    assert log_rs[0] == pytest.approx(reference.log_r("cmb", "sh0es"), abs=4 * errors[0])
    # Two Gaussians with one centre, in a prior that spans 50 km/s/Mpc.
    assert log_rs[-1] == pytest.approx(np.log(50 * scale * norm.pdf(0, 0, spread)), abs=4 * errors[-1])
    draw(example.plot(offsets, log_rs))


def survey_log_rs(example, depth):
    """log R of each of the example's simulations, on a grid over the whole prior."""
    matter, h = (axis.reshape(-1, 1) for axis in np.meshgrid(midpoints(0.05, 0.95, 120), midpoints(0.4, 0.9, 400)))

    def log_likelihoods(depth, truth, noise):
        z = np.linspace(0.05, depth, example.BINS)

        def scaled_moduli(matter, h):
            return 5 * np.log10((1 + z) * comoving(z, matter, h) / h) / (0.01 * (1 + 2 * z**2))

        miss = scaled_moduli(matter, h) - scaled_moduli(truth.Omega_m, truth.h)
        return noise @ miss.T - np.sum(miss**2, axis=1) / 2  # the rest cancels in R

    old = log_likelihoods(example.OLD_DEPTH, example.TRUTH, example.NOISE[:, 0])
    new = log_likelihoods(depth, example.SHIFTED, example.NOISE[:, 1])
    return logsumexp(old + new, axis=1) - logsumexp(old, axis=1) - logsumexp(new, axis=1) + np.log(h.size)


def test_the_survey_design_is_the_one_that_quadrature_finds():
    example = load("survey_design")
    depths, log_rs = example.design()
    best = minimize_scalar(lambda z: survey_log_rs(example, z).mean(), bounds=(0.25, 3), options={"xatol": 0.002})
    assert depths[-1] == pytest.approx(best.x, abs=0.02)
    for step in (0, -1):
        assert log_rs[step] == pytest.approx(survey_log_rs(example, depths[step]), abs=0.05)
    draw(example.plot(depths, log_rs))


@pytest.mark.parametrize("lines", [1, 2, 3])
def test_the_true_number_of_lines_is_recovered(lines):
    example = load("spectral_lines")
    observed = example.simulate(example.CENTRES[:lines], example.HEIGHTS[:lines])
    comparison = example.count_lines(observed)
    assert comparison.reliable
    assert comparison.best == f"N = {lines}"
    draw(example.plot(observed, comparison))


def test_label_switching_counts_once():
    """Against quadrature over both labellings of two lines, under a prior that separates them but has no order."""
    example = load("spectral_lines")
    observed = example.simulate(example.CENTRES[:2], example.HEIGHTS[:2])
    ranges = [(2.7, 3.25), (3.65, 4.2), (0.9, 2.1), (0.4, 1.6)]  # two centres and two heights, around one of the peaks
    *centres, first, second = np.meshgrid(*(midpoints(*ends, 24) for ends in ranges), indexing="ij", sparse=True)
    shapes = [np.exp(-(((example.ENERGY - centre[..., None]) / example.WIDTH) ** 2) / 2) for centre in centres]
    log_l = sum(
        norm.logpdf(y, first * shapes[0][..., pixel] + second * shapes[1][..., pixel], example.NOISE)
        for pixel, y in enumerate(observed)
    )
    prior_volume = (10 - example.WIDTH) ** 2 * (3 - 2 * example.NOISE) ** 2
    log_z = logsumexp(log_l, b=2 * np.prod(np.diff(ranges)) / prior_volume / log_l.size)
    found = jaxev.evidence(example.model(observed, 2))
    assert found.log_z == pytest.approx(log_z, abs=4 * found.error)


def test_the_grid_of_evidences_matches_its_closed_form():
    example = load("evidence_grid")
    (log_zs, errors), exact = example.evidence_grid(), example.closed_form(example.WIDTHS, example.NOISES)
    assert np.all(errors <= 0.05)
    assert np.all(abs(log_zs - exact) < 4 * errors)
    draw(example.plot(log_zs, exact))


@pytest.mark.skipif("JAXEV_DATA" not in os.environ, reason="JAXEV_DATA does not name a folder with the published data")
def test_the_halves_of_the_radon_survey_match_quadrature(monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 2)  # so that flows are compiled ahead too
    table, log_r = load("radon").compare_halves(Path(os.environ["JAXEV_DATA"], "radon", "minnesota.csv"))
    assert table.log_r == pytest.approx(log_r, abs=4 * table.error)
    assert "do not agree" not in table.verdict  # though d is 2 for these data, which would make log S 3.2σ


def desi_marginal(w0, wa):
    """The likelihood's mean over the priors of Ω_m and h r_d, for each wa, up to a constant that the models share."""
    _, observed, whiten = reference.gaussian("bao")
    cosmology = midpoints(0.01, 0.99, 200)[:, None], 0.68, w0, wa[:, None, None]
    z = np.array([measurements.DESI_DR2_ISOTROPIC[0], *(row[0] for row in measurements.DESI_DR2_ANISOTROPIC)])
    across, along = comoving(z, *cosmology), 1 / expansion(z, *cosmology)
    pairs = np.stack([across, along], axis=-1).reshape(*across.shape[:2], -1)
    volume = np.cbrt(z * across**2 * along)
    shape, data = np.concatenate([volume[..., :1], pairs[..., 2:]], axis=-1) @ whiten, observed @ whiten
    # Predictions are proportional to u = 1 / (h r_d), so L is a narrow Gaussian in u, and d(h r_d) = du / u².
    precision = np.sum(shape**2, axis=-1)
    u = shape @ data / precision
    return np.mean(np.exp((precision * u**2 - data @ data) / 2) / np.sqrt(precision) / u**2, axis=-1)


def test_the_dark_energy_bayes_factor_matches_quadrature():
    example = load("dark_energy")
    comparison = example.compare_models()
    nodes, weights = reference.legendre(32)
    w0s = midpoints(-3, 1, 80)
    spans = np.minimum(2, -w0s) + 3  # of wa, from -3 up to its bound or the constraint
    means = [weights @ desi_marginal(w0, span * (nodes + 1) / 2 - 3) / 2 for w0, span in zip(w0s, spans, strict=True)]
    log_b = np.log(np.average(means, weights=spans) / desi_marginal(-1.0, np.zeros(1))[0])
    assert comparison.reliable
    pair = "w0waCDM", "ΛCDM"
    assert comparison.log_bayes_factor(*pair) == pytest.approx(log_b, abs=4 * comparison.error(*pair))
    draw(example.plot(comparison))

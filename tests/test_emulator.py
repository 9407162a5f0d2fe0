"""The emulator against spectra from CAMB that it was not trained on; the example's training/fixture.py makes them."""

from pathlib import Path

import jax
import numpy as np
import pytest

import jaxev
from jaxev.cosmology import age, cmb_spectra, emulator, matter_spectrum
from jaxev.cosmology.box import BOX, has_big_bang, universe

CAMB = dict(np.load(Path(__file__).parent / "fixtures/camb.npz"))
POINTS = [dict(zip(BOX, row, strict=True)) for row in CAMB["points"]]
cmb, matter = jax.jit(cmb_spectra), jax.jit(matter_spectrum)


@pytest.mark.parametrize("index", range(len(CAMB["cmb"])))
def test_a_perfect_survey_to_wmaps_resolution_could_not_tell_the_cmb_from_cambs(index):
    tt, te, ee = (np.asarray(spectrum) for spectrum in cmb(POINTS[index]))
    exact_tt, exact_te, exact_ee = CAMB["cmb"][index].T
    modes, low = 2 * np.arange(2, 2501) + 1, slice(len(te))
    assert np.sum((modes / 2 * (tt / exact_tt - 1) ** 2)[:600]) < 1
    assert np.sum(modes[low] * (te - exact_te[low]) ** 2 / (exact_tt * exact_ee + exact_te**2)[low]) < 1
    assert tt == pytest.approx(exact_tt, rel=0.01)  # a tenth of the best band's error
    assert np.all(modes[low] / 2 * (ee / exact_ee[low] - 1) ** 2 < 1)  # EE only sets the variance of TE


@pytest.mark.parametrize("index", range(len(POINTS)))
def test_the_matter_spectrum_and_the_age_are_cambs_across_the_box(index):
    ratio = np.asarray(matter(POINTS[index], CAMB["k"])) / CAMB["matter"][index]
    assert ratio / ratio.mean() == pytest.approx(1, abs=0.006)  # a tenth of the error of SDSS's best band
    assert ratio.mean() == pytest.approx(1, abs=0.01)  # which moves log L by 0.01 at most, once the bias is free
    assert age(universe(POINTS[index])) == pytest.approx(CAMB["ages"][index], rel=1e-4)


@pytest.mark.parametrize(
    "change", [{"Omega_k": 0.1}, {"Omega_k": -0.1}, {"omega_b": 0.008}, {"tau": 0.8}, {"n_s": 1.3}, {"h": np.nan}]
)
def test_the_cmb_is_nan_outside_its_training_region(change):
    assert all(np.isnan(spectrum).all() for spectrum in cmb(POINTS[0] | change))


def test_the_matter_spectrum_is_nan_outside_its_training_region():
    assert np.isnan(matter(POINTS[0] | {"omega_dm": 0.5}, CAMB["k"])).all()
    assert np.isnan(matter(POINTS[0], np.array([0, 1, 1.1]))).tolist() == [True, False, True]


def test_the_big_bang_is_missing_exactly_where_the_expansion_rate_has_a_zero():
    rng = np.random.default_rng(0)
    p = {"omega_b": 0.005, "omega_dm": rng.uniform(0.01, 0.05, 300), "h": 0.9, "Omega_k": rng.uniform(-0.3, 0.1, 300)}
    cosmology, x = universe(p), np.geomspace(1, 100, 2000)[:, None]
    radiation = cosmology.Omega_m * cosmology.a_eq
    squared = 1 + radiation * (x**4 - 1) + cosmology.Omega_m * (x**3 - 1) + p["Omega_k"] * (x**2 - 1)
    expected = squared.min(axis=0) > 0
    assert 10 < expected.sum() < 290
    assert np.array_equal(has_big_bang(p), expected)


def test_the_weights_are_small():
    assert sum(emulator.weights_path(name).stat().st_size for name in ("cmb", "matter")) < 5e6


@pytest.mark.parametrize("spectrum", [cmb_spectra, lambda p: matter_spectrum(p, 0.1)])
def test_evolving_dark_energy_is_refused(spectrum):
    with pytest.raises(jaxev.InputError, match="cosmological constant"):
        jax.eval_shape(spectrum, POINTS[0] | {"w0": -0.5})


def test_float64_still_works_after_float32():
    with jax.enable_x64(False):
        rough = np.asarray(cmb(POINTS[0]).tt)
    np.testing.assert_allclose(jax.jit(lambda p: cmb_spectra(p).tt)(POINTS[0]), rough, rtol=1e-3)

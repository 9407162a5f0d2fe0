"""The likelihoods that read data files, against check values and their definitions written out in plain NumPy."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from concordance_reference import FOLDER, needs_data
from scipy import integrate, optimize

import jaxev
from jaxev import cosmology
from jaxev.cosmology import Cosmology
from jaxev.cosmology.box import BOX

pytestmark = needs_data

CAMB = dict(np.load(Path(__file__).parent / "fixtures/camb.npz"))
POINTS = [dict(zip(BOX, row, strict=True)) for row in CAMB["points"]]
TT, TE, EE = CAMB["planck2015"].T.astype(float)


@pytest.fixture(scope="module")
def model():
    return cosmology.concordance_2004()


def test_wmap_at_plancks_best_fit():
    wmap = cosmology.wmap1()
    # The check values used Planck's own spectrum. CAMB is good to 0.1%, which moves TT's χ² by 2 and TE's by 0.3.
    assert wmap.chi2_tt(TT) == pytest.approx(1007.6, abs=2)
    assert wmap.chi2_te(TT, TE, EE) == pytest.approx(448.3, abs=0.3)
    assert replace(wmap, te_couplings=np.eye(449)).chi2_te(TT, TE, EE) == pytest.approx(450.3, abs=0.3)


def test_wmap_follows_its_definition():
    multipoles, observed, noise, sky = np.loadtxt(FOLDER / "wmap1/tt_diag.dat").T
    total = TT[:899] + noise
    variance = 2 * total**2 / ((2 * multipoles + 1) * sky**2)
    chi2 = np.sum(((TT[:899] - observed) ** 2 + 2 * (total * np.log((observed + noise) / total)) ** 2) / variance) / 3
    multipoles, observed, _, noise_tt, noise_ee = np.loadtxt(FOLDER / "wmap1/te_diag.dat")[:449].T
    variance = 1.14 * ((TT[:449] + noise_tt) * (EE[:449] + noise_ee) + TE[:449] ** 2) / (2 * multipoles + 1) / 0.85**2
    miss = np.r_[(TE[:449] - observed) / np.sqrt(variance), np.zeros(62)]
    rows = np.split(np.fromfile(FOLDER / "wmap1/te_offdiag_binary.dat"), np.cumsum(np.arange(510, 1, -1)))
    chi2 += miss @ miss + 2 * sum(miss[i] * row @ miss[i + 1 :] for i, row in enumerate(rows))
    assert cosmology.wmap1()(TT, TE, EE) == pytest.approx(-chi2 / 2, abs=1e-8)


def band_errors(experiment):
    return np.sqrt(np.diag(experiment.covariance)) * (experiment.observed + experiment.offsets)


def test_only_the_corrected_cbi_release_returns_the_quoted_errors():
    quoted = np.array([717, 457, 545, 391, 490, 436, 396, 275, 263, 278, 361, 223, 203])
    corrected, withdrawn = cosmology.cbi(), cosmology.cbi("2004")
    assert band_errors(corrected) == pytest.approx(quoted, abs=0.01)
    shortfall = 1 - band_errors(withdrawn) / quoted
    assert [shortfall.min(), shortfall.max()] == pytest.approx([0.08, 0.68], abs=0.005)
    assert withdrawn.windows @ TT == pytest.approx(corrected.windows @ TT, rel=0.01)


@pytest.mark.parametrize(
    ("name", "stem", "first", "calibration", "beams"),
    [
        ("vsa", "vsa2004/windows/VSAF", 1, 0.03, 0),
        ("cbi", "cbi2004/windows/cbi7_wins", 2, 0.026, 0),
        ("acbar", "acbar2004/windows/ACBAR_lge800_", 1, 0.2, np.array([18, 38, 22, 30, 20, 17, 29])),
    ],
)
def test_band_powers_follow_their_definition(name, stem, first, calibration, beams):
    experiment, predicted = getattr(cosmology, name)(), []
    observed, offsets = experiment.observed, experiment.offsets
    for band in first + np.arange(len(observed)):
        multipoles, window = np.loadtxt(FOLDER / f"{stem}{band}").T
        window *= (multipoles + 0.5) / (multipoles + 1)
        power = np.interp(multipoles, np.arange(2, 2501), TT, right=0)
        predicted.append(window @ power / (1 if name == "cbi" else window.sum()))
    total = weight = 0
    for a in np.linspace(-3, 3, 11):
        for b in np.linspace(-3, 3, 11):
            scaled = np.array(predicted) * (1 + a * calibration) * (1 + b * beams / observed)
            miss = np.log(scaled + offsets) - np.log(observed + offsets)
            total += np.exp(-(a**2 + b**2 + miss @ np.linalg.solve(experiment.covariance, miss)) / 2)
            weight += np.exp(-(a**2 + b**2) / 2)
    assert experiment(TT) == pytest.approx(np.log(total / weight), abs=1e-9)
    assert -2 * experiment(TT) < len(observed) + 4 * np.sqrt(2 * len(observed))  # Planck's spectrum fits


def test_dropping_bands_integrates_them_out():
    precision = np.loadtxt(FOLDER / "vsa2004/VSAF_mat.dat").reshape(16, 16)
    schur = precision[8:, 8:] - precision[8:, :8] @ np.linalg.solve(precision[:8, :8], precision[:8, 8:])
    kept = cosmology.vsa().select(slice(8, None))
    assert kept.covariance @ schur == pytest.approx(np.eye(8), abs=1e-9)
    assert kept.observed[0] == 1614.299353


def baryon_free(k, shape):
    """The n_s = 1 spectrum with the transfer function of Eisenstein & Hu."""
    q = k / shape * (2.7255 / 2.7) ** 2
    logarithm = np.log(2 * np.e + 1.8 * q)
    return k * (logarithm / (logarithm + (14.2 + 731 / (1 + 62.5 * q)) * q**2)) ** 2


def test_sdss_fits_a_baryon_free_spectrum():
    galaxies = cosmology.sdss()

    def chi2(shape):
        return np.linalg.lstsq((galaxies.windows @ baryon_free(galaxies.k, shape))[:, None], galaxies.observed)[1][0]

    best = optimize.minimize_scalar(chi2, bounds=(0.1, 0.4))
    assert len(galaxies.observed) == 19
    assert best.x == pytest.approx(0.195, abs=0.005)
    assert best.fun == pytest.approx(16.3, abs=0.05)


@pytest.mark.parametrize(("bias_prior", "exponent"), [("scale-free", -1), ("flat", 0)])
def test_the_galaxy_bias_is_integrated_out(bias_prior, exponent):
    galaxies, squared_bias = cosmology.sdss(bias_prior), np.geomspace(0.01, 100, 20001)
    for power in 3e6 * baryon_free(galaxies.k, 0.2), 1e7 * baryon_free(galaxies.k, 0.15):
        chi2 = np.sum((squared_bias[:, None] * (galaxies.windows @ power) - galaxies.observed) ** 2, axis=1)
        integral = integrate.trapezoid(np.exp(-chi2 / 2) * squared_bias**exponent, squared_bias)
        # The scale-free form is good to the squared fractional error of b², under 1e-3.
        assert galaxies(power) == pytest.approx(np.log(integral / np.sqrt(2 * np.pi)), abs=1e-3)


@pytest.mark.parametrize(
    ("load", "mean", "sd", "chi2"),
    [
        (cosmology.riess2004, 0.304, 0.036, 232.3),
        (lambda: cosmology.riess2004("gold"), 0.313, 0.039, 177.1),
        (cosmology.union3, 0.358, 0.027, 24.0),
        (cosmology.pantheon_plus, 0.332, 0.018, 1402.9),
    ],
    ids=["gold+silver", "gold", "union3", "pantheon_plus"],
)
def test_supernovae_in_a_flat_universe(load, mean, sd, chi2):
    sample, matter = load(), np.linspace(0.1, 0.6, 1001)
    found = np.asarray(jax.jit(jax.vmap(lambda Omega_m: sample.chi2(Cosmology(Omega_m, 0.7))))(matter))
    weights = np.exp((found.min() - found) / 2)
    moments = np.average(matter, weights=weights), np.sqrt(np.cov(matter, aweights=weights, ddof=0))
    assert moments == pytest.approx((mean, sd), abs=6e-4)  # rounding, and 1e-4 for radiation
    assert found.min() == pytest.approx(chi2, abs=0.05)


@pytest.mark.parametrize(
    "universe", [Cosmology(0.15, 0.7, -0.3), Cosmology(0.9, 0.5, 0.3), Cosmology(0.4, 0.6, 0, -0.5, -3)]
)
def test_interpolating_the_supernova_distances_changes_nothing(universe):
    z, moduli, errors = np.loadtxt(FOLDER / "riess2004/sn_data_riess.dat", usecols=(1, 2, 3)).T
    miss, weights = moduli - np.asarray(cosmology.distance_modulus(universe, z, nodes=32)), errors**-2
    deviance = weights @ miss**2 - (weights @ miss) ** 2 / weights.sum() + np.log(weights.sum() / 2 / np.pi)
    assert cosmology.riess2004()(universe) == pytest.approx(-deviance / 2, abs=1e-3)


def test_the_emulated_cmb_likelihood_is_that_of_cambs_spectra(model):
    experiments = cosmology.vsa().select(slice(8, None)), cosmology.cbi(), cosmology.acbar()
    emulated, wmap = jax.jit(model.likelihood["cmb"]), cosmology.wmap1()
    for p, spectra in zip(POINTS, CAMB["cmb"].astype(float), strict=False):
        exact = wmap(*spectra.T) + sum(experiment(spectra[:, 0]) for experiment in experiments)
        assert emulated(p) == pytest.approx(exact, abs=0.5)  # Δχ² = 1
    assert emulated(POINTS[0] | {"Omega_k": 0.2}) == -np.inf


def test_the_2004_likelihoods_are_never_nan_and_have_the_right_gradient(model):
    low, high = np.transpose(list(BOX.values()))
    centre, steps = CAMB["points"][0], np.diag(1e-6 * (high - low))
    points = np.r_[centre + steps, centre - steps, [centre], np.random.default_rng(0).uniform(low, high, (5000, 7))]
    function = jax.value_and_grad(lambda point: model.log_likelihood(dict(zip(BOX, point, strict=True))))
    values, gradients = map(np.asarray, jax.jit(jax.vmap(function))(points))
    assert not np.isnan(values).any()
    assert np.isfinite(gradients[np.isfinite(values)]).all()
    assert gradients[14] @ steps == pytest.approx((values[:7] - values[7:14]) / 2, rel=1e-4)


@pytest.mark.parametrize("extension", ["curvature", "w0wa"])
def test_todays_constraints_cut_out_every_universe_without_distances(extension):
    model, rng = cosmology.concordance_today(extension), np.random.default_rng(0)
    draws = {name: rng.uniform(prior.low, prior.high, 50_000) for name, prior in model.prior.items()}
    assert not np.isnan(jax.jit(jax.vmap(model.log_likelihood))(draws)).any()


@pytest.mark.parametrize(
    "call",
    [
        lambda: cosmology.concordance_2004(bias_prior="log"),
        lambda: cosmology.concordance_2004(cbi_release=2006),
        lambda: cosmology.concordance_today("wCDM"),
        lambda: cosmology.concordance_today(supernovae=["union3", "pantheon_plus"]),
        lambda: cosmology.riess2004("silver"),
    ],
)
def test_an_unknown_choice_is_refused(call):
    with pytest.raises(jaxev.InputError, match="must be one of '"):
        call()


def test_the_number_of_sdss_bands_is_checked():
    assert cosmology.sdss(bands=17).windows.shape == (17, 65)
    with pytest.raises(jaxev.InputError, match="from 2 to 22, not 23"):
        cosmology.concordance_2004(sdss_bands=23)

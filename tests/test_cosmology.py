import itertools

import hubble_reference as reference
import jax
import numpy as np
import pytest
from scipy import integrate, stats

from jaxev import cosmology
from jaxev.cosmology import Cosmology, measurements

UNIVERSES = {
    "flat": Cosmology(0.31, 0.68),
    "open": Cosmology(0.25, 0.7, Omega_k=0.2),
    "closed": Cosmology(0.4, 0.6, Omega_k=-0.1),
    "nearly flat": Cosmology(0.3, 0.7, Omega_k=1e-3),
    "w0wa": Cosmology(0.35, 0.64, w0=-0.45, wa=-1.7),
    "everything": Cosmology(0.3, 0.7, -0.02, -1.2, 0.5),
}
REDSHIFTS = np.array([1e-3, 0.5, 2.33, 10, 1090])
BOX = np.array(list(itertools.product(*np.geomspace(reference.LOW, reference.HIGH, 7).T)))


def scipy_rate(universe, z):
    matter, h, curvature, w0, wa = universe
    radiation = matter / (1 + 25000 * matter * h**2 / reference.T4)
    dark = (1 - matter - radiation - curvature) * (1 + z) ** (3 * (1 + w0 + wa)) * np.exp(-3 * wa * z / (1 + z))
    return np.sqrt(radiation * (1 + z) ** 4 + matter * (1 + z) ** 3 + curvature * (1 + z) ** 2 + dark)


def scipy_distances(universe, z):
    unit = reference.C / (100 * universe.h)
    radial = integrate.quad(lambda z: 1 / scipy_rate(universe, z), 0, z, epsabs=0, epsrel=1e-11, limit=200)[0]
    across = unit * radial * np.sinc(np.sqrt(-universe.Omega_k + 0j) * radial / np.pi).real
    along = unit / scipy_rate(universe, z)
    return {
        "expansion_rate": scipy_rate(universe, z),
        "hubble_distance": along,
        "comoving_distance": unit * radial,
        "transverse_distance": across,
        "angular_diameter_distance": across / (1 + z),
        "luminosity_distance": across * (1 + z),
        "distance_modulus": 5 * np.log10(across * (1 + z) * 1e5),
        "volume_distance": np.cbrt(z * across**2 * along),
    }


def named(points):
    return dict(zip(("omega_b", "omega_dm", "h"), points.T, strict=True))


@pytest.mark.parametrize("universe", UNIVERSES.values(), ids=UNIVERSES)
def test_distances_agree_with_adaptive_quadrature(universe):
    expected = [scipy_distances(universe, z) for z in REDSHIFTS]
    found = jax.jit(lambda z: {name: getattr(cosmology, name)(universe, z) for name in expected[0]})(REDSHIFTS)
    for name, values in found.items():
        np.testing.assert_allclose(values, [row[name] for row in expected], rtol=3e-6, err_msg=name)


@pytest.mark.parametrize("universe", [UNIVERSES["flat"], UNIVERSES["everything"]], ids=["flat", "everything"])
def test_gradients_agree_with_finite_differences(universe):
    def distance(step):
        return scipy_distances(Cosmology(*np.add(universe, step)), 2.0)["transverse_distance"]

    expected = [(distance(step) - distance(-step)) / 2e-5 for step in 1e-5 * np.eye(5)]
    np.testing.assert_allclose(jax.jit(jax.grad(cosmology.transverse_distance))(universe, 2.0), expected, rtol=1e-6)


def test_second_derivative_is_smooth_through_flatness():
    bend = jax.hessian(lambda curvature: cosmology.transverse_distance(Cosmology(0.3, 0.7, curvature), 2.0))
    curvatures, step = np.array([-0.01, 0, 0.01]), 1e-3
    distance = np.vectorize(lambda curvature: scipy_distances(Cosmology(0.3, 0.7, curvature), 2)["transverse_distance"])
    expected = (distance(curvatures + step) - 2 * distance(curvatures) + distance(curvatures - step)) / step**2
    np.testing.assert_allclose(jax.jit(jax.vmap(bend))(curvatures), expected, rtol=1e-4)


def test_unused_options_add_no_code():
    traced = jax.make_jaxpr(lambda Omega_m: cosmology.transverse_distance(Cosmology(Omega_m, 0.7), 1.0))(0.3)
    assert not {"exp", "log", "pow", "sin", "sinh"} & {equation.primitive.name for equation in traced.eqns}


def test_redshifts_may_have_any_shape_and_be_zero():
    distances = cosmology.luminosity_distance(UNIVERSES["flat"], np.zeros((2, 3), int))
    np.testing.assert_array_equal(distances, np.zeros((2, 3)), strict=True)


def test_cmb_distance_parameters_are_accurate_over_the_whole_prior():
    def predict(omega_b, omega_dm, h):
        return cosmology.cmb_distance_parameters(Cosmology((omega_b + omega_dm) / h**2, h), omega_b)

    found = np.transpose(jax.jit(jax.vmap(predict))(*BOX.T))
    np.testing.assert_allclose(found, reference.predict("cmb", BOX)[:, :2], rtol=1e-6)


@pytest.mark.parametrize("dataset", reference.DATASETS)
def test_likelihoods_equal_the_independent_ones_and_have_finite_gradients(dataset):
    points = np.vstack([BOX, reference.cubature(reference.DATASETS, outer=3, inner=3)[0]])
    likelihood = cosmology.hubble_tension().likelihood[dataset]
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(likelihood)))(named(points))
    expected = reference.log_likelihood([dataset], points)
    np.testing.assert_allclose(values, expected, rtol=1e-4, atol=1e-3)
    np.testing.assert_allclose(values[len(BOX) :], expected[len(BOX) :], atol=1e-3)
    assert np.isfinite(list(gradients.values())).all()


def test_demo_has_the_reference_prior_and_derives_the_familiar_parameters():
    model = cosmology.hubble_tension()
    assert model.datasets == reference.DATASETS
    bounds = {name: [prior.low, prior.high] for name, prior in model.prior.items()}
    np.testing.assert_equal(bounds, named(np.array([reference.LOW, reference.HIGH])))
    assert model.derived({"omega_b": 0.025, "omega_dm": 0.1, "h": 0.5}) == {"Omega_m": 0.5, "H0": 50}


@pytest.mark.parametrize(
    ("dataset", "name", "mean", "error"),
    [
        ("bao", "Omega_m", 0.2975, 0.0086),
        ("bao", "h_r_d", 101.54, 0.73),
        ("cmb", "h", 0.674, 0.006),
        ("cmb", "Omega_m", 0.316, 0.0084),
        ("cmb", "omega_b", 0.02236, 0.00015),
        ("sh0es", "H0", 73.04, 1.04),
    ],
)
def test_each_dataset_alone_gives_its_published_parameters(dataset, name, mean, error):
    assert reference.posterior(dataset).moments[name] == pytest.approx((mean, error), abs=error / 10)


@pytest.mark.parametrize("datasets", [("bao",), ("bao", "sh0es"), reference.DATASETS])
def test_reference_integration_has_converged(datasets):
    usual, finer = reference.posterior(*datasets), reference.posterior(*datasets, outer=36, inner=11)
    assert (usual.log_z, usual.mean_log_l) == pytest.approx((finer.log_z, finer.mean_log_l), abs=1e-3)


@pytest.mark.parametrize("compression", ["curved", "wcdm"])
def test_the_extended_distance_priors_are_the_gaussians_of_their_tables(compression):
    mean, errors, (r_l, r_b, l_b) = measurements.PLANCK2018_EXTENDED[compression]
    correlations = [[1, r_l, r_b], [r_l, 1, l_b], [r_b, l_b, 1]]
    universe = cosmology.Cosmology(0.316, 0.674)
    pulls = (np.array([*cosmology.cmb_distance_parameters(universe, 0.0224), 0.0224]) - mean) / errors
    expected = stats.multivariate_normal.logpdf(pulls, cov=correlations) - np.log(errors).sum()
    assert cosmology.planck2018_distance_priors(universe, 0.0224, compression) == pytest.approx(expected)

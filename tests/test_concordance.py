"""The examples on real data, against importance sampling and published constraints."""

import runpy
from dataclasses import replace
from pathlib import Path

import concordance_reference as reference
import jax
import numpy as np
import pytest
from scipy.stats import multivariate_t
from test_examples import draw

import jaxev
from jaxev.cosmology import cmb_likelihood, concordance_2004, concordance_today, planck2018_distance_priors, wmap1
from jaxev.cosmology.box import universe
from jaxev.cosmology.concordance import small_scale_experiments

pytestmark = [pytest.mark.slow, reference.needs_data]


def example(name):
    return runpy.run_path(Path(__file__).parents[1] / "examples" / f"{name}.py")


@pytest.fixture(scope="module")
def table():
    return jaxev.consistency(example("concordance_2004/model")["model"])


@pytest.fixture(scope="module")
def sampler():
    return reference.Reference(concordance_2004())


@pytest.fixture(scope="module")
def sampled(sampler):
    return sampler.log_evidences()


def test_the_2004_table_matches_importance_sampling(table, sampled):
    assert table.reliable
    for row in reference.ROWS:
        log_r, error = reference.log_r(sampled, row)
        assert table[row].error <= 0.1
        assert table[row].log_r == pytest.approx(log_r, abs=4 * np.hypot(error, table[row].error))
    figures = example("concordance_2004/figures")
    draw(figures["posteriors"](table))
    draw(figures["beside_the_paper"](table))


def test_reweighting_gives_the_shifts_that_a_new_integration_does(table, sampler, sampled):
    choices, whole = example("concordance_2004/choices"), concordance_2004()
    reweighted = dict(choices["choices"](table))
    wmap = wmap1()
    no_largest = cmb_likelihood(
        replace(wmap, tt_modes=wmap.tt_modes * (np.arange(2, 901) > 3)), small_scale_experiments()
    )
    variants = {
        "Bias prior flat in b²": concordance_2004(bias_prior="flat"),
        "CBI of March 2004": concordance_2004(cbi_release="2004"),
        "WMAP without TT at l = 2, 3": jaxev.Model(
            whole.prior, whole.likelihood | {"cmb": no_largest}, whole.constraint
        ),
        "Both cuts": jaxev.Model(
            whole.prior, whole.likelihood, lambda p: whole.constraint(p) & choices["both_cuts"](whole.derived(p))
        ),
    }
    for name, model in variants.items():
        direct = reference.Reference(model, sampler.parts).log_evidences()
        for row, shift, error in zip(reference.ROWS, *reweighted[name], strict=True):
            (new, new_error), (old, old_error) = reference.log_r(direct, row), reference.log_r(sampled, row)
            assert shift == pytest.approx(new - old, abs=4 * np.linalg.norm([error, new_error, old_error])), name


def test_each_posterior_agrees_with_published_constraints():
    for title, (model, published) in example("concordance_2004/published")["cases"]().items():
        summary = jaxev.evidence(model).summary()
        for name, (value, error) in published.items():
            other_data = "WMAP alone" in title or "2dFGRS" in title
            tolerance = 2 * np.hypot(error, summary[name].sd) if other_data else error
            assert summary[name].mean == pytest.approx(value, abs=tolerance), (title, name)


def importance_sampled(model, evidence, count=200_000):
    """log Z and its error. The run's samples only place the proposal."""
    rng, names = np.random.default_rng(0), list(model.prior)
    low, high = np.transpose([(prior.low, prior.high) for prior in model.prior.values()])
    samples = np.array([evidence.samples[name] for name in names])
    proposal = multivariate_t(samples.mean(axis=1), np.cov(samples), 4)
    points = proposal.rvs(count, rng)
    log_l = jax.jit(jax.vmap(lambda x: model.log_likelihood(dict(zip(names, x, strict=True)), evidence.datasets)))
    mass = np.mean(log_l(rng.uniform(low, high, (count, len(names)))) > -np.inf)
    inside = np.all((points > low) & (points < high), axis=1)
    log_w = np.where(inside, log_l(points), -np.inf) - proposal.logpdf(points) - np.log(mass * np.prod(high - low))
    w = np.exp(log_w - log_w.max())
    return np.log(w.mean()) + log_w.max(), np.sqrt((w.var() / w.mean() ** 2 + 1 / mass - 1) / count)


@pytest.mark.parametrize("extension", ["none", "curvature", "w0wa"])
def test_todays_evidences_match_importance_sampling(extension):
    today = example("concordance_today")
    if extension == "none":
        found = today["consistency_table"](extension, "union3")
    else:  # the other rows take minutes, and only these evidences are checked
        found = jaxev.consistency(concordance_today(extension), subsets=[(today["WITHOUT_SH0ES"], "sh0es")])
    assert found.reliable
    for datasets in today["WITHOUT_SH0ES"], found.datasets:
        evidence = found.evidence(*datasets)
        log_z, error = importance_sampled(concordance_today(extension), evidence)
        assert evidence.log_z == pytest.approx(log_z, abs=4 * np.hypot(error, evidence.error))
    if extension == "w0wa":  # DESI's own figures, which use the whole CMB spectrum
        summary = found.evidence(*today["WITHOUT_SH0ES"]).summary()
        assert summary["w0"].mean == pytest.approx(-0.667, abs=0.088)
        assert summary["wa"].mean == pytest.approx(-1.09, abs=0.29)


def test_models_with_different_distance_priors_are_not_compared():
    with pytest.raises(jaxev.InputError, match=r"different data.*compression='curved'"):
        jaxev.compare({extension: concordance_today(extension) for extension in ("none", "curvature")})


@pytest.mark.parametrize(("extension", "suited"), [("none", "flat"), ("curvature", "curved"), ("w0wa", "flat")])
def test_each_extension_has_its_own_distance_priors_unless_told_otherwise(extension, suited):
    point = {"omega_b": 0.0224, "omega_dm": 0.1205, "h": 0.675}
    nested = point | {"none": {}, "curvature": {"Omega_k": 0.0}, "w0wa": {"w0": -1.0, "wa": 0.0}}[extension]
    for chosen, expected in [(None, suited), ("flat", "flat")]:
        log_l = concordance_today(extension, compression=chosen).likelihood["cmb"](nested)
        assert log_l == pytest.approx(planck2018_distance_priors(universe(point), point["omega_b"], expected))

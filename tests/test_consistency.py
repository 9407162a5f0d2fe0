import math

import hubble_reference
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax.scipy.stats import multivariate_normal, norm
from scipy import stats

import jaxev


def lines(rows, values, width, prior_width=1.0, offset=0.0):
    """Each dataset measures one linear function of two parameters. A third parameter is never read."""

    def dataset(row, value):
        return lambda p: norm.logpdf(value, p["x"] @ np.asarray(row, float), width) + offset

    prior = {"x": dist.Normal(0.0, prior_width).expand([2]), "idle": dist.Gamma(0.001, 0.001)}
    return jaxev.Model(prior, {name: dataset(*pair) for name, *pair in zip("abc", rows, values, strict=False)})


def two_measurements(prior, first, second):
    datasets = {"a": lambda p: norm.logpdf(p["x"], *first), "b": lambda p: norm.logpdf(p["x"], *second)}
    return jaxev.consistency(jaxev.Model({"x": prior}, datasets))


@pytest.mark.parametrize(("first", "second"), [((3.0, 0.1), (14.0, 2.0)), ((1.0, 0.1), (20.0, 4.0))])
def test_a_conflict_with_the_prior_is_not_called_agreement_and_a_wider_prior_shows_the_tension(first, second):
    narrow = two_measurements(dist.Normal(0.0, 1.0), first, second)
    assert narrow.overall.fit_sigma == pytest.approx((second[0] - first[0]) / math.hypot(first[1], second[1]), abs=0.01)
    assert "the best fits do not" in narrow.verdict
    assert "do not agree" in two_measurements(dist.Normal(0.0, 100.0), first, second).verdict


@pytest.mark.parametrize(("second", "noted"), [(1.6, True), (1.1, False)])
def test_a_bound_that_holds_a_dataset_far_from_its_own_peak_is_named(second, noted):
    r = two_measurements(dist.Uniform(0.0, 1.0), (0.98, 0.02), (second, 0.1))
    assert any("bound holds 'x' in b at least 3σ" in sentence for sentence in r.report().sentences) == noted


def closed_form(rows, values, width, prior_width=1.0):
    """log Z, the posterior mean of log L and twice its variance."""
    rows, values = np.array(rows, float), np.array(values)
    signal, noise = prior_width**2 * rows @ rows.T, width**2 * np.eye(len(rows))
    gain = signal @ np.linalg.inv(signal + noise)
    residual = (values - gain @ values) / width
    mean = -(residual @ residual + np.trace(gain)) / 2 - len(rows) * math.log(width * (2 * math.pi) ** 0.5)
    return np.array(
        [
            stats.multivariate_normal.logpdf(values, cov=signal + noise),
            mean,
            np.trace(gain @ gain) + 2 * residual @ gain @ residual,
        ]
    )


def contrast(rows, values, *rest):
    return closed_form(rows, values, *rest) - sum(
        closed_form([r], [v], *rest) for r, v in zip(rows, values, strict=True)
    )


SAME = [[1, 0], [1, 0]]


def test_two_measurements_match_their_closed_forms():
    r = jaxev.consistency(lines(SAME, [0.2, -0.2], 0.1), prior_odds=3)
    log_r, log_s, minus_d = contrast(SAME, [0.2, -0.2], 0.1)
    assert log_r == pytest.approx(-1.9969, abs=1e-4)
    assert r.reliable
    assert r.error <= 0.05
    assert r.log_r == pytest.approx(log_r, abs=4 * r.error)
    assert r.gaussian_log_r == pytest.approx(log_r, abs=1e-6)
    assert r.gaussian_reliable
    assert r.delta_chi2 == pytest.approx(8)
    assert r.volume_term == pytest.approx(log_r + 4, abs=4 * r.error)
    assert r.log_s == pytest.approx(log_s, abs=4 * r.log_s_error)
    assert r.information == pytest.approx(log_r - log_s, abs=4 * r.information_error)
    assert r.d == pytest.approx(-minus_d, abs=4 * r.d_error)
    assert r.p == pytest.approx(stats.chi2.sf(-minus_d - 2 * log_s, -minus_d), abs=4 * r.p_error)
    assert r.sigma == pytest.approx(stats.norm.isf(r.p / 2))
    assert r.odds == pytest.approx(3 * math.exp(r.log_r))
    assert r["b", "a"].log_r == pytest.approx(
        r.evidence("a", "b").log_z - r.evidence("a").log_z - r.evidence("b").log_z
    )
    assert min(z.effective_samples for z in r.evidences.values()) >= 4000
    assert r.parameters == (("x",), {}, ("idle",))
    assert "independent" in str(r)


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_huge_evidences_do_not_overflow(offset):
    r = jaxev.consistency(lines(SAME, [0.2, -0.2], 0.1, offset=offset))
    assert math.log(r.odds) == pytest.approx(-1.9969, abs=4 * r.error)


def test_a_wide_prior_does_not_hide_a_tension():
    r = jaxev.consistency(lines(SAME, [0.3, -0.3], 0.1, 1e5))
    assert r.log_r > 4
    assert r.sigma == pytest.approx(0.6 / 0.02**0.5, abs=4 * r.sigma_error)
    assert "do not agree" in r.verdict
    assert "positive" in r.verdict
    assert r.to_dict()["corrected_sigma"] == pytest.approx(r.sigma, abs=r.sigma_error)


def test_an_enormous_tension_keeps_a_finite_sigma():
    r = jaxev.consistency(lines(SAME, [5.0, -5.0], 0.1, 1e3))
    assert r.sigma == pytest.approx(10 / 0.02**0.5, rel=0.01)
    assert "1:" in str(r)


def test_datasets_that_share_no_direction_have_no_sigma():
    r = jaxev.consistency(lines([[1, 0], [0, 1]], [0.5, -0.5], 0.1))
    assert r.log_r == pytest.approx(0, abs=4 * r.error)
    assert math.isnan(r.sigma)
    assert "do not test each other" in r.verdict
    assert r.to_dict()["corrected_sigma"] is None


def test_three_datasets_can_agree_in_pairs_and_clash_together():
    rows, values = [[1, 0], [0, 1], [1, 1]], [0.0, 0.0, 1.5]
    r = jaxev.consistency(lines(rows, values, 0.1, 3.0))
    for i, j in [(0, 1), (0, 2), (1, 2)]:
        pair = r["abc"[i], "abc"[j]]
        assert pair.log_r == pytest.approx(
            contrast([rows[i], rows[j]], [values[i], values[j]], 0.1, 3.0)[0], abs=4 * pair.error
        )
        assert pair.log_r > -4 * pair.error
    assert r.log_r == pytest.approx(contrast(rows, values, 0.1, 3.0)[0], abs=4 * r.error)
    assert r.log_r < -30
    assert r[("a", "b"), "c"].log_r == pytest.approx(r.log_r - r["a", "b"].log_r)
    assert len(r.ratios) == len(r.evidences) == 7
    assert "No pair clashes" in r.verdict

    chosen = jaxev.consistency(lines(rows, values, 0.1, 3.0), subsets=[("c", ("b", "a"))])
    assert set(chosen.evidences) == {("a", "b"), ("c",), ("a", "b", "c")}
    with pytest.raises(jaxev.InputError, match="not computed"):
        chosen["a", "b"]


def test_a_nuisance_parameter_does_not_hide_the_tension():
    prior = {"theta": dist.Uniform(-5, 5), "delta": dist.Normal(0, 0.1)}
    datasets = {
        "a": lambda p: norm.logpdf(0, p["theta"], 0.1),
        "b": lambda p: norm.logpdf(1, p["theta"] + p["delta"], 0.1),
    }
    r = jaxev.consistency(jaxev.Model(prior, datasets))
    assert r.delta_chi2 == pytest.approx(100 / 3)
    assert r.log_r == pytest.approx(math.log(10) + stats.norm.logpdf(1, 0, 0.03**0.5), abs=4 * r.error)
    assert r.sigma == pytest.approx((100 / 3) ** 0.5, abs=4 * r.sigma_error)
    assert "pull on the prior of 'delta'" in str(r)
    assert r.parameters.own == {"b": ("delta",)}
    assert stats.kstest(r.evidence("a").samples["delta"], stats.norm(0, 0.1).cdf).pvalue > 1e-4


@pytest.mark.parametrize(("gap", "centred"), [(6.0, False), (6.0, True), (1.0, False)])
def test_an_offset_that_dominates_the_error_gives_the_tension_that_integrating_it_out_would(gap, centred):
    def prior():
        x = numpyro.sample("x", dist.Uniform(-20, 20).expand([4]))
        numpyro.sample("offset", dist.Normal(x[0] * centred, 1))

    def second(p):
        shifted = p["offset"] + p["x"][0] * (not centred)
        return norm.logpdf(gap, shifted, 0.1) + norm.logpdf(0, p["x"][1:], 0.1).sum()

    r = jaxev.consistency(jaxev.Model(prior, {"a": lambda p: norm.logpdf(0, p["x"], 0.1).sum(), "b": second}))
    assert r.tested.d == pytest.approx(4, abs=4 * r.tested.d_error)
    assert r.sigma == pytest.approx(stats.norm.isf(stats.chi2.sf(gap**2 / 1.02, 4) / 2), abs=4 * r.sigma_error)
    assert r.verdict.startswith("The datasets do not agree" if gap > 3 else "The datasets agree")


def test_a_log_normal_nuisance_gives_the_tension_that_its_logarithm_would():
    datasets = {
        "a": lambda p: norm.logpdf(0, p["x"], 0.15),
        "b": lambda p: norm.logpdf(-6, p["x"] + jnp.log(p["c"]), 0.15),
    }
    r = jaxev.consistency(jaxev.Model({"x": dist.Normal(0, 1000), "c": dist.LogNormal(0, 1.5)}, datasets))
    assert r.sigma == pytest.approx(6 / math.hypot(1.5, 0.15, 0.15), abs=4 * r.sigma_error)


def test_a_common_pull_against_the_prior_hides_no_tension():
    def measuring(x):
        return lambda p: norm.logpdf(x, p["x"] + 10 * p["w"]) + norm.logpdf(6, p["w"])

    prior = {"x": dist.Uniform(-5000, 5000), "w": dist.Normal()}
    r = jaxev.consistency(jaxev.Model(prior, {"a": measuring(0.0), "b": measuring(6.0)}))
    assert r.sigma < 2
    assert r.widest_shift.parameters == ("x", "w")
    # χ² is 18, and the test has a tenth of the false alarms. The quantiles of 4,000 samples leave an error of 0.12.
    assert r.corrected_sigma == pytest.approx(stats.norm.isf(10 * stats.chi2.sf(18, 2) / 2), abs=4 * 0.12)
    assert "Do not quote σ" in str(r)


@pytest.mark.slow
@pytest.mark.parametrize(("scatter", "opening"), [(6.0, "The datasets do not agree"), (1.2, "The datasets agree")])
def test_nor_do_latent_effects_hide_one_in_their_scatter(scatter, opening):
    """The F test gives 4.1σ and 0.5σ."""

    def prior():
        numpyro.sample("mu", dist.Normal(0, 10))
        s = numpyro.sample("s", dist.LogUniform(0.01, 100))
        for name in "uv":
            numpyro.sample(name, dist.Normal(0, s).expand([8]))

    def survey(name, scatter):
        effects = scatter * stats.norm.ppf((np.arange(8) + 0.5) / 8)
        return lambda p: norm.logpdf(1, p["mu"], 0.1) + norm.logpdf(effects, p[name], 0.1).sum()

    r = jaxev.consistency(jaxev.Model(prior, {"a": survey("u", 1.0), "b": survey("v", scatter)}))
    assert r.verdict.startswith(opening)


def labs(first, second, gap):
    """Each measures its own sum of x[0] and the offsets c, and x[1] too."""

    def lab(value, offsets):
        def log_like(p):
            x, c = (p["all"][:2], p["all"][2:]) if "all" in p else (p["x"], p["c"])
            return norm.logpdf(value, x[0] + c @ np.array(offsets), 0.1) + norm.logpdf(1, x[1], 0.1)

        return log_like

    return {"a": lab(0, first), "b": lab(gap, second)}


@pytest.mark.parametrize(("first", "second", "gap"), [([1, 0], [0, 1], 7), ([1, 0], [-1, 0], 10), ([1, 0], [0, 1], 1)])
def test_nor_do_offsets_in_an_array_that_both_datasets_read(first, second, gap):
    prior = {"x": dist.Normal(0, 1000).expand([2]), "c": dist.Normal().expand([2])}
    r = jaxev.consistency(jaxev.Model(prior, labs(first, second, gap)))
    chi2 = gap**2 / (np.sum(np.subtract(first, second) ** 2) + 0.02)
    assert r.tested.nuisances == ("c",)
    assert r.sigma == pytest.approx(stats.norm.isf(stats.chi2.sf(chi2, 2) / 2), abs=4 * r.sigma_error)


def test_nor_do_offsets_in_one_array_with_the_shared_parameters():
    r = jaxev.consistency(jaxev.Model({"all": dist.Normal(0, np.array([1e3, 1e3, 1, 1]))}, labs([1, 0], [0, 1], 7)))
    assert r.sigma == pytest.approx(stats.norm.isf(stats.chi2.sf(49 / 2.02, 2) / 2), abs=4 * r.sigma_error)


def with_nuisances(kind):
    """A shared parameter at 2.5σ. Each dataset also measures 20 parameters of its own, which cancel in the tension."""
    random = np.random.default_rng(0)

    def dataset(name, value):
        counts, (y, coupling), mixing = (
            random.poisson(12, 20),
            random.normal(size=(2, 20)),
            random.normal(size=(20, 20)),
        )
        own = {
            "plain": lambda p: norm.logpdf(y, p[name], 0.1),
            "coupled": lambda p: norm.logpdf(y, mixing @ p[name] + coupling * p["x"]),
            "skewed": lambda p: dist.Poisson(p[name]).log_prob(counts),
        }[kind]
        return lambda p: norm.logpdf(value, p["x"]) + own(p).sum()

    own = (dist.LogUniform(0.1, 1e3) if kind == "skewed" else dist.Normal(0, 1e4)).expand([20])
    return jaxev.Model(
        {"x": dist.Normal(0, 1e3), "a": own, "b": own}, {"a": dataset("a", 0), "b": dataset("b", 2.5 * 2**0.5)}
    )


@pytest.mark.parametrize("kind", ["plain", *(pytest.param(k, marks=pytest.mark.slow) for k in ("coupled", "skewed"))])
def test_many_nuisance_parameters_do_not_erase_sigma(kind):
    r = jaxev.consistency(with_nuisances(kind))
    assert abs(r.sigma - 2.5) < 4 * r.sigma_error < 0.4
    assert r.d == pytest.approx(1, abs=4 * r.d_error)
    assert "mild tension" in r.verdict


def test_a_constraint_is_divided_out_and_a_shared_zero_region_is_reported():
    prior = {"x": dist.Uniform(0, 1)}
    constrained = jaxev.Model(prior, dict.fromkeys("abc", lambda p: jnp.log(p["x"])), lambda p: p["x"] < 0.2)
    r = jaxev.consistency(constrained, subsets=[("a", "b", "c")])
    assert r.log_r == pytest.approx(math.log(2), abs=4 * r.error)
    assert "zero likelihood" not in str(r)

    walled = jaxev.Model(prior, dict.fromkeys("ab", lambda p: jnp.where(p["x"] < 0.2, 0, -jnp.inf)))
    r = jaxev.consistency(walled)
    assert r.log_r == pytest.approx(math.log(5), abs=4 * r.error)
    assert r.support_shift == pytest.approx(math.log(5), abs=4 * (3 * 4 / 512) ** 0.5)
    assert "Regions of zero likelihood move log R" in str(r)


def test_an_unreliable_evidence_carries_through_to_the_ratio():
    with pytest.warns(jaxev.JaxevWarning):
        r = jaxev.consistency(lines(SAME, [0.2, -0.2], 0.1), max_evaluations=20_000)
    assert not r.reliable
    assert not r["a", "b"].reliable
    assert "no verdict" in str(r)


@pytest.mark.parametrize(
    ("count", "subsets", "message"),
    [
        (1, None, "at least two"),
        (2, ["0", "1"], "two or more"),
        (2, [("0", "x")], "no dataset 'x'"),
        (2, [("0", ("0", "1"))], "twice"),
        (40, None, "limit is 600"),
    ],
)
def test_bad_comparisons_are_refused(count, subsets, message):
    with pytest.raises(jaxev.InputError, match=message):
        jaxev.consistency(jaxev.Model({}, {str(i): lambda p: 0.0 for i in range(count)}), subsets=subsets)


def test_the_demo_matches_an_independent_integration_and_the_published_parameters():
    r = jaxev.consistency(jaxev.cosmology.hubble_tension())
    assert r.reliable
    for ratio in r:
        assert ratio.error <= 0.05
        assert ratio.log_r == pytest.approx(hubble_reference.log_r(*ratio.groups), abs=4 * ratio.error)
        assert ratio.log_s == pytest.approx(hubble_reference.log_s(*ratio.groups), abs=4 * ratio.log_s_error)
    for dataset, name, mean, error in [
        ("bao", "Omega_m", 0.2975, 0.0086),
        ("cmb", "h", 0.674, 0.006),
        ("sh0es", "H0", 73.04, 1.04),
    ]:
        samples = r.evidence(dataset).samples[name]
        assert samples.mean() == pytest.approx(mean, abs=0.2 * error)
        assert samples.std() == pytest.approx(error, rel=0.1)
    assert not r["bao", "cmb"].gaussian_reliable
    assert "not to be trusted" in str(r)


def test_the_corrected_formula_for_equal_covariances_matches_direct_integration():
    covariance, half_width, offset = np.array([[0.04, 0.01], [0.01, 0.02]]), 3.0, np.array([0.3, -0.1])
    axis = (np.arange(300) + 0.5) / 50 - half_width
    first, second = (
        stats.multivariate_normal.pdf(np.dstack(np.meshgrid(axis, axis)), mean, covariance)
        for mean in (0 * offset, offset)
    )
    direct = math.log((first * second).mean() / first.mean() / second.mean())
    delta_chi2 = offset @ np.linalg.solve(2 * covariance, offset)
    assert math.log(half_width**2 / (math.pi * np.linalg.det(covariance) ** 0.5)) - delta_chi2 / 2 == pytest.approx(
        direct
    )

    datasets = {
        str(mean): lambda p, mean=mean: multivariate_normal.logpdf(p["x"], mean, covariance)
        for mean in (0 * offset, offset)
    }
    r = jaxev.consistency(jaxev.Model({"x": dist.Uniform(-half_width, half_width).expand([2])}, datasets))
    assert (r.gaussian_log_r, r.delta_chi2) == pytest.approx((direct, delta_chi2), abs=1e-3)
    assert r.log_r == pytest.approx(direct, abs=4 * r.error)

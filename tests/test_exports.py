import dataclasses
import html
import re
import shutil
import subprocess
import sys

import anesthetic.tension
import arviz
import getdist
import numpy as np
import pytest
from matplotlib.mathtext import MathTextParser
from pytest import approx  # noqa: PT013
from results import EVERY_KIND, OWN, A, B, X, joint, measurements, unreliable

import jaxev
from jaxev._display.table import Report, to_scale

EXPORTS = {
    "to_arviz": "arviz",
    "to_anesthetic": "anesthetic",
    "to_anesthetic_stats": "anesthetic",
    "to_getdist": "getdist",
}


def test_arviz_sees_each_ladder_as_a_chain():
    z, data = joint(), joint().to_arviz()
    posterior, rows = data["posterior"], len(z.log_likelihood) // 64
    assert set(posterior.data_vars) == {"x_y", "w", OWN, "unused", "fixed", "chain_"}
    np.testing.assert_array_equal(posterior["w"][1], z.samples["w"][rows : 2 * rows])
    assert posterior.attrs["log_z"] == z.log_z
    assert float(arviz.rhat(data, var_names=["x_y"])["x_y"]) < 1.02


def test_anesthetic_gets_the_samples():
    z, samples = joint(), joint().to_anesthetic()
    assert samples["w[1]"].mean() == approx(z.samples["w"][:, 1].mean())
    np.testing.assert_array_equal(samples.logL, z.log_likelihood)
    assert samples.plot_1d([X, OWN], kind="hist_1d").iloc[0].figure.draw_without_rendering() is None


def test_anesthetics_tension_statistics_agree_with_ours():
    r = measurements()
    theirs = anesthetic.tension.tension_stats(
        *(r.evidence(*group).to_anesthetic_stats() for group in ([A, B], [A], [B]))
    )
    exact = {"logR": (r.log_r, r.error), "logS": (r.log_s, r.log_s_error), "d_G": (r.d, r.d_error)}
    for name, ours in (exact | {"I": (r.information, r.information_error)}).items():
        assert (theirs[name].mean(), np.std(theirs[name].to_numpy(), ddof=1)) == approx(ours)
    for name, ours, error in ("p", r.p, r.p_error), ("sigma", r.sigma, r.sigma_error):
        assert theirs[name].mean() == approx(ours, abs=error / 2)
        assert theirs[name].std() == approx(error, rel=0.2)


def test_getdist_gets_chains_bounds_and_the_log_posterior(tmp_path):
    z, samples = joint(), joint().to_getdist()
    assert samples.mean(X) == approx(z.samples[X].mean())
    assert (samples.getLower(X), samples.getUpper(X), samples.getUpper("w[0]")) == (-5, 5, None)
    assert samples.getGelmanRubin() < 0.1
    assert samples.getParamNames().getDerivedNames() == ["chain", "logL"]
    log_prior = -np.sum(z.samples["w"] ** 2, axis=1) / 8 - z.samples[OWN] ** 2 / 2
    assert np.ptp(samples.loglikes + samples["logL"] + log_prior) < 1e-9
    for parameter in samples.paramNames.names:
        MathTextParser("path").parse(parameter.latexLabel())
    samples.saveAsText(str(tmp_path / "chain"))
    assert getdist.loadMCSamples(str(tmp_path / "chain"), no_cache=True).mean(X) == approx(samples.mean(X))


def test_names_that_would_collide_stay_apart():
    names = ["a b", "a_b", "a/b", "logL", "draw"]
    z = dataclasses.replace(joint(), samples={name: joint().samples[X] + index for index, name in enumerate(names)})
    assert z.to_getdist().paramNames.list() == ["a_b_", "a_b", "a/b", "logL_", "draw", "logL"]
    assert set(z.to_arviz()["posterior"].data_vars) == {"a b", "a_b", "a_b_", "logL", "draw_"}
    assert z.to_anesthetic()["logL_"].mean() == approx(z.samples["logL"].mean())


@pytest.mark.parametrize("export", EXPORTS)
def test_an_unreliable_run_warns_on_its_way_out(export):
    with pytest.warns(jaxev.JaxevWarning, match="not reliable"):
        getattr(unreliable(), export)()


@pytest.mark.parametrize(("export", "library"), EXPORTS.items())
def test_a_missing_library_is_named(export, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=f"pip install {library}"):
        getattr(joint(), export)()


@pytest.mark.parametrize("kind", EVERY_KIND)
def test_a_notebook_gets_a_table_of_text(kind):
    page = EVERY_KIND[kind]()._repr_html_()
    assert "<table>" in page
    assert A in html.unescape(re.sub("<.*?>", "", page))
    assert page.count("<b>") == 1  # the title's
    assert page.count("$") == page.count("<span>$</span>")


def test_latex_escapes_names_and_sets_figures():
    table = Report("t", ["name", "log R", "odds"], [["[a]_1 & $σ$\n5%", "-1.20 ± 0.03*", "1:3.4e5"]], []).to_latex()
    assert r"{[}a]\_1 \& \$$\sigma$\$ 5\% & $-1.20 \pm 0.03\rlap{$^*$}$ & $1{:}3.4 \times 10^{5}$ \\" in table


def test_latex_prints_that_a_result_is_unreliable():
    for result in unreliable(), unreliable().summary():
        assert any("NOT RELIABLE" in line for line in result.to_latex().splitlines() if not line.startswith("%"))


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex")
def test_latex_compiles(tmp_path):
    results = [*(make() for make in EVERY_KIND.values()), unreliable().summary()]
    odd = Report("t\nu", ["a", "b"], [["[#^~{|\\Ω", "-inf"], ["*", "-*"]], ["* Doubtful."])
    tables = "\n\n".join(result.to_latex() for result in [*results, odd])
    document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "tables.tex").write_text(document, encoding="utf-8")
    subprocess.run(["pdflatex", "-halt-on-error", "tables.tex"], cwd=tmp_path, stdin=subprocess.DEVNULL, check=True)


@pytest.mark.parametrize(
    ("value", "scale", "text"),
    [(0.67364, 0.0054, "0.6736"), (2.1034e-9, 3e-11, "2.103e-9"), (1234.5, 210, "1234"), (3.0, 0.0, "3")],
)
def test_a_figure_has_the_digits_that_its_width_warrants(value, scale, text):
    assert to_scale(value, scale) == text

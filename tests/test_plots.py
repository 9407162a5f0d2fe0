import dataclasses
import io
import itertools
import sys

import matplotlib
import numpy as np
import numpyro.distributions as dist
import pytest
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from pytest import approx  # noqa: PT013
from results import EVERY_KIND, OWN, WIDTH, A, B, X, comparison, joint, measurements, measurements_log_z, unreliable
from scipy import stats
from typer.testing import CliRunner

import jaxev
from jaxev._cli.commands import app

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # such as that of a layout which has collapsed


def drawn_text(figure):
    """Mathematics would be split into one element for each glyph, so only plain text is found whole."""
    image = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(image, format="svg")
    return image.getvalue().replace("&amp;", "&").replace("&lt;", "<").replace("&gt;", ">")


@pytest.mark.parametrize(
    ("kind", "names"), [("evidence", []), ("consistency", [A, B, OWN]), ("comparison", [A, B]), ("laplace", [X, OWN])]
)
def test_every_result_draws_its_names_as_text_and_leaves_no_state(kind, names):
    before = dict(matplotlib.rcParams.copy())
    figure = EVERY_KIND[kind]().plot()
    assert isinstance(figure, Figure)
    assert figure.canvas.manager is None  # pyplot does not know it
    assert dict(matplotlib.rcParams.copy()) == before
    text = drawn_text(figure)
    assert all(f">{name}</text>" in text for name in names)


def test_the_evidence_plot_shows_the_run():
    run, (curve, swaps, history) = joint().diagnostics, joint().plot().axes
    np.testing.assert_array_equal(curve.lines[0].get_data(), [run.betas, run.integrand])
    np.testing.assert_array_equal([bar.get_height() for bar in swaps.patches], run.swap_rates)
    np.testing.assert_array_equal(history.lines[0].get_ydata(), run.history[:, 1])


def test_contours_and_ellipses_hold_95_percent():
    figure = measurements().plot([X, OWN], labels={X: r"$\xi$"})
    panel = figure.axes[1]
    assert panel.get_xlabel() == r"$\xi$"
    centre, widths = np.array([0.55, 0.24]), np.array([WIDTH / 2**0.5, 0.2**0.5])
    contour = [each for each in panel.collections if isinstance(each, ContourSet)][-1].get_paths()[0].vertices
    ellipse_radii, contour_radii = (
        np.hypot(*((xy - centre) / widths).T) for xy in (panel.lines[-1].get_xydata(), contour)
    )
    assert ellipse_radii == approx(stats.chi.ppf(0.95, 2), rel=1e-3)
    assert np.median(contour_radii) == approx(stats.chi.ppf(0.95, 2), rel=0.05)


def test_of_fifty_parameters_the_most_disputed_are_drawn():
    r, rng = measurements(), np.random.default_rng(0)

    def widened(z, shift):
        v = rng.normal(size=(len(z.log_likelihood), 50)) + shift * (np.arange(50) == 37)
        prior = z.priors[X]._replace(low=np.full(50, -np.inf), high=np.full(50, np.inf), draws=10 * v)
        return dataclasses.replace(z, samples={"v": v}, priors={"v": prior})

    evidences = {group: widened(z, 5 * (group == (A,))) for group, z in r.evidences.items()}
    text = drawn_text(dataclasses.replace(r, evidences=evidences).plot())
    assert "v[37]" in text
    assert "4 of 50 parameters" in text


def test_of_many_datasets_the_figure_says_what_it_leaves_out():
    r, names = measurements(), tuple("abcdefgh")
    splits = (*(((a,), (b,)) for a, b in itertools.combinations(names, 2)), tuple((name,) for name in names))
    groups = [*((name,) for name in names), *itertools.combinations(names, 2), names]
    evidences, gaussians = (dict.fromkeys(groups, each) for each in (joint(), r.laplace(A, B)))
    many = dataclasses.replace(r, datasets=names, splits=splits, evidences=evidences, gaussians=gaussians)
    assert "6 of 8 datasets" in drawn_text(many.plot([X]))


def test_the_bars_are_the_probabilities():
    c = comparison()
    assert [bar.get_width() for bar in c.plot().axes[0].patches] == sorted(c.probabilities.values(), reverse=True)


def test_log_r_by_width_matches_quadrature_and_marks_what_is_refused():
    figure = measurements().plot_prior_width(X, [1e-3, 2, 8, 20], lambda width: dist.Uniform(-width / 2, width / 2))
    (axes,) = figure.axes
    line, _, (bars,) = axes.containers[0]
    assert list(axes.lines[-1].get_xdata()) == [1e-3, 20]
    for (width, log_r), bar in list(zip(line.get_xydata(), bars.get_segments(), strict=True))[1:3]:
        both, a, b = (measurements_log_z(d, {X: stats.uniform(-width / 2, width)}) for d in ([A, B], [A], [B]))
        assert log_r == approx(both - a - b, abs=2 * np.ptp(bar[:, 1]))


def test_the_default_widths_end_at_the_runs_own_prior():
    widest = measurements().plot_prior_width(X).axes[0].lines[0].get_xydata()[-1]
    assert widest == approx([10, measurements().log_r])


def test_an_unreliable_figure_says_so():
    assert "NOT RELIABLE" in unreliable().plot().get_suptitle()


def test_a_notebook_gets_a_picture():
    assert comparison().plot()._repr_png_().startswith(b"\x89PNG")


@pytest.mark.parametrize("parameters", [["nothing"], "no such name", [], ["fixed"]])
def test_a_bad_choice_of_parameters_is_named(parameters):
    with pytest.raises(jaxev.InputError, match="Choose a list"):
        measurements().plot(parameters)


@pytest.mark.parametrize(("ending", "start"), [("png", b"\x89PNG"), ("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_the_command_line_draws_and_redraws(ending, start, tmp_path):
    comparison().save(tmp_path / "c.npz")
    for _ in range(2):
        assert CliRunner().invoke(app, ["show", f"{tmp_path}/c.npz", "--plot", f"{tmp_path}/c.{ending}"]).exit_code == 0
    assert (tmp_path / f"c.{ending}").read_bytes().startswith(start)


def test_a_missing_library_is_named_before_the_run(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "getdist", None)
    outcome = CliRunner().invoke(app, ["evidence", "model.py", "--plot", f"{tmp_path}/z.pdf"])
    assert (outcome.exit_code, "pip install getdist" in outcome.output) == (2, True)

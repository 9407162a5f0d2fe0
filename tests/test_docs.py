"""The Python blocks of each page run in order, as one script, in an empty folder."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: "".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SLOW = {"cosmology.md", "gradients.md"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name, code in PAGES.items() if code]
)
def test_the_code_on_a_page_runs_without_an_unreliable_result(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(PAGES[name], name, "exec"), {})

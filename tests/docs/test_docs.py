import re
import runpy
import warnings
from pathlib import Path

import pytest

import lale_orbis

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def read_examples(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```python\n(.*?)^```", text, flags=re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", list(filter(read_examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LALE_ORBIS_DATA", raising=False)
    with warnings.catch_warnings():
        exec("\n".join(read_examples(page)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path)


def test_generated_tables_are_current():
    writer = runpy.run_path(str(ROOT / "docs" / "write_reference.py"))
    for page in writer["PAGES"]:
        expected = writer["render_page"](page)
        assert page.read_text(encoding="utf-8") == expected, "run python docs/write_reference.py"


def test_reference_names_every_export():
    words = re.findall(r"\w+", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"))
    assert set(lale_orbis.__all__) <= set(words)

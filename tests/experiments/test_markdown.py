import pandas as pd
import pytest

from experiments import markdown


@pytest.mark.parametrize(("directory_name", "updates_docs"), [("experiments", True), ("scratch", False)])
def test_tables_replace_their_markers_and_only_recorded_results_update_the_docs(
    tmp_path, monkeypatch, directory_name, updates_docs
):
    monkeypatch.setattr(markdown, "EXPERIMENTS_DIRECTORY", tmp_path.resolve() / "experiments")
    monkeypatch.setattr(markdown, "DOCS_DIRECTORY", tmp_path)
    docs_page, page = tmp_path / "manual.md", tmp_path / directory_name / "results.md"
    page.parent.mkdir()
    suffix = "<!-- end -->\ntext\n<!-- table: other -->\n<!-- end -->\n"
    docs_page.write_text("<!-- table: first -->\n" + suffix)
    for score in 0.25, 0.5:
        table = pd.DataFrame({"score": [score]})
        markdown.publish_tables({"first": table, "second": table}, page)
    assert (page.read_text().count("0.250"), page.read_text().count("0.500")) == (0, 2)
    assert docs_page.read_text().count("0.500") == int(updates_docs)
    assert docs_page.read_text().endswith(suffix)

"""No command replaces an input, reports a partial run as finished, or ignores a repeated option."""

import errno
import os
from pathlib import Path

import pytest

from lale_orbis.workflow.run_directory import COMPARISON_FILES, SEARCH_FILES

OUTPUTS = [
    *(("search data.csv TABLE QUICK --out out", name) for name in (*SEARCH_FILES, "run.json")),
    *(("compare data.csv TABLE --out out", name) for name in COMPARISON_FILES),
    ("search other.csv TABLE QUICK --test data.csv --out out", "trials.csv"),
    ("repair data.csv TABLE --out out/table.csv", "table.csv"),
    ("repair --dataset adult --out out/table.csv", "table.csv"),
    ("audit data.csv TABLE --html out/page.html", "page.html"),
    ("predict model.skops data.csv --out out/table.csv", "table.csv"),
    ("predict data.csv other.csv --out out/table.csv", "table.csv"),
    ("export data.csv --out out/points.csv", "points.csv"),
]


@pytest.mark.parametrize("create_link", [os.symlink, os.link])
@pytest.mark.parametrize(("command", "output_name"), OUTPUTS)
def test_output_never_replaces_input(run, monkeypatch, command, output_name, create_link):
    monkeypatch.setenv("LALE_ORBIS_DATA", ".")
    input_path = Path("adult.csv.gz" if "--dataset" in command else "data.csv")
    input_path.write_text("input")
    Path("out").mkdir()
    create_link(input_path.resolve(), Path("out", output_name))
    assert f"the input {input_path}" in run(f"{command} --overwrite", status=2).err
    assert input_path.read_text() == Path("out", output_name).read_text() == "input"


def test_failed_write_names_file_and_run_resumes(run, loans, monkeypatch, skip_report_page):
    write_text = Path.write_text

    def fail_for_report(path, *arguments, **options):
        if path.name == "report.html":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_text(path, *arguments, **options)

    loans.to_csv("loans.csv", index=False)
    command = "search loans.csv TABLE --learners logistic --max-evals 1 --n-jobs 1 --out out"
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_text", fail_for_report)
        assert str(Path("out/report.html")) in run(command, status=2).err
    journal = Path("out/journal.jsonl").read_text()
    run(command)
    assert Path("out/report.html").exists() and Path("out/journal.jsonl").read_text() == journal
    assert "finished" in run(command, status=2).err


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("audit data.csv --by office --by job", "--by"),
        ("audit data.csv --predictions hired --predict=selected", "--predictions"),
        ("search data.csv --seed 0 --seed 1", "--seed"),
        ("search data.csv --costs 1 2 --costs 2 1", "--costs"),
        ("search data.csv --person a --person b", "--person"),
        ("compare data.csv --favorable a --favorable b", "--favorable"),
        ("repair data.csv --out a.csv --out b.csv", "--out"),
        ("predict model.skops data.csv --out a.csv --top 1 --top 2", "--top"),
        ("export model.skops --out a.csv --out b.csv", "--out"),
    ],
)
def test_repeated_single_valued_option_is_usage_error(run, command, option):
    assert f"{option} was given twice" in run(command, status=2).err

import json
import runpy
import sys
import warnings
from itertools import batched
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import lale_orbis
from lale_orbis.cli import main
from lale_orbis.datasets import make_loans
from lale_orbis.files.writing import write_table

TABLE = ["--target", "decision", "--favorable", "approved", "--protected", "sex=Male"]
QUICK = ["--learners", "logistic", "--max-evals", "3", "--n-jobs", "1"]


def expand_arguments(tokens):
    """Replace "TABLE" and "QUICK" by their options, except single-valued ones that `tokens` has itself."""
    expanded = []
    for token in tokens:
        if token not in ("TABLE", "QUICK"):
            expanded.append(str(token))
            continue
        for option, value in batched(TABLE if token == "TABLE" else QUICK, 2, strict=True):
            if option in ("--protected", "--learners") or option not in tokens:
                expanded += [option, value]
    return expanded


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Run a command in an empty directory. "TABLE" and "QUICK" stand for the usual options.

    The result has `out` and `err`, and `text`, which is `out` on one line.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LALE_ORBIS_TRACEBACK", raising=False)

    def run(*tokens, status=0):
        tokens = tokens[0].split() if len(tokens) == 1 else tokens
        try:
            exit_status = main(expand_arguments(tokens))
        except SystemExit as exit:
            exit_status = exit.code
        output = capsys.readouterr()
        assert exit_status == status, output.err
        return SimpleNamespace(out=output.out, err=output.err, text=" ".join(output.out.split()))

    return run


@pytest.fixture
def skip_report_page(monkeypatch):
    """Drawing the report takes longer than a small search. Other tests read it."""
    monkeypatch.setattr("lale_orbis.report.pages.search_page", lambda *arguments: "")


@pytest.fixture
def read_results():
    def reject_constant(constant):
        raise AssertionError(f"{constant} is not JSON")

    return lambda directory: json.loads(
        Path(directory, "results.json").read_text(), parse_constant=reject_constant
    )


@pytest.fixture
def refit_pipeline(monkeypatch, read_results):
    """Check that pipeline.py reproduces the saved model. Return that model and the held-out rows."""

    def refit_pipeline(directory):
        monkeypatch.setattr(sys, "argv", ["pipeline.py"])
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            script = runpy.run_path(str(Path(directory, "pipeline.py")), run_name="__main__")
            saved, test = lale_orbis.load(Path(directory, "model.skops")), script["test"]
            repeated, rows = script["model"], test[script["COLUMNS"]]
            assert (repeated.predict(rows) == saved.predict(test)).all()
            np.testing.assert_allclose(repeated.predict_proba(rows), saved.predict_proba(test), atol=1e-4)
        assert len(test) == read_results(directory)["held_out_rows"]
        return saved, test

    return refit_pipeline


@pytest.fixture(scope="session")
def loans():
    X, y, _ = make_loans(1200)
    table = X.join(y)
    table.insert(0, "applicant", [f"{number:06d}" for number in range(len(table))])
    return table


@pytest.fixture(scope="session")
def finished_run(loans, tmp_path_factory):
    """A workbook, and the run directory of a search on it."""
    directory = tmp_path_factory.mktemp("searched")
    write_table(loans, directory / "loans.xlsx")
    command = [
        "search",
        str(directory / "loans.xlsx"),
        "TABLE",
        "--protected",
        "age>=25",
        "--drop",
        "ethnicity",
        "QUICK",
    ]
    assert main(expand_arguments([*command, "--out", directory / "run"])) == 0
    return SimpleNamespace(
        data=directory / "loans.xlsx",
        out=directory / "run",
        model=directory / "run/model.skops",
        command=command,
    )

"""Run directories of release 0.1.0, with `--protected race=White` on three races. Never rewrite them."""

import runpy
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

pytestmark = pytest.mark.usefixtures("skip_report_page")

FIXTURE_DIRECTORY = Path(__file__).with_name("release-0.1.0")
SEARCH = "search rows.csv --target ok --favorable yes --protected race=White --n-jobs 1"


@pytest.fixture(params=["orbis", "parity"])
def directory(request, run):
    """The first had all four learners, and the second had two."""
    shutil.copytree(FIXTURE_DIRECTORY, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    return request.param


def test_unfinished_run_resumes_with_its_settings(run, directory, read_results, refit_pipeline):
    assert "Resuming" in run(f"{SEARCH} --max-evals 3 --out {directory}").err
    assert (
        read_results(directory)["settings"].items() >= {"confidence": 0.99, "intersectional": False}.items()
    )
    assert (
        pd.read_csv(f"{directory}/trials.csv").repair[1] == {"orbis": "weight", "parity": "parity"}[directory]
    )
    Path(directory, "results.json").unlink(), Path(directory, "report.html").unlink()
    assert "Resuming" in run(f"{SEARCH} --max-evals 4 --out {directory}").err
    refit_pipeline(directory)


def test_new_option_changes_run_identity(run, directory):
    error = run(f"{SEARCH} --increasing income --out {directory}", status=2).err
    assert "differs in: --increasing" in error


def test_script_reproduces_released_accuracy(directory, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pipeline.py"])
    result = runpy.run_path(f"{directory}/pipeline.py.txt", run_name="__main__")["result"]
    released = {"orbis": 0.590, "parity": 0.756}[directory]
    assert result.overall["balanced_accuracy"] == pytest.approx(released, abs=0.03)

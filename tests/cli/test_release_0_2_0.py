"""Run directories that release 0.2.0 wrote under Python 3.13. Never rewrite them.

`decisions.csv` has that release's decisions, probabilities and scores for the first 100 rows.
"""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lale_orbis

pytestmark = pytest.mark.usefixtures("skip_report_page")

FIXTURE_DIRECTORY = Path(__file__).with_name("release-0.2.0")
SEARCH_COMMAND = "search rows.csv --target ok --favorable yes --protected race --n-jobs 1"


@pytest.fixture(params=["orbis", "parity"])
def run_directory(request, run):
    shutil.copytree(FIXTURE_DIRECTORY, ".", dirs_exist_ok=True, copy_function=shutil.copyfile)
    return Path(request.param)


def read_journal_trials(run_directory):
    return [json.loads(line) for line in (run_directory / "journal.jsonl").read_text().splitlines()[1:]]


def test_model_file_gives_the_released_decisions(run_directory):
    model, rows = lale_orbis.load(run_directory / "model.skops"), pd.read_csv("rows.csv")[:100]
    expected = pd.read_csv(run_directory / "decisions.csv")
    assert list(model.predict(rows)) == list(expected.prediction)
    np.testing.assert_allclose(model.predict_proba(rows)[:, 1], expected.probability, atol=1e-5)
    np.testing.assert_allclose(model.predict_score(rows), expected.score, atol=1e-5)


def test_script_gives_the_released_decisions(run_directory, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["pipeline.py"])
    model = runpy.run_path(str(run_directory / "pipeline.py.txt"), run_name="__main__")["model"]
    expected = pd.read_csv(run_directory / "decisions.csv")
    assert list(model.predict(pd.read_csv("rows.csv")[:100].drop(columns="ok"))) == list(expected.prediction)


def test_unfinished_run_resumes_with_its_trials_and_settings(run, run_directory):
    released_trials = read_journal_trials(run_directory)
    budget = {"orbis": "--max-evals 5", "parity": ""}[run_directory.name]
    run(f"{SEARCH_COMMAND} {budget} --out {run_directory}")
    trials = pd.read_csv(run_directory / "trials.csv")
    assert {round(trial["seconds"], 9) for trial in released_trials} <= set(trials.seconds.round(9))
    assert ("parity" in set(trials.repair)) == (run_directory.name == "parity")


def test_script_of_a_run_with_a_test_file_can_stack_the_tables():
    from lale_orbis.files.stacking import stack  # The release wrote this import into such scripts.

    assert stack(pd.DataFrame({"x": [1]}), pd.DataFrame({"x": [2]})).x.tolist() == [1, 2]

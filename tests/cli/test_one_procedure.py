"""Python callers and the commands get the same features, splits, decisions and verdicts."""

import json
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

import lale_orbis
from lale_orbis.files.tables import read_table
from lale_orbis.report import evaluate
from lale_orbis.utils.errors import Parameter, ParameterError

INFO = {
    "favorable_labels": ["approved"],
    "protected_attributes": [{"feature": "sex", "reference_group": ["Male"]}],
}
QUICK = {"learners": ["logistic"], "max_evals": 3, "n_jobs": 1}

pytestmark = pytest.mark.usefixtures("skip_report_page")


def make_applications(row_count=1200, rows_per_person=1, late_shift=0.0):
    """`late_shift` lowers the women's skill in the last sixth of the year."""
    rng, person = np.random.default_rng(0), np.arange(row_count) // rows_per_person
    is_female, day = rng.random(row_count)[person] < 0.5, rng.integers(365, size=row_count)
    skill = rng.normal(size=row_count)[person] - late_shift * (is_female & (day > 304))
    hours = rng.normal(size=row_count)
    return pd.DataFrame(
        {
            "application": 5000 + np.arange(row_count),
            "client": [f"C{index:05}" for index in person],
            "sex": np.where(is_female, "Female", "Male"),
            "skill": skill.round(3),
            "hours": hours.round(3),
            "applied": pd.Timestamp("2025-01-01") + pd.to_timedelta(day, "D"),
            "weight": rng.integers(1, 4, row_count),
            "decision": np.where(
                1.5 * skill + hours + rng.logistic(size=row_count) > 0, "approved", "denied"
            ),
        }
    )


@pytest.mark.parametrize(
    ("rows_per_person", "options", "parameters"),
    [
        (1, "--drop weight", {"drop": ["weight"]}),
        (10, "--weights weight", {"sample_weight": "weight"}),
        (3, "--time applied --weights weight", {"time": "applied", "sample_weight": "weight"}),
    ],
)
def test_run_search_equals_the_command(
    run, read_results, refit_pipeline, rows_per_person, options, parameters
):
    table = make_applications(rows_per_person=rows_per_person)
    table.to_csv("rows.csv", index=False)
    run(f"search rows.csv TABLE QUICK {options} --out command")
    saved_model, test_rows = refit_pipeline("command")

    result = lale_orbis.run_search(table, target="decision", **INFO, **QUICK, **parameters)
    assert result.model.features_ == saved_model.features_ == ["skill", "hours"]
    assert (
        result.dataset.person_column
        == read_results("command")["person"]
        == ("client" if rows_per_person > 1 else None)
    )
    assert result.dataset.split.test.equals(test_rows.index)
    np.testing.assert_array_equal(result.model.predict(table), saved_model.predict(table))
    assert result.verdict == saved_model.verdict_ == read_results("command")["verdict"]
    assert result.to_dict()["joined"] == read_results("command")["joined"]


def test_run_search_writes_a_run_directory_whose_script_refits_the_model(tmp_path, monkeypatch):
    table = make_applications(rows_per_person=4)
    table.to_csv(tmp_path / "rows.csv", index=False)
    options = {"target": "decision", **INFO, **QUICK, "output_directory": tmp_path / "run"}
    result = lale_orbis.run_search(table, **options)
    assert json.loads((tmp_path / "run/results.json").read_text())["verdict"] == result.verdict

    monkeypatch.setattr(sys, "argv", ["pipeline.py", str(tmp_path / "rows.csv")])
    script = runpy.run_path(str(tmp_path / "run/pipeline.py"), run_name="__main__")
    decisions = lale_orbis.load(tmp_path / "run/model.skops").predict(table)
    np.testing.assert_array_equal(script["model"].predict(table[script["COLUMNS"]]), decisions)
    with pytest.raises(ParameterError) as error:
        lale_orbis.run_search(table, **options)
    assert Parameter("overwrite", True) in error.value.args


@pytest.mark.parametrize(
    ("late_shift", "drop", "is_met"), [(0, [], True), (1, [], False), (1, ["applied"], False)]
)
def test_the_latest_rows_can_refute_the_verdict_without_time(late_shift, drop, is_met):
    table = make_applications(12_000, late_shift=late_shift)
    result = lale_orbis.run_search(table, target="decision", **INFO, **QUICK, drop=drop)
    assert (result.verdict == "met") == is_met
    assert is_met or "'applied'" in " ".join(result.joined.list_limitations())


def test_evaluate_tests_the_latest_rows():
    X = make_applications(24_000, late_shift=1)[["sex", "skill", "hours", "applied", "decision"]]
    y, train, test = X.pop("decision"), slice(12_000), slice(12_000, None)
    undated = X.drop(columns="applied")
    search = lale_orbis.OrbisSearch(**INFO, max_evals=2, n_jobs=1, random_state=0).fit(
        undated[train], y[train]
    )
    assert evaluate(search, undated[train], y[train], undated[test], y[test]).verdict == "met"
    assert evaluate(search, undated[train], y[train], X[test], y[test]).verdict == "inconclusive"


def test_outputs_of_predict_are_not_features(run, finished_run):
    run("predict", finished_run.model, finished_run.data, "--reasons", "2", "--out", "scored.csv")
    scored, columns = read_table("scored.csv"), read_table(finished_run.data).columns
    dataset = lale_orbis.prepare_dataset(scored, target="decision", **INFO)
    assert len(scored.columns) >= len(columns) + 6
    assert list(dataset.frame.columns) == [name for name in columns if name != "applicant"]


def test_leak_is_error_unless_kept_or_dropped():
    table = make_applications()
    table["paid"] = table.hours.where(table.decision == "approved")
    for options in {}, {"categorical_features": ["paid"]}:
        with pytest.raises(ParameterError, match="'paid'") as error:
            lale_orbis.run_search(table, target="decision", **INFO, **options)
        assert {Parameter("keep_features"), Parameter("drop")} <= set(error.value.args)
    assert "paid" in lale_orbis.prepare_dataset(table, target="decision", **INFO, keep_features=["paid"]).X
    assert "paid" not in lale_orbis.prepare_dataset(table, target="decision", **INFO, drop=["paid"]).X


def test_a_test_table_is_held_out_without_the_persons_of_the_training_rows():
    table = make_applications(rows_per_person=4)
    dataset = lale_orbis.prepare_dataset(table[:802], target="decision", **INFO, test_table=table[802:])
    assert dataset.split.test.tolist() == list(range(804, 1200))
    with pytest.raises(ValueError, match="'skill'"):
        lale_orbis.prepare_dataset(
            table[:800], target="decision", **INFO, test_table=table[800:].drop(columns="skill")
        )

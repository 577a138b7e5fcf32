"""Tables with repeated persons, missing-value markers, synthetic rows and inconsistent cells."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def statements(loans):
    """Four rows for each customer, whose outcome is random."""
    table = loans[:400].assign(decision=np.random.default_rng(0).choice(["approved", "denied"], 400))
    return table.loc[table.index.repeat(4)].rename(columns={"applicant": "customer_id"})


@pytest.mark.parametrize("extra_arguments", [[], ["--drop", "customer_id"]])
def test_no_person_is_in_training_and_test_rows(run, statements, extra_arguments):
    statements.to_csv("table.csv", index=False)
    output = run(
        "search", "table.csv", "TABLE", "QUICK", "--learners", "boosting", "--out", "run", *extra_arguments
    )
    read_results = json.loads(Path("run/results.json").read_text())
    accuracy = read_results["held_out"]["winner"]["performance"]
    assert accuracy < 0.62 and read_results["person"] == "customer_id" and not read_results["beats_chance"]
    assert "400 people in 1,600 rows" in output.err
    assert all("learned nothing" in text for text in (output.out, Path("run/report.html").read_text()))
    if extra_arguments:
        refitted = subprocess.check_output([sys.executable, "run/pipeline.py"], text=True)
        assert f"Balanced accuracy: {accuracy}" in refitted


def test_audit_counts_persons_unless_disabled(run, statements):
    statements.to_csv("table.csv", index=False)
    statements[::4].to_csv("once.csv", index=False)
    statements.rename(columns={"customer_id": "who"}).to_csv("who.csv", index=False)

    def get_lower_bound(*tokens):
        return json.loads(run("audit", *tokens, "TABLE", "--json").out)["worst_pair"]["low"]

    assert (
        get_lower_bound("table.csv")
        == pytest.approx(get_lower_bound("once.csv"))
        == get_lower_bound("who.csv", "--person", "WHO")
    )
    assert get_lower_bound("table.csv", "--no-person") > get_lower_bound("once.csv")
    assert "another purpose" in run("audit", "table.csv", "TABLE", "--person", "sex", status=2).err


def test_na_in_outcome_or_group_is_reported_as_missing(run, loans):
    table = loans.assign(
        sex=loans.sex.mask(loans.index % 5 == 0), decision=loans.decision[loans.index % 7 > 0]
    )
    table.to_csv("empty.csv", index=False)
    table.to_csv("r.csv", index=False, na_rep="NA")
    from_r = run("audit", "r.csv", "TABLE")
    assert from_r.out == run("audit", "empty.csv", "TABLE").out
    assert "'NA' in column 'sex' as missing (240 of 1,200 rows)" in from_r.err


@pytest.mark.parametrize("options", [["region=NA"], ["region", "--categorical", "region"]])
def test_na_can_be_a_real_value(run, loans, options):
    loans.assign(region=np.resize(["NA", "EU", "APAC"], len(loans))).to_csv("table.csv", index=False)
    output = run("audit", "table.csv", "TABLE", "--protected", *options)
    assert "region=NA" in output.out and "as missing" not in output.err


def test_column_that_was_empty_in_training_is_ignored(run, loans):
    loans.assign(comment=None).to_csv("table.csv", index=False)
    assert "empty: 'comment'" in run("search", "table.csv", "TABLE", "QUICK", "--out", "run").err
    loans.assign(comment="call back").to_csv("new.csv", index=False)
    run("predict", "run/model.skops", "new.csv", "--out", "decisions.csv")
    assert pd.read_csv("decisions.csv").prediction.notna().sum() == len(loans)


def test_page_does_not_disclose_outcome_of_single_person(run, loans):
    loans.assign(sex=np.where(loans.index == 3, "Female", "Male")).to_csv("table.csv", index=False)
    run("audit", "table.csv", "TABLE", "--html", "audit.html")
    page = Path("audit.html").read_text()
    assert "a group has under 5 people" in page and "times as often" not in page


def test_inconclusive_verdict_quotes_inconclusive_comparison(run):
    rows = np.arange(20_000)
    sex, race = np.where(rows % 2, "Male", "Female"), np.where(rows < 40, "b", "a")
    approved = rows // 2 % 100 < np.where(rows % 2, 50, 44)
    approved[:40] = rows[:40] < 19
    table = pd.DataFrame({"sex": sex, "race": race, "decision": np.where(approved, "approved", "denied")})
    table.to_csv("table.csv", index=False)
    verdict, headline = run("audit", "table.csv", "TABLE", "--protected", "race").out.splitlines()[:2]
    assert "inconclusive" in verdict and "race=" in headline


def test_repeated_rows_without_identifier_do_not_cross_split(run, statements):
    statements.drop(columns="customer_id").to_csv("table.csv", index=False)
    output = run("search", "table.csv", "TABLE", "QUICK", "--learners", "boosting", "--out", "run")
    accuracy = json.loads(Path("run/results.json").read_text())["held_out"]["winner"]["performance"]
    assert accuracy < 0.62 and "The column stays in the model" in output.err
    assert "identifiers" not in output.err
    refitted = subprocess.check_output([sys.executable, "run/pipeline.py"], text=True)
    assert f"Balanced accuracy: {accuracy}" in refitted


@pytest.mark.parametrize("mark", ["synthetic", "generated"])
@pytest.mark.parametrize("name", ["repaired.csv", "repaired.xlsx", "repaired.parquet"])
def test_output_of_repair_is_rejected_for_evaluation(run, loans, name, mark):
    loans[:400].to_csv("table.csv", index=False)
    run("repair", "table.csv", "TABLE", "--out", name, "--column", mark)
    for tokens in ["search", name], ["compare", name, "--drop", mark]:
        assert "marks synthetic rows" in run(*tokens, "TABLE", status=2).err
    run("audit", name, "TABLE")


def test_column_with_only_favorable_and_empty_cells_is_error(run, loans):
    loans.assign(decision=loans.decision.where(loans.decision == "approved")).to_csv("table.csv", index=False)
    assert "only 'approved' and empty cells" in run("audit", "table.csv", "TABLE", status=2).err


def test_similar_spellings_are_reported(run, loans):
    loans.to_csv("clean.csv", index=False)
    loans.assign(sex=loans.sex.mask((loans.sex == "Male") & (loans.index < 99), "M")).to_csv(
        "table.csv", index=False
    )
    assert "spellings of one: 'Male' and 'M'." in run("audit", "table.csv", "TABLE").err
    assert "spellings" not in run("audit", "clean.csv", "TABLE").err


def test_predict_reports_other_unit_and_subtotal_row(run, loans, finished_run):
    table = loans[:100].assign(debt_to_income=loans.debt_to_income * 100)
    subtotal = pd.DataFrame({"applicant": ["North total"], "income": [3e6]})
    pd.concat([table[:50], subtotal, table[50:]]).to_csv("new.csv", index=False)
    notes = run("predict", finished_run.model, "new.csv", "--out", "decided.csv").err
    assert "column 'debt_to_income' lies outside the training range" in notes
    assert "Row 52 has no value in most columns" in notes
    assert "inconclusive" in notes and notes.count("Note:") == 4

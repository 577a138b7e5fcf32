"""Options that say which outcomes and which groups a table has."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lale_orbis
from lale_orbis.files.tables import read_table


def save_counts(names, counts):
    rows = [row for row, count in counts.items() for _ in range(count)]
    pd.DataFrame(rows, columns=names).to_csv("table.csv", index=False)


@pytest.fixture
def audit(run):
    def audit(favorable, protected, *extra_arguments, status=0):
        tokens = ["--target", "y", "--favorable", favorable, "--protected", protected, *extra_arguments]
        output = run("audit", "table.csv", *tokens, "--json", status=status)
        return output.err if status else pytest.approx(json.loads(output.out)["worst_pair"]["estimate"])

    return audit


@pytest.mark.parametrize("extra_arguments", [[], ["--categorical", "unit"]])
@pytest.mark.parametrize(("first_code", "second_code"), [("1.1", "1.10"), ("38.9", "038.9")])
def test_codes_that_differ_as_text_are_different_groups(audit, first_code, second_code, extra_arguments):
    counts = {
        (first_code, 1): 90,
        (first_code, 0): 10,
        (second_code, 1): 10,
        (second_code, 0): 90,
        ("2.1", 1): 50,
        ("2.1", 0): 50,
    }
    save_counts(["unit", "y"], counts)
    assert audit("1", "unit", *extra_arguments) == 1 / 9


def test_several_other_outcomes_require_unfavorable_option(audit):
    men = {("M", "approved"): 480, ("M", "denied"): 120, ("M", "withdrawn"): 400}
    save_counts(["sex", "y"], men | {("F", "approved"): 480, ("F", "denied"): 480, ("F", "withdrawn"): 40})
    error = audit("approved", "sex=M", status=2)
    assert "'denied' (600 rows), 'withdrawn' (440 rows)" in error and "--unfavorable" in error
    assert audit("approved", "sex=M", "--unfavorable", "Denied") == 0.625
    assert audit("approved", "sex=M", "--unfavorable", "denied,withdrawn") == 1
    assert "both favorable" in audit("approved", "sex=M", "--unfavorable", "approved", status=2)


@pytest.mark.parametrize(("decisions", "asks_both"), [("AB", False), ("ABC", True)])
def test_ambiguous_decisions_are_reported_in_one_error(run, decisions, asks_both):
    save_counts(["sex", "y"], {(sex, decision): 50 for sex in "MF" for decision in decisions})
    error = run("audit table.csv --predictions y --protected sex", status=2).err
    assert "--favorable" in error and ("--unfavorable" in error) == asks_both
    run("audit table.csv --predictions y --protected sex --favorable A" + asks_both * " --unfavorable B,C")


def test_unknown_values_form_no_group(audit):
    counts = {("White", 1): 80, ("White", 0): 20, ("Black", 1): 50, ("Black", 0): 50}
    save_counts(["race", "y"], counts | {("Code 7, by mail", 1): 100})
    assert audit("1", "race") == 0.5
    assert audit("1", "race", "--unknown", "code 7, by mail") == 0.625
    assert "Did you mean 'Black'" in audit("1", "race", "--unknown", "Blck", status=2)


def test_option_values_use_column_format(audit):
    save_counts(
        ["sex", "y"], {("M", "8.50%"): 80, ("M", "17.25%"): 20, ("F", "8.50%"): 30, ("F", "17.25%"): 70}
    )
    for favorable in "0..12%", "5..12%", "..0.12", "8.5%":
        assert audit(favorable, "sex=M") == 0.375
    assert "Every outcome" in audit("0..12", "sex=M", status=2)
    assert "is in '€'" in audit("0..12€", "sex=M", status=2)
    low, high = "1.200,50 €", "2.400,00 €"
    save_counts(["pay", "y"], {(high, 1): 80, (high, 0): 20, (low, 1): 40, (low, 0): 60})
    for protected in "pay>=2.000", "pay>1.200,50 €", "pay=2.000..3.000,5", "pay=2400", "pay>1200.5":
        assert audit("1", protected) == 0.5


def test_date_ranges(audit):
    old, young = "07/20/63", "01/01/80"
    save_counts(["born", "y"], {(old, 1): 40, (old, 0): 60, (young, 1): 80, (young, 0): 20})
    for protected in "born<1980-01-01", "born>=1/1/80", "born=1960-01-01..Dec 31, 1979", "born>12/31/1979":
        assert audit("1", protected) == 0.5
    assert "no group to compare" in audit("1", "born<=1980-01-01", status=2)
    assert "'1980'" in audit("1", "born<1980", status=2)


def test_audit_uses_weights(audit):
    save_counts(["g", "y", "w"], {("A", 1, 1): 50, ("A", 0, 1): 50, ("B", 1, 1): 50, ("B", 0, 3): 50})
    assert audit("1", "g=A", "--weights", "w") == 0.5
    save_counts(["g", "y", "w"], {("A", 1, 1): 50, ("A", 0, None): 50, ("B", 1, 1): 50})
    assert "'w' must hold a weight for each row" in audit("1", "g=A", "--weights", "w", status=2)


def test_synthetic_rows_inherit_weights(run, loans):
    loans.assign(w=np.where(loans.sex == "Male", 2, 3)).to_csv("table.csv", index=False)
    run("repair", "table.csv", "TABLE", "--weights", "w", "--out", "repaired.csv")
    repaired = read_table("repaired.csv")
    assert repaired.synthetic.any() and (repaired.w == np.where(repaired.sex == "Male", 2, 3)).all()


def test_ambiguities_are_reported_together_and_script_repeats_options(run, loans, monkeypatch):
    numbers = 37 * np.random.default_rng(0).lognormal(16, 1, (2, len(loans))).astype(int)
    table = loans.assign(decision=loans.decision.mask(loans.index % 9 == 0, "withdrawn"))
    table = table.assign(sex=loans.sex.mask(loans.index % 7 == 0, "X"), first=numbers[0], second=numbers[1])
    table.to_csv("table.csv", index=False)
    error = run("search", "table.csv", "TABLE", "QUICK", status=2).err.partition("Error:")[2]
    assert all(token in error for token in ("'withdrawn'", "'first'", "'second'", "--keep"))

    options = ["--unfavorable", "denied", "--unknown", "x", "--keep", "first", "--drop", "second"]
    run("search", "table.csv", "TABLE", "QUICK", *options, "--out", "run")
    monkeypatch.setattr(sys, "argv", ["pipeline.py"])
    script, model = runpy.run_path("run/pipeline.py", run_name="__main__"), lale_orbis.load("run/model.skops")
    test = script["test"]
    assert set(test.decision) == {"approved", "denied"} and set(test.sex.dropna()) == {"Male", "Female"}
    assert len(test) == json.loads(Path("run/results.json").read_text())["held_out_rows"]
    assert (script["model"].predict(test[script["COLUMNS"]]) == model.predict(test)).all()
    assert "first" in model.features_


def test_run_names_no_group_of_under_five_persons(run, loans):
    rare = loans.ethnicity.astype("str").mask(loans.index < 3, "Tiny minority")
    loans.assign(ethnicity=rare).to_csv("table.csv", index=False)
    run(
        "search",
        "table.csv",
        "TABLE",
        "--protected",
        "ethnicity",
        "QUICK",
        "--repairs",
        "parity",
        "--out",
        "run",
    )
    texts = [file for file in Path("run").iterdir() if file.suffix != ".skops"]
    assert [file.name for file in texts if "Tiny minority" in file.read_text(encoding="utf-8")] == []


@pytest.mark.parametrize(
    "options",
    [
        "--target y --favorable 1 --protected name=Nobody",
        "--target y --favorable 1 --protected name>1",
        "--target y --favorable 1 --protected pay>1e9",
        "--target y --favorable 1 --protected sex --predictions name",
        "--target name --favorable Person0 --protected sex",
    ],
)
def test_errors_quote_no_value_of_an_individual(run, options):
    rows = {(f"Person{index}", "MF"[index % 2], 70_001 + index, index % 3 // 2): 1 for index in range(60)}
    save_counts(["name", "sex", "pay", "y"], rows)
    error = run(f"audit table.csv {options}", status=2).err
    assert not any(value in error for value in ("Person", "70001", "70060"))

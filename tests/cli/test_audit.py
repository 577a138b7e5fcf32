import json
import subprocess
import sys
from datetime import date
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest

HIRING = ["hiring.csv", "--predictions", "result", "--protected", "sex", "--protected", "race"]


def write_counts(name, columns, counts):
    """A file with each row of `counts` that many times."""
    rows = [row for row, count in counts.items() for _ in range(count)]
    pd.DataFrame(rows, columns=columns).to_csv(name, index=False)


def run_json_audit(run, *tokens, status=0):
    return json.loads(run("audit", *tokens, "--json", status=status).out)


@pytest.fixture
def hiring(run):
    rng, n = np.random.default_rng(0), 3000
    table = pd.DataFrame(
        {
            "sex": rng.choice(["F", "M"], n),
            "race": rng.choice(["White", "=1+1", "<b>$x$", "Decline to self-identify"], n),
            "date": (pd.Timestamp("2025-01-01") + pd.to_timedelta(np.arange(n) // 25, "D")).strftime(
                "%d.%m.%Y"
            ),
            "office": rng.choice(["=HYPERLINK(1)", "<i>North"], n),
        }
    )
    table.loc[:2, "race"] = "Rarest"
    table["score"] = rng.normal(50, 10, n) - 15 * ((table.sex == "F") & (table.index >= 2250))
    table["result"] = np.where(table.score > 50, "Hired", "Not hired")
    table.to_csv("hiring.csv", index=False)
    return table


def test_workbook_has_rates_and_no_formulas(run, hiring):
    output = run("audit", *HIRING, "--scores", "score", "--by", "office", "--out", "tables.xlsx")
    assert "Took 'Hired'" in output.err
    sheets = pd.read_excel("tables.xlsx", sheet_name=None, engine="openpyxl", index_col=0)
    hired = (hiring.result == "Hired").groupby(hiring.sex)
    women = sheets["Selection rates"].loc["sex=F"]
    assert women[["People", "Selected"]].tolist() == [hired.size()["F"], hired.sum()["F"]]
    assert women["Impact ratio"] == pytest.approx(hired.mean()["F"] / hired.mean()["M"])
    above = (hiring.score > hiring.score.median())[hiring.sex == "F"].mean()
    assert sheets["Scoring rates"].loc["sex=F", "Scoring rate"] == pytest.approx(above)
    unknown = sheets["Unknown and small groups"].People["race=unknown"]
    assert unknown == (hiring.race == "Decline to self-identify").sum()
    assert "=HYPERLINK(1)" in sheets["By segment"].index
    cells = [cell for sheet in openpyxl.load_workbook("tables.xlsx") for row in sheet for cell in row]
    assert not any(cell.data_type == "f" for cell in cells)
    text = " ".join(str(cell.value) for cell in cells) + output.out
    assert "Rarest" not in text
    assert "complian" not in text.lower()


def test_output_requires_overwrite_and_never_replaces_input(run, hiring):
    Path("tables.xlsx").write_text("mine")
    assert "--overwrite" in run("audit", *HIRING, "--out", "tables.xlsx", status=2).err
    assert Path("tables.xlsx").read_text() == "mine"
    run("audit", *HIRING, "--out", "tables.xlsx", "--overwrite")
    assert (
        "input"
        in run("audit", "tables.xlsx", *HIRING[1:], "--out", "tables.xlsx", "--overwrite", status=2).err
    )
    assert ".xlsx" in run("audit", *HIRING, "--out", "tables.csv", status=2).err


def test_gate_fails_on_alarm_but_not_on_small_months(run, hiring):
    monthly = [*HIRING, "--by", "date", "--every", "month", "--fail-if-not-met"]
    assert [row["alarm"] for row in run_json_audit(run, *monthly, status=1)["by"]] == [
        False,
        False,
        False,
        True,
    ]
    hiring[:2250:10].to_csv("hiring.csv", index=False)
    assert "No alarm" in run("audit", *monthly).out


@pytest.mark.parametrize("by", ["date", "office"])
def test_page_has_date_and_chart_and_escapes_text(run, hiring, by):
    run("audit", *HIRING, "--scores", "score", "--by", by, "--html", "audit.html")
    page = Path("audit.html").read_text(encoding="utf-8")
    assert all(
        part in page for part in ["Fairness by", "Scoring rates", "&lt;b&gt;$x$", str(date.today().year)]
    )
    assert not any(part in page for part in ["<b>", "<i>", "Rarest"])


def test_scores_need_no_other_column(run, hiring):
    result = run_json_audit(run, "hiring.csv", "--scores", "score", "--protected", "sex")
    rates = (hiring.score > hiring.score.median()).groupby(hiring.sex).mean()
    assert result["worst_pair"]["estimate"] == pytest.approx(rates["F"] / rates["M"])


def test_ambiguous_favorable_value_is_error(run):
    write_counts("t.csv", ["sex", "rejected"], {("F", 1): 60, ("F", 0): 40, ("M", 1): 50, ("M", 0): 50})
    assert (
        "--favorable"
        in run("audit", "t.csv", "--predictions", "rejected", "--protected", "sex", status=2).err
    )


def test_inconclusive_verdict_fails_gate(run):
    write_counts("t.csv", ["g", "y"], {("a", 1): 4, ("a", 0): 11, ("b", 1): 8, ("b", 0): 7})
    options = ["t.csv", "--target", "y", "--favorable", "1", "--protected", "g", "--fail-if-not-met"]
    assert run_json_audit(run, *options, status=1)["verdict"] == "inconclusive"


def test_codes_that_differ_as_text_are_different_groups(run):
    write_counts("t.csv", ["unit", "y"], {("1.1", 1): 90, ("1.1", 0): 10, ("1.10", 1): 10, ("1.10", 0): 90})
    result = run_json_audit(
        run, "t.csv", "--target", "y", "--favorable", "1", "--protected", "unit", "--categorical", "unit"
    )
    assert result["worst_pair"]["estimate"] == pytest.approx(1 / 9)


def test_third_outcome_requires_unfavorable_option(run):
    counts = {("F", "approved"): 50, ("F", "denied"): 50, ("M", "approved"): 80, ("M", "denied"): 20}
    write_counts("t.csv", ["sex", "action"], counts | {("M", "withdrawn"): 60})
    options = ["t.csv", "--target", "action", "--favorable", "approved", "--protected", "sex=M"]
    assert "'withdrawn' (60 rows)" in run("audit", *options, status=2).err
    assert run_json_audit(run, *options, "--unfavorable", "denied")["worst_pair"][
        "estimate"
    ] == pytest.approx(0.625)


def test_non_responses_are_counted_as_unknown(run):
    counts = {("Black", "yes"): 50, ("Black", "no"): 50, ("White", "yes"): 80, ("White", "no"): 20}
    write_counts("t.csv", ["race", "ok"], counts | {("Race Not Available", "yes"): 90, ("Code 9", "yes"): 40})
    result = run_json_audit(
        run, "t.csv", "--predictions", "ok", "--protected", "race=White", "--unknown", "Code 9"
    )
    assert (result["unknown"], result["worst_pair"]["estimate"]) == ({"race": 130}, pytest.approx(0.625))


def test_percentage_range_uses_column_format(run):
    write_counts(
        "t.csv", ["sex", "apr"], {("F", "9.5%"): 30, ("F", "15%"): 70, ("M", "9.5%"): 80, ("M", "15%"): 20}
    )
    options = ["t.csv", "--target", "apr", "--protected", "sex=M", "--favorable"]
    assert run_json_audit(run, *options, "0..12%")["worst_pair"]["estimate"] == pytest.approx(0.375)
    assert "Every outcome" in run("audit", *options, "0..12", status=2).err


def test_weights_probabilities_and_missing_outcomes_combine(run, hiring):
    probability = np.where(hiring.sex == "F", 0.9, 0.1)
    truth = hiring.result.where(hiring.index % 3 > 0)
    hiring.assign(f=probability, m=1 - probability, w=1 + hiring.index % 2, truth=truth).to_csv(
        "t.csv", index=False
    )
    options = ["--predictions", "result", "--target", "truth", "--favorable", "Hired", "--weights", "w"]
    options += ["--probabilities", "gender", "F=f", "M=m", "--scores", "score", "--by", "date"]
    result = run_json_audit(run, "t.csv", *options, "--out", "t.xlsx", "--html", "t.html")
    assert (result["overall"]["rows"], result["overall"]["accuracy"]) == (3000, pytest.approx(1))
    assert [row["estimator"] for row in result["impact"]] == ["weighted"] * 2 + ["regression"] * 2


def test_audit_imports_no_heavy_library(hiring):
    heavy = {
        "scipy",
        "sklearn",
        "matplotlib",
        "lale",
        "numba",
        "xlsxwriter",
        "jinja2",
        "jsonschema",
        "chardet",
    }
    hiring[:2250].to_csv("hiring.csv", index=False)  # fair months, which need no Mantel-Haenszel ratio
    tokens = ["audit", *HIRING[:-2], "--by", "date"]
    code = (
        f"import sys; from lale_orbis.cli import main; assert main({tokens}) == 0;"
        f"assert not {heavy} & set(sys.modules), {heavy} & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


def test_ambiguous_score_direction_requires_option(run):
    counts = {("F", 0.9, "no"): 70, ("F", 0.1, "yes"): 30, ("M", 0.9, "no"): 30, ("M", 0.1, "yes"): 70}
    write_counts("t.csv", ["sex", "risk", "approved"], counts)
    options = ["t.csv", "--predictions", "approved", "--scores", "risk", "--protected", "sex"]
    assert "--no-lower-is-better" in run("audit", *options, status=2).err
    for answer, expected in ("--lower-is-better", [3 / 7, 1]), ("--no-lower-is-better", [1, 3 / 7]):
        scoring = run_json_audit(run, *options, answer, "--html", "t.html", "--overwrite")["scoring"]
        assert [row["impact_ratio"] for row in scoring] == pytest.approx(expected)


def test_missing_decisions_affect_verdict(run):
    counts = {(sex, decision, decision, 1): 500 for sex in "FM" for decision in ("yes", "no")}
    write_counts("t.csv", ["sex", "truth", "hired", "w"], counts | {("F", "no", None, None): 500})
    options = ["--predictions", "hired", "--target", "truth", "--favorable", "yes", "--weights", "w"]
    result = run_json_audit(run, "t.csv", *options, "--protected", "sex", "--out", "t.xlsx")
    assert (result["verdict"], result["overall"]["rows"]) == ("inconclusive", 2000)
    assert result["missing_decisions"] == {"rows": 500, "shares": {"sex=F": pytest.approx(1 / 3), "sex=M": 0}}
    sheet = pd.read_excel("t.xlsx", "Unknown and small groups", engine="openpyxl", index_col=0)
    assert sheet.People["no decision"] == 500


def test_unnamed_date_column_can_make_verdict_inconclusive(run):
    counts = {
        (sex, f"2025-{month:02d}-15", hired): 200
        for sex in "FM"
        for month in range(1, 13)
        for hired in (0, 1)
    }
    write_counts("t.csv", ["sex", "applied", "hired"], counts | {("F", "2025-12-15", 1): 40})
    result = run_json_audit(run, "t.csv", "--predictions", "hired", "--protected", "sex", "--no-person")
    assert result["verdict"] == "inconclusive"
    assert "'applied'" in result["limits"][0]


def test_further_analyses_reach_every_output_as_text(run, hiring):
    table = hiring.rename(columns={"office": "<i>office"}).assign(years=hiring.index % 7)
    table["=screen"] = np.where(table.score > 40, "pass", "fail")
    table.to_csv("hiring.csv", index=False)
    table[:2000].to_csv("before.csv", index=False)
    options = [*HIRING, "--scores", "score", "--target", "years", "--by", "date", "--baseline", "before.csv"]
    options += ["--controls", "<i>office", "--stages", "=screen", "result"]
    result = run_json_audit(run, *options, "--out", "t.xlsx", "--html", "t.html")
    sheets = pd.read_excel("t.xlsx", sheet_name=None, engine="openpyxl")
    for key, column, sheet, title in [
        ("adjusted", "estimate", "Adjusted favorable rate", "Adjusted"),
        ("funnel", "selection_rate", "Funnel", "Pass rate"),
        ("outcomes_by_score", "mean_outcome", "Outcomes by score", "Mean outcome"),
        ("drift", "psi", "Drift", "PSI"),
    ]:
        assert sheets[sheet][title][0] == pytest.approx(result[key][0][column])
    page, text = Path("t.html").read_text(encoding="utf-8"), run("audit", *options).out
    for title in (
        "Adjusted favorable rate",
        "Adjusted mean score",
        "Pass rates by stage",
        "Outcomes by score",
        "Drift",
    ):
        assert f'aria-label="{title}"' in page
        assert f"{title}:" in text
    assert not any(part in page for part in ["<b>", "<i>", "Rarest"])
    assert not any(
        cell.data_type == "f" for sheet in openpyxl.load_workbook("t.xlsx") for row in sheet for cell in row
    )
    error = run("audit", *HIRING, "--stages", "result", "=screen", status=2).err
    assert all(part in error for part in ["--stages", "'=screen'", "'result'"])


def test_stages_from_one_column_of_the_furthest_stage(run):
    counts = {"Applied": (60, 40), "Phone screen": (30, 30), "Hired": (10, 30)}
    rows = {(sex, name): count for name in counts for sex, count in zip("FM", counts[name], strict=True)}
    write_counts("t.csv", ["sex", "Status"], rows)
    options = ["t.csv", "--protected", "sex", "--stages", "status=applied, phone screen, hired"]
    rates = [row["selection_rate"] for row in run_json_audit(run, *options)["funnel"]]
    assert rates == pytest.approx([0.4, 0.6, 0.25, 0.5, 0.1, 0.3])


def test_page_states_that_percentages_are_shown_as_fractions(run, hiring):
    hiring.assign(bonus=hiring.score.map("{:.1f}%".format)).to_csv("t.csv", index=False)
    run("audit", "t.csv", "--scores", "bonus", "--protected", "sex", "--html", "t.html")
    assert "12% is 0.12" in Path("t.html").read_text(encoding="utf-8")


def test_unreadable_baseline_is_named(run, hiring):
    hiring.assign(score="high").to_csv("before.csv", index=False)
    error = run("audit", *HIRING, "--scores", "score", "--baseline", "before.csv", status=2).err
    assert all(part in error for part in ["--baseline", "before.csv", "'score'"])


def test_one_sided_attribute_leaves_the_reference_group_behind(run):
    write_counts("t.csv", ["age", "hired"], {(30, 1): 200, (30, 0): 300, (70, 1): 400, (70, 0): 100})
    options = ["t.csv", "--predictions", "hired", "--protected", "age<62"]
    result = run_json_audit(run, *options, "--one-sided", "age")
    assert (result["verdict"], [row["impact_ratio"] for row in result["impact"]]) == ("met", [1, 1])
    assert run_json_audit(run, *options)["verdict"] == "not met"

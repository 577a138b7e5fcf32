"""`predict` with --top, --by, --person, --reason-codes, --override-verdict and --unknown."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from lale_orbis import OrbisClassifier, audit, save

PREDICT = "predict model.skops visits.csv --out out.csv"


@pytest.fixture
def write_model(run):
    """Writes 600 visits of about 190 patients, and returns a function that saves a model of them."""
    generator = np.random.default_rng(0)
    visits = pd.DataFrame({"sex": generator.choice(["F", "M"], 600), "risk": generator.normal(size=600)})
    visits.assign(patient=generator.integers(200, size=600)).to_csv("visits.csv", index=False)
    noisy_risk = visits.risk + generator.normal(size=600)

    def write_model(labels=("no", "yes"), **attributes):
        model = OrbisClassifier(
            favorable_labels=["yes"],
            protected_attributes=[{"feature": "sex"}],
            method="weight",
            random_state=0,
        ).fit(visits, pd.qcut(noisy_risk, len(labels), labels=labels).astype(str))
        vars(model).update({"fair_shares_": [[0.2, 0.4]]} | attributes)
        save(model, "model.skops")

    return write_model


@pytest.mark.parametrize(
    ("labels", "person_column", "option"),
    [(("no", "yes"), "patient", ""), (("no", "wait", "yes"), None, "--person Patient")],
)
def test_top_selects_persons_by_mean_score(run, write_model, labels, person_column, option):
    write_model(labels, person_column_=person_column)
    run(f"{PREDICT} --top 60 --reasons 1 {option}")
    output = pd.read_csv("out.csv")
    expected_patients = output.groupby("patient").prediction_score.mean().nlargest(60).index
    assert (output.prediction == "yes").equals(output.patient.isin(expected_patients))
    assert output.reason_1[output.prediction == "yes"].isna().all()


def test_person_without_top_decides_by_sign_of_mean_score(run, write_model):
    write_model()
    run(f"{PREDICT} --person patient")
    output = pd.read_csv("out.csv")
    assert (output.prediction == "yes").equals(
        output.groupby("patient").prediction_score.transform("mean") > 0
    )


def test_top_selects_rows_of_person_model_only_on_request(run, write_model):
    write_model(person_column_="member")
    assert "'member'" in run(f"{PREDICT} --top 180", status=2).err
    run(f"{PREDICT} --top 180 --no-person")
    assert (pd.read_csv("out.csv").prediction == "yes").sum() == 180


@pytest.mark.parametrize(
    ("verdict", "top", "expected_verdict"),
    [("not met", 30, "not met"), ("met", 30, "inconclusive"), ("met", 180, "met")],
)
def test_override_selects_and_records_verdict(run, write_model, verdict, top, expected_verdict):
    write_model(verdict_=verdict)
    assert "--override-verdict" in run(f"{PREDICT} --top 30", status=2).err
    run(f"{PREDICT} --top {top} --override-verdict")
    output = pd.read_csv("out.csv")
    scores = output.groupby("prediction").prediction_score
    assert scores.size()["yes"] == top and scores.min()["yes"] >= scores.max()["no"]
    assert set(output.prediction_verdict) == {expected_verdict}


def test_unknown_value_is_scored_as_missing(run, write_model):
    write_model()
    pd.DataFrame({"risk": [-999, None, 1], "patient": [1, 2, 3]}).to_csv("visits.csv", index=False)
    run(f"{PREDICT} --unknown risk=-999")
    scores = pd.read_csv("out.csv").prediction_score
    assert scores[0] == scores[1] != scores[2]


def write_clinics(clinics):
    visits = pd.read_csv("visits.csv")
    visits.assign(clinic=np.resize(clinics, len(visits))).to_csv("visits.csv", index=False)


@pytest.mark.parametrize("option", ["", "--person patient"])
def test_top_by_fills_each_segment_and_audits_the_selection(run, write_model, option):
    write_model(fair_shares_=[[0.1, 0.5]])
    write_clinics(["small"] * 3 + ["north", "North ", "south"] * 199)
    result = run(f"{PREDICT} --top 55 --by Clinic {option}")
    output = pd.read_csv("out.csv").assign(clinic=lambda rows: rows.clinic.str.strip().str.lower())
    keys = ["clinic", output.patient if option else output.index.to_series()]
    candidates = output.groupby(keys).head(1)
    assert (output.groupby(keys).prediction.nunique() == 1).all()
    means = output.groupby(keys).prediction_score.transform("mean")
    for _, rows in candidates.groupby("clinic"):
        scores, is_selected = means[rows.index], rows.prediction == "yes"
        assert sorted(scores[is_selected]) == sorted(scores)[-55:]
    assert "'small'" in result.err

    expected = audit(
        candidates[["sex"]],
        y_pred=candidates.prediction,
        favorable_labels=["yes"],
        protected_attributes=[{"feature": "sex"}],
        people=candidates.patient if option else None,
        by=candidates.clinic,
    )
    stratified = expected.comparisons.query("kind == 'stratified'").iloc[0]
    assert f": {expected.verdict}" in result.out and f"{stratified.estimate:.3f}" in result.out


def test_top_by_says_when_it_cannot_audit_or_a_segment_is_missing(run, write_model):
    write_model()
    assert "--top" in run(f"{PREDICT} --by clinic", status=2).err
    write_clinics(["north", "south", None])
    assert "200 rows" in run(f"{PREDICT} --top 90 --by clinic", status=2).err
    write_clinics(["north", "south"])
    pd.read_csv("visits.csv").drop(columns="sex").to_csv("visits.csv", index=False)
    result = run(f"{PREDICT} --top 90 --by clinic")
    assert "'sex'" in result.err and "Verdict" not in result.out


def test_reason_codes_stay_text_and_are_checked_before_writing(run, write_model):
    write_model()
    command = "predict model.skops visits.csv --out out.xlsx --reason-codes codes.csv"
    Path("codes.csv").write_text("column,direction,code,wording\nother,,1,x\n")
    assert "'risk'" in run(command, status=2).err and not Path("out.xlsx").exists()
    Path("codes.csv").write_text("column,direction,code,wording\nrisk,,007,=1+1\n")
    run(command)
    output = pd.read_excel("out.xlsx", dtype=str, engine="openpyxl").query("prediction == 'no'")
    assert set(output.reason_1_code) == {"007"} and set(output.reason_1_wording) == {"=1+1"}
    assert set(output.reason_1_direction) == {"too low"}


def test_continuous_outcome_is_reported_as_a_range(run):
    generator = np.random.default_rng(0)
    X = pd.DataFrame({"sex": generator.choice(["F", "M"], 400), "risk": generator.normal(size=400)})
    info = {"favorable_labels": [[2000, np.inf]], "protected_attributes": [{"feature": "sex"}]}
    cost = 2000 + 500 * (X.risk + generator.normal(size=400))
    save(OrbisClassifier(**info, method="weight").fit(X, cost), "model.skops")
    X.to_csv("visits.csv", index=False)
    assert "2000 or more" in run(PREDICT).err
    output = pd.read_csv("out.csv")
    assert (output.prediction_range == "2000 or more").equals(output.prediction >= 2000)

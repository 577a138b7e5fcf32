"""How `audit` passes its arguments to the adjusted gaps, the outcomes by score and the drift."""

import json
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from lale_orbis import audit, report

RACE = {"protected_attributes": [{"feature": "race", "reference_group": ["White"]}]}


def simulate_loans(row_count=3000, seed=0, shifted_month=13):
    """Debt explains the whole gap in approvals, not in the APR. From `shifted_month`, it is wider."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"race": rng.choice(["White", "Black"], row_count), "age": rng.normal(40, 9, row_count)})
    month, is_black = rng.integers(1, 5, row_count), X.race == "Black"
    X["application"], X["date"] = (
        np.arange(row_count) + seed * row_count,
        pd.to_datetime([f"2025-{index:02d}" for index in month]),
    )
    X["debt"] = rng.normal(is_black * np.where(month >= shifted_month, 1.5, 0.1))
    X["approved"] = rng.logistic(1 - 2 * X.debt) > 0
    X["apr"] = rng.normal(8 + X.debt + 0.5 * is_black, 0.5)
    return X


def test_decisions_and_amounts_are_adjusted_as_by_statsmodels():
    X = simulate_loans(shifted_month=1)
    options = {"y_pred": X.approved.mask(X.index < 100), "scores": X.apr, "lower_is_better": True, **RACE}
    result = audit(X, controls=["debt", "age"], **options)
    adjusted, table = (
        result.adjusted.set_index("measure"),
        X.assign(black=(X.race == "Black") * 1, y=X.approved * 1),
    )
    effects = smf.logit("y ~ black + debt + age", table[100:]).fit(disp=False).get_margeff(dummy=True)
    assert adjusted.estimate["favorable_rate"] == pytest.approx(effects.margeff[0], abs=1e-6)
    expected = smf.ols("apr ~ black + debt + age", table).fit(cov_type="HC1").conf_int().loc["black"]
    assert adjusted.loc["score", ["low", "high"]].tolist() == pytest.approx(expected.tolist(), rel=1e-3)
    assert adjusted.low["favorable_rate"] < 0 < adjusted.high["favorable_rate"]
    assert result.verdict == audit(X, **options).verdict == "not met"

    by_outcome = audit(X, X.apr, favorable_labels=[[0, 9]], controls=["debt", "age"], **RACE).adjusted
    assert by_outcome.set_index("measure").estimate["outcome"] == pytest.approx(adjusted.estimate["score"])


@pytest.mark.parametrize("parameter", ["y_true", "y_pred"])
def test_amount_without_favorable_values_is_adjusted_as_a_score(parameter):
    X = simulate_loans(400)
    actual, expected = (
        audit(X, **{name: X.apr}, controls=["debt"], **RACE) for name in (parameter, "scores")
    )
    pd.testing.assert_frame_equal(actual.adjusted, expected.adjusted)
    assert f"{actual.adjusted.percent_estimate[0]:+.1f}%" in actual.summary()
    with pytest.raises(ValueError, match="favorable_labels"):
        audit(X, **{parameter: X.apr}, **RACE)


def test_score_can_be_a_control_unless_it_is_audited():
    X = simulate_loans(400)
    options = {"scores": X.apr, "lower_is_better": True, "controls": ["apr"], **RACE}
    assert audit(X, y_pred=X.approved, **options).adjusted.measure.tolist() == ["favorable_rate"]
    with pytest.raises(ValueError, match="'apr' in controls"):
        audit(X, **options)


def test_withheld_group_is_in_no_further_table():
    X = pd.DataFrame({"race": np.repeat(list("abcd"), [600, 600, 20, 3])})
    X["sex"], X["debt"] = np.resize(["F", "M"], len(X)), np.random.default_rng(0).normal(size=len(X))
    attributes = [{"feature": "race"}, {"feature": "sex"}]
    result = audit(X, X.debt, X.index % 2, scores=X.debt, controls=["debt"], protected_attributes=attributes)
    for table in result.adjusted, result.contributions, result.outcomes_by_score, result.calibration:
        assert {"race=b", "race=c", "race=d"} & set(table.group) == {"race=b"}
    assert "race=d" not in json.dumps(result.to_dict()) + report.audit_page(result)


def test_outcomes_of_a_few_rows_without_a_score_cannot_be_derived():
    X = simulate_loans(1000)
    scores = -X.debt.mask(X.index.isin(X.index[X.race == "Black"][:2]))
    result = audit(X, X.approved, scores=scores, favorable_labels=[True], **RACE)
    table = result.outcomes_by_score.set_index("group")
    assert table.loc["race=Black", ["mean_outcome", "unadjusted"]].isna().all()
    assert table.mean_outcome["race=White"] == pytest.approx(X.approved[X.race == "White"].mean())
    assert np.isfinite(table.estimate["race=Black"])
    assert (
        0 < result.calibration.query("group == 'race=Black'").people.sum() <= table.people["race=Black"] - 5
    )


@pytest.mark.parametrize("favorable_labels", [None, [[4, np.inf]]])
def test_equal_predicted_cost_hides_greater_need(favorable_labels):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"race": rng.choice(["White", "Black"], 4000)})
    risk = rng.gamma(4, size=len(X))
    need, is_enrolled = rng.poisson(risk + (X.race == "Black")), pd.Series(risk > 6, name="selected")
    result = audit(X, need, is_enrolled, scores=risk, favorable_labels=favorable_labels, **RACE)
    gap = result.outcomes_by_score.set_index("group").loc["race=Black"]
    assert 0.7 < gap.low < 1 < gap.high
    assert result.overall["favorable_rate"] == pytest.approx(is_enrolled.mean())
    assert ("auc" in gap) == (favorable_labels is not None)


def test_alarm_is_traced_to_the_shifted_feature():
    X, baseline = simulate_loans(6000, shifted_month=4), simulate_loans(seed=1)
    repaid = X.debt < 0.5
    options = {"scores": X.apr, "lower_is_better": True, "by": "date", "favorable_labels": [True], **RACE}
    result = audit(X.drop(columns="apr"), repaid.rename("repaid"), X.approved, baseline=baseline, **options)
    drift = result.drift.set_index(["period", "feature"])["shift"]
    assert set(drift["all"].index) == {"race", "age", "debt", "apr"}
    assert set(drift[drift == "major"].index) == {("2025-04", "debt"), ("2025-04", "apr")}
    assert result.alarm_features.feature.tolist() == ["debt", "age"]
    expected = (repaid == X.approved).groupby(X.date).mean()
    assert result.accuracy_by_period.accuracy.tolist() == pytest.approx(expected.tolist())
    assert audit(baseline, y_pred=baseline.approved, baseline=baseline, **RACE).alarm_features is None


def test_alarm_is_traced_to_a_shifted_score():
    X, baseline = (simulate_loans(seed=seed)[["race", "debt"]] for seed in (0, 1))
    baseline["rating"], rating = -baseline.debt, -X.debt - (X.race == "Black")
    result = audit(X.drop(columns="debt"), y_pred=rating > 0, scores=rating.rename("rating"),
                   baseline=baseline.drop(columns="debt"), **RACE)  # fmt: skip
    ratios = [
        (scores > 0).groupby(table.race).mean().pipe(lambda rates: rates.Black / rates.White)
        for scores, table in [(baseline.rating, baseline), (rating, X)]
    ]
    result = pickle.loads(pickle.dumps(result))
    assert "rating" in report.audit_page(result)
    match = re.search(r"'rating' by (\d\.\d+)", result.summary())
    assert float(match[1]) == pytest.approx(ratios[0] - ratios[1], abs=0.05)


def test_drift_pools_the_segments_of_under_five_persons():
    X = simulate_loans(600)
    office = pd.Series(np.repeat(["North", "South", "Attic"], [400, 197, 3]))
    drift = audit(X, y_pred=X.approved, by=office, baseline=X, **RACE).drift
    assert drift.people.unique().tolist() == [600, 400, 200]


def test_baseline_with_other_columns_is_an_error():
    X = simulate_loans(300)
    with pytest.raises(ValueError, match=r"baseline.*'debt'.*'dti'"):
        audit(X, y_pred=X.approved, baseline=X.rename(columns={"debt": "dti"}), **RACE)

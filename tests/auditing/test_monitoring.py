import numpy as np
import pandas as pd
import pytest

from experiments import monitoring as experiment
from lale_orbis import audit
from lale_orbis.auditing.inputs import assign_segments

SEX = {"protected_attributes": [{"feature": "sex"}]}


def simulate_decisions(ratios, rows=2000, seed=0):
    """A month of decisions for each ratio."""
    rng, month = np.random.default_rng(seed), np.arange(len(ratios)).repeat(rows)
    is_woman = rng.random(len(month)) < 0.4
    approved = rng.random(len(month)) < 0.4 * np.where(is_woman, np.array(ratios)[month], 1)
    days = (np.datetime64("2025-01") + month).astype("datetime64[D]") + rng.integers(28, size=len(month))
    return pd.DataFrame({"sex": np.where(is_woman, "F", "M"), "approved": approved, "date": days})


def run_audit(table, **options):
    return audit(table[["sex"]], None, table.approved, **SEX, **{"by": table.get("date")} | options)


@pytest.mark.parametrize("name", [name for name, model in experiment.FAIR.items() if model[0] <= 2000])
def test_false_alarm_rate_is_at_most_five_percent(name):
    rows, shares, rate, ratios = experiment.FAIR[name]
    is_triggered = experiment.alarms(rows, shares, rate * np.array([ratios] * 12), seed=1)
    assert is_triggered.any(axis=0).mean() <= 0.05


def test_decline_is_detected_within_two_months():
    is_detected = [
        bool(run_audit(simulate_decisions([0.9] * 6 + [0.65] * 2, seed=seed)).alarms) for seed in range(30)
    ]
    assert np.mean(is_detected) >= 0.9


def test_monthly_reruns_raise_the_same_alarms_as_one_final_run():
    table = simulate_decisions([0.9] * 5 + [0.7] * 7)
    final = run_audit(table)
    assert (final.verdict, final.passes) == ("not met", False)
    assert not final.monitoring.table.alarm[:5].any()
    for months in range(1, 12):
        assert (
            run_audit(table[: 2000 * months]).alarms
            == final.alarms[: final.monitoring.table.alarm[:months].sum()]
        )


def test_small_months_are_pooled_and_still_detect_violations():
    fair = run_audit(simulate_decisions([1] * 12, rows=25))
    assert fair.passes
    assert fair.monitoring.table.rows.sum() == 300
    assert fair.monitoring.table.segment.str.contains(" to ").all()
    assert run_audit(simulate_decisions([0.2] * 12, rows=40)).alarms


def test_audit_does_not_pass_without_an_estimate():
    table = simulate_decisions([1] * 3).assign(approved=False)
    assert not run_audit(table, favorable_labels=[True]).passes


@pytest.mark.parametrize(
    "convert_dates",
    [
        lambda dates: dates.dt.strftime("%Y-%m"),
        lambda dates: dates.dt.date,
        lambda dates: dates.dt.strftime("%Y-%m-%dT00:30+09:00"),
        lambda dates: dates.dt.to_period("M"),
        lambda dates: dates.dt.tz_localize("Asia/Tokyo"),
        lambda dates: dates.dt.strftime("%Y%m%d").astype(int),
        lambda dates: dates.astype("category"),
        lambda dates: dates.dt.month,
    ],
)
def test_dates_in_any_form_and_order_give_the_same_months(convert_dates):
    table = simulate_decisions([0.9] * 3 + [0.5], rows=800)
    shuffled = table.sample(frac=1, random_state=0)
    result = run_audit(shuffled, by=convert_dates(shuffled.date), every="month").monitoring.table
    pd.testing.assert_frame_equal(
        *(frame.drop(columns="segment") for frame in (result, run_audit(table).monitoring.table))
    )


@pytest.mark.parametrize(
    ("every", "first"), [("week", "2024-12-30"), ("quarter", "2025Q1"), ("day", "2025-01-01")]
)
def test_periods_are_named(every, first):
    assert run_audit(simulate_decisions([1], rows=4000), every=every).monitoring.table.segment[0] == first


def test_violating_segment_is_named_and_tiny_segment_is_not():
    table = simulate_decisions([1, 0.5, 1])
    office = table.date.dt.month.map({1: "North", 2: "South", 3: "West"})
    office[:2], office[2:22] = "Attic", None
    result = run_audit(table, by=office)
    assert result.monitoring.table.set_index("segment").alarm.to_dict() == {
        "North": False,
        "South": True,
        "West": False,
        "unknown (missing) and 1 of under 5 people": False,
    }
    assert "Attic" not in repr(result) + str(result.to_dict())


def test_repeated_persons_and_weights_do_not_add_evidence():
    table = simulate_decisions([0.7], rows=150, seed=2)
    repeated = table.loc[table.index.repeat(40)]
    assert run_audit(repeated).alarms
    assert not run_audit(repeated, people=repeated.index).alarms
    assert not run_audit(table, sample_weight=np.full(150, 40)).alarms


def test_estimated_groups_and_error_rates_are_monitored():
    table = simulate_decisions([1, 1, 0.4])
    probability = np.where(table.sex == "F", 0.95, 0.03)
    attribute = {"feature": "sex", "probabilities": {"F": "f", "M": "m"}}
    X = pd.DataFrame({"f": probability, "m": 1 - probability})
    estimated = audit(X, None, table.approved, protected_attributes=[attribute], by=table.date)
    y_true = np.arange(len(table)) % 4 > 0
    error_rate_audit = audit(
        table, y_true, table.approved, favorable_labels=[1], **SEX, by="date", constraint="equalized_odds"
    )
    for result in estimated, error_rate_audit:
        assert result.monitoring.table.alarm.tolist() == [False, False, True]


def test_narrow_overall_violation_fails_without_an_alarm():
    approved = np.concatenate([np.arange(2000) % 100 < selected_count for selected_count in (36, 49)])
    table = pd.DataFrame({"sex": np.repeat(["F", "M"], 2000), "approved": approved})
    segment = np.arange(4000) // 100 % 10
    segments, periods = run_audit(table, by=segment), run_audit(table, by=segment, every="month")
    assert (segments.verdict, segments.alarms, segments.passes) == ("not met", [], False)
    assert (periods.verdict, periods.alarms, periods.passes) == ("not met", [], False)


def test_period_without_weight_or_scores_is_omitted():
    table = simulate_decisions([1, 1, 1], rows=300)
    is_included = table.date.dt.month != 2
    by_scores = audit(table, scores=table.index.where(is_included) % 7, **SEX, by="date")
    for result in run_audit(table, sample_weight=is_included * 1), by_scores:
        assert result.monitoring.table.segment.tolist() == ["2025-01", "2025-03"]


def test_serial_dates_give_calendar_periods():
    frame = pd.DataFrame({"applied": [45658, 45747, 45748], "sas_date": [23390, 23421, 23450]})
    assert assign_segments(frame.applied, "quarter", frame).names == ["2025Q1", "2025Q2"]
    with pytest.raises(ValueError, match="23390"):
        assign_segments(frame.sas_date, "month", frame)

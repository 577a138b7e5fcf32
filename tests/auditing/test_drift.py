"""Drift against a baseline, compared with pandas and scikit-learn."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from lale_orbis.auditing import drift
from lale_orbis.auditing.inputs import Segments
from lale_orbis.auditing.monitoring import Alarm
from lale_orbis.fairness.counts import Population
from lale_orbis.groups import Groups


def make_table(seed, size=4000):
    generator = np.random.default_rng(seed)
    columns = {name: generator.normal(size=size) for name in ("income", "debt", "noise")}
    columns["sex"], columns["region"] = (
        generator.choice(["F", "M"], size),
        generator.choice(list("abc"), size),
    )
    return pd.DataFrame(columns)


def make_population(table):
    return Population.from_outcomes(Groups.of(table, [{"feature": "sex"}]), table.debt.to_numpy() < 0)


def compute_drift(table, baseline, *arguments):
    return drift.compute_drift(*drift.assign_bins(table, baseline), *arguments)


def compute_expected_psi(column, baseline):
    if column.dtype.kind == "f":
        edges = [-np.inf, *baseline.quantile(np.arange(1, 10) / 10, interpolation="lower"), np.inf]
        column, baseline = pd.cut(column, edges), pd.cut(baseline, edges)
    actual, expected = (values.value_counts(normalize=True, dropna=False) for values in (column, baseline))
    return ((actual - expected) * np.log(actual / expected)).sum()


def test_psi_matches_pandas_overall_and_by_period():
    table, baseline = make_table(0), make_table(1)
    table.loc[2000:, "income"] += 0.8
    table.loc[::7, ["debt", "region"]] = baseline.loc[::30, ["debt", "region"]] = None
    segments = Segments(np.repeat([-1, 0, 1], [500, 1500, 2000]), ["January", "February"], "month")
    result = compute_drift(table, baseline, make_population(table), segments)
    subsets = {"all": table, "January": table[500:2000], "February": table[2000:]}
    assert len(result) == 15
    for row in result.itertuples():
        expected = compute_expected_psi(subsets[row.period][row.feature], baseline[row.feature])
        assert (row.psi, row.people) == pytest.approx((expected, len(subsets[row.period])))
    assert result[result.feature == "income"]["shift"].tolist() == ["moderate", "none", "major"]


def test_weights_equal_repeated_rows():
    table, baseline = make_table(0), make_table(1)
    weights = np.where(table.income > 0, 3, 1)
    repeated = table.loc[table.index.repeat(weights)]
    actual = compute_drift(table, baseline, replace(make_population(table), weights=weights / 2))
    expected = compute_drift(repeated, baseline, make_population(repeated))
    assert actual.psi.tolist() == pytest.approx(expected.psi.tolist())


def test_unseen_missing_tied_and_dated_values_shift_but_spellings_and_identifiers_do_not():
    table, baseline = make_table(0), make_table(1)
    table["region"] = table.region.replace("c", "unseen")
    table["income"], table["sex"] = np.nan, table.sex.str.lower()
    baseline["note"], table["note"] = np.nan, "filled"
    table["flag"], baseline["flag"] = (table.noise > 0).astype(int), (baseline.noise > -2).astype(int)
    table["id"], baseline["id"] = "a" + table.index.astype(str), "b" + baseline.index.astype(str)
    baseline["date"] = pd.date_range("2020-01-01", periods=len(baseline), freq="h")
    table["date"] = (baseline.date + pd.Timedelta(days=90)).astype(str)
    result = compute_drift(table, baseline, make_population(table))
    assert set(result.feature[result["shift"] != "none"]) == {"region", "income", "flag", "date", "note"}
    assert np.isfinite(result.psi).all()


def test_sampling_noise_of_small_periods_is_no_shift():
    table = make_table(0)
    segments = Segments(np.arange(4000) // 40, list(map(str, range(100))), "week")
    result = compute_drift(table, make_table(1), make_population(table), segments)
    assert (result.psi > 0.1).mean() > 0.4
    assert (result["shift"] != "none").mean() < 0.03


def test_segment_of_under_five_persons_is_omitted():
    table = make_table(0, 100)
    population = replace(make_population(table), people=np.arange(100) // 5)
    segments = Segments(np.repeat([0, 1], [20, 80]), ["small", "large"], None)
    result = compute_drift(table, table, population, segments)
    assert dict(zip(result.segment, result.people, strict=True)) == {"all": 20, "large": 16}
    accuracy = drift.compute_accuracy_by_segment(population, table.income.to_numpy() > 0, segments)
    assert accuracy.empty  # The overall accuracy minus that of "large" would give that of "small".
    segments = Segments(np.repeat([0, 1, 2], [20, 30, 50]), ["small", "medium", "large"], None)
    accuracy = drift.compute_accuracy_by_segment(population, table.income.to_numpy() > 0, segments)
    assert len(accuracy) == 1


def test_baseline_with_other_columns_or_types_is_named():
    table = make_table(0, 100)
    with pytest.raises(ValueError, match=r"baseline.*'debt'.*'loans'"):
        drift.select_drift_columns(table, table.rename(columns={"debt": "loans"}))
    selected = drift.select_drift_columns(table, table.drop(columns="debt").iloc[:, ::-1], ["debt"])
    pd.testing.assert_frame_equal(*selected)
    with pytest.raises(ValueError, match="'income'"):
        compute_drift(table, table.assign(income="high"), make_population(table))


def test_accuracy_by_period_matches_scikit_learn():
    table = make_table(0)
    scores, weights = (table.noise - table.debt).to_numpy(), np.exp(table.income.to_numpy())
    population = Population.from_outcomes(
        make_population(table).groups, table.debt.to_numpy() < 0, np.arange(4000) < 1500, weights
    )
    segments = Segments(np.arange(4000) // 2000, ["2023", "2024"], "year")
    result = drift.compute_accuracy_by_segment(population, scores > 0, segments, scores)
    labels, scores, weights = table.debt[:1500] < 0, scores[:1500], weights[:1500]
    expected = [
        metric(labels, values, sample_weight=weights)
        for metric, values in [
            (accuracy_score, scores > 0),
            (balanced_accuracy_score, scores > 0),
            (roc_auc_score, scores),
        ]
    ]
    assert result.period.tolist() == ["2023"]
    assert result.iloc[0, 1:].tolist() == pytest.approx([1500, *expected])


def test_alarm_is_attributed_to_the_feature_that_shifted_and_matters():
    table, baseline = make_table(0), make_table(1)
    is_female = table.sex == "F"
    baseline["noise"] += baseline.income
    table["income"] -= 0.8 * is_female
    table["noise"] += table.income - 2 * is_female  # Shifts more and is correlated, but decides nothing.
    decisions = (table.income > table.debt).to_numpy()
    bins, baseline_bins = drift.assign_bins(table.drop(columns="sex"), baseline)
    alarm = Alarm(range(1), "favorable_rate", "sex=F", "sex=M", 0.6)
    ranking = drift.rank_alarm_features(
        alarm, bins, make_population(table), decisions, baseline_bins, make_population(baseline), True
    ).set_index("feature")
    ratio_change = decisions[is_female].mean() / decisions[~is_female].mean() - 1
    assert ranking.psi.idxmax() == "noise"
    assert ranking.index[0] == "income"
    assert ranking.contribution.income == pytest.approx(ratio_change, abs=0.08)
    assert ranking.contribution.drop("income").abs().max() < 0.08

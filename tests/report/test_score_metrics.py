"""The metrics of an evaluation, against scikit-learn, SciPy and plain pandas."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from sklearn.metrics import confusion_matrix, precision_score, roc_auc_score

from lale_orbis.auditing.score_outcomes import compute_bin_edges, compute_calibration_table
from lale_orbis.fairness.counts import Population
from lale_orbis.fairness.goal import Goal
from lale_orbis.fairness.verdict import compute_verdict
from lale_orbis.groups import Groups
from lale_orbis.report import score_metrics
from lale_orbis.report.score_metrics import compute_disparity_drivers, find_frequent_reasons


@pytest.fixture(scope="module")
def rows():
    """Tied scores, integer weights, missing outcomes, and a group of three."""
    rng, n = np.random.default_rng(0), 3000
    group = np.r_[["tiny"] * 3, rng.choice(["a", "b", "c"], n - 3, p=[0.6, 0.37, 0.03])]
    score = (rng.normal(size=n) - 0.5 * (group == "b")).round(1)
    probability = 1 / (1 + np.exp(-score))
    outcomes = {"favorable": rng.random(n) < probability, "known": rng.random(n) < 0.8}
    return pd.DataFrame(outcomes).assign(
        group=group, score=score, p=probability, weight=rng.integers(1, 5, n)
    )


def make_population(rows, people=None):
    groups = Groups.of(rows, [{"feature": "group"}])
    arrays = rows.favorable.to_numpy(), rows.known.to_numpy(), rows.weight.to_numpy(float)
    return Population.from_outcomes(groups, *arrays, people)


def compute_group_means(rows, values):
    return (values * rows.weight).groupby(rows.group).sum() / rows.weight.groupby(rows.group).sum()


def test_ranking_metrics_match_scikit_learn_and_scipy(rows):
    known = rows[rows.known]
    repeated = known.loc[known.index.repeat(known.weight)]
    precision = precision_score(known.favorable, known.score > 0, sample_weight=known.weight)
    assert score_metrics.compute_ranking_metrics(
        make_population(rows), rows.score.to_numpy()
    ) == pytest.approx(
        {
            "auc": roc_auc_score(known.favorable, known.score, sample_weight=known.weight),
            "ks": ks_2samp(repeated.score[repeated.favorable], repeated.score[~repeated.favorable]).statistic,
            "precision": precision,
            "lift": precision / repeated.favorable.mean(),
        }
    )


@pytest.mark.parametrize("constraint", ["disparate_impact", "equal_opportunity"])
def test_cutoff_table_matches_brute_force(rows, constraint):
    table = score_metrics.compute_cutoff_table(
        Goal.from_parameters({"constraint": constraint}), make_population(rows), rows.score.to_numpy()
    )
    known, is_ratio = rows[rows.known], constraint == "disparate_impact"
    eligible = rows if is_ratio else known[known.favorable]
    assert len(table) > 25
    for cutoff_row in table.itertuples():
        rates = compute_group_means(eligible, eligible.score > cutoff_row.cutoff)[["a", "b", "c"]]
        assert cutoff_row.estimate == pytest.approx(rates.min() / rates.max() if is_ratio else np.ptp(rates))
        assert (
            cutoff_row.bound <= cutoff_row.estimate if is_ratio else cutoff_row.bound >= cutoff_row.estimate
        )
        assert cutoff_row.favorable_rate == pytest.approx(
            np.average(rows.score > cutoff_row.cutoff, weights=rows.weight)
        )
        selected = known[known.score > cutoff_row.cutoff]
        assert cutoff_row.precision == pytest.approx(np.average(selected.favorable, weights=selected.weight))


def test_calibration_matches_group_means(rows):
    table, known = (
        compute_calibration_table(make_population(rows), rows.p.to_numpy(), 0.975),
        rows[rows.known],
    )
    totals, bins = table[table.bin == 0], table[table.bin > 0]
    assert totals.group.tolist() == ["group=a", "group=b", "group=c"]
    assert totals.predicted.tolist() == pytest.approx(compute_group_means(known, known.p)[:3].tolist())
    assert totals.observed.tolist() == pytest.approx(compute_group_means(known, known.favorable)[:3].tolist())
    assert bins.people.min() >= 25 and bins.groupby("group").people.sum().tolist() == totals.people.tolist()

    lowest = known[known.group == "a"].nsmallest(bins.people.iloc[0], "p")
    assert bins.observed.iloc[0] == pytest.approx(np.average(lowest.favorable, weights=lowest.weight))


def test_zero_weight_group_has_no_calibration(rows):
    population = make_population(rows.assign(weight=rows.weight * (rows.group != "c")))
    assert set(compute_calibration_table(population, rows.p.to_numpy(), 0.975).group) == {
        "group=a",
        "group=b",
    }


def test_many_rows_of_few_persons_are_suppressed(rows):
    people = np.where(rows.group == "c", rows.index % 4, rows.index + 4)
    assert "group=c" not in set(
        compute_calibration_table(make_population(rows, people), rows.p.to_numpy(), 0.975).group
    )

    decisions = rows.favorable.to_numpy() | (people == 0)
    counts = score_metrics.compute_confusion_counts(make_population(rows, people), decisions)
    assert (decisions & ~rows.favorable & rows.known).sum() >= 5
    assert counts["wrongly_favorable"] is None and counts["wrongly_unfavorable"] == 0


def test_confusion_counts_are_unweighted(rows):
    known = rows[rows.known]
    kinds = ["rightly_unfavorable", "wrongly_favorable", "wrongly_unfavorable", "rightly_favorable"]
    expected = dict(zip(kinds, confusion_matrix(known.favorable, known.score > 0).ravel(), strict=True))
    assert (
        score_metrics.compute_confusion_counts(make_population(rows), rows.score.to_numpy() > 0) == expected
    )


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 40)), min_size=1, max_size=120))
def test_every_bin_has_five_persons(pairs):
    values, people = np.array(pairs).T
    edges = compute_bin_edges(values, people, 100)
    in_bins = pd.Series(people).groupby(np.searchsorted(edges, values)).nunique()
    assert len(in_bins) == len(edges) + 1 and (in_bins.min() >= 5 or not len(edges))


def test_frequent_reasons_omit_tiny_groups(rows):
    first = pd.Series(np.select([rows.group == "tiny", rows.score < -1], ["secret", "debt"], "income"))
    table = find_frequent_reasons(make_population(rows), first).set_index(["group", "column"]).share
    assert table["group=b", "debt"] == pytest.approx(compute_group_means(rows, first == "debt")["b"])
    assert table["group=a"].index.tolist() == ["income", "debt"] and "group=tiny" not in table


def test_drivers_sum_to_mean_score_difference(rows):
    rows = rows[rows.group.isin(["a", "b"])]
    penalty = -0.5 * (rows.group == "b")
    contributions, population = (
        pd.DataFrame({"rest": rows.score - penalty, "zip": penalty}),
        make_population(rows),
    )
    verdict = compute_verdict(Goal.from_parameters(), population.count_selected(rows.score.to_numpy() > 0))
    table = compute_disparity_drivers(population, contributions, verdict)
    assert table.iloc[0].tolist() == ["group", "group=b", "group=a", "zip", pytest.approx(-0.5)]
    assert table.effect.sum() == pytest.approx(compute_group_means(rows, rows.score).diff()["b"], abs=1e-5)

    one_person_group = replace(population, people=(rows.group == "a").to_numpy() * np.arange(len(rows)))
    assert compute_disparity_drivers(one_person_group, contributions, verdict).empty

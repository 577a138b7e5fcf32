"""Metrics of a model's score on held-out rows, and the effects of its features on that score.

No bin or count describes fewer than `MIN_DISCLOSURE_COUNT` persons.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from ..auditing.score_outcomes import compute_bin_edges, list_attribute_partitions
from ..classifiers.base import FairClassifier
from ..decisions.evaluator import CandidateEvaluator
from ..explanations.attributions import rank_adverse_columns
from ..fairness.counts import FAVORABLE, KNOWN_OUTCOMES, NO_OUTCOME, UNFAVORABLE, Population, compute_ratio
from ..fairness.goal import Goal
from ..fairness.inference import compute_z_score
from ..fairness.verdict import Verdict
from ..groups import MIN_DISCLOSURE_COUNT

MAX_SAMPLE_ROWS = 2000
_MAX_CUTOFFS, _REASONS_PER_GROUP = 100, 3
_MIN_PERMUTED_ROWS, _MAX_PERMUTED_CELLS = 100, 4_000_000
_BLOCK_COUNT, _RETAINED_BLOCK_COUNT = 48, 16


def compute_cutoff_table(goal: Goal, population: Population, scores: np.ndarray) -> pd.DataFrame:
    """Measure the decisions `scores > cutoff` for each percentile of the scores.

    `estimate` is the worst ratio or gap among the groups that are large enough to judge, and `bound` its
    one-sided confidence bound.
    """
    is_eligible, people = population.is_eligible, population.people
    cutoffs = compute_bin_edges(
        scores[is_eligible], None if people is None else people[is_eligible], _MAX_CUTOFFS
    )
    counts = population.count_by_threshold(np.searchsorted(cutoffs, scores), len(cutoffs))
    pairs, selected = CandidateEvaluator(goal, population).pairs, counts.by_outcome
    rates = pairs.compute_side_rates(counts)
    table = {"cutoff": cutoffs, "favorable_rate": counts.favorable_rate}
    bounds = pairs.compute_lower_bounds(rates, compute_z_score(goal.confidence))
    for name, fairness in ("estimate", pairs.estimate_fairness(rates)), ("bound", bounds):
        worst = fairness[:, pairs.judged].min(axis=1, initial=1 if pairs.judged.any() else np.nan)
        table[name] = goal.constraint.to_measure(worst)
    precision = compute_ratio(selected[:, FAVORABLE], selected[:, KNOWN_OUTCOMES].sum(axis=1))
    return pd.DataFrame(table).assign(precision=precision)


def compute_ranking_metrics(population: Population, scores: np.ndarray) -> dict[str, float]:
    """Return the "auc" and "ks" of `scores`, and the "precision" and "lift" of `scores > 0`.

    All are among the eligible rows, because the score of the others is a constant.
    """
    has_outcome = (population.outcomes != NO_OUTCOME) & (population.row_weights > 0) & population.is_eligible
    is_favorable, weights = population.outcomes[has_outcome] == FAVORABLE, population.row_weights[has_outcome]
    scores, auc, ks = scores[has_outcome], np.nan, np.nan
    if is_favorable.any() and not is_favorable.all():
        false_positive_rate, true_positive_rate, _ = roc_curve(is_favorable, scores, sample_weight=weights)
        auc = np.trapezoid(true_positive_rate, false_positive_rate)
        ks = np.abs(true_positive_rate - false_positive_rate).max()
    precision = compute_ratio(weights[is_favorable & (scores > 0)].sum(), weights[scores > 0].sum())
    lift = compute_ratio(precision, compute_ratio(weights[is_favorable].sum(), weights.sum()))
    return {"auc": float(auc), "ks": float(ks), "precision": float(precision), "lift": float(lift)}


def compute_confusion_counts(population: Population, decisions: np.ndarray) -> dict[str, int | None]:
    """Count the rows in each cell of the confusion matrix. A cell of under five persons is None."""
    is_favorable, is_unfavorable = population.outcomes == FAVORABLE, population.outcomes == UNFAVORABLE
    cells = {
        "rightly_favorable": decisions & is_favorable,
        "wrongly_favorable": decisions & is_unfavorable,
        "rightly_unfavorable": ~decisions & is_unfavorable,
        "wrongly_unfavorable": ~decisions & is_favorable,
    }
    groups = population.groups
    one_group = replace(groups, codes=np.zeros_like(groups.codes), levels=groups.levels[:1], membership=None)
    pooled = replace(population, groups=one_group)

    def count_rows(rows: np.ndarray) -> int | None:
        is_suppressed = len(rows) and pooled.take(rows).counts.people.sum().round(6) < MIN_DISCLOSURE_COUNT
        return None if is_suppressed else len(rows)

    return {name: count_rows(np.flatnonzero(mask)) for name, mask in cells.items()}


class GroupExplanations(NamedTuple):
    """Feature contributions on a fixed sample of `rows` held-out rows, aggregated by group.

    `reasons` has the columns that are most often the first reason for a group's unfavorable decisions, with
    their `share` of those. `drivers` has each column's mean contribution in an attribute's `lowest` group
    minus that in its `highest`, among eligible rows; each `effect` is part of the gap in mean score.
    """

    rows: int
    reasons: pd.DataFrame
    drivers: pd.DataFrame


def explain_groups(
    contributions: pd.DataFrame, population: Population, decisions: np.ndarray, verdict: Verdict
) -> GroupExplanations:
    rejected_rows, eligible_rows = np.flatnonzero(~decisions), np.flatnonzero(population.is_eligible)
    # Equal to the model's `reasons`, which would compute the contributions again.
    column_indices = rank_adverse_columns(contributions.to_numpy()[rejected_rows], 1)[:, 0]
    first_reasons = pd.Series(column_indices).map(dict(enumerate(contributions.columns)))
    reasons = find_frequent_reasons(population.take(rejected_rows), first_reasons)
    drivers = compute_disparity_drivers(
        population.take(eligible_rows), contributions.iloc[eligible_rows], verdict
    )
    return GroupExplanations(len(population), reasons, drivers)


def find_frequent_reasons(rejected: Population, first_reasons: pd.Series) -> pd.DataFrame:
    """List each group's most frequent `first_reasons`, among those that at least five persons share."""
    table, (codes, columns) = [], pd.factorize(first_reasons)
    reason_counts = [rejected.take(np.flatnonzero(codes == code)).counts for code in range(len(columns))]
    for attribute in list_attribute_partitions(rejected) if reason_counts else ():
        for group, members in zip(attribute.sides, attribute.members, strict=True):
            rows = [
                (
                    attribute.name,
                    group,
                    column,
                    counts.weight[members].sum() / rejected.counts.weight[members].sum(),
                )
                for column, counts in zip(columns, reason_counts, strict=True)
                if counts.people[members].sum().round(6) >= MIN_DISCLOSURE_COUNT
            ]
            table += sorted(rows, key=lambda row: -row[-1])[:_REASONS_PER_GROUP]
    return pd.DataFrame(table, columns=["attribute", "group", "column", "share"])


def compute_disparity_drivers(
    population: Population, contributions: pd.DataFrame, verdict: Verdict
) -> pd.DataFrame:
    """Split the score gap between each attribute's worst pair of groups among the columns, largest first."""
    counts, table = population.counts, []
    sums = population.count_selected(contributions.to_numpy()).selected.sum(axis=-1)  # [column, group]
    for attribute in list_attribute_partitions(population):
        results = [row for row in verdict.results if row.comparison == attribute.name]
        worst = verdict.find_worst_result(results)
        pair = worst.lowest, worst.highest
        if not set(pair) <= set(attribute.sides):
            continue
        members = attribute.members[[attribute.sides.index(group) for group in pair]]
        if (members @ counts.people).round(6).min() < MIN_DISCLOSURE_COUNT:
            continue
        lowest_means, highest_means = members @ sums.T / (members @ counts.weight.sum(axis=1))[:, None]
        effects = pd.Series(lowest_means - highest_means, contributions.columns)
        effects = effects.sort_values(key=np.abs, ascending=False, kind="stable")
        table += [(attribute.name, *pair, column, effect) for column, effect in effects.items()]
    return pd.DataFrame(table, columns=["attribute", "lowest", "highest", "column", "effect"])


def compute_reliance(model: FairClassifier, X: pd.DataFrame) -> pd.Series:
    """Return the fraction of decisions that change when each column is permuted, largest first.

    It uses a fixed sample of rows. The columns of a wide table are first permuted in blocks, and only those
    of the most important blocks are then measured individually.
    """
    rng, column_indices = np.random.default_rng(0), np.arange(len(model.features_))
    cells_per_row = len(column_indices) * min(len(column_indices), _BLOCK_COUNT)
    row_count = int(np.clip(_MAX_PERMUTED_CELLS // cells_per_row, _MIN_PERMUTED_ROWS, MAX_SAMPLE_ROWS))
    sample = X.iloc[rng.permutation(len(X))[:row_count]][model.features_]
    decisions, rows = model.predict(sample), np.arange(len(sample))
    permuted_rows = rng.permutation(len(sample))

    def measure_changes(blocks: list[np.ndarray]) -> np.ndarray:
        """Predict all blocks in one call, because each call has a fixed cost per column."""
        stacked = {}
        for index, (name, column) in enumerate(sample.items()):
            indices = np.concatenate([permuted_rows if index in block else rows for block in blocks])
            stacked[name] = column.array.take(indices)
        return (model.predict(pd.DataFrame(stacked)).reshape(len(blocks), -1) != decisions).mean(axis=1)

    while len(column_indices) > _BLOCK_COUNT:
        blocks = np.array_split(column_indices, _BLOCK_COUNT)
        order = np.argsort(-measure_changes(blocks), kind="stable")
        column_indices = np.concatenate([blocks[index] for index in order[:_RETAINED_BLOCK_COUNT]])
    changes = measure_changes(list(column_indices[:, None]))
    reliance = pd.Series(changes, sample.columns[column_indices], name="reliance")
    return reliance.sort_values(ascending=False, kind="stable")

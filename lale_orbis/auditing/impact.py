"""Build an audit's tables by group: selection rates, impact ratios, and the same for scores."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..fairness.comparisons import CORNER, REGRESSION, Comparison, list_estimators, list_partitions
from ..fairness.counts import FAVORABLE, NO_OUTCOME, GroupCounts, Population, SelectionCounts
from ..fairness.goal import Goal
from ..fairness.inference import compare_means, compare_rates, compute_wilson_interval, compute_z_score
from ..groups import REFERENCE
from ..utils.errors import AmbiguousInputError, Parameter

# A score that is unrelated to the outcome has a lower z-score once in 200 tables.
_REVERSED_Z = -2.576


class Analysis(NamedTuple):
    """An analysis beside the verdict: its tables by attribute of `Audit`, and sentences about them."""

    tables: dict[str, pd.DataFrame]
    findings: list[str]
    notes: list[str]


@dataclass(frozen=True, eq=False)
class ScoredRows:
    """The rows that `has_score` marks. If `lower_is_better` is None, higher is assumed to be better."""

    population: Population
    scores: np.ndarray
    has_score: np.ndarray
    lower_is_better: bool | None

    @classmethod
    def from_scores(cls, population: Population, scores: np.ndarray, lower_is_better: bool | None) -> Self:
        has_score = ~np.isnan(scores)
        if not has_score.all():
            population, scores = population.take(np.flatnonzero(has_score)), scores[has_score]
        return cls(population, scores, has_score, lower_is_better)

    @property
    def sign(self) -> int:
        """The factor that makes a higher score the better one."""
        return -1 if self.lower_is_better else 1

    @property
    def favorable_side(self) -> str:
        return "below" if self.lower_is_better else "above"

    @property
    def median(self) -> float:
        return self.sign * _compute_median(self.sign * self.scores, self.population.weights)

    def select_better_half(self, segment_codes: np.ndarray | None = None) -> np.ndarray:
        """Mark the scores on the favorable side of the median: of all rows, or of each row's segment."""
        scores, weights = self.sign * self.scores, self.population.weights
        if segment_codes is None:
            return scores > _compute_median(scores, weights)
        is_selected = np.zeros(len(scores), dtype=bool)
        for rows in pd.Series(segment_codes).groupby(segment_codes).indices.values():
            median = _compute_median(scores[rows], None if weights is None else weights[rows])
            is_selected[rows] = scores[rows] > median
        return is_selected

    def check_direction(self, subject: str) -> None:
        """Raise an error if `lower_is_better` is None and higher scores predict the unfavorable outcome."""
        has_outcome = self.population.outcomes != NO_OUTCOME
        is_favorable = self.population.outcomes[has_outcome] == FAVORABLE
        if self.lower_is_better is not None or is_favorable.all() or not is_favorable.any():
            return
        # The AUC, and the normal approximation of the Mann-Whitney test.
        ranks = pd.Series(self.scores[has_outcome]).rank().to_numpy()
        favorable_count, unfavorable_count = int(is_favorable.sum()), int((~is_favorable).sum())
        auc = (ranks[is_favorable].mean() - (favorable_count + 1) / 2) / unfavorable_count
        standard_error = ranks.std(ddof=1) / np.sqrt(favorable_count * unfavorable_count * len(ranks))
        if auc - 0.5 < _REVERSED_Z * standard_error:
            raise AmbiguousInputError(
                f"Higher scores go with the unfavorable {subject} (AUC {auc:.3f}). Is a lower score better?",
                "If so, give ", Parameter("lower_is_better", True),
                "; if a higher score is better, give ", Parameter("lower_is_better", False), ".",
            )  # fmt: skip


def _compute_median(scores: np.ndarray, weights: np.ndarray | None) -> float:
    if weights is None or not weights.any():
        return float(np.median(scores))
    return float(np.quantile(scores, 0.5, method="inverted_cdf", weights=weights))


def reword_for_scores(sentence: str, scored_rows: ScoredRows | None) -> str:
    """Replace "the favorable score" by the side of the median that it means."""
    side = scored_rows.favorable_side if scored_rows else "above"
    return sentence.replace("the favorable score", f"a score {side} the median")


def build_group_table(
    goal: Goal, selection_counts: SelectionCounts, has_outcomes: bool, withheld: Collection[str]
) -> pd.DataFrame:
    """Build `Audit.by_group`: each side's counts, and its rates with an interval."""
    counts, blocks = selection_counts.counts, []
    for partition in list_partitions(counts.groups):
        comparison = Comparison(partition, counts, "favorable_rate", goal.min_group_size)
        rates, effective_rows = _compute_defined_rates(comparison, selection_counts)
        interval = compute_wilson_interval(rates, effective_rows, compute_z_score(goal.confidence))
        columns = _identify_sides(comparison) | {
            "effective_rows": comparison.effective_rows,
            "favorable": (partition.members @ selection_counts.rows_by_group).round().astype(int),
            "favorable_rate": rates,
            "rate_low": interval.low,
            "rate_high": interval.high,
            "ratio": _divide_rates(rates, _find_benchmarks(comparison, rates, withheld)),
            "judged": comparison.judged,
        }
        for rate in ("true_positive_rate", "false_positive_rate") if has_outcomes else ():
            subset = replace(comparison, rate=rate)
            columns[rate] = np.where(subset.measurable, subset.compute_rates(selection_counts)[0], np.nan)
        blocks.append(columns)
    return concatenate_blocks(blocks)


def build_impact_table(goal: Goal, counts: SelectionCounts, withheld: Collection[str]) -> pd.DataFrame:
    """Build `Audit.impact`: each side's selection rate, compared with the highest that is not `withheld`."""
    return concatenate_blocks(list_impact_blocks(goal, counts, withheld))


def list_impact_blocks(
    goal: Goal, counts: SelectionCounts, withheld: Collection[str]
) -> list[dict[str, Any]]:
    """Return the columns of the impact table for each comparison."""
    comparisons = _iterate_comparisons(goal, counts.counts)
    return [_compute_impact(goal, comparison, counts, withheld) for comparison in comparisons]


def build_score_table(
    goal: Goal, scored_rows: ScoredRows, better_half: SelectionCounts, withheld: Collection[str]
) -> pd.DataFrame:
    """Build `Audit.scoring`: each group's share of `better_half`, and its standardized mean difference.

    Means and their differences keep the direction of the scores, even if lower is better.
    """
    population, scores = scored_rows.population, scored_rows.scores
    mean = np.average(scores, weights=population.weights)
    variance = np.average((scores - mean) ** 2, weights=population.weights)
    deviation = math.sqrt(variance / max(1 - 1 / better_half.counts.effective_rows, 1e-12))
    standardized = (scores - mean) / (deviation or 1)
    sums, squares = (population.count_selected(standardized**power).selected.sum(axis=1) for power in (1, 2))

    blocks, with_reference = [], [item.name for item in population.groups.attributes if item.has_reference]
    for comparison in _iterate_comparisons(goal, better_half.counts):
        means = comparison.coefficients @ sums
        variances = (comparison.coefficients @ squares - means**2).clip(min=0)
        oriented_means = scored_rows.sign * means
        reference = max(
            _find_benchmarks(comparison, oriented_means, withheld), key=oriented_means.__getitem__
        )
        if comparison.partition.name in with_reference and comparison.measurable[REFERENCE]:
            reference = reference if comparison.partition.sides[REFERENCE] in withheld else REFERENCE
        correlation = comparison.compute_correlation(np.arange(len(means)), np.full(len(means), reference))
        columns = {
            "mean_score": np.where(comparison.weight > 0, mean + deviation * means, np.nan),
            "smd": np.where(comparison.weight > 0, means - means[reference], np.nan),
            "smd_against": comparison.partition.sides[reference],
            "smd_p_value": compare_means(means, variances, comparison.effective_rows, reference, correlation),
        }
        blocks.append(_compute_impact(goal, comparison, better_half, withheld) | columns)
    new_names = {"selected": f"{scored_rows.favorable_side}_median", "selection_rate": "scoring_rate"}
    return concatenate_blocks(blocks).drop(columns=["to_threshold", "to_parity"]).rename(columns=new_names)


def get_impact_threshold(goal: Goal) -> float:
    """Return the minimum impact ratio. Under a constraint on error rates, it is the default one."""
    return (Goal.from_parameters() if goal.constraint.needs_outcomes else goal).min_fairness


def _iterate_comparisons(goal: Goal, counts: GroupCounts) -> Iterator[Comparison]:
    """Yield the published comparisons: the favorable rate of each attribute and of the intersections."""
    for partition in list_partitions(counts.groups):
        if partition.kind != CORNER and partition.sides:
            for estimator in list_estimators(counts):
                yield Comparison(partition, counts, "favorable_rate", goal.min_group_size, estimator)


def _compute_impact(
    goal: Goal, comparison: Comparison, selection_counts: SelectionCounts, withheld: Collection[str]
) -> dict[str, Any]:
    partition, row_counts = comparison.partition, comparison.rows
    rates, effective_rows = _compute_defined_rates(comparison, selection_counts)
    highest = _find_benchmarks(comparison, rates, withheld)
    is_regression = comparison.estimator == REGRESSION
    selected = rates * row_counts if is_regression else partition.members @ selection_counts.rows_by_group
    correlation = comparison.compute_correlation(np.arange(len(rates)), highest)
    z, p_values = compare_rates(rates, effective_rows, highest, correlation)

    def count_shortfall(target_rate: np.ndarray) -> np.ndarray:
        # Rounding first keeps floating-point error from turning 3 into 4.
        shortfall = np.nan_to_num((target_rate - rates) * row_counts).round(6)
        return np.ceil(shortfall).clip(min=0).astype(int)

    return _identify_sides(comparison) | {
        "selected": np.nan_to_num(selected).round().astype(int),
        "selection_rate": rates,
        "impact_ratio": _divide_rates(rates, highest),
        "against": np.array(partition.sides)[highest],
        "z": z,
        "p_value": p_values,
        "to_threshold": count_shortfall(get_impact_threshold(goal) * rates[highest]),
        "to_parity": count_shortfall(rates[highest]),
        "judged": comparison.judged,
    }


def _compute_defined_rates(
    comparison: Comparison, selection_counts: SelectionCounts
) -> tuple[np.ndarray, np.ndarray]:
    """Like `Comparison.compute_rates`, with a rate of NaN for a side without weight."""
    rates, effective_rows = comparison.compute_rates(selection_counts)
    return np.where(comparison.weight > 0, rates, np.nan), effective_rows


def _identify_sides(comparison: Comparison) -> dict[str, Any]:
    return {
        "comparison": comparison.partition.name,
        "kind": comparison.partition.kind,
        **({"estimator": comparison.estimator} if comparison.estimator else {}),
        "group": comparison.partition.sides,
        "people": comparison.people.round().astype(int),
        "rows": comparison.rows.round().astype(int),
    }


def _find_benchmarks(comparison: Comparison, values: np.ndarray, withheld: Collection[str]) -> np.ndarray:
    """Return each side's benchmark. A ratio to a suppressed side would reveal that side's rate."""
    is_withheld = np.array([side in withheld for side in comparison.partition.sides], dtype=bool)
    benchmarks = comparison.find_benchmarks(np.where(is_withheld, -np.inf, values))
    return np.where(is_withheld[benchmarks], np.arange(len(values)), benchmarks)


def _divide_rates(rates: np.ndarray, benchmarks: np.ndarray) -> np.ndarray:
    return rates / np.where(rates[benchmarks] > 0, rates[benchmarks], np.nan)


def concatenate_blocks(blocks: list[dict[str, Any]]) -> pd.DataFrame:
    """Concatenate dicts of columns, broadcasting scalars, and drop the groups without rows."""
    columns = {
        name: np.concatenate([np.broadcast_to(block[name], len(block["group"])) for block in blocks])
        for name in blocks[0]
    }
    has_rows = columns["rows"] > 0
    return pd.DataFrame({name: column[has_rows] for name, column in columns.items()})

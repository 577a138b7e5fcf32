"""Compare a model's decisions with those of the incumbent model on the same rows, by a paired bootstrap."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ..fairness.comparisons import ATTRIBUTE, REGRESSION
from ..fairness.counts import (
    ALL_OUTCOMES,
    FAVORABLE,
    KNOWN_OUTCOMES,
    NO_OUTCOME,
    SelectionCounts,
    compute_ratio,
)
from .evaluator import CandidateEvaluator

_BOOTSTRAP_COUNT = 1000
_MAX_UNLABELED_SHARE = 0.05
# Which models select a row. These index the "pattern" axis of the totals below.
_BOTH, _ONLY_INCUMBENT, _ONLY_MODEL = range(3)


@dataclass(frozen=True, eq=False)
class PairedComparison:
    """The result of `compare_with_incumbent`.

    Attributes
    ----------
    measures : DataFrame
        The "performance", "precision", "fairness" and "favorable_rate" of the `incumbent` and the `model`,
        with their `difference` and its paired 95% interval from `low` to `high`.
    by_group : DataFrame
        For each group of five persons or more, both favorable rates, and the fractions that `gain` and that
        `lose` the favorable decision.
    unlabeled_share : float
        Among the rows that only the model selects, the fraction without an outcome.
    """

    measures: pd.DataFrame
    by_group: pd.DataFrame
    unlabeled_share: float

    @property
    def is_precision_comparable(self) -> bool:
        """Whether nearly all rows that only the model selects have an outcome.

        Otherwise its precision is biased upward, because it is measured mostly on rows that both select.
        """
        return self.unlabeled_share <= _MAX_UNLABELED_SHARE


def compare_with_incumbent(
    evaluator: CandidateEvaluator, incumbent: np.ndarray, decisions: np.ndarray
) -> PairedComparison:
    """Compare two Boolean masks of the evaluator's rows: the incumbent's decisions and the model's."""
    population, by_pattern = evaluator.population, _count_patterns(evaluator, incumbent, decisions)
    totals = np.array([counts.selected for counts in by_pattern])
    unit_costs = np.ones_like(totals)  # what one unit of weight counts toward the performance
    if population.costs is not None:
        unit_costs = np.nan_to_num(compute_ratio(np.array([counts.costs for counts in by_pattern]), totals))

    incumbent_measures, model_measures = _measure_models(evaluator, totals[None], unit_costs)
    incumbent_samples, model_samples = _measure_models(
        evaluator, _resample_totals(evaluator, totals), unit_costs
    )
    low, high = (model_samples - incumbent_samples).quantile([0.025, 0.975]).to_numpy()
    measures = pd.DataFrame({"incumbent": incumbent_measures.iloc[0], "model": model_measures.iloc[0]})
    measures = measures.assign(difference=measures.model - measures.incumbent, low=low, high=high)
    unlabeled_share = compute_ratio(totals[_ONLY_MODEL, :, NO_OUTCOME].sum(), totals[_ONLY_MODEL].sum())
    return PairedComparison(
        measures, build_group_table(evaluator, incumbent, decisions), float(np.nan_to_num(unlabeled_share))
    )


def _count_patterns(
    evaluator: CandidateEvaluator, incumbent: np.ndarray, decisions: np.ndarray
) -> list[SelectionCounts]:
    population = replace(evaluator.population, rule_failures=None)  # the rules do not bind the incumbent
    masks = [incumbent & decisions, incumbent & ~decisions, ~incumbent & decisions, ~incumbent & ~decisions]
    return list(map(population.count_selected, masks))


def _resample_totals(evaluator: CandidateEvaluator, totals: np.ndarray) -> np.ndarray:
    """Draw a Bayesian bootstrap of the effective rows, with shape (sample, pattern, group, outcome)."""
    counts = evaluator.counts
    effective_rows = totals * np.nan_to_num(compute_ratio(counts.weight, counts.squared_weights))
    samples = np.random.default_rng(0).gamma(effective_rows, size=(_BOOTSTRAP_COUNT, *totals.shape))
    samples *= np.nan_to_num(compute_ratio(counts.squared_weights, counts.weight))
    # Rescale so that the denominator of each constrained rate is fixed.
    axes = (1,) if evaluator.goal.constraint.needs_outcomes else (1, 3)
    factors = compute_ratio(totals[None].sum(axis=axes, keepdims=True), samples.sum(axis=axes, keepdims=True))
    return samples * np.nan_to_num(factors, posinf=0)


def _measure_models(
    evaluator: CandidateEvaluator, samples: np.ndarray, unit_costs: np.ndarray
) -> list[pd.DataFrame]:
    """Measure the incumbent and the model, with one row for each sample of totals."""
    pairs, costs, frames = evaluator.pairs, (samples * unit_costs).sum(axis=2), []
    for pattern in _ONLY_INCUMBENT, _ONLY_MODEL:
        selection_counts = SelectionCounts(evaluator.counts, samples[:, _BOTH] + samples[:, pattern])
        selected = selection_counts.by_outcome
        estimates = pairs.estimate_fairness(pairs.compute_side_rates(selection_counts))
        measures = {
            "performance": evaluator.goal.performance.score_totals(
                costs[:, _BOTH] + costs[:, pattern], costs.sum(axis=1)
            ),
            "precision": compute_ratio(selected[:, FAVORABLE], selected[:, KNOWN_OUTCOMES].sum(axis=1)),
            "fairness": estimates[:, pairs.judged].min(axis=1, initial=1),
            "favorable_rate": selection_counts.favorable_rate,
        }
        frames.append(pd.DataFrame(measures))
    return frames


def build_group_table(
    evaluator: CandidateEvaluator, incumbent: np.ndarray, decisions: np.ndarray
) -> pd.DataFrame:
    """Build `PairedComparison.by_group`."""
    totals, tables = [counts.selected for counts in _count_patterns(evaluator, incumbent, decisions)], {}
    for comparison in evaluator.comparisons:
        partition = comparison.partition
        if comparison.estimator == REGRESSION or partition.name in tables:
            continue
        weight = partition.members @ evaluator.counts.weight @ ALL_OUTCOMES
        both, lose, gain = (
            compute_ratio(partition.members @ totals[pattern] @ ALL_OUTCOMES, weight)
            for pattern in (_BOTH, _ONLY_INCUMBENT, _ONLY_MODEL)
        )
        columns = {"group": partition.sides, "rows": comparison.rows.round().astype(int)}
        rates = {"incumbent_rate": both + lose, "model_rate": both + gain, "gain": gain, "lose": lose}
        is_listed = comparison.measurable if partition.kind == ATTRIBUTE else comparison.judged
        tables[partition.name] = pd.DataFrame(columns | rates)[is_listed]
    return pd.concat(tables.values(), ignore_index=True)

"""The goal of a search or audit: a constraint, a performance metric and a confidence level."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from ..utils.errors import Parameter, ParameterError
from ..utils.schemas import check_parameters, get_parameter_defaults
from .constraints import CONSTRAINTS, Constraint, SelectionRate
from .counts import FAVORABLE, KNOWN_OUTCOMES, UNFAVORABLE, SelectionCounts, compute_ratio


class PerformanceMetric(ABC):
    """A measure of accuracy to maximize. Rows without an outcome are ignored.

    The arguments `selected` and `total` are weights with the outcome on their last axis.
    """

    title: ClassVar[str]

    @property
    def inline_title(self) -> str:
        """`title`, capitalized for use inside a sentence."""
        return self.title if self.title.isupper() else self.title.lower()

    @abstractmethod
    def score_totals(self, selected: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Compute the metric from the selected weight and the total weight."""

    @abstractmethod
    def compute_error_costs(self, total: np.ndarray, best_score: float) -> np.ndarray:
        """Compute the costs of a false positive and a false negative that are optimal near `best_score`."""

    def compute_score(self, selection_counts: SelectionCounts) -> np.ndarray:
        """Compute the metric of one set of decisions, or of each candidate."""
        return self.score_totals(selection_counts.by_outcome, selection_counts.counts.weight_by_outcome)

    def estimate_standard_error(self, effective_rows: np.ndarray, score: float) -> float:
        """Approximate the standard error of `score` from the effective sample size of each outcome."""
        class_sizes = effective_rows[KNOWN_OUTCOMES].clip(min=1)
        return float(np.sqrt(score * (1 - score) * (0.25 / class_sizes).sum()))


class BalancedAccuracy(PerformanceMetric):
    title = "Balanced accuracy"

    def score_totals(self, selected: np.ndarray, total: np.ndarray) -> np.ndarray:
        rates = compute_ratio(selected, total)
        recalls = {UNFAVORABLE: 1 - rates[..., UNFAVORABLE], FAVORABLE: rates[..., FAVORABLE]}
        return np.mean([recall for outcome, recall in recalls.items() if total[..., outcome].all()], axis=0)

    def compute_error_costs(self, total: np.ndarray, best_score: float) -> np.ndarray:
        return 1 / total[KNOWN_OUTCOMES]


class F1(PerformanceMetric):
    title = "F1"

    def score_totals(self, selected: np.ndarray, total: np.ndarray) -> np.ndarray:
        true_positives, false_positives = selected[..., FAVORABLE], selected[..., UNFAVORABLE]
        return compute_ratio(2 * true_positives, true_positives + false_positives + total[..., FAVORABLE])

    def compute_error_costs(self, total: np.ndarray, best_score: float) -> np.ndarray:
        # The probability threshold that maximizes F1 is half of the maximum F1.
        return np.array([best_score / 2, 1 - best_score / 2])


@dataclass(frozen=True)
class CostAvoided(PerformanceMetric):
    """1 minus the cost of the errors, as a fraction of the highest possible cost."""

    title = "Cost avoided"
    costs: tuple[float, ...] = (1, 1)

    def score_totals(self, selected: np.ndarray, total: np.ndarray) -> np.ndarray:
        false_positives = selected[..., UNFAVORABLE]
        false_negatives = total[..., FAVORABLE] - selected[..., FAVORABLE]
        max_cost = self.costs[0] * total[..., UNFAVORABLE] + self.costs[1] * total[..., FAVORABLE]
        return 1 - compute_ratio(self.costs[0] * false_positives + self.costs[1] * false_negatives, max_cost)

    def compute_error_costs(self, total: np.ndarray, best_score: float) -> np.ndarray:
        return np.array(self.costs, dtype=float)

    def estimate_standard_error(self, effective_rows: np.ndarray, score: float) -> float:
        return float(np.sqrt(score * (1 - score) / max(effective_rows[KNOWN_OUTCOMES].sum(), 1)))


class RowCostAvoided(CostAvoided):
    """`CostAvoided` with the population's row costs. `score_totals` takes totals of cost, not of weight."""

    def compute_score(self, selection_counts: SelectionCounts) -> np.ndarray:
        costs = selection_counts.counts.costs
        return 1 - compute_ratio(selection_counts.total_cost, np.nan if costs is None else costs.sum())


class Accuracy(CostAvoided):
    title = "Accuracy"


BALANCED_ACCURACY, ACCURACY = BalancedAccuracy(), Accuracy()
PERFORMANCE_METRICS = {"balanced_accuracy": BALANCED_ACCURACY, "accuracy": ACCURACY, "f1": F1()}


@dataclass(frozen=True)
class Goal:
    """The validated parameters of schemas/goal.json, which describes each. `confidence` is one-sided."""

    constraint: Constraint
    performance: PerformanceMetric
    selection_rate: SelectionRate | None
    confidence: float
    intersectional: bool
    min_group_size: int
    min_gain: float

    @classmethod
    def from_parameters(
        cls, parameters: Mapping[str, Any] | None = None, has_row_costs: bool = False
    ) -> Self:
        """Build a goal from an estimator's parameters. Missing ones take defaults, and others are ignored.

        >>> Goal.from_parameters({"constraint": "equal_opportunity", "tolerance": 0.05}).requirement
        'a gap of at most 0.05'
        """
        defaults = get_parameter_defaults("goal")
        overrides = {name: value for name, value in (parameters or {}).items() if name in defaults}
        check_parameters("goal", overrides)
        values = defaults | overrides
        metric_name, costs, selection_rate = values["performance"], values["costs"], values["selection_rate"]
        metric: PerformanceMetric
        if has_row_costs:
            if costs is not None or metric_name not in ("cost", defaults["performance"]):
                conflict = Parameter("performance", metric_name) if costs is None else Parameter("costs")
                raise ParameterError(Parameter("sample_costs"), " replaces ", conflict, ". Omit one of them.")
            metric = RowCostAvoided()
        elif (metric_name == "cost") != (costs is not None):
            raise ParameterError(
                Parameter("performance", "cost"),
                " and ",
                Parameter("costs"),
                " require each other. Give the cost of a wrong favorable decision, then of a wrong "
                "unfavorable one.",
            )
        else:
            metric = PERFORMANCE_METRICS[metric_name] if costs is None else CostAvoided(tuple(costs))
        constraint_class = CONSTRAINTS[values["constraint"]]
        return cls(
            constraint=constraint_class(values[constraint_class.parameter]),
            performance=metric,
            selection_rate=None if selection_rate is None else SelectionRate(float(selection_rate)),
            confidence=values["confidence"],
            intersectional=values["intersectional"],
            min_group_size=values["min_group_size"],
            min_gain=values["min_gain"],
        )

    def with_confidence(self, confidence: float) -> Self:
        return replace(self, confidence=confidence)

    @property
    def min_fairness(self) -> float:
        return self.constraint.min_fairness

    @property
    def requirement(self) -> str:
        return self.constraint.requirement

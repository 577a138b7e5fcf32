"""What a search optimizes: its validated rows, its fairness goal and its objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature
from itertools import chain
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from ..checks.associations import find_proxy_features
from ..classifiers.context import TrainingContext
from ..decisions.evaluator import CandidateEvaluator, CandidateMeasures
from ..decisions.selection import SelectionContext, find_best_index, select_candidate
from ..fairness.constraints import DisparateImpactConstraint, SelectionRate
from ..fairness.counts import Population, SelectionCounts
from ..fairness.disparity import list_paper_partitions
from ..fairness.goal import Goal
from ..groups import compute_favorable_mask
from ..groups.folds import convert_to_times, encode_times
from ..groups.matching import is_range
from ..metrics.blends import BLENDS
from ..utils.columns import hash_table, infer_column_kind
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import convert_to_series, format_values

# The confidence whose bound lies one mean absolute error from the estimate, for a test set of half the rows.
_MEAN_ERROR_CONFIDENCE = NormalDist().cdf((3 * 2 / np.pi) ** 0.5)
# The performance that one unit of fairness is worth to TPE, under "least_disparity".
_FAIRNESS_WEIGHT = 0.1
_MAX_PROXY_COUNT = 3


@dataclass(frozen=True)
class SearchProblem:
    """The validated arguments of `OrbisSearch.fit`.

    Attributes
    ----------
    incumbent : ndarray of bool or None
        The decisions of the incumbent model.
    time_feature : hashable or None
        The column of X that holds `times`, if there is one.
    """

    context: TrainingContext
    goal: Goal
    objective: Objective
    cv: Any
    screening_rows: int | None
    times: pd.Series | None
    incumbent: np.ndarray | None
    time_feature: Hashable | None
    has_person_ids: bool

    @classmethod
    def from_data(
        cls,
        search: Any,
        X: Any,
        y: Any,
        sample_weight: Any,
        people: Any,
        time: Any,
        incumbent: Any,
        sample_costs: Any,
    ) -> Self:
        goal = Goal.from_parameters(vars(search), sample_costs is not None)
        times = None if time is None else convert_to_times(time, X)
        time_name = getattr(time, "name", None)
        time_feature = time_name if time_name in list(getattr(X, "columns", ())) else None
        context = TrainingContext.from_data(
            X, y, search, sample_weight, people, sample_costs, time_feature=time_feature
        )
        if incumbent is not None:
            classes, population = context.labels.classes, context.population
            incumbent = parse_incumbent_decisions(
                incumbent, X, classes, search.favorable_labels, goal.selection_rate, population
            )
            goal = _match_incumbent_rate(goal, float(np.average(incumbent, weights=population.weights)))
        return cls(
            context,
            goal,
            create_objective(search.objective, search.threshold, search.max_loss),
            search.cv,
            search.screening_rows,
            times,
            incumbent,
            time_feature,
            has_person_ids=people is not None,
        )

    @property
    def time_codes(self) -> np.ndarray | None:
        return None if self.times is None else encode_times(self.times)

    def hash_rows(self) -> str:
        """Compute the fingerprint by which a journal recognizes its data."""
        table = self.context.table
        people = table.people if self.has_person_ids else None
        return hash_table(
            table.frame,
            table.labels,
            table.weights,
            people,
            self.time_codes,
            self.incumbent,
            self.context.costs,
        )

    def list_proxies(self) -> list:
        """Under "least_disparity", list the model's columns that best predict a protected attribute."""
        columns, table = self.context.columns, self.context.table
        if not isinstance(self.objective, LeastDisparityObjective) or len(columns.names) < 2:
            return []
        by_attribute = find_proxy_features(table.frame.take(columns.indices, axis=1), table.groups)
        ranked = sorted(chain(*by_attribute.values()), key=lambda proxy: -proxy.auc)
        return list(dict.fromkeys(proxy.column for proxy in ranked))[:_MAX_PROXY_COUNT]

    def count_duplicates(self) -> int:
        """Count the rows that repeat an earlier one. They are only detected where no person is known."""
        table = self.context.table
        if table.people is None or self.has_person_ids or self.context.person_note:
            return 0
        return len(table) - len(np.unique(table.people))


def _match_incumbent_rate(goal: Goal, rate: float) -> Goal:
    if goal.selection_rate is None:
        return replace(goal, selection_rate=SelectionRate(rate))
    if not goal.selection_rate.is_met_by(rate):
        raise ParameterError(
            f"The incumbent selects {rate:.1%} of the rows, so it cannot be compared with a model at ",
            Parameter("selection_rate", goal.selection_rate.share),
            ". Omit the rate, or pass the incumbent's scores.",
        )
    return goal


def parse_incumbent_decisions(
    incumbent: Any,
    X: Any,
    labels: np.ndarray,
    favorable_labels: list,
    rate: SelectionRate | None,
    population: Population,
) -> np.ndarray:
    """Convert `incumbent` to a mask. It holds `labels`, booleans, or scores, which select eligible rows."""
    column = convert_to_series(incumbent, X, "incumbent")
    values = pd.unique(column.to_numpy())
    if column.dtype.kind == "b" and labels.dtype.kind != "b":
        decisions = column.to_numpy(dtype=bool)
    elif len(values) <= len(labels) and set(values.tolist()) <= set(labels.tolist()):
        decisions = compute_favorable_mask(column, favorable_labels, require_match=False)
    elif len(values) <= 2 and set(values.tolist()) <= {0, 1}:
        decisions = column.to_numpy() == 1
    elif len(values) == 2 and column.dtype.kind in "iuf" and any(map(is_range, favorable_labels)):
        decisions = compute_favorable_mask(
            column, favorable_labels, require_match=False
        )  # another model's labels
    elif infer_column_kind(column) != "number":
        raise ValueError(
            f"incumbent holds {format_values(values, 4)}, but the labels are {format_values(labels, 4)}. "
            "Pass its decisions as labels or booleans, or pass its scores."
        )
    elif rate is None:
        raise ParameterError(
            Parameter("incumbent"),
            " holds scores, so it needs the share that they select: ",
            Parameter("selection_rate"),
            ".",
        )
    else:
        tie_breaker = np.random.default_rng(0).permutation(len(column))
        order = np.lexsort((tie_breaker, column.to_numpy(dtype=float), population.is_eligible))
        ranks = np.argsort(order).astype(float)
        decisions = (ranks > rate.compute_threshold(ranks, population.weights)) & population.is_eligible
    if decisions.all() or not decisions.any():
        raise ValueError("incumbent gives every row the same decision, so no model can be compared with it.")
    return decisions


class Objective(ABC):
    """Gives each candidate a value, which guides TPE, and selects the winner."""

    requires_fairness: ClassVar[bool] = False

    def adapt_evaluator(self, evaluator: CandidateEvaluator) -> CandidateEvaluator:
        """Return the evaluator whose goal the parity rules and relabeling benefits are solved for."""
        return evaluator

    @abstractmethod
    def compute_values(
        self, evaluator: CandidateEvaluator, candidates: CandidateMeasures, counts: SelectionCounts
    ) -> np.ndarray:
        """Compute one value for each candidate. Higher is better."""

    def select_index(self, candidates: CandidateMeasures, context: SelectionContext) -> int:
        """Return the index of the winner."""
        is_useful, values = context.is_useful(candidates), candidates["objective"]
        # A scorer of probabilities gives all of a trial's candidates one value.
        is_best = values == values[find_best_index(values, is_useful)]
        return find_best_index(candidates["performance"], is_useful, is_best)


class ConstrainedObjective(Objective):
    """Selects the most accurate candidate that is fair."""

    requires_fairness = True

    def compute_values(
        self, evaluator: CandidateEvaluator, candidates: CandidateMeasures, counts: SelectionCounts
    ) -> np.ndarray:
        violation = (evaluator.goal.min_fairness - candidates["bound"]).clip(min=0)
        return candidates["expected_performance"] - violation

    def select_index(self, candidates: CandidateMeasures, context: SelectionContext) -> int:
        return select_candidate(candidates, context)


@dataclass(frozen=True)
class LeastDisparityObjective(Objective):
    """Selects the fairest candidate within `max_loss` of the incumbent, or of the unmitigated model."""

    max_loss: float

    def adapt_evaluator(self, evaluator: CandidateEvaluator) -> CandidateEvaluator:
        min_fairness = evaluator.goal.min_fairness
        levels = (np.linspace(0.3, 0.97, 14) - min_fairness) / (1 - min_fairness)
        return replace(evaluator, frontier_levels=tuple(levels))

    def compute_values(
        self, evaluator: CandidateEvaluator, candidates: CandidateMeasures, counts: SelectionCounts
    ) -> np.ndarray:
        return candidates["expected_performance"] - _FAIRNESS_WEIGHT * (1 - candidates["fairness"])

    def compute_min_performance(self, context: SelectionContext) -> float:
        reference = context.incumbent_performance
        return (context.performance if reference is None else reference) - self.max_loss

    def select_index(self, candidates: CandidateMeasures, context: SelectionContext) -> int:
        # The expected performance must qualify too, so that noise at one threshold cannot.
        offset = max(context.performance - context.expected_performance, 0)
        expected = candidates["expected_performance"] + offset
        qualifies = np.minimum(candidates["performance"], expected) >= self.compute_min_performance(context)
        qualifies &= context.is_useful(candidates)
        return find_best_index(candidates["fairness"] if qualifies.any() else expected, qualifies)


@dataclass(frozen=True)
class BlendObjective(Objective):
    """Maximizes a function of balanced accuracy and of the disparate impact expected on new rows.

    Sampling noise lowers even a perfect ratio on new rows. Without that correction, a blend would select
    whichever candidate's estimate is nearest 1 by chance.
    """

    function: Callable[..., Any]

    def adapt_evaluator(self, evaluator: CandidateEvaluator) -> CandidateEvaluator:
        goal = replace(
            evaluator.goal,
            constraint=DisparateImpactConstraint(evaluator.goal.min_fairness),
            confidence=min(evaluator.goal.confidence, _MEAN_ERROR_CONFIDENCE),
            min_group_size=1,
        )
        partitions, levels = list_paper_partitions(evaluator.counts), (-1, 0.5, 0.75, 0.92)
        return CandidateEvaluator(goal, evaluator.population, partitions, frontier_levels=levels)

    def compute_values(
        self, evaluator: CandidateEvaluator, candidates: CandidateMeasures, counts: SelectionCounts
    ) -> np.ndarray:
        pairs = self.adapt_evaluator(evaluator).measure_pairs(counts)
        ratio = pairs.estimate.min(axis=1, initial=1).clip(min=1e-300)
        bound = pairs.lower.min(axis=1, initial=1).clip(min=1e-300)
        expected_ratio = np.exp(-np.hypot(np.log(ratio), np.log(ratio / bound)))
        return np.asarray(self.function(candidates["balanced_accuracy"], expected_ratio), dtype=float)


@dataclass(frozen=True)
class ScorerObjective(BlendObjective):
    """Maximizes `function(estimator, X, y)`. It needs the rows, so `TrialAssessor` sets the values."""

    def compute_values(
        self, evaluator: CandidateEvaluator, candidates: CandidateMeasures, counts: SelectionCounts
    ) -> np.ndarray:
        return candidates["disparate_impact"].copy()


def create_objective(objective: Any, threshold: float, max_loss: float) -> Objective:
    """Convert the `objective` parameter of a search."""
    if callable(objective):
        if is_scorer(objective):
            return ScorerObjective(objective)
        return BlendObjective(np.vectorize(objective, otypes=[float]))
    if objective in BLENDS:
        return BlendObjective(partial(BLENDS[objective], threshold=threshold))
    return LeastDisparityObjective(max_loss) if objective == "least_disparity" else ConstrainedObjective()


def is_scorer(function: Callable) -> bool:
    """Whether `function` takes `(estimator, X, y)`, as opposed to a blend's two numbers."""
    parameters = signature(function).parameters.values()
    positional = [parameter for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return sum(parameter.default is parameter.empty for parameter in positional) >= 3

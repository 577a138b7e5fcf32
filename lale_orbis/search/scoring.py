"""Computes a trial's out-of-fold scores, and turns them into measured candidates."""

import json
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, logit
from sklearn.base import BaseEstimator, ClassifierMixin

from ..classifiers.context import Cache
from ..decisions import calibration
from ..decisions.candidates import (
    find_pareto_front,
    measure_thresholds,
    prune_candidates,
    take_candidates,
)
from ..decisions.evaluator import CandidateEvaluator, CandidateMeasures
from ..decisions.rules import RULES
from ..decisions.scores import GroupClasses, Scores, combine_scores
from ..execution import Executor
from ..fairness.comparisons import ATTRIBUTE
from ..fairness.counts import NO_OUTCOME, Population, SelectionCounts
from .factory import TrialFactory
from .folds import FoldJob, FoldResult, Folds, GroupJob, OutcomeJob, fit_fold
from .problem import Objective, ScorerObjective
from .trials import FULL, Trial, is_resampling

_MAX_SCORER_CALL_COUNT = 12
_WEIGHT_STEP_COUNT = 10


@dataclass
class FoldScorer:
    """Fits learners on folds through an executor. Each fit runs once, and trials share its cached scores.

    Attributes
    ----------
    assessors : dict
        The assessor of each stage.
    fit_timeout, deadline : float or None
        The seconds that one fit may take, and the value of `time.monotonic()` at which all fits stop.
    """

    executor: Executor
    assessors: dict[str, TrialAssessor]
    factory: TrialFactory
    fit_timeout: float | None
    deadline: float | None = None
    cache: Cache = field(default_factory=Cache)

    @cached_property
    def group_classes(self) -> GroupClasses:
        return GroupClasses.from_population(self.assessors[FULL].folds.context.population)

    def map_concurrently(self, function: Callable, items: Iterable) -> list:
        items = list(items)
        if self.executor.slots == 1 or len(items) == 1:
            return list(map(function, items))
        with ThreadPoolExecutor(32) as threads:  # the executor limits how many compute at once
            try:
                return list(threads.map(function, items))
            except KeyboardInterrupt:
                self.executor.close()
                raise

    def run_job(self, stage: str, job: FoldJob, fold: int, overrides: Any = None) -> FoldResult:
        return self.executor.call(
            fit_fold, stage, job, fold, overrides, timeout=self.fit_timeout, deadline=self.deadline
        )

    def list_test_folds(self, trial: Trial) -> range:
        return range(len(self.assessors[trial.stage].folds.splits))

    def fit_learners(self, trial: Trial, folds: range) -> list[list[FoldResult]]:
        """Return results by learner and fold: the members, or the teacher's, then any group model."""
        jobs = self._list_jobs(trial)
        return self.map_concurrently(
            lambda entry: self._fit_folds(trial.stage, entry[0], entry[1], folds), jobs
        )

    def score_trial(self, trial: Trial, folds: range) -> Scores:
        """Score the test rows of `folds`. The first call sets the trial's weights, overrides and times."""
        results = self.fit_learners(trial, folds)
        pooled = [np.concatenate([result.scores for result in by_fold]) for by_fold in results]
        members = pooled[: len(trial.members)]
        if not trial.weights:
            trial.weights = trial.fixed_weights or self.assessors[trial.stage].fit_average_weights(members)
            trial.parameter_overrides = [
                first.early_stopping_parameters for first, *_ in results[: len(members)]
            ]
            seconds = [result.seconds for by_fold in results for result in by_fold]
            trial.seconds, trial.max_fit_seconds = sum(seconds), max(seconds)
        log_odds = np.asarray(
            sum(weight * scores for weight, scores in zip(trial.weights, members, strict=True))
        )
        if trial.group_learner is None:
            return Scores(log_odds)
        return combine_scores(log_odds, pooled[-1], self.group_classes)

    def score_first_fold(self, trial: Trial) -> np.ndarray:
        """Compute the first member's log-odds on the first fold, and set the trial's times."""
        (result,) = self._fit_folds(trial.stage, *self._list_jobs(trial)[0], range(1))
        trial.seconds = trial.max_fit_seconds = result.seconds
        return result.scores

    def assess_trial(self, trial: Trial, scores: Scores) -> dict[str, Any]:
        """Return the result fields of a trial with these scores."""
        assessor = self.assessors[trial.stage]
        return assessor.assess_scores(scores, self.factory.is_monotone(trial, assessor.folds.context))

    def _list_jobs(self, trial: Trial) -> list[tuple[Any, OutcomeJob | GroupJob]]:
        """List the trial's jobs, each with the identifier under which trials share its results."""

        def create_jobs() -> list[tuple[Any, OutcomeJob | GroupJob]]:
            repair = [trial.repair, trial.levels, trial.group_shift] if is_resampling(trial.repair) else None
            members = trial.members if trial.teacher is None else trial.teacher["members"]
            jobs: list[tuple[Any, OutcomeJob | GroupJob]] = [
                ([member, repair, trial.drop_features], self.factory.create_outcome_job(trial, member))
                for member in members
            ]
            if trial.group_learner is not None or trial.teacher is not None:
                context = self.assessors[trial.stage].folds.context
                job = self.factory.create_group_job(trial, context, self.group_classes)
                jobs.append(([trial.group_learner, "group"], job))
            return jobs

        return self.cache.get(("jobs", trial.key), create_jobs)

    def _fit_folds(
        self, stage: str, identifier: Any, job: OutcomeJob | GroupJob, folds: range
    ) -> list[FoldResult]:
        key = json.dumps([stage, identifier], sort_keys=True)

        def get_result(fold: int) -> FoldResult:
            def run_fold() -> FoldResult:
                overrides = get_result(0).early_stopping_parameters if fold and job.stops_early else None
                return self.run_job(stage, job, fold, overrides)

            return self.cache.get((key, fold), run_fold)

        return self.map_concurrently(get_result, folds)


@dataclass(frozen=True)
class TrialAssessor:
    """Measures scores on the test rows of one stage."""

    folds: Folds
    evaluator: CandidateEvaluator
    objective: Objective
    incumbent_performance: float | None = None

    @cached_property
    def solver_evaluator(self) -> CandidateEvaluator:
        return self.objective.adapt_evaluator(self.evaluator)

    @cached_property
    def _first_fold_evaluator(self) -> CandidateEvaluator:
        return self.evaluator.restrict_to_point_estimates(np.arange(len(self.folds.splits[0].test)))

    def assess_scores(self, scores: Scores, is_monotone: bool) -> dict[str, Any]:
        """Try every registered rule that suits the scores, and return the result fields of a `Trial`."""
        population = self.evaluator.population
        rules = [
            rule
            for rule_type in RULES.values()
            if rule_type.estimates_groups == (scores.joint is not None)
            for rule in rule_type.propose_rules(self.solver_evaluator, scores, is_monotone)
        ]
        platt = calibration.fit_platt_scaling(scores.log_odds, population)
        probabilities = scores.estimate_outcome_probabilities(population, platt)
        candidates, counts = self.measure_candidates([rule.score(scores) for rule in rules], probabilities)
        most_accurate = int(candidates["expected_performance"].argmax())
        first_scores = scores.take(slice(len(self._first_fold_evaluator.population)))
        best_rule = rules[candidates["rule"][candidates["objective"].argmax()]]
        return {
            "candidates": {name: values.tolist() for name, values in candidates.items()},
            "rules": [rule.to_json() for rule in rules],
            "platt_coefficients": platt,
            "log_loss": _compute_calibrated_loss(scores.log_odds, population, platt),
            "first_fold_loss": self.compute_first_fold_loss(first_scores.log_odds),
            "first_fold_performance": self.compute_first_fold_performance(best_rule.score(first_scores)),
            "log_odds_deficits": self._compute_deficits(counts[most_accurate]).round(4).tolist(),
            "unconstrained_fairness": [
                float(candidates[name][most_accurate]) for name in ("fairness", "bound")
            ],
        }

    def measure_candidates(
        self, row_scores: list[np.ndarray], outcome_probabilities: np.ndarray, **options: Any
    ) -> tuple[CandidateMeasures, SelectionCounts]:
        """Measure the candidates that some objective could select. `options` go to `measure_thresholds`."""
        measures, counts = measure_thresholds(self.evaluator, row_scores, outcome_probabilities, **options)
        measures["objective"] = self.objective.compute_values(self.evaluator, measures, counts)
        measures["is_eligible"] &= np.isfinite(measures["objective"])
        kept = prune_candidates(measures, "objective") if measures["is_eligible"].any() else np.arange(0)
        if isinstance(self.objective, ScorerObjective):
            front = kept[find_pareto_front(measures["performance"][kept], measures["disparate_impact"][kept])]
            kept = front[:: 1 + len(front) // _MAX_SCORER_CALL_COUNT]
            has_outcome = self.evaluator.population.outcomes != NO_OUTCOME
            table = self.folds.context.table.take(self.folds.test_rows[has_outcome])
            for index in kept:
                decisions = (
                    self.evaluator.population.apply_eligibility(row_scores[measures["rule"][index]])
                    > measures["threshold"][index]
                )
                model = _PrecomputedClassifier().store_outputs(
                    table.labels, table.favorable, decisions[has_outcome], outcome_probabilities[has_outcome]
                )
                measures["objective"][index] = float(
                    self.objective.function(model, table.frame, table.labels)
                )
            kept = kept[np.isfinite(measures["objective"][kept])]
        if not len(kept):
            raise ValueError("The objective is NaN for every candidate.")
        del measures["is_eligible"]
        return take_candidates(measures, kept), counts[kept]

    def compute_first_fold_loss(self, log_odds: np.ndarray) -> float:
        population = self._first_fold_evaluator.population
        return _compute_calibrated_loss(
            log_odds, population, calibration.fit_platt_scaling(log_odds, population)
        )

    def compute_first_fold_performance(self, scores: np.ndarray) -> float:
        """Compute the best performance of any threshold that is fair by its point estimates."""
        measures, _ = measure_thresholds(
            self._first_fold_evaluator, [scores], expit(scores), corrects_bias=False
        )
        is_fair = measures["is_eligible"] & (measures["fairness"] >= self.evaluator.goal.min_fairness)
        return float(np.nan_to_num(measures["performance"][is_fair]).max(initial=0))

    def fit_average_weights(self, member_log_odds: list[np.ndarray]) -> list[float]:
        """Greedy ensemble selection: each step adds weight to the member that lowers the log loss most."""
        rows, favorable, weights = calibration.sample_labeled_rows(self.evaluator.population)
        scores = np.array([log_odds[rows] for log_odds in member_log_odds])
        step_counts = np.zeros(len(scores))
        for step in range(1, _WEIGHT_STEP_COUNT + 1):
            averages = (step_counts @ scores + scores) / step
            losses = [calibration.compute_log_loss(average, favorable, weights) for average in averages]
            step_counts[np.argmin(losses)] += 1
        return (step_counts / _WEIGHT_STEP_COUNT).tolist()

    def _compute_deficits(self, counts: SelectionCounts) -> np.ndarray:
        """Compute by how many log-odds each group's rate is below its target, summed over attributes."""
        goal = self.evaluator.goal
        target_fairness, deficits = (1 + goal.min_fairness) / 2, np.zeros(len(self.evaluator.counts.groups))
        for comparison in self.evaluator.comparisons:
            known = comparison.measurable & (
                comparison.judged | (comparison.people >= comparison.min_group_size)
            )
            if comparison.partition.kind == ATTRIBUTE and known.any():
                rates, row_counts = (values[known] for values in comparison.compute_rates(counts))
                rates = (rates * row_counts + 0.5) / (row_counts + 1)
                is_compared = comparison.partition.is_compared[np.ix_(known, known)]
                highest_rates = np.where(is_compared, rates, rates[:, None]).max(axis=1)
                target = goal.constraint.compute_min_rate(highest_rates, target_fairness).clip(
                    min=rates.min()
                )
                deficits += (logit(target) - logit(rates)).clip(min=0) @ comparison.partition.members[known]
        return deficits


def _compute_calibrated_loss(log_odds: np.ndarray, population: Population, platt: list[float]) -> float:
    rows, favorable, weights = calibration.sample_labeled_rows(population)
    return calibration.compute_log_loss(platt[0] * log_odds[rows] + platt[1], favorable, weights)


class _PrecomputedClassifier(ClassifierMixin, BaseEstimator):
    """Returns stored outputs, so that a scikit-learn scorer can score pooled out-of-fold decisions."""

    def store_outputs(
        self, labels: pd.Series, favorable: np.ndarray, decisions: np.ndarray, probabilities: np.ndarray
    ) -> _PrecomputedClassifier:
        label_pair = np.array([labels[~favorable].mode()[0], labels[favorable].mode()[0]])
        self.classes_, self._predictions = np.sort(label_pair), label_pair[decisions.astype(np.intp)]
        self._probabilities = np.column_stack([1 - probabilities, probabilities])[:, np.argsort(label_pair)]
        return self

    def predict(self, X: Any) -> np.ndarray:
        return self._predictions

    def predict_proba(self, X: Any) -> np.ndarray:
        return self._probabilities

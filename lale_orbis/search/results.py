"""Builds a search's result from its finished trials: the winner, its comparisons and the tables."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from ..auditing.score_outcomes import compute_auc
from ..decisions import calibration
from ..decisions.candidates import concatenate_candidates
from ..decisions.evaluator import CandidateEvaluator
from ..decisions.incumbent import PairedComparison, build_group_table, compare_with_incumbent
from ..decisions.scores import Scores
from ..fairness.counts import Population
from ..fairness.validation import build_period_table
from ..fairness.verdict import compute_verdict
from ..groups.folds import format_time_range
from ..learners.parsing import FactorizedColumn, parse_bands
from .factory import TrialFactory
from .folds import cross_validate_unconstrained
from .problem import LeastDisparityObjective, SearchProblem
from .relabeling import compute_trial_scores
from .scoring import FoldScorer
from .selection import CandidatePool, FinalModelFitter, FinalSelection
from .summary import MonotoneConflict
from .trials import FULL, MEASURE_NAMES, OK, Trial

_MONOTONE_SIGNIFICANCE_LEVEL = 0.001
_ALTERNATIVE_COLUMNS = [
    "model",
    "dropped",
    "fairness",
    "performance",
    "roc_auc",
    "changed_share",
    "is_selected",
]


class CandidateConfiguration(NamedTuple):
    """What `TrialFactory` needs to build a candidate's classifier."""

    trial: Trial
    rule_parameters: dict[str, Any]


@dataclass(frozen=True)
class TrialOutcome:
    """The candidate that the objective selects in one trial. An unfinished trial has no `measures`."""

    configuration: CandidateConfiguration
    mean_fit_time: float
    measures: dict[str, float]
    is_winner: bool = False


@dataclass(frozen=True)
class SearchResult:
    """What a search found. `OrbisSearch` documents most fields, as its fitted attributes.

    Attributes
    ----------
    configurations : dict
        For each label of `frontier`, the candidate's configuration.
    comparison : PairedComparison or None
        The winner against the incumbent or, under "least_disparity", against the unmitigated model.
    """

    final: FinalSelection
    stop_reason: str
    trials: pd.DataFrame
    outcomes: list[TrialOutcome]
    frontier: pd.DataFrame
    configurations: dict[int, CandidateConfiguration]
    comparison: PairedComparison | None
    alternative_found: bool | None
    alternatives: pd.DataFrame | None
    by_group: pd.DataFrame | None
    by_period: pd.DataFrame | None
    monotone_conflict: MonotoneConflict | None


def build_result(
    problem: SearchProblem, scorer: FoldScorer, trials: list[Trial], stop_reason: str, deadline: float | None
) -> SearchResult:
    """Fit the winner and evaluate it. `deadline` is when `max_time` expires."""
    final = FinalModelFitter(
        CandidatePool.from_trials(trials, scorer), scorer, deadline, problem.times
    ).fit_winner()
    pool, winner = final.pool, final.winner_index
    frontier = pool.build_frontier(winner)
    frontier.loc[winner, "verdict"] = final.evaluation.verdict.status
    configurations = {}
    for index in frontier.index:
        trial = pool.get_trial(index)
        parameters = trial.get_rule_parameters(pool.build_rule(index), scorer.group_classes)
        configurations[index] = CandidateConfiguration(trial, parameters)
    configurations[winner] = CandidateConfiguration(pool.get_trial(winner), final.winner.rule_parameters)

    comparison = alternative_found = alternatives = by_group = None
    evaluator, decisions = pool.assessor.evaluator, final.winner.decisions
    unmitigated = None if final.unmitigated is None else final.unmitigated.decisions
    if unmitigated is not None:
        by_group = build_group_table(evaluator, unmitigated, decisions)
        by_group = by_group.rename(columns={"incumbent_rate": "unmitigated_rate"})
    if (incumbent := pool.assessor.folds.incumbent_test_decisions) is not None:
        comparison = compare_with_incumbent(evaluator, incumbent, decisions)
    if isinstance(problem.objective, LeastDisparityObjective):
        if incumbent is None and unmitigated is not None:
            comparison = compare_with_incumbent(evaluator, unmitigated, decisions)
        is_accurate = pool.candidates.performance[winner] >= problem.objective.compute_min_performance(
            pool.context
        )
        alternative_found = bool(is_accurate and comparison and comparison.measures.low["fairness"] > 0)
        alternatives = _tabulate_alternatives(scorer, trials, final)
    outcomes = [_select_outcome(trial, final, scorer) for trial in trials]
    return SearchResult(
        final,
        stop_reason,
        _build_trial_table(trials, outcomes),
        outcomes,
        frontier,
        configurations,
        comparison,
        alternative_found,
        alternatives,
        by_group,
        _evaluate_periods(problem, scorer, final) if pool.assessor is scorer.assessors[FULL] else None,
        _find_monotone_conflict(scorer, pool),
    )


def _tabulate_alternatives(scorer: FoldScorer, trials: list[Trial], final: FinalSelection) -> pd.DataFrame:
    """List the incumbent, the unmitigated model, and the objective's choice in each trial with a repair.

    A trial that ran only on the screening sample is measured there.
    """
    rows: dict[Hashable, dict[str, Any]] = {}
    sampled = [trial for trial in trials if trial.stage != FULL and trial.is_eligible]
    for pool in [*([CandidatePool.from_trials(sampled, scorer)] if sampled else []), final.pool]:
        evaluator, population = pool.assessor.evaluator, pool.assessor.evaluator.population
        indices: dict[Hashable, int | None] = {"unmitigated": pool.unmitigated_index}
        indices |= {
            number: pool.select_best({number})
            for number, trial in pool.trials.items()
            if trial.repair != "none"
        }
        if (is_final := pool is final.pool) and final.winner_index != pool.unmitigated_index:
            indices[pool.get_trial(final.winner_index).number] = final.winner_index
        reference = pool.assessor.folds.incumbent_test_decisions
        if reference is not None:
            counts = replace(population, rule_failures=None).count_selected(reference[:, None])
            rows["incumbent"] = {
                "model": "incumbent",
                "fairness": evaluator.measure_candidates(counts)["fairness"][0],
                "performance": pool.assessor.incumbent_performance,
                "changed_share": 0.0,
                "is_selected": False,
            }
        for key, index in indices.items():
            if index is None:
                continue
            trial = pool.get_trial(index)
            with suppress(TimeoutError):  # a resumed search has to fit the learner again
                scores = pool.build_rule(index).score(compute_trial_scores(scorer, trial))
                decisions = population.apply_eligibility(scores) > 0
                reference = decisions if reference is None else reference
                rows[key] = {
                    "model": key
                    if key == "unmitigated"
                    else f"{trial.learner} with {trial.describe_repair()}",
                    "dropped": next(iter(trial.drop_features), None),
                    **pool.candidates.loc[index, ["fairness", "performance"]],
                    "roc_auc": compute_auc(population, scores),
                    "changed_share": np.average(decisions != reference, weights=population.weights),
                    "is_selected": is_final and index == final.winner_index,
                }
    return pd.DataFrame(list(rows.values()), columns=_ALTERNATIVE_COLUMNS)


def _evaluate_periods(
    problem: SearchProblem, scorer: FoldScorer, final: FinalSelection
) -> pd.DataFrame | None:
    """Apply the winner's rule to each period, with models that were fitted on the periods before it."""
    if problem.times is None:
        return None
    folds = final.pool.assessor.folds
    trial, verdicts = final.pool.get_trial(final.winner_index), {}
    for fold, split in enumerate(folds.earlier_splits, start=len(folds.splits)):
        scores = final.evaluation.rule.score(compute_trial_scores(scorer, trial, range(fold, fold + 1)))
        population = problem.context.population.take(split.test)
        threshold = CandidateEvaluator(problem.goal, population).compute_quota_threshold(scores)
        period = format_time_range(problem.times.iloc[split.test])
        verdicts[period] = compute_verdict(problem.goal, population.count_selected(scores > threshold))
    latest = replace(final.evaluation.verdict, failure_reason="", inconclusive_reason="")
    return build_period_table(verdicts | {format_time_range(problem.times.iloc[folds.test_rows]): latest})


def _build_trial_table(trials: list[Trial], outcomes: list[TrialOutcome]) -> pd.DataFrame:
    """Tabulate each trial with the measures of its candidate that has the highest objective value."""
    rows = []
    for trial, outcome in zip(trials, outcomes, strict=True):
        best = int(np.argmax(trial.candidates["objective"])) if trial.status == OK else 0
        measures = {
            name: trial.candidates[name][best] if name in trial.candidates else np.nan
            for name in MEASURE_NAMES
        } | outcome.measures
        details = {
            name: getattr(trial, name) for name in ("origin", "stage", "hyperparameters", "seconds", "error")
        }
        rows.append({**trial.describe_configuration(), "status": trial.status, **measures, **details})
    return pd.DataFrame(rows)


def _select_outcome(trial: Trial, final: FinalSelection, scorer: FoldScorer) -> TrialOutcome:
    pool, winner = final.pool, final.pool.get_trial(final.winner_index)
    fit_time = trial.seconds / len(scorer.list_test_folds(trial))
    if not trial.is_eligible:
        return TrialOutcome(CandidateConfiguration(trial, {}), fit_time, {})
    if (trial.number, trial.stage) == (winner.number, winner.stage):
        measures = {name: float(pool.candidates[name][final.winner_index]) for name in MEASURE_NAMES}
        return TrialOutcome(
            CandidateConfiguration(winner, final.winner.rule_parameters), fit_time, measures, True
        )
    candidates = concatenate_candidates([trial.candidates])
    candidates["penalty"] = np.zeros(len(candidates["threshold"]))
    index = pool.assessor.objective.select_index(candidates, pool.context)
    rule = trial.build_rule(candidates["rule"][index], candidates["threshold"][index])
    configuration = CandidateConfiguration(trial, trial.get_rule_parameters(rule, scorer.group_classes))
    return TrialOutcome(
        configuration, fit_time, {name: float(candidates[name][index]) for name in MEASURE_NAMES}
    )


def build_cv_results(outcomes: list[TrialOutcome], factory: TrialFactory) -> dict[str, Any]:
    """Convert the outcomes to scikit-learn's `cv_results_`."""
    all_parameters = [factory.describe_parameters(*outcome.configuration) for outcome in outcomes]
    results: dict[str, Any] = {"params": all_parameters}
    for name in dict.fromkeys(name for parameters in all_parameters for name in parameters):
        values = np.fromiter((parameters.get(name) for parameters in all_parameters), dtype=object)
        results[f"param_{name}"] = np.ma.array(
            values, mask=[name not in parameters for parameters in all_parameters]
        )
    for name in MEASURE_NAMES:
        key = "mean_test_score" if name == "performance" else f"mean_test_{name}"
        results[key] = np.array([outcome.measures.get(name, np.nan) for outcome in outcomes])
    objective = np.where([outcome.is_winner for outcome in outcomes], np.inf, results["mean_test_objective"])
    ranks = pd.Series(objective).rank(method="min", ascending=False, na_option="bottom")
    results["rank_test_score"] = ranks.to_numpy(dtype=np.int32)
    results["mean_fit_time"] = np.array([outcome.mean_fit_time for outcome in outcomes])
    return results


def _find_monotone_conflict(scorer: FoldScorer, pool: CandidatePool) -> MonotoneConflict | None:
    """Test the first learner's residuals. Only if they contradict a direction, cross-validate it without."""
    unrepaired = (
        trial for trial in pool.trials.values() if trial.repair == "none" and len(trial.members) == 1
    )
    if not pool.assessor.folds.context.columns.monotone or (trial := next(unrepaired, None)) is None:
        return None
    assessor = scorer.assessors[trial.stage]
    context, population = assessor.folds.context, assessor.evaluator.population
    try:
        log_odds = compute_trial_scores(scorer, trial).log_odds
    except TimeoutError:  # a resumed search has to fit the learner again
        return None
    probabilities = calibration.apply_calibration(log_odds, trial.platt_coefficients)

    columns: list[Hashable] = []
    for name, direction in context.columns.monotone.items():
        values = context.table.frame[name].take(assessor.folds.test_rows)
        if context.columns.kinds[name] == "category":
            values = pd.Series(parse_bands(FactorizedColumn.from_series(values)))
        if direction * _compute_trend_z(values, probabilities, population) < ndtri(
            _MONOTONE_SIGNIFICANCE_LEVEL
        ):
            columns.append(name)
    if not columns:
        return None

    def get_best_performance(candidates: dict[str, list]) -> float:
        return float(candidates["performance"][np.argmax(candidates["expected_performance"])])

    unconstrained = None
    with suppress(TimeoutError):
        job = scorer.factory.create_outcome_job(trial, trial.members[0])
        arguments = trial.stage, job, trial.parameter_overrides[0], columns
        log_odds = scorer.executor.call(cross_validate_unconstrained, *arguments, timeout=scorer.fit_timeout)
        unconstrained = get_best_performance(scorer.assess_trial(trial, Scores(log_odds))["candidates"])
    return MonotoneConflict(columns, trial.learner, get_best_performance(trial.candidates), unconstrained)


def _compute_trend_z(values: pd.Series, probabilities: np.ndarray, population: Population) -> float:
    """Score test of the residuals against the ranks of `values`, with a variance clustered by person."""
    rows, favorable, weights = calibration.sample_labeled_rows(population)
    ranks = values.take(rows).rank(pct=True)
    terms = weights * (favorable - probabilities[rows]) * (ranks - ranks.mean()).to_numpy(float, na_value=0)
    if population.people is not None:
        terms = np.bincount(population.people[rows], terms)
    return float(terms.sum() / (np.linalg.norm(terms) or 1))

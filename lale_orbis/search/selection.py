"""Selects the winner among the candidates of all trials, then fits it on all rows and validates that fit."""

import time
from collections import Counter
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from ..classifiers.base import FairClassifier
from ..decisions.candidates import concatenate_candidates, find_pareto_front, take_candidates
from ..decisions.config import CONFIG
from ..decisions.rules import Rule
from ..decisions.scores import Scores
from ..decisions.selection import RuleSelection, SelectionContext, evaluate_rule, find_best_index, has_signal
from ..fairness.results import compute_status
from ..fairness.validation import check_latest_rows, has_recent_decline
from ..fairness.verdict import NOT_MET, compute_verdict
from ..groups.folds import encode_times
from ..utils.errors import Parameter, ParameterError
from .folds import fit_final_model
from .relabeling import compute_trial_scores
from .scoring import FoldScorer, TrialAssessor
from .trials import DROP, FULL, MEASURE_NAMES, SAMPLE, TIMEOUT, Trial, find_best_unrepaired

_MAX_FINAL_FIT_COUNT = 3
_DECLINE_CONFIDENCE = 0.975
_FINAL_FIT_REASON = "The model holds out of fold, but once fitted on all rows it misses the requirement."
_SAMPLE_ONLY_REASON = "The search ended before it reached all rows, and a sample only estimates their bounds."
_RECENT_DECLINE_REASON = "The latest rows miss the requirement, which earlier periods cannot offset."


@dataclass(frozen=True)
class CandidatePool:
    """The candidates of one stage's eligible trials. A candidate is identified by its row index.

    Attributes
    ----------
    trials : dict
        The trials by number.
    repairs : list of str
        The repairs that may win.
    """

    trials: dict[int, Trial]
    assessor: TrialAssessor
    repairs: list[str]

    @classmethod
    def from_trials(cls, trials: list[Trial], scorer: FoldScorer) -> Self:
        """Use the trials on all rows if one of them can win, and otherwise those on the sample."""
        repairs = scorer.factory.space.repairs
        stages = {trial.stage for trial in trials if trial.is_eligible and trial.repair in repairs}
        if not stages:
            raise _create_failure_error(trials, repairs)
        eligible = [
            trial for trial in trials if trial.is_eligible and (trial.stage == FULL or FULL not in stages)
        ]
        assessor = scorer.assessors[FULL if FULL in stages else SAMPLE]
        return cls({trial.number: trial for trial in eligible}, assessor, [*repairs, DROP])

    @cached_property
    def _columns(self) -> dict[str, np.ndarray]:
        trials = list(self.trials.values())
        best = find_best_unrepaired(trials)
        penalty = CONFIG.complexity_penalty * self.assessor.evaluator.estimate_standard_error()
        rows = [
            trial.describe_configuration()
            | {"penalty": 0 if trial is best or trial.is_solved_for_objective else penalty}
            for trial in trials
        ]
        sizes = [len(trial.candidates["threshold"]) for trial in trials]
        configurations = {name: np.repeat([row[name] for row in rows], sizes) for name in rows[0]}
        return configurations | concatenate_candidates([trial.candidates for trial in trials])

    @cached_property
    def _reference_index(self) -> int:
        """The most accurate candidate of the best unrepaired trial or, without one, of all."""
        best = find_best_unrepaired(list(self.trials.values()))
        is_best_trial = best is not None and self._columns["trial"] == best.number
        return find_best_index(self._columns["expected_performance"], is_best_trial)

    @property
    def unmitigated_index(self) -> int | None:
        return self._reference_index if self.get_trial(self._reference_index).repair == "none" else None

    @cached_property
    def context(self) -> SelectionContext:
        performance = self._columns["performance"][self._reference_index]
        expected = self._columns["expected_performance"][self._reference_index]
        return SelectionContext(
            self.assessor.evaluator, performance, expected, self.assessor.incumbent_performance
        )

    @cached_property
    def candidates(self) -> pd.DataFrame:
        columns, is_useful = self._columns, self.context.is_useful(self._columns)
        derived = {
            "given_up": self.context.performance - columns["performance"],
            "useful": is_useful,
            "verdict": compute_status(columns["is_satisfied"], columns["is_violated"] | ~is_useful),
        }
        return pd.DataFrame(columns | derived).rename_axis("candidate")

    def get_trial(self, index: int) -> Trial:
        return self.trials[self._columns["trial"][index]]

    def build_rule(self, index: int) -> Rule:
        return self.get_trial(index).build_rule(
            self._columns["rule"][index], self._columns["threshold"][index]
        )

    def select_best(self, trial_numbers: set[int] | None = None) -> int | None:
        """Return the objective's choice among the candidates of these trials, by default of all."""
        is_allowed = np.isin(self._columns["repair"], self.repairs)
        if trial_numbers is not None:
            is_allowed &= np.isin(self._columns["trial"], list(trial_numbers))
        if not len(indices := np.flatnonzero(is_allowed)):
            return None
        candidates = take_candidates(self._columns, indices)
        return int(indices[self.assessor.objective.select_index(candidates, self.context)])

    def assign_roles(self, winner: int) -> dict[str, int | None]:
        """Return the candidate for each role column of the frontier."""
        without_parity: int | None = winner
        if self.get_trial(winner).repair == "parity":
            without_parity = self.select_best(
                {n for n, trial in self.trials.items() if trial.repair != "parity"}
            )
        return {"winner": winner, "unmitigated": self.unmitigated_index, "without_parity": without_parity}

    def list_finalists(self) -> list[Trial]:
        """List the trials whose candidates have a role."""
        winner = self.select_best()
        assert winner is not None
        trials = [self.get_trial(index) for index in self.assign_roles(winner).values() if index is not None]
        return list({trial.number: trial for trial in trials}.values())

    def build_frontier(self, winner: int) -> pd.DataFrame:
        """Tabulate the useful candidates on the Pareto front of performance and fairness, and the roles."""
        roles = self.assign_roles(winner)
        useful = self.candidates[self.candidates.useful & self.candidates.repair.isin(self.repairs)]
        front = useful.index[find_pareto_front(useful.performance.to_numpy(), useful.fairness.to_numpy())]
        indices = sorted({*front, *(index for index in roles.values() if index is not None)})
        columns = [*self.get_trial(winner).describe_configuration(), *MEASURE_NAMES, "given_up", "verdict"]
        frontier = self.candidates.loc[indices, columns].sort_values(
            "performance", ascending=False, kind="stable"
        )
        return frontier.assign(**{role: frontier.index == index for role, index in roles.items()})


def _create_failure_error(trials: list[Trial], repairs: list[str]) -> Exception:
    causes = Counter((trial.status, trial.error) for trial in trials if trial.error)
    if not causes:
        return ParameterError(
            "No trial could use ",
            Parameter("repairs", repairs),
            ": 'weight' needs a learner that takes sample_weight, and 'parity' one with predict_proba and "
            "without monotone constraints of its own. Allow other repairs, or raise ",
            Parameter("max_evals"),
            ".",
        )
    (status, cause), count = causes.most_common(1)[0]
    if status == TIMEOUT:
        return TimeoutError(
            f"No trial finished in time ({cause}). Raise the time limit; starting the workers "
            "alone takes a few seconds."
        )
    return ValueError(f"No trial succeeded. The most frequent error, in {count} of {len(trials)}: {cause}")


@dataclass(frozen=True)
class FinalModel:
    """A candidate's classifier, fitted on all rows, with its out-of-fold `decisions` on the test rows."""

    classifier: FairClassifier
    rule_parameters: dict[str, Any]
    decisions: np.ndarray


@dataclass(frozen=True)
class FinalSelection:
    """The validated winner, which is the candidate `winner_index` of `pool`, and the unmitigated model."""

    pool: CandidatePool
    winner_index: int
    winner: FinalModel
    unmitigated: FinalModel | None
    evaluation: RuleSelection
    beats_chance: bool


@dataclass(frozen=True)
class _FinalFit:
    classifier: FairClassifier
    out_of_fold_scores: Scores
    training_scores: Scores  # of the same rows


class FinalModelFitter:
    """Fits the best candidate on all rows. If that model refutes its cross-validation, the next one is tried.

    `deadline` is when `max_time` expires, and `times` holds each row's time.
    """

    def __init__(
        self, pool: CandidatePool, scorer: FoldScorer, deadline: float | None, times: pd.Series | None
    ) -> None:
        self.pool, self.scorer, self.deadline, self.times = pool, scorer, deadline, times
        self.evaluator = pool.assessor.evaluator
        self._fits: dict[int, _FinalFit] = {}
        self._errors: list[Exception] = []

    def fit_winner(self) -> FinalSelection:
        self.scorer.deadline = None
        winner_index, failure_reason = self._select_validated_winner()
        pool, goal, population = self.pool, self.evaluator.goal, self.evaluator.population
        winner, unmitigated = self._build_final_model(winner_index), None
        if pool.unmitigated_index is not None and self._fit_trial(pool.get_trial(pool.unmitigated_index)):
            unmitigated = self._build_final_model(pool.unmitigated_index)

        counts = population.count_selected((unmitigated or winner).decisions)
        baseline_index = winner_index if unmitigated is None else pool.unmitigated_index
        assert baseline_index is not None
        scores = self._fits[pool.get_trial(baseline_index).number].out_of_fold_scores
        beats_chance = has_signal(population, pool.build_rule(baseline_index).score(scores)) and bool(
            goal.performance.compute_score(counts) > self.evaluator.chance_performance
        )
        trial = pool.get_trial(winner_index)
        evaluation = evaluate_rule(
            pool.context,
            pool.assessor.folds.context.policy,
            self._fits[trial.number].out_of_fold_scores,
            pool.build_rule(winner_index),
            is_useful=pool.candidates.useful[winner_index],
            has_learned=beats_chance,
            failure_reason=failure_reason,
            inconclusive_reason=self._find_inconclusive_reason(trial, winner.decisions),
        )
        classifier = winner.classifier
        classifier.verdict_, classifier.fair_shares_ = evaluation.verdict.status, evaluation.fair_shares
        classifier.searched_share_ = None if goal.selection_rate is None else goal.selection_rate.share
        return FinalSelection(pool, winner_index, winner, unmitigated, evaluation, beats_chance)

    def _select_validated_winner(self) -> tuple[int, str]:
        """Return the best candidate whose final model holds. If none does, the best and a reason."""
        remaining, first_choice = set(self.pool.trials), None
        while (index := self.pool.select_best(remaining)) is not None:
            trial = self.pool.get_trial(index)
            is_late = self.deadline is not None and time.monotonic() > self.deadline
            if trial.number in self._fits:
                first_choice = trial.number if first_choice is None else first_choice
                if self._validate_final_model(index):
                    return index, ""
                remaining.remove(trial.number)
            elif self._fits and (len(self._fits) >= _MAX_FINAL_FIT_COUNT or is_late):
                remaining &= set(self._fits)
            elif not self._fit_trial(trial, may_win=True):
                remaining.remove(trial.number)
        if first_choice is None or (index := self.pool.select_best({first_choice})) is None:
            raise ValueError(f"The final fit on all rows failed: {self._errors[0]!r}") from self._errors[0]
        return index, _FINAL_FIT_REASON

    def _fit_trial(self, trial: Trial, may_win: bool = False) -> bool:
        """Fit a trial on all rows, once. Return whether that succeeded."""
        if trial.number in self._fits:
            return True
        scorer = self.scorer
        if self.deadline is not None:  # a model that is slightly late is better than none
            min_timeout = 4 * len(trial.members) * trial.max_fit_seconds + 1
            scorer.fit_timeout = max(self.deadline - time.monotonic(), min_timeout)
        try:
            scores = compute_trial_scores(scorer, trial)
            # The rule does not affect the fit. `_build_final_model` replaces this one.
            placeholder = trial.build_rule(0, 0).get_decision_parameters(scores.classes)
            unfitted = scorer.factory.create_classifier(
                trial, placeholder | {"calibration": trial.platt_coefficients}
            )
            classifier, training_scores = scorer.executor.call(
                fit_final_model, unfitted, timeout=scorer.fit_timeout
            )
        except InterruptedError:
            raise
        except Exception as error:
            self._errors.append(error)
            return False
        # Fold models can separate identical feature vectors, but the final model cannot.
        indices = (
            scorer.assessors[FULL].folds.frequent_row_indices if may_win and trial.stage == FULL else None
        )
        if indices is not None:
            scores = scores.replace_rows(indices, training_scores.take(indices))
            fields = scorer.assess_trial(trial, scores)
            del fields["log_loss"]  # learners are compared strictly out of fold
            self.pool = replace(self.pool, trials=self.pool.trials | {trial.number: replace(trial, **fields)})
        self._fits[trial.number] = _FinalFit(classifier, scores, training_scores)
        return True

    def _build_final_model(self, index: int) -> FinalModel:
        trial, rule = self.pool.get_trial(index), self.pool.build_rule(index)
        fit = self._fits[trial.number]
        scores, final_rule = fit.out_of_fold_scores, self._adjust_threshold(rule, fit)
        # A stored calibration is reused, since a resumed search reproduces the scores only up to rounding.
        parameters = trial.get_rule_parameters(final_rule, scores.classes)
        if "calibration" not in parameters:
            parameters = final_rule.build_hyperparameters(scores, self.evaluator.population)
        classifier = copy(fit.classifier).set_decision_params(**parameters)
        return FinalModel(
            classifier, parameters, self.evaluator.population.apply_eligibility(rule.score(scores)) > 0
        )

    def _validate_final_model(self, index: int) -> bool:
        """Return False if the final model's decisions on its training rows refute a candidate that held."""
        trial, candidate = self.pool.get_trial(index), self.pool.candidates.loc[index]
        if trial.stage != FULL or candidate.verdict == NOT_MET:
            return True
        goal, fit = self.evaluator.goal, self._fits[trial.number]
        rule = self._adjust_threshold(self.pool.build_rule(index), fit)
        counts = self.evaluator.population.count_selected(rule.score(fit.training_scores) > 0)
        if goal.performance.compute_score(counts) > candidate.performance + CONFIG.max_generalization_gap:
            return True  # an overfitted model's training rows are no evidence
        return bool(0 < counts.favorable_rate < 1) and compute_verdict(goal, counts).status != NOT_MET

    def _adjust_threshold(self, rule: Rule, fit: _FinalFit) -> Rule:
        """With a selection rate, set the threshold on the final model's scores, unless it is overfitted."""
        goal, population = self.evaluator.goal, self.evaluator.population
        if goal.selection_rate is None or len(fit.training_scores.log_odds) != len(population):
            return rule
        training_scores = rule.score(fit.training_scores)
        threshold = self.evaluator.compute_quota_threshold(training_scores)
        training_performance, out_of_fold_performance = (
            goal.performance.compute_score(population.count_selected(decisions))
            for decisions in (training_scores > threshold, rule.score(fit.out_of_fold_scores) > 0)
        )
        is_overfitted = training_performance > out_of_fold_performance + CONFIG.max_generalization_gap
        return rule if is_overfitted else rule.shift_threshold(threshold)

    def _find_inconclusive_reason(self, trial: Trial, decisions: np.ndarray) -> str:
        if trial.stage != FULL:
            return _SAMPLE_ONLY_REASON
        folds, goal, population = (
            self.scorer.assessors[FULL].folds,
            self.evaluator.goal,
            self.evaluator.population,
        )
        if self.times is None:
            frame = folds.context.table.frame.take(folds.test_rows)
            return check_latest_rows(
                goal, population, decisions, frame, decline_confidence=_DECLINE_CONFIDENCE
            )
        times = encode_times(self.times.iloc[folds.test_rows])
        return _RECENT_DECLINE_REASON if has_recent_decline(goal, population, decisions, times) else ""

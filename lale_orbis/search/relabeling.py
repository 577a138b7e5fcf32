"""Relabeling trials: solves their benefits, and cross-validates the student that learns from them.

The teacher estimates P(group, outcome | x). With a benefit for each (group, outcome) pair, that gives each
row a target. One ordinary learner, the student, is fitted on those targets.
"""

import json
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..classifiers.group_models import estimate_row_costs
from ..decisions.candidates import concatenate_candidates
from ..decisions.config import CONFIG
from ..decisions.evaluator import CandidateMeasures
from ..decisions.multipliers import (
    compute_error_costs,
    compute_unconstrained_benefits,
    list_goal_targets,
    solve_benefits,
)
from ..decisions.scores import ROW_COSTS, Scores, combine_scores
from ..decisions.selection import SelectionContext
from ..repair.relabel import (
    MIN_BIAS_LEVEL,
    LevelSolver,
    RelabelingRound,
    compose_benefits,
    compute_target_probabilities,
    decompose_benefits,
    estimate_offsets,
    infer_imbalance_level,
    refine_benefits,
)
from .folds import FoldResult
from .scoring import FoldScorer, TrialAssessor
from .trials import LEVEL_NAMES, OK, Trial


class StudentPruned(Exception):
    """The student cannot reproduce its teacher, and another learner will be tried."""


def compute_trial_scores(scorer: FoldScorer, trial: Trial, folds: range | None = None) -> Scores:
    """Compute any trial's scores of the test rows, or of those of other `folds`."""
    if trial.teacher is not None:
        return RelabelingScorer(scorer, trial).score_student(folds)
    return scorer.score_trial(trial, scorer.list_test_folds(trial) if folds is None else folds)


class RelabelingScorer:
    """Scores one relabeling trial. Its results are cached in `scorer`."""

    def __init__(self, scorer: FoldScorer, trial: Trial) -> None:
        assert trial.teacher is not None
        self.scorer, self.trial, self.teacher = scorer, trial, trial.teacher
        self.assessor = scorer.assessors[trial.stage]

    def score_student(self, folds: range | None) -> Scores:
        """Compute the student's scores. Its benefits are solved first, unless the trial has them."""
        trial = self.trial
        group_benefits = np.array(list((trial.group_benefits or self._solve_benefits()).values()))
        imbalance_level, bias_level = (trial.solved_levels[name] for name in LEVEL_NAMES)
        population = self.assessor.folds.context.population
        benefits = compose_benefits(population, imbalance_level, bias_level, group_benefits)
        if folds is not None:
            return Scores(self._fit_students(benefits, folds))
        log_odds = self.scorer.cache.get(("student", trial.key), partial(self._cross_validate, benefits))
        return Scores(log_odds, outcome_probabilities=self._score_teacher()[1])

    def predict_best_objective(self) -> float:
        """Compute the objective that the trial's levels would reach if the student equaled the teacher."""
        teacher, probabilities = self._score_teacher()
        row_scores = teacher.get_joint() @ self._create_level_solver(teacher).propose_benefits([])
        candidates, _ = self.assessor.measure_candidates([row_scores], probabilities)
        return float(candidates["objective"].max())

    def _create_level_solver(self, teacher: Scores) -> LevelSolver:
        imbalance_level, bias_level = (self.trial.levels[name] for name in LEVEL_NAMES)
        return LevelSolver(self.assessor.solver_evaluator, teacher, imbalance_level, bias_level)

    def _solve_benefits(self) -> dict[str, list[float]]:
        """Set the trial's `solved_levels` and `group_benefits`, and return the latter."""
        trial, cache, evaluator = self.trial, self.scorer.cache, self.assessor.evaluator
        trial.weights = trial.fixed_weights or [1.0]
        trial.parameter_overrides = list(map(self.scorer.factory.get_student_overrides, trial.members))
        teacher, probabilities = self._score_teacher()

        must_check_student = trial.has_fallback

        def cross_validate(benefits: np.ndarray) -> np.ndarray:
            nonlocal must_check_student
            if must_check_student:  # once, on the first fold
                must_check_student, scores = False, self._fit_students(benefits, range(1))
                rows = np.arange(len(scores))
                result = RelabelingRound.from_scores(
                    evaluator.population.take(rows), teacher.take(rows), benefits, scores
                )
                if result.regret > CONFIG.max_student_regret:
                    raise StudentPruned
            return self._cross_validate(benefits)

        if trial.levels:
            level_solver = self._create_level_solver(teacher)
            rounds = refine_benefits(evaluator, teacher, level_solver.propose_benefits, cross_validate)
            best = min(rounds, key=level_solver.compute_error)
            imbalance_level = trial.levels["imbalance_repair_level"]
            bias_level = max(trial.levels["bias_repair_level"], MIN_BIAS_LEVEL)
        else:
            solver = ObjectiveSolver(self.assessor, teacher, probabilities)
            solver.first_proposals = cache.get(
                ("proposals", self._teacher_key), partial(solver.solve_proposals, [])
            )
            rounds = refine_benefits(evaluator, teacher, solver.propose_benefits, cross_validate)
            best, imbalance_level, bias_level = solver.select_round(rounds)
        all_rows = self.assessor.folds.context.population
        by_group = decompose_benefits(all_rows, imbalance_level, bias_level, best.benefits)
        names = [*self.scorer.group_classes.names, ROW_COSTS]  # the last one exists only with row costs
        trial.group_benefits = dict(zip(names, by_group.tolist(), strict=False))
        trial.solved_levels = dict(zip(LEVEL_NAMES, (imbalance_level, bias_level), strict=True))
        cache.get(("student", trial.key), lambda: best.student_scores)
        return trial.group_benefits

    @property
    def _teacher_key(self) -> str:
        return json.dumps(
            [self.trial.stage, self.teacher["members"], self.teacher["weights"]], sort_keys=True
        )

    def _score_teacher(self) -> tuple[Scores, np.ndarray]:
        """Return the teacher's out-of-fold scores, and its calibrated probabilities of the outcome."""

        def compute_scores() -> tuple[Scores, np.ndarray, list[dict[str, Any]]]:
            results = self.scorer.fit_learners(self.trial, self.scorer.list_test_folds(self.trial))
            scores = self._combine_teacher(results, "scores", self.assessor.folds.test_rows)
            overrides = [by_fold[0].early_stopping_parameters for by_fold in results[:-1]]
            return (
                scores,
                scores.estimate_outcome_probabilities(self.assessor.evaluator.population),
                overrides,
            )

        scores, probabilities, overrides = self.scorer.cache.get(
            ("teacher", self._teacher_key), compute_scores
        )
        self.trial.teacher = {**self.teacher, "parameter_overrides": overrides}
        return scores, probabilities

    def _combine_teacher(self, results: list[list[FoldResult]], attribute: str, rows: np.ndarray) -> Scores:
        *members, membership = (
            np.concatenate([getattr(result, attribute) for result in by_fold]) for by_fold in results
        )
        log_odds, costs = (
            np.array(self.teacher["weights"]) @ members,
            estimate_row_costs(self.assessor.folds.context),
        )
        scores = combine_scores(log_odds, membership, self.scorer.group_classes)
        return scores.add_costs(None if costs is None else costs[rows])

    def _cross_validate(self, benefits: np.ndarray) -> np.ndarray:
        """Compute out-of-fold scores. Rows with a frequent feature vector get the final fit's."""
        folds = self.assessor.folds
        scores = self._fit_students(benefits, self.scorer.list_test_folds(self.trial))
        if (indices := folds.frequent_row_indices) is not None:
            final_fold = len(folds.all_splits) - 1
            scores[indices] = self._fit_students(benefits, range(final_fold, final_fold + 1))[indices]
        return scores

    def _fit_students(self, benefits: np.ndarray, folds: range) -> np.ndarray:
        """Each fold's targets come from a teacher that was fitted on that fold's training rows alone."""
        scorer, trial = self.scorer, self.trial

        new_fit_seconds: list[float] = []

        def fit_student(fold: int) -> np.ndarray:
            teacher = self._combine_teacher(
                scorer.fit_learners(trial, range(fold, fold + 1)),
                "training_scores",
                self.assessor.folds.all_splits[fold].train,
            )
            job = scorer.factory.create_student_job(trial, compute_target_probabilities(teacher, benefits))
            result = scorer.run_job(trial.stage, job, fold)
            new_fit_seconds.append(result.seconds)
            return result.scores

        def get_scores(fold: int) -> np.ndarray:
            return scorer.cache.get((trial.key, fold), partial(fit_student, fold), benefits.tobytes())

        scores = np.concatenate(scorer.map_concurrently(get_scores, folds))
        if trial.status != OK:  # a finished trial keeps its recorded time
            trial.seconds += sum(new_fit_seconds)
        trial.max_fit_seconds = max([trial.max_fit_seconds, *new_fit_seconds])
        return scores


@dataclass
class ObjectiveSolver:
    """Proposes the benefits that the objective would select, if the student reproduced them.

    A proposal is measured on the teacher's out-of-fold scores, shifted by the students' offsets. It competes
    with the students that were cross-validated, so the rounds end when one of those is selected.
    """

    assessor: TrialAssessor
    teacher: Scores
    outcome_probabilities: np.ndarray
    first_proposals: CandidateMeasures = field(default_factory=dict)  # trials with one teacher share them
    _round_measures: list[CandidateMeasures] = field(default_factory=list)

    def propose_benefits(self, rounds: list[RelabelingRound]) -> np.ndarray | None:
        benefits = self._select_proposal(self.first_proposals, rounds)
        if rounds and benefits is not None:  # the teacher's own proposals are an upper bound
            benefits = self._select_proposal(self.solve_proposals(rounds), rounds)
        return benefits

    def solve_proposals(self, rounds: list[RelabelingRound]) -> CandidateMeasures:
        """Solve the benefits for each target. Return their measures, and them under the key "benefits"."""
        evaluator, offsets = self.assessor.solver_evaluator, estimate_offsets(rounds)
        targets = list_goal_targets(evaluator, 1 + CONFIG.relabel_margin_growth * len(rounds))
        solved = solve_benefits(
            evaluator, self.teacher, self._unconstrained_benefits, targets, offsets=offsets
        )
        solved = np.unique(np.vstack([self._unconstrained_benefits, solved]), axis=0)
        row_scores = list(solved @ self.teacher.get_joint().T)
        proposals = self._measure_scores(row_scores, tries_all_thresholds=False, offsets=offsets)
        if self.assessor.objective.requires_fairness and not proposals["has_margin"].any():
            proposals = self._measure_scores(row_scores, tries_all_thresholds=True, offsets=offsets)
        # "rule" indexes `solved`. Shifting all benefits by the threshold moves that threshold to 0.
        shifts = np.outer(proposals["threshold"], self.teacher.is_probability_column)
        return proposals | {"benefits": solved[proposals["rule"]] - shifts}

    def select_round(self, rounds: list[RelabelingRound]) -> tuple[RelabelingRound, float, float]:
        """Return the best round, and the imbalance and bias levels that it amounts to."""
        measures = self._measure_rounds(rounds)
        index = self._select_index(measures)
        round_ends = np.cumsum([len(part["threshold"]) for part in measures])
        best = rounds[int(np.searchsorted(round_ends, index, "right"))]
        before, after = self._unmitigated["fairness"][0], concatenate_candidates(measures)["fairness"][index]
        bias_level = np.clip((after - before) / max(1 - before, 1e-9), MIN_BIAS_LEVEL, 1)
        imbalance_level = infer_imbalance_level(
            self.assessor.evaluator.population, self.teacher, best.benefits
        )
        return best, round(imbalance_level, 2), round(float(bias_level), 2)

    def _select_proposal(
        self, proposals: CandidateMeasures, rounds: list[RelabelingRound]
    ) -> np.ndarray | None:
        """Return None if a cross-validated student is about as good as any proposal."""
        penalty = proposals["penalty"] + CONFIG.relabel_tolerance * self._context.gain
        index = self._select_index([proposals | {"penalty": penalty}, *self._measure_rounds(rounds)])
        return proposals["benefits"][index] if index < len(penalty) else None

    def _select_index(self, parts: list[CandidateMeasures]) -> int:
        return self.assessor.objective.select_index(concatenate_candidates(parts), self._context)

    def _measure_rounds(self, rounds: list[RelabelingRound]) -> list[CandidateMeasures]:
        for result in rounds[len(self._round_measures) :]:
            self._round_measures.append(
                self._measure_scores([result.student_scores], tries_all_thresholds=True)
            )
        return self._round_measures

    def _measure_scores(self, row_scores: list[np.ndarray], **options: Any) -> CandidateMeasures:
        """Measure without the bias correction, so that teacher and students are on one scale."""
        candidates, _ = self.assessor.measure_candidates(
            row_scores, self.outcome_probabilities, **options, corrects_bias=False
        )
        return candidates | {"penalty": np.zeros(len(candidates["threshold"]))}

    @cached_property
    def _unconstrained_benefits(self) -> np.ndarray:
        evaluator = self.assessor.solver_evaluator
        costs = compute_error_costs(evaluator, self.teacher.log_odds)
        return compute_unconstrained_benefits(evaluator, self.teacher, costs)

    @cached_property
    def _unmitigated(self) -> CandidateMeasures:
        row_scores = self.teacher.get_joint() @ self._unconstrained_benefits
        return self._measure_scores([row_scores], tries_all_thresholds=False)

    @cached_property
    def _context(self) -> SelectionContext:
        assessor, measures = self.assessor, self._unmitigated
        performance, expected = measures["performance"][0], measures["expected_performance"][0]
        return SelectionContext(assessor.evaluator, performance, expected, assessor.incumbent_performance)

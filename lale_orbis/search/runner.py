"""Runs a search: batches of trials with pruning, time limits and the journal, then the final selection."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from ..decisions.evaluator import CandidateEvaluator
from ..execution import DeadlineError, SerialExecutor, limit_threads_and_warnings, open_executor
from ..fairness.counts import NO_OUTCOME
from .factory import TrialFactory
from .folds import Folds, make_stages
from .journal import Journal
from .planner import TrialPlanner
from .problem import BlendObjective, SearchProblem
from .relabeling import RelabelingScorer, StudentPruned, compute_trial_scores
from .results import SearchResult, build_result
from .scoring import FoldScorer, TrialAssessor
from .selection import CandidatePool
from .trials import FAILED, FULL, OK, PRUNED, SAMPLE, TIMEOUT, Trial

# On a large table, the fractions of max_time by which the two stages must end.
_SAMPLE_TIME_FRACTION, _FINALIST_TIME_FRACTION = 0.4, 0.7
_DEFAULT_FIT_TIMEOUT_SECONDS = 1800
# If the incumbent selected more of the rows with an outcome, those rows cannot show its errors.
_MAX_INCUMBENT_LABELED_RATE = 0.98


@dataclass(frozen=True)
class ExecutionConfig:
    """The parameters that limit a search and say where it runs. `start_time` is from `time.monotonic`."""

    start_time: float
    max_evals: int | None
    max_time: float | None
    max_fit_time: float | None
    n_jobs: int | None
    scheduler: Any
    progress: bool | None
    is_killable: bool
    uses_threads: bool


def execute_search(
    problem: SearchProblem, config: ExecutionConfig, factory: TrialFactory, journal: Journal
) -> SearchResult:
    """Run the trials and fit the winner. After a KeyboardInterrupt, the finished trials are used."""
    stages = make_stages(problem, np.random.default_rng(journal.seed))
    incumbent_performance = _measure_incumbent(problem, stages[FULL])
    assessors = {
        stage: TrialAssessor(
            folds,
            CandidateEvaluator(problem.goal, folds.build_test_population()),
            problem.objective,
            incumbent_performance,
        )
        for stage, folds in stages.items()
    }
    assessors[FULL].evaluator.check_comparable()
    stage = SAMPLE if SAMPLE in stages else FULL
    planner = TrialPlanner(
        factory.space,
        assessors[stage].evaluator,
        problem.objective,
        stage,
        config.max_evals,
        journal.seed,
        problem.list_proxies(),
    )
    default_timeout = config.max_time / 4 if config.max_time else _DEFAULT_FIT_TIMEOUT_SECONDS
    deadline = None if config.max_time is None else config.start_time + config.max_time
    is_interactive = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")

    with ExitStack() as stack:
        stack.enter_context(limit_threads_and_warnings())
        executor = stack.enter_context(
            open_executor(stages, config.n_jobs, config.scheduler, config.is_killable, config.uses_threads)
        )
        scorer = FoldScorer(executor, assessors, factory, config.max_fit_time or default_timeout)
        runner = TrialRunner(scorer, journal, config)
        if is_interactive if config.progress is None else config.progress:
            runner.progress_bar = stack.enter_context(
                tqdm(total=config.max_evals, desc="Trials", leave=False)
            )
        try:
            stop_reason = runner.run_stages(planner)
            return build_result(problem, scorer, runner.finished, stop_reason, deadline)
        except KeyboardInterrupt:
            if not any(
                trial.is_eligible and trial.repair in factory.space.repairs for trial in runner.finished
            ):
                raise
    scorer.executor = SerialExecutor(stages)
    with limit_threads_and_warnings():
        return build_result(problem, scorer, runner.finished, "interrupted", deadline)


def _measure_incumbent(problem: SearchProblem, folds: Folds) -> float | None:
    if (decisions := folds.incumbent_test_decisions) is None:
        return None
    population = replace(folds.build_test_population(), rule_failures=None)
    if decisions[population.outcomes != NO_OUTCOME].mean() > _MAX_INCUMBENT_LABELED_RATE:
        return None
    return float(problem.goal.performance.compute_score(population.count_selected(decisions)))


@dataclass
class TrialRunner:
    """Runs trials, or recalls them from the journal, and collects them in `finished`."""

    scorer: FoldScorer
    journal: Journal
    config: ExecutionConfig
    progress_bar: tqdm | None = None
    finished: list[Trial] = field(default_factory=list)
    is_past_deadline: bool = False

    def run_stages(self, planner: TrialPlanner) -> str:
        """Run the planner's trials, then the finalists of a sample on all rows. Return the stop reason."""
        time_fraction = _SAMPLE_TIME_FRACTION if planner.stage == SAMPLE else 1
        self._update_deadline(time_fraction)
        for migrated in self.journal.migrated_trials:
            is_untrusted = not migrated.members and migrated.status == OK and migrated.stage == planner.stage
            if is_untrusted and (trial := planner.recreate_trial(migrated, self.finished)) is not None:
                self.run_batch([trial])
            else:
                self.finished.append(migrated)
        while not self.is_past_deadline and (batch := planner.propose_batch(self.finished)):
            self._update_deadline(time_fraction)
            if not self.is_past_deadline:
                self.run_batch(batch)
        has_timed_out = self.is_past_deadline
        if planner.stage == SAMPLE:
            self._run_finalists()
        return "max_time" if has_timed_out or self.is_past_deadline else planner.stop_reason

    def run_batch(self, batch: list[Trial]) -> None:
        """Run trials concurrently. Each is in `finished` as soon as it ends, in case of an interrupt."""
        try:
            self.scorer.map_concurrently(partial(self._finish_trial, history=list(self.finished)), batch)
        finally:
            self.finished.sort(key=lambda trial: (trial.stage == FULL, trial.number))

    def _run_finalists(self) -> None:
        sampled = [trial for trial in self.finished if trial.stage == SAMPLE]
        finalists = CandidatePool.from_trials(sampled, self.scorer).list_finalists()
        migrated_numbers = {
            trial.number for trial in self.finished if trial.stage == FULL and trial.is_eligible
        }
        default_timeout = None if self.config.max_time else _DEFAULT_FIT_TIMEOUT_SECONDS
        self.scorer.fit_timeout = self.config.max_fit_time or default_timeout
        self._update_deadline(_FINALIST_TIME_FRACTION)
        self.run_batch(
            [trial.copy_for_all_rows() for trial in finalists if trial.number not in migrated_numbers]
        )

    def _update_deadline(self, time_fraction: float) -> None:
        """Let trials run until a fraction of `max_time`, less a reserve for the final fit."""
        if (max_time := self.config.max_time) is None:
            return
        max_fit_seconds = max((trial.max_fit_seconds for trial in self.finished), default=0)
        reserve = min(max(3 * max_fit_seconds, max_time / 10), max_time * time_fraction / 2)
        deadline = self.scorer.deadline = self.config.start_time + max_time * time_fraction - reserve
        self.is_past_deadline = any(trial.members for trial in self.finished) and time.monotonic() > deadline

    def _finish_trial(self, trial: Trial, history: list[Trial]) -> None:
        self.finished.append(self.journal.find_trial(trial) or self._run_trial(trial, history))
        # Finalists run twice, and count once.
        if (bar := self.progress_bar) is not None and (bar.total is None or bar.n < bar.total):
            bar.update()

    def _run_trial(self, trial: Trial, history: list[Trial]) -> Trial:
        """Only finished and pruned trials go to the journal, so a resumed search retries the others."""
        try:
            if trial.origin == "tpe" and self._should_prune(trial, history):
                trial.status = PRUNED
            else:
                scores = compute_trial_scores(self.scorer, trial)
                vars(trial).update(self.scorer.assess_trial(trial, scores), status=OK)
        except StudentPruned:
            trial.status = PRUNED
        except InterruptedError:
            raise
        except TimeoutError as error:
            trial.status, trial.error = TIMEOUT, str(error)
            self.is_past_deadline |= isinstance(error, DeadlineError)
        except Exception as error:
            trial.status, trial.error = FAILED, f"{type(error).__name__}: {error}"
        if trial.status in (OK, PRUNED):
            self.journal.append_trial(trial)
        return trial

    def _should_prune(self, trial: Trial, history: list[Trial]) -> bool:
        """Whether a cheap estimate is no better than that learner's earlier trials, or the best repair."""
        scorer, assessor = self.scorer, self.scorer.assessors[trial.stage]
        history = [earlier for earlier in history if earlier.is_eligible and earlier.stage == trial.stage]
        if isinstance(assessor.objective, BlendObjective) or not history:
            return False
        if trial.uses_original_rows:
            losses = [
                earlier.first_fold_loss or 0
                for earlier in history
                if earlier.uses_original_rows and earlier.learner == trial.learner
            ]
            return assessor.compute_first_fold_loss(scorer.score_first_fold(trial)) >= min(
                losses, default=np.inf
            )
        allowed = [earlier for earlier in history if earlier.repair in scorer.factory.space.repairs]
        best = max(allowed, key=lambda earlier: earlier.best_objective, default=None)
        if best is None or max(best.candidates["fairness"]) < assessor.evaluator.goal.min_fairness:
            return False
        if trial.teacher is not None:
            return RelabelingScorer(scorer, trial).predict_best_objective() < best.best_objective
        performance = assessor.compute_first_fold_performance(scorer.score_first_fold(trial))
        return performance < (best.first_fold_performance or 0)

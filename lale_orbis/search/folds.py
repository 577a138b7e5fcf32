"""A search's cross-validation folds, and the jobs that a worker runs on them.

A worker keeps its folds between calls, and with them the prepared table and each fold's nearest neighbors.
"""

import time
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from ..classifiers.base import FairClassifier
from ..classifiers.context import RowSplit, TrainingContext
from ..classifiers.fitting import fit_outcome_model
from ..classifiers.group_models import fit_group_model
from ..classifiers.relabeling import fit_student
from ..classifiers.score_models import get_steps
from ..decisions.scores import GroupClasses, Scores
from ..fairness.counts import Population
from ..groups.folds import draw_stratified_sample, make_time_series_splits
from ..learners.steps import clone_estimator
from ..repair.plan import RepairSettings
from ..utils.errors import Parameter, ParameterError
from .problem import SearchProblem
from .trials import FULL, SAMPLE

# More test rows hardly narrow a confidence bound, so the remaining folds of a larger table are skipped.
_SUFFICIENT_TEST_ROW_COUNT = 250_000
_EARLY_STOPPING_LIMITS = {"n_estimators": 300}


@dataclass(frozen=True)
class Folds:
    """The splits of one table.

    Attributes
    ----------
    scale : float
        If the table is a sample, the ratio of the full table's test rows to its own.
    earlier_splits : tuple of RowSplit
        In time-series cross-validation, the splits before the latest. Only the winner is scored on those.
    incumbent : ndarray of bool or None
        The incumbent's decision on each row of the table.
    """

    context: TrainingContext
    splits: list[RowSplit]
    scale: float = 1
    earlier_splits: tuple[RowSplit, ...] = ()
    incumbent: np.ndarray | None = None

    @cached_property
    def test_rows(self) -> np.ndarray:
        return np.concatenate([split.test for split in self.splits])

    @property
    def incumbent_test_decisions(self) -> np.ndarray | None:
        return None if self.incumbent is None else self.incumbent[self.test_rows]

    @property
    def all_splits(self) -> list[RowSplit]:
        """`splits`, then `earlier_splits`, then that of the final fit, which trains on all rows."""
        final_split = RowSplit("final", self.context.full_split.train, self.test_rows)
        return [*self.splits, *self.earlier_splits, final_split]

    @cached_property
    def frequent_row_indices(self) -> np.ndarray | None:
        """Indices into `test_rows` of the rows whose feature vector is frequent."""
        rows = self.context.frequent_rows
        return None if rows is None else np.flatnonzero(np.isin(self.test_rows, rows))

    def build_test_population(self) -> Population:
        """Return the population of `test_rows`. A row in several test sets counts as one person."""
        population = replace(self.context.population.take(self.test_rows), scale=self.scale)
        if population.people is None and np.bincount(self.test_rows).max() > 1:
            return replace(population, people=self.test_rows)
        return population


def make_stages(problem: SearchProblem, rng: np.random.Generator) -> dict[str, Folds]:
    """Make the folds of all rows and, for a large table, those of a sample."""
    context, table, times = problem.context, problem.context.table, problem.time_codes
    incumbent = problem.incumbent
    if not isinstance(problem.cv, Integral):
        if times is not None:
            raise ParameterError("With ", Parameter("time"), ", the folds run forward. Give cv as a number.")
        return {FULL: Folds(context, _convert_splits(context, problem.cv), incumbent=incumbent)}
    fold_count = int(problem.cv)
    stages = {FULL: replace(_make_folds(context, fold_count, times, rng), incumbent=incumbent)}
    if problem.screening_rows is not None:
        minority_count = int(np.bincount(table.favorable[table.has_outcome]).min())
        # An outcome that is rarer than 1% needs a larger sample to rank trials.
        size = max(problem.screening_rows, problem.screening_rows // 100 * len(table) // minority_count)
        if len(table) > 2 * size:
            rows = np.flatnonzero(draw_stratified_sample(table.strata, size, rng, table.people))
            sample = _make_folds(context.take(rows), fold_count, None if times is None else times[rows], rng)
            scale = len(stages[FULL].test_rows) / len(sample.test_rows)
            stages[SAMPLE] = replace(
                sample, scale=scale, incumbent=None if incumbent is None else incumbent[rows]
            )
    return stages


def _make_folds(
    context: TrainingContext, fold_count: int, times: np.ndarray | None, rng: np.random.Generator
) -> Folds:
    if times is None:
        splits = context.make_folds(fold_count, rng)
        return Folds(context, splits[: 1 + _SUFFICIENT_TEST_ROW_COUNT // len(splits[0].test)])
    splits = [RowSplit(index, *rows) for index, rows in enumerate(make_time_series_splits(times, fold_count))]
    table, latest = context.table, splits[-1]

    def has_both_outcomes(rows: np.ndarray) -> bool:
        return len(np.unique(table.favorable[rows][table.has_outcome[rows]])) == 2

    if not (has_both_outcomes(latest.train) and has_both_outcomes(latest.test)):
        raise ValueError(
            "With time, the latest third of the rows and the rows before it each need both outcomes. "
            "Remove the periods whose outcomes are not known yet."
        )
    earlier_splits = tuple(split for split in splits[:-1] if has_both_outcomes(split.train))
    return Folds(context, [latest], earlier_splits=earlier_splits)


def _convert_splits(context: TrainingContext, cv: Any) -> list[RowSplit]:
    """Convert a splitter, or an iterable of (train, test) pairs."""
    table, rows = context.table, context.full_split.train
    pairs = cv.split(table.frame, table.labels, table.people) if hasattr(cv, "split") else cv
    splits = [RowSplit(index, rows[train], rows[test]) for index, (train, test) in enumerate(pairs)]
    people = rows if table.people is None else table.people
    if any(np.isin(people[split.test], people[split.train]).any() for split in splits):
        raise ValueError(
            "cv puts a row, its duplicates or one person's rows on both sides of a split, which would "
            "overrate the model. Pass a number of folds, or a splitter that takes groups, such as GroupKFold."
        )
    return splits


@dataclass(frozen=True)
class FoldResult:
    """A learner's scores of one split's test rows and, if requested, of its training rows."""

    scores: np.ndarray
    training_scores: np.ndarray | None = None
    early_stopping_parameters: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0


@dataclass(frozen=True)
class OutcomeJob:
    """Fits a model of the outcome, on repaired rows if it has a `repair`."""

    estimator: Any
    seed: int
    repair: RepairSettings | None
    stops_early: bool
    scores_training_rows: bool
    drop_features: list

    def run(self, context: TrainingContext, split: RowSplit, overrides: dict[str, Any] | None) -> FoldResult:
        """Only the first fold stops early. The others get the parameters that it chose, as `overrides`."""
        context, stops_early = (
            context.drop_columns(self.drop_features),
            self.stops_early and overrides is None,
        )
        estimator = override_parameters(self.estimator, _EARLY_STOPPING_LIMITS if stops_early else overrides)
        model = fit_outcome_model(estimator, context, split, self.seed, self.repair, stops_early).model

        def score_rows(rows: np.ndarray) -> np.ndarray:
            return model.predict_output(context.get_input(rows)).scores.log_odds

        return FoldResult(
            score_rows(split.test),
            score_rows(split.train) if self.scores_training_rows else None,
            dict(get_steps(model.estimator)[-1].settled_) if stops_early else {},
        )


@dataclass(frozen=True)
class GroupJob:
    """Fits a model of group membership, which does not read `monotone_columns`."""

    estimator: Any
    seed: int
    classes: GroupClasses
    monotone_columns: list
    scores_training_rows: bool
    stops_early: bool = False

    def run(self, context: TrainingContext, split: RowSplit, overrides: dict[str, Any] | None) -> FoldResult:
        model = fit_group_model(
            self.estimator, context, split, self.classes, self.seed, self.monotone_columns
        )
        return FoldResult(
            model.predict_membership(context.get_input(split.test)),
            model.predict_membership(context.get_input(split.train)) if self.scores_training_rows else None,
        )


@dataclass(frozen=True)
class StudentJob:
    """Fits a learner on one split's relabeled training rows."""

    estimator: Any
    seed: int
    target_probabilities: np.ndarray

    def run(self, context: TrainingContext, split: RowSplit, overrides: dict[str, Any] | None) -> FoldResult:
        model = fit_student(self.estimator, context, split, self.seed, self.target_probabilities)
        return FoldResult(model.predict_output(context.get_input(split.test)).scores.log_odds)


FoldJob = OutcomeJob | GroupJob | StudentJob


def override_parameters(estimator: Any, overrides: dict[str, Any] | None) -> Any:
    """Return a clone whose last step has these parameters, or `estimator` itself if there are none."""
    if not overrides:
        return estimator
    clone = clone_estimator(estimator)
    get_steps(clone)[-1].set_params(**overrides)
    return clone


def fit_fold(stages: dict[str, Folds], stage: str, job: FoldJob, fold: int, overrides: Any) -> FoldResult:
    """Run a job on the split with the index `fold` in the stage's `all_splits`."""
    start_time, folds = time.perf_counter(), stages[stage]
    result = job.run(folds.context, folds.all_splits[fold], overrides)
    if not np.isfinite(result.scores).all():
        raise ValueError("The learner's scores are NaN.")
    return replace(result, seconds=time.perf_counter() - start_time)


def fit_final_model(stages: dict[str, Folds], model: FairClassifier) -> tuple[FairClassifier, Scores]:
    """Fit `model` on all rows. Return it with its scores of the test rows."""
    context = stages[FULL].context
    rows = context.drop_columns(getattr(model, "drop_features", None)).get_input(stages[FULL].test_rows)
    return model, model.fit_context(context).score_model_.predict_output(rows).scores


def cross_validate_unconstrained(
    stages: dict[str, Folds], stage: str, job: OutcomeJob, overrides: dict[str, Any], names: list[Hashable]
) -> np.ndarray:
    """Compute out-of-fold log-odds without the monotone constraints on the columns `names`."""
    context, job = stages[stage].context, replace(job, scores_training_rows=False)
    directions = {name: sign for name, sign in context.columns.monotone.items() if name not in names}
    relaxed = context.derive_context(columns=replace(context.columns, monotone=directions))
    return np.concatenate([job.run(relaxed, split, overrides).scores for split in stages[stage].splits])

"""Fit a learner's steps on one split of a training context, on the original or on repaired rows."""

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn import config_context
from sklearn.utils.validation import has_fit_parameter

from ..groups.labelled import LabelledTable
from ..learners import TablePreparation, stacked
from ..learners.coded_table import CodedTable
from ..learners.steps import is_lale
from ..repair.methods import RepairedRows, repair_rows
from ..repair.plan import RepairPlan, RepairSettings
from ..utils.validation import format_values
from .context import RowSplit, TrainingContext
from .redaction import configure_mitigators
from .score_models import ModelInput, OutcomeModel, drop_columns
from .steps import (
    Steps,
    adapt_to_redaction,
    assemble_estimator,
    compute_step_key,
    copy_steps,
    has_capability,
    seed_step,
)

# The outputs of transformers are cached only for tables of at most this many cells.
_MAX_CACHED_CELL_COUNT = 7_000_000
_MAX_OUTLIER_RATIO = 3  # Of a weight to the 99th percentile.


@dataclass(frozen=True)
class LearningTask:
    """What a learner predicts. `name` identifies the task in cache keys."""

    name: str
    targets: np.ndarray  # For each row of the table; -1 if it is not used for training.
    labels: list | None = None  # The user's label for each target, to translate a `class_weight` dict.
    excluded_indices: list[int] | None = None  # Those of the model's columns that the learner does not get.

    @classmethod
    def from_outcomes(cls, context: TrainingContext) -> Self:
        return cls("outcome", context.labels.targets, context.labels.by_target)

    def filter_labeled(self, rows: np.ndarray) -> np.ndarray:
        return rows[self.targets[rows] >= 0]


@dataclass(frozen=True)
class TrainingData:
    """The arguments of the last step's `fit`."""

    features: Any
    targets: np.ndarray
    weights: np.ndarray | None
    people: np.ndarray | None = None
    target_probabilities: np.ndarray | None = None

    @classmethod
    def from_rows(cls, features: Any, task: LearningTask, table: LabelledTable, rows: np.ndarray) -> Self:
        weights, people = (
            None if values is None else values[rows] for values in (table.weights, table.people)
        )
        return cls(features, task.targets[rows], weights, people)

    def scale_weights(self, factors: np.ndarray) -> Self:
        """Multiply the weights by `factors` over their mean.

        Outliers are clipped. Otherwise the folds that lack one would fit another model than the final one.
        """
        if not factors.any():
            return self
        factors = factors.clip(
            max=_MAX_OUTLIER_RATIO * np.quantile(factors[factors > 0], 0.99, method="lower")
        )
        return replace(self, weights=(1 if self.weights is None else self.weights) * factors / factors.mean())


@dataclass(frozen=True)
class OutcomeFit:
    model: OutcomeModel
    repaired: RepairedRows | None = None


def fit_outcome_model(
    estimator: Any,
    context: TrainingContext,
    split: RowSplit,
    seed: int,
    repair: RepairSettings | None = None,
    stops_early: bool = False,
) -> OutcomeFit:
    """Fit a learner of the outcome on the split's training rows, after an optional `repair`.

    With `stops_early`, a learner that supports it uses the split's test rows for early stopping.
    """
    task, steps = LearningTask.from_outcomes(context), copy_outcome_steps(estimator, context)
    # Fits on all rows are cached, because the winner's learner often equals the unmitigated model's.
    step_keys = tuple(compute_step_key(step) for _, step in steps) if split is context.full_split else None
    transformers, data = fit_transformers(steps, context, task, split)

    validation = None
    if stops_early:
        rows = task.filter_labeled(split.test)
        features = context.get_input(rows).apply_transformers(transformers)
        validation = TrainingData.from_rows(features, task, context.table, rows)
    repaired = None if repair is None else _repair_split(context, task, split, repair, seed)
    if repaired is not None and not np.array_equal(repaired.plan.old_sizes, repaired.plan.new_sizes):
        data, step_keys = _apply_repair(data, repaired, context, transformers), None
        if context.costs is not None and has_capability(steps[-1][1], "sample_weight"):
            rows = task.filter_labeled(split.train)[repaired.source_indices]
            data = data.scale_weights(context.population.error_costs[rows])

    def fit_model() -> OutcomeModel:
        learner, class_targets = fit_last_step(steps[-1][1], data, task, seed, validation)
        pipeline = assemble_fitted(steps, [*transformers, learner])
        return OutcomeModel(pipeline, context.labels.favorable_targets[class_targets])

    model = fit_model() if step_keys is None else context.cache.get(("outcome", step_keys, seed), fit_model)
    return OutcomeFit(model, repaired)


def cross_validate_outcome(
    estimator: Any, context: TrainingContext, splits: list[RowSplit], seed: int
) -> np.ndarray:
    """Return the out-of-fold log-odds of the favorable outcome."""

    def predict_fold(split: RowSplit, rows: ModelInput) -> np.ndarray:
        return fit_outcome_model(estimator, context, split, seed).model.predict_output(rows).scores.log_odds

    return context.predict_out_of_fold(predict_fold, splits)


def copy_outcome_steps(estimator: Any, context: TrainingContext) -> Steps:
    """Return unfitted steps, adapted to the context's monotone and hidden columns."""
    if context.columns.monotone and len(context.labels.classes) > 2:
        raise ValueError(
            f"monotonic_cst requires two labels in y, got {len(context.labels.classes)}. Merge them into two."
        )
    steps = copy_steps(estimator, context.columns.monotone)
    is_redacted = not set(context.table.protected_indices) <= set(context.columns.indices)
    steps = configure_mitigators(steps, context.labels.favorable_targets, is_redacted)
    return adapt_to_redaction(steps, context.columns.names, context)


def assemble_fitted(steps: Steps, fitted_steps: list) -> Any:
    """Return an estimator of `fitted_steps`, under the names in `steps`."""
    return assemble_estimator([(name, step) for (name, _), step in zip(steps, fitted_steps, strict=True)])


def _repair_split(
    context: TrainingContext, task: LearningTask, split: RowSplit, settings: RepairSettings, seed: int
) -> RepairedRows:
    def select_training_rows() -> LabelledTable:
        rows = task.filter_labeled(split.train)
        return context.table if len(rows) == len(context.table) else context.table.take(rows)

    table = context.cache.get(("table", split.name), select_training_rows)

    def get_resampler(plan: RepairPlan, settings: RepairSettings) -> Any:
        key = "neighbors", split.name, settings.combine, settings.k_neighbors, settings.neighbors
        return context.cache.get(key, lambda: plan.create_resampler(table, settings))

    return repair_rows(table, settings, np.random.default_rng(seed), get_resampler)


def _apply_repair(
    data: TrainingData, repaired: RepairedRows, context: TrainingContext, transformers: list
) -> TrainingData:
    def transform_synthetic(frame: pd.DataFrame) -> Any:
        features, corpora = context.select_features(frame), list(context.columns.corpora.values())

        def prepare_rows(step: Any) -> Any:  # Synthetic rows copy their texts, which are tokenized already.
            return step.transform(features, corpora) if id(step) in context.prepared else None

        return ModelInput(lambda: features, prepare_rows).apply_transformers(transformers)

    features = repaired.assemble_features(data.features, transform_synthetic, stacked)
    people = None if data.people is None else data.people[repaired.source_indices]
    return TrainingData(features, data.targets[repaired.source_indices], repaired.weights, people)


def fit_transformers(
    steps: Steps, context: TrainingContext, task: LearningTask, split: RowSplit
) -> tuple[list, TrainingData]:
    """Fit all steps but the last on the split's original training rows. Return them and their output.

    `TablePreparation` is unsupervised, so it is fitted once on the whole table, for all folds and tasks.
    """
    rows = task.filter_labeled(split.train)
    unfitted = [seed_step(step, 0) for _, step in steps[:-1]]  # A fixed seed lets fits share cached steps.
    fitted: list = []
    version = b""  # The keys of the steps so far.
    if unfitted and isinstance(unfitted[0], TablePreparation):
        version = compute_step_key(unfitted[0])
        fitted.append(_fit_preparation(unfitted[0], context, task.excluded_indices))
    features = context.get_input(rows).apply_transformers(fitted, task.excluded_indices)
    is_cached = context.table.frame.size <= _MAX_CACHED_CELL_COUNT
    for step in unfitted[len(fitted) :]:
        version += compute_step_key(step)
        fit_step = partial(_fit_transform, step, features, task.targets[rows])
        # Each depth caches its latest fit, so that an untuned step is fitted once per fold.
        key = task.name, split.name, len(fitted)
        fitted_step, features = context.cache.get(key, fit_step, version) if is_cached else fit_step()
        fitted.append(fitted_step)
    return fitted, TrainingData.from_rows(features, task, context.table, rows)


def _fit_preparation(
    step: TablePreparation, context: TrainingContext, excluded_indices: list[int] | None
) -> TablePreparation:
    def fit_step() -> TablePreparation:
        features = drop_columns(context.select_features(context.table.frame), excluded_indices)
        corpora = list(context.columns.corpora.values())
        context.prepared[id(step)] = step, step.fit_transform(features, None, context.table.people, corpora)
        return step

    return context.cache.get(("preparation", compute_step_key(step), tuple(excluded_indices or ())), fit_step)


def _fit_transform(step: Any, features: Any, targets: np.ndarray) -> tuple[Any, Any]:
    if is_lale(step) or not hasattr(step, "fit_transform"):
        step = step.fit(features, targets)
        return step, step.transform(features)
    return step, step.fit_transform(features, targets)


def fit_last_step(
    learner: Any, data: TrainingData, task: LearningTask, seed: int, validation: TrainingData | None = None
) -> tuple[Any, np.ndarray]:
    """Return the fitted learner and the target of each of its classes. `data` may lack some targets."""
    class_targets = np.flatnonzero(np.bincount(data.targets))
    classes_by_target = np.full(task.targets.max() + 1, -1)
    classes_by_target[class_targets] = np.arange(len(class_targets))
    if isinstance(by_label := getattr(learner, "class_weight", None), dict):
        weights = [
            1 if task.labels is None else by_label.get(task.labels[target], 1) for target in class_targets
        ]
        learner.class_weight = dict(enumerate(weights))

    parameters = _build_fit_parameters(learner, data)
    if validation is not None and can_stop_early(learner):
        classes = classes_by_target[validation.targets]
        rows = np.flatnonzero(classes >= 0)
        validation_weights = None if validation.weights is None else validation.weights[rows]
        parameters["validation"] = validation.features[rows], classes[rows], validation_weights
    try:
        with config_context(enable_metadata_routing=False):  # Pass weights without a metadata request.
            fitted = seed_step(learner, seed).fit(
                data.features, classes_by_target[data.targets], **parameters
            )
    except ValueError as error:
        columns = data.features.items() if isinstance(data.features, pd.DataFrame) else ()
        raw_columns = [name for name, column in columns if column.dtype.kind not in "iufb" or column.hasnans]
        if not raw_columns or not re.search("convert|NaN|dtype", str(error)):
            raise
        raise ValueError(
            f"{type(learner).__name__} failed. Column {format_values(raw_columns, 3)} has text, dates or "
            "missing values; put Prepare or learners.TablePreparation before the learner."
        ) from None  # The learner's own message may quote a cell.
    return fitted, class_targets


def _build_fit_parameters(learner: Any, data: TrainingData) -> dict[str, Any]:
    parameters = {}
    if data.weights is not None:
        if not has_capability(learner, "sample_weight"):
            raise ValueError(
                f"{type(learner).__name__} takes no sample_weight. Omit it and use method='smote' or "
                "'crossover', or use a learner that takes weights."
            )
        parameters["sample_weight"] = data.weights
    has_person_ids = isinstance(data.features, CodedTable)
    if data.people is not None and not has_person_ids and has_fit_parameter(learner, "people"):
        parameters["people"] = data.people
    if data.target_probabilities is not None:
        parameters["target_probabilities"] = data.target_probabilities
    return parameters


def can_stop_early(learner: Any) -> bool:
    return has_fit_parameter(learner, "validation")

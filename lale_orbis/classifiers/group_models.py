"""Fit the models that estimate each row's group and costs, for parity rules and for relabeling."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from ..decisions.scores import MIN_CLASS_ROW_COUNT, GroupClasses, Scores
from ..learners import TablePreparation, make_learner
from .context import RowSplit, TrainingContext
from .fitting import LearningTask, assemble_fitted, fit_last_step, fit_transformers
from .score_models import (
    JointModel,
    ModelInput,
    OutcomeAndGroupModel,
    ScoreModel,
    compute_joint,
    get_steps,
    predict_probabilities,
)
from .steps import Steps, adapt_to_redaction, copy_steps, has_capability

_MAX_COST_QUANTILE = 0.995


@dataclass(frozen=True)
class GroupFit:
    """A fitted learner of the group."""

    steps: list
    excluded_indices: list[int]  # The input columns that it does not read.
    class_indices: np.ndarray  # Of its classes in `GroupClasses.names`, some of which it may lack.
    class_count: int

    def predict_membership(self, rows: ModelInput) -> np.ndarray:
        """Return P(group class | x), of shape (n_rows, class_count)."""
        probabilities = predict_probabilities(self.steps, rows, self.excluded_indices)
        membership = np.zeros((len(probabilities), self.class_count), dtype=np.float32)
        membership[:, self.class_indices] = probabilities
        return membership


@dataclass(frozen=True)
class GroupModelFitter:
    """Add a model of the group to a model of the outcome, which gives the scores that a parity rule needs.

    The attributes are the arguments of `fit_group_model`. In both methods, `platt` is the slope and
    intercept that convert the outcome model's scores to calibrated log-odds.
    """

    estimator: Any
    context: TrainingContext
    classes: GroupClasses
    seed: int
    monotone: list

    def fit_score_model(self, outcome: ScoreModel, platt: list[float] | None = None) -> OutcomeAndGroupModel:
        """Fit the group model on all rows, and combine it with the fitted `outcome` model."""
        fit = self._fit_split(self.context.full_split)
        # The context caches fitted transformers, so both models may start with the same object.
        shares_first_step = len(fit.steps) > 1 and fit.steps[0] is get_steps(outcome.estimator)[0]
        steps = fit.steps[1:] if shares_first_step else fit.steps
        return OutcomeAndGroupModel(outcome, steps, shares_first_step, fit.excluded_indices, platt)

    def cross_validate(
        self, log_odds: np.ndarray, splits: list[RowSplit], platt: list[float] | None = None
    ) -> Scores:
        """Combine the outcome's out-of-fold `log_odds` with out-of-fold estimates of the group."""
        membership = self.context.predict_out_of_fold(
            lambda split, rows: self._fit_split(split).predict_membership(rows), splits
        )
        return Scores(log_odds, compute_joint(log_odds, membership, platt), self.classes)

    def _fit_split(self, split: RowSplit) -> GroupFit:
        return fit_group_model(self.estimator, self.context, split, self.classes, self.seed, self.monotone)


def list_monotone_columns(estimator: Any, context: TrainingContext) -> list:
    """Return the columns in the `monotonic_cst` of the classifier, or of the learner's preparation."""
    first_step = None if estimator is None else get_steps(estimator)[0]
    constraints = dict(first_step.monotonic_cst or {}) if isinstance(first_step, TablePreparation) else {}
    return [*context.columns.monotone, *(name for name, sign in constraints.items() if sign)]


def fit_group_model(
    estimator: Any,
    context: TrainingContext,
    split: RowSplit,
    classes: GroupClasses,
    seed: int,
    monotone: list,
) -> GroupFit:
    """Fit a learner of the group, by default logistic regression.

    It does not get the `monotone` columns, because it could make the score non-monotone in them.
    """
    estimator = _create_linear_pipeline() if estimator is None else estimator
    read_columns = [name for name in context.columns.names if name not in monotone]
    steps = _copy_probabilistic_steps(estimator, read_columns, context)
    if isinstance(steps[0][1], TablePreparation):
        steps[0][1].monotonic_cst = None
    if not read_columns:
        raise ValueError(
            "Every column is in monotonic_cst, so none is left from which to estimate the group."
        )
    if len(classes.names) < 2:
        raise ValueError(
            f"A model of the group needs two groups of at least {MIN_CLASS_ROW_COUNT} rows. Pass more rows."
        )
    excluded_indices = [index for index, name in enumerate(context.columns.names) if name in monotone]
    task = LearningTask("group", classes.class_indices[context.table.groups.codes], None, excluded_indices)
    transformers, data = fit_transformers(steps, context, task, split)
    learner, class_indices = fit_last_step(steps[-1][1], data, task, seed)
    return GroupFit([*transformers, learner], excluded_indices, class_indices, len(classes.names))


def estimate_row_costs(context: TrainingContext) -> np.ndarray | None:
    """Regress the row costs on the model's columns, since a learner can use only what those predict.

    Logistic regression on a cost scaled below 0.5 approximates a log-linear model of its mean.
    """

    def regress_cost(costs: np.ndarray) -> np.ndarray:
        max_cost = np.quantile(costs[costs > 0], _MAX_COST_QUANTILE)
        task = LearningTask("costs", np.arange(len(costs)) % 2)  # the soft targets replace these
        steps = _copy_probabilistic_steps(_create_linear_pipeline(), context.columns.names, context)
        _, data = fit_transformers(steps, context, task, context.full_split)
        data = replace(data, target_probabilities=costs.clip(max=max_cost) / (2 * max_cost))
        estimates = fit_last_step(steps[-1][1], data, task, 0)[0].predict_proba(data.features)[:, 1]
        return estimates * costs.mean() / estimates.mean()

    if (row_costs := context.costs) is None:
        return None
    return context.cache.get("costs", lambda: np.column_stack(list(map(regress_cost, row_costs.T))))


def _create_linear_pipeline() -> Pipeline:
    return Pipeline(
        [("prepare", make_learner("prepare", form="linear")), ("groups", make_learner("logistic"))]
    )


def fit_joint_model(
    estimator: Any, context: TrainingContext, split: RowSplit, classes: GroupClasses, seed: int
) -> JointModel:
    """Fit one learner whose classes are the intersections of group class and label."""
    table, labels = context.table, context.labels
    rows = split.train[table.has_outcome[split.train]]
    groups, targets = classes.class_indices[table.groups.codes[rows]], labels.targets[rows]
    intersections = groups * len(labels.classes) + targets
    is_rare = np.bincount(intersections)[intersections] < MIN_CLASS_ROW_COUNT
    # Rare intersections share one class per label. Negative codes cannot collide with the others.
    intersections[is_rare] = -1 - targets[is_rare]
    joint_classes = np.unique(intersections, return_inverse=True)[1]
    # These map the learner's probabilities to the columns of `Scores.joint`, and to the labels.
    cell_shares = _compute_shares(joint_classes, 2 * groups + table.favorable[rows], 2 * len(classes.names))
    target_shares = _compute_shares(joint_classes, targets, len(labels.classes))

    joint_targets = np.full(len(table), -1)
    joint_targets[rows] = joint_classes
    task = LearningTask(
        "joint", joint_targets, [labels.by_target[target] for target in target_shares.argmax(axis=1)]
    )
    steps = _copy_probabilistic_steps(estimator, context.columns.names, context)
    transformers, data = fit_transformers(steps, context, task, split)
    learner, _ = fit_last_step(steps[-1][1], data, task, seed)
    return JointModel(assemble_fitted(steps, [*transformers, learner]), cell_shares, target_shares)


def _copy_probabilistic_steps(estimator: Any, read_columns: list, context: TrainingContext) -> Steps:
    steps = copy_steps(estimator, {})
    if not has_capability(steps[-1][1], "predict_proba"):
        raise ValueError(
            f"A parity rule needs predict_proba, which {type(steps[-1][1]).__name__} lacks. "
            "Use another learner, or wrap it in CalibratedClassifierCV."
        )
    return adapt_to_redaction(steps, read_columns, context)


def _compute_shares(classes: np.ndarray, codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return the distribution of `codes` within each class, of shape (n_classes, code_count)."""
    counts = np.zeros((classes.max() + 1, code_count))
    np.add.at(counts, (classes, codes), 1)
    return counts / counts.sum(axis=1, keepdims=True)

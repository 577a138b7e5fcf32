"""Fit a learner, the student, on rows that a teacher (models of the outcome and the group) has relabeled."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.utils.validation import has_fit_parameter

from ..decisions.calibration import fit_platt_scaling
from ..decisions.evaluator import CandidateEvaluator
from ..decisions.scores import ROW_COSTS, GroupClasses, Scores, combine_scores
from ..fairness.goal import Goal
from ..repair.methods import RepairedRows, describe_relabeling
from ..repair.plan import RelabelSettings, select_groups_to_repair
from ..repair.relabel import (
    LevelSolver,
    RelabelingRound,
    compose_benefits,
    compute_target_probabilities,
    refine_benefits,
)
from ..utils.errors import Parameter, ParameterError
from ..utils.reproducibility import create_generator
from ..utils.validation import format_values
from .context import RowSplit, TrainingContext
from .fitting import (
    LearningTask,
    TrainingData,
    assemble_fitted,
    copy_outcome_steps,
    fit_last_step,
    fit_outcome_model,
    fit_transformers,
)
from .group_models import estimate_row_costs, fit_group_model
from .score_models import ModelInput, OutcomeModel
from .steps import has_capability, list_members

_FOLD_COUNT = 3


@dataclass(frozen=True)
class RelabeledFit:
    """A fitted student. Solved benefits come with an out-of-fold threshold and Platt calibration."""

    model: OutcomeModel
    repaired: RepairedRows
    threshold: float
    calibration: list[float] | None


def fit_relabeled(settings: RelabelSettings, context: TrainingContext, seed: int) -> RelabeledFit:
    """Fit `settings.estimator` on all rows, relabeled by `group_benefits` or else by solved benefits."""
    groups = select_groups_to_repair(context.table.groups, settings.combine)
    if groups is not context.table.groups:
        context = context.derive_context(table=replace(context.table, groups=groups))
    outcome_estimator = (
        settings.estimator if settings.outcome_estimator is None else settings.outcome_estimator
    )
    threshold, calibration = 0.0, None
    if settings.group_benefits is None:
        classes = GroupClasses.from_population(context.population)
        result = _solve_levels(settings, outcome_estimator, context, classes, seed)
        benefits, threshold = result.benefits, result.threshold
        calibration = fit_platt_scaling(result.student_scores, context.population)
    else:
        by_name = dict(settings.group_benefits)
        classes = GroupClasses.from_names(list(by_name), groups.names)
        names = classes.names if context.costs is None else [*classes.names, ROW_COSTS]
        if missing := [name for name in names if name not in by_name]:
            raise ParameterError(
                Parameter("group_benefits"),
                f" lacks {format_values(missing)}; the groups are {format_values(groups.names)}. "
                "Pass None to solve the benefits for this table.",
            )
        if ROW_COSTS in by_name.keys() - set(names):
            raise ParameterError(
                Parameter("group_benefits"),
                " were solved for ",
                Parameter("sample_costs"),
                ". Pass those to fit.",
            )
        levels = settings.imbalance_repair_level, settings.bias_repair_level
        benefits = compose_benefits(context.population, *levels, np.array([by_name[name] for name in names]))

    teacher = score_with_teacher(outcome_estimator, context, context.full_split, classes, seed)
    targets = compute_target_probabilities(teacher, benefits)
    model = fit_student(settings.estimator, context, context.full_split, seed, targets)
    return RelabeledFit(model, describe_relabeling(context.table, targets > 0.5), threshold, calibration)


def score_with_teacher(
    outcome_estimator: Any, context: TrainingContext, split: RowSplit, classes: GroupClasses, seed: int
) -> Scores:
    """Fit models of the outcome and the group on the split's training rows, and score all rows with them."""
    rows = context.get_input(context.full_split.test)
    outcome_model = fit_outcome_model(outcome_estimator, context, split, seed).model
    log_odds = outcome_model.predict_output(rows).scores.log_odds
    membership = fit_group_model(None, context, split, classes, seed, []).predict_membership(rows)
    return combine_scores(log_odds, membership, classes).add_costs(estimate_row_costs(context))


def fit_student(
    estimator: Any, context: TrainingContext, split: RowSplit, seed: int, target_probabilities: np.ndarray
) -> OutcomeModel:
    """Fit a learner on a relabeled target for each training row, also for those without an outcome."""
    labels, task = context.labels, LearningTask.from_outcomes(context)
    steps = copy_outcome_steps(estimator, context)
    transformers, data = fit_transformers(steps, context, task, split)
    if len(data.targets) < len(split.train):
        features = context.get_input(split.train).apply_transformers(transformers)
        data = TrainingData.from_rows(features, task, context.table, split.train)

    learner = steps[-1][1]
    targets = relabel_targets(data.targets, labels.favorable_targets, target_probabilities)
    data = replace(data, targets=targets)
    if (costs := estimate_row_costs(context)) is not None:
        data = data.scale_weights(costs[split.train].sum(axis=1) + costs.mean())
    takes_soft_targets = all(
        has_fit_parameter(member, "target_probabilities") for member in list_members(learner)
    )
    if len(labels.classes) == 2 and takes_soft_targets:
        data = replace(data, target_probabilities=target_probabilities)
    else:
        data = _weight_by_certainty(data, target_probabilities, learner, seed)
    learner, class_targets = fit_last_step(learner, data, task, seed)
    return OutcomeModel(
        assemble_fitted(steps, [*transformers, learner]), labels.favorable_targets[class_targets]
    )


def relabel_targets(
    targets: np.ndarray, is_favorable_target: np.ndarray, target_probabilities: np.ndarray
) -> np.ndarray:
    """Give each row whose target is missing (-1) or flipped the most frequent target of its new outcome.

    Each target keeps at least one row, so that the learner has every class.
    """
    is_known = targets >= 0
    counts = np.bincount(targets[is_known], minlength=len(is_favorable_target))
    modes = np.array([(counts * (is_favorable_target == side)).argmax() for side in (False, True)])
    is_favorable = target_probabilities > 0.5
    is_unchanged = is_known & (is_favorable_target[targets] == is_favorable)
    relabeled = np.where(is_unchanged, targets, modes[is_favorable.astype(np.intp)])
    for target in np.setdiff1d(targets[is_known], relabeled):
        rows = np.flatnonzero(targets == target)
        relabeled[rows[np.abs(target_probabilities[rows] - 0.5).argmin()]] = target
    return relabeled


def _weight_by_certainty(
    data: TrainingData, target_probabilities: np.ndarray, learner: Any, seed: int
) -> TrainingData:
    """Weight hard labels by their distance from a tie, or resample them if the learner takes no weights."""
    weights = np.abs(2 * target_probabilities - 1) + 1e-6
    if data.weights is not None:
        weights *= data.weights
    if has_capability(learner, "sample_weight"):
        return replace(data, weights=weights)
    # Systematic sampling keeps each row's count within 1 of its expectation.
    positions = (np.arange(len(weights)) + create_generator(seed).random()) * weights.mean()
    rows = np.searchsorted(weights.cumsum(), positions).clip(max=len(weights) - 1)
    first_of_each_target = np.unique(data.targets, return_index=True)[1]
    rows = np.append(rows, np.setdiff1d(first_of_each_target, rows))
    features = data.features
    features = features.iloc[rows] if hasattr(features, "iloc") else features[rows]
    return TrainingData(
        features, data.targets[rows], None, None if data.people is None else data.people[rows]
    )


def _solve_levels(
    settings: RelabelSettings,
    outcome_estimator: Any,
    context: TrainingContext,
    classes: GroupClasses,
    seed: int,
) -> RelabelingRound:
    """Solve the benefits on the student's out-of-fold decisions. Each fold has a teacher of its own."""
    goal = Goal.from_parameters(
        {"constraint": settings.constraint, "selection_rate": settings.selection_rate}
    )
    evaluator = CandidateEvaluator(goal, context.population)
    evaluator.check_comparable()
    splits = context.make_folds(_FOLD_COUNT, create_generator(seed))
    teachers = {
        split.name: score_with_teacher(outcome_estimator, context, split, classes, seed) for split in splits
    }
    log_odds = context.predict_out_of_fold(lambda split, _: teachers[split.name].log_odds[split.test], splits)
    joint = context.predict_out_of_fold(lambda split, _: teachers[split.name].get_joint()[split.test], splits)
    teacher = Scores(log_odds, joint, classes)

    def cross_validate(benefits: np.ndarray) -> np.ndarray:
        def score_fold(split: RowSplit, test_rows: ModelInput) -> np.ndarray:
            targets = compute_target_probabilities(teachers[split.name].take(split.train), benefits)
            student = fit_student(settings.estimator, context, split, seed, targets)
            return student.predict_output(test_rows).scores.log_odds

        return context.predict_out_of_fold(score_fold, splits)

    solver = LevelSolver(evaluator, teacher, settings.imbalance_repair_level, settings.bias_repair_level)
    return min(
        refine_benefits(evaluator, teacher, solver.propose_benefits, cross_validate),
        key=solver.compute_error,
    )

"""Builds what a trial describes: jobs for the workers, a scikit-learn classifier or a Lale operator."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from inspect import signature
from typing import Any, Self

import numpy as np
from lale.operators import BasePipeline, Operator

from ..classifiers import OrbisClassifier, ParityClassifier
from ..classifiers.base import FairClassifier
from ..classifiers.context import TrainingContext
from ..classifiers.fitting import can_stop_early
from ..classifiers.group_models import list_monotone_columns
from ..classifiers.steps import has_own_monotone_constraints
from ..decisions.config import CONFIG
from ..decisions.scores import GroupClasses
from ..learners.averages import AverageClassifier
from ..learners.steps import clone_estimator
from ..operators import Average, Orbis, Parity, create_trained_operator
from ..utils.reproducibility import draw_integer_seed
from ..utils.schemas import convert_to_json, get_parameter_defaults, get_parameter_schemas
from .folds import GroupJob, OutcomeJob, StudentJob, override_parameters
from .space import SearchSpace
from .trials import DROP, LEVEL_NAMES, LearnerAverage, Point, Trial, is_resampling

# Parameters that have the same name but another meaning in the search and in a classifier.
_UNSHARED_PARAMETERS = ("estimator", "cv", "n_jobs", "random_state")


@dataclass(frozen=True)
class TrialFactory:
    """Builds jobs, classifiers and operators for the trials of one search.

    Attributes
    ----------
    orbis_parameters, parity_parameters : dict
        The search's non-default parameters that the schema of each classifier also has.
    """

    space: SearchSpace
    orbis_parameters: dict[str, Any]
    parity_parameters: dict[str, Any]
    seed: int = 0

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, Any], time_feature: Hashable | None) -> Self:
        defaults = get_parameter_defaults("search")

        def select_shared(schema_name: str, excluded_names: Any = ()) -> dict[str, Any]:
            values = {
                name: convert_to_json(parameters[name])
                for name in get_parameter_schemas(schema_name)
                if name in parameters and name not in (*_UNSHARED_PARAMETERS, *excluded_names)
            }
            shared = {name: value for name, value in values.items() if value != defaults.get(name, ...)}
            return shared if time_feature is None else shared | {"time_feature": time_feature}

        # The search solves for its goal itself, so that OrbisClassifier gets the solution instead.
        orbis_parameters = select_shared("orbis", excluded_names=get_parameter_schemas("goal"))
        json.dumps(orbis_parameters, default=_reject_non_json)
        space = SearchSpace(parameters["estimator"], parameters["repairs"])
        return cls(space, orbis_parameters, select_shared("parity"))

    @cached_property
    def _fit_seed(self) -> int:
        """The seed that a classifier derives from `random_state=seed`, so that a job equals its fit."""
        return draw_integer_seed(self.seed)

    def create_outcome_job(self, trial: Trial, member: Point) -> OutcomeJob:
        """For a relabeling trial, `member` belongs to its teacher."""
        repair = OrbisClassifier(**self._get_parameters(trial)) if is_resampling(trial.repair) else None
        stops_early = bool(self._filter_tunable_parameters(member, {"n_estimators": None}))
        may_teach = repair is None and not trial.drop_features and "relabel" in self.space.repairs
        return OutcomeJob(
            self.space.decode_learner(member).estimator,
            self._fit_seed,
            repair,
            stops_early,
            may_teach,
            trial.drop_features,
        )

    def create_group_job(self, trial: Trial, context: TrainingContext, classes: GroupClasses) -> GroupJob:
        if trial.group_learner is None:  # a teacher uses the default model of the group
            return GroupJob(None, self._fit_seed, classes, [], scores_training_rows=True)
        monotone_columns = list_monotone_columns(self._create_estimator(trial.members[0], {}), context)
        estimator = self._create_estimator(trial.group_learner, {})
        return GroupJob(estimator, self._fit_seed, classes, monotone_columns, scores_training_rows=False)

    def create_student_job(self, trial: Trial, target_probabilities: np.ndarray) -> StudentJob:
        estimator = _build_average(_get_average(trial), self._create_estimator, AverageClassifier)
        return StudentJob(estimator, self._fit_seed, target_probabilities)

    def get_student_overrides(self, member: Point) -> dict[str, Any]:
        return self._filter_tunable_parameters(member, dict(CONFIG.student_boosting))

    def is_monotone(self, trial: Trial, context: TrainingContext) -> bool:
        """Whether the trial's rules must preserve the order of the learner's scores."""
        estimator = self.space.decode_learner(trial.members[0]).estimator
        return bool(list_monotone_columns(estimator, context)) or has_own_monotone_constraints(estimator)

    def create_classifier(self, trial: Trial, rule_parameters: dict[str, Any]) -> FairClassifier:
        """Create the trial's unfitted classifier. None of the `rule_parameters` affects its fit."""
        learners = _build_learners(trial, self._create_estimator, AverageClassifier)
        classifier_type = OrbisClassifier if trial.group_learner is None else ParityClassifier
        return classifier_type(**self._get_parameters(trial) | learners | rule_parameters)

    def create_operator(
        self, trial: Trial, rule_parameters: dict[str, Any], fitted: FairClassifier | None = None
    ) -> Any:
        """Create the trial's Lale operator: trained if `fitted` is given, else trainable."""
        learners = _build_learners(trial, self._create_learner_operator, Average)
        planned = Orbis if trial.group_learner is None else Parity
        operator = planned(**learners | self._get_parameters(trial) | rule_parameters)
        return operator if fitted is None else create_trained_operator(operator, fitted)

    def describe_parameters(self, trial: Trial, rule_parameters: dict[str, Any]) -> dict[str, Any]:
        """Return the trial's entry of `cv_results_["params"]`. It omits `fairness_info` and most defaults."""
        if not trial.members:
            return dict(trial.levels)
        if not trial.is_eligible:  # nothing was solved, so its proposed values are listed
            count = len(trial.members)
            weights = trial.fixed_weights or [1 / count] * count
            trial = replace(
                trial,
                weights=weights,
                parameter_overrides=[{}] * count,
                solved_levels=trial.levels,
                teacher=None,
            )
        classifier = self.create_classifier(trial, rule_parameters)
        declared = signature(type(classifier)).parameters
        return {
            name: value
            for name, value in classifier.get_params(deep=False).items()
            if name not in get_parameter_schemas("fairness_info")
            and (name in ("estimator", "method", *LEVEL_NAMES) or value != declared[name].default)
        }

    def _get_parameters(self, trial: Trial) -> dict[str, Any]:
        """Return the classifier's parameters, except its learners and its rule."""
        if trial.group_learner is not None:
            return self.parity_parameters | {"random_state": self.seed}
        if trial.repair == "none":
            repair: dict[str, Any] = dict.fromkeys(LEVEL_NAMES, 0.0)
        elif trial.repair == DROP:
            repair = dict.fromkeys(LEVEL_NAMES, 0.0) | {"drop_features": trial.drop_features}
        elif trial.repair == "relabel":
            repair = {**trial.solved_levels, "method": "relabel", "group_benefits": trial.group_benefits}
        elif trial.repair == "undersample":
            repair = {**trial.levels, "sampling_strategy": "under", "group_shift": trial.group_shift}
        else:
            repair = {**trial.levels, "method": trial.repair, "group_shift": trial.group_shift}
        return self.orbis_parameters | repair | {"pool_others": False, "random_state": self.seed}

    def _filter_tunable_parameters(
        self, member: Point, boosting_parameters: dict[str, Any]
    ) -> dict[str, Any]:
        """The search sets parameters only on a boosting operator, and never one that has a value."""
        learner = self.space.decode_learner(member)
        if not (isinstance(learner.operator, Operator) and can_stop_early(learner.steps[-1][1])):
            return {}
        fixed_names = {name.rpartition(".")[2] for name in learner.hyperparameters}
        return {name: value for name, value in boosting_parameters.items() if name not in fixed_names}

    def _create_estimator(self, member: Point, overrides: dict[str, Any]) -> Any:
        estimator = self.space.decode_learner(member).estimator
        return override_parameters(estimator, overrides) if overrides else clone_estimator(estimator)

    def _create_learner_operator(self, member: Point, overrides: dict[str, Any]) -> Any:
        operator = clone_estimator(self.space.decode_learner(member).operator)
        if not overrides:
            return operator
        if isinstance(operator, BasePipeline):
            return operator.remove_last() >> operator.get_last().with_params(**overrides)
        return operator.with_params(**overrides)


def _get_average(trial: Trial) -> LearnerAverage:
    return {
        "members": trial.members,
        "weights": trial.weights,
        "parameter_overrides": trial.parameter_overrides,
    }


def _build_average(average: LearnerAverage, create_learner: Callable, average_type: Callable) -> Any:
    """Build the members that have a weight. A single one is returned as it is."""
    entries = zip(average["members"], average["parameter_overrides"], average["weights"], strict=True)
    learners = [create_learner(member, overrides) for member, overrides, weight in entries if weight]
    if len(learners) == 1:
        return learners[0]
    return average_type(estimators=learners, weights=list(filter(None, average["weights"])))


def _build_learners(trial: Trial, create_learner: Callable, average_type: Callable) -> dict[str, Any]:
    """Build the classifier's parameters that are learners."""
    learners = {"estimator": _build_average(_get_average(trial), create_learner, average_type)}
    if trial.teacher is not None:
        learners["outcome_estimator"] = _build_average(trial.teacher, create_learner, average_type)
    if trial.group_learner is not None:
        learners["group_estimator"] = create_learner(trial.group_learner, {})
    return learners


def _reject_non_json(value: Any) -> None:
    raise ValueError(
        f"Lale names labels and groups by text, numbers and [low, high] ranges, not by {value!r}. "
        "Convert its column with astype(str), or pass a range of the underlying numbers."
    )

"""Fitted models that score rows. A decision rule turns their scores into decisions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.special import expit, softmax
from sklearn.pipeline import Pipeline

from ..decisions.calibration import compute_log_odds
from ..decisions.scores import Scores, compute_joint_probabilities
from ..learners.averages import has_log_odds_output


def convert_features(frame: pd.DataFrame, categorical_columns: list, has_column_names: bool) -> Any:
    """Convert the model's columns to the container and dtypes that its first step was fitted on."""
    if categorical_columns:
        return frame.astype(dict.fromkeys(categorical_columns, "category"))
    return frame if has_column_names else frame.to_numpy()


def drop_columns(features: Any, indices: list[int] | None) -> Any:
    if not indices:
        return features
    if isinstance(features, pd.DataFrame):
        return features.drop(columns=features.columns[indices])
    return np.delete(features, indices, axis=1)


def get_steps(estimator: Any) -> list:
    """Return the transformers, followed by the learner."""
    return [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]


def rank_classes(is_favorable: np.ndarray) -> np.ndarray:
    """Return each class's target: its rank when the unfavorable classes come first."""
    return np.argsort(np.argsort(is_favorable, kind="stable"))


class ModelInput:
    """Lazily loaded rows. A first step that several learners share is applied to them once.

    `get_cached_output` returns a first step's output for these rows if it has it, and otherwise None.
    """

    def __init__(
        self, load_features: Callable[[], Any], get_cached_output: Callable[[Any], Any] = lambda step: None
    ) -> None:
        self._load_features, self._get_cached_output = load_features, get_cached_output
        self._first_outputs: dict[int, Any] = {}

    @cached_property
    def features(self) -> Any:
        return self._load_features()

    def apply_transformers(self, transformers: list, excluded_indices: list[int] | None = None) -> Any:
        """Transform the rows, without the columns at `excluded_indices`."""
        if not transformers:
            return drop_columns(self.features, excluded_indices)
        first_step, *later_steps = transformers
        if id(first_step) not in self._first_outputs:
            output = self._get_cached_output(first_step)
            if output is None:
                output = first_step.transform(drop_columns(self.features, excluded_indices))
            self._first_outputs[id(first_step)] = output
        output = self._first_outputs[id(first_step)]
        for step in later_steps:
            output = step.transform(output)
        return output


def predict_probabilities(
    steps: list, rows: ModelInput, excluded_indices: list[int] | None = None
) -> np.ndarray:
    *transformers, learner = steps
    return np.asarray(learner.predict_proba(rows.apply_transformers(transformers, excluded_indices)))


def compute_joint(log_odds: np.ndarray, membership: np.ndarray, platt: list[float] | None) -> np.ndarray:
    """Return P(group, outcome | x) from separate models. `platt` calibrates the outcome's `log_odds`."""
    slope, intercept = platt or (1, 0)
    return compute_joint_probabilities(expit(slope * log_odds + intercept), membership)


@dataclass(frozen=True)
class ModelOutput:
    """A model's scores of some rows and, with more than two labels, the probability of each target."""

    scores: Scores
    by_target: np.ndarray | None = None


class ScoreModel(Protocol):
    @property
    def estimator(self) -> Any:
        """The fitted learner of the outcome."""

    def predict_output(self, rows: ModelInput) -> ModelOutput: ...


def compute_learner_output(learner: Any, features: Any, is_favorable: np.ndarray) -> ModelOutput:
    """Score by the first available of native log-odds, `predict_proba`, `decision_function` and `predict`."""
    is_binary = len(is_favorable) == 2
    if hasattr(learner, "predict_proba") and not (is_binary and has_log_odds_output(learner)):
        by_class = np.asarray(learner.predict_proba(features))
        if by_class.size == len(by_class):  # Some networks return only the second class's probability.
            by_class = np.column_stack([1 - by_class, by_class])
        score = compute_log_odds(by_class[:, is_favorable].sum(axis=1))
    elif hasattr(learner, "decision_function"):
        by_class = np.asarray(learner.decision_function(features), dtype=float)
        if by_class.ndim == 1:
            return ModelOutput(Scores(by_class if is_favorable[1] else -by_class))
        score = by_class[:, is_favorable].max(axis=1) - by_class[:, ~is_favorable].max(axis=1)
        by_class = softmax(by_class, axis=1)
    else:
        by_class = np.eye(len(is_favorable))[np.asarray(learner.predict(features), dtype=np.intp).ravel()]
        score = 2 * by_class[:, is_favorable].sum(axis=1) - 1
    return ModelOutput(Scores(score), None if is_binary else by_class)


@dataclass
class OutcomeModel:
    """A learner of the outcome. `favorable` is a mask of its classes."""

    estimator: Any
    favorable: np.ndarray

    def predict_output(self, rows: ModelInput) -> ModelOutput:
        *transformers, learner = get_steps(self.estimator)
        return compute_learner_output(learner, rows.apply_transformers(transformers), self.favorable)


@dataclass
class PrefitModel:
    """A classifier of the outcome that the user fitted."""

    estimator: Any
    input_columns: list  # Those that the classifier takes.
    read_columns: list  # Those that predictions provide.
    constants: dict  # The value that all rows get in each redacted input column.
    dtypes: dict  # The names of the dtypes that the classifier expects, where the model's may differ.
    takes_frame: bool
    favorable: np.ndarray  # A mask of the classifier's classes.
    class_targets: np.ndarray

    def build_input(self, rows: ModelInput) -> pd.DataFrame | np.ndarray:
        """Convert rows to the classifier's input."""
        frame = pd.DataFrame(rows.features).set_axis(self.read_columns, axis=1)
        for name, value in self.constants.items():
            frame[name] = value
        dtypes = {
            # NumPy's integer and boolean dtypes cannot represent NaN.
            name: "float64" if dtype.startswith(("int", "uint", "bool")) and frame[name].hasnans else dtype
            for name, dtype in self.dtypes.items()
        }
        frame = frame[self.input_columns].astype(dtypes)
        return frame if self.takes_frame else frame.to_numpy()

    def predict_output(self, rows: ModelInput) -> ModelOutput:
        output = compute_learner_output(self.estimator, self.build_input(rows), self.favorable)
        if output.by_target is None:
            return output
        return ModelOutput(output.scores, output.by_target[:, np.argsort(self.class_targets)])


@dataclass
class OutcomeAndGroupModel:
    """A model of the outcome and a separate learner of the group."""

    outcome: ScoreModel
    group_steps: list  # Without the first one if it `shares_first_step` with the outcome model.
    shares_first_step: bool = False
    excluded_column_indices: list[int] | None = (
        None  # Monotone columns, which the group learner does not get.
    )
    platt: list[float] | None = None  # The slope and intercept that turn the outcome's scores into log-odds.

    @property
    def estimator(self) -> Any:
        return self.outcome.estimator

    @property
    def all_group_steps(self) -> list:
        shared_steps = get_steps(self.estimator)[:1] if self.shares_first_step else []
        return [*shared_steps, *self.group_steps]

    def select_group_columns(self, names: list) -> list:
        """Return those of the model's columns that the group learner gets."""
        return [name for index, name in enumerate(names) if index not in (self.excluded_column_indices or ())]

    def predict_output(self, rows: ModelInput) -> ModelOutput:
        output = self.outcome.predict_output(rows)
        log_odds = output.scores.log_odds
        membership = predict_probabilities(self.all_group_steps, rows, self.excluded_column_indices)
        return ModelOutput(
            Scores(log_odds, compute_joint(log_odds, membership, self.platt)), output.by_target
        )


@dataclass
class JointModel:
    """One learner of group and label together, which the paper calls diaeresis labels.

    Each of its classes is divided among the columns of `Scores.joint` by `cell_shares`, and among the targets
    by `target_shares`.
    """

    estimator: Any
    cell_shares: np.ndarray
    target_shares: np.ndarray

    def predict_output(self, rows: ModelInput) -> ModelOutput:
        by_class = predict_probabilities(get_steps(self.estimator), rows)
        return ModelOutput(Scores.from_joint(by_class @ self.cell_shares), by_class @ self.target_shares)

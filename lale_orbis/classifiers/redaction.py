"""Adapt a learner that was written for all columns of X to the columns that remain after redaction.

A learner that selects columns gets the redacted ones back as constants, from `ColumnMasker`. For any other
learner, `remap_column_parameters` translates the column indices in its parameters.
"""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.pipeline import Pipeline

from ..groups import MIN_DISCLOSURE_COUNT
from ..learners import TablePreparation
from ..learners.steps import is_estimator, is_lale, iter_estimators

MONOTONE_PARAMETERS = ("monotonic_cst", "monotone_constraints", "monotone_constraint", "mc")
# These parameters have one value per column, as a sequence or as a mapping.
_VALUE_PARAMETERS = {
    *MONOTONE_PARAMETERS,
    *("feature_weights", "feature_types", "feature_contri", "max_bin_by_feature"),
    *("cegb_penalty_feature_lazy", "cegb_penalty_feature_coupled"),
    *("first_feature_use_penalties", "per_object_feature_penalties"),
}
# These list columns, or groups of columns.
_SELECTION_PARAMETERS = {
    *("categorical_features", "categorical_feature", "categorical_column", "cat_feature", "cat_column"),
    *("cat_features", "text_features", "embedding_features", "ignored_features"),
    *("interaction_cst", "interaction_constraints"),
}
_PADS_SHORT_SEQUENCES = ("xgboost", "catboost")
_POSTPROCESSORS = ("CalibratedEqOddsPostprocessing", "EqOddsPostprocessing", "RejectOptionClassification")
# The `predict_proba` of these Lale mitigators raises, or ignores the input.
_DECISION_ONLY_MITIGATORS = ("EqOddsPostprocessing", "RejectOptionClassification", "GerryFairClassifier")


class ColumnMasker(TransformerMixin, BaseEstimator):
    """Reinsert redacted columns as constants, so that later steps find each column at its original index.

    Parameters
    ----------
    columns : list
        All columns of the training table.
    constants : dict
        The value of each redacted column.
    dtypes : dict
        The dtype name of each redacted column.
    """

    def __init__(self, columns: list, constants: dict, dtypes: dict) -> None:
        self.columns = columns
        self.constants = constants
        self.dtypes = dtypes

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, read_columns: list) -> Self:
        constants = {name: choose_constant(frame[name]) for name in frame.columns if name not in read_columns}
        return cls(frame.columns.tolist(), constants, {name: str(frame[name].dtype) for name in constants})

    def fit(self, X: Any, y: Any = None) -> Self:
        return self

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def transform(self, X: Any) -> Any:
        frame = pd.DataFrame(X).set_axis(
            [name for name in self.columns if name not in self.constants], axis=1
        )
        for name, value in self.constants.items():
            frame[name] = pd.Series(value, index=frame.index).astype(self.dtypes[name])
        frame = frame[self.columns]
        return frame if isinstance(X, pd.DataFrame) else frame.to_numpy()


def choose_constant(column: pd.Series) -> Any:
    """Return the mode as a built-in value. A model file stores it, so a rare mode is replaced."""
    counts = column.value_counts()
    if counts.empty:
        return None
    if counts.iloc[0] >= MIN_DISCLOSURE_COUNT:
        value = counts.index[0]
    elif column.dtype.kind in "iu":
        value = round(column.mean())
    else:
        value = column.mean() if column.dtype.kind in "fM" else ""
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return value.item() if isinstance(value, np.generic) else value


def needs_all_columns(step: Any, redacted: set) -> bool:
    """Return whether some part of `step` selects columns by index, or names a `redacted` column."""
    return any(_is_affected_by_redaction(selection, redacted) for selection in _iterate_selections(step))


def _iterate_selections(value: Any) -> Iterator[Any]:
    """Yield the columns that each ColumnTransformer, Lale Project or Lale mitigator reads, at any depth."""
    for estimator in iter_estimators(value):
        if is_lale(estimator):
            parameters = _get_hyperparameters(estimator)
            yield from (parameters[name] for name in ("columns", "drop_columns") if name in parameters)
            yield [entry["feature"] for entry in parameters.get("protected_attributes", ())]
        else:
            yield from (columns for _, _, columns in estimator.get_params(deep=False).get("transformers", ()))


def _get_hyperparameters(operator: Any) -> dict:
    return (hasattr(type(operator), "hyperparams") and operator.hyperparams()) or {}


def configure_mitigators(steps: list, favorable_targets: np.ndarray, is_redacted: bool) -> list:
    """Return `steps` with the labels of Lale's mitigators replaced by the targets that they are fitted on."""

    def list_mitigators(value: Any) -> list:
        operators = filter(is_lale, iter_estimators(value))
        return [operator for operator in operators if "favorable_labels" in _get_hyperparameters(operator)]

    if not list_mitigators(steps):
        return steps
    steps = deepcopy(steps)  # They contain the user's own operators.
    for mitigator in list_mitigators(steps):
        mitigator.set_params(
            favorable_labels=np.flatnonzero(favorable_targets).tolist(), unfavorable_labels=None
        )
        if is_redacted and mitigator.name() in _POSTPROCESSORS:
            raise ValueError(
                f"Lale's {mitigator.name()} decides by the protected columns. Pass redact=False."
            )
        if is_redacted and mitigator.name() != "Redacting":
            warnings.warn(
                f"Lale's {mitigator.name()} gets constant protected columns, as in Lale's Orbis, so it sees "
                "one group. With redact=False it gets their values, and redacts them for its own learner.",
                stacklevel=2,
            )
    name, learner = steps[-1]
    if is_lale(learner) and learner.name() in _DECISION_ONLY_MITIGATORS:
        steps[-1] = name, _DecisionOnlyClassifier(learner)
    return steps


class _DecisionOnlyClassifier(BaseEstimator):
    def __init__(self, operator: Any) -> None:
        self.operator = operator

    def fit(self, X: Any, y: Any) -> Self:
        self.trained_ = self.operator.fit(X, y)
        return self

    def predict(self, X: Any) -> np.ndarray:
        return np.asarray(self.trained_.predict(X))


def _is_affected_by_redaction(selection: Any, redacted: set) -> bool:
    if selection is None or callable(selection) or isinstance(selection, dict):  # It selects by dtype.
        return False
    if isinstance(selection, slice):
        return True
    keys = [selection] if np.isscalar(selection) else list(selection)
    return any(isinstance(key, Integral | np.bool_) or key in redacted for key in keys)


def remap_column_parameters(steps: list, columns: list, read_columns: list) -> None:
    """Rewrite, in place, the parameters of unfitted `steps` that refer to columns by index.

    Indices refer to `columns`, those of the user's X, and the steps receive only `read_columns`. After a step
    that selects or mixes columns, indices refer to that step's output and are not changed.
    """
    _ColumnMap(columns, read_columns).remap_steps(steps)


@dataclass(frozen=True)
class _ColumnMap:
    """`expanding_form` is set after a preparation that expands one column into several features."""

    columns: list
    read_columns: list
    expanding_form: str | None = None

    def remap_steps(self, steps: list) -> None:
        step, *later_steps = steps
        if is_lale(step) or type(step).__name__ == "FrozenEstimator":
            return
        column_map = self
        if isinstance(step, TablePreparation):
            self._remap_preparation(step)
            if step.form != "trees":
                column_map = _ColumnMap(self.columns, self.read_columns, step.form)
        elif isinstance(step, Pipeline):
            self.remap_steps([*(inner for _, inner in step.steps), *later_steps])
            return
        elif later_steps and not _is_column_preserving(step):
            return
        elif is_estimator(step):
            self._remap_estimator(step)
        if later_steps:
            column_map.remap_steps(later_steps)

    def _remap_preparation(self, preparation: TablePreparation) -> None:
        """Key `monotonic_cst` by the labels of X, which an array no longer has after redaction."""
        if preparation.monotonic_cst:
            constraints = dict(preparation.monotonic_cst).items()
            by_label = {
                key if key in self.columns else self._get_label(key): sign for key, sign in constraints
            }
            redacted = set(self.columns) - set(self.read_columns)
            preparation.monotonic_cst = {key: sign for key, sign in by_label.items() if key not in redacted}
            if any(isinstance(key, Integral) for key in by_label):
                preparation._input_labels = self.read_columns

    def _remap_estimator(self, estimator: Any) -> None:
        pads = any(base.__module__.startswith(_PADS_SHORT_SEQUENCES) for base in type(estimator).__mro__)
        for name, value in estimator.get_params(deep=False).items():
            if name not in _VALUE_PARAMETERS | _SELECTION_PARAMETERS:
                for nested_estimator in _list_estimators(value):
                    self.remap_steps([nested_estimator])
                continue
            parsed = _parse_text(value) if isinstance(value, str) else value
            if len(self.read_columns) == len(self.columns) or not self._is_indexed_by_x(name, parsed, pads):
                continue
            if self.expanding_form is not None:
                raise ValueError(
                    f"Parameter {name} of {type(estimator).__name__} refers to columns of X by index, but "
                    f"Prepare(form={self.expanding_form!r}) expands and reorders them. Use form='trees'."
                )
            remapped = (
                self._remap_values(parsed) if name in _VALUE_PARAMETERS else self._remap_selection(parsed)
            )
            estimator.set_params(**{name: _format_like(value, remapped, name)})

    def _is_indexed_by_x(self, name: str, value: Any, pads: bool) -> bool:
        """A sequence of per-column values with another length than X describes the learner's own input."""
        if not isinstance(value, Mapping | list | tuple | set | range | np.ndarray) or not len(value):
            return False
        if isinstance(value, Mapping) or not (name in _VALUE_PARAMETERS or _is_mask(value)):
            return self.expanding_form is None or _has_index(value)
        is_padded = pads and name == "monotone_constraints" and len(value) < len(self.columns)
        return is_padded or len(value) == len(self.columns)

    def _remap_values(self, values: Any) -> Any:
        if isinstance(values, Mapping):
            return {self._remap_key(key): value for key, value in values.items() if self._is_kept(key)}
        padded = [*values, *[0] * (len(self.columns) - len(values))]
        return [
            value for label, value in zip(self.columns, padded, strict=True) if label in self.read_columns
        ]

    def _remap_selection(self, selection: Any) -> list:
        if _is_mask(selection):
            return self._remap_values(selection)
        if all(np.isscalar(key) for key in selection):
            return [self._remap_key(key) for key in selection if self._is_kept(key)]
        return [remapped for group in selection if (remapped := self._remap_selection(group))]

    def _get_label(self, key: Any) -> Any:
        is_index = isinstance(key, Integral) and 0 <= int(key) < len(self.columns)
        return self.columns[key] if is_index else key

    def _is_kept(self, key: Any) -> bool:
        """An unknown key is kept, so that the learner reports it."""
        label = self._get_label(key)
        return label in self.read_columns or label not in self.columns

    def _remap_key(self, key: Any) -> Any:
        label = self._get_label(key)
        return self.read_columns.index(label) if isinstance(key, Integral) and label in self.columns else key


def _is_column_preserving(step: Any) -> bool:
    return (
        step in (None, "passthrough")
        or isinstance(step, OneToOneFeatureMixin)
        or type(step).__name__ in ("SimpleImputer", "KNNImputer", "IterativeImputer")
    )


def _list_estimators(value: Any) -> list:
    if isinstance(value, list | tuple):
        return [estimator for item in value for estimator in _list_estimators(item)]
    return [value] if is_estimator(value) else []


def _is_mask(selection: Any) -> bool:
    return len(selection) > 0 and all(isinstance(item, bool | np.bool_) for item in selection)


def _has_index(selection: Any) -> bool:
    return any(isinstance(item, Integral) if np.isscalar(item) else _has_index(item) for item in selection)


def _parse_text(text: str) -> Any:
    """Parse the boosting libraries' text forms: "(0,1)", "0,1", "[[0,1],[2]]", "[0,1],[2]" and "1:1,3:-1"."""
    if not re.fullmatch(r"[\d\s,:()\[\]-]+", text):
        return None
    if ":" in text:
        return {int(key): int(value) for key, value in re.findall(r"(\d+)\s*:\s*(-?\d+)", text)}
    items = json.loads(re.sub(r",\s*]", "]", f"[{text}]".replace("(", "[").replace(")", "]")))
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _format_like(original: Any, remapped: Any, name: str) -> Any:
    """XGBoost accepts monotone constraints only as a tuple, and indices of interactions only as text."""
    if isinstance(original, str) and name == "interaction_constraints":
        groups = [remapped] if remapped and np.isscalar(remapped[0]) else remapped
        return json.dumps(groups) if re.match(r"\s*\[\s*\[", original) else groups
    is_tuple = isinstance(original, tuple | str) and isinstance(remapped, list)
    return (tuple(remapped) if is_tuple and name in _VALUE_PARAMETERS else remapped) or None

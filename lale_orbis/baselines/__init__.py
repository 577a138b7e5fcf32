"""Third-party mitigators with one scikit-learn interface, and their comparison with the search."""

import io
import logging
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from copy import copy
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from ..groups import MIN_GROUP_SIZE, REFERENCE, Groups
from ..groups.labelled import LabelledTable
from ..learners import TablePreparation, convert_to_sklearn_steps
from ..utils.errors import preserve_warning_filters
from ..utils.reproducibility import draw_integer_seed
from ..utils.validation import convert_to_frame, format_values, select_fitted_columns
from .mitigators import METHODS

__all__ = ["METHODS", "Baseline"]


@dataclass(eq=False, repr=False)
class Baseline(ClassifierMixin, BaseEstimator):
    """A mitigator from imbalanced-learn, AIF360 or Fairlearn, with that library's defaults.

    With more than two labels, `predict` returns the most frequent favorable or unfavorable one.

    Parameters
    ----------
    method : str
        A key of `lale_orbis.baselines.METHODS`.
    estimator : estimator or None
        A classifier, or a pipeline that ends in one. The mitigator receives the output of the earlier
        steps, which must be numeric. None is the default preparation followed by gradient boosting.
    favorable_labels, protected_attributes, unfavorable_labels
        Lale's `fairness_info`.
    combine : {"keep_separate", "and"}
        Whether each intersection of attributes is a group, or rows in every reference group are one and
        all others another. AIF360's methods always get the latter.
    redact : bool
        Hide the protected columns from `estimator`. Some mitigators still read them.
    random_state : int, Generator or None
        Seeds training and randomized decisions.

    Attributes
    ----------
    reads_protected_ : bool
        Whether predictions depend on the protected columns.
    randomized_ : bool
        Whether a row's decision is drawn at random, and so depends on the other rows of the batch.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(500)
    >>> Baseline("fair_smote", **info, random_state=0).fit(X, y).reads_protected_
    False
    """

    method: str
    estimator: Any = None
    _: KW_ONLY
    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None = None
    combine: str = "keep_separate"
    redact: bool = True
    random_state: Any = None
    categorical_features = None  # Read by LabelledTable.

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the preparation steps, then the mitigator.

        Parameters
        ----------
        X : DataFrame or array
            The training rows, with the protected columns.
        y : array-like
            The labels.
        """
        if self.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, got {self.method!r}.")
        method = METHODS[self.method]
        if method.missing:
            raise ModuleNotFoundError(method.missing)
        if self.combine not in ("keep_separate", "and"):
            raise ValueError(f"combine must be 'keep_separate' or 'and', not {self.combine!r}.")
        table = LabelledTable.from_data(X, y, self)
        frame, favorable = table.frame, table.favorable
        table.set_feature_attributes(self)
        self.classes_ = np.unique(table.labels)
        most_frequent = [table.labels[mask].mode().iloc[0] for mask in (~favorable, favorable)]
        self.decision_labels_ = np.array(most_frequent, dtype=self.classes_.dtype)
        self.reads_protected_, self.randomized_ = method.reads_protected or not self.redact, method.randomized
        is_binary = "aif360" in method.needs or self.combine == "and"
        self.group_encoder_ = _GroupEncoder(frame, self.protected_attributes, favorable, is_binary)
        self.features_ = [name for name in frame if not (self.redact and name in self.group_encoder_.columns)]
        self.feature_positions_ = frame.columns.get_indexer(self.features_).tolist()
        self.seed_ = draw_integer_seed(self.random_state)

        *transformers, (_, learner) = convert_to_sklearn_steps(self.estimator)
        for _, step in transformers:
            # Only our own learners take integer codes, and the mitigators take no missing values.
            if isinstance(step, TablePreparation):
                step.form = "onehot"
        self.preparation_ = Pipeline(transformers) if transformers else None
        self.mitigator_ = copy(method)
        self.mitigator_.learner, self.mitigator_.seed = learner, self.seed_
        targets = favorable.astype(int)
        with isolate_global_state(self.seed_):
            if self.preparation_:
                self.preparation_.fit(frame[self.features_], targets)
            self.mitigator_.fit(self._prepare_matrix(X), targets, self.group_encoder_.encode_rows(frame))
        return self

    def _prepare_matrix(self, X: Any) -> np.ndarray:
        prepared = select_fitted_columns(X, self.features_, self, self.feature_positions_)
        if self.preparation_:
            prepared = self.preparation_.transform(prepared)
        dense = prepared.toarray() if hasattr(prepared, "toarray") else prepared
        try:
            return np.array(dense, float, order="C")
        except ValueError as error:
            raise ValueError(
                f"A baseline needs numbers ({error}). Start the estimator with a step that encodes the "
                "table, such as lale_orbis.learners.TablePreparation()."
            ) from error

    def _call_mitigator(self, method_name: str, X: Any) -> np.ndarray:
        check_is_fitted(self, "mitigator_")
        matrix = self._prepare_matrix(X)
        groups = np.zeros(len(matrix), dtype=int)
        if self.mitigator_.reads_protected:
            groups = self.group_encoder_.encode_rows(convert_to_frame(X))
        with isolate_global_state(self.seed_):
            return np.asarray(getattr(self.mitigator_, method_name)(matrix, groups))

    def predict(self, X: Any) -> np.ndarray:
        """Predict the mitigated decisions, as labels.

        Parameters
        ----------
        X : DataFrame or array
            The rows. They need the protected columns if `reads_protected_` is true.
        """
        decisions = self._call_mitigator("predict", X)
        return self.decision_labels_[decisions.astype(np.intp)]

    def favorable_score(self, X: Any) -> np.ndarray:
        """Compute scores that rank the most favorable row highest. A post-processor returns its learner's.

        Parameters
        ----------
        X : DataFrame or array
            As in `predict`.
        """
        return self._call_mitigator("predict_score", X)


_GLOBAL_STATE_LOCK = threading.RLock()


@contextmanager
def isolate_global_state(seed: int) -> Iterator[None]:
    """Seed the global generators, which AIF360 draws from, and restore them afterwards.

    AIF360 also prints its progress, warns and logs about its own code, and configures the root logger.
    """
    root, null_handler = logging.getLogger(), logging.NullHandler()
    with (
        _GLOBAL_STATE_LOCK,
        preserve_warning_filters(),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(io.StringIO()),
    ):
        numpy_state, python_state = np.random.get_state(), random.getstate()  # noqa: NPY002
        np.random.seed(seed)  # noqa: NPY002
        random.seed(seed)
        root.addHandler(null_handler)  # logging.warning() adds a handler of its own only if there is none
        disabled = root.manager.disable
        logging.disable(max(disabled, logging.WARNING))
        try:
            yield
        finally:
            logging.disable(disabled)
            root.removeHandler(null_handler)
            np.random.set_state(numpy_state)  # noqa: NPY002
            random.setstate(python_state)


class _GroupEncoder:
    """Gives training rows and new rows the same group codes.

    With `is_binary`, 1 is a row in every reference group. Otherwise each intersection has a code.
    For an attribute without a reference group, the value with the highest favorable rate is the reference.
    """

    def __init__(
        self, frame: pd.DataFrame, protected_attributes: list[dict], favorable: np.ndarray, is_binary: bool
    ) -> None:
        groups = Groups.of(frame, protected_attributes)
        self.columns = [frame.columns[attribute.column_index] for attribute in groups.attributes]
        self.attributes = [
            entry | {"feature": name} for entry, name in zip(protected_attributes, self.columns, strict=True)
        ]
        self.is_binary = is_binary
        # Groups.of rejects rows that lack a reference group, so new rows are encoded together with these.
        self.example_rows = frame[self.columns].iloc[np.unique(groups.codes, return_index=True)[1]]
        self.codes = (
            _find_privileged_groups(groups, favorable).astype(int) if is_binary else np.arange(len(groups))
        )
        if len(set(self.codes)) < 2:
            names = format_values(self.columns)
            raise ValueError(f"{names} must split the rows into two groups or more. Check reference_group.")

    def encode_rows(self, frame: pd.DataFrame) -> np.ndarray:
        if missing := [name for name in self.columns if name not in frame]:
            raise ValueError(f"This baseline reads {format_values(missing)} to predict. Add that to X.")
        groups = Groups.of(pd.concat([self.example_rows, frame[self.columns]]), self.attributes)
        known, new = np.split(groups.codes, [len(self.example_rows)])
        codes = np.full(len(groups), 0 if self.is_binary else -1)
        codes[known] = self.codes
        if unseen := [name for name, code in zip(groups.names, codes, strict=True) if code < 0]:
            raise ValueError(
                f"No training row was in {format_values(unseen)}, so there is no rule for that group."
            )
        return codes[new]


def _find_privileged_groups(groups: Groups, favorable: np.ndarray) -> Any:
    privileged_levels = []
    for attribute, levels in zip(groups.attributes, groups.levels[groups.codes].T, strict=True):
        rates = pd.Series(favorable[levels >= 0]).groupby(levels[levels >= 0]).agg(["mean", "size"])
        large = rates[rates["size"] >= min(MIN_GROUP_SIZE, rates["size"].max())]
        privileged_levels.append(REFERENCE if attribute.has_reference else large["mean"].idxmax())
    return (groups.levels == privileged_levels).all(axis=1)

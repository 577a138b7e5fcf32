"""Validate the arguments of `fit` once, and hold them in the form that all estimators share."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from ..utils.validation import (
    check_sample_weight,
    convert_to_frame,
    convert_to_series,
    format_values,
    get_column_index,
    has_column_names,
)
from .folds import make_stratified_folds
from .matching import encode_outcomes
from .membership import Groups
from .persons import encode_person_ids


class HasFairnessInfo(Protocol):
    """An estimator with `fairness_info` and `categorical_features` among its parameters."""

    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None
    categorical_features: list | None


@dataclass(frozen=True)
class LabelledTable:
    """Validated training rows, with their outcomes, groups and persons encoded as arrays."""

    frame: pd.DataFrame
    labels: pd.Series
    favorable: np.ndarray  # False where the label is missing.
    has_outcome: np.ndarray
    groups: Groups
    categorical_indices: list[int]  # The columns that are categorical whatever their dtype.
    weights: np.ndarray | None
    has_column_names: bool  # False if X was an array.
    people: np.ndarray | None = None  # A person code for each row.

    @classmethod
    def from_data(
        cls,
        X: Any,
        y: Any,
        info: HasFairnessInfo,
        sample_weight: Any = None,
        people: Any = None,
        *,
        pool_others: bool = True,
        require_all_labels: bool = True,
    ) -> Self:
        """Validate and encode the arguments of `fit`. `pool_others` is as for `Groups.of`."""
        frame = convert_to_frame(X)
        # Only a pandas frame has an index that the other arguments must match.
        reference = X if isinstance(X, pd.DataFrame) else frame.index
        labels = convert_to_series(y, reference, require_complete=require_all_labels)
        favorable, has_outcome = encode_outcomes(labels, info.favorable_labels, info.unfavorable_labels)
        if favorable[has_outcome].all():
            raise ValueError(
                f"y has only one class: all of {format_values(labels.dropna().unique())} are favorable. "
                "Check favorable_labels, and include rows with an unfavorable outcome."
            )
        declared_indices = [get_column_index(frame, feature) for feature in info.categorical_features or ()]
        return cls(
            frame=frame,
            labels=labels,
            favorable=favorable,
            has_outcome=has_outcome,
            groups=Groups.of(frame, info.protected_attributes, pool_others),
            categorical_indices=declared_indices + _find_mixed_columns(frame),
            weights=check_sample_weight(sample_weight, reference),
            has_column_names=has_column_names(X),
            people=encode_person_ids(people, reference),
        )

    def __len__(self) -> int:
        return len(self.favorable)

    @property
    def protected_indices(self) -> list[int]:
        return self.groups.column_indices

    @property
    def strata(self) -> np.ndarray:
        """Each row's (group, class) intersection. Rows without an outcome form separate strata."""
        return self.groups.encode_intersections(self.favorable, self.has_outcome)

    def set_feature_attributes(self, estimator: Any) -> None:
        """Set `n_features_in_` and `feature_names_in_` on `estimator`, as scikit-learn does in `fit`."""
        estimator.n_features_in_ = self.frame.shape[1]
        vars(estimator).pop("feature_names_in_", None)
        if self.has_column_names:
            estimator.feature_names_in_ = self.frame.columns.to_numpy(dtype=object)

    def make_folds(self, n_splits: int, rng: np.random.Generator) -> list[tuple]:
        """Return the training and test indices of stratified folds that keep each person's rows together."""
        folds = make_stratified_folds(self.strata, n_splits, rng, self.people)
        if (minority_count := min(np.bincount(self.favorable[self.has_outcome], minlength=2))) < n_splits:
            raise ValueError(
                f"The rarer outcome has {minority_count} rows, too few for {n_splits} folds. Add more rows."
            )
        return folds

    def take(self, rows: np.ndarray) -> Self:
        """Return the rows with the indices `rows`."""
        return replace(
            self,
            frame=self.frame.take(rows),
            labels=self.labels.take(rows),
            favorable=self.favorable[rows],
            has_outcome=self.has_outcome[rows],
            groups=self.groups.take(rows),
            weights=None if self.weights is None else self.weights[rows],
            people=None if self.people is None else self.people[rows],
        )


def _find_mixed_columns(frame: pd.DataFrame) -> list[int]:
    """Find the columns with both numbers and text. In a subset of the rows, they could look numeric."""
    return [
        index
        for index, dtype in enumerate(frame.dtypes.tolist())
        if dtype == np.object_
        and pd.api.types.infer_dtype(frame.iloc[:, index]) in ("mixed", "mixed-integer")
        and any(isinstance(value, str) for value in frame.iloc[:, index])
    ]

"""Compute a metric from a table, labels and decisions, in the forms that scikit-learn and Lale call."""

from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from ..fairness.counts import (
    ALL_OUTCOMES,
    FAVORABLE,
    ONLY_FAVORABLE,
    ONLY_UNFAVORABLE,
    UNFAVORABLE,
    Population,
    SelectionCounts,
)
from ..fairness.disparity import compute_disparate_impact, compute_finite_impact, compute_rate_difference
from ..fairness.goal import BALANCED_ACCURACY, PERFORMANCE_METRICS
from ..groups import REFERENCE, Groups, compute_favorable_mask
from ..groups.attributes import MONITORED
from ..groups.matching import encode_outcomes, is_range, match_entries
from ..utils.schemas import check_parameters, get_parameter_defaults
from ..utils.sklearn_private import WeightedScorerMixin
from ..utils.validation import (
    check_sample_weight,
    convert_to_frame,
    convert_to_series,
    format_values,
    get_column_index,
)
from .blends import BLENDS

DEFAULT_THRESHOLD = get_parameter_defaults("goal")["threshold"]


def check_decision_values(
    y_true: pd.Series | None, y_pred: pd.Series, favorable_labels: list, has_favorable: bool
) -> None:
    """Reject scores and differently spelled labels, which would all count as unfavorable."""
    if has_favorable and y_pred.dtype.kind != "f":
        return
    unknown_values = y_pred[~y_pred.isin([] if y_true is None else y_true.unique())]
    has_fractions = y_pred.dtype.kind == "f" and (unknown_values % 1 != 0).any()
    has_other_labels = y_true is not None and len(unknown_values) and not has_favorable
    if not any(map(is_range, favorable_labels)) and (has_fractions or has_other_labels):
        raise ValueError(
            f"y_pred contains {format_values(unknown_values.unique(), 5)}, but the favorable labels are "
            f"{format_values(favorable_labels)}. Pass decisions that are spelled like the labels, not scores."
        )


def count_fairness_groups(
    X: Any,
    y: Any,
    favorable_labels: list,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
) -> pd.DataFrame:
    """Count the rows of each (class, group) intersection, as Lale does.

    Parameters
    ----------
    X, y : table, and array-like
        The rows, with the protected columns, and their labels.
    favorable_labels, protected_attributes, unfavorable_labels : list
        As in Lale's `fairness_info`.

    Returns
    -------
    DataFrame
        `count`, and its `ratio` to the group's rows. The index has `y_true`, where 1 is favorable, and each
        attribute: 1 for the reference group, 0 for the monitored group and 0.5 for neither, or else its name.

    Examples
    --------
    >>> attributes = [{"feature": 0, "reference_group": ["m"]}]
    >>> count_fairness_groups([["m"], ["m"], ["f"]], [1, 0, 0], [1], attributes)["count"].to_dict()
    {(0, 0): 1, (0, 1): 1, (1, 1): 1}
    """
    groups = Groups.of(X, protected_attributes, pool_others=True)
    if groups.membership is not None:
        raise ValueError("Rows cannot be counted by the 'probabilities' in protected_attributes. Use audit.")
    keys = [compute_favorable_mask(convert_to_series(y, X), favorable_labels, unfavorable_labels).astype(int)]
    for attribute, levels in zip(groups.attributes, groups.levels[groups.codes].T, strict=True):
        if attribute.has_reference:
            other_code = 0.5 if attribute.has_remainder else 0
            keys.append(np.select([levels == REFERENCE, levels == MONITORED], [1, 0], other_code))
        else:
            keys.append(np.array([*attribute.level_names, "unknown"])[levels])
    counts = pd.Series(groups.codes).groupby(keys).size()
    totals = counts.groupby(level=list(range(1, len(keys)))).transform("sum")
    names = ["y_true", *(entry["feature"] for entry in protected_attributes)]
    return pd.DataFrame({"count": counts, "ratio": counts / totals}).rename_axis(names)


def _compute_theil_index(selection_counts: SelectionCounts) -> float:
    """A false negative has a benefit of 0, a correct decision of 1, and a false positive of 2."""
    total, selected = selection_counts.counts.weight_by_outcome, selection_counts.by_outcome
    correct = selected[FAVORABLE] + total[UNFAVORABLE] - selected[UNFAVORABLE]
    benefit = correct + 2 * selected[UNFAVORABLE]
    if benefit == 0:
        return np.nan
    mean_benefit = benefit / (total[FAVORABLE] + total[UNFAVORABLE])
    return 2 * np.log(2) * selected[UNFAVORABLE] / benefit - np.log(mean_benefit)


def _compute_multiclass_accuracy(
    y_true: pd.Series, y_pred: pd.Series, weights: np.ndarray, is_balanced: bool
) -> float:
    """As in Lale, each label is its own class, whether or not it is favorable."""
    codes, classes = y_true.factorize()
    is_labeled = codes >= 0
    is_correct = pd.Index(classes.tolist()).get_indexer(y_pred) == codes
    correct = np.bincount(codes[is_labeled], (weights * is_correct)[is_labeled])
    total = np.bincount(codes[is_labeled], weights[is_labeled])
    return float(
        np.mean(correct[total > 0] / total[total > 0]) if is_balanced else correct.sum() / total.sum()
    )


_LABEL_FREE_METRICS: dict[str, Callable[[SelectionCounts], Any]] = {
    "disparate_impact": partial(compute_disparate_impact, symmetric=False),
    "symmetric_disparate_impact": partial(compute_disparate_impact, symmetric=True),
    "statistical_parity_difference": lambda counts: compute_rate_difference(counts, ALL_OUTCOMES),
}
_ERROR_METRICS: dict[str, Callable[[SelectionCounts], Any]] = {
    "equal_opportunity_difference": lambda counts: compute_rate_difference(counts, ONLY_FAVORABLE),
    "average_odds_difference": lambda counts: compute_rate_difference(
        counts, ONLY_UNFAVORABLE, ONLY_FAVORABLE
    ),
    "theil_index": _compute_theil_index,
}
_SIMPLE_METRICS = (
    _LABEL_FREE_METRICS | _ERROR_METRICS | {"balanced_accuracy": BALANCED_ACCURACY.compute_score}
)


@dataclass
class Scorer(WeightedScorerMixin):
    """One metric with its fairness information. Call it as `scorer(estimator, X, y)`.

    Parameters
    ----------
    metric : str
        The name of a scorer factory in `lale_orbis.metrics`.
    favorable_labels, protected_attributes, unfavorable_labels, threshold, fairness_weight
        The factory's arguments.

    Examples
    --------
    >>> scorer = Scorer("disparate_impact", [1], [{"feature": 0, "reference_group": ["m"]}])
    >>> scorer.score_data(y_pred=[1, 1, 1, 0], X=[["m"], ["m"], ["f"], ["f"]])
    0.5
    """

    metric: str
    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None = None
    _: KW_ONLY
    threshold: float = DEFAULT_THRESHOLD
    fairness_weight: float = 0.5
    weight_request: bool | str | None = field(default=True, repr=False)

    def __post_init__(self) -> None:
        if self.metric in BLENDS:
            check_parameters("goal", {"threshold": self.threshold})
        if not (isinstance(self.fairness_weight, Real) and 0 <= self.fairness_weight <= 1):
            raise ValueError(f"fairness_weight must be a number from 0 to 1, got {self.fairness_weight!r}.")

    def score_estimator(self, estimator: Any, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the metric of a fitted estimator's predictions.

        Parameters
        ----------
        estimator : object
            A fitted classifier.
        X : DataFrame or array-like
            Its input, with the protected columns.
        y, sample_weight : array-like
            The labels, and optional row weights.
        """
        return self.score_data(y, estimator.predict(X), X, sample_weight)

    __call__ = score_estimator

    def score_data(
        self, y_true: Any = None, y_pred: Any = None, X: Any = None, sample_weight: Any = None
    ) -> float:
        """Compute the metric of some decisions.

        Parameters
        ----------
        y_true, y_pred : array-like, optional
            The labels and the decisions. A metric of selection rates needs only one of them.
        X : DataFrame or array-like
            The table with the protected columns.
        sample_weight : array-like, optional
            A weight for each row.
        """
        if X is None:
            raise ValueError(f"{self.metric} requires X, which has the protected columns.")
        if self.metric in _ERROR_METRICS and self.unfavorable_labels is not None:
            self._check_labels_listed(y_true, y_pred)
        if self.metric not in _LABEL_FREE_METRICS and (y_true is None or y_pred is None):
            raise ValueError(f"{self.metric} compares decisions with labels. Pass both y_true and y_pred.")
        population, decisions = self._encode_decisions(X, y_true, y_pred, sample_weight)
        selection_counts = population.count_selected(decisions)
        if self.metric in _SIMPLE_METRICS:
            return float(_SIMPLE_METRICS[self.metric](selection_counts))
        if self.metric in BLENDS:
            accuracy = BALANCED_ACCURACY.compute_score(selection_counts)
            return float(
                BLENDS[self.metric](accuracy, compute_finite_impact(selection_counts), self.threshold)
            )

        name, weights = self.metric.removesuffix("_and_disparate_impact"), population.row_weights
        y_true, y_pred = convert_to_series(y_true, X, require_complete=False), convert_to_series(y_pred, X)
        if name == "f1":
            performance = float(PERFORMANCE_METRICS[name].compute_score(selection_counts))
        elif name == "r2":
            from sklearn.metrics import r2_score  # Slow to import.

            performance = 1 / (2 - r2_score(y_true, y_pred, sample_weight=weights))  # R2 has no lower bound.
        else:
            performance = _compute_multiclass_accuracy(y_true, y_pred, weights, name == "balanced_accuracy")
        impact = compute_disparate_impact(selection_counts, symmetric=True)
        finite_impact = impact if np.isfinite(impact) else 0
        return float((1 - self.fairness_weight) * performance + self.fairness_weight * finite_impact)

    def score_estimator_batched(self, estimator: Any, batches: Iterable[tuple]) -> float:
        """Compute the metric of a fitted estimator's predictions on all batches together.

        Parameters
        ----------
        estimator : object
            A fitted classifier.
        batches : iterable of (X, y)
            It is read once. Only the protected columns and the labels stay in memory.
        """
        return self.score_data_batched((y, estimator.predict(X), X) for X, y in batches)

    def score_data_batched(self, batches: Iterable[tuple]) -> float:
        """Compute the metric of all batches together. A batch need not contain every group.

        Parameters
        ----------
        batches : iterable of (y_true, y_pred, X)
            Arguments of `score_data`.
        """
        keys: list = []
        attributes = []  # Without the other columns an index would shift, so each key becomes text.
        for entry in self.protected_attributes:
            columns = dict(entry.get("probabilities") or {})
            keys += columns.values() or [entry["feature"]]
            probabilities = {group: str(key) for group, key in columns.items()} or None
            attributes.append(entry | {"feature": str(entry["feature"]), "probabilities": probabilities})
        parts = []
        for *labels, X in batches:
            frame = convert_to_frame(X)
            protected = frame.take([get_column_index(frame, key) for key in keys], axis=1)
            labels = [y if y is None else convert_to_series(y, X, require_complete=False) for y in labels]
            parts.append([*labels, protected.set_axis(list(map(str, keys)), axis=1)])
        if not parts:
            raise ValueError("batches is empty. An iterator can be read only once.")
        arguments = (
            None if part[0] is None else pd.concat(part, ignore_index=True)
            for part in zip(*parts, strict=True)
        )
        return replace(self, protected_attributes=attributes).score_data(*arguments)

    def set_score_request(self, *, sample_weight: bool | str | None = True) -> Self:
        """Configure scikit-learn's metadata routing.

        Parameters
        ----------
        sample_weight : bool, str or None, default=True
            Whether the scorer receives weights, or the alias under which it does.
        """
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        """Return the request for scikit-learn's metadata routing."""
        from sklearn.utils.metadata_routing import MetadataRequest  # slow to import

        request = MetadataRequest(owner=self.metric)
        request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request

    def _encode_decisions(
        self, X: Any, y_true: Any, y_pred: Any, sample_weight: Any
    ) -> tuple[Population, np.ndarray]:
        """Validate a user's data, and return its population and a mask of the favorable decisions.

        If only one of `y_true` and `y_pred` is given, it serves as both. If both are, `y_true` may have
        missing values.
        """
        groups = Groups.of(convert_to_frame(X), self.protected_attributes, pool_others=True)
        labels = self.favorable_labels, self.unfavorable_labels
        name, values = ("y_true", y_true) if y_pred is None else ("y_pred", y_pred)
        column = convert_to_series(values, X, name)
        decisions = compute_favorable_mask(column, *labels, require_match=y_pred is None)
        outcomes = decisions, np.ones_like(decisions)
        if y_pred is not None:
            if y_true is not None:
                y_true = convert_to_series(y_true, X, "y_true", require_complete=False)
                outcomes = encode_outcomes(y_true, *labels)
            check_decision_values(y_true, column, self.favorable_labels, bool(decisions.any()))
        return Population.from_outcomes(groups, *outcomes, check_sample_weight(sample_weight, X)), decisions

    def _check_labels_listed(self, *columns: Any) -> None:
        """As in Lale, error rates are undefined for a label that is neither favorable nor unfavorable."""
        entries = [*self.favorable_labels, *(self.unfavorable_labels or ())]
        for column in (column for column in columns if column is not None):
            labels = convert_to_series(column, None, require_complete=False).dropna().unique()
            if len(unlisted := labels[~match_entries(labels, entries)]):
                raise ValueError(
                    f"{self.metric} got unexpected labels: {format_values(unlisted)}. Add them to "
                    "favorable_labels or unfavorable_labels, or omit unfavorable_labels."
                )

"""Measure how well a single column predicts the label (a leak) or a protected group (a proxy)."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..groups import MIN_GROUP_SIZE, Groups
from ..utils.columns import compute_category_codes, convert_to_floats, infer_column_kind

_FOLD_COUNT = 5
_MAX_ROWS_PER_CLASS = 5_000
_MIN_LEAK_AUC = 0.95
_MIN_PROXY_AUC = 0.6
_MAX_PROXY_COUNT = 3
_MAX_TESTED_LEVEL_COUNT = 6


@dataclass(frozen=True)
class ColumnAssociation:
    """How well one column predicts a binary target.

    Attributes
    ----------
    column : hashable
        The column's name.
    auc : float
        The out-of-fold area under the ROC curve: 0.5 is chance, and 1 is perfect.
    through_missing : bool
        Whether the column's pattern of missing values alone predicts the target.
    """

    column: Hashable
    auc: float
    through_missing: bool = False


def find_leaks(frame: pd.DataFrame, favorable: np.ndarray) -> list[ColumnAssociation]:
    """Find the columns that alone predict the label almost perfectly, strongest first."""
    sample, target = _sample_classes(frame, favorable, ~favorable, np.random.default_rng(0))
    if min(target.sum(), (~target).sum()) < 2 * _FOLD_COUNT:
        return []
    leaks = []
    for name, column in sample.items():
        bins = _bin_column(column)
        auc, through_missing = _compute_auc(bins, target), _is_missingness_leak(bins == 0, target)
        if auc >= _MIN_LEAK_AUC or through_missing:
            leaks.append(ColumnAssociation(name, auc, through_missing))
    return sorted(leaks, key=lambda leak: -leak.auc)


def _is_missingness_leak(is_missing: np.ndarray, target: np.ndarray) -> bool:
    """Return whether missingness predicts `target`, or only one class has values, as for a date of death."""
    if not is_missing.any():
        return False
    is_filled = ~is_missing
    return _compute_auc(is_missing.astype(int), target) >= _MIN_LEAK_AUC or any(
        not is_filled[~in_class].any()
        and is_filled[in_class].mean() >= 0.1
        and in_class.mean() ** is_filled.sum() < 1e-6  # The probability of that by chance.
        for in_class in (target, ~target)
    )


def is_outcome_record(leak: ColumnAssociation, frame: pd.DataFrame, favorable: np.ndarray) -> bool:
    """Return whether a leaking column looks recorded after the outcome, unlike a measurement that causes it.

    A record of the outcome has a state for each class: empty or not, a category, a default such as 0, or
    a separate mode. A measurement varies continuously across the boundary between the classes.
    """
    column = frame[leak.column]
    if leak.through_missing or infer_column_kind(column) != "number":
        return True
    numbers = convert_to_floats(column)
    numbers, favorable = numbers[np.isfinite(numbers)], favorable[np.isfinite(numbers)]
    if favorable.all() or not favorable.any():
        return True
    medians = np.median(numbers[favorable]), np.median(numbers[~favorable])
    if any(_compute_auc((numbers == median).astype(int), favorable) >= _MIN_LEAK_AUC for median in medians):
        return True
    radius = np.ptp(medians) / 8
    first, middle, last = ((abs(numbers - center) <= radius).sum() for center in np.linspace(*medians, 3))
    return bool(middle < min(first, last) / 2)


def find_proxies(frame: pd.DataFrame, groups: Groups) -> dict[str, list[ColumnAssociation]]:
    """Find the columns that best predict each protected attribute.

    Parameters
    ----------
    frame : DataFrame
        The features and the protected columns, which are not reported.
    groups : Groups
        The protected groups of `frame`.

    Returns
    -------
    dict
        For each attribute's name, up to three `ColumnAssociation` objects, strongest first.

    Examples
    --------
    >>> height = np.random.default_rng(0).normal([165, 178] * 500, 7)
    >>> frame = pd.DataFrame({"sex": ["F", "M"] * 500, "height": height})
    >>> find_proxies(frame, Groups.of(frame, [{"feature": "sex"}]))["sex"][0].column
    'height'
    """
    return find_proxy_features(drop_protected_columns(frame, groups), groups)


def drop_protected_columns(frame: pd.DataFrame, groups: Groups) -> pd.DataFrame:
    """Return `frame` without the columns that define `groups`."""
    return frame.drop(columns=frame.columns[groups.column_indices])


def find_proxy_features(features: pd.DataFrame, groups: Groups) -> dict[str, list[ColumnAssociation]]:
    """Like `find_proxies`, but test all columns of `features`, which need not include the protected ones."""
    rng = np.random.default_rng(0)
    proxies = {}
    for attribute, group_levels in zip(groups.attributes, groups.levels.T, strict=True):
        levels = group_levels[groups.codes]
        is_compared = np.isin(levels, attribute.compared_levels)
        sizes = np.bincount(levels[is_compared], minlength=2)
        best_aucs: dict[Hashable, float] = {}
        for level in np.argsort(-sizes)[: 1 if len(sizes) == 2 else _MAX_TESTED_LEVEL_COUNT]:
            sample, target = _sample_classes(features, levels == level, is_compared & (levels != level), rng)
            for name, auc in _find_predictive_columns(sample, target).items():
                best_aucs[name] = max(auc, best_aucs.get(name, 0))
        strongest = sorted(best_aucs.items(), key=lambda item: -item[1])[:_MAX_PROXY_COUNT]
        proxies[attribute.name] = [ColumnAssociation(name, auc) for name, auc in strongest]
    return proxies


def _find_predictive_columns(frame: pd.DataFrame, target: np.ndarray) -> dict[Hashable, float]:
    """Return the AUCs that reach `_MIN_PROXY_AUC`, and that are 3.5 standard errors above chance."""
    positive_count, negative_count = target.sum(), (~target).sum()
    if min(positive_count, negative_count) < MIN_GROUP_SIZE:
        return {}
    standard_error = np.sqrt((1 / positive_count + 1 / negative_count) / 12)
    aucs = {name: _compute_auc(_bin_column(column), target) for name, column in frame.items()}
    return {name: auc for name, auc in aucs.items() if auc >= max(_MIN_PROXY_AUC, 0.5 + 3.5 * standard_error)}


def _sample_classes(
    frame: pd.DataFrame, is_positive: np.ndarray, is_negative: np.ndarray, rng: np.random.Generator
) -> tuple[pd.DataFrame, np.ndarray]:
    """Sample each class separately, so that a rare one is retained. Return the rows and their target."""
    classes = np.flatnonzero(is_positive), np.flatnonzero(is_negative)
    samples = [rng.choice(rows, min(_MAX_ROWS_PER_CLASS, len(rows)), replace=False) for rows in classes]
    rows = np.concatenate(samples)
    return frame.iloc[rows], is_positive[rows]


def _bin_column(column: pd.Series) -> np.ndarray:
    """Return a code for each row's category or quantile bin, and 0 for a missing value."""
    kind = infer_column_kind(column)
    codes, values = compute_category_codes(column)
    bin_count = min(max(len(column) // 10, 4), 32)
    if kind == "category" or len(values) <= bin_count:
        return codes + 1
    numbers = convert_to_floats(column, kind)
    ordered = np.sort(numbers[~np.isnan(numbers)])
    edges = ordered[((len(ordered) - 1) * (np.arange(1, bin_count) / bin_count)).astype(int)]
    intervals = np.searchsorted(edges, numbers)
    # Each edge is a bin of its own, which isolates the zeros of a zero-inflated column.
    bins = 2 * intervals + (edges.take(intervals, mode="clip") == numbers)
    return np.where(codes < 0, 0, bins + 1)


def _compute_auc(bins: np.ndarray, target: np.ndarray) -> float:
    """Compute the AUC of scoring each row by its bin's smoothed positive rate in the other folds."""
    bin_count = bins.max() + 1
    keys = ((np.arange(len(bins)) % _FOLD_COUNT) * bin_count + bins) * 2 + target
    counts = np.bincount(keys, minlength=_FOLD_COUNT * bin_count * 2).reshape(_FOLD_COUNT, bin_count, 2)
    training_counts = counts.sum(axis=0) - counts
    rates = (training_counts[..., 1] + target.mean()) / (training_counts.sum(axis=2) + 1)
    ranks = np.unique(rates.ravel(), return_inverse=True)[1]
    negatives, positives = (np.bincount(ranks, counts[..., label].ravel()) for label in (0, 1))
    return float(positives @ (np.cumsum(negatives) - negatives / 2) / (positives.sum() * negatives.sum()))

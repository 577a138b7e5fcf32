"""Find the columns that leak a protected attribute, and so must be hidden from the model as it is.

`find_giveaways` finds columns that determine an observed attribute. `find_geography` finds the inputs of
estimated probabilities of membership. Proxies, which are merely correlated, are in `associations`.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..groups import UNKNOWN, Groups
from ..groups.attributes import Attribute
from ..utils.columns import (
    MISSING,
    compute_correlation,
    compute_ranks,
    count_changes,
    create_fixed_generator,
    encode_cells,
    sample_row_indices,
)
from .associations import drop_protected_columns

_SCREENING_ROWS_PER_LEVEL = 250
_CONFIRMATION_ROWS_PER_LEVEL = 10_000
_MIN_ROW_COUNT = 10  # A level or a value with fewer rows is no evidence.
_MAX_LOW_CARDINALITY = 10
_MAX_NUMERIC_CODE_COUNT = 40  # A numeric column with more values is tested only by ranges.
_MIN_CONTINUOUS_VALUE_COUNT = 20
_RANGE_BIN_COUNT = 500
_MIN_INDICATOR_PURITY = 0.95

_GEOGRAPHY_SAMPLE_SIZE = 20_000
_TAIL_FRACTIONS = (0.01, 0.025, 0.05, 0.1, 0.2)
_MIN_TAIL_ROW_COUNT = 50
# Income also varies slightly by neighborhood and must stay a feature, so a share must be clearly negative.
_MIN_POSSIBLE_SHARE, _SHARE_STANDARD_ERRORS = -0.08, 2.5


@dataclass(frozen=True)
class _LeakageCriteria:
    """How accurately a rule on one column must predict a level."""

    min_separation: float  # The true positive rate minus the false positive rate.
    min_precision: float  # For both the positive and the negative predictions.
    min_row_count: int  # Both in the level and outside it.


_LOW_CARDINALITY_CRITERIA = _LeakageCriteria(0.87, 0.5, _MIN_ROW_COUNT)
_HIGH_CARDINALITY_CRITERIA = _LeakageCriteria(0.93, 0.8, 20)
# Years of credit history separate young from old rather well, and are still only a proxy for age.
_CONTINUOUS_ATTRIBUTE_CRITERIA = _LeakageCriteria(0.98, 0.9, 60)


@dataclass(frozen=True)
class _AttributeSample:
    """One protected attribute, in the sampled rows that have one of its compared levels."""

    name: str
    rows: np.ndarray  # Indices into the sample.
    levels: np.ndarray
    weights: np.ndarray  # The inverse sampling probabilities.
    values: np.ndarray  # The encoded cells of the protected column.
    is_continuous: bool  # Whether it has many ordered values, as an age does.

    @cached_property
    def sort_order(self) -> np.ndarray:
        return np.argsort(self.values, kind="stable")

    @cached_property
    def level_sizes(self) -> np.ndarray:
        return np.bincount(self.levels)

    @property
    def has_discrete_levels(self) -> bool:
        """False if each of many ages is a level, in which case only their order matters."""
        return not self.is_continuous or len(self.level_sizes) < _MIN_CONTINUOUS_VALUE_COUNT


def find_giveaways(frame: pd.DataFrame, groups: Groups) -> dict[Hashable, str]:
    """Find the columns that leak a protected attribute.

    Such a column predicts a group almost without error, recodes the protected column, has the same rank
    order, or is one of several indicator columns that partition a group. A strong proxy does none of these.

    Parameters
    ----------
    frame : DataFrame
        The features and the protected columns.
    groups : Groups
        The protected groups of `frame`.

    Returns
    -------
    dict
        For each such column's name, the name of its attribute.

    Examples
    --------
    >>> frame = pd.DataFrame({"sex": ["F", "M"] * 50, "title": ["Ms", "Mr"] * 50, "score": range(100)})
    >>> find_giveaways(frame, Groups.of(frame, [{"feature": "sex"}]))
    {'title': 'sex'}
    """
    cells, _, attributes = _sample_cells(
        frame, groups, list(range(frame.shape[1])), _SCREENING_ROWS_PER_LEVEL
    )
    is_candidate = np.zeros(frame.shape[1], dtype=bool)
    for attribute in attributes:
        is_candidate |= _find_candidates(cells[:, attribute.rows], attribute)
    is_candidate[groups.column_indices] = False
    if not (candidates := np.flatnonzero(is_candidate).tolist()):
        return {}

    cells, kinds, attributes = _sample_cells(frame, groups, candidates, _CONFIRMATION_ROWS_PER_LEVEL)
    leaks: dict[int, str] = {}
    for attribute in attributes:
        columns = cells[:, attribute.rows]
        indicators = _find_partitioning_indicators(columns, attribute)
        for index, column_index in enumerate(candidates):
            if index in indicators or _is_leaking(columns[index], kinds[index] != "category", attribute):
                leaks.setdefault(column_index, attribute.name)
    names = frame.columns.tolist()
    return {names[column_index]: leaks[column_index] for column_index in sorted(leaks)}


def _sample_cells(
    frame: pd.DataFrame, groups: Groups, column_indices: list[int], rows_per_level: int
) -> tuple[np.ndarray, np.ndarray, list[_AttributeSample]]:
    """Sample shuffled rows, stratified by level. Return the columns' cells and kinds, and the attributes."""
    group_sizes = np.bincount(groups.codes, minlength=len(groups))
    probabilities = np.zeros(len(groups))
    for levels in groups.levels.T:
        level_of_group = np.unique(levels, return_inverse=True)[1]
        level_sizes = np.bincount(level_of_group, group_sizes)
        quota = rows_per_level * min(1, 6 / len(level_sizes))
        probabilities = np.maximum(probabilities, quota / level_sizes.clip(min=quota)[level_of_group])
    rng = create_fixed_generator()
    rows = np.flatnonzero(rng.random(len(frame)) < probabilities[groups.codes])
    permutation = rng.permutation(len(rows))  # Applied after `take`, which is faster on sorted rows.
    codes = groups.codes[rows[permutation]]

    protected_indices = [attribute.column_index for attribute in groups.attributes]
    encoded_indices = list(dict.fromkeys(column_indices + protected_indices))
    cells, kinds = encode_cells(frame.take(encoded_indices, axis=1).take(rows))
    cells = cells[:, permutation]

    def sample_attribute(attribute: Attribute, levels: np.ndarray) -> _AttributeSample:
        compared = np.flatnonzero(np.isin(levels, attribute.compared_levels))
        index = encoded_indices.index(attribute.column_index)
        values, weights = cells[index, compared], 1 / probabilities[codes[compared]]
        is_continuous = kinds[index] != "category" and len(np.unique(values)) >= _MIN_CONTINUOUS_VALUE_COUNT
        return _AttributeSample(attribute.name, compared, levels[compared], weights, values, is_continuous)

    samples = map(sample_attribute, groups.attributes, groups.levels[codes].T, strict=False)
    attributes = [sample for sample in samples if len(sample.rows) >= 2 * _MIN_ROW_COUNT]
    return cells[: len(column_indices)], kinds, attributes


def _find_candidates(columns: np.ndarray, attribute: _AttributeSample) -> np.ndarray:
    """Return a mask of the columns that may leak, by a fast vectorized test that allows false positives."""
    column_orders = np.argsort(columns, axis=1)
    is_candidate = count_changes(columns[:, attribute.sort_order]) < 0.6 * count_changes(columns)
    is_candidate |= _has_level_runs(attribute.levels[column_orders], attribute.level_sizes)
    if attribute.is_continuous:
        ranks = compute_ranks(attribute.values)
        is_candidate |= (
            np.abs(np.diff(ranks[column_orders])).mean(axis=1) < 0.5 * np.abs(np.diff(ranks)).mean()
        )
    for indicators in _extract_indicators(columns):
        is_candidate |= _compute_purity(indicators, attribute.levels) >= _MIN_INDICATOR_PURITY
    return is_candidate


def _has_level_runs(sorted_levels: np.ndarray, level_sizes: np.ndarray) -> np.ndarray:
    """For the levels as sorted by each column: whether some level follows itself far more than by chance."""
    column_count, row_count = sorted_levels.shape
    keys = sorted_levels[:, 1:] + len(level_sizes) * np.arange(column_count)[:, None]
    is_repeat = sorted_levels[:, 1:] == sorted_levels[:, :-1]
    repeat_counts = np.bincount(keys[is_repeat], minlength=column_count * len(level_sizes))
    expected = level_sizes**2 / row_count
    threshold = np.maximum(expected + 0.3 * (level_sizes - expected), 3)
    return np.any(repeat_counts.reshape(column_count, -1) > threshold, axis=1)


def _extract_indicators(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of each binary column's lower and higher value. Both are false for other columns."""
    is_low = columns == columns.min(axis=1, keepdims=True)
    is_high = columns == columns.max(axis=1, keepdims=True)
    is_binary = (is_low | is_high).all(axis=1, keepdims=True)
    return is_low & ~is_high & is_binary, is_high & ~is_low & is_binary


def _compute_purity(indicators: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """For each indicator, compute the largest fraction of its rows that are in one level."""
    shape = len(indicators), levels.max() + 1
    indices, rows = np.nonzero(indicators)
    counts = np.bincount(indices * shape[1] + levels[rows], minlength=shape[0] * shape[1]).reshape(shape)
    return counts.max(axis=1) / counts.sum(axis=1).clip(min=1)


def _is_leaking(column: np.ndarray, is_ordered: bool, attribute: _AttributeSample) -> bool:
    _, codes, counts = np.unique(column, return_inverse=True, return_counts=True)
    if _is_recoding(codes, attribute):
        return True
    if is_ordered and attribute.is_continuous and _has_same_order(column, attribute.values):
        return True
    if not attribute.has_discrete_levels:
        return False

    # Rare values are pooled. Otherwise each typo or exact income would predict its own rows perfectly.
    is_common = counts >= max(_MIN_ROW_COUNT, len(column) / 1000)
    has_low_cardinality = is_common.sum() <= _MAX_LOW_CARDINALITY and counts[is_common].sum() >= 0.85 * len(
        column
    )
    criteria = _CONTINUOUS_ATTRIBUTE_CRITERIA if attribute.is_continuous else _HIGH_CARDINALITY_CRITERIA
    if has_low_cardinality or not is_ordered or len(counts) <= _MAX_NUMERIC_CODE_COUNT:
        table = _build_contingency_table((np.cumsum(is_common) * is_common)[codes], attribute)
        value_criteria = _LOW_CARDINALITY_CRITERIA if has_low_cardinality else criteria
        if _is_accurate_rule(table, _compute_gains(table) > 0, attribute, value_criteria):
            return True
    if not is_ordered:
        return False
    is_included = column != MISSING
    if is_included.mean() < 0.8:  # Frequent missingness may itself predict the level.
        is_included[:] = True
    bins = (compute_ranks(column) * _RANGE_BIN_COUNT).astype(int)
    table = _build_contingency_table(bins, attribute, is_included)
    return _is_accurate_rule(table, _select_best_ranges(table), attribute, criteria)


def _is_recoding(codes: np.ndarray, attribute: _AttributeSample) -> bool:
    """Return whether the column with these `codes` is nearly a function of the protected column."""
    values, sorted_codes = attribute.values[attribute.sort_order], codes[attribute.sort_order]
    is_change = sorted_codes[1:] != sorted_codes[:-1]
    is_same_value = values[1:] == values[:-1]
    chance_rate = 1 - np.square(np.bincount(codes) / len(codes)).sum()
    if not attribute.is_continuous:
        is_change = is_change[is_same_value]
    elif is_change[~is_same_value].mean() > chance_rate / 2:
        return False  # An age band is constant across adjacent ages, unlike a value of each of few persons.
    expected_count = chance_rate * len(is_change)
    return bool(expected_count >= 1.5 * _MIN_ROW_COUNT and is_change.sum() <= 0.12 * expected_count)


def _has_same_order(column: np.ndarray, protected_values: np.ndarray) -> bool:
    """Return whether the ranks agree in either direction, ignoring missing values and 5% of outliers."""
    is_known = column != MISSING
    if is_known.mean() < 0.5:
        return False
    ranks, protected_ranks = compute_ranks(column[is_known]), compute_ranks(protected_values[is_known])
    if compute_correlation(ranks, protected_ranks) < 0:
        ranks = 1 - ranks
    residuals = np.abs(ranks - protected_ranks)
    is_inlier = residuals <= np.quantile(residuals, 0.95)
    return compute_correlation(ranks[is_inlier], protected_ranks[is_inlier]) >= 0.98


def _build_contingency_table(
    codes: np.ndarray, attribute: _AttributeSample, rows: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """Estimate the full table's number of rows for each code and level."""
    shape = codes.max() + 1, len(attribute.level_sizes)
    keys = codes[rows] * shape[1] + attribute.levels[rows]
    return np.bincount(keys, attribute.weights[rows], minlength=shape[0] * shape[1]).reshape(shape)


def _compute_gains(table: np.ndarray) -> np.ndarray:
    """Compute how much each code adds to the separation of each level, if it predicts that level."""
    negatives = table.sum(axis=1, keepdims=True) - table
    return table / table.sum(axis=0).clip(min=1) - negatives / negatives.sum(axis=0).clip(min=1)


def _select_best_ranges(table: np.ndarray) -> np.ndarray:
    """For each level, return a mask of the contiguous codes with the largest total gain."""
    totals = np.vstack([np.zeros(table.shape[1]), np.cumsum(_compute_gains(table), axis=0)])
    stops = (totals - np.minimum.accumulate(totals)).argmax(axis=0)
    codes = np.arange(len(totals))[:, None]
    starts = np.where(codes <= stops, totals, np.inf).argmin(axis=0)
    return (starts <= codes[:-1]) & (codes[:-1] < stops)


def _is_accurate_rule(
    table: np.ndarray, is_predicted: np.ndarray, attribute: _AttributeSample, criteria: _LeakageCriteria
) -> bool:
    """Return whether any level meets `criteria` if it is predicted for the codes in `is_predicted`."""
    negatives = table.sum(axis=1, keepdims=True) - table
    true_positives, false_positives = ((counts * is_predicted).sum(axis=0) for counts in (table, negatives))
    false_negatives, true_negatives = ((counts * ~is_predicted).sum(axis=0) for counts in (table, negatives))
    is_accurate = (_compute_gains(table) * is_predicted).sum(axis=0) >= criteria.min_separation
    is_accurate &= true_positives >= criteria.min_precision * (true_positives + false_positives)
    is_accurate &= true_negatives >= criteria.min_precision * (true_negatives + false_negatives)
    row_counts = np.minimum(attribute.level_sizes, len(attribute.levels) - attribute.level_sizes)
    return bool((is_accurate & (row_counts >= criteria.min_row_count)).any())


def _find_partitioning_indicators(columns: np.ndarray, attribute: _AttributeSample) -> set[int]:
    """Find disjoint indicator columns that together cover a level, as the other races do "not White"."""
    indicators = np.vstack(_extract_indicators(columns))
    pure_indices = np.flatnonzero(_compute_purity(indicators, attribute.levels) >= _MIN_INDICATOR_PURITY)
    if len(pure_indices) < 2 or not attribute.has_discrete_levels:
        return set()
    largest_first = pure_indices[np.argsort(-indicators[pure_indices].sum(axis=1), kind="stable")]
    result: set[int] = set()
    for level in np.flatnonzero(attribute.level_sizes >= _MIN_ROW_COUNT):
        in_level = attribute.levels == level
        if (~in_level).sum() < _MIN_ROW_COUNT:
            continue
        partition, is_covered = [], np.zeros(len(in_level), dtype=bool)
        for index in largest_first:
            is_set = indicators[index]
            if (
                is_set[~in_level].mean() <= 0.02 * is_set[in_level].mean()
                and is_covered[is_set].mean() <= 0.02
            ):
                partition.append(int(index) % len(columns))
                is_covered |= is_set
        if len(partition) > 1 and is_covered[in_level].mean() >= 0.75:
            result.update(partition)
    return result


def find_geography(frame: pd.DataFrame, groups: Groups) -> dict[Hashable, str]:
    """Find the inputs of the probabilities of membership, such as the neighborhood for BISG.

    A model that reads one can equalize the estimated rates while the true rates stay apart. Regression on
    the probabilities estimates each group's share of any subset of rows. If the subset is selected by an
    input of the probabilities, some share is negative.

    Parameters
    ----------
    frame : DataFrame
        The features and the protected columns.
    groups : Groups
        The protected groups of `frame`.

    Returns
    -------
    dict
        For each such column's name, the name of its attribute. Empty if no attribute has probabilities.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> tract, surname = rng.normal(0, 2, (2, 5000))
    >>> p = 1 / (1 + np.exp(tract + surname))
    >>> frame = pd.DataFrame({"a": p, "b": 1 - p, "tract": tract, "income": rng.normal(rng.random(5000) < p)})
    >>> find_geography(frame, Groups.of(frame, [{"feature": "race", "probabilities": {"A": "a", "B": "b"}}]))
    {'tract': 'race'}
    """
    if groups.membership is None:
        return {}
    levels = groups.levels[groups.membership.codes]  # Of shape (rows, possible groups, attributes).
    attribute_index = int((levels[:, 0] != levels[:, 1]).any(axis=0).argmax())
    known_rows = np.flatnonzero(levels[:, 0, attribute_index] != UNKNOWN)
    rows = known_rows[sample_row_indices(len(known_rows), _GEOGRAPHY_SAMPLE_SIZE)]
    probabilities = groups.membership.probabilities[rows]
    inverse_gram = np.linalg.pinv(probabilities.T @ probabilities, hermitian=True)
    shares = (
        probabilities @ inverse_gram * probabilities.sum(axis=0)
    )  # Their mean over a subset estimates it.

    features = drop_protected_columns(frame, groups)
    cells, kinds = encode_cells(features.take(rows))
    return {
        name: groups.attributes[attribute_index].name
        for name, column, kind in zip(features.columns, cells, kinds, strict=True)
        if any(_has_negative_share(shares[tail]) for tail in _iter_tails(column, kind, probabilities))
    }


def _iter_tails(column: np.ndarray, kind: str, probabilities: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the rows in both tails of a column, for each of `_TAIL_FRACTIONS`. Ties stay together."""
    if kind == "category":
        # Half of the rows order the categories by each group's mean probability. The others are tested.
        codes, half = np.unique(column, return_inverse=True)[1], len(column) // 2
        sizes = np.bincount(codes[:half], minlength=codes.max() + 1)
        rows = np.arange(half, len(column))
        orderings = [
            ((np.bincount(codes[:half], group[:half], len(sizes)) + group.mean()) / (sizes + 1))[codes[half:]]
            for group in probabilities.T
        ]
    else:
        rows = np.flatnonzero(column != MISSING)
        orderings = [column[rows]]
    for values in orderings if len(rows) >= _MIN_TAIL_ROW_COUNT else ():
        for signed_values in values, -values:
            for threshold in np.unique(np.quantile(signed_values, _TAIL_FRACTIONS, method="lower")):
                yield rows[signed_values <= threshold]


def _has_negative_share(shares: np.ndarray) -> bool:
    if len(shares) < _MIN_TAIL_ROW_COUNT:
        return False
    upper_bounds = shares.mean(axis=0) + _SHARE_STANDARD_ERRORS * shares.std(axis=0) / np.sqrt(len(shares))
    return bool((upper_bounds < _MIN_POSSIBLE_SHARE).any())

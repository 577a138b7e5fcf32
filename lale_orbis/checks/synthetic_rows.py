"""Detect the output of `lale-orbis repair`, whose synthetic rows must never be used to test a model.

A synthetic row has two real parents: it interpolates between them, or takes each value from one of them.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view

from ..utils.columns import MISSING, compute_category_codes, count_changes, encode_cells, sample_row_indices

_MIN_ROW_COUNT = 10
_MAX_COLUMNS_PER_KIND = 16
_MIN_RETAINED_VALUE_COUNT = 10
_MAX_GROUP_COUNT = 20
_CYCLE_PATTERN_LENGTH = 40
_MAX_CYCLE_LENGTH = 50_000
# If the flagged rows are not the last ones, only small tables and the last flag columns are tested.
_MAX_SHUFFLED_ROW_COUNT, _MAX_SHUFFLED_FLAG_COUNT = 50_000, 2


@dataclass(frozen=True)
class _ParentTest:
    """The size and the thresholds of a test that flagged rows have parents more often than real rows."""

    row_count: int
    first_parent_count: int  # The number of nearest neighbors that are tried as the first parent.
    second_parent_count: int
    min_excess: float  # Of the fraction of rows with parents, over that of the real rows.
    min_z_score: float


_SCREENING_TEST = _ParentTest(
    50, first_parent_count=3, second_parent_count=60, min_excess=0.05, min_z_score=0
)
_FULL_TEST = _ParentTest(150, first_parent_count=8, second_parent_count=200, min_excess=0.1, min_z_score=4.2)


def find_repair_mark(frame: pd.DataFrame) -> Hashable | None:
    """Find the boolean column that flags the synthetic rows of a repaired table, whatever its name.

    The flagged rows have two unflagged parents far more often than the unflagged rows near them do. If the
    columns are too coarse to show that, the order in which `repair` writes its rows is the evidence.

    Parameters
    ----------
    frame : DataFrame
        The table.

    Returns
    -------
    hashable or None
        The column's name, or None if there is no such column.

    Examples
    --------
    >>> real = np.random.default_rng(0).normal(size=(200, 3))
    >>> real = real[np.argsort(real[:, 0])] * [100, 1, 1]
    >>> table = pd.DataFrame(np.vstack([real, 0.8 * real[:-1] + 0.2 * real[1:]]))
    >>> find_repair_mark(table.assign(generated=table.index >= 200))
    'generated'
    """
    # `repair` appends its column, so the last flag is tested first.
    for index, (name, is_flagged) in enumerate(reversed(_extract_flags(frame).items())):
        if min(is_flagged.sum(), (~is_flagged).sum()) < _MIN_ROW_COUNT:
            continue
        are_last = bool(is_flagged[is_flagged.argmax() :].all())
        is_tested = are_last or (index < _MAX_SHUFFLED_FLAG_COUNT and len(frame) <= _MAX_SHUFFLED_ROW_COUNT)
        if is_tested and _are_synthetic(frame.drop(columns=[name]), is_flagged, are_last):
            return name
    return None


def _extract_flags(frame: pd.DataFrame) -> dict[Hashable, np.ndarray]:
    """Return the columns that hold both true and false and nothing else, as booleans or as text."""
    flags = {}
    for name, dtype, first_cell in zip(
        frame.columns, frame.dtypes, frame[:1].to_numpy(object)[0], strict=True
    ):
        if dtype.kind in "bOU" and str(first_cell).lower() in ("true", "false"):
            codes, values = pd.factorize(frame[name], use_na_sentinel=False)
            texts = [str(value).lower() for value in values[:3]]
            if sorted(texts) == ["false", "true"]:
                flags[name] = codes == texts.index("true")
    return flags


def _are_synthetic(frame: pd.DataFrame, is_flagged: np.ndarray, are_last: bool) -> bool:
    rows = np.flatnonzero(is_flagged)[sample_row_indices(int(is_flagged.sum()), _FULL_TEST.row_count)]
    finder = _ParentFinder(frame[_select_finest_columns(frame.take(rows))], np.flatnonzero(~is_flagged))
    has_repair_order = are_last and _has_repair_order(frame, is_flagged)
    if finder.numbers.size == 0:
        return has_repair_order
    if has_repair_order:
        neighbors = finder.find_neighbors(rows, _FULL_TEST.second_parent_count)
        return bool(finder.have_parents(rows, neighbors, _FULL_TEST.first_parent_count).mean() >= 0.2)
    return all(_run_parent_test(finder, rows, test) for test in (_SCREENING_TEST, _FULL_TEST))


def _select_finest_columns(frame: pd.DataFrame) -> list[Hashable]:
    """Select the numeric and the categorical columns with the most distinct values."""
    cells, kinds = encode_cells(frame)
    value_counts = np.array([len(np.unique(column[column != MISSING])) for column in cells])
    order = [index for index in np.argsort(-value_counts, kind="stable") if value_counts[index] > 0]
    numeric = [index for index in order if kinds[index] == "number"]
    categorical = [index for index in order if kinds[index] == "category"]
    return frame.columns[numeric[:_MAX_COLUMNS_PER_KIND] + categorical[:_MAX_COLUMNS_PER_KIND]].tolist()


class _ParentFinder:
    """Find the possible parents of rows among `real_rows`, by the distance that `repair` uses."""

    def __init__(self, frame: pd.DataFrame, real_rows: np.ndarray) -> None:
        cells, kinds = encode_cells(frame)
        numbers = np.where(cells == MISSING, np.nan, cells)[kinds == "number"]
        varies = np.fmax.reduce(numbers[:, real_rows], axis=1) > np.fmin.reduce(numbers[:, real_rows], axis=1)
        self.real_rows = real_rows
        self.numbers = numbers[varies].T
        self.codes = cells[kinds == "category"].astype(np.float32)
        real_numbers = self.numbers[real_rows]
        mean, scale = np.nanmean(real_numbers, axis=0), np.nanstd(real_numbers, axis=0)
        self.points = np.nan_to_num((self.numbers - mean) / scale)
        is_integer = (np.nan_to_num(real_numbers[:1000]) % 1 == 0).all(axis=0)
        self.tolerances = np.where(is_integer, 0.999, 1e-5 * scale)  # The rounding error in each column.

    def find_neighbors(self, rows: np.ndarray, count: int) -> np.ndarray:
        """For each row, return the `count` nearest real rows other than itself, nearest first."""
        points, codes = self.points[self.real_rows], np.ascontiguousarray(self.codes[:, self.real_rows])
        squared_norms, count = np.square(points).sum(axis=1), min(count, len(points) - 1)
        neighbors = []
        for row in rows:
            mismatch_counts = (codes != self.codes[:, [row]]).sum(axis=0, dtype=np.uint8)
            distances = squared_norms - 2 * (points @ self.points[row]) + mismatch_counts
            distances[self.real_rows == row] = np.inf
            nearest = np.argpartition(distances, count - 1)[:count]
            neighbors.append(nearest[np.argsort(distances[nearest])])
        return self.real_rows[np.array(neighbors)]

    def select_distinct_rows(self, rows: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that differ numerically from all their `count` neighbors, and those neighbors."""
        neighbors = self.find_neighbors(rows, count)
        is_distinct = ~np.all(self._compare_numbers(rows, neighbors), axis=2).any(axis=1)
        return rows[is_distinct], neighbors[is_distinct]

    def have_parents(self, rows: np.ndarray, neighbors: np.ndarray, first_parent_count: int) -> np.ndarray:
        """Return a mask of the rows that interpolate two neighbors, or take each number from one of them."""
        child = self.numbers[rows][:, None, None]
        first = self.numbers[neighbors[:, :first_parent_count]][:, :, None]
        second = self.numbers[neighbors][:, None]
        offset, direction = child - first, second - first
        is_missing = np.isnan(offset + direction)
        is_comparable = is_missing.mean(axis=-1) <= 0.5
        is_crossover = ((child == first) | (child == second) | is_missing).all(axis=-1)

        # Each column allows an interval of interpolation weights, and these intervals must intersect.
        with np.errstate(divide="ignore", invalid="ignore"):
            bounds = (offset - self.tolerances) / direction, (offset + self.tolerances) / direction
        min_weight = np.fmax.reduce(np.minimum(*bounds), axis=-1, initial=0)
        max_weight = np.fmin.reduce(np.maximum(*bounds), axis=-1, initial=1)
        return np.any((is_crossover | (min_weight <= max_weight)) & is_comparable, axis=(1, 2))

    def are_follow_up_records(self, rows: np.ndarray, neighbors: np.ndarray) -> bool:
        """A person's later rows retain some exact values of the first, unlike synthetic rows."""
        is_equal = self._compare_numbers(rows, neighbors)
        best_matches = is_equal[np.arange(len(rows)), is_equal.sum(axis=2).argmax(axis=1)]
        retained_columns = self.numbers[rows].T[best_matches.mean(axis=0) >= 0.95]
        min_value_count = max(len(rows) / 3, _MIN_RETAINED_VALUE_COUNT)
        return any(len(np.unique(column)) > min_value_count for column in retained_columns)

    def _compare_numbers(self, rows: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
        numbers = self.numbers[rows][:, None]
        return (self.numbers[neighbors] == numbers) | np.isnan(numbers)


def _run_parent_test(finder: _ParentFinder, flagged_rows: np.ndarray, test: _ParentTest) -> bool:
    """Return whether `flagged_rows` have parents significantly more often than the nearest real rows."""
    rows, neighbors = finder.select_distinct_rows(flagged_rows[: test.row_count], test.second_parent_count)
    if len(rows) < _MIN_ROW_COUNT:
        return False
    has_parents = finder.have_parents(rows, neighbors, test.first_parent_count)
    rate = has_parents.mean()
    if rate < test.min_excess or finder.are_follow_up_records(rows[has_parents], neighbors[has_parents]):
        return False

    control_rows, neighbors = finder.select_distinct_rows(neighbors[:, 0], test.second_parent_count)
    if len(control_rows) < _MIN_ROW_COUNT:
        return False
    control_rate = finder.have_parents(control_rows, neighbors, test.first_parent_count).mean()
    pooled_rate = (rate + control_rate) / 2
    standard_error = np.sqrt(pooled_rate * (1 - pooled_rate) * (1 / len(rows) + 1 / len(control_rows)))
    return bool(rate - control_rate >= max(test.min_excess, test.min_z_score * standard_error))


def _has_repair_order(frame: pd.DataFrame, is_flagged: np.ndarray) -> bool:
    """Return whether the flagged rows, but not the others, are in the order in which `repair` writes."""
    for _, column in frame.items():
        codes, values = compute_category_codes(column)
        real_codes, flagged_codes = codes[~is_flagged], codes[is_flagged]
        if _is_cyclic(flagged_codes) and not _is_cyclic(real_codes):
            return True
        if len(values) <= _MAX_GROUP_COUNT and _is_sorted_by_group(flagged_codes, real_codes):
            return True
    return False


def _is_cyclic(codes: np.ndarray) -> bool:
    """`repair` cycles through the first parents, so the last values of a protected column occur earlier."""
    history, pattern = codes[-_MAX_CYCLE_LENGTH:], codes[-_CYCLE_PATTERN_LENGTH:]
    if len(history) < 2 * _CYCLE_PATTERN_LENGTH or count_changes(pattern) < _CYCLE_PATTERN_LENGTH * 0.7:
        return False
    return bool((sliding_window_view(history[:-1], _CYCLE_PATTERN_LENGTH) == pattern).all(axis=1).any())


def _is_sorted_by_group(flagged_codes: np.ndarray, real_codes: np.ndarray) -> bool:
    """`repair` writes one intersection after another, even if the real rows are shuffled."""
    for code in np.unique(flagged_codes):
        in_flagged, in_real = flagged_codes == code, real_codes == code
        is_real_shuffled = count_changes(in_real) > _estimate_shuffled_changes(in_real) / 2
        if is_real_shuffled and 0 < count_changes(in_flagged) <= _estimate_shuffled_changes(in_flagged) / 10:
            return True
    return False


def _estimate_shuffled_changes(mask: np.ndarray) -> float:
    return float(2 * mask.sum() * (1 - mask.mean()))

"""Distinguish identifier columns, such as account numbers, from measurements, such as prices.

`distinct` always holds the sorted distinct values of a numeric column.
"""

import re
from collections.abc import Hashable
from typing import Literal

import numpy as np
import pandas as pd

from ..files.parsing import DATE_PATTERN, DIGIT_CODE_PATTERN, is_number
from ..utils.columns import (
    MISSING,
    compute_category_codes,
    compute_correlation,
    compute_ranks,
    convert_to_floats,
    encode_cells,
    infer_column_kind,
    sample_row_indices,
)

MIN_VALUE_COUNT = 20
SAMPLE_SIZE = 100_000
_MIN_LONG_NUMBER = 1e6  # Smaller numbers are identifiers only if they are serial numbers.
_MIN_SHAPE_VALUE_COUNT = 100
_MAX_CODE_LENGTH = 6

_PRETEST_SIZE = 1000
_MIN_WORD_COUNT = 3
_WORD_PATTERN = re.compile(r"(?<!\S)[^\W\d_]|[\u3040-\u9fff]{3}")  # The latter scripts have no spaces.

type _Role = Literal["identifier", "text", "feature", "ambiguous"]


def classify_columns(frame: pd.DataFrame, outcomes: np.ndarray) -> dict[Hashable, _Role]:
    """Return each column's role. "text" is free text, and "ambiguous" may be identifiers or amounts."""
    if len(frame) > SAMPLE_SIZE:
        rows = np.sort(sample_row_indices(len(frame), SAMPLE_SIZE))
        frame, outcomes = frame.take(rows), outcomes[rows]
    return {name: classify_column(column, outcomes, frame) for name, column in frame.items()}


def is_measurement(column: pd.Series, outcomes: np.ndarray) -> bool:
    """Return whether a column that distinguishes persons also describes them, as an exact income does.

    Parameters
    ----------
    column : Series
        The values.
    outcomes : ndarray
        Each row's encoded label.

    Returns
    -------
    bool

    Examples
    --------
    >>> is_measurement(pd.Series(np.repeat(np.arange(200), 2)), np.tile([0, 0, 1, 1], 100))
    False
    """
    kind = infer_column_kind(column)
    if kind != "number":
        return kind == "date"
    numbers = convert_to_floats(column)
    known_rows = np.flatnonzero(np.isfinite(numbers))
    distinct, first_rows = np.unique(numbers[known_rows], return_index=True)
    if len(distinct) < MIN_VALUE_COUNT or _are_fractional_or_rounded(distinct):
        return True
    if len(distinct) > 0.5 * _count_possible_values(distinct):
        return False
    if np.median(distinct) >= _MIN_LONG_NUMBER and _has_stride(distinct):
        return False
    return _classify_shape(distinct) == "tailed" or _are_correlated(
        distinct, outcomes[known_rows[first_rows]]
    )


def classify_column(column: pd.Series, outcomes: np.ndarray, frame: pd.DataFrame | None = None) -> _Role:
    """Classify one column. If it is a column of `frame`, the other columns are further evidence."""
    kind = infer_column_kind(column)
    if kind == "date":
        return "feature"
    if kind == "category":
        if not _is_mostly_distinct_text(column) or _is_measurement_text(column):
            return "feature"
        word_counts = [len(_WORD_PATTERN.findall(str(value))) for value in column.dropna().unique()[:1000]]
        return "text" if np.median(word_counts) >= _MIN_WORD_COUNT else "identifier"

    numbers = convert_to_floats(column)
    distinct, row_count = np.unique(numbers[np.isfinite(numbers)]), np.count_nonzero(~np.isnan(numbers))
    if len(distinct) < max(MIN_VALUE_COUNT, 0.2 * row_count) or (distinct % 1).any():
        return "feature"
    if _are_serial_numbers(distinct, int(row_count)):
        return "identifier"
    if distinct[0] < 0 or np.median(distinct) < _MIN_LONG_NUMBER or _are_fractional_or_rounded(distinct):
        return "feature"
    other_columns = pd.DataFrame(index=column.index) if frame is None else frame.drop(columns=[column.name])
    return _classify_long_numbers(numbers, distinct, other_columns, outcomes)


def _is_mostly_distinct_text(column: pd.Series) -> bool:
    if len(column) > 10 * _PRETEST_SIZE:  # A sample rules out most columns.
        codes, values = compute_category_codes(column.take(sample_row_indices(len(column), _PRETEST_SIZE)))
        if 10 * len(values) < np.count_nonzero(codes >= 0):
            return False
    codes, values = compute_category_codes(column)
    if (row_count := np.count_nonzero(codes >= 0)) < MIN_VALUE_COUNT:
        return False
    if len(values) > 0.9 * row_count:
        return True
    if len(values) <= max(0.5 * len(column), 100):
        return False
    # Short codes, such as diagnoses or postal codes, are this varied only because the table is small.
    return bool(np.median([len(str(value)) for value in values[:1000]]) > _MAX_CODE_LENGTH)


def _is_measurement_text(column: pd.Series) -> bool:
    """Return whether most strings are amounts or dates, which the preparation rejects with a remedy.

    Integers are codes if they have one length or leading zeros, or are serial numbers.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    texts = column.dropna().astype("str").str.strip()
    integers = texts[texts.str.fullmatch(r"[0-9]+")]
    if len(integers) > 0.9 * len(texts):
        is_code = integers.str.len().nunique() == 1 or integers.str.fullmatch(DIGIT_CODE_PATTERN).any()
        return not (is_code or _are_serial_numbers(np.unique(integers.astype(float)), len(integers)))
    sample = texts[:1000]
    return bool((is_number(sample, words_as_units=False) | sample.str.fullmatch(DATE_PATTERN)).mean() > 0.9)


def _classify_long_numbers(
    numbers: np.ndarray, distinct: np.ndarray, other_columns: pd.DataFrame, outcomes: np.ndarray
) -> _Role:
    """Classify by the shape of the distribution, and by correlations with the outcome and other columns."""
    shape = _classify_shape(distinct)
    if _has_stride(distinct):
        return "ambiguous" if shape == "tailed" else "identifier"
    if shape == "tailed":
        return "feature"

    rows = np.flatnonzero(np.isfinite(numbers))
    rows = rows[sample_row_indices(len(rows), 5_000)]
    numbers, (cells, kinds) = numbers[rows], encode_cells(other_columns.take(rows))
    if any(_are_correlated(numbers, other) for other in [outcomes[rows], *cells[kinds == "number"]]):
        # Identifiers that are assigned over time are correlated with anything else that has a trend.
        ranks, time_ranks = compute_ranks(numbers), map(compute_ranks, [rows, *cells[kinds == "date"]])
        has_trend = any(abs(compute_correlation(ranks, times)) > 0.9 for times in time_ranks)
        return "ambiguous" if has_trend or shape == "clustered" else "feature"
    return "identifier" if shape != "unknown" and len(distinct) >= _MIN_SHAPE_VALUE_COUNT else "ambiguous"


def _compute_step(distinct: np.ndarray) -> int:
    """Return the greatest common divisor of the differences, or 1 if floats do not hold them exactly."""
    return int(np.gcd.reduce(np.diff(distinct).astype(np.int64))) if np.abs(distinct).max() < 2**53 else 1


def _count_possible_values(distinct: np.ndarray) -> float:
    return float(np.ptp(distinct) / _compute_step(distinct) + 1)


def _are_serial_numbers(distinct: np.ndarray, row_count: int) -> bool:
    """Return whether there are far fewer collisions than any distribution over this range would give."""
    min_expected_count = row_count**2 / (2 * _count_possible_values(distinct))  # For the uniform one.
    collision_count = row_count - len(distinct)
    return min_expected_count >= 8 and collision_count <= min(min_expected_count / 10, row_count / 20)


def _has_stride(distinct: np.ndarray) -> bool:
    """Return whether most values are spaced by a step such as 3 or 37, which rounding does not explain."""
    if np.abs(distinct).max() >= 2**53:
        return False

    def are_mostly_congruent(modulus: int) -> bool:
        return bool(np.unique(distinct % modulus, return_counts=True)[1].max() >= 0.85 * len(distinct))

    if are_mostly_congruent(4) or are_mostly_congruent(5):
        return False
    return _compute_step(distinct) > 2 or any(map(are_mostly_congruent, (3, 7, 11)))


def _are_fractional_or_rounded(distinct: np.ndarray) -> bool:
    return bool((distinct % 1).any() or (distinct % 100 == 0).mean() > 0.25)


def _classify_shape(distinct: np.ndarray) -> Literal["tailed", "uniform", "clustered", "unknown"]:
    """Amounts have an upper tail. Assigned numbers fill one range uniformly, or several ranges."""
    if len(distinct) >= 500:
        gaps = np.diff(np.quantile(distinct, np.linspace(0.05, 0.95, 19)))
        min_gap_below, min_gap_above = np.minimum.accumulate(gaps), np.minimum.accumulate(gaps[::-1])[::-1]
        if (gaps > (2 + 45 / np.sqrt(len(distinct))) * np.maximum(min_gap_below, min_gap_above)).any():
            return "clustered"
    low, middle_low, middle_high, high = np.quantile(distinct, [0.01, 0.2, 0.8, 0.99])
    # Each tail's length relative to the middle: 0.32 for a uniform distribution, and 0.88 for a normal one.
    lower_tail, upper_tail = np.array([middle_low - low, high - middle_high]) / (middle_high - middle_low)
    margin = 2 / np.sqrt(len(distinct))
    if upper_tail > 0.9 + margin or (upper_tail > 0.45 + margin and lower_tail + upper_tail > 1.05 + margin):
        return "tailed"
    return "uniform" if max(lower_tail, upper_tail) < 0.36 + margin else "unknown"


def _are_correlated(numbers: np.ndarray, other: np.ndarray) -> bool:
    """Return whether the rank correlation is significant, counting each distinct number once."""
    rows = np.flatnonzero(other != MISSING)
    rows = rows[np.unique(numbers[rows], return_index=True)[1]]
    if len(rows) < MIN_VALUE_COUNT:
        return False
    correlation = compute_correlation(compute_ranks(numbers[rows]), compute_ranks(other[rows]))
    return bool(abs(correlation) >= max(0.05, 3.7 / np.sqrt(len(rows))))

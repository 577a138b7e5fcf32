"""Parse the raw columns of a frame into floats or factorized categories.

Categories that are ordered bands, such as "<20%", "20%-<30%", "42" and "60+", can be parsed into numbers.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from ..utils.columns import compute_category_codes, convert_to_floats, normalize_category
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import describe_invalid_cells

_NUMBER = r"[$€£¥₹]? ?(\d{1,3}(?:,\d{3})+|[1-9]\d*(?:\.\d+)?|0(?:\.\d+)?) ?[%€]?"
_UNIT = r"(?: ?(?:years?|months?|weeks?|days?|hours?))?"
SINGLE_VALUE_PATTERN = re.compile(_NUMBER + _UNIT)
CLOSED_BAND_PATTERN = re.compile(rf"[\[(]?{_NUMBER} ?(?:-|\u2013|to|, ) ?<?=? ?{_NUMBER}[\])]?{_UNIT}")
UPPER_BOUND_PATTERN = re.compile(rf"(?:<=?|≤|under|below|less than|up to) ?{_NUMBER}{_UNIT}")
LOWER_BOUND_PREFIX_PATTERN = re.compile(rf"(?:>=?|≥|over|above|more than) ?{_NUMBER}{_UNIT}")
LOWER_BOUND_SUFFIX_PATTERN = re.compile(
    rf"{_NUMBER}{_UNIT} ?(?:\+|(?:or|and) (?:more|over|above|older)){_UNIT}"
)
MAX_OPEN_BAND_OFFSET = 0.5
_MAX_NON_BAND_COUNT = 1  # Such as "Exempt", which is then treated as missing.
_MAX_BAND_COUNT = 1000
_MAX_SMALL_FRAME_ROWS = 20
_MAX_UNPARSED_TEXT_COUNT = 3


@dataclass
class FactorizedColumn:
    """A column as its distinct `values` and each row's index into them, which is -1 if missing."""

    indices: np.ndarray
    values: list

    @classmethod
    def from_series(cls, column: pd.Series) -> Self:
        indices, values = compute_category_codes(column)
        return cls(indices, values.tolist())

    def compute_keys(self, key_function: Callable[[Any], str] = normalize_category) -> list[str]:
        """Return each value's key, followed by "", which the index -1 selects."""
        return [*map(key_function, self.values), ""]


type ParsedColumn = FactorizedColumn | np.ndarray


def parse_column(column: pd.Series, kind: str) -> ParsedColumn:
    if kind == "category":
        return FactorizedColumn.from_series(column)
    if column.dtype.kind == "O":  # In a record, blank text stands for a missing number or date.
        column = column.astype(object).mask([isinstance(cell, str) and not cell.strip() for cell in column])
    return convert_to_floats(column, kind)


def parse_columns(frame: pd.DataFrame, kinds: list[str]) -> Iterator[ParsedColumn]:
    if len(frame) > _MAX_SMALL_FRAME_ROWS:
        return (parse_column(column, kind) for (_, column), kind in zip(frame.items(), kinds, strict=True))
    cells = frame.to_numpy(dtype=object)
    return (parse_small_column(frame, cells, index, kind) for index, kind in enumerate(kinds))


def parse_small_column(frame: pd.DataFrame, cells: np.ndarray, index: int, kind: str) -> ParsedColumn:
    """Parse from `cells`, the frame as an object array. With few rows, creating a Series would dominate."""
    with suppress(TypeError, ValueError):  # `parse_column` raises a more specific error.
        if kind == "number":
            return cells[:, index].astype(float)
        if kind == "category":
            index_by_value: dict[Any, int] = {}
            indices = [
                -1 if is_missing else index_by_value.setdefault(value, len(index_by_value))
                for value, is_missing in zip(
                    cells[:, index].tolist(), pd.isna(cells[:, index]).tolist(), strict=True
                )
            ]
            return FactorizedColumn(np.array(indices), list(index_by_value))
    return parse_column(frame.iloc[:, index], kind)


def _parse_bounds(key: str) -> tuple[float, float] | None:
    """Return a band's lower and upper bound, or None if `key` is neither a band nor a number."""
    lower_bound_patterns = LOWER_BOUND_PREFIX_PATTERN, LOWER_BOUND_SUFFIX_PATTERN
    for pattern in SINGLE_VALUE_PATTERN, CLOSED_BAND_PATTERN, UPPER_BOUND_PATTERN, *lower_bound_patterns:
        if match := pattern.fullmatch(key):
            numbers = [float(text.replace(",", "")) for text in match.groups()]
            low = -np.inf if pattern is UPPER_BOUND_PATTERN else numbers[0]
            high = np.inf if pattern in lower_bound_patterns else numbers[-1]
            return (low, high) if low <= high else None
    return None


def has_ordered_bands(column: FactorizedColumn) -> bool:
    """Return whether the values are disjoint bands on one scale. Hyphenated codes overlap, so are not."""
    if len(column.values) > _MAX_BAND_COUNT:
        return False
    intervals, non_band_count = [], 0
    for key in set(column.compute_keys()) - {""}:
        if bounds := _parse_bounds(key):
            intervals.append(bounds)
        elif (non_band_count := non_band_count + 1) > _MAX_NON_BAND_COUNT:
            return False
    bands = sorted({(low, high) for low, high in intervals if low < high})
    are_disjoint = all(high <= next_low for (_, high), (next_low, _) in pairwise(bands))
    return len(intervals) >= 3 and bool(bands) and are_disjoint


def parse_band(key: str) -> float:
    """Return a band's midpoint, a number just past the bound of an open band, or NaN for other text.

    >>> [parse_band(key) for key in ("<20%", "20%-<30%", "42", ">60%")]
    [19.5, 25.0, 42.0, 60.5]
    """
    low, high = _parse_bounds(key) or (np.nan, np.nan)
    if low == -np.inf:
        return high - min(MAX_OPEN_BAND_OFFSET, high / 20 or MAX_OPEN_BAND_OFFSET)
    if high == np.inf:
        return low + min(MAX_OPEN_BAND_OFFSET, low / 20 or MAX_OPEN_BAND_OFFSET)
    return (low + high) / 2


def parse_bands(column: FactorizedColumn) -> np.ndarray:
    return np.array([parse_band(key) for key in column.compute_keys()])[column.indices]


def check_categorical_dtype(column: pd.Series, max_count: int) -> None:
    """Raise ValueError if over `max_count` values are numbers or dates that would become rare categories."""
    values = column.dropna().unique().tolist()
    word_count = sum(isinstance(value, str) and not re.search(r"\d", value) for value in values[:max_count])
    if word_count > _MAX_UNPARSED_TEXT_COUNT and not any(isinstance(value, Real) for value in values):
        return
    from ..files.parsing import DATE_PATTERN, DIGIT_CODE_PATTERN, is_number  # Not needed for prediction.

    texts = pd.Series([value for value in values if isinstance(value, str)][: 20 * max_count], dtype="str")
    texts = texts.str.normalize("NFKC").str.strip()
    if not isinstance(column.dtype, pd.CategoricalDtype):
        is_numeric = is_number(texts, words_as_units=False)
        date_texts = texts.where(texts.str.fullmatch(DATE_PATTERN))
        is_date = pd.to_datetime(date_texts, format="mixed", errors="coerce", utc=True).notna()
        digits = texts[is_numeric].str.replace(" ", "")
        are_codes = digits.str.fullmatch(DIGIT_CODE_PATTERN).any() or (
            digits.str.isdigit().all() and digits.str.len().nunique() == 1
        )
        for kind, is_parsed in ("numbers", is_numeric & (not are_codes)), ("dates", is_date):
            if is_parsed.sum() > max_count and (~is_parsed).sum() <= _MAX_UNPARSED_TEXT_COUNT:
                others = "" if is_parsed.all() else f", and also {_describe_texts(column, texts[~is_parsed])}"
                raise ParameterError(
                    f"Column {column.name!r} holds {kind} as text{others}. "
                    f"Store them as {kind}, or leave the column out. If they are codes, name it in ",
                    Parameter("categorical_features"),
                    ".",
                )
    if len(texts) and sum(isinstance(value, Real) for value in values) > max_count:
        raise ValueError(
            f"Column {column.name!r} holds numbers, but also {_describe_texts(column, texts)}. "
            "Replace that text with NaN, for example with pandas.to_numeric(errors='coerce')."
        )


def _describe_texts(column: pd.Series, normalized_texts: pd.Series) -> str:
    cells = column.astype(str).str.normalize("NFKC").str.strip()
    return describe_invalid_cells(column, cells.isin(normalized_texts))

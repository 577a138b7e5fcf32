"""Find calendar columns: dates that record when a row was observed, unlike a person's birth date.

Every future row lies outside their training range, so a model must not use them as features.
"""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd

from ..utils.columns import convert_to_floats, infer_column_kind, is_numpy_number, sample_row_indices

_SAMPLE_SIZE = 5_000
_SECONDS_PER_YEAR = 365.25 * 24 * 3600
_MIN_YEAR, _MAX_YEAR = 1900, 2100
# The span in years from which a date describes the person: by itself, or if it precedes another date.
_MIN_PERSONAL_SPAN, _MIN_PRECEDING_SPAN = 15, 3
_PERIOD_PATTERN = re.compile(r"(\d{4})(?:[-/](0[1-9]|1[0-2])(?:[-/](\d\d)(?:[ T]\d\d:.*)?)?|[- ]?Q([1-4]))")


def find_calendar_columns(frame: pd.DataFrame) -> list[Hashable]:
    """Find the dates that record when a row was observed, including numbers such as 2024 or 202407.

    A date is not reported if it describes the person: if it spans many years, as birth dates do, or if it
    precedes another of the row's dates and has a much wider span.

    Parameters
    ----------
    frame : DataFrame
        The table.

    Returns
    -------
    list
        The names of the columns.

    Examples
    --------
    >>> find_calendar_columns(pd.DataFrame({"born": range(1950, 2000), "applied": [202311, 202312] * 25}))
    ['applied']
    """
    if len(frame) > _SAMPLE_SIZE:
        frame = frame.take(np.sort(sample_row_indices(len(frame), _SAMPLE_SIZE)))
    dates = _convert_columns(frame, _find_candidate_columns(frame))
    dates = {name: years for name, years in dates.items() if not np.isnan(years).all()}
    spans = {name: float(np.ptp(np.nanquantile(years, [0.02, 0.98]))) for name, years in dates.items()}
    return [name for name in dates if not _is_personal_date(name, dates, spans)]


def extract_row_times(frame: pd.DataFrame) -> dict[Hashable, np.ndarray]:
    """For each calendar column, return each row's time in fractional years, or NaN where it has none."""
    return _convert_columns(frame, find_calendar_columns(frame))


def _find_candidate_columns(frame: pd.DataFrame) -> list[Hashable]:
    """Exclude booleans, durations, and numeric columns with small values in the first rows."""
    dtypes = frame.dtypes.tolist()
    is_candidate = np.array([dtype.kind not in "bm" for dtype in dtypes], dtype=bool)
    numeric_indices = np.flatnonzero([is_numpy_number(dtype) for dtype in dtypes])
    first_rows = frame.iloc[:50].take(numeric_indices, axis=1).to_numpy(dtype=float)
    is_candidate[numeric_indices] = ~((first_rows > 0) & (first_rows < _MIN_YEAR)).any(axis=0)
    return frame.columns[is_candidate].tolist()


def _convert_columns(frame: pd.DataFrame, names: list[Hashable]) -> dict[Hashable, np.ndarray]:
    """Convert those of `names` that hold dates to fractional years. A sentinel such as 9999 becomes NaN."""
    return {
        name: np.where((years >= _MIN_YEAR) & (years <= _MAX_YEAR), years, np.nan)
        for name in names
        if (years := _convert_to_years(frame[name])) is not None
    }


def _convert_to_years(column: pd.Series) -> np.ndarray | None:
    kind = infer_column_kind(column)
    if kind == "date":
        return 1970 + convert_to_floats(column, kind) / _SECONDS_PER_YEAR
    if kind == "number":
        return _decode_numeric_dates(convert_to_floats(column))
    first_cell = column.iloc[0]
    if pd.notna(first_cell) is True and not _PERIOD_PATTERN.fullmatch(str(first_cell)):
        return None
    codes, texts = pd.factorize(column.astype("str"))
    years = []
    for text in texts:
        if not (match := _PERIOD_PATTERN.fullmatch(text)):
            return None
        year, month, day, quarter = match.groups()
        months = int(month) - 1 + (int(day or 1) - 1) / 31 if month else 3 * (int(quarter) - 1)
        years.append(int(year) + months / 12)
    return np.append(years, np.nan)[codes]


def _decode_numeric_dates(numbers: np.ndarray) -> np.ndarray | None:
    """Decode integers as yyyy, yyyymm, yyyymmdd or Unix time, if all of them have one of these formats."""
    is_known = np.isfinite(numbers) & (numbers > 0)
    values, years = numbers[is_known], np.full(len(numbers), np.nan)
    if len(values) < len(numbers) / 2 or np.ptp(values) == 0 or (values % 1).any():
        return None
    if _are_between(values, 1e12, 2.2e12):  # Milliseconds.
        values = values / 1000
    if _are_between(values // 10_000, _MIN_YEAR, _MAX_YEAR) and _are_between(values % 100, 1, 31):
        values = values // 100
    if _are_between(values, _MIN_YEAR, _MAX_YEAR):
        years[is_known] = values
    elif _are_between(values // 100, _MIN_YEAR, _MAX_YEAR) and _are_between(values % 100, 1, 12):
        years[is_known] = values // 100 + (values % 100 - 1) / 12
    elif _are_between(values, 1e9, 2.2e9):  # Seconds, from 2001 to 2039.
        years[is_known] = 1970 + values / _SECONDS_PER_YEAR
    return years


def _are_between(values: np.ndarray, low: float, high: float) -> bool:
    return bool(low <= values.min() and values.max() <= high)


def _is_personal_date(
    name: Hashable, dates: dict[Hashable, np.ndarray], spans: dict[Hashable, float]
) -> bool:
    if spans[name] >= _MIN_PERSONAL_SPAN:
        return True
    if spans[name] < _MIN_PRECEDING_SPAN:
        return False
    # A constant date is that of the export, which calendar dates precede too.
    narrower = [other for other in dates if 0 < spans[other] <= spans[name] / 2]
    return any(_is_mostly_before(dates[name], dates[other]) for other in narrower)


def _is_mostly_before(years: np.ndarray, other_years: np.ndarray) -> bool:
    lags = other_years - years
    lags = lags[~np.isnan(lags)]
    return len(lags) >= len(years) / 2 and bool((lags >= 0).mean() >= 0.8)

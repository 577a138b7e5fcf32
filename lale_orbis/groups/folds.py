"""Compute the rows of cross-validation folds and holdout samples: stratified, or in order of time.

`strata` is the result of `Groups.encode_intersections`, and `people` that of `encode_person_ids`.
"""

from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from ..utils.columns import convert_to_floats, infer_column_kind
from ..utils.validation import convert_to_series, describe_invalid_cells

MIN_PERIOD_COUNT = 3
_LAST_FOLD_FRACTION = 1 / 3


def make_stratified_folds(
    strata: np.ndarray, n_splits: int, rng: np.random.Generator | None, people: np.ndarray | None = None
) -> list[tuple]:
    """Return the training and test indices of each fold. Each person's rows are in one fold."""
    unit_strata, unit_of_row = _collapse_persons(strata, people)
    unit_count = len(unit_strata)
    if not isinstance(n_splits, Integral) or not 2 <= n_splits <= unit_count:
        noun = "rows" if people is None else "people"
        raise ValueError(f"The number of folds must be from 2 to the {unit_count} {noun}, got {n_splits!r}.")
    fold_of_unit = np.empty(unit_count, dtype=np.intp)
    fold_of_unit[_sort_by_stratum(unit_strata, rng)] = np.arange(unit_count) % n_splits
    folds = fold_of_unit[unit_of_row]
    return [(np.flatnonzero(folds != fold), np.flatnonzero(folds == fold)) for fold in range(n_splits)]


def draw_stratified_sample(
    strata: np.ndarray, size: int, rng: np.random.Generator, people: np.ndarray | None = None
) -> np.ndarray:
    """Return a mask of `size` rows or, with `people`, of the same fraction of the persons."""
    unit_strata, unit_of_row = _collapse_persons(strata, people)
    unit_count = len(unit_strata)
    size = max(size * unit_count // len(strata), 1)
    evenly_spaced = ((np.arange(size) + 0.5) * unit_count / size).astype(np.intp)
    is_sampled = np.zeros(unit_count, dtype=bool)
    is_sampled[_sort_by_stratum(unit_strata, rng)[evenly_spaced]] = True
    return is_sampled[unit_of_row]


def _collapse_persons(strata: np.ndarray, people: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | slice]:
    """Return the stratum of each sampling unit (a person, or else a row), and the unit of each row.

    A person gets the rarest stratum of their rows, so that every fold gets some of a rare outcome.
    """
    if people is None:
        return strata, slice(None)
    people = pd.factorize(people)[0]
    strata_by_size = np.argsort(np.bincount(strata), kind="stable")
    min_ranks = np.full(people.max() + 1, len(strata_by_size))
    np.minimum.at(min_ranks, people, np.argsort(strata_by_size)[strata])
    return strata_by_size[min_ranks], people


def _sort_by_stratum(strata: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
    """Order the units by class, then group. Systematic sampling from this order balances tiny strata too."""
    indices = np.arange(len(strata)) if rng is None else rng.permutation(len(strata))
    groups, is_favorable = np.divmod(strata, 2)
    keys = (is_favorable * 2**14 + groups).astype(np.int16)  # NumPy uses radix sort for 16 bits.
    return indices[np.argsort(keys[indices], kind="stable")]


def convert_to_times(time: Any, X: Any) -> pd.Series:
    """Convert `time` to a date or a number for each row of `X`. Text must be ISO 8601, such as 2024-03."""
    column = convert_to_series(time, X, "time").reset_index(drop=True)
    if isinstance(column.dtype, pd.PeriodDtype):
        return column.dt.to_timestamp()
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.dtype.ordered:
            return column.cat.codes
        column = column.astype(object)
    elif infer_column_kind(column) == "number":
        return column
    dates = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    if dates.isna().any():
        raise ValueError(
            f"time has {describe_invalid_cells(column, dates.isna())}, which cannot be ordered. "
            "Pass ISO 8601 dates or numbers."
        )
    return dates.dt.tz_localize(None)


def encode_times(times: pd.Series) -> np.ndarray:
    """Convert the result of `convert_to_times` to floats with the same order."""
    return convert_to_floats(times, infer_column_kind(times))


def format_time_range(times: pd.Series) -> str:
    """Format the range of `times`, as in "2024-01-01 to 2024-03-31"."""
    bounds = [
        str(bound.date()) if isinstance(bound, pd.Timestamp) else f"{bound:.12g}"
        for bound in (times.min(), times.max())
    ]
    return " to ".join(dict.fromkeys(bounds))


def select_latest_rows(times: np.ndarray, fraction: float) -> np.ndarray:
    """Return a mask of about the latest `fraction` of the rows. Rows with equal times stay together."""
    (cutoff,) = _find_cutoff_times(times, [1 - fraction])
    return times >= cutoff


def make_time_series_splits(times: np.ndarray, n_splits: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return splits that train on all rows before their test rows. The last tests the latest third."""
    if (period_count := len(np.unique(times))) < MIN_PERIOD_COUNT:
        raise ValueError(
            f"time has too few periods: time-series cross-validation requires at least {MIN_PERIOD_COUNT} in "
            f"the training rows, got {period_count}. Use a finer resolution or omit time."
        )
    starts = _find_cutoff_times(times, np.linspace(0, 1 - _LAST_FOLD_FRACTION, n_splits + 1)[1:])
    return [
        (np.flatnonzero(times < start), np.flatnonzero((times >= start) & (times < end)))
        for start, end in zip(starts, [*starts[1:], np.inf], strict=True)
    ]


def _find_cutoff_times(times: np.ndarray, fractions: Any) -> np.ndarray:
    """Return the distinct times, other than the first, with closest to `fractions` of the rows before."""
    values, counts = np.unique(times, return_counts=True)
    if len(values) < 2:
        raise ValueError("time has too few periods: all rows have one value. Omit time.")
    fractions_before = np.cumsum(counts)[:-1] / len(times)
    return np.unique([values[1 + np.abs(fractions_before - fraction).argmin()] for fraction in fractions])

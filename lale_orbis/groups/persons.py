"""Encode which rows belong to one person, from identifiers or by detecting duplicate records.

A person's rows are not independent, so splits keep them together and intervals count them once.
"""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from ..utils.columns import compute_category_codes, encode_cells, is_numpy_number, sample_row_indices
from ..utils.validation import convert_to_series

_MIN_REPEATED_ROW_COUNT = 10
_MIN_DISTINCT_ROW_COUNT = 30
_MAX_DUPLICATION_FACTOR = 20
_FREQUENT_ROW_SAMPLE_SIZE = 20_000
_MIN_FREQUENT_ROW_FRACTION = 0.1


def encode_person_ids(people: Any, X: Any) -> np.ndarray | None:
    """Return a person code from 0 for each row of `X`. Each missing identifier is a separate person."""
    if people is None:
        return None
    column = convert_to_series(people, X, "people", require_complete=False)
    codes, identifiers = compute_category_codes(column)
    return np.where(codes < 0, len(identifiers) + np.cumsum(codes < 0) - 1, codes)


def find_copies(frame: pd.DataFrame, favorable: np.ndarray) -> np.ndarray | None:
    """Find duplicate records: rows that are equal in all columns and the outcome, more often than by chance.

    If different persons have equal rows, even more of them have rows that differ in just one column. These
    near matches estimate the number of equal rows that chance produces.

    Parameters
    ----------
    frame : DataFrame
        The features and the protected columns.
    favorable : ndarray of bool
        Whether each row's label is favorable.

    Returns
    -------
    ndarray or None
        A code from 0 for each row, which its duplicates share. None if chance explains the equal rows.

    Examples
    --------
    >>> answers = pd.DataFrame(np.random.default_rng(0).integers(5, size=(100, 8)))
    >>> codes = find_copies(pd.concat([answers, answers]), np.tile(answers[0] > 2, 2))
    >>> int(codes.max()) + 1
    100
    """
    # The number of sampled pairs is quadratic in this size, so equally many duplicates are seen in any table.
    sample_size = max(10_000, int(25 * len(frame) ** 0.5))
    rows = np.sort(sample_row_indices(len(frame), sample_size)) if len(frame) > sample_size else slice(None)
    sample, favorable = frame.iloc[rows], np.asarray(favorable)

    # Numeric columns are fast to hash, and often distinguish nearly all rows.
    numbers = sample.take(np.flatnonzero([is_numpy_number(dtype) for dtype in sample.dtypes]), axis=1)
    distinct_count = len(np.unique(_hash_cells(numbers, favorable[rows]).sum(axis=0)))
    if distinct_count > len(sample) - _MIN_REPEATED_ROW_COUNT:
        return None
    hashes = _hash_cells(sample, favorable[rows])
    _, first_rows, counts = np.unique(hashes.sum(axis=0), return_index=True, return_counts=True)
    if len(counts) < _MIN_DISTINCT_ROW_COUNT or (counts > 1).sum() < _MIN_REPEATED_ROW_COUNT:
        return None
    if _exceeds_chance_matches(hashes[:, first_rows], counts):
        return _encode_rows(frame, favorable)
    # If the whole table was repeated, every count is a multiple of the number of repetitions.
    factor = np.gcd.reduce(counts)
    is_repeated = 1 < factor <= _MAX_DUPLICATION_FACTOR and (counts == factor).mean() >= 0.1
    if is_repeated and len(sample) == len(frame):
        codes = _encode_rows(frame, favorable)
        person_numbers = pd.Series(codes).groupby(codes).cumcount().to_numpy() // factor
        return pd.factorize(codes * len(codes) + person_numbers)[0]
    return None


def _hash_cells(frame: pd.DataFrame, favorable: np.ndarray) -> np.ndarray:
    """Return hashes of shape (1 + columns, rows), outcome first. Their sum over columns hashes the row."""
    cells = np.vstack([favorable, encode_cells(frame)[0]])
    cells += 0.0  # Converts -0.0 to 0.0.
    bits = cells.view(np.uint64)
    bits += np.random.default_rng(0).integers(2**63, size=(len(bits), 1), dtype=np.uint64)
    return pd.util.hash_array(bits.ravel()).reshape(bits.shape)


def _split_codes(codes: np.ndarray, column: pd.Series) -> np.ndarray:
    """Return codes that are equal where both `codes` and `column` are."""
    column_codes, values = pd.factorize(column, use_na_sentinel=False)
    return pd.factorize(codes * len(values) + column_codes)[0]


def _encode_rows(frame: pd.DataFrame, favorable: np.ndarray) -> np.ndarray:
    return reduce(_split_codes, (column for _, column in frame.items()), favorable.astype(np.int64))


def _exceeds_chance_matches(hashes: np.ndarray, counts: np.ndarray) -> bool:
    """Return whether there are far more equal pairs of rows than the near matches of any column predict.

    `hashes` and `counts` describe the distinct rows. If a column agrees in a third of all pairs, chance
    gives one equal pair for every two that differ in that column alone.
    """
    is_typical = counts <= max(_MAX_DUPLICATION_FACTOR, 4 * np.median(counts))  # Unlike a row of all zeros.
    equal_pair_count = (counts * (counts - 1))[is_typical].sum()
    # Relatives and correlated columns can triple the equal pairs, but they leave many rows unique.
    min_ratio = 2 if (counts > 1).mean() >= 0.85 else 5
    row_hashes = hashes.sum(axis=0)

    def count_rows_by_key(keys: np.ndarray) -> np.ndarray:
        codes = pd.factorize(keys)[0]
        return np.bincount(codes, counts)[codes]

    for block in _iter_column_blocks(len(hashes)):
        block_hashes = hashes[block].sum(axis=0)
        agreement = counts @ count_rows_by_key(block_hashes) / counts.sum() ** 2
        # A nearly constant block has too few near matches. The outcome, in the first block, is often so.
        if agreement > (0.99 if block.stop == 1 else 0.9):
            continue
        near_match_counts = counts * (count_rows_by_key(row_hashes - block_hashes) - counts)
        expected_pair_count = near_match_counts[is_typical].sum() * agreement / (1 - agreement)
        if equal_pair_count < min_ratio * expected_pair_count + 2 * _MIN_REPEATED_ROW_COUNT:
            return False
    return True


def _iter_column_blocks(column_count: int) -> Iterator[slice]:
    """Yield each column, then blocks of adjacent columns, since one-hot columns never differ alone."""
    for width in 1, 2, 4, 8, 16:
        if width <= max(column_count / 2, 1):
            for start in range(0, column_count - width + 1, max(width // 2, 1)):
                yield slice(start, start + width)


def _hash_rows(frame: pd.DataFrame) -> pd.Series:
    return pd.util.hash_pandas_object(frame, index=False)


def find_frequent_rows(frame: pd.DataFrame, min_count: int) -> np.ndarray | None:
    """Return the indices of the rows that occur `min_count` times or more, or None if few rows do."""
    sample = frame.iloc[:: 1 + len(frame) // _FREQUENT_ROW_SAMPLE_SIZE]
    min_sample_count = max(min_count * len(sample) / len(frame), 2)
    codes = np.zeros(len(sample), dtype=np.intp)
    for _, column in sample.items():  # In most tables, the first few columns distinguish the rows.
        codes = _split_codes(codes, column)
        if (np.bincount(codes)[codes] >= min_sample_count).mean() < _MIN_FREQUENT_ROW_FRACTION:
            return None
    codes = pd.factorize(_hash_rows(frame))[0]
    is_frequent = np.bincount(codes)[codes] >= min_count
    return np.flatnonzero(is_frequent) if is_frequent.mean() >= _MIN_FREQUENT_ROW_FRACTION else None


def measure_row_overlap(train: pd.DataFrame, test: pd.DataFrame) -> tuple[float, float]:
    """Return the fractions of test rows, and of training rows, that equal another training row."""
    train_hashes = _hash_rows(train)
    return _hash_rows(test).isin(train_hashes).mean(), train_hashes.duplicated(keep=False).mean()


def find_training_duplicates(
    frame: pd.DataFrame, is_test: np.ndarray, duplicate_codes: np.ndarray | None
) -> np.ndarray:
    """Return a mask of the test rows that duplicate a training row.

    `duplicate_codes` is the result of `find_copies`. If it is None, equal rows count as duplicates only if
    all training rows are distinct.
    """
    if duplicate_codes is None:
        duplicate_codes = _hash_rows(frame).to_numpy()
        if not pd.Index(duplicate_codes[~is_test]).is_unique:
            return np.zeros(len(frame), dtype=bool)
    return is_test & np.isin(duplicate_codes, duplicate_codes[~is_test])

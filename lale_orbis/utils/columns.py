"""Infer whether a column holds numbers, dates or categories, and encode it for hashing and statistics."""

import hashlib
from decimal import Decimal
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from .validation import describe_invalid_cells

# The missing value of `encode_cells`. Unlike NaN, it equals itself and can be ordered.
MISSING = np.inf

_KIND_BY_DTYPE_KIND = {"i": "number", "u": "number", "f": "number", "m": "date", "M": "date"}
_KIND_BY_OBJECT_TYPE = dict.fromkeys(["integer", "floating", "mixed-integer-float", "decimal"], "number")
_KIND_BY_OBJECT_TYPE |= {"date": "date", "datetime": "date"}


def infer_column_kind(column: pd.Series) -> str:
    """Return "number", "date" or "category"."""
    if column.dtype == object:
        return _KIND_BY_OBJECT_TYPE.get(pd.api.types.infer_dtype(column), "category")
    if column.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: split column {column.name!r} into two real ones.")
    return _KIND_BY_DTYPE_KIND.get(column.dtype.kind, "category")


def is_numpy_number(dtype: object) -> bool:
    """Return whether `dtype` is a NumPy integer or float type, as opposed to a pandas extension type."""
    return isinstance(dtype, np.dtype) and dtype.kind in "iuf"


def convert_to_floats(column: pd.Series, kind: str = "number") -> np.ndarray:
    """Convert `column` to floats, with NaN for missing values. Dates and durations become seconds."""
    try:
        numbers = _convert_to_seconds(column) if kind == "date" else column
        return numbers.to_numpy(dtype=float, na_value=np.nan)
    except ValueError, TypeError:
        pass  # The error quotes a cell, so it must not be chained.
    if kind == "date":
        parsed = pd.to_datetime(column, utc=True, format="ISO8601", errors="coerce")
    else:
        parsed = pd.to_numeric(column, errors="coerce")
    is_invalid = parsed.isna() & column.notna()
    actual = describe_invalid_cells(column, is_invalid) if is_invalid.any() else f"dtype {column.dtype}"
    expected = "dates in ISO 8601" if kind == "date" else "numbers"
    raise ValueError(f"Column {column.name!r} must hold {expected}, as it did in training, but has {actual}.")


def _convert_to_seconds(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "m":
        return column.dt.total_seconds()
    dates, epoch = pd.to_datetime(column, utc=True, format="ISO8601"), pd.Timestamp(0, tz="UTC")
    try:
        return (dates - epoch).dt.total_seconds()  # Stored hashes depend on the rounding of nanoseconds.
    except pd.errors.OutOfBoundsDatetime:  # A sentinel such as 9999-12-31.
        return (dates - epoch.as_unit("s")).dt.total_seconds()


def compute_category_codes(column: pd.Series) -> tuple[np.ndarray, Any]:
    """Return a code for each row, which is -1 for a missing value, and the value of each code."""
    try:
        return pd.factorize(column.values)
    except TypeError as error:
        raise TypeError(
            f"Column {column.name!r} contains lists or dicts; each argument must be a string or a number."
        ) from error


def normalize_category(value: Any) -> str:
    """Return a key that all forms of a category share: 1, 1.0 and "1", or " Male" and "male"."""
    if isinstance(value, float | np.floating | Decimal):
        number = float(str(value))  # Converting through text keeps a float32 1.1 equal to 1.1.
        return str(int(number)) if number.is_integer() else repr(number)
    return normalize("NFKC", str(value)).strip().casefold()


def hash_table(frame: pd.DataFrame, labels: pd.Series | None = None, *arrays: np.ndarray | None) -> str:
    """Hash a table's column names, kinds and values. Journals store the result, so it must never change."""
    header = [(str(name), infer_column_kind(column)) for name, column in frame.items()]
    digest = hashlib.sha256(repr(header).encode())
    frame = frame.copy(deep=False)
    for name in frame.columns[[dtype.kind in "mM" for dtype in frame.dtypes]]:
        frame[name] = convert_to_floats(frame[name], "date").round(3)  # Independent of the time resolution.
    hashes = [pd.util.hash_pandas_object(part, index=False) for part in (frame, labels) if part is not None]
    for part in *hashes, *arrays:
        digest.update(b"" if part is None else np.asarray(part).tobytes())
    return digest.hexdigest()


def encode_cells(frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the cells as floats of shape (columns, rows), and each column's kind.

    Categories become codes, and missing or infinite values become `MISSING`.
    """
    cells = np.empty(frame.shape[::-1])
    kinds = np.full(frame.shape[1], "number", dtype=object)
    is_numpy = np.array([is_numpy_number(dtype) for dtype in frame.dtypes], dtype=bool)
    # Copying these columns as one block is much faster on wide tables.
    cells[is_numpy] = frame.take(np.flatnonzero(is_numpy), axis=1).to_numpy(dtype=float).T
    for index, name in zip(np.flatnonzero(~is_numpy), frame.columns[~is_numpy], strict=True):
        column = frame[name]
        kinds[index] = infer_column_kind(column)
        if kinds[index] == "category":
            codes = compute_category_codes(column)[0]
            cells[index] = np.where(codes < 0, MISSING, codes)
        else:
            cells[index] = convert_to_floats(column, kinds[index])
    cells[~np.isfinite(cells)] = MISSING
    return cells, kinds


def create_fixed_generator() -> np.random.Generator:
    """Create a generator with a constant seed. It is not 0, which may have generated the table itself."""
    return np.random.default_rng(70_831_559)


def sample_row_indices(row_count: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` row indices in random order. Every call returns the same sample."""
    return create_fixed_generator().choice(row_count, min(max_count, row_count), replace=False)


def compute_ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank, scaled to the range from 0 to 1. Ties get their average rank."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[codes] / len(values)


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's correlation, or 0 if either array is constant."""
    if len(first) < 2 or np.ptp(first) == 0 or np.ptp(second) == 0:
        return 0.0
    return float(np.corrcoef(first, second)[0, 1])


def count_changes(values: np.ndarray) -> Any:
    """Count the elements that differ from their predecessor, along the last axis."""
    return (values[..., 1:] != values[..., :-1]).sum(axis=-1)

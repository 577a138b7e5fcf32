"""Validate user input, convert it to pandas containers, and format values for error messages."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

# No output other than a decision may describe fewer persons than this, or it would disclose individuals.
MIN_DISCLOSURE_COUNT = 5

_MAX_LISTED_COUNT = 12
_MISSING_MARKER = re.compile(r"n/?a|nan|null|none|\W*", re.IGNORECASE)


def convert_to_builtin(value: Any) -> Any:
    """Convert a NumPy scalar to the built-in type, for printing and serialization."""
    return value.item() if isinstance(value, np.generic) else value


def format_values(values: Iterable[Any], max_count: int = _MAX_LISTED_COUNT) -> str:
    """Join the representations of the first `max_count` values, and count the others."""
    values = list(values)
    text = ", ".join(repr(convert_to_builtin(value)) for value in values[:max_count])
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count} more"


def describe_invalid_cells(column: pd.Series, is_invalid: Any) -> str:
    """Locate the invalid cells of `column`, quoting only missing-value markers and frequent values."""
    indices = np.flatnonzero(is_invalid)
    counts = column.iloc[indices].astype(str).value_counts()
    quoted = [
        text
        for text, count in counts.items()
        if count >= MIN_DISCLOSURE_COUNT or _MISSING_MARKER.fullmatch(text)
    ]
    parts = [format_values(quoted, 3)] if quoted else []
    if len(quoted) < len(counts):
        parts.append("other values")
    rows = "1 row," if len(indices) == 1 else f"{len(indices):,} rows, first"
    return f"{' and '.join(parts)} in {rows} at row index {indices[0]}"


def suggest_choices(query: str, choices: Iterable[object], noun: str) -> str:
    """Return a sentence with the `choices` that resemble `query`, or else with the first few."""
    by_key = {str(choice).casefold(): str(choice) for choice in choices}
    if matches := get_close_matches(str(query).strip().casefold(), by_key):
        return f"Did you mean {' or '.join(repr(by_key[key]) for key in matches)}?"
    return f"The {noun}s are {format_values(choice[:40] for choice in by_key.values()) or 'none'}."


def find_name(query: str, names: Iterable[str], noun: str = "column") -> str:
    """Return the one of `names` that equals `query`, ignoring case, spaces and underscores if necessary."""
    names = list(names)
    if query in names:
        return query
    key = _normalize_name(query)
    matches = [name for name in names if _normalize_name(name) == key]
    if len(matches) > 1:
        raise ValueError(f"{query!r} matches the {noun}s {format_values(matches)}. Use the exact name.")
    if not matches:
        raise ValueError(f"There is no {noun} {query!r}. {suggest_choices(query, names, noun)}")
    return matches[0]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", str(name))).strip().casefold()


def _is_polars(container: Any) -> bool:
    return type(container).__module__.startswith("polars")


def _is_record_list(X: Any) -> bool:
    return isinstance(X, list | tuple) and len(X) > 0 and all(isinstance(row, Mapping) for row in X)


def has_column_names(X: Any) -> bool:
    """Return whether the container `X` names its columns, unlike an array."""
    return isinstance(X, pd.DataFrame | Mapping) or _is_polars(X) or _is_record_list(X)


def convert_to_frame(X: Any) -> pd.DataFrame:
    """Convert a table, a record or a list of records to a frame. An array's columns are named by index."""
    if hasattr(type(X), "toarray"):
        raise TypeError("X is sparse, which is not supported. If it fits in memory, pass X.toarray().")
    if _is_polars(X):
        X = X.to_pandas()
    elif isinstance(X, Mapping):
        is_columnar = all(map(pd.api.types.is_list_like, X.values()))
        X = pd.DataFrame(dict(X) if is_columnar else [dict(X)])
    elif _is_record_list(X):
        X = pd.DataFrame(list(map(dict, X)))
    if not isinstance(X, pd.DataFrame):
        return pd.DataFrame(_check_array(X), copy=False).infer_objects()
    if not X.columns.is_unique:
        duplicates = format_values(X.columns[X.columns.duplicated()].unique())
        raise ValueError(f"X has several columns named {duplicates}. Rename or drop the duplicates.")
    if X.empty:
        raise ValueError(f"X is empty: {X.shape[0]} rows and {X.shape[1]} columns.")
    return X


def _check_array(X: Any) -> np.ndarray:
    from sklearn.utils import check_array  # Slow to import, and not needed for frames.

    # Without dtype=object, one string in a list would convert all its numbers to strings.
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    # scikit-learn's messages for these two errors print the data.
    if array.ndim != 2:
        raise ValueError(
            f"Expected 2D array, got {type(X).__name__} of shape {array.shape}. Reshape your data to rows by "
            "columns, or pass a DataFrame, a dict or a list of dicts."
        )
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported: split each column of X into two real ones.")
    return check_array(array, dtype=None, ensure_all_finite=False)


def convert_to_series(values: Any, X: Any, name: str = "y", *, require_complete: bool = True) -> pd.Series:
    """Convert the argument `name` to a series, and check that it has one value for each row of `X`.

    `X` may be None, to skip that check. With `require_complete`, a missing value is an error.
    """
    if values is None:
        raise ValueError(f"This requires {name} to be passed, but the target {name} is None.")
    if isinstance(values, str):
        raise ValueError(f"{name} takes a value for each row, not a name. Pass X.pop({values!r}).")
    if _is_polars(values):
        values = values.to_pandas()
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(values, pd.Series):
        check_aligned(values, X, name)
    else:
        array = np.asarray(values, dtype=object if isinstance(values, list | tuple) else None)
        if array.ndim != 1:
            from sklearn.utils import column_or_1d

            array = column_or_1d(array, warn=True)
        values = pd.Series(array, copy=False).infer_objects()
    if X is not None and len(values) != (row_count := X.shape[0] if hasattr(X, "shape") else len(X)):
        raise ValueError(
            f"X has {row_count} rows but {name} has {len(values)}: inconsistent numbers of samples."
        )
    if require_complete and (missing_count := np.count_nonzero(pd.isna(values.values))):
        raise ValueError(
            f"{name} is missing (NaN) in {missing_count} of {len(values)} rows. Drop those rows."
        )
    return values


def check_aligned(values: Any, X: Any, name: str) -> None:
    """Raise `ValueError` if `values` and `X` are pandas objects of one length with different indexes."""
    have_indexes = isinstance(X, pd.DataFrame) and isinstance(values, pd.Series | pd.DataFrame)
    if have_indexes and not X.index.equals(values.index) and len(X) == len(values):
        raise ValueError(
            f"X and {name} have different indexes, so their rows may not match. Align them with "
            f"{name}.loc[X.index], or pass {name}.to_numpy() to match by position."
        )


def check_sample_weight(sample_weight: Any, X: Any) -> np.ndarray | None:
    """Validate `sample_weight`, and return it as floats or None."""
    if sample_weight is None:
        return None
    weights = convert_to_series(sample_weight, X, "sample_weight").to_numpy(dtype=float)
    if not np.isfinite(weights).all() or weights.min() < 0 or weights.max() == 0:
        raise ValueError("sample_weight must be finite, not negative, and not all zero.")
    return weights


def append_rows(container: Any, rows: pd.DataFrame | pd.Series) -> Any:
    """Return a table or labels followed by `rows`, in the same type of container."""
    if _is_polars(container):
        import polars as pl

        dtypes = container.schema if isinstance(container, pl.DataFrame) else container.dtype
        return pl.concat([container, pl.from_pandas(rows).cast(dtypes)])
    if isinstance(container, pd.DataFrame | pd.Series):
        rows = rows.to_frame() if rows.ndim < container.ndim else rows
        return pd.concat([container, rows], ignore_index=True)
    if isinstance(container, list | tuple):
        return [*container, *rows.astype(object).to_numpy().tolist()]
    array = np.asarray(container)
    return np.concatenate([array, rows.to_numpy(dtype=array.dtype).reshape(-1, *array.shape[1:])])


def get_column_index(frame: pd.DataFrame, feature: Any) -> int:
    """Return the index of the column `feature`: a name or, if no column has that name, an index."""
    if feature in frame.columns:
        return int(frame.columns.get_loc(feature))
    if isinstance(feature, Integral) and 0 <= int(feature) < frame.shape[1]:
        return int(feature)
    raise _create_missing_column_error(frame, [feature])


def select_fitted_columns(
    X: Any, columns: list, estimator: Any, column_indices: list[int] | None = None
) -> pd.DataFrame:
    """Select the `columns` that `estimator` was fitted on: by name if both have names, else by index.

    A table without names may also have all `n_features_in_` columns; `column_indices` then selects from them.
    """
    frame = convert_to_frame(X)
    actual_columns = frame.columns.tolist()
    if actual_columns == columns:
        return frame
    if has_column_names(X):
        index_by_name = {name: index for index, name in enumerate(actual_columns)}
        if not (missing := [name for name in columns if name not in index_by_name]):
            return frame.take([index_by_name[name] for name in columns], axis=1)
        if any(isinstance(name, str) for name in columns):
            raise _create_missing_column_error(frame, missing)
    if column_indices is not None and len(actual_columns) == estimator.n_features_in_:
        frame = frame.take(column_indices, axis=1)
    if frame.shape[1] != len(columns):
        raise ValueError(
            f"X has {len(actual_columns)} features, but {type(estimator).__name__} is expecting "
            f"{estimator.n_features_in_} features as input."
        )
    return frame.set_axis(columns, axis=1)


def _create_missing_column_error(frame: pd.DataFrame, names: list) -> ValueError:
    suggestion = suggest_choices(names[0], frame.columns, "column")
    return ValueError(f"X has no column {format_values(names)}. {suggestion}")

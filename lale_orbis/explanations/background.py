"""The distribution with which a row is compared: independent marginals that disclose no person's row."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from ..groups import MIN_DISCLOSURE_COUNT
from ..learners import TablePreparation
from ..learners.coded_table import ColumnEncoding
from ..learners.numeric_columns import NumericSummary, sample_person_rows
from ..learners.text_columns import TextSummary
from ..utils.columns import convert_to_floats
from ..utils.validation import convert_to_builtin

_MAX_PERSON_COUNT = 10_000
_MAX_VALUE_COUNT = 500
_MAX_MEAN_COUNT = 32
_OTHER = "(other)"
_DTYPE_BY_KIND = {"number": "float64", "date": "datetime64[us]", "category": "object"}


@dataclass(eq=False)
class BackgroundDistribution:
    """A discrete marginal distribution for each column."""

    values: list[list]  # Built-in types. Each is shared by, or is the mean of, at least five persons.
    shares: list[np.ndarray]  # The probabilities of `values`.
    dtypes: list[str]

    @classmethod
    def from_frame(cls, frame: pd.DataFrame, kinds: list[str], people: np.ndarray | None) -> Self:
        sample = frame.iloc[sample_person_rows(len(frame), people, _MAX_PERSON_COUNT)]
        marginals = [
            _estimate_marginal(column, kind) for (_, column), kind in zip(sample.items(), kinds, strict=True)
        ]
        shares = [counts / counts.sum() for _, counts in marginals]
        return cls([values for values, _ in marginals], shares, list(map(str, frame.dtypes)))

    @classmethod
    def from_preparation(cls, preparation: TablePreparation) -> Self:
        """Use the fitted bins and categories, or the median or mode if the model file has format 1."""
        background = cls([], [], [])
        for index, (kind, summary) in enumerate(zip(preparation.kinds_, preparation.summaries_, strict=True)):
            encoding = preparation.codings_[index] if preparation.codings_ else None
            values, shares = _get_fitted_marginal(summary, encoding)
            if kind == "date":
                values = _format_dates(values)
            elif kind == "category":  # Includes bands, whose values are numbers.
                values = [None if value in (None, "") else str(value) for value in values]
            band_keys = getattr(summary, "band_keys", [])  # With a share of 0, they only mark ordered bands.
            background.values.append([*values, *band_keys])
            background.shares.append(np.pad(shares / shares.sum(), (0, len(band_keys))))
            background.dtypes.append(_DTYPE_BY_KIND[kind])
        return background

    def sample_rows(self, row_count: int, names: list) -> pd.DataFrame:
        """Return a fixed sample, in which each column has evenly spaced quantiles in an independent order."""
        rng, quantiles = np.random.default_rng(0), (np.arange(row_count) + 0.5) / row_count
        indices = [rng.permutation(shares.cumsum().searchsorted(quantiles)) for shares in self.shares]
        return self._build_frame(indices, names)

    def enumerate_values(self, names: list) -> tuple[pd.DataFrame, np.ndarray]:
        """Return a frame with every value of each column, and the probability of each of its cells."""
        row_count = max(map(len, self.shares))
        frame = self._build_frame([np.arange(row_count) % len(shares) for shares in self.shares], names)
        return frame, np.transpose([np.pad(shares, (0, row_count - len(shares))) for shares in self.shares])

    def _build_frame(self, value_indices: list[np.ndarray], names: list) -> pd.DataFrame:
        marginals = map(_build_series, self.values, self.dtypes, strict=True)
        columns = zip(names, marginals, value_indices, strict=True)
        return pd.DataFrame({name: series.array.take(indices) for name, series, indices in columns})


def _build_series(values: list, dtype: str) -> pd.Series:
    if not dtype.startswith(("datetime", "timedelta")):
        return pd.Series([np.nan if value is None else value for value in values], dtype=dtype)
    dates = pd.to_datetime(pd.Series(values), utc=True, format="ISO8601")
    if dtype.startswith("timedelta"):
        return dates - pd.Timestamp(0, tz="UTC")
    has_time_zone = "," in dtype
    return (dates if has_time_zone else dates.dt.tz_localize(None)).astype(dtype)


def _estimate_marginal(column: pd.Series, kind: str) -> tuple[list, np.ndarray]:
    """Return the frequent values and, for numbers and dates, bin means of the rest, with their counts."""
    cells = column if kind == "category" else convert_to_floats(column, kind)
    codes, distinct_values = pd.factorize(cells, use_na_sentinel=False)
    code_counts = np.bincount(codes)
    frequent = np.argsort(-code_counts, kind="stable")[:_MAX_VALUE_COUNT]
    frequent = frequent[code_counts[frequent] >= MIN_DISCLOSURE_COUNT]
    values, counts = distinct_values[frequent].tolist(), code_counts[frequent].tolist()
    if kind == "category":
        return list(map(_convert_to_storable, values)) or [_OTHER], np.array(counts or [1])

    infrequent_numbers = np.sort(cells[np.isfinite(cells) & ~np.isin(codes, frequent)])
    if mean_count := min(len(infrequent_numbers) // MIN_DISCLOSURE_COUNT, _MAX_MEAN_COUNT):
        for numbers in np.array_split(infrequent_numbers, mean_count):
            values.append(float(numbers.mean()))
            counts.append(len(numbers))
    values = [value if np.isfinite(value) else None for value in values] or [0.0]
    if kind == "date":
        values = _format_dates(values)
    elif column.dtype.kind in "iub":
        value_type = bool if column.dtype.kind == "b" else int
        values = [None if value is None else value_type(round(value)) for value in values]
    return values, np.array(counts or [1])


def _convert_to_storable(value: Any) -> Any:
    if pd.isna(value):
        return None
    value = convert_to_builtin(value)
    return value if type(value) in (str, int, float, bool) else str(value)


def _format_dates(timestamps: list) -> list:
    return [None if seconds is None else str(np.datetime64(round(seconds), "s")) for seconds in timestamps]


def _get_fitted_marginal(summary: Any, encoding: ColumnEncoding | None) -> tuple[list, np.ndarray]:
    if encoding is None:
        typical = summary.center if isinstance(summary, NumericSummary) else next(iter(summary.keys), _OTHER)
        return [typical], np.ones(1)
    if encoding.values is None:
        values = [None if isinstance(summary, TextSummary) else _OTHER, *summary.keys]  # Text is empty.
    else:
        numbers = encoding.values.copy()
        numbers[summary.encode_values(summary.special_codes)] = summary.special_codes
        values = [None, *numbers[1:].tolist()]
    codes = np.sort(np.argsort(-encoding.shares, kind="stable")[:_MAX_VALUE_COUNT])
    codes = codes[encoding.shares[codes] > 0]
    return [values[code] for code in codes] or [_OTHER], encoding.shares[codes] if len(codes) else np.ones(1)

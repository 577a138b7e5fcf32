"""Transform a raw table into a dense matrix or a `CodedTable`, and warn when its columns have drifted."""

from bisect import bisect_left
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import starmap
from math import sqrt
from typing import Any, Literal, Self, cast

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from ..checks.terms import MAX_TERM_COUNT, Corpus
from ..utils.columns import infer_column_kind
from ..utils.errors import emit_warning
from ..utils.schemas import add_parameters_docstring, check_parameters, get_parameter_defaults
from ..utils.validation import convert_to_frame, format_values, get_column_index, select_fitted_columns
from .base import BLOCK_ROW_COUNT
from .categorical_columns import CategoricalSummary, describe_categories
from .coded_table import CodedTable, ColumnEncoding, encode_people, select_code_dtype
from .numeric_columns import MAX_BIN_COUNT, NumericSummary, describe_numbers, sample_person_rows
from .parsing import (
    FactorizedColumn,
    ParsedColumn,
    check_categorical_dtype,
    has_ordered_bands,
    parse_bands,
    parse_column,
    parse_columns,
    parse_small_column,
)
from .text_columns import TextSummary, describe_text

_DEFAULTS = get_parameter_defaults("prepare")
_ROWS_PER_BIN, _MIN_BIN_COUNT = 25, 32
_MAX_DENSE_TERM_COUNT = 500
_DRIFT_SAMPLE_SIZE = 2000
_MIN_DRIFT_FRACTION = 0.25
_MIN_DRIFT_COUNT = 5  # For missing values, and for a kind of value that the training rows had too.

type Summary = NumericSummary | CategoricalSummary | TextSummary


class UnfamiliarValuesWarning(UserWarning):
    """A column has many more missing, unknown or out-of-range values than it had in training."""


@add_parameters_docstring("prepare")
@dataclass(eq=False, repr=False)
class TablePreparation(TransformerMixin, BaseEstimator):
    """Transform a raw table into a dense matrix, or into the codes that `Logistic` and `Boosting` read.

    Columns are matched by name, and keep the kind that they had in `fit`. Categories that differ only in case
    or surrounding spaces are equal. Numbers and dates are clipped to the training range. `y` is never read.

    Attributes
    ----------
    kinds_ : list of str
        "number", "date" or "category", for each of `columns_`. Free text has the last.
    summaries_ : list of NumericSummary, CategoricalSummary or TextSummary
        How each column is encoded. Ordered bands, such as "20%-<30%", are numeric, except in form "onehot".
    codings_ : list of ColumnEncoding
        What each column's codes represent.

    Examples
    --------
    >>> X = pd.DataFrame({"income": [10, 20] * 5, "job": ["cook", "nurse"] * 5})
    >>> TablePreparation().fit_transform(X)[:2].tolist()
    [[-1.0, 1.0, 0.0], [1.0, 0.0, 1.0]]
    >>> TablePreparation(form="trees").fit_transform(X).codes[:2].tolist()
    [[1, 1], [2, 2]]
    """

    max_categories: int = _DEFAULTS["max_categories"]
    min_frequency: int = _DEFAULTS["min_frequency"]
    form: str = _DEFAULTS["form"]
    monotonic_cst: dict | None = _DEFAULTS["monotonic_cst"]
    text_features: list | None = _DEFAULTS["text_features"]

    # A classifier sets these on its own copy: if the next step takes no CodedTable, and if it has removed
    # columns from an array, to which `monotonic_cst` refers by their original indices.
    _has_dense_output = False
    _input_labels = cast("list | None", None)

    def fit(self, X: Any, y: Any = None, people: Any = None) -> Self:
        """Summarize each column.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            The raw rows.
        y : None
            Ignored.
        people : array-like of shape (n_samples,), default=None
            Each row's person, if some persons have several rows. `min_frequency` counts persons.

        Returns
        -------
        self
        """
        frame = convert_to_frame(X)
        self._fit_columns(frame, encode_people(people, frame), None)
        return self

    def fit_transform(self, X: Any, y: Any = None, people: Any = None, corpora: list | None = None) -> Any:
        """Fit and transform, parsing the table only once.

        Parameters
        ----------
        X, y, people, corpora
            As in `fit` and `transform`. A `CodedTable` stores `people`.
        """
        frame = convert_to_frame(X)
        people = encode_people(people, frame)
        columns, corpora = self._fit_columns(frame, people, corpora)
        terms = self._encode_terms(frame, corpora)
        return self._assemble_output(len(frame), columns, terms, "C", people)  # Fitting selects rows.

    def transform(self, X: Any, corpora: list | None = None) -> Any:
        """Encode rows, with an `UnfamiliarValuesWarning` for each column that has drifted.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Raw rows with the fitted columns.
        corpora : list of Corpus, default=None
            The tokenized texts of each text column, from left to right. The classifiers pass them.

        Returns
        -------
        ndarray or CodedTable
            A float32 matrix for the form "onehot", and otherwise a `CodedTable`.
        """
        frame = self._select_columns(X)
        terms = self._encode_terms(frame, corpora)
        if self.form == "onehot" or self._has_dense_output or len(frame) > 1:
            columns = starmap(self._encode_and_check, enumerate(parse_columns(frame, self.kinds_)))
            return self._assemble_output(len(frame), columns, terms, "F")  # Prediction iterates over columns.
        cells, codes = frame.to_numpy(dtype=object), []
        for index, value in enumerate(cells[0].tolist()):
            if not (code := self._look_up_code(index, value)):
                column = parse_small_column(frame, cells, index, self.kinds_[index])
                (code,) = self._encode_and_check(index, column)
            codes.append(code)
        row = np.array([codes], dtype=select_code_dtype(self.codings_))
        return CodedTable(row, self.codings_, self.form, terms=terms)

    def unfamiliar(self, X: Any) -> pd.DataFrame:
        """Flag the values that are unlike the training rows.

        Parameters
        ----------
        X : DataFrame or array-like of shape (n_samples, n_features)
            Raw rows with the fitted columns.

        Returns
        -------
        DataFrame of bool
            True for a number far outside the training range, a missing value in a column that had none, and
            an unknown category in a column that had few rare ones.
        """
        frame = self._select_columns(X)
        flags = np.empty(frame.shape, dtype=bool, order="F")
        for index, column in enumerate(parse_columns(frame, self.kinds_)):
            flags[:, index] = self.summaries_[index].flag_unfamiliar(self._convert_bands(index, column))
        return pd.DataFrame(flags, index=frame.index, columns=frame.columns)

    def _fit_columns(
        self, frame: pd.DataFrame, people: np.ndarray | None, corpora: list | None
    ) -> tuple[list[np.ndarray], list[Corpus]]:
        """Set the fitted attributes. Return the encoded columns, and the text columns' corpora."""
        check_parameters("prepare", vars(self))
        directions = self._resolve_directions(frame)
        person_rows = sample_person_rows(len(frame), people)
        max_bins = int(np.clip(len(frame) // _ROWS_PER_BIN, _MIN_BIN_COUNT, MAX_BIN_COUNT))
        text_indices = sorted({get_column_index(frame, name) for name in self.text_features or ()})
        corpora = corpora or [Corpus.from_column(frame.iloc[:, index]) for index in text_indices]
        self.columns_, self.n_features_in_ = frame.columns.tolist(), frame.shape[1]
        self.kinds_: list[str] = []
        self.summaries_: list[Any] = []
        self.codings_: list[ColumnEncoding] = []
        encoded_columns = []
        for index, (_, series) in enumerate(frame.items()):
            is_text, direction, band_keys = index in text_indices, directions.get(index, 0), []
            kind = "category" if is_text else infer_column_kind(series)
            column = parse_column(series, kind)
            may_have_bands = self.form != "onehot" and not is_text
            if isinstance(column, FactorizedColumn) and may_have_bands and has_ordered_bands(column):
                band_keys = describe_categories(column, people, self.min_frequency, None)[0].keys
                column = parse_bands(column)
            summary: Any
            if not isinstance(column, FactorizedColumn):
                summary, encoding = describe_numbers(
                    column, people, person_rows, self.min_frequency, max_bins, direction, kind == "date"
                )
                summary.may_be_duration, summary.band_keys = series.dtype.kind == "m", band_keys
            elif direction:
                raise ValueError(
                    f"monotonic_cst names column {series.name!r}, which holds text or categories, and so has "
                    "no order. Convert it to numbers, or remove it from monotonic_cst."
                )
            elif is_text:
                is_dense = self.form == "onehot" or self._has_dense_output
                limits = self.min_frequency, _MAX_DENSE_TERM_COUNT if is_dense else MAX_TERM_COUNT
                summary, encoding = describe_text(series, corpora[text_indices.index(index)], people, *limits)
            else:
                if len(column.values) >= self.max_categories:
                    check_categorical_dtype(series, self.max_categories)
                max_categories = self.max_categories if self.form == "onehot" else None
                summary, encoding = describe_categories(column, people, self.min_frequency, max_categories)
            self.kinds_.append(kind)
            self.summaries_.append(summary)
            self.codings_.append(encoding)
            encoded_columns.append(self._encode_column(index, column))
        return encoded_columns, corpora

    def _resolve_directions(self, frame: pd.DataFrame) -> dict[int, int]:
        """Return the non-zero entries of `monotonic_cst`, by column index."""
        frame = frame if self._input_labels is None else frame.set_axis(self._input_labels, axis=1)
        signs = dict(self.monotonic_cst or {})
        directions = {get_column_index(frame, name): int(sign) for name, sign in signs.items() if sign}
        if directions and self.form == "onehot":
            raise ValueError(
                "monotonic_cst requires form='linear' or 'trees', got form='onehot', whose matrix cannot "
                "carry constraints."
            )
        return directions

    def _select_columns(self, X: Any) -> pd.DataFrame:
        if not hasattr(self, "summaries_"):  # `check_is_fitted` takes as long as transforming one row.
            check_is_fitted(self, "summaries_")
        return select_fitted_columns(X, self.columns_, self)

    def _convert_bands(self, index: int, column: ParsedColumn) -> ParsedColumn:
        is_numeric = isinstance(self.summaries_[index], NumericSummary)
        return parse_bands(column) if is_numeric and isinstance(column, FactorizedColumn) else column

    def _look_up_code(self, index: int, value: Any) -> int:
        """The fast path for a single row. It returns 0 if `value` needs parsing or a check for drift."""
        summary = self.summaries_[index]
        if self.kinds_[index] == "number" and isinstance(value, int | float):
            return 1 + bisect_left(summary.edges, float(value)) if summary.low <= value <= summary.high else 0
        if isinstance(summary, CategoricalSummary) and isinstance(value, str) and value.strip():
            return summary.code_by_key.get(summary.key_function(value), 0)
        return 0

    def _encode_column(self, index: int, column: ParsedColumn) -> np.ndarray:
        """Return the codes, except that the form "onehot" does not bin numbers."""
        if self.form == "onehot" and not isinstance(column, FactorizedColumn):
            return column
        return self.summaries_[index].encode_values(column)

    def _encode_terms(self, frame: pd.DataFrame, corpora: list | None) -> sparse.csr_array | None:
        if not self.text_features:
            return None
        blocks: list[sparse.csr_array] = []
        for index, summary in enumerate(self.summaries_):
            if isinstance(summary, TextSummary):
                terms = summary.encode_terms(frame.iloc[:, index], corpora[len(blocks)] if corpora else None)
                is_empty = np.diff(terms.indptr) == 0
                if message := _describe_missing(self.columns_[index], is_empty, summary.gaps):
                    emit_warning(message, UnfamiliarValuesWarning, stacklevel=2)
                blocks.append(terms)
        return sparse.hstack(blocks, format="csr")

    def _encode_and_check(self, index: int, column: ParsedColumn) -> np.ndarray:
        name, summary, column = (
            self.columns_[index],
            self.summaries_[index],
            self._convert_bands(index, column),
        )
        encoded, message = self._encode_column(index, column), None
        rows = slice(None, None, 1 + len(encoded) // _DRIFT_SAMPLE_SIZE)
        if not isinstance(column, FactorizedColumn):
            message = _describe_numeric_drift(name, column[rows], summary, self.kinds_[index] == "date")
        elif isinstance(summary, CategoricalSummary):
            sample = FactorizedColumn(column.indices[rows], column.values)
            message = _describe_categorical_drift(name, sample, encoded[rows], summary)
        if message:
            emit_warning(message, UnfamiliarValuesWarning, stacklevel=2)
        return encoded

    def _assemble_output(
        self,
        row_count: int,
        columns: Iterable[np.ndarray],
        terms: sparse.csr_array | None,
        order: Literal["C", "F"],
        people: np.ndarray | None = None,
    ) -> np.ndarray | CodedTable:
        if self.form == "onehot":
            return _build_onehot_matrix(self.summaries_, list(columns), terms)
        codes = np.empty((row_count, len(self.codings_)), dtype=select_code_dtype(self.codings_), order=order)
        for index, column in enumerate(columns):
            codes[:, index] = column
        table = CodedTable(codes, self.codings_, self.form, people, terms)
        return np.asarray(table) if self._has_dense_output else table

    # If this method is absent, scikit-learn's `set_output` does not try to convert a CodedTable to a frame.
    @available_if(lambda self: self.form == "onehot")
    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return the name of each column of the matrix.

        Parameters
        ----------
        input_features : None
            Ignored.
        """
        names = [f"{self.columns_[index]}{suffix}" for index, suffix in list_onehot_features(self.summaries_)]
        return np.array(names or ["constant"], dtype=object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags


# The form "onehot": standardized numbers, indicators of their missing and special values, categories, terms


def list_onehot_features(summaries: list[Summary]) -> list[tuple[int, str]]:
    """For each feature, return the index of its source column and the suffix of its name."""
    numbers, indicators, categories, terms = [], [], [], []
    for index, summary in enumerate(summaries):
        if isinstance(summary, TextSummary):
            terms += [(index, f":{term}") for term in summary.terms]
        elif isinstance(summary, CategoricalSummary):
            categories += [(index, f"={key}") for key in summary.keys]
        else:
            numbers.append((index, ""))
            indicators += [(index, " missing")] * summary.has_missing_indicator
            indicators += [(index, f"={code:.15g}") for code in summary.special_codes]
    return [*numbers, *indicators, *categories, *terms]


def _build_onehot_matrix(summaries: list[Summary], columns: list[np.ndarray], terms: Any) -> np.ndarray:
    pairs = list(zip(summaries, columns, strict=True))
    numeric = [(summary, numbers) for summary, numbers in pairs if isinstance(summary, NumericSummary)]
    categorical = [(summary, codes) for summary, codes in pairs if isinstance(summary, CategoricalSummary)]
    numeric_width = sum(
        1 + summary.has_missing_indicator + len(summary.special_codes) for summary, _ in numeric
    )
    width = len(list_onehot_features(summaries))
    # Learners require at least one feature, even if no category is frequent enough.
    matrix = np.zeros((len(columns[0]), max(width, 1)), dtype=np.float32)
    for start in range(0, len(matrix) if numeric else 0, BLOCK_ROW_COUNT):
        rows = slice(start, start + BLOCK_ROW_COUNT)
        features = [summary.standardize_values(numbers[rows]) for summary, numbers in numeric]
        for summary, numbers in numeric:
            if summary.has_missing_indicator:
                features.append(~np.isfinite(numbers[rows]))
            features += [numbers[rows] == code for code in summary.special_codes]
        matrix[rows, :numeric_width] = np.array(features, dtype=np.float32).T
    flat_offsets = np.arange(0, matrix.size, matrix.shape[1]) + numeric_width - 1  # Codes start at 1.
    for categories, codes in categorical:
        matrix.ravel()[(flat_offsets + codes)[codes > 0]] = 1
        flat_offsets += len(categories.keys)
    if terms is not None:
        matrix[:, width - terms.shape[1] : width] = terms.toarray()
    return matrix


# Drift


def _describe_numeric_drift(
    name: Hashable, numbers: np.ndarray, summary: NumericSummary, is_date: bool
) -> str | None:
    low, high = (-np.inf, np.inf) if is_date else (summary.low, summary.high)  # New rows have later dates.
    unusual = numbers[~((low <= numbers) & (numbers <= high))]
    if not len(unusual):
        return None
    unusual = unusual[~summary.is_special(unusual)]
    out_of_range = unusual[np.isfinite(unusual)]
    if len(unusual) > 2 * len(out_of_range):
        return _describe_missing(name, ~np.isfinite(numbers), summary.gaps)
    expected_fraction = 0 if summary.flag_unfamiliar(out_of_range).all() else summary.out_of_range_fraction
    if not _has_drifted(len(out_of_range), len(numbers), expected_fraction):
        return None
    return (
        f"{len(out_of_range) / len(numbers):.0%} of column {name!r} lies outside the training range, {low:g} "
        f"to {high:g}, such as {out_of_range[0]:g}, and is clipped to it. Check the unit."
    )


def _describe_categorical_drift(
    name: Hashable, column: FactorizedColumn, codes: np.ndarray, summary: CategoricalSummary
) -> str | None:
    indices, values = column.indices, column.values
    unusual = indices[(codes == 0) | (indices < 0)]
    expected_fraction = min(summary.gaps + summary.rare_fraction, 1)
    if not len(unusual) or not _has_drifted(len(unusual), len(indices), expected_fraction):
        return None
    is_missing = np.array([not key for key in column.compute_keys()])
    unknown = unusual[~is_missing[unusual]]
    if 2 * len(unknown) < len(unusual):
        return _describe_missing(name, is_missing[indices], summary.gaps)
    return (
        f"{len(unknown) / len(indices):.0%} of column {name!r} is values that the model does not know "
        f"and ignores: {format_values([values[index] for index in np.unique(unknown)], 3)}. "
        f"It knows {format_values(filter(None, summary.keys), 5)}."
    )


def _has_drifted(count: int, row_count: int, expected_fraction: float) -> bool:
    """Return whether `count` exceeds its expectation by a large fraction and by three standard errors."""
    margin = max(_MIN_DRIFT_FRACTION, 3 * sqrt(expected_fraction * (1 - expected_fraction) / row_count))
    return count / row_count - expected_fraction > margin and (
        expected_fraction == 0 or count >= _MIN_DRIFT_COUNT
    )


def _describe_missing(name: Hashable, is_missing: np.ndarray, expected_fraction: float) -> str | None:
    count = int(is_missing.sum())
    if count < _MIN_DRIFT_COUNT or not _has_drifted(count, len(is_missing), expected_fraction):
        return None
    return (
        f"{is_missing.mean():.0%} of column {name!r} is empty, against at most {expected_fraction:.0%} in "
        "training. Check the export."
    )

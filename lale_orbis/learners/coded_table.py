"""A table of small integer codes, and the spline features that a linear model derives from them.

A code is the bin of a number or the index of a category. Trees split on codes directly. For a linear model,
each feature is a function of one column's code, so the feature matrix is `indicators @ basis`. Free text has
no codes: its sparse term features follow the indicators.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from threading import RLock
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from ..utils.validation import convert_to_series

# Under a common penalty, a feature's scale determines how strongly its coefficient is regularized.
_TREND_SCALE = 0.7
_RAMP_SCALE = 0.8
_BIN_SCALE = 0.4
_FLAG_SCALE = 3.0  # For a missing value or a special code.
_TERM_SCALE = 6.0
_MAX_RAMP_COUNT = 10


@dataclass(eq=False)
class ColumnEncoding:
    """What the codes of one column represent.

    Code 0 is a missing number, or a rare or unknown category. Bins follow in ascending order, and categories
    in descending order of frequency.

    Attributes
    ----------
    shares : ndarray of shape (n_codes,)
        The fraction of training rows with each code, or 0 if too few persons had the code.
    values : ndarray of shape (n_codes,) or None
        The mean of each bin, with NaN for code 0 and for special codes. None for categories.
    direction : int
        The monotonic constraint on the score: 1 for non-decreasing, -1 for non-increasing, or 0.
    term_means : ndarray or None
        For free text, the mean of each term's feature in the training rows.
    """

    shares: np.ndarray
    values: np.ndarray | None = None
    direction: int = 0
    term_means: np.ndarray | None = None

    @property
    def n_codes(self) -> int:
        return len(self.shares)


def compute_code_offsets(encodings: list[ColumnEncoding]) -> np.ndarray:
    """Return each column's first index when all codes are numbered consecutively, and then their count."""
    return np.cumsum([0, *(encoding.n_codes for encoding in encodings)], dtype=np.int32)


def select_code_dtype(encodings: list[ColumnEncoding]) -> np.dtype:
    return np.min_scalar_type(max(encoding.n_codes for encoding in encodings) - 1)


class _EncodingCache:
    """Results that all row selections of one table share across threads. It is pickled as empty."""

    def __init__(self) -> None:
        self.lock = RLock()
        self.results: dict[Callable, Any] = {}

    def __reduce__(self) -> tuple:
        return _EncodingCache, ()


@dataclass(eq=False)
class CodedTable:
    """The output of `TablePreparation` for the forms "linear" and "trees".

    `table[indices]` selects rows. The default learners read `codes`. Others read `numpy.asarray(table)`.

    Parameters
    ----------
    codes : ndarray of shape (n_samples, n_features)
        Unsigned integers.
    codings : list of ColumnEncoding
        What each column's codes represent.
    form : {"trees", "linear"}, default="trees"
        Whether `numpy.asarray(table)` gives the codes, with NaN for 0, or spline features.
    people : ndarray of shape (n_samples,), default=None
        Each row's person, numbered from 0, if some persons have several rows.
    terms : sparse array of shape (n_samples, n_terms), default=None
        The TF-IDF features of all text columns. They come last in `numpy.asarray(table)`.

    Examples
    --------
    >>> from lale_orbis.learners import TablePreparation
    >>> table = TablePreparation(form="trees").fit_transform([[10], [20]] * 5)
    >>> table[:3].codes.tolist()
    [[1], [2], [1]]
    """

    codes: np.ndarray
    codings: list[ColumnEncoding]
    form: str = "trees"
    people: np.ndarray | None = None
    terms: sparse.csr_array | None = None
    _cache: _EncodingCache = field(default_factory=_EncodingCache, repr=False)

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `numpy.asarray(table)`."""
        if self.form == "trees":
            return len(self), self.codes.shape[1] + (0 if self.terms is None else self.terms.shape[1])
        return len(self), self.compute_once(build_spline_basis).matrix.shape[1]

    def __getitem__(self, rows: Any) -> CodedTable:
        people, terms = (None if values is None else values[rows] for values in (self.people, self.terms))
        return replace(self, codes=self.codes[rows], people=people, terms=terms)

    def compute_once[Result](self, function: Callable[[list[ColumnEncoding]], Result]) -> Result:
        """Return `function(codings)`, cached for this table and all selections of its rows.

        Parameters
        ----------
        function : callable
            It is also the cache key.
        """
        with self._cache.lock:
            if function not in self._cache.results:
                self._cache.results[function] = function(self.codings)
            return self._cache.results[function]

    def build_indicators(self) -> sparse.csr_array:
        """One-hot encode the codes of all columns, and append `terms`."""
        offsets, codes = self.compute_once(compute_code_offsets), self.codes
        indices = (codes + offsets[:-1]).astype(np.int32, copy=False).ravel()
        if indices.max(initial=0) >= offsets[-1]:  # SciPy would read out of bounds.
            raise ValueError("The table has codes that its preparation does not define.")
        row_offsets = np.arange(0, codes.size + 1, codes.shape[1], dtype=np.int32)
        matrix = sparse.csr_array(
            (np.ones(codes.size), indices, row_offsets), shape=(len(codes), offsets[-1])
        )
        return matrix if self.terms is None else sparse.hstack([matrix, self.terms], format="csr")

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        dtype = dtype or np.float32
        if self.form != "trees":
            features = self.build_indicators() @ self.compute_once(build_spline_basis).matrix
            return features.astype(dtype).toarray()
        codes = np.where(self.codes == 0, np.float32("nan"), self.codes).astype(dtype)
        return codes if self.terms is None else np.hstack([codes, self.terms.toarray()], dtype=dtype)


def count_columns(table: Any) -> int:
    """Return the column count of a matrix, or of a CodedTable's codes."""
    return (table.codes if isinstance(table, CodedTable) else table).shape[1]


def encode_people(people: Any, X: Any) -> np.ndarray | None:
    """Number the person identifiers of the rows of `X` from 0."""
    return None if people is None else pd.factorize(convert_to_series(people, X, "people"))[0]


def stacked(real: Any, synthetic: Any) -> Any:
    """Concatenate two sets of rows from the same preparation.

    Parameters
    ----------
    real, synthetic : CodedTable, DataFrame, sparse matrix or ndarray
        Prepared rows of one type. In a `CodedTable`, each row of `synthetic` counts as a new person.

    Returns
    -------
    CodedTable, DataFrame, sparse matrix or ndarray
        The rows of `real`, followed by those of `synthetic`.

    Examples
    --------
    >>> stacked(np.zeros((2, 3)), np.ones((1, 3))).shape
    (3, 3)
    """
    if isinstance(real, CodedTable):
        people = real.people
        if people is not None:
            people = np.append(people, people.max() + 1 + np.arange(len(synthetic)))
        terms = None if real.terms is None else stacked(real.terms, synthetic.terms)
        return replace(real, codes=stacked(real.codes, synthetic.codes), people=people, terms=terms)
    if isinstance(real, pd.DataFrame):
        return pd.concat([real, synthetic.astype(real.dtypes)], ignore_index=True)
    if sparse.issparse(real):
        return sparse.vstack([real, synthetic], format="csr")
    return np.concatenate([real, synthetic])


class _FeatureKind(IntEnum):
    CATEGORY, FLAG, TREND, RAMP, BIN, TERM = range(6)


@dataclass(eq=False)
class SplineBasis:
    """The features of a linear model as functions of codes. A family is those of one column and one kind."""

    matrix: sparse.csr_array  # Each feature's value at each code, and then at each term.
    families: np.ndarray  # Each feature's family, which has one penalty.
    kinds: np.ndarray  # Each family's `_FeatureKind`.
    signs: np.ndarray  # The sign that each coefficient must have, or 0.


class _FeatureFamily(NamedTuple):
    """The non-zero entries of one family's block of `SplineBasis.matrix`."""

    kind: _FeatureKind
    codes: np.ndarray
    features: np.ndarray
    values: np.ndarray
    feature_count: int
    sign: int = 0


def build_spline_basis(encodings: list[ColumnEncoding]) -> SplineBasis:
    term_counts = [len(encoding.term_means) for encoding in encodings if encoding.term_means is not None]
    blocks = [
        *map(_iter_families, encodings),
        *(
            [_build_indicator_family(_FeatureKind.TERM, np.arange(count), _TERM_SCALE)]
            for count in term_counts
        ),
    ]
    offsets = np.cumsum([0, *(encoding.n_codes for encoding in encodings), *term_counts])
    families, codes, features, feature_count = [], [], [], 0
    for offset, block in zip(offsets[:-1], blocks, strict=True):
        for family in block:
            families.append(family)
            codes.append(offset + family.codes)
            features.append(feature_count + family.features)
            feature_count += family.feature_count
    values = np.concatenate([family.values for family in families])
    indices = np.concatenate(codes), np.concatenate(features)
    sizes = [family.feature_count for family in families]
    return SplineBasis(
        matrix=sparse.csr_array((values, indices), shape=(offsets[-1], feature_count)),
        families=np.repeat(np.arange(len(families)), sizes),
        kinds=np.array([family.kind for family in families]),
        signs=np.repeat([family.sign for family in families], sizes),
    )


def _iter_families(encoding: ColumnEncoding) -> Iterator[_FeatureFamily]:
    is_present = encoding.shares > 0
    if encoding.values is None:
        yield _build_indicator_family(_FeatureKind.CATEGORY, np.flatnonzero(is_present), 1.0)
        return
    is_bin = ~np.isnan(encoding.values)
    yield _build_indicator_family(_FeatureKind.FLAG, np.flatnonzero(is_present & ~is_bin), _FLAG_SCALE)
    bins = np.flatnonzero(is_bin)
    if len(bins) < 2:
        return
    shares = encoding.shares[bins] / encoding.shares[bins].sum()
    # Every curve is non-decreasing, so coefficients of one sign give a monotone sum.
    for kind, curves in (
        (_FeatureKind.TREND, _compute_trends(encoding.values[bins], shares)),
        (_FeatureKind.RAMP, _compute_ramps(shares)),
    ):
        count = curves.shape[1]
        features = np.arange(curves.size) % count
        yield _FeatureFamily(kind, bins.repeat(count), features, curves.ravel(), count, encoding.direction)
    if not encoding.direction:
        yield _build_indicator_family(_FeatureKind.BIN, bins, _BIN_SCALE)


def _build_indicator_family(kind: _FeatureKind, codes: np.ndarray, scale: float) -> _FeatureFamily:
    return _FeatureFamily(kind, codes, np.arange(len(codes)), np.full(len(codes), scale), len(codes))


def _compute_trends(values: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the standardized value and rank of each bin. The rank suits a skewed distribution."""
    trends = np.column_stack([values / (np.abs(values).max() or 1), np.cumsum(shares) - shares / 2])
    trends -= shares @ trends
    deviations = np.sqrt(shares @ trends**2)
    return trends * (_TREND_SCALE / np.where(np.ptp(trends, axis=0) > 0, deviations, np.inf))


def _compute_ramps(shares: np.ndarray) -> np.ndarray:
    """Return centered curves that each increase over one interval of bins, and are constant elsewhere."""
    count = min(_MAX_RAMP_COUNT, len(shares) - 1)
    ramps = (np.linspace(0, count, len(shares))[:, None] - np.arange(count)).clip(0, 1) * _RAMP_SCALE
    return ramps - shares @ ramps

"""Detect the column that identifies each row's person, where persons have several rows.

Unlike a branch's or a product's rows, a person's rows are nearly all in one protected group. No test here
depends on the order of the rows, and none limits the number of rows per person.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from ..groups import Groups
from ..groups.persons import encode_person_ids, find_copies
from ..utils.columns import (
    compute_category_codes,
    convert_to_floats,
    count_changes,
    infer_column_kind,
    sample_row_indices,
)
from ..utils.errors import Note, Parameter
from .associations import drop_protected_columns
from .identifiers import MIN_VALUE_COUNT, SAMPLE_SIZE, classify_column, is_measurement

_MIN_EXPECTED_MISMATCHES = 15
_MIN_REPEATED_ROWS = 10
# The mismatch rate of rows with equal values must be this many times lower than by chance.
_AGREEMENT_FACTOR = 5
# Words or amounts with many rows per value may be segregated jobs or grades, so they need the strict factor.
_STRICT_AGREEMENT_FACTOR = 20
_MANY_ROWS_PER_VALUE = 20
# A column with few values is tested on a smaller sample.
_MIN_SAMPLE_SIZE, _SUFFICIENT_ROWS_PER_VALUE = 5000, 100
_MIN_DESIGN_EFFECT = 1.25
_MIN_INTRACLASS_CORRELATION = 0.05
_UNIQUENESS_SAMPLE_SIZE = 2000
_DATE_OR_AMOUNT = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}(?:[ T].*)?|\W{0,2}\d[\d ,.']*[.,]\d+ ?\W?"


@dataclass(frozen=True)
class PersonDetection:
    """Which rows belong to one person.

    Attributes
    ----------
    column : hashable or None
        The column that identifies the person. None if `codes` stand for duplicate records.
    codes : ndarray
        A person code for each row, to pass as `people`.
    """

    column: Hashable | None
    codes: np.ndarray

    @property
    def note(self) -> Note:
        """A message that names the column and the number of persons."""
        row_count, person_count = len(self.codes), len(np.unique(self.codes))
        if self.column is None:
            return Note(
                f"{row_count - person_count:,} of {row_count:,} rows are copies of another row. Each counts "
                "as one person with its original. If they are different people, identify them with ",
                Parameter("people"),
                ".",
            )
        return Note(
            f"Took {self.column!r} as the person: {person_count:,} people in {row_count:,} rows. Splits "
            "keep a person's rows together, and intervals count people."
        )


def detect_persons(frame: pd.DataFrame, groups: Groups, outcomes: np.ndarray) -> PersonDetection | None:
    """Detect rows that belong to one person: by a repeating identifier, or else as duplicate records.

    Parameters
    ----------
    frame : DataFrame
        The protected columns and any others, which may be unparsed text.
    groups : Groups
        The protected groups of `frame`.
    outcomes : ndarray of bool
        Whether each row's label or decision is favorable.

    Returns
    -------
    PersonDetection or None
        None if the rows are independent.

    Examples
    --------
    >>> frame = pd.DataFrame({"member": np.repeat(range(60), 5), "sex": np.repeat(["F", "M"] * 30, 5)})
    >>> detect_persons(frame, Groups.of(frame, [{"feature": "sex"}]), np.arange(300) % 2 == 0).column
    'member'
    """
    features = drop_protected_columns(frame, groups)
    if (name := find_person(features, groups.codes, outcomes)) is not None:
        return PersonDetection(name, np.asarray(encode_person_ids(frame[name], frame)))
    # A row number would hide duplicates, and groups and outcomes alone cannot show them.
    row_numbers = [name for name, column in features.items() if _is_row_number(column)]
    if len(row_numbers) == features.shape[1]:
        return None
    codes = find_copies(frame.drop(columns=row_numbers), outcomes)
    return None if codes is None else PersonDetection(None, codes)


def find_person(frame: pd.DataFrame, groups: np.ndarray, outcomes: np.ndarray) -> Hashable | None:
    """Find the column that identifies each row's person.

    Parameters
    ----------
    frame : DataFrame
        The columns other than the protected ones. They may be unparsed text.
    groups, outcomes : ndarray
        A code for each row.

    Returns
    -------
    hashable or None
        The column's name, or None if no person has several rows.

    Examples
    --------
    >>> people = np.repeat(np.arange(100), 3)
    >>> sex, outcomes = np.random.default_rng(0).integers(2, size=(2, 100))[:, people]
    >>> find_person(pd.DataFrame({"visit": range(300), "who": people}), sex, outcomes)
    'who'
    """
    return next(iter(find_person_columns(frame, groups, outcomes)), None)


def find_person_columns(frame: pd.DataFrame, groups: np.ndarray, outcomes: np.ndarray) -> list[Hashable]:
    """Return all columns that identify persons: codes first, then by agreement and by number of values."""
    sampled_rows = sample_row_indices(len(frame), SAMPLE_SIZE)
    # A column with about one value for each group is a recoding of the groups.
    min_value_count = max(MIN_VALUE_COUNT, 2 * len(pd.unique(groups[sampled_rows])))
    priorities = {}
    for name, cells in frame.items():
        rows = sampled_rows[:_MIN_SAMPLE_SIZE]
        codes, values = compute_category_codes(sample := cells.take(rows))
        if len(rows) < min(row_count := _SUFFICIENT_ROWS_PER_VALUE * len(values), len(sampled_rows)):
            rows = sampled_rows[:row_count]
            codes, values = compute_category_codes(sample := cells.take(rows))
        if not min_value_count <= len(values) <= np.count_nonzero(codes >= 0) - _MIN_REPEATED_ROWS:
            continue
        column = _parse_numbers(sample, codes, values)
        other_columns = (other.take(rows) for other_name, other in frame.items() if other_name != name)
        if (priority := _rank_column(column, other_columns, groups[rows], outcomes[rows])) is not None:
            priorities[name] = (*priority, len(values))
    return sorted(priorities, key=priorities.__getitem__)


def _rank_column(
    column: pd.Series, other_columns: Iterable[pd.Series], groups: np.ndarray, outcomes: np.ndarray
) -> tuple[int, bool] | None:
    """Return a sort key that is lower for stronger evidence, or None if `column` identifies no persons."""
    clusters = _Clusters(column)
    by_group = _Agreement(clusters, groups)
    if _has_default_value(column, by_group):
        return None
    if _is_person_attribute(by_group, outcomes) and not _is_code(column, outcomes):
        return 1, False
    if _is_person_code(by_group, outcomes, other_columns) and _is_code(column, outcomes):
        return 0, not by_group.is_constant(_STRICT_AGREEMENT_FACTOR)
    return (2, True) if _is_repeating_identifier(column, by_group, outcomes) else None


class _Clusters:
    """The non-missing rows of a column, partitioned by value. Clusters are numbered in order of value."""

    def __init__(self, column: pd.Series) -> None:
        codes = pd.factorize(column.values, sort=True)[0]
        self.rows = np.flatnonzero(codes >= 0)
        self.codes = codes[self.rows]
        self.sizes = np.bincount(self.codes)

    @cached_property
    def are_large(self) -> bool:
        return bool(np.median(self.sizes[self.sizes > 1]) > _MANY_ROWS_PER_VALUE)


class _Agreement:
    """How well the rows of each cluster agree in a discrete variable, such as the group or the outcome."""

    def __init__(self, clusters: _Clusters, variable: np.ndarray) -> None:
        self.clusters, self.values = clusters, variable[clusters.rows]

    @cached_property
    def mismatch_rates(self) -> np.ndarray:
        """For each cluster, the probability that two of its rows have different values."""
        codes, distinct = pd.factorize(self.values)
        keys, counts = np.unique(self.clusters.codes * len(distinct) + codes, return_counts=True)
        match_counts = np.bincount(keys // len(distinct), counts * (counts - 1.0))
        pair_counts = self.clusters.sizes * (self.clusters.sizes - 1.0)
        return (pair_counts - match_counts) / np.maximum(pair_counts, 1)

    @cached_property
    def mean_mismatch_rate(self) -> float:
        weights = np.minimum(self.clusters.sizes - 1, 3)  # Capped, so that no large cluster dominates.
        return float((self.mismatch_rates * weights).sum() / weights.sum())

    @cached_property
    def is_placeholder(self) -> np.ndarray:
        """A mask of the large clusters with mixed values, such as that of "none" or of a default of 0."""
        is_large = self.clusters.sizes > max(10, 5 * np.median(self.clusters.sizes))
        return is_large & (self.mismatch_rates > 0.1)

    def exceeds_chance(self, chance_rate: float, factor: float = _AGREEMENT_FACTOR) -> bool:
        """Return whether the mismatch rate within clusters is `factor` times lower than `chance_rate`."""
        expected_count = chance_rate * (len(self.values) - len(self.clusters.sizes))
        return expected_count >= _MIN_EXPECTED_MISMATCHES and factor * self.mean_mismatch_rate <= chance_rate

    def is_constant(self, factor: float = _AGREEMENT_FACTOR) -> bool:
        """Return whether the variable is nearly constant within clusters, but not across adjacent ones.

        Adjacent clusters are the baseline: a birth year has one age group, but so has the next year.
        """
        by_cluster = np.empty(len(self.clusters.sizes), self.values.dtype)
        by_cluster[self.clusters.codes] = self.values
        return (
            self.exceeds_chance(_compute_change_rate(by_cluster), factor)
            and count_changes(by_cluster) > len(np.unique(by_cluster)) + 1
        )


def _compute_change_rate(values: np.ndarray) -> float:
    return float(count_changes(values) / max(len(values) - 1, 1))


def _has_default_value(column: pd.Series, by_group: _Agreement) -> bool:
    """Return whether most rows have one value, or a number has a frequent placeholder such as 0."""
    fractions = by_group.clusters.sizes / len(by_group.values)
    if fractions.max() > 0.5:
        return True
    return infer_column_kind(column) == "number" and fractions[by_group.is_placeholder].sum() > 0.1


def _is_person_attribute(by_group: _Agreement, outcomes: np.ndarray) -> bool:
    """Test a name or an amount. A first name or a survey weight also has one group, but not one outcome."""
    return (
        by_group.is_constant()
        and (not by_group.clusters.are_large or by_group.is_constant(_STRICT_AGREEMENT_FACTOR))
        and _has_correlated_outcomes(by_group, outcomes)
        and not by_group.is_placeholder.any()
    )


def _is_person_code(by_group: _Agreement, outcomes: np.ndarray, other_columns: Iterable[pd.Series]) -> bool:
    """Test a column of assigned codes."""
    clusters = by_group.clusters
    by_outcome = _Agreement(clusters, outcomes)
    if by_group.is_constant() or (by_outcome.is_constant() and not clusters.are_large):
        return True
    # Codes may have been assigned group by group. Then the outcomes or other columns must show the person.
    if not by_group.exceeds_chance(_compute_change_rate(by_group.values)):
        return False
    grouped_outcomes = by_outcome.values[np.argsort(by_group.values, kind="stable")]
    return (
        by_outcome.exceeds_chance(_compute_change_rate(grouped_outcomes))
        or _has_correlated_outcomes(by_group, outcomes)
        or any(_Agreement(clusters, _discretize_column(other)).is_constant() for other in other_columns)
    )


def _is_repeating_identifier(column: pd.Series, by_group: _Agreement, outcomes: np.ndarray) -> bool:
    """Test for an identifier that repeats without any agreement, as a household's does across groups."""
    if (by_group.clusters.sizes - 1)[~by_group.is_placeholder].sum() < _MIN_REPEATED_ROWS:
        return False
    if classify_column(column, outcomes) != "identifier":
        return False
    return infer_column_kind(column) != "category" or not _match_majority(column, f"^(?:{_DATE_OR_AMOUNT})$")


def _has_correlated_outcomes(by_group: _Agreement, outcomes: np.ndarray) -> bool:
    """Return whether adjacent clusters differ in their outcomes more than independent rows would.

    Successive differences of residuals remove the effect of the groups and of any smooth trend.
    """
    clusters = by_group.clusters
    residuals = _subtract_group_means(outcomes[clusters.rows], by_group.values)
    if not (variance := residuals.var()):
        return False
    differences = np.diff(np.bincount(clusters.codes, residuals) / clusters.sizes) ** 2 / variance
    expected = 1 / clusters.sizes[1:] + 1 / clusters.sizes[:-1]
    design_effect = (differences / expected).mean()
    correlation = (design_effect - 1) / ((2 / expected).mean() - 1 + 1e-9)
    min_design_effect = max(_MIN_DESIGN_EFFECT, 1 + 3 * np.sqrt(3 / len(differences)))
    return bool(design_effect >= min_design_effect and correlation >= _MIN_INTRACLASS_CORRELATION)


def _subtract_group_means(outcomes: np.ndarray, groups: np.ndarray) -> np.ndarray:
    groups, is_first_class = pd.factorize(groups)[0], outcomes == np.median(outcomes).round()
    return is_first_class - (np.bincount(groups, is_first_class) / np.bincount(groups))[groups]


def _discretize_column(column: pd.Series) -> np.ndarray:
    """Return category codes, or for numbers whether each is above the median."""
    codes, values = compute_category_codes(column)
    column = _parse_numbers(column, codes, values)
    if (kind := infer_column_kind(column)) == "category" or not len(values):
        return codes
    numbers = convert_to_floats(column, kind)
    return numbers > np.nanmedian(numbers)


def _parse_numbers(column: pd.Series, codes: np.ndarray, values: np.ndarray) -> pd.Series:
    """Convert text to numbers, unless the spelling matters, as for 007 and 7."""
    if infer_column_kind(column) != "category":
        return column
    texts = pd.Series(values).astype("str")
    numbers = pd.to_numeric(texts, errors="coerce").astype(float)
    parsed = numbers if numbers.nunique() == len(texts) else texts
    return pd.Series(parsed.array.take(codes, allow_fill=True), name=column.name)


def _is_code(column: pd.Series, outcomes: np.ndarray) -> bool:
    """Return whether the values look assigned: numbers that measure nothing, or text with digits or "@"."""
    if infer_column_kind(column) == "category":
        return _match_majority(column, r"[\d@]")
    return not is_measurement(column, outcomes)


def _match_majority(texts: pd.Series, pattern: str) -> bool:
    return bool(texts.dropna()[:1000].str.contains(pattern).mean() > 0.5)


def _is_row_number(column: pd.Series) -> bool:
    """Return whether all values are distinct, and are not fractional like a measurement."""
    sample = column.head(_UNIQUENESS_SAMPLE_SIZE)
    if not sample.is_unique or sample.astype("str").str.fullmatch(r"-?\d*[.,]\d*[1-9]\d*").any():
        return False
    return column.is_unique

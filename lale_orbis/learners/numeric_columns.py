"""Summarize and bin a numeric column, such that no stored value describes fewer than `min_count` persons."""

from dataclasses import dataclass, field
from itertools import pairwise, starmap

import numpy as np
import pandas as pd

from .coded_table import ColumnEncoding

MAX_BIN_COUNT = 240  # With the special codes, a code fits in one byte.
_MAX_SAMPLE_SIZE = 100_000
_MAX_SPECIAL_CODE_COUNT = 3  # At each end, as in 997, 998 and 999.
_MIN_SPECIAL_CODE_DISTANCE = 2  # As a multiple of the range of the other values.

_MIN_LOOKUP_ROW_COUNT = 1000  # Below this, building the lookup table takes longer than it saves.
_PREFIX_BIT_COUNT = 19  # The sign, the exponent and ten mantissa bits of a float32.
_LOOKUP_BLOCK_SIZE = 2**15  # Fits in the CPU cache.
_AMBIGUOUS = 0


@dataclass(eq=False)
class NumericSummary:
    """The fitted range and bins of a column of numbers, of dates as Unix seconds, or of bands as midpoints.

    Attributes
    ----------
    low, high : float
        The training range, without special codes and without the few most extreme persons.
    center, scale : float
        The median, and the standard deviation within that range.
    has_missing_indicator : bool
        Whether enough persons had a missing value to learn from. If not, it is imputed with `center`.
    gaps, out_of_range_fraction : float
        The fractions of training rows that were missing, and that were outside the range.
    special_codes : ndarray
        Frequent values that are far from all others, such as 999999999.
    edges : ndarray
        A number's code is 1 plus the count of edges below it.
    outlier_bounds : ndarray of shape (2,)
        A value outside these bounds is unfamiliar.
    band_keys : list of str
        For a column of bands, the spellings that enough persons share. Only exports use them.
    may_be_duration : bool
        False if the column is known to contain no durations. Only exports use it.
    """

    low: float = 0.0
    high: float = 0.0
    center: float = 0.0
    scale: float = 1.0
    has_missing_indicator: bool = False
    gaps: float = 0.0
    out_of_range_fraction: float = 0.0
    special_codes: np.ndarray = field(default_factory=lambda: np.empty(0))
    edges: np.ndarray = field(default_factory=lambda: np.empty(0))
    outlier_bounds: np.ndarray = field(default_factory=lambda: np.array([-np.inf, np.inf]))
    band_keys: list[str] = field(default_factory=list)
    may_be_duration: bool = True

    @property
    def missing_code(self) -> int:
        return 0 if self.has_missing_indicator else 1 + int(self.edges.searchsorted(self.center))

    def encode_values(self, numbers: np.ndarray) -> np.ndarray:
        """Return each number's code.

        A float's leading bits, its prefix, are monotone in its value, and few prefixes contain an edge. For
        the others, a lookup table gives the code about ten times as fast as a binary search.
        """
        if len(numbers) < _MIN_LOOKUP_ROW_COUNT:
            return self._search_codes(numbers)
        codes = np.empty(len(numbers), dtype=np.uint8)
        with np.errstate(over="ignore", invalid="ignore"):  # An infinite prefix is ambiguous.
            table = _build_lookup_table(_compute_prefixes(self.edges + 0.0, self.center))  # -0 + 0 is 0.
            for start in range(0, len(numbers), _LOOKUP_BLOCK_SIZE):
                rows = slice(start, start + _LOOKUP_BLOCK_SIZE)
                codes[rows] = table.take(_compute_prefixes(numbers[rows], self.center), mode="wrap")
        ambiguous_rows = np.flatnonzero(codes == _AMBIGUOUS)
        codes[ambiguous_rows] = self._search_codes(numbers[ambiguous_rows])
        return codes

    def _search_codes(self, numbers: np.ndarray) -> np.ndarray:
        codes = self.edges.searchsorted(numbers).astype(np.uint8) + 1
        is_finite = np.isfinite(numbers)
        if np.count_nonzero(is_finite) < len(numbers):
            codes[~is_finite] = self.missing_code
        return codes

    def is_special(self, numbers: np.ndarray) -> np.ndarray:
        return (numbers[:, None] == self.special_codes).any(axis=1)

    def standardize_values(self, numbers: np.ndarray) -> np.ndarray:
        """Clip, so that a linear model does not extrapolate, and scale. Missing and special values are 0."""
        scaled = (numbers.clip(self.low, self.high) - self.center) / self.scale
        scaled[~np.isfinite(numbers)] = 0
        for code in self.special_codes:
            scaled[numbers == code] = 0
        return scaled

    def flag_unfamiliar(self, numbers: np.ndarray) -> np.ndarray:
        """Flag outliers, and missing values if the training rows had none."""
        is_outlier = (numbers < self.outlier_bounds[0]) | (numbers > self.outlier_bounds[1])
        return np.where(np.isfinite(numbers), is_outlier & ~self.is_special(numbers), self.gaps == 0)


def _compute_prefixes(numbers: np.ndarray, center: float) -> np.ndarray:
    """The resolution is finest around `center`."""
    return (numbers - center).astype(np.float32).view(np.uint32) >> (32 - _PREFIX_BIT_COUNT)


def _build_lookup_table(edge_prefixes: np.ndarray) -> np.ndarray:
    """Return each prefix's code. Positive numbers ascend in the first half; negative ones then descend."""
    half = 2 ** (_PREFIX_BIT_COUNT - 1)
    is_negative = edge_prefixes >= half
    negative_count = np.count_nonzero(is_negative)
    bounds = np.concatenate(
        [[0], edge_prefixes[~is_negative], [half], edge_prefixes[is_negative][::-1], [2 * half]]
    )
    codes = 1 + np.append(
        np.arange(negative_count, len(edge_prefixes) + 1), np.arange(negative_count, -1, -1)
    )
    table = codes.astype(np.uint8).repeat(np.diff(bounds))
    table[edge_prefixes] = _AMBIGUOUS
    infinity = int(_compute_prefixes(np.array([np.inf]), 0)[0])
    table[infinity:half] = table[half + infinity :] = _AMBIGUOUS  # Includes NaN.
    return table


def sample_person_rows(
    row_count: int, people: np.ndarray | None, max_count: int = _MAX_SAMPLE_SIZE
) -> np.ndarray | slice:
    """Return a fixed sample of at most `max_count` rows, with at most one row of each person."""
    if people is None and row_count <= max_count:
        return slice(None)
    rng = np.random.default_rng(0)
    if people is None:
        return np.sort(rng.choice(row_count, max_count, replace=False))
    # Each person's first row would often be from the earliest period, and so unrepresentative.
    shuffled = rng.permutation(row_count)
    _, first_indices = np.unique(people[shuffled], return_index=True)
    return np.sort(shuffled[np.sort(first_indices)[:max_count]])


def _sample_numbers(
    numbers: np.ndarray, people: np.ndarray | None, person_rows: np.ndarray | slice, min_count: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the numbers to describe, and their person codes if a person has several of them.

    `person_rows` is the result of `sample_person_rows`. Those rows suffice unless they are too few to fill
    all bins and the column varies within persons.
    """
    sample = numbers[person_rows]
    if people is None or len(sample) >= MAX_BIN_COUNT * min_count:
        return sample, None
    number_by_person = np.empty(people.max() + 1)
    number_by_person[people[person_rows]] = sample
    if np.array_equal(number_by_person[people], numbers, equal_nan=True):
        return sample, None
    rows = sample_person_rows(len(numbers), None)
    return numbers[rows], people[rows]


def describe_numbers(
    column: np.ndarray,
    people: np.ndarray | None,
    person_rows: np.ndarray | slice,
    min_count: int,
    max_bins: int = MAX_BIN_COUNT,
    direction: int = 0,
    is_date: bool = False,
) -> tuple[NumericSummary, ColumnEncoding]:
    """Find the special codes, range and bins."""
    sample, people = _sample_numbers(column, people, person_rows, min_count)
    is_known = np.isfinite(sample)
    known = np.sort(sample[is_known])
    missing_count = len(sample) - len(known)
    persons = missing_persons = _PersonCounter(None, min_count)
    if people is not None:
        persons = _PersonCounter(people[is_known][np.argsort(sample[is_known], kind="stable")], min_count)
        missing_persons = _PersonCounter(people[~is_known], min_count)
    summary = NumericSummary(
        has_missing_indicator=missing_persons.has_min_count(0, missing_count),
        gaps=1 - np.count_nonzero(np.isfinite(column)) / len(column),  # The sample may have none.
    )
    if not persons.has_min_count(0, len(known)):
        shares = np.array([missing_count / len(sample), 1 - missing_count / len(sample)])
        return summary, ColumnEncoding(shares, np.array([np.nan, 0.0]), direction)

    offsets = np.flatnonzero(np.concatenate([[True], known[1:] != known[:-1], [True]]))
    values, counts = known[offsets[:-1]], np.diff(offsets)
    low_count, high_count = _count_special_codes(values, counts, min_count)
    bounds = [*offsets[: low_count + 1], *offsets[len(values) - high_count :]]
    if not all(starmap(persons.has_min_count, pairwise(bounds))):
        low_count = high_count = 0
    regular = slice(low_count, len(values) - high_count)
    summary.special_codes = np.delete(values, regular)
    regular_rows = slice(offsets[regular.start], offsets[regular.stop])
    numbers, persons = known[regular_rows], persons.select_rows(regular_rows)
    # Trimming 1% keeps a placeholder such as 9999-12-31 out of the range of dates.
    _set_range(summary, numbers, persons, max(min_count, len(numbers) // 100) if is_date else min_count)
    if is_date:
        summary.outlier_bounds[1] = np.inf  # New rows are expected to have later dates.

    regular_starts = low_count + _find_bin_starts(counts[regular], persons, max_bins)
    starts = np.concatenate([np.arange(low_count), regular_starts, np.arange(regular.stop, len(values))])
    summary.edges = _round_midpoints(values[starts[1:] - 1], values[starts[1:]])
    sizes = np.add.reduceat(counts, starts)
    means = np.add.reduceat(values.clip(summary.low, summary.high) * counts, starts) / sizes
    means = np.maximum.accumulate(means)  # Rounding errors must not break their order.
    if not direction:
        means[:low_count] = means[len(means) - high_count :] = np.nan
    sizes = np.append(missing_count * summary.has_missing_indicator, sizes)
    return summary, ColumnEncoding(sizes / sizes.sum(), np.append(np.nan, means), direction)


@dataclass(frozen=True)
class _PersonCounter:
    """Counts the persons in ranges of sorted numbers. `codes` is None if each number has its own person."""

    codes: np.ndarray | None
    min_count: int

    def select_rows(self, rows: slice) -> _PersonCounter:
        return self if self.codes is None else _PersonCounter(self.codes[rows], self.min_count)

    def has_min_count(self, start: int, stop: int) -> bool:
        count = stop - start if self.codes is None else len(pd.unique(self.codes[start:stop]))
        return bool(count >= self.min_count)

    def find_min_count_index(self) -> int:
        """Return the first index at which `min_count` persons have occurred."""
        if self.codes is None:
            return self.min_count - 1
        return int(np.sort(np.unique(self.codes, return_index=True)[1])[self.min_count - 1])


def _round_midpoints(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """An exact midpoint would disclose one neighbor to anyone who knows the other."""
    with np.errstate(all="ignore"):  # The distance between neighbors may underflow or overflow.
        steps = 10 ** np.floor(np.log10(upper / 2 - lower / 2))
        midpoints = np.rint((lower / 2 + upper / 2) / steps) * steps
    return np.where((lower <= midpoints) & (midpoints < upper), midpoints, lower)


def _count_special_codes(values: np.ndarray, counts: np.ndarray, min_count: int) -> tuple[int, int]:
    """Return how many of the lowest and of the highest distinct values are special codes."""
    high_count = _count_high_codes(values, counts, min_count)
    others = slice(len(values) - high_count)
    low_count = _count_high_codes(-values[others][::-1], counts[others][::-1], min_count)
    # A low code widens the range, and so may have masked a high one.
    return low_count, high_count or _count_high_codes(values[low_count:], counts[low_count:], min_count)


def _count_high_codes(values: np.ndarray, counts: np.ndarray, min_count: int) -> int:
    for count in range(min(_MAX_SPECIAL_CODE_COUNT, len(values) - 3), 0, -1):
        regular_max = values[-count - 1]
        is_far = values[-count] - regular_max > _MIN_SPECIAL_CODE_DISTANCE * (regular_max - values[0])
        if is_far and counts[-count:].min() >= min_count and counts[:-count].sum() >= min_count:
            return count
    return 0


def _set_range(summary: NumericSummary, numbers: np.ndarray, persons: _PersonCounter, min_count: int) -> None:
    """Set the range, center, scale and outlier bounds from the sorted `numbers`."""
    size = len(numbers)
    low_trim, high_trim = (
        min(max(min_count - 1, counter.find_min_count_index()), (size - 1) // 2)
        for counter in (persons, persons.select_rows(slice(None, None, -1)))
    )
    low, high = numbers[low_trim], numbers[-1 - high_trim]
    median = numbers[(size - 1) // 2] / 2 + numbers[size // 2] / 2
    first_decile, last_decile = numbers[size // 10], numbers[-1 - size // 10]
    digits = 2 - int(np.floor(np.log10((last_decile - first_decile) or (high - low) or abs(high) or 1)))

    def round_unless_shared(value: float) -> float:
        start, stop = int(numbers.searchsorted(value)), int(numbers.searchsorted(value, "right"))
        is_shared = stop - start >= min_count and persons.has_min_count(start, stop)
        return float(value) if is_shared else round(float(value), digits)

    summary.low, summary.center, summary.high = sorted(map(round_unless_shared, (low, median, high)))
    clipped = numbers.clip(summary.low, summary.high)
    summary.scale = float((clipped - summary.center).std()) or 1.0
    summary.out_of_range_fraction = float((clipped != numbers).mean())

    # The margin is wider for a long tail, and for a small sample.
    min_margin = (summary.high - summary.low) * (0.25 + 10 * min_count / size)
    lower_bound = summary.low - max(3 * (round_unless_shared(first_decile) - summary.low), min_margin)
    upper_bound = summary.high + max(3 * (summary.high - round_unless_shared(last_decile)), min_margin)
    summary.outlier_bounds = np.array(
        [max(lower_bound, 0) if numbers[0] >= 0 else lower_bound, upper_bound], float
    )


def _find_bin_starts(counts: np.ndarray, persons: _PersonCounter, max_bins: int) -> np.ndarray:
    """Return each bin's first index among the distinct values. Bins are finer in the tails."""
    if len(counts) <= max_bins:
        candidates = np.arange(1, len(counts))
    else:
        # A very frequent value, such as 0, gets its own bin and does not count toward the quantiles.
        is_frequent = counts > counts.sum() / max_bins
        frequent = np.flatnonzero(is_frequent)
        cumulative = np.cumsum(np.where(is_frequent, 0, counts))
        uniform = np.linspace(0, 1, max(max_bins - 2 * len(frequent), 2) + 1)[1:-1]
        quantiles = (uniform + (1 - np.cos(np.pi * uniform)) / 2) / 2
        quantile_starts = cumulative.searchsorted(quantiles * cumulative[-1]) + 1
        candidates = np.unique(np.concatenate([quantile_starts, frequent, frequent + 1]))
    offsets = np.append(0, np.cumsum(counts))
    starts, bin_offset, size = [0], 0, int(offsets[-1])
    for start, offset in zip(candidates.tolist(), offsets[candidates].tolist(), strict=True):
        if (
            persons.has_min_count(bin_offset, offset)
            and persons.has_min_count(offset, size)
            and len(starts) < max_bins
        ):
            starts.append(start)
            bin_offset = offset
    return np.array(starts)

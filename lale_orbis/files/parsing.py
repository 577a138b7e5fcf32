"""Recognize and parse the text of cells: missing-value markers, codes, numbers and dates.

These functions hold no state. `conversion` decides which of them applies to a column.
"""

import datetime
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

from ..utils.columns import normalize_category

MAX_EXACT_DIGITS = 15  # The precision of a float, and so of a spreadsheet.
DIGIT_CODE_PATTERN = rf"0\d+|[+-]?\d{{{MAX_EXACT_DIGITS + 1},}}"  # Conversion to a number would lose digits.
LETTER_CODE_PATTERN = r"[A-Za-z]{1,3}-?\d[\w.]*|\d{4}[A-Z]"  # Such as diagnosis V44 or procedure 3074F.

_BARE_NUMBER = r"[+-]?[\d.,]+([eE][+-]?\d+)?"
_FORMATTED_NUMBER = (
    r"^(?P<before>[+(-]?) ?(?P<currency>\p{Sc}?) ?(?P<inside>[(-]?)(?P<digits>\d[\d.,' ]*\d|\d)"
    r"(?P<after>[)-]?)(?P<unit> ?[%\p{Sc}]| [\pL°][\pL/²³.]*|)(?P<last>\)?)$"
)

_TIME = r"[T ]+\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AaPp][Mm])?(?: ?(?:Z|UTC|[+-]\d\d(?::?\d\d)?))?"
_YEAR_FIRST = r"\d{4}[-/.]\d{1,2}[-/.]\d{1,2}"
_YEAR_LAST = r"\d{1,2}[-/.]\d{1,2}[-/.](?:\d{4}|\d\d)"
_MONTH_NAME = r"(?:\d{1,2}[-. ]+[A-Za-z]{3,9}|[A-Za-z]{3,9}[. ]+\d{1,2})[-., ]+(?:\d{4}|\d\d)"
_DAY = f"(?:{_YEAR_FIRST}|{_YEAR_LAST}|{_MONTH_NAME})"
_PERIOD = r"(?i)\d{4}[- ]?Q[1-4]|Q[1-4][- ]?\d{4}|\d{4}[-/]\d\d?|(?:\d\d?|[a-z]{3,9})[-/ ]\d{4}"
DATE_PATTERN = f"{_DAY}(?:{_TIME})?"
TWO_DIGIT_YEAR_PATTERN = rf"\w{{1,2}}\W+\w+\W+\d\d(?:{_TIME})?|[A-Za-z]+\W+\d+\W+\d\d(?:{_TIME})?"
_FORMATS_BY_ORDER = {"dmy": ["%d %m %Y", "%d %m %y"], "mdy": ["%m %d %Y", "%m %d %y"]}
_UNAMBIGUOUS_FORMATS = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %d %y"]

# These are missing values among numbers, dates or booleans. Among other words they are categories.
_PLACEHOLDERS = {"na", "n/a", "n.a.", "nan", "nat", "null", "none", "nil", "missing", "unknown", "<na>"}
_PLACEHOLDERS |= {"?", "-", "--", "\N{EN DASH}", "\N{EM DASH}", ".", "\\n"}
_PLACEHOLDERS |= {"inf", "+inf", "-inf", "infinity", "-infinity"}
_PLACEHOLDERS |= {"#n/a", "#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"}

_WITHHELD = "available|provided|reported|stated|specified|disclosed|known|recorded|collected|given|answered"
_NON_RESPONSE = re.compile(
    rf"\?+|-+|n/a|missing|no (answer|response|data)|not applicable|(\w+ )*not ({_WITHHELD})\b.*"
    r"|(unknown|unspecified|undisclosed|unreported|unavailable|unanswered|refused?|declined?s?)\b.*"
    r"|(i |patient |applicant )?(prefers?|would rather|rather|chose|choose|wish) not\b.*"
    r"|(i )?(do not|does not|did not|don.?t) (wish|want|know|answer|disclose|self)\b.*"
    r"|(i|patient|applicant) (declined?|refused?)\b.*"
)


def is_missing_label(text: str) -> bool:
    """Return whether `text` is a missing outcome or group. "None" is not, as in `disability=None`."""
    return text.strip().lower() in _PLACEHOLDERS - {"none", "nil"}


def is_non_response(text: str) -> bool:
    """Return whether `text` is a non-response, such as "Race Not Available" or "Decline to self-identify"."""
    return _NON_RESPONSE.fullmatch(re.sub(r"[\s_]+", " ", text).strip().casefold()) is not None


def normalize_label(value: object) -> str:
    """Like `normalize_category`, but also remove a trailing period, so that "yes." equals "yes"."""
    return normalize_category(re.sub(r"(?<=[^\d.])\.\s*$", "", value) if isinstance(value, str) else value)


def normalize_code(value: object) -> str:
    """Like `normalize_category`, but equal for all spellings of an integer: 6, "6", "6.0" and "6,0"."""
    return re.sub(r"^(-?\d+)(?:\.0+|,00?)$", r"\1", normalize_category(value))


def unify_dtype(cells: pd.Series) -> pd.Series:
    """Convert a column of objects to numbers or dates if all cells are such, and otherwise to text."""
    if cells.dtype != object and cells.dtype != "category":
        return cells
    cells = cells.astype(object)
    inferred_type = infer_dtype(cells, skipna=True)
    if inferred_type in ("integer", "floating", "mixed-integer-float"):
        return cells.astype("float64")
    return pd.to_datetime(cells) if inferred_type in ("date", "datetime") else convert_to_text(cells)


def convert_to_text(cells: pd.Series) -> pd.Series:
    """Convert cells to strings, with 12.0 as "12" and dates in ISO 8601."""
    if cells.dtype.kind == "f" or (cells.dtype == object and infer_dtype(cells, skipna=True) != "string"):
        cells = cells.astype(object).map(_format_cell, na_action="ignore")
    return cells.astype("str")


def _format_cell(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return cell.isoformat() if isinstance(cell, datetime.date) else str(cell)


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the strings that fully match `pattern`. Arrow has far less overhead than pandas."""
    matches = pc.match_substring_regex(texts, f"^(?:{pattern})$")
    return matches.fill_null(False).to_numpy(zero_copy_only=False)


def convert_to_arrow(texts: pd.Series) -> pa.Array:
    """Convert strings to one contiguous array, with null for a missing one."""
    return pa.chunked_array(pa.array(texts, pa.large_string(), from_pandas=True)).combine_chunks()


@dataclass(frozen=True)
class FactorizedText:
    """A text column as distinct values and codes, so that each value is parsed only once."""

    column: pd.Series
    array: pa.Array  # The distinct values, without outer whitespace.
    codes: np.ndarray  # Each row's index in `array`, or -1 for an empty cell.
    counts: np.ndarray  # Each value's number of rows.
    is_placeholder: np.ndarray  # Whether each value is a missing-value marker such as "n/a".

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        stripped = pc.utf8_trim_whitespace(convert_to_arrow(column))
        encoded = pc.if_else(pc.equal(stripped, ""), None, stripped).dictionary_encode()
        array, codes = encoded.dictionary, encoded.indices.fill_null(-1).to_numpy()
        is_placeholder = pc.is_in(pc.utf8_lower(array), pa.array(_PLACEHOLDERS))
        counts = np.bincount(codes + 1, minlength=len(array) + 1)[1:]
        return cls(column, array, codes, counts, is_placeholder.to_numpy(zero_copy_only=False))

    @cached_property
    def values(self) -> pd.Series:
        return pd.Series(self.array, dtype="str")

    def match_pattern(self, pattern: str) -> np.ndarray:
        return match_pattern(self.array, pattern)

    def expand_to_rows(self, parsed_values: pd.Series) -> pd.Series:
        """Convert a series with one element for each distinct value to one with an element for each row."""
        return pd.Series(parsed_values.array.take(self.codes, allow_fill=True), self.column.index)

    def compute_row_fraction(self, value_mask: np.ndarray) -> float:
        """Return the number of rows with a value in `value_mask`, divided by that of non-missing rows."""
        return self.counts[value_mask].sum() / max(self.counts[~self.is_placeholder].sum(), 1)

    def describe_first_cell(self, value_mask: np.ndarray | pd.Series) -> str:
        """Name the column, the value and the row of the first cell whose value is in `value_mask`."""
        code = int(np.argmax(value_mask))
        row_number = self.column.index[np.argmax(self.codes == code)]
        return f"Column {self.column.name!r} has {self.values.iloc[code][:60]!r} in row {row_number}"


class NumberParser:
    """Split stripped strings into sign, digits and unit, to parse them with either decimal mark.

    Examples
    --------
    >>> parser = NumberParser(pd.Series(["1.234", "(12 €)", "7,5%", "many"]))
    >>> parser.parse_values(decimal=",").tolist(), parser.units.tolist()
    ([1234.0, -12.0, 0.075, nan], ['', '€', '%', ''])
    """

    def __init__(self, texts: pd.Series) -> None:
        text = convert_to_arrow(texts.astype("str"))
        if not pc.all(pc.string_is_ascii(text), min_count=0).as_py():
            text = pc.replace_substring(pc.utf8_normalize(text, "NFKC"), "\N{MINUS SIGN}", "-")
            text = pc.replace_substring(text, "\N{RIGHT SINGLE QUOTATION MARK}", "'")
        self._digits, self._signs, self.units = text, np.ones(len(text)), np.full(len(text), "", object)
        is_formatted = ~match_pattern(text, _BARE_NUMBER)
        is_formatted[is_formatted] = match_pattern(text.filter(is_formatted), r"[^a-zA-Z\d]*\d.*")
        if is_formatted.any():  # The pattern is slow to compile.
            captures = pc.extract_regex(text.filter(is_formatted), _FORMATTED_NUMBER)
            before, currency, inside, digits, after, unit, last = captures.flatten()
            signs = before.to_pandas() + inside.to_pandas() + after.to_pandas() + last.to_pandas()
            self._digits = pc.replace_with_mask(text, is_formatted, digits)
            self._signs[is_formatted] = signs.map({"": 1, "+": 1, "-": -1, "()": -1})
            self.units[is_formatted] = (currency.to_pandas() + unit.to_pandas()).fillna("").str.strip()

    def parse_values(self, decimal: str) -> np.ndarray:
        """Return floats, with NaN for a string that is invalid with the mark `decimal`. 12% is 0.12."""
        thousands = "," if decimal == "." else "."
        integer = rf"\d+|[1-9]\d{{0,2}}([{thousands}' ]\d{{3}})+"
        if decimal == ".":
            integer += r"|[1-9]\d?(,\d\d)+,\d{3}"  # Indian grouping, as in 12,34,567.
        pattern = rf"^[+-]?(({integer})([{decimal}]\d*)?|[{decimal}]\d+)([eE][+-]?\d+)?$"
        digits = pc.if_else(pc.match_substring_regex(self._digits, pattern), self._digits, None)
        for old, new in [(thousands, ""), ("'", ""), (" ", ""), (",", ".")]:
            digits = pc.replace_substring(digits, old, new)
        numbers = self._signs * digits.cast(pa.float64()).to_numpy(zero_copy_only=False)
        is_percentage = self.units == "%"
        numbers[is_percentage] = (numbers[is_percentage] / 100).round(14)
        return np.where(np.isfinite(numbers), numbers, np.nan)


def is_number(texts: pd.Series, *, words_as_units: bool = True) -> np.ndarray:
    """Return a mask of the strings that are numbers with either decimal mark, with or without a unit.

    Without `words_as_units`, only symbols such as "$" and "%" are units.

    Examples
    --------
    >>> is_number(pd.Series(["1.234,5", " $12", "12 kg", "V44", "1.2.3", None])).tolist()
    [True, True, True, False, False, False]
    """
    parser = NumberParser(texts.astype("str").str.strip())
    is_valid = ~np.isnan(parser.parse_values(".")) | ~np.isnan(parser.parse_values(","))
    return is_valid if words_as_units else is_valid & ~np.strings.isalpha(parser.units.astype("U1"))


def parse_dates_by_order(values: pd.Series) -> dict[str, pd.Series]:
    """Parse `values` in the orders "dmy" and "mdy". Zoned times become UTC, and invalid values NaT."""
    text = values.where(values.str.fullmatch(DATE_PATTERN))
    dates = _parse_distinct(text.where(text.str.match(_YEAR_FIRST)), ["ISO8601"])
    text = text.where(dates.isna())
    if text.isna().all():
        return dict.fromkeys(_FORMATS_BY_ORDER, dates)
    days = text.str.replace(f"{_TIME}$", "", regex=True)
    times = _parse_distinct(text.str.replace(f"^{_DAY}", "2000-01-01", regex=True), ["mixed"])
    times -= pd.Timestamp("2000-01-01")
    is_ambiguous = days.str.fullmatch(_YEAR_LAST)
    days = days.str.replace("[-/., ]+", " ", regex=True).str.replace(r"[Ss]ept\b", "Sep", regex=True)
    dates = dates.fillna(_parse_distinct(days.where(~is_ambiguous), _UNAMBIGUOUS_FORMATS) + times)
    return {
        order: dates.fillna(_parse_distinct(days.where(is_ambiguous), formats) + times)
        for order, formats in _FORMATS_BY_ORDER.items()
    }


def _parse_distinct(texts: pd.Series, formats: list[str]) -> pd.Series:
    """Parse each distinct string by the first of `formats` that fits it."""
    codes, distinct = texts.factorize()
    dates = pd.Series(pd.NaT, range(len(distinct)), dtype="datetime64[us]")
    for date_format in formats:
        parsed = pd.to_datetime(distinct, format=date_format, errors="coerce", utc=True)
        dates = dates.fillna(pd.Series(parsed.tz_convert(None).as_unit("us")))
    return pd.Series(dates.array.take(codes, allow_fill=True), texts.index)


def parse_periods(column: pd.Series) -> pd.Series:
    """Convert months and quarters, such as "Mar 2024" or "2024Q1", to their first days, if all cells are."""
    if column.dtype.kind != "O":
        return column
    periods = pd.Series(column.dropna().unique(), dtype="str")
    if periods.empty or not periods.str.fullmatch(_PERIOD).all():
        return column
    months = periods.str.replace(r"(?i)^(Q\d)\W?(\d+)$", r"\2\1", regex=True)
    months = months.str.replace(r"(?i)\W?Q(\d)$", lambda match: f"-{3 * int(match[1]) - 2:02}", regex=True)
    days = _parse_distinct(months, ["mixed"])
    return column if days.hasnans else days.set_axis(periods).reindex(column).set_axis(column.index)


def infer_last_year(dates: pd.Series) -> int:
    """Infer the last year of dates with two-digit years: they are contiguous, and not far in the future."""
    years = sorted(set(dates.dt.year.dropna().astype(int) % 100))
    adjacent_years = zip(years, [*years[1:], years[0] + 100], strict=True)
    last, first = max(adjacent_years, key=lambda pair: pair[1] - pair[0])  # The ends of the widest gap.
    # A wide span may end later, as maturity dates do.
    max_year = pd.Timestamp.now().year + 10 + min((last - first) % 100, 30)
    return max_year - (max_year - last) % 100


def shift_centuries(dates: pd.Series, last_year: int) -> pd.Series:
    """Shift each date by whole centuries into the hundred years that end with `last_year`."""
    centuries = (last_year - dates.dt.year) // 100
    for shift in centuries.dropna().unique():
        dates = dates.mask(centuries == shift, dates + pd.DateOffset(years=100 * int(shift)))
    return dates

"""Parse option values, such as `sex=Male`, `age>=25` or `1..3`, against the columns of a table.

A value is parsed in the format of its column: with the same decimal mark, unit and date order.
"""

import math
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from difflib import SequenceMatcher
from itertools import combinations
from typing import Any

import pandas as pd

from ..files.conversion import ColumnFormat
from ..files.parsing import (
    TWO_DIGIT_YEAR_PATTERN,
    NumberParser,
    normalize_code,
    normalize_label,
    parse_dates_by_order,
    shift_centuries,
)
from ..groups import MIN_DISCLOSURE_COUNT
from ..groups.matching import match_entries
from ..utils.columns import normalize_category
from ..utils.errors import AmbiguousInputError
from ..utils.validation import find_name, format_values, suggest_choices
from .console import print_note

_OPERATOR_PATTERN = re.compile(">=|<=|==|[=<>]")
# A comma before a bare year, as in "April 3, 2024", is not a separator.
_DATE_SEPARATOR_PATTERN = re.compile(r",(?! *\d{2,4} *(?:$|,|\.\.))")
_MAX_NUMERIC_GROUPS = 20
_MAX_COMPARED_SPELLINGS = 50


def parse_column_list(texts: list[str], column_names: list[str]) -> list[str]:
    """Resolve column names, separated by commas unless a whole text is a name."""
    names = []
    for text in texts:
        try:
            names.append(find_name(text, column_names))
        except ValueError:
            names += [find_name(part, column_names) for part in text.split(",") if part]
    return list(dict.fromkeys(names))


def split_condition(text: str, column_names: list[str]) -> tuple[str, str, str]:
    """Split `text` into the longest matching column name, an operator and a value. Both may contain one.

    >>> split_condition("income=>50K", ["Income"])
    ('Income', '=', '>50K')
    """
    operators = list(_OPERATOR_PATTERN.finditer(text))
    with suppress(ValueError):
        return find_name(text, column_names), "", ""
    for operator in reversed(operators):
        with suppress(ValueError):
            return find_name(text[: operator.start()], column_names), operator[0], text[operator.end() :]
    unknown_name = text[: operators[0].start()] if operators else text
    if "!=" in text:
        raise ValueError(f"{text!r} has the unsupported operator '!='. List the other values, as in 'x=a,b'.")
    return find_name(unknown_name.strip(), column_names), "", ""  # raises, and suggests the nearest names


def parse_protected(text: str, frame: pd.DataFrame, formats: Mapping[str, ColumnFormat]) -> dict[str, Any]:
    """Parse `sex=Male`, `age>=25`, `age=25..60` or a bare `race` into an entry of `protected_attributes`."""
    name, operator, value_text = split_condition(text, list(frame.columns))
    column = frame[name]
    if not operator:
        if column.dtype.kind in "iufM" and (value_count := column.nunique()) > _MAX_NUMERIC_GROUPS:
            limit = "1980-01-01" if column.dtype.kind == "M" else 25
            raise ValueError(
                f"Column {name!r} has {value_count:,} values, and each would be a group. Give the reference "
                f"group, as in '{name}>={limit}', or name it in --categorical if its values are codes."
            )
        return {"feature": name}
    # Lale's schema allows no Boolean in a group, but 1 equals True.
    entries = ValueParser(column, formats.get(name, {})).parse_condition(operator, value_text)
    group = [int(entry) if isinstance(entry, bool) else entry for entry in entries]
    if match_entries(pd.Index(column.dropna().unique()), group).all():
        raise ValueError(
            f"Every row with a value has {text.strip()!r}, so there is no group to compare with."
        )
    return {"feature": name, "reference_group": group}


def parse_rule(text: str, frame: pd.DataFrame, formats: Mapping[str, ColumnFormat]) -> dict[str, Any]:
    """Parse `dti<=0.5` or `state=NY,NJ` into an entry of `eligibility`, which must also hold for new rows."""
    name, operator, value_text = split_condition(text, list(frame.columns))
    if not operator:
        raise ValueError(f"--require {text!r} needs a condition, as in 'dti<=0.5' or 'state=NY,NJ'.")
    parser = ValueParser(frame[name], formats.get(name, {}), is_exact=True)
    entries = parser.parse_condition(operator, value_text)
    if match_entries(pd.Index(frame[name].dropna().unique()), entries).all():
        print_note(f"Every row with a value passes --require {text!r}. Check the rule and its unit.")
    return {"feature": name, "values": entries}


def parse_probabilities(tokens: list[str], column_names: list[str]) -> dict[str, Any]:
    """Parse `race White=p_white Black=p_black` into an entry of `protected_attributes`."""
    attribute, *assignments = tokens
    pairs = [[part.strip() for part in assignment.partition("=")[::2]] for assignment in assignments]
    if "=" in attribute or len(pairs) < 2 or not all(map(all, pairs)) or len(dict(pairs)) < len(pairs):
        raise ValueError(
            "--probabilities takes an attribute's name, then two or more different groups, each with its "
            f"column, as in: --probabilities race White=p_white Black=p_black. It got {' '.join(tokens)!r}."
        )
    with suppress(ValueError):  # if a column has that name, it is hidden from the model too
        attribute = find_name(attribute, column_names)
    probabilities = {group: find_name(name, column_names) for group, name in pairs}
    return {"feature": attribute, "probabilities": probabilities}


def print_similar_spellings(attribute: dict, column: pd.Series) -> None:
    """Note the values of a protected column that may be one group, such as "M" and "Male"."""
    frequent_values = column.value_counts().loc[lambda counts: counts > 0].index[:_MAX_COMPARED_SPELLINGS]
    reference_group = attribute.get("reference_group", [])
    pairs = [
        f"{first!r} and {second!r}"
        for first, second in combinations([value for value in frequent_values if isinstance(value, str)], 2)
        if _is_similar_spelling(first, second)
        and not (first in reference_group and second in reference_group)
    ]
    if pairs:
        print_note(
            f"In column {column.name!r}, these count as different groups, but may be spellings of one: "
            f"{'; '.join(pairs[:5])}. If so, spell them alike in the table."
        )


def _is_similar_spelling(first: str, second: str) -> bool:
    """Whether one text is a prefix of the other, or they differ by a typo. Texts with digits never are."""
    short, long = sorted(
        (re.sub(r"[\W_]+", "", normalize_category(text)) for text in (first, second)), key=len
    )
    if not short or re.search(r"\d", short + long):
        return False
    return long.startswith(short) or (
        short[0] == long[0] and SequenceMatcher(None, short, long).ratio() >= 0.8
    )


def parse_unknown_values(
    texts: list[str], table: pd.DataFrame, protected_columns: list[str]
) -> dict[str, list[Any]]:
    """Resolve each --unknown to the distinct cells of `table` that it names, by column.

    A text is `COLUMN=VALUE`, or a `VALUE` of exactly one protected column. Commas separate several values.
    """
    unknown_cells: dict[str, list[Any]] = {}
    for text in texts:
        columns = protected_columns
        # A value may itself contain "=" or a comma, so the whole text is tried first.
        if "=" in text and not _match_cells(text, table[columns]):
            name, operator, value_text = split_condition(text, list(table.columns))
            if operator in ("=", "=="):
                columns, text = [name], value_text
        if not columns:
            raise ValueError(f"--unknown {text!r} names no column. Write it as COLUMN=VALUE.")
        for value in [text] if _match_cells(text, table[columns]) else map(str.strip, text.split(",")):
            matches = _match_cells(value, table[columns])
            if not matches:
                hint = _suggest_values(value, *(table[name] for name in columns))
                raise ValueError(
                    f"The --unknown value {value!r} is not in column {format_values(columns)}. {hint}"
                )
            if len(matches) > 1:
                choices = " or ".join(f"--unknown {shlex.quote(f'{name}={value}')}" for name in matches)
                raise AmbiguousInputError(
                    f"The --unknown value {value!r} occurs in columns {format_values(matches)}, and may be a "
                    "real group in some.",
                    f"Name each column in which it means unknown: {choices}.",
                )
            for name, cells in matches.items():
                unknown_cells.setdefault(name, []).extend(cells)
    return unknown_cells


def _match_cells(value: str, table: pd.DataFrame) -> dict[str, list[Any]]:
    """Return the spellings of `value` in each column that contains it."""
    key = normalize_code(value)
    return {
        name: cells
        for name, column in table.items()
        if (cells := [cell for cell in column.dropna().unique().tolist() if normalize_code(cell) == key])
    }


def count_frequent_values(column: pd.Series) -> pd.Series:
    """Count the values that an error message may quote, because they describe no individual."""
    return column.value_counts().loc[lambda counts: counts >= MIN_DISCLOSURE_COUNT]


def _suggest_values(text: str, *columns: pd.Series) -> str:
    values = [value for column in columns for value in count_frequent_values(column).index]
    return suggest_choices(text, values, "frequent value")


class ValueParser:
    """Parses values and ranges of one column. A range is `[low, high]`, and includes both ends.

    A strict bound moves by the column's resolution, such as 1 or a day. With `is_exact`, by the least amount.
    """

    def __init__(self, column: pd.Series, column_format: ColumnFormat, is_exact: bool = False) -> None:
        self._column, self._format, self._is_exact = column.dropna(), column_format, is_exact
        self._is_datetime = column.dtype.kind == "M"

    def parse_values(self, text: str) -> list[Any]:
        """Parse `White`, `White,Asian`, `25..60` or `>=25` into the column's own values and into ranges."""
        if self._is_datetime:
            ranges = {part: part.split("..", 1) for part in _DATE_SEPARATOR_PATTERN.split(text)}
            return [self._parse_date_range(ends[0], ends[-1], part) for part, ends in ranges.items()]
        distinct_values = self._column.drop_duplicates().tolist()
        values_by_key: dict[str, list[Any]] = {}
        for value in distinct_values:
            values_by_key.setdefault(normalize_label(value), []).append(value)
        is_numeric = pd.api.types.is_numeric_dtype(pd.Series(distinct_values))

        def find_values(part: str) -> list[Any]:
            number = self._convert_to_float(part) if is_numeric else math.nan
            return values_by_key.get(normalize_label(part if math.isnan(number) else number), [])

        if values := find_values(text):  # a value may itself contain a comma
            return values
        if is_numeric and (operator := _OPERATOR_PATTERN.match(text := text.strip())):
            return self.parse_condition(operator[0], text[operator.end() :])
        ends = [self._convert_to_float(end, allow_point=False) for end in text.split("..", 1) if end.strip()]
        is_single_range = ".." in text and not any(map(math.isnan, ends))
        entries: list[Any] = []
        for part in [text] if is_single_range else text.split(","):
            if values := find_values(part):
                entries += values
            elif ".." in part:
                entries.append(self._parse_number_range(part))
            else:
                hint = _suggest_values(part, self._column)
                if is_numeric and len(distinct_values) > _MAX_NUMERIC_GROUPS:
                    hint = "For a range, write 2000.., ..2000 or 1000..2000."
                raise ValueError(f"Column {self._column.name!r} has no value {part.strip()!r}. {hint}")
        return entries

    def parse_condition(self, operator: str, text: str) -> list[Any]:
        """Parse the `text` after `=` into values and ranges, or that after an inequality into one range."""
        if not text.strip():
            raise ValueError(f"'{self._column.name}{operator}' has nothing after {operator!r}. Give a value.")
        if operator in ("=", "=="):
            return self.parse_values(text)
        is_lower_bound, is_strict = operator.startswith(">"), operator in (">", "<")
        if self._is_datetime:
            low, high = (text, "") if is_lower_bound else ("", text)
            return [self._parse_date_range(low, high, operator + text, is_strict)]
        self._check_numeric(operator + text)
        limit = self._parse_number(text)
        if is_strict and self._is_exact:
            limit = math.nextafter(limit, math.inf if is_lower_bound else -math.inf)
        elif is_strict and (self._column % 1 == 0).all():
            limit = math.floor(limit) + 1 if is_lower_bound else math.ceil(limit) - 1
        elif is_strict:
            limit += (1 if is_lower_bound else -1) * 1e-10 * max(abs(limit), 1)
        ends = [limit, math.inf] if is_lower_bound else [-math.inf, limit]
        self._check_range(ends[0], ends[1], operator + text)
        return [ends]

    def _parse_number_range(self, text: str) -> list[float]:
        self._check_numeric(text)
        low, high = (end.strip() for end in text.split("..", 1))
        if low and high.endswith("%") and not low.endswith("%"):
            low += "%"
        ends = [self._parse_number(low) if low else -math.inf, self._parse_number(high) if high else math.inf]
        self._check_range(ends[0], ends[1], text)
        return ends

    def _parse_date_range(self, low: str, high: str, text: str, is_strict: bool = False) -> list:
        """Return ISO dates, with None for an open end. A date without a time stands for the whole day."""
        column, day = self._column, pd.Timedelta(days=1)
        has_days = not self._is_exact and column.equals(column.dt.normalize())
        resolution = day if has_days else pd.Timedelta(microseconds=1)

        def parse_interval(date_text: str) -> tuple[pd.Timestamp, pd.Timestamp]:
            start = self._parse_date(date_text.strip())
            return start, start if ":" in date_text else start + day - resolution

        first: Any = None
        last: Any = None
        if low.strip():
            first = parse_interval(low)[1] + resolution if is_strict else parse_interval(low)[0]
        if high.strip():
            last = parse_interval(high)[0] - resolution if is_strict else parse_interval(high)[1]
        if first is None and last is None:
            raise ValueError(f"{text.strip()!r} has no date. Write a range like 1980-01-01..1989-12-31.")
        self._check_range(first or min(column.min(), last), last or max(column.max(), first), text)
        return [end and end.isoformat().removesuffix("T00:00:00") for end in (first, last)]

    def _parse_date(self, text: str) -> pd.Timestamp:
        by_order = parse_dates_by_order(pd.Series([text], dtype="str"))
        by_order = {order: dates for order, dates in by_order.items() if dates.notna().all()}
        order = self._format.get("date_order")
        candidates = [by_order[order]] if order in by_order else list(by_order.values())
        if len({dates[0] for dates in candidates}) != 1:
            raise ValueError(f"{text!r} is not an unambiguous date. Write it like 1980-01-31.")
        if "last_year" in self._format and re.fullmatch(TWO_DIGIT_YEAR_PATTERN, text):
            return shift_centuries(candidates[0], self._format["last_year"])[0]
        return candidates[0][0]

    def _convert_to_float(self, text: str, allow_point: bool = True) -> float:
        """Parse with the column's decimal mark or, if `allow_point`, a decimal point. NaN if that fails."""
        parser = NumberParser(pd.Series([text.strip()]))
        number = float(parser.parse_values(self._format.get("decimal", "."))[0])
        return float(parser.parse_values(".")[0]) if math.isnan(number) and allow_point else number

    def _parse_number(self, text: str) -> float:
        text = text.strip()
        if math.isnan(number := self._convert_to_float(text)):
            raise ValueError(f"{text!r} is not a number. Write it like 25 or 1234.5.")
        unit, column_unit = NumberParser(pd.Series([text])).units[0], self._format.get("unit")
        if unit and column_unit and unit.casefold() != column_unit.casefold():
            raise ValueError(
                f"{text!r} is in {unit!r}, but column {self._column.name!r} is in {column_unit!r}."
            )
        if self._is_exact and column_unit == "%" and not unit and number > max(1, self._column.max()):
            raise ValueError(
                f"{text!r} means {number:.0%}, because column {self._column.name!r} holds percentages. "
                f"Write {text}%."
            )
        return int(number) if number.is_integer() else number

    def _check_numeric(self, text: str) -> None:
        if self._column.dtype.kind not in "iuf":
            name, examples = self._column.name, count_frequent_values(self._column).index[:1]
            example = "".join(f", as in '{name}={value}'" for value in examples)
            raise ValueError(
                f"{text.strip()!r} needs numbers, but column {name!r} does not hold numbers. "
                f"List its values instead{example}."
            )

    def _check_range(self, low: Any, high: Any, text: str) -> None:
        if low > high:
            raise ValueError(f"The range {text.strip()!r} is reversed. Write the lower end first.")
        if self._column.between(low, high).any():
            return
        # The minimum and the maximum would each be one person's value.
        values = self._column.sort_values().iloc[MIN_DISCLOSURE_COUNT - 1 : 1 - MIN_DISCLOSURE_COUNT]
        spec = "%Y-%m-%d" if self._is_datetime else "g"
        hint = f" Most values are from {values.min():{spec}} to {values.max():{spec}}." if len(values) else ""
        raise ValueError(f"No row of column {self._column.name!r} is in the range {text.strip()!r}.{hint}")

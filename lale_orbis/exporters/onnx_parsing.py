"""Parse string tensors into numbers, dates and ordered bands with standard ONNX operators.

Each function adds nodes to `graph`, and takes and returns tensor names. The results equal those of
`TablePreparation` on the same text.
"""

import math
import re
from collections.abc import Iterable

import numpy as np

from ..learners import parsing
from ..utils.columns import normalize_category
from .onnx_graph import DOUBLE, INT64, STRING, GraphBuilder

MISSING_TEXTS = ("", "nan", "none", "<na>", "nat")  # How pandas formats missing values, in lowercase.

_DECIMAL_PATTERN = r"[+-]?(\d{1,99}\.?\d{0,99}|\.\d{1,99})(e[+-]?\d{1,3})?"

_MONTH_AND_DAY = r"(0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_MULTIPLE_OF_4 = "(0[48]|[2468][048]|[13579][26])"
_DAY = rf"(\d{{4}}-({_MONTH_AND_DAY})|(\d\d{_MULTIPLE_OF_4}|{_MULTIPLE_OF_4}00)-02-29)"
_HOUR, _BASE_60 = r"([01]\d|2[0-3])", r":[0-5]\d"
_DATE_PATTERN = rf"{_DAY}([t ]{_HOUR}{_BASE_60}({_BASE_60}(\.\d{{1,18}})?)?(z|[+-]{_HOUR}({_BASE_60})?)?)?"
# The decimal point is required, or 20240531 would be a duration.
_DURATION_PATTERN = r"-?\d{1,99}\.\d{1,99}(e[+-]?\d{1,3})?"
# Years start in March here, so that a leap day is the last day of its year.
_DAYS_BEFORE_MONTH = np.array([0, 306, 337, 0, 31, 61, 92, 122, 153, 184, 214, 245, 275], dtype=float)
_DAYS_BEFORE_EPOCH = 719_469.0

# Each token that can be adjacent to a band's numbers, repeated as often as it can occur.
_BAND_TOKENS = [
    *"[]()<>=≤≥+-\N{EN DASH}",
    *"$€£¥₹%" * 2,
    *(", ", "to", "under", "below", "than", "over", "above", "or", "and"),
    *("year", "month", "week", "day", "hour"),
]
_MAX_THOUSANDS_SEPARATOR_COUNT = 6
_NOT_A_BAND, _NOT_IN_TABLE = -np.inf, np.inf  # Downstream nodes treat non-finite numbers as missing.


def normalize_texts(graph: GraphBuilder, texts: str, column_count: int) -> str:
    """Strip outer spaces and lowercase A to Z in a matrix. Empty text may become "<na>"."""
    # ONNX strips only while splitting. The prefix guarantees a last piece even if all values are empty.
    prefixed = graph.add_op("StringConcat", graph.add_constant("<na> "), texts)
    stripped = graph.take_columns(_split_texts(graph, prefixed, maxsplit=1), -1)
    flat = graph.add_op("Reshape", stripped, [-1])
    # "C" is the only locale that every machine has.
    lower = graph.add_op(
        "StringNormalizer", flat, case_change_action="LOWER", is_case_sensitive=1, locale="C"
    )
    return graph.add_op("Reshape", lower, [-1, column_count])


def _append_suffix(graph: GraphBuilder, texts: str, suffix: str) -> str:
    return graph.add_op("StringConcat", texts, graph.add_constant(suffix))


def _split_texts(graph: GraphBuilder, texts: str, **attributes: str | int) -> str:
    """Split at spaces or at `delimiter`, along a new last axis that is padded with empty strings."""
    pieces = graph.make_name("pieces")
    graph.add_node("StringSplit", [texts], [pieces, graph.make_name("piece_counts")], **attributes)
    return pieces


def _split_fields(graph: GraphBuilder, texts: str, delimiter: str, field_count: int) -> list[str]:
    """Return a tensor for each of the first `field_count` fields. Absent fields are empty."""
    pieces = _split_texts(graph, _append_suffix(graph, texts, delimiter * field_count), delimiter=delimiter)
    return [graph.take_columns(pieces, index) for index in range(field_count)]


def _match_pattern(graph: GraphBuilder, texts: str, pattern: str) -> str:
    return graph.add_op("RegexFullMatch", texts, pattern=pattern)


def _replace_first(graph: GraphBuilder, texts: str, old: str, new: str) -> str:
    """Replace the first `old`. It is appended as a word beforehand, so that the split has two pieces."""
    pieces = _split_texts(graph, _append_suffix(graph, texts, f" {old}"), delimiter=old, maxsplit=1)
    head = _append_suffix(graph, graph.take_columns(pieces, 0), new)
    return graph.add_op("StringConcat", head, graph.take_columns(pieces, 1))


def parse_numbers(graph: GraphBuilder, texts: str) -> str:
    """Parse one column of decimals, with NaN where missing. Any other text fails the run."""
    texts = normalize_texts(graph, texts, 1)
    is_missing = _match_pattern(graph, texts, "|".join([*MISSING_TEXTS, "[+-]?inf"]))
    is_decimal = _match_pattern(graph, texts, _DECIMAL_PATTERN)
    return _parse_or_fail(graph, texts, is_decimal, is_missing, "write numbers as 12 or 12.5")


def parse_decimals(graph: GraphBuilder, texts: str) -> str:
    """Parse valid decimals into doubles, in any locale.

    A runtime's Cast expects the decimal mark of the process's locale, so "12.5" is rewritten as "125e-1".
    """
    mantissa, exponent = _split_fields(graph, _append_suffix(graph, texts, "e0"), "e", 2)
    whole, fraction = _split_fields(graph, mantissa, ".", 2)
    # No operator returns a string's length, but "1" followed by n digits is between 10**n and 2 * 10**n.
    magnitude = graph.cast_to(graph.add_op("StringConcat", graph.add_constant("1"), fraction), DOUBLE)
    digit_count = graph.add_op("Round", graph.add_op("Div", graph.add_op("Log", magnitude), math.log(10)))
    exponent = graph.cast_to(graph.add_op("Sub", graph.cast_to(exponent, DOUBLE), digit_count), INT64)
    digits = _append_suffix(graph, graph.add_op("StringConcat", whole, fraction), "e")
    return graph.cast_to(graph.add_op("StringConcat", digits, graph.cast_to(exponent, STRING)), DOUBLE)


def _parse_or_fail(graph: GraphBuilder, texts: str, is_decimal: str, is_skipped: str, message: str) -> str:
    """Return doubles where `is_decimal` and NaN where `is_skipped`. Other text fails with `message`."""
    is_valid = graph.add_op("Or", is_decimal, is_skipped)
    checked = graph.add_op("Where", is_valid, graph.add_constant("NaN"), graph.add_constant("invalid"))
    # The runtime's error quotes the name of the failing node.
    missing = graph.add_op("Cast", checked, to=DOUBLE, name=graph.make_name(message))
    decimals = parse_decimals(graph, graph.add_op("Where", is_decimal, texts, graph.add_constant("0")))
    return graph.add_op("Where", is_decimal, decimals, missing)


def parse_dates(graph: GraphBuilder, texts: str, may_be_duration: list[bool]) -> str:
    """Parse ISO 8601 into seconds since 1970, with NaN where missing. Any other text fails the run."""
    texts = normalize_texts(graph, texts, len(may_be_duration))
    is_date = _match_pattern(graph, texts, _DATE_PATTERN)
    dates = graph.add_op("Where", is_date, texts, graph.add_constant("1970-01-01"))

    is_skipped = graph.add_op("Or", is_date, _match_pattern(graph, texts, "|".join(MISSING_TEXTS)))
    is_duration = graph.add_op("And", _match_pattern(graph, texts, _DURATION_PATTERN), may_be_duration)
    message = "write dates as 2024-05-31 or 2024-05-31T14:30:00+02:00, on a day that exists"
    durations = _parse_or_fail(graph, texts, is_duration, is_skipped, message)
    return graph.add_op("Where", is_date, _compute_timestamps(graph, dates), durations)


def _compute_timestamps(graph: GraphBuilder, dates: str) -> str:
    year, month, rest, negative_offset = _split_fields(graph, dates, "-", 4)
    (rest,) = _split_fields(graph, rest, "z", 1)
    rest, positive_offset = _split_fields(graph, rest, "+", 2)
    rest, time_after_t = _split_fields(graph, rest, "t", 2)
    day, time_after_space = _split_fields(graph, rest, " ", 2)
    time = graph.add_op("StringConcat", time_after_t, time_after_space)

    days = _count_days(graph, *(graph.cast_to(part, DOUBLE) for part in (year, month, day)))
    offset = graph.add_op("Sub", _parse_times(graph, negative_offset), _parse_times(graph, positive_offset))
    return graph.add_op("Sum", graph.add_op("Mul", days, 86_400.0), offset, _parse_times(graph, time))


def _count_days(graph: GraphBuilder, year: str, month: str, day: str) -> str:
    year = graph.add_op("Sub", year, graph.cast_to(graph.add_op("Less", month, 3.0), DOUBLE))
    cycles = graph.add_op("Div", graph.add_op("Unsqueeze", year, [-1]), [1.0, 4.0, 100.0, 400.0])
    days_before_year = graph.add_op("MatMul", graph.add_op("Floor", cycles), [365.0, 1.0, -1.0, 1.0])
    days_before_month = graph.add_op("Gather", _DAYS_BEFORE_MONTH, graph.cast_to(month, INT64))
    return graph.add_op("Sum", days_before_year, days_before_month, day, -_DAYS_BEFORE_EPOCH)


def _parse_times(graph: GraphBuilder, times: str) -> str:
    """Parse "hh:mm:ss", or any prefix of it, into seconds."""
    pieces = _split_texts(graph, _append_suffix(graph, times, "::"), delimiter=":")
    padded = graph.add_op("StringConcat", graph.add_constant("0"), graph.take_columns(pieces, [0, 1, 2]))
    return graph.add_op("MatMul", parse_decimals(graph, padded), [3600.0, 60.0, 1.0])


def parse_bands(graph: GraphBuilder, texts: str, column_count: int, known_texts: Iterable[str]) -> str:
    """Convert bands such as "20%-<30%" to numbers, as `parsing.parse_band` does.

    Parsing takes hundreds of nodes, so it runs only if a value is not in a lookup table of `known_texts`.
    """
    table: dict[str, float] = {}
    for text in [*MISSING_TEXTS, "NaN", "NaT", *known_texts]:
        number = float(np.nan_to_num(parsing.parse_band(normalize_category(text)), nan=_NOT_A_BAND))
        table.update(dict.fromkeys([text, text.upper(), text.title(), text.capitalize()], number))
    numbers = graph.map_strings(texts, table, _NOT_IN_TABLE)
    needs_parsing = graph.add_op("Equal", graph.add_op("ReduceMax", numbers, keepdims=0), _NOT_IN_TABLE)
    parse_branch, lookup_branch = graph.create_branch(), graph.create_branch()
    parsed = _parse_unique_bands(parse_branch, normalize_texts(parse_branch, texts, column_count))
    return graph.add_op(
        "If",
        needs_parsing,
        then_branch=parse_branch.build_branch(parsed),
        else_branch=lookup_branch.build_branch(lookup_branch.add_op("Identity", numbers)),
    )


def _parse_unique_bands(graph: GraphBuilder, texts: str) -> str:
    unique, first_indices, inverse = map(graph.make_name, ("unique", "first_indices", "inverse"))
    graph.add_node("Unique", [texts], [unique, first_indices, inverse])
    numbers = graph.add_op("Gather", _compute_band_values(graph, unique), inverse)
    return graph.add_op("Reshape", numbers, graph.add_op("Shape", texts))


def _compute_band_values(graph: GraphBuilder, texts: str) -> str:
    def match_any(*patterns: re.Pattern) -> str:
        alternatives = "|".join(pattern.pattern for pattern in patterns)
        return _match_pattern(graph, texts, alternatives.replace(r"\u2013", "\N{EN DASH}"))

    low, high = _parse_band_bounds(graph, texts)
    midpoint = graph.add_op("Div", graph.add_op("Add", low, high), 2.0)
    offset = graph.add_op("Min", graph.add_op("Div", low, 20.0), parsing.MAX_OPEN_BAND_OFFSET)
    offset = graph.add_op("Where", graph.add_op("Equal", offset, 0.0), parsing.MAX_OPEN_BAND_OFFSET, offset)

    is_closed = match_any(parsing.SINGLE_VALUE_PATTERN, parsing.CLOSED_BAND_PATTERN)
    is_closed = graph.add_op("And", is_closed, graph.add_op("LessOrEqual", low, high))
    is_upper_bound = match_any(parsing.UPPER_BOUND_PATTERN)
    is_lower_bound = match_any(parsing.LOWER_BOUND_PREFIX_PATTERN, parsing.LOWER_BOUND_SUFFIX_PATTERN)
    numbers = graph.add_op("Where", is_closed, midpoint, _NOT_A_BAND)
    numbers = graph.add_op("Where", is_upper_bound, graph.add_op("Sub", low, offset), numbers)
    return graph.add_op("Where", is_lower_bound, graph.add_op("Add", low, offset), numbers)


def _parse_band_bounds(graph: GraphBuilder, texts: str) -> tuple[str, str]:
    """Return the first and the last number in each text."""
    for token in _BAND_TOKENS:
        texts = _replace_first(graph, texts, token, " ")
    for _ in range(_MAX_THOUSANDS_SEPARATOR_COUNT):
        texts = _replace_first(graph, texts, ",", "")
    words = _split_texts(graph, _append_suffix(graph, texts, " end"))
    is_number = _match_pattern(graph, words, r"\d{1,99}(\.\d{1,99})?")
    numbers = parse_decimals(graph, graph.add_op("Where", is_number, words, graph.add_constant("0")))

    def select_number(is_last: bool) -> str:
        index = graph.add_op(
            "ArgMax", graph.cast_to(is_number, INT64), axis=1, select_last_index=int(is_last)
        )
        return graph.take_columns(graph.add_op("GatherElements", numbers, index, axis=1), 0)

    return select_number(is_last=False), select_number(is_last=True)

"""Interpret the arguments of `audit`: the favorable decision, scores, stages, and segments or periods."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ..groups.matching import compute_favorable_mask, encode_outcomes, is_range
from ..metrics.scorers import check_decision_values
from ..utils.columns import compute_category_codes, infer_column_kind, normalize_category
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import convert_to_builtin, convert_to_series, describe_invalid_cells, format_values

_FAVORABLE_PATTERN = (
    "selected|select|hired|hire|approved|approve|accepted|accept|admitted|admit|granted|grant|offered|offer"
    "|promoted|promote|passed|pass|advanced|advance|shortlisted|interviewed|funded|eligible|favou?rable"
)
_UNFAVORABLE_PATTERN = (
    "rejected|reject|denied|deny|declined|decline|refused|refuse|failed|fail|ineligible|unfavou?rable"
    f"|(not|no|non|un) ?({_FAVORABLE_PATTERN})"
)
_TRUE_PATTERN, _FALSE_PATTERN = r"1(\.0)?|true|yes|y", r"0(\.0)?|false|no|n"
_NEGATIVE_NAME_PATTERN = rf"\b({_UNFAVORABLE_PATTERN}|not|no|never|fail\w*)\b"
# If a Boolean column's name has only these words, as in "y_pred", true is the favorable value.
_NEUTRAL_NAME_PATTERN = (
    r"y|hat|pred\w*|decisions?|decided|outcome|result|model|ai|tool|final|new|old|loan|ok|\d+"
)

_DATE_PATTERN = r"\d{1,4}([-/. ]\w{1,9}){2}.*|[a-z]{3,9}\.? \d\d?,? \d{4}.*"
# The results of a stage, and their spellings. A date records when the stage was passed.
PASSED, FAILED, PENDING, BLANK = range(4)
_STAGE_PATTERNS = {
    PASSED: f"{_FAVORABLE_PATTERN}|{_TRUE_PATTERN}|t|screened|invited|moved? forward|[✓✔]|{_DATE_PATTERN}",
    FAILED: f"{_UNFAVORABLE_PATTERN}|{_FALSE_PATTERN}|f|screened out|[✗✘]"
    "|not (screened|invited|(moved|moving) forward)",
    PENDING: r"pending|in progress|scheduled|on hold|(in|under) review|no show|(candidate )?withdr\w+",
    BLANK: r"n/?a|not (reached|applicable)|\W*",
}

_PANDAS_FREQUENCIES = {"day": "D", "week": "W", "month": "M", "quarter": "Q", "year": "Y"}
PERIODS_PER_YEAR = {"day": 365, "week": 52, "month": 12, "quarter": 4, "year": 1}
_MAX_SEGMENT_COUNT = 2000
_BY, _EVERY = Parameter("by"), Parameter("every")


def infer_favorable_labels(decisions: pd.Series, parameter: str = "favorable_labels") -> list[Any]:
    """Infer the favorable values of `decisions`, or raise a ParameterError if they are ambiguous.

    >>> infer_favorable_labels(pd.Series(["Hired", "Not hired"]))
    ['Hired']
    >>> infer_favorable_labels(pd.Series([0, 1], name="selected"))
    [1]
    """
    values = [convert_to_builtin(value) for value in decisions.dropna().drop_duplicates().tolist()]
    name = _normalize_words(decisions.name) if isinstance(decisions.name, str) else ""
    patterns = [(_FAVORABLE_PATTERN, _UNFAVORABLE_PATTERN)]
    if _is_true_favorable(name):
        patterns.append((_TRUE_PATTERN, _FALSE_PATTERN))
    for favorable, unfavorable in patterns:
        labels = [value for value in values if re.fullmatch(favorable, _normalize_words(value))]
        if labels and all(
            re.fullmatch(f"{favorable}|{unfavorable}", _normalize_words(value)) for value in values
        ):
            return labels
    source = f"column {decisions.name!r}" if name else "the decisions"
    problem = f"Cannot infer which of {format_values(values, 5)} in {source} is favorable."
    raise ParameterError(problem, " Specify ", Parameter(parameter), ".")


def encode_predictions(
    y_pred: pd.Series, y_true: pd.Series | None, favorable_prediction: list | None, *labels: Any
) -> tuple[np.ndarray, np.ndarray, list | None]:
    """Return masks of the favorable and of the known decisions, and the favorable values if inferred.

    `labels`, the favorable and the unfavorable ones, apply by default. A range of a continuous `y_true` does
    not apply to two decisions on the same side of it.
    """
    if not (has_decision := y_pred.notna().to_numpy()).any():
        raise ValueError("y_pred has no value in any row, so there is nothing to audit.")
    if favorable_prediction:
        return *encode_outcomes(y_pred, favorable_prediction), None
    if labels[0] is not None:
        known, decisions = y_pred[has_decision], np.zeros(len(y_pred), dtype=bool)
        decisions[has_decision] = is_favorable = compute_favorable_mask(known, *labels, require_match=False)
        is_split = is_favorable.any() and not is_favorable.all()
        if is_split or y_true is None or not is_continuous(y_true, labels[0]) or known.nunique() != 2:
            check_decision_values(y_true, known, labels[0], bool(is_favorable.any()))
            return decisions, has_decision, None
    inferred = infer_favorable_labels(
        y_pred, "favorable_labels" if y_true is None else "favorable_prediction"
    )
    return *encode_outcomes(y_pred, inferred), inferred


def _is_true_favorable(column_name: str) -> bool:
    """Return whether true is favorable in a Boolean column. It is not in one named "rejected"."""
    if re.search(_NEGATIVE_NAME_PATTERN, column_name):
        return False
    if all(re.fullmatch(_NEUTRAL_NAME_PATTERN, word) for word in column_name.split()):
        return True
    return bool(re.search(rf"\b({_FAVORABLE_PATTERN}|selection|approval|interview|hiring)\b", column_name))


def _normalize_words(value: Any) -> str:
    """Convert a value to lowercase words, splitting camelCase, snake_case and kebab-case."""
    if isinstance(value, str):
        value = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\w)[_-](?=\w)", " ", value)
    return str(normalize_category(value)).casefold()


def encode_stage(column: pd.Series, favorable_labels: list) -> np.ndarray:
    """Return each row's result of a stage: PASSED, FAILED, PENDING or BLANK.

    If a value has an unknown spelling, `favorable_labels` must name the ones that pass.
    """
    is_negated = re.search(_NEGATIVE_NAME_PATTERN, _normalize_words(column.name))
    if isinstance(column.dtype, np.dtype) and column.dtype.kind in "biu" and not is_negated:
        numbers = column.to_numpy()
        if numbers.min() >= 0 and numbers.max() <= 1:  # This is several times as fast as factorizing.
            return (numbers == 0).view(np.uint8)
    is_date = infer_column_kind(column) == "date"
    codes, values = compute_category_codes(column.notna().where(column.notna()) if is_date else column)
    words = list(map(_normalize_words, values))
    words = ["yes"] if words == ["x"] else words
    results = np.full(len(values), -1)
    for result, pattern in reversed(_STAGE_PATTERNS.items()):
        results[[bool(re.fullmatch(pattern, word)) for word in words]] = result
    prefix = f"Column {column.name!r} in ", Parameter("stages")
    if is_negated and any(re.fullmatch(f"{_TRUE_PATTERN}|{_DATE_PATTERN}", word) for word in words):
        raise ParameterError(*prefix, " is named for failing. Give a column that marks the rows that passed.")
    if (is_unknown := results < 0).any():
        is_favorable = np.isin(words, list(map(_normalize_words, favorable_labels)))
        if not is_favorable.any():
            cells = describe_invalid_cells(column, np.append(is_unknown, False)[codes])
            raise ParameterError(
                *prefix, f" has {cells}. Use pass, fail and pending, or name the value that passes in ",
                Parameter("favorable_labels"), ", and unknown ones count as failing. If the column has the "
                "furthest stage reached, give it to ", Parameter("stages"), " with its values in order.",
            )  # fmt: skip
        is_unknown |= np.char.isdigit(words)  # Among other codes, 1 need not mean a pass.
        results = np.select([is_favorable, is_unknown], [PASSED, FAILED], results)
    return np.append(results, BLANK).astype(np.uint8)[codes]


def encode_furthest_stage(column: pd.Series, stage_names: list) -> np.ndarray:
    """Return the index into `stage_names` of each value of `column`, or -1 for a missing value."""
    codes, values = compute_category_codes(column)
    indices = pd.Index(map(normalize_category, stage_names)).get_indexer([*map(normalize_category, values)])
    if (is_unlisted := indices < 0).any():
        cells = describe_invalid_cells(column, np.append(is_unlisted, False)[codes])
        raise ParameterError(
            f"Column {column.name!r} has {cells}, which ", Parameter("stages"), " does not list. List every "
            "value, from the first stage to the last, or leave those cells empty.",
        )  # fmt: skip
    return np.append(indices, -1)[codes]


def convert_to_numbers(values: Any, X: Any, name: str) -> np.ndarray:
    """Convert the argument `name` to floats, with NaN for a missing value."""
    column = convert_to_series(values, X, name, require_complete=False).infer_objects()
    if column.isna().all() or (infer_column_kind(column) != "number" and column.dtype.kind != "b"):
        raise ParameterError(Parameter(name), f" must hold numbers, got {format_values(column.unique(), 3)}.")
    numbers = column.to_numpy(dtype=float, na_value=np.nan)
    if np.isinf(numbers).any():
        raise ParameterError(Parameter(name), " contains an infinite value. Correct it, or leave it empty.")
    return numbers


def is_continuous(outcomes: pd.Series, favorable_labels: list | None) -> bool:
    """Return whether `outcomes` are over two distinct numbers, of which a range or nothing is favorable."""
    has_range = favorable_labels is None or any(map(is_range, favorable_labels))
    return has_range and infer_column_kind(outcomes) == "number" and outcomes.nunique() > 2


class Segments(NamedTuple):
    """Each row's segment, or its period of length `every`. Periods are in chronological order."""

    codes: np.ndarray  # indices into `names`, or -1 for a row without a date
    names: list[str]
    every: str | None

    def merge(self, pools: Sequence[Sequence[int]], names: list[str]) -> Segments:
        """Make one segment of each pool of segment indices. The rows of other segments get the code -1."""
        new_codes = np.full(len(self.names) + 1, -1)  # The code -1 indexes the last element.
        for code, indices in enumerate(pools):
            new_codes[list(indices)] = code
        return Segments(new_codes[self.codes], names, self.every)

    def drop_empty(self, weights: np.ndarray) -> Segments:
        """Remove the segments whose rows have no weight."""
        indices = np.flatnonzero(np.bincount(self.codes + 1, weights)[1:]).tolist()
        if not indices:
            raise ParameterError(_BY, " has no value in any row with a positive weight. Use another column.")
        return self.merge([[index] for index in indices], [self.names[index] for index in indices])


def assign_segments(by: Any, every: str | None, X: Any) -> Segments:
    """Assign each row to a segment by its value in `by`.

    Dates are grouped into periods of length `every`, by default months. If `every` is given, numbers are
    spreadsheet serial dates or period numbers. Otherwise each distinct value is one segment.
    """
    if every is not None and every not in PERIODS_PER_YEAR:
        raise ParameterError(_EVERY, f" must be one of {', '.join(PERIODS_PER_YEAR)}, got {every!r}.")
    column = convert_to_series(by, X, "by", require_complete=False)
    if isinstance(column.dtype, pd.PeriodDtype):
        period_names = {frequency: name for name, frequency in _PANDAS_FREQUENCIES.items()}
        every, column = every or period_names.get(column.dt.freq.name[0]), column.dt.to_timestamp()
    elif isinstance(column.dtype, pd.DatetimeTZDtype):
        column = column.dt.tz_localize(None)
    codes, categories = compute_category_codes(column)
    if not len(categories):
        raise ParameterError(_BY, " has no value in any row. Use a column of segments or of dates.")
    values = pd.Series(categories)
    dates = _parse_dates(values)
    if dates is None and every is not None:
        dates = _convert_serial_dates(values, every)
    if dates is not None:
        every = every or "month"
        segment_codes, periods = dates.dt.to_period(_PANDAS_FREQUENCIES[every]).factorize(sort=True)
        names = [str(period.start_time.date() if every == "week" else period) for period in periods]
    elif every is None or _are_integers(values):
        segment_codes, labels = values.factorize(sort=True)
        names = [f"{label:.12g}" if isinstance(label, float) else str(label) for label in labels.tolist()]
    else:
        raise ParameterError(
            _EVERY, " needs dates such as 2024-03-31, or numbered periods, but ", _BY,
            f" contains {format_values(categories, 3)}. Omit it to audit each value as a segment.",
        )  # fmt: skip
    if len(names) > _MAX_SEGMENT_COUNT:
        raise ParameterError(
            _BY, f" gives {len(names):,} segments, and the limit is {_MAX_SEGMENT_COUNT:,}. ",
            "Merge some, or set ", _EVERY, " to a longer period.",
        )  # fmt: skip
    # A missing value has the code -1, which indexes the appended last element.
    if every is None and (codes < 0).any():
        return Segments(np.append(segment_codes, len(names))[codes], [*names, "unknown (missing)"], None)
    return Segments(np.append(segment_codes, -1)[codes], names, every)


def _parse_dates(values: pd.Series) -> pd.Series | None:
    """Parse values such as 2024-03, 2024-03-31 or 20240331 as local days. Return None if any fails."""
    if values.dtype.kind == "M":
        return values
    text = (values.astype(int) if _are_integers(values) else values).astype(str)
    days = text.str.extract(r"^(\d{4}-\d\d(?:-\d\d)?|(?:19|20)\d{6})(?:$|[T ]\d)", expand=False)
    dates = pd.to_datetime(days, format="ISO8601", errors="coerce")
    return dates if dates.notna().all() else None


def _convert_serial_dates(values: pd.Series, every: str) -> pd.Series | None:
    """Read five-digit numbers as spreadsheet serial dates. Return None for numbered periods."""
    if values.dtype.kind not in "iuf" or not values.between(10_000, 99_999).any():
        return None
    if every == "quarter" and values.astype(str).str.fullmatch(r"(19|20)\d\d[1-4](\.0)?").all():
        return None  # A year and its quarter, such as 20241.
    dates = pd.to_datetime(values.clip(0, 99_999), unit="D", origin="1899-12-30")
    # Before 2000, the number is also a plausible day count of SAS, Stata (from 1960) or Unix (from 1970).
    if not dates.dt.year.between(2000, 2059).all():
        raise ParameterError(
            _BY, f" holds numbers such as {values.min():.0f}, which may count days from 1900, 1960 or 1970. ",
            "For ", _EVERY, ", write them as dates such as 2024-03-31, or number the periods from 1.",
        )  # fmt: skip
    return dates


def _are_integers(values: pd.Series) -> bool:
    return values.dtype.kind in "iuf" and bool((values % 1 == 0).all())

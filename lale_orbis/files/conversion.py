"""Convert a column of cells to numbers, dates, booleans or categories, and detect its format.

A model stores the `ColumnFormat` of each training column, so that later files are read in the same way. The
format is a dict with those of these keys for which the column has evidence:

    decimal      "." or ","
    date_order   "dmy" or "mdy"
    last_year    two-digit years are in the hundred years that end with this one
    unit         such as "kg", "€" or "%"; "" for bare numbers
    whole        whether all numbers are integers
    fractions    whether most numbers are between -1 and 1, as percentages are in a spreadsheet
    digits       the minimum width of integer codes, so that 7.0 is read as the code 007
    truth        True for booleans, False for other text
    unknown      words that stand for a missing value
"""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..utils.columns import normalize_category
from ..utils.errors import AmbiguousInputError, Note, Parameter
from ..utils.validation import MIN_DISCLOSURE_COUNT, format_values
from .parsing import (
    DATE_PATTERN,
    DIGIT_CODE_PATTERN,
    LETTER_CODE_PATTERN,
    MAX_EXACT_DIGITS,
    TWO_DIGIT_YEAR_PATTERN,
    FactorizedText,
    NumberParser,
    convert_to_text,
    infer_last_year,
    is_missing_label,
    match_pattern,
    normalize_code,
    normalize_label,
    parse_dates_by_order,
    parse_periods,
    shift_centuries,
)

ColumnFormat = dict[str, Any]
KINDS = ("number", "category", "date", "text", "label", "time")
# The format keys that have two alternatives, with a description of each.
CONVENTIONS = {
    "decimal": {".": "with a decimal point", ",": "with a decimal comma"},
    "date_order": {"dmy": "with the day first", "mdy": "with the month first"},
}

# Above this number of distinct valid values, a few invalid ones are errors rather than categories.
_MAX_CATEGORICAL_VALUE_COUNT = 10
_KINDS_PARAMETER = Parameter("kinds")


@dataclass
class ColumnConverter:
    """Convert one column, and record its format in `detected_format`.

    Attributes
    ----------
    training_format : dict
        The column's format in training, if any. Evidence of another format is an error.
    get_default : callable
        Returns the value of a format key that the column leaves ambiguous, or None.
    notify : callable
        Receives a message for each assumption.
    """

    training_format: ColumnFormat
    get_default: Callable[[str], Any]
    notify: Callable[[str], None]
    detected_format: ColumnFormat = field(default_factory=dict)

    def convert_cells(self, cells: pd.Series, kind: str | None, has_types: bool) -> pd.Series:
        """Convert `cells` to `kind`, or infer it if None. With `has_types`, text is not parsed as numbers."""
        if kind == "text":
            return convert_to_text(cells)
        if kind == "time":
            return parse_periods(self.convert_cells(cells, None, has_types))
        if missing_words := self.training_format.get("unknown"):
            keys = set(map(normalize_code, missing_words))
            spellings = [cell for cell in cells.dropna().unique() if normalize_code(cell) in keys]
            cells = cells.mask(cells.isin(spellings))
            self.detected_format["unknown"] = missing_words
        column = self._convert_stored_type(cells, kind)
        if column is None:
            column = self._convert_text(cells, kind, has_types)
        self.detected_format = _infer_value_format(column) | self.detected_format
        return self._mask_missing_labels(column.rename(cells.name)) if kind == "label" else column

    def _convert_stored_type(self, cells: pd.Series, kind: str | None) -> pd.Series | None:
        """Normalize cells that are already numbers or dates. Return None if they must be parsed as text."""
        is_inferred = kind in (None, "label")
        if cells.dtype.kind == "m" and (is_inferred or kind == "date"):
            return cells
        if cells.dtype.kind == "M" and (is_inferred or kind == "date"):
            return (cells.dt.tz_convert(None) if cells.dt.tz else cells).dt.as_unit("us")
        if cells.dtype.kind not in "iuf" or not (is_inferred or kind == "number"):
            return None
        numbers = pd.Series(cells.to_numpy("float64", na_value=np.nan), cells.index)
        if is_inferred and cells.dtype.kind != "f" and numbers.abs().max() >= 10**MAX_EXACT_DIGITS:
            return None
        if np.isinf(numbers).any():
            self.notify(f"Column {cells.name!r} has infinite values, which were read as missing.")
        return _downcast_to_integers(numbers.mask(np.isinf(numbers)))

    def _convert_text(self, cells: pd.Series, kind: str | None, has_types: bool) -> pd.Series:
        column = FactorizedText.from_column(convert_to_text(cells))
        if kind == "category":
            return self._merge_spellings(column).astype("category")
        is_inferred = kind in (None, "label")
        is_stored_text = has_types and cells.dtype == "str" and not column.match_pattern(DATE_PATTERN).all()
        is_text = is_inferred and (is_stored_text or self._must_stay_text(column, is_label=kind == "label"))
        if not is_text and (parsed := self._parse_column(column, None if is_inferred else kind)) is not None:
            return parsed
        return self._merge_spellings(column, normalize_label if kind == "label" else normalize_category)

    def _mask_missing_labels(self, column: pd.Series) -> pd.Series:
        """An outcome or group such as "NA" must not count as unfavorable or as a non-reference group."""
        values = column.dropna().unique().tolist() if column.dtype in ("str", "category") else []
        markers = list(filter(is_missing_label, values))
        if not markers or len(values) - len(markers) < 2:  # In a column of "yes" and "-", "-" is a label.
            return column
        is_missing = column.isin(markers)
        message = (
            f"Read {format_values(markers)} in column {column.name!r} as missing "
            f"({is_missing.sum():,} of {len(column):,} rows). If that is a valid value, name the column in "
        )
        self.notify(Note(message, _KINDS_PARAMETER, "."))
        return column.mask(is_missing)

    def _must_stay_text(self, column: FactorizedText, is_label: bool) -> bool:
        """Return whether conversion to numbers would lose information: 007, or 038.9 together with 38.9."""
        values, is_code = column.values, column.match_pattern(DIGIT_CODE_PATTERN)
        if (is_padded := column.match_pattern(r"0\d+\.\d+")).any():
            is_code = is_code | (is_padded & values.str.lstrip("0").isin(values).to_numpy())
        if is_label and (is_padded := column.match_pattern(r"\d+\.\d*[1-9]0+")).any():  # Groups 1.1 and 1.10.
            is_code = is_code | (is_padded & values.str.rstrip("0").isin(values).to_numpy())
        if not is_code.any():
            return len(values) > 0 and bool(column.is_placeholder.all())
        if values.str.len().nunique() > 1 and (is_label or column.compute_row_fraction(is_code) < 0.1):
            cell = column.describe_first_cell(is_code)
            self.notify(f"{cell}, a code rather than a number, so the column stays text.")
        return True

    def _parse_column(self, column: FactorizedText, kind: str | None) -> pd.Series | None:
        """Parse booleans, numbers or dates. Return None if the column has none of these kinds."""
        is_boolean = column.match_pattern("(?i)true|false")
        if kind != "date" and is_boolean.any() and (is_boolean | column.is_placeholder).all():
            self._report_missing(column, ~is_boolean)
            is_true = pd.arrays.BooleanArray(column.match_pattern("(?i)true"), mask=~is_boolean)
            flags = column.expand_to_rows(pd.Series(is_true))
            return flags.astype("float64" if kind else "boolean" if flags.hasnans else "bool")
        if not kind and len(column.array) and not column.match_pattern(r"(?s).*[^\x00-/:-\x7f].*").any():
            return None  # Numbers and dates need a digit, which may be a non-ASCII one.
        for candidate_kind in [kind] if kind else ["number", "date"]:
            parse = self._parse_numbers if candidate_kind == "number" else self._parse_dates
            parsed, parsed_format = parse(column)
            is_valid = pd.notna(parsed)
            is_invalid = ~is_valid & ~column.is_placeholder
            if not kind and is_valid.any() and _are_letter_codes(column, is_invalid):
                cell = column.describe_first_cell(is_invalid)
                self.notify(f"{cell}, so it was read as codes, which are categories.")
                return self._merge_spellings(column).astype("category")
            if self._accept_kind(column, is_valid, candidate_kind, is_required=kind is not None):
                self.detected_format |= parsed_format
                self._report_missing(column, ~is_valid)
                if unit := self.detected_format.get("unit"):
                    effect = "as fractions (12% is 0.12)" if unit == "%" else f"without the unit {unit!r}"
                    self.notify(f"Read column {column.column.name!r} {effect}.")
                rows = column.expand_to_rows(pd.Series(parsed))
                return _downcast_to_integers(rows) if candidate_kind == "number" else rows
        return None

    def _parse_numbers(self, column: FactorizedText) -> tuple[np.ndarray, ColumnFormat]:
        """Parse each distinct value. It is NaN unless it has the column's decimal mark and unit."""
        parser = NumberParser(column.values)
        alternatives = {mark: parser.parse_values(mark) for mark in CONVENTIONS["decimal"]}
        numbers, convention = self._select_convention(column, "decimal", alternatives)
        has_unit = parser.units != ""
        units = parser.units[has_unit & ~np.isnan(numbers)]
        unit = pd.Series(units).mode()[0] if len(units) else ""
        training_unit = self.training_format.get("unit", unit)
        if unit == "%":  # A spreadsheet stores 12% as 0.12, so it is compatible with 0.12 but not with 12.
            is_rescaled = not self.training_format.get("fractions")
        else:
            is_rescaled = training_unit == "%" and pd.Series(numbers).abs().median() > 1
        if unit.casefold() != training_unit.casefold() and (is_rescaled or (unit and training_unit)):
            actual, expected = (
                f"in {name!r}" if name else "without a unit" for name in (unit, training_unit)
            )
            raise AmbiguousInputError(
                f"Column {column.column.name!r} is written {actual}, but was {expected} in training.",
                "Convert it to the unit of the training data.",
            )
        has_valid_unit = (parser.units == unit) | (numbers == 0 if unit == "%" else ~has_unit)
        return np.where(has_valid_unit, numbers, np.nan), convention | {"unit": unit}

    def _parse_dates(self, column: FactorizedText) -> tuple[np.ndarray, ColumnFormat]:
        alternatives = {
            order: dates.to_numpy() for order, dates in parse_dates_by_order(column.values).items()
        }
        dates, convention = self._select_convention(column, "date_order", alternatives)
        is_short = column.match_pattern(TWO_DIGIT_YEAR_PATTERN) & ~np.isnat(dates)
        if is_short.any() and column.compute_row_fraction(~np.isnat(dates)) > 0.5:
            short_dates = pd.Series(dates[is_short])
            shifted = shift_centuries(
                short_dates, self.get_default("last_year") or infer_last_year(short_dates)
            )
            dates, name, years = dates.copy(), column.column.name, shifted.dt.year
            dates[is_short] = shifted
            message = f"Read the two-digit years in column {name!r} as {years.min()} to {years.max()}."
            self.notify(Note(f"{message} If not, give ", Parameter("last_year"), "."))
        return dates, convention

    def _select_convention(
        self, column: FactorizedText, key: str, alternatives: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, ColumnFormat]:
        """Select the alternative that parses more rows, or the default if both parse them differently."""
        (first_name, first), (second_name, second) = alternatives.items()
        fractions = {
            name: column.compute_row_fraction(pd.notna(parsed)) for name, parsed in alternatives.items()
        }
        choice, descriptions = max(fractions, key=fractions.__getitem__), CONVENTIONS[key]
        is_tie = fractions[first_name] == fractions[second_name]
        is_evidence = pd.notna(first) & pd.notna(second) & (first != second)
        if fractions[choice] <= 0.5 or (is_tie and not is_evidence.any()):
            return alternatives[choice], {}
        if not is_tie:
            is_evidence = pd.notna(alternatives[choice]) & (pd.isna(first) | pd.isna(second))
        elif (choice := self.get_default(key)) is None:
            cell, readings = column.describe_first_cell(is_evidence), " or ".join(descriptions.values())
            remedy = "Give ", Parameter(key, first_name), " or ", Parameter(key, second_name), " for it."
            raise AmbiguousInputError(f"{cell}, which can be read {readings}.", *remedy)
        if choice != (training_choice := self.training_format.get(key, choice)):
            problem = (
                f"{column.describe_first_cell(is_evidence)}, in a file written {descriptions[choice]}, "
                f"but in training it was written {descriptions[training_choice]}."
            )
            confirmation = "If the whole file has that format, confirm it with "
            raise AmbiguousInputError(problem, confirmation, Parameter(key, choice), ".")
        return alternatives[choice], {key: choice}

    def _accept_kind(
        self, column: FactorizedText, is_valid: np.ndarray, kind: str, is_required: bool
    ) -> bool:
        """Return whether all values have `kind`, except for one repeated word. Raise for a few typos."""
        is_invalid = ~is_valid & ~column.is_placeholder
        if not is_invalid.any():
            return True
        words, invalid_row_count = column.values[is_invalid], column.counts[is_invalid].sum()
        has_many_values = is_valid.sum() > _MAX_CATEGORICAL_VALUE_COUNT
        is_one_word = words.str.lower().nunique() == 1 and not words.str.contains(r"\d").any()
        if is_one_word and invalid_row_count > 1 and has_many_values:
            if invalid_row_count >= MIN_DISCLOSURE_COUNT:  # The format is stored in the model file.
                self.detected_format["unknown"] = [*self.detected_format.get("unknown", []), words.iloc[0]]
            return True
        problem = f"{column.describe_first_cell(is_invalid)}, which is not a {kind}"
        if is_required:
            example = "2024-01-31" if kind == "date" else "1234.5"
            raise AmbiguousInputError(f"{problem}.", f"Write it like {example}, or leave the cell empty.")
        valid_fraction = column.compute_row_fraction(is_valid)
        if valid_fraction > 0.5 and has_many_values and (valid_fraction >= 0.9 or is_invalid.sum() <= 3):
            remedy = "Correct or empty such cells or, for a column of codes, name it in "
            raise AmbiguousInputError(f"{problem} like the others.", remedy, _KINDS_PARAMETER, ".")
        if valid_fraction > 0.5:
            self.notify(f"{problem}, so the column was read as categories.")
        return False

    def _report_missing(self, column: FactorizedText, is_missing: np.ndarray) -> None:
        if row_count := column.counts[is_missing].sum():
            rows = "1 row" if row_count == 1 else f"{row_count:,} rows"
            words = format_values(column.values[is_missing])
            self.notify(f"Read {words} in column {column.column.name!r} as missing ({rows}).")

    def _merge_spellings(
        self, column: FactorizedText, normalize: Callable[[Any], str] = normalize_category
    ) -> pd.Series:
        """Return each row's category in its most frequent spelling."""
        values = column.values
        present = column.array.filter(~column.is_placeholder)
        if len(present) and match_pattern(present, r"\d+").all():
            is_padded = match_pattern(present, r"0\d+").any()
            self.detected_format["digits"] = min(map(len, present.to_pylist())) if is_padded else 1
        if "digits" in self.training_format:  # A spreadsheet drops leading zeros, and pandas appends ".0".
            codes = values.str.replace(r"\.0+$", "", regex=True).str.zfill(self.training_format["digits"])
            values = values.mask(column.match_pattern(r"\d+(\.0+)?"), codes)
        if len(values) > max(0.9 * column.counts.sum(), 100):
            return column.expand_to_rows(values)  # Identifiers or free text, where "aB" and "Ab" differ.
        spellings = [unicodedata.normalize("NFC", value) for value in values.tolist()]
        keys = list(map(normalize, spellings))
        # The last assignment to a key wins: the most frequent spelling, and among those the first.
        by_key = {keys[index]: spellings[index] for index in np.argsort(-column.counts, stable=True)[::-1]}
        return column.expand_to_rows(pd.Series([by_key[key] for key in keys], dtype="str"))


def _are_letter_codes(column: FactorizedText, value_mask: np.ndarray) -> bool:
    return column.counts[value_mask].sum() > 1 and column.match_pattern(LETTER_CODE_PATTERN)[value_mask].all()


def _infer_value_format(column: pd.Series) -> ColumnFormat:
    """Return the format keys that follow from converted values. None discloses a single row."""
    if column.dtype.kind in "iuf":
        numbers = column.dropna().to_numpy()
        are_integers = (numbers == numbers.round()).all()
        are_fractions = (abs(numbers) > 1).sum() < len(numbers) / 2
        return {"unit": "", "whole": bool(are_integers), "fractions": bool(are_fractions)}
    if column.dtype.kind == "M" and len(years := column.dt.year[column.dt.year.between(1900, 2150)]):
        return {"last_year": int(round(years.quantile([0.01, 0.99]).mean(), -1)) + 50}
    return {} if column.dtype.kind in "mM" else {"truth": column.dtype.kind == "b"}


def _downcast_to_integers(numbers: pd.Series) -> pd.Series:
    floats = numbers.to_numpy()
    are_integers = (floats == floats.round()).all() and (abs(floats) < 10**MAX_EXACT_DIGITS).all()
    return numbers.astype("int64") if are_integers else numbers

"""Encode one entry of `protected_attributes` as a level for each row, or as probabilities of the levels.

A level is one value of an attribute after grouping, such as "25 or more" for an age.
"""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..files.parsing import is_non_response
from ..utils.columns import compute_category_codes, infer_column_kind, normalize_category
from ..utils.validation import format_values, get_column_index
from .matching import check_consistent_types, check_entries, describe_entries, is_range, match_entries

# The levels of an attribute with a reference group. A missing value is UNKNOWN for any attribute.
UNKNOWN, MONITORED, REFERENCE, NEITHER = -1, 0, 1, 2
MAX_GROUPS = 2000

_GROUP_KEYS = "reference_group", "monitored_group"
# Lale's Hyperopt adds "name" to the dicts that it passes on.
_SPECIFICATION_KEYS = {"feature", *_GROUP_KEYS, "one_sided", "probabilities", "name"}
_MIN_CONTINUOUS_VALUE_COUNT = 12
_PROBABILITY_TOLERANCE = 0.02  # Published probabilities are rounded, so their sum may differ from 1.


@dataclass(frozen=True)
class Attribute:
    """A protected attribute, and the names of its levels."""

    name: str
    column_indices: tuple[int, ...]  # One column, or one for each probability of membership.
    level_names: list[str]
    has_reference: bool = False
    has_remainder: bool = False  # Whether the last level holds the rows that join no comparison.
    is_one_sided: bool = False  # Whether the reference group may have a lower rate than the other levels.

    @property
    def column_index(self) -> int:
        return self.column_indices[0]

    @property
    def compared_levels(self) -> range:
        return range(len(self.level_names) - self.has_remainder)

    def format_level(self, level: int) -> str:
        """Return a name such as "sex=Male"."""
        return f"{self.name}={'unknown (missing)' if level == UNKNOWN else self.level_names[level]}"


def check_group_count(group_count: int, subject: str) -> None:
    """Raise `ValueError` if `subject`, such as a column's values, forms more than `MAX_GROUPS` groups."""
    if group_count > MAX_GROUPS:
        raise ValueError(
            f"Too many groups: {subject} form {group_count:,}, and the limit is {MAX_GROUPS:,}. "
            "For a number, give a range as reference_group, such as [[25, 60]]. Otherwise merge rare values."
        )


def encode_attribute(
    frame: pd.DataFrame, specification: Any, pool_others: bool
) -> tuple[Attribute, np.ndarray]:
    """Return the attribute, and either each row's level or probabilities of shape (rows, levels)."""
    is_dict = isinstance(specification, dict)
    if not is_dict or "feature" not in specification or not set(specification) <= _SPECIFICATION_KEYS:
        raise ValueError(
            "Each protected attribute must be a dict with 'feature' and optionally 'reference_group', "
            f"'monitored_group', 'one_sided' or 'probabilities', got {specification!r}."
        )
    feature, is_one_sided = specification["feature"], specification.get("one_sided", False)
    if not isinstance(is_one_sided, bool | np.bool_):
        raise ValueError(f"one_sided of {feature!r} must be True or False, got {is_one_sided!r}.")
    if is_one_sided and specification.get("reference_group") is None:
        raise ValueError(
            f"{feature!r} is one_sided but has no reference_group. Specify the group that may have the lower "
            "rate as its reference_group."
        )
    if specification.get("probabilities") is not None:
        return _encode_probabilities(frame, specification)

    column_index = get_column_index(frame, feature)
    name = str(frame.columns[column_index])
    reference, monitored = specification.get("reference_group"), specification.get("monitored_group")
    if reference is None and monitored is not None:
        raise ValueError(f"{name!r} has a monitored_group but no reference_group. Give both, or neither.")
    listed_groups = {key: specification[key] for key in _GROUP_KEYS if specification.get(key) is not None}
    for key, entries in listed_groups.items():
        check_entries(entries, f"The {key} of {name!r}")

    codes, values = compute_category_codes(frame[frame.columns[column_index]])
    check_consistent_types(values, f"Column {name!r}")
    listed_values = [entry for entries in listed_groups.values() for entry in entries]
    is_known = ~_find_unknown_values(values, listed_values, include_non_responses=not pool_others)
    masks = [_match_group(name, values[is_known], entries, key) for key, entries in listed_groups.items()]
    if reference is None:
        known_levels, level_names = _encode_each_value(name, values[is_known])
    elif monitored is None:
        known_levels, level_names = _encode_reference(
            name, values[is_known], reference, masks[0], pool_others
        )
    else:
        known_levels = np.select(masks, [REFERENCE, MONITORED], NEITHER)
        level_names = [describe_entries(monitored)[0], describe_entries(reference)[0], "neither group"]
    levels = np.full(len(values) + 1, UNKNOWN)  # The last element is for code -1, a missing value.
    levels[:-1][is_known] = known_levels
    attribute = Attribute(
        name, (column_index,), level_names, reference is not None, monitored is not None, bool(is_one_sided)
    )
    return attribute, levels[codes]


def _find_unknown_values(values: Any, listed_values: list, *, include_non_responses: bool) -> np.ndarray:
    """Return a mask of the distinct `values` that are blank or non-responses, and not in `listed_values`.

    At least two values stay known: in a column of check marks and blanks, the blanks are a group.
    """
    is_unknown = np.zeros(len(values), dtype=bool)
    if values.dtype.kind not in "OU":
        return is_unknown
    texts = {item for item in values.tolist() if isinstance(item, str) and item not in listed_values}
    blanks = {text for text in texts if not text.strip()}
    for unknown_texts in blanks, set(filter(is_non_response, texts if include_non_responses else ())):
        extended = is_unknown | [item in unknown_texts for item in values.tolist()]
        if (~extended).sum() > 1:
            is_unknown = extended
    return is_unknown


def _encode_each_value(name: str, values: Any) -> tuple[np.ndarray, list[str]]:
    """Give each category its own level, in alphabetical order."""
    check_group_count(len(values), f"the values of {name!r}")
    descending = sorted(values.tolist(), key=str, reverse=True)
    spelling_by_key = {normalize_category(value): str(value).strip() for value in descending}
    spellings = [spelling_by_key[normalize_category(value)] for value in values.tolist()]
    level_names = sorted(set(spellings))
    return np.searchsorted(level_names, spellings), level_names


def _encode_reference(
    name: str, values: Any, reference: Any, in_reference: np.ndarray, pool_others: bool
) -> tuple[np.ndarray, list[str]]:
    """Encode the reference group, and the other values as one level or as one level each."""
    reference_name, complement_name = describe_entries(reference)
    has_range = any(map(is_range, reference))
    other_values = values[~in_reference]
    if has_range and any(isinstance(item, str) for item in other_values.tolist()):
        raise ValueError(
            f"Column {name!r} has text values, which would count as {complement_name!r}. "
            "Convert the column to numbers or dates, for example with pandas.to_numeric(errors='coerce')."
        )
    if has_range or pool_others or in_reference.all():
        return np.where(in_reference, REFERENCE, MONITORED), [complement_name, reference_name]
    other_levels, level_names = _encode_each_value(name, other_values)
    level_names.insert(REFERENCE, reference_name)
    levels = np.full(len(values), REFERENCE)
    levels[~in_reference] = other_levels + (other_levels >= REFERENCE)
    return levels, level_names


def _match_group(name: str, values: Any, entries: Any, key: str) -> np.ndarray:
    """Return a mask of the `values` in the group `key`, which must not be empty."""
    entries = list(entries)
    is_continuous = values.dtype.kind in "iuf" and len(values) >= _MIN_CONTINUOUS_VALUE_COUNT
    if is_continuous and len(entries) == 2 and all(isinstance(entry, Real) for entry in entries):
        low, high = entries
        if sum(low < value < high for value in values.tolist()) >= 3:  # Probably meant as a range.
            raise ValueError(
                f"The {key} {entries!r} of {name!r} lists two values. For the range between them, write "
                f"[[{low}, {high}]]. For only those two values, write [[{low}, {low}], [{high}, {high}]]."
            )
    if not (is_member := match_entries(values, entries)).any():
        raise ValueError(
            f"The {key} {entries!r} matches no row of {name!r}. Its values are {format_values(values)}."
        )
    return is_member


def _encode_probabilities(frame: pd.DataFrame, specification: dict) -> tuple[Attribute, np.ndarray]:
    """Encode probabilities of membership, such as BISG's. If they sum to less than 1, add a last level."""
    feature = specification["feature"]
    name, is_one_sided = str(feature), bool(specification.get("one_sided"))
    reference = specification.get("reference_group")
    if (reference is not None and not is_one_sided) or specification.get("monitored_group") is not None:
        raise ValueError(
            f"Each probability of {name!r} is a group. Omit its monitored_group, and its reference_group "
            "unless it is one_sided."
        )
    try:
        # Lale does not preserve the order of a dict, and the order determines the sampled groups.
        columns = dict(sorted(dict(specification["probabilities"]).items(), key=lambda item: str(item[0])))
    except TypeError, ValueError:
        columns = {}
    if len(columns) < 2:
        raise ValueError(
            f"The probabilities of {name!r} must name a column for each of two groups or more, as in "
            f"{{'White': 'p_white', 'Black': 'p_black'}}, got {specification['probabilities']!r}."
        )
    keys = list(columns)
    if is_one_sided:
        if not isinstance(reference, list | tuple) or len(reference) != 1 or reference[0] not in keys:
            raise ValueError(f"The reference_group of {name!r} must list one of {keys}, got {reference!r}.")
        keys.insert(REFERENCE, keys.pop(keys.index(reference[0])))
    column_indices = [get_column_index(frame, columns[key]) for key in keys]
    probabilities = _check_probabilities(frame.take(column_indices, axis=1), name)
    level_names = list(map(str, keys))

    remainder = 1 - probabilities.sum(axis=1, keepdims=True)
    if has_remainder := bool((remainder > _PROBABILITY_TOLERANCE).any()):
        probabilities = np.hstack([probabilities, remainder.clip(min=0)])
        level_names.append("other groups")
    if feature in frame.columns and frame.columns.get_loc(feature) not in column_indices:
        column_indices.append(frame.columns.get_loc(feature))  # The model must not read this column either.
    attribute = Attribute(name, tuple(column_indices), level_names, is_one_sided, has_remainder, is_one_sided)
    return attribute, probabilities / probabilities.sum(axis=1, keepdims=True)


def _check_probabilities(frame: pd.DataFrame, name: str) -> np.ndarray:
    if invalid := [label for label, column in frame.items() if infer_column_kind(column) != "number"]:
        raise ValueError(
            f"Column {format_values(invalid)} must hold probabilities of {name!r}, numbers from 0 to 1."
        )
    probabilities = frame.to_numpy(dtype=float, na_value=np.nan)
    if (is_invalid := (probabilities < 0) | (probabilities > 1 + _PROBABILITY_TOLERANCE)).any():
        raise ValueError(
            f"Column {format_values(frame.columns[is_invalid.any(axis=0)])} has values outside 0 to 1 in "
            f"{is_invalid.any(axis=1).sum():,} rows, but must hold probabilities. Divide percentages by 100."
        )
    sums = probabilities.sum(axis=1)
    if excess_count := (sums > 1 + _PROBABILITY_TOLERANCE).sum():
        raise ValueError(
            f"The probabilities of {name!r} sum to more than 1 in {excess_count:,} rows. List each group's "
            "column once, and no column that includes another."
        )
    if np.isnan(sums).all():
        raise ValueError(
            f"No row has all the probabilities of {name!r}. Check {format_values(frame.columns)}."
        )
    return probabilities

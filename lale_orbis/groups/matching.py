"""Match values against the lists in `fairness_info`, such as `favorable_labels` and `reference_group`.

As in Lale, each entry of such a list is a literal or an inclusive range `[low, high]`.
"""

from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from ..utils.columns import compute_category_codes, normalize_category
from ..utils.validation import convert_to_builtin, convert_to_series, format_values

_NUMBER = int, float, Real  # The built-in types are much faster to check.
_START_OF_DAY, _END_OF_DAY = "T00:00:00", "T23:59:59.999999"


def is_range(entry: Any) -> bool:
    """Return whether `entry` is a range rather than a literal."""
    return isinstance(entry, list | tuple)


def _is_valid_range(entry: Any) -> bool:
    """A range is two ascending numbers, or two ISO dates of which one may be None."""
    if len(entry) != 2:
        return False
    if all(isinstance(bound, Real) for bound in entry):
        return bool(entry[0] <= entry[1])
    bounds = [bound for bound in entry if bound is not None]
    if not bounds or not all(isinstance(bound, str) for bound in bounds):
        return False
    return bool(pd.to_datetime(bounds, format="ISO8601", errors="coerce", utc=True).notna().all())


def check_entries(entries: Any, name: str) -> None:
    """Raise `ValueError` unless `entries`, the argument `name`, is a list of literals and ranges."""
    if not isinstance(entries, list | tuple | np.ndarray) or len(entries) == 0:
        raise ValueError(f"{name} must be a list of values or [low, high] ranges, got {entries!r}.")
    for entry in filter(is_range, entries):
        if not _is_valid_range(entry):
            raise ValueError(
                f"{name} contains {entry!r}, but a range is two numbers, [low, high], or two dates such as "
                "['1960-01-01', None]."
            )


def check_consistent_types(values: Any, name: str) -> None:
    """Raise `ValueError` if the distinct `values` include a number and its text, such as 1 and "1"."""
    if values.dtype != object:
        return
    items = values.tolist()
    text_by_key = {normalize_category(item): item for item in items if isinstance(item, str)}
    for item in items:
        if not isinstance(item, str) and (text := text_by_key.get(normalize_category(item))) is not None:
            raise ValueError(
                f"{name} holds both {convert_to_builtin(item)!r} and the text {text!r}, which would count as "
                "different. Convert it to one type, for example with astype(str)."
            )


def match_entries(values: Any, entries: Any) -> np.ndarray:
    """Return a mask of the distinct `values` that match any of `entries`. True matches 1; "1" does not."""
    literals = {entry for entry in entries if not is_range(entry)}
    items = values.tolist()
    is_match = np.array([item in literals for item in items], dtype=bool)
    keys = {normalize_category(literal) for literal in literals if isinstance(literal, str)}
    if keys and is_match.any():
        for item in compress(items, ~is_match):
            if isinstance(item, str) and normalize_category(item) in keys:
                raise ValueError(
                    f"{item!r} differs only in case or whitespace from {format_values(literals)}, so it "
                    "would not match. Use one spelling in the table, or list both."
                )
    for low, high in filter(is_range, entries):
        if isinstance(low, Real):
            points = np.array([item if isinstance(item, _NUMBER) else np.nan for item in items], float)
        else:
            points = pd.to_datetime(values, format="ISO8601", errors="coerce", utc=True)
            low, high = (bound and pd.to_datetime(bound, utc=True) for bound in (low, high))
        is_match |= (True if low is None else points >= low) & (True if high is None else points <= high)
    return is_match


def describe_entries(entries: Any) -> tuple[str, str]:
    """Describe the values that match `entries` and the complement, as in "25 or more" and "under 25"."""
    descriptions = list(map(_describe_entry, entries))
    union = " or ".join(inside for inside, _ in descriptions)
    return descriptions[0] if len(descriptions) == 1 else (union, f"not ({union})")


def _describe_entry(entry: Any) -> tuple[str, str]:
    if not is_range(entry):
        return str(convert_to_builtin(entry)), f"not {convert_to_builtin(entry)}"
    return _describe_number_range(*entry) if isinstance(entry[0], Real) else _describe_date_range(*entry)


def _describe_number_range(low: float, high: float) -> tuple[str, str]:
    if np.isfinite(low) and np.isfinite(high):
        return f"{low:.12g} to {high:.12g}", f"outside {low:.12g} to {high:.12g}"
    bound, is_lower_bound = (low, True) if high == np.inf else (high, False)
    # A strict comparison is encoded as the next float after a round number.
    text = f"{bound:.12g}" if abs(bound) > 1e-300 else "0"
    is_strict = float(text) < bound if is_lower_bound else float(text) > bound
    if is_strict == is_lower_bound:
        above, below = f"over {text}", f"{text} or less"
    else:
        above, below = f"{text} or more", f"under {text}"
    return (above, below) if is_lower_bound else (below, above)


def _describe_date_range(low: str | None, high: str | None) -> tuple[str, str]:
    first = (low or "").removesuffix(_START_OF_DAY)
    last = (high or "").removesuffix(_START_OF_DAY).removesuffix(_END_OF_DAY)
    if first and last:
        return f"{first} to {last}", f"outside {first} to {last}"
    if first:
        return f"{first} or later", f"before {first}"
    if high is not None and high.endswith(_END_OF_DAY):
        next_day = (pd.Timestamp(last) + pd.Timedelta(days=1)).date()
        return f"before {next_day}", f"{next_day} or later"
    return f"{last} or earlier", f"after {last}"


def compute_favorable_mask(
    y: Any, favorable_labels: Any, unfavorable_labels: Any = None, *, require_match: bool = True
) -> np.ndarray:
    """Compute which labels are favorable.

    Parameters
    ----------
    y : array-like
        The labels, none of which may be missing.
    favorable_labels : list
        Literals and inclusive ranges.
    unfavorable_labels : list, optional
        Must not overlap with `favorable_labels`. As in Lale, a label in neither list is unfavorable.
    require_match : bool, default=True
        Whether it is an error if no label is favorable.

    Returns
    -------
    ndarray of bool

    Examples
    --------
    >>> compute_favorable_mask([1, 2, 3, 4], [[2, 3]]).tolist()
    [False, True, True, False]
    """
    check_entries(favorable_labels, "favorable_labels")
    codes, labels = compute_category_codes(y if isinstance(y, pd.Series) else convert_to_series(y, None))
    if codes.min(initial=0) < 0:
        convert_to_series(y, None)  # Raises the error for missing labels.
    check_consistent_types(labels, "The column of labels")
    is_favorable = match_entries(labels, favorable_labels)
    if unfavorable_labels is not None:
        check_entries(unfavorable_labels, "unfavorable_labels")
        if (is_both := is_favorable & match_entries(labels, unfavorable_labels)).any():
            raise ValueError(
                f"{format_values(labels[is_both])} is both favorable and unfavorable. Remove it from "
                "favorable_labels or from unfavorable_labels."
            )
    if require_match and not is_favorable.any():
        raise ValueError(
            f"favorable_labels {list(favorable_labels)!r} matches no row. "
            f"The labels are {format_values(labels)}."
        )
    return is_favorable[codes]


def encode_outcomes(
    labels: pd.Series, favorable_labels: Any, unfavorable_labels: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks: the rows with a favorable label, and the rows with any label."""
    has_outcome = ~np.asarray(pd.isna(labels.array))
    if has_outcome.all():
        return compute_favorable_mask(labels, favorable_labels, unfavorable_labels), has_outcome
    if not has_outcome.any():
        raise ValueError(f"y is missing (NaN) in all {len(labels):,} rows. Pass rows that have an outcome.")
    is_favorable = np.zeros(len(labels), dtype=bool)
    is_favorable[has_outcome] = compute_favorable_mask(
        labels[has_outcome], favorable_labels, unfavorable_labels
    )
    return is_favorable, has_outcome

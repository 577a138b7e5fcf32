"""Interpret columns of outcomes and of another model's output, and select the rows that they decide."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..auditing.inputs import infer_favorable_labels
from ..files.parsing import normalize_label
from ..groups import compute_favorable_mask
from ..groups.matching import encode_outcomes, is_range
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import describe_invalid_cells, format_values

_INCUMBENT_WORDS = re.compile("incumbent|current|existing|legacy|champion|baseline|previous", re.IGNORECASE)
_FAVORABLE_INCUMBENT = Parameter("favorable_incumbent")
_FAVORABLE_PREDICTION = Parameter("favorable_prediction")


def select_rows(
    table: pd.DataFrame,
    target: str,
    favorable_labels: list,
    unfavorable_labels: list | None = None,
    drop_unlabelled: bool = False,
    on_note: Callable[[str], None] = print,
) -> pd.DataFrame:
    """Drop the rows whose label is in neither of two given lists and, if requested, those without one."""
    labels = table[target]
    is_retained = labels.notna().to_numpy() | (not drop_unlabelled)
    if unfavorable_labels is not None:
        is_favorable, has_label = encode_outcomes(labels, favorable_labels, unfavorable_labels)
        is_other = has_label & ~is_favorable & ~encode_outcomes(labels, unfavorable_labels)[0]
        if is_other.any():
            on_note(
                f"Left out {is_other.sum():,} of {has_label.sum():,} rows, whose outcome is neither "
                f"favorable nor unfavorable: {describe_invalid_cells(labels, is_other)}."
            )
        is_retained &= ~is_other
    return table if is_retained.all() else table[is_retained]


def select_audited_rows(
    table: pd.DataFrame, roles: dict[str, str], labels: tuple[Any, Any], on_note: Callable[[str], None]
) -> pd.DataFrame:
    """Filter by the favorable and unfavorable `labels`. Undecided rows stay: they can reverse a verdict."""
    names = [roles[role] for role in ("target", "predictions") if role in roles]
    for name in names:
        if missing_count := table[name].isna().sum():
            effect = (
                "They are left out of the rates." if name == names[-1] else "They count in selection rates."
            )
            on_note(f"{missing_count:,} of {len(table):,} rows have no value in {name!r}. {effect}")
    if names:
        table = select_rows(table, names[0], *labels, on_note=on_note)
    if "weights" in roles:
        weights, is_decided = table[roles["weights"]], table[names[-1:]].notna().all(axis=1)
        check_weights(weights[is_decided])
        table = table.fillna({weights.name: weights[is_decided].mean()})
    return table


def check_weights(weights: pd.Series | None) -> None:
    if weights is not None and not (weights.dtype.kind in "iuf" and (weights >= 0).all() and weights.any()):
        raise ParameterError(
            f"Column {weights.name!r} must hold a weight for each row: a number that is not negative, and "
            "not always 0. Correct it, or omit ",
            *(Parameter("sample_weight"), "."),
        )


def resolve_incumbent(
    column: pd.Series | None,
    labels: pd.Series,
    favorable_labels: list,
    favorable_incumbent: list | None,
    on_note: Callable[[str], None],
) -> pd.Series | None:
    """Return the incumbent's scores unchanged, or its decisions as labels."""
    if column is None:
        if favorable_incumbent is not None:
            raise ParameterError(_FAVORABLE_INCUMBENT, " needs ", Parameter("incumbent"), ", its column.")
        return None
    if missing_count := column.isna().sum():
        raise ValueError(
            f"Column {column.name!r} is empty in {missing_count:,} of {len(column):,} rows, where the "
            "incumbent cannot be compared with a new model. Fill those in, or delete the rows."
        )
    labels, has_range = labels.dropna().drop_duplicates(), any(map(is_range, favorable_labels))
    if favorable_incumbent is not None:
        is_selected = compute_favorable_mask(column, favorable_incumbent)
    elif column.dtype.kind in "iuf" and column.nunique() > (2 if has_range else len(labels)):
        return column
    else:
        is_selected = infer_incumbent_mask(column, labels, favorable_labels)
    on_note(f"By column {column.name!r}, the incumbent model selects {is_selected.mean():.1%} of the rows.")
    is_favorable = compute_favorable_mask(labels, favorable_labels)
    decisions = np.where(is_selected, labels[is_favorable].iloc[0], labels[~is_favorable].iloc[0])
    # The labels of a continuous outcome are not its classes, so a search would take them for scores.
    return pd.Series(is_selected if has_range else decisions, column.index, name=column.name)


def infer_incumbent_mask(decisions: pd.Series, labels: pd.Series, favorable_labels: list) -> np.ndarray:
    """Return a mask of the favorable decisions, if the labels, the column's name and its values agree.

    They can conflict: 1 in a column "approved" may correspond to 0 in the label column "default".
    """
    masks = []
    with suppress(ValueError):
        masks.append(_match_labels(decisions, labels, favorable_labels))
    if (name_mask := _match_column_name(decisions)) is not None:
        masks.append(name_mask)
    if values := _find_favorable_values(decisions, _INCUMBENT_WORDS.sub("old", str(decisions.name))):
        masks.append(compute_favorable_mask(decisions, values))
    if not masks or any((masks[0] != mask).any() for mask in masks):
        raise ParameterError(
            f"The favorable decision in column {decisions.name!r} is ambiguous: it has "
            f"{describe_invalid_cells(decisions, decisions.notna())}. Name it with ",
            _FAVORABLE_INCUMBENT,
            ".",
        )
    return masks[0]


def infer_prediction_mask(
    decisions: pd.Series, labels: pd.Series | None, favorable_labels: list, on_note: Callable[[str], None]
) -> np.ndarray:
    """Return a mask of the favorable decisions: by the labels, or else by the column's values or name."""
    if labels is None:
        return compute_favorable_mask(decisions, favorable_labels, require_match=False)
    name_mask = _match_column_name(decisions)
    try:
        mask = _match_labels(decisions, labels, favorable_labels)
    except ValueError:
        values = _find_favorable_values(decisions)
        inferred_mask = compute_favorable_mask(decisions, values) if values else name_mask
        if inferred_mask is None or not inferred_mask.any():
            raise
        favorable = format_values(decisions[inferred_mask].unique(), 3)
        on_note(f"Took {favorable} in column {decisions.name!r} as favorable.")
        return inferred_mask
    if name_mask is not None and (name_mask != mask).any():
        raise ParameterError(
            f"Column {decisions.name!r} has the values of the labels in {labels.name!r}, but its name "
            f"suggests the opposite. Say which of {format_values(decisions.unique(), 3)} is favorable with ",
            _FAVORABLE_PREDICTION,
            ".",
        )
    return mask


def _match_labels(decisions: pd.Series, labels: pd.Series, favorable_labels: list) -> np.ndarray:
    """Return a mask of the favorable decisions. Raise `ParameterError` unless every decision is a label."""
    # Spellings are merged within a column, so the two columns may have different ones.
    labels_by_key = {normalize_label(label): label for label in labels.dropna().drop_duplicates().tolist()}
    keys = {value: normalize_label(value) for value in decisions.drop_duplicates().tolist()}
    decision_labels = decisions.map({value: labels_by_key.get(key) for value, key in keys.items()})
    if decision_labels.hasnans:
        raise ParameterError(
            f"Column {decisions.name!r} has {describe_invalid_cells(decisions, decision_labels.isna())}, but "
            f"the labels are {format_values(labels_by_key.values(), 3)}. Name the favorable decision with ",
            _FAVORABLE_PREDICTION,
            ".",
        )
    return compute_favorable_mask(decision_labels, favorable_labels, require_match=False)


def _match_column_name(decisions: pd.Series) -> np.ndarray | None:
    """Interpret yes and no by the column's name: 1 is favorable in "approved", but not in "declined"."""
    is_favorable = _is_favorable_name(str(decisions.name))
    if is_favorable is None or not (yes_values := _find_favorable_values(decisions, "decision")):
        return None
    return compute_favorable_mask(decisions, yes_values) == is_favorable


def _find_favorable_values(values: pd.Series, column_name: str = "unnamed") -> list[Any]:
    """Return the values whose wording is favorable in a column of that name, or [] if it is ambiguous."""
    try:
        return infer_favorable_labels(values.rename(column_name))
    except ParameterError:
        return []


def _is_favorable_name(name: str) -> bool | None:
    """Return True for "was_approved", False for "declined" or "not_hired", and None for "prediction"."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]
    is_negated = any(word in ("not", "non", "never") for word in words)
    for word in words:
        if favorable_words := _find_favorable_values(pd.Series(["approved", word])):
            return (word in favorable_words) != is_negated
    return None

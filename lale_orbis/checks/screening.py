"""Screen a table's columns before fitting: exclude identifiers, earlier predictions and label leaks."""

import re
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from ..groups import Groups, compute_favorable_mask
from ..groups.persons import encode_person_ids
from ..utils.columns import infer_column_kind
from ..utils.errors import AmbiguousInputError, Parameter
from ..utils.validation import convert_to_frame
from .associations import (
    ColumnAssociation,
    drop_protected_columns,
    find_leaks,
    find_proxy_features,
    is_outcome_record,
)
from .identifiers import classify_columns, is_measurement
from .person_detection import PersonDetection, find_person_columns

IDENTIFIER_REASON = "is an identifier"
TEXT_REASON = "holds free text but is not named in text_features"
OUTPUT_REASON = "was written by lale-orbis predict"
LEAK_REASON = "leaks the outcome"
_MAX_ATTRIBUTE_VALUE_COUNT = 200
_OUTPUT_SUFFIXES = r"probability|score|person_score|verdict|unfamiliar|failed_rules|range|reason_\w+"


@dataclass(frozen=True)
class ColumnChecks:
    """The result of `check_columns`.

    Attributes
    ----------
    identifiers : list
        The columns that identify rows or persons.
    leaks : list of ColumnAssociation
        The columns that alone predict the label almost perfectly, strongest first.
    proxies : dict
        For each protected attribute, the columns that best predict it, strongest first.
    doubtful : list
        The columns that may hold identifiers or amounts.
    """

    identifiers: list[Hashable]
    leaks: list[ColumnAssociation]
    proxies: dict[str, list[ColumnAssociation]]
    doubtful: list[Hashable] = field(default_factory=list)


@dataclass(frozen=True)
class ColumnScreening:
    """The result of `screen_columns`.

    Attributes
    ----------
    person : PersonDetection or None
        The column that identifies the person, and a person code for each row.
    excluded : dict
        The columns that a model must not read, each with the reason.
    kept : dict
        The columns that would be excluded but are in `keep_features`, each with the reason.
    leaks : list of ColumnAssociation
        The columns that alone predict the label almost perfectly. Those that record the outcome are also in
        `excluded` or `kept`; a measurement on which the label depends is not.
    doubtful : list
        The columns outside `keep_features` that may hold identifiers or amounts.
    """

    person: PersonDetection | None
    excluded: dict[Hashable, str]
    kept: dict[Hashable, str]
    leaks: list[ColumnAssociation]
    doubtful: list[Hashable]

    def get_excluded(self, reason: str) -> list[Hashable]:
        """Return the columns that are excluded for one reason.

        Parameters
        ----------
        reason : str
            `IDENTIFIER_REASON`, `TEXT_REASON`, `OUTPUT_REASON` or `LEAK_REASON`.
        """
        return [name for name, own_reason in self.excluded.items() if own_reason == reason]

    @property
    def ambiguities(self) -> list[AmbiguousInputError]:
        """An error for each column that the user must keep or drop, for `raise_combined_error`."""
        keep, drop = Parameter("keep_features"), Parameter("drop")
        identifier_remedy = "Name amounts in ", keep, ", and identifiers in ", drop, "."
        leak_remedy = "Name a column in ", keep, " if it is known at decision time, and else in ", drop, "."
        return [
            *(
                AmbiguousInputError(f"Column {name!r} may hold identifiers or amounts.", *identifier_remedy)
                for name in self.doubtful
            ),
            *(
                AmbiguousInputError(describe_leak(leak), *leak_remedy)
                for leak in self.leaks
                if leak.column in self.excluded
            ),
        ]


def screen_columns(
    frame: pd.DataFrame,
    groups: Groups,
    favorable: np.ndarray,
    has_outcome: np.ndarray | None = None,
    keep_features: Collection[Hashable] = (),
    categorical_features: Collection[Hashable] = (),
    has_person_ids: bool = False,
    text_features: Collection[Hashable] = (),
) -> ColumnScreening:
    """Find the person, and the identifiers, outputs of `predict` and leaks that must not be features.

    Parameters
    ----------
    frame : DataFrame
        The features and the protected columns, which are never excluded.
    groups : Groups
        The protected groups of `frame`.
    favorable : ndarray of bool
        Whether each row's label is favorable.
    has_outcome : ndarray of bool, optional
        Which rows have a label. By default, all.
    keep_features : collection, default=()
        The names of columns to keep in spite of a finding.
    categorical_features : collection, default=()
        The names of columns of category codes. They are kept if their only finding is to be an identifier.
    has_person_ids : bool, default=False
        Whether the caller has the persons already. A number with few values, such as a body weight, is then
        a feature even if it tells them apart.
    text_features : collection, default=()
        The names of columns of free text, which are taken for neither identifiers nor persons.

    Returns
    -------
    ColumnScreening

    Examples
    --------
    >>> from lale_orbis import datasets
    >>> X, y, info = datasets.make_loans(1000)
    >>> X = X.reset_index()
    >>> screen_columns(X, Groups.of(X, info["protected_attributes"]), (y == "approved").to_numpy()).excluded
    {'index': 'is an identifier'}
    """
    features = drop_protected_columns(frame, groups)
    outputs = find_output_columns(features.columns)
    candidates = features.drop(columns=[*outputs, *text_features], errors="ignore")
    roles = classify_columns(candidates, favorable)
    person_columns = find_person_columns(candidates, groups.codes, favorable)
    person_codes = [name for name in person_columns if not is_measurement(frame[name], favorable)]
    person_identifiers = [
        name
        for name in person_codes
        if (name == person_columns[0] and not has_person_ids) or not _is_small_number(frame[name])
    ]
    reasons = dict.fromkeys(outputs, OUTPUT_REASON) | {
        name: TEXT_REASON if role == "text" else IDENTIFIER_REASON
        for name, role in roles.items()
        if role in ("identifier", "text") or name in person_identifiers
    }

    labelled = slice(None) if has_outcome is None else has_outcome
    category_codes = [
        name for name in categorical_features if reasons.get(name) in (IDENTIFIER_REASON, TEXT_REASON)
    ]
    excluded_names = [name for name in reasons if name not in [*keep_features, *category_codes]]
    features, labels = features.drop(columns=excluded_names).loc[labelled], favorable[labelled]
    leaks = find_leaks(features, labels)
    # A code that tells persons apart predicts their labels by memorizing them, not by recording the outcome.
    memorizing = [leak.column for leak in leaks if leak.column in person_codes]
    reasons |= dict.fromkeys(memorizing, IDENTIFIER_REASON)
    leaks = [leak for leak in leaks if leak.column not in memorizing]
    reasons |= {leak.column: LEAK_REASON for leak in leaks if is_outcome_record(leak, features, labels)}
    keep_features = [*keep_features, *(name for name in category_codes if reasons[name] != LEAK_REASON)]

    person = None
    if person_columns:
        person = PersonDetection(
            person_columns[0], np.asarray(encode_person_ids(frame[person_columns[0]], frame))
        )
    return ColumnScreening(
        person,
        excluded={name: reason for name, reason in reasons.items() if name not in keep_features},
        kept={name: reason for name, reason in reasons.items() if name in keep_features},
        leaks=leaks,
        doubtful=[
            name for name in roles if roles[name] == "ambiguous" and name not in [*reasons, *keep_features]
        ],
    )


def _is_small_number(column: pd.Series) -> bool:
    """Return whether a numeric column has so few values that it may be an attribute, like body weight."""
    return infer_column_kind(column) == "number" and column.nunique() <= _MAX_ATTRIBUTE_VALUE_COUNT


def find_output_columns(names: Iterable[Hashable]) -> list[Hashable]:
    """Find the columns that `lale-orbis predict` wrote, under its default name or another.

    >>> find_output_columns(["credit", "credit_score", "offer", "offer_score", "offer_unfamiliar"])
    ['offer', 'offer_score', 'offer_unfamiliar']
    """
    strings = [name for name in names if isinstance(name, str)]
    stems = ["prediction"] + [
        name.removesuffix("_unfamiliar") for name in strings if name.endswith("_unfamiliar")
    ]
    pattern = rf"({'|'.join(map(re.escape, stems))})(_({_OUTPUT_SUFFIXES}))?"
    if any(name.startswith("prediction_") and re.fullmatch(pattern, name) for name in strings):
        pattern += r"|reason_(code_)?\d+(_(code|direction|wording))?"
    return [name for name in strings if re.fullmatch(pattern, name)]


def describe_leak(leak: ColumnAssociation) -> str:
    """Return a sentence that names the leaking column and the evidence."""
    evidence = "through its missing values" if leak.through_missing else f"(AUC {leak.auc:.2f})"
    return f"Column {leak.column!r} leaks the label {evidence}."


def check_columns(
    X: Any, y: Any, *, favorable_labels: Any, protected_attributes: Any, unfavorable_labels: Any = None
) -> ColumnChecks:
    """Check each column of `X` alone, on a fixed sample of rows. Protected columns are not checked.

    Parameters
    ----------
    X, y : table and column
        The features and the labels.
    favorable_labels, protected_attributes, unfavorable_labels
        As in Lale's `fairness_info`.

    Returns
    -------
    ColumnChecks

    Examples
    --------
    >>> from lale_orbis import datasets
    >>> X, y, info = datasets.make_loans(1000)
    >>> check_columns(X.reset_index(), y, **info).identifiers
    ['index']
    """
    frame = convert_to_frame(X)
    groups = Groups.of(frame, protected_attributes)
    screening = screen_columns(frame, groups, compute_favorable_mask(y, favorable_labels, unfavorable_labels))
    identifiers = screening.get_excluded(IDENTIFIER_REASON)
    proxies = find_proxy_features(drop_protected_columns(frame, groups).drop(columns=identifiers), groups)
    return ColumnChecks(identifiers, screening.leaks, proxies, screening.doubtful)

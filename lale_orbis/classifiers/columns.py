"""Decide which columns a model reads, and which are hidden from it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import pandas as pd

from ..checks import find_calendar_columns, find_copies, find_geography, find_giveaways, screen_columns
from ..checks.identifiers import classify_columns
from ..checks.terms import Corpus, convert_to_texts, find_revealing_terms, remove_terms, select_shared_terms
from ..groups import MIN_DISCLOSURE_COUNT
from ..groups.labelled import HasFairnessInfo, LabelledTable
from ..learners.parsing import FactorizedColumn, has_ordered_bands
from ..learners.steps import has_text_vectorizer, list_text_features
from ..utils.columns import infer_column_kind
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import format_values, get_column_index

_TIME_REASON = "says when a row happened"
_LEAKAGE_REASON = "gives {} away"
_TERM_SUFFIX = " in free text"
_MAX_LISTED_TERM_COUNT = 12
_GEOGRAPHY_REASON = "goes with the probabilities of {} as a neighborhood does, which can falsify the verdict"


class HiddenColumnWarning(UserWarning):
    """A column was hidden from the model, for example because it leaks a protected attribute.

    Examples
    --------
    >>> import warnings
    >>> from lale_orbis import OrbisClassifier
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(500)
    >>> X["title"] = X.sex.map({"Female": "Ms", "Male": "Mr"})
    >>> with warnings.catch_warnings(action="ignore", category=HiddenColumnWarning):
    ...     list(OrbisClassifier(**info, method="weight").fit(X, y).hidden_features_)
    ['title']
    """


class HasColumnParameters(HasFairnessInfo, Protocol):
    redact: bool
    keep_features: list | None
    monotonic_cst: dict | None
    text_features: list | None
    eligibility: list[dict] | None


@dataclass(frozen=True)
class ModelColumns:
    """The columns that a model reads."""

    names: list
    indices: list[int]  # In X.
    categorical: list  # Those that are read as categories, whatever their dtype.
    kinds: dict[Hashable, str]  # "number", "date" or "category", which includes free text.
    hidden: dict[Hashable, str]  # Why an unprotected column, or a "column:term" of free text, is not read.
    kept: dict[Hashable, str]  # Why one would be hidden but for `keep_features`.
    monotone: dict[Hashable, int]  # 1 or -1 where the score must be nondecreasing or nonincreasing.
    corpora: dict[Hashable, Corpus]  # The tokenized rows of each column of free text.
    hidden_terms: dict[Hashable, list[str]]

    def drop_columns(self, dropped: list) -> Self:
        """Return the columns without those named in `dropped`."""
        kinds = {name: kind for name, kind in self.kinds.items() if name not in dropped}
        if not kinds:
            raise ParameterError(Parameter("drop_features"), " leaves the learner no input. Keep a column.")
        return replace(
            self,
            names=list(kinds),
            indices=[index for index, name in zip(self.indices, self.names, strict=True) if name in kinds],
            categorical=[name for name in self.categorical if name in kinds],
            kinds=kinds,
            kept={name: reason for name, reason in self.kept.items() if name in kinds},
            monotone={name: sign for name, sign in self.monotone.items() if name in kinds},
            corpora={name: corpus for name, corpus in self.corpora.items() if name in kinds},
            hidden_terms={name: terms for name, terms in self.hidden_terms.items() if name in kinds},
        )


def screen_table(
    table: LabelledTable, model: HasColumnParameters, time_feature: Hashable | None, counts_duplicates: bool
) -> tuple[LabelledTable, ModelColumns, str]:
    """Return the table with its persons and without its hidden terms, the columns, and a note on the persons.

    `time_feature` applies if the model has no such parameter.
    """
    frame, text_columns, person_note = table.frame, _list_text_columns(table, model), ""
    all_names, categorical = frame.columns.tolist(), frame.columns[table.categorical_indices].tolist()
    term_prefixes = tuple(f"{name}:" for name in text_columns)
    keep_features = [
        key if str(key).startswith(term_prefixes) else all_names[get_column_index(frame, key)]
        for key in model.keep_features or ()
    ]
    screening = screen_columns(
        frame,
        table.groups,
        table.favorable,
        table.has_outcome,
        keep_features=keep_features,
        categorical_features=categorical,
        has_person_ids=table.people is not None,
        text_features=text_columns,
    )
    if table.people is None and screening.person is not None:
        table, person_note = replace(table, people=screening.person.codes), screening.person.note
    elif table.people is None and counts_duplicates:
        table = replace(table, people=find_copies(frame, table.favorable))
    corpora, hidden_terms, term_reasons = _screen_terms(table, text_columns, model.redact, keep_features)
    table = replace(table, frame=remove_terms(frame, hidden_terms))
    corpora = {name: replace(corpora[name], texts=convert_to_texts(table.frame[name])) for name in corpora}

    kept_on_request = {name: reason for name, reason in screening.kept.items() if name in keep_features}
    reasons = screening.excluded | kept_on_request | _find_time_and_group_leaks(table, model, time_feature)
    protected = frame.columns[table.protected_indices].tolist()
    hidden = {name: reason for name, reason in reasons.items() if name not in [*keep_features, *protected]}
    kept = {name: reason for name, reason in reasons.items() if name in keep_features}
    names = [name for name in all_names if name not in hidden and not (model.redact and name in protected)]
    if not names:
        raise ParameterError(
            f"X has {len(all_names)} feature(s), all protected or hidden, so the learner has no input. ",
            *(f"Column {name!r} {reason}. " for name, reason in hidden.items()),
            "Add columns, or pass ",
            Parameter("keep_features") if hidden else Parameter("redact", False),
            ".",
        )
    for (name, term), reason in term_reasons.items():
        (hidden if term in hidden_terms.get(name, ()) else kept)[f"{name}:{term}"] = reason
    kinds = {
        name: "category" if name in categorical or name in corpora else infer_column_kind(frame[name])
        for name in names
    }
    columns = ModelColumns(
        names=names,
        indices=frame.columns.get_indexer(names).tolist(),
        categorical=[name for name in categorical if name in kinds],
        kinds=kinds,
        hidden=hidden,
        kept=kept,
        monotone=_resolve_monotone_constraints(frame, model.monotonic_cst, kinds),
        corpora={name: corpora[name] for name in names if name in corpora},
        hidden_terms={name: terms for name, terms in hidden_terms.items() if name in kinds},
    )
    return table, columns, person_note


def _find_time_and_group_leaks(
    table: LabelledTable, model: HasColumnParameters, time_feature: Hashable | None
) -> dict[Hashable, str]:
    frame, time_feature = table.frame, getattr(model, "time_feature", time_feature)
    time_columns = find_calendar_columns(frame) + _resolve_columns(frame, {time_feature} - {None})
    reasons = {
        name: _TIME_REASON for name in time_columns if name not in frame.columns[table.protected_indices]
    }
    if model.redact:
        for template, find_columns in (_GEOGRAPHY_REASON, find_geography), (_LEAKAGE_REASON, find_giveaways):
            attributes = find_columns(frame, table.groups)
            reasons |= {name: template.format(attribute) for name, attribute in attributes.items()}
    return reasons


def _list_text_columns(table: LabelledTable, model: HasColumnParameters) -> list:
    """Return the `text_features` of the model and its steps and, if one is a vectorizer, all free text."""
    frame, estimator = table.frame, getattr(model, "estimator", None)
    names = _resolve_columns(frame, model.text_features)
    for name in names:
        is_text = infer_column_kind(frame[name]) == "category" or frame[name].isna().all()
        if not is_text or name in frame.columns[table.protected_indices]:
            message = f"Column {name!r} is protected or holds no text. Remove it from "
            raise ParameterError(message, Parameter("text_features"), ".")
    keys = [key for key in list_text_features(estimator) if key in [*frame, *range(frame.shape[1])]]
    names += [name for name in _resolve_columns(frame, keys) if infer_column_kind(frame[name]) == "category"]
    if has_text_vectorizer(estimator):
        names += [name for name, role in classify_columns(frame, table.favorable).items() if role == "text"]
    return list(dict.fromkeys(names))


def _screen_terms(
    table: LabelledTable, names: list, redact: bool, keep_features: list
) -> tuple[dict[Hashable, Corpus], dict[Hashable, list[str]], dict[tuple[Hashable, str], str]]:
    """Return each column's corpus of usable terms, its hidden terms, and why each term reveals a group."""
    corpora, people = {}, table.people
    for name in names:
        corpus = Corpus.from_column(table.frame[name])
        corpora[name] = corpus.select_terms(select_shared_terms(corpus.counts, people, MIN_DISCLOSURE_COUNT))
    attributes = find_revealing_terms(corpora, table.groups, people) if redact and corpora else {}
    hidden_terms: dict[Hashable, list[str]] = {}
    for name, term in attributes:
        if name not in keep_features and f"{name}:{term}" not in keep_features:
            hidden_terms.setdefault(name, []).append(term)
    for name, terms in hidden_terms.items():
        corpora[name] = corpora[name].select_terms(~corpora[name].terms.isin(terms))
    reasons = {key: _LEAKAGE_REASON.format(attribute) + _TERM_SUFFIX for key, attribute in attributes.items()}
    return corpora, hidden_terms, reasons


def _resolve_columns(frame: pd.DataFrame, keys: Any) -> list:
    """Convert column labels or indices to labels."""
    labels = frame.columns.tolist()
    return [labels[get_column_index(frame, key)] for key in keys or ()]


def _resolve_monotone_constraints(
    frame: pd.DataFrame, monotonic_cst: Any, kinds: dict
) -> dict[Hashable, int]:
    """Return the nonzero constraints by label, for the columns that the model reads."""
    constraints = {} if monotonic_cst is None else dict(monotonic_cst)
    by_name = dict(zip(_resolve_columns(frame, constraints), constraints.values(), strict=True))
    directions = {name: int(sign) for name, sign in by_name.items() if sign and name in kinds}
    categorical = [name for name in directions if kinds[name] == "category"]
    unordered = [
        name for name in categorical if not has_ordered_bands(FactorizedColumn.from_series(frame[name]))
    ]
    if unordered:
        raise ValueError(
            f"Column {format_values(unordered)} in monotonic_cst holds text or categories, which have no "
            "order. Use numbers or bands such as '10-19', or omit the constraint."
        )
    return directions


def describe_hidden_columns(hidden: dict, kept: dict) -> list[str]:
    """Return sentences on `ModelColumns.hidden` and `ModelColumns.kept`. Terms with one reason share one."""
    sentences = []
    for reasons, result in (
        (hidden, "so it is hidden from the model"),
        (kept, "and the model reads it, as asked"),
    ):
        terms_by_reason: dict[str, list] = {}
        for name, reason in reasons.items():
            if reason.endswith(_TERM_SUFFIX):
                terms_by_reason.setdefault(reason, []).append(name)
            else:
                sentences.append(f"Column {name!r} {reason}, {result}.")
        sentences += [
            f"Each of the terms {format_values(terms, _MAX_LISTED_TERM_COUNT)} {reason}, {result}."
            for reason, terms in terms_by_reason.items()
        ]
    return sentences

"""Split free text into terms, and find those that few persons share or that reveal a protected group."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ..groups import Groups
from ..utils.columns import sample_row_indices

if TYPE_CHECKING:
    from scipy.sparse import csr_array

MAX_TERM_COUNT = 20_000
# Chinese and Japanese have no spaces, so each character is a term. Model files depend on this pattern.
_TERM_PATTERN = r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]{2,}"
_MIN_RATE_RATIO = 9  # Between groups of equal size, one has 90% of the persons with the term.
_FALSE_POSITIVE_COUNT = 0.2  # The expected number of terms that pass a test by chance is below this.
_MAX_JOINT_AUC = 0.75
_MAX_JOINT_PERSON_COUNT, _MIN_TEST_PERSON_COUNT, _MAX_JOINT_LEVEL_COUNT = 30_000, 10, 6


def create_vectorizer(terms: list[str] | None = None) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(token_pattern=_TERM_PATTERN, vocabulary=terms, dtype=np.float32)


def convert_to_texts(column: pd.Series) -> pd.Series:
    return column.astype("str").fillna("")


def remove_terms(frame: pd.DataFrame, terms_by_column: dict[Hashable, list[str]]) -> pd.DataFrame:
    """Return `frame` with a space in place of each occurrence of these terms."""
    frame = frame.copy(deep=False)
    for name, terms in terms_by_column.items():

        def replace_term(match: re.Match, terms: frozenset = frozenset(terms)) -> str:
            return " " if match[0].lower() in terms else match[0]

        frame[name] = frame[name].astype("str").str.replace(_TERM_PATTERN, replace_term, regex=True)
    return frame


@dataclass(frozen=True)
class Corpus:
    """A tokenized column. `counts` has a row for each of `texts`, and a column for each of `terms`."""

    texts: pd.Series
    terms: pd.Index
    counts: csr_array

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        from scipy.sparse import csr_array

        texts, vectorizer = convert_to_texts(column), create_vectorizer()
        counts = vectorizer.fit_transform([*texts, "term"])[:-1]  # It rejects an empty vocabulary.
        return cls(texts, pd.Index(vectorizer.get_feature_names_out()), csr_array(counts))

    def select_terms(self, indices: np.ndarray) -> Self:
        return replace(self, terms=self.terms[indices], counts=self.counts[:, indices])

    def get_counts(self, column: pd.Series) -> csr_array:
        """Look up the counts of a column whose cells are all among `texts`."""
        if (texts := convert_to_texts(column)).array.equals(self.texts.array):
            return self.counts
        rows = np.flatnonzero(~self.texts.duplicated())
        return self.counts[rows[pd.Index(self.texts.iloc[rows]).get_indexer(texts)]]


def select_shared_terms(
    counts: csr_array, people: np.ndarray | None, min_count: int, max_count: int = MAX_TERM_COUNT
) -> np.ndarray:
    """Return the indices of the `max_count` most frequent terms that `min_count` persons share."""
    person_counts = _mark_person_terms(counts, people).sum(axis=0)
    frequent = np.argsort(-person_counts, kind="stable")[:max_count]
    return np.sort(frequent[person_counts[frequent] >= min_count])


def _mark_person_terms(counts: csr_array, people: np.ndarray | None) -> csr_array:
    """Return whether each person, in the order of their codes, has each term."""
    from scipy.sparse import csr_array

    if people is not None:
        indices = np.unique(people, return_inverse=True)[1], np.arange(len(people))
        counts = csr_array((np.ones(len(people), np.float32), indices)) @ counts
    return counts.astype(bool)


def find_revealing_terms(
    corpora: dict[Hashable, Corpus], groups: Groups, people: np.ndarray | None
) -> dict[tuple[Hashable, str], str]:
    """Return the attribute that each (column, term) reveals, either alone or together with other terms."""
    from scipy.sparse import hstack

    keys = [(name, term) for name, corpus in corpora.items() for term in corpus.terms]
    has_term = _mark_person_terms(hstack([corpus.counts for corpus in corpora.values()], "csr"), people)
    codes = groups.codes if people is None else groups.codes[np.unique(people, return_index=True)[1]]
    revealing: dict[int, str] = {}
    for name, rows, in_level in _iter_levels(groups, codes):
        revealing = dict.fromkeys(_find_exclusive_terms(has_term[rows], in_level), name) | revealing
    for name, rows, in_level in _iter_levels(groups, codes, _MAX_JOINT_LEVEL_COUNT):
        remaining = np.setdiff1d(np.arange(len(keys)), list(revealing))
        indices = _find_joint_terms(has_term[rows][:, remaining], in_level)
        revealing |= dict.fromkeys(remaining[indices].tolist(), name)
    return {keys[index]: name for index, name in sorted(revealing.items())}


def _iter_levels(
    groups: Groups, codes: np.ndarray, max_count: int | None = None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """For each level, largest first, yield its attribute, the compared persons, and a mask of its own."""
    for attribute, levels in zip(groups.attributes, groups.levels[codes].T, strict=True):
        rows = np.flatnonzero(np.isin(levels, attribute.compared_levels))
        by_size = pd.Series(levels[rows]).value_counts().index
        for level in by_size[: max_count if len(by_size) > 2 else len(by_size) - 1]:
            yield attribute.name, rows, levels[rows] == level


def _find_exclusive_terms(has_term: csr_array, in_level: np.ndarray) -> list[int]:
    """Find the terms that are far more frequent in the level than outside it, or the reverse."""
    from scipy.special import bdtrc

    totals = has_term.sum(axis=0)
    is_exclusive = np.zeros(len(totals), dtype=bool)
    for side in in_level, ~in_level:
        counts, share = has_term[side].sum(axis=0), side.mean()
        is_significant = 2 * len(totals) * bdtrc(counts - 1, totals, share) <= _FALSE_POSITIVE_COUNT
        is_exclusive |= is_significant & (counts * (1 - share) >= _MIN_RATE_RATIO * (totals - counts) * share)
    return np.flatnonzero(is_exclusive).tolist()


def _find_joint_terms(has_term: csr_array, in_level: np.ndarray) -> np.ndarray:
    """Drop the terms most associated with the level until the others predict it poorly out of sample."""
    from sklearn.feature_extraction.text import TfidfTransformer
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import roc_auc_score

    sides = [np.flatnonzero(side) for side in (in_level, ~in_level)]
    sides = [rows[sample_row_indices(len(rows), _MAX_JOINT_PERSON_COUNT // 2)] for rows in sides]
    if min(map(len, sides)) < 3 * _MIN_TEST_PERSON_COUNT:
        return np.empty(0, dtype=int)
    test = np.concatenate([rows[::3] for rows in sides])
    train = np.setdiff1d(np.concatenate(sides), test)
    centered = in_level[train] - in_level[train].mean()
    rates = (has_term[train].sum(axis=0) + 1) / (len(train) + 2)
    order = np.argsort(-((centered @ has_term[train]) ** 2) / (rates * (1 - rates)), kind="stable")
    count = 0
    while count < len(order):
        features = TfidfTransformer().fit_transform(has_term[np.append(train, test)][:, order[count:]])
        model = LogisticRegression(class_weight="balanced", solver="newton-cg", tol=1e-3)
        scores = model.fit(features[: len(train)], in_level[train]).decision_function(features[len(train) :])
        if roc_auc_score(in_level[test], scores) <= _MAX_JOINT_AUC:
            break
        count += 1 + count // 3
    return order[:count]

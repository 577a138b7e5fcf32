"""Summarize a column of free text, and encode it as TF-IDF features."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy import sparse

from ..checks.terms import Corpus, convert_to_texts, create_vectorizer, select_shared_terms
from .coded_table import ColumnEncoding
from .parsing import FactorizedColumn


@dataclass(eq=False)
class TextSummary:
    """The fitted vocabulary of one column, whose code is always 0."""

    terms: list[str]  # In lowercase.
    idf: np.ndarray  # Each term's inverse document frequency.
    gaps: float  # The fraction of training rows without any of `terms`.

    keys: ClassVar[list[str]] = []
    NOT_STORED = ("_vectorizer",)

    @cached_property
    def _vectorizer(self) -> Any:
        return create_vectorizer(self.terms)

    def encode_values(self, column: FactorizedColumn) -> np.ndarray:
        return np.zeros(len(column.indices), dtype=np.uint8)

    def flag_unfamiliar(self, column: FactorizedColumn) -> np.ndarray:
        """Flag texts without a known term, if the training rows had none."""
        counts = self.encode_terms(pd.Series([*column.values, ""]))
        return (np.diff(counts.indptr) == 0)[column.indices] & (self.gaps == 0)

    def encode_terms(self, column: pd.Series, corpus: Corpus | None = None) -> sparse.csr_array:
        """Return rows of unit length. A `corpus` that contains the texts replaces their tokenization."""
        if not self.terms:
            return sparse.csr_array((len(column), 0), dtype=np.float32)
        if corpus is None:
            features = sparse.csr_array(self._vectorizer.transform(convert_to_texts(column)))
        else:
            features = corpus.get_counts(column)[:, corpus.terms.get_indexer(self.terms)].sorted_indices()
        features.data = (1 + np.log(features.data)) * self.idf[features.indices]
        features.data /= np.sqrt(features.power(2).sum(axis=1)).repeat(np.diff(features.indptr))
        return features


def describe_text(
    column: pd.Series, corpus: Corpus, people: np.ndarray | None, min_count: int, max_term_count: int
) -> tuple[TextSummary, ColumnEncoding]:
    """Keep the `max_term_count` most frequent terms among those that at least `min_count` persons share."""
    counts = corpus.get_counts(column)
    kept = select_shared_terms(counts, people, min_count, max_term_count)
    has_term = counts[:, kept].astype(bool)
    idf = 1 + np.log((1 + len(column)) / (1 + has_term.sum(axis=0)))
    gaps = float((has_term.sum(axis=1) == 0).mean())
    summary = TextSummary(corpus.terms[kept].tolist(), idf.astype(np.float32), gaps)
    term_means = np.full(len(column), 1 / len(column)) @ summary.encode_terms(column, corpus)
    return summary, ColumnEncoding(np.ones(1), term_means=term_means)

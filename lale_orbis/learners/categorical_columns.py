"""Summarize and encode a categorical column, storing only the categories that enough persons share."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from ..utils.columns import normalize_category
from .coded_table import ColumnEncoding
from .parsing import FactorizedColumn

_BOOLEAN_SYNONYMS = {"true": "1", "false": "0", "1": "true", "0": "false"}
# If rare categories exceeded this fraction of the training rows, an unknown category is not unfamiliar.
_MAX_RARE_FRACTION = 0.005


@dataclass(eq=False)
class CategoricalSummary:
    """The fitted categories of one column.

    Attributes
    ----------
    keys : list of str
        The normalized categories with the codes 1, 2 and so on, most frequent first. A missing value has the
        key "". Any other value has the code 0.
    gaps, rare_fraction : float
        The fractions of training rows that were missing, and that had a category which is not in `keys`.
    merges_numerals : bool
        Whether keys are normalized as in model files of format 1, in which "038.9" equals "38.9".
    """

    keys: list[str]
    gaps: float = 0.0
    rare_fraction: float = 0.0
    merges_numerals: bool = False

    NOT_STORED = ("code_by_key",)

    @cached_property
    def code_by_key(self) -> dict[str, int]:
        codes = {key: code for code, key in enumerate(self.keys, 1)}
        return {synonym: codes[key] for key, synonym in _BOOLEAN_SYNONYMS.items() if key in codes} | codes

    @property
    def key_function(self) -> Callable[[Any], str]:
        return _normalize_as_format_1 if self.merges_numerals else normalize_category

    def encode_values(self, column: FactorizedColumn) -> np.ndarray:
        codes = [self.code_by_key.get(key, 0) for key in column.compute_keys(self.key_function)]
        return np.array(codes, dtype=np.min_scalar_type(len(self.keys)))[column.indices]

    def flag_unfamiliar(self, column: FactorizedColumn) -> np.ndarray:
        """Flag unknown or missing values of a kind that the training rows lacked, and misspelled keys."""
        stripped_keys = set(map(_strip_punctuation, self.keys))

        def is_unfamiliar(key: str) -> bool:
            if key in self.code_by_key:
                return False
            if not key:
                return self.gaps == 0
            is_misspelled = not key[-1].isdigit() and _strip_punctuation(key) in stripped_keys
            return is_misspelled or self.rare_fraction <= _MAX_RARE_FRACTION

        keys = column.compute_keys(self.key_function)
        return np.array(list(map(is_unfamiliar, keys)))[column.indices]


def describe_categories(
    column: FactorizedColumn, people: np.ndarray | None, min_count: int, max_categories: int | None
) -> tuple[CategoricalSummary, ColumnEncoding]:
    """Keep the `max_categories` most frequent keys among those that at least `min_count` persons share."""
    index_by_key: dict[str, int] = {"": 0}
    key_indices = np.array([index_by_key.setdefault(key, len(index_by_key)) for key in column.compute_keys()])
    indices, keys = key_indices[column.indices], list(index_by_key)
    row_counts = person_counts = np.bincount(indices, minlength=len(keys))
    if people is not None:
        person_key_pairs = pd.unique(people.astype(np.int64) * len(keys) + indices)
        person_counts = np.bincount(person_key_pairs % len(keys), minlength=len(keys))
    shared = np.flatnonzero(person_counts >= min_count).tolist()
    kept = sorted(shared, key=lambda index: (-row_counts[index], keys[index]))[:max_categories]

    is_other = np.ones(len(keys), dtype=bool)
    is_other[kept] = False
    other_row_count = row_counts[is_other].sum()
    other_person_count = other_row_count if people is None else len(pd.unique(people[is_other[indices]]))
    shares = np.append(other_row_count * (other_person_count >= min_count), row_counts[kept]) / len(indices)
    summary = CategoricalSummary(
        keys=[keys[index] for index in kept],
        gaps=float(row_counts[0] / len(indices)),
        rare_fraction=float(row_counts[1:][is_other[1:]].sum() / len(indices)),
    )
    return summary, ColumnEncoding(shares)


def _strip_punctuation(key: str) -> str:
    return re.sub(r"[\W_]", "", key)


def _normalize_as_format_1(value: Any) -> str:
    """Normalize a category as model files of format 1 did. This must never change."""
    text = normalize("NFKC", str(value)).strip().casefold()
    if not text[-1:].isdigit():
        return text
    try:
        return str(int(text))
    except ValueError:
        pass
    try:
        number = float(text)
    except ValueError:
        return text
    return str(int(number)) if number.is_integer() else repr(number)

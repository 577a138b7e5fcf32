"""Splitters with scikit-learn's interface, stratified by protected group and class together."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

import numpy as np
from sklearn.model_selection import BaseCrossValidator

from ..utils.reproducibility import create_generator
from ..utils.sklearn_private import take_rows
from ..utils.validation import check_aligned, convert_to_frame, convert_to_series
from .folds import draw_stratified_sample, make_stratified_folds
from .matching import encode_outcomes
from .membership import Groups
from .persons import encode_person_ids, find_copies


def _encode_strata(
    X: Any, y: Any, favorable_labels: list, protected_attributes: list[dict], unfavorable_labels: list | None
) -> np.ndarray:
    """As in Lale, all values outside a reference group are one group."""
    labels = convert_to_series(y, X, require_complete=False)
    favorable, has_outcome = encode_outcomes(labels, favorable_labels, unfavorable_labels)
    return Groups.of(X, protected_attributes, pool_others=True).encode_intersections(favorable, has_outcome)


@dataclass(eq=False, repr=False, kw_only=True)
class FairStratifiedKFold(BaseCrossValidator):
    """K-fold cross-validation that preserves the proportion of every (group, class) intersection.

    Parameters
    ----------
    favorable_labels, protected_attributes, unfavorable_labels : list
        As in Lale's `fairness_info`.
    n_splits : int, default=3
        The number of folds.
    n_repeats : int, default=1
        The number of repetitions. With more than one, the rows are always shuffled.
    shuffle : bool, default=False
        Whether to shuffle the rows before splitting.
    random_state : int, RandomState or Generator, optional
        The seed for shuffling.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(300)
    >>> [len(test) for _, test in FairStratifiedKFold(**info).split(X, y)]
    [100, 100, 100]
    """

    __metadata_request__split: ClassVar = {"groups": True}

    favorable_labels: list
    protected_attributes: list[dict]
    unfavorable_labels: list | None = None
    n_splits: int = 3
    n_repeats: int = 1
    shuffle: bool = False
    random_state: Any = None

    def split(self, X: Any, y: Any = None, groups: Any = None) -> Iterator[tuple]:
        """Yield the training and test indices of each fold.

        Parameters
        ----------
        X : table
            Contains the protected columns.
        y : array-like
            The labels, some of which may be missing.
        groups : array-like, optional
            A person identifier for each row. A person's rows stay in one fold.
        """
        if self.n_repeats < 1:
            raise ValueError(f"n_repeats must be at least 1, got {self.n_repeats!r}.")
        strata = _encode_strata(
            X, y, self.favorable_labels, self.protected_attributes, self.unfavorable_labels
        )
        rng = create_generator(self.random_state) if self.shuffle or self.n_repeats > 1 else None
        for _ in range(self.n_repeats):
            yield from make_stratified_folds(strata, self.n_splits, rng, encode_person_ids(groups, X))

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return `n_splits * n_repeats`.

        Parameters
        ----------
        X, y, groups : optional
            Ignored.
        """
        return self.n_splits * self.n_repeats


def fair_stratified_train_test_split(
    X: Any,
    y: Any,
    *arrays: Any,
    favorable_labels: list,
    protected_attributes: list[dict],
    unfavorable_labels: list | None = None,
    test_size: float = 0.25,
    people: Any = None,
    random_state: Any = None,
) -> tuple:
    """Split rows into a training set and a test set, stratified by protected group and class.

    Parameters
    ----------
    X : table
        Contains the protected columns.
    y : array-like
        The labels, some of which may be missing.
    *arrays : array-like
        Further data with the same rows, such as weights.
    favorable_labels, protected_attributes, unfavorable_labels : list
        As in Lale's `fairness_info`.
    test_size : float or int, default=0.25
        The fraction or the number of test rows. It is approximate if persons have several rows.
    people : array-like, optional
        A person identifier for each row. A person's rows stay in one set. By default, duplicate records do.
    random_state : int, RandomState or Generator, optional
        The seed.

    Returns
    -------
    tuple
        `X_train, X_test, y_train, y_test`, and likewise for each of `arrays`. Rows keep their order.

    Examples
    --------
    >>> from lale_orbis.datasets import make_loans
    >>> X, y, info = make_loans(400)
    >>> X_train, X_test, y_train, y_test = fair_stratified_train_test_split(X, y, **info, random_state=0)
    >>> len(X_train), len(X_test)
    (300, 100)
    """
    strata = _encode_strata(X, y, favorable_labels, protected_attributes, unfavorable_labels)
    row_count = len(strata)
    test_count = int(test_size) if isinstance(test_size, Integral) else int(np.ceil(test_size * row_count))
    if not 0 < test_count < row_count:
        raise ValueError(f"test_size={test_size!r} leaves one set empty, with {row_count} rows. Try 0.25.")
    for array in arrays:
        if len(array) != row_count:
            raise ValueError(f"Every array to split must have the {row_count} rows of X, got {len(array)}.")
        check_aligned(array, X, "array")
    if people is None:
        person_codes = find_copies(convert_to_frame(X), favorable=strata % 2 == 1)
    else:
        person_codes = encode_person_ids(people, X)
    is_test = draw_stratified_sample(strata, test_count, create_generator(random_state), person_codes)
    if is_test.all():
        raise ValueError("All rows belong to one person, so none can be held out. Check people.")
    split = np.flatnonzero(~is_test), np.flatnonzero(is_test)
    return tuple(take_rows(array, rows) for array in (X, y, *arrays) for rows in split)

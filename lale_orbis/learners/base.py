"""Input validation, subsampling and prediction from log-odds, shared by the default learners."""

from typing import Any

import numpy as np
from scipy.special import expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, column_or_1d, validate_data

from ..utils.validation import check_sample_weight
from .coded_table import CodedTable, count_columns

BLOCK_ROW_COUNT = 8192  # Fits in the CPU cache.
PREPARATION_MISMATCH_MESSAGE = "X must be prepared by the same TablePreparation as the training rows."
_QUANTUM = 2.0**-32


def quantize_terms(terms: np.ndarray) -> np.ndarray:
    """Round to fixed point, so that sums are exact and independent of order, batch size and kernel."""
    return np.rint(terms / _QUANTUM) * _QUANTUM


def compute_prior_log_odds(targets: np.ndarray, weights: np.ndarray, class_count: int) -> np.ndarray:
    """Return the best constant scores: one for two classes, else one per class, finite even if absent.

    `targets` are class indices or, if they are floats, probabilities of the second class.
    """
    if targets.dtype.kind == "f":
        totals = np.array([1 - targets, targets]) @ weights
    else:
        totals = np.bincount(targets, weights, class_count)
    log_totals = np.log(totals + 0.5)
    return log_totals[1:] - log_totals[0] if class_count == 2 else log_totals - log_totals.mean()


def sample_by_class(
    targets: np.ndarray, weights: np.ndarray, max_count: int | None
) -> tuple[np.ndarray | slice, np.ndarray]:
    """Return a fixed sample of at most `max_count` rows, and weights of mean 1 that correct for sampling.

    Each class gets an equal quota, and what a small class does not use goes to the larger ones.
    """
    if max_count is None or len(targets) <= max_count:
        return slice(None), weights
    rng, class_sizes = np.random.default_rng(0), np.bincount(targets)
    rates, is_sampled = np.ones(len(class_sizes)), np.zeros(len(targets), dtype=bool)
    remaining_count = max_count
    for rank, target in enumerate(np.argsort(class_sizes, kind="stable")):
        count = min(class_sizes[target], remaining_count // (len(class_sizes) - rank))
        is_sampled[rng.choice(np.flatnonzero(targets == target), count, replace=False)] = True
        rates[target] = count / max(class_sizes[target], 1)
        remaining_count -= count
    rows = np.flatnonzero(is_sampled)
    sample_weights = weights[rows] / rates[targets[rows]]
    return rows, sample_weights / sample_weights[sample_weights > 0].mean()


def convert_to_probabilities(scores: np.ndarray) -> np.ndarray:
    """Convert the output of `decision_function` to that of `predict_proba`."""
    return expit(np.column_stack([-scores, scores])) if scores.ndim == 1 else softmax(scores, axis=1)


class BaseLogOddsClassifier(ClassifierMixin, BaseEstimator):
    """Base class of learners that take a `CodedTable` or a matrix, and whose scores are log-odds."""

    honors_monotonic_cst = True  # A CodedTable carries the constraints.

    classes_: np.ndarray
    intercept_: np.ndarray
    n_features_in_: int
    term_coef_: np.ndarray | None = None  # Of shape (n_outputs, n_terms). The log-odds are linear in them.

    def _compute_log_odds(self, X: Any) -> np.ndarray:
        """Return one column for two classes, otherwise one for each class."""
        raise NotImplementedError

    def decision_function(self, X: Any) -> np.ndarray:
        """Compute the log-odds.

        Parameters
        ----------
        X : CodedTable or array-like of shape (n_samples, n_features)
            Rows that are prepared as the training rows were.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            The log-odds of `classes_[1]`; with more classes, each one's log-probability plus a constant.
        """
        if not hasattr(self, "intercept_"):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit first.")
        table = self._validate_table(X, reset=False)
        scores = self._compute_log_odds(table) + self._compute_term_scores(table)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each of `classes_`, for `X` as in `decision_function`."""
        return convert_to_probabilities(self.decision_function(X))

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class, for `X` as in `decision_function`."""
        scores = self.decision_function(X)
        return self.classes_[(scores > 0).astype(np.intp) if scores.ndim == 1 else scores.argmax(axis=1)]

    def explain_terms(self, table: CodedTable) -> tuple[np.ndarray, np.ndarray]:
        """Split the log-odds of `table.terms` into their training mean and each text column's deviation.

        Parameters
        ----------
        table : CodedTable
            Rows with at least one text column.

        Returns
        -------
        base_values : ndarray of shape (n_outputs,)
        contributions : ndarray of shape (n_outputs, n_columns, n_samples)
        """
        assert self.term_coef_ is not None and table.terms is not None
        base_values, start = np.zeros(len(self.intercept_)), 0
        contributions = np.zeros((len(base_values), *table.codes.T.shape))
        for column, encoding in enumerate(table.codings):
            if encoding.term_means is not None:
                terms = slice(start, start := start + len(encoding.term_means))
                means = self.term_coef_[:, terms] @ encoding.term_means
                contributions[:, column] = (table.terms[:, terms] @ self.term_coef_[:, terms].T - means).T
                base_values += means
        return base_values, contributions

    def _compute_term_scores(self, table: Any) -> Any:
        terms = getattr(table, "terms", None)
        if terms is None and self.term_coef_ is None:
            return 0
        if terms is None or self.term_coef_ is None or terms.shape[1] != self.term_coef_.shape[1]:
            raise ValueError(PREPARATION_MISMATCH_MESSAGE)
        return terms @ self.term_coef_.T

    def _validate_table(self, X: Any, reset: bool) -> Any:
        """Return a CodedTable unchanged, and anything else as a matrix of floats."""
        if not isinstance(X, CodedTable):
            X = check_array(
                X,
                accept_sparse="csr",
                dtype=[np.float64, np.float32],
                ensure_all_finite="allow-nan" if self.__sklearn_tags__().input_tags.allow_nan else True,
                estimator=self,
                input_name="X",
            )
        if reset:
            self.n_features_in_ = count_columns(X)
        elif count_columns(X) != self.n_features_in_:
            # Raises scikit-learn's standard error.
            validate_data(self, getattr(X, "codes", X), reset=False, skip_check_array=True)
        return X

    def _validate_training_data(
        self, X: Any, y: Any, sample_weight: Any, classes: Any
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """Set `classes_`, and return the table, each row's class index, and weights of mean 1."""
        table = self._validate_table(X, reset=True)
        self.term_coef_ = None
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        if not (isinstance(y, np.ndarray) and y.ndim == 1 and y.dtype.kind in "biu"):
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
        self.classes_ = np.unique(y if classes is None else classes)
        if len(self.classes_) < 2:
            raise ValueError(f"y must have at least two classes, got only one class: {self.classes_[0]!r}.")
        return table, *self._encode_targets(table, y, sample_weight)

    def _encode_targets(self, table: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray]:
        y = np.asarray(y)
        if len(y) != table.shape[0]:
            raise ValueError(
                f"X has {table.shape[0]} rows but y has {len(y)}: inconsistent numbers of samples."
            )
        targets = self.classes_.searchsorted(y).clip(max=len(self.classes_) - 1)
        if (self.classes_[targets] != y).any():
            raise ValueError("y has a class that the training rows lack. Pass all classes as classes=[...].")
        weights = check_sample_weight(sample_weight, table)
        if weights is None:
            return targets, np.ones(len(y))
        weights = weights / weights.max()  # Prevents overflow of the sum.
        return targets, weights / weights[weights > 0].mean()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

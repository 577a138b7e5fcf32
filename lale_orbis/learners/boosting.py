"""Gradient-boosted trees, trained by LightGBM and stored as a `Forest`, which predicts without LightGBM."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from scipy import sparse

from ..utils.schemas import add_parameters_docstring, check_parameters, get_parameter_defaults
from ..utils.validation import MIN_DISCLOSURE_COUNT
from .base import (
    BLOCK_ROW_COUNT,
    PREPARATION_MISMATCH_MESSAGE,
    BaseLogOddsClassifier,
    compute_prior_log_odds,
    quantize_terms,
    sample_by_class,
)
from .coded_table import CodedTable, ColumnEncoding, encode_people
from .forest import TREE_CODE_COUNT, Forest, count_tree_codes
from .logistic import LogisticClassifier
from .numeric_columns import NumericSummary, describe_numbers, sample_person_rows

if TYPE_CHECKING:
    import lightgbm

_DEFAULTS = get_parameter_defaults("boosting")
_FIXED_LIGHTGBM_PARAMETERS = {
    "verbose": -1,
    "num_threads": 1,  # Its threads busy-wait, which is many times slower on a loaded machine.
    "force_row_wise": True,
    "boost_from_average": False,
    # Each code is one bin.
    "max_bin": TREE_CODE_COUNT + 2,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "enable_bundle": False,
}
# Soft targets have no label noise, so rare categories need little smoothing.
_SOFT_TARGET_PARAMETERS = {
    "objective": "cross_entropy",
    "min_data_per_group": 10,
    "cat_smooth": 1,
    "cat_l2": 1,
}
_VALIDATION_INTERVAL = 4
_EARLY_STOPPING_ROUNDS = 8
_MIN_LOSS_DECREASE = 1e-4


@add_parameters_docstring("boosting")
@dataclass(eq=False, repr=False)
class BoostingClassifier(BaseLogOddsClassifier):
    """Gradient-boosted trees on a `CodedTable` or a matrix.

    Trees learn little from thousands of sparse terms. So free text keeps the linear effect that it has in a
    logistic regression on the same rows, and the trees are boosted from there.

    Attributes
    ----------
    forest_ : Forest
        The trees, over codes. The log-odds are `intercept_` plus one leaf value of each tree.
    bins_ : list of NumericSummary, or None
        The bins of each column of a matrix. None on a `CodedTable`.
    settled_ : dict
        The hyperparameters with which `fit` gives this model without `validation`.

    Examples
    --------
    >>> BoostingClassifier().fit([[-1], [1]] * 50, ["no", "yes"] * 50).predict([[2]]).tolist()
    ['yes']
    """

    n_estimators: int = _DEFAULTS["n_estimators"]
    learning_rate: float = _DEFAULTS["learning_rate"]
    num_leaves: int = _DEFAULTS["num_leaves"]
    min_child_samples: int = _DEFAULTS["min_child_samples"]
    reg_lambda: float = _DEFAULTS["reg_lambda"]
    colsample_bytree: float = _DEFAULTS["colsample_bytree"]
    random_state: Any = _DEFAULTS["random_state"]
    max_samples: int | None = _DEFAULTS["max_samples"]

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        classes: Any = None,
        validation: tuple | None = None,
        people: Any = None,
        target_probabilities: Any = None,
    ) -> Self:
        """Train the trees.

        Parameters
        ----------
        X, y, sample_weight, classes, target_probabilities
            As in `LogisticClassifier.fit`, but `X` may contain NaN.
        validation : tuple of (X, y, sample_weight), default=None
            Training stops before `n_estimators` when the loss on these rows no longer decreases.
        people : array-like of shape (n_samples,), default=None
            Each row's person; by default, `X.people`. Every bin and leaf covers at least five persons.

        Returns
        -------
        self
        """
        check_parameters("boosting", vars(self))
        table, targets, weights = self._validate_training_data(X, y, sample_weight, classes)
        people = getattr(table, "people", None) if people is None else encode_people(people, table)
        table = self._fit_bins(table, people)
        if target_probabilities is not None:
            targets = np.asarray(target_probabilities, dtype=float)
        self.intercept_ = compute_prior_log_odds(targets, weights, len(self.classes_))
        if table.terms is not None:
            linear = LogisticClassifier().fit(table, y, weights, self.classes_, target_probabilities)
            self.term_coef_ = linear.term_coef_
            self.intercept_ -= np.average(self._compute_term_scores(table), axis=0, weights=weights)

        def sample_rows(table: CodedTable, targets: np.ndarray, weights: np.ndarray) -> _BoostingData:
            rows, weights = sample_by_class(targets.round().astype(np.intp), weights, self.max_samples)
            table = table[rows]
            scores = np.tile(self.intercept_, (len(table), 1)) + self._compute_term_scores(table)
            return _BoostingData(table, targets[rows], weights, scores)

        training, validation_data = sample_rows(replace(table, people=people), targets, weights), None
        if validation is not None:
            X_valid = self._validate_table(validation[0], reset=False)
            codes = self._encode_columns(X_valid, range(self.n_features_in_))
            encoded_targets = self._encode_targets(X_valid, *validation[1:])
            validation_data = sample_rows(
                replace(table, codes=codes, people=None, terms=getattr(X_valid, "terms", None)),
                *encoded_targets,
            )
        booster = _create_booster(training, self._get_lightgbm_parameters())
        round_count, iteration_count = _train_booster(booster, validation_data, self.n_estimators)
        self.forest_ = _convert_to_forest(booster, iteration_count, table.codings)
        self.forest_.prune_small_leaves(training.table.codes, training.table.people, MIN_DISCLOSURE_COUNT)
        self.settled_ = {"n_estimators": round_count}
        return self

    def _get_lightgbm_parameters(self) -> dict[str, Any]:
        seed = self.random_state or 0
        if isinstance(seed, np.random.Generator):
            seed = seed.integers(2**31)
        elif isinstance(seed, np.random.RandomState):
            seed = seed.randint(2**31)
        return {
            "learning_rate": self.learning_rate,
            "num_leaves": self.num_leaves,
            "min_data_in_leaf": self.min_child_samples,
            "lambda_l2": self.reg_lambda,
            "feature_fraction": self.colsample_bytree,
            "seed": int(seed) % 2**31,
        }

    def _fit_bins(self, table: Any, people: np.ndarray | None) -> CodedTable:
        """Bin the columns of a matrix as `TablePreparation` does. A CodedTable is returned unchanged."""
        self.bins_: list[NumericSummary] | None = None
        if isinstance(table, CodedTable):
            return table
        columns, person_rows = range(table.shape[1]), sample_person_rows(table.shape[0], people)
        # Without persons, only the sampled rows are read, so the others need no conversion.
        source, person_rows = (table[person_rows], slice(None)) if people is None else (table, person_rows)
        described = [
            describe_numbers(numbers, people, person_rows, MIN_DISCLOSURE_COUNT)
            for numbers in _iter_columns(source, columns)
        ]
        self.bins_ = [summary for summary, _ in described]
        return CodedTable(self._encode_columns(table, columns), [encoding for _, encoding in described])

    def _encode_columns(self, X: Any, columns: Sequence[int]) -> np.ndarray:
        """Return the codes of `X`. For a matrix, those outside `columns` are 0."""
        if self.bins_ is None:
            return X.codes
        codes = np.zeros(X.shape, dtype=np.uint8)
        for start in range(0, len(codes), BLOCK_ROW_COUNT):
            rows = slice(start, start + BLOCK_ROW_COUNT)
            for column, numbers in zip(columns, _iter_columns(X[rows], columns), strict=True):
                codes[rows, column] = self.bins_[column].encode_values(numbers)
        return codes

    def encode_rows(self, X: Any) -> np.ndarray:
        """Return the codes that `forest_` reads.

        Parameters
        ----------
        X : CodedTable or array-like of shape (n_samples, n_features)
            As in `decision_function`.
        """
        return self._encode_columns(self._validate_table(X, reset=False), self.forest_.used_columns)

    def _compute_log_odds(self, X: Any) -> np.ndarray:
        if isinstance(X, CodedTable):
            code_counts = X.compute_once(count_tree_codes)
            is_compatible = self.bins_ is None and np.array_equal(code_counts, self.forest_.n_codes)
        else:
            is_compatible = self.bins_ is not None
        if not is_compatible:
            raise ValueError(PREPARATION_MISMATCH_MESSAGE)
        codes = self._encode_columns(X, self.forest_.used_columns)
        return self.forest_.compute_scores(codes, len(self.intercept_)) + self.intercept_

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


def _iter_columns(matrix: Any, columns: Sequence[int]) -> Iterator[np.ndarray]:
    if sparse.issparse(matrix):
        matrix = matrix.tocsc()
        return (matrix[:, [column]].toarray()[:, 0].astype(float) for column in columns)
    return (matrix[:, column].astype(float) for column in columns)


class _BoostingData(NamedTuple):
    """Training or validation rows, and the scores to which the trees add."""

    table: CodedTable
    targets: np.ndarray
    weights: np.ndarray
    initial_scores: np.ndarray


def _create_booster(training: _BoostingData, parameters: dict[str, Any]) -> lightgbm.Booster:
    import lightgbm

    output_count = training.initial_scores.shape[1]
    task: dict[str, Any] = {
        "objective": "binary" if output_count == 1 else "multiclass",
        "num_class": output_count,
    }
    if training.targets.dtype.kind == "f":
        task |= _SOFT_TARGET_PARAMETERS
    directions = [encoding.direction for encoding in training.table.codings]
    if output_count == 1 and any(directions):
        task["monotone_constraints"] = directions
    return lightgbm.Booster(_FIXED_LIGHTGBM_PARAMETERS | task | parameters, _create_dataset(training))


def _train_booster(
    booster: lightgbm.Booster, validation: _BoostingData | None, max_rounds: int
) -> tuple[int, int]:
    """Return the best round count, and LightGBM's count of those rounds, which omits any without a split."""
    if validation is None:
        for _ in range(max_rounds):
            booster.update()
        return max_rounds, booster.current_iteration()

    booster.add_valid(_create_dataset(validation), "validation")
    best_loss, best_round, best_iteration = np.inf, 0, 0
    for round_count in range(1, max_rounds + 1):
        booster.update()
        if round_count % _VALIDATION_INTERVAL and round_count < max_rounds:
            continue
        loss = booster.eval_valid()[0][2]
        if loss < best_loss - _MIN_LOSS_DECREASE or not best_round:
            best_loss, best_round, best_iteration = loss, round_count, booster.current_iteration()
        elif round_count - best_round >= _EARLY_STOPPING_ROUNDS:
            break
    return best_round, best_iteration


def _convert_for_lightgbm(codes: np.ndarray) -> np.ndarray:
    """Return the codes as floats, with NaN for code 0 and for categories that trees do not distinguish."""
    floats = codes.astype(np.float32)
    floats[(codes == 0) | (codes >= np.int32(TREE_CODE_COUNT))] = np.nan
    return floats


def _create_dataset(data: _BoostingData) -> lightgbm.Dataset:
    import lightgbm

    reference = data.table.compute_once(_create_reference_dataset)
    return lightgbm.Dataset(
        _convert_for_lightgbm(data.table.codes),
        data.targets.astype(np.float32),
        reference=reference,
        weight=data.weights.astype(np.float32) if data.weights.min() < data.weights.max() else None,
        init_score=data.initial_scores.T.ravel(),
        params=reference.get_params(),
    )


def _create_reference_dataset(encodings: list[ColumnEncoding]) -> lightgbm.Dataset:
    """Fix LightGBM's bins for all rows of one preparation, with a synthetic table that has every code."""
    import lightgbm

    codes = np.zeros((2 * TREE_CODE_COUNT, len(encodings)), dtype=np.int32)
    for column, encoding in enumerate(encodings):
        present = np.flatnonzero(encoding.shares[:TREE_CODE_COUNT])
        codes[: len(present), column] = present
        if len(present):
            # The remaining rows follow the shares, because LightGBM skips a column's most frequent bin.
            quantiles = np.linspace(0, 1, len(codes) - len(present), endpoint=False)
            cumulative = np.cumsum(encoding.shares[present])
            codes[len(present) :, column] = present[cumulative.searchsorted(quantiles * cumulative[-1])]
    categorical = [column for column, encoding in enumerate(encodings) if encoding.values is None]
    return lightgbm.Dataset(
        _convert_for_lightgbm(codes), categorical_feature=categorical, params=_FIXED_LIGHTGBM_PARAMETERS
    ).construct()


def _convert_to_forest(
    booster: lightgbm.Booster, iteration_count: int, encodings: list[ColumnEncoding]
) -> Forest:
    """Convert the trees of the first `iteration_count` iterations, except those without a split."""
    texts = booster.model_to_string(iteration_count).partition("end of trees")[0].split("\nTree=")[1:]
    all_trees = [dict(line.partition("=")[::2] for line in text.splitlines()) for text in texts]
    indices = np.flatnonzero([tree["num_leaves"] != "1" for tree in all_trees]).astype(np.int32)

    def read_field(key: str, dtype: type = int) -> np.ndarray:
        return np.array(" ".join(all_trees[index].get(key, "") for index in indices).split(), dtype)

    leaf_counts, outputs = read_field("num_leaves"), indices % booster.num_model_per_iteration()
    forest = Forest.allocate_trees(count_tree_codes(encodings), outputs, leaf_counts.max(initial=2))
    is_leaf = np.arange(forest.leaf_values.shape[1]) < leaf_counts[:, None]
    forest.leaf_values[is_leaf] = quantize_terms(read_field("leaf_value", float))
    forest.leaf_shares[is_leaf] = read_field("leaf_count")
    forest.leaf_shares /= forest.leaf_shares.sum(axis=1, keepdims=True)
    is_split = is_leaf[:, 1:]
    forest.columns[is_split] = read_field("split_feature")
    forest.children[is_split] = np.column_stack([read_field("left_child"), read_field("right_child")])

    # From the lowest, the bits say: categorical, missing goes left, and (two) NaN is not treated as 0.
    flags = read_field("decision_type")
    goes_left = np.arange(TREE_CODE_COUNT) <= read_field("threshold", float)[:, None]
    goes_left[:, 0] = np.where(flags & 0b1100, flags & 0b10, goes_left[:, 0])
    left_codes = np.packbits(goes_left, axis=1, bitorder="little")
    bounds = read_field("cat_boundaries")  # Offsets of bitsets in 32-bit words, from 0 in each tree.
    word_counts = np.diff(bounds)[bounds[1:] > 0]
    bitsets = np.zeros((len(word_counts), TREE_CODE_COUNT // 32), "<u4")
    bitsets[np.arange(bitsets.shape[1]) < word_counts[:, None]] = read_field("cat_threshold", np.uint32)
    left_codes[flags & 1 == 1] = bitsets.view(np.uint8)
    forest.left_codes[is_split] = left_codes
    return forest

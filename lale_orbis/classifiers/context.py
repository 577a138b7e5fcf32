"""The validated training data, and the cached results that all fits on its rows share.

A classifier's `fit` creates a `TrainingContext` and discards it. A search reuses one for all its trials.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Lock
from typing import Any, Self

import numpy as np
import pandas as pd

from ..checks import find_repair_mark
from ..decisions.policy import DecisionPolicy, check_sample_costs
from ..fairness.counts import Population
from ..groups import MIN_GROUP_SIZE
from ..groups.labelled import LabelledTable
from ..groups.matching import is_range, match_entries
from ..groups.persons import find_frequent_rows
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import format_values, get_column_index
from .columns import HasColumnParameters, ModelColumns, screen_table
from .score_models import ModelInput, convert_features, rank_classes

_MAX_CLASS_COUNT = 100


@dataclass(frozen=True)
class EncodedLabels:
    """The labels as targets: ranks with the unfavorable classes first, independent of their spelling.

    Attributes
    ----------
    classes : ndarray
        The sorted labels.
    favorable : ndarray
        A mask of `classes`.
    targets : ndarray
        Each row's target, or -1 if its label is missing.
    """

    classes: np.ndarray
    favorable: np.ndarray
    targets: np.ndarray

    @classmethod
    def from_table(cls, table: LabelledTable, favorable_labels: list) -> Self:
        """A continuous outcome becomes two classes, each with a typical value as its label."""
        labels, frame = table.labels, table.frame
        if labels.name in frame.columns and np.array_equal(frame[labels.name].dropna(), labels.dropna()):
            raise ValueError(f"X still has the outcome, column {labels.name!r}. Drop it from X.")
        if isinstance(labels.dtype, pd.CategoricalDtype):  # It would sort in the order of its categories.
            labels = labels.astype(object)
        codes, values = pd.factorize(labels, sort=True)
        classes = np.asarray(values.tolist(), dtype=object if values.dtype.kind == "O" else None)
        if classes.dtype == object:
            classes = pd.Series(classes, dtype=object).infer_objects().to_numpy()
        if len(classes) > _MAX_CLASS_COUNT or (classes.dtype.kind == "f" and (classes % 1 != 0).any()):
            if classes.dtype.kind not in "iuf" or not any(map(is_range, favorable_labels)):
                raise ValueError(
                    f"Unknown label type: y looks continuous ({format_values(classes, 5)}). Give a range "
                    f"[low, high] in favorable_labels, or convert y to at most {_MAX_CLASS_COUNT} classes."
                )
            sides = table.has_outcome & ~table.favorable, table.favorable
            typical = [
                _find_typical_label(classes[codes[rows]], favorable_labels, bool(is_favorable))
                for is_favorable, rows in enumerate(sides)
            ]
            classes = np.sort(typical).astype(classes.dtype)
            codes = np.where(table.has_outcome, table.favorable == (typical[1] > typical[0]), -1)
        favorable = np.bincount(codes[table.favorable], minlength=len(classes)) > 0
        targets_by_code = np.append(rank_classes(favorable), -1)  # A missing label has the code -1.
        return cls(classes, favorable, targets_by_code[codes])

    @property
    def by_target(self) -> list:
        """The label of each target."""
        return self.classes[np.argsort(self.favorable, kind="stable")].tolist()

    @property
    def favorable_targets(self) -> np.ndarray:
        return np.sort(self.favorable)


def _find_typical_label(values: np.ndarray, favorable_labels: list, is_favorable: bool) -> Any:
    """Round the median of one outcome's labels to the fewest digits that keep its outcome and their range."""
    median = np.quantile(values, 0.5, method="lower")
    rounded = np.array([float(f"{median:.{digits}g}") for digits in range(1, 18)])
    rounded = rounded[(rounded >= values.min()) & (rounded <= values.max())]
    return np.append(rounded[match_entries(rounded, favorable_labels) == is_favorable], median)[0]


@dataclass(frozen=True)
class RowSplit:
    """Indices of training and test rows. `name` identifies the split in cache keys."""

    name: Hashable
    train: np.ndarray
    test: np.ndarray


class Cache:
    """A thread-safe cache that holds the latest version of each key. Pickling drops its contents."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, Lock] = {}
        self._entries: dict[Hashable, tuple[Hashable, Any]] = {}

    def __reduce__(self) -> tuple:
        return Cache, ()

    def get[Value](self, key: Hashable, compute: Callable[[], Value], version: Hashable = None) -> Value:
        with self._locks.setdefault(key, Lock()):
            if key not in self._entries or self._entries[key][0] != version:
                self._entries[key] = version, compute()
            return self._entries[key][1]


@dataclass(frozen=True)
class TrainingContext:
    """A validated table, with the model's columns and targets.

    Attributes
    ----------
    costs : ndarray of shape (n_samples, 2) or None
        The validated `sample_costs`.
    rule_failures : ndarray of shape (n_samples, n_rules) or None
        Computed on the rows as given, as predictions do, because `table` lacks the hidden terms.
    person_note : str
        Describes the column that was detected as the person ID, if any.
    prepared : dict
        For each step that was fitted on the whole table, by `id`: the step and its output.
    """

    table: LabelledTable
    columns: ModelColumns
    labels: EncodedLabels
    policy: DecisionPolicy = field(default_factory=DecisionPolicy)
    costs: np.ndarray | None = None
    rule_failures: np.ndarray | None = None
    person_note: str = ""
    cache: Cache = field(default_factory=Cache)
    prepared: dict[int, tuple[Any, Any]] = field(default_factory=dict)

    @classmethod
    def from_data(
        cls,
        X: Any,
        y: Any,
        model: HasColumnParameters,
        sample_weight: Any = None,
        people: Any = None,
        sample_costs: Any = None,
        *,
        pool_others: bool = False,
        gives_verdict: bool = True,
        time_feature: Hashable | None = None,
    ) -> Self:
        """Validate and screen the arguments of `fit`.

        Without `people`, a repeating identifier is the person ID. Failing that, if the model `gives_verdict`,
        duplicate records count as one person.
        """
        table = LabelledTable.from_data(
            X, y, model, sample_weight, people, pool_others=pool_others, require_all_labels=False
        )
        labels = EncodedLabels.from_table(table, model.favorable_labels)
        costs = check_sample_costs(sample_costs, X if isinstance(X, pd.DataFrame) else table.frame.index)
        policy = DecisionPolicy.from_parameters(
            model.eligibility, table.frame, table.protected_indices, costs is not None
        )
        rule_failures = policy.find_failures(table.frame) if policy.eligibility else None
        _check_class_totals(table, costs)
        if gives_verdict:
            _check_no_synthetic_rows(table, model.keep_features or [])
        table, columns, person_note = screen_table(table, model, time_feature, gives_verdict)
        return cls(table, columns, labels, policy, costs, rule_failures, person_note)

    def __reduce__(self) -> tuple:
        return type(self), (
            self.table,
            self.columns,
            self.labels,
            self.policy,
            self.costs,
            self.rule_failures,
        )

    def derive_context(self, **changes: Any) -> Self:
        """Return a context with other fields and no cached results."""
        return replace(self, cache=Cache(), prepared={}, **changes)

    def drop_columns(self, features: list | None) -> Self:
        """Return the context of a model that does not read `features`."""
        if not features:
            return self
        frame = self.table.frame
        names = frame.columns[[get_column_index(frame, feature) for feature in features]].tolist()
        return self.cache.get(
            ("without", *names), lambda: self.derive_context(columns=self.columns.drop_columns(names))
        )

    @cached_property
    def population(self) -> Population:
        table = self.table
        population = Population.from_outcomes(
            table.groups, table.favorable, table.has_outcome, table.weights, table.people
        )
        return replace(population, costs=self.costs, rule_failures=self.rule_failures)

    @cached_property
    def full_split(self) -> RowSplit:
        rows = np.arange(len(self.table))
        return RowSplit("all", rows, rows)

    @cached_property
    def frequent_rows(self) -> np.ndarray | None:
        """Indices of the rows whose feature vector is frequent, or None if few rows are.

        The folds' models score identical feature vectors slightly differently, so a threshold can separate
        their out-of-fold scores, but not their final ones. A rule must therefore be selected on the final
        scores of these rows, which hardly depend on any one row's label.
        """
        return find_frequent_rows(self.table.frame.take(self.columns.indices, axis=1), MIN_GROUP_SIZE)

    def take(self, rows: np.ndarray) -> Self:
        labels = replace(self.labels, targets=self.labels.targets[rows])
        costs, failures = (
            None if array is None else array[rows] for array in (self.costs, self.rule_failures)
        )
        return self.derive_context(
            table=self.table.take(rows), labels=labels, costs=costs, rule_failures=failures
        )

    def make_folds(self, n_splits: int, rng: np.random.Generator) -> list[RowSplit]:
        return [RowSplit(index, *rows) for index, rows in enumerate(self.table.make_folds(n_splits, rng))]

    def select_features(self, frame: pd.DataFrame) -> Any:
        """Convert rows with the table's columns to the input of the model's first step."""
        selected = frame.take(self.columns.indices, axis=1)
        return convert_features(selected, self.columns.categorical, self.table.has_column_names)

    def get_input(self, rows: np.ndarray) -> ModelInput:
        """Return some of the table's rows, reusing the outputs in `prepared`."""

        def get_cached_output(step: Any) -> Any:
            return self.prepared[id(step)][1][rows] if id(step) in self.prepared else None

        return ModelInput(lambda: self.select_features(self.table.frame.take(rows)), get_cached_output)

    def predict_out_of_fold(
        self, predict_fold: Callable[[RowSplit, ModelInput], np.ndarray], splits: list[RowSplit]
    ) -> np.ndarray:
        """Collect predictions for each split's test rows, which must partition the table, in row order."""
        concatenated = np.concatenate([predict_fold(split, self.get_input(split.test)) for split in splits])
        predictions = np.empty_like(concatenated)
        predictions[np.concatenate([split.test for split in splits])] = concatenated
        return predictions


def _check_class_totals(table: LabelledTable, costs: np.ndarray | None) -> None:
    is_counted = table.has_outcome if table.weights is None else table.has_outcome & (table.weights > 0)
    if table.weights is not None and len(np.unique(table.favorable[is_counted])) < 2:
        raise ValueError(
            "sample_weight is 0 in all favorable rows or in all unfavorable rows, which leaves one class. "
            "Give a positive weight to rows of both."
        )
    for index, outcome in enumerate(["an unfavorable", "a favorable"]):
        if costs is not None and not costs[is_counted & (table.favorable == index), index].any():
            raise ParameterError(
                Parameter("sample_costs"),
                f" is 0 in column {index + 1} of 2 for every row with {outcome} outcome, so a constant "
                "decision costs nothing. The cost of a wrong favorable decision comes first.",
            )


def _check_no_synthetic_rows(table: LabelledTable, keep_features: list) -> None:
    if (column := find_repair_mark(table.frame)) is not None and column not in keep_features:
        raise ValueError(
            f"Column {column!r} marks synthetic rows, and a test on those would overrate the model. "
            "Pass the table from before the repair."
        )

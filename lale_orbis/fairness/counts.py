"""Aggregate rows and their decisions into totals by group and outcome.

Every rate in the package is computed from these totals. Sample weights, repeated persons, missing outcomes
and membership probabilities affect only the totals and their effective sample sizes.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..groups import MIN_DISCLOSURE_COUNT, UNKNOWN, Groups

if TYPE_CHECKING:
    from scipy.sparse import csc_array

UNFAVORABLE, FAVORABLE, NO_OUTCOME = range(3)
OUTCOME_COUNT = 3
KNOWN_OUTCOMES = [UNFAVORABLE, FAVORABLE]
# Indicator vectors of the outcomes that a rate is conditioned on.
ALL_OUTCOMES, ONLY_UNFAVORABLE, ONLY_FAVORABLE = np.array([[1.0, 1, 1], [1, 0, 0], [0, 1, 0]])
# The score of a row that fails an eligibility rule. It is finite, so that ranking metrics accept it.
INELIGIBLE_SCORE = -1000.0


def compute_ratio(numerator: Any, denominator: Any) -> np.ndarray:
    """Divide elementwise. A denominator of 0 gives NaN or infinity without a warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.true_divide(numerator, denominator)


def sum_above_thresholds(bin_totals: np.ndarray) -> np.ndarray:
    """Convert the totals of the n + 1 bins around n thresholds to the totals above each threshold."""
    return bin_totals[:0:-1].cumsum(axis=0)[::-1]


@dataclass(frozen=True)
class GroupCounts:
    """Totals of a population, with shape (group, outcome) unless stated otherwise.

    Attributes
    ----------
    groups : Groups
        The group definitions, without any rows.
    rows, weight, squared_weights : ndarray
        Row counts and sums of sample weights. `weight**2 / squared_weights` is Kish's effective sample size.
    people : ndarray of shape (group,)
        Counts of distinct persons.
    people_by_outcome : ndarray
        Counts of distinct persons. A person whose rows have two outcomes counts in both.
    weight_overlap, squared_weight_overlap : ndarray of shape (group, group, outcome), optional
        For estimated groups, the same sums weighted by the product of two membership probabilities.
    costs : ndarray, optional
        With row costs, the weighted cost of deciding every row wrongly.
    """

    groups: Groups
    rows: np.ndarray
    people: np.ndarray
    people_by_outcome: np.ndarray
    weight: np.ndarray
    squared_weights: np.ndarray
    weight_overlap: np.ndarray | None = None
    squared_weight_overlap: np.ndarray | None = None
    costs: np.ndarray | None = None

    @property
    def is_estimated(self) -> bool:
        """Whether group membership is given as probabilities."""
        return self.weight_overlap is not None

    @property
    def weight_by_outcome(self) -> np.ndarray:
        return self.weight.sum(axis=0)

    @property
    def effective_rows_by_outcome(self) -> np.ndarray:
        return np.nan_to_num(compute_ratio(self.weight_by_outcome**2, self.squared_weights.sum(axis=0)))

    @property
    def effective_rows(self) -> float:
        return float(self.weight.sum() ** 2 / self.squared_weights.sum())

    @property
    def rows_without_outcome(self) -> int:
        return round(self.rows[:, NO_OUTCOME].sum())

    def list_undisclosable_groups(self) -> list[str]:
        """List the groups with fewer than `MIN_DISCLOSURE_COUNT` persons, which no output may name."""
        person_counts = zip(self.groups.names, self.people.round(6), strict=True)
        return [name for name, person_count in person_counts if person_count < MIN_DISCLOSURE_COUNT]

    def get_unknown_masks(self, with_intersection: bool = False) -> dict[str, np.ndarray]:
        """Map each attribute, and optionally their intersection, to a mask of the groups without a value."""
        names = [attribute.name for attribute in self.groups.attributes]
        is_unknown = self.groups.levels == UNKNOWN
        masks = dict(zip(names, is_unknown.T, strict=True))
        return masks | {" by ".join(names): is_unknown.any(axis=1)} if with_intersection else masks

    def count_unknown_rows(self, with_intersection: bool = False) -> dict[str, int]:
        """Count the rows without a value, for each key of `get_unknown_masks`."""
        masks = self.get_unknown_masks(with_intersection)
        return {name: round(self.rows[mask].sum()) for name, mask in masks.items()}


@dataclass(frozen=True)
class SelectionCounts:
    """Totals of the selected rows, which are those with a favorable decision.

    Attributes
    ----------
    counts : GroupCounts
        The totals of all rows.
    selected : ndarray of shape (group, outcome) or (candidate, group, outcome)
        The selected weight. A candidate is one of several sets of decisions on the same rows.
    squared_weights : ndarray, optional
        The selected squared weight, if rows are weighted and groups are not estimated.
    rows : ndarray, optional
        The selected row count, if rows are weighted and there is no candidate axis.
    costs : ndarray, optional
        The selected rows' part of `GroupCounts.costs`.
    """

    counts: GroupCounts
    selected: np.ndarray
    squared_weights: np.ndarray | None = None
    rows: np.ndarray | None = None
    costs: np.ndarray | None = None

    @classmethod
    def from_batches(cls, batches: list[Self]) -> Self:
        """Concatenate batches of candidates on the same population."""
        totals = [batch._candidate_totals for batch in batches]
        arrays = {name: np.concatenate([batch[name] for batch in totals]) for name in totals[0]}
        return cls(batches[0].counts, **arrays)

    def __getitem__(self, candidate_indices: int | slice | np.ndarray) -> Self:
        arrays = {name: totals[candidate_indices] for name, totals in self._candidate_totals.items()}
        return type(self)(self.counts, **arrays)

    @property
    def _candidate_totals(self) -> dict[str, np.ndarray]:
        totals = {"selected": self.selected, "squared_weights": self.squared_weights, "costs": self.costs}
        return {name: array for name, array in totals.items() if array is not None}

    @property
    def total_cost(self) -> np.ndarray:
        """The cost of the wrong decisions, in the units of the row costs. It is NaN without those."""
        if self.costs is None or self.counts.costs is None:
            return np.full(self.selected.shape[:-2], np.nan)
        selected = self.costs.sum(axis=-2)
        return selected[..., UNFAVORABLE] + self.counts.costs[:, FAVORABLE].sum() - selected[..., FAVORABLE]

    @property
    def by_outcome(self) -> np.ndarray:
        """The selected weight, summed over the groups."""
        return self.selected.sum(axis=-2)

    @property
    def rows_by_group(self) -> np.ndarray:
        """The unweighted number of selected rows in each group."""
        return (self.selected if self.rows is None else self.rows).sum(axis=1)

    @property
    def favorable_rate(self) -> np.ndarray:
        return (self.by_outcome.sum(axis=-1) / self.counts.weight.sum()).clip(0, 1)

    def merge_counts(self, other: Self) -> Self:
        """Add the totals of another table with different persons, matching the groups by name."""
        groups, *group_codes = self.counts.groups.merge_with(other.counts.groups)
        left_mapping, right_mapping = (np.eye(len(groups))[:, codes] for codes in group_codes)

        def add_fields(left: Any, right: Any) -> list[Any]:
            """Add every array field. The first field of both dataclasses is not an array."""
            arrays = [(getattr(left, field.name), getattr(right, field.name)) for field in fields(left)[1:]]
            return [
                None
                if left_totals is None or right_totals is None
                else _map_groups(left_mapping, left_totals) + _map_groups(right_mapping, right_totals)
                for left_totals, right_totals in arrays
            ]

        counts = GroupCounts(groups, *add_fields(self.counts, other.counts))
        return type(self)(counts, *add_fields(self, other))


def _map_groups(mapping: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Apply `mapping`, of shape (new group, old group), to each group axis of `totals`."""
    if totals.ndim == 3:
        return np.einsum("ag,bh,gho->abo", mapping, mapping, totals, optimize=True)
    return mapping @ totals


@dataclass(frozen=True)
class Population:
    """The group, outcome, weight and person of each row on which decisions are evaluated.

    Attributes
    ----------
    groups : Groups
        Each row's group, or its membership probabilities.
    outcomes : ndarray
        UNFAVORABLE, FAVORABLE or NO_OUTCOME for each row.
    weights : ndarray, optional
        Sample weights.
    people : ndarray, optional
        An integer code for each row's person. A person's rows count as one observation.
    scale : float, default=1
        If the rows are a sample, the size of the full table divided by that of the sample. Intervals then
        have the width that the full table would give.
    costs : ndarray of shape (row, 2), optional
        The cost of a wrong favorable decision, then that of a wrong unfavorable one.
    rule_failures : ndarray of shape (row, rule), optional
        Which eligibility rules each row fails. A row that fails any is never counted as selected.
    """

    groups: Groups
    outcomes: np.ndarray
    weights: np.ndarray | None = None
    people: np.ndarray | None = None
    scale: float = 1
    costs: np.ndarray | None = None
    rule_failures: np.ndarray | None = None

    @classmethod
    def from_outcomes(
        cls,
        groups: Groups,
        is_favorable: np.ndarray,
        has_outcome: np.ndarray | None = None,
        weights: np.ndarray | None = None,
        people: np.ndarray | None = None,
    ) -> Self:
        """Build a population from Boolean masks of the favorable and of the known outcomes."""
        outcomes = is_favorable.astype(np.int8)
        if has_outcome is not None:
            outcomes[~has_outcome] = NO_OUTCOME
        return cls(groups, outcomes, weights, people)

    def __len__(self) -> int:
        return len(self.outcomes)

    def take(self, row_indices: np.ndarray) -> Self:
        """Return the subset with the given rows."""
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        subsets = {
            name: array[row_indices] for name, array in arrays.items() if isinstance(array, np.ndarray)
        }
        return replace(self, groups=self.groups.take(row_indices), **subsets)

    @cached_property
    def is_eligible(self) -> np.ndarray:
        return np.full(len(self), True) if self.rule_failures is None else ~self.rule_failures.any(axis=1)

    def apply_eligibility(self, scores: np.ndarray) -> np.ndarray:
        """Give the ineligible rows `INELIGIBLE_SCORE`. `scores` has shape (row,) or (row, candidate)."""
        if self.rule_failures is None:
            return scores
        return np.where(self.is_eligible, scores.T, INELIGIBLE_SCORE).T

    @cached_property
    def error_costs(self) -> np.ndarray:
        """The cost of the wrong decision on each row, given its outcome. It is 0 without an outcome."""
        assert self.costs is not None
        return np.choose(self.outcomes, [*self.costs.T, 0])

    @cached_property
    def row_weights(self) -> np.ndarray:
        """`weights`, or ones if there are none."""
        return np.ones(len(self)) if self.weights is None else self.weights

    @cached_property
    def counts(self) -> GroupCounts:
        is_estimated = self.groups.membership is not None
        is_unit_weighted = self.weights is None and self.people is None
        rows = self._sum_by_cell(np.ones(len(self)) if is_estimated else None)
        if self.people is None:
            people_by_outcome, people = rows, rows.sum(axis=1)
        else:
            people_by_outcome = self._count_persons(self.groups.codes * OUTCOME_COUNT + self.outcomes)
            people = self._count_persons(self.groups.codes).sum(axis=1)
        return GroupCounts(
            groups=self.groups.take(np.arange(0)),
            rows=rows,
            people=people,
            people_by_outcome=people_by_outcome,
            weight=rows if self.weights is None else self._sum_by_cell(self.weights),
            squared_weights=rows / self.scale if is_unit_weighted else self._sum_by_cell(self._squares),
            weight_overlap=self._sum_overlap(self.row_weights) if is_estimated else None,
            squared_weight_overlap=self._sum_overlap(self._squares) if is_estimated else None,
            costs=None if self.costs is None else self._sum_by_cell(self.row_weights * self.error_costs),
        )

    def count_selected(self, decisions: np.ndarray) -> SelectionCounts:
        """Sum the selected rows. `decisions` has shape (row,) or (row, candidate)."""
        if decisions.ndim == 2:
            float_decisions = decisions.astype(np.float32)
            totals = {
                name: (matrix @ float_decisions).T.astype(float).reshape(-1, *self._shape)
                for name, matrix in self._summation_matrices.items()
            }
            return SelectionCounts(self.counts, **totals)
        rows = self._sum_by_cell(decisions if self.rule_failures is None else decisions * self.is_eligible)
        if self.weights is None and self.costs is None:
            return SelectionCounts(self.counts, rows)
        totals = {name: self._sum_by_cell(decisions * values) for name, values in self._summands.items()}
        return SelectionCounts(self.counts, rows=None if self.weights is None else rows, **totals)

    def count_by_threshold(self, bin_indices: np.ndarray, threshold_count: int) -> SelectionCounts:
        """Sum the rows above each ascending threshold. A row's bin is the number of thresholds below it."""
        totals = {
            name: sum_above_thresholds(self._sum_by_cell(values, bin_indices, threshold_count + 1))
            for name, values in self._summands.items()
        }
        return SelectionCounts(self.counts, **totals)

    @property
    def _shape(self) -> tuple[int, int]:
        return len(self.groups), OUTCOME_COUNT

    @cached_property
    def _squares(self) -> np.ndarray:
        """Each row's contribution to the sum of squared weights, with a person's rows as one observation."""
        weights = self.row_weights
        person_weights = weights if self.people is None else np.bincount(self.people, weights)[self.people]
        return weights * person_weights / self.scale

    @cached_property
    def _summands(self) -> dict[str, np.ndarray]:
        """What selecting each row adds to the fields of `SelectionCounts`."""
        summands = {"selected": self.row_weights}
        if self.weights is not None and self.groups.membership is None:
            summands["squared_weights"] = self._squares
        if self.costs is not None:
            summands["costs"] = self.row_weights * self.error_costs
        return {name: values * self.is_eligible for name, values in summands.items()}

    @cached_property
    def _cell_indices(self) -> np.ndarray:
        """The flat (group, outcome) cells of each row, with shape (row, possible group)."""
        membership = self.groups.membership
        codes = self.groups.codes[:, None] if membership is None else membership.codes
        cell_indices = codes * OUTCOME_COUNT
        cell_indices += self.outcomes[:, None]
        return cell_indices

    def _split_by_membership(self, values: np.ndarray) -> np.ndarray:
        membership = self.groups.membership
        return values if membership is None else (values[:, None] * membership.probabilities).ravel()

    def _sum_by_cell(
        self, values: np.ndarray | None, bin_indices: np.ndarray | None = None, bin_count: int = 1
    ) -> np.ndarray:
        """Sum `values`, or count rows if it is None. `bin_indices` adds a leading axis to the result."""
        cell_count, keys = len(self.groups) * OUTCOME_COUNT, self._cell_indices
        if bin_indices is not None:
            keys = keys + cell_count * bin_indices[:, None]
        cell_values = None if values is None else self._split_by_membership(values)
        totals = np.bincount(keys.ravel(), cell_values, bin_count * cell_count).astype(float, copy=False)
        return totals.reshape(self._shape if bin_indices is None else (bin_count, *self._shape))

    def _count_persons(self, subset_codes: np.ndarray) -> np.ndarray:
        """Sum rows by cell, such that the rows of one person with one subset code add up to 1."""
        assert self.people is not None
        keys = self.people.astype(np.int64) * (int(subset_codes.max()) + 1) + subset_codes
        _, inverse, row_counts = np.unique(keys, return_inverse=True, return_counts=True)
        return self._sum_by_cell(1 / row_counts[inverse])

    def _sum_overlap(self, values: np.ndarray) -> np.ndarray:
        """Sum `values` times each product of two membership probabilities."""
        membership = self.groups.membership
        assert membership is not None
        totals = [
            self._sum_by_cell(values * probabilities, codes, len(self.groups))
            for codes, probabilities in zip(membership.codes.T, membership.probabilities.T, strict=True)
        ]
        return np.sum(totals, axis=0)

    @cached_property
    def _summation_matrices(self) -> dict[str, csc_array]:
        """For each of `_summands`, the (cell, row) matrix that maps decisions to totals."""
        from scipy.sparse import csc_array  # slow to import, and audits do not need it

        column_offsets = np.arange(len(self) + 1) * self._cell_indices.shape[1]
        shape = len(self.groups) * OUTCOME_COUNT, len(self)
        # Single precision is faster, and exact for integer sums below 2**24.
        has_integer_sums = self.weights is None and self.groups.membership is None and len(self) < 2**24
        return {
            name: csc_array(
                (self._split_by_membership(values), self._cell_indices.ravel(), column_offsets),
                shape,
                np.float32 if has_integer_sums and name == "selected" else float,
            )
            for name, values in self._summands.items()
        }

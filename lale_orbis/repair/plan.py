"""Plan the repair of one table: assign its rows to intersections, and solve for their new sizes."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import pandas as pd

from ..groups import REFERENCE, Groups
from ..groups.labelled import LabelledTable
from ..groups.matching import is_range
from ..utils.errors import Parameter, ParameterError, emit_warning
from ..utils.validation import format_values
from .resampler import Resampler
from .sizes import SizeProblem, round_sizes

_SIDE_NAMES = ["unfavorable", "favorable"]
# A target with more distinct values is treated as continuous, and has only the two sides as classes.
_MAX_CLASS_COUNT = 100


class RepairWarning(UserWarning):
    """An intersection is empty, or has too few rows for `k_neighbors`."""


class RepairSettings(Protocol):
    """The parameters of a repair, as attributes. schemas/orbis.json describes them."""

    favorable_labels: list
    imbalance_repair_level: float
    bias_repair_level: float
    sampling_strategy: str
    replacement: bool
    method: str
    combine: str
    k_neighbors: int
    neighbors: str
    group_shift: dict[str, float] | None
    n_jobs: int | None


class RelabelSettings(RepairSettings, Protocol):
    """The additional parameters of `method="relabel"`."""

    estimator: Any
    outcome_estimator: Any
    constraint: str
    selection_rate: float | None
    group_benefits: dict[str, list[float]] | None


@dataclass(frozen=True)
class RepairPlan:
    """The size of each intersection before and after a repair. With weights, a size is a total weight."""

    group_names: list[str]
    class_names: list[Any]
    cells: np.ndarray  # Each row's index into the flattened sizes.
    old_sizes: np.ndarray  # (n_groups, n_classes)
    new_sizes: np.ndarray
    levels_reached: dict[str, float]

    @classmethod
    def from_table(cls, table: LabelledTable, settings: RepairSettings, uses_neighbors: bool) -> Self:
        """Solve for the new sizes, and warn of intersections that are too small to reach them."""
        groups = select_groups_to_repair(table.groups, settings.combine)
        classes, class_names, is_favorable = _encode_classes(table, settings.favorable_labels)
        cells = groups.codes * len(class_names) + classes
        row_counts, old_sizes = (
            np.bincount(cells, weights, len(groups) * len(class_names)).reshape(len(groups), -1)
            for weights in (None, table.weights)
        )
        has_integer_sizes = table.weights is None or not (table.weights % 1).any()
        unit = 1 if has_integer_sizes else old_sizes.sum() / row_counts.sum()
        problem = _create_problem(groups, old_sizes / unit, is_favorable, row_counts.sum(axis=1))
        levels = settings.imbalance_repair_level, settings.bias_repair_level
        shifts = _align_shifts(settings.group_shift, groups)
        new_sizes = unit * problem.solve_sizes(*levels, settings.sampling_strategy, shifts)
        if has_integer_sizes:
            old_sizes, new_sizes = round_sizes(old_sizes), round_sizes(new_sizes)
        else:
            new_sizes = np.where(np.isclose(new_sizes, old_sizes, rtol=1e-9, atol=0), old_sizes, new_sizes)

        plan = cls(groups.names, class_names, cells, old_sizes, new_sizes, problem.measure_levels(new_sizes))
        if any(levels):
            is_compared = groups.compared & old_sizes.any(axis=1)
            neighbor_count = settings.k_neighbors if uses_neighbors else 0
            plan._warn_of_cells(
                is_empty=(old_sizes == 0) & is_compared[:, None],
                is_small=(row_counts <= neighbor_count) & (new_sizes > old_sizes),
            )
        return plan

    @classmethod
    def from_relabeling(cls, table: LabelledTable, is_favorable: np.ndarray) -> Self:
        """Count the sizes before and after each row is moved to the side in `is_favorable`."""
        groups = table.groups
        weights = np.ones(len(table), dtype=int) if table.weights is None else table.weights

        def sum_weights(cells: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
            return np.bincount(cells, row_weights, 2 * len(groups)).reshape(-1, 2).astype(weights.dtype)

        cells = 2 * groups.codes + table.favorable
        old_sizes = sum_weights(cells, weights * table.has_outcome)
        new_sizes = sum_weights(2 * groups.codes + is_favorable, weights)
        problem = _create_problem(groups, old_sizes, np.array([False, True]), old_sizes.sum(axis=1))
        levels = problem.measure_levels(new_sizes)
        return cls(groups.names, list(_SIDE_NAMES), cells, old_sizes, new_sizes, levels)

    def _warn_of_cells(self, is_empty: np.ndarray, is_small: np.ndarray) -> None:
        templates = [
            "No row is in {}, so the levels may not be met; see levels_reached_.",
            "Too few rows for k_neighbors in {}: fewer neighbors are used, or copies of a single row.",
        ]
        sentences = []
        for template, mask in zip(templates, (is_empty, is_small), strict=True):
            if cells := [f"{self.group_names[i]}, {self.class_names[j]}" for i, j in np.argwhere(mask)]:
                sentences.append(template.format(format_values(cells)))
        if sentences:
            emit_warning(" ".join(sentences), RepairWarning, stacklevel=5)

    def compute_weights(self, sample_weight: np.ndarray | None) -> np.ndarray:
        """Scale each row's weight by the ratio of the new to the old size of its intersection."""
        factors = (self.new_sizes / np.where(self.old_sizes > 0, self.old_sizes, 1)).ravel()[self.cells]
        return factors if sample_weight is None else factors * sample_weight

    def create_resampler(self, table: LabelledTable, settings: RepairSettings) -> Resampler:
        return Resampler(
            table.frame,
            self.cells,
            k_neighbors=settings.k_neighbors,
            exact=settings.neighbors == "exact",
            categorical_indices=table.categorical_indices,
            protected_indices=table.protected_indices,
            weights=table.weights,
            n_jobs=settings.n_jobs,
        )

    def get_sizes_frame(self) -> pd.DataFrame:
        return _build_sizes_frame(self.group_names, self.class_names, self.old_sizes, self.new_sizes)

    def set_fitted_attributes(self, estimator: Any) -> None:
        """Set the attributes that `RepairSizesMixin` reads, as types that a model file can store."""
        estimator.group_names_ = self.group_names
        estimator.class_names_ = self.class_names
        estimator.old_sizes_ = self.old_sizes
        estimator.new_sizes_ = self.new_sizes
        estimator.levels_reached_ = self.levels_reached


class RepairSizesMixin:
    """Provides `sizes_` from the attributes that `RepairPlan.set_fitted_attributes` sets."""

    group_names_: list[str]
    class_names_: list[Any]
    old_sizes_: np.ndarray
    new_sizes_: np.ndarray

    @property
    def sizes_(self) -> pd.DataFrame:
        """The old and the new size of each intersection."""
        return _build_sizes_frame(self.group_names_, self.class_names_, self.old_sizes_, self.new_sizes_)


def _build_sizes_frame(
    group_names: list[str], class_names: list, old_sizes: np.ndarray, new_sizes: np.ndarray
) -> pd.DataFrame:
    index = pd.MultiIndex.from_product([group_names, class_names], names=["group", "class"])
    return pd.DataFrame({"old": old_sizes.ravel(), "new": new_sizes.ravel()}, index=index)


def select_groups_to_repair(groups: Groups, combine: str) -> Groups:
    """Apply the parameter `combine` to the groups of several protected attributes."""
    if combine == "error" and len(groups.attributes) > 1:
        names = format_values(attribute.name for attribute in groups.attributes)
        raise ParameterError(
            Parameter("combine", "error"),
            f" allows one protected attribute, got {names}. Use 'keep_separate', 'and' or 'or'.",
        )
    return groups.combine_attributes(combine)


def _create_problem(
    groups: Groups, sizes: np.ndarray, is_favorable: np.ndarray, row_counts: np.ndarray
) -> SizeProblem:
    is_reference = groups.levels[:, [attribute.is_one_sided for attribute in groups.attributes]] == REFERENCE
    reference_bits = is_reference @ 2 ** np.arange(is_reference.shape[1])
    return SizeProblem(sizes, is_favorable, groups.compared, row_counts, reference_bits)


def _encode_classes(table: LabelledTable, favorable_labels: list) -> tuple[np.ndarray, list, np.ndarray]:
    """Return each row's class index, the class names (unfavorable first), and the mask of favorable classes.

    Each label is a class, unless `favorable_labels` has a range that divides a numeric target in two.
    """
    codes, labels = pd.factorize(table.labels.array)
    if len(labels) <= 2 or len(labels) > _MAX_CLASS_COUNT or any(map(is_range, favorable_labels)):
        return table.favorable.astype(np.intp), list(_SIDE_NAMES), np.array([False, True])
    is_favorable = np.bincount(codes, table.favorable) > 0
    order = np.lexsort((np.array([str(label) for label in labels]), is_favorable))
    return np.argsort(order)[codes], labels.take(order).tolist(), is_favorable[order]


def _align_shifts(group_shift: Any, groups: Groups) -> list[float] | None:
    if group_shift is None:
        return None
    shift_by_name = dict(group_shift)
    if unknown_names := sorted(set(shift_by_name) - set(groups.names)):
        raise ValueError(
            f"group_shift names {format_values(unknown_names)}; the groups are {format_values(groups.names)}."
        )
    return [shift_by_name.get(name, 0) for name in groups.names]

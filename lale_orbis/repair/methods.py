"""The registry of repair methods, and the functions that apply one to a table.

To add a resampling method, write a module with a function like `crossover.recombine_rows`, add it to
`REPAIR_METHODS`, and add its name to the choices of `method` in schemas/orbis.json.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from ..groups.labelled import LabelledTable
from ..utils.errors import Parameter, ParameterError
from ..utils.reproducibility import create_generator
from ..utils.schemas import check_parameters, get_parameter_defaults
from ..utils.validation import append_rows, format_values
from .crossover import recombine_rows
from .plan import RepairPlan, RepairSettings
from .resampler import Resampler, RowSynthesizer, SyntheticRows, count_rows_to_reach
from .smote import interpolate_rows


@dataclass(frozen=True)
class RepairMethod:
    """How one value of the parameter `method` changes the training rows. `description` is for reports."""

    description: str
    synthesize_rows: RowSynthesizer | None = None
    compute_weights: Callable[[RepairPlan, np.ndarray | None], np.ndarray] | None = None

    @property
    def adds_rows(self) -> bool:
        return self.synthesize_rows is not None

    @property
    def resizes_intersections(self) -> bool:
        """Whether `repair_rows` applies the method. If not, it requires fitted models."""
        return self.adds_rows or self.compute_weights is not None


REPAIR_METHODS = {
    "weight": RepairMethod("rows reweighted", compute_weights=RepairPlan.compute_weights),
    "crossover": RepairMethod("recombined rows added", recombine_rows),
    "smote": RepairMethod("interpolated rows added", interpolate_rows),
    # The classifier applies it, with the functions in `relabel`.
    "relabel": RepairMethod("rows relabeled"),
}


@dataclass(frozen=True)
class RepairedRows:
    """The result of a repair: the original rows that are kept, in their order, then the synthetic ones."""

    plan: RepairPlan
    kept_indices: np.ndarray
    synthetic: SyntheticRows
    weights: np.ndarray | None

    @cached_property
    def keeps_all_rows(self) -> bool:
        return np.array_equal(self.kept_indices, np.arange(len(self.plan.cells)))

    @property
    def source_indices(self) -> np.ndarray:
        """For each repaired row, the index of the original row whose label and groups it has."""
        return np.append(self.kept_indices, self.synthetic.parents[:, 0])

    def take_kept_rows(self, rows: Any) -> Any:
        """Select the kept rows from any container with one entry for each original row."""
        if self.keeps_all_rows:
            return rows
        if isinstance(rows, pd.DataFrame | pd.Series | pd.Index):
            return rows.take(self.kept_indices)
        if isinstance(rows, list | tuple):
            return [rows[index] for index in self.kept_indices]
        return (rows.tocsr() if hasattr(rows, "tocsr") else rows)[self.kept_indices]

    def assemble_features(
        self, prepared: Any, prepare: Callable[[pd.DataFrame], Any], stack: Callable[[Any, Any], Any]
    ) -> Any:
        """Return the kept rows of `prepared`, followed by the synthetic rows after `prepare`."""
        kept_rows = self.take_kept_rows(prepared)
        return stack(kept_rows, prepare(self.synthetic.rows)) if len(self.synthetic.rows) else kept_rows

    def set_fitted_attributes(self, estimator: Any) -> None:
        """Set the fitted attributes that `OrbisSampler` documents."""
        self.plan.set_fitted_attributes(estimator)
        estimator.sample_indices_ = self.kept_indices
        estimator.parents_, estimator.fractions_ = self.synthetic.parents, self.synthetic.fractions


def repair_rows(
    table: LabelledTable,
    settings: RepairSettings,
    rng: np.random.Generator,
    get_resampler: Callable[[RepairPlan, RepairSettings], Resampler] | None = None,
) -> RepairedRows:
    """Resize the intersections of `table`. `get_resampler` may supply one with cached neighbors."""
    method = REPAIR_METHODS[settings.method]
    plan = RepairPlan.from_table(table, settings, uses_neighbors=method.adds_rows)
    if method.compute_weights is not None:
        return _keep_all_rows(plan, table, method.compute_weights(plan, table.weights))

    assert method.synthesize_rows is not None
    resampler = get_resampler(plan, settings) if get_resampler else plan.create_resampler(table, settings)
    increments = (plan.new_sizes - plan.old_sizes).clip(min=0).ravel()
    synthetic = resampler.draw_additional_rows(increments, method.synthesize_rows, rng)
    kept_indices = _sample_kept_rows(plan, table.weights, settings.replacement, rng)
    source_indices = np.append(kept_indices, synthetic.parents[:, 0])
    weights = None if table.weights is None else table.weights[source_indices]
    return RepairedRows(plan, kept_indices, synthetic, weights)


def describe_relabeling(table: LabelledTable, is_favorable: np.ndarray) -> RepairedRows:
    """Return the result of moving each row to the side in `is_favorable`."""
    return _keep_all_rows(RepairPlan.from_relabeling(table, is_favorable), table, table.weights)


def _keep_all_rows(plan: RepairPlan, table: LabelledTable, weights: np.ndarray | None) -> RepairedRows:
    return RepairedRows(plan, np.arange(len(table)), SyntheticRows.create_empty(table.frame), weights)


def _sample_kept_rows(
    plan: RepairPlan, weights: np.ndarray | None, replacement: bool, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices of a random sample of each shrinking cell, and of all rows of the other cells."""
    is_shrinking = (plan.new_sizes < plan.old_sizes).ravel()[plan.cells]
    weights = np.ones(len(plan.cells)) if weights is None else weights
    samples = [np.flatnonzero(~is_shrinking)]
    for cell in np.flatnonzero(plan.new_sizes < plan.old_sizes):
        rows = np.flatnonzero((plan.cells == cell) & (weights > 0))
        sequence = rng.choice(rows, size=len(rows), replace=replacement)
        kept_count = max(count_rows_to_reach(plan.new_sizes.flat[cell], weights[sequence]), 1)
        samples.append(np.resize(sequence, kept_count))
    return np.sort(np.concatenate(samples), kind="stable")


@dataclass(frozen=True)
class RepairedTable:
    """Repaired `X` and `y` in the container types of the input."""

    X: Any
    y: Any
    rows: RepairedRows
    original: LabelledTable


def repair_table(X: Any, y: Any, parameters: Mapping[str, Any], sample_weight: Any = None) -> RepairedTable:
    """Resample as `OrbisSampler(**parameters).fit_resample` does, without importing scikit-learn.

    >>> X = pd.DataFrame({"sex": list("ffffmmmm"), "score": range(8)})
    >>> info = {"favorable_labels": [1], "protected_attributes": [{"feature": "sex"}]}
    >>> repair_table(X, [0, 0, 0, 1, 0, 1, 1, 1], info | {"sampling_strategy": "under"}).y
    [0, 1, 0, 1]
    """
    settings = resolve_sampler_settings(parameters)
    table = LabelledTable.from_data(X, y, settings, sample_weight)
    rows = repair_rows(table, settings, create_generator(settings.random_state))

    def assemble_container(container: Any, added_rows: pd.DataFrame | pd.Series) -> Any:
        result = append_rows(rows.take_kept_rows(container), added_rows)
        if isinstance(container, pd.DataFrame | pd.Series):
            result.index = _build_index(container.index, rows)
        return result

    added_labels = table.labels.take(rows.synthetic.parents[:, 0])
    X_new, y_new = assemble_container(X, rows.synthetic.rows), assemble_container(y, added_labels)
    return RepairedTable(X_new, y_new, rows, table)


def resolve_sampler_settings(parameters: Mapping[str, Any]) -> Any:
    """Validate the parameters of `OrbisSampler`, and return them as attributes, with defaults filled in."""
    check_parameters("orbis", parameters)
    settings = SimpleNamespace(**get_parameter_defaults("orbis") | dict(parameters))
    if not REPAIR_METHODS[settings.method].adds_rows:
        names = format_values(name for name, method in REPAIR_METHODS.items() if method.adds_rows)
        raise ParameterError(
            Parameter("method", settings.method), f" adds no rows. Use OrbisClassifier, or one of {names}."
        )
    return settings


def _build_index(index: pd.Index, rows: RepairedRows) -> pd.Index:
    """Keep the index labels of original rows, and label synthetic rows as `OrbisSampler` documents."""
    added_count = len(rows.synthetic.rows)
    if added_count and index.dtype.kind in "iu":
        start = int(index.max()) + 1
        added_index = pd.RangeIndex(start, start + added_count)
    elif added_count and index.inferred_type == "string":
        names = (f"synthetic-{number}" for number in count())
        added_index = pd.Index(
            list(islice((name for name in names if name not in index), added_count)), index.dtype
        )
    else:
        return index.take(rows.source_indices)
    return rows.take_kept_rows(index).append(added_index).rename(index.name)

"""Compare the groups' pass rates at each stage of a selection process, among those who reached it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from ..fairness.counts import ONLY_UNFAVORABLE, GroupCounts, Population, SelectionCounts
from ..fairness.goal import Goal
from ..groups import MIN_DISCLOSURE_COUNT
from ..utils.columns import normalize_category
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import find_name, format_values, get_column_index
from .disclosure import list_side_masks, select_sides
from .impact import Analysis, concatenate_blocks, list_impact_blocks
from .inputs import FAILED, PASSED, PENDING, encode_furthest_stage, encode_stage

OVERALL = "overall"
_STAGES = Parameter("stages")
_RATE_COLUMNS = ["selected", "selection_rate", "impact_ratio", "against", "p_value"]


class Stages(NamedTuple):
    """The stages' names, the columns that record them, and each row's progress through them.

    `progress` is twice the number of stages passed, plus 1 if the row then failed. So an even value below the
    maximum means that the row reached a stage and has no result there.
    """

    names: list
    columns: list
    progress: np.ndarray

    @classmethod
    def from_columns(cls, frame: pd.DataFrame, stages: Any, favorable_labels: list) -> Self:
        """Read a column for each of `stages`, or one that `stages` maps to its values in order."""
        names = []
        for stage in stages if pd.api.types.is_list_like(stages) else [stages]:
            try:
                name = find_name(stage, frame.columns) if isinstance(stage, str) else stage
                names.append(frame.columns[get_column_index(frame, name)])
            except ValueError as error:
                raise ParameterError("Invalid ", _STAGES, f". {error}") from None
        if isinstance(stages, Mapping):
            return cls._from_furthest_stage(frame, names, *list(stages.values())[:1])
        if not names or len({*names, OVERALL}) <= len(names):
            raise ParameterError(_STAGES, f" must name distinct columns other than {OVERALL!r}, got {names}.")

        progress, has_reached = np.zeros(len(frame), dtype=np.int16), np.ones(len(frame), dtype=bool)
        for index, name in enumerate(names):
            results = encode_stage(frame[name], favorable_labels)
            has_passed, has_failed = results == PASSED, has_reached & (results == FAILED)
            if row_count := np.count_nonzero(is_invalid := has_passed & ~has_reached):
                raise ParameterError(
                    _STAGES,
                    f" is out of order: {row_count:,} rows pass {name!r} but not {names[index - 1]!r}, first "
                    f"at row index {is_invalid.argmax()}. List the stages from first to last, and mark a "
                    "skipped stage as passed.",
                )
            if not has_failed.any():  # In a column of check marks or dates, a blank means failure.
                has_failed = has_reached & ~has_passed & (results != PENDING)
            progress += has_failed + 2 * has_passed.view(np.uint8)
            has_reached = has_passed
        return cls(names, names, progress)

    @classmethod
    def _from_furthest_stage(cls, frame: pd.DataFrame, columns: list, values: Any = ()) -> Self:
        """Each value after the first is a stage. A row passes those up to its own, and fails the next."""
        values = list(values) if pd.api.types.is_list_like(values) else [values]
        if len(columns) != 1 or not 2 <= len(values) < len({*map(normalize_category, values), OVERALL}):
            raise ParameterError(
                _STAGES, f" must give one column and two or more distinct values other than {OVERALL!r}, "
                f"got {columns} and {values}.",
            )  # fmt: skip
        indices = encode_furthest_stage(frame[columns[0]], values)
        return cls(values[1:], columns, (2 * indices + 1).clip(0, 2 * (len(values) - 1)))

    def find_decisions(self) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the rows that passed every stage, and of those that did so or failed one."""
        has_passed = self.progress == 2 * len(self.names)
        return has_passed, has_passed | (self.progress & 1 == 1)


def analyze_funnel(
    goal: Goal, population: Population, stages: Stages, decisions: np.ndarray, sides: set[str]
) -> Analysis:
    """Build `Audit.funnel` for those of `sides` that can be disclosed.

    The number who passed a stage is the size of the next. So where that size is suppressed, so is the pass
    rate before it; otherwise the overall rate would reveal the results of the few who remain.
    """
    progress, levels = stages.progress, np.arange(2 * len(stages.names) + 1)
    keys = population.groups.codes * len(levels) + progress
    totals = np.bincount(keys, minlength=len(population.groups) * len(levels)).reshape(-1, len(levels))

    def count_levels(is_included: np.ndarray, is_selected: np.ndarray) -> SelectionCounts:
        """Count the rows of some levels of progress. Only plain row counts can be read from `totals`."""
        if population.weights is None and population.people is None and population.groups.membership is None:
            rows, selected = np.multiply.outer([totals @ is_included, totals @ is_selected], ONLY_UNFAVORABLE)
            counts = GroupCounts(population.counts.groups, rows, rows.sum(axis=1), rows, rows, rows)
            return SelectionCounts(counts, selected)
        indices = np.flatnonzero(is_included[progress])
        return population.take(indices).count_selected(is_selected[progress[indices]])

    # `disclosed` has the sides of the impact table, and then those whose size at each stage is published.
    stage_counts, disclosed, notes, overall_sides = {}, [sides], [], sides
    for index, name in enumerate(stages.names):
        has_result, has_passed = levels > 2 * index, levels > 2 * index + 1
        if pending_count := totals[:, 2 * index].sum():
            notes.append(f"Rows that reached {name!r} and have no result, left out: {pending_count:,}.")
            sides = select_sides(count_levels(levels >= 2 * index, has_passed).counts, sides)
        if (totals @ has_result).any() and (
            counts := count_levels(has_result, has_passed)
        ).counts.weight.any():
            stage_counts[name], sides = counts, select_sides(counts.counts, sides)
            disclosed.append(sides)
        else:
            notes.append(f"No row has a result at {name!r}.")
        if index and np.array_equal(decisions, progress >= 2 * index):
            overall_sides = sides  # The impact table publishes the size of this stage.
    if not stage_counts:
        raise ParameterError(_STAGES, f" starts with {stages.names[0]!r}, which has no result in any row.")

    overall = count_levels((levels % 2 == 1) | (levels == levels[-1]), levels == levels[-1])
    overall_sides = select_sides(overall.counts, overall_sides)
    listed, rated = [*disclosed[1:], overall_sides], [*disclosed[2:], sides, overall_sides]
    table = _build_stage_table(goal, stage_counts | {OVERALL: overall}, listed, rated)
    table["contributes_most"], findings = _find_main_stages(table)
    table[_RATE_COLUMNS] = table[_RATE_COLUMNS].where(table.is_rated)
    if withheld := table.group[~table.is_rated & table.group.isin(disclosed[0])].unique().tolist():
        notes.append(
            f"Some stages have no figures for {format_values(withheld, 6)}. They would describe under "
            f"{MIN_DISCLOSURE_COUNT} people who reached a stage, directly or by subtraction."
        )
    columns = table.columns.drop(["stage", "z", "to_threshold", "to_parity", "is_listed", "is_rated"])
    funnel = table.loc[table.is_listed, ["stage", *columns]].reset_index(drop=True)
    return Analysis({"funnel": funnel}, findings, notes)


def _build_stage_table(goal: Goal, stage_counts: dict, listed: list[set], rated: list[set]) -> pd.DataFrame:
    """Stack the stages' impact tables. `listed` and `rated` are the sides with a size and with a rate."""
    blocks = []
    for (stage, counts), listed_sides, rated_sides in zip(stage_counts.items(), listed, rated, strict=True):
        for block in list_impact_blocks(goal, counts, list_side_masks(counts.counts).keys() - rated_sides):
            block["is_listed"] = [side in listed_sides for side in block["group"]]
            block["is_rated"] = [side in rated_sides for side in block["group"]]
            blocks.append(block | {"stage": np.array(stage, dtype=object)})
    return concatenate_blocks(blocks)


def _find_main_stages(table: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    """Mark each group's stage with the lowest ratio to its overall benchmark, and describe the worst groups'.

    The overall ratio is the product of those ratios, so that stage has the largest part of its logarithm.
    Each comparison gets one sentence, on a judged group if it has one.
    """
    rates: dict[tuple, dict] = {}
    rows = list(table.assign(estimator=table.get("estimator", "")).itertuples())
    for row in rows:
        if row.stage != OVERALL and row.people >= MIN_DISCLOSURE_COUNT:
            rates.setdefault((row.group, row.estimator), {})[row.stage] = row
    is_main, findings = np.zeros(len(table), dtype=bool), dict[str, list]()
    for row in rows:
        if row.stage != OVERALL or not row.is_rated or not row.impact_ratio < 1:
            continue
        own, benchmark = (rates.get((side, row.estimator), {}) for side in (row.group, row.against))
        ratios = {
            stage: own[stage].selection_rate / benchmark[stage].selection_rate
            for stage in own
            if stage in benchmark and benchmark[stage].selection_rate > 0
        }
        if ratios and ratios[stage := min(ratios, key=ratios.__getitem__)] < 1:
            is_main[own[stage].Index] = True
            is_rated = own[stage].is_rated and benchmark[stage].is_rated
            sentence = (
                f"The stage {stage!r} contributes most to the overall impact ratio of {row.impact_ratio:.3f} "
                f"for “{row.group}” against “{row.against}”"
                + f": its ratio is {ratios[stage]:.3f}"
                * is_rated
            )
            findings.setdefault(row.comparison, []).append((not row.judged, row.impact_ratio, f"{sentence}."))
    return is_main, [min(candidates)[-1] for candidates in findings.values()]

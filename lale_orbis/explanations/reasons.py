"""Turn contributions into reasons for a notice: each with a direction, and with the user's code."""

from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from ..files.tables import read_raw
from ..groups.matching import is_range
from ..learners.parsing import FactorizedColumn, has_ordered_bands, parse_bands
from ..utils.columns import convert_to_floats, normalize_category
from ..utils.validation import find_name, format_values
from .attributions import ScoreFunction, score_mixed_rows

# A direction is an index into this array. UNDETERMINED is for an ordered column in which no other value
# raises the row's score, and UNORDERED is for categories and text.
DIRECTIONS = np.array(
    ["unfavorable", "unfavorable", "missing", "too low", "too high", "too early", "too recent"], dtype=object
)
UNDETERMINED, UNORDERED, MISSING, TOO_LOW, TOO_HIGH, TOO_EARLY, TOO_RECENT = range(len(DIRECTIONS))

_GRID_SIZE = 32
_CURVE_ROW_COUNT = 8
_MIN_SCORE_GAIN = 1e-9
_BLOCK_CELL_COUNT = 2**21


def convert_to_numbers(column: pd.Series, kind: str) -> np.ndarray:
    """Return the values of an ordered column as floats, and NaN for any other kind."""
    if kind == "band":
        return parse_bands(FactorizedColumn.from_series(column))
    return convert_to_floats(column, kind) if kind in ("number", "date") else np.full(len(column), np.nan)


def encode_directions(column: pd.Series, kind: str, offsets: np.ndarray) -> np.ndarray:
    """Return each value's direction. Its offset is positive if a lower value is better, and 0 if unknown."""
    is_date = kind == "date" and column.dtype.kind != "m"
    low, high = (TOO_EARLY, TOO_RECENT) if is_date else (TOO_LOW, TOO_HIGH)
    is_missing = column.isna().to_numpy()
    if column.dtype.kind == "O":
        factorized = FactorizedColumn.from_series(column)
        is_missing = np.array([not key for key in factorized.compute_keys()])[factorized.indices]
    conditions = [is_missing, offsets < 0, offsets > 0, offsets == 0]
    return np.select(conditions, [MISSING, low, high, UNDETERMINED], UNORDERED)


def convert_ranges(entries: list) -> tuple[str, np.ndarray]:
    """Return whether a rule's ranges are of the kind "number" or "date", and their bounds as floats."""
    ranges = list(filter(is_range, entries))
    if not any(isinstance(bound, str) for entry in ranges for bound in entry):
        return "number", np.array(ranges, dtype=float).reshape(-1, 2)
    seconds = convert_to_floats(pd.Series(np.ravel(ranges)), "date").reshape(-1, 2)
    return "date", np.where(np.isnan(seconds), [-np.inf, np.inf], seconds)


def find_rule_directions(column: pd.Series, entries: list) -> np.ndarray:
    """Return the direction of each value that fails a rule, relative to the nearest range in `entries`."""
    kind, ranges = convert_ranges(entries)
    offsets = np.full(len(column), np.nan)
    if len(ranges):
        numbers = convert_to_numbers(column, kind)[:, None]
        distances = numbers - numbers.clip(*ranges.T)
        offsets = distances[np.arange(len(column)), np.abs(distances).argmin(axis=1)]
    return encode_directions(column, kind, offsets)


class DirectionFinder:
    """Find on which side of a row's value the model scores that row higher, with its other columns unchanged.

    The model's average curve over a grid of the column's values proposes one value, which is then scored in
    the row. If the score does not rise, the row is scored on the whole grid. If both sides raise the score,
    the one with the larger total gain is used.
    """

    def __init__(
        self, compute_scores: ScoreFunction, kinds: list[str], values: pd.DataFrame, background: pd.DataFrame
    ) -> None:
        self._compute_scores, self._background, self._kinds = compute_scores, background, list(kinds)
        self._grid_numbers = np.full((len(kinds), _GRID_SIZE), np.nan)
        # By column, sign of the effect and nearest grid value: the index of the proposed grid value.
        self._proposals = np.full((len(kinds), 2, _GRID_SIZE), -1)
        grid = {}
        for index, (name, column) in enumerate(values.items()):
            if kinds[index] == "category" and has_ordered_bands(FactorizedColumn.from_series(column)):
                self._kinds[index] = "band"
            numbers, indices = np.unique(convert_to_numbers(column, self._kinds[index]), return_index=True)
            ranks = np.linspace(0, max(np.isfinite(numbers).sum() - 1, 0), _GRID_SIZE).round().astype(int)
            grid[name], self._grid_numbers[index] = column.array.take(indices[ranks]), numbers[ranks]
        self._grid = pd.DataFrame(grid)

    def find_directions(self, frame: pd.DataFrame, scores: np.ndarray, cells: pd.DataFrame) -> np.ndarray:
        """Return the direction of each of `cells`, which have a `row` and a `column` of `frame`.

        For a cell with a positive `effect`, it is the side on which the score falls.
        """
        rows, indices_by_column = cells.row.to_numpy(), cells.groupby("column").indices
        values = {column: frame.iloc[rows[indices], column] for column, indices in indices_by_column.items()}
        numbers, nearest = np.empty(len(cells)), np.empty(len(cells), dtype=int)
        for column, indices in indices_by_column.items():
            numbers[indices] = convert_to_numbers(values[column], self._kinds[column])
            grid = self._grid_numbers[column]
            nearest[indices] = ((grid[:-1] + grid[1:]) / 2).searchsorted(numbers[indices])
        is_ordered = np.isfinite(numbers)
        ordered = cells.assign(number=numbers, nearest=nearest, score=scores[rows])[is_ordered]
        offsets, directions = np.full(len(cells), np.nan), np.empty(len(cells), dtype=int)
        offsets[is_ordered] = self._compute_offsets(frame, ordered)
        for column, indices in indices_by_column.items():
            directions[indices] = encode_directions(values[column], self._kinds[column], offsets[indices])
        return directions

    def _compute_offsets(self, frame: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
        rows, columns = cells.row.to_numpy(), cells.column.to_numpy()
        numbers, scores = cells.number.to_numpy(), cells.score.to_numpy()
        signs = np.where(cells.effect < 0, 1, -1)
        self._fill_proposals(np.unique(columns[self._proposals[columns, 0, 0] < 0]))
        best = self._proposals[columns, (signs < 0).astype(int), cells.nearest]
        is_gain = signs * (self._score_grid(frame, rows, columns, best) - scores) > _MIN_SCORE_GAIN

        retried = np.flatnonzero(~is_gain)[:, None]
        grid_scores = self._score_grid(frame, rows[retried], columns[retried], np.arange(_GRID_SIZE))
        gains = signs[retried] * (grid_scores - scores[retried]) - _MIN_SCORE_GAIN
        best[~is_gain] = _select_best_value(gains, numbers[retried] - self._grid_numbers[columns[~is_gain]])
        is_gain[~is_gain] = (gains > 0).any(axis=1)
        return np.sign(numbers - self._grid_numbers[columns, best]) * signs * is_gain

    def _fill_proposals(self, columns: np.ndarray) -> None:
        rows, grid = np.arange(_CURVE_ROW_COUNT)[:, None, None], np.arange(_GRID_SIZE)
        curves = self._score_grid(self._background, rows, columns[:, None], grid).mean(axis=0)
        gains = curves[:, None, :] - curves[:, :, None]
        self._proposals[columns] = _select_best_value(np.stack([gains, -gains], 1), grid[:, None] - grid)

    def _score_grid(self, frame: pd.DataFrame, *index_arrays: np.ndarray) -> np.ndarray:
        """Score rows with one cell replaced. The arrays broadcast, and index the row, column and grid."""
        broadcast = np.broadcast_arrays(*index_arrays)
        rows, columns, grid_indices = map(np.ravel, broadcast)
        scores, step = np.empty(len(rows)), _BLOCK_CELL_COUNT // frame.shape[1] + 1
        for start in range(0, len(rows), step):
            block = slice(start, start + step)
            is_replaced = columns[block] == np.arange(frame.shape[1])[:, None]
            indices = np.where(is_replaced, grid_indices[block], _GRID_SIZE + rows[block])
            scores[block] = score_mixed_rows(self._compute_scores, self._grid, frame, indices)
        return scores.reshape(broadcast[0].shape)


def _select_best_value(gains: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return the index of the largest gain along the last axis, on the side with the larger total."""
    sides, gains = np.sign(offsets), gains.clip(min=0)
    better_sides = np.where((gains * sides).sum(axis=-1, keepdims=True) > 0, 1, -1)
    return (gains * (sides == better_sides)).argmax(axis=-1)


class ReasonCodes:
    """The user's table of reason codes, matched to the model's columns `names`."""

    def __init__(self, source: Any, names: list[Hashable]) -> None:
        table = source if isinstance(source, pd.DataFrame) else read_raw(source).text()
        table = table.rename(columns=normalize_category).reset_index(drop=True)
        if not {"column", "code"} <= set(table):
            raise ValueError(
                "Reason codes need the columns 'column' and 'code', and may have 'direction' and 'wording'. "
                f"Got {format_values(table.columns)}."
            )
        table = table.reindex(columns=["column", "direction", "code", "wording"]).astype(object)
        keys = table.fillna("").map(normalize_category)
        if unknown := sorted(set(keys.direction) - {"", *DIRECTIONS}):
            raise ValueError(
                f"Reason codes have the direction {format_values(unknown)}. Use one of "
                f"{format_values(DIRECTIONS[1:])}, or leave it blank for any direction."
            )
        self._table, self._names = table.where(keys != "", None), names
        self._code_indices = pd.factorize(table.code)[0]
        # The entry for each column and direction. One that names the direction overrides a blank one.
        self._entries = np.full((len(names), len(DIRECTIONS)), -1)
        index_by_name = {str(name): index for index, name in enumerate(names)}
        seen: dict[tuple[str, str], str] = {}
        for entry, direction in keys.direction[keys.code != ""].sort_values(kind="stable").items():
            name = str(table.column[entry])
            if seen.setdefault((name, direction), keys.code[entry]) != keys.code[entry]:
                raise ValueError(
                    f"Column {name!r} has two reason codes for {direction or 'any direction'!r}."
                )
            with suppress(ValueError):  # The table may list the columns of other models too.
                column = index_by_name[find_name(name, index_by_name)]
                self._entries[column, (direction == DIRECTIONS) | (not direction)] = entry
        if uncoded := [name for name, entries in zip(names, self._entries, strict=True) if entries.max() < 0]:
            raise ValueError(
                f"The reason codes lack the model's column {format_values(uncoded, len(uncoded))}."
            )

    def drop_irrelevant_cells(self, cells: pd.DataFrame) -> pd.DataFrame:
        """A positive effect matters only in a column that shares a code with another."""
        columns, directions = np.nonzero(self._entries >= 0)
        by_code = pd.Series(columns).groupby(self._code_indices[self._entries[columns, directions]])
        return cells[(cells.effect < 0) | cells.column.isin(columns[by_code.transform("nunique") > 1])]

    def merge_cells(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Sum each row's effects by code and rank them. `cells` are sorted, so each code keeps its worst."""
        entries = self._entries[cells.column, cells.direction]
        codes = np.where(entries < 0, -1 - cells.column, self._code_indices[entries])
        cells = cells.assign(entry=entries, code=codes)
        cells["total"] = cells.groupby(["row", "code"]).effect.transform("sum")
        # No code with a direction is true of such a cell, so it is a reason only in a row with no other.
        cells.loc[(entries < 0) & (cells.direction == UNDETERMINED), "total"] = np.inf
        cells = cells[cells.effect < 0].drop_duplicates(["row", "code"]).sort_values(["row", "total"])
        return cells[(cells.total < 0) | ~cells.row.duplicated()]

    def get_fields(self, cells: pd.DataFrame) -> dict[str, np.ndarray]:
        """Return the code and the wording of merged `cells`, by the suffix of their output column."""
        uncoded = cells.loc[cells.entry < 0, ["column", "direction"]].drop_duplicates().to_numpy()
        if pairs := [f"{self._names[column]!r} ({DIRECTIONS[direction]})" for column, direction in uncoded]:
            raise ValueError(
                f"The reason codes lack {', '.join(pairs)}. Add these directions, or a blank one for any."
            )
        fields = ["code", "wording"] if self._table.wording.notna().any() else ["code"]
        return {f"_{field}": self._table[field].to_numpy()[cells.entry] for field in fields}

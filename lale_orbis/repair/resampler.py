"""Draw pairs of neighbors within each intersection, from which a repair method synthesizes rows."""

from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from ..utils.columns import compute_category_codes, convert_to_floats, infer_column_kind, is_numpy_number
from .neighbors import MAX_EXACT_ROW_COUNT, find_approximate_neighbors, find_exact_neighbors

_BLOCK_VALUE_COUNT = 32_768  # Fits in the CPU cache.
_MAX_EXACT_INTEGER = 2**53  # In a float.

# Peak memory as a multiple of the synthetic rows' size: the rows, their columns, and the concatenated table.
_MEMORY_OVERHEAD_FACTOR = 3
_MAX_UNCHECKED_BYTES = 2**27
_CGROUP_MEMBERSHIP_PATH = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# By controller, for cgroup versions 2 and 1: the limit file, usage file, and key of the reclaimable cache.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


@dataclass(frozen=True)
class ParentPairs:
    """The parents of the rows to synthesize."""

    parents: np.ndarray  # (n_synthetic, 2): the indices of a row and of one of its neighbors.
    fractions: np.ndarray  # How far, from 0 to 1, each new row is to lie toward its second parent.
    # For each cell, the distinct first parents, all their neighbors, and each new row's index into them.
    neighborhoods: list[tuple[np.ndarray, np.ndarray, np.ndarray]]


@dataclass(frozen=True)
class SyntheticRows:
    """New rows, with the `parents` and `fractions` of their `ParentPairs`."""

    rows: pd.DataFrame
    parents: np.ndarray
    fractions: np.ndarray

    @classmethod
    def create_empty(cls, frame: pd.DataFrame) -> Self:
        return cls(frame.iloc[:0], np.empty((0, 2), dtype=np.intp), np.empty(0))


type RowSynthesizer = Callable[[Resampler, ParentPairs, np.random.Generator], pd.DataFrame]


@dataclass(eq=False)
class Resampler:
    """Draws synthetic rows for one table. Neighbors are computed on first use, and cached for later draws."""

    frame: pd.DataFrame
    cells: np.ndarray  # Each row's index into the flattened array of sizes.
    _: KW_ONLY
    distance: Literal["standardized", "raw"] = "standardized"  # A differing category adds 1 to the square.
    rounding: Literal["unbiased", "none"] = "unbiased"  # Of float columns that contain only integers.
    k_neighbors: int = 5
    exact: bool = False  # Whether to find exact neighbors in large cells too.
    categorical_indices: Collection[int] = ()  # Columns that are never interpolated.
    protected_indices: Collection[int] = ()  # Columns that are copied from the first parent.
    weights: np.ndarray | None = None  # With weights, sizes are total weights.
    n_jobs: int | None = None
    _neighbor_cache: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict, init=False)

    @cached_property
    def table(self) -> EncodedTable:
        return EncodedTable(self.frame, self.categorical_indices)

    @cached_property
    def _scales(self) -> np.ndarray | float:
        return self.table.compute_scales() if self.distance == "standardized" else 1.0

    def _get_cached_neighbors(self, cell: int) -> tuple[np.ndarray, np.ndarray]:
        """Return a cell's rows, shuffled to break ties, and their neighbors, which are -1 until computed."""
        if cell not in self._neighbor_cache:
            rows = np.random.default_rng(0).permutation(np.flatnonzero(self.cells == cell))
            neighbors = np.full((len(rows), min(self.k_neighbors, len(rows) - 1)), -1)
            self._neighbor_cache[cell] = rows, neighbors if len(rows) > 1 else rows[:, None]
        return self._neighbor_cache[cell]

    def find_neighbors(self, cell: int, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the frame indices of `queries`, which index the rows of `cell`, and of their neighbors."""
        rows, neighbors = self._get_cached_neighbors(cell)
        if len(uncached := queries[neighbors[queries, 0] < 0]):
            points, codes = self.table.compute_coordinates(rows, self._scales)
            k = neighbors.shape[1]
            if self.exact or len(rows) <= MAX_EXACT_ROW_COUNT:
                neighbors[uncached] = rows[find_exact_neighbors(points, codes, uncached, k, self.n_jobs)]
            else:
                neighbors[:] = rows[find_approximate_neighbors(points, codes, k, self.n_jobs)]
        return rows[queries], neighbors[queries]

    def draw_rows(
        self, sizes: Any, synthesize_rows: RowSynthesizer, rng: np.random.Generator
    ) -> SyntheticRows:
        """Draw the rows that bring each cell to `sizes[group, class]`."""
        old_sizes = np.bincount(self.cells, self.weights, np.size(sizes))
        increments = np.ravel(sizes) - old_sizes
        if increments.min() < 0 or increments[old_sizes == 0].any():
            raise ValueError("sizes can neither shrink an intersection nor fill an empty one.")
        return self.draw_additional_rows(increments, synthesize_rows, rng)

    def draw_additional_rows(
        self, increments: np.ndarray, synthesize_rows: RowSynthesizer, rng: np.random.Generator
    ) -> SyntheticRows:
        """Draw the rows that enlarge each cell by `increments[cell]`."""
        pairs_by_cell: list[np.ndarray] = []
        neighborhoods = []
        for cell in np.flatnonzero(increments).tolist():
            # Cycling through the rows as first parents adds less variance than sampling them.
            rows = self._get_cached_neighbors(cell)[0]
            sequence = rng.permutation(len(rows))
            weights = np.ones(len(rows)) if self.weights is None else self.weights[rows[sequence]]
            if not (added_count := count_rows_to_reach(increments[cell], weights)):
                continue
            check_available_memory(added_count + sum(map(len, pairs_by_cell)), self.frame.shape[1])
            first_parents, neighbors = self.find_neighbors(cell, sequence[:added_count])
            order = np.arange(added_count) % len(first_parents)
            second_parents = neighbors[order, rng.integers(neighbors.shape[1], size=added_count)]
            pairs_by_cell.append(np.column_stack([first_parents[order], second_parents]))
            neighborhoods.append((first_parents, neighbors, order))
        if not pairs_by_cell:
            return SyntheticRows.create_empty(self.frame)
        parents = np.concatenate(pairs_by_cell)
        pairs = ParentPairs(parents, rng.random(len(parents)), neighborhoods)
        return SyntheticRows(synthesize_rows(self, pairs, rng), parents, pairs.fractions)

    def select_donors(self, index: int, pairs: ParentPairs, uses_second: np.ndarray) -> np.ndarray:
        """Return each row's donor: the first parent if column `index` is protected or missing in either."""
        first, second = pairs.parents.T
        if index in self.protected_indices:
            return first
        is_known = self.frame.iloc[:, index].notna().to_numpy()
        return np.where(uses_second & is_known[first] & is_known[second], second, first)

    def assemble_frame(self, blocks: list[tuple[list[int], pd.DataFrame]], donors: dict[int, Any]) -> Any:
        """Join `blocks`, each with its column indices, and the other columns, copied from their `donors`."""
        frames, order = [block for _, block in blocks], [index for indices, _ in blocks for index in indices]
        if donors:
            columns = {index: self.frame.iloc[:, index] for index in donors}
            copies = {
                index: pd.Series(column.array.take(donors[index]), dtype=column.dtype, copy=False)
                for index, column in columns.items()
            }
            frames.append(pd.DataFrame(copies, copy=False))
        rows = pd.concat(frames, axis=1, ignore_index=True) if len(frames) > 1 else frames[0]
        order += donors
        rows = rows if order == sorted(order) else rows.take(np.argsort(order), axis=1)
        rows.columns = self.frame.columns
        return rows


def count_rows_to_reach(total_weight: float, weights: np.ndarray) -> int:
    """Return how many rows, cycling through `weights`, have the sum that is nearest to `total_weight`."""
    cycle_count, remainder = divmod(total_weight, weights.sum())
    midpoints = np.cumsum(weights) - weights / 2
    return int(cycle_count) * len(weights) + int(np.searchsorted(midpoints, remainder))


def iter_row_blocks(row_count: int, values_per_row: int) -> Iterator[slice]:
    step = max(_BLOCK_VALUE_COUNT // max(values_per_row, 1), 1)
    return (slice(start, start + step) for start in range(0, row_count, step))


class EncodedTable:
    """A frame as a matrix of `numbers`, including dates, and a matrix of category `codes`.

    A *slot* is a column index within one matrix. `numeric_indices` and `categorical_indices` map slots to
    the frame's columns. `is_interpolable` is false for dates, and for numbers that a float would alter.
    """

    def __init__(self, frame: pd.DataFrame, categorical_indices: Collection[int]) -> None:
        self.dtypes = frame.dtypes.tolist()
        # Columns with NumPy's numeric dtypes are converted as one block, which is much faster on wide tables.
        is_native = list(map(is_numpy_number, self.dtypes))
        kinds = ["category" if index in categorical_indices else "number" for index in range(len(is_native))]
        for index, kind in enumerate(kinds):
            if kind == "number" and not is_native[index]:
                kinds[index] = infer_column_kind(frame.iloc[:, index])
        self.categorical_indices = [index for index, kind in enumerate(kinds) if kind == "category"]
        self.numeric_indices = numeric = [index for index, kind in enumerate(kinds) if kind != "category"]

        if all(is_native[index] for index in numeric):
            self.numbers = (frame.iloc[:, numeric] if self.categorical_indices else frame).to_numpy(float)
        else:
            self.numbers = np.array([convert_to_floats(frame.iloc[:, i], kinds[i]) for i in numeric]).T
        self.codes = np.empty((len(frame), len(self.categorical_indices)), dtype=np.int32)
        for slot, index in enumerate(self.categorical_indices):
            self.codes[:, slot] = compute_category_codes(frame.iloc[:, index])[0]

        self.is_interpolable = [kinds[index] == "number" for index in numeric]
        for slot, index in enumerate(numeric):
            if self.dtypes[index].kind in "iu":
                self.is_interpolable[slot] = not (abs(self.numbers[:, slot]) >= _MAX_EXACT_INTEGER).any()
            elif self.dtypes[index].kind != "f":
                self.is_interpolable[slot] &= pd.api.types.infer_dtype(frame.iloc[:, index]) != "decimal"

    @cached_property
    def integral_slots(self) -> np.ndarray:
        """The numeric slots whose known values are all integers. The first rows rule most others out."""
        slots = np.flatnonzero(~(self.numbers[:100] > np.floor(self.numbers[:100])).any(axis=0))
        for block in iter_row_blocks(len(self.numbers), len(slots)):
            values = self.numbers[block, slots]
            slots = slots[~(values > np.floor(values)).any(axis=0)]
        return slots

    def take_numbers(self, rows: np.ndarray) -> np.ndarray:
        """Return `numbers[rows]`, row-major. `numbers` keeps the frame's layout, which saves a full copy."""
        if self.numbers.flags.f_contiguous:
            return np.ascontiguousarray(self.numbers.T.take(rows, axis=1).T)
        return self.numbers[rows]

    def compute_scales(self) -> np.ndarray:
        """Return each numeric slot's standard deviation, from evenly spaced rows if there are many."""
        sample = self.numbers[:: max(len(self.numbers) // 20_000, 1)]
        deviations, known_counts, _ = _center_columns(sample)
        scales = np.sqrt(np.einsum("ij,ij->j", deviations, deviations) / known_counts)
        for slot in np.flatnonzero(scales == 0) if len(sample) < len(self.numbers) else ():
            scales[slot] = _center_columns(self.numbers[:, [slot]])[0].std()
        return np.where(scales > 0, scales, 1)

    def compute_coordinates(self, rows: np.ndarray, scales: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return the points and codes of `rows`. A missing number is at the mean, and differs in a code."""
        points, _, is_known = _center_columns(self.take_numbers(rows))
        codes = np.hstack([self.codes.take(rows, axis=0), is_known], dtype=np.int32)
        return (points / scales).astype(np.float32), codes[:, (codes != codes[0]).any(axis=0)]


@np.errstate(invalid="ignore")
def _center_columns(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Subtract the column means, with 0 for a missing value.

    Also return each column's count of known values, and their mask for the columns that have missing ones.
    """
    deviations = numbers - numbers[0]  # Makes a constant column exactly 0.
    means, counts = np.einsum("ij->j", deviations) / len(numbers), np.full(numbers.shape[1], len(numbers))
    deviations -= means
    is_incomplete = ~np.isfinite(means)
    values = numbers[:, is_incomplete]
    is_known = np.isfinite(values)
    counts[is_incomplete] = is_known.sum(axis=0).clip(min=1)
    means = np.where(is_known, values, 0).sum(axis=0) / counts[is_incomplete]
    deviations[:, is_incomplete] = np.where(is_known, values - means, 0)
    return deviations, counts, is_known


def check_available_memory(row_count: int, column_count: int) -> None:
    """Raise MemoryError unless `row_count` synthetic rows fit in memory."""
    required = row_count * 8 * (column_count + 3) * _MEMORY_OVERHEAD_FACTOR
    if required > _MAX_UNCHECKED_BYTES and required > (available := get_available_bytes()):
        raise MemoryError(
            f"Adding {row_count:,} rows requires about {required / 2**30:.1f} GB, and "
            f"{available / 2**30:.1f} GB is available. "
            "Lower the repair levels, undersample, or fit a classifier with weights, which add no rows."
        )


def get_available_bytes() -> int:
    """Return the machine's available memory, or less if this process's cgroup or an ancestor has a limit."""
    import psutil

    available = psutil.virtual_memory().available
    lines = _CGROUP_MEMBERSHIP_PATH.read_text().splitlines() if _CGROUP_MEMBERSHIP_PATH.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            *names, cache_key = _CGROUP_FILES[controller]
            for cgroup in Path(path.lstrip("/"), "child").parents:
                directory = _CGROUP_ROOT / controller / cgroup
                with suppress(OSError, ValueError):  # The cgroup is not visible, or its limit is "max".
                    limit, usage = (int((directory / name).read_text()) for name in names)
                    with suppress(OSError, ValueError):
                        words = (directory / "memory.stat").read_text().split()
                        usage -= int(words[words.index(cache_key) + 1])
                    available = min(available, max(limit - usage, 0))
    return available

"""The method "smote": interpolate numbers between two parents, and vote on categories among neighbors."""

from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd

from .resampler import ParentPairs, Resampler, iter_row_blocks


def interpolate_rows(resampler: Resampler, pairs: ParentPairs, rng: np.random.Generator) -> pd.DataFrame:
    """Make one row between each pair of parents.

    Protected columns come from the first parent. Dates, and numbers that a float cannot represent exactly,
    come from the nearer parent.
    """
    table, donors = resampler.table, {}
    slots_by_dtype: dict[Any, list[int]] = defaultdict(list)
    for slot, index in enumerate(table.numeric_indices):
        is_protected_object = index in resampler.protected_indices and table.dtypes[index].kind == "O"
        if table.is_interpolable[slot] and not is_protected_object:
            slots_by_dtype[table.dtypes[index]].append(slot)
        else:
            donors[index] = resampler.select_donors(index, pairs, pairs.fractions > 0.5)
    donors_by_cell = [
        (_find_majority_donors(table.codes, rows, neighbors), order)
        for rows, neighbors, order in pairs.neighborhoods
    ]
    for slot, index in enumerate(table.categorical_indices):
        majority_donors = np.concatenate([rows[slot][order] for rows, order in donors_by_cell])
        donors[index] = pairs.parents[:, 0] if index in resampler.protected_indices else majority_donors

    slot_groups = list(slots_by_dtype.values())
    matrices = _interpolate_numbers(resampler, pairs, slot_groups, dither=rng.random(len(pairs.parents)))
    blocks = [
        ([table.numeric_indices[slot] for slot in slots], pd.DataFrame(matrix, copy=False).astype(dtype))
        for (dtype, slots), matrix in zip(slots_by_dtype.items(), matrices, strict=True)
    ]
    return resampler.assemble_frame(blocks, donors)


@np.errstate(invalid="ignore", over="ignore")
def _interpolate_numbers(
    resampler: Resampler, pairs: ParentPairs, slot_groups: list[list[int]], dither: np.ndarray
) -> list[np.ndarray]:
    """Return a matrix for each group of slots, with the first parent's value where either is missing.

    A row's rounded columns share one `dither`, so that rounding is unbiased and one-hot columns stay one-hot.
    """
    table, indices = resampler.table, resampler.table.numeric_indices
    protected_slots = [slot for slot, index in enumerate(indices) if index in resampler.protected_indices]
    rounded_slots = table.integral_slots
    if resampler.rounding == "none":
        rounded_slots = rounded_slots[[table.dtypes[indices[slot]].kind != "f" for slot in rounded_slots]]
    is_parent = np.bincount(pairs.parents.ravel()) > 0
    numbers, parents = table.take_numbers(np.flatnonzero(is_parent)), (is_parent.cumsum() - 1)[pairs.parents]
    # Frames are column-major, and transposing a block is fast only while it is in the CPU cache.
    outputs = [(np.array(slots), np.empty((len(dither), len(slots)), order="F")) for slots in slot_groups]
    for block in iter_row_blocks(len(dither), len(indices)):
        values, steps = (numbers.take(rows, axis=0) for rows in parents[block].T)
        steps -= values
        steps *= pairs.fractions[block, None]
        steps[~np.isfinite(steps)] = 0
        unrounded = steps[:, rounded_slots]
        steps[:, rounded_slots] = np.copysign(np.floor(np.abs(unrounded) + dither[block, None]), unrounded)
        steps[:, protected_slots] = 0
        values += steps
        for slots, matrix in outputs:
            matrix[block] = values.take(slots, axis=1)
    return [matrix for _, matrix in outputs]


def _find_majority_donors(codes: np.ndarray, rows: np.ndarray, neighbors: np.ndarray) -> np.ndarray:
    """For each column and row, return the nearest of the `neighbors` that has their most frequent category.

    A row with a missing value (a negative code) is its own donor, which preserves the rate of missing values.
    """
    donors = np.empty((codes.shape[1], len(rows)), dtype=np.intp)
    for block in iter_row_blocks(len(rows), codes.shape[1] * neighbors.shape[1]) if codes.size else ():
        all_codes = codes.take(neighbors[block].T, axis=0)  # (n_neighbors, n_rows, n_columns)
        is_known = codes.take(rows[block], axis=0) >= 0
        best_donors = np.broadcast_to(rows[block, None], is_known.shape)
        max_votes = np.zeros(is_known.shape, dtype=np.int16)
        for neighbor, neighbor_codes in zip(neighbors[block].T, all_codes, strict=True):
            votes = (all_codes == neighbor_codes).sum(axis=0, dtype=np.int16)
            is_better = (votes > max_votes) & (neighbor_codes >= 0) & is_known
            best_donors = np.where(is_better, neighbor[:, None], best_donors)
            max_votes = np.where(is_better, votes, max_votes)
        donors[:, block] = best_donors.T
    return donors

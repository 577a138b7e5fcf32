"""Suppress figures so that no linear combination of the published ones describes one to four persons.

Rows are divided into disjoint *cells*, such as groups. A published figure is a sum over a set of cells, which
is given as a mask. Cells are *exposed* if some linear combination of the masks is nonzero only on them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np

from ..fairness.comparisons import ATTRIBUTE, list_partitions
from ..fairness.counts import GroupCounts
from ..fairness.verdict import Verdict
from ..groups import MIN_DISCLOSURE_COUNT

_TOLERANCE = 1e-9
# If more sets of small cells than this remain to be tested, all of them count as exposed.
_MAX_SUBSET_COUNT = 5000


def select_disclosable(
    masks: np.ndarray, person_counts: np.ndarray, published: np.ndarray | None = None
) -> np.ndarray:
    """Mark the `masks`, of shape (figure, cell), that can be published in addition to `published`.

    Earlier masks take precedence. Cells that `published` alone exposes cannot be protected, and are ignored.

    >>> total, cells = np.ones((1, 3), dtype=bool), np.eye(3, dtype=bool)
    >>> select_disclosable(cells, np.array([50, 20, 3]), total).tolist()
    [True, False, False]
    """
    published = masks[:0] if published is None else published
    candidates = np.flatnonzero(~_is_undisclosable(masks @ person_counts))
    person_counts, is_selected = np.ceil(person_counts.round(6)), np.zeros(len(masks), dtype=bool)
    while len(exposed := _find_exposed_cells(published, person_counts)):
        person_counts[exposed] = MIN_DISCLOSURE_COUNT
    batches = [candidates]
    while batches:
        batch = batches.pop()
        if not len(
            _find_exposed_cells(np.vstack([published, masks[is_selected], masks[batch]]), person_counts)
        ):
            is_selected[batch] = True
        elif len(batch) > 1:
            batches += np.array_split(batch, 2)[::-1]
    return is_selected


def _is_undisclosable(person_counts: np.ndarray) -> np.ndarray:
    return (person_counts.round(6) > 0) & (person_counts.round(6) < MIN_DISCLOSURE_COUNT)


def _find_exposed_cells(masks: np.ndarray, person_counts: np.ndarray) -> np.ndarray:
    """Return the indices of some exposed cells with one to four persons in all, if there are any."""
    if not len(masks) or not _is_undisclosable(person_counts).any():
        return np.arange(0)
    # A large cell with its own figure can be subtracted from all others, which keeps the matrix small.
    is_single = (masks.sum(axis=1) == 1) & (masks @ (person_counts >= MIN_DISCLOSURE_COUNT))
    cells = np.flatnonzero((person_counts > 0) & ~masks[is_single].any(axis=0))
    masks = np.vstack([masks[~is_single][:, cells], np.zeros(len(cells), dtype=bool)])
    # Cells that no figure separates are merged.
    _, first, codes = np.unique(np.packbits(masks, axis=0), axis=1, return_index=True, return_inverse=True)
    matrix, sizes = masks[:, first].astype(float), np.bincount(codes, person_counts[cells])
    small = np.flatnonzero(sizes < MIN_DISCLOSURE_COUNT)
    large = np.delete(matrix, small, axis=1)
    # The rows of `residuals` span the combinations that are zero on all large cells.
    residuals = matrix[:, small] - large @ np.linalg.lstsq(large, matrix[:, small], rcond=_TOLERANCE)[0]
    _, singular_values, vectors = np.linalg.svd(residuals, full_matrices=False)
    basis = vectors[singular_values > _TOLERANCE]
    return cells[np.isin(codes, small[_find_small_support(basis, sizes[small])])]


def _find_small_support(basis: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return columns of under five persons that support a vector in the span of the orthonormal `basis`.

    A subset does so if the projection matrix, restricted to it, has the eigenvalue 1.
    """
    leverages = (basis**2).sum(axis=0)
    order = np.argsort(-leverages)[: np.count_nonzero(leverages > _TOLERANCE)]
    projection, leverages, sizes = basis[:, order].T @ basis[:, order], leverages[order], sizes[order]
    subsets = np.arange(len(order))[:, None]
    while 0 < len(subsets) <= _MAX_SUBSET_COUNT:
        deficits = (
            1 - _TOLERANCE - np.linalg.eigvalsh(projection[subsets[..., None], subsets[:, None]])[:, -1:]
        )
        if (deficits <= 0).any():
            return order[subsets[deficits[:, 0] <= 0].ravel()]
        # Each further column has at least one person, and raises the eigenvalue by at most its leverage.
        capacities = MIN_DISCLOSURE_COUNT - 1 - sizes[subsets].sum(axis=1, keepdims=True)
        is_later = np.arange(len(order)) > subsets[:, -1:]
        rows, columns = np.nonzero(is_later & (sizes <= capacities) & (capacities * leverages >= deficits))
        subsets = np.column_stack([subsets[rows], columns])
    return order if len(subsets) else order[:0]


def list_side_masks(counts: GroupCounts) -> dict[str, np.ndarray]:
    """Map each side to its groups, in order of precedence: attributes first, and larger sides first."""
    sides = [
        (partition.kind != ATTRIBUTE, -(mask @ counts.people), side, mask)
        for partition in list_partitions(counts.groups)
        for side, mask in zip(partition.sides, partition.members, strict=True)
    ]
    return {side: mask for *_, side, mask in sorted(sides, key=lambda entry: entry[:2])}


def select_sides(counts: GroupCounts, candidates: Collection[str]) -> set[str]:
    """Return the `candidates` whose figures on the persons in `counts` can be published together."""
    masks = {side: mask for side, mask in list_side_masks(counts).items() if side in candidates}
    matrix = np.array(list(masks.values()), dtype=bool).reshape(-1, len(counts.people))
    if counts.is_estimated:  # Subtraction isolates no persons, because each is in several groups.
        return {side for side, mask in masks.items() if not _is_undisclosable(mask @ counts.people)}
    return set(compress(masks, select_disclosable(matrix, counts.people)))


@dataclass(frozen=True)
class Disclosure:
    """The suppression in the tables of a verdict, whose judged and named sides are always published.

    Attributes
    ----------
    withheld : list of str
        Sides that are large enough to publish, but are suppressed to protect smaller ones.
    is_exposed : bool
        Whether a small group can be derived from the sides that the verdict requires.
    hides_total : bool
        Whether a small group could be derived from the exact overall rate.
    """

    withheld: list[str]
    is_exposed: bool = False
    hides_total: bool = False

    @classmethod
    def from_verdict(cls, verdict: Verdict) -> Self:
        counts = verdict.selection_counts.counts
        if counts.is_estimated or not _is_undisclosable(counts.people).any():
            return cls([])
        total, named_sides = np.ones((1, len(counts.people)), dtype=bool), set[str]()
        for result in verdict.results:
            named_sides |= {result.lowest, result.highest}
        required = {
            side: comparison.partition.members[index]
            for comparison in verdict.comparisons
            for index, side in enumerate(comparison.partition.sides)
            if comparison.people[index] >= MIN_DISCLOSURE_COUNT
            and (comparison.judged[index] or comparison.is_pool[index] or side in named_sides)
        }
        optional = {
            side: mask
            for side, mask in list_side_masks(counts).items()
            if side not in required and round(mask @ counts.people, 6) >= MIN_DISCLOSURE_COUNT
        }
        published = np.vstack([total[:0], *required.values()])
        *is_selected, shows_total = select_disclosable(
            np.vstack([*optional.values(), total]), counts.people, published
        )
        is_exposed = len(_find_exposed_cells(published, counts.people.round())) > 0
        withheld = [side for side, is_safe in zip(optional, is_selected, strict=True) if not is_safe]
        return cls(withheld, is_exposed, is_exposed or not shows_total)

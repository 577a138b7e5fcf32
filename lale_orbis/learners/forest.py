"""Boosted trees as arrays: their evaluation, and the pruning of leaves that describe too few persons.

Evaluation uses bitmasks instead of traversal. For each code of each column, a mask has one bit for each leaf
that remains reachable. The AND of a row's masks leaves one bit for each tree, which is the row's leaf.
"""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from .base import quantize_terms
from .coded_table import ColumnEncoding

TREE_CODE_COUNT = 256  # Trees treat a larger code, which is a rare category, as 0.
_BLOCK_MASK_COUNT = 2**16  # Fits in the CPU cache.
_MIN_KERNEL_WORK = 2e7  # Rows times trees. Below this, loading Numba takes longer than it saves.


def count_tree_codes(encodings: list[ColumnEncoding]) -> np.ndarray:
    return np.array([min(encoding.n_codes, TREE_CODE_COUNT) for encoding in encodings])


@dataclass(eq=False)
class Forest:
    """Trees over codes, padded to one size. Split 0 is the root, and a parent precedes its children.

    Attributes
    ----------
    n_codes : ndarray of shape (n_columns,)
        The number of codes that the trees distinguish. They treat a larger code as 0.
    columns : ndarray of shape (n_trees, n_splits)
        The column that each split reads, or -1 for padding.
    left_codes : ndarray of shape (n_trees, n_splits, 32)
        Bit `code % 8` of byte `code // 8` is set if the code goes left.
    children : ndarray of shape (n_trees, n_splits, 2)
        The left and the right child: the index of a split, or `~index` of a leaf.
    leaf_values : ndarray of shape (n_trees, n_leaves)
        What each leaf adds to the log-odds.
    leaf_shares : ndarray of shape (n_trees, n_leaves)
        The fraction of the training rows in each leaf.
    outputs : ndarray of shape (n_trees,)
        The score to which each tree adds: 0 for two classes, otherwise the class index.
    """

    n_codes: np.ndarray
    columns: np.ndarray
    left_codes: np.ndarray
    children: np.ndarray
    leaf_values: np.ndarray
    leaf_shares: np.ndarray
    outputs: np.ndarray

    NOT_STORED = ("_leaf_masks",)

    @classmethod
    def allocate_trees(cls, n_codes: np.ndarray, outputs: np.ndarray, leaf_count: int) -> Self:
        """Return a forest that is all padding, with one tree for each of `outputs`."""
        split_shape, leaf_shape = (len(outputs), leaf_count - 1), (len(outputs), leaf_count)
        return cls(
            n_codes=n_codes,
            columns=np.full(split_shape, -1, dtype=np.int32),
            left_codes=np.zeros((*split_shape, TREE_CODE_COUNT // 8), dtype=np.uint8),
            children=np.full((*split_shape, 2), -1, dtype=np.int32),
            leaf_values=np.zeros(leaf_shape),
            leaf_shares=np.zeros(leaf_shape),
            outputs=outputs,
        )

    @property
    def used_columns(self) -> list[int]:
        return self._leaf_masks.columns.tolist() if len(self.columns) else []

    def compute_scores(self, codes: np.ndarray, output_count: int) -> np.ndarray:
        """Return the sum of each row's leaf values, of shape (n_rows, output_count)."""
        scores = np.zeros((len(codes), output_count))
        if not len(self.columns):
            return scores
        table = self._leaf_masks
        # The kernel does not check bounds, and these indices may come from a model file.
        if table.columns[-1] >= codes.shape[1] or table.n_codes.min() < 1:
            raise ValueError("The model's trees read columns or codes that the table does not have.")
        if len(codes) * len(table.values) >= _MIN_KERNEL_WORK:
            from .kernels import sum_leaf_values

            bounds = table.outputs.searchsorted(np.arange(output_count + 1))
            sum_leaf_values(
                codes, table.columns, table.n_codes, table.offsets, table.masks, table.values, bounds, scores
            )
            return scores
        output_indicators = (table.outputs[:, None] == np.arange(output_count)).astype(float)
        value_offsets = np.arange(0, table.values.size, table.values.shape[1])
        step = max(_BLOCK_MASK_COUNT // len(table.values), 1)
        for start in range(0, len(codes), step):
            rows = slice(start, start + step)
            scores[rows] = (
                table.values.take(table.find_leaves(codes[rows]) + value_offsets) @ output_indicators
            )
        return scores

    def prune_small_leaves(self, codes: np.ndarray, people: np.ndarray | None, min_count: int) -> None:
        """Remove the leaves that have fewer than `min_count` persons. Monotone trees remain monotone.

        A small leaf is replaced by its sibling, and two small siblings are merged. LightGBM cannot enforce
        this, because it only estimates a leaf's row count, and has no notion of persons.
        """
        people = np.arange(len(codes)) if people is None else people
        max_small_rows = int(np.sort(np.bincount(people))[1 - min_count :].sum())

        def prune_subtree(tree: int, node: int, rows: np.ndarray) -> tuple[int, bool]:
            """Return the node that replaces `node`, and whether it is a small leaf."""
            if node >= 0:
                column = self.columns[tree, node]
                row_codes = np.where(codes[rows, column] < self.n_codes[column], codes[rows, column], 0)
                goes_left = np.unpackbits(self.left_codes[tree, node], bitorder="little").view(bool)[
                    row_codes
                ]
                left, is_left_small = prune_subtree(tree, self.children[tree, node, 0], rows[goes_left])
                right, is_right_small = prune_subtree(tree, self.children[tree, node, 1], rows[~goes_left])
                if not is_left_small and not is_right_small:
                    self.children[tree, node] = left, right
                    return node, False
                self.columns[tree, node], self.children[tree, node], self.left_codes[tree, node] = -1, -1, 0
                node, removed = (right, left) if is_left_small else (left, right)
                if is_left_small and is_right_small:
                    self.leaf_values[tree, ~node] = self.leaf_values[tree, [~left, ~right]].mean()
                self.leaf_values[tree, ~removed] = self.leaf_shares[tree, ~removed] = 0
                if is_left_small != is_right_small:
                    return node, False
            self.leaf_shares[tree, ~node] = len(rows) / len(codes)
            return node, len(rows) <= max_small_rows and len(pd.unique(people[rows])) < min_count

        row_counts = self.leaf_shares * len(codes)
        may_be_small = (row_counts > 0) & (row_counts < max_small_rows + 0.5)
        for tree in np.flatnonzero(may_be_small.any(axis=1)).tolist():
            split_count = np.count_nonzero(self.columns[tree] >= 0)
            if (root := prune_subtree(tree, 0, np.arange(len(codes)))[0]) > 0:
                for array in self.columns, self.children, self.left_codes:
                    array[tree, [0, root]] = array[tree, [root, 0]]
            if 0 < np.count_nonzero(self.columns[tree] >= 0) < split_count:
                prune_subtree(tree, 0, np.arange(len(codes)))  # Counts the removed leaves' rows anew.
        self.leaf_values, has_split = quantize_terms(self.leaf_values), self.columns[:, 0] >= 0
        for field in fields(self)[1:]:
            setattr(self, field.name, getattr(self, field.name)[has_split])

    @cached_property
    def _leaf_masks(self) -> _LeafMasks:
        return _LeafMasks(self)


class _LeafMasks:
    """The bitmasks of a forest. A tree with over 64 leaves has several words, each treated as a tree."""

    def __init__(self, forest: Forest) -> None:
        order = np.argsort(forest.outputs, kind="stable")
        columns, leaf_count = forest.columns[order], forest.leaf_values.shape[1]
        self.columns = np.unique(columns[columns >= 0])
        self.n_codes = forest.n_codes[self.columns]
        self.offsets = np.cumsum(self.n_codes) - self.n_codes

        dtype = np.min_scalar_type(2 ** min(leaf_count, 64) - 1)
        bit_count = 8 * dtype.itemsize
        word_count = -(-leaf_count // bit_count)
        subtrees = _mask_subtrees(forest.children[order], columns >= 0, dtype, word_count)
        masks = np.repeat((subtrees[:, 0, 0] | subtrees[:, 0, 1])[:, None], self.n_codes.sum(), axis=1)
        for split in range(columns.shape[1]):
            trees = np.flatnonzero(columns[:, split] >= 0)
            slots = self.columns.searchsorted(columns[trees, split])
            goes_left = np.unpackbits(
                forest.left_codes[order[trees], split], axis=1, count=self.n_codes.max(), bitorder="little"
            )
            indices, codes = np.nonzero(np.arange(goes_left.shape[1]) < self.n_codes[slots, None])
            # A code that goes left (1) excludes the leaves of the right child (side 1).
            excluded = subtrees[trees[indices], split, goes_left[indices, codes]]
            masks[trees[indices], self.offsets[slots[indices]] + codes] &= ~excluded
        self.masks = np.ascontiguousarray(masks.transpose(1, 0, 2)).reshape(masks.shape[1], -1)

        values = np.zeros((len(columns), word_count * bit_count))
        values[:, :leaf_count] = forest.leaf_values[order]
        # The appended 0 is the value of a word in which no bit remains.
        self.values = np.hstack([values.reshape(-1, bit_count), np.zeros((len(columns) * word_count, 1))])
        self.outputs = np.repeat(forest.outputs[order], word_count)

    def find_leaves(self, codes: np.ndarray) -> np.ndarray:
        """For each row and word, return the index of the remaining bit."""
        codes = codes[:, self.columns]
        indices = np.where(codes < self.n_codes, codes, 0) + self.offsets
        reachable = np.bitwise_and.reduce(self.masks.take(indices.T, axis=0), axis=0)
        return np.bitwise_count(reachable - 1)


def _mask_subtrees(
    children: np.ndarray, is_split: np.ndarray, dtype: np.dtype, word_count: int
) -> np.ndarray:
    """Return the mask of the leaves under each child, of shape (n_trees, n_splits, 2, word_count)."""
    bit_count = 8 * dtype.itemsize
    masks = np.zeros((*children.shape, word_count), dtype=dtype)
    trees, splits, sides = np.nonzero((children < 0) & is_split[:, :, None])
    leaves = ~children[trees, splits, sides]
    masks[trees, splits, sides, leaves // bit_count] = dtype.type(1) << (leaves % bit_count).astype(dtype)
    for split in reversed(range(children.shape[1])):
        trees, sides = np.nonzero(children[:, split] > 0)
        child_masks = masks[trees, children[trees, split, sides]]
        masks[trees, split, sides] = child_masks[:, 0] | child_masks[:, 1]
    return masks

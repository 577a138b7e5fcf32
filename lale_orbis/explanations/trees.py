"""Exact path-dependent Shapley values of a `Forest`, and of scikit-learn's histogram-based boosting.

An unknown column sends a row down both sides of a split, in the proportions of the training rows. A leaf's
value is divided among the columns on its path. Column i receives

    value * (passes[i] - shares[i]) * integral over t from 0 to 1 of
        the product, over the other columns j, of shares[j] + t * (passes[j] - shares[j])

where `passes` says whether the row meets the path's conditions on a column, and `shares` is the fraction of
training rows that did. The result depends only on the bit pattern of `passes`, so it can be tabulated.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy import sparse

from ..learners.base import quantize_terms
from ..learners.forest import TREE_CODE_COUNT, Forest
from ..utils.sklearn_private import get_histogram_trees
from .attributions import Attributions

_MAX_BATCH_LEAF_COUNT = 256
_MAX_TABLE_SIZE = 2**20
_BLOCK_LOOKUP_COUNT = 2**17  # Fits in the CPU cache.
_ALL_CODES_MASK = 2**TREE_CODE_COUNT - 1

# For each column on a leaf's path: the fraction of rows that pass, and the bitmask of the codes that do.
type _LeafPath = dict[int, tuple[float, int]]


@dataclass(frozen=True)
class _LeafBatch:
    """Leaves of one output whose paths have the same number of distinct columns, their `depth`."""

    output: int
    values: np.ndarray  # (n_leaves,)
    columns: np.ndarray  # (n_leaves, depth)
    shares: np.ndarray  # (n_leaves, depth)
    passes_by_code: np.ndarray  # (n_leaves, depth, TREE_CODE_COUNT)

    @classmethod
    def from_paths(cls, output: int, leaves: list[tuple[float, _LeafPath]]) -> Self:
        values, paths = zip(*leaves, strict=True)
        columns = np.array([list(path) for path in paths])
        shares, masks = zip(*(condition for path in paths for condition in path.values()), strict=True)
        packed = b"".join(mask.to_bytes(TREE_CODE_COUNT // 8, "little") for mask in masks)
        passes = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little").reshape(*columns.shape, -1)
        return cls(output, np.array(values), columns, np.reshape(shares, columns.shape), passes)

    @property
    def depth(self) -> int:
        return self.columns.shape[1]

    def compute_shapley_values(self, passes: np.ndarray) -> np.ndarray:
        """Evaluate the formula. `passes` and the result have the shape (depth, n_leaves, n_patterns)."""
        shares = self.shares.T[:, :, None]
        differences = passes - shares
        integral = np.zeros(differences.shape)
        for point, weight in zip(*_get_quadrature((self.depth + 1) // 2), strict=True):
            factors = shares + point * differences
            integral += weight * factors.prod(axis=0) / factors
        return quantize_terms(self.values[:, None] * differences * integral)

    def add_directly(self, codes: np.ndarray, contributions: np.ndarray) -> None:
        """Add to `contributions` by evaluating each row. Both arrays have the shape (n_columns, n_rows)."""
        leaves, slots = np.arange(len(self.values))[:, None], np.arange(self.depth)[:, None, None]
        size = self.columns.size
        column_indicators = sparse.csc_array(
            (np.ones(size), self.columns.T.ravel(), np.arange(size + 1)), (len(contributions), size)
        )
        step = _BLOCK_LOOKUP_COUNT // size + 1
        for start in range(0, codes.shape[1], step):
            rows = slice(start, start + step)
            passes = self.passes_by_code[leaves, slots, codes[:, rows][self.columns.T]]
            values = self.compute_shapley_values(passes).reshape(size, -1)
            contributions[:, rows] += column_indicators @ values

    def add_from_table(self, codes: np.ndarray, contributions: np.ndarray) -> None:
        """Like `add_directly`, but evaluate each possible pattern once, and look up the rows."""
        leaf_count, pattern_count = len(self.values), 2**self.depth
        used_columns, column_indices = np.unique(self.columns, return_inverse=True)
        leaves, slots = np.arange(leaf_count), np.arange(self.depth)
        all_passes = np.arange(pattern_count) >> slots[:, None, None] & 1
        table = np.zeros((leaf_count, pattern_count, len(used_columns)))
        table[leaves, :, column_indices.T] = self.compute_shapley_values(all_passes)
        # For each column and code, the bit that it sets in each leaf's pattern.
        bits = np.zeros(
            (len(used_columns), TREE_CODE_COUNT, leaf_count), np.min_scalar_type(pattern_count - 1)
        )
        bits[column_indices, :, leaves[:, None]] = self.passes_by_code << slots[:, None].astype(bits.dtype)

        step = _BLOCK_LOOKUP_COUNT // leaf_count
        ones, leaf_offsets = np.ones(step * leaf_count), (leaves * pattern_count).astype(np.int32)
        for start in range(0, codes.shape[1], step):
            block = codes[used_columns, start : start + step]
            patterns = bits[0].take(block[0], axis=0)
            for column_bits, column_codes in zip(bits[1:], block[1:], strict=True):
                patterns |= column_bits.take(column_codes, axis=0)
            row_offsets = np.arange(0, patterns.size + 1, leaf_count, dtype=np.int32)
            lookups = sparse.csr_array(
                (ones[: patterns.size], (patterns + leaf_offsets).ravel(), row_offsets),
                (len(patterns), leaf_count * pattern_count),
            )
            sums = lookups @ table.reshape(-1, len(used_columns))
            contributions[used_columns, start : start + step] += sums.T


_BATCH_CACHE: WeakKeyDictionary[Forest, list[_LeafBatch]] = WeakKeyDictionary()


def explain_forest(forest: Forest, codes: np.ndarray, intercept: np.ndarray) -> Attributions:
    """Explain `intercept` plus the forest's scores, for `codes` of shape (n_rows, n_columns)."""
    if forest not in _BATCH_CACHE:
        _BATCH_CACHE[forest] = _batch_leaves(forest)
    tree_codes = np.where(codes < forest.n_codes, codes, 0).T.astype(np.uint8, order="C")
    contributions = np.zeros((len(intercept), *tree_codes.shape))
    for batch in _BATCH_CACHE[forest]:
        pattern_count = 2**batch.depth
        if pattern_count <= len(codes) and pattern_count * batch.columns.size <= _MAX_TABLE_SIZE:
            batch.add_from_table(tree_codes, contributions[batch.output])
        else:
            batch.add_directly(tree_codes, contributions[batch.output])
    tree_means = (forest.leaf_values * forest.leaf_shares).sum(axis=1)
    return Attributions(intercept + np.bincount(forest.outputs, tree_means, len(intercept)), contributions)


def _batch_leaves(forest: Forest) -> list[_LeafBatch]:
    leaves_by_shape = defaultdict(list)
    for tree, output in enumerate(forest.outputs.tolist()):
        for leaf, path in _trace_paths(forest, tree).items():
            leaves_by_shape[output, len(path)].append((forest.leaf_values[tree, leaf], path))
    batches = []
    for (output, depth), leaves in leaves_by_shape.items():
        leaves.sort(key=lambda leaf: sorted(leaf[1]))  # Then each batch reads few columns.
        step = int(np.clip(_MAX_TABLE_SIZE // (depth * 2**depth), 16, _MAX_BATCH_LEAF_COUNT))
        batches += [
            _LeafBatch.from_paths(output, leaves[start : start + step])
            for start in range(0, len(leaves), step)
        ]
    return batches


def _trace_paths(forest: Forest, tree: int) -> dict[int, _LeafPath]:
    """Return the path of each leaf. As in `Forest.children`, a node is a split's index or a leaf's ~index."""
    columns = [column for column in forest.columns[tree].tolist() if column >= 0]
    children = forest.children[tree, : len(columns)].tolist()
    node_shares = {~leaf: share for leaf, share in enumerate(forest.leaf_shares[tree].tolist())}
    for split, (left, right) in reversed(list(enumerate(children))):
        node_shares[split] = node_shares[left] + node_shares[right]
    paths: dict[int, _LeafPath] = {0: {}}
    for split, column in enumerate(columns):
        path = paths.pop(split)
        share, mask = path.get(column, (1.0, _ALL_CODES_MASK))
        left_mask = int.from_bytes(forest.left_codes[tree, split].tobytes(), "little")
        for child, child_mask in zip(children[split], (left_mask, ~left_mask), strict=True):
            child_share = share * node_shares[child] / node_shares[split]
            paths[child] = path | {column: (child_share, mask & child_mask)}
    return {~node: path for node, path in paths.items() if path}


@cache
def _get_quadrature(point_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Gauss-Legendre points and weights on [0, 1], exact below the degree `2 * point_count`."""
    points, weights = leggauss(point_count)
    return (points + 1) / 2, weights / 2


def explain_histogram_boosting(learner: Any, matrix: np.ndarray) -> Attributions:
    """Explain a HistGradientBoostingClassifier as a `Forest` whose bin edges are its split thresholds."""
    trees, baseline = get_histogram_trees(learner)
    splits = np.concatenate([nodes[nodes["is_leaf"] == 0] for nodes in trees])
    edges = [
        np.unique(splits["num_threshold"][splits["feature_idx"] == column])
        for column in range(matrix.shape[1])
    ]
    codes = np.column_stack(
        [1 + edges[column].searchsorted(numbers) for column, numbers in enumerate(matrix.T)]
    )
    codes[np.isnan(matrix)] = 0

    outputs = np.arange(len(trees)) % learner.n_trees_per_iteration_
    forest = Forest.allocate_trees(
        np.full(len(edges), TREE_CODE_COUNT), outputs, max(map(len, trees)) // 2 + 1
    )
    for tree, nodes in enumerate(trees):
        is_leaf = nodes["is_leaf"].astype(bool)
        splits, leaves = nodes[~is_leaf], nodes[is_leaf]
        node_indices = np.where(is_leaf, -is_leaf.cumsum(), (~is_leaf).cumsum() - 1)
        max_left_codes = [
            1 + edges[split["feature_idx"]].searchsorted(split["num_threshold"]) for split in splits
        ]
        goes_left = np.arange(TREE_CODE_COUNT) <= np.array(max_left_codes)[:, None]
        goes_left[:, 0] = splits["missing_go_to_left"]
        forest.columns[tree, : len(splits)] = splits["feature_idx"]
        forest.left_codes[tree, : len(splits)] = np.packbits(goes_left, axis=1, bitorder="little")
        children = np.column_stack([splits["left"], splits["right"]])
        forest.children[tree, : len(splits)] = node_indices[children]
        forest.leaf_values[tree, : len(leaves)] = leaves["value"]
        forest.leaf_shares[tree, : len(leaves)] = leaves["count"] / leaves["count"].sum()
    return explain_forest(forest, codes, baseline)

"""Scores as a base value plus one contribution for each column, and their estimation by permutations.

Starting from a background row, the columns are replaced by those of the explained row in permuted order, and
each change of the score is attributed to its column. Each background row is used with one permutation and its
reverse, which is exact for pairwise interactions.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from ..utils.columns import convert_to_floats

# Relative to the sum of a row's absolute contributions. Rounding in float32 causes about a tenth of it.
_RELATIVE_TOLERANCE = 1e-6
_BLOCK_CELL_COUNT = 2**21
_BLOCK_SCORE_COUNT = 2**16  # Fits in the CPU cache.

type ScoreFunction = Callable[[pd.DataFrame], np.ndarray]


@dataclass(frozen=True)
class Attributions:
    """Each output of each row is its base value plus the sum of the columns' contributions."""

    base_values: np.ndarray  # (n_outputs,): the expected outputs under the background distribution
    contributions: np.ndarray  # (n_outputs, n_columns, n_rows)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.base_values + other.base_values, self.contributions + other.contributions)

    def scale_outputs(self, slope: float, intercept: float = 0.0) -> Self:
        return type(self)(slope * self.base_values + intercept, slope * self.contributions)

    def append_outputs(self, other: Self) -> Self:
        return type(self)(
            np.concatenate([self.base_values, other.base_values]),
            np.concatenate([self.contributions, other.contributions]),
        )

    def expand_classes(self) -> Self:
        """Return one output for each class. A single output of log-odds becomes 0 and itself."""
        return self.scale_outputs(0).append_outputs(self) if len(self.base_values) == 1 else self

    def sum_by_source(self, sources: np.ndarray, column_count: int) -> Self:
        """Sum the contributions of prepared features by their source column, ignoring the source -1."""
        sums = np.zeros((len(self.base_values), column_count, self.contributions.shape[2]))
        for feature in np.flatnonzero(sources >= 0):
            sums[:, sources[feature]] += self.contributions[:, feature]
        return type(self)(self.base_values, sums)

    def adjust_to_scores(self, scores: np.ndarray) -> np.ndarray:
        """Return the single output's contributions, of shape (n_rows, n_columns), which add up to `scores`.

        The residual from rounding or clipping is distributed in proportion to the absolute contributions.
        """
        contributions = self.contributions[0]
        magnitudes = np.abs(contributions)
        magnitudes[:, ~magnitudes.any(axis=0)] = 1
        residuals = scores - self.base_values[0] - sum_sequentially(contributions)
        return (contributions + magnitudes * (residuals / sum_sequentially(magnitudes))).T


def sum_sequentially(terms: np.ndarray) -> np.ndarray:
    """Sum over the first axis. Unlike in `numpy.sum`, the order does not depend on the batch size."""
    result = terms[0].copy()
    for term in terms[1:]:
        result += term
    return result


def zero_rounding_errors(contributions: np.ndarray) -> np.ndarray:
    tolerances = _RELATIVE_TOLERANCE * sum_sequentially(np.abs(contributions).T)
    return np.where(np.abs(contributions) > tolerances[:, None], contributions, 0)


def rank_adverse_columns(contributions: np.ndarray, top: int) -> np.ndarray:
    """Return the indices of each row's `top` lowest contributions, or -1 where they are not negative."""
    order = np.argsort(contributions, axis=1, kind="stable")[:, :top]
    return np.where(np.take_along_axis(zero_rounding_errors(contributions), order, axis=1) < 0, order, -1)


def score_mixed_rows(
    compute_scores: ScoreFunction, background: pd.DataFrame, rows: pd.DataFrame, indices: np.ndarray
) -> np.ndarray:
    """Score rows that mix the cells of two frames.

    `indices` has the shape (n_columns, n_mixed_rows), and refers to `background` followed by `rows`.
    """
    columns = {
        name: _concatenate_columns(background[name], rows[name]).array.take(column_indices)
        for name, column_indices in zip(rows.columns, indices, strict=True)
    }
    return compute_scores(pd.DataFrame(columns, copy=False))


def estimate_permutation_attributions(
    compute_scores: ScoreFunction, rows: pd.DataFrame, background: pd.DataFrame
) -> Attributions:
    """Explain any function of a frame, by evaluating it at every step of every permutation."""
    column_count = rows.shape[1]
    background_indices, permutations = _draw_permutations(len(background), column_count)
    ranks = permutations.argsort(axis=1)
    # The shape is (n_columns, n_permutations, n_steps, 1).
    is_replaced = ranks.T[:, :, None, None] < np.arange(column_count + 1)[:, None]
    contributions = np.empty((column_count, len(rows)))
    step = _BLOCK_CELL_COUNT // is_replaced.size + 1
    for start in range(0, len(rows), step):
        block = rows.iloc[start : start + step]
        row_indices = len(background) + np.arange(len(block))
        indices = np.where(is_replaced, row_indices, background_indices[:, None, None])
        scores = score_mixed_rows(compute_scores, background, block, indices.reshape(column_count, -1))
        changes = np.diff(scores.reshape(indices.shape[1:]), axis=1)
        changes = np.take_along_axis(changes, ranks[:, :, None], axis=1)
        contributions[:, start : start + step] = sum_sequentially(changes) / len(ranks)
    return Attributions(compute_scores(background).mean(keepdims=True), contributions[None])


def estimate_combined_attributions(
    combine_outputs: Callable[[np.ndarray], np.ndarray], outputs: Attributions, background: np.ndarray
) -> Attributions:
    """Explain a function of several outputs from their attributions, without evaluating a learner.

    `combine_outputs` takes the outputs along the first axis. `background` has the contributions of
    background rows to the outputs.
    """
    _, column_count, row_count = outputs.contributions.shape
    background_indices, permutations = _draw_permutations(background.shape[2], column_count)
    permutation_indices = np.arange(len(permutations))
    # The small sample represents only the background's variance. Its mean is known exactly.
    background = background - background.mean(axis=2, keepdims=True)
    background = background[:, :, background_indices, None].astype(np.float32)
    initial_outputs = outputs.base_values.astype(np.float32)[:, None, None] + background.sum(axis=1)
    initial_scores = combine_outputs(initial_outputs)

    contributions = np.empty((column_count, row_count))
    step = _BLOCK_SCORE_COUNT // initial_outputs.size + 1
    for start in range(0, row_count, step):
        block = outputs.contributions[:, :, start : start + step].astype(np.float32, order="C")
        changes = np.empty((len(permutations), *block.shape[1:]), dtype=np.float32)
        current_outputs, scores = initial_outputs.repeat(block.shape[2], axis=2), initial_scores
        for columns in permutations.T:
            current_outputs += block.take(columns, axis=1) - background[:, columns, permutation_indices]
            previous_scores, scores = scores, combine_outputs(current_outputs)
            changes[permutation_indices, columns] = scores - previous_scores
        contributions[:, start : start + step] = sum_sequentially(changes) / len(permutations)
    return Attributions(initial_scores.mean(axis=0, dtype=float), contributions[None])


def _draw_permutations(background_count: int, column_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the background row of each permutation, and the permutations."""
    rng = np.random.default_rng(0)
    permutations = np.array([rng.permutation(column_count) for _ in range(background_count)])
    return np.tile(np.arange(background_count), 2), np.concatenate([permutations, permutations[:, ::-1]])


def _concatenate_columns(background: pd.Series, column: pd.Series) -> pd.Series:
    """Concatenate with a dtype under which the model interprets both parts as before."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        new_categories = background[~background.isin(column.cat.categories)].dropna().unique()
        column = column.cat.add_categories(list(new_categories))
        background = background.astype(object).astype(column.dtype)
    elif background.dtype.kind == "M" and column.dtype != background.dtype:
        seconds = np.concatenate([convert_to_floats(background, "date"), convert_to_floats(column, "date")])
        return pd.Series(pd.to_datetime(seconds, unit="s"))
    return pd.concat([background, column], ignore_index=True)

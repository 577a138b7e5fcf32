"""Compare the outcomes of groups at equal score: calibration, AUC and the regression-adjusted difference."""

from itertools import pairwise

import numpy as np
import pandas as pd

from ..fairness.comparisons import ATTRIBUTE, Partition, list_partitions
from ..fairness.counts import FAVORABLE, KNOWN_OUTCOMES, NO_OUTCOME, Population
from ..fairness.inference import compute_wilson_interval, compute_z_score
from ..groups import MIN_DISCLOSURE_COUNT
from .adjusted import compute_adjusted_gaps
from .disclosure import list_side_masks, select_disclosable, select_sides

_CALIBRATION_BIN_COUNT = 5
# A bin of this size has enough distinct persons even if each has rows in every bin.
_MIN_CALIBRATION_BIN_SIZE = _CALIBRATION_BIN_COUNT * MIN_DISCLOSURE_COUNT
_CALIBRATION_COLUMNS = ["attribute", "group", "bin", "people", "predicted", "observed", "low", "high"]
_GROUP_COLUMNS = ["comparison", "group", "people", "mean_score", "mean_outcome", "auc"]
_DIFFERENCE_COLUMNS = ["against", "unadjusted", "estimate", "low", "high", "p_value"]
_MAX_SPLINE_PIECES, _MIN_SPLINE_PIECE_SIZE = 20, 50


def list_attribute_partitions(population: Population) -> list[Partition]:
    return [part for part in list_partitions(population.counts.groups) if part.kind == ATTRIBUTE]


def compute_bin_edges(
    values: np.ndarray, person_ids: np.ndarray | None, max_bins: int, min_size: int = MIN_DISCLOSURE_COUNT
) -> np.ndarray:
    """Return the inner edges of bins with about equally many persons, and at least `min_size` each.

    >>> compute_bin_edges(np.arange(20), None, max_bins=100)
    array([ 4.5,  9.5, 14.5])
    """
    by_person = values if person_ids is None else pd.Series(values).groupby(person_ids).max().to_numpy()
    distinct_values, sizes = np.unique(by_person, return_counts=True)
    starts = _merge_small_bins(sizes, max(min_size, len(by_person) / max_bins))[1:]
    return (distinct_values[starts - 1] + distinct_values[starts]) / 2


def _merge_small_bins(sizes: np.ndarray, min_size: float) -> np.ndarray:
    """Return the start indices of runs of bins that total `min_size` each. The last takes the remainder."""
    cumulative_sizes = np.cumsum(sizes)
    starts, merged_size = [0], 0
    while (last_index := np.searchsorted(cumulative_sizes, merged_size + min_size)) < len(sizes):
        merged_size = cumulative_sizes[last_index]
        if cumulative_sizes[-1] - merged_size < min_size:
            break
        starts.append(int(last_index) + 1)
    return np.array(starts)


def _encode_outcomes(population: Population, amounts: np.ndarray | None) -> np.ndarray:
    """Return `amounts`, or else outcomes of 0 or 1. A row without an outcome or a weight gets NaN."""
    if amounts is None:
        amounts = np.where(population.outcomes == NO_OUTCOME, np.nan, population.outcomes)
    return np.where(population.row_weights > 0, amounts, np.nan)


def compute_calibration_table(
    population: Population,
    scores: np.ndarray,
    confidence: float,
    amounts: np.ndarray | None = None,
    max_bins: int = _CALIBRATION_BIN_COUNT,
) -> pd.DataFrame:
    """Compare each group's mean score, `predicted`, with its `observed` favorable rate or mean of `amounts`.

    Bin 0 is the whole group. The others are quantiles of `scores` over all rows, merged where the group has
    few persons. `low` and `high` are one-sided bounds on `observed`. Rows that would expose a few persons by
    subtraction are omitted.
    """
    outcomes = _encode_outcomes(population, amounts)
    if not len(rows := np.flatnonzero(~np.isnan(outcomes))):
        return pd.DataFrame(columns=_CALIBRATION_COLUMNS)
    labeled = population if len(rows) == len(population) else population.take(rows)
    scores, summands = scores[rows], np.array([scores[rows], outcomes[rows], outcomes[rows] ** 2])
    total_sums, z_score = _sum_by_group(labeled, summands), compute_z_score(confidence)
    bin_sums = total_sums[None]
    if max_bins > 1:
        bin_indices = np.searchsorted(compute_bin_edges(scores, labeled.people, max_bins), scores)
        bin_rows = pd.Series(scores).groupby(bin_indices).indices.values()
        bin_sums = np.array([_sum_by_group(labeled.take(rows), summands[:, rows]) for rows in bin_rows])

    attributes = list_attribute_partitions(labeled)
    sides = select_sides(labeled.counts, [side for attribute in attributes for side in attribute.sides])
    table, masks = [], []
    for attribute in attributes:
        for group, members in zip(attribute.sides, attribute.members, strict=True):
            if group not in sides or not total_sums[1] @ members:
                continue
            bins = bin_sums @ members
            bounds = [*_merge_small_bins(bins[:, 0], _MIN_CALIBRATION_BIN_SIZE), len(bins)]
            spans = [(0, len(bins)), *(pairwise(bounds) if len(bounds) > 2 else [])]
            for index, (start, stop) in enumerate(spans):
                sums = bins[start:stop].sum(axis=0) if index else total_sums @ members
                table.append([attribute.name, group, index, *_summarize_bin(sums, amounts is None, z_score)])
                masks.append(np.outer(np.isin(range(len(bins) + 1), range(start, stop)), members).ravel())
    # The last cell of each group holds its persons without an outcome.
    person_counts = np.vstack([bin_sums[:, 0], population.counts.people - labeled.counts.people])
    frame = pd.DataFrame(table, columns=_CALIBRATION_COLUMNS)
    return _suppress_bins(frame, np.array(masks), person_counts, population) if table else frame


def _summarize_bin(sums: np.ndarray, is_rate: bool, z_score: float) -> list:
    """Convert `_sum_by_group` to the person count, the mean score, and the mean outcome with its bounds."""
    person_count, weight, squared_weights = sums[:3]
    (predicted, mean, mean_square), size = sums[3:] / weight, weight**2 / squared_weights
    if is_rate:
        return [round(person_count), predicted, *compute_wilson_interval(min(mean, 1), size, z_score)]
    margin = z_score * np.sqrt(max(mean_square - mean**2, 0) / max(size - 1, 1))
    return [round(person_count), predicted, mean, mean - margin, mean + margin]


def _suppress_bins(
    table: pd.DataFrame, masks: np.ndarray, person_counts: np.ndarray, population: Population
) -> pd.DataFrame:
    """Drop the rows whose `masks` expose cells of `person_counts`, which has shape (bin, group)."""
    if population.counts.is_estimated:
        return table
    order = np.lexsort([-table.people, table.bin > 0])
    order = order[select_disclosable(masks[order], person_counts.ravel())]
    # An audit also publishes each side's mean score over the rows with and without an outcome.
    sides = np.array(list(list_side_masks(population.counts).values()))
    published = np.tile(sides[sides @ population.counts.people >= MIN_DISCLOSURE_COUNT], len(person_counts))
    table.loc[order[~select_disclosable(masks[order], person_counts.ravel(), published)], "predicted"] = (
        np.nan
    )
    return table.loc[np.sort(order)].reset_index(drop=True)


def _sum_by_group(population: Population, summands: np.ndarray) -> np.ndarray:
    """Sum by group: persons, weights, squared weights, and each of `summands` with weights."""
    counts = population.counts
    totals = [population.count_selected(values).selected for values in summands]
    return np.array([counts.people, *np.sum([counts.weight, counts.squared_weights, *totals], axis=2)])


def compare_outcomes_at_equal_score(
    population: Population,
    scores: np.ndarray,
    confidence: float,
    amounts: np.ndarray | None = None,
    lower_is_better: bool | None = False,
) -> pd.DataFrame:
    """Return each group's mean score, mean outcome and AUC, and its difference in outcome at equal score.

    The difference is a least-squares adjusted gap that controls for a linear spline of the score. The outcome
    is `amounts`, or else 1 for a favorable one. `confidence` is two-sided.
    """
    new_names = {"attribute": "comparison", "predicted": "mean_score", "observed": "mean_outcome"}
    table = compute_calibration_table(population, scores, 0.5, amounts, max_bins=1).rename(columns=new_names)
    members, oriented_scores = list_side_masks(population.counts), -scores if lower_is_better else scores
    table["auc"] = [compute_auc(population, oriented_scores, members[group]) for group in table.group]

    knots = compute_bin_edges(scores, population.people, _MAX_SPLINE_PIECES, _MIN_SPLINE_PIECE_SIZE)
    pieces = scores.clip(np.append(-np.inf, knots)[:, None], np.append(knots, np.inf)[:, None])
    spline, outcomes = pd.DataFrame(pieces.T, copy=False), _encode_outcomes(population, amounts)
    gaps = compute_adjusted_gaps(population, outcomes, spline, confidence).table
    differences = gaps.loc[gaps.against.isin(table.group), ["comparison", "group", *_DIFFERENCE_COLUMNS]]
    return table[_GROUP_COLUMNS].merge(differences, how="left")


def compute_auc(population: Population, scores: np.ndarray, members: np.ndarray | None = None) -> float:
    """Return the AUC in the groups that `members` marks, or NaN if an outcome has too few persons."""
    from sklearn.metrics import roc_auc_score

    groups = population.groups
    members = np.ones(len(groups), dtype=bool) if members is None else members
    if (members @ population.counts.people_by_outcome)[KNOWN_OUTCOMES].round(6).min() < MIN_DISCLOSURE_COUNT:
        return np.nan
    weights = population.row_weights * compute_membership(population, members)
    rows = (weights > 0) & (population.outcomes != NO_OUTCOME) & ~np.isnan(scores)
    is_favorable = population.outcomes[rows] == FAVORABLE
    if is_favorable.all() or not is_favorable.any():
        return np.nan
    return float(roc_auc_score(is_favorable, scores[rows], sample_weight=weights[rows]))


def compute_membership(population: Population, members: np.ndarray) -> np.ndarray:
    """Return each row's probability of being in one of the groups that `members` marks."""
    if (membership := population.groups.membership) is None:
        return members[population.groups.codes]
    return (members[membership.codes] * membership.probabilities).sum(axis=1)

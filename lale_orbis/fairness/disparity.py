"""The single-number disparity measures of Lale and of the ORBIS paper.

They compare one unprivileged side with one privileged side, and have no confidence interval. For an
attribute without a reference group, they compare its lowest rate with its highest.
"""

import numpy as np

from ..groups import MIN_GROUP_SIZE
from .comparisons import CORNER, Partition, partition_by_attribute, partition_by_corner
from .counts import ALL_OUTCOMES, GroupCounts, SelectionCounts, compute_ratio


def list_paper_partitions(
    counts: GroupCounts, outcome_mask: np.ndarray = ALL_OUTCOMES, as_lale: bool = False
) -> list[Partition]:
    """List the corner, and each attribute that has no reference group without its small sides."""
    groups, partitions = counts.groups, []
    for index, attribute in enumerate(groups.attributes):
        if not attribute.has_reference:
            row_counts = partition_by_attribute(groups, index).members @ counts.rows @ outcome_mask
            is_large = row_counts >= MIN_GROUP_SIZE
            levels = np.flatnonzero(is_large if is_large.sum() > 1 else row_counts > 0)
            partitions.append(partition_by_attribute(groups, index, levels))
    has_reference = len(partitions) < len(groups.attributes)
    return [partition_by_corner(groups, as_lale), *partitions] if has_reference else partitions


def _compute_rate_pairs(
    selection_counts: SelectionCounts, outcome_mask: np.ndarray, as_lale: bool
) -> np.ndarray:
    """Compute the two compared rates of each partition, with shape (partition, ..., 2)."""
    counts, rate_pairs = selection_counts.counts, []
    for partition in list_paper_partitions(counts, outcome_mask, as_lale):
        members = partition.members.T
        selected = selection_counts.selected @ outcome_mask @ members
        rates = compute_ratio(selected, counts.weight @ outcome_mask @ members)
        if len(partition.sides) < 2:
            rates = np.full((*rates.shape[:-1], 2), np.nan)
        elif partition.kind != CORNER:
            rates = np.stack([rates.min(axis=-1), rates.max(axis=-1)], axis=-1)
        rate_pairs.append(rates)
    return np.array(rate_pairs)


def compute_disparate_impact(
    selection_counts: SelectionCounts, *, symmetric: bool, as_lale: bool = True
) -> np.ndarray:
    """Compute the ratio of the selection rates. It is NaN if a side is empty or no row is selected."""
    rates = _compute_rate_pairs(selection_counts, ALL_OUTCOMES, as_lale)
    if symmetric or len(rates) > 1:
        if any(attribute.is_one_sided for attribute in selection_counts.counts.groups.attributes):
            rates[0, ..., 1] = rates[0].max(axis=-1)  # a lower reference side counts as parity
        rates.sort(axis=-1)
    return compute_ratio(rates[..., 0], rates[..., 1]).min(axis=0)


def compute_finite_impact(selection_counts: SelectionCounts) -> np.ndarray:
    """Compute the blends' symmetric disparate impact: 1 if no row is selected, and 0 if it is undefined."""
    ratio = compute_disparate_impact(selection_counts, symmetric=True, as_lale=False)
    return np.where(selection_counts.favorable_rate == 0, 1, np.nan_to_num(ratio))


def compute_rate_difference(selection_counts: SelectionCounts, *outcome_masks: np.ndarray) -> float:
    """Compute the widest unprivileged-minus-privileged difference, averaged over `outcome_masks`."""
    rate_pairs = [_compute_rate_pairs(selection_counts, mask, as_lale=True) for mask in outcome_masks]
    unprivileged, privileged = np.mean(rate_pairs, axis=0).T
    differences = unprivileged - privileged
    return differences[np.abs(differences).argmax()]

"""Encode each row's protected group, outcome, person and time, and split rows accordingly."""

from ..utils.validation import MIN_DISCLOSURE_COUNT
from .attributes import MONITORED, REFERENCE, UNKNOWN
from .matching import compute_favorable_mask
from .membership import MIN_GROUP_SIZE, Groups

__all__ = [
    "MIN_DISCLOSURE_COUNT",
    "MIN_GROUP_SIZE",
    "MONITORED",
    "REFERENCE",
    "UNKNOWN",
    "Groups",
    "compute_favorable_mask",
]

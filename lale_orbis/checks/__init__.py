"""Detect columns and rows that need special treatment: identifiers, leaks, proxies, dates and duplicates."""

from ..groups.persons import find_copies
from .associations import ColumnAssociation, find_proxies
from .attribute_leakage import find_geography, find_giveaways
from .calendar import find_calendar_columns
from .identifiers import is_measurement
from .person_detection import PersonDetection, detect_persons, find_person
from .screening import ColumnChecks, ColumnScreening, check_columns, screen_columns
from .synthetic_rows import find_repair_mark

__all__ = [
    "ColumnAssociation",
    "ColumnChecks",
    "ColumnScreening",
    "PersonDetection",
    "check_columns",
    "detect_persons",
    "find_calendar_columns",
    "find_copies",
    "find_geography",
    "find_giveaways",
    "find_person",
    "find_proxies",
    "find_repair_mark",
    "is_measurement",
    "screen_columns",
]

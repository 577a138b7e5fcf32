"""Training samples of the large tables, with the remaining rows as the test set."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import balanced_accuracy_score, precision_score

from lale_orbis import datasets
from lale_orbis.groups import REFERENCE, UNKNOWN, Groups, compute_favorable_mask

from .runner import derive_seed

LARGE_TABLES = ["adult", "bank", "default_credit", "meps19", "meps20", "diabetes", "loans"]
# Tables with three to six groups: the source table and its protected attributes.
MULTI_GROUP_TABLES = {
    "adult_by_race": ("adult", [{"feature": "race"}]),
    "adult_by_sex_and_age": (
        "adult",
        [{"feature": "sex"}, {"feature": "age", "reference_group": [[40, 200]]}],
    ),
    "bank_by_marital_status": ("bank", [{"feature": "V3"}]),
    "meps19_by_race_and_sex": ("meps19", [{"feature": "RACE"}, {"feature": "SEX"}]),
    "loans_by_ethnicity": ("loans", [{"feature": "ethnicity"}]),
}
QUICK_TABLE = "small_loans"
THRESHOLD = 0.8
MIN_GROUP_SHARE = 0.02
_LOAN_ROW_COUNTS = {"loans": 100_000, QUICK_TABLE: 6_000}


def get_group_levels(X: pd.DataFrame, attribute: dict) -> np.ndarray:
    groups = Groups.of(X, [attribute], pool_others=True)
    return groups.levels[groups.codes, 0]


def add_monitored_groups(X: pd.DataFrame, info: dict[str, Any]) -> dict[str, Any]:
    """Return `info` with explicit monitored groups: all values outside the reference group."""

    def add_monitored_group(attribute: dict) -> dict:
        splits_in_two = any(isinstance(entry, list) for entry in attribute["reference_group"])
        if splits_in_two or "monitored_group" in attribute:
            return attribute
        others = X[attribute["feature"]][~np.isin(get_group_levels(X, attribute), [REFERENCE, UNKNOWN])]
        return attribute | {"monitored_group": sorted(others.unique().tolist(), key=str)}

    return info | {"protected_attributes": list(map(add_monitored_group, info["protected_attributes"]))}


@dataclass(frozen=True)
class Rows:
    """In `y`, 1 is favorable. `group` has a code for each row; of two groups, 1 is the reference."""

    X: pd.DataFrame
    y: np.ndarray
    group: np.ndarray
    people: np.ndarray | None = None

    def take(self, mask: np.ndarray) -> Rows:
        people = None if self.people is None else self.people[mask]
        return Rows(self.X[mask].reset_index(drop=True), self.y[mask], self.group[mask], people)

    def compute_scores(self, decisions: Any) -> dict[str, float]:
        """Score `decisions` independently of any contender. With no row selected, the ratio is 0."""
        decisions = np.asarray(decisions, dtype=int)
        sizes = np.bincount(self.group)
        is_compared = (sizes >= MIN_GROUP_SHARE * len(decisions)) | (len(sizes) == 2)
        rates = np.bincount(self.group, decisions)[is_compared] / sizes[is_compared]
        return {
            "balanced_accuracy": balanced_accuracy_score(self.y, decisions),
            "precision": precision_score(self.y, decisions, zero_division=0),
            "ratio": rates.min() / rates.max() if rates.any() else 0.0,
            "favorable_rate": decisions.mean(),
        }


@dataclass(frozen=True)
class Sample:
    train: Rows
    test: Rows
    info: dict[str, Any]
    seed: int

    @property
    def protected(self) -> str:
        return self.info["protected_attributes"][0]["feature"]


@cache
def _load_rows(name: str) -> tuple[Rows, dict[str, Any]]:
    """Load the rows whose group is known. A table not in `MULTI_GROUP_TABLES` has two groups."""
    source, attributes = MULTI_GROUP_TABLES.get(name, (name, None))
    X, y, info = (
        datasets.make_loans(_LOAN_ROW_COUNTS[source]) if source in _LOAN_ROW_COUNTS else datasets.load(source)
    )
    people = None if source in _LOAN_ROW_COUNTS else datasets.people(source)
    if attributes is None:
        attributes = add_monitored_groups(X, info)["protected_attributes"][:1]
        levels = get_group_levels(X, attributes[0])
        group, is_known = (levels == REFERENCE).astype(int), levels != UNKNOWN
    else:
        groups = Groups.of(X, attributes)
        group, is_known = groups.codes, groups.compared[groups.codes]
    favorable = compute_favorable_mask(y, info["favorable_labels"]).astype(int)
    rows = Rows(X, favorable, group, None if people is None else people.to_numpy())
    return rows.take(is_known), {"favorable_labels": [1], "protected_attributes": attributes}


def draw_sample(name: str, n_rows: int, sample_index: int) -> Sample:
    """Split by person, with up to `n_rows` training rows and at most two thirds of the table."""
    rows, info = _load_rows(name)
    seed = derive_seed(name, n_rows, sample_index)
    person = np.arange(len(rows.y)) if rows.people is None else pd.factorize(rows.people)[0]
    order = np.random.default_rng(seed).permutation(person.max() + 1)
    is_within_size = np.bincount(person)[order].cumsum() <= min(n_rows, len(person) * 2 // 3)
    is_training = np.isin(person, order[is_within_size])
    return Sample(rows.take(is_training), rows.take(~is_training), info, seed)

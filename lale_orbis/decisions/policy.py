"""The policy around a model's scores: eligibility rules, row costs, quotas and the shares that are fair."""

import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import pandas as pd

from ..fairness.constraints import SelectionRate
from ..fairness.counts import INELIGIBLE_SCORE
from ..fairness.verdict import MET, Verdict
from ..groups.matching import check_entries, describe_entries, is_range, match_entries
from ..utils.columns import compute_category_codes, normalize_category
from ..utils.errors import Parameter, ParameterError
from ..utils.validation import convert_to_series, format_values, get_column_index
from .evaluator import CandidateMeasures

_MAX_COST = 1e30  # Expected costs are summed in single precision.
_BOOLEAN_SYNONYMS = {"true": "1", "false": "0", "1": "true", "0": "false"}


class QuotaWarning(UserWarning):
    """A quota exceeds the eligible rows, so all of those are selected and the rest of it stays unfilled."""


@dataclass(frozen=True)
class EligibilityRule:
    """A row passes if its `feature` matches any of `values`: literals and inclusive ranges."""

    feature: Hashable
    values: list

    def describe(self) -> str:
        return f"{self.feature} is {describe_entries(self.values)[0]}"

    @property
    def float32_aliases(self) -> dict[float, float]:
        """Map each fractional bound's float32 value to its decimal, such as 0.10000000149 to 0.1.

        A value at a bound then gets one decision, whatever its precision.
        """
        bounds = [
            bound for entry in filter(is_range, self.values) for bound in entry if isinstance(bound, float)
        ]
        singles = np.array([bound for bound in bounds if abs(bound) < 2**24], dtype=np.float32)
        return {float(single): float(str(single)) for single in singles if not single.is_integer()}

    @property
    def literal_keys(self) -> set[str]:
        """The normalized spellings of the literals. True is also 1, and False is 0."""
        keys = {normalize_category(entry) for entry in self.values if not is_range(entry)}
        return keys | {_BOOLEAN_SYNONYMS.get(key, key) for key in keys}

    def find_passing_rows(self, frame: pd.DataFrame) -> np.ndarray:
        """Return a mask. A missing value fails, and text matches in any letter case."""
        column, is_passing = frame[self.feature], np.zeros(len(frame), dtype=bool)
        ranges = [entry for entry in self.values if is_range(entry) and isinstance(entry[0], Real)]
        if ranges:
            numbers = self._convert_to_numbers(column)
            for low, high in ranges:
                is_passing |= (numbers >= low) & (numbers <= high)
        if others := [entry for entry in self.values if entry not in ranges]:
            (codes, values), keys = compute_category_codes(column), self.literal_keys
            is_match = np.array([normalize_category(value) in keys for value in values], dtype=bool)
            if date_ranges := list(filter(is_range, others)):
                is_match |= match_entries(values, date_ranges)
            is_passing |= np.append(is_match, False)[codes]
        return is_passing

    def _convert_to_numbers(self, column: pd.Series) -> np.ndarray:
        if column.dtype.kind not in "iufb":
            try:
                column = pd.to_numeric(column.astype(object).replace(r"^\s*$", np.nan, regex=True))
            except ValueError, TypeError:
                raise ValueError(
                    f"The eligibility rule {self.describe()!r} needs numbers, but column {self.feature!r} "
                    "has other values. Convert them, or list the eligible values."
                ) from None
        numbers = column.to_numpy(float, na_value=np.nan)
        for single, decimal in self.float32_aliases.items():
            numbers = np.where(numbers == single, decimal, numbers)
        return numbers


@dataclass(frozen=True)
class DecisionPolicy:
    """What decides besides the model: `eligibility` rules, and whether it was fitted for row costs."""

    eligibility: tuple[EligibilityRule, ...] = ()
    has_row_costs: bool = False

    @classmethod
    def from_parameters(
        cls, eligibility: list[dict] | None, frame: pd.DataFrame, protected: list[int], has_row_costs: bool
    ) -> Self:
        """Validate the rules against the training rows. `protected` has column indices."""
        rules = []
        for entry in eligibility or ():
            index = get_column_index(frame, entry["feature"])
            name = frame.columns.tolist()[index]
            if index in protected:
                raise ParameterError(
                    Parameter("eligibility"),
                    f" has a rule on the protected column {name!r}, which decisions must not read. "
                    "Remove the rule, or filter those rows out of the table.",
                )
            check_entries(entry["values"], f"The eligibility rule for {name!r}")
            rules.append(EligibilityRule(name, list(entry["values"])))
        policy = cls(tuple(rules), has_row_costs)
        if (failures := policy.find_failures(frame)).any(axis=1).all():
            failed_rules = [rule for rule, fails in zip(rules, failures.all(axis=0), strict=True) if fails]
            descriptions = format_values([rule.describe() for rule in failed_rules or rules])
            raise ParameterError(
                "No row passes ", Parameter("eligibility"), f": {descriptions}. Check the values and units."
            )
        return policy

    def find_failures(self, frame: pd.DataFrame) -> np.ndarray:
        """Return a mask with shape (row, rule)."""
        masks = [~rule.find_passing_rows(frame) for rule in self.eligibility]
        return np.array(masks, dtype=bool).reshape(len(masks), len(frame)).T

    def apply_eligibility(self, scores: np.ndarray, frame: pd.DataFrame) -> np.ndarray:
        """Give each row that fails a rule the score `INELIGIBLE_SCORE`."""
        if not self.eligibility:
            return scores
        return np.where(self.find_failures(frame).any(axis=1), INELIGIBLE_SCORE, scores)


def check_sample_costs(sample_costs: Any, X: Any) -> np.ndarray | None:
    """Validate `sample_costs`, and return it as floats with shape (row, 2), or None."""
    if sample_costs is None:
        return None
    if np.ndim(sample_costs) != 2 or np.shape(sample_costs)[1] != 2:
        raise ParameterError(
            Parameter("sample_costs"),
            f" has the shape {np.shape(sample_costs)}. Give each row two numbers: the cost of a wrong "
            "favorable decision, then that of a wrong unfavorable one.",
        )
    frame = sample_costs if isinstance(sample_costs, pd.DataFrame) else pd.DataFrame(np.array(sample_costs))
    columns = []
    for name, column in frame.items():
        values = column if frame is sample_costs else column.to_numpy()  # only a frame's index must match
        numbers = pd.to_numeric(
            convert_to_series(values, X, "sample_costs", require_complete=False), "coerce"
        )
        columns.append(costs := numbers.to_numpy(float, na_value=np.nan))
        invalid_count = np.count_nonzero(~((costs >= 0) & (costs <= _MAX_COST)))
        if invalid_count or not costs.any():
            problem = (
                f"negative, missing, too large or no number in {invalid_count:,} rows"
                if invalid_count
                else "all 0"
            )
            raise ParameterError(
                Parameter("sample_costs"),
                f" is {problem} (column {name!r}). Give each row a cost from 0 to {_MAX_COST:g}.",
            )
    return np.column_stack(columns)


def revise_fair_shares(
    fair_shares: list[list[float]], cross_validated: Verdict, pooled: Verdict
) -> list[list[float]]:
    """Update a rule's fair shares after held-out rows turned the verdict `cross_validated` into `pooled`."""
    if pooled.status == MET:
        return add_own_share(fair_shares, pooled)
    # If the status changed, the held-out rows contradict the rows from which the shares were computed.
    return fair_shares if pooled.status == cross_validated.status else []


def find_fair_shares(candidates: CandidateMeasures) -> list[list[float]]:
    """Find the ranges of the favorable rate in which every threshold of one rule is "met"."""
    order = np.argsort(candidates["favorable_rate"], kind="stable")
    rates = candidates["favorable_rate"][order]
    is_fair = (candidates["is_satisfied"] & ~candidates["is_violated"])[order]
    starts, stops = np.flatnonzero(np.diff(np.r_[False, is_fair, False])).reshape(-1, 2).T
    ranges = np.column_stack([rates[starts], rates[stops - 1]])
    return ranges[ranges[:, 0] < ranges[:, 1]].tolist()


def add_own_share(fair_shares: list[list[float]], verdict: Verdict) -> list[list[float]]:
    """Add the range in which a rule's own favorable rate falls on new rows, and merge overlapping ranges."""
    rate = verdict.goal.selection_rate
    share = float(verdict.selection_counts.favorable_rate) if rate is None else rate.share
    tolerance = SelectionRate.TOLERANCE * min(share, 1 - share)
    merged: list[list[float]] = []
    for low, high in sorted([*fair_shares, [share - tolerance, share + tolerance]]):
        if merged and low <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], high)
        else:
            merged.append([low, high])
    return merged


def select_top_k(
    scores: np.ndarray, top: Any, fair_shares: list[list[float]], segments: pd.Series | None = None
) -> np.ndarray:
    """Return a mask of the `top` highest eligible scores, in each of the `segments` if they are given.

    A total outside `fair_shares` raises a ParameterError. Ties are broken by a fixed random permutation,
    because the rows may be sorted by group.
    """
    row_count, top = len(scores), top.to_dict() if isinstance(top, pd.Series) else top
    if isinstance(top, Mapping) and segments is None:
        raise ParameterError(
            Parameter("top"), " has a quota for each segment, so it needs ", Parameter("by"), "."
        )
    codes, names = pd.factorize(pd.Series(np.zeros(row_count, np.intp)) if segments is None else segments)
    if segments is not None and (missing_count := np.count_nonzero(codes < 0)):
        raise ParameterError(
            Parameter("by", segments.name),
            f" is missing in {missing_count:,} rows. Give each row a segment, or remove those rows.",
        )
    quotas: list = [top.get(name) if isinstance(top, Mapping) else top for name in names]
    for name, quota in zip(names, quotas, strict=True):
        if isinstance(top, Mapping) and not (isinstance(quota, Integral) and int(quota) >= 0):
            raise ParameterError(Parameter("top"), f" needs a whole number for the segment {name!r}.")
    if not isinstance(top, Mapping) and not (isinstance(top, Integral) and 0 < int(top) <= row_count):
        raise ParameterError(
            Parameter("top", top), f" must be a whole number from 1 to the {row_count:,} rows."
        )
    sizes = np.bincount(codes, minlength=len(names))
    counts = np.minimum(quotas, np.bincount(codes[scores != INELIGIBLE_SCORE], minlength=len(names)))
    _check_fair_share(int(counts.sum()), row_count, top, fair_shares)
    if (is_short := counts < quotas).any():
        where = (
            ""
            if segments is None
            else f" in {is_short.sum():,} segment(s) ({format_values(names[is_short])})"
        )
        warnings.warn(
            f"The eligible rows are fewer than the quota{where}, so all of them are selected. "
            f"That fills {counts.sum():,} of {sum(quotas):,}.",
            QuotaWarning,
            stacklevel=3,
        )
    order = np.empty(row_count, dtype=np.intp)
    order[np.random.default_rng(0).permutation(row_count)] = np.arange(row_count)
    segment_keys = codes.astype(np.min_scalar_type(len(names)))  # NumPy sorts short integers in linear time
    for keys in np.where(scores == INELIGIBLE_SCORE, np.inf, -scores), segment_keys:
        order = order[np.argsort(keys[order], kind="stable")]
    is_selected = np.empty(row_count, dtype=bool)
    is_selected[order] = np.arange(row_count) < np.repeat(sizes.cumsum() - sizes + counts, sizes)
    return is_selected


def _check_fair_share(count: int, row_count: int, top: Any, fair_shares: list[list[float]]) -> None:
    # Each range is rounded to the nearest whole rows.
    ranges = [(np.ceil(low * row_count - 0.5), np.floor(high * row_count + 0.5)) for low, high in fair_shares]
    if not any(min_count <= count <= max_count for min_count, max_count in ranges):
        listed_ranges = " or ".join(f"{low:,.0f} to {high:,.0f}" for low, high in ranges)
        remedy = f"Select {listed_ranges} of these rows in total, or search" if ranges else "Search"
        raise ParameterError(
            Parameter("top") if isinstance(top, Mapping) else Parameter("top", top),
            f" selects {count / row_count:.1%} of the rows, ",
            "and the model was not shown to be fair at that share. ",
            f"{remedy} again with ",
            Parameter("selection_rate", round(count / row_count, 4)),
            ".",
        )

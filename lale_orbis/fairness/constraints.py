"""Constraints on decisions: the fairness criteria, and a fixed selection rate.

All criteria use one internal scale, *fairness*, on which 1 is parity and lower is worse. It is the ratio of
two rates, or 1 minus their gap. Users read the *measure*, which is the ratio or the gap itself.

The Wilson intervals of two rates are combined by the method of variance estimates recovery (MOVER).

To add a criterion, subclass `RatioConstraint` or `GapConstraint` and set `name`. Every estimator and `audit`
then accept that name as `constraint`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..utils.schemas import register_choice
from .counts import ALL_OUTCOMES, ONLY_FAVORABLE, ONLY_UNFAVORABLE, compute_ratio
from .inference import RateInterval

RATE_OUTCOMES = {
    "favorable_rate": ALL_OUTCOMES,
    "true_positive_rate": ONLY_FAVORABLE,
    "false_positive_rate": ONLY_UNFAVORABLE,
}
CONSTRAINTS: dict[str, type[Constraint]] = {}
# Prevents rounding error from failing a ratio that equals the threshold.
_EPSILON = 1e-12


def register_subclass(registry: dict[str, Any], subclass: Any) -> None:
    """Add `subclass` under its `name`. Raise a TypeError if a different class already has that name."""
    registered = registry.get(subclass.name, subclass)
    if (registered.__module__, registered.__qualname__) != (subclass.__module__, subclass.__qualname__):
        raise TypeError(
            f"name={subclass.name!r} is already registered for {registered.__name__}. "
            f"Set a different `name` on {subclass.__name__}."
        )
    registry[subclass.name] = subclass


@dataclass(frozen=True)
class Constraint(ABC):
    """A criterion that requires some rates to be similar in all groups."""

    name: ClassVar[str]
    rates: ClassVar[tuple[str, ...]]  # keys of RATE_OUTCOMES
    parameter: ClassVar[str]  # the user's parameter that sets `limit`
    measure_name: ClassVar[str]
    axis_label: ClassVar[str]
    worst_word: ClassVar[str]
    bound_words: ClassVar[str]
    limit: float  # the worst acceptable measure

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            register_subclass(CONSTRAINTS, cls)
            register_choice("goal", "constraint", cls.name)

    @property
    def min_fairness(self) -> float:
        return float(self.to_fairness(self.limit)) - _EPSILON

    @property
    def needs_outcomes(self) -> bool:
        return self.rates != ("favorable_rate",)

    @abstractmethod
    def compute_fairness(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Compute the fairness of the first rate against the second. It exceeds 1 if the first is higher."""

    @abstractmethod
    def compute_lower_bound(
        self, first: RateInterval, second: RateInterval, correlation: np.ndarray
    ) -> np.ndarray:
        """Compute the lower confidence bound of `compute_fairness`."""

    @abstractmethod
    def reverse_pair(self, fairness: np.ndarray) -> np.ndarray:
        """Convert the fairness of one rate against another to that of the other against the first."""

    def compute_upper_bound(
        self, first: RateInterval, second: RateInterval, correlation: np.ndarray
    ) -> np.ndarray:
        return self.reverse_pair(self.compute_lower_bound(second, first, correlation))

    @abstractmethod
    def compute_min_rate(self, highest_rate: Any, fairness: Any) -> Any:
        """Compute the rate that has `fairness` against `highest_rate`. It is linear in `highest_rate`."""

    @abstractmethod
    def to_measure(self, fairness: Any) -> Any:
        """Convert fairness to a ratio or gap."""

    def to_fairness(self, measure: Any) -> Any:
        """Convert a ratio or gap to fairness. Both built-in conversions are their own inverse."""
        return self.to_measure(measure)

    @property
    def requirement(self) -> str:
        return f"a {self.measure_name} of {self.bound_words} {self.limit:g}"

    def format_estimate(self, fairness: float, bound: float) -> str:
        """Return a phrase such as "worst ratio 0.912, at least 0.804"."""
        measure, measure_bound = self.to_measure(fairness), self.to_measure(bound)
        return f"{self.worst_word} {self.measure_name} {measure:.3f}, {self.bound_words} {measure_bound:.3f}"

    @abstractmethod
    def describe_requirement(self, subject: str = "decision") -> str:
        """Explain the criterion in a clause for readers who do not know it."""

    @abstractmethod
    def describe_disparity(
        self, lowest: str, highest: str, measure: float, rate: str, subject: str = "decision"
    ) -> str:
        """Compare the groups `lowest` and `highest` in a clause."""


class RatioConstraint(Constraint):
    """Requires the lowest rate divided by the highest to be at least `limit`."""

    parameter, measure_name, worst_word, bound_words = "threshold", "ratio", "worst", "at least"
    axis_label = "Lowest group's favorable rate \N{DIVISION SIGN} highest group's (1 is equal treatment)"

    def compute_fairness(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.where(first == second, 1, compute_ratio(first, second))  # two rates of 0 are at parity

    def compute_lower_bound(
        self, first: RateInterval, second: RateInterval, correlation: np.ndarray
    ) -> np.ndarray:
        """Donner and Zou's formula. The bound is 0 where the first rate is 0."""
        covariance = correlation * (first.estimate - first.low) * (second.high - second.estimate)
        product = first.estimate * second.estimate - covariance
        first_term = first.low * (2 * first.estimate - first.low)
        second_term = second.high * (2 * second.estimate - second.high)
        root = np.sqrt(np.maximum(product**2 - first_term * second_term, 0))
        return np.where(first.estimate > 0, compute_ratio(first_term, product + root), 0)

    def reverse_pair(self, fairness: np.ndarray) -> np.ndarray:
        return compute_ratio(1, fairness)

    def compute_min_rate(self, highest_rate: Any, fairness: Any) -> Any:
        return fairness * highest_rate

    def to_measure(self, fairness: Any) -> Any:
        return fairness


class GapConstraint(Constraint):
    """Requires the highest rate minus the lowest to be at most `limit`."""

    parameter, measure_name, worst_word, bound_words = "tolerance", "gap", "widest", "at most"
    axis_label = "Widest gap between groups (0 is equal treatment)"
    condition: ClassVar[str]  # completes the phrase "among people ..." for the rates

    def compute_fairness(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return 1 + first - second

    def compute_lower_bound(
        self, first: RateInterval, second: RateInterval, correlation: np.ndarray
    ) -> np.ndarray:
        """Newcombe's formula."""
        first_margin, second_margin = first.estimate - first.low, second.high - second.estimate
        squared_margin = first_margin**2 + second_margin**2 - 2 * correlation * first_margin * second_margin
        return 1 + (first.estimate - second.estimate - np.sqrt(np.maximum(squared_margin, 0)))

    def reverse_pair(self, fairness: np.ndarray) -> np.ndarray:
        return 2 - fairness

    def compute_min_rate(self, highest_rate: Any, fairness: Any) -> Any:
        return highest_rate - (1 - fairness)

    def to_measure(self, fairness: Any) -> Any:
        return 1 - fairness

    def describe_requirement(self, subject: str = "decision") -> str:
        return (
            f"among people {self.condition}, the groups' rates of favorable {subject}s differ by at most "
            f"{self.limit * 100:g} percentage points ({self.requirement})"
        )

    def describe_disparity(
        self, lowest: str, highest: str, measure: float, rate: str, subject: str = "decision"
    ) -> str:
        difference = f"{measure:.3f} below" if measure > 0 else "no lower than"
        return f"“{lowest}” has a {rate.replace('_', ' ')} {difference} that of “{highest}”"


class DisparateImpactConstraint(RatioConstraint):
    name, rates = "disparate_impact", ("favorable_rate",)

    def describe_requirement(self, subject: str = "decision") -> str:
        return (
            f"each group gets the favorable {subject} at least {self.limit * 100:g}% as often as the group "
            f"that gets it most ({self.requirement})"
        )

    def describe_disparity(
        self, lowest: str, highest: str, measure: float, rate: str, subject: str = "decision"
    ) -> str:
        factor = f"{measure:.3f} times" if measure < 1 else "at least"
        return f"“{lowest}” gets the favorable {subject} {factor} as often as “{highest}”"


class EqualOpportunityConstraint(GapConstraint):
    name, rates = "equal_opportunity", ("true_positive_rate",)
    condition = "whose true outcome is favorable"


class EqualizedOddsConstraint(GapConstraint):
    name, rates = "equalized_odds", ("true_positive_rate", "false_positive_rate")
    condition = "with the same true outcome"


@dataclass(frozen=True)
class SelectionRate:
    """A quota: the fraction `share` of the rows must receive the favorable decision."""

    share: float
    # The accepted relative deviation from `share`, which tied scores and sampling noise cause.
    TOLERANCE: ClassVar[float] = 0.1

    def compute_threshold(self, scores: np.ndarray, weights: np.ndarray | None) -> float:
        """Compute the threshold that `share` of the scores exceed, as closely as ties allow."""
        quantile = np.quantile(scores, 1 - self.share, method="inverted_cdf", weights=weights)
        above, below = scores[scores > quantile], scores[scores < quantile]
        shortfall_without_ties = self.share - np.average(scores > quantile, weights=weights)
        excess_with_ties = np.average(scores >= quantile, weights=weights) - self.share
        if len(above) and (not len(below) or shortfall_without_ties <= excess_with_ties):
            return (float(quantile) + float(above.min())) / 2
        return (float(quantile) + float(below.max())) / 2 if len(below) else float(quantile)

    def is_met_by(self, favorable_rate: Any) -> Any:
        return np.abs(favorable_rate - self.share) <= self.TOLERANCE * self.share

    @property
    def requirement(self) -> str:
        return f"a selection rate of {self.share * 100:.3g}%"

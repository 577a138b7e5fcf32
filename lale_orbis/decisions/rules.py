"""Decision rules, which map a model's scores to decisions.

To add a rule, subclass `Rule` with a unique `name` and JSON-serializable fields. `FairDecisionClassifier`
and `OrbisSearch` then try it too.
"""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self, dataclass_transform

import numpy as np

from ..fairness.constraints import register_subclass
from ..fairness.counts import Population
from .calibration import fit_isotonic_knots, fit_platt_scaling
from .evaluator import CandidateEvaluator
from .multipliers import (
    compute_error_costs,
    compute_unconstrained_benefits,
    list_goal_targets,
    solve_benefits,
)
from .scores import GroupClasses, Scores

RULES: dict[str, type[Rule]] = {}


@dataclass_transform(frozen_default=True)
@dataclass(frozen=True)
class Rule(ABC):
    """Selects the rows whose `score` is above 0. Subclasses are frozen dataclasses, listed in `RULES`.

    Attributes
    ----------
    name : str
        The key in `RULES` and in journals.
    estimates_groups : bool
        Whether the rule needs `Scores.joint`, and so a model of the group.
    """

    name: ClassVar[str]
    estimates_groups: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        register_subclass(RULES, dataclass(frozen=True)(cls))

    @classmethod
    @abstractmethod
    def propose_rules(
        cls, evaluator: CandidateEvaluator, scores: Scores, is_monotone: bool = False
    ) -> list[Self]:
        """List the instances to try. Each is then measured at a grid of thresholds.

        With `is_monotone`, a higher probability of the favorable outcome must never lower a row's score.
        """

    @abstractmethod
    def score(self, scores: Scores) -> np.ndarray:
        """Compute a number for each row that is positive where the decision is favorable."""

    @abstractmethod
    def shift_threshold(self, threshold: float) -> Self:
        """Return the rule that selects the rows whose score under this rule exceeds `threshold`."""

    def get_decision_parameters(self, classes: GroupClasses | None) -> dict[str, Any]:
        """Return the hyperparameters that make a search's winner decide by this rule."""
        return {"decision_rule": self.to_json()}

    def fit_calibration(self, scores: Scores, population: Population) -> list:
        """Fit a calibration whose probabilities increase with `score`."""
        prior = scores.estimate_outcome_probabilities(population)
        return fit_isotonic_knots(self.score(scores), prior, population)

    def build_hyperparameters(self, scores: Scores, population: Population) -> dict[str, Any]:
        """Return the decision parameters together with a fitted calibration."""
        calibration = self.fit_calibration(scores, population)
        return self.get_decision_parameters(scores.classes) | {"calibration": calibration}

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, **asdict(self)}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Rule:
        return RULES[data["name"]](**{key: value for key, value in data.items() if key != "name"})


class Threshold(Rule):
    """One threshold on the log-odds, for all groups."""

    name = "threshold"
    threshold: float = 0.0

    @classmethod
    def propose_rules(
        cls, evaluator: CandidateEvaluator, scores: Scores, is_monotone: bool = False
    ) -> list[Self]:
        return [cls()]

    def score(self, scores: Scores) -> np.ndarray:
        return scores.log_odds - self.threshold

    def shift_threshold(self, threshold: float) -> Self:
        return type(self)(self.threshold + float(threshold))

    def get_decision_parameters(self, classes: GroupClasses | None) -> dict[str, Any]:
        return {"decision_threshold": self.threshold}

    def fit_calibration(self, scores: Scores, population: Population) -> list:
        return fit_platt_scaling(scores.log_odds, population)


class ParityRule(Rule):
    """A weighted sum of P(group, outcome | x). `weights` has [unfavorable, favorable] by group class."""

    name, estimates_groups = "parity", True
    weights: list[list[float]]

    @classmethod
    def propose_rules(
        cls, evaluator: CandidateEvaluator, scores: Scores, is_monotone: bool = False
    ) -> list[Self]:
        # The rule reads only `joint`, and a prefit model's `log_odds` can be on any other scale.
        scores = Scores.from_joint(scores.get_joint(), scores.classes)
        costs, targets = compute_error_costs(evaluator, scores.log_odds), list_goal_targets(evaluator)
        unconstrained = compute_unconstrained_benefits(evaluator, scores, costs)
        constrained = solve_benefits(evaluator, scores, unconstrained, targets, is_monotone=is_monotone)
        distinct_benefits = np.unique(np.vstack([unconstrained, constrained]), axis=0)
        return [cls(benefits.reshape(-1, 2).tolist()) for benefits in distinct_benefits]

    def score(self, scores: Scores) -> np.ndarray:
        # Unlike a matrix product, this loop's summation order does not depend on the number of rows.
        joint = scores.get_joint()
        total = np.zeros(len(joint))
        for weight, column in zip(np.ravel(self.weights), joint.T, strict=True):
            total += weight * column
        return total

    def shift_threshold(self, threshold: float) -> Self:
        return type(self)((np.array(self.weights) - threshold).tolist())  # the probabilities sum to 1

    def get_decision_parameters(self, classes: GroupClasses | None) -> dict[str, Any]:
        assert classes is not None
        return {"rule": dict(zip(classes.names, self.weights, strict=True))}

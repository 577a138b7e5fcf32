"""The record of one trial: its configuration and its results, as JSON data that the journal stores."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

import numpy as np

from ..decisions.rules import Rule, Threshold
from ..decisions.scores import GroupClasses
from ..repair.methods import REPAIR_METHODS
from ..utils.validation import format_values

# Maps the labels of a Hyperopt space to numbers: an option's index for a choice, else the value itself.
Point = dict[str, float]

LEVEL_NAMES = ("imbalance_repair_level", "bias_repair_level")
MEASURE_NAMES = (
    *("performance", "expected_performance", "fairness", "bound"),
    *("balanced_accuracy", "disparate_impact", "favorable_rate", "objective"),
)
OK, PRUNED, FAILED, TIMEOUT = "ok", "pruned", "failed", "timeout"
# A large table is searched on a sample first. The best trials are then repeated on all rows.
SAMPLE, FULL = "sample", "full"
# The repair of a trial that omits a proxy of a protected attribute. It has no point in the search space.
DROP = "drop"


class LearnerAverage(TypedDict):
    """A weighted average of learners. The keys have the meaning of the `Trial` fields."""

    members: list[Point]
    weights: list[float]
    parameter_overrides: list[dict[str, Any]]


@dataclass
class Trial:
    """One learner, or an average of learners, under one repair.

    Attributes
    ----------
    origin : str
        What proposed it: "start", "average", "steered", "tpe" or "finalist".
    point : Point or None
        Its location in the search space. An average has none.
    levels : dict
        The repair levels. A relabeling trial without any solves for the objective, and sets `solved_levels`.
    members : list of Point
        The learners. It is empty for a trial from an earlier journal whose measures cannot be trusted.
    fixed_weights : list of float or None
        The members' weights. With None, the trial fits them.
    group_learner : Point or None
        For a parity rule, the learner that estimates the group.
    teacher : LearnerAverage or None
        For relabeling, the model of the outcome that relabels the rows of the trial's learner, the student.
    has_fallback : bool
        Whether the trial is pruned, for another student, if this one cannot reproduce the teacher.
    drop_features : list
        The columns that the learner does not read, if the repair is `DROP`.
    is_migrated : bool
        Whether it comes from a journal of an earlier format.
    parameter_overrides : list of dict
        For each member, the hyperparameters that early stopping or relabeling set.
    candidates : dict of lists
        The measures of each candidate, which is an index into `rules` with a threshold.
    log_odds_deficits, unconstrained_fairness : list of float
        At the most accurate threshold: each group's gap to its target rate; the fairness and its bound.
    """

    number: int
    origin: str
    point: Point | None
    learner: str
    hyperparameters: dict[str, Any]
    members: list[Point]
    repair: str = "none"
    levels: dict[str, float] = field(default_factory=dict)
    fixed_weights: list[float] | None = None
    group_learner: Point | None = None
    group_shift: dict[str, float] | None = None
    stage: str = FULL
    teacher: LearnerAverage | None = None
    has_fallback: bool = False
    drop_features: list = field(default_factory=list)
    is_migrated: bool = False

    status: str = FAILED
    error: str = ""
    seconds: float = 0
    max_fit_seconds: float = 0
    weights: list[float] = field(default_factory=list)
    parameter_overrides: list[dict[str, Any]] = field(default_factory=list)
    solved_levels: dict[str, float] = field(default_factory=dict)
    group_benefits: dict[str, list[float]] | None = None
    platt_coefficients: list[float] | None = None
    log_loss: float | None = None  # after calibration
    first_fold_loss: float | None = None
    first_fold_performance: float | None = None  # at the best threshold that looks fair there
    candidates: dict[str, list] = field(default_factory=dict)
    rules: list[dict[str, Any]] = field(default_factory=list)
    log_odds_deficits: list[float] = field(default_factory=list)
    unconstrained_fairness: list[float] = field(default_factory=list)

    @property
    def key(self) -> str:
        """A string that is equal for two trials exactly if they give the same results."""
        learners = self.members, self.fixed_weights, self.group_learner
        teacher = self.teacher and [self.teacher["members"], self.teacher["weights"]]
        parts = [
            self.stage,
            learners,
            teacher,
            self.repair,
            self.levels,
            self.group_shift,
            self.drop_features,
        ]
        return json.dumps(parts, sort_keys=True)

    @property
    def is_eligible(self) -> bool:
        """Whether its candidates can be selected."""
        return self.status == OK and bool(self.members)

    @property
    def uses_original_rows(self) -> bool:
        return self.repair in ("none", "parity")

    @property
    def is_solved_for_objective(self) -> bool:
        """Whether its benefits are solved for the objective, and not for proposed levels."""
        return self.repair in ("relabel", "parity") and self.origin != "tpe" and not self.levels

    @property
    def best_objective(self) -> float:
        return max(self.candidates["objective"])

    def copy_for_all_rows(self) -> Trial:
        """Return the same configuration as a pending trial of the full stage."""
        return replace(
            self,
            origin="finalist",
            stage=FULL,
            status=FAILED,
            seconds=0,
            fixed_weights=self.weights,
            weights=[],
            candidates={},
            group_benefits=None,
            is_migrated=False,
            has_fallback=False,
        )

    def build_rule(self, index: int, threshold: float) -> Rule:
        return Rule.from_json(self.rules[int(index)]).shift_threshold(threshold)

    def get_rule_parameters(self, rule: Rule, classes: GroupClasses | None) -> dict[str, Any]:
        """Return the classifier parameters that apply `rule`. Only a threshold gets a calibration."""
        calibration = {"calibration": self.platt_coefficients} if isinstance(rule, Threshold) else {}
        return rule.get_decision_parameters(classes) | calibration

    def describe_repair(self) -> str:
        if self.drop_features:
            return f"column {format_values(self.drop_features)} dropped"
        if not (levels := self.levels | self.solved_levels):
            return "a parity rule" if self.repair == "parity" else "no repair"
        imbalance_level, bias_level = (levels[name] for name in LEVEL_NAMES)
        return f"{self.repair} at imbalance level {imbalance_level:.2f} and bias level {bias_level:.2f}"

    def describe_configuration(self) -> dict[str, Any]:
        """Return the leading columns of `trials_` and `frontier_`."""
        levels = {name: (self.levels | self.solved_levels).get(name, np.nan) for name in LEVEL_NAMES}
        return {"trial": self.number, "learner": self.learner, "repair": self.repair, **levels}


def list_resampling_repairs() -> list[str]:
    """List the repairs that resize intersections, in order of preference."""
    return [*(name for name, method in REPAIR_METHODS.items() if method.resizes_intersections), "undersample"]


def is_resampling(repair: str) -> bool:
    return repair in list_resampling_repairs()


def find_best_unrepaired(trials: list[Trial]) -> Trial | None:
    """Compare by log loss, which is far less noisy than the accuracy of decisions."""
    unrepaired = [trial for trial in trials if trial.is_eligible and trial.repair == "none"]
    return min(unrepaired, key=lambda trial: trial.log_loss or 0, default=None)

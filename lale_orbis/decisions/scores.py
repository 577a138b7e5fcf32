"""A model's output for each row, which is the input of a decision rule."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from ..fairness.counts import Population
from ..groups import MIN_DISCLOSURE_COUNT
from .calibration import apply_calibration, compute_log_odds, fit_platt_scaling

OTHER_GROUPS, ROW_COSTS = "all other groups", "row costs"
MIN_CLASS_ROW_COUNT = 10
_MAX_CLASS_COUNT = 24


@dataclass(frozen=True)
class GroupClasses:
    """The target classes of a model of the group. Groups that are too small to learn share one class.

    Attributes
    ----------
    names : list of str
        The name of each class: a group's name, or `OTHER_GROUPS`.
    class_indices : ndarray
        Each group's index into `names`.
    """

    names: list[str]
    class_indices: np.ndarray

    @classmethod
    def from_population(cls, population: Population) -> Self:
        """Give each of the largest groups its own class."""
        counts, group_names = population.counts, population.groups.names
        row_counts = counts.rows.sum(axis=1)
        indices = np.flatnonzero(
            (row_counts >= MIN_CLASS_ROW_COUNT) & (counts.people >= MIN_DISCLOSURE_COUNT)
        )
        largest_indices = indices[np.argsort(-row_counts[indices], kind="stable")[:_MAX_CLASS_COUNT]]
        return cls.from_names([group_names[index] for index in largest_indices], group_names)

    @classmethod
    def from_names(cls, class_names: list[str], group_names: list[str]) -> Self:
        """Give each group in `class_names` its own class, and the other groups one last class."""
        names = [name for name in group_names if name in class_names]
        class_indices = np.array([names.index(name) if name in names else len(names) for name in group_names])
        has_others = len(names) < len(group_names)
        return cls([*names, OTHER_GROUPS] if has_others else names, class_indices)

    def compute_group_shares(self, population: Population) -> np.ndarray:
        """Compute each group's fraction of each class's weight, with shape (class, group)."""
        weight = np.eye(len(self.names))[:, self.class_indices] * population.counts.weight.sum(axis=1)
        return weight / weight.sum(axis=1, keepdims=True).clip(min=np.finfo(float).tiny)


@dataclass(frozen=True)
class Scores:
    """Predictions for some rows.

    Attributes
    ----------
    log_odds : ndarray
        The log-odds of the favorable outcome.
    joint : ndarray, optional
        P(group class, outcome | x), with two columns for each of `classes`: unfavorable, then favorable.
        `add_costs` appends two more.
    classes : GroupClasses, optional
        The group classes of `joint`.
    outcome_probabilities : ndarray, optional
        Calibrated probabilities from another model, if `log_odds` were fitted on relabeled targets.
    """

    log_odds: np.ndarray
    joint: np.ndarray | None = None
    classes: GroupClasses | None = None
    outcome_probabilities: np.ndarray | None = None

    @classmethod
    def from_joint(cls, joint: np.ndarray, classes: GroupClasses | None = None) -> Self:
        return cls(compute_log_odds(joint[:, 1::2].sum(axis=1)), joint, classes)

    def get_joint(self) -> np.ndarray:
        assert self.joint is not None, "These scores have no model of the group."
        return self.joint

    def add_costs(self, costs: np.ndarray | None) -> Self:
        """Append to `joint` each row's expected cost of a favorable decision, and of an unfavorable one."""
        if costs is None:
            return self
        expected_costs = costs * expit(np.outer(self.log_odds, [-1, 1]))
        return replace(self, joint=np.hstack([self.get_joint(), expected_costs], dtype=np.float32))

    @property
    def is_probability_column(self) -> np.ndarray:
        """A mask of `joint`. These columns sum to 1, so adding c to their benefits adds c to every score."""
        assert self.classes is not None
        return np.arange(self.get_joint().shape[1]) < 2 * len(self.classes.names)

    def take(self, rows: np.ndarray | slice) -> Self:
        """Return the subset with the given rows."""
        joint, probabilities = (
            None if array is None else array[rows] for array in (self.joint, self.outcome_probabilities)
        )
        return replace(self, log_odds=self.log_odds[rows], joint=joint, outcome_probabilities=probabilities)

    def replace_rows(self, rows: np.ndarray, replacement: Self) -> Self:
        """Return a copy in which `rows` have the log-odds and joint probabilities of `replacement`."""
        log_odds, joint = self.log_odds.copy(), None if self.joint is None else self.joint.copy()
        log_odds[rows] = replacement.log_odds
        if joint is not None:
            joint[rows] = replacement.joint
        return replace(self, log_odds=log_odds, joint=joint)

    def estimate_outcome_probabilities(
        self, population: Population, calibration: list | None = None
    ) -> np.ndarray:
        """Return each row's calibrated probability. By default, `calibration` is fitted on `population`."""
        if self.outcome_probabilities is not None:
            return self.outcome_probabilities
        return apply_calibration(self.log_odds, calibration or fit_platt_scaling(self.log_odds, population))


def compute_joint_probabilities(favorable: np.ndarray, membership: np.ndarray) -> np.ndarray:
    """Multiply P(favorable | x) and P(group class | x) into `Scores.joint`.

    This assumes conditional independence, on which the groups' selection rates do not depend.
    """
    joint = np.empty((len(favorable), 2 * membership.shape[1]), dtype=np.float32, order="F")
    joint[:, 0::2] = membership * (1 - favorable)[:, None]
    joint[:, 1::2] = membership * favorable[:, None]
    return joint


def combine_scores(log_odds: np.ndarray, membership: np.ndarray, classes: GroupClasses) -> Scores:
    """Build scores from the predictions of separate models of the outcome and of the group."""
    return Scores(log_odds, compute_joint_probabilities(expit(log_odds), membership), classes)

"""The method "relabel": derive a training target for each row from the two repair levels.

Each cell (one group with one class) has a *benefit*: the value of selecting one of its rows. A *teacher*
estimates P(cell | x), which gives each row's expected benefit. The learner that is kept, the *student*, is
trained to select the rows where that is positive. Benefits are flat arrays in the order of `Scores.joint`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit

from ..decisions.config import CONFIG
from ..decisions.evaluator import CandidateEvaluator
from ..decisions.multipliers import (
    FairnessTarget,
    compute_mean_costs,
    compute_unconstrained_benefits,
    normalize_costs,
    solve_benefits,
)
from ..decisions.scores import Scores
from ..fairness.constraints import SelectionRate
from ..fairness.counts import FAVORABLE, UNFAVORABLE, Population

MIN_BIAS_LEVEL = 0.01  # `decompose_benefits` divides by the bias level
_FAIRNESS_TOLERANCE = 0.01


@dataclass(frozen=True)
class RelabelingRound:
    """Benefits, and the out-of-fold scores of a student that was trained on them.

    Attributes
    ----------
    threshold : float
        The score above which the student selects as many rows as the teacher does.
    regret : float
        The fraction of the absolute expected benefit on which their decisions then differ.
    offsets : ndarray
        For each group and outcome, the weight that the student selects minus that which the teacher selects.
    """

    benefits: np.ndarray
    student_scores: np.ndarray
    threshold: float
    regret: float
    offsets: np.ndarray

    @classmethod
    def from_scores(
        cls, population: Population, teacher: Scores, benefits: np.ndarray, student_scores: np.ndarray
    ) -> Self:
        expected = teacher.get_joint() @ benefits
        teacher_decisions = population.apply_eligibility(expected) > 0
        rate = SelectionRate(np.average(teacher_decisions, weights=population.weights))
        threshold = rate.compute_threshold(population.apply_eligibility(student_scores), population.weights)
        student_decisions = population.apply_eligibility(student_scores) > threshold
        stakes = np.abs(expected) * population.row_weights * population.is_eligible
        regret = np.average(teacher_decisions != student_decisions, weights=stakes)
        offsets = (
            population.count_selected(student_decisions).selected
            - population.count_selected(teacher_decisions).selected
        )
        return cls(benefits, student_scores, threshold, float(regret), offsets)


def estimate_offsets(rounds: list[RelabelingRound]) -> np.ndarray | None:
    """Return the exponential moving average of the rounds' noisy offsets, from 0, or None without rounds."""
    offsets: Any = 0
    for result in rounds:
        offsets += CONFIG.relabel_step * (result.offsets - offsets)
    return offsets if rounds else None


def compute_target_probabilities(teacher: Scores, benefits: np.ndarray) -> np.ndarray:
    """Return each row's soft label, which is above 0.5 exactly where its expected benefit is positive.

    Its odds are the expected gain from a favorable decision over the expected loss, to the power
    `relabel_sharpness`. Without a bias repair, its log-odds are linear in those of the outcome, so the
    learner can represent them.
    """
    gain, loss = (teacher.get_joint() @ side.clip(min=0) + 1e-9 for side in (benefits, -benefits))
    return expit(CONFIG.relabel_sharpness * np.log(gain / loss))


def refine_benefits(
    evaluator: CandidateEvaluator,
    teacher: Scores,
    propose_benefits: Callable[[list[RelabelingRound]], np.ndarray | None],
    cross_validate: Callable[[np.ndarray], np.ndarray],
) -> list[RelabelingRound]:
    """Alternate between solving benefits and cross-validating the student, until nothing is proposed.

    A student follows its teacher only approximately, so each proposal corrects for the offsets so far.
    `propose_benefits` returns None to stop before `relabel_rounds`. `cross_validate` maps benefits to the
    student's out-of-fold scores.
    """
    rounds: list[RelabelingRound] = []
    # At a fixed selection rate, no threshold can make up for a student that just misses its target.
    max_rounds = CONFIG.relabel_rounds * (1 if evaluator.goal.selection_rate is None else 2)
    while len(rounds) < max_rounds and (benefits := propose_benefits(rounds)) is not None:
        rounds.append(
            RelabelingRound.from_scores(evaluator.population, teacher, benefits, cross_validate(benefits))
        )
    return rounds


def center_benefits(evaluator: CandidateEvaluator, teacher: Scores, benefits: np.ndarray) -> np.ndarray:
    """With a selection rate, shift the benefits so that this share of the rows has a positive one."""
    threshold = evaluator.compute_quota_threshold(teacher.get_joint() @ benefits)
    return benefits - threshold * teacher.is_probability_column


class LevelSolver:
    """Proposes the benefits with which the student's out-of-fold decisions reach the two levels.

    `imbalance_level` sets the class weights, unless there are row costs. `bias_level` is the fraction of
    each pair's distance from perfect fairness that the repair must remove.
    """

    def __init__(
        self, evaluator: CandidateEvaluator, teacher: Scores, imbalance_level: float, bias_level: float
    ) -> None:
        self.evaluator, self.teacher = evaluator, teacher
        if evaluator.population.costs is None:
            costs = compute_class_weights(evaluator.population, imbalance_level)
        else:
            costs = compute_mean_costs(evaluator)
        self.unconstrained = compute_unconstrained_benefits(evaluator, teacher, costs)
        decisions = teacher.get_joint() @ center_benefits(evaluator, teacher, self.unconstrained) > 0
        unrepaired = evaluator.pairs.estimate_fairness(
            evaluator.pairs.compute_side_rates(evaluator.population.count_selected(decisions))
        ).clip(max=1)
        fairness = unrepaired + min(bias_level, 1) * (1 - unrepaired)
        self._starts_unfair = unrepaired < 1
        self.target = FairnessTarget(fairness, includes_small_groups=True)

    def propose_benefits(self, rounds: list[RelabelingRound]) -> np.ndarray | None:
        if rounds and self.compute_error(rounds[-1]) < _FAIRNESS_TOLERANCE:
            return None
        (benefits,) = solve_benefits(
            self.evaluator, self.teacher, self.unconstrained, [self.target], offsets=estimate_offsets(rounds)
        )
        return center_benefits(self.evaluator, self.teacher, benefits)

    def compute_error(self, result: RelabelingRound) -> float:
        """Return the absolute distance from its target of the pair of groups with the least slack."""
        measures = self.evaluator.measure_pairs(
            self.evaluator.population.count_selected(result.student_scores > result.threshold)
        )
        slack = self.target.compute_slack(measures, self.evaluator.pairs.judged)
        slack = slack[self._starts_unfair | (slack < 0)]
        return abs(float(slack.min())) if len(slack) else 0


def compute_class_weights(population: Population, imbalance_level: float) -> np.ndarray:
    """Return the weights of the unfavorable and the favorable class that move their ratio toward 1."""
    totals = _get_class_totals(population)
    return 1 + imbalance_level * (totals.max() / totals - 1)


def infer_imbalance_level(population: Population, teacher: Scores, benefits: np.ndarray) -> float:
    """Return the imbalance level whose class weights come closest to the mean of the groups' benefits."""
    if population.costs is not None:
        return 0
    totals = _get_class_totals(population)
    group_shares = teacher.get_joint().mean(axis=0).reshape(-1, 2).sum(axis=1)
    weights = (group_shares @ benefits.reshape(-1, 2) * [-1, 1]).clip(min=1e-9)
    minority = int(totals.argmin())
    imbalance = totals.max() / totals.min() - 1
    return float(np.clip((weights[minority] / weights[1 - minority] - 1) / max(imbalance, 1e-9), 0, 1))


def compose_benefits(
    population: Population, imbalance_level: float, bias_level: float, group_benefits: np.ndarray
) -> np.ndarray:
    """Return the classes' benefits at `imbalance_level`, plus `bias_level` times `group_benefits`.

    `group_benefits` has shape (group class, 2), and the result is flat.
    """
    return (_compute_class_benefits(population, imbalance_level) + bias_level * group_benefits).ravel()


def decompose_benefits(
    population: Population, imbalance_level: float, bias_level: float, benefits: np.ndarray
) -> np.ndarray:
    """Return the `group_benefits` from which `compose_benefits` gives `benefits`."""
    return (benefits.reshape(-1, 2) - _compute_class_benefits(population, imbalance_level)) / bias_level


def _compute_class_benefits(population: Population, imbalance_level: float) -> np.ndarray:
    if population.costs is not None:  # they have benefits of their own
        return np.zeros(2)
    return normalize_costs(compute_class_weights(population, imbalance_level), _get_class_totals(population))


def _get_class_totals(population: Population) -> np.ndarray:
    return population.counts.weight.sum(axis=0)[[UNFAVORABLE, FAVORABLE]]

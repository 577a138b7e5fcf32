"""The constants that decide which model a search returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SelectionConfig:
    """Constants of candidate selection and of the search. docs/method.md gives the method that uses them.

    A "gain" is the unmitigated model's performance above that of the best constant decision.

    Attributes
    ----------
    evidence_reward : float
        The reward, in gains, if the probability that every group meets the requirement is 1.
    requirement_reward : float
        The reward, in gains, for each of the estimate, bound and widened bound that meets the requirement.
    complexity_penalty : float
        Standard errors by which a later trial or rule must lead, since one among many leads by chance.
    bound_widening : float
        With n compared groups, the bound's z is multiplied by 1 + bound_widening * log(n - 1). Near a
        confidence of 99%, this matches a Bonferroni correction.
    small_group_significance : float
        The familywise level at which a disparity is no longer attributed to sampling noise.
    small_group_tolerance : float
        The fraction of the z of a violation at which a group that is too small to judge excludes a candidate.
    margin_caps : tuple of float
        Margins that the multipliers are also solved for, in case the full one costs too much. Each is a
        fraction of the distance from the requirement to perfect fairness.
    smoothing_bandwidth : float
        Kernel width, in log-odds of the selection rate, that smooths the performance on 3,000 rows.
    relabel_sharpness : float
        The factor on the log-odds of a relabeled target, which focuses the learner on the decision boundary.
    relabel_rounds : int
        The maximum number of times that one trial solves the benefits and cross-validates its learner.
        It is doubled at a fixed selection rate.
    relabel_step : float
        The fraction of a student's difference from its teacher that the next round corrects.
    relabel_tolerance : float
        The predicted improvement, in gains, below which no further round is fitted.
    relabel_margin_growth : float
        The fraction by which each further round widens its margin, since a refitted learner differs slightly.
    max_student_regret : float
        The fraction of the expected benefit that the first learner may lose before another one is tried.
    student_boosting : tuple
        Hyperparameters of boosting on relabeled targets, which have no noise and need less regularization.
    min_batch_improvement : float
        Standard errors that a batch from Hyperopt must gain for the search to continue.
    min_loss_improvement : float
        The relative fall in log loss for which the search also continues.
    max_generalization_gap : float
        Above this gap between training and out-of-fold performance, training rows cannot validate a rule.
    """

    evidence_reward: float = 0.15
    requirement_reward: float = 0.05
    complexity_penalty: float = 0.5
    bound_widening: float = 0.15
    small_group_significance: float = 0.7
    small_group_tolerance: float = 0.75
    margin_caps: tuple[float, ...] = (0.6, 0.3, 0)
    smoothing_bandwidth: float = 1.5
    relabel_sharpness: float = 2
    relabel_rounds: int = 3
    relabel_step: float = 0.75
    relabel_tolerance: float = 0.015
    relabel_margin_growth: float = 0.03
    max_student_regret: float = 0.004
    student_boosting: tuple[tuple[str, float], ...] = (
        ("learning_rate", 0.3),
        ("min_child_samples", 10),
        ("reg_lambda", 1.0),
    )
    min_batch_improvement: float = 0.5
    min_loss_improvement: float = 0.005
    max_generalization_gap: float = 0.05


CONFIG = SelectionConfig()

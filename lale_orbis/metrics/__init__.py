"""Fairness and accuracy metrics: for each, a factory of a `Scorer` and a function with the suffix `_score`.

Metrics that Lale also has use its names and give its values. They compare the rows in no reference group
(unprivileged) with the rows in all reference groups (privileged).
"""

from collections.abc import Callable
from inspect import signature
from typing import Any

from . import blends
from .scorers import DEFAULT_THRESHOLD, Scorer, count_fairness_groups

__all__ = ["blends", "count_fairness_groups"]  # `_define_metric` adds the other names.

_PARAMETER_DESCRIPTIONS = {
    "favorable_labels": ("list", "The favorable labels: values, or inclusive [low, high] ranges."),
    "protected_attributes": ("list of dict", "Each protected `feature`, with its `reference_group`."),
    "unfavorable_labels": ("list, optional", "The unfavorable labels. By default, all others."),
    "fairness_weight": ("float, default=0.5", "The weight of the ratio, which counts as 0 if undefined."),
    "threshold": (f"float, default={DEFAULT_THRESHOLD}", "The ratio that the threshold blends require."),
    "X": ("DataFrame or array-like", "The table with the protected columns."),
    "y_true": ("array-like", "The labels."),
    "y_pred": ("array-like, optional", "The decisions. Without them, `y_true` is taken as the decisions."),
    "sample_weight": ("array-like, optional", "A weight for each row."),
    "info": ("dict", "The keyword arguments of the scorer factory."),
}
_EXAMPLE_HEADER = """Examples
--------
>>> X, y_true, y_pred = [["m"], ["m"], ["f"], ["f"]], [1, 0, 1, 0], [1, 1, 1, 0]
>>> info = {"favorable_labels": [1], "protected_attributes": [{"feature": 0, "reference_group": ["m"]}]}"""


def _define_metric(
    name: str, summary: str, example_value: float
) -> tuple[Callable[..., Scorer], Callable[..., float]]:
    """Return the documented scorer factory `name` and the function `{name}_score`."""

    def create_scorer(
        favorable_labels: list, protected_attributes: list[dict], unfavorable_labels: list | None = None
    ) -> Scorer:
        return Scorer(name, favorable_labels, protected_attributes, unfavorable_labels)

    def create_weighted_scorer(
        favorable_labels: list,
        protected_attributes: list[dict],
        unfavorable_labels: list | None = None,
        fairness_weight: float = 0.5,
    ) -> Scorer:
        return Scorer(
            name, favorable_labels, protected_attributes, unfavorable_labels, fairness_weight=fairness_weight
        )

    def create_blend_scorer(
        favorable_labels: list,
        protected_attributes: list[dict],
        unfavorable_labels: list | None = None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
    ) -> Scorer:
        return Scorer(name, favorable_labels, protected_attributes, unfavorable_labels, threshold=threshold)

    factory: Callable[..., Scorer] = create_scorer
    if name in blends.BLENDS:
        factory = create_blend_scorer
    elif name.endswith("_and_disparate_impact"):
        factory = create_weighted_scorer

    def compute_score(
        X: Any, y_true: Any, y_pred: Any = None, *, sample_weight: Any = None, **info: Any
    ) -> float:
        return factory(**info).score_data(y_true, y_pred, X, sample_weight)

    def document_function(function: Callable, public_name: str, returns: str, call: str) -> None:
        function.__name__ = function.__qualname__ = public_name  # pickle looks the function up by this name
        __all__.append(public_name)
        parameters = "\n".join(
            "{} : {}\n    {}".format(parameter, *_PARAMETER_DESCRIPTIONS[parameter])
            for parameter in signature(function).parameters
        )
        function.__doc__ = (
            f"{summary}\n\nParameters\n----------\n{parameters}\n\nReturns\n-------\n{returns}\n\n"
            f"{_EXAMPLE_HEADER}\n>>> round({public_name}{call}, 3)\n{example_value}\n"
        )

    document_function(factory, name, "Scorer", "(**info).score_data(y_true, y_pred, X)")
    document_function(compute_score, f"{name}_score", "float", "(X, y_true, y_pred, **info)")
    return factory, compute_score


disparate_impact, disparate_impact_score = _define_metric(
    "disparate_impact",
    "The unprivileged group's favorable rate divided by the privileged group's. 1 is parity.",
    0.5,
)
symmetric_disparate_impact, symmetric_disparate_impact_score = _define_metric(
    "symmetric_disparate_impact", "Disparate impact, or its inverse if that is smaller. 1 is best.", 0.5
)
statistical_parity_difference, statistical_parity_difference_score = _define_metric(
    "statistical_parity_difference",
    "The unprivileged group's favorable rate minus the privileged group's. 0 is parity.",
    -0.5,
)
equal_opportunity_difference, equal_opportunity_difference_score = _define_metric(
    "equal_opportunity_difference",
    "The unprivileged group's true positive rate minus the privileged group's. 0 is parity.",
    0.0,
)
average_odds_difference, average_odds_difference_score = _define_metric(
    "average_odds_difference",
    "The mean of the groups' differences in true and in false positive rate. 0 is parity.",
    -0.5,
)
theil_index, theil_index_score = _define_metric(
    "theil_index",
    "The inequality of the errors' benefit among individuals, regardless of group. 0 is best.",
    0.054,
)
balanced_accuracy, balanced_accuracy_score = _define_metric(
    "balanced_accuracy", "The mean recall of the favorable and of the unfavorable outcome. 1 is best.", 0.75
)
accuracy_and_disparate_impact, accuracy_and_disparate_impact_score = _define_metric(
    "accuracy_and_disparate_impact",
    "A weighted mean of accuracy and symmetric disparate impact. 1 is best.",
    0.625,
)
balanced_accuracy_and_disparate_impact, balanced_accuracy_and_disparate_impact_score = _define_metric(
    "balanced_accuracy_and_disparate_impact",
    "A weighted mean of balanced accuracy and symmetric disparate impact. 1 is best.",
    0.625,
)
f1_and_disparate_impact, f1_and_disparate_impact_score = _define_metric(
    "f1_and_disparate_impact",
    "A weighted mean of the favorable outcome's F1 and symmetric disparate impact. 1 is best.",
    0.65,
)
r2_and_disparate_impact, r2_and_disparate_impact_score = _define_metric(
    "r2_and_disparate_impact",
    "For regression, a weighted mean of 1 / (2 - R2) and symmetric disparate impact. 1 is best.",
    0.5,
)
arithmetic, arithmetic_score = _define_metric(
    "arithmetic", "The arithmetic mean of balanced accuracy and symmetric disparate impact. 1 is best.", 0.625
)
geometric, geometric_score = _define_metric(
    "geometric", "The geometric mean of balanced accuracy and symmetric disparate impact. 1 is best.", 0.612
)
harmonic, harmonic_score = _define_metric(
    "harmonic", "The harmonic mean of balanced accuracy and symmetric disparate impact. 1 is best.", 0.6
)
hard_threshold, hard_threshold_score = _define_metric(
    "hard_threshold",
    "Balanced accuracy if the symmetric ratio reaches `threshold`, else ratio / (2 * threshold).",
    0.312,
)
soft_threshold, soft_threshold_score = _define_metric(
    "soft_threshold", "Balanced accuracy times min(symmetric ratio / threshold, 1) ** 4. 1 is best.", 0.114
)
